// kernel.reduce: a pass over the row for each of its FOLDS folds, and one for the results. The region defines
// `identity`, `term` and `combine`, which each take the number of a fold, and `body`.
//
// A row that is IN_REGISTERS is read once. One that several workgroups share takes a dispatch for each pass: the first
// KNOWN folds then have a partial for each chunk in memory, and if SPLIT, this dispatch adds those of the next one.

// The bits of a value in x and y, and for a search its position in z.
alias Partial = vec4u;
alias Folds = array<Partial, FOLDS>;

fn position_of(partial: Partial) -> u32 { return partial.z; }

// Keeps the better of two candidates, or else the earlier. NaN is better than any number.
fn better_ANY(first: Partial, second: Partial, a: ANY, b: ANY, is_greatest: bool) -> Partial {
  let wins = select(is_lt_ANY(b, a), is_lt_ANY(a, b), is_greatest) | (is_nan_ANY(b) & !is_nan_ANY(a));
  let ties = is_eq_ANY(a, b) | (is_nan_ANY(a) & is_nan_ANY(b));
  return select(first, second, wins | (ties & (second.z < first.z)));
}

// The greatest of f32 numbers is tracked as two extremes of their bits, which takes fewer instructions than a comparison
// that minds NaN. The signed maximum finds it, unless all are negative or a NaN is. The unsigned minimum finds it then,
// after a bias that wraps the negative NaNs around to the bottom. For the least number, `flip` negates them all.
const NAN_BIAS = 0x7fffffu;

fn extremes_of(x: f32, flip: bool) -> Partial {
  let bits = encode_f32(x) ^ (u32(flip) << 31u);
  return Partial(bits, bits + NAN_BIAS, 0u, 0u);
}

fn wider_extremes(a: Partial, b: Partial) -> Partial {
  return Partial(encode_i32(max(decode_i32(a.x), decode_i32(b.x))), min(a.y, b.y), 0u, 0u);
}

fn extreme_in(extremes: Partial, flip: bool) -> f32 {
  let is_negative = (decode_i32(extremes.x) < 0) | (extremes.y < NAN_BIAS);
  return decode_f32(select(extremes.x, extremes.y - NAN_BIAS, is_negative) ^ (u32(flip) << 31u));
}

var<private> x: array<array<Inputs, WIDTH>, VECTORS>;
var<private> folds: array<Folds, SIDE>;

fn read_tile(place: Place, tile: u32) {
  for (var j = 0u; j < VECTORS; j++) {  // unrolled
    x[j] = read_inputs(vector_of(place, step_of(place, tile, j)).at);
  }
}

fn identities(fold: u32) -> array<Partial, SIDE> {
  var partials: array<Partial, SIDE>;
  for (var side = 0u; side < SIDE; side++) {  // unrolled
    partials[side] = identity(fold);
  }
  return partials;
}

// A spare point counts as the identity. A tile is summed on its own first, which keeps a long sum accurate.
fn fold_tile(place: Place, tile: u32, fold: u32) -> array<Partial, SIDE> {
  var partials = identities(fold);
  for (var j = 0u; j < VECTORS; j++) {  // unrolled
    let step = step_of(place, tile, j);
    let vector = vector_of(place, step);
    var own = identities(fold);
    for (var i = 0u; i < WIDTH; i++) {  // unrolled
      let point = term(fold, x[j][i], folds[i % SIDE], select(step * WIDTH + i, step, ACROSS));
      own[i % SIDE] = combine(fold, own[i % SIDE], select(identity(fold), point, i < points_at(vector.at)));
    }
    for (var side = 0u; side < SIDE; side++) {  // unrolled
      partials[side] = combine(fold, partials[side], select(identity(fold), own[side], vector.points > 0u));
    }
  }
  return partials;
}

fn fold_chunk(place: Place, fold: u32) -> array<Partial, SIDE> {
  if IN_REGISTERS {
    return fold_tile(place, 0u, fold);
  } else {
    var partials = identities(fold);
    for (var tile = 0u; tile < p.tiles; tile++) {
      read_tile(place, tile);
      let more = fold_tile(place, tile, fold);
      for (var side = 0u; side < SIDE; side++) {  // unrolled
        partials[side] = combine(fold, partials[side], more[side]);
      }
    }
    return partials;
  }
}

fn fold_known(place: Place, fold: u32) -> array<Partial, SIDE> {
  var partials = identities(fold);
  for (var chunk = place.lane; chunk < p.chunked.size2; chunk += LANES) {
    for (var side = 0u; side < SIDE; side++) {  // unrolled
      let words = chunked_get_vector(chunked_at(fold, place.row * SIDE + side, chunk, 0u));
      partials[side] = combine(fold, partials[side], Partial(words[0], words[1], words[2], 0u));
    }
  }
  return partials;
}

fn finish_fold(place: Place, fold: u32, partials: array<Partial, SIDE>) {
  for (var side = 0u; side < SIDE; side++) {  // unrolled
    folds[side][fold] = over_lanes(place, fold, partials[side]);
  }
}

fn results_of(inputs: array<Inputs, WIDTH>) -> array<Outputs, WIDTH> {
  var y: array<Outputs, WIDTH>;
  for (var i = 0u; i < WIDTH; i++) {  // unrolled
    y[i] = body(inputs[i], folds[i % SIDE]);
  }
  return y;
}

fn write_results(place: Place) {
  if PER_ROW {
    if (place.lane == 0u) & (place.chunk == 0u) & (place.row < p.rows) {
      let at = locate(place.row, 0u);
      write_rows(at, results_of(read_inputs(at)), select(1u, points_at(at), ACROSS));
    }
  }
  if PER_POINT {
    for (var tile = 0u; tile < select(p.tiles, 1u, IN_REGISTERS); tile++) {
      if !IN_REGISTERS {
        read_tile(place, tile);
      }
      for (var j = 0u; j < VECTORS; j++) {  // unrolled
        let vector = vector_of(place, step_of(place, tile, j));
        if vector.points > 0u { write_outputs(vector.at, results_of(x[j]), points_at(vector.at)); }
      }
    }
  }
}

fn work(group: u32, thread: u32) {
  let place = place_of(group, thread);
  if IN_REGISTERS {
    read_tile(place, 0u);
  }
  for (var fold = 0u; fold < KNOWN; fold++) {  // unrolled
    finish_fold(place, fold, fold_known(place, fold));
  }
  for (var i = 0u; i < PASSES; i++) {  // unrolled
    finish_fold(place, KNOWN + i, fold_chunk(place, KNOWN + i));
  }
  if SPLIT {
    for (var side = 0u; side < SIDE; side++) {  // unrolled
      let total = folds[side][KNOWN];
      let address = chunked_at(KNOWN, place.row * SIDE + side, place.chunk, 0u);
      if (place.lane == 0u) & (place.row < p.rows) {
        chunked_set_vector(address, array(total.x, total.y, total.z, 0u), 4u);
      }
    }
  } else {
    write_results(place);
  }
}
