// Hopper's persistent GEMM for a quantised B. Like transposed.cuh it computes the transposed product, with B decoded in
// registers. But it is warp-specialised: producers bring A and B's codes into a pipeline that runs on from one tile to
// the next, and each consumer warpgroup decodes and multiplies 64 lines of B. It needs no launch before it.
//
// A tile's rows are the N of the tensor cores' instruction, which is chosen for each tile. So a ragged tile costs
// little more than the rows that it has.
#pragma once
#include "device/ampere.cuh"
#include "device/wgmma.cuh"
#include "kernels/gemm/grouped/groups.cuh"
#include "kernels/gemm/quantised/mixed_input_epilogue.cuh"
#include "kernels/gemm/quantised/row_picks.cuh"
#include "kernels/gemm/quantised/staged_decoder.cuh"

// The values of N for which the main loop is compiled, tallest first.
template <int TALLEST, int... Others> struct Heights {
  static constexpr int MOST = TALLEST;

  // Calls step(Constant<N>) for the least N that holds these rows.
  template <class Step> static DEV void dispatch(int rows, Step step) {
    if constexpr (sizeof...(Others) > 0)
      if (rows <= Heights<Others...>::MOST) return Heights<Others...>::dispatch(rows, step);
    step(Constant<TALLEST>{});
  }
};

// Index is the type of a list of A's rows, or void if they are in order. A span has SPAN stages of DEPTH values of K.
// With dealt decoders a consumer issues the wgmma of PER_TURN k-blocks together; with others it uses mma.sync.
template <class Table, class First, class Second, class OutputVector, class Index, class Rows, int CONSUMERS,
          int PRODUCER_WARPS, int BLOCKS, int DEPTH, int STAGES, int SPAN, int PER_TURN>
struct MixedInputGemm {
  using Body = typename OutputVector::Body;
  using T = typename First::Element;
  using Epilogue = TransposingEpilogue<OutputVector, Rows::MOST>;
  static constexpr int PRODUCERS = 32 * PRODUCER_WARPS, THREADS = CONSUMERS * WARPGROUP + PRODUCERS;
  static constexpr int BLOCKS_PER_SM = BLOCKS, PRODUCTS = Body::PRODUCTS, ROWS = Rows::MOST;
  static constexpr int QUADS = 32 * CONSUMERS, COLUMNS = 2 * QUADS / PRODUCTS, K_BLOCKS = ceil_div(DEPTH, 64);
  static constexpr int SPANS = ceil_div(STAGES - 1, SPAN) + 1;  // so that the stages never wait for one
  static constexpr int BLOCK_BYTES = ROWS * SWIZZLE_BYTES, A_BYTES = K_BLOCKS * BLOCK_BYTES;
  static constexpr int FIRST_BYTES = ceil_div(COLUMNS * First::CODE_BYTES, 1024) * 1024;
  static constexpr int SECOND_BYTES = (PRODUCTS == 2) * ceil_div(COLUMNS * Second::CODE_BYTES, 1024) * 1024;
  static constexpr int PANEL_BYTES = First::PANEL_BYTES + (PRODUCTS == 2) * Second::PANEL_BYTES;  // of a consumer
  static constexpr int TURN_BARRIER = 1 + CONSUMERS, VOTE_BARRIER = 1 + 2 * CONSUMERS;  // the epilogue's come first
  static constexpr bool HAS_SHORTCUT = First::HAS_SHORTCUT || Second::HAS_SHORTCUT;
  static constexpr bool GATHERS = !is_same<Index, void>, USES_WGMMA = First::IS_DEALT;
  // As in Pipeline, every lane releases a buffer that sees ordinary loads and stores. A span always does.
  static constexpr int STAGE_LANES = GATHERS && !USES_WGMMA ? 32 : 1;

  struct Params {
#include "kernels/gemm/quantised/mixed_input.py:MixedInputParams"
  };

  struct Span {
    alignas(16) u8 first[QUADS][First::RECORD_BYTES], second[QUADS][Second::RECORD_BYTES];
    u8 panels[greatest(CONSUMERS * PANEL_BYTES, 16)];

