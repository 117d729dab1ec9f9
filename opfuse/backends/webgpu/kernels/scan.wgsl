// kernel.scan. The region defines Sum, `identity`, `accumulate`, `term` and `body`.
//
// No workgroup waits for another. A row that several share takes reduce-then-scan: this kernel first runs with TOTALS,
// and only sums each chunk; once those sums are scanned, it runs with CARRIED, and starts each chunk from its own.
//
// A thread holds RUNS runs of consecutive points: its vectors or, if ACROSS, the columns that its vectors cross. It
// scans each in registers, and the workgroup scans their sums. A row's runs in one tile make a segment of that scan.

var<workgroup> run_sums: array<Sum, PADDED_RUNS>;
var<workgroup> branch_sums: array<Sum, ALL_BRANCHES>;  // a branch is FAN_IN runs, and a segment is BRANCHES branches
var<workgroup> segment_sums: array<Sum, SEGMENTS>;

fn padded(run: u32) -> u32 { return run + run / 32u; }  // against bank conflicts

fn run_of(place: Place, run: u32) -> u32 {
  return select(place.slot * RUNS + run, run * SLOTS + place.slot, ACROSS) * LANES + place.lane;
}

// Replaces each run's sum by that of the earlier runs in its branch, and each branch's by that of the earlier branches.
fn scan_segments(thread: u32) {
  workgroupBarrier();
  for (var branch = thread; branch < ALL_BRANCHES; branch += THREADS) {
    var sum = identity();
    for (var i = 0u; i < FAN_IN; i++) {  // unrolled
      let own = run_sums[padded(branch * FAN_IN) + i];
      run_sums[padded(branch * FAN_IN) + i] = sum;
      sum = accumulate(sum, own);
    }
    branch_sums[branch] = sum;
  }
  workgroupBarrier();
  for (var segment = thread; segment < SEGMENTS; segment += THREADS) {
    var sum = identity();
    for (var i = 0u; i < BRANCHES; i++) {  // unrolled
      let own = branch_sums[segment * BRANCHES + i];
      branch_sums[segment * BRANCHES + i] = sum;
      sum = accumulate(sum, own);
    }
    segment_sums[segment] = sum;
  }
  workgroupBarrier();
}

// Scans one tile, and returns the carries for the next.
fn scan_tile(place: Place, thread: u32, tile: u32, carries: array<Sum, SIDE>) -> array<Sum, SIDE> {
  var x: array<array<Inputs, WIDTH>, VECTORS>;
  for (var j = 0u; j < VECTORS; j++) {  // unrolled
    x[j] = read_inputs(vector_of(place, step_of(place, tile, j)).at);
  }
  var within: array<array<Sum, WIDTH>, VECTORS>;
  var sums: array<Sum, RUNS>;
  for (var run = 0u; run < RUNS; run++) {  // unrolled
    sums[run] = identity();
  }
  for (var j = 0u; j < VECTORS; j++) {  // unrolled
    let points = vector_of(place, step_of(place, tile, j)).points;
    for (var i = 0u; i < WIDTH; i++) {  // unrolled
      const run = select(j, i, ACROSS);
      let next = accumulate(sums[run], select(identity(), term(x[j][i]), i < points));
      within[j][i] = select(next, sums[run], EXCLUSIVE);
      sums[run] = next;
    }
  }
  for (var run = 0u; run < RUNS; run++) {  // unrolled
    run_sums[padded(run_of(place, run))] = sums[run];
  }
  scan_segments(thread);
  if !TOTALS {
    for (var run = 0u; run < RUNS; run++) {  // unrolled
      let own = run_of(place, run);
      sums[run] = accumulate(carries[run % SIDE], accumulate(branch_sums[own / FAN_IN], run_sums[padded(own)]));
    }
    for (var j = 0u; j < VECTORS; j++) {  // unrolled
      var y: array<Outputs, WIDTH>;
      for (var i = 0u; i < WIDTH; i++) {  // unrolled
        y[i] = body(x[j][i], accumulate(sums[select(j, i, ACROSS)], within[j][i]));
      }
      let vector = vector_of(place, step_of(place, tile, j));
      if vector.points > 0u { write_outputs(vector.at, y, points_at(vector.at)); }
    }
  }
  var next: array<Sum, SIDE>;
  for (var side = 0u; side < SIDE; side++) {  // unrolled
    next[side] = accumulate(carries[side], segment_sums[side * SLOTS + place.slot]);
  }
  return next;
}

fn work(group: u32, thread: u32) {
  // The totals go backwards, so that the scan starts on what is still in the cache.
  let place = place_of(select(group, p.groups - 1u - group, TOTALS), thread);
  var carries: array<Sum, SIDE>;
  for (var side = 0u; side < SIDE; side++) {  // unrolled
    if CARRIED {
      carries[side] = decode_SUM(totals_get(totals_at(place.row * SIDE + side, place.chunk)));
    } else {
      carries[side] = identity();
    }
  }
  for (var tile = 0u; tile < p.tiles; tile++) { carries = scan_tile(place, thread, tile, carries); }
  if TOTALS {
    for (var side = 0u; side < SIDE; side++) {  // unrolled
      if place.lane == 0u { totals_scatter(encode_SUM(carries[side]), place.row * SIDE + side, place.chunk); }
    }
  }
}
