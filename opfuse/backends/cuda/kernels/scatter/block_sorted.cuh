// kernel.scatter_reduce of whole rows. A block takes a strip of columns of one bin's rows: see row_bins.cuh. It
// collects their updates, sorts them by row with a stable radix sort, and reduces each run. All three steps take linear
// time whatever the indices are, and none leaves the order of the terms to chance.
//
// Where rows have few updates each, a block first tries a bucket sort, which has one barrier: atomics put each update
// in a slot of its row's bucket, and the threads that sum the row put those in order. If a bucket overflows, it starts
// again.
#pragma once
#include "kernels/scatter/row_strip.cuh"

// A thread reads SCANNED of the indices; or none, if an earlier launch has binned them. A DENSE block writes all its
// rows, which one digit of BITS can number. Any other writes only those that have updates, and hashes them to its
// BUCKETS. Shared memory holds lists of up to CAPACITY items. For the other parameters, see RowStrip.
template <class Spec, class Index, class Item, int SCANNED, bool DENSE, int BITS, int BUCKETS, int CAPACITY, int WIDTH,
          int VECTORS, int DEPTH, bool SPREADS>
struct BlockSortedScatter {
  static constexpr int THREADS = 256, WARPS = THREADS / 32, MAX_CHUNKS = SCANNED ? 4 : 1024;
  static constexpr int BLOCKS_PER_SM =
      DEPTH > 4 ? 3 : 4;                        // the grid has three, which then fit beside the kernel before
  static constexpr u32 SLOTS = 8, EMPTY = ~0u;  // of a bucket
  using Strip = RowStrip<Spec, THREADS, WIDTH, VECTORS, SPREADS>;
  using Totals = typename Strip::Totals;
  using Sort = CountingSort<THREADS, BITS>;
  using Found = Marks<THREADS, SCANNED>;

  struct Params {
#include "kernels/scatter/block_sorted.py:BlockSortedParams"
  };

  struct Shared {
    union {
      struct {
        u32 ends[MAX_CHUNKS];     // of each chunk's items in the list
        u32 offsets[MAX_CHUNKS];  // from their places there to those in the chunk
        Packed<u32, SLOTS> buckets[greatest(BUCKETS, 1)];
        u32 counts[BUCKETS + 1];  // of each bucket, and of all
      } found;
      Sort sort;
      typename Strip::Carries carries;
    };
    alignas(16) Item lists[2][CAPACITY];
    u32 warp_sums[2][WARPS];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  // The block's items, and room for as many more. That room ends up holding the terms.
  struct List {
    Item *items, *room;
    u32 count;

    DEV u32* terms() const { return reinterpret_cast<u32*>(room); }
    DEV void swap() {
      Item* const old = items;
      items = room, room = old;
    }
  };

  struct Place {
    u32 batch, bin, strip;
    u32 keys;  // how many rows the bin has
  };

  // Returns an empty list for `count` items. One that outgrows shared memory lies in global scratch memory, after those
  // of the earlier bins; earlier() returns this thread's share of their items.
  template <class Earlier>
  static DEV List allocate(const Params& p, Shared& shared, const Place& place, u32 count, Earlier earlier) {
    const u32 slack = u32(p.slack), each = DENSE ? 1 : 2;
    if (each * count + slack <= CAPACITY) return {shared.lists[0], shared.lists[1], count};
    const u32 before = block_prefix_sum(earlier(), shared.warp_sums[1]).total;
    wait_for_previous_kernel();
    Item* items = p.spilled + (i64(place.batch) * p.strips.size + place.strip) * 2 * p.spilled_size;
    items += ceil_div(each * before + place.bin * slack, 4u) * 4;
    return {items, items + p.spilled_size, count};
  }

