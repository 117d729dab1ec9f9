// kernel.scatter_reduce, as a gather: the indices are sorted, so each element of the result finds its own updates by
// binary search, and combines them in a fixed order. It is a row of device/rows.wgsl, with LANES threads.

// An index, saturated to 32 bits.
fn index_ANY(bits: u32) -> i32 { return decode_ANY(bits); }

fn index_i64(bits: vec2u) -> i32 {
  return select(select(i32(min(bits.x, 0x7fffffffu)), 0x7fffffff, bits.y != 0u), -1, bits.y >= 0x80000000u);
}

// The first place among the sorted indices that holds this one or a greater.
fn lower_bound(x: Inputs, index: u32) -> u32 {
  var low = 0u;
  var high = p.updates_along;
  while low < high {
    let middle = (low + high) / 2u;
    if index_KEY(sorted_get(sorted_along(x, middle))) < i32(index) { low = middle + 1u; } else { high = middle; }
  }
  return low;
}

fn work(group: u32, thread: u32) {
  let place = place_of(group, thread);
  let at = vector_of(place, 0u).at;
  let x = read_inputs(at)[0];
  let end = lower_bound(x, own_index(x) + 1u);
  var total = identity();
  // Updates are combined 64 at a time, which keeps a long sum accurate.
  for (var first = lower_bound(x, own_index(x)) + place.lane; first < end; first += 64u * LANES) {
    var part = identity();
    for (var i = first; i < min(first + 64u * LANES, end); i += LANES) {
      part = combine(0u, part, decode_ELEMENT(updates_get(updates_along(x, order_get(order_along(x, i))))));
    }
    total = combine(0u, total, part);
  }
  total = combine(0u, decode_ELEMENT(x.x0), over_lanes(place, 0u, total));
  if (place.lane == 0u) & (place.row < p.rows) { write_outputs(at, array(Outputs(encode_ELEMENT(total))), 1u); }
}
