// The GEMM main loop for sm_80 and later: three stages of cp.async feed mma.sync. A block of four warps computes a
// 128 x 128 tile, 64 x 64 in each warp.
#pragma once
#include "device/ampere.cuh"
#include "kernels/gemm/tile.cuh"

// Copies successive k-blocks of 64 rows of A, or 64 columns of B, from global memory to swizzled tiles.
template <class Layout> struct KBlockLoader {
  using T = typename Layout::Element;
  static constexpr bool K_MAJOR = Layout::K_MAJOR;
  static constexpr int BLOCK_K = SWIZZLE_BYTES / sizeof(T), CHUNK = 16 / sizeof(T);
  const T* source;  // this thread's first chunk
  i64 pitch;
  int mn_left;  // how much of m or n there is from `mn_begin` on

  DEV KBlockLoader(const Operand<4>& operand, const GemmWorkTile& tile, int mn_begin)
      : pitch(operand.strides[K_MAJOR ? 2 : 3]), mn_left(int(operand.sizes[2]) - mn_begin) {
    const int row = threadIdx.x / 8, column = threadIdx.x % 8 * CHUNK, batch[] = {tile.outer, tile.inner};
    const int mn = mn_begin + (K_MAJOR ? row : column), k = tile.k_begin + (K_MAJOR ? column : row);
    source = operand.address<T>(batch) + (K_MAJOR ? mn * pitch + k : k * pitch + mn);
  }

  // A copy of variable size takes several more instructions, so only a k-block at an EDGE pays for it.
  template <bool EDGE> DEV void load_next(u32 swizzled_tile, int k_left) {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const int rows = (K_MAJOR ? mn_left : k_left) - row, columns = (K_MAJOR ? k_left : mn_left) - chunk * CHUNK;
    const int bytes = greatest(least(columns, CHUNK), 0) * sizeof(T);
    const u32 target = swizzled_tile + swizzled_offset(row, chunk);
#pragma unroll(EDGE ? 1 : 4)
    for (int down = 0; down < 64; down += 16)
      copy_async(target + down * SWIZZLE_BYTES, source + down * pitch, !EDGE ? 16 : down < rows ? bytes : 0);
    source += K_MAJOR ? BLOCK_K : BLOCK_K * pitch;
  }
};

template <class A, class B, class Tile> struct AmpereMainloop {
  using ElementA = typename A::Element;
  using ElementB = typename B::Element;
  static_assert(is_same<ElementA, ElementB>, "this main loop converts neither operand");
  static_assert(Tile::M == 128 && Tile::N == 128);
  using Accumulators = TensorCoreAccumulator<ElementA>[16][8];  // the warp's fragments, four to a row

  static constexpr int STAGES = 3, BLOCK_BYTES = 64 * SWIZZLE_BYTES, BLOCK_K = KBlockLoader<A>::BLOCK_K;
  static constexpr bool IS_DUAL = Tile::PRODUCTS == 2;  // then each half of the B tile is one operand's

  struct Params {
#include "kernels/gemm/mainloop.py:AmpereMainloopParams"
  };

  struct SharedStorage {
    u8 stages[STAGES][4][BLOCK_BYTES];  // the two halves of A's k-block, and then those of B's
  };

  // A warp's operands for one mma step, which is 32 bytes of K.
  struct Fragments {
    u32 a[4][4], b[4][4];

    DEV void read(u32 stage, int step) {
      const int down = threadIdx.x / 64, across = threadIdx.x / 32 % 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        load_operand<ElementA, A::K_MAJOR, false>(a[i], stage + down * BLOCK_BYTES, i, step);
        load_operand<ElementB, B::K_MAJOR, true>(b[i], stage + (2 + (IS_DUAL ? i / 2 : across)) * BLOCK_BYTES,
                                                IS_DUAL ? 2 * across + i % 2 : i, step);
      }
    }

    DEV void multiply(Accumulators& accumulators) const {
#pragma unroll
      for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int j = 0; j < 4; ++j) multiply_fragments<ElementA>(accumulators[4 * i + j], a[i], b[j]);
    }
  };

  // Loads a work tile's operands, and adds their product to the accumulators.
  static DEV void mma(const Params& p, SharedStorage& shared, const GemmWorkTile& tile, Accumulators& accumulators) {
    const u32 stages = shared_address(&shared);
    KBlockLoader<A> a[] = {{p.a, tile, tile.row}, {p.a, tile, tile.row + 64}};
    KBlockLoader<B> b[] = {{p.b[0], tile, tile.column}, {p.b[IS_DUAL], tile, tile.column + (IS_DUAL ? 0 : 64)}};
    const bool is_interior = a[1].mn_left >= 64 && b[1].mn_left >= 64;
    int k_to_load = tile.k_end - tile.k_begin;
    auto load_k_block = [&](int stage, auto is_edge) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        a[i].template load_next<bool(decltype(is_edge){})>(stages + (4 * stage + i) * BLOCK_BYTES, k_to_load);
        b[i].template load_next<bool(decltype(is_edge){})>(stages + (4 * stage + 2 + i) * BLOCK_BYTES, k_to_load);
      }
    };
    auto load_stage = [&](int stage) {
      if (is_interior && k_to_load >= BLOCK_K) load_k_block(stage, Constant<false>{});
      else if (k_to_load > 0) load_k_block(stage, Constant<true>{});
      commit_copies();
      k_to_load -= BLOCK_K;
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) load_stage(stage);
    wait_for_copies<STAGES - 2>();
    __syncthreads();

    Fragments fragments[2];  // the next step's are read while this step's are multiplied
    fragments[0].read(stages, 0);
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
        fragments[(step + 1) % 2].read(stages + 4 * reading * BLOCK_BYTES, (step + 1) % 4);
        fragments[step % 2].multiply(accumulators);
      }
    } while (k_to_load > -(STAGES - 1) * BLOCK_K);
    wait_for_copies<0>();
  }
};
