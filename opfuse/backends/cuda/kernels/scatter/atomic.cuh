// kernel.scatter_reduce by atomics on the result itself, for sums of integers and for extremes, which any order suits.
#pragma once
#include "device/folds.cuh"
#include "device/point.cuh"
#include "kernels/scatter/prefetch.cuh"

template <class Spec, class Index, int UNROLL> struct AtomicScatter {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 4;
  using T = typename Spec::T;
  using Fold = typename Spec::Fold;
  using Word = Either<sizeof(T) == 8, u64, u32>;
  static constexpr bool IS_SUM = is_same<Fold, fold::Sum>, IS_MAX = is_same<Fold, fold::Max>;

  struct Params {
#include "kernels/scatter/atomic.py:AtomicScatterParams"
  };

  // Floats, whose NaNs no atomic keeps, and narrow elements take a loop of compare-and-swap on the word that holds
  // them.
  static DEV void combine(T* target, Compute<T> term) {
    if constexpr (sizeof(T) >= 4 && !is_float<T>) {
      if constexpr (IS_SUM) atomicAdd(reinterpret_cast<Word*>(target), Word(term));
      else if constexpr (IS_MAX) atomicMax(target, term);
      else atomicMin(target, term);
    } else {
      using Unit = Either<sizeof(T) == 2, u16, Word>;
      Unit* unit = reinterpret_cast<Unit*>(target);
      for (Unit seen = *static_cast<volatile Unit*>(unit), expected;;) {
        const Unit wanted = bits_of(narrow<T>(Fold::combine(widen(from_bits<T>(expected = seen)), term)));
        if (wanted == expected || (seen = atomicCAS(unit, expected, wanted)) == expected) return;
      }
    }
  }

  // Atomics on one address are serialised, so the lanes that share the first one's destination join their terms.
  static DEV void combine_in_warp(T* out, i32 place, Compute<T> term) {
    const bool is_with_first = place == shuffle(place, 0);
    if (__popc(__ballot_sync(ALL_LANES, is_with_first)) > 2) {
      const auto joined = across_lanes<Fold, 32>(is_with_first ? term : Fold::template identity<Compute<T>>());
      if (is_with_first) term = joined, place = threadIdx.x % 32 ? -1 : place;
    }
    if (place >= 0) combine(out + place, term);
  }

  static DEV void run(const Params& p) {
    prefetch_params(p);
    p.prefetch.start();
    u64 rows[UNROLL];
    T terms[UNROLL];
    u32 at[UNROLL][3];
    const auto number = [](int i) { return (blockIdx.x * UNROLL + i) * THREADS + threadIdx.x; };
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) unravel<0, 3>(least(number(i), u32(p.count) - 1), p.sizes, at[i]);
    if (!p.loads_early) wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      rows[i] = i64(*p.indices.template address<Index, i32>(at[i])),
      terms[i] = *p.updates.template address<T, i32>(at[i]);
    if (p.loads_early) wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const bool lands = number(i) < u32(p.count) && rows[i] < u64(p.rows);
      const i32 place = (at[i][0] * u32(p.rows) + u32(rows[i])) * u32(p.sizes[2].size) + at[i][2];
      combine_in_warp(static_cast<T*>(p.out), lands ? place : -1, widen(terms[i]));
    }
  }
};
