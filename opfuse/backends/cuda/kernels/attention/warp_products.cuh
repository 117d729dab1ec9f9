// A warp's two products on mma.sync, QK and PV, for each operand type. Q, K and V are in shared memory, as subtiles:
// swizzled tiles of 128 bytes of features each. A warp has FRAGMENTS times 16 rows.
#pragma once
#include "kernels/attention/split_tf32.cuh"

template <class T, int KEYS, int FRAGMENTS> struct WarpProducts {
  using Scores = f32[FRAGMENTS][KEYS / 2];
  static constexpr int SUBTILE_BYTES = KEYS * SWIZZLE_BYTES;

  u32 probs[FRAGMENTS][KEYS / 4];

  // Adds the product of one subtile, or of its first STEPS k-steps. `q` points at the warp's first row.
  template <int STEPS> static DEV void multiply_qk(Scores& scores, u32 q, int fragment_distance, u32 k) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      u32 a[FRAGMENTS][4], b[4];
#pragma unroll
      for (int f = 0; f < FRAGMENTS; ++f) load_operand<T, true, false>(a[f], q, f * fragment_distance, step);
#pragma unroll
      for (int keys = 0; keys < KEYS / 16; ++keys) {
        load_operand<T, true, true>(b, k, keys, step);
#pragma unroll
        for (int f = 0; f < FRAGMENTS; ++f) multiply_fragments<T>(scores[f] + 8 * keys, a[f], b);
      }
    }
  }

  DEV void set_probs(int f, const f32 (&values)[KEYS / 2]) {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) probs[f][i] = pack<T>(values[2 * i], values[2 * i + 1]);
  }

  template <class Rows> DEV void multiply_pv(Rows (&rows)[FRAGMENTS], const u8* v) const {
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
#pragma unroll
      for (int features = 0; features < Rows::FEATURES / 16; ++features) {
        u32 b[4];
        load_operand<T, false, true>(b, shared_address(v) + features / 4 * SUBTILE_BYTES, features % 4, step);
#pragma unroll
        for (int f = 0; f < FRAGMENTS; ++f) multiply_fragments<T>(rows[f].acc + 8 * features, probs[f] + 4 * step, b);
      }
  }
};

template <int KEYS> struct WarpProducts<f32, KEYS, 1> {
  using Scores = f32[1][KEYS / 2];
  static constexpr int SUBTILE_BYTES = KEYS * SWIZZLE_BYTES;

  u32 probs[KEYS / 2];

  template <int STEPS> static DEV void multiply_qk(Scores& scores, u32 q, int, u32 k) {
    SplitFragment a[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      u32 values[4];
      load_operand<u32, true, false>(values, q, 0, step);
      a[step] = values;
    }
    multiply_split(scores[0], a,
                   [&](u32(&b)[4], int keys, int step) { load_operand<u32, true, true>(b, k, keys, step); });
  }

  DEV void set_probs(int, const f32 (&values)[KEYS / 2]) {
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) probs[i] = bits_of(values[i]);
  }

  // Of each 8 keys, lane t has the probabilities of keys 2t and 2t + 1, where mma expects t and t + 4. The order of a
  // sum is free, so V is read in the same order, and no probability moves between lanes.
  template <class Rows> DEV void multiply_pv(Rows (&rows)[1], const u8* v) const {
    constexpr int STEPS = least(KEYS / 8, 4);
    static_assert(KEYS / 8 % STEPS == 0);
    const int lane = thread_index_anew() % 32;
#pragma unroll
    for (int first = 0; first < KEYS / 8; first += STEPS) {
      SplitFragment a[STEPS];
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const u32* own = probs + 4 * (first + step);
        a[step] = SplitFragment({own[0], own[2], own[1], own[3]});
      }
      multiply_split(rows[0].acc, a, [&](u32(&b)[4], int features, int step) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u8* keys = v + features / 2 * SUBTILE_BYTES + (first + step) * 8 * SWIZZLE_BYTES;
          const u32 offset = swizzled_offset(lane % 4 * 2 + i % 2, features % 2 * 4 + i / 2 * 2 + lane / 16);
          b[i] = reinterpret_cast<const u32*>(keys + offset)[lane / 4 % 4];
        }
      });
    }
  }
};
