// The first step of a top-k: one cluster finds the k items of each row, or of each segment of one, that sort first.
// It writes them unsorted, but equal keys stay in their order.
#pragma once
#include "kernels/ranking/cluster.cuh"

template <class Spec, int RANK, int BLOCKS, int THREADS_> struct RadixSelect {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1024 / THREADS;
  using T = typename Spec::T;
  using Keys = Order<T, Spec::DESCENDING>;

  struct Params {
#include "kernels/ranking/sort.py:RadixSelectParams"
  };

  static DEV void run(const Params& p) {
    __shared__ typename ClusterRow<BLOCKS, THREADS>::Shared shared;
    const u32 segments = u32(p.segments), segment = blockIdx.x / BLOCKS % segments, length = u32(p.x.sizes[RANK - 1]);
    const u32 start = length / segments * segment;
    ClusterRow<BLOCKS, THREADS> cluster(shared, segment + 1 < segments ? length / segments : length - start);
    StridedRow<T> row(p.x, blockIdx.x / BLOCKS / segments);
    row.first += start * row.step;
    wait_for_previous_kernel();
    const auto threshold = cluster.select(
        row, cluster.ALL_BATCHES, [](T x) { return Keys::key_of(x); }, [](T) { return 1ull; },
        [&](u64) { return u64(p.k); });

    u64 counts = 0;  // the number of keys equal to the threshold in the high half, and below it in the low half
    const u32 batches = cluster.for_each(row, threshold.batches, [&](T x, u32, bool in_bounds) {
      if (in_bounds && Keys::key_of(x) <= threshold.key) counts += Keys::key_of(x) < threshold.key ? 1 : 1ull << 32;
      return Keys::key_of(x) <= threshold.key;
    });
    const u64 earlier = cluster.template over_cluster<fold::Sum>(counts).before;

    // Items equal to the threshold fill the last slots, in row order, until all k are taken.
    u32 next_below = u32(earlier), next_tie = u32(p.k - threshold.remainder + (earlier >> 32));
    cluster.for_each(row, batches, [&](T x, u32 index, bool in_bounds) {
      const auto key = Keys::key_of(x);
      const u32 below = __ballot_sync(ALL_LANES, in_bounds && key < threshold.key);
      const u32 ties = __ballot_sync(ALL_LANES, in_bounds && key == threshold.key),
                earlier_lanes = (1u << cluster.lane()) - 1;
      const u32 slot =
          key < threshold.key ? next_below + __popc(below & earlier_lanes) : next_tie + __popc(ties & earlier_lanes);
      if (in_bounds && key <= threshold.key && slot < p.k)
        p.target[blockIdx.x / BLOCKS * p.k + slot] = {start + index, key};
      next_below += __popc(below), next_tie += __popc(ties);
      return true;
    });
  }
};
