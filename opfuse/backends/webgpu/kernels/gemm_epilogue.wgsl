// A product's epilogue as a dispatch of its own, which first adds up the splits of K in a fixed order. It also serves
// rope, whose `term` at the column PARTNER away needs another thread's sum, and a head's norm.

fn products_at(point: u32) -> Products {
  var products: Products;
  for (var split = 0u; split < p.partials.size1; split++) {
    products.first += decode_SUM(partials_get(partials_at(0u, split, point)));
    if DUAL {
      products.second += decode_SUM(partials_get(partials_at(1u, split, point)));
    }
  }
  return products;
}

var<workgroup> lane_sums: array<HeadSums, THREADS>;

// Returns the FOLDS sums over the head that this thread shares with its neighbours. LANES of them hold one head.
fn sums_of_head(thread: u32, x: array<Inputs, WIDTH>, given: array<Products, WIDTH>) -> HeadSums {
  var sums: HeadSums;
  for (var fold = 0u; fold < FOLDS; fold++) {  // unrolled
    var own: HeadSums;
    for (var i = 0u; i < WIDTH; i++) {  // unrolled
      var products = given[i];
      products.sums = sums;
      own += summands(x[i], products);
    }
    workgroupBarrier();
    lane_sums[thread] = own;
    workgroupBarrier();
    for (var lane = 0u; lane < LANES; lane++) {
      sums[fold] += lane_sums[min(thread - thread % LANES + lane, THREADS - 1u)][fold];
    }
  }
  return sums;
}

// Returns the feature that is paired with this one. Those after the head's last whole group pair with themselves.
fn partner_of(feature: u32) -> u32 {
  let other = select(feature - PARTNER, feature + PARTNER, feature / PARTNER % 2u == 0u);
  return select(feature, other, feature < HEAD - HEAD % (2u * PARTNER));
}

fn work(group: u32, thread: u32) {
  let busy = THREADS - THREADS % LANES;
  let vector = group * busy + thread;
  let at = locate(min(vector, p.vectors - 1u));  // spare threads go along, for the barriers
  let x = read_inputs(at);
  let points = points_at(at);
  var products: array<Products, WIDTH>;
  for (var i = 0u; i < WIDTH; i++) {  // unrolled
    products[i] = products_at(x[i].point);
  }
  if FOLDED {
    let sums = sums_of_head(thread, x, products);
    for (var i = 0u; i < WIDTH; i++) {  // unrolled
      products[i].sums = sums;
    }
  }
  if PAIRED {
    var beside = at;
    beside[AXES - 1u] = partner_of(at[AXES - 1u]);
    let partners = read_inputs(beside);
    for (var i = 0u; i < WIDTH; i++) {  // unrolled
      var others = products_at(partners[i].point);
      others.sums = products[i].sums;
      products[i].partner = term(partners[i], others);
    }
  }
  if (thread < busy) & (vector < p.vectors) {
    var y: array<Outputs, WIDTH>;
    for (var i = 0u; i < WIDTH; i++) {  // unrolled
      if i < points { y[i] = body(x[i], products[i]); }
    }
    write_outputs(at, y, points);
  }
}
