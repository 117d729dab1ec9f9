// kernel.scatter_reduce of some thousands of single elements or short rows, in one launch with no sort and no atomics.
// A block takes a range of the result's rows. It lists their updates in order and brings them to shared memory, and
// then each thread combines those of its own elements.
#pragma once
#include "device/folds.cuh"
#include "device/point.cuh"

// A thread reads PER_THREAD indices, and has CELLS elements of the result. STAGED terms fit in shared memory.
template <class Spec, class Index, int THREADS_, int PER_THREAD, int CELLS, int STAGED> struct NarrowRowsScatter {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1, WARPS = THREADS / 32;
  using T = typename Spec::T;
  using C = Compute<T>;
  using Fold = typename Spec::Fold;

  struct Params {
#include "kernels/scatter/narrow_rows.py:NarrowRowsParams"
  };

  // An entry is a row of the block's range and, in its low half, the number of an update.
  struct Shared {
    T terms[STAGED];
    u32 entries[THREADS * PER_THREAD], counts[WARPS];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  // Lists the updates of the rows from `first_row` on, and returns their count.
  static DEV u32 find(const Params& p, Shared& shared, u32 batch, u32 first_row, u32 rows) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = warp * PER_THREAD * 32 + lane;
    const u32 length = u32(p.updates.sizes[1]);
    Index indices[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const u32 at[] = {batch, least(first + 32 * i, length - 1)};
      indices[i] = *p.indices.template address<Index, i32>(at);
    }
    u32 own = 0, entries[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const u64 row = u64(i64(indices[i])) - first_row;
      entries[i] = row < rows && first + 32 * i < length ? u32(row) << 16 | first + 32 * i : ~0u;
      own += entries[i] != ~0u;
    }
    own = __reduce_add_sync(ALL_LANES, own);
    if (lane == 0) shared.counts[warp] = own;
    __syncthreads();
    const u32 count = lane < WARPS ? shared.counts[lane] : 0;
    u32 place = __reduce_add_sync(ALL_LANES, lane < warp ? count : 0);
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const u32 found = __ballot_sync(ALL_LANES, entries[i] != ~0u);
      if (entries[i] != ~0u) shared.entries[place + __popc(found & (1u << lane) - 1)] = entries[i];
      place += __popc(found);
    }
    __syncthreads();
    return __reduce_add_sync(ALL_LANES, count);
  }

  static DEV void stage(const Params& p, Shared& shared, u32 batch, const u32* entries, u32 count) {
    constexpr int UNROLL = 4;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < count * u32(p.columns.size); first += UNROLL * THREADS) {
      T terms[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        u32 at[] = {batch, first + i * THREADS, 0};
        at[2] = divide(at[1], p.columns);
        if (at[1] < count) at[1] = u16(entries[at[1]]), terms[i] = *p.updates.template address<T, i32>(at);
      }
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (first + i * THREADS < count * u32(p.columns.size)) shared.terms[first + i * THREADS] = terms[i];
    }
    __syncthreads();
  }

  // A warp first picks out the entries of any of its rows, 32 at a time.
  static DEV void combine(const Params& p, const Shared& shared, const u32* entries, u32 count, u32 cell, C& total) {
    u32 row = cell;
    const u32 column = divide(row, p.columns), low = shuffle(row, 0), high = shuffle(row, 31);
#pragma unroll 1
    for (u32 first = 0; first < count; first += 32) {
      const u32 number = first + threadIdx.x % 32, seen = number < count ? entries[number] >> 16 : ~0u;
#pragma unroll 1
      for (u32 left = __ballot_sync(ALL_LANES, low <= seen && seen <= high); left; left &= left - 1) {
        const u32 next = first + __ffs(left) - 1;
        const C term = widen(shared.terms[next * u32(p.columns.size) + column]);
        if (entries[next] >> 16 == row) total = Fold::combine(total, term);
      }
    }
  }

  static DEV void run(const Params& p) {
    extern __shared__ __align__(16) u8 listed[];
    Shared& shared = *reinterpret_cast<Shared*>(listed);
    prefetch_params(p);
    u32 batch = blockIdx.x;
    const u32 range = divide(batch, p.ranges), first_row = range * u32(p.range_rows);
    const u32 rows = least(u32(p.range_rows), u32(p.out.sizes[1]) - first_row), cells = rows * u32(p.columns.size);
    const auto for_each_cell = [&](auto visit) {
#pragma unroll
      for (int c = 0; c < CELLS; ++c) {
        u32 at[] = {batch, c * THREADS + threadIdx.x, 0};
        at[2] = divide(at[1], p.columns), at[1] += first_row;
        if (c * THREADS + threadIdx.x < cells) visit(c, at);
      }
    };
    T old[CELLS];
    const auto load_old = [&] {
      wait_for_previous_kernel();
      for_each_cell([&](int c, const auto& at) { old[c] = *p.x.template address<T, i32>(at); });
    };
    if (!p.loads_early) load_old();
    u32 ahead[] = {batch, (range * THREADS + threadIdx.x) * u32(32 / sizeof(T)), 0};  // the blocks share out a prefetch
    ahead[2] = divide(ahead[1], p.columns);
    if (ahead[1] < u32(p.updates.sizes[1])) prefetch_to_l2(p.updates.template address<T, i32>(ahead));

    C totals[CELLS];
#pragma unroll
    for (C& total : totals) {
      total = Fold::template identity<C>();
      if constexpr (is_same<Fold, fold::Sum> && is_float<C>) total = -total;  // -0 keeps the sign of any term
    }
    const u32 count = find(p, shared, batch, first_row, rows);
#pragma unroll 1
    for (u32 done = 0; done < count; done += u32(p.staged_rows)) {
      const u32 together = least(u32(p.staged_rows), count - done);
      if (done) __syncthreads();
      stage(p, shared, batch, shared.entries + done, together);
#pragma unroll
      for (int c = 0; c < CELLS; ++c)
        if (c * THREADS + threadIdx.x / 32 * 32 < cells)
          combine(p, shared, shared.entries + done, together, c * THREADS + threadIdx.x, totals[c]);
    }
    if (p.loads_early) load_old();
    for_each_cell([&](int c, const auto& at) {
      *p.out.template address<T, i32>(at) = narrow<T>(Fold::combine(widen(old[c]), totals[c]));
    });
  }
};
