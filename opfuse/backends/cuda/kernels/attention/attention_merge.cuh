// Merges the partial results of split-KV attention. The last block to finish does it, in a fixed order of the splits.
#pragma once
#include "kernels/attention/attention_schedule.cuh"
#include "device/shared_tiles.cuh"
#include "kernels/attention/softmax.cuh"

// Whether the output's rows allow vector stores. They are contiguous, and aligned if their length is a multiple of 8.
template <class Spec> DEV bool has_wide_rows(const AttentionProblem<Spec>& p) { return p.out.sizes[3] % 8 == 0; }

template <int COUNT, class Spec, class T>
DEV void store_features(const AttentionProblem<Spec>& p, T* row, int first, const T* values, bool is_wide) {
  const int left = int(p.out.sizes[3]) - first;
  if (is_wide) {
    if (left > 0) store_whole(row + first, *reinterpret_cast<const Vector<T, COUNT>*>(values));
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (i < left) row[first + i] = values[i];
  }
}

// Adds the keys of the blocks that a tile skipped to a finished row, each with a finite fill as its score. Skipping is
// exact while their weight underflows to 0, so only a row whose scores are all near the fill, or below it, gets past
// the first test. It calls `rescale(factor)` on its accumulator, and then `add(weight, values)` for each key.
template <class Spec, bool PRESCALED, class Rescale, class Add>
DEV void add_skipped_keys(const AttentionProblem<Spec>& p, const AttentionTile<Spec>& tile,
                          OnlineSoftmax<typename Spec::T, PRESCALED>& softmax, int row, Rescale rescale, Add add) {
  const f32 fill = hidden_score<Spec, PRESCALED>(p);
  if (!(approx::exp2((fill - softmax.row_max[row]) * softmax.scale_log2) > 0.f) || !tile.skipped_keys()) return;
  const f32 weight = softmax.add_equal_scores(row, fill, tile.skipped_keys());
  rescale(softmax.rescale[row]);
#pragma unroll 1
  for (int step = tile.begin_step, key = 0; step <= tile.end_step; ++step, key += tile.block_keys) {
    const int end = step < tile.end_step ? tile.block_at(step) * tile.block_keys : tile.sequence.keys.length;
#pragma unroll 1
    for (; key < end; ++key)
      add(weight, p.v.template address<typename Spec::T>({tile.sequence.index, key, tile.kv_head}));
  }
}

// Each split stores, for each row, its unnormalized accumulator followed by the softmax's row maximum and row sum.
template <class Spec, int VALUES> struct SplitKvPartials {
  using T = typename Spec::T;
  static constexpr int ROWS = 64, PITCH = VALUES + 4;

  static DEV f32* row(const AttentionSchedule& schedule, int slot, int number) {
    return schedule.partials + (slot * int(schedule.slot_rows) + number) * PITCH;
  }

  // Merges rows [64 * part, 64 * part + 64) of the tile if this split is the last to arrive. THREADS threads call it.
  template <bool PRESCALED, int THREADS>
  static DEV void merge_if_last(const AttentionProblem<Spec>& p, const AttentionSchedule& schedule,
                                const AttentionTile<Spec>& tile, int part, int barrier) {
    const int rows = least(tile.tokens * int(schedule.heads) - part * ROWS, ROWS), thread = threadIdx.x % THREADS;
    if (tile.splits == 1 || rows <= 0) return;
    sync_threads(barrier, THREADS);
    const bool is_last = thread == 0 && count_arrival(schedule.counters + 2 + 4 * tile.first_slot + part, tile.splits);
    if (!any_thread(barrier, THREADS, is_last)) return;
    auto merge_rows = [&](auto pieces) {
      constexpr int PER_ROW = VALUES / 4 / pieces;
      for (int item = thread; item < rows * PER_ROW; item += THREADS)
        merge<PRESCALED, pieces>(p, schedule, tile, part * ROWS + item / PER_ROW, item % PER_ROW * 4);
    };
    if (VALUES > 256 || rows * (VALUES / 4) > 2 * THREADS) merge_rows(Constant<4>{});
    else merge_rows(Constant<1>{});
  }

  // Merges PIECES times four features of a row, and loads BATCH splits at once. Latency is what costs here.
  template <bool PRESCALED, int PIECES>
  static DEV void merge(const AttentionProblem<Spec>& p, const AttentionSchedule& schedule, const AttentionTile<Spec>& tile,
                        int number, int feature) {
    constexpr int BATCH = PIECES > 1 ? 4 : 8, PIECE = VALUES / PIECES;
    OnlineSoftmax<T, PRESCALED> softmax(f32(p.scale));
    f32 acc[PIECES][4] = {};
    for (int first = 0; first < tile.splits; first += BATCH) {
      float4 parts[BATCH][PIECES];
      float2 max_and_sum[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const f32* source = row(schedule, tile.first_slot + least(first + i, tile.splits - 1), number);
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece)
          parts[i][piece] = __ldcg(reinterpret_cast<const float4*>(source + piece * PIECE + feature));
        max_and_sum[i] = __ldcg(reinterpret_cast<const float2*>(source + VALUES));
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (first + i >= tile.splits) continue;
        const f32 weight = softmax.merge(max_and_sum[i].x, max_and_sum[i].y);
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
          const f32 part[] = {parts[i][piece].x, parts[i][piece].y, parts[i][piece].z, parts[i][piece].w};
#pragma unroll
          for (int j = 0; j < 4; ++j) acc[piece][j] = acc[piece][j] * softmax.rescale[0] + part[j] * weight;
        }
      }
    }
    if constexpr (Spec::FILL) {
      auto each = [&](auto f) {
#pragma unroll
        for (int i = 0; i < 4 * PIECES; ++i) f(acc[i / 4][i % 4], i / 4 * PIECE + feature + i % 4);
      };
      auto rescale = [&](f32 factor) { each([&](f32& sum, int) { sum *= factor; }); };
      add_skipped_keys(p, tile, softmax, 0, rescale, [&](f32 weight, const T* values) {
        each([&](f32& sum, int at) { sum += at < p.v.sizes[3] ? weight * widen(values[at * p.v.strides[3]]) : 0.f; });
      });
    }
    const TileRow query = tile.row(schedule, number);
    T* target = tile.sequence.template query_row<T>(p.out, query.token, query.head);
    const f32 normalizer = softmax.normalizer(0);
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      Vector<T, 4> result;
#pragma unroll
      for (int j = 0; j < 4; ++j) result.at[j] = narrow<T>(acc[piece][j] * normalizer);
      store_features<4>(p, target, piece * PIECE + feature, result.at, has_wide_rows(p));
    }
    if (p.lse.data && feature == 0)
      *tile.sequence.template query_row<f32>(p.lse, query.token, query.head) = softmax.lse(0);
  }
};