  static DEV List collect_marked(const Params& p, Shared& shared, const Place& place, const Found& found) {
    const auto indices = p.deal.template line<Index>(place.batch);
    PrefixSum counts = block_prefix_sum(__popcll(found.bits), shared.warp_sums[0]);
    const List list = allocate(p, shared, place, counts.total, [&] {
      u32 count = 0, bin;
#pragma unroll 4
      for (u32 number = threadIdx.x; number < indices.length; number += THREADS) {
        const u64 row = indices[number];
        p.deal.template item_of<Item>(u32(row), 0, bin), count += row < u64(p.deal.rows) && bin < place.bin;
      }
      return count;
    });
    found.for_each([&](u32 number) { list.items[counts.before++] = p.deal.template item_at<Item>(indices, number); });
    return list;
  }

  // Joins the bin's parts of all the chunks, in order, and calls visit(item) for each item.
  template <class Visit>
  static DEV List collect_from_bins(const Params& p, Shared& shared, const Place& place, Visit visit) {
    constexpr int EACH = MAX_CHUNKS / THREADS, UNROLL = BUCKETS ? 2 : 4;
    const u32 chunks = u32(p.chunks), each = ceil_div<u32>(chunks, THREADS), first = threadIdx.x * each;
    const u16* ends = p.ends + (i64(place.batch) * chunks + first) * p.ends_stride + place.bin;
    u32 starts[EACH], counts[EACH], own = 0, earlier = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const bool exists = i < each && first + i < chunks;
      starts[i] = exists && place.bin ? ends[i * i32(p.ends_stride) - 1] : 0;
      counts[i] = exists ? ends[i * i32(p.ends_stride)] : 0;
    }
#pragma unroll
    for (int i = 0; i < EACH; ++i) own += counts[i] -= starts[i], earlier += starts[i];
    auto [end, count] = block_prefix_sum(own, shared.warp_sums[0]);
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (i < each) {
        shared.found.offsets[first + i] = (first + i) * u32(p.chunk) + starts[i] - end;
        shared.found.ends[first + i] = end += counts[i];
      }
    const List list = allocate(p, shared, place, count, [&] { return earlier; });
    __syncthreads();
    const Item* binned = p.binned + i64(place.batch) * chunks * p.chunk;
#pragma unroll 1
    for (u32 at = threadIdx.x; at < count; at += UNROLL * THREADS) {
      u32 holders[UNROLL] = {};  // by a binary search of the ends
#pragma unroll 1
      for (u32 step = u32(p.search_step); step; step /= 2)
#pragma unroll
        for (int i = 0; i < UNROLL; ++i)
          if (shared.found.ends[least(holders[i] + step, chunks) - 1] <= at + i * THREADS) holders[i] += step;
      Item items[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (at + i * THREADS < count) items[i] = binned[shared.found.offsets[holders[i]] + at + i * THREADS];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (at + i * THREADS < count) visit(list.items[at + i * THREADS] = items[i]);
    }
    return list;
  }

  static DEV u32 number_of(const Params& p, Item item) { return u32(item) & (1u << u32(p.deal.number_bits)) - 1; }

  // Sorts the list by the digit at `shift`. A DENSE list becomes the terms.
  static DEV void sort_by_digit(const Params& p, Sort& sort, const Place& place, List& list, u32 shift) {
    constexpr int UNROLL = 4;
    const u32 share = ceil_div<u32>(list.count, THREADS) * 32, lane = threadIdx.x % 32;
    const u32 start = threadIdx.x / 32 * share, stop = least(start + share, list.count);
    const auto digit = [&](Item item) { return u32(item >> shift) % Sort::DIGITS; };
    const auto for_each = [&](auto visit) {
#pragma unroll 1
      for (u32 first = start; first < stop; first += 32 * UNROLL) {
        Item items[UNROLL];
#pragma unroll
        for (int i = 0; i < UNROLL; ++i)
          items[i] = first + 32 * i + lane < stop ? list.items[first + 32 * i + lane] : 0;
#pragma unroll
        for (int i = 0; i < UNROLL; ++i)
          if (first + 32 * i < stop) visit(items[i], first + 32 * i + lane < stop);
      }
    };
    __syncthreads();
    sort.clear();
    for_each([&](Item item, bool exists) { sort.count_in_warp(digit(item), exists); });
    sort.scan(DENSE, [&](u32 key, u32 end) {
      if (const u32 row = p.deal.row_of(key, place.bin); DENSE && key < place.keys) list.terms()[end] = OLD | row;
    });
    for_each([&](Item item, bool exists) {
      const u32 at = sort.place(digit(item), exists);
      if (exists && DENSE) list.terms()[at] = number_of(p, item);
      else if (exists) list.room[at] = item;
    });
    if (!DENSE) list.swap();
  }

