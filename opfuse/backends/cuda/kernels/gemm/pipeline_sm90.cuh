// The pipeline of Hopper's GEMM: a circular buffer of stages in shared memory, which two producers fill, one with A
// and one with B. The blocks of a Patch fill one another's stages by multicast.
#pragma once
#include "device/hopper.cuh"
#include "kernels/gemm/tile.cuh"

// A producer's or a consumer's position in the pipeline. A consumer holds on to the stage before its current one
// until the asynchronous instructions that read it have finished.
template <int STAGES, int STAGE_BYTES_> struct PipelineCursor {
  static constexpr int STAGE_BYTES = STAGE_BYTES_;

  struct Barriers {
    Barrier full[STAGES], empty[STAGES];

    // Each consumer warp releases a stage to every block of the patch.
    DEV void init_empty(int consumer_warps, const Patch& patch) {
      for (Barrier& each : empty) each.init(consumer_warps * int(patch.blocks.size));
    }

    DEV void init_full(int producers) {
      for (Barrier& each : full) each.init(producers);
    }
  };

  u8 (&stages)[STAGES][STAGE_BYTES];
  Barriers& barriers;
  u32 released_to = 0;  // the empty barriers of the block in which this lane arrives, if it does
  PipelineState<STAGES> state;
  int held_stage = -1;

  DEV PipelineCursor(u8 (&stages)[STAGES][STAGE_BYTES], Barriers& barriers, const Patch& patch)
      : stages(stages), barriers(barriers) {
    const u32 lane = threadIdx.x % 32, first_rank = cluster_rank() - blockIdx.x % patch.blocks;
    if (lane < u32(patch.blocks.size)) released_to = address_in_block(barriers.empty[0].address(), first_rank + lane);
  }

  DEV u32 stage() const { return shared_address(stages[state.stage]); }
  DEV void advance() { state.advance(); }
  DEV void wait_until_full() const { barriers.full[state.stage].wait(state.parity); }

  DEV bool is_full() const { return barriers.full[state.stage].test(state.parity); }

  DEV void skip(u32 count) {
    const u32 position = state.stage + count;
    state = {position % STAGES, state.parity ^ position / STAGES % 2};
  }

  // Waits until the stage is empty, and returns the barrier that this producer's `bytes` of TMA loads must signal.
  DEV Barrier& acquire(u32 bytes) const {
    Barrier& full = wait_until_empty();
    full.arrive_expecting(bytes);
    return full;
  }

  DEV Barrier& wait_until_empty() const {
    barriers.empty[state.stage].wait(state.parity ^ 1);
    return barriers.full[state.stage];
  }

  // Waits until every stage has been released. A block must outlive the arrivals of the others in its patch.
  DEV void drain() {
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i, advance()) wait_until_empty();
  }

  DEV void release(u32 stage) const {
    if (released_to) Barrier::arrive_in_cluster(released_to + stage * sizeof(Barrier));
  }

  DEV void release_held() {
    if (held_stage >= 0 && released_to) release(held_stage);
    held_stage = -1;
  }

  DEV void hold_and_advance() {
    held_stage = state.stage;
    advance();
  }
};

// The blocks that share an operand. They take turns to load a stage's worth for all, so that the boxes stay whole.
struct Sharers {
  u32 count, mask;  // their number, and a bit for each one's rank in the cluster
  u32 until_turn;

  template <bool OF_A> static DEV Sharers of(const Patch& patch) {
    const u32 own = OF_A ? patch.own_column() : patch.own_row(), stride = OF_A ? u32(patch.rows.size) : 1;
    const u32 mask = u32(OF_A ? patch.first_row : patch.first_column) << (cluster_rank() - own * stride);
    return {u32(OF_A ? patch.columns : patch.rows.size), mask, own};
  }

  DEV bool takes_turn() {
    const bool is_own = until_turn == 0;
    until_turn = (is_own ? count : until_turn) - 1;
    return is_own;
  }
};
