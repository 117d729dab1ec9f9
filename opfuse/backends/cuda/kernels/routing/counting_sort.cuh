// kernel.counting_sort. Both kernels find each id's place by counting the ids before it, so they use no atomics.
#pragma once
#include "device/point.cuh"

template <class Id, class Position> struct CountingSortParams {
#include "kernels/routing/family.py:CountingSortParams"

  DEV Id id(int index) const { return *ids.address<Id>({index}); }
  DEV void set_offset(int group, int count) const { *offsets.address<int>({group}) = count; }

  DEV void place(int index, Id id, int position) const {
    *values.address<Id>({position}) = id;
    *order.address<Position>({position}) = index;
    *inverse.address<Position>({index}) = position;
  }
};

// One block sorts up to MOST ids. A thread compares its id, or the number of its group, with every id.
template <class Id, class Position, int THREADS_, int MOST> struct SortInBlock {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1;
  using Params = CountingSortParams<Id, Position>;
  using Key = Either<sizeof(Id) == 8, i64, i32>;

  static constexpr int RUN = 8;
  struct alignas(16) Run {
    Key at[RUN];
  };

  template <class Test> static DEV int count_in(const Run* runs, int first, int end, Test test) {
    int counts[2] = {};
#pragma unroll 2
    for (int i = first; i < end; ++i) {
      const Run run = runs[i];
#pragma unroll
      for (int j = 0; j < RUN; ++j) counts[j % 2] += test(run.at[j]);
    }
    return counts[0] + counts[1];
  }

  static DEV void sort(const Params& p) {
    constexpr Key GREATEST = Key(~Bits<Key>(0) >> 1);  // which is before nothing
    __shared__ Run runs[MOST / RUN];
    const int count = int(p.count), padded = ceil_div(count, 32) * 32, lane = threadIdx.x % 32;
    for (int i = threadIdx.x; i < padded; i += THREADS) runs[i / RUN].at[i % RUN] = i < count ? p.id(i) : GREATEST;
    __syncthreads();
    for (int task = threadIdx.x; task - lane <= padded + int(p.groups); task += THREADS) {
      const bool is_id = task < padded;
      const Key own = is_id ? runs[task / RUN].at[task % RUN] : task - padded;
      const int tied = is_id ? (task - lane) / RUN : 0;  // the runs in which an equal id comes first
      const int before = count_in(runs, 0, tied, [&](Key id) { return id <= own; }) +
                         count_in(runs, tied, ceil_div(count, RUN), [&](Key id) { return id < own; }) +
                         __popc(__match_any_sync(ALL_LANES, own) & (1u << lane) - 1);
      if (task < count) p.place(task, Id(own), before);
      else if (!is_id && own <= p.groups) p.set_offset(int(own), before);
    }
  }

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    sort(p);
  }
};

// What is left of a sort that is skipped: the order in which the ids already stand.
template <class Id, class Position, int THREADS_> struct KeepOrder {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1;
  using Params = CountingSortParams<Id, Position>;

  static DEV void sort(const Params& p) {
    for (int i = threadIdx.x; i < p.count; i += THREADS)
      *p.order.template address<Position>({i}) = *p.inverse.template address<Position>({i}) = i;
  }

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    sort(p);
  }
};

// A block for each group reads all the ids, with a run of them to each warp. Two more blocks take the ids that are out
// of range, one value after another: those from `groups` up, and those from -1 down.
template <class Id, class Position> struct SortByGroup {
  static constexpr int WARPS = 32, THREADS = 32 * WARPS, BLOCKS_PER_SM = 1;
  using Params = CountingSortParams<Id, Position>;

  struct Tally {
    int less, equal;
    i64 next;  // the nearest id beyond, in the block's direction; the value itself if there is none
  };

  static DEV i64 nearer(i64 value, i64 a, i64 b) { return a == value ? b : b == value ? a : value < 0 ? greatest(a, b) : least(a, b); }

  static DEV Tally across_warp(Tally own, i64 value) {
#pragma unroll
    for (int mask = 16; mask; mask /= 2) own.next = nearer(value, own.next, shuffle_xor(own.next, mask));
    return {__reduce_add_sync(ALL_LANES, own.less), __reduce_add_sync(ALL_LANES, own.equal), own.next};
  }

  template <bool OUT_OF_RANGE> static DEV i64 place_all(const Params& p, i64 value, Tally (&of_warps)[WARPS]) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, run = ceil_div(int(p.count), THREADS) * 32;
    const int first = least(warp * run, int(p.count)), end = least(first + run, int(p.count));
    Tally own = {0, 0, value};
#pragma unroll 8
    for (int i = first + lane; i < end; i += 32) {
      const i64 id = p.id(i);
      own.less += id < value, own.equal += id == value;
      if (OUT_OF_RANGE && (value < 0 ? id < value : id > value)) own.next = nearer(value, own.next, id);
    }
    own = across_warp(own, value);
    if (lane == 0) of_warps[warp] = own;
    __syncthreads();
    const Tally all = across_warp(of_warps[lane], value);
    int position = all.less + __reduce_add_sync(ALL_LANES, lane < warp ? of_warps[lane].equal : 0);
    if (threadIdx.x == 0 && u64(value) <= u64(p.groups)) p.set_offset(int(value), all.less);
#pragma unroll 4
    for (int i = first; own.equal && i < end; i += 32) {
      const bool is_own = i + lane < end && p.id(i + lane) == value;
      const u32 owners = __ballot_sync(ALL_LANES, is_own);
      if (is_own) p.place(i + lane, Id(value), position + __popc(owners & (1u << lane) - 1));
      position += __popc(owners);
    }
    return all.next;
  }

  static DEV void run(const Params& p) {
    __shared__ Tally of_warps[WARPS];
    wait_for_previous_kernel();
    if (blockIdx.x < p.groups) return void(place_all<false>(p, blockIdx.x, of_warps));
    for (i64 value = blockIdx.x == p.groups ? p.groups : -1;;) {
      const i64 next = place_all<true>(p, value, of_warps);
      if (next == value) return;
      value = next;
      __syncthreads();
    }
  }
};
