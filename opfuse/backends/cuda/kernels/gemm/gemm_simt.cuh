// The SIMT GEMM, for any element type and any strides, and the kernel that finishes a split-K GEMM.
#pragma once
#include "kernels/gemm/epilogue.cuh"

template <class T, class Body> DEV T* address_at(const EpilogueOperands<Body>& p, int operand, const i64 (&where)[4]) {
  const Operand<4>& tensor = p.all[operand];
  return tensor.address<T>({where[0], where[1], where[2]}) + p.column_offset(operand, where[3], tensor.strides[3]);
}

template <class Body> DEV EpiloguePoint<Body> load_point(const EpilogueOperands<Body>& p, const i64 (&where)[4]) {
  EpiloguePoint<Body> point;
  static_for<Body::Inputs::COUNT>(
      [&](auto i) { get<i>(point.inputs) = widen(*address_at<TypeAt<i, typename Body::Inputs>>(p, i, where)); });
  return point;
}

// Runs the epilogue on one element. `given` is what `apply` takes: the accumulators, and any partner's term.
template <class Body, class... Given>
DEV void finish_point(const EpilogueOperands<Body>& p, const i64 (&where)[4], Given... given) {
  EpiloguePoint<Body> point = load_point(p, where);
  Body::apply(point, given...);
  static_for<Body::Outputs::COUNT>([&](auto i) {
    using T = TypeAt<i, typename Body::Outputs>;
    constexpr int OPERAND = Body::Inputs::COUNT + i;
    if constexpr (!(Body::SCATTERED >> i & 1)) *address_at<T>(p, OPERAND, where) = narrow<T>(get<i>(point.outputs));
    else if (T* row = p.template slot_address<T>(OPERAND, point.slots[i]))
      row[p.column_offset(OPERAND, where[3], p.all[OPERAND].strides[3])] = narrow<T>(get<i>(point.outputs));
  });
}

// A block computes 64 x 64 results, and a thread 4 x 4 of them.
template <class ElementA, class ElementB, class Body> struct SimtGemm {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, SIDE = 64, DEPTH = 16, EACH = 4;
  struct Params {
#include "kernels/gemm/simt.py:SimtParams"
  };
  using Accumulator = Compute<typename Body::Accumulator>;
  using SharedTile = Accumulator[DEPTH][SIDE + 4];

  template <class Element>
  static DEV void load_tile(SharedTile& shared_tile, const Operand<4>& source, const i64 (&batch)[2], i64 first,
                            i64 k_begin) {
    const bool k_is_inner = source.strides[3] == 1;  // neighbouring threads read neighbouring elements
#pragma unroll
    for (int item = threadIdx.x; item < SIDE * DEPTH; item += THREADS) {
      const int k = k_is_inner ? item % DEPTH : item / SIDE, side = k_is_inner ? item / DEPTH : item % SIDE;
      const i64 where[] = {batch[0], batch[1], first + side, k_begin + k};
      const bool inside = where[2] < source.sizes[2] && where[3] < source.sizes[3];
      shared_tile[k][side] = inside ? Accumulator(widen(*source.template address<Element>(where))) : Accumulator(0);
    }
  }

  static DEV void run(const Params& p) {
    __shared__ alignas(16) SharedTile a, b[Body::PRODUCTS];
    wait_for_previous_kernel();
    const i64* sizes = p.epilogue.sizes();
    const i64 tiles[] = {sizes[0], sizes[1], ceil_div<i64>(sizes[2], SIDE), ceil_div<i64>(sizes[3], SIDE)};
    i64 tile[4];
    unravel<0, 4>(i64(blockIdx.x), tiles, tile);
    const int row = threadIdx.x / 16 * EACH, column = threadIdx.x % 16 * EACH;

    Accumulator accumulators[EACH * EACH][Body::PRODUCTS] = {};
    for (i64 k_begin = 0; k_begin < p.a.sizes[3]; k_begin += DEPTH) {
      load_tile<ElementA>(a, p.a, {tile[0], tile[1]}, tile[2] * SIDE, k_begin);
#pragma unroll
      for (int product = 0; product < Body::PRODUCTS; ++product)
        load_tile<ElementB>(b[product], p.b[product], {tile[0], tile[1]}, tile[3] * SIDE, k_begin);
      __syncthreads();
#pragma unroll
      for (int product = 0; product < Body::PRODUCTS; ++product) {
        Accumulator part[EACH * EACH] = {};  // summing in two levels keeps a long K within f32's tolerance
#pragma unroll
        for (int k = 0; k < DEPTH; ++k)
#pragma unroll
          for (int i = 0; i < EACH * EACH; ++i)
            part[i] = op::add(part[i], op::mul(a[k][row + i / EACH], b[product][k][column + i % EACH]));
#pragma unroll
        for (int i = 0; i < EACH * EACH; ++i) accumulators[i][product] = op::add(accumulators[i][product], part[i]);
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < EACH * EACH; ++i) {
      const i64 where[] = {tile[0], tile[1], tile[2] * SIDE + row + i / EACH, tile[3] * SIDE + column + i % EACH};
      if (where[2] >= sizes[2] || where[3] >= sizes[3]) continue;
      if constexpr (Body::PRODUCTS == 2) finish_point(p.epilogue, where, accumulators[i][0], accumulators[i][1]);
      else finish_point(p.epilogue, where, accumulators[i][0]);
    }
  }
};

// Adds up the splits of K, always in the same order, and runs the epilogue. With one split, it serves an
// epilogue that pairs columns which the GEMM's tiles cannot bring into one thread.
template <class Body> struct SplitKReduction {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1;
  static constexpr int BATCH = 16;  // splits loaded at once: otherwise their latencies add up
  using Accumulator = Compute<typename Body::Accumulator>;

  struct Params {
#include "kernels/gemm/simt.py:ReductionParams"
  };

  static DEV Accumulator sum_at(const Params& p, int product, const i64 (&where)[4]) {
    const Accumulator* partial = p.partials[product].template address<Accumulator>(where);
    const i64 between_splits = p.epilogue.sizes()[0] * p.partials[product].strides[0];
    Accumulator sum = 0;
#pragma unroll 1
    for (int left = int(p.splits); left > 0; left -= BATCH, partial += BATCH * between_splits) {
      Accumulator terms[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) terms[i] = i < left ? partial[i * between_splits] : 0;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) sum = op::add(sum, terms[i]);
    }
    return sum;
  }

  static DEV void run(const Params& p) {
    i64 where[4];
    unravel<0, 4>(i64(blockIdx.x) * THREADS + threadIdx.x, p.epilogue.sizes(), where);
    wait_for_previous_kernel();
    if (where[0] >= p.epilogue.sizes()[0]) return;
    if constexpr (Body::PRODUCTS == 2) {
      finish_point(p.epilogue, where, sum_at(p, 0, where), sum_at(p, 1, where));
    } else if constexpr (Body::PARTNER > 0) {
      const i64 there[] = {where[0], where[1], where[2], partner_of<Body>(int(where[3]))};
      EpiloguePoint<Body> partner = load_point(p.epilogue, there);
      finish_point(p.epilogue, where, sum_at(p, 0, where), Body::term(partner, sum_at(p, 0, there)));
    } else {
      finish_point(p.epilogue, where, sum_at(p, 0, where));
    }
  }
};
