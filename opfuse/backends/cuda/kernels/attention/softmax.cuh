// The running softmax of a thread's two rows of scores, which arrive a block of keys at a time.
#pragma once
#include "device/math.cuh"

// The row of a thread's ith accumulator, and its column less the lane's own 2 * (lane % 4).
DEV constexpr int row_of(int i) { return i / 2 % 2; }
DEV constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Raw scores get `scale` here, folded into the exponent's one FMA. SCALED ones already have it, and may
// be as low as a float goes, which that FMA would overflow on.
template <bool SCALED> struct OnlineSoftmax {
  // A LAZY peak stays put until a weight would pass 2 to this power, so the sums seldom need to shrink.
  static constexpr f32 HEADROOM = 6.f;

  // The FMA leaves the rounding error of `maximum * to_exponent` in every exponent. Up to this product, that error
  // is at most 2^-15. A row beyond it has its maximum subtracted first, at the cost of one more instruction per score.
  static constexpr f32 FMA_LIMIT = 1024.f;

  f32 to_exponent;
  f32 peak[2] = {-infinity(), -infinity()};
  f32 total[2] = {};  // this thread's share of it, until `finish`
  f32 decay[2];       // what the sums so far must shrink by, after the latest block

  DEV OnlineSoftmax(f32 scale) : to_exponent((SCALED ? 1.f : scale) * approx::LOG2_E) {}

  // Returns what to measure new scores from.
  DEV f32 raise_peak(int row, f32 higher) {
    const f32 base = higher == -infinity() ? 0.f : higher;  // no key has been visible yet
    decay[row] = approx::exp2((peak[row] - base) * to_exponent);
    peak[row] = higher;
    total[row] *= decay[row];
    return base;
  }

  // Merges in a finished softmax over other keys, and returns the weight of that one's accumulator.
  DEV f32 join(f32 other_peak, f32 other_total, int row = 0) {
    const f32 weight = approx::exp2((other_peak - raise_peak(row, fmaxf(peak[row], other_peak))) * to_exponent);
    total[row] += other_total * weight;
    return weight;
  }

  // Each row decides for itself, so that its bits do not depend on the other rows of the warp.
  template <int COUNT> DEV void subtract_large_bases(f32 (&scores)[COUNT], f32 (&base)[2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const f32 shift = fabsf(base[row]) * to_exponent > FMA_LIMIT ? base[row] : 0.f;
      base[row] -= shift;
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        if (row_of(i) == row) scores[i] -= shift;
    }
  }

  // Turns scores into weights, in place.
  template <bool LAZY, int COUNT> DEV void absorb(f32 (&scores)[COUNT]) {
    f32 higher[2] = {peak[0], peak[1]}, base[2];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) higher[row_of(i)] = fmaxf(higher[row_of(i)], scores[i]);
    // The vote uses each lane's own maximum, so that it overlaps the shuffles. The margin covers a LAZY maximum.
    const f32 largest = fmaxf(fabsf(higher[0]), fabsf(higher[1])) * to_exponent;
    const bool may_pass_limit = !SCALED && __any_sync(ALL_LANES, largest > FMA_LIMIT - 2 * HEADROOM);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      higher[row] = fmaxf(higher[row], shuffle_xor(higher[row], 1));
      higher[row] = fmaxf(higher[row], shuffle_xor(higher[row], 2));
      const bool rises = !LAZY || (higher[row] - peak[row]) * to_exponent > HEADROOM;
      base[row] = raise_peak(row, rises ? higher[row] : peak[row]);
    }
    if (__builtin_expect(may_pass_limit, false)) subtract_large_bases(scores, base);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const f32 own_base = base[row_of(i)];
      scores[i] = approx::exp2(SCALED ? (scores[i] - own_base) * to_exponent
                                      : fmaf(scores[i], to_exponent, -own_base * to_exponent));
      total[row_of(i)] += scores[i];
    }
  }

  DEV void finish() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      total[row] += shuffle_xor(total[row], 1);
      total[row] += shuffle_xor(total[row], 2);
    }
  }

  DEV f32 normalizer(int row) const { return total[row] == 0.f ? 0.f : approx::reciprocal(total[row]); }
  DEV f32 log_sum(int row) const { return peak[row] * (to_exponent / approx::LOG2_E) + __logf(total[row]); }
};
