// How the few-row GEMM brings A into shared memory: by a copy, or by running the reduction that computes it.
#pragma once
#include "device/ampere.cuh"
#include "device/vector.cuh"
#include "kernels/gemm/few_rows/shape.cuh"
#include "kernels/reduce/accumulators.cuh"
#include "kernels/reduce/row_threads.cuh"

template <class Shape> struct CopiedA {
  static constexpr int ROW_THREADS = Shape::THREADS / Shape::ROWS;
  static constexpr bool HAS_WINDOWS = true;

  struct Params {
#include "kernels/gemm/few_rows/prologue.py:CopiedAParams"
  };
  struct SharedStorage {};

  const int row = threadIdx.x / ROW_THREADS;
  const u16* source;
  int length;

  DEV CopiedA(const Params& p) : source(p.a.template address<u16>({row})), length(int(p.a.sizes[1])) {
    forget(source), forget(length);  // so that the parameters are fetched here, beside the previous kernel
  }

  DEV void request(const StagedA& a) const {
    if (row < a.rows)
      for (int k = a.begin + threadIdx.x % ROW_THREADS * 8; k < a.end; k += 8 * ROW_THREADS)
        copy_async_or_zeros(a.at(row, k), source + k, k < length);
    commit_copies();
  }

  DEV void stage(const StagedA& a, SharedStorage&) const {
    request(a);
    wait_for_copies<0>();
  }
};

// Every block runs the Body of a kernel.reduce, such as a norm, on all the rows. Its output RESULT is A. The first
// block also stores the outputs, as that kernel would have. A thread keeps VECTORS vectors of its row in registers.
//
// The rows lie along the axis ROW_AXIS of the domain, and K along the last one. The other axes have size 1.
template <class Shape, class Body, int RESULT, int ROW_AXIS, int AXES, int RANK, class Modes, int VECTORS>
struct ReducedA {
  static constexpr int ROW_THREADS = Shape::THREADS / Shape::ROWS, WIDTH = Modes::WIDTH;
  static constexpr int LANES = least(ROW_THREADS, 32), ROW_WARPS = ROW_THREADS / LANES;
  static constexpr bool HAS_WINDOWS = false;
  using Passes = typename Body::Passes;
  using Points = PointVector<Body, AXES, RANK, i32, Modes>;

  struct Params {
#include "kernels/gemm/few_rows/prologue.py:ReducedAParams"
  };
  struct SharedStorage {
    u64 states[Passes::COUNT][Shape::WARPS][8];
  };

  const Params& p;
  const int row = threadIdx.x / ROW_THREADS;
  Points vectors[VECTORS];
  typename Body::Totals totals;

  // A norm's weights are seldom in L2, so they are fetched beside the previous kernel.
  DEV ReducedA(const Params& p) : p(p) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      Points& vector = vectors[i] = {&p.operands};
      vector.coordinates[ROW_AXIS] = least(row, int(p.rows) - 1);
      vector.coordinates[AXES - 1] = k_of(i);
      vector.count = k_of(i) < int(p.length) ? WIDTH : 0;
      vector.prefetch();
    }
  }

  static DEV int k_of(int vector) { return (vector * ROW_THREADS + threadIdx.x % ROW_THREADS) * WIDTH; }

  DEV auto finished() const {
    typename Points::Base anywhere{&p.operands};
    return Body::row_from(anywhere, totals);
  }

  template <int FOLD> DEV auto terms(Constant<FOLD> fold, const typename Body::Row& known) const {
    auto at = vectors[0].point(0);
    Batch<decltype(Body::term(fold, at, known)), VECTORS, WIDTH, ROW_THREADS * WIDTH, false> batch;
    batch.first = k_of(0);
#pragma unroll
    for (int i = 0; i < batch.COUNT; ++i) {
      at = vectors[i / WIDTH].point(i % WIDTH);
      batch.terms[i] = Body::term(fold, at, known), batch.exists[i] = vectors[i / WIDTH].has(0);
    }
    return batch;
  }

  template <class Pass> DEV void fold(u64 (&of_warps)[Shape::WARPS][8]) {
    using State = typename Pass::State;
    static_assert(sizeof(State) <= sizeof(of_warps[0]));
    const auto known = finished();
    State state = Pass::identity();
    Pass::add(state, [&](auto fold) { return terms(fold, known); });
    state = combine_lanes<Pass, LANES>(state);
    if constexpr (ROW_WARPS > 1) {
      State* states = reinterpret_cast<State*>(of_warps);
      if (threadIdx.x % 32 == 0) states[threadIdx.x / 32] = state;
      __syncthreads();
      state = states[row * ROW_WARPS];
#pragma unroll
      for (int warp = 1; warp < ROW_WARPS; ++warp) state = Pass::combine(state, states[row * ROW_WARPS + warp]);
    }
    typename Points::Base anywhere{&p.operands};
    Pass::template finish<Body>(state, anywhere, totals);
  }

  DEV void stage(const StagedA& a, SharedStorage& shared) {
    using Run = Packed<typename Shape::T, WIDTH>;
    const auto run_at = [&](int k) { return static_cast<Run*>(__cvta_shared_to_generic(a.at(row, k))); };
#pragma unroll
    for (Points& vector : vectors) vector.load();
    static_for<Passes::COUNT>([&](auto pass) { fold<TypeAt<pass, Passes>>(shared.states[pass]); });
    if (row >= a.rows) return;
    const auto known = finished();
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const bool is_staged = a.begin <= k_of(i) && k_of(i) < a.end;
      if (!vectors[i].has(0) || !(is_staged || blockIdx.x == 0)) continue;
      typename Points::Point points[WIDTH];
      vectors[i].evaluate(points, [&](auto& at) { Body::write_point(at, known); });
      if (is_staged) *run_at(k_of(i)) = Run::narrowed([&](int j) { return get<RESULT>(points[j].results); });
      if (blockIdx.x == 0) vectors[i].store(points);
    }
    for (int k = greatest(int(p.length), a.begin) + k_of(0); k < a.end; k += ROW_THREADS * WIDTH) *run_at(k) = {};
  }
};
