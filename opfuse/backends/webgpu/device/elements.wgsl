// Converts between elements and values. An element's bits are a u32, zero-extended, or a vec2u, low word first.
// Its value is a bool, an i32, an i64, an f32 or an f64.

fn decode_i1(bits: u32) -> bool { return bits != 0u; }
fn decode_i8(bits: u32) -> i32 { return rounded_i8(bitcast<i32>(bits)); }
fn decode_i16(bits: u32) -> i32 { return rounded_i16(bitcast<i32>(bits)); }
fn decode_i32(bits: u32) -> i32 { return bitcast<i32>(bits); }
fn decode_i64(bits: vec2u) -> i64 { return bitcast<i64>((u64(bits.y) << 32u) | u64(bits.x)); }
fn decode_f16(bits: u32) -> f32 { return unpack2x16float(bits).x; }
fn decode_bf16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }
fn decode_f32(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn decode_f64(bits: vec2u) -> f64 { return bitcast<f64>(decode_i64(bits)); }

fn encode_i1(x: bool) -> u32 { return u32(x); }
fn encode_i8(x: i32) -> u32 { return bitcast<u32>(x) & 0xffu; }
fn encode_i16(x: i32) -> u32 { return bitcast<u32>(x) & 0xffffu; }
fn encode_i32(x: i32) -> u32 { return bitcast<u32>(x); }
fn encode_i64(x: i64) -> vec2u { return vec2u(u32(bitcast<u64>(x) & 0xfffffffflu), u32(bitcast<u64>(x) >> 32u)); }
fn encode_f32(x: f32) -> u32 { return bitcast<u32>(x); }
fn encode_f64(x: f64) -> vec2u { return encode_i64(bitcast<i64>(x)); }

// A driver may pack by truncation, so a number past the range of f16 is made infinite first.
fn encode_f16(x: f32) -> u32 {
  return pack2x16float(vec2f(select(x, x * 0x1p127f, magnitude_f32(x) >= 0x477ff000), 0));
}

// Rounding would carry a NaN with a large payload into the sign, so it is clamped. Arithmetic makes only quiet ones.
fn encode_bf16(x: f32) -> u32 {
  let bits = min(bitcast<u32>(min(bits_f32(x), 0x7fc00000)), 0xffc00000u);
  return (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;
}

// These round a value to an element type, for a cast or a decision. Integers wrap.
fn rounded_i8(x: i32) -> i32 { return (x << 24u) >> 24u; }
fn rounded_i16(x: i32) -> i32 { return (x << 16u) >> 16u; }
fn rounded_bf16(x: f32) -> f32 { return decode_bf16(select(encode_bf16(x), 0x7fc0u, is_nan_f32(x))); }

// Drivers drop a conversion to f16 and back, and may pack by truncation, so this rounds the bits.
fn rounded_f16(x: f32) -> f32 {
  let size = magnitude_f32(x);
  var rounded = (size + 0xfff + ((size >> 13u) & 1)) & ~0x1fff;
  if size < 0x38800000 { rounded = bitcast<i32>(round(bitcast<f32>(size) * 0x1p24f) * 0x1p-24f); }
  if size >= 0x477ff000 { rounded = max(size, INFINITE_f32); }
  return with_sign_f32(bitcast<f32>(rounded), x);
}

// The compiler cannot see that p.zero is 0, so it neither folds x nor contracts its product into a later sum.
fn rounded_FLOAT(x: FLOAT) -> FLOAT { return opaque_FLOAT(bits_FLOAT(x)); }

// These truncate a float to an integer. They saturate, and NaN gives 0.
fn saturated_i32_FLOAT(x: FLOAT) -> i32 {
  let is_beyond = magnitude_FLOAT(x) >= bits_FLOAT(0x1p31);
  let bound = select(highest_i32(), lowest_i32(), bits_FLOAT(x) < 0);
  return select(select(i32(x), bound, is_beyond), 0i, is_nan_FLOAT(x));
}

fn saturated_i64_FLOAT(x: FLOAT) -> i64 {
  let is_beyond = magnitude_FLOAT(x) >= bits_FLOAT(0x1p63);
  let bound = select(highest_i64(), lowest_i64(), bits_FLOAT(x) < 0);
  return select(select(i64(x), bound, is_beyond), 0li, is_nan_FLOAT(x));
}

// An `index` operand.
fn scalar_i32(low: u32, high: u32) -> i32 { return decode_i32(low); }
fn scalar_i64(low: u32, high: u32) -> i64 { return decode_i64(vec2u(low, high)); }

// A computed coordinate. A negative one ends up outside every tensor.
fn coordinate_i32(x: i32) -> u32 { return bitcast<u32>(x); }
fn coordinate_i64(x: i64) -> u32 { return u32(min(bitcast<u64>(x), 0xfffffffflu)); }