  // Turns a sorted list into the terms.
  static DEV void end_runs(const Params& p, Shared& shared, const Place& place, List& list) {
    const u32 share = ceil_div<u32>(list.count, THREADS) | 1, start = threadIdx.x * share;
    const u32 stop = least(start + share, list.count);
    const auto key = [&](u32 i) { return i < list.count ? u32(list.items[i] >> u32(p.deal.number_bits)) : ~0u; };
    __syncthreads();
    u32 own = 0;
#pragma unroll 2
    for (u32 i = start; i < stop; ++i) own += 1 + (key(i) != key(i + 1));
    auto [next, count] = block_prefix_sum(own, shared.warp_sums[0]);
#pragma unroll 1
    for (u32 i = start; i < stop; ++i) {
      const u32 own_key = key(i), next_key = key(i + 1);
      list.terms()[next++] = number_of(p, list.items[i]);
      if (own_key != next_key) list.terms()[next++] = OLD | p.deal.row_of(own_key, place.bin);
    }
    list.count = count;
  }

  static DEV u32 bucket_of(u32 key) { return DENSE ? key : __umulhi(key * FrequentRows::GOLDEN, BUCKETS); }

  static DEV void clear_buckets(Shared& shared, const Place& place) {
    for (u32 bucket = threadIdx.x; bucket < (DENSE ? place.keys : BUCKETS); bucket += THREADS)
      shared.found.counts[bucket] = 0, shared.found.buckets[bucket] = Packed<u32, SLOTS>::of([](int) { return EMPTY; });
    if (threadIdx.x == 0) shared.found.counts[BUCKETS] = 0;
    __syncthreads();
  }

  // Returns whether the item fits.
  static DEV bool put_in_bucket(const Params& p, Shared& shared, u32 item) {
    const u32 bucket = bucket_of(item >> u32(p.deal.number_bits)), slot = atomicAdd(&shared.found.counts[bucket], 1u);
    if (slot < SLOTS) shared.found.buckets[bucket].words[slot] = item;
    return slot < SLOTS;
  }

  // A group takes a row, and puts its bucket in order with a sorting network. If the block is not DENSE, it takes one
  // of the `items` instead, and does the work if that is the first of its row.
  static DEV void reduce_buckets(const Params& p, Shared& shared, const Place& place, const Strip& strip,
                                 const Item* items, u32 count) {
    if (p.loads_early) wait_for_previous_kernel();
    if (strip.group >= u32(p.strip.groups.size)) return;
#pragma unroll 1
    for (u32 next = strip.group; next < (DENSE ? place.keys : count); next += u32(p.strip.groups.size)) {
      const u32 key = DENSE ? next : u32(items[next]) >> u32(p.deal.number_bits),
                term = OLD | p.deal.row_of(key, place.bin);
      typename Strip::Loaded old, vectors[4];
      strip.load(term, old);
      Packed<u32, SLOTS> bucket = shared.found.buckets[bucket_of(key)];
      u32(&own)[SLOTS] = bucket.words;
      const bool are_many = own[4] != EMPTY;
#pragma unroll
      for (int i = 0; i < SLOTS * !DENSE; ++i) own[i] = own[i] >> u32(p.deal.number_bits) == key ? own[i] : EMPTY;
      const auto order = [&](int a, int b) {
        const u32 low = least(own[a], own[b]);
        own[b] = greatest(own[a], own[b]), own[a] = low;
      };
      order(0, 1), order(2, 3), order(0, 2), order(1, 3), order(1, 2);
      if (are_many) {
        order(4, 5), order(6, 7), order(4, 6), order(5, 7), order(5, 6);
        order(0, 4), order(1, 5), order(2, 6), order(3, 7), order(2, 4), order(3, 5), order(1, 2), order(3, 4),
            order(5, 6);
      }
      if (!DENSE && own[0] != items[next]) continue;
      Totals totals;
      totals.clear();
#pragma unroll
      for (int first = 0; first < SLOTS; first += 4) {
        if (first && own[first] == EMPTY) break;
#pragma unroll
        for (int d = 0; d < 4; ++d)
          if (own[first + d] != EMPTY) strip.load(number_of(p, own[first + d]), vectors[d]);
#pragma unroll
        for (int d = 0; d < 4; ++d)
          if (own[first + d] != EMPTY) totals.add(vectors[d]);
      }
      totals.add(old);
      strip.store(term, totals);
    }
  }

