// The persistent tile scheduler: it cuts attention into work tiles, and hands them out longest first. One warp of each
// block computes the same order from the lengths, so the host never reads them. An atomic counter indexes that order.
//
// A tile's rows are `tokens` consecutive queries times `heads` query heads that share one KV head. If tiles are few or
// uneven, the keys of the long ones are split (split-KV), and each split is a work tile of its own.
//
// A tile visits its blocks of keys in steps, from the last to the first. A step is the block of the same number,
// unless a mask region SKIPS blocks: then it is a position in the tile's BlockList.
#pragma once
#include "kernels/attention/block_list.cuh"

struct AttentionSchedule {
#include "kernels/attention/schedule.py:AttentionSchedule"
};

struct TileRow {
  int token, head;
  bool exists;
};

struct KeyBlock {
  int step, number;
  bool is_partial;   // whether the mask region may hide a part of it
  bool is_unmasked;  // whether `causal`, the window and the sequence's end hide none of it
  u32 seen[2];       // if it is partial, a bit for each of the thread's scores in each of its rows
};

template <class Spec> struct AttentionTile {
  Sequence<Spec> sequence;
  int first_token, tokens;  // `tokens` is 0 once there is no more work
  int first_head, kv_head;
  int first_step, last_step;         // an inclusive range; empty if last < first
  int begin_step, end_step;          // the half-open range of all the tile's splits
  int first_unmasked, end_unmasked;  // every row sees the keys in this range
  int first_slot, split, splits, block_keys;
  Either<Spec::SKIPS, BlockList<Spec>, bool> list;

  DEV int block_at(int step) const {
    if constexpr (Spec::SKIPS) return list.block_at(step);
    else return step;
  }

  DEV bool is_partial(int step) const {
    if constexpr (Spec::SKIPS) return Spec::MASK && list.is_partial(step);
    else return Spec::MASK;
  }

  template <int KEYS> DEV KeyBlock visit(int step) const {
    const int block = block_at(step), key = block * KEYS;
    return {step, block, is_partial(step), (!Spec::WINDOWED || key >= first_unmasked) && key + KEYS <= end_unmasked};
  }

  // Returns the number of keys in the blocks that no split visits.
  DEV int skipped_keys() const {
    const int keys = sequence.keys.length, steps = end_step - begin_step;
    return steps ? greatest(keys, (block_at(end_step - 1) + 1) * block_keys) - steps * block_keys : keys;
  }

  // Whether the mask has left so few blocks that this split is not needed.
  DEV bool is_spare() const { return Spec::SKIPS && split >= splits; }

  DEV void share_steps(u32 begin, u32 steps, u32 own, u32 among) {
    begin_step = begin, end_step = begin + steps, splits = among;
    first_step = begin + steps * own / among, last_step = begin + steps * (own + 1) / among - 1;
  }

  DEV TileRow row(const AttentionSchedule& schedule, int number) const {
    const int heads = int(schedule.heads), token = number * int(schedule.heads_reciprocal) >> 16;
    return {first_token + least(token, tokens - 1), first_head + number - token * heads, token < tokens};
  }
};

