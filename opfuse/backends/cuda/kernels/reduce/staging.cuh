// Short rows that are odd or misaligned pass through shared memory. A block's ROWS rows are one piece of an operand's
// memory, which moves in 16-byte accesses, while each thread picks its own elements from the copy.
#pragma once
#include "device/ampere.cuh"
#include "device/point.cuh"

// Bit I of STAGED says whether operand I is staged. A row is the last of the AXES, and has at most LONGEST elements.
// Outputs are dense and aligned. Inputs may start anywhere, and have a `gap` of at most GAP elements after each row.
template <class Body, int AXES, u32 STAGED, int THREADS, int ROWS, int LONGEST, int GAP> struct StagedRows {
  static constexpr int INPUTS = Body::Inputs::COUNT;

  static DEV constexpr bool holds(int operand) { return STAGED >> operand & 1; }

  template <int I, class T> static constexpr int CAPACITY = ROWS * (LONGEST + (I < INPUTS) * GAP) + 16 / sizeof(T);

  // Returns how many elements lie between an aligned address and the operand's first, in any block.
  template <class T> static DEV u32 skew(const T* first) { return u32(u64(first)) % 16 / sizeof(T); }

  template <int I, class T> static DEV T* tile() {
    __shared__ alignas(16) T elements[CAPACITY<I, T>];
    return elements;
  }

  // Returns the operands with the staged ones in shared memory, at the same coordinates.
  template <int RANK> static DEV auto redirected(Operands<Body, RANK> operands, int length, int gap) {
    const auto redirect = [&](Operand<RANK>& operand, auto* rows, int pitch) {
      operand.data = rows + skew(static_cast<decltype(rows)>(operand.data)) - i64(blockIdx.x) * ROWS * pitch;
      operand.strides[AXES - 2] = pitch, operand.strides[AXES - 1] = 1;
    };
    static_for<INPUTS>([&](auto index) {
      using T = TypeAt<index, typename Body::Inputs>;
      if constexpr (holds(index)) redirect(operands.all[index], tile<index, T>(), length + gap);
    });
    static_for<Body::Outputs::COUNT>([&](auto index) {
      using T = TypeAt<index, typename Body::Outputs>;
      if constexpr (holds(INPUTS + index)) redirect(operands.all[INPUTS + index], tile<INPUTS + index, T>(), length);
    });
    return operands;
  }

  // Calls wide(global, shared) at each 16 bytes of the block's rows, and narrow(global, shared) at the elements left.
  template <int I, class T, int RANK, class Wide, class Narrow>
  static DEV void each_piece(const Operands<Body, RANK>& operands, i64 rows, int length, int gap, Wide wide, Narrow narrow) {
    constexpr int WIDTH = 16 / sizeof(T);
    const i64 first_row = i64(blockIdx.x) * ROWS;
    T* global = static_cast<T*>(operands.all[I].data);
    const u32 before = I < INPUTS ? skew(global) : 0;
    const u32 count = before + u32(least<i64>(rows - first_row, ROWS)) * (length + gap) - gap, whole = count / WIDTH * WIDTH;
    global += first_row * (length + gap) - before;
#pragma unroll
    for (int first = 0; first + WIDTH < CAPACITY<I, T>; first += THREADS * WIDTH)
      if (const u32 i = first + threadIdx.x * WIDTH; i < whole) wide(global + i, tile<I, T>() + i);
    if (const u32 i = whole + threadIdx.x; i < count) narrow(global + i, tile<I, T>() + i);
  }

  template <int RANK> static DEV void fetch(const Operands<Body, RANK>& operands, i64 rows, int length, int gap) {
    static_for<INPUTS>([&](auto index) {
      using T = TypeAt<index, typename Body::Inputs>;
      if constexpr (holds(index))
        each_piece<index, T>(
            operands, rows, length, gap, [](T* global, T* shared) { copy_async(shared_address(shared), global, 16); },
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
            operands, rows, length, 0,
            [](T* global, T* shared) { store_whole(global, *reinterpret_cast<Vector<u32, 4>*>(shared)); },
            [](T* global, T* shared) { *global = *shared; });
    });
  }
};
