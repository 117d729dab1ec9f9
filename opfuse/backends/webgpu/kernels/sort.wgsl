// kernel.sort. A pass reads `source`, which is [row, item, word], or else x if it is the FIRST. It writes sorted runs
// of p.kept items to `runs`, or the values and indices if it is the LAST. Short runs are padded at the end.

fn item_at(row: u32, position: u32) -> ITEM {
  if FIRST {
    let key = key_ELEMENT(x_get(x_at(row, position)));
    return item_ITEM(select(key, ~key, DESCENDING), position);
  } else {
    let words = source_get_vector(source_at(row, position, 0u));
    var item: ITEM;
    for (var i = 0u; i < WORDS; i++) {  // unrolled
      item[i] = words[i];
    }
    return item;
  }
}

fn padded_item(row: u32, position: u32, end: u32) -> ITEM {
  return select(~ITEM(), item_at(row, position), position < end);
}

fn index_bits_i32(index: u32) -> u32 { return index; }
fn index_bits_i64(index: u32) -> vec2u { return vec2u(index, 0u); }

fn put(row: u32, run: u32, rank: u32, item: ITEM) {
  if (row < p.rows) & (rank < p.kept) {
    if LAST {
      values_set(values_at(row, rank), x_get(x_at(row, item.x)));
      indices_set(indices_at(row, rank), index_bits_POSITION(item.x));
    } else {
      var words: array<u32, WORDS>;
      for (var i = 0u; i < WORDS; i++) {  // unrolled
        words[i] = item[i];
      }
      runs_set_vector(runs_at(row, run * p.kept + rank, 0u), words, WORDS);
    }
  }
}

var<workgroup> tile: array<ITEM, TILE>;

// A bitonic sort of each p.span items of a tile. Several short rows share one.
fn sort_tile(group: u32, thread: u32) {
  let first_row = group / p.run_count * (TILE / p.span);
  let run = group % p.run_count;
  for (var i = thread; i < TILE; i += THREADS) {
    tile[i] = padded_item(min(first_row + i / p.span, p.rows - 1u), run * p.span + i % p.span, p.length);
  }
  for (var size = 2u; size <= p.span; size *= 2u) {
    for (var reach = size / 2u; reach > 0u; reach /= 2u) {
      workgroupBarrier();
      for (var pair = thread; pair < TILE / 2u; pair += THREADS) {
        // The first step of each merge mirrors its second half, so that every comparison is ascending.
        let low = 2u * pair - (pair & (reach - 1u));
        let high = low ^ select(reach, size - 1u, 2u * reach == size);
        let a = tile[low];
        let b = tile[high];
        if precedes_ITEM(b, a) {
          tile[low] = b;
          tile[high] = a;
        }
      }
    }
  }
  workgroupBarrier();
  for (var i = thread; i < TILE; i += THREADS) { put(first_row + i / p.span, run, i % p.span, tile[i]); }
}

// Merges pairs of runs of p.span items. A thread finds where its SHARE of the result starts in each, by merge path.
fn merge_runs(share: u32) {
  let shares = (p.kept + SHARE - 1u) / SHARE;
  let rank = share % shares * SHARE;
  let run = share / shares % p.run_count;
  let row = share / shares / p.run_count;
  if row >= p.rows { return; }
  let left = 2u * run * p.span;
  let right = left + p.span;
  let end = min(right + p.span, p.length);
  var low = rank - min(rank, p.span);
  var high = min(rank, p.span);
  while low < high {
    let middle = (low + high) / 2u;
    let is_taken = precedes_ITEM(item_at(row, left + middle), padded_item(row, right + rank - 1u - middle, end));
    low = select(low, middle + 1u, is_taken);
    high = select(middle, high, is_taken);
  }
  for (var i = rank; i < rank + SHARE; i++) {
    let a = padded_item(row, left + low, right);
    let b = padded_item(row, right + i - low, end);
    put(row, run, i, select(b, a, precedes_ITEM(a, b)));
    low += u32(precedes_ITEM(a, b));
  }
}

fn work(group: u32, thread: u32) {
  if MERGE {
    merge_runs(group * THREADS + thread);
  } else {
    sort_tile(group, thread);
  }
}
