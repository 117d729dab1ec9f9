// The elementwise ops whose semantics differ from C++'s: integers wrap, and max and min propagate NaN and order -0
// below 0.
#pragma once
#include "device/threads.cuh"

template <class T> DEV constexpr T highest() {
  if constexpr (is_same<T, i1>) return true;
  else if constexpr (is_same<T, ui8>) return 255;
  else return T(~0ull >> (65 - 8 * sizeof(T)));
}
template <class T> DEV constexpr T lowest() {
  if constexpr (is_same<T, i1> || is_same<T, ui8>) return 0;
  else return T(-highest<T>() - 1);
}

namespace op {

// Signed overflow is undefined, so integers do their arithmetic unsigned.
template <class T> using Wrapping = Either<is_float<T>, T, Either<sizeof(T) == 8, u64, u32>>;

template <class T> DEV T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> DEV T sub(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> DEV T mul(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> DEV T neg(T x) { return T(-Wrapping<T>(x)); }

template <class T> DEV T abs(T x) {
  if constexpr (is_float<T>) return fabs(x);
  else return x < 0 ? neg(x) : x;
}

// b, or 1 where the machine's division would fail. With no branch around them, a quotient and a remainder share one.
template <class T> DEV T safe_divisor(T b) { return (b == 0) | (b == -1) ? T(1) : b; }

template <class T> DEV T div(T a, T b) {
  if constexpr (is_float<T>) {
    return a / b;
  } else if constexpr (sizeof(T) < 4) {  // the half keeps the quotient further from an integer than its error
    const f32 dividend = i32(a), quotient = __fdividef(dividend + copysignf(0.5f, dividend), i32(b));
    return b == 0 ? T(0) : T(__float2int_rz(quotient));
  } else {
    const T quotient = a / safe_divisor(b);
    return b == 0 ? T(0) : b == -1 ? neg(a) : quotient;
  }
}

__device__ __noinline__ f32 long_division(f32 a, f32 b) { return a / b; }

// a / b for a constant, whole b under 2^20 in magnitude, by Markstein's correction of a product with its reciprocal.
// That is correctly rounded, as is CUDA's own division, which calls a slow routine for a zero.
DEV f32 div_by_constant(f32 a, f32 b) {
  if ((fabsf(a) < 0x1p-60f) & (a != 0.f)) return long_division(a, b);  // the remainder may underflow
  const f32 reciprocal = 1.f / b, estimate = __fmul_rn(a, reciprocal), remainder = fmaf(-estimate, b, a);
  return fabsf(remainder) > 0.f ? fmaf(remainder, reciprocal, estimate) : estimate;
}

template <class T> DEV T rem(T a, T b) {
  if constexpr (is_float<T>) return fmod(a, b);
  else if constexpr (sizeof(T) < 4) return b == 0 ? T(0) : sub(a, mul(div(a, b), b));
  else return a % safe_divisor(b);
}

__device__ __noinline__ f32 long_remainder(f32 a, f32 b) { return fmodf(a, b); }

// fmod. The approximate quotient errs upwards, by less than 1 if it is under 2^20, and the fma is then exact.
DEV f32 rem(f32 a, f32 b) {
  const f32 dividend = fabsf(a), divisor = fabsf(b);
  f32 reciprocal;  // of a subnormal it is infinite, which takes the slow path
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(divisor));
  const f32 biased = __fmaf_rz(dividend, reciprocal * (1.f + 0x1p-21f), 0x1p23f);  // the fraction is dropped
  const f32 left = fmaf(0x1p23f - biased, divisor, dividend);
  if (!((biased < 0x1.2p23f) & (divisor < 0x1p125f))) return long_remainder(a, b);
  return copysignf(left < 0.f ? left + divisor : left, a);
}

template <class T> DEV T pow(T base, T exponent) {
  if constexpr (is_float<T>) {
    if (exponent == T(2) || exponent == T(3)) return base * base * (exponent == T(2) ? T(1) : base);
    return base == T(2) ? ::exp2(exponent) : ::pow(base, exponent);
  } else {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : T(1)) : T(0);
    T result = 1;
    for (; exponent; exponent >>= 1, base = mul(base, base))
      if (exponent & 1) result = mul(result, base);
    return result;
  }
}

template <class T> DEV T max(T a, T b) { return a > b ? a : b; }
template <class T> DEV T min(T a, T b) { return a < b ? a : b; }
DEV f64 max(f64 a, f64 b) { return a != a || b != b ? a + b : fmax(a, b); }
DEV f64 min(f64 a, f64 b) { return a != a || b != b ? a + b : fmin(a, b); }
DEV f32 max(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEV f32 min(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
template <class T> DEV T relu(T x) { return max(x, T(0)); }

template <class T> DEV T invert(T x) {
  if constexpr (is_same<T, i1>) return !x;
  else return T(~x);
}

// A count that is negative, or as large as the type's width, shifts every bit out.
template <class T> DEV bool keeps_bits(T count) { return Wrapping<T>(count) < 8 * sizeof(T); }
template <class T> DEV T shift_left(T x, T count) { return keeps_bits(count) ? T(Wrapping<T>(x) << count) : T(0); }
template <class T> DEV T shift_right(T x, T count) {
  return T(x >> (keeps_bits(count) ? count : 8 * sizeof(T) - !is_same<T, ui8>));
}
template <class T> DEV T shift_right_logical(T x, T count) {
  constexpr auto OWN_BITS = Wrapping<T>(~0ull >> (64 - 8 * sizeof(T)));
  return keeps_bits(count) ? T((Wrapping<T>(x) & OWN_BITS) >> count) : T(0);
}

// kernel.field. To is ui8, or i8 for a field in two's complement.
template <class To, int BITS, class Word> DEV To field(Word word, i64 position) {
  const u32 on_top = u32(Wrapping<Word>(word) >> (u32(position) * BITS % (8 * sizeof(Word)))) << (32 - BITS);
  return To(Either<is_same<To, i8>, i32, u32>(on_top) >> (32 - BITS));
}

template <class T> DEV bool is_eq(T a, T b) { return a == b; }
template <class T> DEV bool is_ne(T a, T b) { return a != b; }
template <class T> DEV bool is_lt(T a, T b) { return a < b; }
template <class T> DEV bool is_le(T a, T b) { return a <= b; }
template <class T> DEV bool is_gt(T a, T b) { return a > b; }
template <class T> DEV bool is_ge(T a, T b) { return a >= b; }

template <class T> DEV T sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }
template <class T> DEV T gelu_none(T x) { return T(0.5) * x * erfc(x * T(-0.7071067811865476)); }
template <class T> DEV T gelu_tanh(T x) { return x * sigmoid(T(1.5957691216057308) * (x + T(0.044715) * x * x * x)); }

// opf.cast, without the final rounding to a float narrower than f32.
template <class To, class From> DEV Compute<To> convert(From x) {
  if constexpr (is_same<To, i1>) return x != From(0);
  else if constexpr (is_same<From, f32> && is_same<To, i32>) return __float2int_rz(x);  // these two saturate
  else if constexpr (is_same<From, f32> && is_same<To, i64>) return x != x ? 0 : __float2ll_rz(x);
  else if constexpr (is_float<From> && !is_float<To>)
    return x != x ? To(0) : x >= From(highest<To>()) ? highest<To>() : x <= From(lowest<To>()) ? lowest<To>() : To(x);
  else return Compute<To>(x);
}

template <class To, class From> DEV Compute<To> cast(From x) { return widen(narrow<To>(convert<To>(x))); }

// x rounded to T. Adding -0 changes no value, but keeps the compiler from contracting x's product into a later sum.
template <class T> DEV Compute<T> rounded(Compute<T> x) {
  if constexpr (is_same<T, f32>) asm("add.rn.f32 %0, %0, 0f80000000;" : "+f"(x));
  else if constexpr (is_same<T, f64>) asm("add.rn.f64 %0, %0, 0d8000000000000000;" : "+d"(x));
  return cast<T>(x);
}

}  // namespace op

// One or two special-function instructions each: accurate enough for 16-bit results, and only for those.
namespace approx {

constexpr f32 LOG2_E = 1.4426950408889634f;

DEV f32 exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEV f32 reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEV f32 tanh(f32 x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
DEV f32 div(f32 a, f32 b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEV f32 sqrt(f32 x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
DEV f32 exp(f32 x) { return exp2(x * LOG2_E); }
DEV f32 sigmoid(f32 x) { return reciprocal(1.f + exp(-x)); }
DEV f32 silu(f32 x) { return fmaf(0.5f * x, tanh(0.5f * x), 0.5f * x); }

// Approximates the normal distribution's tail by Abramowitz and Stegun's 7.1.26, which is accurate to 1e-7.
DEV f32 gelu_none(f32 x) {
  const f32 t = reciprocal(fmaf(0.2316419f, fabsf(x), 1.f));
  const f32 series =
      t * fmaf(t, fmaf(t, fmaf(t, fmaf(t, 0.530702714f, -0.726576014f), 0.710706871f), -0.142248368f), 0.127414796f);
  const f32 tail = series * exp2(x * x * (-0.5f * LOG2_E));
  return x * (x > 0.f ? 1.f - tail : tail);
}

DEV f32 gelu_tanh(f32 x) {
  const f32 half = 0.5f * x;
  return fmaf(half, tanh(x * fmaf(0.0356774081f, x * x, 0.7978845608f)), half);
}

}  // namespace approx

namespace op {

// a / b, correctly rounded unless it is subnormal, and then within one unit. CUDA's own division branches, so that no two
// overlap, and calls a slow routine for a zero. This takes the same Newton steps on operands that are scaled into range.
// Half of the work depends on b alone, and so is shared by the divisions of a row.
DEV f32 branchless_div(f32 a, f32 b) {
  const u32 exponent = least(bits_of(b) & 0x7f800000, 252u << 23);
  const f32 scale = copysignf(from_bits<f32>((253u << 23) - exponent), b), divisor = b * (2.f * scale);
  const f32 estimate = approx::reciprocal(divisor);
  const f32 reciprocal = fmaf(estimate, fminf(fmaf(-divisor, estimate, 1.f), 1.f), estimate);  // 0 and inf stay
  const bool is_tiny = fabsf(a) < from_bits<f32>(exponent) * 0x1p-64f;  // the remainder would underflow
  const f32 dividend = (is_tiny ? a * 0x1p64f : a) * scale;
  const f32 half = dividend * reciprocal, refined = fmaf(-fmaf(divisor, half, -dividend), reciprocal, half);
  return (refined == refined ? refined : half) * (is_tiny ? 0x1p-63f : 2.f);
}

// The same form with a minimax fit, whose relative error is 3e-7 in the whole tail. erfc takes three times as long.
DEV f32 gelu_none(f32 x) {
  constexpr f32 COEFFICIENTS[] = {-0.156161889f, 0.204562262f, -0.0520386249f, 0.127693981f,
                                  0.100175351f,  0.120712221f, 0.119632006f};
  const f32 t = approx::reciprocal(fmaf(0.3f, fabsf(x), 1.f));
  f32 series = 0.0354246199f;
#pragma unroll
  for (const f32 coefficient : COEFFICIENTS) series = fmaf(series, t, coefficient);
  const f32 tail = t * series * approx::exp2(x * x * (-0.5f * approx::LOG2_E));
  return x * (x > 0.f ? 1.f - tail : tail);
}

}  // namespace op

// kernel.rotate. The angle grows with the position, so it is computed and range-reduced in f64.
template <class T> DEV Compute<T> rotate(Compute<T> x, Compute<T> y, f64 position, f64 frequency) {
  Compute<T> sine, cosine;
  if constexpr (is_same<T, f64>) {
    sincos(position * frequency, &sine, &cosine);
  } else {
    constexpr f64 TURNS_PER_RADIAN = 0.15915494309189535, DROPS_THE_FRACTION = 0x1.8p52;
    const f64 turns = position * TURNS_PER_RADIAN * frequency;
    const f32 part = f32(turns - (turns + DROPS_THE_FRACTION - DROPS_THE_FRACTION));
    if constexpr (is_half<T>) sine = __sinf(6.283185307f * part), cosine = __cosf(6.283185307f * part);
    else sincospif(2.f * part, &sine, &cosine);
  }
  return x * cosine + y * sine;
}
