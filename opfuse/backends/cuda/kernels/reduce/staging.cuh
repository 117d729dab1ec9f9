// Short rows of an odd length pass through shared memory. A block's ROWS rows are one dense, aligned piece of an
// operand, which moves in 16-byte accesses, while each thread picks its own elements from the copy.
#pragma once
#include "device/ampere.cuh"
#include "device/point.cuh"

// Bit I of STAGED says whether operand I is staged. A row is the last of the AXES, and has at most LONGEST elements.
template <class Body, int AXES, u32 STAGED, int THREADS, int ROWS, int LONGEST> struct StagedRows {
  static constexpr int INPUTS = Body::Inputs::COUNT;

  static DEV constexpr bool holds(int operand) { return STAGED >> operand & 1; }

  template <int I, class T> static DEV T* tile() {
    __shared__ alignas(16) T elements[ROWS * LONGEST];
    return elements;
  }

  // Returns the operands with the staged ones in shared memory, at the same coordinates.
  template <int RANK> static DEV auto redirected(Operands<Body, RANK> operands, int length) {
    const auto redirect = [&](Operand<RANK>& operand, auto* rows) {
      operand.data = rows - i64(blockIdx.x) * ROWS * length, operand.strides[AXES - 2] = length, operand.strides[AXES - 1] = 1;
    };
    static_for<INPUTS>([&](auto index) {
      if constexpr (holds(index)) redirect(operands.all[index], tile<index, TypeAt<index, typename Body::Inputs>>());
    });
    static_for<Body::Outputs::COUNT>([&](auto index) {
      using T = TypeAt<index, typename Body::Outputs>;
      if constexpr (holds(INPUTS + index)) redirect(operands.all[INPUTS + index], tile<INPUTS + index, T>());
    });
    return operands;
  }

  // Calls wide(global, shared) at each 16 bytes of the block's rows, and narrow(global, shared) at the elements left.
  template <int I, class T, int RANK, class Wide, class Narrow>
  static DEV void each_piece(const Operands<Body, RANK>& operands, i64 rows, int length, Wide wide, Narrow narrow) {
    constexpr int WIDTH = 16 / sizeof(T);
    const i64 first_row = i64(blockIdx.x) * ROWS;
    const u32 count = u32(least<i64>(rows - first_row, ROWS)) * length, whole = count / WIDTH * WIDTH;
    T* global = static_cast<T*>(operands.all[I].data) + first_row * length;
#pragma unroll
    for (int first = 0; first < ROWS * LONGEST; first += THREADS * WIDTH)
      if (const u32 i = first + threadIdx.x * WIDTH; i < whole) wide(global + i, tile<I, T>() + i);
    if (const u32 i = whole + threadIdx.x; i < count) narrow(global + i, tile<I, T>() + i);
  }

  template <int RANK> static DEV void fetch(const Operands<Body, RANK>& operands, i64 rows, int length) {
    static_for<INPUTS>([&](auto index) {
      using T = TypeAt<index, typename Body::Inputs>;
      if constexpr (holds(index))
        each_piece<index, T>(
            operands, rows, length, [](T* global, T* shared) { copy_async(shared_address(shared), global, 16); },
            [](T* global, T* shared) { *shared = *global; });
    });
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  template <int RANK> static DEV void write_back(const Operands<Body, RANK>& operands, i64 rows, int length) {
    __syncthreads();
    static_for<Body::Outputs::COUNT>([&](auto index) {
      using T = TypeAt<index, typename Body::Outputs>;
      if constexpr (holds(INPUTS + index))
        each_piece<INPUTS + index, T>(
            operands, rows, length,
            [](T* global, T* shared) { store_whole(global, *reinterpret_cast<Vector<u32, 4>*>(shared)); },
            [](T* global, T* shared) { *global = *shared; });
    });
  }
};
