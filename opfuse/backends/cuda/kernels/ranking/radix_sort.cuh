// kernel.sort of long rows: a least-significant-digit radix sort in the manner of Onesweep (Adinets and Merrill, 2022).
// RadixHistogram counts every digit in one reading. Each RadixPass then moves the items once, stably, by one digit.
#pragma once
#include "kernels/ranking/block_radix.cuh"

template <class Spec, int RANK> struct RadixParams {
  using Item = typename SortRows<Spec, RANK>::Item;
  static constexpr int PASSES = sizeof(typename Spec::T);
#include "kernels/ranking/radix_sort.py:RadixParams"

  DEV u32* counts_of(u32 row, u32 part) const { return counts + (i64(row) * parts + part) * PASSES * DIGITS; }
};

// Each block counts the digits in one part of a row. The last to finish turns the counts into each digit's first
// position, and notes which passes would move anything. The blocks also clear the passes' tile statuses.
template <class Spec, int RANK> struct RadixHistogram {
  using Params = RadixParams<Spec, RANK>;
  static constexpr int THREADS = 1024, BLOCKS_PER_SM = 1, PER_THREAD = 8, PASSES = Params::PASSES;
  static constexpr int BINS = PASSES * DIGITS;

  static DEV void run(const Params& p) {
    __shared__ u32 counts[BINS], needed;
    __shared__ bool is_last;
    const u32 row = blockIdx.x / u32(p.parts), part = blockIdx.x % u32(p.parts), length = u32(p.rows.length);
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) counts[bin] = 0;
    if (threadIdx.x == 0) needed = 0;
    __syncthreads();
    wait_for_previous_kernel();

    const i64 cleared = p.rows.count * p.tiles * (BINS / 4);
    for (i64 i = i64(blockIdx.x) * THREADS + threadIdx.x; i < cleared; i += i64(gridDim.x) * THREADS)
      store_whole(p.statuses + 4 * i, Vector<u32, 4>{});
    const auto reader = p.rows.reader(p.source, row);
    for (u32 start = part * PER_THREAD * THREADS; start < length; start += u32(p.parts) * PER_THREAD * THREADS) {
      typename Params::Item items[PER_THREAD];
      const auto position = [&](int i) { return start + i * THREADS + threadIdx.x; };
      reader.read(items, length, position);
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i)
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass)
          if (position(i) < length) atomicAdd(&counts[pass * DIGITS + u8(items[i].key >> 8 * pass)], 1u);
    }
    __syncthreads();

    if (p.parts > 1) {
      for (int bin = threadIdx.x; bin < BINS; bin += THREADS) p.counts_of(row, part)[bin] = counts[bin];
      __syncthreads();
      if (threadIdx.x == 0) is_last = count_arrival(p.arrivals + row, u32(p.parts));
      __syncthreads();
      if (!is_last) return;
    }
    for (int bin = threadIdx.x; bin < ceil_div(BINS, THREADS) * THREADS; bin += THREADS) {
      u32 count = bin < BINS && p.parts == 1 ? counts[bin] : 0;
      if (bin < BINS && p.parts > 1) {
#pragma unroll 16
        for (u32 other = 0; other < u32(p.parts); ++other) count += __ldcg(p.counts_of(row, other) + bin);
      }
      if (count != 0 && count != length) atomicOr(&needed, 1u << bin / DIGITS);
      const u32 start = sum_of_earlier_digits<THREADS>(count);
      if (bin < BINS) p.counts_of(row, 0)[bin] = start;
      __syncthreads();
    }
    if (threadIdx.x == 0) p.needed[row] = needed ? needed : 1;  // one pass must write the results
  }
};

// Each block sorts one tile by the digit in shared memory, and learns where each digit's run goes by a decoupled
// look-back, with a thread for each digit. Blocks start in order, so a tile's predecessors are already running.
template <class Spec, int RANK, int THREADS_, int PER_THREAD, int RESIDENT> struct RadixPass {
  using Params = RadixParams<Spec, RANK>;
  using Item = typename Params::Item;
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = RESIDENT, TILE = THREADS * PER_THREAD;
  using Ranks = DigitRanks<THREADS, PER_THREAD>;
  static constexpr int SHARED_BYTES = TILE * sizeof(Item);
  // A tile status is 0 at first, then 1 + the tile's count, and then PREFIX + the position after its last such item.
  static constexpr u32 PREFIX = 1u << 31;

  // Returns the position after the earlier tiles' items with this digit. It reads several statuses at a time.
  static DEV u32 look_back(const u32* own_status, u32 tile) {
    constexpr u32 BATCH = 4;
    for (u32 total = 0, distance = 1;;) {
      u32 statuses[BATCH];
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) statuses[i] = load_relaxed(own_status - i64(least(distance + i, tile)) * DIGITS);
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) {
        if (statuses[i] >= PREFIX) return total + statuses[i] - PREFIX;
        if (statuses[i] == 0) break;
        total += statuses[i] - 1, ++distance;
      }
    }
  }

  static DEV void run(const Params& p) {
    extern __shared__ __align__(16) u8 dynamic_shared[];
    __shared__ typename Ranks::Counts warp_counts;
    __shared__ u32 displacements[DIGITS];  // from a slot to its position in the row
    Item* sorted = reinterpret_cast<Item*>(dynamic_shared);
    const u32 row = blockIdx.x / u32(p.tiles), tile = blockIdx.x % u32(p.tiles), length = u32(p.rows.length);
    const u32 pass = u32(p.digit);
    wait_for_previous_kernel();
    const u32 needed = p.needed[row], earlier_passes = __popc(needed & (1u << pass) - 1);
    if (!(needed >> pass & 1)) return;

    Item items[PER_THREAD];
    p.rows.reader(earlier_passes ? p.buffers[(earlier_passes - 1) % 2] : p.source, row).read(items, length, [&](int i) {
      return tile * TILE + Ranks::position(i);
    });
    Ranks ranks{warp_counts, pass};
    const u32 count = ranks.count(items), digit = threadIdx.x;

    // Only the last tile has padding, and no tile reads its status.
    u32* status = p.statuses + (i64(pass) * gridDim.x + blockIdx.x) * DIGITS + digit;
    u32 position = 0;
    if (digit < DIGITS) {
      if (tile == 0) position = p.counts_of(row, 0)[pass * DIGITS + digit];
      store_relaxed(status, tile ? 1 + count : PREFIX + position + count);
    }
    const u32 first_slot = ranks.scatter(items, count, sorted);
    if (digit < DIGITS) {
      if (tile) store_relaxed(status, PREFIX + (position = look_back(status, tile)) + count);
      displacements[digit] = position - first_slot;
    }
    __syncthreads();

    const auto scatter = [&](auto write) {
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i) {
        const u32 slot = i * THREADS + threadIdx.x;
        const Item item = sorted[slot];
        if (slot < length - tile * TILE) write(displacements[ranks.digit_of(item)] + slot, item);
      }
    };
    if (needed >> pass == 1) {
      const auto writer = p.rows.writer(row);
      scatter([&](u32 position, Item item) { writer.write(position, item); });
    } else {
      Item* target = p.buffers[earlier_passes % 2] + i64(row) * length;
      scatter([&](u32 position, Item item) { store_whole(target + position, item); });
    }
  }
};
