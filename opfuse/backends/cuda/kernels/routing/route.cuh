// kernel.route: a warp takes a token through the Body, which keeps the token's rows in shared memory.
#pragma once
#include "device/folds.cuh"
#include "device/shared_tiles.cuh"
#include "kernels/ranking/order.cuh"
#include "kernels/routing/counting_sort.cuh"

// Returns to lane i the position of the i-th first of LENGTH elements, for i below PICKS. The earlier wins a tie.
template <class T, bool DESCENDING, int LENGTH, int PICKS, class Read> DEV int pick_in_warp(Read read) {
  constexpr int HELD = ceil_div(LENGTH, 32);
  constexpr u32 NONE = ~0u;
  const u32 lane = threadIdx.x % 32;
  u32 keys[HELD], left = 0, pick = 0;  // `left` has a bit for each element that exists and is not yet picked
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    keys[i] = Order<T, DESCENDING>::key_of(read(least(32 * i + int(lane), LENGTH - 1)));
    left |= u32(32 * i + lane < LENGTH) << i;
  }
#pragma unroll 1
  for (int rank = 0; rank < PICKS; ++rank) {
    u32 key = NONE, position = NONE;
#pragma unroll
    for (int i = HELD - 1; i >= 0; --i)
      if (left >> i & 1 && keys[i] <= key) key = keys[i], position = 32 * i + lane;
    const u32 winner = __reduce_min_sync(ALL_LANES, key == __reduce_min_sync(ALL_LANES, key) ? position : NONE);
    if (winner % 32 == lane) left ^= 1u << winner / 32;
    if (lane == rank) pick = winner;
  }
  return pick;
}

template <class Body, int RANK, int WARPS> struct Route {
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = 1;
  using Rows = typename Body::Row[WARPS];
  static constexpr int SHARED_BYTES = sizeof(Rows);

  struct Params {
#include "kernels/routing/family.py:RouteParams"
  };

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (i64 token = i64(blockIdx.x) * WARPS + threadIdx.x / 32; token < p.tokens; token += i64(gridDim.x) * WARPS)
      Body::apply(p.operands, dynamic_shared<Rows>()[threadIdx.x / 32], token, threadIdx.x % 32);
  }
};

// One block routes a few tokens, and then sorts their choices.
template <class Routing, class Sort> struct RouteAndSort {
  static constexpr int THREADS = Routing::THREADS, BLOCKS_PER_SM = 1, SHARED_BYTES = Routing::SHARED_BYTES;
  static_assert(THREADS == Sort::THREADS);

  struct Params {
#include "kernels/routing/family.py:RouteAndSortParams"
  };

  static DEV void run(const Params& p) {
    Routing::run(p.routing);
    __syncthreads();
    Sort::sort(p.sort);
  }
};
