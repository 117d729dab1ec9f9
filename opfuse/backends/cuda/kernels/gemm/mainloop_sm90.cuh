// Hopper's GEMM main loop: a producer thread loads A and B into a pipeline by TMA, and consumers multiply by wgmma.
#pragma once
#include "device/hopper.cuh"
#include "device/wgmma.cuh"
#include "kernels/gemm/tile.cuh"

// The producer's or a consumer's position in the pipeline. A consumer holds on to the stage before its current one
// until the asynchronous instructions that read it have finished.
template <int STAGES, int STAGE_BYTES_, int CLUSTER> struct PipelineCursor {
  static constexpr int STAGE_BYTES = STAGE_BYTES_;
  using Barriers = Pipeline<STAGES, CLUSTER>;

  u8 (&stages)[STAGES][STAGE_BYTES];
  Barriers& barriers;
  PipelineState<STAGES> state;
  int held_stage = -1;

  DEV u32 stage() const { return shared_address(stages[state.stage]); }
  DEV Barrier& acquire(u32 bytes) const { return barriers.acquire(state, bytes); }
  DEV void advance() { state.advance(); }
  DEV void wait_until_full() const { barriers.wait_until_full(state); }

  DEV void release_held() {
    if (held_stage >= 0) barriers.release(held_stage);
    held_stage = -1;
  }

  DEV void hold_and_advance() {
    held_stage = state.stage;
    advance();
  }
};

