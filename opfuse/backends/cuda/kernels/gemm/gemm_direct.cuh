// The GEMM for products that reuse too little data to gain from shared memory: a matrix times a vector, dot and outer
// products, and batches of very small matrices. Threads multiply straight from global memory.
#pragma once
#include "kernels/gemm/strided.cuh"

// ROWS rows of A or columns of B, SPACING apart, by DEPTH along K, in registers. What lies outside the operand is zero.
template <class Layout, int ROWS, int DEPTH, int SPACING = 1> struct RegisterTile {
  using T = typename Layout::Element;
  static constexpr int RUN_ROWS = Layout::K_MAJOR ? 1 : Layout::WIDTH, RUN_DEPTH = Layout::WIDTH / RUN_ROWS;
  static_assert(RUN_ROWS == 1 || SPACING == 1);
  using Run = Packed<T, Layout::WIDTH>;
  Run runs[ROWS / RUN_ROWS][DEPTH / RUN_DEPTH];

  // `source` is the first element.
  DEV void load(const Operand<4>& operand, const T* source, int rows_left, int k_left) {
#pragma unroll
    for (int row = 0; row < ROWS; row += RUN_ROWS)
#pragma unroll
      for (int k = 0; k < DEPTH; k += RUN_DEPTH) {
        const T* run = source + row * SPACING * Layout::row_stride(operand) + k * Layout::k_stride(operand);
        runs[row / RUN_ROWS][k / RUN_DEPTH] = {};
        if ((row == 0 || row * SPACING < rows_left) && k < k_left)
          runs[row / RUN_ROWS][k / RUN_DEPTH] = *reinterpret_cast<const Run*>(run);
      }
  }

  DEV Compute<T> at(int row, int k) const {
    return runs[row / RUN_ROWS][k / RUN_DEPTH].widened(row % RUN_ROWS + k % RUN_DEPTH);
  }
};

// LANES threads share an M x N tile, and take DEPTH elements of K in turns, with UNROLL turns in flight. Neighbouring
// threads have SIDE neighbouring tiles, so that they read neighbouring memory if that runs along m or n. Where rows
// are short, a tile's lie SPACING apart, so that a warp's accesses fall on consecutive ones.
template <class A, class B, class Epilogue, int M, int N, int DEPTH, int UNROLL, int SIDE, int LANES, int SPACING>
struct DirectGemm {
  using Params = StridedParams<typename Epilogue::Body>;
  using Accumulator = typename Epilogue::Accumulator;
  static constexpr int PRODUCTS = Epilogue::Body::PRODUCTS, GROUP = SIDE * LANES, WIDTH = Epilogue::WIDTH;
  static constexpr int THREADS = greatest(GROUP, 128), BLOCKS_PER_SM = 512 / THREADS;
  static_assert(SIDE <= 32 && N % WIDTH == 0);

  static constexpr int SUMS = PRODUCTS * M * N;
  using Sums = Accumulator[SUMS];
  static DEV constexpr int sum_index(int product, int row, int column) { return (product * M + row) * N + column; }

  static DEV void multiply(const Params& p, const StridedTile& tile, int lane, Sums& sums) {
    using ElementA = typename A::Element;
    using ElementB = typename B::Element;
    constexpr int TURN = LANES * DEPTH;
    const int rows = int(least<i64>(p.m() - tile.row, M * SPACING)), columns = int(least<i64>(p.n() - tile.column, N));
    if (SPACING > 1 && rows <= 0) return;
#pragma unroll 1
    for (i64 first = tile.k_begin + lane * DEPTH; first < tile.k_end; first += UNROLL * TURN) {
      forget(first);  // or the compiler keeps a pointer in registers for every load
      const int k_left = int(least<i64>(tile.k_end - first, UNROLL * TURN));
      RegisterTile<A, M, DEPTH, SPACING> a[UNROLL];
      RegisterTile<B, N, DEPTH> b[UNROLL][PRODUCTS];
#pragma unroll
      for (int turn = 0; turn < UNROLL; ++turn) {
        const auto* in_a = p.a.template address<ElementA>({tile.outer, tile.inner, tile.row, first});
        a[turn].load(p.a, in_a + turn * TURN * A::k_stride(p.a), rows, k_left - turn * TURN);
#pragma unroll
        for (int i = 0; i < PRODUCTS; ++i) {
          const auto* in_b = p.b[i].template address<ElementB>({tile.outer, tile.inner, tile.column, first});
          b[turn][i].load(p.b[i], in_b + turn * TURN * B::k_stride(p.b[i]), columns, k_left - turn * TURN);
        }
      }
#pragma unroll
      for (int i = 0; i < SUMS; ++i) {
        Accumulator partial = 0;  // summing in two levels keeps a long K accurate
#pragma unroll
        for (int k = 0; k < UNROLL * DEPTH; ++k)
          partial = op::add(partial, op::mul(Accumulator(a[k / DEPTH].at(i / N % M, k % DEPTH)),
                                             Accumulator(b[k / DEPTH][i / (M * N)].at(i % N, k % DEPTH))));
        sums[i] = op::add(sums[i], partial);
      }
    }
  }

  // Leaves each tile's totals in its first lane.
  static DEV void add_lanes(Sums& sums) {
#pragma unroll
    for (int mask = SIDE; mask < least(GROUP, 32); mask *= 2)
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[i] = op::add(sums[i], shuffle_xor(sums[i], mask));
    if constexpr (GROUP > 32) {
      __shared__ Accumulator of_warps[THREADS / 32][SUMS][SIDE];
      const int warp = threadIdx.x / 32, side = threadIdx.x % 32;
#pragma unroll
      for (int i = 0; i < SUMS; ++i)
        if (side < SIDE) of_warps[warp][i][side] = sums[i];
      __syncthreads();
      if (threadIdx.x % GROUP >= SIDE) return;
#pragma unroll
      for (int i = 0; i < SUMS; ++i) {
        Accumulator terms[GROUP / 32];
#pragma unroll
        for (int other = 0; other < GROUP / 32; ++other) terms[other] = of_warps[warp + other][i][side];
        sums[i] = pairwise_sum(terms);
      }
    }
  }

  static DEV void store(const Params& p, const StridedTile& tile, const Sums& sums) {
    Epilogue vectors[M][N / WIDTH];
    const auto each_vector = [&](auto step) {
#pragma unroll
      for (int row = 0; row < M; ++row)
#pragma unroll
        for (int column = 0; column < N; column += WIDTH) {
          const i64 where[] = {tile.outer, tile.inner, tile.row + row * SPACING, tile.column + column};
          if (where[2] < p.m() && where[3] < p.n()) step(vectors[row][column / WIDTH], where, row, column);
        }
    };
    each_vector([&](Epilogue& vector, const i64(&where)[4], int, int) { vector.load(p.epilogue, where); });
    each_vector([&](Epilogue& vector, const i64(&where)[4], int row, int column) {
      vector.compute([&](int product, int i) { return sums[sum_index(product, row, column + i)]; });
      vector.store(p.epilogue, where, tile.output_outer);
    });
  }

  static DEV void run(const Params& p) {
    const i64 index = (i64(blockIdx.x) * (THREADS / GROUP) + threadIdx.x / GROUP) * SIDE + threadIdx.x % SIDE;
    const int lane = threadIdx.x % GROUP / SIDE;
    const StridedTile tile = p.template tile<M, N, SPACING>(index);
    wait_for_previous_kernel();
    Sums sums = {};
    multiply(p, tile, lane, sums);
    add_lanes(sums);
    if (lane == 0 && index < p.tiles) store(p, tile, sums);
  }
};
