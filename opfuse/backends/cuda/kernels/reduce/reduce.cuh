// kernel.reduce: from one thread to a whole block for each row. A row that fits in their registers is HELD there,
// and read once. For a longer one each fold is a sweep, mostly from the cache.
#pragma once
#include "device/folds.cuh"
#include "device/vector.cuh"

// The first OUTER axes pick the row, and the others run along it. With ABREAST, neighbouring threads take
// neighbouring rows, since those are what lie side by side in memory.
template <class Body, int OUTER, int AXES, int RANK, class Index, class How, int ROW_THREADS, int RUNS, bool HELD,
          bool ABREAST>
struct Reduce {
  static constexpr int THREADS = greatest(ABREAST ? 32 * ROW_THREADS : ROW_THREADS, 128), BLOCKS_PER_SM = 1;
  static constexpr int ROWS = THREADS / ROW_THREADS;
  using OneRun = Run<Body, AXES, RANK, Index, How>;

  struct Params {
#include "kernels/reduce/family.py:ReduceParams"
  };

  static DEV int own_row() { return ABREAST ? threadIdx.x % ROWS : threadIdx.x / ROW_THREADS; }
  static DEV int thread() { return ABREAST ? threadIdx.x / ROWS : threadIdx.x % ROW_THREADS; }

  // Every thread of the row gets the result. The order of combining is fixed.
  template <class Fold, class State> static DEV State across_row(State state) {
    constexpr int LANES = ABREAST ? 1 : least(ROW_THREADS, 32), PARTS = ROW_THREADS / LANES;
    state = across_lanes<Fold, LANES>(state);
    if constexpr (PARTS > 1) {
      __shared__ State parts[PARTS][ROWS];
      __syncthreads();  // an earlier fold's may still be read
      if (thread() % LANES == 0) parts[thread() / LANES][own_row()] = state;
      __syncthreads();
      state = parts[ABREAST ? 0 : thread() % PARTS][own_row()];
      if constexpr (!ABREAST) return across_lanes<Fold, PARTS>(state);
      for (int part = 1; part < PARTS; ++part) state = Fold::combine(state, parts[part][own_row()]);
    }
    return state;
  }

  struct Row {
    const Params& p;
    const bool exists;
    OneRun runs[RUNS];

    DEV void load(Index first) {
#pragma unroll
      for (int i = 0; i < RUNS; ++i) {
        const Index number = first + i * ROW_THREADS + thread();
        p.domain.template place<OUTER>(runs[i], number, exists && number < Index(p.runs));
        runs[i].load();
      }
    }

    template <class Step> DEV void each_run(Step step) {
      Index first = 0;
      do {
        if constexpr (!HELD) load(first);
#pragma unroll
        for (int i = 0; i < RUNS; ++i) step(runs[i]);
      } while (!HELD && (first += RUNS * ROW_THREADS) < Index(p.runs));
    }

    template <class Fold, class Element> DEV auto fold(Fold, Element element) {
      typename OneRun::Point at;
      using T = decltype(element(at));
      using State = Either<HELD && is_same<Fold, fold::Sum>, T, typename Fold::template State<T>>;  // a short sum
      State state = Fold::template identity<State>();
      each_run([&](const OneRun& run) {
#pragma unroll
        for (int i = 0; i < How::WIDTH; ++i) {
          at = run.point(i);
          const State own = State(Fold::start(element(at), at.coordinates[AXES - 1]));
          if (run.has(i)) state = Fold::combine(state, own);
        }
      });
      return Fold::template finish<T>(across_row<Fold>(state));
    }

    template <class Step> DEV void each_point(Step step) {
      each_run([&](const OneRun& run) { run.finish(step); });
    }

    template <class Step> DEV void once(Step step) {
      if (thread() != 0 || !exists) return;
      typename OneRun::Base point{&p.domain.operands};
#pragma unroll
      for (int axis = 0; axis < OUTER; ++axis) point.coordinates[axis] = runs[0].coordinates[axis];
      step(point);
      point.store();
    }
  };

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    const Index index = Index(blockIdx.x) * ROWS + own_row();
    Row row{p, ROWS == 1 || index < Index(p.rows)};
#pragma unroll
    for (int i = 0; i < RUNS; ++i) unravel<0, OUTER>(index, p.domain.sizes, row.runs[i].coordinates);
    if constexpr (HELD) row.load(0);
    Body::apply(row);
  }
};
