// What the attention kernels share: the problem, where a sequence's keys are stored, and which of them a query sees.
// The generated `Spec` gives the element type T, the LAYOUT, the flags CAUSAL, TOP_LEFT, CAUSAL_FILL, TREE, WINDOWED
// and ROPE, the element types of the ScoreOperands, and `modify`, which applies the scale and score_ops.cuh's ops.
#pragma once
#include "device/point.cuh"

enum KeyLayout { DENSE, PACKED, PAGED };

struct AttentionProblem {
#include "kernels/attention/problem.py:AttentionProblem"

  DEV int group() const { return int(q.sizes[2]) / int(k.sizes[2]); }
  DEV int sequences() const { return int(q_starts.sizes[0]) - 1; }
};

// Reads a start or a length, clamped to [0, limit], so that a malformed one never leads to an access out of bounds.
DEV int read_bound(const Operand<1>& bounds, int index, i64 limit) {
  return least(greatest(*bounds.address<i32>({index}), 0), int(limit));
}

struct Span {
  int start, length;

  static DEV Span of(const Operand<1>& starts, int index, i64 rows) {
    const int start = read_bound(starts, index, rows);
    return {start, greatest(read_bound(starts, index + 1, rows) - start, 0)};
  }
};

// The location of a key in k and v. A page outside the pool reads as zeros.
struct KeyPlace {
  int page, row;
};

template <class Spec> struct Sequence {
  int index;
  Span queries, keys;

  // Returns sequence `index`. The rows before the first start and after the last are two more sequences, with no keys.
  static DEV Sequence at(const AttentionProblem& p, int index) {
    const int rows = int(p.q.sizes[1]), count = p.sequences();
    Sequence found = {index, {0, 0}, {0, 0}};
    if constexpr (Spec::LAYOUT == DENSE) {
      found.queries.length = rows, found.keys.length = int(p.max_keys);
    } else if (index < count) {
      found.queries = Span::of(p.q_starts, index, rows);
      if constexpr (Spec::LAYOUT == PAGED) found.keys.length = read_bound(p.k_bounds, index, p.max_keys);
      else found.keys = Span::of(p.k_bounds, index, p.max_keys);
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

  // Returns the address of a query's row in q, out or lse.
  template <class T> DEV T* query_row(const Operand<4>& operand, int token, int head) const {
    return operand.address<T>({batch(), queries.start + token, head});
  }

  DEV KeyPlace place_of(const AttentionProblem& p, int key) const {
    if constexpr (Spec::LAYOUT != PAGED) return {batch(), keys.start + key};
    const u32 page_size = u32(p.k.sizes[1]), entry = u32(key) / page_size;
    return {*p.page_table.address<i32>({index, int(entry)}), int(key - entry * page_size)};
  }

  // Returns the address of a key's row in k or v, or null if the row must read as zeros.
  DEV const typename Spec::T* key_row(const AttentionProblem& p, const Operand<4>& operand, int key, int head) const {
    if (key >= keys.length || (Spec::WINDOWED && key < window_start(p))) return nullptr;
    const KeyPlace place = place_of(p, key);
    if (Spec::LAYOUT == PAGED && u32(place.page) >= operand.sizes[0]) return nullptr;
    return operand.address<typename Spec::T>({place.page, place.row, head});
  }

  // Returns the position of the first query among the keys. It is negative if there are more queries than keys.
  DEV int prefix() const { return Spec::TOP_LEFT ? 0 : keys.length - queries.length; }

  // Returns the first key that any query sees. Earlier keys and values may hold NaN, so they must read as zeros.
  DEV int window_start(const AttentionProblem& p) const {
    return Spec::WINDOWED ? int(greatest<i64>(prefix() + 1 - p.window, 0)) : 0;
  }

  // Returns a tree node's parent. That is always an earlier node or negative, so every walk up the tree ends.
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

  // A query sees the keys in [first_key, end_key). In a tree, it sees only some of them.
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

// Returns a feature pair's rotary frequency, in revolutions per position.
DEV f64 rope_frequency(const AttentionProblem& p, int pair) { return exp2(p.rope_decay * pair) * 0.15915494309189535; }
