// Three ways in which a warp of the tiled GEMM multiplies M rows of A by N columns of B, from PaddedTiles.
//
// multiply() adds STEP elements of K, promote() ends a k-tile, and each() calls step(row, column, accumulator).
#pragma once
#include "kernels/gemm/padded_tiles.cuh"

// A thread's COUNT rows of a tile, by RUN along K, where LANES threads take different rows. It reads vectors along
// whichever axis is contiguous, so the rows that it gets depend on the layout.
template <class Tile, int COUNT, int RUN, int LANES> struct FactorRows {
  using T = typename Tile::T;
  static constexpr int RUN_ROWS = Tile::K_MAJOR ? 1 : least(RUN, COUNT), RUN_DEPTH = Tile::K_MAJOR ? RUN : 1;
  using Run = Packed<T, RUN_ROWS * RUN_DEPTH>;
  Run runs[COUNT / RUN_ROWS][RUN / RUN_DEPTH];

  static DEV int row(int lane, int i) { return (i / RUN_ROWS * LANES + lane) * RUN_ROWS + i % RUN_ROWS; }

  DEV FactorRows(Tile& tile, int first_row, int lane, int first_k) {
#pragma unroll
    for (int i = 0; i < COUNT; i += RUN_ROWS)
#pragma unroll
      for (int k = 0; k < RUN; k += RUN_DEPTH)
        runs[i / RUN_ROWS][k / RUN_DEPTH] =
            *reinterpret_cast<Run*>(tile.address(first_row + row(lane, i), first_k + k));
  }

  DEV Compute<T> at(int i, int k) const {
    return runs[i / RUN_ROWS][k / RUN_DEPTH].widened(i % RUN_ROWS + k % RUN_DEPTH);
  }
};

// Multiplies on the ordinary cores, in any type. The lanes form an 8 x 4 grid.
template <class TileA, class TileB, class Accumulator, int M, int N> struct SimtWarp {
  static constexpr int ROWS = M / 8, COLUMNS = N / 4, STEP = sizeof(Accumulator) == 8 ? 2 : 4;
  static constexpr bool PROMOTES = is_same<Accumulator, f32>;  // summing in two levels keeps a long K accurate
  using RowsOfA = FactorRows<TileA, ROWS, STEP, 8>;
  using RowsOfB = FactorRows<TileB, COLUMNS, STEP, 4>;
  Accumulator sums[ROWS * COLUMNS] = {}, totals[ROWS * COLUMNS] = {};

  DEV void multiply(TileA& tile_a, int row, TileB& tile_b, int column, int first_k) {
    const RowsOfA a(tile_a, row, threadIdx.x % 32 / 4, first_k);
    const RowsOfB b(tile_b, column, threadIdx.x % 4, first_k);
#pragma unroll
    for (int k = 0; k < STEP; ++k)
#pragma unroll
      for (int i = 0; i < ROWS * COLUMNS; ++i)
        sums[i] = op::add(sums[i], op::mul(Accumulator(a.at(i / COLUMNS, k)), Accumulator(b.at(i % COLUMNS, k))));
  }

  DEV void promote() {
#pragma unroll
    for (int i = 0; PROMOTES && i < ROWS * COLUMNS; ++i) totals[i] += sums[i], sums[i] = 0;
  }

  template <class Step> DEV void each(Step step) const {
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i)
      step(RowsOfA::row(threadIdx.x % 32 / 4, i / COLUMNS), RowsOfB::row(threadIdx.x % 4, i % COLUMNS),
           PROMOTES ? totals[i] : sums[i]);
  }
};

// Multiplies on the f64 tensor cores. Where those are as fast as the f32 cores, they also serve f32: widening is exact,
// so this keeps every infinity, NaN and denormal, and one instruction replaces 32.
template <class TileA, class TileB, class, int M, int N> struct F64Warp {
  static constexpr int ROWS = M / 8, COLUMNS = N / 8, STEP = 8;
  using RowsOfA = FactorRows<TileA, ROWS, 2, 8>;
  using RowsOfB = FactorRows<TileB, COLUMNS, 2, 8>;
  f64 sums[ROWS / 2][COLUMNS][4] = {};

  // Returns the lane whose rows one of mma's eight groups reads. Reversing the bits avoids bank conflicts.
  template <class Tile> static DEV int lane_of(int group) { return Tile::K_MAJOR ? __brev(group) >> 29 : group; }

  DEV void multiply(TileA& tile_a, int row, TileB& tile_b, int column, int first_k) {
    const int group = threadIdx.x % 32 / 4, k = first_k + threadIdx.x % 4 * 2;
    const RowsOfA a(tile_a, row, lane_of<TileA>(group), k);
    const RowsOfB b(tile_b, column, lane_of<TileB>(group), k);
#pragma unroll
    for (int i = 0; i < ROWS; i += 2)
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j)
        mma_f64(sums[i / 2][j], {f64(a.at(i, 0)), f64(a.at(i + 1, 0)), f64(a.at(i, 1)), f64(a.at(i + 1, 1))},
                {f64(b.at(j, 0)), f64(b.at(j, 1))});
  }

  DEV void promote() {}

  template <class Step> DEV void each(Step step) const {
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
      for (int j = 0; j < 2 * COLUMNS; ++j)
        step(RowsOfA::row(lane_of<TileA>(threadIdx.x % 32 / 4), i),
             RowsOfB::row(lane_of<TileB>(threadIdx.x % 4 * 2 + j % 2), j / 2), sums[i / 2][j / 2][i % 2 * 2 + j % 2]);
  }
};

// Multiplies 16-bit floats on the tensor cores.
template <class TileA, class TileB, class, int M, int N> struct HalfWarp {
  static constexpr int DOWN = M / 16, ACROSS = N / 16, STEP = 16;
  f32 fragments[DOWN * ACROSS][8] = {};

  // mma expects the four 8 x 8 blocks of A with M varying fastest, and those of B with K varying fastest.
  template <bool IS_B, class Tile> static DEV void read(u32 (&pairs)[4], Tile& tile, int row, int k) {
    const int line = threadIdx.x % 8, block = threadIdx.x % 32 / 8;
    row += 8 * (IS_B ? block / 2 : block % 2) + (Tile::K_MAJOR ? line : 0);
    k += 8 * (IS_B ? block % 2 : block / 2) + (Tile::K_MAJOR ? 0 : line);
    load_fragment<!Tile::K_MAJOR>(pairs, shared_address(tile.address(row, k)));
  }

  DEV void multiply(TileA& tile_a, int row, TileB& tile_b, int column, int first_k) {
    u32 a[DOWN][4], b[ACROSS][4];
#pragma unroll
    for (int i = 0; i < DOWN; ++i) read<false>(a[i], tile_a, row + 16 * i, first_k);
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) read<true>(b[j], tile_b, column + 16 * j, first_k);
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS; ++i)
      multiply_fragments<typename TileA::T>(fragments[i], a[i / ACROSS], b[i % ACROSS]);
  }

  DEV void promote() {}

  template <class Step> DEV void each(Step step) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int fragment = 0; fragment < DOWN * ACROSS; ++fragment)
#pragma unroll
      for (int i = 0; i < 8; ++i)
        step(fragment / ACROSS * 16 + lane / 4 + i / 2 % 2 * 8,
             fragment % ACROSS * 16 + lane % 4 * 2 + i / 4 * 8 + i % 2, fragments[fragment][i]);
  }
};
