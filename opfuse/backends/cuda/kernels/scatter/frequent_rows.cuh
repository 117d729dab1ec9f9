// One block reduces all the updates of a row, so a frequent row would hold up a large scatter. A sample of the indices
// finds such rows, and gives each a spare row for every time that it was drawn. Its updates are spread over those,
// whose partial results a last launch adds up. The sample is fixed, so the order of the terms is too.
#pragma once
#include "device/folds.cuh"
#include "device/point.cuh"
#include "kernels/scatter/counting_sort.cuh"
#include "kernels/scatter/marks.cuh"

struct alignas(8) FrequentRow {
  u32 row;
  u16 first, count;  // of its spare rows
};

// What the sample of one batch has found.
struct FrequentRows {
  static constexpr u32 SAMPLES = 1024, SLOTS = 4096, FREQUENT = 4, GOLDEN = 0x9e3779b1;

  u32 count, spare_rows;
  FrequentRow list[SAMPLES / FREQUENT];
  FrequentRow table[SLOTS];  // by a hash of the row, and filled only if there are any

  static DEV u32 slot_of(u32 row) { return __umulhi(row * GOLDEN, SLOTS); }

  // Returns the spare row that takes this update, or -1.
  DEV i32 spare_row(u64 row, u32 number) const {
    const FrequentRow found = table[slot_of(u32(row))];
    return found.row == row && found.count ? i32(found.first + __umulhi(number * GOLDEN, found.count)) : -1;
  }
};

// Each slot goes to the first of the rows that hash to it, as a frequent one likely is.
template <class Index> struct FindFrequentRows {
  static constexpr int THREADS = FrequentRows::SAMPLES, BLOCKS_PER_SM = 2, EACH = FrequentRows::SLOTS / THREADS;

  struct Params {
#include "kernels/scatter/frequent_rows.py:FindFrequentParams"
  };
  static_assert(sizeof(FrequentRows) == 34824, "the host allocates another size");

  static DEV void run(const Params& p) {
    __shared__ u32 firsts[FrequentRows::SLOTS], rows[THREADS], counts[THREADS], warp_sums[THREADS / 32];
    __shared__ u16 first_spares[THREADS];
    prefetch_params(p);
    const IndexLine<Index> indices = {p.indices + blockIdx.x * p.batch_stride, u32(p.stride), u32(p.length)};
    const u32 start = threadIdx.x * u64(indices.length) / THREADS;
    const u32 number = start + __umulhi(threadIdx.x * threadIdx.x * FrequentRows::GOLDEN, indices.length / THREADS);
    prefetch_to_l2(indices.first + u64(number) * indices.stride);
    counts[threadIdx.x] = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) firsts[i * THREADS + threadIdx.x] = ~0u;
    __syncthreads();
    wait_for_previous_kernel();

    const u64 row = indices[number];
    u32& first = firsts[FrequentRows::slot_of(rows[threadIdx.x] = u32(row))];
    if (row < u64(p.rows)) atomicMin(&first, threadIdx.x);
    __syncthreads();
    if (row < u64(p.rows) && rows[first] == row) atomicAdd(&counts[first], 1u);
    __syncthreads();
    const u32 count = counts[threadIdx.x] >= FrequentRows::FREQUENT ? counts[threadIdx.x] : 0;
    const auto [before, total] = block_prefix_sum(count ? 1 << 16 | count : 0, warp_sums);
    FrequentRows& found = p.found[blockIdx.x];
    if (threadIdx.x == 0) found.count = total >> 16, found.spare_rows = u16(total);
    if (!total) return;
    if (count) found.list[before >> 16] = {u32(row), first_spares[threadIdx.x] = u16(before), u16(count)};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const u32 owner = firsts[i * THREADS + threadIdx.x];
      const bool is_frequent = owner < THREADS && counts[owner] >= FrequentRows::FREQUENT;
      found.table[i * THREADS + threadIdx.x] =
          is_frequent ? FrequentRow{rows[owner], first_spares[owner], u16(counts[owner])} : FrequentRow{};
    }
  }
};

// Combines each frequent row of `out` with its spare rows. A block takes 32 columns at a time, and its warps share the
// rows.
template <class Spec> struct AddSpareRows {
  static constexpr int THREADS = 512, BLOCKS_PER_SM = 2, WARPS = THREADS / 32, UNROLL = 8;
  using T = typename Spec::T;
  using C = Compute<T>;
  using Fold = typename Spec::Fold;

  struct Params {
#include "kernels/scatter/frequent_rows.py:AddSpareRowsParams"
  };

  static DEV void run(const Params& p) {
    __shared__ C parts[WARPS][32];
    prefetch_params(p);
    u32 batch = blockIdx.x;
    const u32 first_piece = divide(batch, p.blocks), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const i64 columns = p.out.sizes[2];
    wait_for_previous_kernel();
    const FrequentRows& found = p.found[batch];
#pragma unroll 1
    for (u32 piece = first_piece; piece < found.count * u32(p.strips.size); piece += u32(p.blocks.size)) {
      u32 which = piece;
      const u32 column = divide(which, p.strips) * 32 + lane;
      const FrequentRow own = found.list[which];
      const C* spare =
          p.spare + (batch * FrequentRows::SAMPLES + own.first) * columns + least<i64>(column, columns - 1);
      C total = neutral<Fold, C>();
#pragma unroll UNROLL
      for (u32 row = warp; row < own.count; row += WARPS) total = Fold::combine(total, spare[row * columns]);
      parts[warp][lane] = total;
      __syncthreads();
      if (const u32 at[] = {batch, own.row, column}; warp == 0 && column < columns) {
        T& target = *p.out.template address<T>(at);
#pragma unroll
        for (int other = 1; other < WARPS; ++other) total = Fold::combine(total, parts[other][lane]);
        target = narrow<T>(Fold::combine(widen(target), total));
      }
      __syncthreads();
    }
  }
};
