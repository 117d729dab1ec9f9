// kernel.scan along the last axis, in one pass over memory. A reverse scan has negative strides.
// `Body` defines the operator Fold, its element type Sum, EXCLUSIVE, term(point), which returns the value to scan,
// and apply(point, prefix), which writes the results.
#pragma once
#include "kernels/scan/look_back.cuh"
#include "device/vector.cuh"

template <class Body, int AXES, int RANK> struct ScanParams {
#include "kernels/scan/family.py:ScanParams"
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

// A segment of one row, held in the registers of LANES lanes with VECTORS vectors each. The order of its
// arithmetic does not depend on strides or alignment.
template <class Body, int AXES, int RANK, class Modes, int LANES, int VECTORS> struct RowSegment {
  using Fold = typename Body::Fold;
  using T = Compute<typename Body::Sum>;
  using Points = PointVector<Body, AXES, RANK, i64, Modes>;
  static constexpr int WIDTH = Modes::WIDTH, LENGTH = VECTORS * LANES * WIDTH;

  const ScanParams<Body, AXES, RANK>& p;
  i64 first[AXES];  // this lane's first point
  int count;        // how many points of the row are left from there, up to LENGTH
  T items[VECTORS][WIDTH];

  DEV void place(i64 row, i64 start) {
    unravel<0, AXES - 1>(row, p.domain.sizes, first);
    first[AXES - 1] = start + threadIdx.x % LANES * WIDTH;
    count = row < p.rows ? int(least<i64>(p.domain.length - first[AXES - 1], LENGTH)) : 0;
  }

  DEV Points vector(int number) const {
    Points vector{&p.domain.operands, {}, count - number * LANES * WIDTH};
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) vector.coordinates[axis] = first[axis];
    vector.coordinates[AXES - 1] += number * LANES * WIDTH;
    return vector;
  }

  DEV void prefetch() const {
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) vector(r).prefetch();
  }

  // Items past the row's end need no masking: they affect only later positions, which are not stored.
  DEV void load() {
    Points vectors[VECTORS];
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) (vectors[r] = vector(r)).load();
#pragma unroll
    for (int r = 0; r < VECTORS; ++r)
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        auto at = vectors[r].point(i);
        items[r][i] = Body::term(at);
      }
  }

  // Scans the segment in place, as if it began the row, and returns its aggregate.
  DEV T scan() {
    T total = Fold::template identity<T>();
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) {
#pragma unroll
      for (int i = 1; i < WIDTH; ++i) items[r][i] = Fold::combine(items[r][i - 1], items[r][i]);
      T through = items[r][WIDTH - 1];
      const T before = Fold::combine(total, scan_lanes<Fold, LANES>(through));
#pragma unroll
      for (int i = WIDTH - 1; i >= 0; --i) {
        const int last = i - Body::EXCLUSIVE;
        items[r][i] = last < 0 ? before : Fold::combine(before, items[r][greatest(last, 0)]);
      }
      total = Fold::combine(total, through);
    }
    return total;
  }

  // Writes the results, given the aggregate of everything before the segment.
  DEV void store(T before) const {
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) {
      Points own = vector(r);
      own.load();
      own.finish([&](auto& at) { Body::apply(at, Fold::combine(before, items[r][at.number])); });
    }
  }
};

// For short rows, or very many: LANES lanes scan each row, one segment after another. With LANES = 1 the accesses
// coalesce if adjacent rows are adjacent in memory.
template <class Body, int AXES, int RANK, class Modes, int LANES, int VECTORS> struct ScanRows {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 1;
  using Params = ScanParams<Body, AXES, RANK>;
  using Segment = RowSegment<Body, AXES, RANK, Modes, LANES, VECTORS>;
  using Carry = Total<typename Segment::T>;

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    Carry carry = Body::Fold::template identity<Carry>();
#pragma unroll 1
    for (i64 start = 0; start < p.domain.length; start += Segment::LENGTH) {
      Segment segment{p};
      segment.place((i64(blockIdx.x) * THREADS + threadIdx.x) / LANES, start);
      segment.load();
      const Carry total = segment.scan();
      segment.store(typename Segment::T(carry));
      carry = Body::Fold::combine(carry, total);
    }
  }
};

// For a few long rows: each block scans one tile, with decoupled look-back. It also prefetches the inputs of a later
// block into L2, so that memory stays busy while tiles wait for their predecessors.
template <class Body, int AXES, int RANK, class Modes, int WARPS, int VECTORS, int RESIDENT> struct ScanTiles {
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = RESIDENT;
  using Params = ScanParams<Body, AXES, RANK>;
  using Segment = RowSegment<Body, AXES, RANK, Modes, 32, VECTORS>;
  using Fold = typename Body::Fold;
  using T = typename Segment::T;
  using Carry = Total<T>;

  static DEV void place(const Params& p, Segment& segment, u32 block) {
    forget(block);
    segment.place(block / u32(p.tiles), (i64(block % u32(p.tiles)) * WARPS + threadIdx.x / 32) * Segment::LENGTH);
  }

  static DEV void run(const Params& p) {
    __shared__ T warp_totals[WARPS];
    __shared__ Carry shared_carry;
    const int warp = threadIdx.x / 32;
    Segment segment{p};
    place(p, segment, blockIdx.x);
    wait_for_previous_kernel();
    const u32 epoch = p.tiles > 1 && threadIdx.x == 0 ? acquire_epoch(p.tile_status) : 0;
    segment.load();
    const T own = segment.scan();
    if (threadIdx.x % 32 == 0) warp_totals[warp] = own;
    __syncthreads();
    if (p.prefetch_distance) place(p, segment, blockIdx.x + u32(p.prefetch_distance)), segment.prefetch();

    T total = warp_totals[threadIdx.x % WARPS];
    const T warps_before = shuffle(scan_lanes<Fold, WARPS>(total), warp);
    if (warp == 0 && p.tiles > 1) {
      const u32 tile = blockIdx.x % u32(p.tiles);
      const Carry carry =
          LookBack<Fold, Carry>(p.tile_status, blockIdx.x - tile, shuffle(epoch, 0)).exclusive_prefix(tile, total);
      if (threadIdx.x == 0) shared_carry = carry;
    }
    if (p.tiles > 1) __syncthreads();
    place(p, segment, blockIdx.x);
    segment.store(p.tiles > 1 ? T(Fold::combine(shared_carry, Carry(warps_before))) : warps_before);
  }
};
