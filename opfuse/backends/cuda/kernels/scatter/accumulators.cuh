// Accumulators whose result does not depend on the order of their terms, so that atomics give the same bits on every
// run. Each destination has a peak, which takes the maximum of its terms' peaks, or a sum, or both. Both start at 0.
#pragma once
#include "device/folds.cuh"

template <class T> using Word = Either<sizeof(T) == 8, u64, u32>;

template <class T> struct IntegerSum {
  static constexpr bool HAS_PEAK = false, HAS_SUM = true;
  using Peak = u32;
  using Sum = Word<T>;
  static DEV Sum sum_of(T x, Peak, int) { return Sum(x); }
  static DEV T result(Peak, Sum sum, int) { return T(sum); }
};

// A maximum or a minimum, as the maximum of unsigned keys. NaN has the greatest key, and 0 stands for no term.
template <class T, bool IS_MIN> struct Extreme {
  static constexpr bool HAS_PEAK = true, HAS_SUM = false;
  using Peak = Word<T>;
  using Sum = u32;
  using Signed = Either<sizeof(T) == 8, i64, i32>;
  static constexpr Peak ALL = ~Peak(0), SIGN = ~(ALL >> 1), FLIP = IS_MIN ? ALL : 0;

  static DEV Peak peak_of(T x) {
    if constexpr (is_float<T>) return x != x ? ALL : bits_of(x) ^ (bits_of(x) & SIGN ? ALL : SIGN) ^ FLIP;
    else return Peak(Signed(x)) ^ SIGN ^ FLIP;
  }

  static DEV T result(Peak peak, Sum, int) {
    if (peak == 0) return Either<IS_MIN, fold::Min, fold::Max>::template identity<T>();
    peak ^= FLIP;
    if constexpr (is_float<T>) return from_bits<T>(peak ^ (peak & SIGN ? SIGN : ALL));
    else return T(peak ^ SIGN);
  }
};

// A sum of f32 in fixed point. The peak is the greatest exponent among a destination's terms. Once it is known, each
// term is scaled to at most `bits` bits and added as an integer. The host leaves room for the carries of all terms.
struct FixedPointSum {
  static constexpr bool HAS_PEAK = true, HAS_SUM = true;
  using Peak = u32;
  using Sum = u64;
  static constexpr Peak BIAS = 126, INFINITE = 255, NOT_A_NUMBER = 256, SIGNIFICANT_BITS = 24;

  static DEV f64 power_of_two(int exponent) { return from_bits<f64>(u64(exponent + 1023) << 52); }

  static DEV Peak peak_of(f32 x) { return x != x ? NOT_A_NUMBER : greatest(bits_of(x) >> 23 & 0xff, 1u); }

  // If there is an infinity, the two halves of the sum count those of each sign instead.
  static DEV Sum sum_of(f32 x, Peak peak, int bits) {
    if (peak >= INFINITE) return x == infinity() ? 1 : x == -infinity() ? 1ull << 32 : 0;
    return __double2ll_rn(x * power_of_two(bits - int(peak - BIAS)));
  }

  static DEV f32 result(Peak peak, Sum sum, int bits) {
    if (peak == 0) return -0.f;
    if (peak == NOT_A_NUMBER) return infinity() * 0.f;
    if (peak == INFINITE) return (u32(sum) ? infinity() : 0.f) - (sum >> 32 ? infinity() : 0.f);
    return f32(i64(sum) * power_of_two(int(peak - BIAS) - bits));
  }
};

template <class Fold, class T>
using AccumulatorFor = Either<is_same<Fold, fold::Sum>, Either<is_float<T>, FixedPointSum, IntegerSum<T>>,
                              Extreme<T, is_same<Fold, fold::Min>>>;

// Shared memory has no 64-bit atomic addition, only a loop of compare-and-swap. This adds each half, with the carry.
DEV void add_in_shared(u32& sum, u32 term) { atomicAdd(&sum, term); }
DEV void add_in_shared(u64& sum, u64 term) {
  u32* halves = reinterpret_cast<u32*>(&sum);
  const u32 low = u32(term), high = u32(term >> 32) + (atomicAdd(halves, low) > ~low);
  if (high) atomicAdd(halves + 1, high);
}

template <class Peak> DEV void raise_in_shared(Peak& peak, Peak term) {
  if (term > *static_cast<volatile Peak*>(&peak)) atomicMax(&peak, term);
}
