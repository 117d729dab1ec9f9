// The instructions of sm_80 and later: cp.async copies, and the warp-level mma.sync.
#pragma once
#include "device/shared_tiles.cuh"

// Copies the first `bytes` of a 16-byte chunk from global to shared memory, and zero-fills the rest.
DEV void copy_async(u32 target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
}
// Only copies of 16 bytes can bypass L1.
template <int BYTES = 16, bool THROUGH_L1 = false>
DEV void copy_async_or_zeros(u32 target, const void* source, bool exists) {
  if constexpr (BYTES == 16 && !THROUGH_L1)
    asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(target),
                 "l"(source), "r"(int(exists))
                 : "memory");
  else
    asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p;}" ::"r"(target),
                 "l"(source), "r"(int(exists)), "n"(BYTES)
                 : "memory");
}
DEV void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
DEV void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEV void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// D[16 x 8] += A[16 x 32 bytes] B[32 bytes x 8]
#define MMA(shape_and_types, as)                                                                             \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : as(d[0]), as(d[1]), as(d[2]), as(d[3])                                                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <class T, class Accumulator> DEV void mma(Accumulator* d, const u32* a, const u32* b) {
  if constexpr (is_same<T, f16>) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (is_same<T, bf16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (is_same<T, f32>) MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  else MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

// D[16 x 8] += A[16 x 8] B[8 x 8] in f64. Before Hopper, that takes four instructions.
DEV void mma_f64(f64 (&d)[4], const f64 (&a)[4], const f64 (&b)[2]) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(b[i / 2]));
#endif
}

// Accumulates into a 16 x 16 fragment, with two mma instructions.
template <class T, class Accumulator>
DEV void multiply_fragments(Accumulator* accumulators, const u32* a, const u32* b) {
  mma<T>(accumulators, a, b);
  mma<T>(accumulators + 4, a, b + 2);
}

// Loads the `index`th 16 rows of A or columns of B from a swizzled tile, for one k-step. mma expects the four 8 x 8
// blocks of A with M varying fastest, and those of B with K varying fastest.
template <class T, bool K_MAJOR, bool IS_B> DEV void load_operand(u32 (&registers)[4], u32 tile, int index, int step) {
  const int line = threadIdx.x % 8, block = threadIdx.x % 32 / 8;
  const int side = 2 * index + (IS_B ? block / 2 : block % 2), k = 2 * step + (IS_B ? block % 2 : block / 2);
  load_fragment<!K_MAJOR>(registers,
                          tile + (K_MAJOR ? side : k) * 8 * SWIZZLE_BYTES + swizzled_offset(line, K_MAJOR ? k : side));
  if constexpr (is_same<T, f32>) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(registers[i]) : "f"(__uint_as_float(registers[i])));
  }
}
