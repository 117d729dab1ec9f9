// Warp-specialized attention for Hopper, in persistent blocks. One producer warp finds the next work tile and loads
// its Q, two more load K and V by TMA, and each consumer warpgroup computes 64 rows of the tile.
//
// One warpgroup has no registers for over 256 VALUES. The tile then has only 64 rows, and each consumer computes all
// their scores, but only a slice of their result.
//
// Two overlaps keep the tensor cores busy. Within a warpgroup, the softmax of one block of keys overlaps PV of the
// block before. Between warpgroups, a ping-pong schedule orders the issuing of their wgmmas.
#pragma once
#include "kernels/attention/attention_rows.cuh"
#include "device/hopper.cuh"
#include "device/wgmma.cuh"

// HEAD is at least the head size of Q and K, and VALUES that of V: TMA pads with zeros. A subtile is a swizzled tile of
// 64 features. With SHARES_SM, a block leaves half the registers to another, or to the next kernel's prologue.
// PRESCALED, Modes and THROUGH_SHARED are those of QueryRows.
template <class Spec, int HEAD, int VALUES, int KEYS, int STAGES, int Q_STAGES, int CONSUMERS, bool SHARES_SM,
          bool PRESCALED, class Modes, bool THROUGH_SHARED>
struct HopperAttention {
  using T = typename Spec::T;
  using Tile = AttentionTile<Spec>;
  static constexpr int CONSUMERS_PER_SM = CONSUMERS * (1 + SHARES_SM);
  static constexpr int SLICES = VALUES > 256 ? CONSUMERS : 1;
  static constexpr bool IS_LAZY = VALUES > 64 || CONSUMERS_PER_SM == 4;
  using Rows = QueryRows<Spec, VALUES, KEYS, PRESCALED, Modes, IS_LAZY, SLICES, WARPGROUP>;
  using KvState = PipelineState<STAGES>;
  template <int COUNT> using TilePipeline = Pipeline<COUNT, true>;  // these also guard `tiles`

