// A block's stable counting sort by one digit, of any number of items.
#pragma once
#include "device/threads.cuh"

struct PrefixSum {
  u32 before, total;
};

// Sums `own` over the earlier threads, and over all. The block must pass a barrier before it uses `warp_sums` again.
template <int WARPS> DEV PrefixSum block_prefix_sum(u32 own, u32 (&warp_sums)[WARPS]) {
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, through = warp_prefix_sum(own);
  if (lane == 31) warp_sums[warp] = through;
  __syncthreads();
  const u32 other = lane < WARPS ? warp_sums[lane] : 0;
  return {through - own + __reduce_add_sync(ALL_LANES, lane < warp ? other : 0), __reduce_add_sync(ALL_LANES, other)};
}

// Each warp has a run of the items. It counts their digits and, after the scan, asks for their places in order.
template <int THREADS, int BITS> struct alignas(16) CountingSort {
  static constexpr int WARPS = THREADS / 32, DIGITS = 1 << BITS, EACH = DIGITS / THREADS;
  using Counts = Vector<u32, EACH>;

  u32 counts[WARPS][DIGITS];  // after the scan, the place of the warp's next item with that digit
  u32 warp_sums[WARPS];

  DEV void clear() {
#pragma unroll
    for (int i = 0; i < DIGITS / 128; ++i)
      reinterpret_cast<Vector<u32, 4>*>(counts[threadIdx.x / 32])[32 * i + threadIdx.x % 32] = {};
    __syncwarp();
  }

  DEV void count(u32 digit, u32 items = 1) { atomicAdd(&counts[threadIdx.x / 32][digit], items); }

  // The same for a whole warp. Atomics on one address are serialised, so the lanes with the first one's digit count as
  // one.
  DEV void count_in_warp(u32 digit, bool exists) {
    const bool is_alike = digit == shuffle(digit, 0);
    const u32 alike = __popc(__ballot_sync(ALL_LANES, exists && is_alike));
    if (threadIdx.x % 32 == 0 || (exists && !is_alike)) count(digit, is_alike ? alike : 1);
  }

  // Returns where a digit's items end, once all have their places and the block has passed a barrier.
  DEV u32 end_of(u32 digit) const { return counts[WARPS - 1][digit]; }

  // Leaves `gap` free places after each digit's items, and calls visit(digit, place) with the end of those items.
  template <class Visit> DEV void scan(u32 gap, Visit visit) {
    __syncthreads();
    Counts own[WARPS];
    u32 total = EACH * gap;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      own[warp] = reinterpret_cast<const Counts*>(counts[warp])[threadIdx.x];
#pragma unroll
      for (int i = 0; i < EACH; ++i) total += own[warp].at[i];
    }
    u32 place = block_prefix_sum(total, warp_sums).before;
#pragma unroll
    for (int i = 0; i < EACH; ++i, place += gap) {
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) {
        const u32 count = own[warp].at[i];
        own[warp].at[i] = place, place += count;
      }
      visit(threadIdx.x * EACH + i, place);
    }
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) reinterpret_cast<Counts*>(counts[warp])[threadIdx.x] = own[warp];
    __syncthreads();
  }

  // Returns the lanes whose items exist and have this one's digit.
  static DEV u32 peers_of(u32 digit, bool exists) {
    u32 peers = __ballot_sync(ALL_LANES, exists);
#pragma unroll
    for (int bit = 0; bit < BITS; ++bit) {
      const bool is_set = digit >> bit & 1;
      const u32 set = __ballot_sync(ALL_LANES, is_set);
      peers &= is_set ? set : ~set;
    }
    return exists ? peers : 0;
  }

  // Returns the place of each lane's item. The whole warp must call it.
  DEV u32 place(u32 digit, bool exists) {
    const u32 lane = threadIdx.x % 32, peers = peers_of(digit, exists);
    u32& next = counts[threadIdx.x / 32][digit];
    const u32 place = next + __popc(peers & (1u << lane) - 1);
    __syncwarp();
    if (peers >> lane == 1) next = place + 1;
    __syncwarp();
    return place;
  }
};
