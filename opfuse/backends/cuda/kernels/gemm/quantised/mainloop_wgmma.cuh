// The main loop of transposed.cuh on wgmma, whose first operand may be in registers. A warpgroup decodes 64 columns of
// B, and multiplies them by all the tile's rows of A, which TMA brings to shared memory.
#pragma once
#include "device/hopper.cuh"
#include "device/wgmma.cuh"
#include "kernels/gemm/quantised/transposed.cuh"

// Copies A with K in the order that the main loop takes it. wgmma deals pairs of values round the lanes of a quad, but
// each lane decodes DEPTH consecutive values of B, unless B was stored in that order.
// It also does any gather of the rows.
template <int DEPTH, int SPREAD, class Index> struct InterleaveK {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1;

  struct Params {
#include "kernels/gemm/quantised/wgmma.py:InterleaveParams"
  };

  static DEV void run(const Params& p) {
    const u32 vector = blockIdx.x * THREADS + threadIdx.x;
    u32 at[4];
    unravel<0, 4>(vector, p.vectors, at);
    wait_for_previous_kernel();
    if (at[0] >= p.vectors[0].size) return;
    int row = at[2];
    const u32 kept = p.picks.template locate<Index>(row) ? ~0u : 0, first = at[3] / (DEPTH / 2) * 2 * DEPTH;
    const u32* pairs = reinterpret_cast<u32*>(p.source.template address<u16>({at[0], at[1], u32(row)})) + first;
    auto pair_of = [&](int lane) {
      return spread_pair<SPREAD>(at[3] % (DEPTH / 2), [&](int i) { return pairs[lane * DEPTH / 2 + i] & kept; });
    };
    p.target[vector] = {pair_of(0), pair_of(1), pair_of(2), pair_of(3)};
  }
};

// The warpgroups form SLICES teams, which take turns along K. Each team has its own pipeline, and covers the tile with
// 64 columns to a warpgroup. In a dual GEMM, half of a team takes each B.
// B is loaded AHEAD steps at a time, while as many are multiplied; or with 0, each step once the one before is decoded.
template <int ROWS_, int COLUMNS_, int PRODUCTS, int SLICES_, int DEPTH, int STAGES, int AHEAD> struct WgmmaMainloop {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, SLICES = SLICES_, TEAM_WARPS = PRODUCTS * COLUMNS / 16;
  static constexpr int THREADS = 32 * SLICES * TEAM_WARPS, BLOCKS_PER_SM = 1;
  static constexpr int STEP = 4 * DEPTH, STRIDE = SLICES * STEP, K_BLOCKS = STEP / 64,
                       BLOCK_BYTES = ROWS * SWIZZLE_BYTES;

  struct Params {
#include "kernels/gemm/quantised/wgmma.py:WgmmaParams"
  };
  struct SharedStorage {
    union {
      u8 stages[SLICES * STAGES][K_BLOCKS * BLOCK_BYTES];
      SliceSums<ROWS, COLUMNS> sums[PRODUCTS * SLICES];
    };
    Barrier full[SLICES * STAGES];
    u32 readers[SLICES * STAGES];  // the warps that have finished with a stage
  };

  static DEV void load(const Params& p, const GemmWorkTile& tile, SharedStorage& shared, int stage, int k) {
    shared.full[stage].arrive_expecting(u32(p.stage_bytes));
#pragma unroll
    for (int i = 0; i < K_BLOCKS; ++i)
      p.a.load(shared_address(shared.stages[stage]) + i * BLOCK_BYTES, shared.full[stage],
               tile.tma_coordinates(p.batch_strides, k + 64 * i, tile.row));
  }

  // There is no producer warp, which would cost every other warp registers. The last to leave a stage refills it.
  static DEV void release(const Params& p, const GemmWorkTile& tile, SharedStorage& shared, int stage, int next_k) {
    if (next_k < tile.k_end && elect_one())
      if (atomicAdd(&shared.readers[stage], 1) % TEAM_WARPS == TEAM_WARPS - 1) load(p, tile, shared, stage, next_k);
    __syncwarp();
  }

  template <class Decoder>
  static DEV void multiply(const Params& p, const typename Decoder::Params& factor, bool b_is_settled,
                           const GemmWorkTile& tile, SharedStorage& shared, int warp, f32 (&sums)[ROWS / 2]) {
    using B = DecodedLines<Decoder, 2>;
    const int team = warp / TEAM_WARPS, in_step = threadIdx.x % 4 * Decoder::RUN;
    int k = tile.k_begin + team * STEP;
    B b;
    constexpr int BATCH = greatest(AHEAD, 1), SLOTS = AHEAD ? 2 * AHEAD : 1;
    typename B::Raw raw[SLOTS];
    typename Decoder::Tables tables;
    b.locate(factor, tile, column_of(warp));
    auto fetch = [&](int slot, int first) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * STRIDE < tile.k_end) b.fetch(factor, first + i * STRIDE + in_step, raw[(slot + i) % SLOTS]);
    };
    if (!b_is_settled) wait_for_previous_kernel();
    fetch(0, k);
    Decoder::tabulate(factor, tables);
    wait_for_previous_kernel();
    if (warp % TEAM_WARPS == 0 && elect_one())
      for (int i = 0; i < STAGES && k + i * STRIDE < tile.k_end; ++i)
        load(p, tile, shared, team * STAGES + i, k + i * STRIDE);
    __syncwarp();
    PipelineState<STAGES> state;
