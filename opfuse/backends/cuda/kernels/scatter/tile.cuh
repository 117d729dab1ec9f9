// What the scatters by atomics share. Every operand is [batches, rows, columns], and an index picks a row. `Spec` gives
// the element T and the Fold.
#pragma once
#include "device/point.cuh"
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
  // Only those that are `wanted` are visited, and the others' indices are not loaded.
  template <class Wanted, class Visit> DEV void for_each_update(Wanted wanted, Visit visit) const {
    const u32 columns = u32(p.tile[COLUMN]), lanes = u32(p.lanes);
    const u32 column = threadIdx.x % columns, lane = threadIdx.x / columns % lanes;
    const u32 batch = threadIdx.x / columns / lanes;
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
        if (i * lanes < count) value[i] = updates[i * update_step];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        index[i] = i * lanes >= count || !wanted(widen(value[i])) ? Index(-1) : indices ? indices[i * index_step] : 0;
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (const u64 row = u64(i64(index[i])) - first(RANGE); row < rows)
          visit(first_cell + u32(row) * columns, widen(value[i]));
      indices += UNROLL * index_step, updates += UNROLL * update_step;
    }
  }

  template <class Visit> DEV void for_each_update(Visit visit) const {
    for_each_update([](auto) { return true; }, visit);
  }
};
