// Writes attention's results, and merges the splits of its keys in a fixed order.
// A point is [batch, token, head, feature].

alias Quad = vec4<REAL>;

// A row's greatest score, the total of its weights, and four features of its weighted values.
struct Softmax { peak: REAL, total: REAL, sums: Quad }

fn least_score() -> REAL { return -bitcast<REAL>(bits_REAL(highest_REAL()) - 1); }

// A score of +inf or NaN weighs NaN.
fn weight_of(score: REAL, peak: REAL) -> REAL {
  let beyond = select(nan_REAL(), REAL(), bits_REAL(score) == bits_REAL(lowest_REAL()));
  return select(beyond, exp_REAL(score - peak), is_finite_REAL(score));
}

// A sink is one more score, whose values are zero.
fn with_sink(softmax: Softmax, head: u32) -> Softmax {
  let sink = REAL(decode_SINK(sinks_load(head)));
  let peak = max(softmax.peak, select(least_score(), sink, is_finite_REAL(sink)));
  let decay = exp_REAL(softmax.peak - peak);
  return Softmax(peak, softmax.total * decay + weight_of(sink, peak), softmax.sums * decay);
}

fn write_result(at: vec4u, of_keys: Softmax) {
  var softmax = of_keys;
  if HAS_SINKS {
    softmax = with_sink(softmax, at.z);
  }
  let y = select(softmax.sums / softmax.total, Quad(), magnitude_REAL(softmax.total) == 0);
  if at.w < p.out.size3 {
    let bits = array(encode_ELEMENT(y.x), encode_ELEMENT(y.y), encode_ELEMENT(y.z), encode_ELEMENT(y.w));
    out_set_vector(out_at(at.x, at.y, at.z, at.w), bits, p.out.size3 - at.w);
  }
  if HAS_LSE {
    if at.w == 0u { lse_set(lse_at(at.x, at.y, at.z), encode_f32(f32(softmax.peak + log_REAL(softmax.total)))); }
  }
}

// A row of `partials` has the peak and the total in its first vector, and then the sums.
fn write_partial(split: u32, at: vec4u, softmax: Softmax) {
  let start = partials_at(split, at.x, at.y, at.z, 0u);
  let y = softmax.sums;
  if at.w + 4u < p.partials.size4 {
    let bits = array(encode_REAL(y.x), encode_REAL(y.y), encode_REAL(y.z), encode_REAL(y.w));
    partials_set_vector(start + 4u + at.w, bits, 4u);
  }
  let total = encode_REAL(softmax.total);
  if at.w == 0u { partials_set_vector(start, array(encode_REAL(softmax.peak), total, total, total), 4u); }
}

fn quad_at(address: u32) -> Quad {
  let bits = partials_get_vector(address);
  return Quad(decode_REAL(bits[0]), decode_REAL(bits[1]), decode_REAL(bits[2]), decode_REAL(bits[3]));
}

fn work(group: u32, thread: u32) {
  let quad = group * THREADS + thread;
  let row = quad / p.quads;
  let token = row / p.out.size2;
  let at = vec4u(token / p.out.size1, token % p.out.size1, row % p.out.size2, quad % p.quads * 4u);
  if at.x >= p.out.size0 { return; }
  var whole = Softmax(least_score(), REAL(), Quad());
  for (var split = 0u; split < p.partials.size0; split++) {
    let start = partials_at(split, at.x, at.y, at.z, 0u);
    let own = quad_at(start);
    let peak = max(whole.peak, own.x);
    let decay = exp_REAL(whole.peak - peak);
    let weight = exp_REAL(own.x - peak);
    let sums = whole.sums * decay + quad_at(start + 4u + at.w) * weight;
    whole = Softmax(peak, whole.total * decay + own.y * weight, sums);
  }
  write_result(at, whole);
}
