// GEMM on tensor cores for sm_80 and later: a block to a 128 x 128 tile, a warp to 64 x 64 of it, operands
// through three stages of cp.async. The slabs and fragments are Hopper's, and so is the epilogue.
#pragma once
#include "device/ampere.cuh"
#include "kernels/gemm/epilogue.cuh"

// 64 of m or n, and one stage's worth of K, on its way from global memory to a slab.
template <class T, bool K_MAJOR> struct SlabLoader {
  static constexpr int SLAB_K = SWIZZLE_BYTES / sizeof(T), CHUNK = 16 / sizeof(T);
  const T* source;  // this thread's first chunk
  i64 pitch;
  int side_left;  // how much of m or n there is from the slab's start on

  DEV SlabLoader(const Operand<4>& factor, const GemmTile& tile, int first)
      : pitch(factor.strides[K_MAJOR ? 2 : 3]), side_left(int(factor.sizes[2]) - first) {
    const int row = threadIdx.x / 8, column = threadIdx.x % 8 * CHUNK, batch[] = {tile.outer, tile.inner};
    const int side = first + (K_MAJOR ? row : column), k = tile.first_k + (K_MAJOR ? column : row);
    source = factor.address<T>(batch) + (K_MAJOR ? side * pitch + k : k * pitch + side);
  }

  // A copy of variable size takes several more instructions, so only a slab at an EDGE pays for it.
  template <bool EDGE> DEV void load_next(u32 slab, int k_left) {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const int rows = (K_MAJOR ? side_left : k_left) - row, columns = (K_MAJOR ? k_left : side_left) - chunk * CHUNK;
    const int bytes = greatest(least(columns, CHUNK), 0) * sizeof(T);
    const u32 target = slab + swizzled_offset(row, chunk);
#pragma unroll(EDGE ? 1 : 4)
    for (int down = 0; down < 64; down += 16)
      copy_async(target + down * SWIZZLE_BYTES, source + down * pitch, !EDGE ? 16 : down < rows ? bytes : 0);
    source += K_MAJOR ? SLAB_K : SLAB_K * pitch;
  }
};

template <class Body, bool A_K_MAJOR, bool B_K_MAJOR, class InputAccess, class OutputAccess> struct AmpereGemm {
  using T = typename Body::Factor;
  using Params = GemmProblem<Body>;
  using LoaderA = SlabLoader<T, A_K_MAJOR>;
  using LoaderB = SlabLoader<T, B_K_MAJOR>;
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 2, STAGES = 3, SLAB = 64 * SWIZZLE_BYTES,
                       SLAB_K = LoaderA::SLAB_K;
  static constexpr bool IS_PAIR = Body::PRODUCTS == 2;  // then each slab of B is one product's
  static constexpr int COLUMNS = 128 / Body::PRODUCTS, ACROSS = 4 / Body::PRODUCTS;

  struct Shared {
    u8 stages[STAGES][4][SLAB];  // two slabs of A, then two of B
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  struct Factors {
    u32 a[4][4], b[4][4];

    DEV void read(u32 stage, int step) {
      const int down = threadIdx.x / 64, across = threadIdx.x / 32 % 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        load_factor<T, A_K_MAJOR, false>(a[i], stage + down * SLAB, i, step);
        load_factor<T, B_K_MAJOR, true>(b[i], stage + (2 + (IS_PAIR ? i / 2 : across)) * SLAB,
                                        IS_PAIR ? 2 * across + i % 2 : i, step);
      }
    }

    DEV void multiply(TensorCoreSum<T> (&sums)[16][8]) const {
#pragma unroll
      for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int j = 0; j < 4; ++j) multiply_fragments<T>(sums[4 * i + j], a[i], b[j]);
    }
  };

  static DEV void multiply(const Params& p, const GemmTile& tile, TensorCoreSum<T> (&sums)[16][8]) {
    const u32 stages = shared_address(&dynamic_shared<Shared>());
    LoaderA a[] = {{p.a, tile, tile.row}, {p.a, tile, tile.row + 64}};
    LoaderB b[] = {{p.b[0], tile, tile.column}, {p.b[IS_PAIR], tile, tile.column + (IS_PAIR ? 0 : 64)}};
    const bool is_interior = a[1].side_left >= 64 && b[1].side_left >= 64;
    int k_to_load = tile.last_k - tile.first_k;
    auto load_slabs = [&](int stage, auto is_edge) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        a[i].template load_next<bool(decltype(is_edge){})>(stages + (4 * stage + i) * SLAB, k_to_load);
        b[i].template load_next<bool(decltype(is_edge){})>(stages + (4 * stage + 2 + i) * SLAB, k_to_load);
      }
    };
    auto load_stage = [&](int stage) {
      if (is_interior && k_to_load >= SLAB_K) load_slabs(stage, Constant<false>{});
      else if (k_to_load > 0) load_slabs(stage, Constant<true>{});
      commit_copies();
      k_to_load -= SLAB_K;
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) load_stage(stage);
    wait_for_copies<STAGES - 2>();
    __syncthreads();

    Factors factors[2];  // one step's are read while the last step's are multiplied
    factors[0].read(stages, 0);
    int reading = 0, filling = STAGES - 1;
    do {
      load_stage(filling);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        if (step == 3) {
          wait_for_copies<STAGES - 2>();
          __syncthreads();
          filling = reading, reading = reading + 1 == STAGES ? 0 : reading + 1;
        }
        factors[(step + 1) % 2].read(stages + 4 * reading * SLAB, (step + 1) % 4);
        factors[step % 2].multiply(sums);
      }
    } while (k_to_load > -(STAGES - 1) * SLAB_K);
    wait_for_copies<0>();
  }

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    const GemmTile tile = TileOrder<128, COLUMNS>(p).locate(p, blockIdx.x);
    TensorCoreSum<T> sums[16][8] = {};  // the warp's fragments, four to a row
    multiply(p, tile, sums);

    // A few fragments a turn, with the later ones' sums moving up: unrolled, this would run out of registers.
    constexpr int OPERANDS = Body::Inputs::COUNT + Body::Outputs::COUNT;
    constexpr int BATCH = InputAccess::count(SINGLY) || OutputAccess::count(SINGLY) || OPERANDS > 3 ? 1 : 2;
    const int first_row = tile.row + threadIdx.x / 64 * 64,
              first_column = tile.column + threadIdx.x / 32 % 2 * 16 * ACROSS;
#pragma unroll 1
    for (int first = 0; first < 16; first += BATCH) {
      const int row = first_row + first / 4 * 16, column = first_column + first % 4 * 16;
      if (first % 4 < ACROSS) {
        EpilogueFragment<Body, InputAccess, OutputAccess> fragments[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) fragments[i].load(p, {tile.outer, tile.inner, row, column}, 16 * i);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          fragments[i].compute(sums[i], sums[i + ACROSS], fragments[i]);
          fragments[i].store(p, {tile.out_outer, tile.inner, row, column}, 16 * i);
        }
      }
#pragma unroll
      for (int i = 0; i < 8 * (16 - BATCH); ++i) sums[i / 8][i % 8] = sums[i / 8 + BATCH][i % 8];
    }
  }
};
