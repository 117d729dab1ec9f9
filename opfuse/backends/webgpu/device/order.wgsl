// The ordering that sorting and sampling share.

// Maps the bits of an element to an unsigned 64-bit key in the same order. NaN is the greatest, and -0 equals 0.
fn key_i1(bits: u32) -> vec2u { return vec2u(0u, u32(bits != 0u)); }
fn key_i8(bits: u32) -> vec2u { return key_i32(bits << 24u); }
fn key_ui8(bits: u32) -> vec2u { return vec2u(0u, bits << 24u); }
fn key_i16(bits: u32) -> vec2u { return key_i32(bits << 16u); }
fn key_i32(bits: u32) -> vec2u { return key_i64(vec2u(0u, bits)); }
fn key_i64(bits: vec2u) -> vec2u { return vec2u(bits.x, bits.y ^ 0x80000000u); }
fn key_f16(bits: u32) -> vec2u { return float_key(vec2u(0u, bits << 16u), 0x7c000000u); }
fn key_bf16(bits: u32) -> vec2u { return key_f32(bits << 16u); }
fn key_f32(bits: u32) -> vec2u { return float_key(vec2u(0u, bits), 0x7f800000u); }
fn key_f64(bits: vec2u) -> vec2u { return float_key(bits, 0x7ff00000u); }

// The float's bits are at the top of the 64. The keys' other bits are 0, as theirs are.
fn float_key(bits: vec2u, infinite: u32) -> vec2u {
  const MIDDLE = vec2u(0u, 0x80000000u);
  let magnitude = bits & ~MIDDLE;
  let key = select(MIDDLE | magnitude, wide_sub(MIDDLE, magnitude), bits.y >= MIDDLE.y);
  return select(key, vec2u(0u, 0xffff0000u), wide_less(vec2u(0u, infinite), magnitude));
}

// An item is an index in its row and a key, with the least significant word first. The index breaks ties, so any
// sort of items is stable. A key of 32 bits or fewer takes one word.
fn item_vec2u(key: vec2u, index: u32) -> vec2u { return vec2u(index, key.y); }
fn item_vec4u(key: vec2u, index: u32) -> vec4u { return vec4u(index, key, 0u); }
fn precedes_vec2u(a: vec2u, b: vec2u) -> bool { return wide_less(a, b); }
fn precedes_vec4u(a: vec4u, b: vec4u) -> bool { return select(wide_less(a.yz, b.yz), a.x < b.x, all(a.yz == b.yz)); }
