// Attention without tensor cores, for any float type, head size and strides.
// A warp takes one head of one query: a lane to a key for the scores, then a lane to a feature.
#pragma once
#include "attention.cuh"
#include "folds.cuh"

template <class Spec> struct PlainAttention {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 1;
  static constexpr int FEATURES_PER_LANE = 4;  // wider values take several rounds
  using Params = AttentionProblem;
  using T = typename Spec::T;
  using Real = Compute<T>;

  // The query's sequence. A row that belongs to none gets no keys.
  static DEV void find_sequence(const Params& p, int row, Span& queries, Span& keys) {
    int low = 0, high = p.sequences() + 1;  // ends at the first start beyond the row
    while (low < high) {
      const int middle = (low + high) / 2;
      if (Span::bound(p.q_starts, middle, p.q.sizes[1]) <= row) low = middle + 1;
      else high = middle;
    }
    const bool found = low > 0 && low <= p.sequences();
    queries = found ? Span::of(p.q_starts, low - 1, p.q.sizes[1]) : Span{row, 1};
    keys = found ? Span::of(p.k_starts, low - 1, p.k.sizes[1]) : Span{0, 0};
  }

  // Turning both by their positions is the same as turning the query by the distance between them.
  static DEV Real dot(const Params& p, const T* q, const T* k, int distance) {
    const int features = int(p.q.sizes[3]);
    auto q_at = [&](int i) { return widen(q[i * p.q.strides[3]]); };
    auto k_at = [&](int i) { return widen(k[i * p.k.strides[3]]); };
    Real sum = 0;
    if constexpr (Spec::ROPE) {
      const int pairs = features / 2;
      const f64 ratio = pow(p.rope_theta, -1.0 / pairs);
      f64 half_turns = distance * 0.3183098861837907;
      for (int i = 0; i < pairs; ++i, half_turns *= ratio) {
        f64 sine, cosine;
        sincospi(half_turns, &sine, &cosine);
        sum += Real(cosine) * (q_at(i) * k_at(i) + q_at(i + pairs) * k_at(i + pairs)) +
               Real(sine) * (q_at(i) * k_at(i + pairs) - q_at(i + pairs) * k_at(i));
      }
    } else {
      for (int i = 0; i < features; ++i) sum += q_at(i) * k_at(i);
    }
    return sum;
  }

  template <class Fold> static DEV Real across_warp(Real x) {
    for (int mask = 16; mask; mask /= 2) x = Fold::combine(x, shuffle_xor(x, mask));
    return x;
  }

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    const int lane = threadIdx.x % 32;
    i64 query[3];  // batch, row, head
    unravel<0, 3>((i64(blockIdx.x) * THREADS + threadIdx.x) / 32, p.q.sizes, query);
    if (query[0] >= p.q.sizes[0]) return;
    Span queries{0, int(p.q.sizes[1])}, keys{0, int(p.k.sizes[1])};
    if constexpr (Spec::PACKED) find_sequence(p, int(query[1]), queries, keys);
    const Visible<Spec> visible(p, int(query[1]) - queries.start, queries.length, keys.length);
    const i64 first_key[] = {query[0], keys.start, query[2] / p.group()};
    const T *q = p.q.address<T>(query), *k = p.k.address<T>(first_key), *v = p.v.address<T>(first_key);

    auto score_of = [&](int key) {
      Real score = dot(p, q, k + key * p.k.strides[1], visible.position - key) * Real(p.scale);
      if constexpr (Spec::CAPPED) score = Real(p.softcap) * tanh(score / Real(p.softcap));
      if constexpr (!is_same<typename Spec::Mask, void>) {
        const i64 where[] = {query[0], query[2], query[1], key};
        score = masked(score, *p.mask.address<typename Spec::Mask>(where));
      }
      return score;
    };

    const i64 features = p.v.sizes[3];
    for (i64 round = 0; round == 0 || round < features; round += 32 * FEATURES_PER_LANE) {
      Real peak = -infinity(), total = 0, sums[FEATURES_PER_LANE] = {};
      for (int first = visible.first; first < visible.last; first += 32) {
        const int count = least(visible.last - first, 32);
        const Real score = lane < count ? score_of(first + lane) : Real(-infinity());
        const Real higher = op::max(peak, across_warp<fold::Max>(score)), base = higher == -infinity() ? 0 : higher;
        const Real weight = exp(score - base), decay = exp(peak - base);
        peak = higher;
        total = total * decay + across_warp<fold::Sum>(weight);
        Real part[FEATURES_PER_LANE] = {};
        for (int key = 0; key < count; ++key) {
          const Real key_weight = shuffle(weight, key);
#pragma unroll
          for (int i = 0; i < FEATURES_PER_LANE; ++i)
            if (const i64 feature = round + i * 32 + lane; feature < features)
              part[i] += key_weight * widen(v[(first + key) * p.v.strides[1] + feature * p.v.strides[3]]);
        }
#pragma unroll
        for (int i = 0; i < FEATURES_PER_LANE; ++i) sums[i] = sums[i] * decay + part[i];
      }
#pragma unroll
      for (int i = 0; i < FEATURES_PER_LANE; ++i)
        if (const i64 feature = round + i * 32 + lane; feature < features)
          p.out.address<T>(query)[feature * p.out.strides[3]] = narrow<T>(total == 0 ? 0 : sums[i] / total);
      if (p.lse.data && lane == 0) *p.lse.address<f32>(query) = f32(peak + log(total));
    }
  }
};
