// kernel.gemm. The region defines `body`, which takes a point's Products. Sums are held as SUM.
//
// A is the matrix a, of [batch, m, k], and each B is one of b0 and b1, of [batch, n, k]. Whichever of their last two
// axes is contiguous comes last in memory order, so a matrix that is not k-major has those two swapped.
// If the factors differ in type, or a region decodes one (gemm_factors.py), all become the OPERAND f32 as they are read.

alias Quad = vec4<SUM>;
alias Stored = array<BITS, 4u * DEPTH>;

// Returns four rows of a matrix at DEPTH consecutive k, in the order of memory. Past its last row they are arbitrary.
fn stored_ANY(batch: u32, row: u32, k: u32) -> Stored {
  var stored: Stored;
  if ANY_is_k_major {
    let first = ANY_at(batch, row, k);
    for (var r = 0u; r < 4u; r++) {  // unrolled
      let bits = ANY_get_vector(first + r * ANY_row_stride());
      for (var i = 0u; i < DEPTH; i++) {  // unrolled
        stored[r * DEPTH + i] = ANY_as_operand(bits[i]);
      }
    }
  } else {
    let first = ANY_at(batch, k, row);
    for (var i = 0u; i < DEPTH; i++) {  // unrolled
      let bits = ANY_get_vector(first + i * ANY_row_stride());
      for (var r = 0u; r < 4u; r++) {  // unrolled
        stored[4u * i + r] = ANY_as_operand(bits[r]);
      }
    }
  }
  return stored;
}

// The same for a factor that a region computes. Saying that k is aligned lets a driver load each word and scale once.
fn decoded_ANY(batch: u32, row: u32, k: u32) -> Stored {
  var stored: Stored;
  for (var r = 0u; r < 4u; r++) {  // unrolled
    let line = ANY_line(batch, row + r);
    for (var i = 0u; i < DEPTH; i++) {  // unrolled
      stored[select(4u * i + r, r * DEPTH + i, ANY_is_k_major)] = encode_f32(ANY_element(line, (k & ~(DEPTH - 1u)) | i));
    }
  }
  return stored;
}

// Returns those rows as a quad for each k, with zeros from `end` on.
fn block_of(stored: Stored, is_k_major: bool, k: u32, end: u32) -> array<Quad, DEPTH> {
  var block: array<Quad, DEPTH>;
  for (var i = 0u; i < DEPTH; i++) {  // unrolled
    for (var r = 0u; r < 4u; r++) {  // unrolled
      block[i][r] = SUM(decode_OPERAND(select(stored[4u * i + r], stored[r * DEPTH + i], is_k_major)));
    }
  }
  if k + DEPTH > end {
    for (var i = 0u; i < DEPTH; i++) {  // unrolled
      block[i] = select(Quad(), block[i], k + i < end);
    }
  }
  return block;
}

// A grouped product has its own forms of these, and of `finish`.
fn left_rows(batch: u32, row: u32, k: u32) -> Stored { return stored_a(batch, row, k); }
fn matrix_of(batch: u32) -> u32 { return batch; }
fn is_idle(batch: u32) -> bool { return false; }
fn is_workgroup_idle(batch: u32, thread: u32) -> bool { return false; }

// Runs the epilogue on four columns of one row. If K is split, each split counts as further batches.
fn finish(split: u32, batch: u32, m: u32, n: u32, first: Quad, second: Quad) {
  if (m < p.m) & (n < p.n) {
    let at = locate((split * p.batches + batch) * p.m + m, n / 4u);
    let x = read_inputs(at);
    let points = points_at(at);
    var y: array<Outputs, WIDTH>;
    for (var i = 0u; i < WIDTH; i++) {  // unrolled
      if i < points { y[i] = body(x[i], Products(first[i], second[i], SUM(), HeadSums())); }
    }
    write_outputs(at, y, points);
  }
}
