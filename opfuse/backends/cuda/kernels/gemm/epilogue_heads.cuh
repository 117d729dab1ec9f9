// The epilogue for rope and a head's norm, where the GEMM's own tiles cannot bring a head's columns together.
#pragma once
#include "kernels/gemm/epilogue_vector.cuh"

// A warp runs the epilogue on one head of one row, which starts at `first`. Epilogue is an EpilogueVector, whose WIDTH
// divides PARTNER unless that is 1. accumulators_at(column) returns a Vector of the accumulators from that column on.
template <class Epilogue, class AccumulatorsAt>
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
    for (int feature = threadIdx.x % 32 * WIDTH; feature < Body::HEAD; feature += 32 * WIDTH) {
      Epilogue own;
      const auto values = load(own, feature);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) part += Body::summand(fold, own.points[i], values.at[i]);
    }
    sums.at[fold] = warp_sum(part);
  });
  for (int feature = threadIdx.x % 32 * WIDTH; feature < Body::HEAD; feature += 32 * WIDTH) {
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

// Adds up the splits of K, always in the same order, and runs such an epilogue. There may be just one split.
template <class Epilogue> struct HeadReduction {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1;
  static constexpr int BATCH = 4;  // splits loaded at once: otherwise their latencies add up
  using Body = typename Epilogue::Body;
  using Accumulator = typename Epilogue::Accumulator;
  using Sums = Vector<Accumulator, Epilogue::WIDTH>;

  struct Params {
#include "kernels/gemm/reduction.py:ReductionParams"
  };

  static DEV Sums sum_splits(const Accumulator* partial, i64 between_splits, int splits) {
    Sums sums = *reinterpret_cast<const Sums*>(partial);
#pragma unroll 1
    for (int split = 1; split < splits; split += BATCH) {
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
    unravel<0, 4>(i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32, heads, first);
    first[3] *= Body::HEAD;
    wait_for_previous_kernel();
    if (first[0] >= sizes[0]) return;
    const Accumulator* row = p.partials[0].template address<Accumulator>({first[0], first[1], first[2]});
    finish_head<Epilogue>(p.epilogue, first, [&](i64 column) {
      return sum_splits(row + column, sizes[0] * p.partials[0].strides[0], int(p.splits));
    });
  }
};
