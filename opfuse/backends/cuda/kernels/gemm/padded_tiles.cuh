// The tiled GEMM's operands in shared memory, and their copies from global memory.
#pragma once
#include "device/ampere.cuh"
#include "kernels/gemm/strided.cuh"

// ROWS rows of A or columns of B, by DEPTH along K, in the operand's own order. Padding avoids bank conflicts.
template <class Layout, int ROWS, int DEPTH> struct alignas(16) PaddedTile {
  using T = typename Layout::Element;
  static constexpr bool K_MAJOR = Layout::K_MAJOR;
  static constexpr int PITCH = (K_MAJOR ? DEPTH : ROWS) + 16 / sizeof(T);
  T lines[K_MAJOR ? ROWS : DEPTH][PITCH];

  DEV T* address(int row, int k) { return K_MAJOR ? &lines[row][k] : &lines[k][row]; }
};

// Copies one operand's successive k-tiles into a PaddedTile, with zeros for what lies outside the operand.
template <class Layout, int ROWS, int DEPTH, int THREADS> struct PaddedTileLoader {
  using T = typename Layout::Element;
  static constexpr bool K_MAJOR = Layout::K_MAJOR;
  static constexpr int WIDTH = Layout::WIDTH, BYTES = WIDTH * sizeof(T);
  static constexpr int LINES = K_MAJOR ? ROWS : DEPTH, LENGTH = K_MAJOR ? DEPTH : ROWS;
  // In one pass, the block copies ACROSS elements from each of DOWN lines.
  static constexpr int ACROSS = least(LENGTH, THREADS * WIDTH), DOWN = THREADS * WIDTH / ACROSS;
  static constexpr int PASSES_DOWN = ceil_div(LINES, DOWN), PASSES = PASSES_DOWN * LENGTH / ACROSS;

  const Operand<4>& operand;
  const T* source;  // this thread's first element
  int rows_left;

  static DEV int line() { return threadIdx.x * WIDTH / ACROSS; }
  static DEV int in_line() { return threadIdx.x * WIDTH % ACROSS; }
  static DEV int own_row() { return K_MAJOR ? line() : in_line(); }
  static DEV int own_k() { return K_MAJOR ? in_line() : line(); }

  DEV PaddedTileLoader(const Operand<4>& operand, const StridedTile& tile, i64 first_row)
      : operand(operand),
        source(operand.address<T>({tile.outer, tile.inner, first_row + own_row(), tile.k_begin + own_k()})),
        rows_left(int(least<i64>(operand.sizes[2] - first_row, ROWS)) - own_row()) {}

  // cp.async cannot copy fewer than 4 bytes, so those go through registers.
  template <class Tile> DEV void load_next(Tile& tile, int first_row, int k_left) {
    if (DOWN > LINES && line() >= LINES) return;
    const auto each_pass = [&](auto step) {
      const T* from = source;
      const i64 down_stride = DOWN * (K_MAJOR ? Layout::row_stride(operand) : Layout::k_stride(operand));
      const i64 across_stride = ACROSS * (K_MAJOR ? Layout::k_stride(operand) : Layout::row_stride(operand));
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const int down = pass % PASSES_DOWN * DOWN, across = pass / PASSES_DOWN * ACROSS;
        const int row = K_MAJOR ? down : across, k = K_MAJOR ? across : down;
        from = down ? from + down_stride : source + pass / PASSES_DOWN * across_stride;
        forget(from);  // or the compiler keeps every pass's offset in registers
        step(pass, tile.address(first_row + own_row() + row, own_k() + k), from,
             row < rows_left && k < k_left - own_k());
      }
    };
    if constexpr (BYTES >= 4) {
      each_pass([](int, T* to, const T* from, bool exists) {
        copy_async_or_zeros<BYTES>(shared_address(to), from, exists);
      });
    } else {
      using Run = Bits<Vector<T, WIDTH>>;
      Run runs[PASSES];
      each_pass([&](int pass, T*, const T* from, bool exists) {
        runs[pass] = exists ? *reinterpret_cast<const Run*>(from) : 0;
      });
      each_pass([&](int pass, T* to, const T*, bool) { *reinterpret_cast<Run*>(to) = runs[pass]; });
    }
    source += DEPTH * Layout::k_stride(operand);
  }
};