  // A spare row may get no update, and only a DENSE block would then write it.
  static DEV void clear_spare_rows(const Params& p, const Place& place, const Strip& strip) {
    Totals nothing;
    nothing.clear();
    if (strip.group == 0)
      for (u32 key = p.deal.keys_below(u32(p.deal.rows), place.bin); key < place.keys; ++key)
        strip.store(OLD | p.deal.row_of(key, place.bin), nothing);
  }

  static DEV void run(const Params& p) {
    prefetch_params(p);
    p.prefetch.start();
    Shared& shared = dynamic_shared<Shared>();
    Place place = {blockIdx.x};
    place.strip = divide(place.batch, p.strips), place.bin = divide(place.batch, p.deal.bins);
    place.keys = p.deal.keys_below(u32(p.deal.rows), place.bin);
    const Strip strip(p.strip, p.deal, place.batch, place.strip);
    if constexpr (BUCKETS > 0) clear_buckets(shared, place);
    if (!p.loads_early) wait_for_previous_kernel();
    if (SPREADS) place.keys = p.deal.keys_below(p.deal.row_of_spare(p.frequent[place.batch].spare_rows), place.bin);

    List list;
    bool fits = true;
    if constexpr (SCANNED > 0) {
      const auto indices = p.deal.template line<Index>(place.batch);
      Found found;
      found.find(indices, [&](u64 row) { return p.deal.holds(place.bin, row); });
      if constexpr (BUCKETS > 0) {
        found.for_each([&](u32 number) {
          const u32 item = p.deal.template item_at<u32>(indices, number);
          fits = fits && put_in_bucket(p, shared, item);
          if (const u32 at = DENSE || !fits ? 0 : atomicAdd(&shared.found.counts[BUCKETS], 1u); at >= CAPACITY)
            fits = false;
          else if (!DENSE && fits) shared.lists[0][at] = item;
        });
        if (__syncthreads_and(fits))
          return reduce_buckets(p, shared, place, strip, shared.lists[0], shared.found.counts[BUCKETS]);
      }
      list = collect_marked(p, shared, place, found);
    } else {
      list = collect_from_bins(p, shared, place,
                               [&](Item item) { fits = BUCKETS && fits && put_in_bucket(p, shared, u32(item)); });
      if constexpr (BUCKETS > 0)
        if (__syncthreads_and(fits)) return reduce_buckets(p, shared, place, strip, list.items, list.count);
    }

    if constexpr (DENSE) {
      sort_by_digit(p, shared.sort, place, list, u32(p.deal.number_bits));
      list.count += place.keys;
    } else {
      if (SPREADS) clear_spare_rows(p, place, strip);
#pragma unroll 1
      for (u32 done = 0; done < u32(p.key_bits); done += BITS)
        sort_by_digit(p, shared.sort, place, list, u32(p.deal.number_bits) + done);
      end_runs(p, shared, place, list);
    }
    if (threadIdx.x < DEPTH) list.terms()[list.count + threadIdx.x] = 0;  // these end no run
    __syncthreads();
    if (p.loads_early) wait_for_previous_kernel();
    strip.template reduce<DEPTH>(list.terms(), ceil_div<u32>(list.count, DEPTH), shared.carries);
  }
};
