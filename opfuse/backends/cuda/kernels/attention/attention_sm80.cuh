// Attention on mma.sync, for sm_80 and later. Blocks are persistent and have four warps, each with one or two 16-row
// fragments of the work tile. V loads during QK, and the next K loads during the softmax and PV.
//
// Threads gather the rows themselves, so any strides work and rope can rotate them in shared memory. Hopper also runs
// this kernel, for operands that TMA cannot load.
#pragma once
#include "device/ampere.cuh"
#include "kernels/attention/attention_rows.cuh"

template <class Spec, int HEAD, int KEYS, int FRAGMENTS, int RESIDENT, bool PRESCALED, bool ALIGNED>
struct AmpereAttention {
  using T = typename Spec::T;
  using Tile = AttentionTile<Spec>;
  using Rows = QueryRows<Spec, HEAD, KEYS, PRESCALED>;
  static constexpr int THREADS = 128, BLOCKS_PER_SM = RESIDENT, ROWS = 64 * FRAGMENTS, SUBTILES = ceil_div(HEAD, 64);

  struct Params {
#include "kernels/attention/family.py:AmpereAttentionParams"
  };

  // COUNT rows, as swizzled tiles of 64 features each.
  template <int COUNT> using Subtiles = u8[SUBTILES][COUNT * SWIZZLE_BYTES];

  struct Shared {
    Subtiles<ROWS> q;  // reused to stage the output
    Subtiles<KEYS> k, v;
    Tile tiles[2];  // double-buffered: the current work tile and the next
    TileScheduler<Spec, KEYS> scheduler;
    u32 frequencies[HEAD / 2];  // rope's angle per position, where 2^32 is one revolution
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  // Starts loading rows into shared memory. `source_of` returns each row's address, or null for zeros unless FULL.
  template <int COUNT, bool FULL = false, class Source>
  static DEV void gather(Subtiles<COUNT>& subtiles, const Operand<4>& operand, Source source_of) {
    const u32 thread = thread_index_anew();
    const int chunk = thread % 8, features = int(operand.sizes[3]);
#pragma unroll(FULL || (ALIGNED && Spec::LAYOUT == PAGED) ? COUNT / 16 : 1)
    for (int down = 0; down < COUNT; down += 16) {
      const T* source = source_of(down + thread / 8);
#pragma unroll
      for (int sub = 0; sub < SUBTILES; ++sub) {
        u8* target = subtiles[sub] + down * SWIZZLE_BYTES + swizzled_offset(thread / 8, chunk);
        const int first = sub * 64 + chunk * 8;
        if constexpr (ALIGNED) {
          copy_async_or_zeros(shared_address(target), source + first, (FULL || source) && first < features);
        } else {
          Vector<T, 8> values;
#pragma unroll
          for (int i = 0; i < 8; ++i)
            values.at[i] = source && first + i < features ? source[(first + i) * operand.strides[3]] : T{};
          *reinterpret_cast<Vector<T, 8>*>(target) = values;
        }
      }
    }
    commit_copies();
  }

  // Rows outside the sequence or the window become zeros. NOT_LAST skips that check, for blocks of K before the last:
  // they cannot be short, and the mask replaces the scores of keys outside the window.
  template <bool NOT_LAST = false>
  static DEV void gather_keys(const Params& p, const Tile& tile, Subtiles<KEYS>& subtiles, const Operand<4>& operand,
                              int block) {
    const Sequence<Spec> sequence = tile.sequence;
    const int head = tile.kv_head;
    const bool is_in_window = !Spec::WINDOWED || block * KEYS >= sequence.window_start(p.problem);
    const bool is_full = NOT_LAST || (is_in_window && block * KEYS + KEYS <= sequence.keys.length);
    if (Spec::LAYOUT != PAGED && ALIGNED && is_full) {
      const int key = sequence.keys.start + block * KEYS + int(thread_index_anew() / 8) - 16;
      const T* row = operand.address<T>({sequence.batch(), key, head});
      return gather<KEYS, true>(subtiles, operand, [&](int) { return forget(row += 16 * operand.strides[1]), row; });
    }
    gather<KEYS>(subtiles, operand,
                 [&](int row) { return sequence.key_row(p.problem, operand, block * KEYS + row, head); });
  }

  static DEV void wait_for_gathers() {
    wait_for_copies<0>();
    __syncthreads();
  }

  // Rotates rows in shared memory. The angle wraps as an integer, so a large position costs no accuracy.
  template <int COUNT, class Position>
  static DEV void apply_rope(const Params& p, const Shared& shared, Subtiles<COUNT>& subtiles, Position position_of) {
    constexpr int ROW_THREADS = THREADS / COUNT;
    const int row = threadIdx.x % COUNT, pairs = threadIdx.x < ROW_THREADS * COUNT ? int(p.problem.q.sizes[3]) / 2 : 0;
    const u32 position = position_of(row);
    auto at = [&](int feature) -> T& {
      return reinterpret_cast<T*>(subtiles[feature / 64] + swizzled_offset(row, feature % 64 / 8))[feature % 8];
    };
    for (int pair = threadIdx.x / COUNT; pair < pairs; pair += ROW_THREADS) {
      const f32 angle = int(position * shared.frequencies[pair]) * (6.283185307f / 4294967296.f);
      const f32 sine = __sinf(angle), cosine = __cosf(angle), x = widen(at(pair)), y = widen(at(pair + pairs));
      at(pair) = narrow<T>(x * cosine - y * sine), at(pair + pairs) = narrow<T>(y * cosine + x * sine);
    }
    __syncthreads();
  }

