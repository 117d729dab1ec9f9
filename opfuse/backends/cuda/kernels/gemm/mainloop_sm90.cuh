// Hopper's GEMM main loop: two producer threads load A and B into a pipeline by TMA, and consumers multiply by wgmma.
#pragma once
#include "device/im2col.cuh"
#include "device/wgmma.cuh"
#include "kernels/gemm/pipeline_sm90.cuh"

// A stage holds K_BLOCKS k-blocks of A, and then as many of B. A k-block is a swizzled tile with 128 bytes of K.
// A tile may have fewer than wgmma's 64 rows: the others multiply whatever follows in the stage, and are never stored.
template <class A, class B, class Tile_, int K_BLOCKS, int STAGES> struct HopperMainloop {
  using Tile = Tile_;
  using ElementA = typename A::Element;
  using ElementB = typename B::Element;
  static_assert(is_same<ElementA, ElementB> || (is_fp8<ElementA> && is_fp8<ElementB>), "this main loop converts neither operand");
  using SlabAccumulators = TensorCoreAccumulator<ElementA>[Tile::N / 2];
  using Accumulators = TensorCoreAccumulator<ElementA>[Tile::SLABS_PER_CONSUMER * Tile::N / 2];

  static constexpr int BLOCK_K = SWIZZLE_BYTES / sizeof(ElementA), STAGE_K = K_BLOCKS * BLOCK_K;
  static constexpr int A_BLOCK_BYTES = Tile::M * SWIZZLE_BYTES, B_BLOCK_BYTES = Tile::N * SWIZZLE_BYTES;
  static constexpr int A_BYTES = K_BLOCKS * A_BLOCK_BYTES, STAGE_BYTES = A_BYTES + K_BLOCKS * B_BLOCK_BYTES;
  static constexpr int BYTES_OF_64_ROWS = 64 * SWIZZLE_BYTES;
  static constexpr int GATHERERS = 0;  // threads that load A in place of TMA, in a derived main loop
  using Cursor = PipelineCursor<STAGES, STAGE_BYTES>;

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

  // Calls step(tensor map, coordinates, offset in the stage) for each box of A, or of B, in the k-tile at `k`.
  template <bool IS_A, class Step>
  static DEV void each_box(const Params& p, const GemmWorkTile& tile, int k, Step step) {
    constexpr bool K_MAJOR = IS_A ? A::K_MAJOR : B::K_MAJOR;
    constexpr int ROWS = IS_A ? Tile::M : Tile::N;
    constexpr int BOXES = !K_MAJOR ? ROWS / BLOCK_K : IS_A ? 1 : Tile::PRODUCTS + Tile::SPLITS_HEAD;
#pragma unroll
    for (int box = 0; box < K_BLOCKS * BOXES; ++box) {
      const int row = box % BOXES * (ROWS / BOXES), product = IS_A ? 0 : row / Tile::COLUMNS;
      const int mn = IS_A ? tile.row + row : tile.column + Tile::matrix_column(row % Tile::COLUMNS);
      const int own_k = k + box / BOXES * BLOCK_K;
      const i64* batch_strides = IS_A ? p.a_batch_strides : p.b_batch_strides + 2 * product;
      const int offset = (IS_A ? 0 : A_BYTES) + box * (ROWS / BOXES) * SWIZZLE_BYTES;
      if constexpr (IS_A && A::IM2COL) {
        const u32 matrix = mn / p.a_rows;
        step(Im2colMap{p.a}, int4{own_k, int(mn % p.a_rows), int(matrix % p.a_inner), int(matrix / p.a_inner)}, offset);
      } else {
        step(IS_A ? p.a : p.b[product], tile.tma_coordinates(batch_strides, K_MAJOR ? own_k : mn, K_MAJOR ? mn : own_k),
             offset);
      }
    }
  }

  // Prefetches the start of a tile's A or B to L2. L2 is coherent, so this is safe before the previous kernel ends.
  // Blocks that read the same rows may take turns.
  template <bool IS_A> static DEV void prefetch(const Params& p, const GemmWorkTile& tile) {
    const u32 place = IS_A ? ceil_div<u32>(tile.column, Tile::COLUMNS) : ceil_div<u32>(tile.row, Tile::M);
    const Divisor& sharers = p.prefetchers[!IS_A];
    const int end = least(tile.k_begin + int(p.prefetched_k[!IS_A]), tile.k_end);
#pragma unroll 1
    for (int k = tile.k_begin + place % sharers * STAGE_K; k < end; k += int(sharers.size) * STAGE_K)
      each_box<IS_A>(p, tile, k, [](const auto& map, int4 at, int) { map.prefetch_to_l2(at); });
  }

  // Whether the main loop is so short that the epilogue's input should be prefetched too.
  static DEV bool is_short(const Params& p) { return p.is_short; }

  // A producer loads one operand of a work tile. A small tile's k-block takes under 200 clocks, in which one thread
  // runs few instructions, so the loops decide as little as they can.
  template <bool IS_A>
  static DEV void load(const Params& p, const GemmWorkTile& tile, Cursor& pipeline, Sharers& sharers) {
    const u32 bytes = u32(p.loaded_bytes[!IS_A]);
    enum Route { PLAIN, STREAM, MULTICAST };
    auto load_by = [&](auto route) {
      wait_for_previous_kernel();  // as late as can be, so that finding the tile overlaps that kernel
#pragma unroll 1
      for (int k = tile.k_begin; k < tile.k_end; k += STAGE_K, pipeline.advance()) {
        Barrier& full = pipeline.acquire(bytes);
        if (route == MULTICAST && !sharers.takes_turn()) continue;
        each_box<IS_A>(p, tile, k, [&](const auto& map, int4 at, int offset) {
          if (route == MULTICAST) map.multicast(pipeline.stage() + offset, full, at, sharers.mask);
          else if (route == STREAM) map.stream(pipeline.stage() + offset, full, at);
          else map.load(pipeline.stage() + offset, full, at);
        });
      }
    };
    if (sharers.count > 1) load_by(Constant<MULTICAST>{});
    else if (p.is_read_once[!IS_A]) load_by(Constant<STREAM>{});
    else load_by(Constant<PLAIN>{});
  }

  // A consumer multiplies the slabs of its `group` for the k-tiles from `k_tile` up to `end`, and leaves the last
  // in flight.
  // During k-tile 0 it calls before_release(), and then releases any stage that the caller was holding.
  template <class BeforeRelease>
  static DEV void mma(const Params&, const GemmWorkTile&, Accumulators& accumulators, Cursor& pipeline, int group,
                      int& k_tile, int end, BeforeRelease before_release) {
#pragma unroll 1
    for (; k_tile < end; ++k_tile) {
      const wgmma::Descriptor<A::K_MAJOR> a(pipeline.stage() + group * Tile::SLABS_PER_CONSUMER * BYTES_OF_64_ROWS,
                                            BYTES_OF_64_ROWS);
      const wgmma::Descriptor<B::K_MAJOR> b(pipeline.stage() + A_BYTES, BYTES_OF_64_ROWS);
      pipeline.wait_until_full();
      wgmma::fence();
#pragma unroll
      for (int step = 0; step < 4 * K_BLOCKS; ++step)
#pragma unroll
        for (int slab = 0; slab < Tile::SLABS_PER_CONSUMER; ++slab)
          wgmma::multiply<ElementA, A::K_MAJOR, B::K_MAJOR>(
              reinterpret_cast<SlabAccumulators*>(accumulators)[slab],
              a.at(step % 4, step / 4 * A_BLOCK_BYTES + slab * BYTES_OF_64_ROWS),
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

  // Lets a derived main loop give work to the two warps beside the producers.
  template <class Scheduler> static DEV void assist(const Params&, Scheduler, Cursor) {}

  // Lets a derived main loop change a tile's finished accumulators.
  static DEV void finish(const Params&, const GemmWorkTile&, Accumulators&, int) {}
};
