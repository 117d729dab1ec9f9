// Dense attention over very few keys, without tensor cores. A tensor-core kernel would spend microseconds on each
// nearly empty tile. Here LANES threads take one head of one query, and share out its features. Neighbouring queries
// read the same keys and values, which L1 serves.
#pragma once
#include "kernels/attention/attention.cuh"
#include "device/folds.cuh"

// A thread takes every LANESth vector of WIDTH features: HEAD of them from q and k, and VALUES from v.
template <class Spec, int LANES, int WIDTH, int HEAD, int VALUES> struct FewKeysAttention {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 4, KEYS = 4;  // KEYS are loaded at once
  using Params = AttentionProblem<Spec>;
  using T = typename Spec::T;
  using Features = Vector<T, WIDTH>;

  static DEV int first_feature(int vector) { return (vector * LANES + threadIdx.x % LANES) * WIDTH; }

  // Returns one of this thread's vectors of a row, or zeros past the row's end.
  static DEV Features load(const Operand<4>& operand, const T* row, int vector) {
    const int first = first_feature(vector);
    return first < int(operand.sizes[3]) ? *reinterpret_cast<const Features*>(row + first) : Features{};
  }

  // The threads of a KV head ask for all its rows at once, so that the main loop does not wait for memory.
  static DEV void prefetch(const Operand<4>& operand, const T* rows, int keys, int token, int tokens) {
    constexpr int PER_SECTOR = 32 / sizeof(T);
#pragma unroll 1
    for (int key = token; key < keys; key += tokens)
#pragma unroll 1
      for (int first = threadIdx.x % LANES * PER_SECTOR; first < int(operand.sizes[3]); first += LANES * PER_SECTOR)
        prefetch_to_l2(rows + key * operand.strides[1] + first);
  }

  static DEV void run(const Params& p) {
    prefetch_params(p);
    const u32 tokens = u32(p.q.sizes[1]), heads = u32(p.q.sizes[2]), rows = u32(p.q.sizes[0]) * heads * tokens;
    const u32 number = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, row = least(number, rows - 1);
    const int token = row % tokens, head = row / tokens % heads, batch = row / tokens / heads;
    const int kv_head = u32(head) / u32(p.group());
    const Sequence<Spec> sequence = Sequence<Spec>::at(p, batch);
    const int keys = sequence.keys.length, first_key = sequence.first_key(p, token), end_key = sequence.end_key(token);
    const T *k = p.k.template address<T>({batch, 0, kv_head}), *v = p.v.template address<T>({batch, 0, kv_head});
    wait_for_previous_kernel();

    Features packed[HEAD];
#pragma unroll
    for (int i = 0; i < HEAD; ++i) packed[i] = load(p.q, sequence.template query_row<T>(p.q, token, head), i);
    prefetch(p.k, k, keys, token, tokens), prefetch(p.v, v, keys, token, tokens);
    f32 q[HEAD * WIDTH], acc[VALUES * WIDTH] = {}, row_max = -infinity(), row_sum = 0;
#pragma unroll
    for (int i = 0; i < HEAD * WIDTH; ++i) q[i] = widen(packed[i / WIDTH].at[i % WIDTH]);
    if constexpr (Spec::SINKS) row_max = sink_of(p, head), row_sum = row_max != -infinity();

#pragma unroll 1
    for (int first = 0; first < keys; first += KEYS) {
      f32 scores[KEYS], new_max = row_max;
      bool is_seen[KEYS];
#pragma unroll
      for (int j = 0; j < KEYS; ++j) {
        const int key = least(first + j, keys - 1);
        f32 product = 0;
#pragma unroll
        for (int i = 0; i < HEAD; ++i) {
          const Features features = load(p.k, k + key * p.k.strides[1], i);
#pragma unroll
          for (int f = 0; f < WIDTH; ++f) product += q[i * WIDTH + f] * widen(features.at[f]);
        }
        product = across_lanes<fold::Sum, LANES>(product);
        ScorePoint<Spec> at(p, {batch, head, token, key});
        is_seen[j] = (first + j >= first_key) & (first + j < end_key) & Spec::mask(at);
        const f32 score = op::rounded<f32>(Spec::score(at, scaled_and_capped(p, product)));
        scores[j] = is_seen[j] ? score : first + j < keys ? hidden_score(p) : -infinity();
        new_max = op::max(new_max, scores[j]);
      }
      const f32 base = new_max == -infinity() ? 0 : new_max;
      const auto weight_of = [&](f32 score) { return approx::exp2(__fsub_rn(score, base) * approx::LOG2_E); };
      const f32 rescale = weight_of(row_max);
      row_max = new_max, row_sum *= rescale;
#pragma unroll
      for (f32& sum : acc) sum *= rescale;
#pragma unroll
      for (int j = 0; j < KEYS; ++j) {
        const f32 weight = weight_of(scores[j]);
        const bool counts = is_seen[j] || (Spec::FILL && weight != 0);  // 0 would not hide a NaN
        row_sum += weight;
#pragma unroll
        for (int i = 0; i < VALUES; ++i) {
          const Features features = counts ? load(p.v, v + (first + j) * p.v.strides[1], i) : Features{};
#pragma unroll
          for (int f = 0; f < WIDTH; ++f) acc[i * WIDTH + f] += weight * widen(features.at[f]);
        }
      }
    }

    if (number >= rows) return;
    const f32 normalizer = row_sum == 0 ? 0 : approx::reciprocal(row_sum);
    T* out = sequence.template query_row<T>(p.out, token, head);
#pragma unroll
    for (int i = 0; i < VALUES; ++i) {
      Features result;
#pragma unroll
      for (int f = 0; f < WIDTH; ++f) result.at[f] = narrow<T>(acc[i * WIDTH + f] * normalizer);
      if (first_feature(i) < int(p.out.sizes[3])) store_whole(out + first_feature(i), result);
    }
    if (p.lse.data && threadIdx.x % LANES == 0)
      *sequence.template query_row<f32>(p.lse, token, head) = row_max + logf(row_sum);
  }
};
