// kernel.scan along the last axis, in one pass over memory. A reverse scan has negative strides.
// `Body` defines the operator Fold, its element type Sum, EXCLUSIVE, term(point), which returns the value to scan,
// and apply(point, prefix), which writes the results.
#pragma once
#include "kernels/scan/look_back.cuh"
#include "device/vector.cuh"

template <class Body, int AXES, int RANK> struct ScanParams {
#include "kernels/scan/tiles.py:ScanParams"
};

// A warp scan over every STEP-th lane, within each group of LANES lanes. Returns this lane's exclusive prefix, and
// replaces `value` with the aggregate of all those lanes.
template <class Fold, int LANES, int STEP = 1, class T> DEV T scan_lanes(T& value) {
  const int lane = threadIdx.x % LANES;
#pragma unroll
  for (int distance = STEP; distance < LANES; distance *= 2)
    if (const T earlier = shuffle_up(value, distance); lane >= distance) value = Fold::combine(earlier, value);
  if constexpr (LANES == STEP) return Fold::template identity<T>();
  const T before = shuffle_up(value, STEP);
  value = shuffle(value, threadIdx.x % 32 - lane + LANES - STEP + lane % STEP);
  return lane >= STEP ? before : Fold::template identity<T>();
}

// A scan reads its terms twice: for their totals, and then for the results. In between it holds a vector's inputs.
// This makes the compiler hold narrow ones packed, as they were loaded, instead of the wider terms that they give.
template <class Inputs> DEV void keep_packed(Inputs& inputs) {
  if constexpr (decltype(inputs.first)::PER_WORD > 1) {
#pragma unroll
    for (u32& word : inputs.first.words) asm("mov.b32 %0, %0;" : "+r"(word));
  }
  keep_packed(inputs.rest);
}
template <template <class> class Stored> DEV void keep_packed(Values<Types<>, Stored>&) {}

// Adds a point's term to `total`, and returns the prefix that the point gets.
template <class Body, class T, class Point> DEV T advance(T& total, Point at) {
  const T earlier = total;
  if (at.number >= at.vector->begin()) total = Body::Fold::combine(total, Body::term(at));
  return Body::EXCLUSIVE ? earlier : total;
}

// A segment of one row, held in the registers of LANES lanes with VECTORS vectors each. The order of its
// arithmetic does not depend on strides or alignment: even PEELED rows are shifted by their number and length alone.
template <class Body, int AXES, int RANK, class Modes, class Index, int LANES, int VECTORS> struct RowSegment {
  using Fold = typename Body::Fold;
  using T = Compute<typename Body::Sum>;
  using Points = PointVector<Body, AXES, RANK, Signed<Index>, Modes>;
  static constexpr int WIDTH = Modes::WIDTH, LENGTH = VECTORS * LANES * WIDTH;

  const ScanParams<Body, AXES, RANK>& p;
  Signed<Index> first[AXES];  // this lane's first point
  int count;                  // how many points of the row are left from there, up to LENGTH
  Points held[VECTORS];
  T earlier[VECTORS];  // the aggregate of all that comes before each vector in the segment

  DEV void place(Index row, Signed<Index> start) {
    unravel<0, AXES - 1>(row, p.domain.sizes, first);
    first[AXES - 1] = start + threadIdx.x % LANES * WIDTH;
    if constexpr (Modes::PEELED) first[AXES - 1] -= (u32(p.shift) + u32(row) * u32(p.row_shift)) % WIDTH;
    count =
        row < Index(p.rows) ? int(least<Signed<Index>>(Signed<Index>(p.domain.length) - first[AXES - 1], LENGTH)) : 0;
  }

  DEV Points vector(int number) const {
    Points vector{&p.domain.operands, {}, count - number * LANES * WIDTH};
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) vector.coordinates[axis] = first[axis];
    vector.coordinates[AXES - 1] += number * LANES * WIDTH;
    vector.skipped = number ? 0 : int(greatest<Signed<Index>>(-first[AXES - 1], 0));
    return vector;
  }

  DEV void prefetch() const {
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) vector(r).prefetch();
  }

  DEV void load() {
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) (held[r] = vector(r)).load();
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) held[r].gather([](auto& at) { Body::term(at); });
  }

  // Returns the segment's aggregate. Terms past the row's end need no masking: they affect only later positions.
  DEV T scan() {
    T total = Fold::template identity<T>();
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) {
      T through = Fold::template identity<T>();
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) advance<Body>(through, held[r].point(i));
      earlier[r] = Fold::combine(total, scan_lanes<Fold, LANES>(through));
      total = Fold::combine(total, through);
    }
    return total;
  }

  // Writes the results, given the aggregate of everything before the segment.
  DEV void store(T before) const {
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) {
      Points own = vector(r), terms = own;
      own.load();
      own.gather([](auto& at) { Body::apply(at, T()); });
      keep_packed(terms.inputs = held[r].inputs);
      terms.gathered = held[r].gathered;
      T total = Fold::template identity<T>();
      own.finish([&](auto& at) {
        Body::apply(at, Fold::combine(Fold::combine(before, earlier[r]), advance<Body>(total, terms.point(at.number))));
      });
    }
  }
};

