// What one pass over a row accumulates. Each accumulator has a State, and these functions:
//   identity()                   the state of no elements
//   add(state, terms)            takes in a thread's next Batch; terms(Constant<I>) returns that of fold I
//   combine(a, b)                joins the states of two threads or blocks
//   finish<Body>(state, at, totals)   sets the totals of its folds
#pragma once
#include "device/folds.cuh"

// The terms that a thread has of one row: VECTORS runs of WIDTH neighbours, which start STEP apart.
template <class T, int VECTORS, int WIDTH, int STEP, bool RAGGED> struct Batch {
  static constexpr int COUNT = VECTORS * WIDTH, RUN = RAGGED ? 1 : WIDTH;  // the terms of a run all exist, or none does
  T terms[COUNT];
  bool exists[COUNT];
  i64 first;  // the position of terms[0] in the row

  static DEV constexpr int offset(int i) { return i / WIDTH * STEP + i % WIDTH; }

  // Folds each(term) over the terms that exist, in the type Result.
  template <class Fold, class Result, class Each> DEV Result fold(Each each) const {
    Result result = Fold::template identity<Result>();
#pragma unroll
    for (int first = 0; first < COUNT; first += RUN) {
      Result own = each(terms[first]);
#pragma unroll
      for (int i = 1; i < RUN; ++i) own = Fold::combine(own, Result(each(terms[first + i])));
      if (exists[first]) result = Fold::combine(result, own);
    }
    return result;
  }

  // Returns the offset of the first term that passes the test. There must be one.
  template <class Test> DEV int find(Test test) const {
    int found = 0;
#pragma unroll
    for (int i = COUNT - 1; i >= 0; --i)
      if (exists[i] && test(terms[i])) found = offset(i);
    return found;
  }

  template <class Fold, class Result = T> DEV Result fold() const {
    return fold<Fold, Result>([](T x) { return x; });
  }
};

