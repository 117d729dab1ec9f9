// What the tiled and the direct GEMM share. Both read A and B in place, whatever their strides and alignment.
#pragma once
#include "kernels/gemm/epilogue_vector.cuh"

// How to load A or B: in runs of WIDTH elements, along K or else along m or n. With a WIDTH over 1, runs are contiguous
// and aligned, and none crosses the end of its axis. With IS_CACHED, even the widest copies go through L1.
template <class Element_, bool K_MAJOR_, int WIDTH_, bool IS_CACHED_>
struct StridedLayout : GemmOperand<Element_, K_MAJOR_> {
  static constexpr int WIDTH = WIDTH_;
  static constexpr bool IS_CACHED = IS_CACHED_;

  // Returns the distance in elements between neighbouring rows of A or columns of B, and between neighbours along K.
  static DEV i64 row_stride(const Operand<4>& operand) { return !K_MAJOR_ && WIDTH > 1 ? 1 : operand.strides[2]; }
  static DEV i64 k_stride(const Operand<4>& operand) { return K_MAJOR_ && WIDTH > 1 ? 1 : operand.strides[3]; }
};

// A tile of the output over a range of K, which may be empty. Unlike a GemmWorkTile, it has no limit on sizes.
struct StridedTile {
  i64 outer, inner, row, column, k_begin, k_end, output_outer;
};

template <class Body> struct StridedParams {
#include "kernels/gemm/strided.py:StridedParams"

  DEV i64 m() const { return a.sizes[2]; }
  DEV i64 n() const { return b[0].sizes[2]; }

  // Returns tile number `index`, where tiles are ROWS x COLUMNS. Past the last tile, the range of K is empty.
  // A tile's rows are SPACING apart, and that many tiles interleave. One of those may have no rows.
  template <int ROWS, int COLUMNS, int SPACING = 1> DEV StridedTile tile(i64 index) const {
    const i64 down = ceil_div<i64>(m(), ROWS * SPACING) * SPACING, across = ceil_div<i64>(n(), COLUMNS);
    const i64 counts[] = {0, a.sizes[0], a.sizes[1], goes_down ? across : down, goes_down ? down : across};
    i64 at[5];
    unravel<0, 5>(index, counts, at);
    const i64 k_begin = at[0] * k_per_split;
    const u64 place = goes_down ? at[4] : at[3];
    const i64 row = place / SPACING * SPACING * ROWS + place % SPACING, column = (goes_down ? at[3] : at[4]) * COLUMNS;
    return {at[1], at[2], row, column, k_begin, least(k_begin + k_per_split, a.sizes[3]), at[0] * a.sizes[0] + at[1]};
  }
};
