// What a generated Decoder is made of. A Decoder computes a patch of a quantised factor in one thread's registers:
// LINES rows of A or columns of B, by DEPTH values of k. Those are consecutive, or else IS_DEALT in pairs to the four
// lanes of a quad. It adds these functions to DecoderBase, and a warp's lanes must call all but fetch() together:
//
//   tabulate(p, tables)                        once, before any look_up() or decode()
//   fetch(p, line, k, raw)                     starts loading the patch's codes and scales
//   look_up(p, line, k, raw, tables)           starts any loads whose addresses come from those
//   decode(p, line, k, raw, tables, decoded)
//
// fetch<false>() leaves out the loads of 16 bytes, for each of which each_vector(p, line, k, raw, step) calls
// step(its words in raw, its address). Any thread may call that too.
//
// One that HAS_SHORTCUT also has a quicker decode_usual(), which gives the same if is_usual(p, line, k, raw, tables).
#pragma once
#include "kernels/gemm/tile.cuh"

// Returns (x & mask) ^ flips in one instruction. The compiler takes two when both are constants.
DEV u32 mask_and_flip(u32 x, u32 mask, u32 flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(flips));
  return x;
}

// Returns the bits of `set` where the mask has a 1, and those of `clear` elsewhere.
DEV u32 bit_select(u32 mask, u32 set, u32 clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(set) : "r"(clear), "r"(mask));
  return set;
}

// Sixteen 16-bit floats in every thread, as their low and their high bytes, for prmt to look up four codes at once.
struct NibbleTable {
  u32 low[4], high[4];

  // Lane i holds entry i % 16.
  template <class T> static DEV NibbleTable of(f32 entry) {
    const u32 pair = pack<T>(entry, shuffle_xor(entry, 1));
    const int copy = threadIdx.x & 16;  // or the compiler keeps it in uniform registers, and copies it for each use
    NibbleTable table;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 first = shuffle(pair, copy + 4 * i), second = shuffle(pair, copy + 4 * i + 2);
      table.low[i] = __byte_perm(first, second, 0x6420), table.high[i] = __byte_perm(first, second, 0x7531);
    }
    return table;
  }

  // As __byte_perm, which would first clear the top bit of each nibble.
  static DEV u32 pick(u32 a, u32 b, u32 nibbles) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(nibbles));
    return a;
  }

  // Returns the entries of the two codes at these bits of a word, which lie in one half of it.
  template <int FIRST, int SECOND> DEV u32 pair(u32 word) const {
    const u32 within = (word & 0x77777777) >> FIRST / 16 * 16;
    const u32 halves = mask_and_flip(word >> 1, 0x44444444, 0x32103210) >> FIRST / 16 * 16;
    auto bytes = [&](const u32(&of)[4]) {
      return pick(pick(of[0], of[1], within), pick(of[2], of[3], within), halves);
    };
    return __byte_perm(bytes(low), bytes(high), 0x4040 + FIRST / 4 % 4 * 0x11 + SECOND / 4 % 4 * 0x1100);
  }
};

template <class T, int LINES_, int DEPTH_, bool IS_DEALT_, int SPREAD_, int WORDS, int LOOKED_UP_, int TABLES, int AXES,
          int RANK, int INPUTS>
struct DecoderBase {
  using Element = T;
  static constexpr int LINES = LINES_, DEPTH = DEPTH_, LOOKED_UP = LOOKED_UP_;
  static constexpr bool IS_DEALT = IS_DEALT_, HAS_SHORTCUT = false;
  static constexpr int RUN = IS_DEALT ? 2 : DEPTH;  // consecutive values of k
  static constexpr int SPREAD = SPREAD_;            // between the values of a pair: see spread_pair()
  static constexpr bool IN_PAIRS = is_half<T> && DEPTH % 2 == 0;
  using Decoded = Either<IN_PAIRS, u32[LINES][(DEPTH + 1) / 2], Compute<T>[LINES][DEPTH]>;
  using Line = u32[AXES];  // the coordinates of a patch's first line

