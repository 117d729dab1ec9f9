// Trigonometry. WGSL promises its sine only to 2^-11, and only within a half turn, and many adapters have no f64.
// So angles are reduced in integers, by Payne and Hanek's method, which is exact for an angle of any size.

const PI = 3.141592653589793;
const SINE_TERMS_f32 = 4u;
const SINE_TERMS_f64 = 8u;
const ARCTANGENT_TERMS_f32 = 8u;
const ARCTANGENT_TERMS_f64 = 20u;

// The binary digits of 1 / (2 pi) after the point.
const TURNS_PER_RADIAN = array<u32, 35>(
  0x28be60db, 0x9391054a, 0x7f09d5f4, 0x7d4d3770, 0x36d8a566, 0x4f10e410, 0x7f9458ea, 0xf7aef158, 0x6dc91b8e,
  0x909374b8, 0x01924bba, 0x82746487, 0x3f877ac7, 0x2c4a69cf, 0xba208d7d, 0x4baed121, 0x3a671c09, 0xad17df90,
  0x4e64758e, 0x60d4ce7d, 0x272117e2, 0xef7e4a0e, 0xc7fe25ff, 0xf7816603, 0xfbcbc462, 0xd6829b47, 0xdb4d9fb3,
  0xc9f2c26d, 0xd3d18fd9, 0xa797fa8b, 0x5d49eeb1, 0xfaf97c5e, 0xcf41ce7d, 0xe294a4ba, 0x9afed7ec);

// A number as significand * 2^exponent. The significand is 0, or has one of its two highest bits set.
struct Unpacked { significand: vec2u, exponent: i32, is_negative: bool, is_finite: bool }

fn normalized(significand: vec2u, exponent: i32, is_negative: bool, is_finite: bool) -> Unpacked {
  let zeros = countLeadingZeros(significand);
  let shift = min(select(zeros.y, 32u + zeros.x, significand.y == 0u), 63u);
  return Unpacked(wide_shift_left(significand, shift), exponent - i32(shift), is_negative, is_finite);
}

fn unpacked_bool(x: bool) -> Unpacked { return unpacked_i32(i32(x)); }
fn unpacked_i32(x: i32) -> Unpacked { return normalized(vec2u(encode_i32(abs_i32(x)), 0u), 0, x < 0, true); }
fn unpacked_i64(x: i64) -> Unpacked { return normalized(encode_i64(abs_i64(x)), 0, x < 0, true); }
fn unpacked_f64(x: f64) -> Unpacked { return unpacked_double(encode_f64(x)); }

// This and the next take a zero for the least subnormal power of two, which turns nothing.
fn unpacked_f32(x: f32) -> Unpacked {
  return Unpacked(vec2u(0u, u32(significand_f32(x)) << 8u), exponent_f32(x) - 63, bits_f32(x) < 0, is_finite_f32(x));
}

// From the bits of an f64.
fn unpacked_double(bits: vec2u) -> Unpacked {
  let exponent = i32((bits.y >> 20u) & 0x7ffu) - 1023;
  let significand = wide_shift_left(bits, 11u) | vec2u(0u, 0x80000000u);
  return Unpacked(significand, exponent - 63, bits.y >= 0x80000000u, exponent < 1024);
}

fn unpacked_neg(x: Unpacked) -> Unpacked { return Unpacked(x.significand, x.exponent, !x.is_negative, x.is_finite); }

fn unpacked_select(condition: bool, a: Unpacked, b: Unpacked) -> Unpacked {
  if condition { return a; }
  return b;
}

fn unpacked_mul(a: Unpacked, b: Unpacked) -> Unpacked {
  let significand = wide_mul_high(a.significand, b.significand);
  return Unpacked(significand, a.exponent + b.exponent + 64, a.is_negative != b.is_negative, a.is_finite & b.is_finite);
}

fn turn_digits(word: i32) -> u32 { return select(0u, TURNS_PER_RADIAN[min(u32(word), 34u)], word >= 0); }

