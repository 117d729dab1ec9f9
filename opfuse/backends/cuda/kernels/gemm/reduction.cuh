// The kernels that finish a GEMM whose main loop has stored its accumulators.
#pragma once
#include "kernels/gemm/epilogue_heads.cuh"
#include "kernels/gemm/horizontal_fusion.cuh"

struct BlockRange {
#include "kernels/gemm/reduction.py:BlockRange"
};

// Adds up the splits of K, always in the same order, and runs the epilogue. LANES threads share a vector's splits.
template <class Epilogue, int LANES, class Index> struct SplitKReduction {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, SHARED_BYTES = 0, WIDTH = Epilogue::WIDTH;
  static constexpr int BATCH = WIDTH > 1 ? 8 : 16;  // splits loaded at once: otherwise their latencies add up
  using Body = typename Epilogue::Body;
  using Accumulator = typename Epilogue::Accumulator;
  using Sums = Vector<Accumulator, WIDTH>;

  struct Params {
#include "kernels/gemm/reduction.py:ReductionParams"
  };

  static DEV Sums sum_at(const Params& p, int product, const i64 (&where)[4]) {
    const i64 between_splits = p.epilogue.sizes()[0] * p.partials[product].strides[0];
    const int lane = threadIdx.x % LANES;
    const Accumulator* partial = p.partials[product].template address<Accumulator>(where) + lane * between_splits;
    Sums sums = {};
#pragma unroll 1
    for (int left = int(p.splits) - lane; left > 0; left -= BATCH * LANES, partial += BATCH * LANES * between_splits) {
      Accumulator terms[WIDTH][BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const Sums loaded = i * LANES < left ? *reinterpret_cast<const Sums*>(partial + i * LANES * between_splits) : Sums{};
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) terms[j][i] = loaded.at[j];
      }
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) sums.at[j] = op::add(sums.at[j], pairwise_sum(terms[j]));
    }
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2)
      for (Accumulator& sum : sums.at) sum = op::add(sum, shuffle_xor(sum, mask));
    return sums;
  }

  static DEV void run(const Params& p) {
    static_assert(LANES == 1 || LANES == 32, "the lanes of a warp that shuffles must return together");
    i64 where[4];
    unravel<0, 4>(Index(blockIdx.x - p.scheduler.first_block) * (THREADS / LANES) + threadIdx.x / LANES, p.pieces, where);
    where[3] *= WIDTH;
    wait_for_previous_kernel();
    if (where[0] >= p.epilogue.sizes()[0]) return;
    Epilogue own;
    own.load(p.epilogue, where);
    Sums sums[Body::PRODUCTS];
#pragma unroll
    for (int product = 0; product < Body::PRODUCTS; ++product) sums[product] = sum_at(p, product, where);
    own.compute([&](int product, int i) { return sums[product].at[i]; });
    if (threadIdx.x % LANES == 0) own.store(p.epilogue, where, where[0]);
  }
};

// Adds up the splits of K, always in the same order, and runs an epilogue that needs whole heads.
// There may be just one split, and then it may be Stored in a narrower type.
template <class Epilogue, class Stored, int LANES, class Index> struct HeadReduction {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, SHARED_BYTES = 0;
  static constexpr int BATCH = 4;  // splits loaded at once: otherwise their latencies add up
  using Body = typename Epilogue::Body;
  using Accumulator = typename Epilogue::Accumulator;
  using Sums = Vector<Accumulator, Epilogue::WIDTH>;

  struct Params {
#include "kernels/gemm/reduction.py:ReductionParams"
  };

  static DEV Sums sum_splits(const Stored* partial, i64 between_splits, int splits) {
    const auto first = *reinterpret_cast<const Vector<Stored, Epilogue::WIDTH>*>(partial);
    Sums sums;
#pragma unroll
    for (int i = 0; i < Epilogue::WIDTH; ++i) sums.at[i] = widen(first.at[i]);
#pragma unroll 1
    for (int split = 1; is_same<Stored, Accumulator> && split < splits; split += BATCH) {
      Sums terms[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (split + i < splits) terms[i] = *reinterpret_cast<const Sums*>(partial + (split + i) * between_splits);
#pragma unroll
      for (int i = 0; i < BATCH * Epilogue::WIDTH; ++i) {
        Accumulator& sum = sums.at[i % Epilogue::WIDTH];
        sum = op::add(sum, terms[i / Epilogue::WIDTH].at[i % Epilogue::WIDTH]);
      }
    }
    return sums;
  }

  static DEV void run(const Params& p) {
    const i64* sizes = p.epilogue.sizes();
    i64 first[4];
    unravel<0, 4>(Index(blockIdx.x - p.scheduler.first_block) * (THREADS / LANES) + threadIdx.x / LANES, p.pieces, first);
    first[3] *= Body::HEAD;
    wait_for_previous_kernel();
    if (first[0] >= sizes[0]) return;
    const Stored* row = p.partials[0].template address<Stored>({first[0], first[1], first[2]});
    finish_head<Epilogue, LANES>(p.epilogue, first, [&](i64 column) {
      return sum_splits(row + column, sizes[0] * p.partials[0].strides[0], int(p.splits));
    });
  }
};
