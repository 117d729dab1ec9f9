// What a generated Decoder is made of. A Decoder computes a patch of a quantised factor in one thread's registers:
// LINES rows of A or columns of B, by DEPTH values of k. It adds these functions to DecoderBase:
//
//   tabulate(p, tables)                        once, before any decode()
//   prefetch(p, line, k)                       brings the patch's codes and scales to L2
//   fetch(p, line, k, raw)                     starts loading them
//   decode(p, line, k, raw, tables, decoded)   every lane of the warp must call it
#pragma once
#include "kernels/gemm/tile.cuh"

template <class T, int LINES_, int DEPTH_, int WORDS, int TABLES, int AXES, int RANK, int INPUTS> struct DecoderBase {
  using Element = T;
  static constexpr int LINES = LINES_, DEPTH = DEPTH_;
  static constexpr bool IN_PAIRS = is_half<T> && DEPTH % 2 == 0;
  using Decoded = Either<IN_PAIRS, u32[LINES][(DEPTH + 1) / 2], Compute<T>[LINES][DEPTH]>;
  using Line = u32[AXES];  // the coordinates of a patch's first line

  struct Params {
#include "kernels/gemm/quantised/factor.py:FactorParams"
  };
  struct Raw {
    u32 words[WORDS];
  };
  struct Tables {
    f32 entries[TABLES];
  };

  static DEV void locate(const Params& p, u32 line, Line& at) { unravel<0, AXES>(line, p.sizes, at); }
  static DEV void locate(const Params& p, const GemmWorkTile& tile, u32 line, Line& at) {
    if constexpr (AXES > 1) line += tile.outer * u32(p.batch_strides[0]) + tile.inner * u32(p.batch_strides[1]);
    locate(p, line, at);
  }
};

// The decoders of a GEMM's B operands.
template <class First, class Second> struct FactorsOfB {
#include "kernels/gemm/quantised/products.py:FactorsOfB"

  // Calls step(decoder, its parameters) for one of them. Equal decoders share their code.
  template <class Step> DEV void with_decoder(int product, Step step) const {
    if constexpr (is_same<First, Second>) step(First{}, product ? second : first);
    else if (product) step(Second{}, second);
    else step(First{}, first);
  }
};

// A whole vector is taken for codes, which are read once. Narrower loads may share a sector with the next patch's.
template <int BYTES, bool IS_SHARED = false> DEV void fetch_bytes(u32* words, const void* source) {
  if constexpr (BYTES == 16 && IS_SHARED)
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(source));
  else if constexpr (BYTES == 16)
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(source));
  else if constexpr (BYTES == 8)
    asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(source));
  else if constexpr (BYTES == 4) asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(words[0]) : "l"(source));
  else if constexpr (BYTES == 2) asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=r"(words[0]) : "l"(source));
  else asm volatile("ld.global.L2::128B.u8 %0, [%1];" : "=r"(words[0]) : "l"(source));
}

// Returns (x & mask) ^ flips in one instruction. The compiler takes two when both are constants.
DEV u32 mask_and_flip(u32 x, u32 mask, u32 flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(flips));
  return x;
}

// Returns a * b + c, or a * b, for two pairs of 16-bit floats.
template <class T> DEV u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  if constexpr (is_same<T, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
template <class T> DEV u32 multiply_pairs(u32 a, u32 b) { return multiply_add_pairs<T>(a, b, 0x80008000); }

// Returns the two FP8 values in one half of a word as a pair of f16, which holds them exactly.
template <class T, int HALF> DEV u32 fp8_as_f16_pair(u32 word) {
  const u32 spread = __byte_perm(word, 0, HALF ? 0x3424 : 0x1404);
  if constexpr (is_same<T, f8E5M2>) return spread;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(u16(word >> 16 * HALF)));
  return word;
#else
  const u32 magnitudes = spread >> 1 & 0x3f803f80, nans = (magnitudes + 0x00800080) & 0x40004000;
  return multiply_pairs<f16>(spread & 0x80008000 | magnitudes | nans, 0x5c005c00);  // by 256
#endif
}

// Returns the T that is BITS bits of a word.
template <class T, int SHIFT, int BITS> DEV Compute<T> field_value(u32 word) {
  if constexpr (is_fp8<T>) return unpack<f16>(fp8_as_f16_pair<T, SHIFT / 16>(word), SHIFT / 8 % 2);
  else if constexpr (is_float<T>) return widen(from_bits<T>(word >> SHIFT));
  else if constexpr (T(-1) < T(0)) return T(i32(word << (32 - SHIFT - BITS)) >> (32 - BITS));
  else return T(word << (32 - SHIFT - BITS) >> (32 - BITS));
}

// Returns an integer field less a whole number, with no conversion: the field is left in a mantissa, under the exponent
// that makes its lowest bit worth 1. Flipping the sign bit of a signed field adds a constant, and makes it unsigned.
template <int SHIFT, int BITS, bool SIGNED> DEV f32 code_minus(u32 word, f32 zero) {
  constexpr int DOWN = SHIFT / 16 * 16, AT = SHIFT % 16;
  constexpr u32 BIAS = SIGNED << (BITS - 1), POWER = 1 << (23 - AT);
  const u32 bits = mask_and_flip(word >> DOWN, ((1 << BITS) - 1) << AT, (127 + 23 - AT) << 23 | BIAS << AT);
  return __uint_as_float(bits) - (f32(POWER + BIAS) + zero);
}

// The same for two fields at once, as a pair of 16-bit floats.
template <class T, int LOW_SHIFT, int HIGH_SHIFT, int BITS, bool SIGNED>
DEV u32 codes_minus(u32 low_word, u32 high_word, f32 low_zero, f32 high_zero) {
  constexpr u32 BOTH = 0x10001, BIAS = SIGNED << (BITS - 1);
  constexpr u32 POWER = is_same<T, f16> ? 1024 : 128, POWER_BITS = is_same<T, f16> ? 0x6400 : 0x4300;
  constexpr u32 ONE = is_same<T, f16> ? 0x3c00 : 0x3f80, BYTES = LOW_SHIFT / 8 * 0x11 + (4 + HIGH_SHIFT / 8) * 0x1100;
  const u32 codes = __byte_perm(low_word >> LOW_SHIFT % 8, high_word >> HIGH_SHIFT % 8, BYTES);
  const u32 offset = pack<T>(-f32(POWER + BIAS) - low_zero, -f32(POWER + BIAS) - high_zero);
  return multiply_add_pairs<T>(mask_and_flip(codes, ((1 << BITS) - 1) * BOTH, (POWER_BITS | BIAS) * BOTH), ONE * BOTH,
                               offset);
}
