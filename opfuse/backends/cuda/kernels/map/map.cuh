// kernel.map: each thread applies the Body to a few vectors of points.
#pragma once
#include "device/vector.cuh"

template <class Body, int AXES, int RANK, class Index, class Modes, int VECTORS> struct Map {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, WIDTH = Modes::WIDTH;
  using Points = PointVector<Body, AXES, RANK, Signed<Index>, Modes>;

  struct Params {
#include "kernels/map/vectors.py:MapParams"
  };

  static DEV void place(const Params& p, Points& vector, Index number) {
    constexpr int ALONG = Points::ALONG;
    vector.operands = &p.operands, vector.sizes = p.sizes;
    unravel<0, AXES>(Modes::FLAT ? number * WIDTH : number, p.grid, vector.coordinates);
    Signed<Index>& first = vector.coordinates[ALONG];
    if constexpr (!Modes::FLAT) first *= WIDTH;
    if constexpr (Modes::PEELED) {
      u32 shift = u32(p.shift);
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis)
        shift += axis == ALONG ? 0 : u32(vector.coordinates[axis]) * u32(p.shifts[axis]);
      first -= shift % WIDTH;
      vector.skipped = int(greatest<Signed<Index>>(-first, 0));
    }
    const Signed<Index> left = Modes::FLAT ? Index(p.points) - number * WIDTH : Index(p.sizes[ALONG]) - first;
    vector.count = number < Index(p.vectors) ? int(least<Signed<Index>>(left, WIDTH)) : 0;
  }

  static DEV void run(const Params& p) {
    const auto apply = [](auto& at) { Body::apply(at); };
    Points vectors[VECTORS];
    typename Points::Point points[VECTORS][WIDTH];
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      place(p, vectors[i], (Index(blockIdx.x) * VECTORS + i) * THREADS + threadIdx.x);
      vectors[i].load();
    }
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) vectors[i].gather(apply);
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) vectors[i].evaluate(points[i], apply);
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) vectors[i].store(points[i]);
  }
};

// The Body of a copy.
template <class T> struct Copy {
  using Inputs = Types<T>;
  using Outputs = Types<T>;
  template <class Point> static DEV void apply(Point& at) { write<0>(at, read<0>(at)); }
};
