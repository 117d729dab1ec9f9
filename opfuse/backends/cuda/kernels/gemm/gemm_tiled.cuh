// The GEMM for any element type, strides and alignment. A block computes one tile: cp.async fills a pipeline of stages,
// and its warps multiply in one of the ways of warp_products.cuh.
#pragma once
#include "kernels/gemm/warp_products.cuh"

// The tile is M x N, over both B operands of a dual GEMM, and a stage holds DEPTH of K. The warps divide the tile into
// pieces of WARP_M x WARP_N, and each stage into SLICES. With one stage, a block's range of K must fit in it.
template <template <class, class, class, int, int> class WarpProduct, class A, class B, class Epilogue, int M, int N,
          int DEPTH, int STAGES, int WARP_M, int WARP_N, int SLICES, int BLOCKS>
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

  union alignas(16) SharedStorage {
    struct {
      TileA a;
      TileB b;
    } stages[STAGES];
    Accumulator sums[SLICES][M][N + (is_half<typename A::Element> ? 8 : 4)];  // padded against bank conflicts
  };
  static constexpr int SHARED_BYTES = sizeof(SharedStorage);

  // Leaves each slice's accumulators in shared memory.
  static DEV void multiply(const Params& p, const StridedTile& tile, SharedStorage& shared) {
    constexpr int AHEAD = greatest(STAGES - 1, 1);
    const int number = threadIdx.x / 32, slice = number / (DOWN * ACROSS);
    const int row = number / ACROSS % DOWN * WARP_M, column = number % ACROSS * WARP_N;
    PaddedTileLoader<A, M, DEPTH, THREADS> a(p.a, tile, tile.row);
    PaddedTileLoader<B, COLUMNS, DEPTH, THREADS> b(p.b[0], tile, tile.column);
    PaddedTileLoader<B, COLUMNS, DEPTH, THREADS> second_b(p.b[PRODUCTS - 1], tile, tile.column);
    int k_to_load = int(tile.k_end - tile.k_begin), filling = 0, reading = 0;
    const int k_tiles = ceil_div(k_to_load, DEPTH);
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
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, reading = reading + 1 == STAGES ? 0 : reading + 1) {
      wait_for_copies<AHEAD - 1>();
      __syncthreads();
      if constexpr (STAGES > 1) load_stage();
#pragma unroll 4
      for (int k = 0; k < DEPTH / SLICES; k += Warp::STEP)
        warp.multiply(shared.stages[reading].a, row, shared.stages[reading].b, column, slice * (DEPTH / SLICES) + k);
      warp.promote();
    }
    __syncthreads();
    warp.each([&](int down, int across, Accumulator sum) { shared.sums[slice][row + down][column + across] = sum; });
    __syncthreads();
  }

  // Adds up the slices, and runs the epilogue. Neighbouring threads take neighbouring vectors of a row.
  static DEV void store(const Params& p, const StridedTile& tile, i64 row_end, SharedStorage& shared) {
    constexpr int IN_ROW = COLUMNS / WIDTH, VECTORS = M * IN_ROW;
    constexpr int BATCH = least(ceil_div(VECTORS, THREADS), Epilogue::INPUTS > 2 || WIDTH > 4 ? 2 : 4);
    const int rows = int(least<i64>(row_end - tile.row, M)), columns = int(least<i64>(p.n() - tile.column, COLUMNS));
#pragma unroll 1
    for (int first = threadIdx.x; first < rows * IN_ROW; first += BATCH * THREADS) {
      Epilogue vectors[BATCH];
      const auto each_vector = [&](auto step) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const int row = u32(first + i * THREADS) / IN_ROW, column = u32(first + i * THREADS) % IN_ROW * WIDTH;
          const i64 where[] = {tile.outer, tile.inner, tile.row + row, tile.column + column};
          if (row < rows && column < columns) step(vectors[i], where, row, column);
        }
      };
      each_vector([&](Epilogue& vector, const i64(&where)[4], int, int) { vector.load(p.epilogue, where); });
      each_vector([&](Epilogue& vector, const i64(&where)[4], int row, int column) {
        vector.compute([&](int product, int i) {
          Accumulator sum = shared.sums[0][row][product * COLUMNS + column + i];
#pragma unroll
          for (int slice = 1; slice < SLICES; ++slice)
            sum = op::add(sum, shared.sums[slice][row][product * COLUMNS + column + i]);
          return sum;
        });
        vector.store(p.epilogue, where, tile.output_outer);
      });
    }
  }

  static DEV void run(const Params& p) {
    SharedStorage& shared = dynamic_shared<SharedStorage>();
    const StridedTile tile = p.template tile<M, COLUMNS>(blockIdx.x);
    multiply(p, tile, shared);
    store(p, tile, p.m(), shared);
  }
};
