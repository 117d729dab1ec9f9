// Splits the f32 operands of an emulated product into three bf16 terms each, which add up to them exactly.
#pragma once
#include "device/vector.cuh"

namespace bf16_terms {

// For each BLOCK elements of K, an operand holds BLOCK high terms, then as many middle ones, and then the low ones.
constexpr int COUNT = 3, BLOCK = 64;
// The terms are scaled, so that bf16 can hold the last bit of an f32 denormal.
constexpr f32 SCALE = 0x1p16f;
// Below this magnitude, neither a scaled term nor the sum of a block's products can overflow.
constexpr f32 LARGE = 0x1p44f;

// Returns one term of x. An infinity or a NaN goes into the low term, which is multiplied only by the other operand's
// high term. That is zero only if the operand is, so the product is NaN exactly when the true one is.
DEV f32 term(f32 x, int which) {
  if (!isfinite(x)) return which == 0 ? copysignf(1, x) : which == 1 ? 0 : x;
  f32 rest = x * SCALE;
  for (int higher = 0; higher < which; ++higher) rest -= widen(narrow<bf16>(rest));
  return rest;
}

}  // namespace bf16_terms

struct SplitOperand {
#include "kernels/gemm/emulated.py:SplitOperand"
};

// A thread splits vectors of neighbouring elements. Each block reports whether it met a finite value that is LARGE.
template <int OPERANDS> struct SplitIntoTerms {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 4, WIDTH = 8;

  struct Params {
#include "kernels/gemm/emulated.py:SplitParams"
  };

  static DEV bool split(const SplitOperand& operand, i64 vector) {
    i64 where[4];
    unravel<0, 4>(vector, operand.vectors, where);
    where[3] *= WIDTH;
    const f32* source = operand.source.address<f32>(where);
    const int count = where[2] < operand.source.sizes[2] ? int(operand.source.sizes[3] - where[3]) : 0;
    f32 x[WIDTH];
    if (operand.is_aligned && count >= WIDTH) {
      const float4 halves[] = {reinterpret_cast<const float4*>(source)[0], reinterpret_cast<const float4*>(source)[1]};
      memcpy(x, halves, sizeof x);
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) x[i] = i < count ? source[i * operand.source.strides[3]] : 0;
    }

    const auto spread = [](i64& k) { k += k / bf16_terms::BLOCK * bf16_terms::BLOCK * (bf16_terms::COUNT - 1); };
    if (operand.is_k_major) spread(where[3]);
    else spread(where[2]);
    bf16* target = operand.terms.address<bf16>(where);
    const i64 between_terms = bf16_terms::BLOCK * (operand.is_k_major ? 1 : operand.terms.strides[2]);
#pragma unroll
    for (int which = 0; which < bf16_terms::COUNT; ++which)
      store_whole(target + which * between_terms,
                  Packed<bf16, WIDTH>::narrowed([&](int i) { return bf16_terms::term(x[i], which); }));

    bool has_large = false;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) has_large |= fabsf(x[i]) >= bf16_terms::LARGE && isfinite(x[i]);
    return has_large;
  }

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    const i64 threads = i64(gridDim.x) * THREADS;
    i64 vector = i64(blockIdx.x) * THREADS + threadIdx.x;
    bool has_large = false;
#pragma unroll 1
    for (const SplitOperand& operand : p.operands) {
      for (; vector < operand.count; vector += threads) has_large |= split(operand, vector);
      vector -= operand.count;
    }
    has_large = __syncthreads_or(has_large);
    if (threadIdx.x == 0) p.has_large[blockIdx.x] = has_large;
  }
};
