// The kernel of recurrence.cu, for WebGPU.
const LANES = 32u;
const CHUNKS = 8u;
var<workgroup> maps: array<array<vec2<type_a>, LANES>, CHUNKS>;  // each chunk's scale and shift

fn kernel(args: Args, group: u32, thread: u32) {
  let lane = thread % LANES;
  let chunk = thread / LANES;
  let groups = (args.channels + LANES - 1) / LANES;
  let row = group / groups;
  let channel = group % groups * LANES + lane;
  let count = (args.steps + CHUNKS - 1) / CHUNKS;
  let last = select(0u, min((chunk + 1) * count, args.steps), channel < args.channels);

  var map = vec2<type_a>(1, 0);
  for (var t = chunk * count; t < last; t++) {
    map = load_a(row, t, channel) * map + vec2(0, load_b(row, t, channel));
  }
  maps[chunk][lane] = map;
  workgroupBarrier();

  var h = type_a(0);
  for (var before = 0u; before < chunk; before++) { h = maps[before][lane].x * h + maps[before][lane].y; }
  for (var t = chunk * count; t < last; t++) {
    h = load_a(row, t, channel) * h + load_b(row, t, channel);
    store_out(h, row, t, channel);
  }
}
