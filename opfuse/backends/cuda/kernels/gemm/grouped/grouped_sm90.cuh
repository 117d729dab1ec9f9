// What Hopper's grouped GEMM adds to a main loop: a gather of A's rows, and products whose columns alternate in B.
#pragma once
#include "device/ampere.cuh"
#include "kernels/gemm/gemm_sm90.cuh"
#include "kernels/gemm/grouped/scheduler.cuh"

// Hopper's TMA cannot gather, so two producer warps load A by cp.async, while a third loads B by TMA. `Index` is the
// type of the list of rows, or void if the rows are in order: few rows load faster this way than as a box.
template <class Base, class Index> struct GatheringMainloop : Base {
  using Tile = typename Base::Tile;
  using T = typename Base::ElementA;
  static constexpr int GATHERERS = 64, ROWS_AT_ONCE = GATHERERS / 8, PASSES = Tile::M / ROWS_AT_ONCE;
  static constexpr int CHUNK = 16 / sizeof(T);
  static constexpr u32 NO_ROW = ~0u;

  struct Params {
#include "kernels/gemm/grouped/tensor_cores.py:GatheringParams"

    DEV operator const typename Base::Params&() const { return base; }
  };

  // Returns where a row of the tile starts in A, in chunks of 16 bytes.
  static DEV u32 start_of_row(const Params& p, const GemmWorkTile& tile, int row) {
    if constexpr (is_same<Index, void>) {
      return row < tile.row_end ? row * u32(p.chunks_per_row) : NO_ROW;
    } else {
      const i64 index = *p.rows.template address<Index>({least(row, tile.row_end - 1)});
      const bool exists = row < tile.row_end && u64(index) < u64(p.indices);
      return exists ? u32(index) / p.repeats * u32(p.chunks_per_row) : NO_ROW;
    }
  }

  // Each thread copies one chunk of every eighth row, and the full barrier counts its arrival once they have landed.
  static DEV void gather(const Params& p, const GemmWorkTile& tile, typename Base::Cursor& pipeline) {
    const int first_row = threadIdx.x % GATHERERS / 8, chunk = threadIdx.x % 8;
    u32 starts[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) starts[pass] = start_of_row(p, tile, tile.row + first_row + pass * ROWS_AT_ONCE);
    const uint4* source = static_cast<const uint4*>(p.data) + tile.k_begin / CHUNK + chunk;
#pragma unroll 1
    for (int left = tile.k_end - tile.k_begin; left > 0; pipeline.advance()) {
      Barrier& full = pipeline.wait_until_empty();
      const u32 target = pipeline.stage() + swizzled_offset(first_row, chunk);
#pragma unroll
      for (int block = 0; block < Base::STAGE_K / Base::BLOCK_K; ++block, left -= Base::BLOCK_K, source += 8)
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass)
          copy_async_or_zeros(target + block * Base::A_BLOCK_BYTES + pass * ROWS_AT_ONCE * SWIZZLE_BYTES,
                              source + starts[pass], starts[pass] != NO_ROW && chunk * CHUNK < left);
      full.arrive_after_copies();
    }
  }
};

// A dual GEMM whose two B operands are the even and the odd columns of one matrix. That is multiplied as it lies, and
// then the four lanes that share a row trade accumulators, until each product has its half of them.
template <class Base, bool ODD_FIRST> struct InterleavedMainloop : Base {
  using Tile = typename Base::Tile;
  static_assert(Tile::PRODUCTS == 2 && !Tile::PING_PONG);

  template <bool IS_A>
  static DEV void load(const typename Base::Params& p, const GemmWorkTile& tile, typename Base::Cursor& pipeline,
                       Sharers& sharers) {
    Base::template load<IS_A>(p, tile.moved(0, tile.column), pipeline, sharers);
  }

  static DEV void finish(const typename Base::Params&, const GemmWorkTile&, typename Base::Accumulators& all, int) {
    constexpr int HELD = Tile::N / 2;
    const int lane = threadIdx.x % 32, is_odd = lane % 2, is_late = lane / 2 % 2;
    const int source = lane / 4 * 4 + 2 * is_odd + is_late;
    typename Base::Accumulators sorted;
#pragma unroll
    for (int i = 0; i < Tile::SLABS_PER_CONSUMER * HELD / 2; ++i) {
      const int slab = i / (HELD / 2), pair = i % (HELD / 2) / 4, half = i / 2 % 2, product = i % 2;
      const auto* own = all + slab * HELD + 8 * pair + 2 * half + (product ^ ODD_FIRST);  // own[4] is eight columns further on
      // Without the pin the compiler holds the accumulators as integers, and each copy back waits for a wgmma.
      TensorCoreAccumulator<typename Base::ElementA> sent[] = {own[0], own[4]};
      wgmma::pin(sent);
      const auto first = shuffle(is_odd ? sent[1] : sent[0], source);
      const auto second = shuffle(is_odd ? sent[0] : sent[1], source ^ 1);
      auto* target = sorted + slab * HELD + product * (HELD / 2) + 4 * pair + 2 * half;
      target[0] = is_late ? second : first, target[1] = is_late ? first : second;
    }
#pragma unroll
    for (int i = 0; i < Tile::SLABS_PER_CONSUMER * HELD; ++i) all[i] = sorted[i];
  }
};
