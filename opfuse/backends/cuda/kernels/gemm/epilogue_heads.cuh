// The epilogue for rope and a head's norm, where the GEMM's own tiles cannot bring a head's columns together.
#pragma once
#include "kernels/gemm/epilogue_vector.cuh"

// LANES lanes run the epilogue on one head of one row, which starts at `first`. Epilogue is an EpilogueVector, whose
// WIDTH divides PARTNER unless that is 1. accumulators_at(column) returns a Vector of the accumulators from there on.
template <class Epilogue, int LANES = 32, class AccumulatorsAt>
DEV void finish_head(const typename Epilogue::Params& p, const i64 (&first)[4], AccumulatorsAt accumulators_at) {
  using Body = typename Epilogue::Body;
  constexpr int WIDTH = Epilogue::WIDTH;
  HeadSums<Body> sums = {};
  const auto load = [&](Epilogue& vector, int feature) {
    vector.load(p, {first[0], first[1], first[2], first[3] + feature});
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) vector.points[i].sums = sums;
    return accumulators_at(first[3] + feature);
  };
  static_for<Body::FOLDS>([&](auto fold) {
    typename HeadSums<Body>::Sum part = 0;
    for (int feature = threadIdx.x % LANES * WIDTH; feature < Body::HEAD; feature += LANES * WIDTH) {
      Epilogue own;
      const auto values = load(own, feature);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) part += Body::summand(fold, own.points[i], values.at[i]);
    }
    const u32 lanes = ~0u >> (32 - LANES) << (threadIdx.x % 32 / LANES * LANES);
#pragma unroll
    for (int mask = LANES / 2; mask; mask /= 2) part += __shfl_xor_sync(lanes, part, mask);
    sums.at[fold] = part;
  });
  for (int feature = threadIdx.x % LANES * WIDTH; feature < Body::HEAD; feature += LANES * WIDTH) {
    Epilogue own, partner;
    const auto values = load(own, feature);
    if constexpr (Body::PARTNER > 0) {
      constexpr int SWAP = Body::PARTNER < WIDTH;  // neighbours pair up within the vector
      const auto others = load(partner, SWAP ? feature : partner_of<Body>(feature));
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        Body::apply(own.points[i], values.at[i], Body::term(partner.points[i ^ SWAP], others.at[i ^ SWAP]));
    } else {
      own.compute([&](int, int i) { return values.at[i]; });
    }
    own.store(p, {first[0], first[1], first[2], first[3] + feature}, first[0]);
  }
}

// Adds up the splits of K, always in the same order, and runs such an epilogue. A single split may be Stored narrower.
template <class Epilogue, class Stored, int LANES> struct HeadReduction {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1;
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
    const i64 heads[] = {sizes[0], sizes[1], sizes[2], sizes[3] / Body::HEAD};
    i64 first[4];
    unravel<0, 4>(i64(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES, heads, first);
    first[3] *= Body::HEAD;
    wait_for_previous_kernel();
    if (first[0] >= sizes[0]) return;
    const Stored* row = p.partials[0].template address<Stored>({first[0], first[1], first[2]});
    finish_head<Epilogue, LANES>(p.epilogue, first, [&](i64 column) {
      return sum_splits(row + column, sizes[0] * p.partials[0].strides[0], int(p.splits));
    });
  }
};