// A whole warp must call each method.
template <class Spec, int KEYS> struct TileScheduler {
  using Tile = AttentionTile<Spec>;
  static constexpr int SPLIT_CLASS = 31, MAX_SPLITS = 64;
  static constexpr int MERGE_LATENCY = 2;  // the part of `merge_cost` that a block pays only for its last split

  u32 split_size;  // the most blocks of keys in one work tile

  // Sequences are ordered by class: first the split ones, so that a work index is also a slot of partial results, then
  // by log2 of their length. A block's work indices only grow, so the cursor sweeps the sequences once for each class.
  u32 classes, cursor, work_before;

  int own_blocks;  // under a mask, `Work::blocks` of the sequence with the lane's number, or -1 until that is known

  // Whether the mask is consulted for each sequence's length, so that the long ones can be split and run first.
  static DEV bool measures(const AttentionSchedule& schedule) { return Spec::SKIPS && schedule.slots; }

  struct Work {
    Sequence<Spec> sequence;
    u32 units, per_unit;  // a unit is one batch and pack of heads
    u32 blocks;           // about the number of key blocks in its longest tile

    DEV Work(const AttentionProblem<Spec>& p, const AttentionSchedule& schedule, int index, int& own_blocks)
        : sequence(Sequence<Spec>::at(p, index)),
          units((measures(schedule) ? 1 : u32(p.q.sizes[0])) * (u32(p.q.sizes[2]) / u32(schedule.heads))),
          per_unit(ceil_div<u32>(sequence.queries.length, schedule.tokens)) {
      if (Spec::LAYOUT == DENSE && Spec::SKIPS && index >= sequences(p, schedule)) per_unit = 0;
      const i64 keys = sequence.end_key(sequence.queries.length - 1);
      const bool slides = Spec::WINDOWED && Spec::CAUSAL;
      blocks = per_unit ? ceil_div<u32>(slides ? least(keys, p.window + schedule.tokens) : keys, KEYS) : 0;
      if (!measures(schedule) || !blocks) return;
      if (index < 32 && own_blocks >= 0) {
        blocks = own_blocks;
        return;
      }
      const int bottom = sequence.query_origin() + sequence.queries.length - 1;
      const int top = bottom + 1 - least(int(schedule.tokens), sequence.queries.length);
      const QueryBox last_tile = {index, 0, int(schedule.heads) - 1, top, bottom};
      const Span seen = key_range<Spec, KEYS>(p, last_tile, Span{sequence.key_origin(), sequence.keys.length});
      blocks = least(blocks, ceil_div<u32>(seen.start % KEYS + seen.length, KEYS));
      if (index < 32) own_blocks = blocks;
    }

    DEV u32 tiles() const { return units * per_unit; }
    DEV u32 mean_blocks() const {
      return Spec::CAUSAL ? least(blocks, ceil_div<u32>(sequence.end_key(sequence.queries.length / 2), KEYS)) : blocks;
    }
    DEV u32 splits(u32 split_size) const { return blocks > split_size ? ceil_div(blocks, split_size) : 1; }
    DEV int length_class(u32 split_size) const { return blocks > split_size ? SPLIT_CLASS : 32 - __clz(blocks); }
  };

  static DEV int lane() { return threadIdx.x % 32; }

  // Returns the number of sequences to schedule. A dense batch counts as one, unless their lengths may differ.
  static DEV u32 sequences(const AttentionProblem<Spec>& p, const AttentionSchedule& schedule) {
    return Spec::LAYOUT != DENSE ? p.sequences() + 2 : measures(schedule) ? u32(p.q.sizes[0]) : 1;
  }

  static DEV u64 mix(u64 x) { return (x ^ x >> 32) * 0x9e3779b97f4a7c15ull; }

  // A Point that hashes what the mask's bounds load, which depends only on the batch.
  struct HashingPoint : ScorePoint<Spec> {
    u64 hash;

    template <int I, class... Where> DEV auto load(int number, Where... where) {
      const auto value = ScorePoint<Spec>::template load<I>(number, where...);
      return hash = mix(mix(hash) + bits_of(value)), value;
    }
  };

  // Whether hash_lengths covers all that the scheduler reads from memory.
  static constexpr bool IS_HASHED = !Spec::BLOCK_MASK && !(Spec::SKIPS && Spec::FILL);

  // Returns a 64-bit hash of the lengths, and of what the mask's bounds load.
  static DEV u64 hash_lengths(const AttentionProblem<Spec>& p) {
    if constexpr (Spec::LAYOUT == DENSE && !Spec::SKIPS) return 0;
    u64 hash = 0;
    if constexpr (Spec::SKIPS) {
#pragma unroll 2
      for (int batch = lane(); batch < (Spec::LAYOUT == DENSE ? p.q.sizes[0] : p.sequences()); batch += 32) {
        HashingPoint at = {{p, {batch}}, u64(batch)};
        Spec::bounds(at, batch, 0, 0, 0, 0, 0, 0);
        hash += mix(at.hash);
      }
    }
#pragma unroll 2
    for (int index = lane(); Spec::LAYOUT != DENSE && index <= p.sequences(); index += 32) {
      const u32 keys = index < p.k_bounds.sizes[0] ? *p.k_bounds.template address<u32>({index}) : 0;
      hash += mix(mix(mix(u64(*p.q_starts.template address<u32>({index})) << 32 | keys) + index));
    }
    return warp_sum(hash);
  }

  DEV void plan(const AttentionProblem<Spec>& p, const AttentionSchedule& schedule) {
    f32 tiles = 0, blocks = 0;
    u32 longest = 0, present = 0;
    own_blocks = -1;
#pragma unroll 1
    for (u32 index = lane(); index < sequences(p, schedule); index += 32) {
      const Work work(p, schedule, index, own_blocks);
      tiles += work.tiles(), blocks += f32(work.tiles()) * work.mean_blocks();
      longest = greatest(longest, work.blocks);
      if (work.tiles()) present |= 1 << work.length_class(~0u);
    }
    longest = __reduce_max_sync(ALL_LANES, longest);
    split_size = schedule.slots ? best_split_size(p, schedule, warp_sum(tiles), warp_sum(blocks), longest) : longest;
    classes = __reduce_or_sync(ALL_LANES, present) | u32(split_size < longest) << SPLIT_CLASS;
    cursor = work_before = 0;
  }

  // Returns the split size with the least estimated time, among a few near one thread block's share of the work.
  DEV u32 best_split_size(const AttentionProblem<Spec>& p, const AttentionSchedule& schedule, f32 tiles, f32 blocks,
                          u32 longest) {
    const f32 share = __fdividef(blocks, gridDim.x);
    auto rounds_of = [](f32 items) { return ceilf(__fdividef(items - 0.5f, gridDim.x)); };
    auto time_of = [&](f32 items, u32 split_size) {
      const f32 rounds = rounds_of(items);
      return fmaxf(split_size, rounds * __fdividef(blocks, items)) + rounds;
    };
    u32 best = longest;
    f32 best_time = time_of(tiles, longest);
#pragma unroll 1
    for (int trial = 0; trial < 4 && best_time > 1.1f * share + 2 + schedule.merge_cost; ++trial) {
      const f32 fraction = trial == 0 ? 1.f : trial == 1 ? 1.2f : trial == 2 ? 0.5f : 0.25f;
      const u32 split_size = greatest(u32(ceilf(share * fraction)), ceil_div<u32>(longest, MAX_SPLITS));
      f32 whole = 0, split = 0;
#pragma unroll 1
      for (u32 index = lane(); index < sequences(p, schedule); index += 32) {
        const Work work(p, schedule, index, own_blocks);
        if (work.blocks > split_size) split += f32(work.tiles()) * work.splits(split_size);
        else whole += work.tiles();
      }
      split = warp_sum(split);
      const f32 merging = MERGE_LATENCY + rounds_of(split) * int(schedule.merge_cost - MERGE_LATENCY);
      const f32 time = time_of(split + warp_sum(whole), split_size) + merging;
      if (split <= schedule.slots && time < best_time) best = split_size, best_time = time;
    }
    return best;
  }

  // Claims the next work tile. A block starts with its own number, and blocks with short tiles go on to claim more.
  static DEV u32 next_work_index(const AttentionSchedule& schedule) {
    return gridDim.x + shuffle(lane() == 0 ? atomicAdd(schedule.counters, 1u) : 0, 0);
  }

  static DEV void retire(const AttentionSchedule& schedule) {
    if (lane() == 0 && count_arrival(schedule.counters + 1, gridDim.x)) schedule.counters[0] = 0;
  }

  // Fills in the tile with this work index, and returns whether there is one. It may be a spare split.
  DEV bool find(const AttentionProblem<Spec>& p, const AttentionSchedule& schedule, u32 work_index, Tile& tile) {
    const bool found = locate(p, schedule, work_index, tile);
    if constexpr (Spec::SKIPS)
      if (found) list_blocks(p, schedule, tile);
    return found;
  }

  // Narrows a tile to the blocks that the mask leaves, and shares those among its splits. All find the same list.
  static DEV void list_blocks(const AttentionProblem<Spec>& p, const AttentionSchedule& schedule, Tile& tile) {
    __syncwarp();
    const Sequence<Spec>& sequence = tile.sequence;
    const int top = sequence.query_origin() + tile.first_token, keys = sequence.keys.length;
    const QueryBox box = {sequence.index, tile.first_head, tile.first_head + int(schedule.heads) - 1, top,
                          top + tile.tokens - 1};
    int first = tile.begin_step, end = tile.end_step, steps;
    // Where hidden scores are finite, a row that sees no key depends on all values, so its tile visits every block.
#pragma unroll 1
    for (u32 assumed = 0;; assumed = MAY_SEE, first = 0, end = ceil_div(keys, KEYS)) {
      steps = tile.list.fill(first, end, [&](int from, int to) {
        const int origin = sequence.key_origin();
        return classify<Spec>(p, box, origin + from * KEYS, origin + least(to * KEYS, keys) - 1) | assumed;
      });
      if ((Spec::MASK && !Spec::FILL) || assumed || steps == ceil_div(keys, KEYS)) break;
      if (every_row_sees_a_key<Spec, KEYS>(p, sequence, box, tile.list, steps)) break;
      __syncwarp();
    }
    const int split = tile.split, splits = steps > 1 + schedule.merge_cost ? least(tile.splits, steps) : 1;
    __syncwarp();
    if (lane() == 0) tile.share_steps(0, steps, split, splits);
    __syncwarp();
  }

  DEV bool locate(const AttentionProblem<Spec>& p, const AttentionSchedule& schedule, u32 work_index, Tile& tile) {
    if (Spec::LAYOUT == DENSE && !measures(schedule)) {
      const Work work(p, schedule, 0, own_blocks);
      if (work_index / work.splits(split_size) < work.tiles())
        return describe(p, schedule, work, work_index, work_index, tile), true;
    } else {
      for (; classes; classes ^= 1 << (31 - __clz(classes)), cursor = 0) {
        for (; cursor < sequences(p, schedule); cursor += 32) {
          const Work work(p, schedule, cursor + lane(), own_blocks);
          const u32 own =
              work.length_class(split_size) == 31 - __clz(classes) ? work.tiles() * work.splits(split_size) : 0;
          const u32 through = warp_prefix_sum(own), within = work_index - work_before - (through - own);
          if (const u32 owners = __ballot_sync(ALL_LANES, within < own)) {
            if (lane() == __ffs(owners) - 1) describe(p, schedule, work, work_index, within, tile);
            return true;
          }
          work_before += shuffle(through, 31);
        }
      }
    }
    tile.tokens = 0;
    return false;
  }

  // Fills in a sequence's tile number `within`. Units are grouped in sections whose keys fit in L2 together. Within a
  // section the last tokens come first, since under a causal mask they take longest. The last section also takes the
  // units left over, or their long tiles would start when all others are done.
  DEV void describe(const AttentionProblem<Spec>& p, const AttentionSchedule& schedule, const Work& work, u32 work_index,
                    u32 within, Tile& tile) const {
    Sequence<Spec> sequence = work.sequence;
    const u32 splits = work.splits(split_size), number = within / splits, split = within % splits;
    const u32 heads = u32(schedule.heads), packs = u32(p.q.sizes[2]) / heads, packs_per_key = p.group() / heads;
    const u32 heads_in_l2 = greatest(u32(schedule.l2_keys) / greatest(sequence.keys.length, 1), 1u);
    const u32 section = least(heads_in_l2, work.units / packs_per_key) * packs_per_key;
    u32 first_unit = number / (section * work.per_unit) * section;
    if (work.units - first_unit < section) first_unit -= section;
    const u32 width = work.units - first_unit < 2 * section ? work.units - first_unit : section;
    const u32 in_section = number - first_unit * work.per_unit, unit = first_unit + in_section % width;
    if constexpr (Spec::LAYOUT == DENSE) sequence.index += unit / packs;
    tile.sequence = sequence;
    tile.first_head = unit % packs * heads, tile.kv_head = unit % packs / packs_per_key;
    tile.first_slot = work_index - split, tile.split = split, tile.block_keys = KEYS;

    const int top = (work.per_unit - 1 - in_section / width) * u32(schedule.tokens);
    const int bottom = least(top + int(schedule.tokens), sequence.queries.length) - 1;
    tile.first_token = top, tile.tokens = bottom - top + 1;

    // In a tree, the root's window starts earliest.
    const int first_key = sequence.first_key(p, Spec::TREE ? 0 : top), end_key = sequence.end_key(bottom);
    const u32 first = first_key / KEYS, blocks = first_key < end_key ? ceil_div(end_key, KEYS) - first : 0;
    tile.share_steps(first, blocks, split, splits);
    tile.first_unmasked = Spec::TREE ? sequence.keys.length : sequence.first_key(p, bottom);
    tile.end_unmasked = Spec::TREE ? sequence.prefix() : sequence.end_key(top);
  }
};
