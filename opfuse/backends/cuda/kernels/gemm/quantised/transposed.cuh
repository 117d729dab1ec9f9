// The GEMM that decodes a quantised B in registers, and multiplies it from there.
//
// It computes the transposed product: B's columns are the rows of the tensor cores' instruction, and A's rows its
// columns. A sum may take K in any order, so long as both factors agree. So a thread's fragments are simply a patch of
// B, which comes in wide loads. The main loop leaves a sum for each slice of K in shared memory, for the epilogue.
#pragma once
#include "kernels/gemm/epilogue_heads.cuh"
#include "kernels/gemm/grouped/scheduler.cuh"
#include "kernels/gemm/horizontal_fusion.cuh"
#include "kernels/gemm/quantised/decoder.cuh"
#include "kernels/gemm/quantised/row_picks.cuh"
#include "kernels/gemm/scheduler.cuh"

// An even number of neighbouring columns of B, in one or two patches. Those outside the matrix repeat its last.
template <class Decoder, int LINES_> struct DecodedLines {
  static constexpr int LINES = LINES_, PATCHES = LINES / Decoder::LINES;
  using Params = typename Decoder::Params;
  using Raw = typename Decoder::Raw[PATCHES];
  using Decoded = typename Decoder::Decoded[PATCHES];

  typename Decoder::Line at[PATCHES];

  DEV void locate(const Params& p, const GemmWorkTile& tile, int column) {
#pragma unroll
    for (int i = 0; i < PATCHES; ++i)
      Decoder::locate(p, tile, least(tile.column + column + i, tile.column_end - Decoder::LINES), at[i]);
  }

  // Returns 0, but only once `raw` has arrived, with what was looked up.
  // One scoreboard serves all the loads that are in flight across a loop's
  // iterations, so waiting for any waits for all. The next loads must therefore come after that wait.
  static DEV int zero_after(const Raw& raw, int positive) {
    u32 zero = positive >> 31;
#pragma unroll
    for (int i = 0; i < greatest(PATCHES * Decoder::LOOKED_UP, 1); ++i)
      zero &= raw[i % PATCHES].words[sizeof(raw[0]) / 4 - 1 - i / PATCHES];
    return zero;
  }

  template <bool WITH_VECTORS = true> DEV void fetch(const Params& p, int k, Raw& raw) const {
#pragma unroll
    for (int i = 0; i < PATCHES; ++i) Decoder::template fetch<WITH_VECTORS>(p, at[i], k, raw[i]);
  }

  template <class Step> DEV void each_vector(const Params& p, int k, Raw& raw, Step step) const {
#pragma unroll
    for (int i = 0; i < PATCHES; ++i) Decoder::each_vector(p, at[i], k, raw[i], step);
  }

  DEV void look_up(const Params& p, int k, Raw& raw, const typename Decoder::Tables& tables) const {
#pragma unroll
    for (int i = 0; i < PATCHES; ++i) Decoder::look_up(p, at[i], k, raw[i], tables);
  }

  // Returns whether the whole warp may take the decoder's shortcut, if it has one.
  DEV bool is_usual(const Params& p, int k, const Raw& raw, const typename Decoder::Tables& tables) const {
    bool holds = true;
    if constexpr (Decoder::HAS_SHORTCUT) {
#pragma unroll
      for (int i = 0; i < PATCHES; ++i) holds &= Decoder::is_usual(p, at[i], k, raw[i], tables);
      holds = __all_sync(ALL_LANES, holds);
    }
    return holds;
  }

  template <bool IS_USUAL = false>
  DEV void decode(const Params& p, int k, const Raw& raw, const typename Decoder::Tables& tables,
                  Decoded& decoded) const {
#pragma unroll
    for (int i = 0; i < PATCHES; ++i)
      if constexpr (IS_USUAL && Decoder::HAS_SHORTCUT) Decoder::decode_usual(p, at[i], k, raw[i], tables, decoded[i]);
      else Decoder::decode(p, at[i], k, raw[i], tables, decoded[i]);
  }

  // Sets the four registers of an instruction's first operand to two words of each of two lines, masked by `kept`.
  static DEV void fragment(const Decoded& decoded, int line, int word, u32 kept, u32* registers) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      registers[i] =
          bits_of(decoded[(line + i % 2) / Decoder::LINES][(line + i % 2) % Decoder::LINES][word + i / 2]) & kept;
  }
};

