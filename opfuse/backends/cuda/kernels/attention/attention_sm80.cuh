// Attention on mma.sync, for sm_80 and later. Blocks are persistent, and each warp has one or two 16-row fragments of
// the work tile. V loads during QK, and the next K loads during the softmax and PV.
//
// With SLICES over 1, that many warps share a fragment, and each takes a slice of the features. They add up their
// parts of QK through shared memory, all compute the same softmax, and each accumulates its own slice of PV. That fits
// large heads into the registers, and keeps all warps busy when there are few rows.
//
// Threads gather the rows themselves, so any strides work and rope can rotate them in shared memory. Hopper also runs
// this kernel: for f32, for large heads with few rows, and for operands that TMA cannot load.
#pragma once
#include "kernels/attention/attention_rows.cuh"
#include "kernels/attention/warp_products.cuh"

// How rows of Q, K and V are loaded: by cp.async in chunks of 16 bytes, of which the last may be partly padding, or
// one element at a time.
enum RowLoads { WHOLE_CHUNKS, PADDED_CHUNKS, ELEMENTS };

// HEAD is at least the head size of Q and K, and VALUES that of V. PRESCALED and Modes are those of QueryRows.
template <class Spec, int HEAD, int VALUES, int KEYS, int WARPS, int FRAGMENTS, int SLICES, int RESIDENT,
          bool PRESCALED, class Modes, RowLoads LOADS>
struct AmpereAttention {
  using T = typename Spec::T;
  using Tile = AttentionTile<Spec>;
  using Rows = QueryRows<Spec, VALUES, KEYS, PRESCALED, Modes, false, SLICES>;
  using Products = WarpProducts<T, KEYS, FRAGMENTS>;
  using Scores = typename Products::Scores;
  using Angle = Bits<Either<is_half<T>, f32, f64>>;  // an integer that wraps at one revolution
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = RESIDENT;
  static constexpr int FRAGMENT_DISTANCE = WARPS / SLICES, ROWS = 16 * FRAGMENT_DISTANCE * FRAGMENTS;
  static constexpr bool ALIGNED = LOADS != ELEMENTS;
  static constexpr int CHUNK = 16 / sizeof(T), SUBTILE = 8 * CHUNK;  // in features
  static constexpr int K_SUBTILES = ceil_div(HEAD, SUBTILE), V_SUBTILES = ceil_div(VALUES, SUBTILE);
  static_assert(SLICES == 1 || (HEAD % SUBTILE == 0 && Rows::FEATURES % SUBTILE == 0));
  static_assert(FRAGMENTS == 1 || (SLICES == 1 && !Modes::ANY_STAGED));

  struct Params {
#include "kernels/attention/ampere.py:AmpereAttentionParams"
  };

  template <int COUNT> using Subtile = u8[COUNT * SWIZZLE_BYTES];  // a swizzled tile of COUNT rows

  struct Shared {
    Subtile<ROWS> q[K_SUBTILES];  // reused to stage the output
    Subtile<KEYS> kv[2][greatest(K_SUBTILES, V_SUBTILES)];
    float4 partial_scores[SLICES > 1 ? THREADS * KEYS / 8 : 1];
    u8 staging[WARPS][greatest(Rows::Block::STAGING_BYTES, 16)];
    Angle frequencies[Spec::ROPE ? HEAD / 2 : 2];  // rope's angle per position
    Tile tiles[2];                                 // double-buffered: the current work tile and the next
    TileScheduler<Spec, KEYS> schedulers[Spec::SKIPS ? 32 : 1];  // under a mask, each lane's differs
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  static DEV u32 warp() { return threadIdx.x / 32; }

  // Whether V is the first features of K, as in latent attention. Each key is then loaded once, and the two buffers
  // take turns. Only the call's addresses can tell, since k and v may be separate arguments.
  static DEV bool values_are_keys(const Params& p) {
    if constexpr (SLICES == 1 || Spec::ROPE) return false;
    const Operand<4>&k = p.problem.k, &v = p.problem.v;
    bool is_same_view = k.data == v.data && v.sizes[3] <= k.sizes[3];
#pragma unroll
    for (int axis = 0; axis < 4; ++axis) is_same_view &= k.strides[axis] == v.strides[axis];
    return is_same_view;
  }

