// How each tile of a single-pass scan learns its exclusive prefix from the earlier tiles. The arithmetic does not
// depend on which tile finishes first, so floats get the same bits on every run. Waiting cannot deadlock: blocks start
// in order, so a tile's predecessors are already running.
#pragma once
#include "kernels/scan/indexed.cuh"

// Returns this launch's epoch, and reserves `epochs` consecutive ones from it. One thread of every block must call
// it, once. The tile statuses are in the persistent workspace and are never cleared, so each is tagged with an
// epoch, and one that an earlier launch left is ignored.
DEV u32 acquire_epoch(u64* tile_status, u32 epochs = 1) {
  const u64 before = atomicAdd(tile_status, 1ull);  // high half: the epoch; low half: the blocks that have read it
  if (u32(before) == gridDim.x - 1) atomicAdd(tile_status, (u64(epochs) << 32) - gridDim.x);
  return u32(before >> 32);
}

// The compiler would compare all 64 bits of a shifted word.
DEV u32 high_half(u64 word) { return __double2hiint(from_bits<f64>(word)); }

// A value that one tile leaves for others. Each 32 bits of it share a u64 with a copy of the tag. A reader accepts the
// value only if every tag is right, so relaxed accesses are enough.
template <class T> struct alignas(sizeof(T) >= 8 ? 16 : 8) Status {
  static constexpr int WORDS = (sizeof(T) + 3) / 4;
  u64 words[WORDS];

  static DEV Status* all(u64* tile_status) { return reinterpret_cast<Status*>(tile_status + 16); }
  static DEV u32 tag(u32 epoch) { return epoch << 2 | 1; }

  static DEV Status of(T value, u32 epoch) {
    Status status;
    u32 parts[WORDS] = {};
    memcpy(parts, &value, sizeof(T));
#pragma unroll
    for (int i = 0; i < WORDS; ++i) status.words[i] = u64(tag(epoch)) << 32 | parts[i];
    return status;
  }

  DEV bool is_from(u32 epoch) const {
    bool is_from = true;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) is_from &= high_half(words[i]) == tag(epoch);
    return is_from;
  }

  DEV T value() const {
    T value;
    u32 parts[WORDS];
#pragma unroll
    for (int i = 0; i < WORDS; ++i) parts[i] = u32(words[i]);
    memcpy(&value, parts, sizeof(T));
    return value;
  }

  DEV void publish(T value, u32 epoch) {
    const Status status = of(value, epoch);
    if constexpr (WORDS == 1) store_relaxed(words, status.words[0]);
#pragma unroll
    for (int i = 1; i < WORDS; i += 2) store_relaxed(words + i - 1, status.words[i - 1], status.words[i]);
  }

  DEV Status peek() const {
    Status status;
    if constexpr (WORDS == 1) status.words[0] = load_relaxed(words);
#pragma unroll
    for (int i = 1; i < WORDS; i += 2) load_relaxed(words + i - 1, status.words[i - 1], status.words[i]);
    return status;
  }
};

// A chained scan: waits for the previous tile's inclusive prefix, publishes its own, and returns the former. All the
// tiles share one status, and each publishes under an epoch of its own.
template <class Fold, class T> DEV T chained_prefix(Status<T>& status, u32 tile, T own, u32 first_epoch) {
  const u32 epoch = first_epoch + tile;
  Status<T> before = Status<T>::of(Fold::template identity<T>(), tile ? epoch : epoch - 1);
  while (!before.is_from(epoch - 1)) before = status.peek();
  status.publish(Fold::combine(before.value(), own), epoch);
  return before.value();
}

