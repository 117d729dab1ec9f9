// GEMM without tensor cores, for any element type and any strides.
#pragma once
#include "kernels/gemm/epilogue.cuh"

template <class T, class Body> DEV T* address_at(const GemmProblem<Body>& p, int operand, const i64 (&where)[4]) {
  const Operand<4>& held = p.operands.all[operand];
  return held.address<T>({where[0], where[1], where[2]}) + p.column_offset(operand, where[3], held.strides[3]);
}

template <class Body> DEV EpiloguePoint<Body> load_point(const GemmProblem<Body>& p, const i64 (&where)[4]) {
  EpiloguePoint<Body> point;
  static_for<Body::Inputs::COUNT>(
      [&](auto i) { get<i>(point.inputs) = widen(*address_at<TypeAt<i, typename Body::Inputs>>(p, i, where)); });
  return point;
}

// Runs the epilogue at one point. `given` is what `apply` takes: the products, and any partner's term.
template <class Body, class... Given>
DEV void finish_point(const GemmProblem<Body>& p, const i64 (&where)[4], Given... given) {
  EpiloguePoint<Body> point = load_point(p, where);
  Body::apply(point, given...);
  static_for<Body::Outputs::COUNT>([&](auto i) {
    using T = TypeAt<i, typename Body::Outputs>;
    constexpr int OPERAND = Body::Inputs::COUNT + i;
    if constexpr (!(Body::SCATTERED >> i & 1)) *address_at<T>(p, OPERAND, where) = narrow<T>(get<i>(point.outputs));
    else if (T* row = p.template slot_address<T>(OPERAND, point.slots[i]))
      row[p.column_offset(OPERAND, where[3], p.operands.all[OPERAND].strides[3])] = narrow<T>(get<i>(point.outputs));
  });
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
      if (where[2] >= p.sizes[2] || where[3] >= p.sizes[3]) continue;
      if constexpr (Body::PRODUCTS == 2) finish_point(p, where, sums[i][0], sums[i][1]);
      else finish_point(p, where, sums[i][0]);
    }
  }
};

// Adds up the splits of K, always in the same order, and runs the epilogue. It also serves an epilogue whose
// partners the product's own kernel cannot reach.
template <class Body> struct SumPartials {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1;
  static constexpr int BATCH = 16;  // splits loaded at once: waiting for each in turn would be most of the time
  using Sum = Compute<typename Body::Product>;

  struct Params {
    GemmProblem<Body> problem;
    Operand<4> partials[Body::PRODUCTS];
  };

  static DEV Sum sum_at(const Params& p, int product, const i64 (&where)[4]) {
    const Sum* partial = p.partials[product].template address<Sum>(where);
    const i64 between_splits = p.problem.sizes[0] * p.partials[product].strides[0];
    Sum sum = 0;
#pragma unroll 1
    for (int left = int(p.problem.splits); left > 0; left -= BATCH, partial += BATCH * between_splits) {
      Sum terms[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) terms[i] = i < left ? partial[i * between_splits] : 0;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) sum = op::add(sum, terms[i]);
    }
    return sum;
  }

  static DEV void run(const Params& p) {
    i64 where[4];
    unravel<0, 4>(i64(blockIdx.x) * THREADS + threadIdx.x, p.problem.sizes, where);
    wait_for_previous_kernel();
    if (where[0] >= p.problem.sizes[0]) return;
    if constexpr (Body::PRODUCTS == 2) {
      finish_point(p.problem, where, sum_at(p, 0, where), sum_at(p, 1, where));
    } else if constexpr (Body::PARTNER > 0) {
      const i64 there[] = {where[0], where[1], where[2], partner_of<Body>(int(where[3]))};
      EpiloguePoint<Body> partner = load_point(p.problem, there);
      finish_point(p.problem, where, sum_at(p, 0, where), Body::term(partner, sum_at(p, 0, there)));
    } else {
      finish_point(p.problem, where, sum_at(p, 0, where));
    }
  }
};