    DEV const u8* panels_of(u32 quad, int line) const {
      return panels + quad / 32 * PANEL_BYTES + (PRODUCTS == 2) * line * First::PANEL_BYTES;
    }
  };
  struct SharedStorage {
    u8 stages[STAGES][A_BYTES + FIRST_BYTES + SECOND_BYTES];  // A's k-blocks, and then the boxes of codes
    Span spans[SPANS];
    typename Epilogue::SharedStorage epilogues[CONSUMERS];
    Barrier full[STAGES + SPANS], empty[STAGES + SPANS];  // those of the stages, and then of the spans
    Table table;
  };
  static constexpr int SHARED_BYTES = sizeof(SharedStorage);

  // The tiles of a group share out its rows evenly, in the epilogue's steps.
  static DEV GemmWorkTile tile_at(const Params& p, const Table& table, u32 index) {
    const GroupTile own = table.locate(p.groups, index);
    const int start = table.start_of(own), column = own.across * COLUMNS;
    const u32 rows = own.group_end - start, down = u32(own.row - start) / p.groups.tile_rows;
    const u32 tiles = (rows + u32(p.groups.tile_rows.size) - 1) / p.groups.tile_rows;
    const u32 steps = ceil_div<u32>(rows, Epilogue::STEP), each = steps / tiles, taller = steps % tiles;
    const int row = start + (down * each + least(down, taller)) * Epilogue::STEP;
    const int row_end = least<int>(row + (each + (down < taller)) * Epilogue::STEP, own.group_end);
    return {own.group, 0, row, column, 0, int(p.k), own.group, row_end, p.groups.epilogue.n()};
  }

  static DEV const auto& second_factor(const Params& p) {
    if constexpr (PRODUCTS == 2) return p.b.second;
    else return p.b.first;
  }

  // The two lines of a quad. Those outside the matrix repeat its last.
  struct Lines {
    typename First::Line first;
    typename Second::Line second;

    DEV void locate(const Params& p, const GemmWorkTile& tile, u32 quad) {
      auto column = [&](int line) {
        return least<int>(tile.column + Epilogue::column_of(quad, line), tile.column_end - 1);
      };
      First::locate(p.b.first, tile, column(0), first);
      Second::locate(second_factor(p), tile, column(1), second);
    }
  };

  struct Producer {
    static constexpr int ROWS_AT_ONCE = PRODUCERS / 8, PASSES = ROWS / ROWS_AT_ONCE;
    static constexpr u32 NO_ROW = ~0u;

    const Params& p;
    SharedStorage& shared;
    const u32 thread = threadIdx.x % PRODUCERS;
    GemmWorkTile tile;
    u32 starts[PASSES];  // of the rows that this thread gathers, in chunks of 16 bytes

    DEV void copy_span(Span& span, int k) const {
#pragma unroll 1
      for (u32 quad = thread / 4; quad < QUADS; quad += PRODUCERS / 4) {
        Lines lines;
        lines.locate(p, tile, quad);
        First::copy(p.b.first, lines.first, k, shared_address(span.first[quad]),
                    shared_address(span.panels_of(quad, 0)), Epilogue::column_of(quad % 32, 0));
        Second::copy(second_factor(p), lines.second, k, shared_address(span.second[quad]),
                     shared_address(span.panels_of(quad, 1)), Epilogue::column_of(quad % 32, 1));
      }
    }

    template <class Decoder> DEV void load_codes(const TensorMap& codes, u32 target, Barrier& full, u32 k) const {
#pragma unroll
      for (int byte = 0; byte < Decoder::CODE_BYTES; byte += Decoder::BOX_BYTES) {
        const int word = k / DEPTH * (Decoder::CODE_BYTES / Decoder::WORD_BYTES) + byte / Decoder::WORD_BYTES;
        codes.load(target + byte * COLUMNS, full, {word, tile.column, tile.outer, 0});
      }
    }

