// A product with few rows or few columns, which is bound by memory. The result is cut into blocks of ROWS x 4, and each
// is a row of device/rows.wgsl: LANES threads share its K, and read their operands straight from memory.

alias Partial = Quad;

fn combine(fold: u32, a: Quad, b: Quad) -> Quad { return a + b; }

fn work(group: u32, thread: u32) {
  let place = place_of(group, thread);
  let block = min(place.row, p.rows - 1u);
  let n = block % p.n_tiles * 4u;
  let m = block / p.n_tiles % p.m_tiles * ROWS;
  let batch = block / (p.n_tiles * p.m_tiles);
  var sums: array<array<Quad, 2>, ROWS>;
  for (var tile = 0u; tile < select(p.tiles, 0u, is_idle(batch)); tile++) {
    for (var j = 0u; j < VECTORS; j++) {  // unrolled
      let k = step_of(place, tile, j) * DEPTH;
      let left = block_of(left_rows(batch, m, k), a_is_k_major, k, p.k);
      var right: array<array<Quad, DEPTH>, PRODUCTS>;
      right[0] = block_of(stored_b0(matrix_of(batch), n, k), b0_is_k_major, k, p.k);
      if DUAL {
        right[1] = block_of(stored_b1(matrix_of(batch), n, k), b1_is_k_major, k, p.k);
      }
      for (var i = 0u; i < DEPTH; i++) {  // unrolled
        for (var r = 0u; r < ROWS; r++) {  // unrolled
          for (var product = 0u; product < PRODUCTS; product++) {  // unrolled
            sums[r][product] += left[i][r] * right[product][i];
          }
        }
      }
    }
  }
  for (var r = 0u; r < ROWS; r++) {  // unrolled
    for (var product = 0u; product < PRODUCTS; product++) {  // unrolled
      sums[r][product] = over_lanes(place, 0u, sums[r][product]);
    }
    if (place.lane == 0u) & (place.row < p.rows) { finish(place.chunk, batch, m + r, n, sums[r][0], sums[r][1]); }
  }
}
