// The exact ops on floats. A WGSL compiler may assume that no float is NaN or infinite, so these test the bits.

alias Signed_f32 = i32;
alias Signed_f64 = i64;
const FRACTION_BITS_f32 = 23u;
const FRACTION_BITS_f64 = 52u;
const BIAS_f32 = 127i;
const BIAS_f64 = 1023i;
const INFINITE_f32 = 0x7f800000i;
const INFINITE_f64 = 0x7ff0000000000000li;
const UNSIGNED_BITS_f32 = 0x7fffffffi;
const UNSIGNED_BITS_f64 = 0x7fffffffffffffffli;
const LEAST_NORMAL_f32 = 0x800000i;
const LEAST_NORMAL_f64 = 0x10000000000000li;

fn bits_FLOAT(x: FLOAT) -> Signed_FLOAT { return bitcast<Signed_FLOAT>(x); }
fn magnitude_FLOAT(x: FLOAT) -> Signed_FLOAT { return bits_FLOAT(x) & UNSIGNED_BITS_FLOAT; }
fn fraction_FLOAT(x: FLOAT) -> Signed_FLOAT { return bits_FLOAT(x) & (LEAST_NORMAL_FLOAT - 1); }
fn exponent_FLOAT(x: FLOAT) -> i32 { return i32(magnitude_FLOAT(x) >> FRACTION_BITS_FLOAT) - BIAS_FLOAT; }
fn is_nan_FLOAT(x: FLOAT) -> bool { return magnitude_FLOAT(x) > INFINITE_FLOAT; }
fn is_finite_FLOAT(x: FLOAT) -> bool { return magnitude_FLOAT(x) < INFINITE_FLOAT; }
fn is_normal_FLOAT(x: FLOAT) -> bool { return is_finite_FLOAT(x) & (magnitude_FLOAT(x) >= LEAST_NORMAL_FLOAT); }

// The float with these bits, which the compiler cannot see. No constant may be NaN or infinite.
fn opaque_FLOAT(bits: Signed_FLOAT) -> FLOAT { return bitcast<FLOAT>(bits | Signed_FLOAT(p.zero)); }
fn nan_FLOAT() -> FLOAT { return opaque_FLOAT(UNSIGNED_BITS_FLOAT); }
fn highest_FLOAT() -> FLOAT { return opaque_FLOAT(INFINITE_FLOAT); }
fn lowest_FLOAT() -> FLOAT { return neg_FLOAT(highest_FLOAT()); }

fn neg_FLOAT(x: FLOAT) -> FLOAT { return opaque_FLOAT(bits_FLOAT(x) ^ ~UNSIGNED_BITS_FLOAT); }
fn abs_FLOAT(x: FLOAT) -> FLOAT { return bitcast<FLOAT>(magnitude_FLOAT(x)); }

fn with_sign_FLOAT(x: FLOAT, signed: FLOAT) -> FLOAT {
  return bitcast<FLOAT>(magnitude_FLOAT(x) | (bits_FLOAT(signed) & ~UNSIGNED_BITS_FLOAT));
}

// The normal float of magnitude 2^exponent times x's significand.
fn with_exponent_FLOAT(x: FLOAT, exponent: i32) -> FLOAT {
  return bitcast<FLOAT>((Signed_FLOAT(exponent + BIAS_FLOAT) << FRACTION_BITS_FLOAT) | fraction_FLOAT(x));
}

// An integer that is ordered as the float is, in which -0 equals 0.
fn rank_FLOAT(x: FLOAT) -> Signed_FLOAT { return select(bits_FLOAT(x), -magnitude_FLOAT(x), bits_FLOAT(x) < 0); }

fn is_eq_FLOAT(a: FLOAT, b: FLOAT) -> bool { return (rank_FLOAT(a) == rank_FLOAT(b)) & !is_nan_FLOAT(a); }

fn is_lt_FLOAT(a: FLOAT, b: FLOAT) -> bool {
  return (rank_FLOAT(a) < rank_FLOAT(b)) & !is_nan_FLOAT(a) & !is_nan_FLOAT(b);
}

// These keep NaN, and order -0 below 0. The bits of two negative floats are in the opposite order to their values.
fn max_FLOAT(a: FLOAT, b: FLOAT) -> FLOAT {
  let x = bits_FLOAT(a);
  let y = bits_FLOAT(b);
  let size = max(magnitude_FLOAT(a), magnitude_FLOAT(b));
  return bitcast<FLOAT>(select(select(max(x, y), min(x, y), (x & y) < 0), size, size > INFINITE_FLOAT));
}

