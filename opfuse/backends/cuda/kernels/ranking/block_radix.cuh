// Radix sort within one block, by digits of 8 bits.
#pragma once
#include "kernels/ranking/rows.cuh"

constexpr int DIGITS = 256;

// Returns the sum of `own` over the earlier threads of each group of DIGITS threads. The whole block must call it.
template <int THREADS> DEV u32 sum_of_earlier_digits(u32 own) {
  __shared__ u32 warp_sums[THREADS / 32];
  const u32 warp = threadIdx.x / 32, through = warp_prefix_sum(own), other = warp / 8 * 8 + threadIdx.x % 32;
  if (threadIdx.x % 32 == 31) warp_sums[warp] = through;
  __syncthreads();
  return through - own + __reduce_add_sync(ALL_LANES, other < warp ? warp_sums[other] : 0);
}

// One stable pass over a tile, which is in registers. Each warp ranks its own run of the tile, 32 items at a time.
template <int THREADS, int PER_THREAD> struct DigitRanks {
  static constexpr int WARPS = THREADS / 32;
  using Counts = u16[WARPS][DIGITS];

  Counts& counts;  // of each digit in each warp; later, the slot of the first of them
  u32 pass;
  u32 ranks[PER_THREAD];  // of each item, among those of the warp with its digit

  // Returns where in the tile this thread's item i is.
  static DEV u32 position(int i) { return (threadIdx.x / 32 * PER_THREAD + i) * 32 + threadIdx.x % 32; }
  template <class Item> DEV u32 digit_of(const Item& item) const { return u32(item.key >> 8 * pass) % DIGITS; }

  // Returns the lanes that have the same digit as this one.
  static DEV u32 peers_of(u32 digit) {
    u32 peers = ALL_LANES;
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) {
      const bool is_set = digit >> bit & 1;
      const u32 set = __ballot_sync(ALL_LANES, is_set);
      peers &= is_set ? set : ~set;
    }
    return peers;
  }

  // Ranks the items. Thread d, below DIGITS, gets the number of items in the tile with the digit d.
  template <class Item> DEV u32 count(const Item (&items)[PER_THREAD]) {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < DIGITS; first += 32) counts[warp][first + lane] = 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const u32 peers = peers_of(digit_of(items[i]));
      u16& count = counts[warp][digit_of(items[i])];
      __syncwarp();
      ranks[i] = count + __popc(peers & (1u << lane) - 1);
      __syncwarp();
      if (peers >> lane == 1) count = ranks[i] + 1;
    }
    __syncthreads();
    u32 total = 0;
    if (threadIdx.x < DIGITS) {
#pragma unroll
      for (int other = 0; other < WARPS; ++other) total += counts[other][threadIdx.x];
    }
    return total;
  }

  // Stores the items in order, given what `count` returned. Thread d gets the slot of the first with the digit d.
  template <class Item> DEV u32 scatter(const Item (&items)[PER_THREAD], u32 total, Item* sorted) const {
    const u32 first_slot = sum_of_earlier_digits<THREADS>(total);
    if (threadIdx.x < DIGITS) {
      u32 slot = first_slot;
#pragma unroll
      for (int other = 0; other < WARPS; ++other) {
        const u32 own = counts[other][threadIdx.x];
        counts[other][threadIdx.x] = slot, slot += own;
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) sorted[counts[threadIdx.x / 32][digit_of(items[i])] + ranks[i]] = items[i];
    return first_slot;
  }
};

// kernel.sort of rows that fit in a block. It skips the digits in which all of a row's keys agree.
template <class Spec, int RANK, int THREADS_, int PER_THREAD> struct BlockRadixSort {
  using Item = typename SortRows<Spec, RANK>::Item;
  using Ranks = DigitRanks<THREADS_, PER_THREAD>;
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1024 / THREADS,
                       SHARED_BYTES = THREADS * PER_THREAD * sizeof(Item);

  struct Params {
#include "kernels/ranking/sort.py:BlockSortParams"
  };

  static DEV void run(const Params& p) {
    extern __shared__ __align__(16) u8 dynamic_shared[];
    __shared__ typename Ranks::Counts counts;
    Item* sorted = reinterpret_cast<Item*>(dynamic_shared);
    const u32 length = u32(p.rows.length);
    const auto reader = p.rows.reader(p.source, blockIdx.x);
    Item items[PER_THREAD], first[1];
    wait_for_previous_kernel();
    reader.read(items, length, [](int i) { return Ranks::position(i); });
    reader.read(first, length, [](int) { return 0u; });
    decltype(Item::key) differences = 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) differences |= Ranks::position(i) < length ? items[i].key ^ first->key : 0;

#pragma unroll 1
    for (u32 pass = 0; pass < sizeof(typename Spec::T); ++pass) {
      if (!__syncthreads_or(u8(differences >> 8 * pass))) continue;
      Ranks ranks{counts, pass};
      ranks.scatter(items, ranks.count(items), sorted);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i) items[i] = sorted[Ranks::position(i)];
    }
    const auto writer = p.rows.writer(blockIdx.x);
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) writer.write(Ranks::position(i), items[i]);
  }
};
