// kernel.attention, by online softmax. The op defines `capped` and `modified`, which turn a scaled product into a
// score, and `is_in_band` and `is_unmasked`, which say whether a query sees a key.
// Tensors are [batch, token, head, feature]: a packed one has one batch, and a page is a batch.
//
// A workgroup takes a tile of ROWS rows, which are consecutive queries times the query heads that share a KV head, and
// walks their keys in blocks of THREADS. A thread scores one key against all rows. Then it takes four features of the
// values, and adds up every KEY_GROUPS-th key's.
//
// If there is a mask, the threads vote on each block, and skip one that no row sees. Where hidden keys have a finite
// score (FILLED), a second pass visits the skipped blocks, but only if they would weigh anything.

// One sequence's share of the tensors, the first row of the tile in it, and the keys that the workgroup visits.
struct Tile {
  batch: u32, sequence: u32, q_start: u32, queries: u32, k_start: u32, keys: u32, row: u32, begin: u32, end: u32
}
struct Row { query: u32, head: u32, position: i32 }

// The queries before the first sequence and after the last count as two more sequences, which have no keys.
fn query_bound(number: u32) -> u32 {
  let start = u32(clamp(decode_i32(q_starts_load(number - 1u)), 0, i32(p.q.size1)));
  return select(start, p.q.size1, number > p.q_starts.size0);
}

// A sequence has at most one tile more than its share, so each one's tiles can be numbered without a prefix sum.
fn first_tile(number: u32) -> u32 { return query_bound(number) * p.group / ROWS + number; }

fn sequence_of(number: u32) -> Tile {
  var tile: Tile;
  if DENSE {
    tile.batch = number / p.tiles;
    tile.queries = p.q.size1;
    tile.keys = p.k.size1;
    tile.row = number % p.tiles * ROWS;
  } else {
    var low = 0u;
    var high = p.q_starts.size0;
    while low < high {
      let middle = (low + high + 1u) / 2u;
      if first_tile(middle) <= number { low = middle; } else { high = middle - 1u; }
    }
    tile.sequence = low - 1u;
    tile.q_start = query_bound(low);
    tile.queries = max(query_bound(low + 1u), tile.q_start) - tile.q_start;
    tile.row = (number - first_tile(low)) * ROWS;
    if PAGED {
      tile.keys = u32(clamp(decode_i32(kv_lens_load(tile.sequence)), 0, i32(p.max_keys)));
    } else {
      tile.k_start = u32(clamp(decode_i32(k_starts_load(tile.sequence)), 0, i32(p.max_keys)));
      let end = u32(clamp(decode_i32(k_starts_load(low)), i32(tile.k_start), i32(p.max_keys)));
      tile.keys = select(end - tile.k_start, 0u, low == 0u);
    }
  }
  return tile;
}

// The position of the sequence's first query.
fn offset_of(tile: Tile) -> i32 { return select(i32(tile.keys) - i32(tile.queries), 0, TOP_LEFT); }

// Leaves out the keys beyond every row's band. The splits take turns at the blocks, so that a mask thins all alike.
fn tile_of(number: u32, split: u32) -> Tile {
  var tile = sequence_of(number);
  let first = offset_of(tile) + select(i32(tile.row / p.group), 0, TREE);
  let last = offset_of(tile) + i32(min((tile.row + ROWS - 1u) / p.group, tile.queries - 1u));
  let begin = u32(select(0, clamp(first + 1 - i32(WINDOW), 0, i32(tile.keys)), WINDOW > 0u && !FILLED));
  tile.begin = begin + split * THREADS;
  tile.end = select(tile.keys, u32(clamp(last + 1, 0, i32(tile.keys))), CAUSAL && !FILLED);
  return tile;
}

// Returns -1 for a root, or for a parent that is not an earlier query.
fn parent_of(tile: Tile, query: i32) -> i32 {
  let parent = decode_i32(parents_load(tile.q_start + u32(query)));
  return select(-1, parent, (parent >= 0) & (parent < query));
}

// The position of a query, or of the key that is that far past the first query's.
fn position_of(tile: Tile, query: i32) -> i32 {
  var depth = query;
  if TREE {
    depth = min(query, 0);
    if query >= 0 {
      for (var node = parent_of(tile, query); node >= 0; node = parent_of(tile, node)) { depth++; }
    }
  }
  return offset_of(tile) + depth;
}

