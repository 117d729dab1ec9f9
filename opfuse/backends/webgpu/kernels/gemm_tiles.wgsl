// The product of large matrices. A panel is 64 rows of A or of a B, at 4 * SLICES consecutive k, in workgroup memory.
// A workgroup multiplies A_PANELS by B_PANELS of them, and a thread 4 x 4 points of each pair. If DUAL, the two
// panels of B are the same columns of b0 and of b1.

var<workgroup> panels: array<Quad, (A_PANELS + B_PANELS) * 64u * SLICES>;

// A panel has 16 quads of rows for each k. They are swizzled, so that the threads that store them use all banks.
fn quad_at(panel: u32, k: u32, quad: u32) -> u32 { return (panel * 4u * SLICES + k) * 16u + (quad ^ (k / 4u * 2u)); }

// The block of 4 x 4 that a thread brings to a panel at each step.
struct Share { panel: u32, quad: u32, slice: u32, is_k_major: bool }

fn share_of(thread: u32) -> Share {
  let panel = thread / (16u * SLICES);
  let own = thread % (16u * SLICES);
  var is_k_major = select(b0_is_k_major, a_is_k_major, panel < A_PANELS);
  if DUAL {
    is_k_major = select(is_k_major, b1_is_k_major, panel > A_PANELS);
  }
  let quad = select(own % 16u, own / SLICES, is_k_major);
  return Share(panel, quad, select(own / 16u, own % SLICES, is_k_major), is_k_major);
}

// Starts the loads for a step. Nothing uses them until `deposit`, so they overlap the step before.
fn fetch(share: Share, batch: u32, m: u32, n: u32, k: u32) -> Stored {
  let row = 4u * share.quad;
  let first = k + 4u * share.slice;
  if share.panel < A_PANELS { return left_rows(batch, m + 64u * share.panel + row, first); }
  if DUAL {
    if share.panel == A_PANELS + 1u { return stored_b1(matrix_of(batch), n + row, first); }
  }
  if share.panel < A_PANELS + B_PANELS { return stored_b0(matrix_of(batch), n + 64u * (share.panel - A_PANELS) + row, first); }
  return Stored();
}

fn deposit(share: Share, stored: Stored, k: u32, end: u32) {
  if share.panel < A_PANELS + B_PANELS {
    let block = block_of(stored, share.is_k_major, k + 4u * share.slice, end);
    for (var i = 0u; i < 4u; i++) {  // unrolled
      panels[quad_at(share.panel, 4u * share.slice + i, share.quad)] = block[i];
    }
  }
}

var<private> sums: array<array<array<Quad, B_PANELS>, 4>, A_PANELS>;

fn multiply(down: u32, across: u32) {
  for (var slice = 0u; slice < SLICES; slice++) {  // unrolled
    for (var k = 0u; k < 4u; k++) {  // unrolled
      var right: array<Quad, B_PANELS>;
      for (var j = 0u; j < B_PANELS; j++) {  // unrolled
        right[j] = panels[quad_at(A_PANELS + j, 4u * slice + k, across)];
      }
      for (var i = 0u; i < A_PANELS; i++) {  // unrolled
        let left = panels[quad_at(i, 4u * slice + k, down)];
        for (var r = 0u; r < 4u; r++) {  // unrolled
          for (var j = 0u; j < B_PANELS; j++) {  // unrolled
            sums[i][r][j] += left[r] * right[j];
          }
        }
      }
    }
  }
}

fn work(group: u32, thread: u32) {
  let n = group % p.n_tiles * select(64u * B_PANELS, 64u, DUAL);
  let m = group / p.n_tiles % p.m_tiles * (64u * A_PANELS);
  let batch = group / (p.n_tiles * p.m_tiles) % p.batches;
  let split = group / (p.n_tiles * p.m_tiles * p.batches);
  let end = select(min((split + 1u) * p.split_k, p.k), 0u, is_workgroup_idle(batch, thread));
  let share = share_of(thread);
  // Each 32 threads take 4 x 8 quads, which makes the fewest reads of workgroup memory.
  let down = thread / 64u % 4u * 4u + thread / 8u % 4u;
  let across = thread / 32u % 2u * 8u + thread % 8u;

  var next = fetch(share, batch, m, n, split * p.split_k);
  for (var k = split * p.split_k; k < end; k += 4u * SLICES) {
    deposit(share, next, k, end);
    workgroupBarrier();
    next = fetch(share, batch, m, n, k + 4u * SLICES);
    multiply(down, across);
    workgroupBarrier();
  }

  for (var i = 0u; i < A_PANELS; i++) {  // unrolled
    for (var r = 0u; r < 4u; r++) {  // unrolled
      let row = m + 64u * i + 4u * down + r;
      if DUAL {
        finish(split, batch, row, n + 4u * across, sums[i][r][0], sums[i][r][1]);
      } else {
        for (var j = 0u; j < B_PANELS; j++) {  // unrolled
          finish(split, batch, row, n + 64u * j + 4u * across, sums[i][r][j], Quad());
        }
      }
    }
  }
}