template <int ROWS, int COLUMNS> struct alignas(16) SliceSums {
  f32 at[ROWS][COLUMNS + 4];  // padded against bank conflicts

  // Stores a thread's accumulators of two neighbouring columns.
  DEV void store(int column, const f32* accumulators) {
#pragma unroll
    for (int i = 0; i < ROWS / 4; ++i)
      *reinterpret_cast<float2*>(&at[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2][column]) = {
          accumulators[i / 2 * 4 + i % 2], accumulators[i / 2 * 4 + i % 2 + 2]};
  }
};

// With GATHERS, a tile lacks part of K, or of a head that the epilogue needs whole. Its sums then go to global memory,
// and the last block of a group of tiles finishes them all, in a fixed order.
template <class Scheduler, class Mainloop, class First, class Second, class Epilogue, bool GATHERS>
struct TransposedGemm {
  using Body = typename Epilogue::Body;
  using Sums = Vector<f32, Epilogue::WIDTH>;
  using Where = i64[4];
  static constexpr int THREADS = Mainloop::THREADS, BLOCKS_PER_SM = Mainloop::BLOCKS_PER_SM;
  static constexpr int ROWS = Mainloop::ROWS, COLUMNS = Mainloop::COLUMNS, SLICES = Mainloop::SLICES;
  static constexpr int PRODUCTS = Body::PRODUCTS, WIDTH = Epilogue::WIDTH, ACROSS = COLUMNS / WIDTH;

  struct Params {
#include "kernels/gemm/quantised/transposed.py:TransposedParams"
  };
  struct SharedStorage {
    typename Mainloop::SharedStorage mainloop;
    typename Scheduler::SharedStorage scheduler;
  };
  static constexpr int SHARED_BYTES = sizeof(SharedStorage);

  static DEV int rows_of(const GemmWorkTile& tile) { return least(ROWS, tile.row_end - tile.row); }

  // Calls step(coordinates) for a vector of the tile, if it is in the matrix.
  template <class Step> static DEV void at_vector(const GemmWorkTile& tile, u32 number, Step step) {
    const int row = number / ACROSS, column = tile.column + number % ACROSS * WIDTH;
    const Where where = {tile.outer, tile.inner, tile.row + row, column};
    if (row < rows_of(tile) && column < tile.column_end) step(where);
  }

