// Hopper's main loop for two factors of 8-bit codes, each with scales that change at most once in a k-block of 128.
//
// FP8 tensor cores keep only 13 bits of a sum. So they add up one k-block at a time, and the ordinary cores scale that
// sum and add it to the accumulators. Meanwhile the tensor cores work for the other consumer.
#pragma once
#include "kernels/gemm/gemm_sm90.cuh"
#include "kernels/gemm/grouped/scheduler.cuh"
#include "kernels/gemm/quantised/decoder.cuh"

// A pipeline beside that of the codes. A stage holds the scales of a tile's lines for CHUNK k-blocks, from a multiple
// of CHUNK on, so that one load can bring all of a line's.
template <class Base, int LINES> struct ScaledCursor : Base {
  static constexpr int CHUNK = 4, STAGES = 2, LOADERS = 64;

  struct Barriers : Base::Barriers {
    Barrier loaded[STAGES], used[STAGES];
    f32 scales[STAGES][CHUNK][LINES];

    DEV void init_empty(int consumer_warps, const Patch& patch) {
      Base::Barriers::init_empty(consumer_warps, patch);
      for (int i = 0; i < STAGES; ++i) loaded[i].init(LOADERS), used[i].init(32 * consumer_warps);
    }
  };

  PipelineState<STAGES> chunk;

  using Base::Base;
  DEV Barriers& shared() const { return static_cast<Barriers&>(this->barriers); }
};

// One line's scales for a chunk. The Decoder's k counts k-blocks.
template <class Decoder, int CHUNK> struct ChunkOfScales {
  static constexpr int DEPTH = Decoder::DEPTH, PATCHES = CHUNK / DEPTH;
  typename Decoder::Line line;
  typename Decoder::Raw raw[PATCHES];

  DEV void fetch(const typename Decoder::Params& p, const GemmWorkTile& tile, int own, int first, int k_blocks) {
    Decoder::locate(p, tile, own, line);
#pragma unroll
    for (int i = 0; i < PATCHES; ++i) Decoder::fetch(p, line, least(first + i * DEPTH, k_blocks - DEPTH), raw[i]);
  }

  template <int LINES>
  DEV void store(const typename Decoder::Params& p, int first, int k_blocks, f32 (&scales)[CHUNK][LINES], int own) {
    typename Decoder::Tables tables;
    Decoder::tabulate(p, tables);
#pragma unroll
    for (int i = 0; i < PATCHES; ++i) {
      typename Decoder::Decoded decoded;
      Decoder::look_up(p, line, least(first + i * DEPTH, k_blocks - DEPTH), raw[i], tables);
      Decoder::decode(p, line, least(first + i * DEPTH, k_blocks - DEPTH), raw[i], tables, decoded);
#pragma unroll
      for (int j = 0; j < DEPTH; ++j) scales[i * DEPTH + j][own] = decoded[0][j];
    }
  }
};

// ScaleA, First and Second decode the scales of A and of each B. A scale of B serves SEGMENT columns of a tile. Without
// SCALED, all the scales are 1.
template <class Base, bool SCALED, class ScaleA, class First, class Second, int SEGMENT>
struct PromotingMainloop : Base {
  using Tile = typename Base::Tile;
  static constexpr int SLABS = Tile::SLABS_PER_CONSUMER, ROWS = 64 * Tile::SLABS, SEGMENTS = Tile::COLUMNS / SEGMENT;
  static constexpr int PIECES = Tile::N > 192 ? 2 : 1, WIDTH = Tile::N / PIECES;  // what fits beside the accumulators
  static constexpr int BLOCK_K = Base::BLOCK_K, K_BLOCKS = Base::STAGE_K / BLOCK_K;
  using Cursor = Either<SCALED, ScaledCursor<typename Base::Cursor, ROWS + 64>, typename Base::Cursor>;
  using Accumulators = f32[SLABS * Tile::N / 2];
  using Sum = TensorCoreAccumulator<typename Base::ElementA>;

  struct Params {
#include "kernels/gemm/quantised/promoting.py:PromotingParams"
    DEV operator const typename Base::Params&() const { return base; }
  };

