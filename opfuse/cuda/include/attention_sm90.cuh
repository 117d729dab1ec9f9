// Attention on Hopper: persistent blocks, a producer thread that streams K and V by TMA, and consumer
// warpgroups that each own 64 rows of a tile of queries.
//
// Tensor cores are kept busy twice over. A warpgroup does the softmax of one block of keys while it
// multiplies the block before by V; and the warpgroups take turns at issuing their products.
#pragma once
#include "attention_schedule.cuh"
#include "hopper.cuh"
#include "softmax.cuh"
#include "wgmma.cuh"

// HEAD covers both head sizes; TMA fills the rest with zeros. With SCALED, the scores are worked on
// before the softmax: capped, masked by a tensor, or given a scale that is not positive.
template <class Spec, int HEAD, int KEYS, int STAGES, int CONSUMERS, bool SCALED> struct HopperAttention {
  using T = typename Spec::T;
  using Mask = typename Spec::Mask;
  using Position = RingPosition<STAGES>;

  static constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP, BLOCKS_PER_SM = 1;
  static constexpr int ROWS = 64 * CONSUMERS, SLABS = ceil_div(HEAD, 64);
  static constexpr int Q_SLAB = ROWS * SLAB_ROW_BYTES, KV_SLAB = KEYS * SLAB_ROW_BYTES;

  struct Params {
    TensorMap q, k, v;
    AttentionProblem problem;
    AttentionSchedule schedule;
  };

  struct Shared {
    u8 q[SLABS][Q_SLAB], k[STAGES][SLABS][KV_SLAB], v[STAGES][SLABS][KV_SLAB];
    u8 out[Q_SLAB];
    Ring<1> q_ring;  // it guards `tile` too
    Ring<STAGES> k_ring, v_ring;
    AttentionTile tile;
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  // The blocks of keys that a tile needs. They are taken from the last, where the masked ones are.
  struct KeyBlocks {
    int first, last;              // both are needed; none if last < first
    int first_clear, last_clear;  // every row of the tile sees the keys between these

    DEV KeyBlocks(const Params& p, const AttentionTile& tile) {
      const int last_token = least(tile.first_token + int(p.schedule.tokens), tile.queries.length) - 1;
      const Visible<Spec> top(p.problem, tile.first_token, tile.queries.length, tile.keys.length);
      const Visible<Spec> bottom(p.problem, last_token, tile.queries.length, tile.keys.length);
      first = top.first / KEYS, last = top.first < bottom.last ? (bottom.last - 1) / KEYS : -1;
      first_clear = bottom.first, last_clear = top.last;
    }

    DEV bool is_clear(int block) const {
      return (!Spec::WINDOWED || block * KEYS >= first_clear) && block * KEYS + KEYS <= last_clear;
    }
  };

  // A weight of 0 would not hide a NaN in the next sequence's values, so a packed block must stop at its
  // sequence's end. Its tensor map has two axes along the keys for that: one only KEYS long, which TMA
  // clips at, and one that slides it.
  static DEV void load_block(const TensorMap& map, Ring<STAGES>& ring, Position& at,
                             u8 (&stages)[STAGES][SLABS][KV_SLAB], const AttentionTile& tile, int kv_head, int block) {
    Barrier& full = ring.acquire(at, SLABS * KV_SLAB);
    const int present = least(tile.keys.length - block * KEYS, KEYS);
    const int key = Spec::PACKED ? KEYS - present : block * KEYS;
    const int batch_or_end = Spec::PACKED ? tile.keys.start + block * KEYS + present : tile.batch;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
      map.load(shared_address(stages[at.stage][slab]), full, {slab * 64, key, kv_head, batch_or_end});
    at.advance();
  }

  static DEV void produce(const Params& p, Shared& shared) {
    const TileSource<Spec::PACKED> source{p.problem, p.schedule};
    const int group = int(p.problem.q.sizes[2]) / int(p.problem.k.sizes[2]);
    RingPosition<1> q_at;
    Position k_at, v_at;
    u32 ticket = blockIdx.x;
    for (AttentionTile tile = source.tile(ticket); tile.first_token >= 0; q_at.advance()) {
      const KeyBlocks blocks(p, tile);
      const int kv_head = tile.first_head / group;
      if (blocks.last >= blocks.first) load_block(p.k, shared.k_ring, k_at, shared.k, tile, kv_head, blocks.last);

      shared.q_ring.wait_until_empty(q_at);
      shared.tile = tile;
      Barrier& full = shared.q_ring.full[0];
      full.arrive_expecting(SLABS * SLAB_ROW_BYTES * u32(p.schedule.tokens * p.schedule.heads));
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab)
        p.q.load(shared_address(shared.q[slab]), full,
                 {slab * 64, tile.first_head, tile.queries.start + tile.first_token, tile.batch});

      for (int block = blocks.last; block >= blocks.first; --block) {  // K stays a block ahead of V
        if (block > blocks.first) load_block(p.k, shared.k_ring, k_at, shared.k, tile, kv_head, block - 1);
        load_block(p.v, shared.v_ring, v_at, shared.v, tile, kv_head, block);
      }
      ticket = source.ticket_after(ticket);
      tile = source.tile(ticket);
    }
    shared.q_ring.wait_until_empty(q_at);
    shared.tile.first_token = -1;
    shared.q_ring.full[0].arrive();
  }

  struct Consumer {
    const Params& p;
    Shared& shared;
    const int group;
    Position k_at, v_at;
    AttentionTile tile;
    int first_key[2], last_key[2];  // what this thread's rows see, less its first column
    f32 scores[KEYS / 2], sums[HEAD / 2];
    u32 weights[KEYS / 4];

    DEV int lane() const { return threadIdx.x % 32; }
    DEV int first_row() const { return threadIdx.x / 32 * 16 - 64; }  // of this warp, in the tile

    struct Query {
      int token, head;
      bool exists;
    };

    DEV Query query_at(int row) const {
      const int heads = int(p.schedule.heads), token = int(__fdividef(row + 0.5f, heads));  // exact at these sizes
      const bool exists = token < int(p.schedule.tokens) && tile.first_token + token < tile.queries.length;
      return {tile.first_token + token, tile.first_head + row - token * heads, exists};
    }

    DEV Query own_query(int row) const { return query_at(first_row() + lane() / 4 + 8 * row); }

    template <class Element> DEV Element* address(const Operand<4>& operand, Query query) const {
      const int where[] = {tile.batch, tile.queries.start + query.token, query.head};
      return operand.address<Element>(where);
    }

    DEV void wait_for_turn() { sync_threads(1 + group, 2 * WARPGROUP); }
    DEV void pass_turn() { signal_threads(1 + (group + 1) % CONSUMERS, 2 * WARPGROUP); }

    DEV void start_scores() {
      const wgmma::Descriptor<true> q(shared_address(shared.q) + group * 64 * SLAB_ROW_BYTES),
          k(shared_address(shared.k[k_at.stage]));
      wgmma::fence();
#pragma unroll
      for (int step = 0; step < HEAD / 16; ++step)
        wgmma::multiply<T, true, true>(scores, q.at(step % 4, step / 4 * Q_SLAB), k.at(step % 4, step / 4 * KV_SLAB),
                                       step);
      wgmma::commit();
    }

    DEV void finish_scores(bool is_last) {
      wgmma::pin(scores);
      shared.k_ring.release(k_at.stage);
      k_at.advance();
      if (is_last) shared.q_ring.release(0);
    }

    DEV void start_values() {
      const wgmma::Descriptor<false> v(shared_address(shared.v[v_at.stage]), KV_SLAB);
      shared.v_ring.wait_until_full(v_at);
      wgmma::fence();
#pragma unroll
      for (int step = 0; step < KEYS / 16; ++step) wgmma::multiply_fragment<T>(sums, weights + 4 * step, v.at(step));
      wgmma::commit();
    }

    DEV void finish_values() {
      wgmma::wait<0>();
      wgmma::pin(sums);
      wgmma::pin(weights);
      shared.v_ring.release(v_at.stage);
      v_at.advance();
    }

    DEV void transform_scores(int block) {
      const f32 scale = f32(p.problem.scale), cap = f32(p.problem.softcap);
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i)  // tanh.approx, times a cap of 50, would be too coarse
        scores[i] =
            Spec::CAPPED ? cap - 2.f * cap * approx::sigmoid(scores[i] * (-2.f * scale / cap)) : scores[i] * scale;
      if constexpr (!is_same<Mask, void>) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const Query query = own_query(row);
          const int where[] = {tile.batch, query.head, query.token, block * KEYS + lane() % 4 * 2};
          const Mask* mask = p.problem.mask.template address<Mask>(where);
          const int left = query.exists ? tile.keys.length - where[3] : 0;
#pragma unroll
          for (int i = 0; i < KEYS / 2; ++i)
            if (row_of(i) == row) scores[i] = masked(scores[i], column_of(i) < left ? mask[column_of(i)] : Mask{});
        }
      }
    }

    DEV void weigh(OnlineSoftmax<SCALED>& softmax, const KeyBlocks& blocks, int block) {
      if constexpr (SCALED) transform_scores(block);
      if (!blocks.is_clear(block)) {
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) {
          const bool is_late = column_of(i) >= last_key[row_of(i)] - block * KEYS;
          const bool is_early = Spec::WINDOWED && column_of(i) < first_key[row_of(i)] - block * KEYS;
          if (is_late || is_early) scores[i] = -infinity();
        }
      }
      softmax.absorb(scores);
    }

    DEV void pack_weights() {
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) weights[i] = pack<T>(scores[2 * i], scores[2 * i + 1]);
    }

    DEV void attend(OnlineSoftmax<SCALED>& softmax, const KeyBlocks& blocks) {
      shared.k_ring.wait_until_full(k_at);
      start_scores();
      wgmma::wait<0>();
      finish_scores(blocks.last == blocks.first);
      weigh(softmax, blocks, blocks.last);
      pack_weights();
      if (blocks.last > blocks.first) shared.k_ring.wait_until_full(k_at);
      for (int block = blocks.last - 1; block >= blocks.first; --block) {
        wait_for_turn();
        start_scores();
        start_values();
        pass_turn();
        wgmma::wait<1>();
        finish_scores(block == blocks.first);
        weigh(softmax, blocks, block);
        // The next wait for K stands here because it is a loop: ptxas would otherwise move the wait for
        // the values up above the softmax, and nothing would overlap.
        wgmma::pin(scores);
        if (block > blocks.first) shared.k_ring.wait_until_full(k_at);
        finish_values();
        pack_weights();
#pragma unroll
        for (int i = 0; i < HEAD / 2; ++i) sums[i] *= softmax.decay[row_of(i)];
      }
      start_values();
      finish_values();
    }

    // Through shared memory, so that each row goes out in whole cache lines. TMA cannot do it: it would
    // write on into the next sequence.
    DEV void store(const OnlineSoftmax<SCALED>& softmax) {
      u8* staging = shared.out + first_row() * SLAB_ROW_BYTES;
      const f32 normalizer[] = {softmax.normalizer(0), softmax.normalizer(1)};
      T* targets[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Query query = query_at(first_row() + 4 * i + lane() / 8);
        targets[i] = query.exists ? address<T>(p.problem.out, query) + lane() % 8 * 8 : nullptr;
      }
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
#pragma unroll
        for (int fragment = 0; fragment < least(HEAD, 64) / 16; ++fragment) {
          const f32* values = sums + slab * 32 + fragment * 8;
          u32 pairs[4];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            pairs[i] = pack<T>(values[2 * i] * normalizer[i % 2], values[2 * i + 1] * normalizer[i % 2]);
          store_fragment(shared_address(staging) + fragment_offset(0, fragment), pairs);
        }
        __syncwarp();
        const bool has_features = slab * 64 + lane() % 8 * 8 < int(p.problem.out.sizes[3]);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (targets[i] && has_features)
            *reinterpret_cast<uint4*>(targets[i] + slab * 64) =
                *reinterpret_cast<uint4*>(staging + slab_offset(4 * i + lane() / 8, lane() % 8));
        __syncwarp();
      }
      if (p.problem.lse.data && lane() % 4 == 0) {
#pragma unroll
        for (int row = 0; row < 2; ++row)
          if (const Query query = own_query(row); query.exists)
            *address<f32>(p.problem.lse, query) = softmax.log_sum(row);
      }
    }

    DEV void run() {
      if (group == CONSUMERS - 1) pass_turn();
      for (RingPosition<1> q_at;; q_at.advance()) {
        shared.q_ring.wait_until_full(q_at);
        tile = shared.tile;
        if (tile.first_token < 0) return;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const Visible<Spec> visible(p.problem, own_query(row).token, tile.queries.length, tile.keys.length);
          first_key[row] = visible.first - lane() % 4 * 2, last_key[row] = visible.last - lane() % 4 * 2;
        }
#pragma unroll
        for (int i = 0; i < HEAD / 2; ++i) sums[i] = 0.f;
        OnlineSoftmax<SCALED> softmax(f32(p.problem.scale));
        const KeyBlocks blocks(p, tile);
        __syncwarp();  // every lane has its copy of the tile, before one of them releases it
        if (blocks.last >= blocks.first) attend(softmax, blocks);
        else shared.q_ring.release(0);
        softmax.finish();
        store(softmax);
      }
    }
  };

  static DEV void run(const Params& p) {
    Shared& shared = dynamic_shared<Shared>();
    if (threadIdx.x == 0) {
      p.q.prefetch_descriptor();
      p.k.prefetch_descriptor();
      p.v.prefetch_descriptor();
      shared.q_ring.init(4 * CONSUMERS);
      shared.k_ring.init(4 * CONSUMERS);
      shared.v_ring.init(4 * CONSUMERS);
      Barrier::publish_inits();
    }
    __syncthreads();
    wait_for_previous_kernel();
    const int group = warpgroup_index();
    if (group == 0) {
      give_up_registers<CONSUMERS == 2 ? 40 : 32>();
      if (threadIdx.x == 0) produce(p, shared);
    } else {
      claim_registers<CONSUMERS == 2 ? 232 : 160>();
      Consumer{p, shared, group - 1}.run();
    }
  }
};