    // One thread loads the codes by TMA, and A too unless it is gathered.
    DEV void load(u32 stage, Barrier& full, int k) const {
      constexpr u32 CODE_BYTES = COLUMNS * (First::CODE_BYTES + (PRODUCTS == 2) * Second::CODE_BYTES);
      const u32 box = u32(p.box_rows.size),
                rows = GATHERS ? 0 : u32(tile.row_end - tile.row + box - 1) / p.box_rows * box;
      full.arrive_expecting(CODE_BYTES + rows * K_BLOCKS * SWIZZLE_BYTES);
      load_codes<First>(p.codes[0], stage + A_BYTES, full, k);
      if constexpr (PRODUCTS == 2) load_codes<Second>(p.codes[1], stage + A_BYTES + FIRST_BYTES, full, k);
#pragma unroll 1
      for (int row = 0; row < int(rows); row += box)
#pragma unroll
        for (int i = 0; i < K_BLOCKS; ++i)
          p.a.load(stage + i * BLOCK_BYTES + row * SWIZZLE_BYTES, full, {k + 64 * i, tile.row + row, 0, 0});
    }

    // Each thread copies one chunk of some rows. Without forget(), the compiler saves a predicate for each.
    DEV void gather(u32 stage, int k) {
      const u32 chunk = thread % 8;
      const uint4* source = static_cast<const uint4*>(p.data) + (k / 8 + chunk);
      forget(source);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (pass == ceil_div(PASSES, 2) && pass * ROWS_AT_ONCE >= tile.row_end - tile.row) break;
        const u32 target = stage + swizzled_offset(thread / 8 + pass * ROWS_AT_ONCE % 8, chunk);
        forget(starts[pass]);
#pragma unroll
        for (int i = 0; i < K_BLOCKS; ++i)
          if (64 * (i + 1) <= DEPTH || 8 * chunk < DEPTH % 64)
            copy_async_or_zeros(target + pass * ROWS_AT_ONCE / 8 * 8 * SWIZZLE_BYTES + i * BLOCK_BYTES,
                                source + starts[pass] + 8 * i, starts[pass] != NO_ROW);
      }
    }

