// The warpgroup matrix instruction: D[64 x N] += A[64 x 32 bytes] B[32 bytes x N], asynchronously.
// A thread's N / 2 accumulators are N / 16 fragments, left to right, of its warp's 16 rows.
#pragma once
#include "device/shared_tiles.cuh"

namespace wgmma {

// Required before the first wgmma, and after other instructions have written its registers.
DEV void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEV void wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving a use of these registers across a wait or a fence.
template <class T, int COUNT> DEV void pin(T (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if constexpr (is_same<T, f32>) asm volatile("" : "+f"(registers[i])::"memory");
    else asm volatile("" : "+r"(registers[i])::"memory");
  }
}

// A matrix descriptor for an operand in swizzled tiles. A K-major tile has a row for each m or n, and a k-step moves 32
// bytes along it. An MN-major tile has a row of 64 m or n for each k, and a k-step moves 16 rows down.
template <bool K_MAJOR> struct Descriptor {
  u32 low;

  DEV Descriptor(u32 address, u32 bytes_between_tiles = 0)
      : low((address & 0x3ffff) >> 4 | bytes_between_tiles >> 4 << 16) {}

  // Returns the descriptor that lies `count` times `bytes` further on, in one instruction.
  DEV Descriptor moved(u32 count, u32 bytes) const {
    Descriptor other = *this;
    other.low += count * (bytes >> 4);
    return other;
  }

  DEV u64 at(int step, u32 byte_offset = 0) const {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64(8 * SWIZZLE_BYTES >> 4) << 32;
    return SWIZZLE_128 | EIGHT_ROWS | (low + ((byte_offset + step * (K_MAJOR ? 32 : 16 * SWIZZLE_BYTES)) >> 4));
  }
};

// clang-format off
// PTX needs every accumulator as a separate operand, so macros build the operand lists.
#define SLOTS_10(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define SLOTS_30 SLOTS_10() SLOTS_10(1) SLOTS_10(2)
#define SLOTS_60 SLOTS_30 SLOTS_10(3) SLOTS_10(4) SLOTS_10(5)
#define SLOTS_90 SLOTS_60 SLOTS_10(6) SLOTS_10(7) SLOTS_10(8)
#define SLOTS_N16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SLOTS_N32 SLOTS_10() "%10, %11, %12, %13, %14, %15"
#define SLOTS_N48 SLOTS_10() SLOTS_10(1) "%20, %21, %22, %23"
#define SLOTS_N56 SLOTS_N48 ", %24, %25, %26, %27"
#define SLOTS_N64 SLOTS_30 "%30, %31"
#define SLOTS_N72 SLOTS_N64 ", %32, %33, %34, %35"
#define SLOTS_N80 SLOTS_30 "%30, %31, %32, %33, %34, %35, %36, %37, %38, %39"
#define SLOTS_N88 SLOTS_N80 ", %40, %41, %42, %43"
#define SLOTS_N96 SLOTS_30 SLOTS_10(3) "%40, %41, %42, %43, %44, %45, %46, %47"
#define SLOTS_N104 SLOTS_N96 ", %48, %49, %50, %51"
#define SLOTS_N112 SLOTS_30 SLOTS_10(3) SLOTS_10(4) "%50, %51, %52, %53, %54, %55"
#define SLOTS_N120 SLOTS_N112 ", %56, %57, %58, %59"
#define SLOTS_N128 SLOTS_60 "%60, %61, %62, %63"
#define SLOTS_N136 SLOTS_N128 ", %64, %65, %66, %67"
#define SLOTS_N144 SLOTS_60 SLOTS_10(6) "%70, %71"
#define SLOTS_N152 SLOTS_N144 ", %72, %73, %74, %75"
#define SLOTS_N160 SLOTS_60 SLOTS_10(6) "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define SLOTS_N168 SLOTS_N160 ", %80, %81, %82, %83"
#define SLOTS_N176 SLOTS_60 SLOTS_10(6) SLOTS_10(7) "%80, %81, %82, %83, %84, %85, %86, %87"
#define SLOTS_N192 SLOTS_90 "%90, %91, %92, %93, %94, %95"
#define SLOTS_N200 SLOTS_N192 ", %96, %97, %98, %99"
#define SLOTS_N208 SLOTS_90 SLOTS_10(9) "%100, %101, %102, %103"
#define SLOTS_N224 SLOTS_90 SLOTS_10(9) SLOTS_10(10) "%110, %111"
#define SLOTS_N256 SLOTS_90 SLOTS_10(9) SLOTS_10(10) SLOTS_10(11) "%120, %121, %122, %123, %124, %125, %126, %127"

#define BIND_4(as, i) as(d[i]), as(d[i + 1]), as(d[i + 2]), as(d[i + 3])
#define BIND_N16(as, i) BIND_4(as, i), BIND_4(as, i + 4)
#define BIND_N32(as, i) BIND_N16(as, i), BIND_N16(as, i + 8)
#define BIND_N48(as, i) BIND_N32(as, i), BIND_N16(as, i + 16)
#define BIND_N56(as, i) BIND_N48(as, i), BIND_4(as, i + 24)
#define BIND_N64(as, i) BIND_N32(as, i), BIND_N32(as, i + 16)
#define BIND_N72(as, i) BIND_N64(as, i), BIND_4(as, i + 32)
#define BIND_N80(as, i) BIND_N64(as, i), BIND_N16(as, i + 32)
#define BIND_N88(as, i) BIND_N80(as, i), BIND_4(as, i + 40)
#define BIND_N96(as, i) BIND_N64(as, i), BIND_N32(as, i + 32)
#define BIND_N104(as, i) BIND_N96(as, i), BIND_4(as, i + 48)
#define BIND_N112(as, i) BIND_N96(as, i), BIND_N16(as, i + 48)
#define BIND_N120(as, i) BIND_N112(as, i), BIND_4(as, i + 56)
#define BIND_N128(as, i) BIND_N64(as, i), BIND_N64(as, i + 32)
#define BIND_N136(as, i) BIND_N128(as, i), BIND_4(as, i + 64)
#define BIND_N144(as, i) BIND_N128(as, i), BIND_N16(as, i + 64)
#define BIND_N152(as, i) BIND_N144(as, i), BIND_4(as, i + 72)
#define BIND_N160(as, i) BIND_N128(as, i), BIND_N32(as, i + 64)
#define BIND_N168(as, i) BIND_N160(as, i), BIND_4(as, i + 80)
#define BIND_N176(as, i) BIND_N160(as, i), BIND_N16(as, i + 80)
#define BIND_N192(as, i) BIND_N128(as, i), BIND_N64(as, i + 64)
#define BIND_N200(as, i) BIND_N192(as, i), BIND_4(as, i + 96)
#define BIND_N208(as, i) BIND_N192(as, i), BIND_N16(as, i + 96)
#define BIND_N224(as, i) BIND_N192(as, i), BIND_N32(as, i + 96)
#define BIND_N256(as, i) BIND_N128(as, i), BIND_N128(as, i + 64)

// `flag` is the number of the asm operand that selects between adding to D and overwriting it.
#define WGMMA(N, shape_and_types, flag, tail, as, ...)                                               \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #N   \
               shape_and_types " {" SLOTS_N##N "}, " tail ";}" : BIND_N##N(as, 0) : __VA_ARGS__)
#define WGMMA_FP8(N, types, s0, s1, s2) \
  WGMMA(N, "k32.f32." types, s2, "%" #s0 ", %" #s1 ", p, 1, 1", "+f", "l"(a), "l"(b), "r"(adds))

// s0 to s6 are the numbers of the asm operands after the accumulators. Only 16-bit operands can be MN-major.
#define DEFINE_WGMMA(N, s0, s1, s2, s3, s4, s5, s6)                                                  \
  template <class T, bool A_K_MAJOR, bool B_K_MAJOR, class D>                                        \
  DEV void multiply(D (&d)[N / 2], u64 a, u64 b, int adds) {                                         \
    if constexpr (is_same<T, f16>)                                                                   \
      WGMMA(N, "k16.f32.f16.f16", s2, "%" #s0 ", %" #s1 ", p, 1, 1, %" #s3 ", %" #s4, "+f",          \
            "l"(a), "l"(b), "r"(adds), "n"(int(!A_K_MAJOR)), "n"(int(!B_K_MAJOR)));                  \
    else if constexpr (is_same<T, bf16>)                                                             \
      WGMMA(N, "k16.f32.bf16.bf16", s2, "%" #s0 ", %" #s1 ", p, 1, 1, %" #s3 ", %" #s4, "+f",        \
            "l"(a), "l"(b), "r"(adds), "n"(int(!A_K_MAJOR)), "n"(int(!B_K_MAJOR)));                  \
    else if constexpr (is_same<T, f32>)                                                              \
      WGMMA(N, "k8.f32.tf32.tf32", s2, "%" #s0 ", %" #s1 ", p, 1, 1", "+f", "l"(a), "l"(b), "r"(adds)); \
    else                                                                                             \
      WGMMA(N, "k32.s32.s8.s8", s2, "%" #s0 ", %" #s1 ", p", "+r", "l"(a), "l"(b), "r"(adds));       \
  }                                                                                                  \
  /* Both operands are K-major, and each is either FP8 type, or both are i8. */                     \
  template <class A, class B, class D> DEV void multiply_bytes(D (&d)[N / 2], u64 a, u64 b, int adds) { \
    if constexpr (is_same<A, i8>) multiply<i8, true, true>(d, a, b, adds);                           \
    else if constexpr (is_same<A, f8E4M3FN> && is_same<B, A>) WGMMA_FP8(N, "e4m3.e4m3", s0, s1, s2); \
    else if constexpr (is_same<A, f8E4M3FN>) WGMMA_FP8(N, "e4m3.e5m2", s0, s1, s2);                  \
    else if constexpr (is_same<B, A>) WGMMA_FP8(N, "e5m2.e5m2", s0, s1, s2);                         \
    else WGMMA_FP8(N, "e5m2.e4m3", s0, s1, s2);                                                      \
  }                                                                                                  \
  /* A is one fragment in registers, and B is MN-major unless said. */                               \
  template <class T, bool B_K_MAJOR = false>                                                         \
  DEV void multiply_fragment(f32 (&d)[N / 2], const u32* a, u64 b) {                                 \
    if constexpr (is_same<T, f16>)                                                                   \
      WGMMA(N, "k16.f32.f16.f16", s5, "{%" #s0 ", %" #s1 ", %" #s2 ", %" #s3 "}, %" #s4 ", p, 1, 1, %" #s6, \
            "+f", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(1), "n"(int(!B_K_MAJOR))); \
    else                                                                                             \
      WGMMA(N, "k16.f32.bf16.bf16", s5, "{%" #s0 ", %" #s1 ", %" #s2 ", %" #s3 "}, %" #s4 ", p, 1, 1, %" #s6, \
            "+f", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(1), "n"(int(!B_K_MAJOR))); \
  }                                                                                                  \
  /* The same for tf32, whose B is K-major. */                                                       \
  DEV void multiply_tf32_fragment(f32 (&d)[N / 2], const u32* a, u64 b, int adds) {                  \
    WGMMA(N, "k8.f32.tf32.tf32", s5, "{%" #s0 ", %" #s1 ", %" #s2 ", %" #s3 "}, %" #s4 ", p, 1, 1",  \
          "+f", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds));                      \
  }

DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
DEFINE_WGMMA(56, 28, 29, 30, 31, 32, 33, 34)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
DEFINE_WGMMA(88, 44, 45, 46, 47, 48, 49, 50)
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
DEFINE_WGMMA(104, 52, 53, 54, 55, 56, 57, 58)
DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
DEFINE_WGMMA(120, 60, 61, 62, 63, 64, 65, 66)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(136, 68, 69, 70, 71, 72, 73, 74)
DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
DEFINE_WGMMA(152, 76, 77, 78, 79, 80, 81, 82)
DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
DEFINE_WGMMA(168, 84, 85, 86, 87, 88, 89, 90)
DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(200, 100, 101, 102, 103, 104, 105, 106)
DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace wgmma
