// kernel.scatter_reduce of whole rows. The destination's rows are dealt out among the blocks in turn. Each block copies
// its own from x, sorts their updates in shared memory, and reduces them. To find those updates it reads all the
// indices; or, if they are many and so BINNED, the list that an earlier launch made for it.
#pragma once
#include "kernels/scatter/binned.cuh"
#include "kernels/scatter/segments.cuh"

struct BlockSortedParams {
#include "kernels/scatter/block_sorted.py:BlockSortedParams"
};
struct BinnedRowsParams {
#include "kernels/scatter/block_sorted.py:BinnedRowsParams"
};

// An Item is the number of a row among the block's and, in its low bits, the number of an update.
template <class Spec, class Index, class Item, int WIDTH, int THREADS_, int RESIDENT, int DEPTH, bool BINNED>
struct BlockSortedScatter {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = RESIDENT, UNROLL = 8, RANKED = 128, SHARED_BYTES = 0;
  using T = typename Spec::T;
  using Stored = Packed<T, WIDTH>;

  using Params = Either<BINNED, BinnedRowsParams, BlockSortedParams>;

  struct Sorted {
    const BlockSortedParams& p;
    const Item* items;
    const T* updates;
    const T* x;
    T* out;

    DEV i32 key(u32 i) const { return i32(items[i] >> u32(p.number_bits)); }
    DEV u32 source(u32 i) const { return u32(items[i]) & (1u << u32(p.number_bits)) - 1; }
    DEV const T* term(u32 source) const { return updates + source * p.updates.strides[1]; }
    DEV bool is_carried(i32) const { return false; }
    DEV const T* old(i32 key) const { return x + key * p.parts.size * p.out.strides[1]; }
    DEV T* target(i32 key) const { return out + key * p.parts.size * p.out.strides[1]; }
    template <class Totals> DEV void carry(i32, const Totals&) const {}
  };

