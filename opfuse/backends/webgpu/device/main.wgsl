// The entry point of every kernel, which defines `work`.

// A grid holds 65,535 workgroups a side, so a longer one is folded in two, and the spare workgroups leave.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u,
        @builtin(local_invocation_index) thread: u32) {
  let group = id.y * grid.x + id.x;
  if group < p.groups { work(group, thread); }
}
