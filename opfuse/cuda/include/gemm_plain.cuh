// GEMM without tensor cores, for any element type and any strides.
#pragma once
#include "gemm.cuh"

// Runs the epilogue at one point.
template <class Body, class Sum>
DEV void finish_point(const GemmProblem<Body>& p, const i64 (&where)[4], const Sum (&sums)[Body::PRODUCTS]) {
  StridedPoint<Body, 4, 4, i64> point{&p.operands, {where[0], where[1], where[2], where[3]}};
  if constexpr (Body::PRODUCTS == 2) Body::apply(point, sums[0], sums[1]);
  else Body::apply(point, sums[0]);
  point.store();
}

// A block takes 64 x 64 results, and a thread 4 x 4 of them.
template <class Body> struct PlainGemm {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, SIDE = 64, DEPTH = 16, EACH = 4;
  using Params = GemmProblem<Body>;
  using Sum = Compute<typename Body::Product>;
  using Panel = Sum[DEPTH][SIDE + 4];

  static DEV void fill(Panel& panel, const Operand<4>& source, const i64 (&batch)[2], i64 first, i64 first_k) {
    const bool k_is_inner = source.strides[3] == 1;  // neighbouring threads read neighbouring elements
#pragma unroll
    for (int item = threadIdx.x; item < SIDE * DEPTH; item += THREADS) {
      const int k = k_is_inner ? item % DEPTH : item / SIDE, side = k_is_inner ? item / DEPTH : item % SIDE;
      const i64 where[] = {batch[0], batch[1], first + side, first_k + k};
      const bool inside = where[2] < source.sizes[2] && where[3] < source.sizes[3];
      panel[k][side] = inside ? Sum(widen(*source.template address<typename Body::Factor>(where))) : Sum(0);
    }
  }

  static DEV void run(const Params& p) {
    __shared__ alignas(16) Panel a, b[Body::PRODUCTS];
    wait_for_previous_kernel();
    const i64 tiles[] = {p.sizes[0], p.sizes[1], ceil_div<i64>(p.sizes[2], SIDE), ceil_div<i64>(p.sizes[3], SIDE)};
    i64 tile[4];
    unravel<0, 4>(i64(blockIdx.x), tiles, tile);
    const int row = threadIdx.x / 16 * EACH, column = threadIdx.x % 16 * EACH;

    Sum sums[EACH * EACH][Body::PRODUCTS] = {};
    for (i64 first_k = 0; first_k < p.k; first_k += DEPTH) {
      fill(a, p.a, {tile[0], tile[1]}, tile[2] * SIDE, first_k);
#pragma unroll
      for (int product = 0; product < Body::PRODUCTS; ++product)
        fill(b[product], p.b[product], {tile[0], tile[1]}, tile[3] * SIDE, first_k);
      __syncthreads();
#pragma unroll
      for (int product = 0; product < Body::PRODUCTS; ++product) {
        Sum part[EACH * EACH] = {};  // summing in two levels keeps a long K within f32's tolerance
#pragma unroll
        for (int k = 0; k < DEPTH; ++k)
#pragma unroll
          for (int i = 0; i < EACH * EACH; ++i)
            part[i] = op::add(part[i], op::mul(a[k][row + i / EACH], b[product][k][column + i % EACH]));
#pragma unroll
        for (int i = 0; i < EACH * EACH; ++i) sums[i][product] = op::add(sums[i][product], part[i]);
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < EACH * EACH; ++i) {
      const i64 where[] = {tile[0], tile[1], tile[2] * SIDE + row + i / EACH, tile[3] * SIDE + column + i % EACH};
      if (where[2] < p.sizes[2] && where[3] < p.sizes[3]) finish_point(p, where, sums[i]);
    }
  }
};

// Adds up the splits of K, always in the same order, and runs the epilogue.
template <class Body> struct SumPartials {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1;
  using Sum = TensorCoreSum<typename Body::Factor>;

  struct Params {
    GemmProblem<Body> problem;
    Operand<4> partials[Body::PRODUCTS];
  };

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    u32 where[4];
    unravel<0, 4>(blockIdx.x * THREADS + threadIdx.x, p.problem.sizes, where);
    if (where[0] >= p.problem.sizes[0]) return;
    Sum sums[Body::PRODUCTS] = {};
#pragma unroll
    for (int product = 0; product < Body::PRODUCTS; ++product) {
      const Sum* partial = p.partials[product].template address<Sum>(where);
      const i64 between_splits = p.problem.sizes[0] * p.partials[product].strides[0];
#pragma unroll 8
      for (int split = 0; split < int(p.problem.splits); ++split)
        sums[product] = op::add(sums[product], partial[split * between_splits]);
    }
    finish_point(p.problem, {where[0], where[1], where[2], where[3]}, sums);
  }
};