  // Two spare warps load the scales. Each takes half of A's, and those of one B.
  template <class Scheduler> static DEV void assist(const Params& p, Scheduler scheduler, Cursor pipeline) {
    if constexpr (SCALED) {
      constexpr int CHUNK = Cursor::CHUNK;
      const int thread = threadIdx.x % Cursor::LOADERS, k_blocks = int(p.k_blocks);
      __syncwarp();
      wait_for_previous_kernel();
      p.b.with_decoder(Tile::PRODUCTS == 2 && thread >= 32, [&](auto decoder, const auto& params) {
        for (; !scheduler.is_done(); scheduler.advance()) {
          const GemmWorkTile tile = scheduler.tile();
          const int column = least(tile.column + Tile::matrix_column(thread % 32 * SEGMENT), tile.column_end - 1);
#pragma unroll 1
          for (int first = tile.k_begin / BLOCK_K & -CHUNK; first * BLOCK_K < tile.k_end; first += CHUNK) {
            ChunkOfScales<ScaleA, CHUNK> of_a[Tile::SLABS];
            ChunkOfScales<decltype(decoder), CHUNK> of_b;
            of_b.fetch(params, tile, thread % 32 < SEGMENTS ? column : least(tile.column, column), first, k_blocks);
#pragma unroll
            for (int i = 0; i < Tile::SLABS; ++i)
              of_a[i].fetch(p.a, tile, least(tile.row + 64 * i + thread, tile.row_end - 1), first, k_blocks);
            auto& scales = pipeline.shared().scales[pipeline.chunk.stage];
            pipeline.shared().used[pipeline.chunk.stage].wait(pipeline.chunk.parity ^ 1);
            of_b.store(params, first, k_blocks, scales, ROWS + thread);
#pragma unroll
            for (int i = 0; i < Tile::SLABS; ++i) of_a[i].store(p.a, first, k_blocks, scales, 64 * i + thread);
            pipeline.shared().loaded[pipeline.chunk.stage].arrive();
            pipeline.chunk.advance();
          }
        }
      });
    }
  }

  struct Scales {
    f32 rows[2 * SLABS], columns[Tile::PRODUCTS * SEGMENTS];
  };

  // Reads a thread's scales for a k-block. One that lies beyond K holds zeros, and keeps the scales before it.
  static DEV void read_scales(Cursor& pipeline, int row, u32 k, u32 k_end, bool is_first, Scales& own) {
    if constexpr (SCALED) {
      if (k >= k_end) return;
      const int within = k / BLOCK_K % Cursor::CHUNK, stage = pipeline.chunk.stage;
      if (within == 0 || is_first) pipeline.shared().loaded[stage].wait(pipeline.chunk.parity);
      const f32* scales = pipeline.shared().scales[stage][within];
#pragma unroll
      for (int i = 0; i < 2 * SLABS; ++i) own.rows[i] = scales[row + i / 2 * 64 + i % 2 * 8];
#pragma unroll
      for (int i = 0; i < Tile::PRODUCTS * SEGMENTS; ++i)
        own.columns[i] = scales[ROWS + i / SEGMENTS * 32 + i % SEGMENTS];
      if (within == Cursor::CHUNK - 1 || k + BLOCK_K >= k_end)
        pipeline.shared().used[stage].arrive(), pipeline.chunk.advance();
    }
  }

  // Multiplies a whole work tile. The scales are read a k-block ahead, since wgmma keeps shared memory busy.
  template <class BeforeRelease>
  static DEV void mma(const Params&, const GemmWorkTile& tile, Accumulators& accumulators, Cursor& pipeline, int group,
                      int& k_tile, int end, BeforeRelease before_release) {
    int row = group * SLABS * 64 + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4, k = tile.k_begin;
    forget(row);
    Scales scales, next = {};
    read_scales(pipeline, row, k, tile.k_end, true, next);
    Sum sums[WIDTH / 2] = {};
#pragma unroll
    for (f32& each : accumulators) each = 0;
#pragma unroll 1
    for (; k_tile < end; ++k_tile) {
      const wgmma::Descriptor<true> a(pipeline.stage() + group * SLABS * Base::BYTES_OF_64_ROWS);
      const wgmma::Descriptor<true> b(pipeline.stage() + Base::A_BYTES);
      pipeline.wait_until_full();
#pragma unroll
      for (int i = 0; i < K_BLOCKS * SLABS * PIECES; ++i) {
        const int k_block = i / (SLABS * PIECES), slab = i / PIECES % SLABS, piece = i % PIECES;
        wgmma::pin(sums);
        wgmma::fence();
#pragma unroll
        for (int step = 0; step < 4; ++step)
          wgmma::multiply_bytes<typename Base::ElementA, typename Base::ElementB>(
              sums, a.at(step, k_block * Base::A_BLOCK_BYTES + slab * Base::BYTES_OF_64_ROWS),
              b.at(step, k_block * Base::B_BLOCK_BYTES + piece * WIDTH * SWIZZLE_BYTES), step);
        wgmma::commit();
        if (i == 0 && k_tile == 0) before_release(), pipeline.release_held();
        if (slab + piece == 0) scales = next;
        if (slab == SLABS - 1 && piece == PIECES - 1) read_scales(pipeline, row, k += BLOCK_K, tile.k_end, false, next);
        wgmma::wait<0>();
        wgmma::pin(sums);
        if (i == K_BLOCKS * SLABS * PIECES - 1) pipeline.hold_and_advance(), pipeline.release_held();
#pragma unroll
        for (int j = 0; j < WIDTH / 2; ++j) {
          const f32 scale = scales.rows[2 * slab + j / 2 % 2] * scales.columns[(piece * WIDTH + j / 4 * 8) / SEGMENT];
          f32& total = accumulators[slab * Tile::N / 2 + piece * WIDTH / 2 + j];
          total = SCALED ? fmaf(f32(sums[j]), scale, total) : total + f32(sums[j]);
        }
      }
    }
  }

  static DEV void mma_tail(Accumulators&, Cursor&) {}
  static DEV void finish(const Params&, const GemmWorkTile&, Accumulators&, int) {}
};