  // A prefetch takes time for each cache line, so it touches each only once.
  static DEV void prefetch_inputs(const Params& p, const GemmWorkTile& tile) {
    constexpr int LINES = ceil_div(COLUMNS, 64);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < rows_of(tile) * LINES; i += THREADS)
      at_vector(tile, i / LINES * ACROSS + i % LINES * 64 / WIDTH, [&](const Where& where) {
        static_for<Body::Inputs::COUNT>([&](auto input) {
          using T = TypeAt<input, typename Body::Inputs>;
          prefetch_to_l2(p.epilogue.template row_address<T>(input, where[0], where[1], where[2]) +
                         p.epilogue.column_offset(input, where[3], p.epilogue.all[input].strides[3]));
        });
      });
  }

  // Runs the epilogue on the tile. sums_at(product, coordinates) returns a vector's accumulators, once the block has
  // met. A batch's loads have no branch between them, so that they are in flight together.
  template <class SumsAt> static DEV void finish(const Params& p, const GemmWorkTile& tile, SumsAt sums_at) {
    constexpr int MOST = Body::Inputs::COUNT > 3 || GATHERS ? 2 : ROWS > 32 ? 8 : 4;
    constexpr int BATCH = least(ceil_div(ROWS * ACROSS, THREADS), MOST);
#pragma unroll 1
    for (int first = 0; first < rows_of(tile) * ACROSS; first += BATCH * THREADS) {
      Epilogue vectors[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const u32 number = first + i * THREADS + threadIdx.x;
        const int row = least<int>(number / ACROSS, rows_of(tile) - 1), column = tile.column + number % ACROSS * WIDTH;
        const Where nearest = {tile.outer, tile.inner, tile.row + row, least(column, tile.column_end - WIDTH)};
        vectors[i].load(p.epilogue, nearest);
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        at_vector(tile, first + i * THREADS + threadIdx.x, [&](const Where& where) {
          const Sums sums[] = {sums_at(0, where), PRODUCTS == 2 ? sums_at(1, where) : Sums{}};
          vectors[i].compute([&](int product, int j) { return sums[product].at[j]; });
          vectors[i].store(p.epilogue, where, where[0]);
        });
    }
  }

  // Runs an epilogue that needs whole heads, on the tile's rows and these columns.
  template <class SumsAt>
  static DEV void finish_heads(const Params& p, const GemmWorkTile& tile, int first, int columns, SumsAt sums_at) {
    const int heads = least(columns, p.epilogue.n() - first) / Body::HEAD;
#pragma unroll 1
    for (int i = threadIdx.x / 32; i < rows_of(tile) * heads; i += THREADS / 32) {
      const Where start = {tile.outer, tile.inner, tile.row + i / heads, first + i % heads * Body::HEAD};
      finish_head<Epilogue>(p.epilogue, start, [&](i64 column) {
        const Where where = {start[0], start[1], start[2], column};
        return sums_at(0, where);
      });
    }
  }

  // Adds up the sums that the splits of K have stored, with all their loads in flight at once.
  static DEV Sums sum_splits(const Params& p, int product, const Where& where) {
    constexpr int MOST_SPLITS = 8;
    const f32* first = p.partials[product].template address<f32>(where);
    const i64 between_splits = p.epilogue.sizes()[0] * p.partials[product].strides[0];
    Sums terms[MOST_SPLITS] = {};
#pragma unroll
    for (int split = 0; split < MOST_SPLITS; ++split)
      if (split < int(p.splits)) terms[split] = *reinterpret_cast<const Sums*>(first + split * between_splits);
#pragma unroll
    for (int i = WIDTH; i < MOST_SPLITS * WIDTH; ++i) terms[0].at[i % WIDTH] += terms[i / WIDTH].at[i % WIDTH];
    return terms[0];
  }

  // Returns whether this block is the last of its group to have stored its sums.
  static DEV bool arrives_last(const Params& p, const GemmWorkTile& tile) {
    const u32 columns = u32(p.group_columns.size), group = u32(tile.column) / p.group_columns;
    const u32 matrix = tile.outer * u32(p.epilogue.sizes()[1]) + tile.inner;
    const u32 band = matrix * ceil_div(tile.row_end, ROWS) + tile.row / ROWS;
    const u32 tiles = ceil_div(least(columns, p.epilogue.n() - group * columns), u32(COLUMNS));
    u32* counter = p.counters + p.first_counter + band * u32(p.groups) + group;
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 && count_arrival(counter, tiles * u32(p.splits)));
  }

  static DEV void run(const Params& p) {
    SharedStorage& shared = dynamic_shared<SharedStorage>();
    if constexpr (Scheduler::READS_MEMORY)
      wait_for_previous_kernel(), Scheduler::prepare(p.scheduler, shared.scheduler);
    for (Scheduler scheduler(p.scheduler, shared.scheduler); !scheduler.is_done(); scheduler.advance()) {
      if (!scheduler.is_first()) __syncthreads();  // until the previous tile's sums have been read
      run_tile(p, scheduler.tile(), shared);
    }
  }

  static DEV void run_tile(const Params& p, const GemmWorkTile& tile, SharedStorage& shared) {
    constexpr bool MIXES = Body::PARTNER + Body::FOLDS > 0;
    prefetch_inputs(p, tile);
    Mainloop::run(p.mainloop, p.b, p.b_is_settled, tile, shared.mainloop);
    if constexpr (GATHERS || MIXES) __syncthreads();

    auto sum_slices = [&](int product, const Where& where) {
      Sums sums = {};
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        const f32* row = shared.mainloop.sums[product * SLICES + slice].at[int(where[2]) - tile.row];
        const Sums terms = *reinterpret_cast<const Sums*>(row + (int(where[3]) - tile.column));
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) sums.at[i] = slice ? sums.at[i] + terms.at[i] : terms.at[i];
      }
      return sums;
    };
    if constexpr (GATHERS) {
#pragma unroll 1
      for (int i = threadIdx.x; i < rows_of(tile) * ACROSS; i += THREADS)
        at_vector(tile, i, [&](const Where& where) {
          const Where own = {tile.output_outer, where[1], where[2], where[3]};
#pragma unroll
          for (int product = 0; product < PRODUCTS; ++product)
            store_whole(p.partials[product].template address<f32>(own), sum_slices(product, where));
        });
      if (!arrives_last(p, tile)) return;
    }
    auto sums_at = [&](int product, const Where& where) {
      return GATHERS ? sum_splits(p, product, where) : sum_slices(product, where);
    };
    if constexpr (MIXES)
      finish_heads(p, tile, tile.column - u32(tile.column) % p.group_columns, int(p.group_columns.size), sums_at);
    else finish(p, tile, sums_at);
  }
};
