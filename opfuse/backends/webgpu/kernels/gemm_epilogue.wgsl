// A product's epilogue as a dispatch of its own, which first adds up the splits of K in a fixed order. It also serves
// rope, whose `term` at the column PARTNER away needs another thread's sum.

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

fn work(group: u32, thread: u32) {
  if group * THREADS + thread < p.vectors {
    let at = locate(group * THREADS + thread);
    let x = read_inputs(at);
    let points = points_at(at);
    if PAIRED {
      var beside = at;
      beside[AXES - 1u] = select(at[AXES - 1u] - PARTNER, at[AXES - 1u] + PARTNER, at[AXES - 1u] / PARTNER % 2u == 0u);
      let partners = read_inputs(beside);
    }
    var y: array<Outputs, WIDTH>;
    for (var i = 0u; i < WIDTH; i++) {  // unrolled
      var products = products_at(x[i].point);
      if PAIRED {
        products.partner = term(partners[i], products_at(partners[i].point));
      }
      if i < points { y[i] = body(x[i], products); }
    }
    write_outputs(at, y, points);
  }
}