namespace fold {

// A sum, product, maximum or minimum. A batch is short, so its sum needs no more precision than its terms have.
template <class Fold, class State_, int INDEX> struct Plain {
  using State = State_;
  static constexpr bool COMMUTES = true;

  static DEV State identity() { return Fold::template identity<State>(); }
  static DEV State combine(State a, State b) { return Fold::combine(a, b); }

  template <class Terms> static DEV void add(State& state, Terms terms) {
    const auto batch = terms(Constant<INDEX>{});
    if constexpr (is_same<Fold, Prod>) state = combine(state, batch.template fold<Fold, State>());
    else state = combine(state, State(batch.template fold<Fold>()));
  }

  template <class Body, class Point> static DEV void finish(State state, Point&, typename Body::Totals& totals) {
    get<INDEX>(totals) = state;
  }
};

// Argmax or argmin: the position of the first NaN or, if there is none, of the first extreme value.
template <class Extreme, class T, class Index, int INDEX> struct Search {
  struct State {
    T value;
    Index position;
  };
  static constexpr bool COMMUTES = true;

  static DEV State identity() { return {Extreme::template identity<T>(), highest<Index>()}; }
  static DEV bool is_best(T x, T best) { return (x == best) | (x != x); }
  static DEV Index claim(State state, T best) { return is_best(state.value, best) ? state.position : highest<Index>(); }

  static DEV State combine(State a, State b) {
    const T best = Extreme::combine(a.value, b.value);
    return {best, least(claim(a, best), claim(b, best))};
  }

  // A thread's batches come in ascending order, so only a strictly better one counts.
  template <class Terms> static DEV void add(State& state, Terms terms) {
    const auto batch = terms(Constant<INDEX>{});
    const T best = Extreme::combine(state.value, batch.template fold<Extreme>());
    if (is_best(state.value, best)) return;
    state = {best, Index(batch.first) + batch.find([&](T x) { return is_best(x, best); })};
  }

  // If nothing was better than the identity, all the elements are equal.
  template <class Body, class Point> static DEV void finish(State state, Point&, typename Body::Totals& totals) {
    get<INDEX>(totals) = state.position == identity().position ? 0 : state.position;
  }
};

// max(x) and sum(exp(x - centre)), by the online softmax of Milakov and Gimelshein.
template <class T, int MAX, int SUM> struct OnlineSoftmax {
  struct State {
    T max, sum;  // of exp(x - base(max))
  };
  static constexpr bool COMMUTES = true;

  // The maximum, made finite. An infinity then gives NaN only where the two separate folds would.
  static DEV T base(T max) {
    constexpr T LARGEST = is_same<T, f32> ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
    return fmin(fmax(max, -LARGEST), LARGEST);
  }

  // The error of the fast exponential grows with -x, and so only in terms that are too small to matter.
  static DEV T weight(T x) {
    if constexpr (is_same<T, f32>) return approx::exp(x);
    else return exp(x);
  }

  static DEV State identity() { return {T(-infinity()), 0}; }

  static DEV State combine(State a, State b) {
    const T scale = a.max == b.max ? 1 : weight(-fabs(a.max - b.max));
    return {op::max(a.max, b.max), a.max > b.max ? fma(b.sum, scale, a.sum) : fma(a.sum, scale, b.sum)};
  }

  template <class Terms> static DEV void add(State& state, Terms terms) {
    const auto batch = terms(Constant<MAX>{});
    const T max = op::max(state.max, batch.template fold<Max>()), shift = base(max);
    const T sum = batch.template fold<Sum, T>([&](T x) { return weight(x - shift); });
    state = {max, state.sum * weight(base(state.max) - shift) + sum};
  }

  template <class Body, class Point> static DEV void finish(State state, Point& at, typename Body::Totals& totals) {
    get<MAX>(totals) = state.max;
    get<SUM>(totals) = state.sum * exp(base(state.max) - Body::centre(Constant<SUM>{}, at, totals));
  }
};

// sum(x) and sum((x - centre)^2), from moments about a pivot that follows the mean, so that a large mean cancels before
// anything is squared. This is Chan's update, except that `sum` keeps what the pivot's rounding leaves over.
template <class T, int SUM, int SQUARES> struct OnlineVariance {
  struct State {
    T count, pivot, sum, squares;  // the last two are of x - pivot
  };
  static constexpr bool COMMUTES = false;

  static DEV State identity() { return {}; }

  // Returns the same moments about another pivot. That must be finite, or an infinite sum would become NaN.
  static DEV State moved(State state, T wanted) {
    const T pivot = fabs(wanted) < infinity() ? wanted : state.pivot;
    const T step = state.pivot - pivot, sum = state.sum + state.count * step;
    return {state.count, pivot, sum, state.squares + step * (state.sum + sum)};
  }

  static DEV State combine(State a, State b) {
    const T count = a.count + b.count;
    a = moved(a, a.count ? a.pivot + (b.pivot - a.pivot) * (b.count * approx::reciprocal(count)) : b.pivot);
    b = moved(b, a.pivot);
    return {count, a.pivot, a.sum + b.sum, a.squares + b.squares};
  }

  template <class Terms> static DEV void add(State& state, Terms terms) {
    const auto batch = terms(Constant<SUM>{});
    if (state.count == 0) state = moved(state, batch.template fold<Max>());
    const T pivot = state.pivot;
    state.count += batch.template fold<Sum, f32>([](T) { return 1.f; });
    state.sum += batch.template fold<Sum, T>([&](T x) { return x - pivot; });
    state.squares += batch.template fold<Sum, T>([&](T x) { return (x - pivot) * (x - pivot); });
    state = moved(state, pivot + state.sum * approx::reciprocal(state.count));
  }

  template <class Body, class Point> static DEV void finish(State state, Point& at, typename Body::Totals& totals) {
    get<SUM>(totals) = fma(state.count, state.pivot, state.sum);
    const T excess = state.sum / state.count;
    const T off_centre = state.pivot - Body::centre(Constant<SQUARES>{}, at, totals) + excess;
    get<SQUARES>(totals) = op::max(state.squares - excess * state.sum, T(0)) + state.count * off_centre * off_centre;
  }
};

// Two accumulators that share a pass.
template <class A, class B> struct Both {
  struct State {
    typename A::State a;
    typename B::State b;
  };
  static constexpr bool COMMUTES = A::COMMUTES && B::COMMUTES;

  static DEV State identity() { return {A::identity(), B::identity()}; }
  static DEV State combine(State x, State y) { return {A::combine(x.a, y.a), B::combine(x.b, y.b)}; }

  template <class Terms> static DEV void add(State& state, Terms terms) {
    A::add(state.a, terms);
    B::add(state.b, terms);
  }

  template <class Body, class Point> static DEV void finish(State state, Point& at, typename Body::Totals& totals) {
    A::template finish<Body>(state.a, at, totals);
    B::template finish<Body>(state.b, at, totals);
  }
};

}  // namespace fold
