// kernel.gemm. The region defines `body`, which takes a point's Products. Sums are held as SUM.
//
// A is the matrix a, of [batch, m, k], and each B is one of b0 and b1, of [batch, n, k]. Whichever of their last two
// axes is contiguous comes last in memory order, so a matrix that is not k-major has those two swapped.

alias Quad = vec4<SUM>;

fn value_of(bits: BITS) -> SUM { return SUM(decode_OPERAND(bits)); }

// Returns four rows of a matrix at DEPTH consecutive k. It is zero from `end` on, and arbitrary past the last row.
fn block_ANY(batch: u32, row: u32, k: u32, end: u32) -> array<Quad, DEPTH> {
  var block: array<Quad, DEPTH>;
  if ANY_is_k_major {
    let first = ANY_at(batch, row, k);
    for (var r = 0u; r < 4u; r++) {  // unrolled
      let bits = ANY_get_vector(first + r * ANY_row_stride());
      for (var i = 0u; i < DEPTH; i++) {  // unrolled
        block[i][r] = value_of(bits[i]);
      }
    }
  } else {
    let first = ANY_at(batch, k, row);
    for (var i = 0u; i < DEPTH; i++) {  // unrolled
      let bits = ANY_get_vector(first + i * ANY_row_stride());
      block[i] = Quad(value_of(bits[0]), value_of(bits[1]), value_of(bits[2]), value_of(bits[3]));
    }
  }
  if k + DEPTH > end {
    for (var i = 0u; i < DEPTH; i++) {  // unrolled
      block[i] = select(Quad(), block[i], k + i < end);
    }
  }
  return block;
}

// Runs the epilogue on four columns of one row. If K is split, each split counts as further batches.
fn finish(split: u32, batch: u32, m: u32, n: u32, first: Quad, second: Quad) {
  if (m < p.m) & (n < p.n) {
    let at = locate((split * p.batches + batch) * p.m + m, n / 4u);
    let x = read_inputs(at);
    let points = points_at(at);
    var y: array<Outputs, WIDTH>;
    for (var i = 0u; i < WIDTH; i++) {  // unrolled
      if i < points { y[i] = body(x[i], Products(first[i], second[i], SUM())); }
    }
    write_outputs(at, y, points);
  }
}
