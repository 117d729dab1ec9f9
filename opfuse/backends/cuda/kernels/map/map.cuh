// kernel.map: each thread applies the Body to a few vectors of points.
#pragma once
#include "device/vector.cuh"

template <class Body, int AXES, int RANK, class Index, class Modes, int VECTORS> struct Map {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1;

  struct Params {
#include "kernels/map/family.py:MapParams"
  };

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    PointVector<Body, AXES, RANK, Index, Modes> vectors[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const Index number = (Index(blockIdx.x) * VECTORS + i) * THREADS + threadIdx.x;
      p.domain.template place<0>(vectors[i], number, number < Index(p.vectors));
      vectors[i].load();
    }
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) vectors[i].finish([](auto& at) { Body::apply(at); });
  }
};

// A map with inputs that are contiguous along the second-to-last axis. Each thread takes WIDTH x WIDTH points,
// and transposes those inputs in registers. A warp's threads form 4 rows by 8 columns, so that accesses along both
// axes use whole memory sectors.
template <class Body, int AXES, class Modes> struct TransposingMap {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, SIDE = 16, WIDTH = Modes::WIDTH;
  using Row = PointVector<Body, AXES, AXES, i64, Modes>;

  struct Params {
#include "kernels/map/family.py:TransposingMapParams"
  };

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    u32 block[AXES + 1];
    unravel<0, AXES + 1>(blockIdx.x, p.blocks, block);
    block[AXES - 2] = block[AXES - 2] * u32(p.blocks[AXES]) + block[AXES];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Row rows[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      rows[i] = {&p.domain.operands, {}, WIDTH};
#pragma unroll
      for (int axis = 0; axis < AXES - 2; ++axis) rows[i].coordinates[axis] = block[axis];
      rows[i].coordinates[AXES - 2] = (i64(block[AXES - 2]) * SIDE + warp % 4 * 4 + lane % 4) * WIDTH + i;
      rows[i].coordinates[AXES - 1] = (i64(block[AXES - 1]) * SIDE + warp / 4 * 8 + lane / 4) * WIDTH;
    }
    const auto& corner = rows[0].coordinates;
    if (corner[AXES - 2] >= p.domain.sizes[AXES - 2] || corner[AXES - 1] >= p.domain.length) return;

    static_for<Body::Inputs::COUNT>([&](auto index) {
      if constexpr (Modes::at(index) == TRANSPOSED) {
        using T = TypeAt<index, typename Body::Inputs>;
        const Operand<AXES>& operand = p.domain.operands.input(index);
        Packed<T, WIDTH> columns[WIDTH];
#pragma unroll
        for (int j = 0; j < WIDTH; ++j)
          columns[j] =
              *reinterpret_cast<Packed<T, WIDTH>*>(operand.template address<T>(corner) + j * operand.strides[AXES - 1]);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i)
          get<index>(rows[i].inputs) = Packed<T, WIDTH>::of([&](int j) { return columns[j].at(i); });
      }
    });
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) rows[i].load();
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) rows[i].finish([](auto& at) { Body::apply(at); });
  }
};

// The Body of a copy.
template <class T> struct Copy {
  using Inputs = Types<T>;
  using Outputs = Types<T>;
  template <class Point> static DEV void apply(Point& at) { write<0>(at, read<0>(at)); }
};