  // Starts loading rows into shared memory. `source_of` returns each row's address, or null for zeros unless FULL.
  template <int COUNT, int SUBTILES, bool FULL = false, class Source>
  static DEV void gather(Subtile<COUNT>* subtiles, const Operand<4>& operand, Source source_of) {
    const u32 thread = thread_index_anew();
    const int chunk = thread % 8, features = int(operand.sizes[3]);
#pragma unroll(FULL || (ALIGNED && Spec::LAYOUT == PAGED) ? ceil_div(COUNT, THREADS / 8) : 1)
    for (int down = 0; down < COUNT; down += THREADS / 8) {
      if (COUNT % (THREADS / 8) && down + thread / 8 >= COUNT) break;
      const T* source = source_of(down + thread / 8);
#pragma unroll(ALIGNED || SUBTILES <= 4 ? SUBTILES : 1)
      for (int sub = 0; sub < SUBTILES; ++sub) {
        u8* target = subtiles[sub] + down * SWIZZLE_BYTES + swizzled_offset(thread / 8, chunk);
        const int first = sub * SUBTILE + chunk * CHUNK;
        if constexpr (LOADS == WHOLE_CHUNKS) {
          copy_async_or_zeros(shared_address(target), source + first, (FULL || source) && first < features);
        } else if constexpr (LOADS == PADDED_CHUNKS) {
          const int count = source ? least(greatest(features - first, 0), CHUNK) : 0;
          copy_async(shared_address(target), count ? source + first : operand.data, count * sizeof(T));
        } else {
          Vector<T, CHUNK> values;
#pragma unroll
          for (int i = 0; i < CHUNK; ++i)
            values.at[i] = source && first + i < features ? source[(first + i) * operand.strides[3]] : T{};
          *reinterpret_cast<Vector<T, CHUNK>*>(target) = values;
        }
      }
    }
    commit_copies();
  }

  // Rows outside the sequence or the window become zeros. NOT_LAST skips that check, for blocks of K before the last:
  // they cannot be short, and the mask replaces the scores of keys outside the window.
  template <int SUBTILES, bool NOT_LAST = false>
  static DEV void gather_keys(const Params& p, const Tile& tile, Subtile<KEYS>* subtiles, const Operand<4>& operand,
                              int block) {
    const Sequence<Spec> sequence = tile.sequence;
    const int head = tile.kv_head;
    const bool is_in_window = !Spec::WINDOWED || block * KEYS >= sequence.window_start(p.problem);
    const bool is_full = NOT_LAST || (is_in_window && block * KEYS + KEYS <= sequence.keys.length);
    if (Spec::LAYOUT != PAGED && ALIGNED && is_full) {
      constexpr int STEP = THREADS / 8;
      const int key = sequence.keys.start + block * KEYS + int(thread_index_anew() / 8) - STEP;
      const T* row = operand.address<T>({sequence.batch(), key, head});
      return gather<KEYS, SUBTILES, true>(subtiles, operand,
                                          [&](int) { return forget(row += STEP * operand.strides[1]), row; });
    }
    gather<KEYS, SUBTILES>(subtiles, operand,
                           [&](int row) { return sequence.key_row(p.problem, operand, block * KEYS + row, head); });
  }

  template <int PENDING = 0> static DEV void wait_for_gathers() {
    wait_for_copies<PENDING>();
    __syncthreads();
  }

  // Rotates rows in shared memory. The angle wraps as an integer, so a large position costs no accuracy.
  template <int COUNT, class Position>
  static DEV void apply_rope(const Params& p, const Shared& shared, Subtile<COUNT>* subtiles, Position position_of) {
    constexpr int ROW_THREADS = THREADS / COUNT;
    const int row = threadIdx.x % COUNT, pairs = threadIdx.x < ROW_THREADS * COUNT ? int(p.problem.q.sizes[3]) / 2 : 0;
    const Angle position = position_of(row);
    auto at = [&](int feature) -> T& {
      u8* chunk = subtiles[feature / SUBTILE] + swizzled_offset(row, feature % SUBTILE / CHUNK);
      return reinterpret_cast<T*>(chunk)[feature % CHUNK];
    };
    for (int pair = threadIdx.x / COUNT; pair < pairs; pair += ROW_THREADS) {
      const f32 angle = int(position * shared.frequencies[pair] >> 8 * (sizeof(Angle) - 4));  // 2^31 is pi
      f32 sine, cosine;
      if constexpr (is_half<T>) __sincosf(angle * (3.141592654f * 0x1p-31f), &sine, &cosine);
      else sincospif(angle * 0x1p-31f, &sine, &cosine);
      const f32 x = widen(at(pair)), y = widen(at(pair + pairs));
      at(pair) = narrow<T>(x * cosine - y * sine), at(pair + pairs) = narrow<T>(y * cosine + x * sine);
    }
    __syncthreads();
  }

