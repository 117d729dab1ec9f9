// What a GEMM's scheduler, main loop and epilogue agree on: the shape of a tile, and the work tile that the
// scheduler hands to the other two.
#pragma once
#include "device/point.cuh"

// One block's unit of work: a tile of the output, over a range of K that is not empty. On Hopper the range holds
// whole pipeline stages, unless it ends where the operands do.
struct GemmWorkTile {
  int outer, inner;  // batch coordinates of A, B and the epilogue's inputs
  int row, column;   // where the tile starts
  int k_begin, k_end;
  int output_outer;  // outer batch coordinate of the outputs: each split of K writes its own copy
  int row_end;       // rows from here on are not valid, and are never stored
  int column_end;    // nor are columns from here on

  DEV GemmWorkTile moved(int rows, int columns) const {
    return {outer, inner, row + rows, column + columns, k_begin, k_end, output_outer, row_end, column_end};
  }

  // Returns the TMA coordinates of a box in this tile's batch. A broadcast axis has size 1 in its tensor map.
  DEV int4 tma_coordinates(const i64* batch_strides, int innermost, int next) const {
    return {innermost, next, batch_strides[1] ? inner : 0, batch_strides[0] ? outer : 0};
  }
};

// A block's tile is M x N. A dual GEMM (PRODUCTS = 2) multiplies A by two B operands, which take half of N each.
// PARTNER is the epilogue's; see EpilogueDefaults.
template <int M_, int N_, int PRODUCTS_, int PARTNER_, bool PING_PONG_ = false, int DECODERS_ = 0>
struct GemmTileShape {
  static constexpr int M = M_, N = N_, PRODUCTS = PRODUCTS_, PARTNER = PARTNER_;
  static constexpr int COLUMNS = N / PRODUCTS;  // of the output

  // With few rows, the scheduler may use only some of the columns, to give every multiprocessor an equal share.
  static constexpr bool MAY_NARROW = M <= 64 && PARTNER == 0;

  // On Hopper, one wgmma computes a slab of 64 rows. Either the consumer warpgroups share out the slabs of every tile,
  // or in the ping-pong schedule, two consumers take whole tiles in turn.
  static constexpr bool PING_PONG = PING_PONG_;
  static constexpr int SLABS = ceil_div(M, 64), SLABS_PER_CONSUMER = PING_PONG || SLABS == 4 ? 2 : 1;
  static constexpr int CONSUMERS = PING_PONG ? 2 : SLABS / SLABS_PER_CONSUMER;

  // The warpgroups share out the registers with which the block was launched. Decoders dequantise B.
  static constexpr int DECODERS = DECODERS_, WARPGROUPS = 1 + CONSUMERS + DECODERS;
  static constexpr int LAUNCH_REGISTERS = 512 / WARPGROUPS / 8 * 8, PRODUCER_REGISTERS = WARPGROUPS > 3 ? 32 : 40;
  static constexpr int BESIDE_DECODERS = SLABS_PER_CONSUMER * N / 2 + (SLABS > 2 ? 72 : SLABS > 1 ? 80 : 88);
  static constexpr int CONSUMER_REGISTERS = DECODERS ? BESIDE_DECODERS : CONSUMERS > 2 ? 160 : 232;
  static constexpr int DECODER_REGISTERS =
      (WARPGROUPS * LAUNCH_REGISTERS - PRODUCER_REGISTERS - CONSUMERS * CONSUMER_REGISTERS) / greatest(DECODERS, 1) & ~7;

  // A column and its partner must meet in one thread. So a tile that is narrower than a head takes half its columns
  // from each half of the head.
  static constexpr bool SPLITS_HEAD = COLUMNS < 2 * PARTNER;
  static constexpr int PARTNER_IN_TILE = SPLITS_HEAD ? COLUMNS / 2 : PARTNER;

  // Returns how far a column of the tile lies from the tile's first in the matrix.
  static DEV constexpr int matrix_column(int column) {
    return SPLITS_HEAD && column >= COLUMNS / 2 ? column - COLUMNS / 2 + PARTNER : column;
  }
};

// A short kernel would spend a tenth of its time finding its tile, if it divided without the host's help.
DEV u32 operator%(u32 x, const Divisor& by) { return divide(x, by); }
DEV u32 operator/(u32 x, const Divisor& by) { return divide(x, by), x; }

// Neighbouring blocks of a cluster that compute a patch of tiles together, numbered down its columns. Those in one row
// share their loads of A by multicast, and those in one column their loads of B.
struct Patch {
#include "kernels/gemm/scheduler.py:Patch"

  DEV u32 own_row() const { return blockIdx.x % rows; }
  DEV u32 own_column() const { return blockIdx.x % blocks / rows; }
};

// The element type and layout of operand A or B.
template <class Element_, bool K_MAJOR_> struct GemmOperand {
  using Element = Element_;
  static constexpr bool K_MAJOR = K_MAJOR_, IM2COL = false;
};

// An A whose rows are those of a whole batch of matrices, with gaps between them.
template <class Element> struct Im2colOperand : GemmOperand<Element, true> {
  static constexpr bool IM2COL = true;
};

// The type in which tensor cores accumulate products of T.
template <class T> using TensorCoreAccumulator = Either<is_float<T>, f32, i32>;
