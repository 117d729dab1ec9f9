// Hopper's main loop for two factors of 8-bit codes, each with scales that change at most once in a k-block of 128.
//
// FP8 tensor cores keep only 13 bits of a sum. So they add up one k-block at a time, and the ordinary cores scale that
// sum and add it to the accumulators. Meanwhile the tensor cores work for the other consumer.
#pragma once
#include "device/packed.cuh"
#include "kernels/gemm/gemm_sm90.cuh"
#include "kernels/gemm/grouped/scheduler.cuh"
#include "kernels/gemm/quantised/decoder.cuh"

// A pipeline beside that of the codes. A stage holds the scales of a tile's lines for CHUNK k-blocks, from a multiple
// of CHUNK on, so that loads can be wide.
template <class Base, int LINES, int CHUNK> struct ScaledCursor : Base {
  static constexpr int STAGES = 2, LOADERS = 64;

  struct Barriers : Base::Barriers {
    Barrier loaded[STAGES], used[STAGES];
    alignas(16) f32 scales[STAGES][CHUNK][LINES];

    DEV void init_empty(int consumer_warps, const Patch& patch) {
      Base::Barriers::init_empty(consumer_warps, patch);
      for (int i = 0; i < STAGES; ++i) loaded[i].init(LOADERS), used[i].init(32 * consumer_warps);
    }
  };

  PipelineState<STAGES> chunk;  // a loader's position
  u32 slot = 0;                 // a consumer's position, in k-blocks

  using Base::Base;
  DEV Barriers& shared() const { return static_cast<Barriers&>(this->barriers); }
  DEV u32 stage_of_slot() const { return slot / CHUNK % STAGES; }
  DEV const f32* scales() const { return shared().scales[0][0] + slot % (STAGES * CHUNK) * LINES; }
  DEV bool has_scales() const { return shared().loaded[stage_of_slot()].test(slot / CHUNK / STAGES % 2); }
  DEV void wait_for_scales() const { shared().loaded[stage_of_slot()].wait(slot / CHUNK / STAGES % 2); }

  // Moves on by some k-blocks of one chunk, and releases it if they are its last.
  DEV void pass_scales(u32 count) {
    Barrier& used = shared().used[stage_of_slot()];
    slot += count;
    if (slot % CHUNK == 0) used.arrive();
  }
};

// A thread's part of the scales of COUNT lines for a chunk, which THREADS share. The Decoder's k counts k-blocks.
template <class Decoder, int CHUNK, int COUNT, int THREADS> struct ChunkOfScales {
  static constexpr int LINES = Decoder::LINES, DEPTH = Decoder::DEPTH, LANES = COUNT / LINES;
  static constexpr int STEP = THREADS / LANES * DEPTH, PATCHES = ceil_div(CHUNK, STEP);
  typename Decoder::Line line;
  typename Decoder::Raw raw[PATCHES];

  static DEV int own_line() { return threadIdx.x % LANES * LINES; }
  static DEV int own_k(int patch) { return threadIdx.x % THREADS / LANES * DEPTH + patch * STEP; }

  DEV void fetch(const typename Decoder::Params& p, int first, int k_blocks) {
#pragma unroll
    for (int i = 0; i < PATCHES; ++i) Decoder::fetch(p, line, least(first + own_k(i), k_blocks - DEPTH), raw[i]);
  }

  template <int PITCH>
  DEV void store(const typename Decoder::Params& p, int first, int k_blocks, f32 (&scales)[CHUNK][PITCH], int start) {
    typename Decoder::Tables tables;
    Decoder::tabulate(p, tables);
#pragma unroll
    for (int i = 0; i < PATCHES; ++i) {
      typename Decoder::Decoded decoded;
      Decoder::look_up(p, line, least(first + own_k(i), k_blocks - DEPTH), raw[i], tables);
      Decoder::decode(p, line, least(first + own_k(i), k_blocks - DEPTH), raw[i], tables, decoded);
#pragma unroll
      for (int j = 0; j < DEPTH; ++j)
        if (STEP <= CHUNK || own_k(i) < CHUNK)
          reinterpret_cast<Packed<f32, LINES>&>(scales[own_k(i) + j][start + own_line()]) =
              Packed<f32, LINES>::of([&](int row) { return decoded[row][j]; });
    }
  }
};

