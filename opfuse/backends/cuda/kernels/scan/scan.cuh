// kernel.scan along the last axis, in one pass over memory. A reversed scan is a negative step.
// `Body` gives the Fold, its element Sum, EXCLUSIVE, term(point), and apply(point, running total).
#pragma once
#include "kernels/scan/look_back.cuh"
#include "device/vector.cuh"

template <class Body, int AXES, int RANK> struct ScanParams {
#include "kernels/scan/family.py:ScanParams"
};

// Over the lanes that are a multiple of STEP before this one, within LANES. Returns what comes before this
// lane's own value, and leaves the total of them all in it.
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

// A stretch of one row in the registers of LANES lanes, RUNS runs to each. The order of its arithmetic does
// not depend on strides or alignment.
template <class Body, int AXES, int RANK, class How, int LANES, int RUNS> struct Stretch {
  using Fold = typename Body::Fold;
  using T = Compute<typename Body::Sum>;
  using OneRun = Run<Body, AXES, RANK, i64, How>;
  static constexpr int WIDTH = How::WIDTH, LENGTH = RUNS * LANES * WIDTH;

  const ScanParams<Body, AXES, RANK>& p;
  i64 first[AXES];  // this lane's first point
  int count;        // from there on
  T items[RUNS][WIDTH];

  DEV void place(i64 row, i64 start) {
    unravel<0, AXES - 1>(row, p.domain.sizes, first);
    first[AXES - 1] = start + threadIdx.x % LANES * WIDTH;
    count = row < p.rows ? int(least<i64>(p.domain.length - first[AXES - 1], LENGTH)) : 0;
  }

  DEV OneRun run(int number) const {
    OneRun run{&p.domain.operands, {}, count - number * LANES * WIDTH};
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) run.coordinates[axis] = first[axis];
    run.coordinates[AXES - 1] += number * LANES * WIDTH;
    return run;
  }

  DEV void prefetch() const {
#pragma unroll
    for (int r = 0; r < RUNS; ++r) run(r).prefetch();
  }

  // What lies past the row's end reaches only later positions, which are not stored.
  DEV void load() {
    OneRun runs[RUNS];
#pragma unroll
    for (int r = 0; r < RUNS; ++r) (runs[r] = run(r)).load();
#pragma unroll
    for (int r = 0; r < RUNS; ++r)
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        auto at = runs[r].point(i);
        items[r][i] = Body::term(at);
      }
  }

  // Scans the stretch as if it began the row, and returns its total.
  DEV T scan() {
    T total = Fold::template identity<T>();
#pragma unroll
    for (int r = 0; r < RUNS; ++r) {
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

  DEV void store(T before) const {
#pragma unroll
    for (int r = 0; r < RUNS; ++r) {
      OneRun own = run(r);
      own.load();
      own.finish([&](auto& at) { Body::apply(at, Fold::combine(before, items[r][at.number])); });
    }
  }
};

// For short rows, or many: a few lanes walk each. A single lane suits rows that lie side by side in memory.
template <class Body, int AXES, int RANK, class How, int LANES, int RUNS> struct ScanRows {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 1;
  using Params = ScanParams<Body, AXES, RANK>;
  using Part = Stretch<Body, AXES, RANK, How, LANES, RUNS>;
  using Carry = Total<typename Part::T>;

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    Carry carry = Body::Fold::template identity<Carry>();
#pragma unroll 1
    for (i64 start = 0; start < p.domain.length; start += Part::LENGTH) {
      Part part{p};
      part.place((i64(blockIdx.x) * THREADS + threadIdx.x) / LANES, start);
      part.load();
      const Carry total = part.scan();
      part.store(typename Part::T(carry));
      carry = Body::Fold::combine(carry, total);
    }
  }
};

// For a few long rows: a block to a tile. A block also sends for the inputs of one that starts later, so that
// memory stays busy while tiles wait for one another.
template <class Body, int AXES, int RANK, class How, int WARPS, int RUNS, int RESIDENT> struct ScanTiles {
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = RESIDENT;
  using Params = ScanParams<Body, AXES, RANK>;
  using Part = Stretch<Body, AXES, RANK, How, 32, RUNS>;
  using Fold = typename Body::Fold;
  using T = typename Part::T;
  using Carry = Total<T>;

  static DEV void place(const Params& p, Part& part, u32 block) {
    forget(block);
    part.place(block / u32(p.tiles), (i64(block % u32(p.tiles)) * WARPS + threadIdx.x / 32) * Part::LENGTH);
  }

  static DEV void run(const Params& p) {
    __shared__ T warp_totals[WARPS];
    __shared__ Carry shared_carry;
    const int warp = threadIdx.x / 32;
    Part part{p};
    place(p, part, blockIdx.x);
    wait_for_previous_kernel();
    const u32 launch = p.tiles > 1 && threadIdx.x == 0 ? join_launch(p.state) : 0;
    part.load();
    const T own = part.scan();
    if (threadIdx.x % 32 == 0) warp_totals[warp] = own;
    __syncthreads();
    if (p.ahead) place(p, part, blockIdx.x + u32(p.ahead)), part.prefetch();

    T total = warp_totals[threadIdx.x % WARPS];
    const T warps_before = shuffle(scan_lanes<Fold, WARPS>(total), warp);
    if (warp == 0 && p.tiles > 1) {
      const u32 tile = blockIdx.x % u32(p.tiles);
      const Carry carry =
          LookBack<Fold, Carry>(p.state, blockIdx.x - tile, shuffle(launch, 0)).total_before(tile, total);
      if (threadIdx.x == 0) shared_carry = carry;
    }
    if (p.tiles > 1) __syncthreads();
    place(p, part, blockIdx.x);
    part.store(p.tiles > 1 ? T(Fold::combine(shared_carry, Carry(warps_before))) : warps_before);
  }
};