var<workgroup> ancestors: array<array<u32, THREADS / 32u>, ROWS>;

// Marks the keys of a block that are the query's own or its ancestors'.
fn mark_ancestors(tile: Tile, row: u32, block: u32) {
  ancestors[row] = array<u32, THREADS / 32u>();
  let first = i32(block) - offset_of(tile);
  if first + i32(THREADS) <= 0 { return; }
  for (var node = i32(rows[row].query); node >= max(first, 0); node = parent_of(tile, node)) {
    let key = u32(node - first);
    if key < THREADS { ancestors[row][key / 32u] |= 1u << (key % 32u); }
  }
}

// The batch and the token that hold a key. A page that the pool lacks reads as zeros.
fn place_of_key(tile: Tile, key: u32) -> vec2u {
  if PAGED {
    return vec2u(page_table_load(tile.sequence, key / p.k.size1), key % p.k.size1);
  } else {
    return vec2u(tile.batch, tile.k_start + key);
  }
}

// STEP features of q or of k, rotated if there is rope, and zero past the last.
fn features_ANY(start: u32, first: u32, position: i32) -> array<Quad, STEP_QUADS> {
  let bits = ANY_get_vector(start + first * p.ANY.stride3);
  var quads: array<Quad, STEP_QUADS>;
  for (var i = 0u; i < STEP; i++) {  // unrolled
    var x = decode_ELEMENT(bits[i]);
    if ROPE {
      let partner = decode_ELEMENT(ANY_get(start + (first + i + FEATURES / 2u) % FEATURES * p.ANY.stride3));
      x = turned_REAL(x, partner, position, frequencies_load(first + i));
    }
    quads[i / 4u][i % 4u] = select(REAL(), x, (FEATURES % STEP == 0u) | (first + i < FEATURES));
  }
  return quads;
}

fn turned_f32(x: f32, y: f32, position: i32, frequency: vec2u) -> f32 {
  return rotate_f32(x, y, unpacked_i32(position), unpacked_double(frequency));
}

fn turned_f64(x: f64, y: f64, position: i32, frequency: vec2u) -> f64 {
  return rotate_f64(x, y, f64(position), decode_f64(frequency));
}

var<workgroup> own_tile: Tile;
var<workgroup> rows: array<Row, ROWS>;
var<workgroup> queries: array<Quad, QUERY_QUADS>;  // [feature / 4, row]
var<workgroup> weights: array<Quad, THREADS * ROW_QUADS>;  // [row / 4, key]
var<workgroup> parts: array<Quad, 8u * ROW_QUADS>;
var<workgroup> key_places: array<vec2u, THREADS>;

alias ByRow = array<Quad, ROW_QUADS>;

fn load_queries(tile: Tile, kv_head: u32, thread: u32) {
  if thread < ROWS {
    let row = min(tile.row + thread, tile.queries * p.group - 1u);
    rows[thread] = Row(row / p.group, kv_head * p.group + row % p.group, position_of(tile, i32(row / p.group)));
  }
  workgroupBarrier();
  for (var i = thread; i < ROWS * STEPS; i += THREADS) {
    let row = rows[i % ROWS];
    let quads = features_q(q_at(tile.batch, tile.q_start + row.query, row.head, 0u), i / ROWS * STEP, row.position);
    for (var j = 0u; j < STEP_QUADS; j++) {  // unrolled
      queries[(i / ROWS * STEP_QUADS + j) * ROWS + i % ROWS] = quads[j];
    }
  }
}

// The coordinates at which the regions run.
fn point_of(tile: Tile, row: Row, key: u32) -> vec4u {
  return vec4u(tile.batch + tile.sequence, row.head, tile.q_start + row.query, tile.k_start + key);
}

// Has a bit for each row that sees the key.
fn rows_seeing(tile: Tile, key: u32, position: i32, thread: u32) -> u32 {
  var seeing = 0u;
  for (var r = 0u; r < ROWS; r++) {  // unrolled
    var is_seen = is_in_band(rows[r].position, position) & is_unmasked(point_of(tile, rows[r], key));
    if TREE {
      is_seen &= (i32(key) < offset_of(tile)) | (((ancestors[r][thread / 32u] >> (thread % 32u)) & 1u) != 0u);
    }
    seeing |= u32(is_seen) << r;
  }
  return seeing;
}

