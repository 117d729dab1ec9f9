// kernel.reduce: a warp or a block to a row. Each fold is one sweep of the row, mostly from the cache.
#pragma once
#include "folds.cuh"
#include "point.cuh"

// The first OUTER axes pick the row, and the other INNER ones run along it.
template <class Body, int OUTER, int INNER, int ROW_THREADS> struct Reduce {
  static constexpr int AXES = OUTER + INNER, THREADS = greatest(ROW_THREADS, 128), BLOCKS_PER_SM = 1;
  using Point = StridedPoint<Body, AXES, AXES, i64>;

  struct Params {
    i64 rows, length, sizes[AXES];
    Operands<Body, AXES> operands;
  };

  struct Row {
    const Params& p;
    Point first;
    int thread;

    DEV Point at(i64 position) const {
      Point point = first;
      unravel<OUTER, AXES>(position, p.sizes, point.coordinates);
      return point;
    }

    // Every thread of the row gets the result. The order of combining is fixed.
    template <class Fold, class Element> DEV auto fold(Fold, Element element) {
      using T = decltype(element(first));
      using State = typename Fold::template State<T>;
      State state = Fold::template identity<State>();
#pragma unroll 4
      for (i64 position = thread; position < p.length; position += ROW_THREADS) {
        Point point = at(position);
        state = Fold::combine(state, Fold::start(element(point), position));
      }
      state = across_warp<Fold>(state);
      if constexpr (ROW_THREADS > 32) {
        __shared__ State of_warp[ROW_THREADS / 32];
        if (thread % 32 == 0) of_warp[thread / 32] = state;
        __syncthreads();
        state = thread % 32 < ROW_THREADS / 32 ? of_warp[thread % 32] : Fold::template identity<State>();
        state = across_warp<Fold>(state);
        __syncthreads();
      }
      return Fold::template finish<T>(state);
    }

    template <class Step> DEV void each_point(Step step) {
      constexpr int BATCH = 4;
      for (i64 start = thread; start < p.length; start += BATCH * ROW_THREADS) {
        Point points[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) step(points[i] = at(least(start + i * ROW_THREADS, p.length - 1)));
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          if (start + i * ROW_THREADS < p.length) points[i].store();
      }
    }

    template <class Step> DEV void once(Step step) {
      if (thread != 0) return;
      Point point = first;
      step(point);
      point.store();
    }
  };

  template <class Fold, class State> static DEV State across_warp(State state) {
#pragma unroll
    for (int mask = 16; mask; mask /= 2) state = Fold::combine(state, Fold::exchange(state, mask));
    return state;
  }

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    constexpr int ROWS = THREADS / ROW_THREADS;
    for (i64 index = i64(blockIdx.x) * ROWS + threadIdx.x / ROW_THREADS; index < p.rows;
         index += i64(gridDim.x) * ROWS) {
      Row row{p, Point{&p.operands}, int(threadIdx.x % ROW_THREADS)};
      unravel<0, OUTER>(index, p.sizes, row.first.coordinates);
      Body::apply(row);
    }
  }
};
