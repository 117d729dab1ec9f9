// A block's strip of columns of a scatter's rows, and the sums of lists of terms in it: see block_sorted.cuh.
#pragma once
#include "device/folds.cuh"
#include "device/packed.cuh"
#include "kernels/scatter/row_bins.cuh"

struct Rows {
#include "kernels/scatter/block_sorted.py:Rows"
};

struct StripParams {
#include "kernels/scatter/block_sorted.py:StripParams"
};

// A term is the number of an update; or OLD and a row of x, which comes after that row's updates.
constexpr u32 OLD = 1u << 31;

// The threads form groups, each of which covers the strip with VECTORS of WIDTH columns to a thread. Past the end of a
// row, a thread loads the last vector again and stores nothing. If the scatter SPREADS frequent rows, an OLD term may
// be a spare row, which has no x.
template <class Spec, int THREADS, int WIDTH, int VECTORS, bool SPREADS> struct RowStrip {
  using T = typename Spec::T;
  using C = Compute<T>;
  using Fold = typename Spec::Fold;
  using Stored = Packed<T, WIDTH>;
  using Loaded = Stored[VECTORS];

  struct alignas(VECTORS * WIDTH * sizeof(C) % 16 ? sizeof(C) : 16) Totals {
    C at[VECTORS * WIDTH];

    DEV void clear() {
#pragma unroll
      for (C& each : at) each = neutral<Fold, C>();
    }

    DEV void add(const Loaded& vectors) {
#pragma unroll
      for (int i = 0; i < VECTORS * WIDTH; ++i) at[i] = Fold::combine(at[i], vectors[i / WIDTH].widened(i % WIDTH));
    }
  };

  // The parts of the runs that cross the start and the end of each group's share.
  struct Carries {
    Totals heads[THREADS], tails[THREADS];
    bool starts_tail[THREADS];
  };

  const StripParams& p;
  const RowBins& deal;
  const u8 *x, *updates;
  u8* out;
  C* spare;
  u32 group, offsets[VECTORS];  // in bytes, from the first vector
  bool exists[VECTORS];

  DEV RowStrip(const StripParams& p, const RowBins& deal, u32 batch, u32 strip) : p(p), deal(deal), group(threadIdx.x) {
    const u32 first = strip * VECTORS * u32(p.lanes.size) + divide(group, p.lanes);
    const auto offset = [&](u32 vector) { return least(vector, u32(p.vectors) - 1) * u32(sizeof(Stored)); };
    x = p.x.data + batch * p.x.batch_stride + offset(first);
    updates = p.updates.data + batch * p.updates.batch_stride + offset(first);
    out = p.out.data + batch * p.out.batch_stride + offset(first);
    spare =
        static_cast<C*>(p.spare) + i64(batch) * FrequentRows::SAMPLES * p.vectors * WIDTH + offset(first) / sizeof(T);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const u32 vector = first + v * u32(p.lanes.size);
      offsets[v] = v ? offset(vector) - offset(first) : 0, exists[v] = vector < u32(p.vectors);
    }
  }

  DEV u32 first_spare() const { return OLD | u32(deal.rows); }
  DEV bool is_spare(u32 term) const { return SPREADS && term >= first_spare(); }

  DEV void load(u32 term, Loaded& vectors) const {
    if (SPREADS) term = least(term, first_spare() - 1);
    const u8* row =
        (term & OLD ? x : updates) + u64(term & ~OLD) * (term & OLD ? u32(p.x.stride) : u32(p.updates.stride));
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) vectors[v] = *reinterpret_cast<const Stored*>(row + offsets[v]);
  }

  DEV void store(u32 term, const Totals& totals) const {
    if (is_spare(term)) return store_spare(term - first_spare(), totals);
    u8* row = out + u64(term & ~OLD) * u32(p.out.stride);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      if (exists[v]) store_whole(row + offsets[v], Stored::narrowed([&](int i) { return totals.at[v * WIDTH + i]; }));
  }

  DEV void store_spare(u32 distance, const Totals& totals) const {
    if (deal.within_granule(distance)) return;
    C* row = spare + (distance >> u32(deal.granule_bits)) * p.vectors * WIDTH;
#pragma unroll
    for (int i = 0; i < VECTORS * WIDTH; ++i)
      if (exists[i / WIDTH]) row[offsets[i / WIDTH] / sizeof(T) + i % WIDTH] = totals.at[i];
  }

  // Reduces and stores each run of the terms. The groups take equal shares of them, DEPTH at a step, whatever the runs'
  // lengths. The group in whose share a run ends adds the others' parts of it. The whole block must call this.
  template <int DEPTH> DEV void reduce(const u32* terms, u32 steps, Carries& carries) const {
    constexpr bool HAS_ROOM = DEPTH <= 4 && VECTORS == 1;  // in registers, for the next step's terms
    using Step = Packed<u32, DEPTH>;
    u32 share = steps + u32(p.groups.size) - 1;
    divide(share, p.groups);
    const u32 start = group * share, stop = least(start + share, steps);
    const bool is_continued = 0 < start && start < stop && !(terms[start * DEPTH - 1] & OLD);
    u32 head = is_continued ? 0 : 1;  // later, the term that ends a run which began before this share
    Totals totals;
    totals.clear();
    Step next = reinterpret_cast<const Step*>(terms)[start < stop ? start : 0];
#pragma unroll 1
    for (u32 step = start; step < stop; ++step) {
      const Step own = next;
      Loaded vectors[DEPTH];
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) load(own.at(d), vectors[d]);
      const auto load_next = [&] { next = reinterpret_cast<const Step*>(terms)[least(step + 1, stop - 1)]; };
      if (HAS_ROOM) load_next();  // since a long list is in global memory
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) {
        if (!is_spare(own.at(d))) totals.add(vectors[d]);
        if (!(own.at(d) & OLD)) continue;
        if (head) store(own.at(d), totals);
        else carries.heads[threadIdx.x] = totals, head = own.at(d);
        totals.clear();
      }
      if (!HAS_ROOM) load_next();
    }
    carries.tails[threadIdx.x] = totals, carries.starts_tail[threadIdx.x] = head;
    __syncthreads();
    if (!(head & OLD)) return;
    totals = carries.heads[threadIdx.x];
    u32 other = threadIdx.x;
#pragma unroll 1
    do {
      const Totals tail = carries.tails[other -= u32(p.lanes.size)];
#pragma unroll
      for (int i = 0; i < VECTORS * WIDTH; ++i) totals.at[i] = Fold::combine(totals.at[i], tail.at[i]);
    } while (!carries.starts_tail[other]);
    store(head, totals);
  }
};