// A stage holds K_BLOCKS k-blocks of A, and then as many of B. A k-block is a swizzled tile with 128 bytes of K.
// A tile may have fewer than wgmma's 64 rows: the others multiply whatever follows in the stage, and are never stored.
template <class A, class B, class Tile_, int K_BLOCKS, int STAGES> struct HopperMainloop {
  using Tile = Tile_;
  using ElementA = typename A::Element;
  using ElementB = typename B::Element;
  static_assert(is_same<ElementA, ElementB>, "this main loop converts neither operand");
  using Accumulators = TensorCoreAccumulator<ElementA>[Tile::N / 2];

  static constexpr int BLOCK_K = SWIZZLE_BYTES / sizeof(ElementA), STAGE_K = K_BLOCKS * BLOCK_K;
  static constexpr int A_BLOCK_BYTES = Tile::M * SWIZZLE_BYTES, B_BLOCK_BYTES = Tile::N * SWIZZLE_BYTES;
  static constexpr int A_BYTES = K_BLOCKS * A_BLOCK_BYTES, STAGE_BYTES = A_BYTES + K_BLOCKS * B_BLOCK_BYTES;
  static constexpr int BYTES_OF_64_ROWS = 64 * SWIZZLE_BYTES, PREFETCH_BYTES = 32768;
  using Cursor = PipelineCursor<STAGES, STAGE_BYTES, Tile::CLUSTER>;

  struct Params {
#include "kernels/gemm/mainloop.py:HopperMainloopParams"
  };

  struct SharedStorage {
    u8 stages[STAGES][STAGE_BYTES];
  };

  // Returns the number of k-tiles, which each fill one stage.
  static DEV int k_tiles(const GemmWorkTile& tile) { return ceil_div(tile.k_end - tile.k_begin, STAGE_K); }

  static DEV void prefetch_descriptors(const Params& p) {
    p.a.prefetch_descriptor();
    p.b[0].prefetch_descriptor();
  }

  // Calls step(tensor map, coordinates, offset in the k-block) for this block's share of one k-block of B.
  template <class Step> static DEV void each_box_of_b(const Params& p, const GemmWorkTile& tile, int k, Step step) {
    constexpr int BOXES = B::K_MAJOR ? greatest(Tile::CLUSTER, Tile::PRODUCTS + Tile::SPLITS_HEAD) : Tile::N / 64;
    constexpr int BOX_N = Tile::N / BOXES;
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      if (box * Tile::CLUSTER / BOXES != blockIdx.x % Tile::CLUSTER) continue;
      const int product = box * BOX_N / Tile::COLUMNS;
      const int n = tile.column + Tile::matrix_column(box * BOX_N % Tile::COLUMNS);
      step(p.b[product], tile.tma_coordinates(p.b_batch_strides + 2 * product, B::K_MAJOR ? k : n, B::K_MAJOR ? n : k),
           box * BOX_N * SWIZZLE_BYTES);
    }
  }

  // One warp prefetches the start of B to L2. L2 is coherent, so this is safe before the previous kernel ends.
  static DEV void prefetch_b(const Params& p, const GemmWorkTile& tile) {
    const int end = least(tile.k_begin + PREFETCH_BYTES / B_BLOCK_BYTES * BLOCK_K, tile.k_end);
    for (int k = tile.k_begin + threadIdx.x % 32 * BLOCK_K; k < end; k += 32 * BLOCK_K)
      each_box_of_b(p, tile, k, [](const TensorMap& map, int4 at, int) { map.prefetch_to_l2(at); });
  }

  static DEV void load_k_block(const Params& p, const GemmWorkTile& tile, int k, u32 a, u32 b, Barrier& full) {
    if constexpr (A::K_MAJOR) {
      p.a.load(a, full, tile.tma_coordinates(p.a_batch_strides, k, tile.row));
    } else {
#pragma unroll
      for (int box = 0; box < Tile::CONSUMERS; ++box)
        p.a.load(a + box * BYTES_OF_64_ROWS, full, tile.tma_coordinates(p.a_batch_strides, tile.row + box * 64, k));
    }
    each_box_of_b(p, tile, k, [&](const TensorMap& map, int4 at, int offset) {
      if constexpr (Tile::M < 64) map.stream(b + offset, full, at);
      else map.load_for_cluster<Tile::CLUSTER>(b + offset, full, at);
    });
  }

  // The producer loads a work tile's operands. It calls near_end() once, 8 k-tiles before the end: what that
  // prefetches has time to reach L2, and is not evicted before its use.
  template <class NearEnd>
  static DEV void load(const Params& p, const GemmWorkTile& tile, Cursor& pipeline, NearEnd near_end) {
    const int near_end_k = tile.k_begin + greatest(k_tiles(tile) - 8, 0) * STAGE_K;
    for (int k = tile.k_begin; k < tile.k_end; k += STAGE_K, pipeline.advance()) {
      // TMA is slow outside a tensor, so the box of an A with fewer rows than the tile is shorter.
      const int missing_rows = A::K_MAJOR ? greatest(Tile::M - int(p.a_rows), 0) : 0;
      Barrier& full = pipeline.acquire(STAGE_BYTES - missing_rows * K_BLOCKS * SWIZZLE_BYTES);
#pragma unroll
      for (int block = 0; block < K_BLOCKS; ++block)
        load_k_block(p, tile, k + block * BLOCK_K, pipeline.stage() + block * A_BLOCK_BYTES,
                     pipeline.stage() + A_BYTES + block * B_BLOCK_BYTES, full);
      if (k == near_end_k) near_end();
    }
  }

  // Consumer `group` multiplies its 64 rows for the k-tiles from `k_tile` up to `end`, and leaves the last in flight.
  // During k-tile 0 it calls before_release(), and then releases any stage that the caller was holding.
  template <class BeforeRelease>
  static DEV void mma(Accumulators& accumulators, Cursor& pipeline, int group, int& k_tile, int end,
                      BeforeRelease before_release) {
#pragma unroll 1
    for (; k_tile < end; ++k_tile) {
      const wgmma::Descriptor<A::K_MAJOR> a(pipeline.stage() + group * BYTES_OF_64_ROWS, BYTES_OF_64_ROWS);
      const wgmma::Descriptor<B::K_MAJOR> b(pipeline.stage() + A_BYTES, BYTES_OF_64_ROWS);
      pipeline.wait_until_full();
      wgmma::fence();
#pragma unroll
      for (int step = 0; step < 4 * K_BLOCKS; ++step)
        wgmma::multiply<ElementA, A::K_MAJOR, B::K_MAJOR>(accumulators, a.at(step % 4, step / 4 * A_BLOCK_BYTES),
                                                          b.at(step % 4, step / 4 * B_BLOCK_BYTES), step || k_tile);
      wgmma::commit();
      if (k_tile == 0) before_release();
      wgmma::wait<1>();
      pipeline.release_held();
      pipeline.hold_and_advance();
    }
  }

  // Waits for the last k-tile, after which the accumulators may be read.
  static DEV void mma_tail(Accumulators& accumulators, Cursor& pipeline) {
    wgmma::wait<0>();
    wgmma::pin(accumulators);
    pipeline.release_held();
  }

  // Lets a derived main loop change a tile's finished accumulators.
  static DEV void finish(const Params&, const GemmWorkTile&, Accumulators&, int) {}
};
