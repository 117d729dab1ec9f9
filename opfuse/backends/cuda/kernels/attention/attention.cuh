// What the attention kernels share: the problem, where a sequence's keys lie, and which of them a query sees.
// `Spec` gives the element T, the LAYOUT, the flags CAUSAL, TOP_LEFT, CAUSAL_FILL, TREE, WINDOWED and ROPE, and
// `modify`, which applies the scale and the ops of score_ops.cuh.
#pragma once
#include "device/point.cuh"

enum KeyLayout { DENSE, PACKED, PAGED };

// Tensors are [batch, tokens, heads, features]. Packed ones have a batch of 1, cut up by the starts. Paged
// keys and values have a batch for each page.
struct AttentionProblem {
  Operand<4> q, k, v, out, lse;            // lse.data may be null
  Operand<1> q_starts, k_bounds, parents;  // k_bounds are the starts if packed, and the lengths if paged
  Operand<2> page_table;
  f64 scale, softcap, rope_decay;  // the last is log2 of the ratio between neighbouring frequencies
  i64 window, most_keys;
  f64 causal_fill, unscaled_causal_fill;  // the second is divided by the scale
  Operand<4> score_operands[9];           // each is [batch, heads, queries, keys], or a scalar

  DEV int group() const { return int(q.sizes[2]) / int(k.sizes[2]); }
  DEV int sequences() const { return int(q_starts.sizes[0]) - 1; }
};

// Malformed starts and lengths give short or empty sequences, never rows that do not exist.
DEV int read_bound(const Operand<1>& bounds, int index, i64 most) {
  return least(greatest(*bounds.address<i32>({index}), 0), int(most));
}

struct Span {
  int start, length;

  static DEV Span of(const Operand<1>& starts, int index, i64 rows) {
    const int start = read_bound(starts, index, rows);
    return {start, greatest(read_bound(starts, index + 1, rows) - start, 0)};
  }
};

// Where a key lies in k and v. A page outside the pool reads as zeros.
struct KeyPlace {
  int page, row;
};

template <class Spec> struct Sequence {
  int index;
  Span queries, keys;

  // The rows before the first start and after the last count as two more sequences, which have no keys.
  static DEV Sequence at(const AttentionProblem& p, int index) {
    const int rows = int(p.q.sizes[1]), count = p.sequences();
    Sequence found = {index, {0, 0}, {0, 0}};
    if constexpr (Spec::LAYOUT == DENSE) {
      found.queries.length = rows, found.keys.length = int(p.most_keys);
    } else if (index < count) {
      found.queries = Span::of(p.q_starts, index, rows);
      if constexpr (Spec::LAYOUT == PAGED) found.keys.length = read_bound(p.k_bounds, index, p.most_keys);
      else found.keys = Span::of(p.k_bounds, index, p.most_keys);
    } else if (index == count) {
      found.queries.length = read_bound(p.q_starts, 0, rows);
    } else if (index == count + 1) {
      found.queries.start = read_bound(p.q_starts, count, rows), found.queries.length = rows - found.queries.start;
    }
    if constexpr (Spec::TOP_LEFT && !Spec::CAUSAL_FILL)  // no query sees the keys after the last query
      found.keys.length = least(found.keys.length, found.queries.length);
    return found;
  }

  DEV int batch() const { return Spec::LAYOUT == DENSE ? index : 0; }

  // In q, out or lse.
  template <class T> DEV T* query_row(const Operand<4>& operand, int token, int head) const {
    return operand.address<T>({batch(), queries.start + token, head});
  }

  DEV KeyPlace place_of(const AttentionProblem& p, int key) const {
    if constexpr (Spec::LAYOUT != PAGED) return {batch(), keys.start + key};
    const u32 page_size = u32(p.k.sizes[1]), entry = u32(key) / page_size;
    return {*p.page_table.address<i32>({index, int(entry)}), int(key - entry * page_size)};
  }

  // In k or v. Null stands for zeros.
  DEV const typename Spec::T* key_row(const AttentionProblem& p, const Operand<4>& operand, int key, int head) const {
    if (key >= keys.length || (Spec::WINDOWED && key < window_start(p))) return nullptr;
    const KeyPlace place = place_of(p, key);
    if (Spec::LAYOUT == PAGED && u32(place.page) >= operand.sizes[0]) return nullptr;
    return operand.address<typename Spec::T>({place.page, place.row, head});
  }

  // The keys before the one that stands level with the first query. It may be negative.
  DEV int prefix() const { return Spec::TOP_LEFT ? 0 : keys.length - queries.length; }

  // Returns the first key that any query sees. Earlier keys and values may hold NaN, so they must read as zeros.
  DEV int window_start(const AttentionProblem& p) const {
    return Spec::WINDOWED ? int(greatest<i64>(prefix() + 1 - p.window, 0)) : 0;
  }

  // Of a node in a tree. It is always an earlier node, or negative, so walks end.
  DEV int parent(const AttentionProblem& p, int node) const {
    const int given = *p.parents.address<i32>({queries.start + node});
    return given < node ? given : -1;
  }

  DEV int query_position(const AttentionProblem& p, int query) const {
    if constexpr (!Spec::TREE) return prefix() + query;
    int depth = 0;
    for (int node = parent(p, query); node >= 0; node = parent(p, node)) ++depth;
    return prefix() + depth;
  }

  DEV int key_position(const AttentionProblem& p, int key) const {
    return Spec::TREE && key >= prefix() ? query_position(p, key - prefix()) : key;
  }

  // A query sees no key before first_key, and none from end_key on. In a tree, not all between are visible.
  DEV int first_key(const AttentionProblem& p, int query) const {
    if constexpr (!Spec::WINDOWED) return 0;
    i64 reach = p.window - 1;
    if constexpr (Spec::TREE) {
      for (int above; reach > 0 && (above = parent(p, query)) >= 0; --reach) query = above;
      if (reach > 0) query = 0;
    }
    return int(greatest<i64>(prefix() + query - reach, 0));
  }

  DEV int end_key(int query) const {
    return Spec::CAUSAL || Spec::TREE ? greatest(least(prefix() + query + 1, keys.length), 0) : keys.length;
  }
};

// The turns that one position gives a pair of features.
DEV f64 rope_turns(const AttentionProblem& p, int pair) { return exp2(p.rope_decay * pair) * 0.15915494309189535; }