#pragma unroll 1
    while (k < tile.k_end)
      static_for<SLOTS>([&](auto slot) {
        if (k >= tile.k_end) return;
        const int stage = team * STAGES + state.stage;
        const wgmma::Descriptor<true> a(shared_address(shared.stages[stage]));
        b.look_up(factor, k + in_step, raw[slot], tables);
        if (AHEAD && slot % BATCH == 0) fetch(slot + BATCH, k + BATCH * STRIDE + B::zero_after(raw[slot], tile.k_end));
        typename B::Decoded decoded;
        u32 fragments[2 * DEPTH / 2];
        if (b.is_usual(factor, k + in_step, raw[slot], tables))
          b.template decode<true>(factor, k + in_step, raw[slot], tables, decoded);
        else b.decode(factor, k + in_step, raw[slot], tables, decoded);
#pragma unroll
        for (int i = 0; i < STEP / 16; ++i) B::fragment(decoded, 0, 2 * i, ~0u, fragments + 4 * i);
        wgmma::pin(fragments);
        if (!AHEAD) fetch(0, k + STRIDE);
        shared.full[stage].wait(state.parity);
        wgmma::fence();
#pragma unroll
        for (int i = 0; i < STEP / 16; ++i)
          wgmma::multiply_fragment<typename Decoder::Element, true>(sums, fragments + 4 * i,
                                                                    a.at(i % 4, i / 4 * BLOCK_BYTES));
        wgmma::commit();
        wgmma::wait<0>();
        wgmma::pin(sums);
        release(p, tile, shared, stage, k + STAGES * STRIDE);
        k += STRIDE, state.advance();
      });
  }

  // Returns the first of this thread's two columns.
  static DEV int column_of(int warp) { return warp % (COLUMNS / 16) * 16 + threadIdx.x % 32 / 4 * 2; }

  template <class Factors>
  static DEV void run(const Params& p, const Factors& b, bool b_is_settled, const GemmWorkTile& tile,
                      SharedStorage& shared) {
    const int warp = shuffle(int(threadIdx.x / 32), 0), product = warp % TEAM_WARPS / (COLUMNS / 16);
    if (threadIdx.x < SLICES * STAGES) shared.full[threadIdx.x].init(1), shared.readers[threadIdx.x] = 0;
    if (warp == 1 && elect_one()) p.a.prefetch_descriptor();
    fence_for_async_reads();  // the stages may have held the previous tile's sums
    __syncthreads();
    f32 sums[ROWS / 2] = {};
    b.with_decoder(PRODUCTS == 2 && product, [&](auto decoder, const auto& params) {
      multiply<decltype(decoder)>(p, params, b_is_settled, tile, shared, warp, sums);
    });
    __syncthreads();
    if (threadIdx.x < SLICES * STAGES) shared.full[threadIdx.x].invalidate();
    shared.sums[product * SLICES + warp / TEAM_WARPS].store(column_of(warp), sums);
  }
};
