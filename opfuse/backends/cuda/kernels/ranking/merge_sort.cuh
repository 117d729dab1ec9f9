// kernel.sort of short rows: a merge sort in shared memory. A block takes as many rows as fill its tile.
#pragma once
#include "kernels/ranking/rows.cuh"

template <class Spec, int RANK> struct MergeSort {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 8, PER_THREAD = 8, TILE = THREADS * PER_THREAD;
  using Item = typename SortRows<Spec, RANK>::Item;

  struct Params {
#include "kernels/ranking/sort.py:BlockSortParams"
  };

  // Padded to avoid bank conflicts when each thread accesses PER_THREAD consecutive items.
  struct Tile {
    Item items[TILE + TILE / 16 + 1];
    DEV Item& operator[](int i) { return items[i + i / 16]; }
  };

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

  // Calls step(slot in the tile, row, index in the row) for this thread's slots.
  template <class Step> static DEV void for_each_slot(const Params& p, Step step) {
    const u32 padded = u32(p.padded), shift = __ffs(padded) - 1;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const u32 slot = i * THREADS + threadIdx.x;
      step(slot, i64(blockIdx.x) * (TILE >> shift) + (slot >> shift), slot & (padded - 1));
    }
  }

  static DEV void run(const Params& p) {
    __shared__ Tile tile;
    wait_for_previous_kernel();
    for_each_slot(p, [&](int slot, i64 row, u32 position) {
      Item item[1];
      p.rows.reader(p.source, least(row, p.rows.count - 1)).read(item, u32(p.rows.length), [&](int) {
        return position;
      });
      tile[slot] = *item;
    });
    __syncthreads();

    Item own[PER_THREAD];
    const int start = threadIdx.x * PER_THREAD, padded = int(p.padded);
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) own[i] = tile[start + i];
#pragma unroll
    for (int round = 0; round < PER_THREAD; ++round) {  // odd-even transposition, within each row
      if (round == padded) break;
#pragma unroll
      for (int i = 0; i + 1 < PER_THREAD; ++i)
        if (const Item a = own[i], b = own[i + 1]; i % 2 == round % 2 && (i + 1 & padded - 1) && b < a)
          own[i] = b, own[i + 1] = a;
    }
    store_to_tile(tile, own);
    for (int half = PER_THREAD; half < padded; half *= 2) {
      const int first = start & -2 * half;
      merge(tile, first, first + half, first + 2 * half, start - first, own);
      store_to_tile(tile, own);
    }
    for_each_slot(p, [&](int slot, i64 row, u32 position) {
      if (row < p.rows.count) p.rows.writer(row).write(position, tile[slot]);
    });
  }
};