// ScaleA, First and Second decode the scales of A and of each B. A scale of B serves SEGMENT columns of a tile. With a
// CHUNK of 0, all the scales are 1.
//
// Promotion takes a consumer as long as the other's wgmma do, so any further instruction idles the tensor cores, even
// one of a warp that loads scales. Hence the innermost loop has no branch but its wait, and loads are wide.
template <class Base, class ScaleA, class First, class Second, int SEGMENT, int CHUNK>
struct PromotingMainloop : Base {
  using Tile = typename Base::Tile;
  static constexpr bool SCALED = CHUNK > 0;
  static constexpr int SLABS = Tile::SLABS_PER_CONSUMER, ROWS = 64 * Tile::SLABS, SEGMENTS = Tile::COLUMNS / SEGMENT;
  static constexpr int PIECES = Tile::N > 192 ? 2 : 1, WIDTH = Tile::N / PIECES;  // what fits beside the accumulators
  static constexpr int BLOCK_K = Base::BLOCK_K, K_BLOCKS = Base::STAGE_K / BLOCK_K;
  // Spare registers hold the next k-block's scales, if they are few.
  static constexpr bool READS_AHEAD = SCALED && K_BLOCKS == 1 && Tile::CONSUMERS == 2 && Tile::PRODUCTS * SEGMENTS <= 2;
  static constexpr int MOST_SEGMENTS = 16, LINES = ROWS + 2 * MOST_SEGMENTS;
  using Cursor = Either<SCALED, ScaledCursor<typename Base::Cursor, LINES, greatest(CHUNK, 1)>, typename Base::Cursor>;
  using Accumulators = f32[SLABS * Tile::N / 2];
  using Sum = TensorCoreAccumulator<typename Base::ElementA>;
  using Descriptor = wgmma::Descriptor<true>;
  static_assert(SEGMENTS <= MOST_SEGMENTS && CHUNK % K_BLOCKS == 0);

  struct Params {
#include "kernels/gemm/quantised/promoting.py:PromotingParams"
    DEV operator const typename Base::Params&() const { return base; }
  };

  // Two spare warps load the scales. Each takes half of A's, and those of one B.
  template <class Scheduler> static DEV void assist(const Params& p, Scheduler scheduler, Cursor pipeline) {
    if constexpr (SCALED) {
      constexpr int OF_B = SEGMENTS <= 2 ? SEGMENTS : SEGMENTS <= 8 ? 8 : MOST_SEGMENTS;
      const int product = threadIdx.x / 32 % 2, k_blocks = int(p.k_blocks);
      __syncwarp();
      p.b.with_decoder(Tile::PRODUCTS == 2 && product, [&](auto decoder, const auto& params) {
        for (; !scheduler.is_done(); scheduler.advance()) {
          const GemmWorkTile tile = scheduler.tile();
          ChunkOfScales<ScaleA, CHUNK, 64, Cursor::LOADERS> of_a[Tile::SLABS];
          ChunkOfScales<decltype(decoder), CHUNK, OF_B, 32> of_b;
          const int column = tile.column + Tile::matrix_column(least(of_b.own_line(), SEGMENTS - 1) * SEGMENT);
          decoder.locate(params, tile, least(column, tile.column_end - 1), of_b.line);
#pragma unroll
          for (int i = 0; i < Tile::SLABS; ++i) {
            const int row = least(tile.row + 64 * i + of_a[i].own_line(), tile.row_end - ScaleA::LINES);
            ScaleA::locate(p.a, tile, row, of_a[i].line);
          }
          wait_for_previous_kernel();
#pragma unroll 1
          for (int first = tile.k_begin / BLOCK_K & -CHUNK; first * BLOCK_K < tile.k_end; first += CHUNK) {
            of_b.fetch(params, first, k_blocks);
#pragma unroll
            for (auto& each : of_a) each.fetch(p.a, first, k_blocks);
            auto& scales = pipeline.shared().scales[pipeline.chunk.stage];
            pipeline.shared().used[pipeline.chunk.stage].wait(pipeline.chunk.parity ^ 1);
            of_b.store(params, first, k_blocks, scales, ROWS + product * MOST_SEGMENTS);
#pragma unroll
            for (int i = 0; i < Tile::SLABS; ++i) of_a[i].store(p.a, first, k_blocks, scales, 64 * i);
            pipeline.shared().loaded[pipeline.chunk.stage].arrive();
            pipeline.chunk.advance();
          }
        }
      });
    }
  }

  // A thread's scales for one k-block. One that lies beyond K holds zeros, and repeats earlier scales.
  struct Scales {
    f32 rows[2 * SLABS], columns[Tile::PRODUCTS * SEGMENTS];

    DEV void read(const f32* all, int row) {
#pragma unroll
      for (int i = 0; i < 2 * SLABS; ++i) rows[i] = all[row + i / 2 * 64 + i % 2 * 8];
#pragma unroll
      for (int i = 0; i < Tile::PRODUCTS * SEGMENTS; ++i)
        columns[i] = all[ROWS + i / SEGMENTS * MOST_SEGMENTS + i % SEGMENTS];
    }
  };

