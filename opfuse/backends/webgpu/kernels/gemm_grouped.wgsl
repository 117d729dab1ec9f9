// A grouped product runs as a batched one, in which each batch is a tile of up to p.m rows of one group. These take
// the place of their namesakes in gemm.wgsl. group_tiles.wgsl writes the table `slabs`.

struct Slab { group: u32, first: u32, end: u32 }

fn slab_of(batch: u32) -> Slab { return Slab(slabs_load(batch, 0u), slabs_load(batch, 1u), slabs_load(batch, 2u)); }

fn matrix_of(batch: u32) -> u32 { return min(slab_of(batch).group, max(p.group_count, 1u) - 1u); }

fn is_idle(batch: u32) -> bool { return slab_of(batch).group >= p.group_count; }

var<workgroup> has_no_group: bool;

// The same as a uniform value, on which barriers may depend.
fn is_workgroup_idle(batch: u32, thread: u32) -> bool {
  if thread == 0u { has_no_group = is_idle(batch); }
  return workgroupUniformLoad(&has_no_group);
}

fn left_rows(batch: u32, row: u32, k: u32) -> Stored {
  let first = slab_of(batch).first + row;
  if GATHERS {
    var stored: Stored;
    for (var r = 0u; r < 4u; r++) {  // unrolled
      let source = gathered_row(first + r);
      let bits = a_get_vector(a_at(0u, source, k));
      for (var i = 0u; i < DEPTH; i++) {  // unrolled
        stored[r * DEPTH + i] = select(BITS(), a_as_operand(bits[i]), source < p.a.size1);
      }
    }
    return stored;
  } else {
    return stored_a(0u, first, k);
  }
}

fn finish(split: u32, batch: u32, m: u32, n: u32, first: Quad, second: Quad) {
  let slab = slab_of(batch);
  if (m < slab.end - slab.first) & (n < p.n) {
    let at = Coordinates(matrix_of(batch), slab.first + m, n);
    let x = read_inputs(at);
    let points = points_at(at);
    let has_group = !is_idle(batch);
    var y: array<Outputs, WIDTH>;
    for (var i = 0u; i < WIDTH; i++) {  // unrolled
      let products = Products(select(SUM(), first[i], has_group), select(SUM(), second[i], has_group), SUM(), HeadSums());
      if i < points { y[i] = body(zeroed_by_group(x[i], has_group), products); }
    }
    write_outputs(at, y, points);
  }
}
