// kernel.scatter_reduce with its accumulators in shared memory.
#pragma once
#include "device/shared_tiles.cuh"
#include "kernels/scatter/tile.cuh"

// Each block accumulates its tile in shared memory, and combines that with x. If the updates have several slices, it
// has no x, and stores partial results for another launch, whose updates they are.
template <class Spec, class Update, class Index, class Out, int THREADS_, int CELLS> struct SharedScatter {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1024 / THREADS, UNROLL = 4;
  using T = typename Spec::T;
  using A = AccumulatorFor<typename Spec::Fold, Compute<T>>;
  using Tile = ScatterTile<Update, Index>;
  using Params = AtomicParams;

  struct Cells {
    typename A::Sum sums[A::HAS_SUM ? CELLS : 2];
    typename A::Peak peaks[A::HAS_PEAK ? CELLS : 2];
  };
  static constexpr int SHARED_BYTES = sizeof(Cells);

  // Returns the cell's address in `out`, or null if it lies outside, and gives its address in x.
  static DEV Out* locate(const Params& p, const Tile& tile, u32 cell, const T*& source) {
    const u32 rows = u32(p.tile[Tile::RANGE]), columns = u32(p.tile[Tile::COLUMN]);
    if (p.is_contiguous) {
      const i64 number = tile.first(Tile::BATCH) * (rows * columns) + cell;
      source = static_cast<const T*>(p.x.data) + number;
      return number < p.out.sizes[0] * (rows * columns) ? static_cast<Out*>(p.out.data) + number : nullptr;
    }
    const u32 row = cell / columns, batch = row / rows;
    const i64 at[] = {tile.first(Tile::BATCH) + batch, tile.first(Tile::RANGE) + (row - batch * rows),
                      tile.first(Tile::COLUMN) + (cell - row * columns)};
    source = p.x.template address<T>(at);
    return p.out.template checked_address<Out>(at[0], at[1], at[2]);
  }

  static DEV void run(const Params& p) {
    Cells& cells = dynamic_shared<Cells>();
    const Tile tile(p);
    const u32 count = u32(p.tile[Tile::BATCH] * p.tile[Tile::RANGE] * p.tile[Tile::COLUMN]);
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
      const auto add = [&](u32 cell, auto x) { add_in_shared(cells.sums[cell], A::sum_of(x, peak(cell), p.bits)); };
      tile.for_each_update(add);
      __syncthreads();
    }
    for (u32 first = threadIdx.x; first < count; first += UNROLL * THREADS) {
      Out* targets[UNROLL];
      T old[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        const u32 cell = first + i * THREADS;
        const T* source;
        targets[i] = cell < count ? locate(p, tile, cell, source) : nullptr;
        if (targets[i] && p.x.data) old[i] = *source;
      }
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        if (!targets[i]) continue;
        const u32 cell = first + i * THREADS;
        Compute<T> result = A::result(peak(cell), A::HAS_SUM ? cells.sums[cell] : 0, p.bits);
        if (p.x.data) result = Spec::Fold::combine(widen(old[i]), result);
        targets[i][tile.place[Tile::SLICE] * p.slice_stride] = narrow<Out>(result);
      }
    }
  }
};