  // Multiplies `count` k-tiles, which is at least one. While it waits for wgmma, it tests the next one's barriers and
  // finds its operands.
  static DEV void multiply(Accumulators& accumulators, Cursor& pipeline, Descriptor first_a, Descriptor first_b,
                           int row, int count) {
    Sum sums[WIDTH / 2];
    Scales scales, next_scales;
    Descriptor a = first_a, b = first_b;
    const auto find_operands = [&] {
      a = first_a.moved(pipeline.state.stage, Base::STAGE_BYTES), forget(a.low);
      b = first_b.moved(pipeline.state.stage, Base::STAGE_BYTES), forget(b.low);
    };
    const auto wait = [&] {
      if constexpr (SCALED) pipeline.wait_for_scales();
      if constexpr (READS_AHEAD) scales.read(pipeline.scales(), row);
      pipeline.wait_until_full();
    };
    find_operands(), wait();
#pragma unroll 1
    while (true) {
      const u32 stage = pipeline.state.stage;
      bool next_is_full, has_scales = true;
#pragma unroll
      for (int i = 0; i < K_BLOCKS * SLABS * PIECES; ++i) {
        const int k_block = i / (SLABS * PIECES), slab = i / PIECES % SLABS, piece = i % PIECES;
        const bool is_last = i == K_BLOCKS * SLABS * PIECES - 1;
        if constexpr (SCALED && !READS_AHEAD)  // any later, and ptxas makes the last wgmma wait for these loads
          if (slab + piece == 0) scales.read(pipeline.scales() + k_block * LINES, row);
        wgmma::pin(sums);
        wgmma::fence();
#pragma unroll
        for (int step = 0; step < 4; ++step)
          wgmma::multiply_bytes<typename Base::ElementA, typename Base::ElementB>(
              sums, a.at(step, k_block * Base::A_BLOCK_BYTES + slab * Base::BYTES_OF_64_ROWS),
              b.at(step, k_block * Base::B_BLOCK_BYTES + piece * WIDTH * SWIZZLE_BYTES), step);
        wgmma::commit();
        if constexpr (SCALED)
          if (slab + piece == 0 && k_block == K_BLOCKS - 1)
            pipeline.pass_scales(K_BLOCKS), has_scales = pipeline.has_scales();
        if (is_last) pipeline.advance(), next_is_full = pipeline.is_full(), find_operands();
        if constexpr (READS_AHEAD)
          if (is_last && has_scales) next_scales.read(pipeline.scales(), row);
        wgmma::wait<0>();
        wgmma::pin(sums);
        if (is_last) pipeline.release(stage);
#pragma unroll
        for (int j = 0; j < WIDTH / 2; ++j) {
          f32& total = accumulators[slab * Tile::N / 2 + piece * WIDTH / 2 + j];
          const int segment = (piece * WIDTH + j / 4 * 8) / SEGMENT;
          if constexpr (SCALED)
            total = fmaf(f32(sums[j]), scales.rows[2 * slab + j / 2 % 2] * scales.columns[segment], total);
          else total += f32(sums[j]);
        }
      }
      if constexpr (READS_AHEAD) scales = next_scales;
      if (--count > 0 & next_is_full & has_scales) continue;
      if (count == 0) return;
      wait();
    }
  }

  // Multiplies a whole work tile. If the caller holds a stage, it is released after k-tile 0.
  template <class BeforeRelease>
  static DEV void mma(const Params&, const GemmWorkTile& tile, Accumulators& accumulators, Cursor& pipeline, int group,
                      int& k_tile, int end, BeforeRelease before_release) {
    int row = group * SLABS * 64 + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4;
    forget(row);
    Descriptor a(shared_address(pipeline.stages[0]) + group * SLABS * Base::BYTES_OF_64_ROWS);
    Descriptor b(shared_address(pipeline.stages[0]) + Base::A_BYTES);
    a.low = shuffle(a.low, 0), b.low = shuffle(b.low, 0);  // or each k-tile derives them anew
#pragma unroll
    for (f32& each : accumulators) each = 0;
    if constexpr (SCALED) pipeline.slot += u32(tile.k_begin) / BLOCK_K % CHUNK;
#pragma unroll 1
    while (k_tile < end) {
      const bool holds_stage = pipeline.held_stage >= 0;
      const int count = holds_stage ? 1 : end - k_tile;
      multiply(accumulators, pipeline, a, b, row, count);
      k_tile += count;
      if (holds_stage) before_release(), pipeline.release_held();
    }
    if constexpr (SCALED)
      if (pipeline.slot % CHUNK) pipeline.pass_scales(-pipeline.slot % CHUNK);
  }

  static DEV void mma_tail(Accumulators&, Cursor&) {}
  static DEV void finish(const Params&, const GemmWorkTile&, Accumulators&, int) {}
};
