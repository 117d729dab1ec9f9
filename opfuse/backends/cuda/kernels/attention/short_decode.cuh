// Attention for a few queries over a bounded number of keys, where latency is all that counts.
//
// A cluster takes one KV head of one sequence. Its warps take *chunks* of 16 keys in turn, so any range of keys is
// spread evenly with no scheduler. Each warp streams its own chunks, and the results merge through shared memory.
#pragma once
#include "device/ampere.cuh"
#include "device/hopper.cuh"
#include "kernels/attention/attention.cuh"
#include "kernels/attention/block_mask.cuh"

// Transposes an 8 x 8 matrix of 16-bit elements, of which each lane holds a pair.
DEV u32 transposed(u32 pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// The online softmax of one row over some keys, with two of its features.
struct alignas(16) PartialRow {
  f32 max, sum, values[2];

  // Returns exp(score - max). A row with no key so far has only scores of -inf, which weigh 0.
  static DEV f32 weight(f32 score, f32 max) {
    return approx::exp2((score - (max == -infinity() ? 0 : max)) * 1.4426950408889634f);
  }

  template <int COUNT, class At> static DEV PartialRow merged(At at) {
    PartialRow all = {-infinity()};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) all.max = fmaxf(all.max, at(i).max);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const PartialRow part = at(i);
      const f32 scale = weight(part.max, all.max);
      all.sum += scale * part.sum, all.values[0] += scale * part.values[0], all.values[1] += scale * part.values[1];
    }
    return all;
  }
};

// A tile has ROWS rows, 8 or 16: consecutive queries times the GROUP of heads that share a KV head. Both
// products are transposed, so that the rows lie along mma's short side.
template <class Spec, int FEATURES, int VALUES, int GROUP, int ROWS, int WARPS, int STAGES, int SPLITS>
struct ShortDecode {
  using T = typename Spec::T;
  using Problem = AttentionProblem<Spec>;
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = 2;
  static constexpr int CHUNK = 16, HALVES = ROWS / 8, TOKENS = ROWS / GROUP, PREFETCHED_CHUNKS = 8;
  static constexpr int K_STEPS = ceil_div(FEATURES, 16), V_STEPS = ceil_div(VALUES, 16);
  static constexpr int K_PITCH = 32 * K_STEPS + 16, V_PITCH = 32 * V_STEPS + 16;  // padded, for ldmatrix's banks
  static constexpr int PAIRS = VALUES / 2, OWN_PAIRS = ceil_div(TOKENS * GROUP * PAIRS, SPLITS);

  struct Params {
#include "kernels/attention/short_decode.py:ShortDecodeParams"
  };

  union alignas(16) WarpStorage {
    u8 stages[STAGES][CHUNK * (K_PITCH + V_PITCH)];
    struct {
      Vector<f32, 2> values[ROWS][8 * V_STEPS + 2], max_and_sum[ROWS];
    } result;
  };
  struct SharedStorage {
    WarpStorage warps[WARPS];
    PartialRow received[SPLITS][SPLITS > 1 ? OWN_PAIRS : 1];
    Barrier arrived;
  };
  static constexpr int SHARED_BYTES = sizeof(SharedStorage);

  const Problem& p;
  SharedStorage& shared = dynamic_shared<SharedStorage>();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, split = blockIdx.x % SPLITS;
  const int kv_head = blockIdx.x / SPLITS % u32(p.k.sizes[2]), index = blockIdx.x / SPLITS / u32(p.k.sizes[2]);
  int first_query = 0;

  Sequence<Spec> sequence;
  const T *k_rows, *v_rows;  // where the warp's chunk number `lane` starts, or null if it reads as zeros
  u32 seen, partly_hidden;   // a bit for each of the warp's chunks
  u32 q[HALVES][2 * K_STEPS];
  f32 max[2 * HALVES], sum[2 * HALVES], values[HALVES][V_STEPS][4];

  DEV int own_row(int i) const { return i / 2 * 8 + lane % 4 * 2 + i % 2; }
  DEV int first_key(int chunk) const { return CHUNK * ((chunk * WARPS + warp) * SPLITS + split); }
  DEV int rows() const { return least(sequence.queries.length - first_query, TOKENS) * GROUP; }
  DEV int query_of(int row) const { return first_query + row / GROUP; }
  DEV int head_of(int row) const { return kv_head * GROUP + row % GROUP; }

