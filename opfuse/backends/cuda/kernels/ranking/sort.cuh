// kernel.sort: a merge sort. SortTiles sorts tiles in shared memory, and packs several short rows into a tile. For
// longer rows, each launch of MergeRuns then merges pairs of sorted runs. `Spec` gives the element T and DESCENDING.
#pragma once
#include "kernels/ranking/order.cuh"

template <class Spec, int RANK, int THREADS_> struct MergeSort {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1024 / THREADS, PER_THREAD = 8, TILE = THREADS * PER_THREAD;
  using T = typename Spec::T;
  using Keys = Order<T, Spec::DESCENDING>;
  using Item = typename Keys::Item;

  struct Params {
#include "kernels/ranking/family.py:SortParams"
  };

  // Padded to avoid bank conflicts when each thread accesses PER_THREAD consecutive items.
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
          Keys::is_lossy(item.key) ? StridedRow<T>(p.x, row)[item.index] : Keys::value_of(item.key);
    }
  }

  // Merges the sorted runs [first, middle) and [middle, end), and returns PER_THREAD items of the result, from index
  // `diagonal` on. A binary search along that diagonal finds where the merge path crosses it.
  static DEV void merge(Tile& tile, int first, int middle, int end, int diagonal, Item (&merged)[PER_THREAD]) {
    int low = greatest(diagonal - (end - middle), 0), high = least(diagonal, middle - first);
    while (low < high) {
      const int taken = (low + high) / 2;
      if (tile[first + taken] < tile[middle + diagonal - 1 - taken]) low = taken + 1;
      else high = taken;
    }
    int left = first + low, right = middle + diagonal - low;
    Item a = left < middle ? tile[left] : Item::last(), b = right < end ? tile[right] : Item::last();
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const bool takes_left = a < b;
      merged[i] = takes_left ? a : b;
      const int next = takes_left ? ++left : ++right;
      const Item fetched = next < (takes_left ? middle : end) ? tile[next] : Item::last();
      if (takes_left) a = fetched;
      else b = fetched;
    }
  }

  static DEV void store_to_tile(Tile& tile, const Item (&own)[PER_THREAD]) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) tile[threadIdx.x * PER_THREAD + i] = own[i];
    __syncthreads();
  }
};

template <class Spec, int RANK, int THREADS> struct SortTiles : MergeSort<Spec, RANK, THREADS> {
  using Base = MergeSort<Spec, RANK, THREADS>;
  using Params = typename Base::Params;
  using Item = typename Base::Item;
  static constexpr int PER_THREAD = Base::PER_THREAD, TILE = Base::TILE;

  // Calls step(slot in the tile, row, index in the row, in_bounds) for this thread's slots. Rows are padded to
  // `sorted`.
  template <class Step> static DEV void for_each_slot(const Params& p, Step step) {
    const u32 sorted = u32(p.sorted), row_tiles = ceil_div<u32>(p.length, TILE), shift = __ffs(sorted) - 1;
    const i64 first_row = i64(blockIdx.x / row_tiles) * (TILE >> shift);
    const u32 start = blockIdx.x % row_tiles * TILE;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const u32 slot = i * THREADS + threadIdx.x, position = start + (slot & (sorted - 1));
      const i64 row = first_row + (slot >> shift);
      step(slot, row, position, row < p.rows && position < p.length);
    }
  }

  static DEV void run(const Params& p) {
    __shared__ typename Base::Tile tile;
    wait_for_previous_kernel();
    for_each_slot(p, [&](int slot, i64 row, u32 position, bool in_bounds) {
      Item item = Item::last();
      if (in_bounds && p.source) item = p.source[row * p.length + position];
      else if (in_bounds) item = {position, Base::Keys::key_of(StridedRow<typename Spec::T>(p.x, row)[position])};
      tile[slot] = item;
    });
    __syncthreads();

    Item own[PER_THREAD];
    const int start = threadIdx.x * PER_THREAD;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) own[i] = tile[start + i];
#pragma unroll
    for (int round = 0; round < PER_THREAD; ++round)  // odd-even transposition
#pragma unroll
      for (int i = 0; i + 1 < PER_THREAD; ++i)
        if (const Item a = own[i], b = own[i + 1]; i % 2 == round % 2 && b < a) own[i] = b, own[i + 1] = a;
    Base::store_to_tile(tile, own);
    for (int half = PER_THREAD; half < int(p.sorted); half *= 2) {
      const int first = start & -2 * half;
      Base::merge(tile, first, first + half, first + 2 * half, start - first, own);
      Base::store_to_tile(tile, own);
    }
    for_each_slot(p, [&](int slot, i64 row, u32 position, bool in_bounds) {
      if (in_bounds) Base::write(p, row, position, tile[slot]);
    });
  }
};

// Merges pairs of sorted runs. Each block produces one tile of the output.
template <class Spec, int RANK, int THREADS> struct MergeRuns : MergeSort<Spec, RANK, THREADS> {
  using Base = MergeSort<Spec, RANK, THREADS>;
  using Params = typename Base::Params;
  using Item = typename Base::Item;
  static constexpr int PER_THREAD = Base::PER_THREAD, TILE = Base::TILE;

  // Returns how many of the first `count` merged items come from a. The warp searches 32 positions at a time.
  static DEV u32 merge_path(const Item* a, u32 a_length, const Item* b, u32 b_length, u32 count) {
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
    __shared__ u32 splits[2];
    const u32 length = u32(p.length), half = u32(p.sorted / 2), row_tiles = ceil_div<u32>(length, TILE);
    const u32 row = blockIdx.x / row_tiles, start = blockIdx.x % row_tiles * TILE, diagonal = start & (2 * half - 1);
    const u32 first = start - diagonal, a_length = least(half, length - first),
              b_length = least(half, length - first - a_length);
    const int count = least<u32>(TILE, length - start);
    const Item *a = p.source + row * p.length + first, *b = a + a_length;
    wait_for_previous_kernel();
    if (const int warp = threadIdx.x / 32; warp < 2) {
      const u32 split = merge_path(a, a_length, b, b_length, diagonal + warp * count);
      if (threadIdx.x % 32 == 0) splits[warp] = split;
    }
    __syncthreads();

    const int middle = splits[1] - splits[0];
    a += splits[0], b += diagonal - splits[0];
    Item own[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const int slot = least<int>(i * THREADS + threadIdx.x, count - 1);
      own[i] = *(slot < middle ? a + slot : b + (slot - middle));
    }
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) tile[i * THREADS + threadIdx.x] = own[i];
    __syncthreads();
    Base::merge(tile, 0, middle, count, least<int>(threadIdx.x * PER_THREAD, count), own);
    Base::store_to_tile(tile, own);
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
      if (const int slot = i * THREADS + threadIdx.x; slot < count) Base::write(p, row, start + slot, tile[slot]);
  }
};
