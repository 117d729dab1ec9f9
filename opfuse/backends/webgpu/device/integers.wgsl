// The elementwise ops on integers and on i1, and 64-bit arithmetic on pairs of words.

alias Unsigned_i32 = u32;
alias Unsigned_i64 = u64;
const WIDTH_i32 = 32u;
const WIDTH_i64 = 64u;

fn highest_INT() -> INT { return bitcast<INT>(~Unsigned_INT(0) >> 1u); }
fn lowest_INT() -> INT { return ~highest_INT(); }
fn neg_INT(x: INT) -> INT { return INT(0) - x; }
fn sub_INT(a: INT, b: INT) -> INT { return a - b; }
fn abs_INT(x: INT) -> INT { return select(x, neg_INT(x), x < 0); }
fn not_INT(x: INT) -> INT { return ~x; }
fn xor_INT(a: INT, b: INT) -> INT { return a ^ b; }
fn max_INT(a: INT, b: INT) -> INT { return max(a, b); }
fn min_INT(a: INT, b: INT) -> INT { return min(a, b); }
fn div_INT(a: INT, b: INT) -> INT { return select(a / b, INT(0), b == 0); }

// Some drivers get `%` wrong for negative operands.
fn rem_INT(a: INT, b: INT) -> INT { return select(a - a / b * b, INT(0), b == 0); }

fn pow_INT(a: INT, b: INT) -> INT {
  if b < 0 { return select(INT(0), select(INT(1), a, (b & 1) != 0), (a == 1) | (a == -1)); }
  var power = INT(1);
  var square = a;
  for (var left = b; left != 0; left >>= 1u) {
    if (left & 1) != 0 { power *= square; }
    square *= square;
  }
  return power;
}

// A count that is negative, or as large as the type's width, shifts every bit out.
fn shift_left_INT(x: INT, count: INT) -> INT {
  return select(INT(0), x << u32(count), coordinate_INT(count) < WIDTH_INT);
}

fn shift_right_INT(x: INT, count: INT) -> INT { return x >> min(coordinate_INT(count), WIDTH_INT - 1u); }

fn shift_right_logical_INT(x: INT, count: INT, width: u32) -> INT {
  let own_bits = bitcast<Unsigned_INT>(x) & (~Unsigned_INT(0) >> (WIDTH_INT - width));
  return select(INT(0), bitcast<INT>(own_bits >> u32(count)), coordinate_INT(count) < WIDTH_INT);
}

fn is_nan_INT(x: INT) -> bool { return false; }
fn is_eq_INT(a: INT, b: INT) -> bool { return a == b; }
fn is_lt_INT(a: INT, b: INT) -> bool { return a < b; }

fn highest_bool() -> bool { return true; }
fn lowest_bool() -> bool { return false; }
fn not_bool(x: bool) -> bool { return !x; }
fn xor_bool(a: bool, b: bool) -> bool { return a != b; }
fn max_bool(a: bool, b: bool) -> bool { return a | b; }
fn min_bool(a: bool, b: bool) -> bool { return a & b; }
fn is_nan_bool(x: bool) -> bool { return false; }
fn is_eq_bool(a: bool, b: bool) -> bool { return a == b; }
fn is_lt_bool(a: bool, b: bool) -> bool { return !a & b; }

fn is_ne_ANY(a: ANY, b: ANY) -> bool { return !is_eq_ANY(a, b); }
fn is_le_ANY(a: ANY, b: ANY) -> bool { return is_lt_ANY(a, b) | is_eq_ANY(a, b); }
fn is_gt_ANY(a: ANY, b: ANY) -> bool { return is_lt_ANY(b, a); }
fn is_ge_ANY(a: ANY, b: ANY) -> bool { return is_le_ANY(b, a); }

// Unsigned 64-bit numbers as a vec2u, low word first, for adapters without u64.
fn wide_add(a: vec2u, b: vec2u) -> vec2u { return a + b + vec2u(0u, u32(a.x + b.x < a.x)); }
fn wide_sub(a: vec2u, b: vec2u) -> vec2u { return a - b - vec2u(0u, u32(a.x < b.x)); }
fn wide_less(a: vec2u, b: vec2u) -> bool { return select(a.y < b.y, a.x < b.x, a.y == b.y); }

fn wide_shift_left(x: vec2u, count: u32) -> vec2u {
  let within = vec2u(x.x << count, (x.y << count) | ((x.x >> 1u) >> (31u - count % 32u)));
  return select(within, vec2u(0u, within.x), count >= 32u);
}

fn wide_product(a: u32, b: u32) -> vec2u {
  let lower = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let upper = (a & 0xffffu) * (b >> 16u) + (lower & 0xffffu);
  return vec2u(a * b, (a >> 16u) * (b >> 16u) + (lower >> 16u) + (upper >> 16u));
}

fn wide_mul_low(a: vec2u, b: vec2u) -> vec2u { return wide_product(a.x, b.x) + vec2u(0u, a.x * b.y + a.y * b.x); }

fn wide_mul_high(a: vec2u, b: vec2u) -> vec2u {
  let lower = wide_add(wide_product(a.y, b.x), vec2u(wide_product(a.x, b.x).y, 0u));
  let upper = wide_add(wide_product(a.x, b.y), vec2u(lower.x, 0u));
  return wide_add(wide_add(wide_product(a.y, b.y), vec2u(lower.y, 0u)), vec2u(upper.y, 0u));
}
