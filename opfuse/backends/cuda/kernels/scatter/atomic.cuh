// kernel.scatter_reduce by atomics on accumulators, which lie in shared memory or in global memory. Every operand is
// [batches, rows, columns], and an index picks a row. `Spec` gives the element T and the Fold.
#pragma once
#include "device/point.cuh"
#include "device/shared_tiles.cuh"
#include "kernels/scatter/accumulators.cuh"

struct AtomicParams {
#include "kernels/scatter/atomic.py:AtomicParams"
};

// A block's tile: some batches and columns, a slice of the updates' rows, and a range of the destination's rows.
template <class Update, class Index> struct ScatterTile {
  static constexpr int UNROLL = 8;
  enum { BATCH, SLICE, RANGE, COLUMN };

  const AtomicParams& p;
  u32 place[4];

  DEV ScatterTile(const AtomicParams& p) : p(p) { unravel<0, 4>(u32(blockIdx.x), p.grid, place); }
  DEV i64 first(int axis) const { return place[axis] * p.tile[axis]; }

  // Calls visit(cell, value) for each update that lands in the tile. Cells are numbered row-major within the tile.
  template <class Visit> DEV void for_each_update(Visit visit) const {
    const u32 columns = u32(p.tile[COLUMN]), lanes = u32(p.lanes);
    const u32 column = threadIdx.x % columns, lane = threadIdx.x / columns % lanes, batch = threadIdx.x / columns / lanes;
    const i64 at[] = {first(BATCH) + batch, first(SLICE) + lane, first(COLUMN) + column};
    if (batch >= p.tile[BATCH] || at[0] >= p.updates.sizes[0] || at[2] >= p.updates.sizes[2]) return;
    const Index* indices = p.indices.data ? p.indices.template address<Index>(at) : nullptr;
    const Update* updates = p.updates.template address<Update>(at);
    const i64 index_step = lanes * p.indices.strides[1], update_step = lanes * p.updates.strides[1];
    const u64 rows = least(p.tile[RANGE], p.out.sizes[1] - first(RANGE));
    const u32 first_cell = batch * u32(p.tile[RANGE]) * columns + column;
    for (i64 left = least(p.tile[SLICE], p.updates.sizes[1] - first(SLICE)) - lane; left > 0; left -= UNROLL * lanes) {
      const u32 count = u32(least<i64>(left, UNROLL * lanes));
      Index index[UNROLL];
      Update value[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (i * lanes < count) index[i] = indices ? indices[i * index_step] : 0, value[i] = updates[i * update_step];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (i * lanes < count)
          if (const u64 row = u64(i64(index[i])) - first(RANGE); row < rows)
            visit(first_cell + u32(row) * columns, widen(value[i]));
      indices += UNROLL * index_step, updates += UNROLL * update_step;
    }
  }
};

// Each block accumulates its tile in shared memory, and combines that with x. If the updates have several slices, it
// has no x, and stores partial results for another launch, whose updates they are.
template <class Spec, class Update, class Index, class Out, int THREADS_, int CELLS> struct SharedScatter {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1024 / THREADS;
  using T = typename Spec::T;
  using A = AccumulatorFor<typename Spec::Fold, Compute<T>>;
  using Tile = ScatterTile<Update, Index>;
  using Params = AtomicParams;

  struct Cells {
    typename A::Sum sums[A::HAS_SUM ? CELLS : 2];
    typename A::Peak peaks[A::HAS_PEAK ? CELLS : 2];
  };
  static constexpr int SHARED_BYTES = sizeof(Cells);

  static DEV void run(const Params& p) {
    Cells& cells = dynamic_shared<Cells>();
    const Tile tile(p);
    const u32 rows = u32(p.tile[Tile::RANGE]), columns = u32(p.tile[Tile::COLUMN]);
    const u32 count = u32(p.tile[Tile::BATCH]) * rows * columns;
    const auto peak = [&](u32 cell) { return A::HAS_PEAK ? cells.peaks[cell] : 0; };
    for (u32 cell = threadIdx.x; cell < count; cell += THREADS) {
      if constexpr (A::HAS_PEAK) cells.peaks[cell] = 0;
      if constexpr (A::HAS_SUM) cells.sums[cell] = 0;
    }
    __syncthreads();
    wait_for_previous_kernel();
    if constexpr (A::HAS_PEAK) {
      tile.for_each_update([&](u32 cell, auto x) { raise_in_shared(cells.peaks[cell], A::peak_of(x)); });
      __syncthreads();
    }
    if constexpr (A::HAS_SUM) {
      tile.for_each_update([&](u32 cell, auto x) { add_in_shared(cells.sums[cell], A::sum_of(x, peak(cell), p.bits)); });
      __syncthreads();
    }
#pragma unroll 4
    for (u32 cell = threadIdx.x; cell < count; cell += THREADS) {
      const i64 batch = tile.first(Tile::BATCH) + cell / columns / rows;
      const i64 at[] = {batch, tile.first(Tile::RANGE) + cell / columns % rows, tile.first(Tile::COLUMN) + cell % columns};
      Out* out = p.out.template checked_address<Out>(at[0], at[1], at[2]);
      if (!out) continue;
      Compute<T> result = A::result(peak(cell), A::HAS_SUM ? cells.sums[cell] : 0, p.bits);
      if (p.x.data) result = Spec::Fold::combine(widen(*p.x.template address<T>(at)), result);
      out[tile.place[Tile::SLICE] * p.slice_stride] = narrow<Out>(result);
    }
  }
};

enum ScatterPhase { CLEAR, RAISE_PEAKS, ADD_SUMS, FINISH };

// The accumulators lie in global memory, row-major like the result, and each phase is a launch. A tile is a slice of
// one batch, with all the rows. Atomics on one address are serialised, so a block keeps a small direct-mapped cache of
// accumulators. The first destination to ask for a slot keeps it, and a frequent one is likely to ask first.
template <class Spec, class Index, ScatterPhase PHASE> struct GlobalScatter {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 4, SLOT_BITS = 8, CELLS_PER_THREAD = 4;
  static constexpr u32 FREE = ~0u;
  using T = typename Spec::T;
  using A = AccumulatorFor<typename Spec::Fold, Compute<T>>;
  using Tile = ScatterTile<T, Index>;
  using Params = AtomicParams;
  using Cached = Either<PHASE == RAISE_PEAKS, typename A::Peak, typename A::Sum>;
  static_assert(THREADS == 1 << SLOT_BITS);

  static DEV typename A::Peak* peaks(const Params& p) { return static_cast<typename A::Peak*>(p.peaks); }
  static DEV typename A::Sum* sums(const Params& p) { return static_cast<typename A::Sum*>(p.sums); }

  static DEV void accumulate(const Params& p) {
    __shared__ u32 owners[THREADS];
    __shared__ Cached cache[THREADS];
    owners[threadIdx.x] = FREE, cache[threadIdx.x] = 0;
    __syncthreads();
    wait_for_previous_kernel();
    const Tile tile(p);
    const u32 width = u32(p.tile[Tile::COLUMN]), columns = u32(p.out.sizes[2]);
    const u32 corner = tile.place[Tile::BATCH] * u32(p.out.sizes[1]) * columns + u32(tile.first(Tile::COLUMN));
    const auto apply = [&](u32 cell, Cached term) {
      if constexpr (PHASE == RAISE_PEAKS) atomicMax(peaks(p) + cell, term);
      else atomicAdd(sums(p) + cell, term);
    };
    tile.for_each_update([&](u32 own, auto x) {
      const u32 cell = corner + (width == columns ? own : own / width * columns + own % width);
      const u32 slot = cell * 0x9e3779b1u >> (32 - SLOT_BITS);
      u32 owner = *static_cast<volatile u32*>(owners + slot);
      if (owner == FREE) owner = atomicCAS(owners + slot, FREE, cell);
      const bool is_cached = owner == FREE || owner == cell;
      if constexpr (PHASE == RAISE_PEAKS) {
        is_cached ? raise_in_shared(cache[slot], A::peak_of(x)) : apply(cell, A::peak_of(x));
      } else {
        const Cached term = A::sum_of(x, A::HAS_PEAK ? peaks(p)[cell] : 0, p.bits);
        is_cached ? add_in_shared(cache[slot], term) : apply(cell, term);
      }
    });
    __syncthreads();
    if (owners[threadIdx.x] != FREE) apply(owners[threadIdx.x], cache[threadIdx.x]);
  }

  static DEV void clear_or_finish(const Params& p) {
    const u32 count = u32(p.out.sizes[0] * p.out.sizes[1] * p.out.sizes[2]);
    wait_for_previous_kernel();
    Compute<T> results[CELLS_PER_THREAD];
    const auto cell_at = [](int i) { return (blockIdx.x * CELLS_PER_THREAD + i) * THREADS + threadIdx.x; };
#pragma unroll
    for (int i = 0; i < CELLS_PER_THREAD; ++i) {
      const u32 cell = cell_at(i);
      if (cell >= count) continue;
      if constexpr (PHASE == CLEAR) {
        if constexpr (A::HAS_PEAK) peaks(p)[cell] = 0;
        if constexpr (A::HAS_SUM) sums(p)[cell] = 0;
      } else {
        u32 at[3];
        unravel<0, 3>(cell, p.out.sizes, at);
        const auto own = A::result(A::HAS_PEAK ? peaks(p)[cell] : 0, A::HAS_SUM ? sums(p)[cell] : 0, p.bits);
        results[i] = Spec::Fold::combine(widen(*p.x.template address<T>(at)), own);
      }
    }
#pragma unroll
    for (int i = 0; i < CELLS_PER_THREAD; ++i)
      if (PHASE == FINISH && cell_at(i) < count) static_cast<T*>(p.out.data)[cell_at(i)] = narrow<T>(results[i]);
  }

  static DEV void run(const Params& p) {
    if constexpr (PHASE == CLEAR || PHASE == FINISH) clear_or_finish(p);
    else accumulate(p);
  }
};
