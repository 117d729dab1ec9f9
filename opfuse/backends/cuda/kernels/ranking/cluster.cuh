// Reductions and radix select over one long row, by a thread block cluster (one block before Hopper). Each warp owns a
// contiguous segment of the row, and rereads it from the cache on each pass. All sums are of integers, so the results
// are deterministic.
#pragma once
#include "device/folds.cuh"
#include "device/hopper.cuh"
#include "kernels/ranking/order.cuh"

template <int BLOCKS, int THREADS> struct ClusterRow {
  static constexpr int WARPS = THREADS / 32, BATCH = 8, DIGITS = 256, COPIES = 8;
  static constexpr u32 ALL_BATCHES = ~0u;

  struct Shared {
    u32 low[DIGITS][COPIES], high[DIGITS][COPIES];  // a 64-bit histogram, in halves: only 32-bit atomics are fast
    u64 exchange[2][DIGITS];                        // read by the other blocks; double-buffered
    u64 weights[DIGITS], warp_values[WARPS], remainder;
    u32 digit;
  };

  struct Totals {
    u64 before, all;  // the exclusive prefix, and the total
  };

  Shared& shared;
  u32 first, end;  // this warp's segment of the row
  int buffer = 0;

  static DEV int lane() { return threadIdx.x % 32; }
  static DEV int block() { return blockIdx.x % BLOCKS; }

  DEV ClusterRow(Shared& shared, u32 length) : shared(shared) {
    const u32 segment = ceil_div<u32>(length, 32 * WARPS * BLOCKS) * 32;
    first = least((block() * WARPS + threadIdx.x / 32) * segment, length), end = least(first + segment, length);
    for (int i = threadIdx.x; i < DIGITS * COPIES; i += THREADS)
      shared.low[i / COPIES][i % COPIES] = shared.high[i / COPIES][i % COPIES] = 0;
    __syncthreads();
  }

  // Keeps every block alive until the others have finished reading its shared memory.
  DEV ~ClusterRow() { sync_cluster<BLOCKS>(); }

  template <class T> DEV void load_batch(const StridedRow<T>& row, u32 start, T (&batch)[BATCH]) const {
    if (row.step == 1 && start + 32 * BATCH <= end) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i) batch[i] = (row.first + start + lane())[32 * i];
    } else {
#pragma unroll
      for (int i = 0; i < BATCH; ++i) batch[i] = row[least(start + 32 * i + lane(), end - 1)];
    }
  }

  // Calls step(element, index, in_bounds) on the warp's segment, in order, with all lanes active. `chosen` is a mask of
  // the batches to visit, with batch i at bit i % 32. Returns the mask of those in which a step returned true.
  template <class T, class Step> DEV u32 for_each(const StridedRow<T>& row, u32 chosen, Step step) const {
    u32 marked = 0;
    for (u32 start = first, bit = 1; start < end; start += 32 * BATCH, bit = bit << 1 | bit >> 31) {
      if (!(chosen & bit)) continue;
      T batch[BATCH];
      load_batch(row, start, batch);
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (step(batch[i], start + 32 * i + lane(), start + 32 * i + lane() < end)) marked |= bit;
    }
    return __reduce_or_sync(ALL_LANES, marked);
  }

  // Folds one value from each warp of this block.
  template <class Fold> DEV Totals over_block(u64 own) {
    __syncthreads();
    if (lane() == 0) shared.warp_values[threadIdx.x / 32] = own;
    __syncthreads();
    const u64 other = lane() < WARPS ? shared.warp_values[lane()] : 0;
    return {across_lanes<Fold, 32>(lane() < threadIdx.x / 32 ? other : 0), across_lanes<Fold, 32>(other)};
  }

  // Folds one value from each thread of the cluster. The identity must be 0. `before` covers the earlier warps.
  template <class Fold> DEV Totals over_cluster(u64 own) {
    const Totals here = over_block<Fold>(across_lanes<Fold, 32>(own));
    if constexpr (BLOCKS == 1) {
      return here;
    } else {
      u64* exchange = shared.exchange[buffer ^= 1];
      if (threadIdx.x == 0) *exchange = here.all;
      sync_cluster<BLOCKS>();
      const u64 other = lane() < BLOCKS ? read_from_block(exchange, lane()) : 0;
      return {Fold::combine(across_lanes<Fold, 32>(lane() < block() ? other : 0), here.before),
              across_lanes<Fold, 32>(other)};
    }
  }

  DEV void add_weight(int digit, u64 weight) {
    const u32 low = u32(weight), before = atomicAdd(&shared.low[digit][lane() % COPIES], low);
    if (const u32 high = u32(weight >> 32) + (before + low < low))
      atomicAdd(&shared.high[digit][lane() % COPIES], high);
  }

  // Sums the histograms of all blocks into `weights`, and clears this block's.
  DEV void collect_weights() {
    u64* exchange = shared.exchange[buffer ^= 1] + threadIdx.x % DIGITS;
    u64 weight = 0;
    __syncthreads();
    if (threadIdx.x < DIGITS) {
#pragma unroll
      for (int i = 0; i < COPIES; ++i) {
        const int copy = (i + lane() / 4) % COPIES;
        weight += u64(shared.high[threadIdx.x][copy]) << 32 | shared.low[threadIdx.x][copy];
        shared.high[threadIdx.x][copy] = shared.low[threadIdx.x][copy] = 0;
      }
      *exchange = weight;
    }
    if constexpr (BLOCKS > 1) {
      sync_cluster<BLOCKS>();
      weight = 0;
      if (threadIdx.x < DIGITS) {
#pragma unroll
        for (int other = 0; other < BLOCKS; ++other) weight += read_from_block(exchange, other);
      }
    }
    if (threadIdx.x < DIGITS) shared.weights[threadIdx.x] = weight;
    __syncthreads();
  }

  // Sets `digit` to the first digit at which the cumulative weight reaches target_of(total weight), and `remainder` to
  // the part of that target which the smaller digits do not cover.
  template <class TargetOf> DEV void choose_digit(TargetOf target_of) {
    constexpr int PER_THREAD = DIGITS / 32;
    if (threadIdx.x < 32) {
      u64 weights[PER_THREAD], own = 0;
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i) own += weights[i] = shared.weights[lane() * PER_THREAD + i];
      const u64 inclusive = warp_prefix_sum(own);
      u64 remainder = target_of(shuffle(inclusive, 31)) - (inclusive - own);
#pragma unroll
      for (int i = 0; i < PER_THREAD; remainder -= weights[i++])
        if (remainder - 1 < weights[i]) shared.digit = lane() * PER_THREAD + i, shared.remainder = remainder;
    }
    __syncthreads();
  }

  template <class Key> struct Threshold {
    Key key;
    u64 remainder;  // the part of the target that the smaller keys do not cover
    u32 batches;    // a mask that includes every batch with a key up to this one
  };

  // Returns the smallest key at which the cumulative weight reaches target_of(total weight). This is a radix select,
  // with one pass for each byte of the key, from the most significant.
  template <class T, class KeyOf, class WeightOf, class TargetOf>
  DEV auto select(const StridedRow<T>& row, u32 batches, KeyOf key_of, WeightOf weight_of, TargetOf target_of) {
    using Key = decltype(key_of(T{}));
    constexpr int TOP = 8 * sizeof(T) - 8;
    Threshold<Key> threshold = {0, 0, batches};
#pragma unroll 1
    for (int shift = TOP; shift >= 0; shift -= 8) {
      threshold.batches = for_each(row, threshold.batches, [&](T x, u32, bool in_bounds) {
        const Key digits = (key_of(x) ^ threshold.key) >> shift;
        if (in_bounds && digits < DIGITS) add_weight(int(digits), weight_of(x));
        return digits < DIGITS || key_of(x) < threshold.key;
      });
      collect_weights();
      choose_digit([&](u64 all) { return shift == TOP ? target_of(all) : threshold.remainder; });
      threshold.key |= Key(shared.digit) << shift, threshold.remainder = shared.remainder;
    }
    return threshold;
  }
};
