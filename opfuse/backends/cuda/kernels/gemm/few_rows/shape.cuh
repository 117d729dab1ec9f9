// How the few-row GEMM divides its work. configs.py chooses the numbers.
#pragma once
#include "device/shared_tiles.cuh"

// A *strip* is 8 columns of one B operand: the width of an mma. A *k-block* is 128 bytes of a column, and a *k-tile* is
// K_BLOCKS of those. A and B are stored in 16-bit floats of one type, or else B or both are 8-bit codes.
//
// A cluster computes STRIPS strips for all the rows, of which there are at most ROWS. Each of its SPLITS blocks takes a
// range of k-tiles. In a block, WARPS_K warps take those in turn, for the same WARP_STRIPS strips.
template <class A_, class B_, int ROWS_, int WARP_STRIPS_, int WARPS_K_, int K_BLOCKS_, int STAGES_, int SPLITS_>
struct FewRowShape {
  using A = A_;
  using B = B_;
  using T = Either<is_half<A>, A, f16>;  // in which they are multiplied
  static constexpr int PIECE_K = 16 / sizeof(B), BLOCK_K = 8 * PIECE_K;
  static constexpr int ROWS = ROWS_, WARP_STRIPS = WARP_STRIPS_, WARPS_K = WARPS_K_, K_BLOCKS = K_BLOCKS_;
  static constexpr int STAGES = STAGES_, SPLITS = SPLITS_, WARPS = 8, THREADS = 32 * WARPS;
  static constexpr int STRIPS = WARP_STRIPS * WARPS / WARPS_K, TILE_K = BLOCK_K * K_BLOCKS;
  static constexpr int BLOCK_BYTES = 8 * SWIZZLE_BYTES;  // a strip's k-block, which is a swizzled tile
  static constexpr int STRIP_BYTES = K_BLOCKS * BLOCK_BYTES, STAGE_BYTES = WARP_STRIPS * STRIP_BYTES;

  static DEV int warp() { return shuffle(int(threadIdx.x / 32), 0); }
  static DEV int split() { return blockIdx.x % SPLITS; }
};

// A window of A in shared memory: `rows` rows with the elements of K from `begin` up to `end`. Those past the
// end of K are zeros. The rows are padded, so that a warp finds them in different banks.
template <class Shape> struct StagedA {
  static constexpr int SIZE = sizeof(typename Shape::A), PADDING = SIZE * Shape::PIECE_K;

  u32 address;
  int rows, begin, end;

  DEV int pitch() const { return SIZE * (end - begin) + PADDING; }
  DEV u32 at(int row, int k) const { return address + row * pitch() + SIZE * (k - begin); }

  // Returns the next window. They alternate between two buffers, of which the first is at `buffers`.
  DEV StagedA next(u32 buffers) const {
    return {address == buffers ? buffers + rows * pitch() : buffers, rows, end, 2 * end - begin};
  }
};

// The scales of a block's k-blocks, in shared memory: those of each row of A, and then those of each strip.
template <class Shape> struct ScaleTable {
  f32* data;
  int k_blocks;

  DEV f32& of_row(int row, int k_block) const { return data[row * (k_blocks | 1) + k_block]; }
  DEV f32& of_strip(int strip, int k_block) const { return of_row(Shape::ROWS + strip, k_block); }
  DEV int bytes() const { return ceil_div((Shape::ROWS + Shape::STRIPS) * (k_blocks | 1), 4) * 16; }
};
