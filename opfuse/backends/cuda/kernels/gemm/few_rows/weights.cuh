// How the few-row GEMM loads B. Each warp fills a circular buffer of its own, so no warp ever waits for another.
#pragma once
#include "device/ampere.cuh"
#include "device/hopper.cuh"
#include "device/point.cuh"
#include "kernels/gemm/few_rows/shape.cuh"

// The place of a strip.
struct Strip {
  int product, column;
};

// Where a stage holds the 16-byte pieces of a strip. They run along K, in swizzled tiles, or else across the strip.
template <class Shape, bool K_MAJOR> struct StageLayout {
  static constexpr int BLOCK_K = Shape::BLOCK_K, PIECE_K = Shape::PIECE_K;

  static DEV u32 offset(int strip, int column, int k) {
    if constexpr (!K_MAJOR) return strip * Shape::STRIP_BYTES + (k ^ strip * (8 / Shape::WARP_STRIPS)) * 16;
    else
      return strip * Shape::STRIP_BYTES + k / BLOCK_K * Shape::BLOCK_BYTES +
             swizzled_offset(column, k % BLOCK_K / PIECE_K);
  }

  // Loads the B operands of mma for the four pieces from `k` on.
  static DEV void load_operands(u32 (&registers)[4], u32 stage, int strip, int k) {
    const int lane = threadIdx.x % 32;
    load_fragment<!K_MAJOR>(registers, stage + k / BLOCK_K * Shape::BLOCK_BYTES +
                                           offset(strip, lane % 8, k % BLOCK_K + (K_MAJOR ? lane / 8 * PIECE_K : lane)));
  }
};

// Loads by TMA. Each tensor map views B as [k-block, column, k], so that one copy moves a strip's whole k-tile.
template <class Shape, int PRODUCTS> struct TmaWeights {
  using Layout = StageLayout<Shape, true>;

  struct Params {
#include "kernels/gemm/few_rows/launch.py:TmaWeightsParams"
  };

  const Params& p;
  Barrier* full;  // the warp's, for each stage

  DEV void start() const {
    const int lane = threadIdx.x % 32;
    if (lane < PRODUCTS) p.maps[lane].prefetch_descriptor();
    if (lane < Shape::STAGES) full[lane].init(1);
    Barrier::publish_inits();
    __syncwarp();
  }

  // Loads the k-tile at `k` of each strip_at(i) into a stage, if that k-tile `exists`.
  template <class StripAt> DEV void load(int stage, u32 target, int k, bool exists, StripAt strip_at) const {
    if (!exists || !elect_one()) return;
    full[stage].arrive_expecting(Shape::STAGE_BYTES);
#pragma unroll
    for (int i = 0; i < Shape::WARP_STRIPS; ++i) {
      const Strip strip = strip_at(i);
      p.maps[strip.product].stream(target + i * Shape::STRIP_BYTES, full[stage],
                                   {0, strip.column, k / Shape::BLOCK_K, 0});
    }
  }

  template <class StripAt> DEV void prefetch(int k, StripAt strip_at) const {
    if (!elect_one()) return;
#pragma unroll
    for (int i = 0; i < Shape::WARP_STRIPS; ++i) {
      const Strip strip = strip_at(i);
      p.maps[strip.product].prefetch_to_l2({0, strip.column, k / Shape::BLOCK_K, 0});
    }
  }

  DEV void wait(int stage, u32 parity) const { full[stage].wait(parity); }
};

// The same by cp.async, for sm_80, a K that ends within a k-block, or a B that is not K-major.
template <class Shape, int PRODUCTS, bool K_MAJOR> struct CopiedWeights {
  using Layout = StageLayout<Shape, K_MAJOR>;
  using B = typename Shape::B;

  struct Params {
#include "kernels/gemm/few_rows/launch.py:CopiedWeightsParams"
  };

  const Params& p;
  Barrier* unused;

  DEV void start() const {}

  // Calls step(offset in the stage, address, whether it is inside B) for each of this lane's 16-byte pieces.
  template <class StripAt, class Step> DEV void each_piece(int k, StripAt strip_at, Step step) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * Shape::WARP_STRIPS; ++i) {
      const int number = K_MAJOR ? i / 2 : lane % Shape::WARP_STRIPS, line = K_MAJOR ? i % 2 * 4 + lane / 8 : 0;
      const int depth = K_MAJOR ? lane % 8 * Shape::PIECE_K : (32 * i + lane) / Shape::WARP_STRIPS;
      const Strip strip = strip_at(number);
      const Operand<2>& b = p.b[strip.product];
      const int column = strip.column + line;
      const i64 k_stride = K_MAJOR ? 1 : b.strides[1];
      const B* source = static_cast<const B*>(b.data) + column * (K_MAJOR ? b.strides[0] : 1) + (k + depth) * k_stride;
#pragma unroll
      for (int block = 0; block < Shape::K_BLOCKS; ++block)
        step(Layout::offset(number, line, depth) + block * Shape::BLOCK_BYTES,
             source + Shape::BLOCK_K * block * k_stride,
             column < int(p.b[0].sizes[0]) && k + depth + Shape::BLOCK_K * block < int(p.b[0].sizes[1]));
    }
  }

  template <class StripAt> DEV void load(int, u32 target, int k, bool exists, StripAt strip_at) const {
    if (exists)
      each_piece(k, strip_at, [&](u32 offset, const B* source, bool is_inside) {
        copy_async_or_zeros(target + offset, source, is_inside);
      });
    commit_copies();
  }

  template <class StripAt> DEV void prefetch(int k, StripAt strip_at) const {
    each_piece(k, strip_at, [](u32, const B* source, bool is_inside) {
      if (is_inside) prefetch_to_l2(source);
    });
  }

  DEV void wait(int, u32) const {
    wait_for_copies<Shape::STAGES - 1>();
    __syncwarp();
  }
};
