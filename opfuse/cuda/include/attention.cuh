// What the attention kernels share: the problem, and which keys a query sees.
// `Spec` gives the element T, the Mask's element (void for none), and PACKED, CAUSAL, TOP_LEFT, WINDOWED,
// CAPPED and ROPE.
#pragma once
#include "point.cuh"

// Tensors are [batch, tokens, heads, features]. Packed ones have a batch of 1, cut up by the starts.
struct AttentionProblem {
  Operand<4> q, k, v, out, lse, mask;  // lse.data may be null; the mask is [batch, heads, queries, keys]
  Operand<1> q_starts, k_starts;
  f64 scale, softcap, rope_theta;
  i64 window;

  DEV i64 group() const { return q.sizes[2] / k.sizes[2]; }
  DEV int sequences() const { return int(q_starts.sizes[0]) - 1; }
};

// The rows of one sequence. Malformed starts give a short or empty one, never rows that do not exist.
struct Span {
  int start, length;

  static DEV int bound(const Operand<1>& starts, int index, i64 rows) {
    const int where[] = {index};
    return int(least<i64>(greatest(*starts.address<i32>(where), 0), rows));
  }

  static DEV Span of(const Operand<1>& starts, int sequence, i64 rows) {
    const int start = bound(starts, sequence, rows);
    return {start, greatest(bound(starts, sequence + 1, rows) - start, 0)};
  }
};

// A query sees the keys from `first` up to, and not including, `last`.
template <class Spec> struct Visible {
  int position, first, last;

  DEV Visible(const AttentionProblem& p, int query, int queries, int keys)
      : position(Spec::TOP_LEFT ? query : query + (keys - queries)),
        first(Spec::WINDOWED ? int(greatest<i64>(position - p.window + 1, 0)) : 0),
        last(Spec::CAUSAL ? greatest(least(position + 1, keys), 0) : keys) {}
};

// Selects where the mask is boolean, since adding -inf would keep a NaN.
template <class Mask, class Real> DEV Real masked(Real score, Mask mask) {
  if constexpr (is_same<Mask, i1>) return mask ? score : Real(-infinity());
  else return score + Real(widen(mask));
}
