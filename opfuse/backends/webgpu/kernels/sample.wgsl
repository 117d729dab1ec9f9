// kernel.sample: a workgroup samples each row of logits, without sorting. Three radix selections find the k-th key by
// count, the top-p key by mass, and the token by mass in the order of the vocabulary. Masses are 64-bit integers, so
// the order in which threads add them cannot change a token.

const BY_COUNT = 0u;
const BY_MASS = 1u;
const BY_INDEX = 2u;
const ALL = vec2u(0xffffffffu);

// The row's softmax, before it is normalised. Keys ascend from the likeliest token, and those past `last_kept` are cut.
struct Softmax { row: u32, is_negated: bool, is_flat: bool, scale: REAL, peak: REAL, last_kept: vec2u }

fn logit_at(softmax: Softmax, token: u32) -> REAL {
  let logit = decode_LOGIT(logits_get(logits_at(softmax.row, token)));
  return select(select(logit, neg_REAL(logit), softmax.is_negated), logit * opaque_REAL(0), softmax.is_flat);
}

fn key_of(logit: REAL) -> vec2u { return wide_sub(vec2u(), key_REAL(encode_REAL(logit))); }

// A number from 0 to just under 2^64, rounded up.
fn to_wide(x: REAL) -> vec2u {
  let high = floor(x * 0x1p-32);
  let middle = floor((x - high * 0x1p32) * 0x1p-16);
  return wide_add(vec2u(u32(middle) << 16u, u32(high)), vec2u(u32(ceil(x - floor(x * 0x1p-16) * 0x1p16)), 0u));
}

fn mass_of(softmax: Softmax, logit: REAL) -> vec2u {
  let weight = select(REAL(1), exp_REAL((logit - softmax.peak) * softmax.scale), is_lt_REAL(logit, softmax.peak));
  return select(to_wide(weight * REAL(p.unit)), vec2u(), wide_less(softmax.last_kept, key_of(logit)));
}

// The share of a total that a fraction stands for, rounded down, and less than the total.
fn share_of(fraction: REAL, total: vec2u) -> vec2u {
  if !is_lt_REAL(fraction, 1.0) { return wide_sub(total, vec2u(1u, 0u)); }
  return wide_mul_high(to_wide(max_REAL(fraction, 0.0) * 0x1p64), total);
}

var<workgroup> bins: array<array<atomic<u32>, 2>, 256>;
var<workgroup> chosen: vec4u;  // the digits so far, and the weight that is left to pass

fn add_to_bin(bin: u32, weight: vec2u) {
  if any(weight != vec2u()) {
    let before = atomicAdd(&bins[bin][0], weight.x);
    atomicAdd(&bins[bin][1], weight.y + u32(before + weight.x < before));
  }
}

fn bin_at(bin: u32) -> vec2u { return vec2u(atomicLoad(&bins[bin][0]), atomicLoad(&bins[bin][1])); }

// Sums the weights of the keys that start with the prefix, by their next eight bits. A thread adds up a run of tokens
// in one bin by itself, since most fall in few bins.
fn fill_bins(softmax: Softmax, order: u32, prefix: vec2u, digits: u32, thread: u32) {
  let mask = ~select(vec2u(ALL.x, ALL.y >> (8u * digits)), vec2u(ALL.x >> (8u * digits), 0u), digits >= 4u);
  var bin = 0u;
  var sum = vec2u();
  for (var token = thread; token < p.logits.size1; token += THREADS) {
    let logit = logit_at(softmax, token);
    let key = select(key_of(logit), vec2u(0u, token << p.spare_bits), order == BY_INDEX);
    if all((key & mask) == prefix) {
      let own = wide_shift_left(key, 8u * digits).y >> 24u;
      if own != bin {
        add_to_bin(bin, sum);
        bin = own;
        sum = vec2u();
      }
      sum = wide_add(sum, select(mass_of(softmax, logit), vec2u(1u, 0u), order == BY_COUNT));
    }
  }
  add_to_bin(bin, sum);
}

