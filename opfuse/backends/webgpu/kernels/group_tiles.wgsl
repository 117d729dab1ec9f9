// Cuts the rows of a grouped product into slabs of up to p.height rows, each within one group. A thread finds one slab.
// The rows before the first group and after the last are two more groups, and a spare slab is empty.

fn work(group: u32, thread: u32) {
  let slab = group * THREADS + thread;
  var left = slab;
  var start = 0u;
  var found = vec3u(~0u, 0u, 0u);
  for (var bound = 0u; bound <= p.offsets.size0; bound++) {
    let offset = u32(clamp(decode_i32(offsets_load(bound)), i32(start), i32(p.rows)));
    let end = select(offset, p.rows, bound == p.offsets.size0);
    let slabs = (end - start + p.height - 1u) / p.height;
    if left < slabs {
      found = vec3u(bound - 1u, start + left * p.height, min(start + (left + 1u) * p.height, end));
      break;
    }
    left -= slabs;
    start = end;
  }
  for (var i = 0u; i < 3u; i++) {  // unrolled
    slabs_scatter(found[i], slab, i);
  }
}
