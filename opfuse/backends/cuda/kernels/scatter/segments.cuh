// A block's segmented reduction of updates that are sorted by their destination, in a fixed order.
#pragma once
#include "device/folds.cuh"
#include "device/vector.cuh"

// The threads form groups, each of which has a thread for each of some vectors of WIDTH columns. A group walks a chunk
// of the updates, and reduces each run of equal keys. If a run goes on into later chunks, the group in whose chunk it
// starts adds their parts of it.
//
// For this thread's vector, the `Updates` give key(i), which is -1 for one to skip, term(source(i)), old(key) and
// target(key). A run that is_carried(key) goes to carry(key, totals) instead.
template <class Spec, class Update, int WIDTH, int THREADS> struct SegmentedReduction {
  static constexpr int UNROLL = sizeof(Update) * WIDTH > 16 || sizeof(Update) == 1 ? 4 : 8;
  using T = typename Spec::T;
  using C = Compute<T>;
  using Fold = typename Spec::Fold;
  using Stored = Packed<T, WIDTH>;

  // WIDTH totals may be too many bytes for one access.
  struct alignas(least<int>(sizeof(C) * WIDTH, 16)) Totals {
    C at[WIDTH];
  };
  using Loaded = Either<is_same<Update, C>, Totals, Packed<Update, WIDTH>>;

  static DEV Totals nothing() {
    Totals totals;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) totals.at[i] = Fold::template identity<C>();
    return totals;
  }

  template <class Terms> static DEV void add(Totals& totals, const Terms& terms) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      if constexpr (is_same<Terms, Totals>) totals.at[i] = Fold::combine(totals.at[i], terms.at[i]);
      else totals.at[i] = Fold::combine(totals.at[i], terms.widened(i));
    }
  }

  template <class Updates> static DEV Stored load_old(const Updates& updates, i32 key) {
    return updates.is_carried(key) ? Stored{} : *reinterpret_cast<const Stored*>(updates.old(key));
  }

  template <class Updates>
  static DEV void finish(const Updates& updates, i32 key, const Stored& old, const Totals& totals) {
    const auto updated = [&](int i) { return Fold::combine(old.widened(i), totals.at[i]); };
    if (updates.is_carried(key)) updates.carry(key, totals);
    else store_whole(updates.target(key), Stored::narrowed(updated));
  }

  // The whole block must call it. A group has `lanes` threads, and `exists` says whether this one's vector does.
  template <class Updates>
  static DEV void reduce(const Updates& updates, u32 count, const Divisor& lanes, bool exists) {
    __shared__ Totals heads[THREADS];
    __shared__ i32 head_keys[THREADS];
    u32 group = threadIdx.x, groups = THREADS;
    divide(group, lanes), divide(groups, lanes);
    const u32 chunk = ceil_div(count, groups), start = group * chunk, stop = exists ? least(start + chunk, count) : 0;
    const auto crossing = [&](u32 i) {
      return 0 < i && i < count && updates.key(i - 1) == updates.key(i) ? updates.key(i) : -1;
    };
    const i32 head = start < stop ? crossing(start) : -1, tail = start < stop ? crossing(stop) : -1;
    const bool starts_tail = tail >= 0 && tail != head;

    Totals totals = nothing();
#pragma unroll 1
    for (u32 first = start; first < stop; first += UNROLL) {
      i32 key[UNROLL + 1];
      u32 sources[UNROLL];
      Loaded terms[UNROLL];
      Stored old[UNROLL];
#pragma unroll
      for (int i = 0; i <= UNROLL; ++i) {
        key[i] = first + i < stop ? updates.key(first + i) : -1;
        if (i < UNROLL) sources[i] = updates.source(least(first + i, stop - 1));
      }
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        if (key[i] >= 0) terms[i] = *reinterpret_cast<const Loaded*>(updates.term(sources[i]));
        if (key[i] >= 0 && key[i] != key[i + 1] && key[i] != head && key[i] != tail) old[i] = load_old(updates, key[i]);
      }
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        if (key[i] < 0) continue;
        add(totals, terms[i]);
        if (key[i] == key[i + 1] || (starts_tail && key[i] == tail)) continue;
        if (key[i] == head) heads[threadIdx.x] = totals;
        else finish(updates, key[i], old[i], totals);
        totals = nothing();
      }
    }
    const Stored old_tail = starts_tail ? load_old(updates, tail) : Stored{};
    head_keys[threadIdx.x] = head;
    __syncthreads();
    if (!starts_tail) return;
    for (u32 later = threadIdx.x + u32(lanes.size); later < THREADS && head_keys[later] == tail;
         later += u32(lanes.size))
      add(totals, heads[later]);
    finish(updates, tail, old_tail, totals);
  }
};
