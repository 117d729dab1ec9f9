// GEMM on tensor cores for sm_80 and later: a block to a 128 x 128 tile, a warp to 64 x 64 of it, operands
// through three stages of cp.async. The slabs and fragments are Hopper's, and so is the epilogue.
#pragma once
#include "gemm.cuh"
#include "shared_tiles.cuh"

// Copies `bytes` of 16, and fills the rest with zeros.
DEV void copy_async(u32 target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
}
DEV void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEV void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// D[16 x 8] += A[16 x 32 bytes] B[32 bytes x 8]
#define MMA(shape_and_types, as)                                                                             \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : as(d[0]), as(d[1]), as(d[2]), as(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <class T> DEV void mma(TensorCoreSum<T>* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (is_same<T, f16>) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (is_same<T, bf16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (is_same<T, f32>) MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  else MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

// 64 of m or n, and one stage's worth of K, on its way from global memory to a slab.
template <class T, bool K_MAJOR> struct SlabLoader {
  static constexpr int SLAB_K = SLAB_ROW_BYTES / sizeof(T), CHUNK = 16 / sizeof(T);
  const T* source;  // this thread's first chunk
  i64 pitch;
  int side_left;  // how much of m or n there is from that chunk on

  DEV SlabLoader(const Operand<4>& factor, const GemmTile& tile, int first) : pitch(factor.strides[K_MAJOR ? 2 : 3]) {
    const int row = threadIdx.x / 8, column = threadIdx.x % 8 * CHUNK, batch[] = {tile.outer, tile.inner};
    const int side = first + (K_MAJOR ? row : column), k = tile.first_k + (K_MAJOR ? column : row);
    source = factor.address<T>(batch) + (K_MAJOR ? side * pitch + k : k * pitch + side);
    side_left = int(factor.sizes[2]) - side;
  }

  DEV void load_next(u32 slab, int k_left) {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const int rows = K_MAJOR ? side_left : k_left - row, columns = K_MAJOR ? k_left - chunk * CHUNK : side_left;
    const int bytes = greatest(least(columns, CHUNK), 0) * sizeof(T);
#pragma unroll
    for (int down = 0; down < 64; down += 16)
      copy_async(slab + slab_offset(row, chunk) + down * SLAB_ROW_BYTES, source + down * pitch, down < rows ? bytes : 0);
    source += K_MAJOR ? SLAB_K : SLAB_K * pitch;
  }

  // The `index`th 16 of the slab's m or n, at one of its four steps of K.
  static DEV void read(u32 (&registers)[4], u32 slab, int index, int step) {
    const int lane = threadIdx.x % 32;
    if constexpr (K_MAJOR) load_fragment(registers, slab + fragment_offset(16 * index, step));
    else load_fragment<true>(registers, slab + 16 * step * SLAB_ROW_BYTES + slab_offset(lane / 16 * 8 + lane % 8, 2 * index + lane / 8 % 2));
    if constexpr (is_same<T, f32>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(registers[i]) : "f"(__uint_as_float(registers[i])));
    }
  }
};

template <class Body, bool A_K_MAJOR, bool B_K_MAJOR, class InputAccess, class OutputAccess> struct AmpereGemm {
  using T = typename Body::Factor;
  using Params = GemmProblem<Body>;
  using LoaderA = SlabLoader<T, A_K_MAJOR>;
  using LoaderB = SlabLoader<T, B_K_MAJOR>;
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 2, STAGES = 3, SLAB = 64 * SLAB_ROW_BYTES, SLAB_K = LoaderA::SLAB_K;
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
        LoaderA::read(a[i], stage + down * SLAB, i, step);
        LoaderB::read(b[i], stage + (2 + (IS_PAIR ? i / 2 : across)) * SLAB, IS_PAIR ? 2 * across + i % 2 : i, step);
      }
    }

    DEV void multiply(TensorCoreSum<T> (&sums)[4][4][8]) const {
#pragma unroll
      for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int j = 0; j < 8; ++j) mma<T>(sums[i][j / 2] + j % 2 * 4, a[i], b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
    }
  };

  static DEV void multiply(const Params& p, const GemmTile& tile, TensorCoreSum<T> (&sums)[4][4][8]) {
    const u32 stages = shared_address(&dynamic_shared<Shared>());
    LoaderA a[] = {{p.a, tile, tile.row}, {p.a, tile, tile.row + 64}};
    LoaderB b[] = {{p.b[0], tile, tile.column}, {p.b[IS_PAIR], tile, tile.column + (IS_PAIR ? 0 : 64)}};
    int k_to_load = tile.last_k - tile.first_k;
    auto load_part = [&](int stage, int part) {  // past the end of K it loads zeros, which spares a branch
      const u32 slab = stages + (4 * stage + part) * SLAB;
      if (part < 2) a[part % 2].load_next(slab, k_to_load);
      else b[part % 2].load_next(slab, k_to_load);
      if (part == 3) commit_copies(), k_to_load -= SLAB_K;
    };
#pragma unroll
    for (int part = 0; part < 4 * (STAGES - 1); ++part) load_part(part / 4, part % 4);
    wait_for_copies<STAGES - 2>();
    __syncthreads();

    Factors factors[2];  // one step's are read while the last step's are multiplied
    factors[0].read(stages, 0);
    for (int k = tile.first_k, reading = 0, filling = STAGES - 1; k < tile.last_k; k += SLAB_K) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        if (step < 2) load_part(filling, 2 * step), load_part(filling, 2 * step + 1);
        if (step == 3) {
          wait_for_copies<STAGES - 2>();
          __syncthreads();
          filling = reading, reading = reading + 1 == STAGES ? 0 : reading + 1;
        }
        factors[(step + 1) % 2].read(stages + 4 * reading * SLAB, (step + 1) % 4);
        factors[step % 2].multiply(sums);
      }
    }
    wait_for_copies<0>();
  }

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    const GemmTile tile = TileOrder<128, COLUMNS>(p).locate(p, blockIdx.x);
    TensorCoreSum<T> sums[4][4][8] = {};
    multiply(p, tile, sums);

    // Sixteen rows a turn, with the later rows' sums moving up: unrolled, this would run out of registers.
    constexpr int BATCH = Body::Inputs::COUNT <= 2 && !InputAccess::count(SINGLY) ? 2 : 1;
    const int first_row = tile.row + threadIdx.x / 64 * 64, column = tile.column + threadIdx.x / 32 % 2 * 16 * ACROSS;
#pragma unroll 1
    for (int row = first_row; row < least(first_row + 64, p.m()); row += 16) {
#pragma unroll
      for (int first = 0; first < ACROSS; first += BATCH) {
        EpilogueFragment<Body, InputAccess, OutputAccess> fragments[BATCH];
#pragma unroll
        for (int j = first; j < first + BATCH; ++j) fragments[j - first].load(p, {tile.outer, tile.inner, row, column}, 16 * j);
#pragma unroll
        for (int j = first; j < first + BATCH; ++j) {
          fragments[j - first].compute(sums[0][j], sums[0][(j + ACROSS) % 4]);
          fragments[j - first].store(p, {tile.out_outer, tile.inner, row, column}, 16 * j);
        }
      }
#pragma unroll
      for (int i = 0; i < 3 * 32; ++i) sums[i / 32][i / 8 % 4][i % 8] = sums[i / 32 + 1][i / 8 % 4][i % 8];
    }
  }
};
