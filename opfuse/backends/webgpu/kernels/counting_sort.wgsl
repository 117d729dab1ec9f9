// kernel.counting_sort. A workgroup for each group reads all the ids, with a run of them to each thread. Two more take
// the ids that are out of range, one value after another: those from the number of groups up, and those from -1 down.

// How many ids are below a value and equal to it, and the nearest beyond it, or else the value itself.
struct Tally { less: u32, equal: u32, next: KEY }

var<workgroup> tallies: array<Tally, THREADS>;
var<workgroup> next_value: KEY;

fn id_at(index: u32) -> KEY { return decode_ID(ids_load(index)); }

fn nearer(value: KEY, a: KEY, b: KEY) -> KEY {
  return select(select(select(min(a, b), max(a, b), value < 0), a, b == value), b, a == value);
}

fn place_all(value: KEY, thread: u32) {
  let run = (p.ids.size0 + THREADS - 1u) / THREADS;
  let end = min((thread + 1u) * run, p.ids.size0);
  var own = Tally(0u, 0u, value);
  for (var i = thread * run; i < end; i++) {
    let id = id_at(i);
    own.less += u32(id < value);
    own.equal += u32(id == value);
    if select(id > value, (id < value), value < 0) { own.next = nearer(value, own.next, id); }
  }
  tallies[thread] = own;
  workgroupBarrier();
  var all = Tally(0u, 0u, value);
  for (var other = 0u; other < THREADS; other++) {
    let more = tallies[other];
    all = Tally(all.less + more.less, all.equal + select(0u, more.equal, other < thread), nearer(value, all.next, more.next));
  }
  if thread == 0u {
    offsets_scatter(all.less, coordinate_KEY(value));
    next_value = all.next;
  }
  var position = all.less + all.equal;
  for (var i = thread * run; i < end; i++) {
    if id_at(i) == value {
      values_scatter(ids_load(i), position);
      order_scatter(position_bits(i), position);
      inverse_scatter(position_bits(position), i);
      position++;
    }
  }
}

fn work(group: u32, thread: u32) {
  var value = select(KEY(group), KEY(-1), group == p.offsets.size0);
  loop {
    place_all(value, thread);
    let next = workgroupUniformLoad(&next_value);
    if (group + 1u < p.offsets.size0) | (next == value) { break; }
    value = next;
  }
}