  struct Params {
#include "kernels/gemm/quantised/factor.py:FactorParams"
  };
  struct Raw {
    u32 words[greatest(WORDS + LOOKED_UP, 1)];
  };
  struct Tables {
    f32 entries[TABLES];  // one in each lane
    NibbleTable nibbles[TABLES];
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
  u16 halves[2];  // the conversion can read either in place, but not after a shift
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(halves[HALF]));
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

// Returns a word with a field at the bottom of each half, under other bits.
template <int LOW_SHIFT, int HIGH_SHIFT> DEV u32 two_fields(u32 low_word, u32 high_word) {
  constexpr u32 BYTES = LOW_SHIFT / 8 * 0x11 + (4 + HIGH_SHIFT / 8) * 0x1100;
  return __byte_perm(low_word >> LOW_SHIFT % 8, high_word >> HIGH_SHIFT % 8, BYTES);
}

// As code_minus(), for two such fields at once, as a pair of 16-bit floats. bf16 has room for only 7 bits, so of a
// signed byte, which must have no zero point, the sign bit's worth is subtracted from the others'.
template <class T, int BITS, bool SIGNED> DEV u32 codes_minus(u32 codes, f32 low_zero, f32 high_zero) {
  if constexpr (is_same<T, bf16> && BITS == 8)
    return multiply_add_pairs<T>(mask_and_flip(codes, 0x00800080, 0x43004300), 0xbf80bf80,
                                 mask_and_flip(codes, 0x007f007f, 0x43004300));
  constexpr u32 BOTH = 0x10001, BIAS = SIGNED << (BITS - 1), ONE = is_same<T, f16> ? 0x3c00 : 0x3f80;
  constexpr u32 POWER = is_same<T, f16> ? 1024 : 128, POWER_BITS = is_same<T, f16> ? 0x6400 : 0x4300;
  const u32 offset = pack<T>(-f32(POWER + BIAS) - low_zero, -f32(POWER + BIAS) - high_zero);
  return multiply_add_pairs<T>(mask_and_flip(codes, ((1 << BITS) - 1) * BOTH, (POWER_BITS | BIAS) * BOTH), ONE * BOTH,
                               offset);
}

// Returns the two 8-bit codes in one half of a word as a pair of T, which holds them exactly.
template <class T, class Code, int HALF> DEV u32 byte_pair(u32 word) {
  constexpr int LOW = 16 * HALF;
  if constexpr (!is_fp8<Code>) return codes_minus<T, 8, true>(two_fields<LOW, LOW + 8>(word, word), 0, 0);
  else if constexpr (is_same<T, f16>) return fp8_as_f16_pair<Code, HALF>(word);
  else return pack<T>(field_value<Code, LOW, 8>(word), field_value<Code, LOW + 8, 8>(word));
}

// Moves the high field of a byte to the bottom of a word's upper half. Other bits lie above both fields.
DEV u32 nibbles_apart(u32 byte) { return byte * 0x1001; }

constexpr int ONE_BYTE = -1;  // in place of a SHIFT: the word is a byte, which holds both codes

// Returns the FP4 codes at SHIFT of each half of a word, each with its exponent at the bottom of T's. So they are too
// small by 2^14 in f16, and by 2^126 in bf16. The two codes of a byte share the work of parting them from their signs.
template <class T, int SHIFT> DEV u32 fp4_bits(u32 word) {
  constexpr int UP = 4 - SHIFT % 8;
  if constexpr (is_same<T, f16>) {
    const u32 codes = (SHIFT == ONE_BYTE ? nibbles_apart(word) : word >> greatest(SHIFT, 0)) & 0x000f000f;
    return (codes << 12 | codes << 9) & 0x8e008e00;
  } else if constexpr (SHIFT == ONE_BYTE) {
    return (nibbles_apart(word) & 0x000f000f) * 0x1040 & 0x81c081c0;
  } else {
    return (SHIFT < 8 ? bit_select(0x88008800, word << 8, word << 2) : bit_select(0x88008800, word, word >> 6)) << UP &
           0x81c081c0;
  }
}
template <class T, int SHIFT> DEV u32 fp4_pair(u32 word) {
  return multiply_pairs<T>(fp4_bits<T, SHIFT>(word), is_same<T, f16> ? 0x74007400 : 0x7e807e80);
}

// A usual scale in bf16 has room for that 2^126, so a pair of codes takes one product, and gives the same bits.
DEV bool is_fp4_scale_usual(f32 scale) { return fabsf(scale) < 3.5f; }
DEV u32 raised_fp4_scales(u32 scales) { return multiply_pairs<bf16>(scales, 0x7e807e80); }
DEV bool is_e8m0_usual(u32 code) { return code < 128; }
DEV u32 raised_e8m0_pair(u32 code) { return (code + 126) * 0x00800080; }

// Returns 2^(code - 127), or NaN for 255, whose bits would be infinity's.
DEV f32 e8m0_value(u32 code) {
  const f32 power = from_bits<f32>(greatest(code << 23, 1u << 22));
  return fmaf(power, 0.f, power);
}

// A patch's pair number `pair` holds two values that are SPREAD apart, in groups of twice that. This returns the same
// pair of A, from its values in order.
template <int SPREAD, class WordAt> DEV u32 spread_pair(int pair, WordAt word_at) {
  if constexpr (SPREAD == 1) return word_at(pair);
  const int first = pair / SPREAD * SPREAD + pair % SPREAD / 2;
  return __byte_perm(word_at(first), word_at(first + SPREAD / 2), pair % 2 ? 0x7632 : 0x5410);
}
