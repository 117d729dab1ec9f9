// Cuts attention into tiles of queries, and hands them out. The host never reads a length.
//
// A tile's rows are `tokens` consecutive queries times `heads` query heads that share one KV head.
#pragma once
#include "attention.cuh"

// A tile's tokens in a packed batch.
struct alignas(32) PackedTokens {
  Span queries, keys;
  int first;
};

struct AttentionSchedule {
  i64 tokens, heads;  // of one tile
  i64 section;        // dense: how many (batch, heads) units have keys that fit in L2 together
  u32* counters;      // null for tiles of equal cost; else [tickets drawn, entries of `list`]
  PackedTokens* list;
  i64 capacity;  // of `list`
};

struct AttentionTile {
  Span queries, keys;
  int first_token;  // in its sequence; negative once there are no tiles left
  int batch, first_head;
};

template <bool PACKED> struct TileSource {
  const AttentionProblem& p;
  const AttentionSchedule& schedule;

  // A block's first ticket is its own number. Drawing the rest lets blocks with short tiles take more.
  DEV u32 ticket_after(u32 ticket) const {
    return gridDim.x + (schedule.counters ? atomicAdd(schedule.counters, 1u) : ticket);
  }

  DEV AttentionTile tile(u32 ticket) const {
    const u32 packs = u32(p.q.sizes[2]) / u32(schedule.heads);
    if constexpr (PACKED) {
      if (ticket / packs >= schedule.counters[1]) return {{}, {}, -1};
      const PackedTokens tokens = schedule.list[ticket / packs];
      return {tokens.queries, tokens.keys, tokens.first, 0, int(ticket % packs * u32(schedule.heads))};
    } else {
      // Within a section the last tokens come first, since under a causal mask they take longest.
      const u32 units = u32(p.q.sizes[0]) * packs, per_unit = ceil_div(u32(p.q.sizes[1]), u32(schedule.tokens));
      if (ticket >= units * per_unit) return {{}, {}, -1};
      const u32 section = u32(schedule.section), first_unit = ticket / (section * per_unit) * section;
      const u32 within = ticket - first_unit * per_unit, width = least(section, units - first_unit);
      const u32 unit = first_unit + within % width;
      return {{0, int(p.q.sizes[1])},
              {0, int(p.k.sizes[1])},
              int((per_unit - 1 - within / width) * u32(schedule.tokens)),
              int(unit / packs),
              int(unit % packs * u32(schedule.heads))};
    }
  }
};

// One block lists the tiles of a packed batch, and resets the ticket counter.
struct ListPackedTiles {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1;

  struct Params {
    AttentionProblem problem;
    AttentionSchedule schedule;
  };

  // The rows before the first start and after the last count as two more sequences, which have no keys.
  static DEV PackedTokens sequence(const AttentionProblem& p, int index) {
    const int rows = int(p.q.sizes[1]), count = p.sequences();
    if (index < count) return {Span::of(p.q_starts, index, rows), Span::of(p.k_starts, index, p.k.sizes[1])};
    if (index == count) return {{0, Span::bound(p.q_starts, 0, rows)}};
    const int end = Span::bound(p.q_starts, count, rows);
    return {{end, index == count + 1 ? rows - end : 0}};
  }

  static DEV void run(const Params& p) {
    __shared__ u64 listed;
    if (threadIdx.x == 0) listed = 0;
    __syncthreads();
    wait_for_previous_kernel();
    const int lane = threadIdx.x % 32, tokens = int(p.schedule.tokens);
    // The order of the list may vary from run to run. No result depends on it.
    for (int index = threadIdx.x / 32; index < p.problem.sequences() + 2; index += THREADS / 32) {
      PackedTokens entry = sequence(p.problem, index);
      const int count = ceil_div(entry.queries.length, tokens);
      const i64 first = shuffle(lane == 0 ? i64(atomicAdd(&listed, u64(count))) : 0, 0);
      for (int i = lane; i < count && first + i < p.schedule.capacity; i += 32) {
        entry.first = (count - 1 - i) * tokens;
        p.schedule.list[first + i] = entry;
      }
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      p.schedule.counters[0] = 0;
      p.schedule.counters[1] = u32(least<i64>(listed, p.schedule.capacity));  // overlapping starts ask for more
    }
  }
};
