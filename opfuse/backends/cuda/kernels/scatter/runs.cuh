// Combines a block's accumulators with x and stores them, where neighbouring cells are neighbours in memory.
#pragma once
#include "device/folds.cuh"
#include "device/packed.cuh"
#include "device/threads.cuh"

constexpr int RUN_WIDTH = 4;  // cells that a thread takes at once

// Cell c is element position(c) of x and of `out`, if that lies in [begin, end). Vectors of cells are aligned in `out`,
// and in x if it is ALIGNED. A thread can load its first HELD vectors of x while the updates accumulate.
template <class Fold, class T, int THREADS, int HELD, bool ALIGNED, class Position> struct CellRuns {
  using Stored = Packed<T, RUN_WIDTH>;

  const T* x;
  T* out;
  u32 cells, begin, end;
  Position position;
  Stored old[HELD];

  static DEV u32 first_cell(u32 round) { return (round * THREADS + thread_index_anew()) * RUN_WIDTH; }
  DEV bool is_whole(u32 at) const { return begin <= at && at + RUN_WIDTH <= end; }
  DEV bool has(u32 at) const { return at - begin < end - begin; }

  DEV void load(u32 round = 0) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const u32 cell = first_cell(round + i), at = position(cell);
      if (cell >= cells) continue;
      if (ALIGNED && is_whole(at)) old[i] = *reinterpret_cast<const Stored*>(x + at);
      else old[i] = Stored::of([&](int j) { return has(at + j) ? x[at + j] : T{}; });
    }
  }

  // Prefetches all but a thread's first `loaded` vectors.
  DEV void prefetch(u32 loaded) const {
#pragma unroll 1
    for (u32 cell = loaded * THREADS * RUN_WIDTH + threadIdx.x * 32 / sizeof(T); cell < cells;
         cell += THREADS * 32 / sizeof(T))
      if (has(position(cell))) prefetch_to_l2(x + position(cell));
  }

  // Follows a `load`.
  template <class Accumulators> DEV void store(const Accumulators& accumulators, int bits) {
#pragma unroll 1
    for (u32 round = 0;;) {
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const u32 cell = first_cell(round + i), at = position(cell);
        if (cell >= cells) return;
        Compute<T> totals[RUN_WIDTH];
        accumulators.results(cell, bits, totals);
        const Stored updated = Stored::narrowed([&](int j) { return Fold::combine(old[i].widened(j), totals[j]); });
        if (is_whole(at)) {
          store_vector(out + at, updated);
        } else {
#pragma unroll
          for (int j = 0; j < RUN_WIDTH; ++j)
            if (has(at + j)) out[at + j] = updated.at(j);
        }
      }
      if (first_cell(round += HELD) >= cells) return;
      load(round);
    }
  }

  static DEV void store_vector(T* target, const Stored& value) {
    if constexpr (sizeof(T) < 8) store_whole(target, value);
    else *reinterpret_cast<Stored*>(target) = value;
  }
};
