// Attention on Hopper: persistent blocks, in which one warp finds the next tile and loads its queries, two
// more stream K and V by TMA, and consumer warpgroups each own 64 rows of the tile.
//
// Tensor cores are kept busy twice over. A warpgroup does the softmax of one block of keys while it
// multiplies the block before by V; and the warpgroups take turns at issuing their products.
#pragma once
#include "kernels/attention/attention_rows.cuh"
#include "device/hopper.cuh"
#include "device/wgmma.cuh"

// HEAD covers both head sizes; TMA fills the rest with zeros.
template <class Spec, int HEAD, int KEYS, int STAGES, int Q_STAGES, int CONSUMERS, bool SCALED> struct HopperAttention {
  using T = typename Spec::T;
  using Tile = AttentionTile<Spec>;
  using Rows = QueryRows<Spec, HEAD, KEYS, SCALED, (HEAD > 64)>;
  using Position = PipelineState<STAGES>;
  template <int COUNT> using TileRing = Pipeline<COUNT, 1, true>;  // these also guard `tiles`

  // With few rows, a block can leave half the multiprocessor for the next kernel to get ready in.
  static constexpr bool IS_DECODE = CONSUMERS == 1, SHARES = IS_DECODE && HEAD <= 128;
  static constexpr bool MOVES_REGISTERS = SHARES || CONSUMERS > 1;
  static constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP, BLOCKS_PER_SM = SHARES ? 2 : 1;
  static constexpr int PRODUCER_REGISTERS = CONSUMERS == 4 ? 32 : 56;
  static constexpr int CONSUMER_REGISTERS = IS_DECODE ? 200 : CONSUMERS == 2 ? 224 : 112;
  static constexpr int K = 0, V = 1;
  static constexpr int ROWS = 64 * CONSUMERS, SLABS = ceil_div(HEAD, 64);
  static constexpr int Q_SLAB = ROWS * SWIZZLE_BYTES, KV_SLAB = KEYS * SWIZZLE_BYTES;
  static constexpr int LOOKAHEAD = 2;  // blocks left to load when the next ticket is drawn

  struct Params {
    TensorMap q, keys_and_values[2];
    AttentionProblem problem;
    AttentionSchedule schedule;
    i64 box;  // the keys in one copy: it divides both KEYS and a page
  };

  struct Shared {
    u8 q[Q_STAGES][SLABS][Q_SLAB], keys_and_values[2][STAGES][SLABS][KV_SLAB];
    u8 out[IS_DECODE ? 16 : Q_SLAB];
    TileRing<Q_STAGES> q_ring;
    Pipeline<STAGES> kv_rings[2];
    TileRing<1> streamers_ring;  // it tells them of the next tile
    // Consumers still read a tile after they release its queries, and the next is written before it has a stage.
    Tile tiles[Q_STAGES + 2];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);
  using TilePosition = PipelineState<Q_STAGES + 2>;

  static DEV int lane() { return threadIdx.x % 32; }

  static DEV void load_queries(const Params& p, Shared& shared, PipelineState<Q_STAGES> at, const Tile& tile) {
    const bool loads = lane() == 0 && tile.tokens;
    const u32 bytes = loads ? SLABS * SWIZZLE_BYTES * u32(p.schedule.tokens * p.schedule.heads) : 0;
    Barrier& full = shared.q_ring.acquire(at, bytes);
    for (int slab = 0; loads && slab < SLABS; ++slab)
      p.q.load(shared_address(shared.q[at.stage][slab]), full,
               {slab * 64, tile.first_head, tile.sequence.queries.start + tile.first_token, tile.sequence.batch()});
  }

  static DEV void schedule(const Params& p, Shared& shared) {
    TileSource<Spec, KEYS> source;
    PipelineState<Q_STAGES> q_at;
    PipelineState<1> told;
    TilePosition at;
    // The first tile is found while the kernel before still runs, and again only if that changed the lengths.
    bool is_rehearsal = IS_DECODE;
    if (!is_rehearsal) wait_for_previous_kernel();
    const u64 rehearsed = is_rehearsal ? source.fingerprint(p.problem) : 0;
    __syncwarp();  // the schedule must not be read before its fingerprint
    for (u32 ticket = blockIdx.x;;) {
      if (ticket == blockIdx.x) source.plan(p.problem, p.schedule);
      Tile& tile = shared.tiles[at.stage];
      const bool found = source.find(p.problem, p.schedule, ticket, tile);
      __syncwarp();
      if (is_rehearsal) {
        wait_for_previous_kernel();
        is_rehearsal = false;
        if (source.fingerprint(p.problem) != rehearsed) continue;
      }
      shared.streamers_ring.full[0].arrive();
      load_queries(p, shared, q_at, tile);
      __syncwarp();
      if (!found) return source.leave(p.schedule);
      at.advance(), q_at.advance(), told.advance();
      shared.streamers_ring.wait_until_empty(told);
      ticket = source.draw_ticket(p.schedule);
    }
  }

  static DEV void stream(const Params& p, Shared& shared, int which) {
    const TensorMap& map = p.keys_and_values[which];
    Pipeline<STAGES>& ring = shared.kv_rings[which];
    const int box = Spec::LAYOUT == PAGED ? int(p.box) : KEYS;
    Position at;
    TilePosition tile_at;
    for (PipelineState<1> told;; told.advance(), tile_at.advance()) {
      shared.streamers_ring.wait_until_full(told);
      const Tile& tile = shared.tiles[tile_at.stage];
      if (tile.tokens == 0) return;
      const Sequence<Spec> sequence = tile.sequence;
      const int head = tile.kv_head, first = tile.first_block, last = tile.last_block;
      __syncwarp();
      if (last < first) shared.streamers_ring.release(0);
      for (int block = last; block >= first; --block, at.advance()) {
        if (block == least(first + LOOKAHEAD - 1, last)) shared.streamers_ring.release(0);
        const int rows = least(sequence.keys.length - block * KEYS, KEYS);
        for (int row = lane() * box; row < rows; row += 32 * box) {  // a box to a lane
          const KeyPlace place = sequence.place_of(p.problem, block * KEYS + row);
          if (row < 32 * box) ring.wait_until_empty(at);
          if (row == 0) ring.full[at.stage].arrive_expecting(ceil_div<u32>(rows, box) * box * SLABS * SWIZZLE_BYTES);
#pragma unroll
          for (int slab = 0; slab < SLABS; ++slab) {
            const u32 target = shared_address(shared.keys_and_values[which][at.stage][slab]) + row * SWIZZLE_BYTES;
            const int4 corner = {slab * 64, head, place.row, place.page};
            if constexpr (IS_DECODE) map.stream(target, ring.full[at.stage], corner);
            else map.load(target, ring.full[at.stage], corner);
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
    PipelineState<Q_STAGES> q_at;
    Position k_at, v_at;
    f32 scores[KEYS / 2];
    u32 weights[KEYS / 4];

    DEV int own_barrier() const { return 1 + CONSUMERS + group; }
    DEV void wait_for_turn() {
      if constexpr (CONSUMERS > 1) sync_threads(1 + group, 2 * WARPGROUP);
    }
    DEV void pass_turn() {
      if constexpr (CONSUMERS > 1) signal_threads(1 + (group + 1) % CONSUMERS, 2 * WARPGROUP);
    }
    DEV void wait_for_keys() { shared.kv_rings[K].wait_until_full(k_at); }

    DEV void start_scores() {
      const wgmma::Descriptor<true> q(shared_address(shared.q[q_at.stage]) + group * 64 * SWIZZLE_BYTES),
          k(shared_address(shared.keys_and_values[K][k_at.stage]));
      wgmma::fence();
#pragma unroll
      for (int step = 0; step < HEAD / 16; ++step)
        wgmma::multiply<T, true, true>(scores, q.at(step % 4, step / 4 * Q_SLAB), k.at(step % 4, step / 4 * KV_SLAB),
                                       step);
      wgmma::commit();
    }

    DEV void finish_scores(bool is_last) {
      wgmma::pin(scores);
      shared.kv_rings[K].release(k_at.stage);
      k_at.advance();
      if (is_last) shared.q_ring.release(q_at.stage);
    }

    DEV void start_values(Rows& rows) {
      const wgmma::Descriptor<false> v(shared_address(shared.keys_and_values[V][v_at.stage]), KV_SLAB);
      shared.kv_rings[V].wait_until_full(v_at);
      wgmma::fence();
#pragma unroll
      for (int step = 0; step < KEYS / 16; ++step)
        wgmma::multiply_fragment<T>(rows.sums, weights + 4 * step, v.at(step));
      wgmma::commit();
    }

    DEV void finish_values(Rows& rows) {
      wgmma::wait<0>();
      wgmma::pin(rows.sums);
      wgmma::pin(weights);
      shared.kv_rings[V].release(v_at.stage);
      v_at.advance();
    }

    // Zeroes rows of V that lie outside the sequence or the window, since a weight of 0 would not hide a NaN there.
    // Each warpgroup clears all of them, so that none waits for another.
    DEV void clear_values(int first_row, int end_row) {
      if (first_row >= end_row) return;
      shared.kv_rings[V].wait_until_full(v_at);
      for (int chunk = first_row * 8 + threadIdx.x % WARPGROUP; chunk < end_row * 8; chunk += WARPGROUP)
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
          reinterpret_cast<uint4*>(shared.keys_and_values[V][v_at.stage][slab])[chunk] = {};
      fence_for_async_reads();
      sync_threads(own_barrier(), WARPGROUP);
    }

    DEV void attend(Rows& rows, int first, int last) {
      wait_for_keys();
      start_scores();
      wgmma::wait<0>();
      finish_scores(last == first);
      rows.weigh(scores, last, rows.tile.is_clear(last * KEYS, KEYS));
      Rows::pack_weights(weights, scores);
      // TMA itself fills in zeros past the end of a dense tensor.
      if (Spec::LAYOUT != DENSE || (Spec::TOP_LEFT && p.problem.q.sizes[1] < p.problem.most_keys))
        clear_values(rows.tile.sequence.keys.length - last * KEYS, KEYS);
      if (last > first) wait_for_keys();
      for (int block = last - 1; block >= first; --block) {
        wait_for_turn();
        start_scores();
        start_values(rows);
        pass_turn();
        const bool is_clear = rows.tile.is_clear(block * KEYS, KEYS);
        wgmma::wait<1>();
        finish_scores(block == first);
        rows.weigh(scores, block, is_clear);
        // The next wait for K stands here because it is a loop: ptxas would otherwise move the wait for
        // the values up above the softmax, and nothing would overlap.
        wgmma::pin(scores);
        if (block > first) wait_for_keys();
        finish_values(rows);
        Rows::pack_weights(weights, scores);
        rows.decay_sums();
      }
      if constexpr (Spec::WINDOWED) clear_values(0, rows.tile.sequence.window_start(p.problem) - first * KEYS);
      start_values(rows);
      finish_values(rows);
    }

    DEV void run() {
      const int first_row = threadIdx.x / 32 * 16 - 64;
      if (group == CONSUMERS - 1) pass_turn();
      for (TilePosition at;; at.advance(), q_at.advance()) {
        shared.q_ring.wait_until_full(q_at);
        const Tile& tile = shared.tiles[at.stage];
        if (tile.tokens == 0) return;
        Rows rows(p.problem, p.schedule, tile, first_row);
        if (tile.last_block >= tile.first_block) attend(rows, tile.first_block, tile.last_block);
        else shared.q_ring.release(q_at.stage);
        rows.template finish<!IS_DECODE>(shared.out + first_row * SWIZZLE_BYTES);
        Rows::Partials::template merge_if_last<SCALED>(p.problem, p.schedule, tile, group, own_barrier());
        __syncwarp();
      }
    }
  };

  static DEV void run(const Params& p) {
    Shared& shared = dynamic_shared<Shared>();
    if (threadIdx.x == 0) {
      p.q.prefetch_descriptor();
      shared.q_ring.init(4 * CONSUMERS);
      shared.streamers_ring.init(2);
      for (int which = 0; which < 2; ++which) {
        p.keys_and_values[which].prefetch_descriptor();
        shared.kv_rings[which].init(4 * CONSUMERS);
      }
      Barrier::publish_inits();
    }
    __syncthreads();
    if (threadIdx.x >= 32) wait_for_previous_kernel();
    const int group = warpgroup_index();
    if (group == 0) {
      if constexpr (MOVES_REGISTERS) give_up_registers<PRODUCER_REGISTERS>();
      const int warp = shuffle(int(threadIdx.x / 32), 0);
      if (warp == 0) schedule(p, shared);
      else if (warp < 3) stream(p, shared, warp - 1);
    } else {
      if constexpr (MOVES_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
      Consumer{p, shared, group - 1}.run();
    }
  }
};