  // Computes the scores, or with SLICES the warp's part of them, for which it takes every SLICESth subtile.
  static DEV void multiply_qk(const Shared& shared, const Subtile<KEYS>* k, Scores& scores) {
    auto add_subtile = [&](int sub, auto steps) {
      const u32 q = shared_address(shared.q[sub]) + warp() / SLICES * 16 * SWIZZLE_BYTES;
      Products::template multiply_qk<steps>(scores, q, FRAGMENT_DISTANCE, shared_address(k[sub]));
    };
    constexpr int WHOLE = HEAD / SUBTILE, STEPS_LEFT = HEAD % SUBTILE / (2 * CHUNK);
#pragma unroll(is_half<T> ? K_SUBTILES : 1)
    for (int first = 0; first < WHOLE; first += SLICES)
      if (const int sub = first + warp() % SLICES; first + SLICES <= WHOLE || sub < WHOLE)
        add_subtile(sub, Constant<4>{});
    if constexpr (STEPS_LEFT > 0) add_subtile(WHOLE, Constant<STEPS_LEFT>{});
  }

  static DEV float4& partial_scores(Shared& shared, int warp, int i) {
    return shared.partial_scores[(warp * KEYS / 8 + i / 4) * 32 + threadIdx.x % 32];
  }

  static DEV void publish_scores(Shared& shared, const f32 (&scores)[KEYS / 2]) {
#pragma unroll
    for (int i = 0; i < KEYS / 2; i += 4)
      partial_scores(shared, warp(), i) = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
  }

  // All slices add in the same order, so they get the same bits.
  static DEV void add_up_scores(Shared& shared, f32 (&scores)[KEYS / 2]) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice)
#pragma unroll
      for (int i = 0; i < KEYS / 2; i += 4) {
        const float4 part = partial_scores(shared, warp() / SLICES * SLICES + slice, i);
        const f32 values[] = {part.x, part.y, part.z, part.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) scores[i + j] = slice ? scores[i + j] + values[j] : values[j];
      }
  }

  static DEV void start_gathers(const Params& p, Shared& shared, const Tile& tile) {
    gather<ROWS, K_SUBTILES>(shared.q, p.problem.q, [&](int row) {
      const TileRow query = tile.row(p.schedule, row);
      return query.exists ? tile.sequence.template query_row<T>(p.problem.q, query.token, query.head) : nullptr;
    });
    gather_keys<K_SUBTILES>(p, tile, shared.kv[0], p.problem.k, tile.block_at(tile.last_step));
  }

  static DEV void mainloop(const Params& p, Shared& shared, const Tile& tile, Rows (&rows)[FRAGMENTS]) {
    rows[0].prefetch_inputs(tile.last_step, shared.staging[warp()]);
    if constexpr (Spec::ROPE) {
      wait_for_gathers();
      apply_rope<ROWS>(p, shared, shared.q, [&](int row) {
        return tile.sequence.query_position(p.problem, tile.row(p.schedule, row).token);
      });
    }
    const bool loads_once = values_are_keys(p);
#pragma unroll 1
    for (int step = tile.last_step, k = 0; step >= tile.first_step; --step, k ^= loads_once) {
      const int block = tile.block_at(step);
      if (loads_once && step > tile.first_step) {
        __syncthreads();  // the other buffer is free
        gather_keys<K_SUBTILES>(p, tile, shared.kv[k ^ 1], p.problem.k, tile.block_at(step - 1));
        wait_for_gathers<1>();
      } else {
        wait_for_gathers();
      }
      if (!loads_once) gather_keys<V_SUBTILES>(p, tile, shared.kv[1], p.problem.v, block);
      if constexpr (Spec::ROPE)
        apply_rope<KEYS>(p, shared, shared.kv[k], [&](int row) {
          return tile.sequence.key_position(p.problem, least(block * KEYS + row, tile.sequence.keys.length - 1));
        });
      Scores scores = {};
      multiply_qk(shared, shared.kv[k], scores);
      if constexpr (SLICES > 1) publish_scores(shared, scores[0]);
      if (!loads_once) wait_for_copies<0>();
      __syncthreads();
      if (!loads_once && step > tile.first_step)
        gather_keys<K_SUBTILES, true>(p, tile, shared.kv[0], p.problem.k, tile.block_at(step - 1));
      if constexpr (SLICES > 1) add_up_scores(shared, scores[0]);
      Products products;
#pragma unroll
      for (int f = 0; f < FRAGMENTS; ++f) {
        rows[f].softmax_step(scores[f], rows[f].masks_of(step), shared.staging[warp()]);
        products.set_probs(f, scores[f]);
      }
      if (step < tile.last_step) {
#pragma unroll
        for (int f = 0; f < FRAGMENTS; ++f) rows[f].rescale_acc();
      }
      products.multiply_pv(rows, shared.kv[loads_once ? k : 1][warp() % SLICES * Rows::FEATURES / SUBTILE]);
    }
  }

  static DEV void run_tile(const Params& p, Shared& shared, const Tile& tile, Rows (&&rows)[FRAGMENTS]) {
    if (tile.last_step >= tile.first_step) mainloop(p, shared, tile, rows);
    constexpr bool THROUGH_SHARED = is_half<T> && SLICES == 1;
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f) {
      rows[f].template prepare_to_finish<THROUGH_SHARED>();
      rows[f].template finish<THROUGH_SHARED>(shared.q[0] + rows[f].first_row * SWIZZLE_BYTES);
    }
