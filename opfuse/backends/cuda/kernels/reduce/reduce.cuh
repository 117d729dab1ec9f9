// kernel.reduce: each row gets ROW_THREADS threads, from one to a whole block. A row that fits IN_REGISTERS is read
// once. A longer one is read again for each fold, mostly from the cache.
#pragma once
#include "device/folds.cuh"
#include "device/vector.cuh"

// The first OUTER axes select the row, and the others are reduced. COLUMN_MAJOR means that adjacent rows are
// adjacent in memory: adjacent threads then take adjacent rows, so that their accesses coalesce.
template <class Body, int OUTER, int AXES, int RANK, class Index, class Modes, int ROW_THREADS, int VECTORS,
          bool IN_REGISTERS, bool COLUMN_MAJOR>
struct Reduce {
  static constexpr int THREADS = greatest(COLUMN_MAJOR ? 32 * ROW_THREADS : ROW_THREADS, 128), BLOCKS_PER_SM = 1;
  static constexpr int ROWS = THREADS / ROW_THREADS;
  using Points = PointVector<Body, AXES, RANK, Index, Modes>;

  struct Params {
#include "kernels/reduce/family.py:ReduceParams"
  };

  static DEV int own_row() { return COLUMN_MAJOR ? threadIdx.x % ROWS : threadIdx.x / ROW_THREADS; }
  static DEV int thread() { return COLUMN_MAJOR ? threadIdx.x / ROWS : threadIdx.x % ROW_THREADS; }

  // Combines the states of a row's threads in a fixed order, and returns the result to each of them.
  template <class Fold, class State> static DEV State across_row(State state) {
    constexpr int LANES = COLUMN_MAJOR ? 1 : least(ROW_THREADS, 32), PARTS = ROW_THREADS / LANES;
    state = across_lanes<Fold, LANES>(state);
    if constexpr (PARTS > 1) {
      __shared__ State parts[PARTS][ROWS];
      __syncthreads();  // other threads may still be reading the previous fold's parts
      if (thread() % LANES == 0) parts[thread() / LANES][own_row()] = state;
      __syncthreads();
      state = parts[COLUMN_MAJOR ? 0 : thread() % PARTS][own_row()];
      if constexpr (!COLUMN_MAJOR) return across_lanes<Fold, PARTS>(state);
      for (int part = 1; part < PARTS; ++part) state = Fold::combine(state, parts[part][own_row()]);
    }
    return state;
  }

  // The interface that a reduction's Body calls: `fold` reduces the row, `each_point` writes the results that have
  // the row's shape, and `once` writes those that have one element for each row.
  struct Row {
    const Params& p;
    const bool exists;
    Points vectors[VECTORS];

    DEV void load(Index first) {
#pragma unroll
      for (int i = 0; i < VECTORS; ++i) {
        const Index number = first + i * ROW_THREADS + thread();
        p.domain.template place<OUTER>(vectors[i], number, exists && number < Index(p.vectors));
        vectors[i].load();
      }
    }

    template <class Step> DEV void each_vector(Step step) {
      Index first = 0;
      do {
        if constexpr (!IN_REGISTERS) load(first);
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) step(vectors[i]);
      } while (!IN_REGISTERS && (first += VECTORS * ROW_THREADS) < Index(p.vectors));
    }

    template <class Fold, class Element> DEV auto fold(Fold, Element element) {
      typename Points::Point at;
      using T = decltype(element(at));
      // A sum that fits in registers is short enough to need no f64.
      using State = Either<IN_REGISTERS && is_same<Fold, fold::Sum>, T, typename Fold::template State<T>>;
      State state = Fold::template identity<State>();
      each_vector([&](const Points& vector) {
#pragma unroll
        for (int i = 0; i < Modes::WIDTH; ++i) {
          at = vector.point(i);
          const State own = State(Fold::start(element(at), at.coordinates[AXES - 1]));
          if (vector.has(i)) state = Fold::combine(state, own);
        }
      });
      return Fold::template finish<T>(across_row<Fold>(state));
    }

    template <class Step> DEV void each_point(Step step) {
      each_vector([&](const Points& vector) { vector.finish(step); });
    }

    template <class Step> DEV void once(Step step) {
      if (thread() != 0 || !exists) return;
      typename Points::Base point{&p.domain.operands};
#pragma unroll
      for (int axis = 0; axis < OUTER; ++axis) point.coordinates[axis] = vectors[0].coordinates[axis];
      step(point);
      point.store();
    }
  };

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    const Index index = Index(blockIdx.x) * ROWS + own_row();
    Row row{p, ROWS == 1 || index < Index(p.rows)};
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) unravel<0, OUTER>(index, p.domain.sizes, row.vectors[i].coordinates);
    if constexpr (IN_REGISTERS) row.load(0);
    Body::apply(row);
  }
};
