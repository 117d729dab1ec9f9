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
