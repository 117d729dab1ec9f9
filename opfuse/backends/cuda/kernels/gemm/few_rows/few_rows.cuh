// The GEMM for up to 16 rows. All that can be done before the previous kernel ends is done then, above all loading B:
// a block takes at most half of a multiprocessor, so that the weights of the next product arrive while this one runs.
#pragma once
#include "kernels/gemm/few_rows/epilogue.cuh"
#include "kernels/gemm/few_rows/mainloop.cuh"
#include "kernels/gemm/few_rows/prologue.cuh"
#include "kernels/gemm/few_rows/scales.cuh"

// One of the launch's separate products, or its only one.
template <class Weights_, class Scales_, class Epilogue_> struct FewRowPart {
  using Weights = Weights_;
  using Scales = Scales_;
  using Epilogue = Epilogue_;

  struct Params {
#include "kernels/gemm/few_rows/launch.py:PartParams"
  };
};

// The parts take consecutive ranges of the clusters.
template <class First, class... Rest> struct FewRowParts {
  using Others = FewRowParts<Rest...>;

  struct Params {
#include "kernels/gemm/tensor_cores.py:HorizontalFusionParams"
  };

  template <class Run> static DEV void choose(const Params& p, int tile, Run run) {
    if (tile < int(p.first.tiles)) run(First{}, p.first, tile);
    else Others::choose(p.rest, tile - int(p.first.tiles), run);
  }
};

template <class Last> struct FewRowParts<Last> {
  using Params = typename Last::Params;

  template <class Run> static DEV void choose(const Params& p, int tile, Run run) { run(Last{}, p, tile); }
};

template <class Shape, class Prologue, class Parts> struct FewRowGemm {
  static constexpr int THREADS = Shape::THREADS, BLOCKS_PER_SM = 2;
  static constexpr int STAGES = Shape::STAGES, WARP_STRIPS = Shape::WARP_STRIPS;

  struct Params {
#include "kernels/gemm/few_rows/launch.py:FewRowParams"
  };

  // Any ScaleTable follows, and then the windows of A.
  struct alignas(16) SharedStorage {
    u8 stages[Shape::WARPS][STAGES][Shape::STAGE_BYTES];
    PartialSums<Shape> sums;
    Barrier full[Shape::WARPS][STAGES];
    typename Prologue::SharedStorage prologue;
  };
  static constexpr int SHARED_BYTES = sizeof(SharedStorage);

  template <class Part> static DEV void run_part(const Params& p, const typename Part::Params& part, int tile) {
    using Scales = typename Part::Scales;
    constexpr int STEP = Shape::WARPS_K * Shape::TILE_K;  // from one of a warp's k-tiles to its next
    SharedStorage& shared = dynamic_shared<SharedStorage>();
    const int warp = Shape::warp(), begin = Shape::split() * int(p.k_per_split);
    const int first = begin + warp % Shape::WARPS_K * Shape::TILE_K, end = least(begin + int(p.k_per_split), int(p.k));
    const int first_strip = warp / Shape::WARPS_K * WARP_STRIPS, first_block = u32(begin) / Shape::BLOCK_K;
    const ScaleTable<Shape> scales = {reinterpret_cast<f32*>(&shared + 1), int(u32(p.k_per_split) / Shape::BLOCK_K)};
    const u32 stages = shared_address(shared.stages[warp]);
    const u32 windows = shared_address(scales.data) + (Scales::EXIST ? scales.bytes() : 0);
    StagedA<Shape> a = {windows, int(p.rows), begin, begin + int(p.window)};

    const typename Part::Weights weights{part.weights, shared.full[warp]};
    typename Part::Epilogue epilogue{part.epilogue, tile};
    const auto strip_at = [&](int i) { return epilogue.strip(first_strip + i); };
    const auto load = [&](int stage, int k) {
      weights.load(stage, stages + stage * Shape::STAGE_BYTES, k, k < end, strip_at);
    };
    // Early loads are spaced by `pace` clocks. If they all queued at once, those of the running kernel would wait.
    const auto fill = [&](u32 pace) {
      const u32 start = clock();
#pragma unroll 1
      for (int stage = 0; stage < STAGES; ++stage) {
        const int turn = stage * Shape::WARPS + warp - int(p.unpaced_turns);
        while (first + stage * STEP < end && int(u32(clock()) - start) < turn * int(pace)) {
        }
        load(stage, first + stage * STEP);
      }
    };

    const auto load_scales_of_b = [&] {
      if constexpr (Scales::EXIST)
        Scales::load_strips(part.scales, scales, first_block, [&](int i) { return epilogue.strip(i); });
    };

    weights.start();
    shared.sums.start(a.rows);
    Prologue prologue(p.prologue);
    epilogue.prefetch();
    if (p.loads_early) fill(u32(p.pace)), load_scales_of_b();
#pragma unroll 1
    for (int k = first + p.loads_early * STAGES * STEP; k < least(end, begin + int(p.prefetched_k)); k += STEP)
      weights.prefetch(k, strip_at);
    shared.sums.wait_for_cluster();

    wait_for_previous_kernel();
    if (!p.loads_early) fill(0), load_scales_of_b();
    if (!Prologue::WRITES_ROWS) epilogue.load(threadIdx.x);
    prologue.stage(a, scales, shared.prologue, [&] {
      if constexpr (Scales::EXIST) Scales::load_rows(part.scales, scales, first_block, a.rows);
    });
    __syncthreads();
    if (Prologue::WRITES_ROWS) epilogue.load(threadIdx.x);

    WarpProduct<Shape, typename Part::Weights::Layout, Scales::EXIST> product;
    PipelineState<STAGES> at;
#pragma unroll 1
    for (int k = first;; a = a.next(windows)) {
      const bool is_last = !Prologue::HAS_WINDOWS || a.end >= end;
      if constexpr (Prologue::HAS_WINDOWS)
        if (!is_last) prologue.request(a.next(windows));
      product.point_at(a);
#pragma unroll 1
      for (; k < least(a.end, end); k += STEP, at.advance()) {
        weights.wait(at.stage, at.parity);
        product.multiply(k, stages + at.stage * Shape::STAGE_BYTES, scales, first_strip, u32(k - begin) / Shape::BLOCK_K);
        __syncwarp();
        load(at.stage, k + STAGES * STEP);
      }
      if (is_last) break;
      wait_for_copies<0>();
      __syncthreads();
    }
    product.each_pair(a.rows, [&](int row, int column, f32 first, f32 second) {
      shared.sums.send(warp % Shape::WARPS_K, row, 8 * first_strip + column, first, second);
    });
    shared.sums.wait();
    epilogue.finish(shared.sums);
  }

  static DEV void run(const Params& p) {
    if (p.lets_next_start) let_next_kernel_start();
    Parts::choose(p.parts, blockIdx.x / Shape::SPLITS,
                  [&](auto part, const auto& params, int tile) { run_part<decltype(part)>(p, params, tile); });
  }
};
