// The GEMM for any element type, strides and alignment. A block computes one tile: cp.async fills a pipeline of stages,
// and its warps multiply in one of the ways of warp_products.cuh.
#pragma once
#include "kernels/gemm/warp_products.cuh"

// An input of the epilogue that is loaded to shared memory beside the first stages. The epilogue would otherwise wait
// for memory after every few elements if its vectors are short, and waste sectors if the input is dense along M. A
// NUMBER of -1 stands for none.
template <int NUMBER_ = -1, class Layout_ = StridedLayout<f32, false, 1, false>> struct StagedInput {
  static constexpr int NUMBER = NUMBER_;
  using Layout = Layout_;
};

// The tile is M x N, over both B operands of a dual GEMM, and a stage holds DEPTH of K. The warps divide the tile into
// pieces of WARP_M x WARP_N, and each stage into SLICES. With one stage, a block's range of K must fit in it.
template <template <class, class, class, int, int> class WarpProduct, class A, class B, class Epilogue, class Staged,
          int M, int N, int DEPTH, int STAGES, int WARP_M, int WARP_N, int SLICES, int BLOCKS>
struct TiledGemm {
  using Params = StridedParams<typename Epilogue::Body>;
  using Accumulator = typename Epilogue::Accumulator;
  using TileA = PaddedTile<A, M, DEPTH>;
  using TileB = PaddedTile<B, N, DEPTH>;
  using Warp = WarpProduct<TileA, TileB, Accumulator, WARP_M, WARP_N>;
  static constexpr int PRODUCTS = Epilogue::Body::PRODUCTS, COLUMNS = N / PRODUCTS, WIDTH = Epilogue::WIDTH;
  static constexpr int DOWN = M / WARP_M, ACROSS = N / WARP_N;
  static constexpr int THREADS = 32 * DOWN * ACROSS * SLICES, BLOCKS_PER_SM = BLOCKS;
  static_assert(DEPTH % (SLICES * Warp::STEP) == 0);

  using StagedTile = PaddedTile<typename Staged::Layout, M, COLUMNS>;
  struct SharedStorage {
    union alignas(16) {
      struct {
        TileA a;
        TileB b;
      } stages[STAGES];
      Accumulator sums[SLICES][M][N + (is_half<typename A::Element> ? 8 : 4)];  // padded against bank conflicts
    };
    StagedTile staged;
  };
  static constexpr int SHARED_BYTES = sizeof(SharedStorage) - (Staged::NUMBER < 0) * sizeof(StagedTile);

  static DEV void load_staged(const Params& p, StridedTile tile, SharedStorage& shared) {
    if constexpr (Staged::NUMBER >= 0) {
      tile.k_begin = tile.column;
      PaddedTileLoader<typename Staged::Layout, M, COLUMNS, THREADS>(p.epilogue.all[Staged::NUMBER], tile, tile.row)
          .load_next(shared.staged, 0, int(least<i64>(p.n() - tile.column, COLUMNS)));
    }
  }

