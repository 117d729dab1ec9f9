// The GEMM epilogue for sm_80 and later, which reads and writes all its operands directly in global memory.
#pragma once
#include "kernels/gemm/epilogue.cuh"

template <class Body, class InputAccess, class OutputAccess> struct AmpereEpilogue {
  using Params = EpilogueOperands<Body>;
  struct SharedStorage {};

  // A warp has 4 x 4 fragments. In a dual GEMM, the last two of each row belong to the second B operand.
  static constexpr int ACROSS = 4 / Body::PRODUCTS;
  static constexpr bool IS_STRIDED = InputAccess::count(GLOBAL_STRIDED) || OutputAccess::count(GLOBAL_STRIDED);
  static constexpr int BATCH = IS_STRIDED || Body::Inputs::COUNT + Body::Outputs::COUNT > 3 ? 1 : 2;

  // Unrolled, this would run out of registers. So it takes BATCH fragments at a time, and shifts the others down.
  template <class Accumulator>
  static DEV void store(const Params& p, SharedStorage&, const GemmWorkTile& tile, Accumulator (&accumulators)[16][8]) {
    const GemmWorkTile warp_tile = tile.moved(threadIdx.x / 64 * 64, threadIdx.x / 32 % 2 * 16 * ACROSS);
#pragma unroll 1
    for (int first = 0; first < 16; first += BATCH) {
      const GemmWorkTile origin = warp_tile.moved(first / 4 * 16, first % 4 * 16);
      if (first % 4 < ACROSS) {
        EpilogueFragment<Body, InputAccess, OutputAccess> fragments[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) fragments[i].load(p, origin, 16 * i);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          fragments[i].compute(accumulators[i], accumulators[i + ACROSS], fragments[i]);
          fragments[i].store(p, origin, 16 * i);
        }
      }
#pragma unroll
      for (int i = 0; i < 8 * (16 - BATCH); ++i) accumulators[i / 8][i % 8] = accumulators[i / 8 + BATCH][i % 8];
    }
  }
};
