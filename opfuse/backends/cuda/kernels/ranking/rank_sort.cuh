// kernel.sort of very short rows, or of few short ones: each item counts the lesser items of its row, which is its
// place. That is quadratic work, but it has no steps that wait for each other, and no padding.
#pragma once
#include "kernels/ranking/rows.cuh"

// Neighbouring threads go along a row, or across the rows where those are closer in memory.
template <class Spec, int RANK, bool READS_ACROSS, bool WRITES_ACROSS, bool IS_SELECTED> struct RankSort {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 8;
  using T = typename Spec::T;
  using Keys = typename SortRows<Spec, RANK>::Keys;
  using Item = typename Keys::Item;

  struct Params {
#include "kernels/ranking/sort.py:RankSortParams"
  };

  // This thread's item among the block's rows.
  template <bool ACROSS> struct Place {
    u32 row, position, slot, at[RANK];
    bool exists;

    DEV Place(const Params& p) {
      u32 major = threadIdx.x;
      const u32 minor = divide(major, ACROSS ? p.tile_rows : p.sizes[RANK - 1]), length = u32(p.sizes[RANK - 1].size);
      const u32 own = ACROSS ? minor : major;
      row = blockIdx.x * u32(p.tile_rows.size) + own, position = ACROSS ? major : minor, slot = own * length + position;
      exists = (ACROSS ? position < length : own < u32(p.tile_rows.size)) && row < u32(p.rows.count);
      unravel<0, RANK - 1>(row, p.sizes, at);
    }

    template <class Element> DEV Element& in(const Operand<RANK>& operand, u32 index) {
      return at[RANK - 1] = index, *operand.template address<Element, i32>(at);
    }
  };

  static DEV void run(const Params& p) {
    __shared__ Item items[THREADS], sorted[THREADS];
    const u32 length = u32(p.sizes[RANK - 1].size);
    prefetch_params(p);
    Place<READS_ACROSS> from(p);
    Place<false> own(p);
    Place<WRITES_ACROSS> to(p);
    wait_for_previous_kernel();
    if (from.exists && IS_SELECTED) items[from.slot] = p.source[from.row * length + from.position];
    else if (from.exists)
      items[from.slot] = {from.position, Keys::key_of(from.template in<T>(p.rows.x, from.position))};
    __syncthreads();
    if (own.exists) {
      const Item item = items[own.slot], *row = items + (own.slot - own.position);
      u32 place = own.slot - own.position;
#pragma unroll 4
      for (u32 other = 0; other < length; ++other) place += row[other] < item;
      sorted[place] = item;
    }
    __syncthreads();
    if (!to.exists || to.position >= u32(p.rows.values.sizes[RANK - 1])) return;
    const Item item = sorted[to.slot];
    to.template in<typename Spec::Index>(p.rows.indices, to.position) = item.index;
    const T value = Keys::is_lossy(item.key) ? to.template in<T>(p.rows.x, item.index) : Keys::value_of(item.key);
    to.template in<T>(p.rows.values, to.position) = value;
  }
};
