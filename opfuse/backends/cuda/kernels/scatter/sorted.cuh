// kernel.scatter_reduce by a stable sort of the indices and a segmented reduction, which fixes the order of the terms.
#pragma once
#include "kernels/scatter/segments.cuh"

// Writes the keys to sort. An index gives a key for each of its columns, and one out of range gives -1.
template <class Index, class Key> struct ScatterKeys {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1;

  struct Params {
#include "kernels/scatter/sorted.py:KeyParams"
  };

  static DEV void run(const Params& p) {
    prefetch_params(p);
    const u64 number = u64(blockIdx.x) * THREADS + threadIdx.x;
    u64 at[3];
    unravel<0, 3>(number, p.indices.sizes, at);
    wait_for_previous_kernel();
    if (at[0] >= u64(p.indices.sizes[0])) return;
    const u64 row = i64(*p.indices.template address<Index>(at));
    p.keys[number] = row < u64(p.rows) ? Key(row * p.indices.sizes[2] + at[2]) : Key(-1);
  }
};

// Each block reduces a span of the sorted keys, for some vectors of columns. A run that lies wholly in the span updates
// `out`. A run that crosses either end leaves a carry. The carries, two for each span, are again sorted by key, and are
// the updates of the next launch.
template <class Spec, class Update, class Key, int WIDTH> struct SegmentedScatter {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 4;
  using T = typename Spec::T;
  using C = Compute<T>;
  using Runs = SegmentedReduction<Spec, Update, WIDTH, THREADS>;
  using Totals = typename Runs::Totals;

  struct Params {
#include "kernels/scatter/sorted.py:SegmentParams"
  };

  struct Span {
    const Params& p;
    const Key* keys;
    const i32* order;
    const Update* updates;
    T* out;
    Totals* carries;
    u32 start;
    i32 head, tail;  // the keys of the runs that cross the span's ends, or -1

    DEV i32 key(u32 i) const { return keys[start + i]; }
    DEV u32 source(u32 i) const { return order ? order[start + i] : start + i; }
    DEV const Update* term(u32 source) const { return updates + source * p.updates.strides[1]; }
    DEV bool is_carried(i32 key) const { return key == head || key == tail; }
    DEV const T* old(i32 key) const { return target(key); }
    DEV T* target(i32 key) const { return out + key * p.out.strides[1]; }
    DEV void carry(i32 key, const Totals& totals) const { carries[key == head ? 0 : p.vectors] = totals; }
  };

  static DEV void run(const Params& p) {
    prefetch_params(p);
    u32 place[3], group = threadIdx.x;  // the batch, the span and the strip of columns
    unravel<0, 3>(u32(blockIdx.x), p.grid, place);
    const u32 vector = place[2] * u32(p.lanes.size) + divide(group, p.lanes);
    const i64 corner[] = {place[0], 0, i64(vector) * WIDTH}, slot = 2 * (place[0] * p.grid[1] + place[1]);
    const u32 length = u32(p.updates.sizes[1]), start = place[1] * u32(p.span),
              stop = least(start + u32(p.span), length);
    const Key* keys = p.keys + place[0] * p.key_stride;
    wait_for_previous_kernel();
    const Span span = {p,
                       keys,
                       p.order ? p.order + place[0] * p.key_stride : nullptr,
                       p.updates.template address<Update>(corner),
                       p.out.template address<T>(corner),
                       reinterpret_cast<Totals*>(p.carries) + slot * p.vectors + vector,
                       start,
                       start > 0 && keys[start - 1] == keys[start] ? keys[start] : -1,
                       stop < length && keys[stop - 1] == keys[stop] ? keys[stop] : -1};
    const bool exists = vector < u32(p.vectors);
    if (p.carries && vector == 0 && group == 0)
      p.carry_keys[slot] = Key(span.head), p.carry_keys[slot + 1] = Key(span.tail);
    if (span.tail >= 0 && span.tail == span.head && exists && group == 0) span.carries[p.vectors] = Runs::nothing();
    Runs::reduce(span, stop - start, p.lanes, exists);
  }
};
