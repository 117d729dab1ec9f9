// kernel.scatter_reduce with its accumulators in global memory, row-major like the result. Each phase is a launch.
//
// Atomics are the limit here, and a fixed-point sum would take two for each term. So it has a second, coarse sum, whose
// scale is that of the greatest finite term of all. Nearly every term fits that scale exactly, and takes one atomic.
#pragma once
#include "kernels/scatter/tile.cuh"

enum ScatterPhase {
  PREPARE,  // clears the accumulators, and finds the coarse scale
  ADD,      // adds the terms that can be added at once, and raises the peaks by the others
  ADD_FINE,
  FINISH,
};

template <class Spec, class Index, ScatterPhase PHASE> struct GlobalScatter {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 4, UNROLL = 4, SLOT_BITS = 9, SLOTS = 1 << SLOT_BITS;
  static constexpr u32 FREE = ~0u;
  using T = typename Spec::T;
  using A = AccumulatorFor<typename Spec::Fold, Compute<T>>;
  using Peak = typename A::Peak;
  using Sum = typename A::Sum;
  using Tile = ScatterTile<T, Index>;
  using Params = AtomicParams;
  static constexpr bool IS_FIXED_POINT = is_same<A, FixedPointSum>;

  static DEV Peak* peaks(const Params& p) { return static_cast<Peak*>(p.peaks); }
  static DEV Sum* sums(const Params& p) { return static_cast<Sum*>(p.sums); }
  static DEV u32 cell_count(const Params& p) { return u32(p.out.sizes[0] * p.out.sizes[1] * p.out.sizes[2]); }

  // A fixed-point sum's updates are contiguous.
  static DEV void prepare(const Params& p) {
    for (u32 cell = blockIdx.x * THREADS + threadIdx.x; cell < cell_count(p); cell += gridDim.x * THREADS) {
      if constexpr (A::HAS_PEAK) peaks(p)[cell] = 0;
      if constexpr (A::HAS_SUM) sums(p)[cell] = 0;
    }
    if constexpr (IS_FIXED_POINT) {
      const u64 count = p.updates.sizes[0] * p.updates.sizes[1] * p.updates.sizes[2];
      u32 own = 1;
#pragma unroll 8
      for (u64 number = blockIdx.x * THREADS + threadIdx.x; number < count; number += gridDim.x * THREADS) {
        const u32 peak = A::peak_of(widen(static_cast<const T*>(p.updates.data)[number]));
        own = greatest(own, peak < A::INFINITE ? peak : 0);
      }
      __shared__ u32 of_block;
      if (threadIdx.x == 0) of_block = 0;
      __syncthreads();
      own = __reduce_max_sync(ALL_LANES, own);
      if (threadIdx.x % 32 == 0) atomicMax(&of_block, own);
      __syncthreads();
      if (threadIdx.x == 0) p.scales[blockIdx.x] = u8(of_block);
    }
  }

  // Returns the peak of the coarse sums: the greatest of those that the blocks of PREPARE found.
  static DEV u32 coarse_peak(const Params& p) {
    u32 bytes = 0;
    if constexpr (IS_FIXED_POINT)
      for (u32 word = threadIdx.x % 32; word < u32(p.scale_count) / 4; word += 32)
        bytes = __vmaxu4(bytes, reinterpret_cast<const u32*>(p.scales)[word]);
    bytes = __vmaxu4(bytes, bytes >> 16);
    return __reduce_max_sync(ALL_LANES, greatest(bytes & 0xff, bytes >> 8 & 0xff));
  }

  // Returns whether a term has no bits below the unit of the coarse sums.
  static DEV bool is_coarse(const Params& p, Compute<T> x, u32 coarse) {
    if constexpr (IS_FIXED_POINT) return x == 0 || coarse - A::peak_of(x) <= u32(p.bits) - A::SIGNIFICANT_BITS;
    else return A::HAS_SUM;
  }

  // Atomics on one address are serialised, so a block keeps a direct-mapped cache of accumulators. The first
  // destination to ask for a slot keeps it, and a frequent one is likely to ask first.
  static DEV void add(const Params& p) {
    __shared__ u32 owners[SLOTS];
    __shared__ Peak cached_peaks[SLOTS];
    __shared__ Sum cached_sums[SLOTS];
    for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS)
      owners[slot] = FREE, cached_peaks[slot] = 0, cached_sums[slot] = 0;
    __syncthreads();
    const Tile tile(p);
    const u32 coarse = coarse_peak(p), width = u32(p.tile[Tile::COLUMN]), columns = u32(p.out.sizes[2]);
    const u32 corner = tile.place[Tile::BATCH] * u32(p.out.sizes[1]) * columns + u32(tile.first(Tile::COLUMN));

    const auto update = [&](u32 cell, Peak peak, Sum sum) {
      if (A::HAS_PEAK && peak) atomicMax(peaks(p) + cell, peak);
      if (IS_FIXED_POINT && peak) p.fine_sums[cell] = 0;
      if (A::HAS_SUM && sum) atomicAdd((PHASE == ADD ? sums(p) : reinterpret_cast<Sum*>(p.fine_sums)) + cell, sum);
    };
    const auto wanted = [&](auto x) { return PHASE == ADD || !is_coarse(p, x, coarse); };
    tile.for_each_update(wanted, [&](u32 own, auto x) {
      const u32 cell = corner + (width == columns ? own : own / width * columns + own % width);
      Peak peak = 0;
      Sum sum = 0;
      if constexpr (A::HAS_SUM)
        if (PHASE == ADD_FINE || is_coarse(p, x, coarse))
          sum = A::sum_of(x, PHASE == ADD ? coarse : peaks(p)[cell], p.bits);
      if constexpr (A::HAS_PEAK)
        if (PHASE == ADD && !is_coarse(p, x, coarse)) peak = A::peak_of(x);

      const u32 slot = cell * 0x9e3779b1u >> (32 - SLOT_BITS);
      u32 owner = *static_cast<volatile u32*>(owners + slot);
      if (owner == FREE) owner = atomicCAS(owners + slot, FREE, cell);
      if (owner != FREE && owner != cell) update(cell, peak, sum);
      else if (peak) raise_in_shared(cached_peaks[slot], peak);
      else add_in_shared(cached_sums[slot], sum);
    });
    __syncthreads();
    for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS)
      if (owners[slot] != FREE) update(owners[slot], cached_peaks[slot], cached_sums[slot]);
  }

  static DEV void finish(const Params& p) {
    const u32 coarse = coarse_peak(p), first = blockIdx.x * UNROLL * THREADS + threadIdx.x;
    T old[UNROLL];
    Peak peak[UNROLL] = {};
    Sum sum[UNROLL] = {};
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const u32 cell = least(first + i * THREADS, cell_count(p) - 1);
      u32 at[3];
      unravel<0, 3>(cell, p.out.sizes, at);
      if (first + i * THREADS == cell) old[i] = *p.x.template address<T>(at);
      if constexpr (A::HAS_PEAK) peak[i] = peaks(p)[cell];
      if constexpr (A::HAS_SUM) sum[i] = sums(p)[cell];
    }
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const u32 cell = first + i * THREADS;
      if (cell >= cell_count(p)) break;
      Compute<T> result = A::result(IS_FIXED_POINT ? (sum[i] ? coarse : 0) : peak[i], sum[i], p.bits);
      if constexpr (IS_FIXED_POINT)
        if (peak[i]) result += A::result(peak[i], p.fine_sums[cell], p.bits);
      static_cast<T*>(p.out.data)[cell] = narrow<T>(Spec::Fold::combine(widen(old[i]), result));
    }
  }

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    if constexpr (PHASE == PREPARE) prepare(p);
    else if constexpr (PHASE == FINISH) finish(p);
    else add(p);
  }
};