// Returns the weight that a selection must pass, given the total.
fn goal_of(order: u32, count: u32, fraction: REAL, total: vec2u) -> vec2u {
  if order == BY_COUNT { return vec2u(count - 1u, 0u); }
  let share = share_of(fraction, total);
  return wide_sub(share, vec2u(u32((order == BY_MASS) & any(share != vec2u())), 0u));
}

// Returns the least key at which the running weight passes the goal.
fn select_key(softmax: Softmax, order: u32, length: u32, count: u32, fraction: REAL, thread: u32) -> vec2u {
  var state = vec4u();
  for (var digits = 0u; digits < length; digits++) {
    if thread < 256u {
      atomicStore(&bins[thread][0], 0u);
      atomicStore(&bins[thread][1], 0u);
    }
    workgroupBarrier();
    fill_bins(softmax, order, state.xy, digits, thread);
    workgroupBarrier();
    if thread == 0u {
      var left = state.zw;
      if digits == 0u {
        for (var bin = 0u; bin < 256u; bin++) { left = wide_add(left, bin_at(bin)); }
        left = goal_of(order, count, fraction, left);
      }
      var bin = 0u;
      for (; (bin < 255u) & !wide_less(left, bin_at(bin)); bin++) { left = wide_sub(left, bin_at(bin)); }
      chosen = vec4u(state.xy | wide_shift_left(vec2u(bin, 0u), 56u - 8u * digits), left);
    }
    state = workgroupUniformLoad(&chosen);
  }
  return state.xy;
}

alias Partial = vec4u;

fn combine(fold: u32, a: Partial, b: Partial) -> Partial { return select(a, b, precedes_vec4u(b, a)); }

// Returns the first of the likeliest tokens.
fn likeliest(softmax: Softmax, thread: u32) -> u32 {
  var best = ~vec4u();
  for (var token = thread; token < p.logits.size1; token += THREADS) {
    best = combine(0u, best, item_vec4u(key_of(logit_at(softmax, token)), token));
  }
  return over_lanes(Place(softmax.row, 0u, thread, 0u), 0u, best).x;
}

var<workgroup> choices: vec3u;  // whether to decode greedily, and whether to apply top-k and top-p

fn work(row: u32, thread: u32) {
  let u = REAL(decode_UNIFORM(u_get(u_at(row))));
  let temperature = REAL(decode_TEMPERATURE(temperature_get(temperature_at(row))));
  let top_p = REAL(decode_TOPP(top_p_get(top_p_at(row))));
  let top_k = decode_TOPK(top_k_get(top_k_at(row)));
  let is_flat = magnitude_REAL(temperature) == INFINITE_REAL;
  var softmax = Softmax(row, bits_REAL(temperature) < 0, is_flat, 1 / abs_REAL(temperature), REAL(), ALL);
  softmax.peak = logit_at(softmax, likeliest(softmax, thread));
  if thread == 0u {
    let is_greedy = !is_lt_REAL(0.0, abs_REAL(temperature)) | !is_finite_REAL(softmax.peak);
    let has_top_k = (top_k > 0) & (coordinate_SIGNED(top_k) < p.logits.size1);
    choices = vec3u(vec3(is_greedy, has_top_k, !is_ge_REAL(top_p, 1.0)));
  }
  let wanted = workgroupUniformLoad(&choices);
  var token = 0u;
  if wanted.x != 0u {
    token = likeliest(Softmax(row, false, false, REAL(), REAL(), ALL), thread);
  } else {
    for (var order = BY_COUNT; order <= BY_INDEX; order++) {
      if vec3u(wanted.yz, 1u)[order] != 0u {
        let length = select(KEY_BYTES, p.index_bytes, order == BY_INDEX);
        let fraction = select(select(top_p, REAL(0), is_nan_REAL(top_p)), u, order == BY_INDEX);
        softmax.last_kept = select_key(softmax, order, length, u32(top_k), fraction, thread);
      }
    }
    token = softmax.last_kept.y >> p.spare_bits;
  }
  if thread == 0u { out_set(out_at(row), min(token, p.logits.size1 - 1u)); }
}
