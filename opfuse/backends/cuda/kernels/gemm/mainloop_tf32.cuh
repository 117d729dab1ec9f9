// Hopper's main loop for a tf32 A that is M-major, such as the pixels of an NCHW image. wgmma transposes only 16-bit
// operands, so the consumers read A from shared memory into registers.
#pragma once
#include "kernels/gemm/gemm_sm90.cuh"

// A k-block of A is a swizzled tile for every 32 rows, with a line for each k. TMA has rounded it to tf32.
template <class Base> struct TransposingMainloop : Base {
  using Tile = typename Base::Tile;
  using Accumulators = typename Base::Accumulators;
  static constexpr int SLABS = Tile::SLABS_PER_CONSUMER, BYTES_OF_32_ROWS = 32 * SWIZZLE_BYTES;
  static constexpr int STEPS = 2;  // of 8 along K, in a group of wgmma. One group's A loads while the other multiplies
  static_assert(Tile::M % 64 == 0);

  // Reads this warp's 16 x 8 fragment. Odd lanes start with its second half of K, which avoids bank conflicts.
  static DEV void read(u32 (&fragment)[4], u32 tile) {
    const u32 lane = threadIdx.x % 32, is_odd = lane % 2;
    u32 values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 row = threadIdx.x / 32 % 2 * 16 + lane / 4 + i % 2 * 8, k = lane % 4 + (i / 2 ^ is_odd) * 4;
      const u32 address = tile + swizzled_offset(k, row / 4) + row % 4 * 4;
      asm volatile("ld.shared.b32 %0, [%1];" : "=r"(values[i]) : "r"(address) : "memory");
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = is_odd ? values[i ^ 2] : values[i];
  }

  template <class BeforeRelease>
  static DEV void mma(const typename Base::Params&, const GemmWorkTile&, Accumulators& accumulators,
                      typename Base::Cursor& pipeline, int group, int& k_tile, int end, BeforeRelease before_release) {
    const u32 own_rows = group * SLABS * Base::BYTES_OF_64_ROWS + threadIdx.x / 64 % 2 * BYTES_OF_32_ROWS;
#pragma unroll 1
    for (; k_tile < end; ++k_tile) {
      const wgmma::Descriptor<true> b(pipeline.stage() + Base::A_BYTES);
      pipeline.wait_until_full();
#pragma unroll
      for (int first = 0; first < Base::STAGE_K / 8; first += STEPS) {
        const u32 a = pipeline.stage() + own_rows + first / 4 * Base::A_BLOCK_BYTES + first % 4 * 8 * SWIZZLE_BYTES;
        u32 fragments[STEPS * SLABS][4];
#pragma unroll
        for (int i = 0; i < STEPS * SLABS; ++i) {
          read(fragments[i], a + i / SLABS * 8 * SWIZZLE_BYTES + i % SLABS * Base::BYTES_OF_64_ROWS);
          wgmma::pin(fragments[i]);
        }
        wgmma::fence();
#pragma unroll
        for (int i = 0; i < STEPS * SLABS; ++i) {
          const int step = first + i / SLABS;
          wgmma::multiply_tf32_fragment(reinterpret_cast<typename Base::SlabAccumulators*>(accumulators)[i % SLABS],
                                        fragments[i], b.at(step % 4, step / 4 * Base::B_BLOCK_BYTES), step || k_tile);
        }
        wgmma::commit();
        if (first == 0 && k_tile == 0) before_release();
        wgmma::wait<1>();
        if (first == 0) pipeline.release_held();
      }
      pipeline.hold_and_advance();
    }
  }
};
