// kernel.sort: a merge sort. One kernel sorts tiles in shared memory, with many short rows to a tile. Each
// further launch merges pairs of sorted stretches of a long row. `Spec` gives the element T and DESCENDING.
#pragma once
#include "kernels/ranking/order.cuh"

template <class Spec, int RANK, int THREADS_> struct MergeSort {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1024 / THREADS, EACH = 8, TILE = THREADS * EACH;
  using T = typename Spec::T;
  using Keys = Order<T, Spec::DESCENDING>;
  using Item = typename Keys::Item;

  struct Params {
    Operand<RANK> x, values, indices;
    const Item* source;  // [rows, length]; null to read x
    Item* target;        // null to write the results
    i64 rows, length;
    i64 sorted;  // the length of the stretches that this launch leaves in order: a power of two
  };

  // Padded, so that threads which each take EACH neighbours use different banks.
  struct Tile {
    Item items[TILE + TILE / 16 + 1];
    DEV Item& operator[](int i) { return items[i + i / 16]; }
  };

  static DEV void write(const Params& p, i64 row, u32 position, Item item) {
    if (p.target) {
      p.target[row * p.length + position] = item;
    } else if (position < p.values.sizes[RANK - 1]) {
      StridedRow<i32>(p.indices, row)[position] = item.index;
      StridedRow<T>(p.values, row)[position] =
          Keys::is_shared(item.key) ? StridedRow<T>(p.x, row)[item.index] : Keys::value_of(item.key);
    }
  }

  // The EACH items from place `skipped` on, in the merger of [first, middle) and [middle, end).
  static DEV void merge(Tile& tile, int first, int middle, int end, int skipped, Item (&merged)[EACH]) {
    int low = greatest(skipped - (end - middle), 0), high = least(skipped, middle - first);
    while (low < high) {
      const int taken = (low + high) / 2;
      if (tile[first + taken] < tile[middle + skipped - 1 - taken]) low = taken + 1;
      else high = taken;
    }
    int left = first + low, right = middle + skipped - low;
    Item a = left < middle ? tile[left] : Item::last(), b = right < end ? tile[right] : Item::last();
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const bool takes_left = a < b;
      merged[i] = takes_left ? a : b;
      const int next = takes_left ? ++left : ++right;
      const Item fetched = next < (takes_left ? middle : end) ? tile[next] : Item::last();
      if (takes_left) a = fetched;
      else b = fetched;
    }
  }

  static DEV void put_back(Tile& tile, const Item (&own)[EACH]) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < EACH; ++i) tile[threadIdx.x * EACH + i] = own[i];
    __syncthreads();
  }
};

template <class Spec, int RANK, int THREADS> struct SortTiles : MergeSort<Spec, RANK, THREADS> {
  using Base = MergeSort<Spec, RANK, THREADS>;
  using Params = typename Base::Params;
  using Item = typename Base::Item;
  static constexpr int EACH = Base::EACH, TILE = Base::TILE;

  // Calls step(place in the tile, row, place in the row, whether it exists). Rows are padded to `sorted`.
  template <class Step> static DEV void each_place(const Params& p, Step step) {
    const u32 sorted = u32(p.sorted), row_tiles = ceil_div<u32>(p.length, TILE), shift = __ffs(sorted) - 1;
    const i64 first_row = i64(blockIdx.x / row_tiles) * (TILE >> shift);
    const u32 start = blockIdx.x % row_tiles * TILE;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const u32 place = i * THREADS + threadIdx.x, position = start + (place & (sorted - 1));
      const i64 row = first_row + (place >> shift);
      step(place, row, position, row < p.rows && position < p.length);
    }
  }

  static DEV void run(const Params& p) {
    __shared__ typename Base::Tile tile;
    wait_for_previous_kernel();
    each_place(p, [&](int place, i64 row, u32 position, bool exists) {
      Item item = Item::last();
      if (exists && p.source) item = p.source[row * p.length + position];
      else if (exists) item = {position, Base::Keys::key_of(StridedRow<typename Spec::T>(p.x, row)[position])};
      tile[place] = item;
    });
    __syncthreads();

    Item own[EACH];
    const int start = threadIdx.x * EACH;
#pragma unroll
    for (int i = 0; i < EACH; ++i) own[i] = tile[start + i];
#pragma unroll
    for (int round = 0; round < EACH; ++round)  // odd-even transposition
#pragma unroll
      for (int i = 0; i + 1 < EACH; ++i)
        if (const Item a = own[i], b = own[i + 1]; i % 2 == round % 2 && b < a) own[i] = b, own[i + 1] = a;
    Base::put_back(tile, own);
    for (int half = EACH; half < int(p.sorted); half *= 2) {
      const int first = start & -2 * half;
      Base::merge(tile, first, first + half, first + 2 * half, start - first, own);
      Base::put_back(tile, own);
    }
    each_place(p, [&](int place, i64 row, u32 position, bool exists) {
      if (exists) Base::write(p, row, position, tile[place]);
    });
  }
};

// A block makes one tile of the merger.
template <class Spec, int RANK, int THREADS> struct MergeStretches : MergeSort<Spec, RANK, THREADS> {
  using Base = MergeSort<Spec, RANK, THREADS>;
  using Params = typename Base::Params;
  using Item = typename Base::Item;
  static constexpr int EACH = Base::EACH, TILE = Base::TILE;

  // How many of the merger's first `count` items are a's. A warp tries 32 places at a time.
  static DEV u32 share_of_first(const Item* a, u32 a_length, const Item* b, u32 b_length, u32 count) {
    u32 low = count > b_length ? count - b_length : 0, high = least(count, a_length);
    while (low < high) {
      const u32 step = ceil_div(high - low, 32u), taken = low + threadIdx.x % 32 * step;
      const u32 too_few = __popc(__ballot_sync(ALL_LANES, taken < high && a[taken] < b[count - 1 - taken]));
      high = least(high, low + too_few * step);
      if (too_few) low += (too_few - 1) * step + 1;
    }
    return low;
  }

  static DEV void run(const Params& p) {
    __shared__ typename Base::Tile tile;
    __shared__ u32 shares[2];
    const u32 length = u32(p.length), half = u32(p.sorted / 2), row_tiles = ceil_div<u32>(length, TILE);
    const u32 row = blockIdx.x / row_tiles, start = blockIdx.x % row_tiles * TILE, skipped = start & (2 * half - 1);
    const u32 first = start - skipped, a_length = least(half, length - first),
              b_length = least(half, length - first - a_length);
    const int count = least<u32>(TILE, length - start);
    const Item *a = p.source + row * p.length + first, *b = a + a_length;
    wait_for_previous_kernel();
    if (const int warp = threadIdx.x / 32; warp < 2) {
      const u32 share = share_of_first(a, a_length, b, b_length, skipped + warp * count);
      if (threadIdx.x % 32 == 0) shares[warp] = share;
    }
    __syncthreads();

    const int middle = shares[1] - shares[0];
    a += shares[0], b += skipped - shares[0];
    Item own[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const int place = least<int>(i * THREADS + threadIdx.x, count - 1);
      own[i] = *(place < middle ? a + place : b + (place - middle));
    }
#pragma unroll
    for (int i = 0; i < EACH; ++i) tile[i * THREADS + threadIdx.x] = own[i];
    __syncthreads();
    Base::merge(tile, 0, middle, count, least<int>(threadIdx.x * EACH, count), own);
    Base::put_back(tile, own);
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (const int place = i * THREADS + threadIdx.x; place < count) Base::write(p, row, start + place, tile[place]);
  }
};
