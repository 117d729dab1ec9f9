// Hopper's main loop for a quantised B. Decoder warpgroups load its codes to registers, and write the decoded k-blocks
// into the pipeline's stages, where TMA would have put them. The consumers and the epilogues see no difference.
#pragma once
#include "kernels/gemm/gemm_sm90.cuh"
#include "kernels/gemm/grouped/scheduler.cuh"
#include "kernels/gemm/quantised/decoder.cuh"

// A decoder's position in the pipeline. The decoders take turns to fill a stage, so that each one's loads and fences
// overlap the others' arithmetic.
template <class Cursor, int DECODERS> struct DecoderCursor : Cursor {
  int until_turn;

  DEV void advance() {
    Cursor::advance();
    until_turn = (until_turn ? until_turn : DECODERS) - 1;
  }

  DEV void wait_until_empty() const { this->barriers.empty[this->state.stage].wait(this->state.parity ^ 1); }

  DEV void signal_full() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) this->barriers.full[this->state.stage].arrive();
  }

  // For the stages that an epilogue borrows, to which a decoder adds nothing.
  DEV Barrier& acquire(u32) const {
    if (until_turn == 0) wait_until_empty(), signal_full();
    return this->barriers.full[this->state.stage];
  }
};

// One warp's share of every stage of a work tile. Neighbouring lanes lie along K, and then across lines, so that eight
// lanes store to different banks.
template <class Decoder, class Base> struct StageDecoder {
  using Tile = typename Base::Tile;
  static constexpr int WARPS = 4 / Tile::PRODUCTS, LINES = Decoder::LINES, DEPTH = Decoder::DEPTH;
  static constexpr int ALONG = 64 / DEPTH, ACROSS = 32 * DEPTH / Base::STAGE_K;  // lanes
  static constexpr int WARP_LINES = ACROSS * LINES, PATCHES = ceil_div(Tile::COLUMNS, WARPS* WARP_LINES);
  static_assert(Tile::COLUMNS % WARP_LINES == 0 && WARPS * WARP_LINES % 8 == 0);

  const typename Decoder::Params& p;
  typename Decoder::Line lines[PATCHES];
  int first_line, own_k, k_end;
  u32 offset;  // in a stage, of the first line's row

  DEV StageDecoder(const typename Decoder::Params& p, const GemmWorkTile& tile, int warp) : p(p), k_end(tile.k_end) {
    const int lane = threadIdx.x % 32, k_block = lane / (ALONG * ACROSS);
    first_line = warp % WARPS * WARP_LINES + lane / ALONG % ACROSS * LINES;
    own_k = k_block * 64 + lane % ALONG * DEPTH;
    offset =
        Base::A_BYTES + k_block * Base::B_BLOCK_BYTES + (warp / WARPS * Tile::COLUMNS + first_line) * SWIZZLE_BYTES;
#pragma unroll
    for (int i = 0; i < PATCHES; ++i) {
      const int column = tile.column + Tile::matrix_column(first_line + i * WARPS * WARP_LINES);
      Decoder::locate(p, tile, least(column, tile.column_end - LINES), lines[i]);
    }
  }

  // Calls step(patch) for each of the warp's patches.
  template <class Step> DEV void each_patch(Step step) const {
#pragma unroll
    for (int i = 0; i < PATCHES; ++i)
      if ((i + 1) * WARPS * WARP_LINES <= Tile::COLUMNS || first_line + i * WARPS * WARP_LINES < Tile::COLUMNS) step(i);
  }

  DEV int clamped(int k) const { return least(k + own_k, k_end - DEPTH); }

  DEV void fetch(int k, typename Decoder::Raw (&raw)[PATCHES]) const {
    each_patch([&](int i) { Decoder::fetch(p, lines[i], clamped(k), raw[i]); });
  }

  DEV void store(u32 stage, int patch, const typename Decoder::Decoded& decoded) const {
#pragma unroll
    for (int i = 0; i < LINES * DEPTH / 8; ++i) {
      const int line = i / (DEPTH / 8), chunk = i % (DEPTH / 8);
      const u32 swizzled = (own_k % 64 / 8 + chunk ^ (first_line + line) % 8) * 16, *pairs = decoded[line] + 4 * chunk;
      asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(
                       stage + offset + swizzled + (patch * WARPS * WARP_LINES + line) * SWIZZLE_BYTES),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
    }
  }

  // Fills the stages that are this warpgroup's turn.
  template <class Cursor> DEV void run(int k, Cursor& pipeline) const {
    constexpr int STRIDE = Tile::DECODERS * Base::STAGE_K;
    const int first = k + pipeline.until_turn * Base::STAGE_K;
    wait_for_previous_kernel();
    typename Decoder::Tables tables;
    typename Decoder::Raw next[PATCHES] = {};
    Decoder::tabulate(p, tables);
    fetch(first, next);
#pragma unroll 1
    for (; k < k_end; k += Base::STAGE_K, pipeline.advance()) {
      if (pipeline.until_turn) continue;
      typename Decoder::Raw raw[PATCHES];
#pragma unroll
      for (int i = 0; i < PATCHES; ++i) raw[i] = next[i];
      each_patch([&](int i) { Decoder::look_up(p, lines[i], clamped(k), raw[i], tables); });
      if (k + STRIDE < k_end) fetch(k + STRIDE, next);
      pipeline.wait_until_empty();
      each_patch([&](int i) {
        typename Decoder::Decoded decoded;
        Decoder::decode(p, lines[i], clamped(k), raw[i], tables, decoded);
        store(pipeline.stage(), i, decoded);
      });
      if (k + own_k >= k_end) each_patch([&](int i) { store(pipeline.stage(), i, {}); });
      fence_for_async_reads();
      pipeline.signal_full();
    }
  }
};

template <class Base, class First, class Second> struct DecodingMainloop : Base {
  using Cursor = typename Base::Cursor;
  using Tile = typename Base::Tile;

  struct Params {
#include "kernels/gemm/quantised/decoding.py:DecodingParams"
    DEV operator const typename Base::Params&() const { return base; }
  };

  // The work of a warp among the decoders'. after_tile(tile, pipeline) passes the stages that the epilogue borrows.
  template <class Scheduler, class AfterTile>
  static DEV void decode(const Params& p, Scheduler scheduler, Cursor start, int warp, AfterTile after_tile) {
    DecoderCursor<Cursor, Tile::DECODERS> pipeline{start, warp / 4};
    for (; !scheduler.is_done(); scheduler.advance()) {
      const GemmWorkTile tile = scheduler.tile();
      p.b.with_decoder(Tile::PRODUCTS == 2 && warp % 4 >= 2, [&](auto decoder, const auto& params) {
        StageDecoder<decltype(decoder), Base>(params, tile, warp % 4).run(tile.k_begin, pipeline);
      });
      after_tile(tile, pipeline);
    }
  }
};
