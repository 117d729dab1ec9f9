// How the few-row GEMM divides its work. configs.py chooses the numbers.
#pragma once
#include "device/shared_tiles.cuh"

// A *strip* is 8 columns of one B operand: the width of an mma. A *k-tile* is K_BLOCKS times 64 elements of K.
//
// A cluster computes STRIPS strips for all the rows, of which there are at most ROWS. Each of its SPLITS blocks takes a
// range of k-tiles. In a block, WARPS_K warps take those in turn, for the same WARP_STRIPS strips.
template <class T_, int ROWS_, int WARP_STRIPS_, int WARPS_K_, int K_BLOCKS_, int STAGES_, int SPLITS_>
struct FewRowShape {
  using T = T_;
  static constexpr int ROWS = ROWS_, WARP_STRIPS = WARP_STRIPS_, WARPS_K = WARPS_K_, K_BLOCKS = K_BLOCKS_;
  static constexpr int STAGES = STAGES_, SPLITS = SPLITS_, WARPS = 8, THREADS = 32 * WARPS;
  static constexpr int STRIPS = WARP_STRIPS * WARPS / WARPS_K, TILE_K = 64 * K_BLOCKS;
  static constexpr int BLOCK_BYTES = 8 * SWIZZLE_BYTES;  // a strip's k-block, which is a swizzled tile
  static constexpr int STRIP_BYTES = K_BLOCKS * BLOCK_BYTES, STAGE_BYTES = WARP_STRIPS * STRIP_BYTES;

  static DEV int warp() { return shuffle(int(threadIdx.x / 32), 0); }
  static DEV int split() { return blockIdx.x % SPLITS; }
};

// A window of A in shared memory: `rows` rows with the elements of K from `begin` up to `end`. Those past the
// end of K are zeros. The rows are padded, so that ldmatrix finds them in different banks.
struct StagedA {
  u32 address;
  int rows, begin, end;

  DEV int pitch() const { return 2 * (end - begin) + 16; }
  DEV u32 at(int row, int k) const { return address + row * pitch() + 2 * (k - begin); }

  // Returns the next window. They alternate between two buffers, of which the first is at `buffers`.
  DEV StagedA next(u32 buffers) const {
    return {address == buffers ? buffers + rows * pitch() : buffers, rows, end, 2 * end - begin};
  }
};