// A decoupled look-back through a tree of fixed shape, for up to COLUMNS scans side by side. A node's last child
// publishes the node's aggregate, and a tile adds up the earlier siblings of itself and of each of its ancestors.
// The threads form groups, with one thread for each column in each group, and the groups share out the siblings.
// THREADS is the whole block, or 32 for its first warp, and each awaits up to SLOTS siblings. A node has CHILDREN
// children if that allows, or more if there are more groups.
template <class Fold, class T, int THREADS, int COLUMNS, int SLOTS = 8, int CHILDREN = 32> struct TreeLookBack {
  static constexpr int GROUPS = THREADS / COLUMNS, RADIX = least(greatest(GROUPS, CHILDREN), (SLOTS * GROUPS));
  static constexpr int PER_THREAD = RADIX / GROUPS, PART = greatest(COLUMNS, 32);
  // Where registers allow, two levels share one trip to L2.
  static constexpr bool LOOKS_AHEAD = PER_THREAD == 1 || SLOTS <= 4;
  using Shared = T[THREADS / PART][COLUMNS];

  Status<T>* statuses;  // level by level, node by node, and then column by column
  u32 columns;

  // The statuses of scan number `number` follow those of the earlier ones, which have this many nodes each.
  DEV TreeLookBack(u64* tile_status, i64 number, i64 nodes, u32 columns = COLUMNS)
      : statuses(Status<T>::all(tile_status) + number * nodes * COLUMNS + column()), columns(columns) {}

  static DEV u32 column() { return threadIdx.x % COLUMNS; }
  DEV Status<T>& at(u32 node) const { return statuses[i64(node) * COLUMNS]; }

  // A status that is not in L2 would keep its readers waiting for memory.
  DEV void prefetch(u32 node, u32 nodes) const {
    if (threadIdx.x >= columns) return;
#pragma unroll 1
    for (u32 level = 0; nodes > 1; level += nodes, node /= RADIX, nodes = ceil_div<u32>(nodes, RADIX)) {
      prefetch_to_l2(&at(level + node));
      if (node % RADIX) return;  // a first child prefetches its parent too
    }
  }

  static DEV T across_groups(T value, Shared& shared) {
#pragma unroll
    for (int mask = COLUMNS; mask < 32; mask *= 2) value = Fold::combine(value, shuffle_xor(value, mask));
    if constexpr (THREADS == 32) return value;
    if (threadIdx.x % PART < COLUMNS) shared[threadIdx.x / PART][column()] = value;
    __syncthreads();
    value = shared[0][column()];
#pragma unroll
    for (int part = 1; part < THREADS / PART; ++part) value = Fold::combine(value, shared[part][column()]);
    return value;
  }

  // This thread's share of the earlier siblings of one node.
  struct Siblings {
    const Status<T>* first;
    u32 epoch;
    Status<T> seen[PER_THREAD];

    DEV Siblings(const TreeLookBack* tree, u32 level, u32 node, u32 epoch)
        : first(&tree->at(level + node / RADIX * RADIX + threadIdx.x / COLUMNS)), epoch(epoch) {
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i) {
        const bool is_awaited = threadIdx.x / COLUMNS + i * GROUPS < node % RADIX && column() < tree->columns;
        seen[i] = Status<T>::of(Fold::template identity<T>(), epoch + is_awaited);
      }
    }

    DEV void poll() {
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i)
        if (!seen[i].is_from(epoch)) seen[i] = first[i * THREADS].peek();
    }

    // Returns their aggregate, once they are all published.
    DEV T wait() {
      for (bool waits = true; waits;) {
        poll();
        waits = false;
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) waits |= !seen[i].is_from(epoch);
        if constexpr (THREADS == 32) waits = __any_sync(ALL_LANES, waits);
      }
      T total = seen[0].value();
#pragma unroll
      for (int i = 1; i < PER_THREAD; ++i) total = Fold::combine(total, seen[i].value());
      return total;
    }
  };

  // Publishes the tile's aggregate, `own`, which the first group must have. Returns the tile's exclusive prefix in this
  // thread's column. All the THREADS must call it.
  DEV T exclusive_prefix(u32 node, u32 nodes, T own, u32 epoch, Shared& shared) const {
    T share = Fold::template identity<T>();
    bool publishes = true;
    Siblings next(this, 0, node, epoch);
#pragma unroll 1
    for (u32 level = 0; nodes > 1; level += nodes, node /= RADIX, nodes = ceil_div<u32>(nodes, RADIX)) {
      if (publishes && node % RADIX < RADIX - 1) {
        if (threadIdx.x < columns) at(level + node).publish(own, epoch);
        publishes = false;
      }
      Siblings own_level = LOOKS_AHEAD ? next : Siblings(this, level, node, epoch);
      next = Siblings(this, level + nodes, node / RADIX, epoch);
      if constexpr (LOOKS_AHEAD) next.poll();
      const T siblings = own_level.wait();
      share = Fold::combine(siblings, share);
      if (publishes) {
        own = Fold::combine(across_groups(siblings, shared), own);
        if constexpr (THREADS > 32) __syncthreads();
      }
    }
    return across_groups(share, shared);
  }
};
