// The few-row GEMM's arithmetic: one warp multiplies its strips by all the rows, a k-tile at a time.
#pragma once
#include "device/ampere.cuh"
#include "kernels/gemm/few_rows/shape.cuh"
#include "kernels/gemm/quantised/decoder.cuh"

// With codes, ldmatrix gives a lane four consecutive values of B, where mma expects two pairs that lie 8 apart. A sum may
// take K in any order, so the lane takes the same four of A.
//
// If IS_SCALED, each k-block is summed apart, and added to the accumulators times its two scales.
template <class Shape, class Layout, bool IS_SCALED> struct WarpProduct {
  using A = typename Shape::A;
  using B = typename Shape::B;
  using T = typename Shape::T;
  static constexpr int STRIPS = Shape::WARP_STRIPS, HALVES = ceil_div(Shape::ROWS, 8);
  static constexpr int CHAINS = STRIPS <= 2 ? 2 : 1;  // accumulators for each strip, to hide the latency of mma
  static constexpr int STEPS = Shape::PIECE_K / 4;    // the mma instructions for four pieces of B
  static constexpr bool ARE_ALIKE = sizeof(A) == sizeof(B);
  using Sums = f32[STRIPS][CHAINS][4];

  Sums sums = {};
  u32 rows[HALVES];  // this lane's addresses in A, for k = 0

  DEV void point_at(const StagedA<Shape>& a) {
    const int lane = threadIdx.x % 32;
    constexpr int SPANNED = 8 * HALVES;  // the rows of one ldmatrix
#pragma unroll
    for (int half = 0; half < HALVES; ++half)
      rows[half] = ARE_ALIKE ? a.at(least(lane % SPANNED, a.rows - 1), lane / SPANNED * Shape::PIECE_K)
                             : a.at(least(8 * half + lane / 4, a.rows - 1), lane % 4 * 4);
  }

  // Loads the A operands that go with four pieces of B. With up to 8 rows, one ldmatrix serves them all.
  DEV void load_left(u32 (&left)[STEPS][4], int k) const {
    const int offset = sizeof(A) * k;
    if constexpr (ARE_ALIKE) {
      u32 pieces[HALVES][4];
#pragma unroll
      for (int i = 0; i < HALVES; ++i) load_fragment(pieces[i], rows[0] + offset + 32 * i);
#pragma unroll
      for (int i = 0; i < 4 * HALVES; ++i) {
        const int piece = i / HALVES, half = i % HALVES;
        const u32 word = pieces[i / 4][i % 4];
        if constexpr (is_half<A>) left[piece / 2][piece % 2 * 2 + half] = word;
        else left[piece][half] = byte_pair<T, A, 0>(word), left[piece][2 + half] = byte_pair<T, A, 1>(word);
      }
    } else {
#pragma unroll
      for (int i = 0; i < STEPS * HALVES; ++i)
        asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                     : "=r"(left[i / HALVES][i % HALVES]), "=r"(left[i / HALVES][2 + i % HALVES])
                     : "r"(rows[i % HALVES] + offset + i / HALVES * 32)
                     : "memory");
    }
  }

  // Multiplies one k-block of the k-tile at `k`.
  DEV void multiply_block(Sums& into, int k, u32 stage, int block) const {
#pragma unroll
    for (int within = block * Shape::BLOCK_K; within < (block + 1) * Shape::BLOCK_K; within += 4 * Shape::PIECE_K) {
      u32 left[STEPS][4] = {};
      load_left(left, k + within);
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        u32 pieces[4];
        Layout::load_operands(pieces, stage, strip, within);
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
          if constexpr (is_half<B>) {
            mma<T>(into[strip][step % CHAINS], left[step], pieces + 2 * step);
          } else {
            const u32 right[] = {byte_pair<T, B, 0>(pieces[step]), byte_pair<T, B, 1>(pieces[step])};
            mma<T>(into[strip][step % CHAINS], left[step], right);
          }
        }
      }
    }
  }

  static DEV f32 joined(const Sums& of, int strip, int i) {
    return CHAINS == 1 ? of[strip][0][i] : of[strip][0][i] + of[strip][CHAINS - 1][i];
  }

  // Multiplies the k-tile at `k`. Its scales start at column `first_block` of the table, and at `first_strip`.
  DEV void multiply(int k, u32 stage, const ScaleTable<Shape>& scales, int first_strip, int first_block) {
#pragma unroll
    for (int block = 0; block < Shape::K_BLOCKS; ++block) {
      if constexpr (IS_SCALED) {
        Sums fresh = {};
        multiply_block(fresh, k, stage, block);
#pragma unroll
        for (int i = 0; i < STRIPS * HALVES; ++i) {
          const int strip = i / HALVES, half = i % HALVES, row = least<int>(8 * half + threadIdx.x % 32 / 4, Shape::ROWS - 1);
          const f32 scale =
              scales.of_row(row, first_block + block) * scales.of_strip(first_strip + strip, first_block + block);
#pragma unroll
          for (int j = 2 * half; j < 2 * half + 2; ++j) sums[strip][0][j] += joined(fresh, strip, j) * scale;
        }
      } else {
        multiply_block(sums, k, stage, block);
      }
    }
  }

  // Calls send(row, column, two neighbouring sums) with what this lane holds of the first `count` rows.
  template <class Send> DEV void each_pair(int count, Send send) const {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const int row = 8 * half + threadIdx.x % 32 / 4;
      if (row >= count) continue;
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip)
        send(row, 8 * strip + threadIdx.x % 4 * 2, joined(sums, strip, 2 * half), joined(sums, strip, 2 * half + 1));
    }
  }
};
