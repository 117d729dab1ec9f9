// Products of f32 fragments on tensor cores, to f32 precision (3xTF32). Each operand is split into two tf32 terms, and
// a b = a.high b.high + (a.low b.high + a.high b.low).
#pragma once
#include "device/ampere.cuh"

struct SplitFragment {
  u32 high[4], low[4];

  SplitFragment() = default;

  // The multiplication adds about half a tf32 ulp, so the truncation after it rounds without bias. Unlike an addition
  // to the bits, it keeps a NaN, and it cannot overflow since it rounds toward zero.
  DEV SplitFragment(const u32 (&values)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[i] = bits_of(__fmul_rz(from_bits<f32>(values[i]), 1.f + 0x1.7p-12f)) & 0xffffe000;
      low[i] = bits_of(from_bits<f32>(values[i]) - from_bits<f32>(high[i]));
    }
  }
};

// Adds A B to a row of fragments, over STEPS k-steps. `load_b(registers, fragment, step)` loads B's f32 bits.
//
// Tensor cores truncate their sums, so each product starts from zero and is then added with proper rounding. An
// infinite operand has a NaN for its low term, so a correction that is not finite is dropped.
template <int STEPS, int COUNT, class LoadB>
DEV void multiply_split(f32 (&acc)[COUNT], const SplitFragment (&a)[STEPS], LoadB load_b) {
#pragma unroll
  for (int fragment = 0; fragment < COUNT / 8; ++fragment) {
    f32 product[8] = {}, correction[8] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      u32 values[4];
      load_b(values, fragment, step);
      const SplitFragment b(values);
      multiply_fragments<f32>(correction, a[step].low, b.high);
      multiply_fragments<f32>(product, a[step].high, b.high);
      multiply_fragments<f32>(correction, a[step].high, b.low);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (fabsf(correction[i]) < infinity()) product[i] += correction[i];
      acc[8 * fragment + i] += product[i];
    }
  }
}