  // Finds the sequence, and which of the warp's chunks its queries see. No load here has to wait for another.
  DEV void survey() {
    const int key = first_key(lane);
    sequence = Sequence<Spec>::at(p, index);
    const KeyPlace place = sequence.place_of(p, least(key, int(p.max_keys) - 1));
    const bool is_stored = u32(place.page) < p.k.sizes[0];
    k_rows = is_stored ? p.k.template address<T>({place.page, place.row, kv_head}) : nullptr;
    v_rows = p.v.template address<T>({place.page, place.row, kv_head});

    const int last_query = query_of(rows() - 1), last_key = least(key + CHUNK, sequence.keys.length) - 1;
    u32 kind = rows() > 0 && key < sequence.end_key(last_query) && last_key >= sequence.first_key(p, first_query);
    if (Spec::MASK && !Spec::SKIPS) kind *= MAY_SEE | MAY_HIDE;
    if (Spec::SKIPS && kind) {
      const int origin = sequence.query_origin();
      kind = classify<Spec>(p, {index, head_of(0), head_of(GROUP - 1), origin + first_query, origin + last_query}, key,
                            last_key);
    }
    seen = __ballot_sync(ALL_LANES, kind & MAY_SEE), partly_hidden = __ballot_sync(ALL_LANES, kind & MAY_HIDE);
  }

  // Calls step(offset in a stage, address, whether it exists) for each of this lane's 16 bytes of a chunk.
  template <class Step> DEV void each_piece(int chunk, Step step) const {
    const auto from_lane = [&](const T* own) { return reinterpret_cast<const T*>(shuffle(u64(own), chunk)); };
    const T *k = from_lane(k_rows), *v = from_lane(v_rows);
    const int begin = sequence.window_start(p) - first_key(chunk),
              end = k ? sequence.keys.length - first_key(chunk) : 0;
    const auto each_of = [&](auto width, const T* source, i64 stride, int start, int pitch) {
      constexpr int PIECES = 2 * ceil_div<int>(width, 16);
      const u32 own = thread_index_anew() % 32;
#pragma unroll
      for (int i = 0; i < PIECES / 2; ++i) {
        constexpr bool IS_EVEN = 32 % PIECES == 0;  // then a lane's pieces lie one below another
        const int rows = IS_EVEN ? 32 / PIECES * i : 0, piece = IS_EVEN ? own : 32 * i + own;
        const int row = rows + piece / PIECES, feature = piece % PIECES * 8;
        const bool exists = (!Spec::WINDOWED || row >= begin) && row < end && (width % 16 == 0 || feature < width);
        step(start + row * pitch + 2 * feature, source + piece / PIECES * stride + feature + rows * stride, exists);
      }
    };
    each_of(Constant<FEATURES>{}, k, p.k.strides[1], 0, K_PITCH);
    each_of(Constant<VALUES>{}, v, p.v.strides[1], CHUNK * K_PITCH, V_PITCH);
  }

  static DEV int take_next(u32& chunks) {
    const int chunk = __ffs(chunks) - 1;
    chunks &= chunks - 1;
    return chunk;
  }

  DEV void prefetch() const {
    u32 chunks = seen;
#pragma unroll 1
    for (int i = 0; i < PREFETCHED_CHUNKS && chunks; ++i)
      each_piece(take_next(chunks), [&](u32, const T* source, bool exists) {
        if (exists && lane % 2 == 0) prefetch_to_l2(source);
      });
  }

  DEV u32 stage_address(int stage) const { return shared_address(shared.warps[warp].stages[stage]); }

  DEV void load_next(u32& chunks, int stage) const {
    if (chunks)
      each_piece(take_next(chunks), [&](u32 offset, const T* source, bool exists) {
        copy_async_or_zeros(stage_address(stage) + offset, source, exists);
      });
    commit_copies();
  }

  // Rows past the tile's end repeat its last, and are never stored.
  DEV int clamped(int row) const { return least(row, rows() - 1); }

