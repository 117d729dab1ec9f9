// The GEMM for up to 16 rows. All that can be done before the previous kernel ends is done then, above all loading B:
// a block takes at most half of a multiprocessor, so that the weights of the next product arrive while this one runs.
#pragma once
#include "kernels/gemm/few_rows/epilogue.cuh"
#include "kernels/gemm/few_rows/prologue.cuh"

// One of the launch's separate products, or its only one.
template <class Weights_, class Epilogue_> struct FewRowPart {
  using Weights = Weights_;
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
  static constexpr int CHAINS = WARP_STRIPS <= 2 ? 2 : 1;  // accumulators for each strip, to hide the latency of mma
  using Accumulators = f32[WARP_STRIPS][CHAINS][4];

  struct Params {
#include "kernels/gemm/few_rows/launch.py:FewRowParams"
  };

  // The windows of A follow.
  struct alignas(16) SharedStorage {
    u8 stages[Shape::WARPS][STAGES][Shape::STAGE_BYTES];
    PartialSums<Shape> sums;
    Barrier full[Shape::WARPS][STAGES];
    typename Prologue::SharedStorage prologue;
  };
  static constexpr int SHARED_BYTES = sizeof(SharedStorage);

  // Multiplies one k-tile. `a` is this lane's ldmatrix address. With up to 8 rows, one ldmatrix serves two k-steps.
  template <class Layout> static DEV void multiply(Accumulators& accumulators, u32 a, u32 stage) {
#pragma unroll
    for (int pair = 0; pair < 2 * Shape::K_BLOCKS; ++pair) {
      u32 left[2][4] = {};
      if constexpr (Shape::ROWS > 8) {
        load_fragment(left[0], a + 64 * pair), load_fragment(left[1], a + 64 * pair + 32);
      } else {
        u32 both[4];
        load_fragment(both, a + 64 * pair);
        left[0][0] = both[0], left[0][2] = both[1], left[1][0] = both[2], left[1][2] = both[3];
      }
#pragma unroll
      for (int strip = 0; strip < WARP_STRIPS; ++strip) {
        u32 right[4];
        Layout::load_operands(right, stage, strip, 32 * pair);
        mma<typename Shape::T>(accumulators[strip][0], left[0], right);
        mma<typename Shape::T>(accumulators[strip][CHAINS - 1], left[1], right + 2);
      }
    }
  }

  static DEV void send(const Accumulators& accumulators, PartialSums<Shape>& sums, int warp, int rows) {
    const int lane = threadIdx.x % 32, column = warp / Shape::WARPS_K * WARP_STRIPS * 8 + lane % 4 * 2;
#pragma unroll
    for (int half = 0; half < ceil_div(Shape::ROWS, 8); ++half) {
      const int row = 8 * half + lane / 4;
      if (row >= rows) continue;
#pragma unroll
      for (int strip = 0; strip < WARP_STRIPS; ++strip) {
        const auto& own = accumulators[strip];
        const auto sum = [&](int i) { return CHAINS == 1 ? own[0][i] : own[0][i] + own[CHAINS - 1][i]; };
        sums.send(warp % Shape::WARPS_K, row, column + 8 * strip, sum(2 * half), sum(2 * half + 1));
      }
    }
  }

  template <class Part> static DEV void run_part(const Params& p, const typename Part::Params& part, int tile) {
    constexpr int STEP = Shape::WARPS_K * Shape::TILE_K;  // from one of a warp's k-tiles to its next
    SharedStorage& shared = dynamic_shared<SharedStorage>();
    const int warp = Shape::warp(), lane = threadIdx.x % 32, begin = Shape::split() * int(p.k_per_split);
    const int first = begin + warp % Shape::WARPS_K * Shape::TILE_K, end = least(begin + int(p.k_per_split), int(p.k));
    const u32 stages = shared_address(shared.stages[warp]), windows = shared_address(&shared + 1);
    StagedA a = {windows, int(p.rows), begin, begin + int(p.window)};

    const typename Part::Weights weights{part.weights, shared.full[warp]};
    typename Part::Epilogue epilogue{part.epilogue, tile};
    const auto strip_at = [&](int i) { return epilogue.strip(warp / Shape::WARPS_K * WARP_STRIPS + i); };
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

    weights.start();
    shared.sums.start(a.rows);
    Prologue prologue(p.prologue);
    epilogue.prefetch();
    if (p.loads_early) fill(u32(p.pace));
#pragma unroll 1
    for (int k = first + p.loads_early * STAGES * STEP; k < least(end, begin + int(p.prefetched_k)); k += STEP)
      weights.prefetch(k, strip_at);
    shared.sums.wait_for_cluster();

    wait_for_previous_kernel();
    if (!p.loads_early) fill(0);
    epilogue.load(threadIdx.x);
    prologue.stage(a, shared.prologue);
    __syncthreads();

    Accumulators accumulators = {};
    PipelineState<STAGES> at;
#pragma unroll 1
    for (int k = first;; a = a.next(windows)) {
      const bool is_last = !Prologue::HAS_WINDOWS || a.end >= end;
      if constexpr (Prologue::HAS_WINDOWS)
        if (!is_last) prologue.request(a.next(windows));
      const u32 own_a = Shape::ROWS > 8 ? a.at(least(lane % 16, a.rows - 1), lane / 16 * 8)
                                        : a.at(least(lane % 8, a.rows - 1), lane / 8 * 8);
#pragma unroll 1
      for (; k < least(a.end, end); k += STEP, at.advance()) {
        weights.wait(at.stage, at.parity);
        multiply<typename Part::Weights::Layout>(accumulators, own_a + 2 * k, stages + at.stage * Shape::STAGE_BYTES);
        __syncwarp();
        load(at.stage, k + STAGES * STEP);
      }
      if (is_last) break;
      wait_for_copies<0>();
      __syncthreads();
    }
    send(accumulators, shared.sums, warp, a.rows);
    shared.sums.wait();
    epilogue.finish(shared.sums);
  }

  static DEV void run(const Params& p) {
    if (p.lets_next_start) let_next_kernel_start();
    Parts::choose(p.parts, blockIdx.x / Shape::SPLITS,
                  [&](auto part, const auto& params, int tile) { run_part<decltype(part)>(p, params, tile); });
  }
};
