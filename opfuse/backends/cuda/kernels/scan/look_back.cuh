// A deterministic decoupled look-back, by which each tile of a single-pass scan finds its exclusive prefix.
//
// Tiles form groups of 32. Within a group, aggregates are combined by a fixed tree. Across groups, a tile finds
// the nearest published inclusive prefix, and adds the later groups' aggregates to it one by one. The arithmetic
// is the same whichever prefix it finds, so floats get the same bits on every run.
#pragma once
#include "device/folds.cuh"

// Returns this launch's epoch, and reserves `epochs` consecutive ones from it. One thread of every block must call
// it, once. The tile statuses are in the persistent workspace and are never cleared, so each is tagged with an
// epoch, and one that an earlier launch left reads as INVALID.
DEV u32 acquire_epoch(u64* tile_status, u32 epochs = 1) {
  const u64 before = atomicAdd(tile_status, 1ull);  // high half: the epoch; low half: the blocks that have read it
  if (u32(before) == gridDim.x - 1) atomicAdd(tile_status, (u64(epochs) << 32) - gridDim.x);
  return u32(before >> 32);
}

// The tile statuses of one scanned row or column. Waiting on them cannot deadlock: blocks start in order, so a
// tile's predecessors are already running.
template <class Fold, class Carry> struct LookBack {
  static constexpr u32 INVALID = 0, AGGREGATE = 1, PREFIX = 2;
  u64* statuses;  // two for each tile; a group's last tile publishes the value of the whole group
  u32 epoch;

  DEV LookBack(u64* tile_status, i64 first_tile, u32 epoch)
      : statuses(tile_status + 2 + 2 * first_tile), epoch(epoch) {}

  struct Status {
    u32 kind;
    Carry value;
  };

  // Each half of the value shares a u64 with a copy of the tag. A reader accepts the value only if the two tags
  // agree, so relaxed accesses are enough.
  DEV void publish(u32 tile, u32 kind, Carry value) const {
    const u64 bits = bits_of(value), tag = u64(epoch << 2 | kind) << 32;
    store_relaxed(statuses + 2 * tile, tag | u32(bits), tag | bits >> 32);
  }

  DEV Status peek(u32 tile) const {
    u64 low, high;
    load_relaxed(statuses + 2 * tile, low, high);
    const u32 kind = u32(low >> 32) ^ epoch << 2;
    return {low >> 32 == high >> 32 && kind <= PREFIX ? kind : INVALID, from_bits<Carry>(high << 32 | u32(low))};
  }

  // A chained scan: waits for the previous tile's inclusive prefix, publishes its own, and returns the former. All
  // the tiles share one status, and each publishes under an epoch of its own.
  DEV Carry chained_prefix(u32 tile, Carry own) {
    Status before = {tile ? INVALID : PREFIX, Fold::template identity<Carry>()};
    for (epoch += tile - 1; before.kind != PREFIX;) before = peek(0);
    ++epoch;
    publish(0, PREFIX, Fold::combine(before.value, own));
    return before.value;
  }

  // Publishes the tile's aggregate, `own`, and returns its exclusive prefix. A whole warp must call it.
  DEV Carry exclusive_prefix(u32 tile, Carry own) const {
    const u32 lane = threadIdx.x % 32, group = tile / 32, within = tile % 32;
    const Carry identity = Fold::template identity<Carry>();
    auto peek_group = [&] { return lane < group ? peek((group - lane) * 32 - 1) : Status{PREFIX, identity}; };
    if (lane == 0 && within < 31) publish(tile, AGGREGATE, own);
    Status earlier_group = peek_group(), neighbour = {lane < within ? INVALID : AGGREGATE, identity};
    while (__any_sync(ALL_LANES, neighbour.kind == INVALID))
      if (neighbour.kind == INVALID) neighbour = peek(group * 32 + lane);
    const Carry in_group = across_lanes<Fold, 32>(neighbour.value), group_total = Fold::combine(in_group, own);
    if (lane == 0 && within == 31) publish(tile, AGGREGATE, group_total);

    int nearest;
    for (;; earlier_group = peek_group()) {
      nearest = __ffs(__ballot_sync(ALL_LANES, earlier_group.kind == PREFIX)) - 1;
      const bool has_gap = __any_sync(ALL_LANES, int(lane) < nearest && earlier_group.kind == INVALID);
      if (nearest >= 0 && !has_gap) break;
    }
    Carry carry = identity;
    for (; nearest >= 0; --nearest) carry = Fold::combine(carry, shuffle(earlier_group.value, nearest));
    if (lane == 0 && within == 31) publish(tile, PREFIX, Fold::combine(carry, group_total));
    return Fold::combine(carry, in_group);
  }
};