  DEV void load_queries() {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const int row = clamped(8 * half + lane / 4);
      const u32* pairs = reinterpret_cast<u32*>(sequence.template query_row<T>(p.q, query_of(row), head_of(row)));
#pragma unroll
      for (int i = 0; i < 2 * K_STEPS; ++i) q[half][i] = 8 * i < FEATURES && seen ? pairs[4 * i + lane % 4] : 0;
    }
  }

  DEV f32 score_of(f32 product, int row, int key, bool is_masked) const {
    const int query = query_of(row);
    ScorePoint<Spec> at(p,
                        {index, head_of(row), sequence.query_origin() + query, least(key, sequence.keys.length - 1)});
    bool is_seen = key >= sequence.first_key(p, query) && key < sequence.end_key(query);
    if (Spec::MASK && is_masked) is_seen &= Spec::mask(at);
    const f32 score = Spec::score(at, scaled_and_capped<Spec>(p, product));
    return is_seen ? score : -infinity();
  }

  // Combines a value over the 8 lanes that hold the same rows.
  template <class Combine> static DEV f32 across_keys(f32 x, Combine combine) {
#pragma unroll
    for (int mask = 4; mask < 32; mask *= 2) x = combine(x, shuffle_xor(x, mask));
    return x;
  }

  DEV void attend(int chunk, u32 stage) {
    f32 scores[HALVES][4] = {};
#pragma unroll
    for (int step = 0; step < K_STEPS; ++step) {
      u32 keys[4];
      load_fragment(keys, stage + lane % 16 * K_PITCH + 32 * step + lane / 16 * 16);
#pragma unroll
      for (int half = 0; half < HALVES; ++half) mma<T>(scores[half], keys, q[half] + 2 * step);
    }
    u32 weights[HALVES][2];
#pragma unroll
    for (int i = 0; i < 2 * HALVES; ++i) {
      f32 &low = scores[i / 2][i % 2], &high = scores[i / 2][2 + i % 2];
      const int row = clamped(own_row(i)), key = first_key(chunk) + lane / 4;
      const bool is_masked = partly_hidden >> chunk & 1;
      low = score_of(low, row, key, is_masked), high = score_of(high, row, key + 8, is_masked);
      const f32 peak = fmaxf(max[i], across_keys(fmaxf(low, high), [](f32 a, f32 b) { return fmaxf(a, b); }));
      const f32 scale = PartialRow::weight(max[i], peak);
      low = PartialRow::weight(low, peak), high = PartialRow::weight(high, peak);
      max[i] = peak, sum[i] = sum[i] * scale + (low + high);
#pragma unroll
      for (auto& each : values[i / 2]) each[i % 2] *= scale, each[2 + i % 2] *= scale;
    }
#pragma unroll
    for (int i = 0; i < 2 * HALVES; ++i)
      weights[i / 2][i % 2] = transposed(pack<T>(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]));
#pragma unroll
    for (int step = 0; step < V_STEPS; ++step) {
      u32 features[4];
      load_fragment<true>(
          features, stage + CHUNK * K_PITCH + (lane % 8 + lane / 16 * 8) * V_PITCH + 32 * step + lane / 8 % 2 * 16);
#pragma unroll
      for (int half = 0; half < HALVES; ++half) mma<T>(values[half][step], features, weights[half]);
    }
  }

  // Leaves the result of the warp's chunks in its shared memory.
  DEV void attend_to_own_chunks() {
    u32 unrequested = seen;
    load_queries();
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) load_next(unrequested, stage);
#pragma unroll
    for (int i = 0; i < 2 * HALVES; ++i) max[i] = -infinity(), sum[i] = 0;
#pragma unroll
    for (int i = 0; i < 4 * V_STEPS * HALVES; ++i) values[i / 4 / V_STEPS][i / 4 % V_STEPS][i % 4] = 0;
    PipelineState<STAGES> at;
#pragma unroll 1
    for (u32 chunks = seen; chunks; at.advance()) {
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      attend(take_next(chunks), stage_address(at.stage));
      __syncwarp();
      load_next(unrequested, at.stage);
    }
    auto& result = shared.warps[warp].result;
