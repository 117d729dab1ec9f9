// kernel.scatter_reduce with its accumulators in shared memory. Every operand is [batches, rows, columns], and an index
// picks a row. `Spec` gives the element T and the Fold.
#pragma once
#include "device/point.cuh"
#include "device/shared_tiles.cuh"
#include "kernels/scatter/accumulators.cuh"
#include "kernels/scatter/atomic.cuh"

struct SharedScatterParams {
#include "kernels/scatter/shared.py:SharedScatterParams"
};

enum ScatterAxis { BATCHES, SLICES, RANGES, STRIPS };

template <class Offset> DEV Offset offset_in(const Operand<3>& of, const u32 (&at)[3]) {
  return op::add(op::add(op::mul<Offset>(at[0], of.strides[0]), op::mul<Offset>(at[1], of.strides[1])),
                 op::mul<Offset>(at[2], of.strides[2]));
}

// The updates of a block's tile: some batches and columns, a slice of the updates' rows, and a range of the
// destination's rows. Cells are numbered row-major within it. A LINE is a tile of one batch and one column.
template <class Update, class Index, class Offset, int THREADS, bool LINE> struct TileUpdates {
  const SharedScatterParams& p;
  const Index* indices;  // null if they are all 0
  const Update* updates;
  i64 first_row;
  u32 rows, extents[3], count, done = 0;

  DEV TileUpdates(const SharedScatterParams& p, const u32 (&place)[4]) : p(p) {
    const i64 corner[] = {place[BATCHES] * p.tile[0].size, place[SLICES] * p.tile[1].size,
                          place[STRIPS] * p.tile[2].size};
    indices = p.indices.data ? p.indices.template address<Index, Offset>(corner) : nullptr;
    updates = p.updates.template address<Update, Offset>(corner);
    first_row = place[RANGES] * p.cells[1].size, rows = u32(least(p.cells[1].size, p.out.sizes[1] - first_row));
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      extents[axis] = u32(least(p.tile[axis].size, p.updates.sizes[axis] - corner[axis]));
    count = LINE ? extents[1] : extents[0] * u32(p.tile[1].size) * u32(p.tile[2].size);
  }

  template <class C, int COUNT> DEV bool next(UpdateBatch<C, COUNT>& batch) {
    if (done + threadIdx.x >= count) return false;
    Index index[COUNT];
    Update value[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const u32 number = done + i * THREADS + threadIdx.x;
      u32 at[] = {0, number, 0};
      if constexpr (!LINE) unravel<0, 3>(number, p.tile, at);
      const bool exists = number < count && (LINE || (at[1] < extents[1] && at[2] < extents[2]));
      index[i] = !exists ? Index(-1) : indices ? indices[offset_in<Offset>(p.indices, at)] : 0;
      value[i] = exists ? updates[offset_in<Offset>(p.updates, at)] : Update{};
      batch.cells[i] = exists ? at[0] * u32(p.cells[1].size * p.cells[2].size) + at[2] : NO_CELL;
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const u64 row = u64(i64(index[i])) - first_row;
      const bool lands = row < rows && batch.cells[i] != NO_CELL;
      batch.cells[i] = lands ? batch.cells[i] + u32(row) * (LINE ? 1 : u32(p.cells[2].size)) : NO_CELL;
      batch.terms[i] = widen(value[i]);
    }
    return done += COUNT * THREADS, true;
  }
};

// Each block accumulates its tile in shared memory, and combines that with x. If the updates have several slices, it
// has no x, and stores partial results for another launch, whose updates they are. A tile is CONTIGUOUS if it is one
// run of addresses, the same in x and `out`. Slices of integers instead meet in `out`, by ATOMIC operations.
template <class Spec, class Update, class Index, class Offset, class Out, int THREADS_, int CELLS, int BATCH, bool LINE,
          bool CONTIGUOUS, bool ATOMIC>
struct SharedScatter {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1024 / THREADS;
  using T = typename Spec::T;
  using Cells = Accumulators<typename Spec::Fold, T, CELLS, THREADS>;
  using Params = SharedScatterParams;
  static constexpr int SHARED_BYTES = sizeof(Cells);

  static DEV void run(const Params& p) {
    prefetch_params(p);
    Cells& cells = dynamic_shared<Cells>();
    u32 place[4];
    unravel<0, 4>(u32(blockIdx.x), p.grid, place);
    const TileUpdates<Update, Index, Offset, THREADS, LINE> updates(p, place);
    const i64 corner[] = {place[BATCHES] * p.cells[0].size, updates.first_row, place[STRIPS] * p.cells[2].size};
    const u32 count = updates.extents[0] * (CONTIGUOUS ? updates.rows : u32(p.cells[1].size)) * u32(p.cells[2].size);
    const T* x = p.x.template address<T, Offset>(corner);
    Out* out = p.out.template address<Out, Offset>(corner) + place[SLICES] * p.slice_stride;
    cells.clear(count);
    if (!p.loads_early) wait_for_previous_kernel();
    if constexpr (CONTIGUOUS) {
#pragma unroll 1
      for (u32 cell = threadIdx.x * (32 / sizeof(T)); cell < count; cell += THREADS * (32 / sizeof(T)))
        prefetch_to_l2(x + cell);
    }
    cells.template accumulate<BATCH>(int(p.bits), updates);
    if (p.loads_early) wait_for_previous_kernel();

    if constexpr (ATOMIC) {
#pragma unroll 1
      for (u32 cell = threadIdx.x; cell < count; cell += THREADS) {
        u32 at[3];
        unravel<0, 3>(cell, p.cells, at);
        if (const T total = cells.result(cell, 0); total != Spec::Fold::template identity<T>())
          AtomicScatter<Spec, Index, 1>::combine(out + offset_in<Offset>(p.out, at), total);
      }
    } else if constexpr (CONTIGUOUS) {
      const auto locate = [&](int cell, const T*& source, Out*& target) {
        return source = x + cell, target = out + cell, true;
      };
      cells.template store<8, Out>(count, u64(out) / sizeof(Out) % 32, int(p.bits), true, locate);
    } else {
      cells.template store<4, Out>(count, 0, int(p.bits), p.x.data, [&](u32 cell, const T*& source, Out*& target) {
        u32 at[3];
        unravel<0, 3>(cell, p.cells, at);
        source = x + offset_in<Offset>(p.x, at), target = out + offset_in<Offset>(p.out, at);
        return at[1] < updates.rows && at[2] < updates.extents[2];
      });
    }
  }
};
