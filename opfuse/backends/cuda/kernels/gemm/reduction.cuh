// The kernel that finishes a split-K GEMM.
#pragma once
#include "kernels/gemm/epilogue_vector.cuh"

// Adds up the splits of K, always in the same order, and runs the epilogue. LANES threads share an element's splits.
template <class Body, int LANES> struct SplitKReduction {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1;
  static constexpr int BATCH = 16;  // splits loaded at once: otherwise their latencies add up
  using Epilogue = EpilogueVector<Body, 1, 0>;
  using Accumulator = typename Epilogue::Accumulator;

  struct Params {
#include "kernels/gemm/reduction.py:ReductionParams"
  };

  static DEV Accumulator sum_at(const Params& p, int product, const i64 (&where)[4]) {
    const i64 between_splits = p.epilogue.sizes()[0] * p.partials[product].strides[0];
    const int lane = threadIdx.x % LANES;
    const Accumulator* partial = p.partials[product].template address<Accumulator>(where) + lane * between_splits;
    Accumulator sum = 0;
#pragma unroll 1
    for (int left = int(p.splits) - lane; left > 0; left -= BATCH * LANES, partial += BATCH * LANES * between_splits) {
      Accumulator terms[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) terms[i] = i * LANES < left ? partial[i * LANES * between_splits] : 0;
      sum = op::add(sum, pairwise_sum(terms));
    }
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2) sum = op::add(sum, shuffle_xor(sum, mask));
    return sum;
  }

  static DEV void run(const Params& p) {
    static_assert(LANES == 1 || LANES == 32, "the lanes of a warp that shuffles must return together");
    i64 where[4];
    unravel<0, 4>((i64(blockIdx.x) * THREADS + threadIdx.x) / LANES, p.epilogue.sizes(), where);
    wait_for_previous_kernel();
    if (where[0] >= p.epilogue.sizes()[0]) return;
    Epilogue own;
    own.load(p.epilogue, where);
    own.compute([&](int product, int) { return sum_at(p, product, where); });
    if (threadIdx.x % LANES == 0) own.store(p.epilogue, where, where[0]);
  }
};