#pragma unroll
    for (int i = 0; i < 2 * HALVES; ++i) {
      const f32 total = across_keys(sum[i], [](f32 a, f32 b) { return a + b; });
      if (lane < 4) result.max_and_sum[own_row(i)] = {max[i], total};
#pragma unroll
      for (int j = 0; j < 2 * V_STEPS; ++j)
        result.values[own_row(i)][4 * j + lane / 8].at[lane / 4 % 2] = values[i / 2][j / 2][j % 2 * 2 + i % 2];
    }
  }

  DEV void store(const Sequence<Spec>& of, int query, int head, int pair, const PartialRow& row) const {
    const f32 scale = row.sum == 0 ? 0 : approx::reciprocal(row.sum);
    reinterpret_cast<u32*>(of.template query_row<T>(p.out, query, head))[pair] =
        pack<T>(row.values[0] * scale, row.values[1] * scale);
    if (p.lse.data && pair == 0) *of.template query_row<f32>(p.lse, query, head) = row.max + logf(row.sum);
  }

  DEV void finish(int item, PartialRow all) const {
    const int row = item / PAIRS;
    if constexpr (Spec::SINKS) {
      const PartialRow sink = {sink_of<Spec>(p, head_of(row)), 1};
      all = PartialRow::merged<2>([&](int i) { return i ? sink : all; });
    }
    store(sequence, query_of(row), head_of(row), item % PAIRS, all);
  }

  // Merges the warps' results, and then the blocks'. An item is a pair of features, and each block finishes a range.
  DEV void merge(u32 parity) const {
    const int items = rows() * PAIRS, own = least(greatest(items - split * OWN_PAIRS, 0), OWN_PAIRS);
    if (SPLITS > 1 && threadIdx.x == 0) shared.arrived.arrive_expecting(SPLITS * own * sizeof(PartialRow));
    __syncthreads();
#pragma unroll 1
    for (u32 item = threadIdx.x; item < items; item += THREADS) {
      const PartialRow all = PartialRow::merged<WARPS>([&](int i) {
        const auto& result = shared.warps[i].result;
        const Vector<f32, 2> row = result.max_and_sum[item / PAIRS], pair = result.values[item / PAIRS][item % PAIRS];
        return PartialRow{row.at[0], row.at[1], {pair.at[0], pair.at[1]}};
      });
      if constexpr (SPLITS == 1) {
        finish(item, all);
      } else {
        PartialRow& target = shared.received[split][item % OWN_PAIRS];
        shared.arrived.send(item / OWN_PAIRS, &target.max, all.max, all.sum);
        shared.arrived.send(item / OWN_PAIRS, target.values, all.values[0], all.values[1]);
      }
    }
    if constexpr (SPLITS > 1) {
      shared.arrived.wait(parity);
#pragma unroll 1
      for (int item = threadIdx.x; item < own; item += THREADS)
        finish(split * OWN_PAIRS + item, PartialRow::merged<SPLITS>([&](int i) { return shared.received[i][item]; }));
    }
  }

  // The rows before the first sequence and after the last see no key.
  DEV void clear_other_rows() const {
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      if (Spec::LAYOUT == DENSE || split > 0 || index != (side ? p.sequences() - 1 : 0)) continue;
      const int end = sequence.queries.start + sequence.queries.length;
      const Sequence<Spec> rest = {index, {side ? end : 0, side ? int(p.q.sizes[1]) - end : sequence.queries.start}};
#pragma unroll 1
      for (int item = threadIdx.x; item < rest.queries.length * GROUP * PAIRS; item += THREADS)
        store(rest, item / PAIRS / GROUP, head_of(item / PAIRS), item % PAIRS, {-infinity()});
    }
  }

  // The first survey runs beside the previous kernel. Unless what it reads is settled, it is only a guess, by which the
  // keys are prefetched. A wrong one does no harm, since any length or page is safe.
  DEV void attend_to_all(bool is_settled) {
    if constexpr (SPLITS > 1) {
      if (threadIdx.x == 0) shared.arrived.init(1), Barrier::publish_inits();
      __syncwarp();
      asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }
    survey();
    prefetch();
    prefetch_to_l2(sequence.template query_row<T>(p.q, 0, head_of(0)));
    prefetch_to_l2(sequence.template query_row<T>(p.out, 0, head_of(0)));
    if constexpr (SPLITS > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
    wait_for_previous_kernel();
#pragma unroll 1
    for (u32 tile = 0;; ++tile) {
      if (tile > 0 || !is_settled) survey();
      if (rows() <= 0) break;
      attend_to_own_chunks();
      merge(tile % 2);
      if ((first_query += TOKENS) >= sequence.queries.length) break;
      sync_cluster<SPLITS>();
    }
    clear_other_rows();
  }

  static DEV void run(const Params& p) {
    if (p.lets_next_start) let_next_kernel_start();
    ShortDecode{p.problem}.attend_to_all(p.is_settled);
  }
};
