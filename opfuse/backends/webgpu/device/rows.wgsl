// How a grid covers rows; see `Tiling` in kernels/tiling.py. A workgroup takes SLOTS rows, with LANES threads for each.
// It walks one chunk of their steps, a tile at a time, and a thread takes VECTORS steps of each tile.

struct Place { row: u32, slot: u32, lane: u32, chunk: u32 }

fn place_of(group: u32, thread: u32) -> Place {
  var row_group = group;
  var chunk = 0u;
  if CHUNKED {
    row_group = select(group / p.chunks, group % p.row_groups, ACROSS);
    chunk = select(group % p.chunks, group / p.row_groups, ACROSS);
  }
  let slot = select(thread / LANES, thread % SLOTS, ACROSS);
  return Place(row_group * SLOTS + slot, slot, select(thread % LANES, thread / SLOTS, ACROSS), chunk);
}

// Neighbouring threads take neighbouring steps, unless they already have neighbouring rows.
fn step_of(place: Place, tile: u32, vector: u32) -> u32 {
  let first = (place.chunk * p.tiles + tile) * (LANES * VECTORS);
  return first + select(vector * LANES + place.lane, place.lane * VECTORS + vector, ACROSS);
}

// The coordinates of a vector's first point, and how many of its points are in the domain.
struct Vector { at: Coordinates, points: u32 }

// A spare thread gets the coordinates of the last vector, so that its loads need no branch.
fn vector_of(place: Place, step: u32) -> Vector {
  let at = locate(min(place.row, p.rows - 1u), min(step, p.steps - 1u));
  return Vector(at, select(0u, points_at(at), (place.row < p.rows) & (step < p.steps)));
}

var<workgroup> lane_partials: array<Partial, THREADS>;
var<workgroup> slot_totals: array<Partial, SLOTS>;

fn lane_partial(place: Place, lane: u32) -> u32 {
  return select(place.slot * LANES + lane, lane * SLOTS + place.slot, ACROSS);
}

// Gives each thread the total of its row's LANES partials. The kernel defines Partial and `combine`, which gets `fold`.
// The tree has two levels, of FAN_IN and of BRANCHES, so that the bits never depend on timing.
fn over_lanes(place: Place, fold: u32, own: Partial) -> Partial {
  if ONE_LANE {
    return own;
  } else {
    lane_partials[lane_partial(place, place.lane)] = own;
    workgroupBarrier();
    if place.lane < BRANCHES {
      var total = own;
      for (var i = 1u; i < FAN_IN; i++) {  // unrolled
        total = combine(fold, total, lane_partials[lane_partial(place, place.lane + i * BRANCHES)]);
      }
      lane_partials[lane_partial(place, place.lane)] = total;
    }
    workgroupBarrier();
    if place.lane == 0u {
      var total = lane_partials[lane_partial(place, 0u)];
      for (var i = 1u; i < BRANCHES; i++) {  // unrolled
        total = combine(fold, total, lane_partials[lane_partial(place, i)]);
      }
      slot_totals[place.slot] = total;
    }
    workgroupBarrier();
    return slot_totals[place.slot];
  }
}
