// The first step of a top-k: a team finds the k items of its row that sort first, and leaves them unsorted.
#pragma once
#include "kernels/ranking/cluster.cuh"

template <class Spec, int RANK, int BLOCKS, int THREADS_> struct SelectFirst {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1024 / THREADS;
  using T = typename Spec::T;
  using Keys = Order<T, Spec::DESCENDING>;

  struct Params {
    Operand<RANK> x;
    typename Keys::Item* target;  // [rows, k]
    i64 k;
  };

  static DEV void run(const Params& p) {
    __shared__ typename Team<BLOCKS, THREADS>::Shared shared;
    Team<BLOCKS, THREADS> team(shared, u32(p.x.sizes[RANK - 1]));
    const StridedRow<T> row(p.x, blockIdx.x / BLOCKS);
    wait_for_previous_kernel();
    const auto cut = team.select(
        row, team.EVERY_BATCH, [](T x) { return Keys::key_of(x); }, [](T) { return 1ull; },
        [&](u64) { return u64(p.k); });

    u64 counts = 0;  // of the keys at the cut, above the count of those below it
    const u32 batches = team.sweep(row, cut.batches, [&](T x, u32, bool exists) {
      if (exists && Keys::key_of(x) <= cut.key) counts += Keys::key_of(x) < cut.key ? 1 : 1ull << 32;
      return Keys::key_of(x) <= cut.key;
    });
    const u64 earlier = team.template over_team<fold::Sum>(counts).before;

    // Ties take the last places, in the row's order, until there are none.
    u32 next_below = u32(earlier), next_tie = u32(p.k - cut.wanted + (earlier >> 32));
    team.sweep(row, batches, [&](T x, u32 index, bool exists) {
      const auto key = Keys::key_of(x);
      const u32 below = __ballot_sync(ALL_LANES, exists && key < cut.key);
      const u32 ties = __ballot_sync(ALL_LANES, exists && key == cut.key), earlier_lanes = (1u << team.lane()) - 1;
      const u32 place =
          key < cut.key ? next_below + __popc(below & earlier_lanes) : next_tie + __popc(ties & earlier_lanes);
      if (exists && key <= cut.key && place < p.k) p.target[blockIdx.x / BLOCKS * p.k + place] = {index, key};
      next_below += __popc(below), next_tie += __popc(ties);
      return true;
    });
  }
};
