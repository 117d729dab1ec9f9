// Joins the splits of a tile's keys. Whichever block finishes last does it, always in the order of the splits.
#pragma once
#include "kernels/attention/attention_schedule.cuh"
#include "device/shared_tiles.cuh"
#include "kernels/attention/softmax.cuh"

// A row of the result is contiguous, and aligned whenever its length is a multiple of 8.
DEV bool has_wide_rows(const AttentionProblem& p) { return p.out.sizes[3] % 8 == 0; }

template <int COUNT, class T>
DEV void store_features(const AttentionProblem& p, T* row, int first, const T* values, bool is_wide) {
  const int left = int(p.out.sizes[3]) - first;
  if (is_wide) {
    if (left > 0) store_whole(row + first, *reinterpret_cast<const Vector<T, COUNT>*>(values));
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (i < left) row[first + i] = values[i];
  }
}

// A split leaves each row's sums as they are, then its peak and its total.
template <class Spec, int HEAD> struct SplitResults {
  using T = typename Spec::T;
  static constexpr int THREADS = 128, ROWS = 64, BATCH = 8, PITCH = HEAD + 4;

  static DEV f32* row(const AttentionSchedule& schedule, int slot, int number) {
    return schedule.partials + (slot * int(schedule.slot_rows) + number) * PITCH;
  }

  // Four warps call it together, for the `part`th 64 rows of the tile.
  template <bool SCALED>
  static DEV void merge_if_last(const AttentionProblem& p, const AttentionSchedule& schedule,
                                const AttentionTile<Spec>& tile, int part, int barrier) {
    const int rows = least(tile.tokens * int(schedule.heads) - part * ROWS, ROWS), thread = threadIdx.x % THREADS;
    if (tile.splits == 1 || rows <= 0) return;
    sync_threads(barrier, THREADS);
    const bool is_last = thread == 0 && count_arrival(schedule.counters + 2 + 4 * tile.first_slot + part, tile.splits);
    if (!any_thread(barrier, THREADS, is_last)) return;
    for (int item = thread; item < rows * (HEAD / 4); item += THREADS)
      merge<SCALED>(p, schedule, tile, part * ROWS + item / (HEAD / 4), item % (HEAD / 4) * 4);
  }

  template <bool SCALED>
  static DEV void merge(const AttentionProblem& p, const AttentionSchedule& schedule, const AttentionTile<Spec>& tile,
                        int number, int feature) {
    OnlineSoftmax<SCALED> softmax(f32(p.scale));
    f32 sums[4] = {};
    for (int first = 0; first < tile.splits; first += BATCH) {
      float4 parts[BATCH];
      float2 peaks_and_totals[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const f32* source = row(schedule, tile.first_slot + least(first + i, tile.splits - 1), number);
        parts[i] = __ldcg(reinterpret_cast<const float4*>(source + feature));
        peaks_and_totals[i] = __ldcg(reinterpret_cast<const float2*>(source + HEAD));
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (first + i >= tile.splits) continue;
        const f32 weight = softmax.join(peaks_and_totals[i].x, peaks_and_totals[i].y);
        const f32 part[] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w};
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[j] = sums[j] * softmax.decay[0] + part[j] * weight;
      }
    }
    Vector<T, 4> result;
#pragma unroll
    for (int j = 0; j < 4; ++j) result.at[j] = narrow<T>(sums[j] * softmax.normalizer(0));
    const TileRow query = tile.row(schedule, number);
    T* target = tile.sequence.template query_row<T>(p.out, query.token, query.head);
    store_features<4>(p, target, feature, result.at, has_wide_rows(p));
    if (p.lse.data && feature == 0)
      *tile.sequence.template query_row<f32>(p.lse, query.token, query.head) = softmax.log_sum(0);
  }
};
