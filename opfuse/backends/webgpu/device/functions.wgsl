// Exponentials, logarithms and what is made of them. WGSL has none in f64, and those in f32 promise little: its
// logarithm has no relative accuracy near 1, nor its tanh near 0. So most are series here, cut off by the type.

const EXP_TERMS_f32 = 6u;
const EXP_TERMS_f64 = 13u;
const LOG_TERMS_f32 = 5u;
const LOG_TERMS_f64 = 11u;
const LN_2 = 0.6931471805599453;
const LOG2_E = 1.4426950408889634;
const SQRT_2 = 1.4142135623730951;
const TWO_OVER_SQRT_PI = 1.1283791670955126;

// exp(x) - 1 for |x| < 0.35.
fn expm1_near_zero_FLOAT(x: FLOAT) -> FLOAT {
  var sum = FLOAT(1);
  for (var i = 0u; i < EXP_TERMS_FLOAT; i++) {  // unrolled
    sum = 1 + sum * x * (1 / FLOAT(EXP_TERMS_FLOAT + 1u - i));
  }
  return sum * x;
}

fn exp_f32(x: f32) -> f32 { return select(exp(x), 0f, bits_f32(x) == (INFINITE_f32 | ~UNSIGNED_BITS_f32)); }

fn exp_f64(x: f64) -> f64 {
  if is_nan_f64(x) { return x; }
  if magnitude_f64(x) > bits_f64(800.0) { return select(highest_f64(), 0lf, bits_f64(x) < 0); }
  let twos = i32(round(x * LOG2_E));
  let part = rounded_f64((1 + expm1_near_zero_f64(x - f64(twos) * LN_2)) * with_exponent_f64(1.0, twos / 2));
  return part * with_exponent_f64(1.0, twos - twos / 2);
}

fn expm1_FLOAT(x: FLOAT) -> FLOAT {
  return select(exp_FLOAT(x) - 1, expm1_near_zero_FLOAT(x), magnitude_FLOAT(x) < bits_FLOAT(0.35));
}

// log(1 + x) for 1 + x within a factor of sqrt(2) of 1, as 2 atanh(x / (2 + x)).
fn log1p_near_zero_FLOAT(x: FLOAT) -> FLOAT {
  let ratio = x / (2 + x);
  var sum = FLOAT(0);
  for (var i = 0u; i < LOG_TERMS_FLOAT; i++) {  // unrolled
    sum = sum * (ratio * ratio) + 2 / FLOAT(2u * (LOG_TERMS_FLOAT - i) - 1u);
  }
  return sum * ratio;
}

// The logarithm to any base, given that of 2 and that of e.
fn logarithm_FLOAT(x: FLOAT, of_two: FLOAT, of_e: FLOAT) -> FLOAT {
  let is_subnormal = magnitude_FLOAT(x) < LEAST_NORMAL_FLOAT;
  let normal = select(x, FLOAT(fraction_FLOAT(x)), is_subnormal);
  let shift = select(0i, 1 - BIAS_FLOAT - i32(FRACTION_BITS_FLOAT), is_subnormal);
  let up = i32(fraction_FLOAT(normal) > fraction_FLOAT(SQRT_2));
  let rest = log1p_near_zero_FLOAT(rounded_FLOAT(with_exponent_FLOAT(normal, -up) - 1));
  let finite = FLOAT(exponent_FLOAT(normal) + shift + up) * of_two + rest * of_e;
  let positive = select(select(x, finite, is_finite_FLOAT(x)), lowest_FLOAT(), magnitude_FLOAT(x) == 0);
  return select(positive, nan_FLOAT(), rank_FLOAT(x) < 0);
}

fn log_FLOAT(x: FLOAT) -> FLOAT { return logarithm_FLOAT(x, LN_2, 1.0); }
fn log2_FLOAT(x: FLOAT) -> FLOAT { return logarithm_FLOAT(x, 1.0, LOG2_E); }
fn log10_FLOAT(x: FLOAT) -> FLOAT { return logarithm_FLOAT(x, 0.30102999566398120, 0.43429448190325183); }

fn log1p_FLOAT(x: FLOAT) -> FLOAT {
  return select(log_FLOAT(1 + x), log1p_near_zero_FLOAT(x), magnitude_FLOAT(x) < bits_FLOAT(0.29));
}

fn tanh_FLOAT(x: FLOAT) -> FLOAT {
  let less = expm1_FLOAT(-2 * abs_FLOAT(x));
  return with_sign_FLOAT(less / (less + 2), x);
}

