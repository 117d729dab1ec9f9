// Runs several GEMMs in one launch, each on its own range of blocks. Neighbours of one type share their code.
#pragma once
#include "device/core.cuh"

template <class First_, class... Rest> struct HorizontalFusion {
  using First = First_;
  using Others = HorizontalFusion<Rest...>;
  static constexpr int THREADS = First::THREADS, BLOCKS_PER_SM = First::BLOCKS_PER_SM;
  static constexpr int SHARED_BYTES = greatest(First::SHARED_BYTES, Others::SHARED_BYTES);

  struct Params {
#include "kernels/gemm/tensor_cores.py:HorizontalFusionParams"
  };

  static DEV const auto* first_params(const Params& p) { return &p.first; }
  static DEV void run(const Params& p) { dispatch(p, &p.first); }

  // `chosen` are this block's parameters, unless it belongs to a GEMM after the first.
  static DEV void dispatch(const Params& p, const typename First::Params* chosen) {
    const bool is_later = blockIdx.x >= p.first.scheduler.first_block + p.first.scheduler.blocks;
    if constexpr (is_same<First, typename Others::First>)
      Others::dispatch(p.rest, is_later ? Others::first_params(p.rest) : chosen);
    else if (is_later) Others::run(p.rest);
    else First::run(*chosen);
  }
};

template <class Last> struct HorizontalFusion<Last> {
  using First = Last;
  using Params = typename Last::Params;
  static constexpr int SHARED_BYTES = Last::SHARED_BYTES;

  static DEV const Params* first_params(const Params& p) { return &p; }
  static DEV void run(const Params& p) { Last::run(p); }
  static DEV void dispatch(const Params&, const Params* chosen) { Last::run(*chosen); }
};
