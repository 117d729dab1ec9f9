// The ops that attention applies to its scores before the softmax. The generated `Spec::modify` calls them in order.
#pragma once
#include "kernels/attention/attention.cuh"

// A product that is never contracted into an FMA. The softmax subtracts the row maximum from each score, and an FMA
// would leave the maximum's rounding error in the exponent, which overflows for large scores.
DEV f32 rounded_product(f32 a, f32 b) { return __fmul_rn(a, b); }
DEV f64 rounded_product(f64 a, f64 b) { return __dmul_rn(a, b); }

// `Scores` holds one thread's scores. Its `map(f)` replaces each score by f(score), and its `map_with<I>(f)` by
// f(score, element), with operand I's element for the same query and key. I indexes AttentionProblem::score_operands.
template <class Spec, class Scores> struct ScoreOps {
  using T = typename Spec::T;
  using Real = Compute<T>;

  const AttentionProblem& p;
  Scores scores;

  template <int I> DEV Real scalar() const {
    return Real(widen(*static_cast<const TypeAt<I, typename Spec::ScoreOperands>*>(p.score_operands[I].data)));
  }

  DEV void multiply(Real factor) {
    scores.map([&](Real score) { return rounded_product(score, factor); });
  }

  DEV void scale() { multiply(Real(p.scale)); }

  template <int I> DEV void mul() { multiply(scalar<I>()); }

  template <int I> DEV void div() {
    const Real divisor = scalar<I>();
    scores.map([&](Real score) {
      if constexpr (is_half<T>) return approx::div(score, divisor);
      else return score / divisor;
    });
  }

  // Computes score * factor + bias, so that the scale can share the add's instruction.
  template <int I> DEV void add(Real factor = 1) {
    scores.template map_with<I>([&](Real score, auto bias) { return fma(score, factor, Real(widen(bias))); });
  }

  // Keeps the scores where the mask equals KEEP_IF. It selects, because adding the fill would keep a NaN.
  template <int I, bool KEEP_IF> DEV void select(Real fill = -infinity()) {
    scores.template map_with<I>([&](Real score, i1 mask) { return bool(mask) == KEEP_IF ? score : fill; });
  }

  // Computes cap * tanh(score * factor / cap). The FAST form has an absolute error of about cap * 2^-22. It goes
  // through a sigmoid, since tanh.approx times a cap of 50 would be too coarse.
  template <bool FAST> DEV void softcap(Real factor = 1) {
    const Real cap = Real(p.softcap);
    scores.map([&](Real score) {
      if constexpr (!is_half<T>) return rounded_product(cap, tanh(score * factor / cap));
      else if constexpr (FAST) return cap - 2.f * cap * approx::sigmoid(score * (-2.f * factor / cap));
      else return rounded_product(cap, tanhf(approx::div(score * factor, cap)));
    });
  }
};