// The fraction of a turn that the angle leaves, in units of 2^-64. Only 128 digits of 1 / (2 pi) bear on that.
fn turns_of(angle: Unpacked) -> vec2u {
  let first = angle.exponent >> 5u;
  var window: vec4u;
  for (var i = 0u; i < 4u; i++) {  // unrolled
    let pair = vec2u(turn_digits(first + i32(i) + 1), turn_digits(first + i32(i)));
    window[3u - i] = wide_shift_left(pair, u32(angle.exponent & 31)).y;
  }
  let turns = wide_add(wide_mul_low(angle.significand, window.zw), wide_mul_high(angle.significand, window.xy));
  return select(turns, wide_sub(vec2u(), turns), angle.is_negative);
}

// The sine and the cosine of an angle within an eighth of a turn.
fn sincos_near_zero_FLOAT(x: FLOAT) -> vec2<FLOAT> {
  var sums = vec2<FLOAT>(1);
  for (var i = 0u; i < SINE_TERMS_FLOAT; i++) {  // unrolled
    const n = FLOAT(2u * (SINE_TERMS_FLOAT - i));
    sums = 1 - sums * (x * x) * vec2(1 / (n * (n + 1)), 1 / (n * (n - 1)));
  }
  return vec2(x * sums.x, sums.y);
}

fn sincos_of_turns_FLOAT(turns: vec2u) -> vec2<FLOAT> {
  let quarters = (turns.y + 0x20000000u) >> 30u;
  let rest = FLOAT(bitcast<i32>(turns.y - (quarters << 30u))) + FLOAT(turns.x) * 0x1p-32;
  let near = sincos_near_zero_FLOAT(rest * (PI * 0x1p-31));
  let turned = select(near, vec2(near.y, -near.x), (quarters & 1u) != 0u);
  return select(turned, -turned, quarters >= 2u);
}

fn sincos_of_unpacked_FLOAT(angle: Unpacked) -> vec2<FLOAT> {
  return select(vec2(nan_FLOAT()), sincos_of_turns_FLOAT(turns_of(angle)), angle.is_finite);
}

fn sincos_FLOAT(x: FLOAT) -> vec2<FLOAT> {
  if magnitude_FLOAT(x) < bits_FLOAT(PI / 4) { return sincos_near_zero_FLOAT(x); }
  return sincos_of_unpacked_FLOAT(unpacked_FLOAT(x));
}

fn sin_FLOAT(x: FLOAT) -> FLOAT { return sincos_FLOAT(x).x; }
fn cos_FLOAT(x: FLOAT) -> FLOAT { return sincos_FLOAT(x).y; }

fn tan_FLOAT(x: FLOAT) -> FLOAT {
  let both = sincos_FLOAT(x);
  return both.x / both.y;
}

// kernel.rotate.
fn rotate_f32(x: f32, y: f32, position: Unpacked, frequency: Unpacked) -> f32 {
  let both = sincos_of_unpacked_f32(unpacked_mul(position, frequency));
  return x * both.y + y * both.x;
}

fn rotate_f64(x: f64, y: f64, position: f64, frequency: f64) -> f64 {
  let both = sincos_f64(position * frequency);
  return x * both.y + y * both.x;
}

// C's atan2. The angle is folded into the first sixteenth of a turn, where the Taylor series converges.
fn atan2_FLOAT(y: FLOAT, x: FLOAT) -> FLOAT {
  let least = min(magnitude_FLOAT(y), magnitude_FLOAT(x));
  let most = max(magnitude_FLOAT(y), magnitude_FLOAT(x));
  let slope = select(div_FLOAT(bitcast<FLOAT>(least), bitcast<FLOAT>(most)), FLOAT(least != 0), least == most);
  let is_far = slope > SQRT_2 - 1;
  let near = select(slope, (slope - 1) / (slope + 1), is_far);
  var sum = FLOAT(0);
  for (var i = 0u; i < ARCTANGENT_TERMS_FLOAT; i++) {  // unrolled
    sum = 1 / FLOAT(2u * (ARCTANGENT_TERMS_FLOAT - i) - 1u) - sum * (near * near);
  }
  var angle = near * sum + select(FLOAT(0), FLOAT(PI / 4), is_far);
  if magnitude_FLOAT(y) > magnitude_FLOAT(x) { angle = PI / 2 - angle; }
  if bits_FLOAT(x) < 0 { angle = PI - angle; }
  return select(with_sign_FLOAT(angle, y), nan_FLOAT(), most > INFINITE_FLOAT);
}