    DEV void run() {
      const bool is_first_warp = shuffle(thread / 32, 0) == 0;
      PipelineState<STAGES> state;
      PipelineState<SPANS> span;
      for (u32 index = blockIdx.x; index < shared.table.count(p.groups); index += gridDim.x) {
        tile = tile_at(p, shared.table, index);
#pragma unroll
        for (int pass = 0; pass < GATHERS * PASSES; ++pass) {
          const int own = tile.row + thread / 8 + pass * ROWS_AT_ONCE;
          int row = least(own, tile.row_end - 1);
          const bool exists = p.picks.template locate<Index>(row) & own < tile.row_end;
          starts[pass] = exists ? row * u32(p.chunks_per_row) : NO_ROW;
        }
#pragma unroll 1
        for (int first = 0; first < tile.k_end; first += SPAN * DEPTH, span.advance()) {
          shared.empty[STAGES + span.stage].wait(span.parity ^ 1);
          copy_span(shared.spans[span.stage], first);
          shared.full[STAGES + span.stage].arrive_after_copies();
#pragma unroll 1
          for (int k = first; (GATHERS || is_first_warp) && k < first + SPAN * DEPTH; k += DEPTH, state.advance()) {
            const u32 stage = shared_address(shared.stages[state.stage]);
            shared.empty[state.stage].wait(state.parity ^ 1);
            if (is_first_warp && elect_one()) load(stage, shared.full[state.stage], k);
            __syncwarp();
            if constexpr (GATHERS) gather(stage, k), shared.full[state.stage].arrive_after_copies();
          }
        }
      }
      wait_for_all_copies();
    }
  };

  struct Consumer {
    using Fragments = u32[16];  // of a k-block
    using Sums = f32[ROWS / 2];

    const Params& p;
    SharedStorage& shared;
    const int number;
    typename First::Tables first_tables;
    typename Second::Tables second_tables;
    Lines lines;
    int k;  // where the span starts
    PipelineState<STAGES> state;
    PipelineState<SPANS> span;

    // Calls step(decoder, which of the two, its arguments...) for each of the quad's lines.
    template <class Step> DEV void each_line(Step step) const {
      const u32 quad = threadIdx.x / 4;
      const Span& own = shared.spans[span.stage];
      const u8 *first = shared.stages[state.stage] + A_BYTES, *second = first + (PRODUCTS == 2) * FIRST_BYTES;
      step(First{}, 0, p.b.first, lines.first, k,
           StagedLine<COLUMNS>{first, Epilogue::column_of(quad, 0), own.first[quad], own.panels_of(quad, 0)},
           first_tables);
      step(Second{}, 1, second_factor(p), lines.second, k,
           StagedLine<COLUMNS>{second, Epilogue::column_of(quad, 1), own.second[quad], own.panels_of(quad, 1)},
           second_tables);
    }

    // Returns whether the whole warpgroup may take the decoders' shortcuts throughout the span.
    DEV bool is_usual() const {
      bool holds = true;
      each_line([&](auto decoder, int, const auto&... given) {
        if constexpr (decoder.HAS_SHORTCUT) holds &= decoder.is_usual(given...);
      });
      return USES_WGMMA ? !any_thread(VOTE_BARRIER + number, WARPGROUP, !holds) : __all_sync(ALL_LANES, holds);
    }

    template <int K_BLOCK, bool IS_USUAL> DEV void decode(Fragments& fragments) const {
      u32 pairs[2][8] = {};
      each_line([&](auto decoder, int line, const auto&... given) {
        if constexpr (IS_USUAL && decoder.HAS_SHORTCUT) decoder.template decode_usual<K_BLOCK>(given..., pairs[line]);
        else decoder.template decode<K_BLOCK>(given..., pairs[line]);
      });
#pragma unroll
      for (int i = 0; i < 16; ++i) fragments[i] = pairs[i % 2][i / 2];
    }

    // With mma.sync each lane reads A itself, in the order in which its codes are cheapest to decode.
    template <int STAGE, bool IS_USUAL, int N> DEV void multiply_by_mma(Sums& sums) const {
      static_for<K_BLOCKS>([&](auto block) {
        Fragments fragments;
        decode<STAGE * K_BLOCKS + block, IS_USUAL>(fragments);
#pragma unroll
        for (int i = 0; i < N / 2; ++i) {
          const u8* rows = shared.stages[state.stage] + block * BLOCK_BYTES + i / 4 * 8 * SWIZZLE_BYTES;
          auto word_at = [&](int word) {
            const u32 offset = swizzled_offset(threadIdx.x / 4 % 8, threadIdx.x % 4 * 2 + word / 4);
            const auto chunk = *reinterpret_cast<const Vector<u32, 4>*>(rows + offset);
            return chunk.at[word % 4];
          };
          const u32 of_a[] = {spread_pair<First::SPREAD>(i % 4 * 2, word_at),
                              spread_pair<First::SPREAD>(i % 4 * 2 + 1, word_at)};
          mma<T>(sums + i / 4 * 4, fragments + i % 4 * 4, of_a);
        }
      });
    }

    // The consumers take turns at the tensor cores, so that one multiplies while the others decode.
    template <int STAGE, bool IS_USUAL, int N> DEV void multiply_by_wgmma(Sums& sums) const {
      const wgmma::Descriptor<true> a(shared_address(shared.stages[state.stage]));
      static_for<ceil_div(K_BLOCKS, PER_TURN)>([&](auto turn) {
        constexpr int DONE = turn * PER_TURN, COUNT = least(PER_TURN, K_BLOCKS - DONE);
        Fragments fragments[COUNT];
        static_for<COUNT>([&](auto i) {
          decode<STAGE * K_BLOCKS + DONE + i, IS_USUAL>(fragments[i]);
          wgmma::pin(fragments[i]);
        });
        sync_threads(TURN_BARRIER + number, 2 * WARPGROUP);
        wgmma::fence();
#pragma unroll
        for (int i = 0; i < least(4 * COUNT, DEPTH / 16 - 4 * DONE); ++i)
          wgmma::multiply_fragment<T, true>(reinterpret_cast<f32(&)[N / 2]>(sums), fragments[i / 4] + i % 4 * 4,
                                            a.at(i % 4, (DONE + i / 4) * BLOCK_BYTES));
        wgmma::commit();
        pass_turn();
        wgmma::wait<0>();
      });
      wgmma::pin(sums);
    }

    DEV void pass_turn() const { signal_threads(TURN_BARRIER + (number + 1) % CONSUMERS, 2 * WARPGROUP); }

    template <int LANES> static DEV void release(Barrier& empty) {
      __syncwarp();
      if (threadIdx.x % 32 < LANES) empty.arrive();
    }

    // A span is straight-line code, since each branch between two products delays the second.
    template <bool IS_USUAL, int N> DEV void multiply_span(Sums& sums) {
      static_for<SPAN>([&](auto stage) {
        shared.full[state.stage].wait(state.parity);
        if constexpr (USES_WGMMA) multiply_by_wgmma<stage, IS_USUAL, N>(sums);
        else multiply_by_mma<stage, IS_USUAL, N>(sums);
        release<STAGE_LANES>(shared.empty[state.stage]);
        state.advance();
      });
    }

    DEV void run() {
      First::tabulate(p.b.first, first_tables);
      Second::tabulate(second_factor(p), second_tables);
      if (USES_WGMMA && number == CONSUMERS - 1) pass_turn();
      for (u32 index = blockIdx.x; index < shared.table.count(p.groups); index += gridDim.x) {
        const GemmWorkTile tile = tile_at(p, shared.table, index);
        const int rows = shuffle(tile.row_end - tile.row, 0);
        Epilogue::prefetch(p.groups.epilogue, tile, number);
        lines.locate(p, tile, threadIdx.x / 4);
        Sums sums = {};
#pragma unroll 1
        for (k = 0; k < int(p.k); k += SPAN * DEPTH, span.advance()) {
          shared.full[STAGES + span.stage].wait(span.parity);
          if (!HAS_SHORTCUT || is_usual()) Rows::dispatch(rows, [&](auto n) { multiply_span<true, n>(sums); });
          else if constexpr (HAS_SHORTCUT) multiply_span<false, ROWS>(sums);
          release<32>(shared.empty[STAGES + span.stage]);
        }
        Epilogue::store(p.groups.epilogue, tile, number, sums, shared.epilogues[number]);
      }
      if (USES_WGMMA && number == 0) sync_threads(TURN_BARRIER, 2 * WARPGROUP);
    }
  };

  static DEV void run(const Params& p) {
    constexpr int LAUNCH_REGISTERS = 512 / (CONSUMERS + 1) / 8 * 8, PRODUCER_REGISTERS = 56;
    constexpr int CONSUMER_REGISTERS = (LAUNCH_REGISTERS + (LAUNCH_REGISTERS - PRODUCER_REGISTERS) / CONSUMERS) / 8 * 8;
    constexpr bool TRADES_REGISTERS = PRODUCERS == WARPGROUP;
    SharedStorage& shared = dynamic_shared<SharedStorage>();
    const int warpgroup = warpgroup_index();
    if (const int i = threadIdx.x; i < STAGES + SPANS) {
      shared.full[i].init(i < STAGES ? 1 + GATHERS * PRODUCERS : PRODUCERS);
      shared.empty[i].init(4 * CONSUMERS * (i < STAGES ? STAGE_LANES : 32));
      fence_for_async_reads();
    }
    if (!GATHERS && threadIdx.x == 32) p.a.prefetch_descriptor();
    if (FIRST_BYTES && threadIdx.x == 64) p.codes[0].prefetch_descriptor();
    if (SECOND_BYTES && threadIdx.x == 96) p.codes[1].prefetch_descriptor();
    wait_for_previous_kernel();
    shared.table.prepare(p.groups);
    if (warpgroup == CONSUMERS) {
      if constexpr (TRADES_REGISTERS) give_up_registers<PRODUCER_REGISTERS>();
      Producer{p, shared}.run();
    } else {
      if constexpr (TRADES_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
      Consumer{p, shared, warpgroup}.run();
    }
  }
};
