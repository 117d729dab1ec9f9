// The online softmax of a thread's two rows of scores, which arrive one block of keys at a time.
#pragma once
#include "device/math.cuh"

// Return the row of a thread's ith accumulator element, and its column relative to 2 * (lane % 4).
DEV constexpr int row_of(int i) { return i / 2 % 2; }
DEV constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Returns the element's place among the thread's elements of its row.
DEV constexpr int bit_of(int i) { return i / 4 * 2 + i % 2; }

// The scale is folded into the FMA that computes each exponent. For a result in f32, the scores are scaled already,
// and take a subtraction and a multiplication instead, so that the largest has a probability of exactly 1. That
// subtraction must not be contracted with the score's last product, whose rounding error would stay in the exponent.
template <class T, bool PRESCALED> struct OnlineSoftmax {
  static constexpr bool SUBTRACTS = !is_half<T>;
  static_assert(PRESCALED || !SUBTRACTS);

  // With LAZY, the maximum is updated only once it grows by this much in log2, so most blocks need no rescaling.
  static constexpr f32 RESCALE_THRESHOLD = 6.f;

  // The maximum of a row that has seen no key. It is finite, since -inf minus -inf would be NaN.
  static constexpr f32 LOWEST = -0x1.fffffep127f;

  // Computes the probabilities of one row, relative to its maximum.
  //
  // The FMA leaves the rounding error of `offset` in every exponent. That is one factor for the whole row, which
  // cancels in the result, but it must stay in range. So for a maximum of 2^e, the scale is capped at 2^(27 - e). Under
  // the cap, the error is at most 8. At the cap it is 0, and the next lower score already has next to no weight.
  // Capping needs no branch, which would keep one row's exponentials from overlapping the other's maximum.
  struct Exponential {
    f32 scale, offset;

    DEV Exponential(f32 row_max, f32 scale_log2) : scale(scale_log2), offset(row_max) {
      if constexpr (SUBTRACTS) return;
      const u32 cap = ((27u + 2 * 127) << 23) - (bits_of(offset) & 0x7f800000);
      scale = from_bits<f32>(least(bits_of(scale), cap));
      offset = __fmul_rn(offset, scale);
    }

    DEV f32 operator()(f32 score) const {
      return approx::exp2(SUBTRACTS ? __fsub_rn(score, offset) * scale : fmaf(score, scale, -offset));
    }

    // Returns the factor for probabilities that were computed relative to a lower maximum.
    DEV f32 rescale_from(f32 lower_max) const {
      return SUBTRACTS ? (*this)(lower_max) : approx::exp2(__fmul_rn(lower_max, scale) - offset);
    }
  };

  f32 scale_log2;
  f32 row_max[2] = {LOWEST, LOWEST};
  f32 row_sum[2] = {};  // only this thread's columns, until `finish`
  f32 rescale[2];       // the factor that the latest update requires of the accumulator

  DEV OnlineSoftmax(f32 scale) : scale_log2((PRESCALED ? 1.f : scale) * approx::LOG2_E) {}

  DEV Exponential update_max(int row, f32 new_max) {
    const Exponential exponential(new_max, scale_log2);
    rescale[row] = exponential.rescale_from(row_max[row]);
    row_max[row] = new_max;
    row_sum[row] *= rescale[row];
    return exponential;
  }

  // Merges a finished softmax over other keys into the first row, and returns the weight of that one's accumulator.
  DEV f32 merge(f32 other_max, f32 other_sum) {
    const f32 weight = update_max(0, fmaxf(row_max[0], other_max)).rescale_from(other_max);
    row_sum[0] += other_sum * weight;
    return weight;
  }

  // Adds `count` keys with the same score to a finished row, and returns the probability of each.
  DEV f32 add_equal_scores(int row, f32 score, int count) {
    const f32 probability = update_max(row, fmaxf(row_max[row], score))(score);
    row_sum[row] += count * probability;
    return probability;
  }

  // Replaces scores by unnormalized probabilities, and updates the row maxima and sums.
  template <bool LAZY, int COUNT> DEV void update(f32 (&scores)[COUNT]) {
    f32 new_max[2] = {row_max[0], row_max[1]};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) new_max[row_of(i)] = fmaxf(new_max[row_of(i)], scores[i]);
    auto raise = [&](int row) {
      new_max[row] = fmaxf(new_max[row], shuffle_xor(new_max[row], 1));
      new_max[row] = fmaxf(new_max[row], shuffle_xor(new_max[row], 2));
      const bool rises = !LAZY || (new_max[row] - row_max[row]) * scale_log2 > RESCALE_THRESHOLD;
      return update_max(row, rises ? new_max[row] : row_max[row]);
    };
    const Exponential exponentials[] = {raise(0), raise(1)};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      scores[i] = exponentials[row_of(i)](scores[i]);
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
  DEV f32 lse(int row) const {
    return row_max[row] * (PRESCALED ? 1.f : scale_log2 * (1.f / approx::LOG2_E)) + __logf(row_sum[row]);
  }
};
