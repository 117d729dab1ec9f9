// How the few-row GEMM brings A into shared memory: by a copy, or by running the reduction that computes it.
//
// A prologue's stage() also fills in A's part of the ScaleTable, by itself or by calling load_scales(). One that
// WRITES_ROWS stores results that the epilogue may read.
#pragma once
#include "device/ampere.cuh"
#include "device/vector.cuh"
#include "kernels/gemm/few_rows/shape.cuh"
#include "kernels/reduce/groups.cuh"

template <class Shape> struct CopiedA {
  using A = typename Shape::A;
  static constexpr int ROW_THREADS = Shape::THREADS / Shape::ROWS, WIDTH = 16 / sizeof(A);
  static constexpr bool HAS_WINDOWS = true, WRITES_ROWS = false;

  struct Params {
#include "kernels/gemm/few_rows/prologue.py:CopiedAParams"
  };
  struct SharedStorage {};

  const int row = threadIdx.x / ROW_THREADS;
  const A* source;
  int length;

  DEV CopiedA(const Params& p) : source(p.a.template address<A>({row})), length(int(p.a.sizes[1])) {
    forget(source), forget(length);  // so that the parameters are fetched here, beside the previous kernel
  }

  DEV void request(const StagedA<Shape>& a) const {
    if (row < a.rows)
      for (int k = a.begin + threadIdx.x % ROW_THREADS * WIDTH; k < a.end; k += WIDTH * ROW_THREADS)
        copy_async_or_zeros(a.at(row, k), source + k, k < length);
    commit_copies();
  }

  template <class LoadScales>
  DEV void stage(const StagedA<Shape>& a, const ScaleTable<Shape>&, SharedStorage&, LoadScales load_scales) const {
    request(a);
    load_scales();
    wait_for_copies<0>();
  }
};

// Every block runs the Body of a kernel.reduce, such as a norm, on all the rows. Its output RESULT is A. The first
// block also stores the outputs, as that kernel would have. A thread keeps VECTORS vectors of its row in registers.
//
// Every block stores the outputs that have one element for each row, such as the scales of quantised rows, so that its
// epilogue can read them. All store the same bits.
//
// The rows lie along the axis ROW_AXIS of the domain, and K along the last one. The other axes have size 1.
template <class Shape, class Body, int RESULT, int ROW_AXIS, int AXES, int RANK, class Modes, int VECTORS>
struct ReducedA {
  static constexpr int ROW_THREADS = Shape::THREADS / Shape::ROWS, WIDTH = Modes::WIDTH;
  static constexpr int LANES = least(ROW_THREADS, 32), ROW_WARPS = ROW_THREADS / LANES;
  static constexpr bool HAS_WINDOWS = false, WRITES_ROWS = Body::WRITES_ROWS;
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

  template <class LoadScales>
  DEV void stage(const StagedA<Shape>& a, const ScaleTable<Shape>&, SharedStorage& shared, LoadScales load_scales) {
    using Run = Packed<typename Shape::A, WIDTH>;
    const auto run_at = [&](int k) { return static_cast<Run*>(__cvta_shared_to_generic(a.at(row, k))); };
#pragma unroll
    for (Points& vector : vectors) vector.load();
    load_scales();
    static_for<Passes::COUNT>([&](auto pass) { fold<TypeAt<pass, Passes>>(shared.states[pass]); });
    if (row >= a.rows) return;
    if (WRITES_ROWS && threadIdx.x % ROW_THREADS == 0) {
      typename Points::Base at = vectors[0].point(0);
      Body::write_row(at, totals);
      at.store();
    }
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

// Each block runs the reduction that quantises A in groups, which are its k-blocks, on its own range of K. The outputs
// CODES and SCALES are A's, and the first cluster also stores them. Group is a HeldRow of one vector, so neighbouring
// lanes share a group, and a thread has a part in TURNS of them.
template <class Shape, class Group, int CODES, int SCALES, int TURNS> struct QuantisedA {
  using Body = typename Group::Body;
  static constexpr int WIDTH = Group::WIDTH, LANES = Shape::BLOCK_K / WIDTH, AT_ONCE = Shape::THREADS / LANES;
  static constexpr bool HAS_WINDOWS = false, WRITES_ROWS = false;

  struct Params {
#include "kernels/gemm/few_rows/prologue.py:QuantisedAParams"
  };
  struct SharedStorage {};

  // HeldRow::fold() leaves the storing of a group's scale to its thread 0.
  struct Lanes : RowThreads<Shape::THREADS, LANES, 1, false, 1, Body::Passes::COUNT> {
    static DEV int thread() { return blockIdx.x < Shape::SPLITS ? threadIdx.x % LANES : -1; }
  };

  const Params& p;

  DEV QuantisedA(const Params& p) : p(p) {}

  template <class LoadScales>
  DEV void stage(const StagedA<Shape>& a, const ScaleTable<Shape>& scales, SharedStorage&, LoadScales) const {
    using Run = Packed<typename Shape::A, WIDTH>;
    using Scale = TypeAt<SCALES, typename Body::Outputs>;
    const int within = threadIdx.x % LANES * WIDTH, first_block = u32(a.begin) / Shape::BLOCK_K;
    const auto row_of = [&](int turn) { return (turn * AT_ONCE + threadIdx.x / LANES) % Shape::ROWS; };
    const auto block_of = [&](int turn) { return (turn * AT_ONCE + threadIdx.x / LANES) / Shape::ROWS; };
    const auto is_staged = [&](int turn) { return row_of(turn) < a.rows && block_of(turn) < scales.k_blocks; };
    Group groups[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int block = first_block + block_of(turn);
      const bool exists = is_staged(turn) && block < int(p.k_blocks);
      groups[turn].load(p.groups, exists ? row_of(turn) * int(p.k_blocks) + block : 0, within, exists);
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      Group& group = groups[turn];
      group.template fold<Lanes>();
      const auto known = group.known();
      const auto& vector = group.vectors[0];
      typename Group::Points::Point points[WIDTH];
      typename Group::Points::Base at = vector.point(0);
      vector.evaluate(points, [&](auto& point) { Body::write_point(point, known); });
      Body::write_row(at, group.totals);
      if (blockIdx.x < Shape::SPLITS) vector.store(points);
      if (!is_staged(turn)) continue;
      const u32 target = a.at(row_of(turn), a.begin + block_of(turn) * Shape::BLOCK_K + within);
      *static_cast<Run*>(__cvta_shared_to_generic(target)) =
          vector.has(0) ? Run::narrowed([&](int i) { return get<CODES>(points[i].results); }) : Run{};
      if (within == 0)
        scales.of_row(row_of(turn), block_of(turn)) = vector.has(0) ? widen(narrow<Scale>(get<SCALES>(at.results))) : 0;
    }
  }
};
