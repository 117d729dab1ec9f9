// The blocks of keys that a work tile visits under a mask region. The scheduler's warp lists them for each tile.
#pragma once
#include "kernels/attention/attention.cuh"
#include "kernels/attention/block_mask.cuh"

// An entry stands for a group of 2^shift blocks. The shift is 0 unless the list would overflow.
struct BlockList {
  static constexpr int CAPACITY = 256, MAX_GROUPS = 1 << 15;

  int base, shift;        // group 0 starts at block `base`
  u16 entries[CAPACITY];  // twice the group's number, plus 1 if the mask may hide a part of it

  DEV int block_at(int step) const { return base + (entries[step >> shift] / 2 << shift) + (step & (1 << shift) - 1); }
  DEV bool is_partial(int step) const { return entries[step >> shift] & 1; }

  // Lists the blocks in [first, end) that are not empty, and returns their number. `classify(first, end)` bounds the
  // mask over a range of blocks. A whole warp must call this. Its lanes rule out 32 groups each, then take one each.
  template <class Classify> DEV int fill(int first, int end, Classify classify) {
    const int lane = threadIdx.x % 32, blocks = end - first;
#pragma unroll 1
    for (int log = 32 - __clz(blocks / MAX_GROUPS);; ++log) {
      const int groups = (blocks + (1 << log) - 1) >> log;
      auto classify_groups = [&](int group, int count) {
        return group < groups ? classify(first + (group << log), first + least((group + count) << log, blocks)) : 0;
      };
      int count = 0, last_group = 0;
#pragma unroll 1
      for (int from = 0; from < groups && count <= CAPACITY; from += 32 * 32) {
        u32 runs = groups <= 32 ? 1 : __ballot_sync(ALL_LANES, classify_groups(from + 32 * lane, 32) & MAY_SEE);
#pragma unroll 1
        for (; runs; runs &= runs - 1) {
          const int group = from + 32 * (__ffs(runs) - 1) + lane;
          const u32 kind = classify_groups(group, 1), listed = __ballot_sync(ALL_LANES, kind & MAY_SEE);
          const int slot = count + __popc(listed & (1u << lane) - 1);
          if (kind & MAY_SEE && slot < CAPACITY) entries[slot] = 2 * group + (kind & MAY_HIDE ? 1 : 0);
          if (listed) last_group = group - lane + 31 - __clz(listed);
          count += __popc(listed);
        }
      }
      if (lane == 0) base = first, shift = log;
      __syncwarp();
      if (count <= CAPACITY) return count ? ((count - 1) << log) + least(blocks - (last_group << log), 1 << log) : 0;
    }
  }
};

// Returns whether each row of a tile sees some key of its `steps` listed blocks. A whole warp must call this.
// Each row first tries the key at its own position. The warp searches for a row that fails, and all try what it finds.
template <class Spec, int KEYS>
DEV bool every_row_sees_a_key(const AttentionProblem<Spec>& p, const Sequence<Spec>& sequence, const QueryBox& box,
                              const BlockList& list, int steps) {
  auto sees = [&](int head, int query, int key) {
    if (key < sequence.first_key(p, query) || key >= sequence.end_key(query)) return false;
    ScorePoint<Spec> at(p, {box.batch, head, query, key});
    return Spec::mask(at);
  };
  const int lane = threadIdx.x % 32, heads = box.last_head - box.first_head + 1;
  const int rows = heads * (box.last_query - box.first_query + 1);
#pragma unroll 1
  for (int first_row = 0; first_row < rows; first_row += 32) {
    const u32 row = least(first_row + lane, rows - 1);
    const int head = box.first_head + row % heads, query = box.first_query + row / heads;
    bool has_key = false;
#pragma unroll 1
    for (int key = sequence.prefix() + query;;) {
      has_key |= sees(head, query, key);
      const int seeker = __ffs(__ballot_sync(ALL_LANES, !has_key)) - 1;
      if (seeker < 0) break;
      const int its_head = shuffle(head, seeker), its_query = shuffle(query, seeker);
      u32 found = 0;
#pragma unroll 1
      for (int i = 0; !found; ++i) {
        constexpr int ROUNDS = ceil_div(KEYS, 32);
        if (i == steps * ROUNDS) return false;
        key = list.block_at(i / ROUNDS) * KEYS + i % ROUNDS * 32;
        found = __ballot_sync(ALL_LANES, sees(its_head, its_query, key + lane));
      }
      key += __ffs(found) - 1;
    }
  }
  return true;
}