#pragma unroll 1
    for (int part = 0; part < ceil_div(ROWS, 64); ++part)
      Rows::Partials::template merge_if_last<PRESCALED, THREADS>(p.problem, p.schedule, tile, part, 1);
  }

  // Finds the next work tile, on the first warp. The scheduler lives in shared memory, to save the main loop registers.
  static DEV void find_tile(const Params& p, Shared& shared, Tile& tile, bool is_first) {
    TileScheduler<Spec, KEYS> scheduler, &kept = shared.schedulers[Spec::SKIPS ? threadIdx.x : 0];
    if (is_first) scheduler.plan(p.problem, p.schedule);
    else scheduler = kept;
    bool found;
    do {
      const u32 work_index = is_first ? blockIdx.x : scheduler.next_work_index(p.schedule);
      found = scheduler.find(p.problem, p.schedule, work_index, tile), is_first = false;
    } while (found && tile.is_spare());
    if (!found) scheduler.retire(p.schedule);
    __syncwarp();
    if (Spec::SKIPS || threadIdx.x == 0) kept = scheduler;
  }

  static DEV void run(const Params& p) {
    Shared& shared = dynamic_shared<Shared>();
    for (int pair = threadIdx.x; Spec::ROPE && pair < HEAD / 2; pair += THREADS) {
      const f64 turns = rope_frequency(p.problem, pair);
      shared.frequencies[pair] = Angle(llrint((turns - rint(turns)) * (is_half<T> ? 0x1p32 : 0x1p64)));
    }
    wait_for_previous_kernel();
    for (int buffer = -1;; buffer = (buffer + 1) % 2) {  // finds the next tile while this one loads
      const Tile& tile = shared.tiles[buffer & 1];
      if (buffer >= 0 && tile.tokens == 0) return;
      if (buffer >= 0 && tile.last_step >= tile.first_step) start_gathers(p, shared, tile);
      if (threadIdx.x < 32) find_tile(p, shared, shared.tiles[~buffer & 1], buffer < 0);
      auto rows = [&](int f) {
        return Rows(p.problem, p.schedule, tile, 16 * (f * FRAGMENT_DISTANCE + thread_index_anew() / 32 / SLICES));
      };
      if (buffer >= 0) {
        if constexpr (FRAGMENTS == 1) run_tile(p, shared, tile, {rows(0)});
        else run_tile(p, shared, tile, {rows(0), rows(1)});
      }
      __syncthreads();
    }
  }
};
