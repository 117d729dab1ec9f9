// The operators of reductions and scans. `start` makes a State from an element and its index, `combine` joins two
// states, `exchange` swaps one with another lane, and `finish` converts the last state to the result.
#pragma once
#include "device/math.cuh"

namespace fold {

// The base of the folds whose state is one number. Float sums and products accumulate in f64, so that long rows
// lose no accuracy.
template <class Self> struct Simple {
  template <class T> static DEV auto start(T x, i64) { return typename Self::template State<T>(x); }
  template <class T, class State> static DEV T finish(State state) { return T(state); }
  template <class State> static DEV State exchange(State state, int mask) { return shuffle_xor(state, mask); }
};

struct Sum : Simple<Sum> {
  template <class T> using State = Total<T>;
  template <class T> static DEV T identity() { return T(0); }
  template <class T> static DEV T combine(T a, T b) { return op::add(a, b); }
};

struct Prod : Simple<Prod> {
  template <class T> using State = Total<T>;
  template <class T> static DEV T identity() { return T(1); }
  template <class T> static DEV T combine(T a, T b) { return op::mul(a, b); }
};

struct Max : Simple<Max> {
  template <class T> using State = T;
  template <class T> static DEV T identity() {
    if constexpr (is_float<T>) return T(-infinity());
    else return lowest<T>();
  }
  template <class T> static DEV T combine(T a, T b) { return op::max(a, b); }
};

struct Min : Simple<Min> {
  template <class T> using State = T;
  template <class T> static DEV T identity() {
    if constexpr (is_float<T>) return T(infinity());
    else return highest<T>();
  }
  template <class T> static DEV T combine(T a, T b) { return op::min(a, b); }
};

// Argmax or argmin: the index of the first NaN or, if there is none, of the first extreme value.
template <class Extreme> struct Position {
  template <class T> struct State {
    T value;
    i64 position;
  };
  template <class S> static DEV S identity() {
    return {Extreme::template identity<decltype(S::value)>(), highest<i64>()};
  }
  template <class T> static DEV State<T> start(T x, i64 position) { return {x, position}; }
  template <class T> static DEV i64 finish(State<T> state) { return state.position; }

  template <class T> static DEV State<T> combine(State<T> a, State<T> b) {
    const T best = Extreme::combine(a.value, b.value);
    const bool a_is_best = a.value == best || a.value != a.value, b_is_best = b.value == best || b.value != b.value;
    return a_is_best && (!b_is_best || a.position < b.position) ? a : b;
  }
  template <class T> static DEV State<T> exchange(State<T> state, int mask) {
    return {shuffle_xor(state.value, mask), shuffle_xor(state.position, mask)};
  }
};

using Argmax = Position<Max>;
using Argmin = Position<Min>;

}  // namespace fold

// Returns the Fold's identity, such that combining with it keeps even the sign of a zero.
template <class Fold, class T> DEV T neutral() {
  if constexpr (is_same<Fold, fold::Sum> && is_float<T>) return -T(0);
  else return Fold::template identity<T>();
}

// A butterfly all-reduce over each group of LANES adjacent lanes. Every lane of a group gets the same bits.
template <class Fold, int LANES, class State> DEV State across_lanes(State state) {
#pragma unroll
  for (int mask = LANES / 2; mask; mask /= 2) state = Fold::combine(state, Fold::exchange(state, mask));
  return state;
}
