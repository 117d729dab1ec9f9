// kernel.map: each thread applies the Body to a few vectors of points.
#pragma once
#include "device/vector.cuh"
#include "kernels/map/tile_order.cuh"

template <class Body, int AXES, int RANK, class Index, class Modes, int FIRST, int VECTORS> struct Map {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, WIDTH = Modes::WIDTH;
  using Coordinate = Signed<Index>;
  using Points = PointVector<Body, AXES, RANK, Coordinate, Modes>;

  struct Params {
#include "kernels/map/vectors.py:MapParams"
  };

  // Vectors are numbered within runs: a row each or, if they are flat, all the points of the axes from FIRST on.
  static DEV void place(const Params& p, Points& vector, Index number) {
    Coordinate(&at)[AXES] = vector.coordinates;
    vector.operands = &p.operands, vector.sizes = p.sizes;
    unravel<0, Modes::FLAT ? FIRST + 1 : AXES>(Modes::TILED ? p.tiles(number) : number, p.grid, at);
    Coordinate first = at[FIRST] * WIDTH;
    if constexpr (Modes::PEELED) {
      u32 shift = u32(p.shift);
#pragma unroll
      for (int axis = 0; axis < FIRST; ++axis) shift += u32(at[axis]) * u32(p.shifts[axis]);
      first -= shift % WIDTH;
      vector.skipped = int(greatest<Coordinate>(-first, 0));
    }
    const int count = Modes::RAGGED ? int(least<Coordinate>(Coordinate(p.run) - first, WIDTH)) : WIDTH;
    vector.count = number < Index(p.vectors) ? count : 0;
    at[FIRST] = first;
    if constexpr (Modes::FLAT) {
      unravel<FIRST, AXES>(Index(first + vector.begin()), p.divisors, at);
      at[AXES - 1] -= vector.begin();
      at[AXES - 1] &= Modes::GROUP == Modes::LENGTH && !Modes::PEELED ? 0 : -Modes::GROUP;  // for the compiler to know
    }
  }

  static DEV void run(const Params& p) {
    const auto apply = [](auto& at) { Body::apply(at); };
    Points vectors[VECTORS];
    typename Points::Point points[VECTORS][WIDTH];
    prefetch_params(p);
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
