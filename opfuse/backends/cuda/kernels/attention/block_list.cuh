// The blocks of keys that a work tile visits under a mask region. The scheduler's warp lists them for each tile.
#pragma once
#include "kernels/attention/attention.cuh"
#include "kernels/attention/block_mask.cuh"

// The Spec of a kernel that has little shared memory to spare.
template <class Spec> struct WithShortLists : Spec {};
template <class Spec> constexpr bool HAS_SHORT_LISTS = false;
template <class Spec> constexpr bool HAS_SHORT_LISTS<WithShortLists<Spec>> = true;

// An entry stands for a group of 2^shift blocks. The shift is 0 unless the list would overflow.
template <class Spec> struct BlockList {
  static constexpr int CAPACITY = HAS_SHORT_LISTS<Spec> ? 64 : 256, MAX_GROUPS = 1 << 15;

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

// A table that was made from a bias, and not from a mask, calls a cell empty if all of its bias is below this.
constexpr f32 NEGLIGIBLE = -1e38f;

// Returns whether each row of a tile sees some key of its `steps` listed blocks. A whole warp must call this.
// Each row first tries the key at its own position. The warp searches for a row that fails, and all try what it finds.
template <class Spec, int KEYS>
DEV bool every_row_sees_a_key(const AttentionProblem<Spec>& p, const Sequence<Spec>& sequence, const QueryBox& box,
                              const BlockList<Spec>& list, int steps) {
  auto sees = [&](int head, int query, int key) {
    const int end = Spec::TREE ? sequence.prefix() : sequence.end_key(query);
    if (key < sequence.first_key(p, query) || key >= end) return false;
    ScorePoint<Spec> at(p, {box.batch, head, sequence.query_origin() + query, sequence.key_origin() + key});
    return Spec::MASK ? Spec::mask(at) : Spec::score(at, Compute<typename Spec::T>(0)) > NEGLIGIBLE / 10;
  };
  const int lane = threadIdx.x % 32, heads = box.last_head - box.first_head + 1;
  if constexpr (Spec::MASK) {  // a full block will do, if `causal` and the window leave every row its first key
    const int first = sequence.first_key(p, box.last_query), end = sequence.end_key(box.first_query);
    const int step = steps / 2 + lane - 16, key = u32(step) < steps ? list.block_at(step) * KEYS : -1;
    if (__any_sync(ALL_LANES, key >= first && key < end && !list.is_partial(step))) return true;
  }
  const int rows = heads * (box.last_query - box.first_query + 1);
#pragma unroll 1
  for (int first_row = 0; first_row < rows; first_row += 32) {
    const u32 row = least(first_row + lane, rows - 1);
    const int head = box.first_head + row % heads, query = box.first_query - sequence.query_origin() + row / heads;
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