var<workgroup> votes: atomic<u32>;
var<workgroup> outcome: u32;

fn holds_in_any_thread(condition: bool, thread: u32) -> bool {
  if condition { atomicStore(&votes, 1u); }
  workgroupBarrier();
  if thread == 0u { outcome = atomicExchange(&votes, 0u); }
  return workgroupUniformLoad(&outcome) != 0u;
}

// One key's score for each row. It is -inf for a thread past the last key.
fn scores_of(tile: Tile, kv_head: u32, key: u32, position: i32, seeing: u32, exists: bool, thread: u32) -> ByRow {
  let place = place_of_key(tile, key);
  let start = k_at(place.x, place.y, kv_head, 0u);
  key_places[thread] = place;
  var scores: ByRow;
  for (var step = 0u; step < STEPS; step++) {
    let quads = features_k(start, step * STEP, position);
    for (var j = 0u; j < STEP_QUADS; j++) {  // unrolled
      let features = select(Quad(), quads[j], !PAGED | (place.x < p.k.size0));
      for (var r = 0u; r < ROWS; r++) {  // unrolled
        scores[r / 4u][r % 4u] += dot(queries[(step * STEP_QUADS + j) * ROWS + r], features);
      }
    }
  }
  for (var r = 0u; r < ROWS; r++) {  // unrolled
    let score = modified(capped(scores[r / 4u][r % 4u] * scale()), point_of(tile, rows[r], key));
    scores[r / 4u][r % 4u] = select(lowest_REAL(), select(hidden_score(), score, ((seeing >> r) & 1u) != 0u), exists);
  }
  return scores;
}

// Gives every thread the sum or else the greatest of all threads' values, for each row.
fn over_keys(own: ByRow, is_sum: bool, thread: u32) -> ByRow {
  for (var i = 0u; i < ROW_QUADS; i++) {  // unrolled
    weights[i * THREADS + thread] = own[i];
  }
  workgroupBarrier();
  if thread < 8u * ROW_QUADS {
    var part = weights[thread / 8u * THREADS + thread % 8u];
    for (var key = 8u; key < THREADS; key += 8u) {
      let more = weights[thread / 8u * THREADS + thread % 8u + key];
      part = select(max(part, more), part + more, is_sum);
    }
    parts[thread] = part;
  }
  workgroupBarrier();
  var whole: ByRow;
  for (var i = 0u; i < ROW_QUADS; i++) {  // unrolled
    whole[i] = parts[8u * i];
    for (var j = 1u; j < 8u; j++) {  // unrolled
      whole[i] = select(max(whole[i], parts[8u * i + j]), whole[i] + parts[8u * i + j], is_sum);
    }
  }
  return whole;
}

// The greatest finite score of each row so far, this thread's share of the weights' total, and of the weighted values.
var<private> peaks: ByRow;
var<private> totals: ByRow;
var<private> sums: array<Quad, ROWS>;

// Leaves the block's weights in workgroup memory.
fn weigh(scores: ByRow, thread: u32) {
  var finite: ByRow;
  for (var r = 0u; r < ROWS; r++) {  // unrolled
    let score = scores[r / 4u][r % 4u];
    finite[r / 4u][r % 4u] = select(least_score(), score, is_finite_REAL(score));
  }
  let greatest = over_keys(finite, false, thread);
  var own: ByRow;
  for (var r = 0u; r < ROWS; r++) {  // unrolled
    let score = scores[r / 4u][r % 4u];
    let peak = max(peaks[r / 4u][r % 4u], greatest[r / 4u][r % 4u]);
    let decay = exp_REAL(peaks[r / 4u][r % 4u] - peak);
    own[r / 4u][r % 4u] = weight_of(score, peak);
    peaks[r / 4u][r % 4u] = peak;
    totals[r / 4u][r % 4u] = totals[r / 4u][r % 4u] * decay + own[r / 4u][r % 4u];
    sums[r] *= decay;
  }
  for (var i = 0u; i < ROW_QUADS; i++) {  // unrolled
    weights[i * THREADS + thread] = own[i];
  }
  workgroupBarrier();
}

