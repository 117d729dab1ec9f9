// Deals the rows of a scatter's result out to bins, and groups the updates by bin, for block_sorted.cuh.
#pragma once
#include "device/point.cuh"
#include "device/shared_tiles.cuh"
#include "kernels/scatter/counting_sort.cuh"
#include "kernels/scatter/frequent_rows.cuh"
#include "kernels/scatter/prefetch.cuh"

// The bins take granules of neighbouring rows in turn, so that any range of rows is spread over many. A row's key is
// its number within its bin. An item is an update: its row's key and, in the low bits, its own number.
struct RowBins {
#include "kernels/scatter/row_bins.py:RowBins"

  DEV u32 within_granule(u32 row) const { return row & (1u << u32(granule_bits)) - 1; }
  DEV u32 row_of(u32 key, u32 bin) const {
    return ((key >> u32(granule_bits)) * u32(bins.size) + bin << u32(granule_bits)) + within_granule(key);
  }

  // Returns how many of the rows below `limit` the bin has.
  DEV u32 keys_below(u32 limit, u32 bin) const {
    u32 rounds = limit >> u32(granule_bits);
    const u32 last_bin = divide(rounds, bins);
    return (rounds + (bin < last_bin) << u32(granule_bits)) + (bin == last_bin ? within_granule(limit) : 0);
  }

  // Spare rows follow the others, a granule apart so that they are in different bins: see frequent_rows.cuh.
  DEV u32 row_of_spare(u32 spare) const { return u32(rows) + (spare << u32(granule_bits)); }

  template <class Item> DEV Item item_of(u32 row, u32 number, u32& bin) const {
    u32 granule = row >> u32(granule_bits);
    bin = divide(granule, bins);
    return Item((granule << u32(granule_bits)) + within_granule(row)) << u32(number_bits) | number;
  }

  template <class Item, class Index> DEV Item item_at(const IndexLine<Index>& indices, u32 number) const {
    u32 bin;
    return item_of<Item>(u32(indices[number]), number, bin);
  }

  // Tests for divisibility with one multiplication, by the inverse of the odd number of bins modulo 2^32.
  DEV bool holds(u32 bin, u64 row) const {
    return (row < u64(rows)) & ((u32(row) >> u32(granule_bits)) * u32(inverse) - bin * u32(inverse) < u32(granules));
  }

  template <class Index> DEV IndexLine<Index> line(u32 batch) const {
    return {indices + batch * batch_stride, u32(stride), u32(length)};
  }
};

// Each block sorts a chunk of the updates by bin, stably. It writes whole sectors, since L2 would fetch the rest of any
// other. If it SPREADS frequent rows, the kernel before it has found those.
template <class Index, class Item, int PER_THREAD, int BITS, bool SPREADS> struct BinRows {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 2, CHUNK = THREADS * PER_THREAD;
  using Sort = CountingSort<THREADS, BITS>;

  struct Params {
#include "kernels/scatter/row_bins.py:BinRowsParams"
  };
  struct Shared {
    Sort sort;
    alignas(16) Item items[CHUNK];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  static DEV void run(const Params& p) {
    prefetch_params(p);
    p.prefetch.start();
    Shared& shared = dynamic_shared<Shared>();
    u32 batch = blockIdx.x;
    const u32 first = divide(batch, p.chunks) * CHUNK + threadIdx.x / 32 * 32 * PER_THREAD + threadIdx.x % 32;
    const auto indices = p.deal.template line<Index>(batch);
    shared.sort.clear();
    if (!p.loads_early) wait_for_previous_kernel();
    u64 rows[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) rows[i] = indices[first + 32 * i];
    u32 landing = 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
      landing |= u32((rows[i] < u64(p.deal.rows)) & (first + 32 * i < indices.length)) << i;
    if constexpr (SPREADS) {
      if (p.loads_early) wait_for_previous_kernel();
      if (const FrequentRows& frequent = p.frequent[batch]; frequent.count) {
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i)
          if (const i32 spare = frequent.spare_row(u32(rows[i]), first + 32 * i); spare >= 0)
            rows[i] = p.deal.row_of_spare(spare);
      }
    }
    Item items[PER_THREAD];
    u32 bins[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      items[i] = p.deal.template item_of<Item>(landing >> i & 1 ? u32(rows[i]) : 0, first + 32 * i, bins[i]);
      if (landing >> i & 1) shared.sort.count(bins[i]);
    }
    shared.sort.scan(0, [](u32, u32) {});
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const u32 place = shared.sort.place(bins[i], landing >> i & 1);
      if (landing >> i & 1) shared.items[place] = items[i];
    }
    __syncthreads();
    if (!SPREADS && p.loads_early) wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < Sort::EACH; ++i)
      p.ends[i64(blockIdx.x) * Sort::DIGITS + i * THREADS + threadIdx.x] =
          shared.sort.end_of(i * THREADS + threadIdx.x);
    using Piece = Vector<Item, least<int>(16 / sizeof(Item), PER_THREAD)>;
#pragma unroll
    for (int i = 0; i < PER_THREAD * sizeof(Item) / sizeof(Piece); ++i)
      store_whole(reinterpret_cast<Piece*>(p.items + i64(blockIdx.x) * CHUNK) + i * THREADS + threadIdx.x,
                  reinterpret_cast<const Piece*>(shared.items)[i * THREADS + threadIdx.x]);
  }
};
