// What the attention kernels share: the problem, where a sequence's keys are stored, and which of them a query sees.
// The generated `Spec` gives the element type T, the LAYOUT, a flag for each option, and the regions: see source.py.
#pragma once
#include "kernels/attention/regions.cuh"

enum KeyLayout { DENSE, PACKED, PAGED };

template <class Spec> struct AttentionProblem {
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
  static DEV Sequence at(const AttentionProblem<Spec>& p, int index) {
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
    if constexpr (Spec::TOP_LEFT && !Spec::FILL)  // no query sees the keys after the last query
      found.keys.length = least(found.keys.length, found.queries.length);
    return found;
  }

  DEV int batch() const { return Spec::LAYOUT == DENSE ? index : 0; }

  // Return the coordinates that the regions give to the sequence's first query and first key.
  DEV int query_origin() const { return Spec::LAYOUT == DENSE ? 0 : queries.start; }
  DEV int key_origin() const { return Spec::LAYOUT == PACKED ? keys.start : 0; }

  // Whether this is one of the caller's sequences, and not the rows outside all of them.
  DEV bool is_real(const AttentionProblem<Spec>& p) const { return Spec::LAYOUT == DENSE || index < p.sequences(); }

  // Returns the address of a query's row in q, out or lse.
  template <class T> DEV T* query_row(const Operand<4>& operand, int token, int head) const {
    return operand.address<T>({batch(), queries.start + token, head});
  }

  DEV KeyPlace place_of(const AttentionProblem<Spec>& p, int key) const {
    if constexpr (Spec::LAYOUT != PAGED) return {batch(), keys.start + key};
    const u32 page_size = u32(p.k.sizes[1]), entry = u32(key) / page_size;
    return {*p.page_table.template address<i32>({index, int(entry)}), int(key - entry * page_size)};
  }

  // Returns the address of a key's row in k or v, or null if the row must read as zeros.
  DEV const typename Spec::T* key_row(const AttentionProblem<Spec>& p, const Operand<4>& operand, int key, int head) const {
    if (key >= keys.length || (Spec::WINDOWED && key < window_start(p))) return nullptr;
    const KeyPlace place = place_of(p, key);
    if (Spec::LAYOUT == PAGED && u32(place.page) >= operand.sizes[0]) return nullptr;
    return operand.address<typename Spec::T>({place.page, place.row, head});
  }

  // Returns the position of the first query among the keys. It is negative if there are more queries than keys.
  DEV int prefix() const { return Spec::TOP_LEFT ? 0 : keys.length - queries.length; }

  // Returns the first key that any query sees. Earlier keys and values may hold NaN, so they must read as zeros.
  DEV int window_start(const AttentionProblem<Spec>& p) const {
    return Spec::WINDOWED && !Spec::FILL ? int(greatest<i64>(prefix() + 1 - p.window, 0)) : 0;
  }

  // Returns a tree node's parent. That is always an earlier node or negative, so every walk up the tree ends.
  DEV int parent(const AttentionProblem<Spec>& p, int node) const {
    const int given = *p.parents.template address<i32>({queries.start + node});
    return given < node ? given : -1;
  }

  DEV int query_position(const AttentionProblem<Spec>& p, int query) const {
    if constexpr (!Spec::TREE) return prefix() + query;
    int depth = 0;
    for (int node = parent(p, query); node >= 0; node = parent(p, node)) ++depth;
    return prefix() + depth;
  }

  DEV int key_position(const AttentionProblem<Spec>& p, int key) const {
    return Spec::TREE && key >= prefix() ? query_position(p, key - prefix()) : key;
  }

  // A query sees the keys in [first_key, end_key). In a tree, it sees only some of them.
  DEV int first_key(const AttentionProblem<Spec>& p, int query) const {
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
template <class Spec> DEV f64 rope_frequency(const AttentionProblem<Spec>& p, int pair) {
  return exp2(p.rope_decay * pair) * 0.15915494309189535;
}

// Returns the score that the score region takes, from a product of a query and a key.
//
// FAST_SOFTCAP has an absolute error of about cap * 2^-22. It goes through a sigmoid, since tanh.approx times a cap of
// 50 would be too coarse.
template <class Spec, class Real> DEV Real scaled_and_capped(const AttentionProblem<Spec>& p, Real product) {
  const Real scale = Real(p.scale), cap = Real(p.softcap);
  if constexpr (!Spec::SOFTCAP) return product * scale;
  else if constexpr (!is_half<typename Spec::T>) return cap * tanh(product * scale / cap);
  else if constexpr (Spec::FAST_SOFTCAP) return cap - 2.f * cap * approx::sigmoid(product * (-2.f * scale / cap));
  else return cap * tanhf(approx::div(product * scale, cap));
}

// Returns the score of a hidden key. Unless SCALED, it is divided by the scale, to stand among bare products.
template <class Spec, bool SCALED = true> DEV Compute<typename Spec::T> hidden_score(const AttentionProblem<Spec>& p) {
  return Spec::FILL ? Compute<typename Spec::T>(SCALED ? p.fill : p.unscaled_fill) : -infinity();
}

// Returns a head's sink: one more score in each of its rows, whose value is zero.
template <class Spec> DEV Compute<typename Spec::T> sink_of(const AttentionProblem<Spec>& p, int head) {
  return widen(*p.sinks.template address<typename Spec::Sink>({head}));
}