  // Leaves each slice's accumulators in shared memory.
  static DEV void multiply(const Params& p, const StridedTile& tile, SharedStorage& shared) {
    constexpr int AHEAD = greatest(STAGES - 1, 1);
    const int number = threadIdx.x / 32, slice = number / (DOWN * ACROSS);
    const int row = number / ACROSS % DOWN * WARP_M, column = number % ACROSS * WARP_N;
    PaddedTileLoader<A, M, DEPTH, THREADS> a(p.a, tile, tile.row);
    PaddedTileLoader<B, COLUMNS, DEPTH, THREADS> b(p.b[0], tile, tile.column);
    PaddedTileLoader<B, COLUMNS, DEPTH, THREADS> second_b(p.b[PRODUCTS - 1], tile, tile.column);
    const int k_range = int(tile.k_end - tile.k_begin), k_tiles = ceil_div(k_range, DEPTH);
    // A warp whose piece lies outside the matrix only loads. With one stage or in f64, finding that out costs more
    // than it saves.
    constexpr bool SKIPS = STAGES > 1 && !is_same<Accumulator, f64>;
    const bool is_outside = SKIPS && (tile.row + row >= p.m() || tile.column + column % COLUMNS >= p.n());
    int k_to_load = k_range, filling = 0, reading = 0;
    const auto load_stage = [&] {
      if (k_to_load > 0) {
        a.load_next(shared.stages[filling].a, 0, k_to_load);
        b.load_next(shared.stages[filling].b, 0, k_to_load);
        if constexpr (PRODUCTS == 2) second_b.load_next(shared.stages[filling].b, COLUMNS, k_to_load);
      }
      commit_copies();
      k_to_load -= DEPTH, filling = filling + 1 == STAGES ? 0 : filling + 1;
    };

    Warp warp;
    wait_for_previous_kernel();
#pragma unroll 1
    for (int stage = 0; stage < AHEAD; ++stage) load_stage();
    load_staged(p, tile, shared);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, reading = reading + 1 == STAGES ? 0 : reading + 1) {
      wait_for_copies<AHEAD - 1>();
      __syncthreads();
      if constexpr (STAGES > 1) load_stage();
      const int first = slice * (DEPTH / SLICES), left = is_outside ? 0 : k_range - k_tile * DEPTH - first;
      const auto step = [&](int k) {
        warp.multiply(shared.stages[reading].a, row, shared.stages[reading].b, column, first + k);
      };
      if (left > DEPTH / SLICES - Warp::STEP) {
#pragma unroll 4
        for (int k = 0; k < DEPTH / SLICES; k += Warp::STEP) step(k);
      } else {  // the rest of the stage holds zeros
#pragma unroll 1
        for (int k = 0; k < left; k += Warp::STEP) step(k);
      }
      warp.promote();
    }
    __syncthreads();
    warp.each([&](int down, int across, Accumulator sum) { shared.sums[slice][row + down][column + across] = sum; });
    if constexpr (Staged::NUMBER >= 0) wait_for_all_copies();
    __syncthreads();
  }

  // Adds up the slices, and runs the epilogue. Neighbouring threads take neighbouring vectors of a row, and each keeps
  // to its column, so that its addresses only step down.
  static DEV void store(const Params& p, const StridedTile& tile, i64 row_end, SharedStorage& shared) {
    constexpr int IN_ROW = COLUMNS / WIDTH, STEP = THREADS / IN_ROW;
    constexpr int BATCH = least(ceil_div(M, STEP), Epilogue::INPUTS > 2 || WIDTH > 4 ? 2 : 4);
    static_assert(THREADS % IN_ROW == 0);
    const int rows = int(least<i64>(row_end - tile.row, M));
    const u32 thread = thread_index_anew();
    const int column = thread % IN_ROW * WIDTH;
    if (tile.column + column >= p.n()) return;
    int row = thread / IN_ROW;
    i64 in_matrix = tile.row + row;
    const auto finish_rows = [&](auto count) {
      Epilogue vectors[count];
      const auto each_vector = [&](auto step) {
#pragma unroll
        for (int i = 0; i < count; ++i) {
          const i64 where[] = {tile.outer, tile.inner, in_matrix + i * STEP, tile.column + column};
          step(vectors[i], where, row + i * STEP);
        }
      };
      each_vector([&](Epilogue& vector, const i64(&where)[4], int) { vector.load(p.epilogue, where); });
      each_vector([&](Epilogue& vector, const i64(&where)[4], int own_row) {
        if constexpr (Staged::NUMBER >= 0) {  // the compiler drops the loads that this replaces
#pragma unroll
          for (int i = 0; i < WIDTH; ++i)
            get<Staged::NUMBER>(vector.points[i].inputs) = widen(*shared.staged.address(own_row, column + i));
        }
        vector.compute([&](int product, int i) {
          Accumulator sum = shared.sums[0][own_row][product * COLUMNS + column + i];
#pragma unroll
          for (int slice = 1; slice < SLICES; ++slice)
            sum = op::add(sum, shared.sums[slice][own_row][product * COLUMNS + column + i]);
          return sum;
        });
        vector.store(p.epilogue, where, tile.output_outer);
      });
      row += count * STEP, in_matrix += count * STEP;
    };
#pragma unroll 1
    while (BATCH > 1 && row + (BATCH - 1) * STEP < rows) finish_rows(Constant<BATCH>{});
#pragma unroll 1
    while (row < rows) finish_rows(Constant<1>{});
  }

  static DEV void run(const Params& p) {
    SharedStorage& shared = dynamic_shared<SharedStorage>();
    const StridedTile tile = p.template tile<M, COLUMNS>(blockIdx.x);
    multiply(p, tile, shared);
    store(p, tile, p.m(), shared);
  }
};
