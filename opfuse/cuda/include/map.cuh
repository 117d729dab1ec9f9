// kernel.map: a few points to a thread, over operands of any strides.
#pragma once
#include "point.cuh"

template <class Body, int AXES, int RANK, class Index> struct Map {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, POINTS = 4;

  struct Params {
    i64 count, sizes[AXES];
    Operands<Body, RANK> operands;
  };

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    const Index first = Index(blockIdx.x) * (THREADS * POINTS) + threadIdx.x, count = Index(p.count);
    StridedPoint<Body, AXES, RANK, Index> points[POINTS];
#pragma unroll
    for (int i = 0; i < POINTS; ++i) {  // past the end it repeats the last point, which spares a branch
      points[i].operands = &p.operands;
      unravel<0, AXES>(least<Index>(first + i * THREADS, count - 1), p.sizes, points[i].coordinates);
      Body::apply(points[i]);
    }
#pragma unroll
    for (int i = 0; i < POINTS; ++i)
      if (first + i * THREADS < count) points[i].store();
  }
};

template <class T> struct Copy {
  using Inputs = Types<T>;
  using Outputs = Types<T>;
  template <class Point> static DEV void apply(Point& at) { write<0>(at, read<0>(at)); }
};

struct Clear {
  using Inputs = Types<>;
  using Outputs = Types<i64>;
  template <class Point> static DEV void apply(Point& at) { write<0>(at, i64(0)); }
};
