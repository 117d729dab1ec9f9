// kernel.scatter_reduce with few updates, in one launch and with no atomics. LANES threads share an element of the
// result, and combine those updates of its batch and column whose index picks its row.
#pragma once
#include "device/folds.cuh"
#include "device/point.cuh"

template <class Spec, class Index, int LANES> struct DirectScatter {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, UNROLL = 8;
  using T = typename Spec::T;
  using Fold = typename Spec::Fold;
  using C = Compute<T>;

  struct Params {
#include "kernels/scatter/direct.py:DirectScatterParams"
  };

  static DEV void run(const Params& p) {
    const u32 cell = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, lane = threadIdx.x % LANES;
    const bool exists = cell < p.cells;
    u32 at[3];
    unravel<0, 3>(cell, p.out.sizes, at);
    const u32 first[] = {at[0], lane, at[2]};
    const Index* indices = p.indices.template address<Index>(first);
    const T* updates = p.updates.template address<T>(first);
    const i64 index_step = LANES * p.indices.strides[1], update_step = LANES * p.updates.strides[1];
    wait_for_previous_kernel();

    C total = Fold::template identity<C>();
    if constexpr (is_same<Fold, fold::Sum> && is_float<C>) total = -total;  // -0 keeps the sign of any term
    const C old = exists && lane == 0 ? widen(*p.x.template address<T>(at)) : total;
    for (int left = exists ? int(p.updates.sizes[1]) - int(lane) : 0; left > 0; left -= UNROLL * LANES) {
      Index index[UNROLL];
      T value[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (i * LANES < left) index[i] = indices[i * index_step], value[i] = updates[i * update_step];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (i * LANES < left && i64(index[i]) == i64(at[1])) total = Fold::combine(total, widen(value[i]));
      indices += UNROLL * index_step, updates += UNROLL * update_step;
    }
    total = across_lanes<Fold, LANES>(total);
    if (exists && lane == 0) *p.out.template address<T>(at) = narrow<T>(Fold::combine(old, total));
  }
};
