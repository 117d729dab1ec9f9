// kernel.map with short rows and TRANSPOSED inputs, as in a change to channels last. A block takes whole rows, so its
// results are one aligned run, however odd the rows are. It lays those inputs out in the same order in shared memory.
#pragma once
#include "kernels/map/map.cuh"

// Rows have at most COLUMNS points. A thread reads RUN neighbouring rows at once, of every RUN-th column.
template <class Body, int AXES, class Index, class Modes, int COLUMNS, int RUN> struct InterleavingMap {
  using Flat = Map<Body, AXES, AXES, Index, Modes, 0, 1>;
  using Params = typename Flat::Params;
  using Coordinate = Signed<Index>;
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 3, ROWS = THREADS, WIDTH = Modes::WIDTH, LAST = AXES - 1;
  static constexpr int LANES = 32 / RUN, INPUTS = Body::Inputs::COUNT;
  template <int I> using In = TypeAt<I, typename Body::Inputs>;

  template <int I> static DEV Packed<In<I>, WIDTH>* tile() {
    __shared__ Packed<In<I>, WIDTH> vectors[ROWS * COLUMNS / WIDTH];
    return vectors;
  }

  template <int I> static DEV void stage(const Params& p) {
    const Operand<AXES>& operand = p.operands.input(I);
    const int length = p.sizes[LAST], row = threadIdx.x / 32 * 32 + threadIdx.x % LANES * RUN, slot = threadIdx.x % 32 / LANES;
    Coordinate at[AXES];
    unravel<0, LAST>(Index(blockIdx.x) * ROWS + row, p.divisors, at);
    if (Index(at[0]) >= Index(p.sizes[0])) return;
    Packed<In<I>, RUN> runs[COLUMNS / RUN];
#pragma unroll
    for (int i = 0; i < COLUMNS / RUN; ++i) {
      at[LAST] = least(slot + i * RUN, length - 1);  // a clamp is cheaper than a branch
      runs[i] = *reinterpret_cast<const Packed<In<I>, RUN>*>(operand.template address<In<I>, Coordinate>(at));
    }
    Bits<In<I>>* first = reinterpret_cast<Bits<In<I>>*>(tile<I>()) + row * length + slot;
#pragma unroll
    for (int i = 0; i < COLUMNS / RUN; ++i)
      if (slot + i * RUN < length)
#pragma unroll
        for (int j = 0; j < RUN; ++j) first[j * length + i * RUN] = bits_of(runs[i].at(j));
  }

  static DEV void run(const Params& p) {
    prefetch_params(p);
    wait_for_previous_kernel();
    static_for<INPUTS>([&](auto index) {
      if constexpr (Modes::at(index) == TRANSPOSED) stage<index>(p);
    });
    __syncthreads();
    const int count = ROWS / WIDTH * int(p.sizes[LAST]);
#pragma unroll 1
    for (int own = threadIdx.x; own < count; own += THREADS) {
      typename Flat::Points vector;
      Flat::place(p, vector, Index(blockIdx.x) * count + own);
      vector.load();
      static_for<INPUTS>([&](auto index) {
        if constexpr (Modes::at(index) == TRANSPOSED) get<index>(vector.inputs) = tile<index>()[own];
      });
      vector.finish([](auto& at) { Body::apply(at); });
    }
  }
};
