// Hopper's main loop for true f32, emulated on the bf16 tensor cores. Its operands are those of bf16_terms.cuh.
#pragma once
#include "kernels/gemm/bf16_terms.cuh"
#include "kernels/gemm/gemm_sm90.cuh"

// A stage holds the three terms of one k-block. Six of their nine products matter: the rest are below 2^-25 of it.
template <class Base> struct EmulatedMainloop;
template <class A, class B, class Tile, int STAGES>
struct EmulatedMainloop<HopperMainloop<A, B, Tile, bf16_terms::COUNT, STAGES>>
    : HopperMainloop<A, B, Tile, bf16_terms::COUNT, STAGES> {
  using Base = HopperMainloop<A, B, Tile, bf16_terms::COUNT, STAGES>;
  using Accumulators = typename Base::Accumulators;
  using Cursor = typename Base::Cursor;
  static constexpr int COUNT = Tile::N / 2;

  struct Params {
#include "kernels/gemm/emulated.py:EmulatedParams"
    DEV operator const typename Base::Params&() const { return terms; }
  };

  // Tensor cores truncate as they accumulate, and that error would grow with K. So they sum only one k-block, from the
  // smallest terms up, and the ordinary cores add it to the accumulators.
  template <class BeforeRelease>
  static DEV void mma(const Params&, const GemmWorkTile&, Accumulators& accumulators, Cursor& pipeline, int group,
                      int& k_tile, int end, BeforeRelease before_release) {
    constexpr int PRODUCTS = 6, TERM_OF_A[] = {2, 0, 1, 1, 0, 0}, TERM_OF_B[] = {0, 2, 1, 0, 1, 0};
    constexpr f32 UNSCALE = 1 / (bf16_terms::SCALE * bf16_terms::SCALE);
    Accumulators block = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) accumulators[i] = k_tile ? accumulators[i] : 0;
#pragma unroll 1
    for (; k_tile < end; ++k_tile) {
      const wgmma::Descriptor<A::K_MAJOR> a(pipeline.stage() + group * Base::BYTES_OF_64_ROWS, Base::BYTES_OF_64_ROWS);
      const wgmma::Descriptor<B::K_MAJOR> b(pipeline.stage() + Base::A_BYTES, Base::BYTES_OF_64_ROWS);
      pipeline.wait_until_full();
      wgmma::fence();
#pragma unroll
      for (int step = 0; step < 4 * PRODUCTS; ++step)
        wgmma::multiply<bf16, A::K_MAJOR, B::K_MAJOR>(block, a.at(step % 4, TERM_OF_A[step / 4] * Base::A_BLOCK_BYTES),
                                                      b.at(step % 4, TERM_OF_B[step / 4] * Base::B_BLOCK_BYTES), step);
      wgmma::commit();
      if (k_tile == 0) before_release(), pipeline.release_held();
      pipeline.hold_and_advance();
      Base::mma_tail(block, pipeline);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) accumulators[i] = fmaf(block[i], UNSCALE, accumulators[i]);
    }
  }

  // Returns one of this thread's accumulators, computed in f64 from the f32 operands.
  static DEV f32 recomputed(const Params& p, const GemmWorkTile& tile, int group, int i) {
    const int lane = threadIdx.x % 32, in_tile = i / 4 * 8 + lane % 4 * 2 + i % 2;
    const int row = tile.row + group * 64 + threadIdx.x % WARPGROUP / 32 * 16 + lane / 4 + i / 2 % 2 * 8;
    const int column = tile.column + Tile::matrix_column(in_tile % Tile::COLUMNS);
    const Operand<4>& b = p.b[in_tile / Tile::COLUMNS];
    if (row >= p.a.sizes[2] || column >= b.sizes[2]) return 0;
    const f32* of_a = p.a.template address<f32>({tile.outer, tile.inner, row});
    const f32* of_b = b.address<f32>({tile.outer, tile.inner, column});
    const int end = least(tile.k_end / bf16_terms::COUNT, int(p.a.sizes[3]));
    f64 sum = 0;
#pragma unroll 4
    for (int k = tile.k_begin / bf16_terms::COUNT; k < end; ++k)
      sum += f64(of_a[k * p.a.strides[3]]) * of_b[k * b.strides[3]];
    return f32(sum);
  }

  // If an operand has LARGE values, an accumulator that is not finite may have overflowed only because of the scale.
  static DEV void finish(const Params& p, const GemmWorkTile& tile, Accumulators& accumulators, int group) {
    bool is_finite = true, has_large = false;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) is_finite &= isfinite(accumulators[i]);
    if (__all_sync(ALL_LANES, is_finite)) return;
    for (int i = threadIdx.x % 32; i < p.split_blocks; i += 32) has_large |= p.has_large[i];
    if (!__any_sync(ALL_LANES, has_large)) return;
#pragma unroll 1
    for (int i = 0; i < COUNT; ++i) {  // registers cannot be indexed, so they rotate
      const f32 repaired = isfinite(accumulators[0]) ? accumulators[0] : recomputed(p, tile, group, i);
#pragma unroll
      for (int j = 1; j < COUNT; ++j) accumulators[j - 1] = accumulators[j];
      accumulators[COUNT - 1] = repaired;
    }
    __syncwarp();
  }
};