fn add_values(count: u32, kv_head: u32, feature: u32, thread: u32) {
  for (var key = thread / VALUE_LANES; key < count; key += KEY_GROUPS) {
    let place = key_places[key];
    let bits = v_get_vector(v_at(place.x, place.y, kv_head, feature));
    let read = Quad(decode_ELEMENT(bits[0]), decode_ELEMENT(bits[1]), decode_ELEMENT(bits[2]), decode_ELEMENT(bits[3]));
    let values = select(Quad(), read, !PAGED | (place.x < p.v.size0));
    for (var i = 0u; i < ROW_QUADS; i++) {  // unrolled
      let own = weights[i * THREADS + key];
      for (var j = 0u; j < 4u; j++) {  // unrolled
        sums[4u * i + j] += own[j] * values;
      }
    }
  }
}

// Whether a hidden key would weigh anything in some row.
fn is_fill_felt() -> bool {
  var least = peaks[0];
  for (var i = 1u; i < ROW_QUADS; i++) {  // unrolled
    least = min(least, peaks[i]);
  }
  let peak = max(min(min(least.x, least.y), min(least.z, least.w)), hidden_score());
  return exp_REAL(hidden_score() - peak) > 0;
}

// Visits the blocks in which some row sees a key, or else the others.
fn walk(tile: Tile, kv_head: u32, feature: u32, visits_seen: bool, thread: u32) {
  for (var block = tile.begin; block < tile.end; block += p.splits * THREADS) {
    if TREE {
      if thread < ROWS { mark_ancestors(tile, thread, block); }
    }
    workgroupBarrier();
    let key = min(block + thread, tile.end - 1u);
    let position = position_of(tile, i32(key) - offset_of(tile));
    let seeing = rows_seeing(tile, key, position, thread);
    if VOTES {
      if holds_in_any_thread((seeing != 0u) & (block + thread < tile.end), thread) != visits_seen { continue; }
    }
    weigh(scores_of(tile, kv_head, key, position, seeing, block + thread < tile.end, thread), thread);
    add_values(min(tile.end - block, THREADS), kv_head, feature, thread);
  }
}

// Adds up the key groups' shares of one row.
fn finish_row(tile: Tile, split: u32, r: u32, feature: u32, softmax: Softmax, thread: u32) {
  weights[thread] = softmax.sums;
  workgroupBarrier();
  if thread < VALUE_LANES {
    var whole = softmax;
    for (var other = thread + VALUE_LANES; other < THREADS; other += VALUE_LANES) { whole.sums += weights[other]; }
    let at = vec4u(tile.batch, tile.q_start + rows[r].query, rows[r].head, feature);
    if SPLIT {
      write_partial(split, at, whole);
    } else {
      write_result(at, whole);
    }
  }
  workgroupBarrier();
}

fn work(group: u32, thread: u32) {
  let kv_head = group % p.k.size2;
  let feature = (group / p.k.size2 % p.slices * VALUE_LANES + thread % VALUE_LANES) * 4u;
  let split = group / (p.k.size2 * p.slices) % p.splits;
  // The last tiles go first, since under a causal mask they are the longest.
  if thread == 0u { own_tile = tile_of((p.groups - 1u - group) / (p.k.size2 * p.slices * p.splits), split); }
  let tile = workgroupUniformLoad(&own_tile);
  if tile.row >= tile.queries * p.group { return; }
  load_queries(tile, kv_head, thread);
  for (var i = 0u; i < ROW_QUADS; i++) {  // unrolled
    peaks[i] = Quad(least_score());
  }
  if FILLED {
    for (var turn = 0u; turn < 2u; turn++) {
      if !holds_in_any_thread((turn == 0u) | is_fill_felt(), thread) { break; }
      walk(tile, kv_head, feature, turn == 0u, thread);
    }
  } else {
    walk(tile, kv_head, feature, true, thread);
  }
  workgroupBarrier();
  totals = over_keys(totals, true, thread);
  // Each row in turn moves to the front, since indexing the arrays would take them out of registers.
  for (var row = 0u; row < min(ROWS, tile.queries * p.group - tile.row); row++) {
    finish_row(tile, split, row, feature, Softmax(peaks[0].x, totals[0].x, sums[0]), thread);
    for (var r = 1u; r < ROWS; r++) {  // unrolled
      peaks[(r - 1u) / 4u][(r - 1u) % 4u] = peaks[r / 4u][r % 4u];
      totals[(r - 1u) / 4u][(r - 1u) % 4u] = totals[r / 4u][r % 4u];
      sums[r - 1u] = sums[r];
    }
  }
}
