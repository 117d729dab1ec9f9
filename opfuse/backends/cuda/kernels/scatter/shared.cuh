// kernel.scatter_reduce with its accumulators in shared memory. Every operand is [batches, rows, columns], and an index
// picks a row. `Spec` gives the element T and the Fold.
#pragma once
#include "device/point.cuh"
#include "device/shared_tiles.cuh"
#include "kernels/scatter/accumulators.cuh"
#include "kernels/scatter/atomic.cuh"
#include "kernels/scatter/marks.cuh"
#include "kernels/scatter/prefetch.cuh"
#include "kernels/scatter/runs.cuh"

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
  u32 rows, extents[3], count, done = 0, first_cell = 0;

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
      batch.cells[i] = exists ? at[0] * u32(p.cells[1].size * p.cells[2].size) + at[2] + first_cell : NO_CELL;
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

// The same for a LINE of which few updates fall in the block's range. It first finds those by their indices alone.
template <class Tile, class Index, class Found> struct UpdatesInRange : Tile {
  Found found;

  DEV IndexLine<Index> line() const {
    return {reinterpret_cast<const u8*>(this->indices), u32(this->p.indices.strides[1] * sizeof(Index)), this->count};
  }

  DEV void find() {
    found.find(line(), [&](u64 row) { return (row >> 32 == 0) & (u32(row) - u32(this->first_row) < this->rows); });
  }

  template <class C, int COUNT> DEV bool next(UpdateBatch<C, COUNT>& batch) {
    if (!found.bits) return false;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const bool exists = found.bits;
      const u32 number = found.take(), cell = u32(line()[number]) - u32(this->first_row) + this->first_cell;
      batch.cells[i] = exists ? cell : NO_CELL;
      batch.terms[i] = widen(this->updates[i32(number) * i32(this->p.updates.strides[1])]);
    }
    return true;
  }
};

// Each block accumulates its tile in shared memory, and combines that with x. If the updates have several slices, it
// has no x, and stores partial results for another launch, whose updates they are. Slices of integers instead meet in
// `out`, by ATOMIC operations. If a tile is one run of addresses, the same in x and `out`, HELD and ALIGNED are as in
// CellRuns; otherwise HELD is 0. A thread marks SCANNED indices as in UpdatesInRange, or none.
template <class Spec, class Update, class Index, class Offset, class Out, int THREADS_, int CELLS, int BATCH, bool LINE,
          int SCANNED, int HELD, bool ALIGNED, bool ATOMIC>
struct SharedScatter {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1024 / THREADS;
  using T = typename Spec::T;
  using Cells = Accumulators<typename Spec::Fold, T, CELLS, THREADS>;
  using Params = SharedScatterParams;
  static constexpr int SHARED_BYTES = sizeof(Cells);

  static DEV void run(const Params& p) {
    prefetch_params(p);
    p.prefetch.start();
    Cells& cells = dynamic_shared<Cells>();
    u32 place[4];
    unravel<0, 4>(u32(blockIdx.x), p.grid, place);
    using Tile = TileUpdates<Update, Index, Offset, THREADS, LINE>;
    Either<SCANNED == 0, Tile, UpdatesInRange<Tile, Index, Marks<THREADS, SCANNED>>> updates{Tile(p, place)};
    const i64 corner[] = {place[BATCHES] * p.cells[0].size, updates.first_row, place[STRIPS] * p.cells[2].size};
    const T* x = p.x.template address<T, Offset>(corner);
    Out* out = p.out.template address<Out, Offset>(corner) + place[SLICES] * p.slice_stride;
    const u32 skipped = updates.first_cell = HELD ? u64(out) / sizeof(T) % RUN_WIDTH : 0;
    const u32 count =
        skipped + updates.extents[0] * (HELD ? updates.rows : u32(p.cells[1].size)) * u32(p.cells[2].size);
    const auto position = [](u32 cell) { return cell; };
    CellRuns<typename Spec::Fold, T, THREADS, greatest(HELD, 1), ALIGNED, decltype(position)> runs = {
        x - skipped, reinterpret_cast<T*>(out) - skipped, count, skipped, count, position};
    cells.clear(count);
    if (!p.loads_early) wait_for_previous_kernel();
    const bool holds_x =
        (HELD * sizeof(T) <= 8 || (BATCH <= 4 && SCANNED <= 8)) && !p.loads_early;  // beside the updates
    if (HELD && holds_x) runs.load();
    if (HELD && !p.loads_early) runs.prefetch(holds_x * HELD);
    if constexpr (SCANNED > 0) updates.find();
    cells.template accumulate<BATCH>(int(p.bits), updates);
    if (p.loads_early) wait_for_previous_kernel();
    if (HELD && !holds_x) runs.load();

    if constexpr (ATOMIC) {
#pragma unroll 1
      for (u32 cell = threadIdx.x; cell < count; cell += THREADS) {
        u32 at[3];
        unravel<0, 3>(cell, p.cells, at);
        if (const T total = cells.result(cell, 0); total != Spec::Fold::template identity<T>())
          AtomicScatter<Spec, Index, 1>::combine(out + offset_in<Offset>(p.out, at), total);
      }
    } else if constexpr (HELD > 0) {
      runs.store(cells, int(p.bits));
    } else {
      cells.template store<4, Out>(count, int(p.bits), p.x.data, [&](u32 cell, const T*& source, Out*& target) {
        u32 at[3];
        unravel<0, 3>(cell, p.cells, at);
        source = x + offset_in<Offset>(p.x, at), target = out + offset_in<Offset>(p.out, at);
        return at[1] < updates.rows && at[2] < updates.extents[2];
      });
    }
  }
};