fn min_FLOAT(a: FLOAT, b: FLOAT) -> FLOAT { return neg_FLOAT(max_FLOAT(neg_FLOAT(a), neg_FLOAT(b))); }

// These hide b from the compiler, which would fold x - x to 0, and x / x to 1.
fn sub_FLOAT(a: FLOAT, b: FLOAT) -> FLOAT { return a - rounded_FLOAT(b); }
fn plain_div_FLOAT(a: FLOAT, b: FLOAT) -> FLOAT { return a / rounded_FLOAT(b); }

fn significand_f32(x: f32) -> i32 { return fraction_f32(x) | LEAST_NORMAL_f32; }

// WGSL's quotient may be 2.5 units off in the last place, so that 6 / 3 truncates to 1. Its exact remainder, which
// fits an integer, corrects it.
fn div_f32(a: f32, b: f32) -> f32 {
  let divisor = significand_f32(b);
  let is_less = significand_f32(a) < divisor;
  let dividend = significand_f32(a) << u32(is_less);
  let exponent = exponent_f32(a) - exponent_f32(b) - i32(is_less);
  var quotient = i32(f32(dividend) / f32(divisor) * 0x1p23f);
  quotient += i32(round(f32((dividend << 23u) - quotient * divisor) / f32(divisor)));
  let left = 2 * ((dividend << 23u) - quotient * divisor);
  quotient += i32(left > divisor) - i32(left < -divisor);
  let bits = (((exponent + 126) << 23u) + quotient) | ((bits_f32(a) ^ bits_f32(b)) & ~UNSIGNED_BITS_f32);
  let are_normal = is_normal_f32(a) & is_normal_f32(b) & (exponent > -127) & (exponent < 128);
  return select(plain_div_f32(a, b), bitcast<f32>(bits), are_normal);
}

// Accurate enough for a 16-bit result. WGSL's own division may give 0 for a divisor of 2^126 or more.
fn approximate_div_f32(a: f32, b: f32) -> f32 {
  let scale = select(1f, 0.25f, magnitude_f32(b) >= bits_f32(0x1p126f));
  return plain_div_f32(rounded_f32(a * scale), b * scale);
}

fn div_f64(a: f64, b: f64) -> f64 { return plain_div_f64(a, b); }

// Corrected as the quotient is.
fn sqrt_f32(x: f32) -> f32 {
  if !is_normal_f32(x) | (x < 0) { return root_of_unusual_f32(x); }
  let square = significand_f32(x) << u32(exponent_f32(x) & 1);
  var root = i32(sqrt(f32(square) * 0x1p23f));
  root += i32(round(f32((square << 23u) - root * root) / f32(2 * root)));
  let left = (square << 23u) - root * root;
  root += i32(left > root) - i32(left <= -root);
  return bitcast<f32>((((exponent_f32(x) >> 1u) + 126) << 23u) + root);
}

fn sqrt_f64(x: f64) -> f64 { return select(root_of_unusual_f64(x), sqrt(x), is_normal_f64(x) & (x > 0)); }

// The square root of a number that is negative, zero, subnormal or not finite.
fn root_of_unusual_FLOAT(x: FLOAT) -> FLOAT {
  let root = select(x, sqrt(x), is_finite_FLOAT(x) & (bits_FLOAT(x) > 0));
  return select(root, nan_FLOAT(), rank_FLOAT(x) < 0);
}

fn rsqrt_FLOAT(x: FLOAT) -> FLOAT {
  return select(1 / root_of_unusual_FLOAT(x), inverseSqrt(x), is_normal_FLOAT(x) & (x > 0));
}

// C's fmod, by long division, in which every step is exact. A subnormal divisor leaves 0.
fn rem_FLOAT(a: FLOAT, b: FLOAT) -> FLOAT {
  if !is_finite_FLOAT(a) | is_nan_FLOAT(b) | (magnitude_FLOAT(b) == 0) { return nan_FLOAT(); }
  var left = select(abs_FLOAT(a), FLOAT(0), magnitude_FLOAT(b) < LEAST_NORMAL_FLOAT);
  while magnitude_FLOAT(left) >= magnitude_FLOAT(b) {
    left -= with_exponent_FLOAT(b, exponent_FLOAT(left) - i32(fraction_FLOAT(left) < fraction_FLOAT(b)));
  }
  return with_sign_FLOAT(left, a);
}
