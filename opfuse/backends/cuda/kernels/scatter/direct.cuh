// kernel.scatter_reduce with few updates, in one launch and with no atomics. LANES threads share an element of the
// result, and combine those updates of its batch and column whose index picks its row.
#pragma once
#include "device/folds.cuh"
#include "device/point.cuh"
#include "kernels/scatter/prefetch.cuh"

// The operands have RANK axes, and the indices pick along AXIS.
// A thread loads UNROLL updates at once, for each of CELLS elements.
template <class Spec, class Index, int RANK, int AXIS, int LANES, int UNROLL, int CELLS> struct DirectScatter {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1;
  using T = typename Spec::T;
  using Fold = typename Spec::Fold;
  using C = Compute<T>;

  struct Params {
#include "kernels/scatter/direct.py:DirectScatterParams"
  };

  static DEV void run(const Params& p) {
    prefetch_params(p);
    p.prefetch.start();
    const u32 first = blockIdx.x * (THREADS / LANES * CELLS) + threadIdx.x / LANES, lane = threadIdx.x % LANES;
    const auto cell = [&](int c) { return first + c * (THREADS / LANES); };
    C totals[CELLS];
    T old[CELLS];
    u32 at[CELLS][RANK];
#pragma unroll
    for (int c = 0; c < CELLS; ++c) unravel<0, RANK>(least(cell(c), u32(p.cells) - 1), p.sizes, at[c]);
    const auto load_old = [&] {
      wait_for_previous_kernel();
#pragma unroll
      for (int c = 0; c < CELLS; ++c)
        if (cell(c) < u32(p.cells) && lane == 0) old[c] = *p.x.template address<T, i32>(at[c]);
    };
    if (!p.loads_early) load_old();
#pragma unroll
    for (int c = 0; c < CELLS; ++c) totals[c] = neutral<Fold, C>();
    const u32 length = u32(p.updates.sizes[AXIS]);
#pragma unroll 1
    for (u32 row = lane; row < length; row += UNROLL * LANES) {
      Index index[CELLS][UNROLL];
      T value[CELLS][UNROLL];
#pragma unroll
      for (int c = 0; c < CELLS; ++c)
#pragma unroll
        for (int i = 0; i < UNROLL; ++i) {
          u32 where[RANK];
#pragma unroll
          for (int axis = 0; axis < RANK; ++axis) where[axis] = axis == AXIS ? row + i * LANES : at[c][axis];
          if (where[AXIS] < length)
            index[c][i] = *p.indices.template address<Index, i32>(where),
            value[c][i] = *p.updates.template address<T, i32>(where);
        }
#pragma unroll
      for (int c = 0; c < CELLS; ++c)
#pragma unroll
        for (int i = 0; i < UNROLL; ++i)
          if (row + i * LANES < length && i64(index[c][i]) == i64(at[c][AXIS]))
            totals[c] = Fold::combine(totals[c], widen(value[c][i]));
    }
    if (p.loads_early) load_old();
#pragma unroll
    for (int c = 0; c < CELLS; ++c) {
      const C total = across_lanes<Fold, LANES>(totals[c]);
      if (cell(c) < u32(p.cells) && lane == 0)
        *p.out.template address<T, i32>(at[c]) = narrow<T>(Fold::combine(widen(old[c]), total));
    }
  }
};
