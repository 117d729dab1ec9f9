// SIMT attention, without tensor cores, for any float type, head size and strides.
// A warp handles one head of one query. Each lane takes a key for QK, and then a feature for PV.
#pragma once
#include "kernels/attention/attention.cuh"
#include "device/folds.cuh"

template <class Spec> struct SimtAttention {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 1;
  static constexpr int FEATURES_PER_LANE = 4;  // a wider V takes several rounds
  using Params = AttentionProblem<Spec>;
  using T = typename Spec::T;
  using Real = Compute<T>;

  // Returns the sequence that contains a query row, or one with no keys if there is none.
  static DEV Sequence<Spec> sequence_of(const Params& p, int batch, int row) {
    if constexpr (Spec::LAYOUT == DENSE) return Sequence<Spec>::at(p, batch);
    int low = 0, high = p.sequences() + 1;  // ends at the first start beyond the row
    while (low < high) {
      const int middle = (low + high) / 2;
      if (read_bound(p.q_starts, middle, p.q.sizes[1]) <= row) low = middle + 1;
      else high = middle;
    }
    return low > 0 && low <= p.sequences() ? Sequence<Spec>::at(p, low - 1) : Sequence<Spec>{p.sequences(), {row, 1}};
  }

  static DEV bool descends_from(const Params& p, const Sequence<Spec>& sequence, int node, int ancestor) {
    while (node > ancestor) node = sequence.parent(p, node);
    return node == ancestor;
  }

  // Returns q . k. Rotating both by their positions is the same as rotating q by the distance between them.
  static DEV Real dot(const Params& p, const T* q, const T* k, int distance) {
    const int features = int(p.q.sizes[3]);
    auto q_at = [&](int i) { return widen(q[i * p.q.strides[3]]); };
    auto k_at = [&](int i) { return k ? widen(k[i * p.k.strides[3]]) : Real(0); };
    Real sum = 0;
    if constexpr (Spec::ROPE) {
      const int pairs = features / 2;
      for (int i = 0; i < pairs; ++i) {
        f64 sine, cosine;
        sincospi(2.0 * distance * rope_frequency(p, i), &sine, &cosine);
        sum += Real(cosine) * (q_at(i) * k_at(i) + q_at(i + pairs) * k_at(i + pairs)) +
               Real(sine) * (q_at(i) * k_at(i + pairs) - q_at(i + pairs) * k_at(i));
      }
    } else {
      for (int i = 0; i < features; ++i) sum += q_at(i) * k_at(i);
    }
    return sum;
  }

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    const int lane = threadIdx.x % 32;
    i64 query[3];  // batch, row, head
    unravel<0, 3>((i64(blockIdx.x) * THREADS + threadIdx.x) / 32, p.q.sizes, query);
    if (query[0] >= p.q.sizes[0]) return;
    const Sequence<Spec> sequence = sequence_of(p, int(query[0]), int(query[1]));
    const int token = int(query[1]) - sequence.queries.start, kv_head = int(query[2]) / p.group();
    const int first_key = sequence.first_key(p, token), end_key = sequence.end_key(token);
    const int position = Spec::ROPE ? sequence.query_position(p, token) : 0;
    const T* q = p.q.template address<T>(query);

    auto score_of = [&](int key) {
      if (Spec::TREE && key >= sequence.prefix() && !descends_from(p, sequence, token, key - sequence.prefix()))
        return Real(-infinity());
      ScorePoint<Spec> at(p, {sequence.index, int(query[2]), int(query[1]), sequence.key_origin() + key});
      if (key < first_key || key >= end_key || !Spec::mask(at)) return hidden_score(p);
      const int distance = Spec::ROPE ? position - sequence.key_position(p, key) : 0;
      const Real product = dot(p, q, sequence.key_row(p, p.k, key, kv_head), distance);
      return op::rounded<Real>(Spec::score(at, scaled_and_capped(p, product)));
    };

    const i64 features = p.v.sizes[3];
    for (i64 round = 0; round == 0 || round < features; round += 32 * FEATURES_PER_LANE) {
      Real row_max = -infinity(), row_sum = 0, acc[FEATURES_PER_LANE] = {};
      if constexpr (Spec::SINKS)
        if (sequence.is_real(p)) row_max = sink_of(p, int(query[2])), row_sum = row_max != -infinity();
      for (int first = Spec::FILL ? 0 : first_key;; first += 32) {
        // Later keys with a finite fill are skipped once their probability underflows to 0.
        const int end = Spec::FILL && exp(hidden_score(p) - row_max) > 0 ? sequence.keys.length : end_key;
        if (first >= end) break;
        const int count = least(end - first, 32);
        const Real score = lane < count ? score_of(first + lane) : Real(-infinity());
        const Real new_max = op::max(row_max, across_lanes<fold::Max, 32>(score)),
                   base = new_max == -infinity() ? 0 : new_max;
        const Real weight = exp(score - base), rescale = exp(row_max - base);
        row_max = new_max;
        row_sum = row_sum * rescale + across_lanes<fold::Sum, 32>(weight);
        Real part[FEATURES_PER_LANE] = {};
        const bool is_hidden = Spec::MASK && __all_sync(ALL_LANES, score == -infinity());
        for (int key = 0; key < count && !is_hidden; ++key) {
          const Real key_weight = shuffle(weight, key);
          const T* v = sequence.key_row(p, p.v, first + key, kv_head);
#pragma unroll
          for (int i = 0; i < FEATURES_PER_LANE; ++i)
            if (const i64 feature = round + i * 32 + lane; v && feature < features)
              part[i] += key_weight * widen(v[feature * p.v.strides[3]]);
        }
#pragma unroll
        for (int i = 0; i < FEATURES_PER_LANE; ++i) acc[i] = acc[i] * rescale + part[i];
      }
#pragma unroll
      for (int i = 0; i < FEATURES_PER_LANE; ++i)
        if (const i64 feature = round + i * 32 + lane; feature < features)
          p.out.template address<T>(query)[feature * p.out.strides[3]] = narrow<T>(row_sum == 0 ? 0 : acc[i] / row_sum);
      if (p.lse.data && lane == 0) *p.lse.template address<f32>(query) = f32(row_max + log(row_sum));
    }
  }
};
