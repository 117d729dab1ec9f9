// How the tiles of one scan learn the total of those before them, in a single pass.
//
// Tiles go in groups of 32. Within a group, totals are combined by a fixed tree. Across groups, a tile finds
// the nearest published prefix, and adds the later groups' totals to it one by one. Whichever prefix it
// finds, the arithmetic is the same: so floats get the same bits on every run.
#pragma once
#include "device/folds.cuh"

// The state outlives the launch, and nothing clears it: a status counts only if it bears this launch's number.
// Each block must call this once, on one thread. The launch may use that many `numbers`, from the one returned.
DEV u32 join_launch(u64* state, u32 numbers = 1) {
  const u64 before = atomicAdd(state, 1ull);  // the launch's number, above the count of blocks that know it
  if (u32(before) == gridDim.x - 1) atomicAdd(state, (u64(numbers) << 32) - gridDim.x);
  return u32(before >> 32);
}

// Blocks start in order, so a tile waits only for ones that are already running.
template <class Fold, class Carry> struct LookBack {
  static constexpr u32 NOTHING = 0, OWN_TOTAL = 1, PREFIX = 2;
  u64* words;  // two for each tile of the chain; a group's last tile speaks for the group
  u32 launch;

  DEV LookBack(u64* state, i64 first_tile, u32 launch) : words(state + 2 + 2 * first_tile), launch(launch) {}

  struct Status {
    u32 kind;
    Carry value;
  };

  // Each half of the value shares a word with the tag, so relaxed accesses suffice: both must agree.
  DEV void publish(u32 tile, u32 kind, Carry value) const {
    const u64 bits = bits_of(value), tag = u64(launch << 2 | kind) << 32;
    store_relaxed(words + 2 * tile, tag | u32(bits), tag | bits >> 32);
  }

  DEV Status peek(u32 tile) const {
    u64 low, high;
    load_relaxed(words + 2 * tile, low, high);
    const u32 kind = u32(low >> 32) ^ launch << 2;
    return {low >> 32 == high >> 32 && kind <= PREFIX ? kind : NOTHING, from_bits<Carry>(high << 32 | u32(low))};
  }

  // For tiles that simply wait for the one before. They take turns at one status, each under a number of its own.
  DEV Carry pass_along(u32 tile, Carry own) {
    Status before = {tile ? NOTHING : PREFIX, Fold::template identity<Carry>()};
    for (launch += tile - 1; before.kind != PREFIX;) before = peek(0);
    ++launch;
    publish(0, PREFIX, Fold::combine(before.value, own));
    return before.value;
  }

  // A whole warp calls it.
  DEV Carry total_before(u32 tile, Carry own) const {
    const u32 lane = threadIdx.x % 32, group = tile / 32, within = tile % 32;
    const Carry identity = Fold::template identity<Carry>();
    auto peek_group = [&] { return lane < group ? peek((group - lane) * 32 - 1) : Status{PREFIX, identity}; };
    if (lane == 0 && within < 31) publish(tile, OWN_TOTAL, own);
    Status earlier_group = peek_group(), neighbour = {lane < within ? NOTHING : OWN_TOTAL, identity};
    while (__any_sync(ALL_LANES, neighbour.kind == NOTHING))
      if (neighbour.kind == NOTHING) neighbour = peek(group * 32 + lane);
    const Carry in_group = across_lanes<Fold, 32>(neighbour.value), group_total = Fold::combine(in_group, own);
    if (lane == 0 && within == 31) publish(tile, OWN_TOTAL, group_total);

    int nearest;
    for (;; earlier_group = peek_group()) {
      nearest = __ffs(__ballot_sync(ALL_LANES, earlier_group.kind == PREFIX)) - 1;
      const bool has_gap = __any_sync(ALL_LANES, int(lane) < nearest && earlier_group.kind == NOTHING);
      if (nearest >= 0 && !has_gap) break;
    }
    Carry carry = identity;
    for (; nearest >= 0; --nearest) carry = Fold::combine(carry, shuffle(earlier_group.value, nearest));
    if (lane == 0 && within == 31) publish(tile, PREFIX, Fold::combine(carry, group_total));
    return Fold::combine(carry, in_group);
  }
};
