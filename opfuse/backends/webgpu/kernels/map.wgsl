// kernel.map, and copies. The region defines `body`.

fn work(group: u32, thread: u32) {
  let place = place_of(group, thread);
  var vectors: array<Vector, VECTORS>;
  var x: array<array<Inputs, WIDTH>, VECTORS>;
  for (var j = 0u; j < VECTORS; j++) {  // unrolled
    vectors[j] = vector_of(place, step_of(place, 0u, j));
    x[j] = read_inputs(vectors[j].at);
  }
  for (var j = 0u; j < VECTORS; j++) {  // unrolled
    if vectors[j].points > 0u {
      let points = points_at(vectors[j].at);
      var y: array<Outputs, WIDTH>;
      for (var i = 0u; i < WIDTH; i++) {  // unrolled
        if i < points { y[i] = body(x[j][i]); }
      }
      write_outputs(vectors[j].at, y, points);
    }
  }
}
