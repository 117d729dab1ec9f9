// The online softmax of a thread's two rows of scores, which arrive one block of keys at a time.
#pragma once
#include "device/math.cuh"

// Return the row of a thread's ith accumulator element, and its column relative to 2 * (lane % 4).
DEV constexpr int row_of(int i) { return i / 2 % 2; }
DEV constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// The scale is folded into the FMA that computes each exponent. PRESCALED scores are scaled already, and take a
// subtraction instead, because they may be as low as the lowest float, which would overflow that FMA.
template <bool PRESCALED> struct OnlineSoftmax {
  // With LAZY, the maximum is updated only once it grows by this much in log2, so most blocks need no rescaling.
  static constexpr f32 RESCALE_THRESHOLD = 6.f;

  // The FMA leaves the rounding error of `maximum * to_exponent` in every exponent. Up to this product, that error
  // is at most 2^-15. A row beyond it has its maximum subtracted first, at the cost of one more instruction per score.
  static constexpr f32 FMA_LIMIT = 1024.f;

  f32 scale_log2;
  f32 row_max[2] = {-infinity(), -infinity()};
  f32 row_sum[2] = {};  // only this thread's columns, until `finish`
  f32 rescale[2];       // the factor that the latest update requires of the accumulator

  DEV OnlineSoftmax(f32 scale) : scale_log2((PRESCALED ? 1.f : scale) * approx::LOG2_E) {}

  // Sets a row's maximum, and returns the value to subtract from its new scores.
  DEV f32 update_max(int row, f32 new_max) {
    const f32 base = new_max == -infinity() ? 0.f : new_max;  // no key has been visible yet
    rescale[row] = approx::exp2((row_max[row] - base) * scale_log2);
    row_max[row] = new_max;
    row_sum[row] *= rescale[row];
    return base;
  }

  // Merges in a finished softmax over other keys, and returns the weight of that one's accumulator.
  DEV f32 merge(f32 other_max, f32 other_sum, int row = 0) {
    const f32 weight = approx::exp2((other_max - update_max(row, fmaxf(row_max[row], other_max))) * scale_log2);
    row_sum[row] += other_sum * weight;
    return weight;
  }

  // Subtracts each base beyond FMA_LIMIT from its scores. It works row by row, so no row's bits depend on another's.
  template <int COUNT> DEV void subtract_large_bases(f32 (&scores)[COUNT], f32 (&base)[2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const f32 shift = fabsf(base[row]) * scale_log2 > FMA_LIMIT ? base[row] : 0.f;
      base[row] -= shift;
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        if (row_of(i) == row) scores[i] -= shift;
    }
  }

  // Replaces scores by unnormalized probabilities, and updates the row maxima and sums.
  template <bool LAZY, int COUNT> DEV void update(f32 (&scores)[COUNT]) {
    f32 new_max[2] = {row_max[0], row_max[1]}, base[2];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) new_max[row_of(i)] = fmaxf(new_max[row_of(i)], scores[i]);
    // The vote uses each lane's own maximum, so that it overlaps the shuffles. The margin covers a LAZY maximum.
    const f32 largest = fmaxf(fabsf(new_max[0]), fabsf(new_max[1])) * scale_log2;
    const bool may_pass_limit = !PRESCALED && __any_sync(ALL_LANES, largest > FMA_LIMIT - 2 * RESCALE_THRESHOLD);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      new_max[row] = fmaxf(new_max[row], shuffle_xor(new_max[row], 1));
      new_max[row] = fmaxf(new_max[row], shuffle_xor(new_max[row], 2));
      const bool rises = !LAZY || (new_max[row] - row_max[row]) * scale_log2 > RESCALE_THRESHOLD;
      base[row] = update_max(row, rises ? new_max[row] : row_max[row]);
    }
    if (__builtin_expect(may_pass_limit, false)) subtract_large_bases(scores, base);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const f32 row_base = base[row_of(i)];
      scores[i] = approx::exp2(PRESCALED ? (scores[i] - row_base) * scale_log2
                                         : fmaf(scores[i], scale_log2, -row_base * scale_log2));
      row_sum[row_of(i)] += scores[i];
    }
  }

  DEV void finish() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      row_sum[row] += shuffle_xor(row_sum[row], 1);
      row_sum[row] += shuffle_xor(row_sum[row], 2);
    }
  }

  DEV f32 normalizer(int row) const { return row_sum[row] == 0.f ? 0.f : approx::reciprocal(row_sum[row]); }
  DEV f32 lse(int row) const { return row_max[row] * (scale_log2 / approx::LOG2_E) + __logf(row_sum[row]); }
};
