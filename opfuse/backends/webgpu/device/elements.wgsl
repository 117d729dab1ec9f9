// Converts between elements and values. An element's bits are a u32, zero-extended, or a vec2u, low word first.
// Its value is a bool, an i32, an i64, an f32 or an f64.

fn decode_i1(bits: u32) -> bool { return bits != 0u; }
fn decode_i8(bits: u32) -> i32 { return rounded_i8(bitcast<i32>(bits)); }
fn decode_ui8(bits: u32) -> i32 { return bitcast<i32>(bits); }
fn decode_i16(bits: u32) -> i32 { return rounded_i16(bitcast<i32>(bits)); }
fn decode_i32(bits: u32) -> i32 { return bitcast<i32>(bits); }
fn decode_i64(bits: vec2u) -> i64 { return bitcast<i64>((u64(bits.y) << 32u) | u64(bits.x)); }
fn decode_f16(bits: u32) -> f32 { return unpack2x16float(bits).x; }
fn decode_bf16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }
fn decode_f32(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn decode_f64(bits: vec2u) -> f64 { return bitcast<f64>(decode_i64(bits)); }

fn encode_i1(x: bool) -> u32 { return u32(x); }
fn encode_i8(x: i32) -> u32 { return bitcast<u32>(x) & 0xffu; }
fn encode_ui8(x: i32) -> u32 { return encode_i8(x); }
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
// The two sums round a tie up and down, and differ only then. The result's last bit needs both, which makes it even.
fn encode_bf16(x: f32) -> u32 {
  let bits = min(bitcast<u32>(min(bits_f32(x), 0x7fc00000)), 0xffc00000u);
  return ((bits + 0x8000u) & ((bits + 0x7fffu) | 0xfffeffffu)) >> 16u;
}

// FP8 with so many bits of fraction. A subnormal is converted as an integer, since a driver may flush those of f16.
fn magnitude_of_fp8(bits: u32, fraction: u32) -> f32 {
  let code = bits & 0x7fu;
  let bias = (1u << (6u - fraction)) - 1u;
  let normal = bitcast<f32>((code << (23u - fraction)) + ((127u - bias) << 23u));
  return select(normal, f32(code) * bitcast<f32>((128u - bias - fraction) << 23u), code < (1u << fraction));
}

fn decode_f8E4M3FN(bits: u32) -> f32 {
  let size = select(bitcast<u32>(magnitude_of_fp8(bits, 3u)), 0x7fc00000u, (bits & 0x7fu) == 0x7fu);
  return bitcast<f32>(size | ((bits & 0x80u) << 24u));
}

fn decode_f8E5M2(bits: u32) -> f32 {
  let special = select(0x7fc00000u, 0x7f800000u, (bits & 3u) == 0u);
  let size = select(bitcast<u32>(magnitude_of_fp8(bits, 2u)), special, (bits & 0x7cu) == 0x7cu);
  return bitcast<f32>(size | ((bits & 0x80u) << 24u));
}

// Rounds to the nearest code, ties to even, and up to `last` at most.
fn nearest_fp8(x: f32, fraction: u32, last: u32) -> u32 {
  let size = bitcast<u32>(magnitude_f32(x));
  let bias = (1u << (6u - fraction)) - 1u;
  let dropped = 23u - fraction;
  var code = ((size + (1u << (dropped - 1u)) - 1u + ((size >> dropped) & 1u)) >> dropped) - ((127u - bias) << fraction);
  if size < (128u - bias) << 23u { code = u32(round(bitcast<f32>(size) * f32(1u << (bias + fraction - 1u)))); }
  return select(min(code, last) | ((bitcast<u32>(bits_f32(x)) >> 24u) & 0x80u), 0x7fu, size > 0x7f800000u);
}

fn encode_f8E4M3FN(x: f32) -> u32 { return nearest_fp8(x, 3u, 0x7eu); }
fn encode_f8E5M2(x: f32) -> u32 { return nearest_fp8(x, 2u, 0x7cu); }

// kernel.field, of a word that is `width` bits wide.
fn field_INT(word: INT, position: u32, bits: u32, width: u32, is_signed: bool) -> i32 {
  let on_top = i32(word >> (position * bits % width)) << (32u - bits);
  return select(bitcast<i32>(bitcast<u32>(on_top) >> (32u - bits)), on_top >> (32u - bits), is_signed);
}

// These round a value to an element type, for a cast or a decision. Integers wrap.
fn rounded_i8(x: i32) -> i32 { return (x << 24u) >> 24u; }
fn rounded_ui8(x: i32) -> i32 { return x & 0xff; }
fn rounded_i16(x: i32) -> i32 { return (x << 16u) >> 16u; }
fn rounded_f8E4M3FN(x: f32) -> f32 { return decode_f8E4M3FN(encode_f8E4M3FN(x)); }
fn rounded_f8E5M2(x: f32) -> f32 { return decode_f8E5M2(encode_f8E5M2(x)); }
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