  static constexpr bool IS_DECODE = CONSUMERS == 1;
  static constexpr bool REALLOCATES_REGISTERS = SHARES_SM || CONSUMERS > 1;
  static constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP, BLOCKS_PER_SM = SHARES_SM ? 2 : 1;
  // Four consumers leave the producer few registers. That is enough to schedule a dense batch, but not a packed or masked one.
  static constexpr bool IS_PLAIN_BATCH = Spec::LAYOUT == DENSE && !Spec::SKIPS;
  static constexpr int LISTING_REGISTERS = Spec::MASK && !Spec::FILL ? 72 : 88;  // see list_blocks
  static constexpr int PRODUCER_REGISTERS =
      CONSUMERS_PER_SM == 4 ? (IS_PLAIN_BATCH ? 32 : 64) : (Spec::SKIPS && !SHARES_SM ? LISTING_REGISTERS : 56);
  static constexpr int CONSUMER_REGISTERS =
      (65536 / (THREADS * BLOCKS_PER_SM) / 8 * 8 * (1 + CONSUMERS) - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;
  static constexpr int K = 0, V = 1;
  static constexpr int ROWS = 64 * CONSUMERS / SLICES, SUBTILES = ceil_div(HEAD, 64), V_SUBTILES = ceil_div(VALUES, 64);
  static constexpr int Q_SUBTILE = ROWS * SWIZZLE_BYTES, KV_SUBTILE = KEYS * SWIZZLE_BYTES;
  static constexpr int STAGING_BYTES = greatest(Rows::Block::STAGING_BYTES, THROUGH_SHARED ? 16 * SWIZZLE_BYTES : 16);
  // The key blocks left to load when the next work tile is claimed. Listing its blocks takes time.
  static constexpr int LOOKAHEAD = Spec::SKIPS && !IS_DECODE ? 5 : 2;

  struct Params {
#include "kernels/attention/hopper.py:HopperAttentionParams"
  };

  struct Shared {
    u8 q[Q_STAGES][SUBTILES][Q_SUBTILE], kv[STAGES * (SUBTILES + V_SUBTILES)][KV_SUBTILE];
    u8 staging[4 * CONSUMERS][STAGING_BYTES];  // each warp's, for staged inputs and then for the output
    TilePipeline<Q_STAGES> q_pipeline;
    Pipeline<STAGES> kv_pipelines[2];
    TilePipeline<1> work_pipeline;  // announces each work tile to the K and V loaders
    // Two spare entries: consumers read a tile after releasing its Q, and the next is written before Q has a stage.
    Tile tiles[Q_STAGES + 2];

    static DEV int subtiles_of(int which) { return which == K ? SUBTILES : V_SUBTILES; }
    DEV u8* subtile(int which, int stage, int sub = 0) {
      return kv[which * STAGES * SUBTILES + stage * subtiles_of(which) + sub];
    }
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);
  using TileState = PipelineState<Q_STAGES + 2>;

  static DEV int lane() { return threadIdx.x % 32; }

  // Returns a page's or a batch's coordinate in an operand's tensor map, which holds a broadcast batch only once.
  static DEV int outermost(const Operand<4>& operand, int index) {
    return Spec::LAYOUT == DENSE && operand.strides[0] == 0 ? 0 : index;
  }

  static DEV void load_queries(const Params& p, Shared& shared, PipelineState<Q_STAGES> state, const Tile& tile) {
    const bool loads = lane() == 0 && tile.tokens;
    const u32 bytes = loads ? SUBTILES * SWIZZLE_BYTES * u32(p.schedule.tokens * p.schedule.heads) : 0;
    Barrier& full = shared.q_pipeline.acquire(state, bytes);
    for (int sub = 0; loads && sub < SUBTILES; ++sub)
      p.q.load(shared_address(shared.q[state.stage][sub]), full,
               {sub * 64, tile.first_head, tile.sequence.queries.start + tile.first_token,
                outermost(p.problem.q, tile.sequence.batch())});
  }

  static DEV void schedule(const Params& p, Shared& shared) {
    TileScheduler<Spec, KEYS> scheduler;
    PipelineState<Q_STAGES> q_state;
    PipelineState<1> work_state;
    TileState state;
    // Decode finds its first tile while the previous kernel still runs, and again only if that changed the lengths.
    bool is_speculative = IS_DECODE && scheduler.IS_HASHED;
    if (!is_speculative) wait_for_previous_kernel();
    const u64 speculated_hash = is_speculative ? scheduler.hash_lengths(p.problem) : 0;
    __syncwarp();  // the hash must be read before the schedule is
    for (u32 work_index = blockIdx.x;;) {
      if (work_index == blockIdx.x) scheduler.plan(p.problem, p.schedule);
      Tile& tile = shared.tiles[state.stage];
      const bool found = scheduler.find(p.problem, p.schedule, work_index, tile);
      __syncwarp();
      if (is_speculative) {
        wait_for_previous_kernel();
        is_speculative = false;
        if (scheduler.hash_lengths(p.problem) != speculated_hash) continue;
      }
      if (found && tile.is_spare()) {
        work_index = scheduler.next_work_index(p.schedule);
        continue;
      }
      shared.work_pipeline.full[0].arrive();
      load_queries(p, shared, q_state, tile);
      __syncwarp();
      if (!found) return scheduler.retire(p.schedule);
      state.advance(), q_state.advance(), work_state.advance();
      shared.work_pipeline.wait_until_empty(work_state);
      work_index = scheduler.next_work_index(p.schedule);
    }
  }

  // Loads K or V. Each lane loads one TMA box of a block of keys, so a block must have at most 32.
  static DEV void load_kv(const Params& p, Shared& shared, int which) {
    const TensorMap& map = p.kv[which];
    const Operand<4>& operand = which == K ? p.problem.k : p.problem.v;
    Pipeline<STAGES>& pipeline = shared.kv_pipelines[which];
    const int box = Spec::LAYOUT == PAGED ? int(p.box) : KEYS, row = lane() * box;
    const int subtiles = Shared::subtiles_of(which);
    KvState state;
    TileState tile_state;
    for (PipelineState<1> work_state;; work_state.advance(), tile_state.advance()) {
      shared.work_pipeline.wait_until_full(work_state);
      const Tile& tile = shared.tiles[tile_state.stage];
      if (tile.tokens == 0) return;
      const Sequence<Spec> sequence = tile.sequence;
      const int head = tile.kv_head, first = tile.first_step, last = tile.last_step;
      __syncwarp();
      if (last < first) shared.work_pipeline.release(0);
      auto has_box = [&](int step) { return row < least(sequence.keys.length - tile.block_at(step) * KEYS, KEYS); };
      auto place_in = [&](int step) {
        if (step < first || !has_box(step)) return KeyPlace{};
        return sequence.place_of(p.problem, tile.block_at(step) * KEYS + row);
      };
      KeyPlace next = place_in(last);  // the page table is read a block ahead
      for (int step = last; step >= first; --step, state.advance()) {
        if (step == least(first + LOOKAHEAD - 1, last)) shared.work_pipeline.release(0);
        const KeyPlace place = next;
        next = place_in(step - 1);
        const int boxes = Spec::LAYOUT == PAGED ? __popc(__ballot_sync(ALL_LANES, has_box(step))) : 1;
        if (has_box(step)) {
          pipeline.wait_until_empty(state);
          if (row == 0) pipeline.full[state.stage].arrive_expecting(boxes * box * subtiles * SWIZZLE_BYTES);
#pragma unroll
          for (int sub = 0; sub < greatest(SUBTILES, V_SUBTILES); ++sub) {
            if (sub >= subtiles) break;
            const u32 target = shared_address(shared.subtile(which, state.stage, sub)) + row * SWIZZLE_BYTES;
            const int4 corner = {sub * 64, head, place.row, outermost(operand, place.page)};
            if constexpr (IS_DECODE) map.stream(target, pipeline.full[state.stage], corner);
            else map.load(target, pipeline.full[state.stage], corner);
          }
        }
        __syncwarp();
      }
    }
  }

  struct Consumer {
    const Params& p;
    Shared& shared;
    const int group;
    PipelineState<Q_STAGES> q_state;
    KvState k_state, v_state;
    f32 scores[KEYS / 2];
    u32 probs[KEYS / 4];

    DEV int part() const { return SLICES > 1 ? 0 : group; }  // which 64 of the tile's rows
    DEV int own_barrier() const { return 1 + CONSUMERS + group; }
    DEV u8* staging() const { return shared.staging[thread_index_anew() / 32 - 4]; }
    DEV void ping_pong_wait() {
      if constexpr (CONSUMERS > 1) sync_threads(1 + group, 2 * WARPGROUP);
    }
    DEV void ping_pong_signal() {
      if constexpr (CONSUMERS > 1) signal_threads(1 + (group + 1) % CONSUMERS, 2 * WARPGROUP);
    }
    DEV void wait_for_keys() { shared.kv_pipelines[K].wait_until_full(k_state); }

    DEV void issue_qk() {
      const wgmma::Descriptor<true> q(shared_address(shared.q[q_state.stage]) + part() * 64 * SWIZZLE_BYTES),
          k(shared_address(shared.subtile(K, k_state.stage)));
      wgmma::fence();
#pragma unroll
      for (int step = 0; step < HEAD / 16; ++step)
        wgmma::multiply<T, true, true>(scores, q.at(step % 4, step / 4 * Q_SUBTILE),
                                       k.at(step % 4, step / 4 * KV_SUBTILE), step);
      wgmma::commit();
    }

    DEV void finish_qk(bool is_last) {
      wgmma::pin(scores);
      shared.kv_pipelines[K].release(k_state.stage);
      k_state.advance();
      if (is_last) shared.q_pipeline.release(q_state.stage);
    }

    DEV void pack_probs() {
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) probs[i] = pack<T>(scores[2 * i], scores[2 * i + 1]);
    }

    DEV void issue_pv(Rows& rows) {
      const int first_subtile = (group + 1) % SLICES * Rows::FEATURES / 64;  // Rows::slice(), but uniform
      const wgmma::Descriptor<false> v(shared_address(shared.subtile(V, v_state.stage, first_subtile)), KV_SUBTILE);
      shared.kv_pipelines[V].wait_until_full(v_state);
      wgmma::fence();
#pragma unroll
      for (int step = 0; step < KEYS / 16; ++step) wgmma::multiply_fragment<T>(rows.acc, probs + 4 * step, v.at(step));
      wgmma::commit();
    }

    DEV void finish_pv(Rows& rows) {
      wgmma::wait<0>();
      wgmma::pin(rows.acc);
      wgmma::pin(probs);
      shared.kv_pipelines[V].release(v_state.stage);
      v_state.advance();
    }

    // Zeroes rows of V that lie outside the sequence or the window, since a weight of 0 would not hide a NaN there.
    // Each warpgroup clears all of them, so that none waits for another.
    DEV void clear_values(int first_row, int end_row) {
      if (first_row >= end_row) return;
      shared.kv_pipelines[V].wait_until_full(v_state);
      for (int chunk = first_row * 8 + threadIdx.x % WARPGROUP; chunk < end_row * 8; chunk += WARPGROUP)
#pragma unroll
        for (int sub = 0; sub < V_SUBTILES; ++sub)
          reinterpret_cast<uint4*>(shared.subtile(V, v_state.stage, sub))[chunk] = {};
      fence_for_async_reads();
      sync_threads(own_barrier(), WARPGROUP);
    }

    // Runs while QK is in flight.
    DEV KeyBlock masks_of(const Rows& rows, int step) const {
      KeyBlock block = rows.masks_of(step);
      if constexpr (Rows::Block::MASKS_BY_BITS) wgmma::pin(block.seen);
      return block;
    }

    DEV void softmax_step(Rows& rows, const KeyBlock& block) {
      if constexpr (Modes::ANY_STAGED) wait_for_copies<0>(), __syncwarp();
      rows.softmax_step(scores, block, Modes::ANY_STAGED ? staging() : nullptr);
    }

    DEV void mainloop(Rows& rows, int first, int last) {
      if constexpr (Modes::ANY_STAGED) rows.prefetch_inputs(last, staging());
      wait_for_keys();
      issue_qk();
      const KeyBlock last_block = masks_of(rows, last);
      wgmma::wait<0>();
      finish_qk(last == first);
      softmax_step(rows, last_block);
      pack_probs();
      // TMA itself fills in zeros past the end of a dense tensor.
      if (Spec::LAYOUT != DENSE || (Spec::TOP_LEFT && p.problem.q.sizes[1] < p.problem.max_keys))
        clear_values(rows.tile.sequence.keys.length - last_block.number * KEYS, KEYS);
      if (last > first) wait_for_keys();
      for (int step = last - 1; step >= first; --step) {
        ping_pong_wait();
        issue_qk();
        issue_pv(rows);
        ping_pong_signal();
        const KeyBlock block = masks_of(rows, step);
        wgmma::wait<1>();
        finish_qk(step == first);
        softmax_step(rows, block);
        // The wait for K is here because it is a loop, which ptxas cannot move code across. Otherwise it would hoist
        // the wait for PV above the softmax, and nothing would overlap.
        wgmma::pin(scores);
        if (step > first) wait_for_keys();
        finish_pv(rows);
        pack_probs();
        rows.rescale_acc();
      }
      if constexpr (Spec::WINDOWED)
        clear_values(0, rows.tile.sequence.window_start(p.problem) - rows.tile.block_at(first) * KEYS);
      issue_pv(rows);
      rows.template prepare_to_finish<THROUGH_SHARED>();
      finish_pv(rows);
    }

    DEV void run() {
      const int first_row = SLICES > 1 ? threadIdx.x / 32 % 4 * 16 : threadIdx.x / 32 * 16 - 64;
      if (group == CONSUMERS - 1) ping_pong_signal();
      for (TileState state;; state.advance(), q_state.advance()) {
        shared.q_pipeline.wait_until_full(q_state);
        const Tile& tile = shared.tiles[state.stage];
        if (tile.tokens == 0) return;
        Rows rows(p.problem, p.schedule, tile, first_row);
        if (tile.last_step >= tile.first_step) {
          mainloop(rows, tile.first_step, tile.last_step);
        } else {
          shared.q_pipeline.release(q_state.stage);
          rows.template prepare_to_finish<THROUGH_SHARED>();
        }
        rows.template finish<THROUGH_SHARED>(staging());
        const int barrier = SLICES > 1 ? 1 + 2 * CONSUMERS : own_barrier();
        Rows::Partials::template merge_if_last<PRESCALED, SLICES * WARPGROUP>(p.problem, p.schedule, tile, part(),
                                                                              barrier);
        __syncwarp();
      }
    }
  };

  static DEV void run(const Params& p) {
    Shared& shared = dynamic_shared<Shared>();
    if (threadIdx.x == 0) {
      p.q.prefetch_descriptor();
      shared.q_pipeline.init(4 * CONSUMERS);
      shared.work_pipeline.init(2);
      for (int which = 0; which < 2; ++which) {
        p.kv[which].prefetch_descriptor();
        shared.kv_pipelines[which].init(4 * CONSUMERS);
      }
      Barrier::publish_inits();
    }
    __syncthreads();
    if (threadIdx.x >= 32) wait_for_previous_kernel();
    const int group = warpgroup_index();
    if (group == 0) {
      if constexpr (REALLOCATES_REGISTERS) give_up_registers<PRODUCER_REGISTERS>();
      const int warp = shuffle(int(threadIdx.x / 32), 0);
      if (warp == 0) schedule(p, shared);
      else if (warp < 3) load_kv(p, shared, warp - 1);
    } else {
      if constexpr (REALLOCATES_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
      Consumer{p, shared, group - 1}.run();
    }
  }
};