// For short rows, or very many: LANES lanes scan each row, one segment after another.
template <class Body, int AXES, int RANK, class Modes, class Index, int LANES, int VECTORS> struct ScanRows {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 1;
  using Params = ScanParams<Body, AXES, RANK>;
  using Segment = RowSegment<Body, AXES, RANK, Modes, Index, LANES, VECTORS>;
  using Carry = Total<typename Segment::T>;

  static DEV void run(const Params& p) {
    prefetch_params(p);
    wait_for_previous_kernel();
    Carry carry = Body::Fold::template identity<Carry>();
#pragma unroll 1
    for (Signed<Index> start = 0; start < Signed<Index>(p.domain.length) + (Modes::PEELED ? Modes::WIDTH - 1 : 0);
         start += Segment::LENGTH) {
      Segment segment{p};
      segment.place(Index(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES, start);
      segment.load();
      const Carry total = segment.scan();
      segment.store(typename Segment::T(carry));
      carry = Body::Fold::combine(carry, total);
    }
  }
};

// For a few long rows: each block scans one tile, with decoupled look-back. It also prefetches the inputs of a later
// block into L2, so that memory stays busy while tiles wait for their predecessors.
template <class Body, int AXES, int RANK, class Modes, class Index, int WARPS, int VECTORS, int RESIDENT,
          int RADIX>
struct ScanTiles {
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = RESIDENT;
  using Params = ScanParams<Body, AXES, RANK>;
  using Segment = RowSegment<Body, AXES, RANK, Modes, Index, 32, VECTORS>;
  using Fold = typename Body::Fold;
  using T = typename Segment::T;
  using Tree = TreeLookBack<Fold, T, 32, 1, 4, RADIX>;

  // Whether registers are so few that the look-back needs those which hold addresses and `earlier`.
  static constexpr bool IS_TIGHT = THREADS * RESIDENT > 512;

  static DEV void place(const Params& p, Segment& segment, u32 block) {
    if constexpr (IS_TIGHT) forget(block);
    segment.place(block / u32(p.tiles), (Index(block % u32(p.tiles)) * WARPS + threadIdx.x / 32) * Segment::LENGTH);
  }

  static DEV void run(const Params& p) {
    __shared__ T warp_totals[WARPS];
    __shared__ typename Tree::Shared carry;
    __shared__ T parked[VECTORS][THREADS];
    const int warp = threadIdx.x / 32;
    Segment segment{p};
    place(p, segment, blockIdx.x);
    prefetch_params(p);
    if (p.tiles > 1)
      Tree(p.tile_status, blockIdx.x / u32(p.tiles), p.statuses).prefetch(blockIdx.x % u32(p.tiles), u32(p.tiles));
    wait_for_previous_kernel();
    segment.load();
    const u32 epoch = p.tiles > 1 && threadIdx.x == 0 ? acquire_epoch(p.tile_status) : 0;
    const T own = segment.scan();
    if (threadIdx.x % 32 == 0) warp_totals[warp] = own;
#pragma unroll
    for (int r = 0; r < VECTORS * IS_TIGHT; ++r) parked[r][threadIdx.x] = segment.earlier[r];
    __syncthreads();
    if (p.prefetch_distance) place(p, segment, blockIdx.x + u32(p.prefetch_distance)), segment.prefetch();

    T total = warp_totals[threadIdx.x % WARPS];
    T before = shuffle(scan_lanes<Fold, WARPS>(total), warp);
    if (p.tiles > 1) {
      const u32 tiles = u32(p.tiles);
      if (warp == 0) {
        const Tree tree(p.tile_status, blockIdx.x / tiles, p.statuses);
        const T prefix = tree.exclusive_prefix(blockIdx.x % tiles, tiles, total, shuffle(epoch, 0), carry);
        if (threadIdx.x == 0) **carry = prefix;
      }
      __syncthreads();
      before = Fold::combine(**carry, before);
    }
    place(p, segment, blockIdx.x);
#pragma unroll
    for (int r = 0; r < VECTORS * IS_TIGHT; ++r) segment.earlier[r] = parked[r][threadIdx.x];
    segment.store(before);
  }
};