  static DEV void multiply_qk(const Shared& shared, f32 (&scores)[FRAGMENTS][KEYS / 2]) {
#pragma unroll
    for (int step = 0; step < HEAD / 16; ++step) {
      u32 q[FRAGMENTS][4], k[4];
#pragma unroll
      for (int f = 0; f < FRAGMENTS; ++f)
        load_operand<T, true, false>(q[f], shared_address(shared.q[step / 4]), 4 * f + threadIdx.x / 32, step % 4);
#pragma unroll
      for (int keys = 0; keys < KEYS / 16; ++keys) {
        load_operand<T, true, true>(k, shared_address(shared.k[step / 4]), keys, step % 4);
#pragma unroll
        for (int f = 0; f < FRAGMENTS; ++f) multiply_fragments<T>(scores[f] + 8 * keys, q[f], k);
      }
    }
  }

  static DEV void multiply_pv(const Shared& shared, Rows (&rows)[FRAGMENTS], const u32 (&probs)[FRAGMENTS][KEYS / 4]) {
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
#pragma unroll
      for (int features = 0; features < HEAD / 16; ++features) {
        u32 v[4];
        load_operand<T, false, true>(v, shared_address(shared.v[features / 4]), features % 4, step);
#pragma unroll
        for (int f = 0; f < FRAGMENTS; ++f) multiply_fragments<T>(rows[f].acc + 8 * features, probs[f] + 4 * step, v);
      }
  }

  static DEV void start_gathers(const Params& p, Shared& shared, const Tile& tile) {
    gather<ROWS>(shared.q, p.problem.q, [&](int row) {
      const TileRow query = tile.row(p.schedule, row);
      return query.exists ? tile.sequence.template query_row<T>(p.problem.q, query.token, query.head) : nullptr;
    });
    gather_keys(p, tile, shared.k, p.problem.k, tile.last_block);
  }

  static DEV void mainloop(const Params& p, Shared& shared, const Tile& tile, Rows (&rows)[FRAGMENTS]) {
    if constexpr (Spec::ROPE) {
      wait_for_gathers();
      apply_rope<ROWS>(p, shared, shared.q, [&](int row) {
        return tile.sequence.query_position(p.problem, tile.row(p.schedule, row).token);
      });
    }
#pragma unroll 1
    for (int block = tile.last_block; block >= tile.first_block; --block) {
      wait_for_gathers();
      gather_keys(p, tile, shared.v, p.problem.v, block);
      if constexpr (Spec::ROPE)
        apply_rope<KEYS>(p, shared, shared.k, [&](int row) {
          return tile.sequence.key_position(p.problem, least(block * KEYS + row, tile.sequence.keys.length - 1));
        });
      f32 scores[FRAGMENTS][KEYS / 2] = {};
      multiply_qk(shared, scores);
      wait_for_gathers();
      if (block > tile.first_block) gather_keys<true>(p, tile, shared.k, p.problem.k, block - 1);
      u32 probs[FRAGMENTS][KEYS / 4];
#pragma unroll
      for (int f = 0; f < FRAGMENTS; ++f) {
        rows[f].softmax_step(scores[f], block, tile.is_unmasked(block * KEYS, KEYS));
        Rows::pack_probs(probs[f], scores[f]);
      }
      if (block < tile.last_block) {
#pragma unroll
        for (int f = 0; f < FRAGMENTS; ++f) rows[f].rescale_acc();
      }
      multiply_pv(shared, rows, probs);
    }
  }

  static DEV void run_tile(const Params& p, Shared& shared, const Tile& tile, Rows (&&rows)[FRAGMENTS]) {
    if (tile.last_block >= tile.first_block) mainloop(p, shared, tile, rows);
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f) rows[f].template finish<true>(shared.q[0] + rows[f].first_row * SWIZZLE_BYTES);
#pragma unroll 1
    for (int f = 0; f < FRAGMENTS; ++f)
      Rows::Partials::template merge_if_last<PRESCALED>(p.problem, p.schedule, tile, f, 1);
  }

  // Finds the next work tile, on the first warp. The scheduler lives in shared memory, to save the main loop registers.
  static DEV void find_tile(const Params& p, Shared& shared, Tile& tile, bool is_first) {
    TileScheduler<Spec, KEYS> scheduler;
    if (is_first) scheduler.plan(p.problem, p.schedule);
    else scheduler = shared.scheduler;
    const u32 work_index = is_first ? blockIdx.x : scheduler.next_work_index(p.schedule);
    if (!scheduler.find(p.problem, p.schedule, work_index, tile)) scheduler.retire(p.schedule);
    __syncwarp();
    if (threadIdx.x == 0) shared.scheduler = scheduler;
  }

  static DEV void run(const Params& p) {
    Shared& shared = dynamic_shared<Shared>();
    if (Spec::ROPE && threadIdx.x < HEAD / 2)
      shared.frequencies[threadIdx.x] = u32(llrint(rope_frequency(p.problem, threadIdx.x) * 4294967296.0));
    wait_for_previous_kernel();
    for (int buffer = -1;; buffer = (buffer + 1) % 2) {  // finds the next tile while this one loads
      const Tile& tile = shared.tiles[buffer & 1];
      if (buffer >= 0 && tile.tokens == 0) return;
      if (buffer >= 0 && tile.last_block >= tile.first_block) start_gathers(p, shared, tile);
      if (threadIdx.x < 32) find_tile(p, shared, shared.tiles[~buffer & 1], buffer < 0);
      auto rows = [&](int f) { return Rows(p.problem, p.schedule, tile, 64 * f + thread_index_anew() / 32 * 16); };
      if (buffer >= 0) {
        if constexpr (FRAGMENTS == 1) run_tile(p, shared, tile, {rows(0)});
        else run_tile(p, shared, tile, {rows(0), rows(1)});
      }
      __syncthreads();
    }
  }
};