fn sigmoid_FLOAT(x: FLOAT) -> FLOAT {
  let small = exp_FLOAT(neg_FLOAT(abs_FLOAT(x)));
  return select(FLOAT(1), small, bits_FLOAT(x) < 0) / (1 + small);
}

// erfc(x) for x >= 0, as t exp(P(t) - x^2) with t = 2 / (2 + x). P is a least-squares fit, good to 3e-7.
fn upper_erfc_f32(x: f32) -> f32 {
  let t = 2 / (2 + x);
  let fit = array(0.0789828326, -0.556814443, 1.47827295, -1.78522226, 0.854439176, -0.236815593, 0.439379863,
                  0.992969702, -1.2651924);
  var sum = 0f;
  for (var i = 0u; i < 9u; i++) {  // unrolled
    sum = sum * t + fit[i];
  }
  return t * exp(sum - x * x);
}

// By Laplace's continued fraction, which converges too slowly below 2.
fn upper_erfc_f64(x: f64) -> f64 {
  if x < 2 { return 1 - erf_series_f64(x); }
  var fraction = x;
  for (var i = 60; i > 0; i--) { fraction = x + f64(i) / (2 * fraction); }
  return exp_f64(-x * x) * (TWO_OVER_SQRT_PI / 2) / fraction;
}

// erf(x) for |x| < 2, by a series with no cancellation.
fn erf_series_f64(x: f64) -> f64 {
  var sum = 1lf;
  for (var i = 32; i > 0; i--) { sum = 1 + sum * (2 * x * x) / f64(2 * i + 1); }
  return TWO_OVER_SQRT_PI * x * sum * exp_f64(-x * x);
}

// erf(x) for |x| < 0.5, by its Taylor series.
fn erf_series_f32(x: f32) -> f32 {
  let s = x * x;
  let sum = 1 + s * (-1.0 / 3 + s * (1.0 / 10 + s * (-1.0 / 42 + s * (1.0 / 216 + s * (-1.0 / 1320 + s / 9360)))));
  return TWO_OVER_SQRT_PI * x * sum;
}

fn erfc_FLOAT(x: FLOAT) -> FLOAT {
  let tail = upper_erfc_FLOAT(bitcast<FLOAT>(min(magnitude_FLOAT(x), bits_FLOAT(30.0))));
  return select(select(tail, 2 - tail, bits_FLOAT(x) < 0), x, is_nan_FLOAT(x));
}

fn erf_FLOAT(x: FLOAT) -> FLOAT {
  if magnitude_FLOAT(x) < bits_FLOAT(0.5) { return erf_series_FLOAT(x); }
  return with_sign_FLOAT(1 - erfc_FLOAT(abs_FLOAT(x)), x);
}

fn gelu_none_FLOAT(x: FLOAT) -> FLOAT { return x * (0.5 * erfc_FLOAT(x * (-1 / SQRT_2))); }

fn gelu_tanh_FLOAT(x: FLOAT) -> FLOAT {
  return x * sigmoid_FLOAT(x * (1.5957691216057308 + 1.5957691216057308 * 0.044715 * x * x));
}

// C's pow. Small whole powers are products, so that they are exact where they can be.
fn pow_FLOAT(a: FLOAT, b: FLOAT) -> FLOAT {
  let is_whole = !is_nan_FLOAT(b) & (magnitude_FLOAT(trunc(b)) == magnitude_FLOAT(b));
  let is_odd = is_whole & is_finite_FLOAT(b) & (trunc(b * 0.5) != b * 0.5);
  var size = FLOAT(1);
  if is_whole & (magnitude_FLOAT(b) <= bits_FLOAT(32.0)) {
    let count = u32(abs_FLOAT(b));
    var square = abs_FLOAT(a);
    if bits_FLOAT(b) < 0 { square = div_FLOAT(1.0, square); }
    for (var i = 0u; i < 6u; i++) {  // unrolled
      size = select(size, size * square, ((count >> i) & 1u) != 0u);
      square *= square;
    }
  } else if magnitude_FLOAT(a) != bits_FLOAT(1.0) {
    size = exp_FLOAT(b * log_FLOAT(abs_FLOAT(a)));
  }
  let is_complex = (rank_FLOAT(a) < 0) & is_finite_FLOAT(a) & !is_whole;
  return select(select(size, with_sign_FLOAT(size, a), is_odd), nan_FLOAT(), is_complex);
}
