// A team is the cluster of blocks that works on one long row; off Hopper it is a single block. Each warp owns
// a stretch of the row, and sweeps it as often as needed, from the cache. All sums are of integers, so no
// result depends on timing.
#pragma once
#include "device/folds.cuh"
#include "device/hopper.cuh"
#include "kernels/ranking/order.cuh"

template <int BLOCKS, int THREADS> struct Team {
  static constexpr int WARPS = THREADS / 32, BATCH = 8, DIGITS = 256, COPIES = 8;
  static constexpr u32 EVERY_BATCH = ~0u;

  struct Shared {
    u32 low[DIGITS][COPIES], high[DIGITS][COPIES];  // in halves, since only 32-bit atomics are fast here
    u64 posted[2][DIGITS];                          // for the other blocks to read, by turns
    u64 weights[DIGITS], of_warp[WARPS], wanted;
    u32 digit;
  };

  struct Totals {
    u64 before, all;  // the former leaves out the caller's own
  };

  Shared& shared;
  u32 first, end;  // this warp's stretch
  int turn = 0;

  static DEV int lane() { return threadIdx.x % 32; }
  static DEV int block() { return blockIdx.x % BLOCKS; }

  DEV Team(Shared& shared, u32 length) : shared(shared) {
    const u32 share = ceil_div<u32>(length, 32 * WARPS * BLOCKS) * 32;
    first = least((block() * WARPS + threadIdx.x / 32) * share, length), end = least(first + share, length);
    for (int i = threadIdx.x; i < DIGITS * COPIES; i += THREADS)
      shared.low[i / COPIES][i % COPIES] = shared.high[i / COPIES][i % COPIES] = 0;
    __syncthreads();
  }

  // No block may end while another still reads what it posted.
  DEV ~Team() { sync_cluster<BLOCKS>(); }

  template <class T> DEV void load_batch(const StridedRow<T>& row, u32 start, T (&batch)[BATCH]) const {
    if (row.step == 1 && start + 32 * BATCH <= end) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i) batch[i] = (row.first + start + lane())[32 * i];
    } else {
#pragma unroll
      for (int i = 0; i < BATCH; ++i) batch[i] = row[least(start + 32 * i + lane(), end - 1)];
    }
  }

  // Calls step(element, index, whether it exists) with the whole warp, in the row's order. Batches have a bit
  // each, modulo 32: it visits the chosen ones, and returns those in which the step gave true.
  template <class T, class Step> DEV u32 sweep(const StridedRow<T>& row, u32 chosen, Step step) const {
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

  // Of one value from each of this block's warps.
  template <class Fold> DEV Totals over_block(u64 own) {
    __syncthreads();
    if (lane() == 0) shared.of_warp[threadIdx.x / 32] = own;
    __syncthreads();
    const u64 other = lane() < WARPS ? shared.of_warp[lane()] : 0;
    return {across_lanes<Fold, 32>(lane() < threadIdx.x / 32 ? other : 0), across_lanes<Fold, 32>(other)};
  }

  // Of one value from each thread, by a fold whose identity is 0. `before` is of the earlier warps.
  template <class Fold> DEV Totals over_team(u64 own) {
    const Totals here = over_block<Fold>(across_lanes<Fold, 32>(own));
    if constexpr (BLOCKS == 1) {
      return here;
    } else {
      u64* posted = shared.posted[turn ^= 1];
      if (threadIdx.x == 0) *posted = here.all;
      sync_cluster<BLOCKS>();
      const u64 other = lane() < BLOCKS ? read_from_block(posted, lane()) : 0;
      return {Fold::combine(across_lanes<Fold, 32>(lane() < block() ? other : 0), here.before),
              across_lanes<Fold, 32>(other)};
    }
  }

  DEV void add_weight(int digit, u64 weight) {
    const u32 low = u32(weight), before = atomicAdd(&shared.low[digit][lane() % COPIES], low);
    if (const u32 high = u32(weight >> 32) + (before + low < low))
      atomicAdd(&shared.high[digit][lane() % COPIES], high);
  }

  // Leaves the team's weight for each digit in `weights`, and clears the histogram.
  DEV void collect_weights() {
    u64* posted = shared.posted[turn ^= 1] + threadIdx.x % DIGITS;
    u64 weight = 0;
    __syncthreads();
    if (threadIdx.x < DIGITS) {
#pragma unroll
      for (int i = 0; i < COPIES; ++i) {
        const int copy = (i + lane() / 4) % COPIES;
        weight += u64(shared.high[threadIdx.x][copy]) << 32 | shared.low[threadIdx.x][copy];
        shared.high[threadIdx.x][copy] = shared.low[threadIdx.x][copy] = 0;
      }
      *posted = weight;
    }
    if constexpr (BLOCKS > 1) {
      sync_cluster<BLOCKS>();
      weight = 0;
      if (threadIdx.x < DIGITS) {
#pragma unroll
        for (int other = 0; other < BLOCKS; ++other) weight += read_from_block(posted, other);
      }
    }
    if (threadIdx.x < DIGITS) shared.weights[threadIdx.x] = weight;
    __syncthreads();
  }

  // The first warp finds the digit at which the running weight reaches goal_of(all the weight).
  template <class GoalOf> DEV void choose_digit(GoalOf goal_of) {
    constexpr int EACH = DIGITS / 32;
    if (threadIdx.x < 32) {
      u64 weights[EACH], own = 0;
#pragma unroll
      for (int i = 0; i < EACH; ++i) own += weights[i] = shared.weights[lane() * EACH + i];
      const u64 through = warp_prefix_sum(own);
      u64 wanted = goal_of(shuffle(through, 31)) - (through - own);
#pragma unroll
      for (int i = 0; i < EACH; wanted -= weights[i++])
        if (wanted - 1 < weights[i]) shared.digit = lane() * EACH + i, shared.wanted = wanted;
    }
    __syncthreads();
  }

  template <class Key> struct Cut {
    Key key;
    u64 wanted;   // of the weight at that very key
    u32 batches;  // all that hold a key up to it
  };

  // Radix select: the least key such that it and those below it weigh at least goal_of(all the weight).
  template <class T, class KeyOf, class WeightOf, class GoalOf>
  DEV auto select(const StridedRow<T>& row, u32 batches, KeyOf key_of, WeightOf weight_of, GoalOf goal_of) {
    using Key = decltype(key_of(T{}));
    constexpr int TOP = 8 * sizeof(T) - 8;
    Cut<Key> cut = {0, 0, batches};
#pragma unroll 1
    for (int shift = TOP; shift >= 0; shift -= 8) {
      cut.batches = sweep(row, cut.batches, [&](T x, u32, bool exists) {
        const Key digits = (key_of(x) ^ cut.key) >> shift;
        if (exists && digits < DIGITS) add_weight(int(digits), weight_of(x));
        return digits < DIGITS || key_of(x) < cut.key;
      });
      collect_weights();
      choose_digit([&](u64 all) { return shift == TOP ? goal_of(all) : cut.wanted; });
      cut.key |= Key(shared.digit) << shift, cut.wanted = shared.wanted;
    }
    return cut;
  }
};
