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

  // Return how far a pass lies from the first: in lines and within one, and so in rows and along K.
  static DEV constexpr int down(int pass) { return pass % PASSES_DOWN * DOWN; }
  static DEV constexpr int across(int pass) { return pass / PASSES_DOWN * ACROSS; }
  static DEV constexpr int row_of(int pass) { return K_MAJOR ? down(pass) : across(pass); }
  static DEV constexpr int k_of(int pass) { return K_MAJOR ? across(pass) : down(pass); }

  template <class Tile> DEV void load_next(Tile& tile, int first_row, int k_left) {
    if (DOWN > LINES && line() >= LINES) return;
    const i64 line_stride = K_MAJOR ? Layout::row_stride(operand) : Layout::k_stride(operand);
    const i64 element_stride = K_MAJOR ? Layout::k_stride(operand) : Layout::row_stride(operand);
    first_row += own_row(), k_left -= own_k();
    const auto target = [&](int pass) { return tile.address(first_row + row_of(pass), own_k() + k_of(pass)); };
    // cp.async cannot copy fewer than 4 bytes, so those go through registers, a batch at a time.
    using Run = Bits<Vector<T, WIDTH>>;
    constexpr int BATCH = least(PASSES, 32);
    const T* from = source;
#pragma unroll
    for (int first = 0; first < PASSES; first += BATCH) {
      Run runs[BATCH] = {};
#pragma unroll
      for (int pass = first; pass < first + BATCH; ++pass) {
        from = down(pass) ? from + DOWN * line_stride : source + across(pass) * element_stride;
        forget(from);  // or the compiler keeps every pass's offset in registers
        const bool exists = row_of(pass) < rows_left && k_of(pass) < k_left;
        if constexpr (BYTES >= 4)
          copy_async_or_zeros<BYTES, Layout::IS_CACHED>(shared_address(target(pass)), from, exists);
        else if (exists) runs[pass - first] = __ldca(reinterpret_cast<const Run*>(from));
      }
#pragma unroll
      for (int i = 0; BYTES < 4 && i < BATCH; ++i) *reinterpret_cast<Run*>(target(first + i)) = runs[i];
    }
    source += DEPTH * Layout::k_stride(operand);
  }
};