  // Appends the updates of this block's destinations to `items`, in no fixed order.
  static DEV void collect(const BlockSortedParams& p, const Index* indices, u32 part, Item* items, u32& count) {
    const u32 length = u32(p.indices.sizes[1]);
#pragma unroll 1
    for (u32 first = threadIdx.x; first < length; first += UNROLL * THREADS) {
      u64 rows[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        rows[i] = first + i * THREADS < length ? i64(indices[(first + i * THREADS) * p.indices.strides[1]]) : -1;
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (u32 row = u32(rows[i]); (divide(row, p.parts) == part) & (rows[i] < u64(p.out.sizes[1])))
          items[atomicAdd(&count, 1u)] = Item(row) << u32(p.number_bits) | first + i * THREADS;
    }
  }

  // The same from some chunks of the bins. It counts the updates that do not fit, too.
  static DEV void collect(const BlockSortedParams& p, const BinnedParams<i32>* bins, u32 part, u32 first_chunk,
                          u32 chunks, Item* items, u32& count) {
    UpdateBatch<i32, 4> batch;
    for (UpdatesOfBin<i32, THREADS> updates(*bins, part, first_chunk, chunks); updates.next(batch);)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (const u32 place = batch.cells[i] == NO_CELL ? NO_CELL : atomicAdd(&count, 1u); place < u32(p.capacity))
          items[place] = Item(batch.cells[i]) << u32(p.number_bits) | batch.terms[i];
  }

  static DEV void copy(const BlockSortedParams& p, const Sorted& own, u32 part, u32 group) {
    u32 groups = THREADS, rows = u32(p.out.sizes[1] + p.parts.size) - 1 - part;
    divide(groups, p.lanes), divide(rows, p.parts);
#pragma unroll 1
    for (u32 first = group < groups ? group : rows; first < rows; first += UNROLL * groups) {
      Stored vectors[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (first + i * groups < rows) vectors[i] = *reinterpret_cast<const Stored*>(own.old(first + i * groups));
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (first + i * groups < rows) store_whole(own.target(first + i * groups), vectors[i]);
    }
  }

  // Sorts a few items for each thread by their leading bits, and then ranks those that share them. Returns false, and
  // changes nothing, if many do.
  static DEV bool sort_in_buckets(const BlockSortedParams& p, Item* items, u32 count) {
    constexpr int HELD = 4, CROWDED = 48;
    __shared__ u32 starts[THREADS + 1], warp_counts[THREADS / 32];
    if (count > HELD * THREADS) return false;
    starts[threadIdx.x] = 0;
    __syncthreads();
    Item own[HELD];
    u32 places[HELD];
    bool is_crowded = false;
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        if (i * THREADS + threadIdx.x < count) visit(i);
    };
    const auto bucket = [&](int i) { return starts + u32(own[i] >> u32(p.bucket_shift)); };
    for_each([&](int i) {
      own[i] = items[i * THREADS + threadIdx.x];
      is_crowded |= (places[i] = atomicAdd(bucket(i), 1u)) >= CROWDED;
    });
    if (__syncthreads_or(is_crowded)) return false;
    const u32 size = starts[threadIdx.x], through = warp_prefix_sum(size), lane = threadIdx.x % 32;
    if (lane == 31) warp_counts[threadIdx.x / 32] = through;
    __syncthreads();
    starts[threadIdx.x] = through - size + __reduce_add_sync(ALL_LANES, lane < threadIdx.x / 32 ? warp_counts[lane] : 0);
    if (threadIdx.x == 0) starts[THREADS] = count;
    __syncthreads();
    for_each([&](int i) { items[*bucket(i) + places[i]] = own[i]; });
    __syncthreads();
    for_each([&](int i) {
      places[i] = *bucket(i);
      for (u32 other = places[i]; other < bucket(i)[1]; ++other) places[i] += items[other] < own[i];
    });
    __syncthreads();
    for_each([&](int i) { items[places[i]] = own[i]; });
    __syncthreads();
    return true;
  }

  // A bitonic sort, in the form whose every comparison puts the lesser item first, so that it needs no padding.
  // A few items count their ranks instead, which has no steps that wait for each other.
  static DEV void sort(Item* items, u32 count) {
    if (count <= RANKED) {
      const Item own = items[threadIdx.x];
      u32 rank = 0;
#pragma unroll 8
      for (u32 other = 0; other < (threadIdx.x < count ? count : 0); ++other) rank += items[other] < own;
      __syncthreads();
      if (threadIdx.x < count) items[rank] = own;
      __syncthreads();
      return;
    }
    const auto exchange = [&](u32 distance, u32 mask) {
      for (u32 pair = threadIdx.x;; pair += THREADS) {
        const u32 low = 2 * pair - (pair & distance - 1), high = low ^ mask;
        if (low >= count) break;
        if (const Item a = items[low], b = high < count ? items[high] : a; b < a) items[low] = b, items[high] = a;
      }
      if (distance > 32) __syncthreads();  // a warp has 64 items to itself
      else __syncwarp();
    };
    for (u32 half = 1; half < count; half *= 2) {
      if (half > 32) __syncthreads();
      exchange(half, 2 * half - 1);
      for (u32 distance = half / 2; distance; distance /= 2) exchange(distance, distance);
    }
    __syncthreads();
  }

  static DEV void run(const BlockSortedParams& p) { run(p, nullptr); }
  static DEV void run(const BinnedRowsParams& p) { run(p.rows, &p.bins); }

  static DEV void run(const BlockSortedParams& p, const BinnedParams<i32>* bins) {
    prefetch_params(p);
    extern __shared__ __align__(16) u8 collected[];
    __shared__ u32 count;
    Item* items = reinterpret_cast<Item*>(collected);
    u32 batch = blockIdx.x, group = threadIdx.x;
    const u32 vector = divide(batch, p.strips) * u32(p.lanes.size) + divide(group, p.lanes),
              part = divide(batch, p.parts);
    const i64 corner[] = {batch, part, i64(vector) * WIDTH}, first[] = {batch, 0, corner[2]};
    const bool exists = corner[2] < p.out.sizes[2];
    T* out = p.out.template address<T>(corner);
    Sorted own = {p, items, p.updates.template address<T>(first),
                  static_cast<const T*>(p.x) + (out - static_cast<T*>(p.out.data)), out};
    const Index* indices = static_cast<const Index*>(p.indices.data) + batch * p.indices.strides[0];
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    wait_for_previous_kernel();
#pragma unroll 1
    for (u32 number = threadIdx.x * 8; !BINNED && number < u32(p.indices.sizes[1]); number += THREADS * 8)
      prefetch_to_l2(indices + number * p.indices.strides[1]);
    if (p.prefetches)  // the blocks share out a small scatter's updates, which then wait in L2
      if (const u32 line = blockIdx.x * THREADS + threadIdx.x; line < p.prefetches)
        prefetch_to_l2(static_cast<const u8*>(p.updates.data) + 64 * line);
    if (own.x != out && exists) copy(p, own, part, group);

    // A list that does not fit is taken in several rounds.
    const u32 chunks = BINNED ? u32(bins->chunks) : 1;
    for (u32 done = 0, together = chunks;;) {
      if constexpr (BINNED) collect(p, bins, part, batch * chunks + done, least(together, chunks - done), items, count);
      else collect(p, indices, part, items, count);
      __syncthreads();
      const u32 found = count;
      if (BINNED && found > u32(p.capacity)) {
        together = u32(p.capacity) / u32(bins->chunk);
      } else {
        if (found <= RANKED || !sort_in_buckets(p, items, found)) sort(items, found);
        SegmentedReduction<Spec, T, WIDTH, THREADS, DEPTH>::reduce(own, found, p.lanes, exists);
        if (!BINNED || (done += together) >= chunks) return;
        own.x = out;
      }
      __syncthreads();
      if (threadIdx.x == 0) count = 0;
      __syncthreads();
    }
  }
};
