// Runs attention's regions at one point (batch, head, query, key). They are members of the generated `Spec`:
// `score(at, score)`, `mask(at)` and `bounds(at, ...)`. Each reads its inputs through the Point `at`, as in point.cuh.
#pragma once
#include "device/point.cuh"

enum ScoreAxis { BATCH, HEAD_AXIS, QUERY, KEY };

// A kernel.load whose subscript AXIS advances with the key, and whose others do not depend on it. A thread's keys in
// one block are then a run of neighbouring elements.
template <int I, int NUMBER, int AXIS, class Point, class... Where> DEV auto load_run(Point& at, Where... where) {
  return at.template load_run<I, NUMBER, AXIS>(where...);
}

// An integer that moves by STEP with each key, as an f32. A thread then converts one for each row, and adds to it.
template <int NUMBER, int STEP, class Point> DEV f32 convert_run(Point& at, i64 value) {
  return at.template convert_run<NUMBER, STEP>(value);
}

// A Point that reads each input from global memory, through its strides.
template <class Spec> struct ScorePoint {
  template <int I> using Input = TypeAt<I, typename Spec::Inputs>;

  const Operand<Spec::RANK>* inputs;
  int coordinates[4];

  template <class Params>
  DEV ScorePoint(const Params& p, const int (&at)[4]) : inputs(p.inputs), coordinates{at[0], at[1], at[2], at[3]} {}

  template <int I> DEV const Input<I>* address() const { return inputs[I].template address<Input<I>>(coordinates); }
  template <int I> DEV auto read() const { return widen(*address<I>()); }
  template <int I> DEV i64 scalar() const { return i64(inputs[I].data); }
  template <int I, class... Where> DEV auto load(int, Where... where) const {
    return widen(inputs[I].template load_or_zero<Input<I>, Input<I>, i64>(where...));
  }
  template <int I, int NUMBER, int AXIS, class... Where> DEV auto load_run(Where... where) const {
    return load<I>(NUMBER, where...);
  }
  template <int NUMBER, int STEP> DEV f32 convert_run(i64 value) const { return f32(value); }
};

// The queries of a tile: one batch, and inclusive ranges of heads and queries.
struct QueryBox {
  int batch, first_head, last_head, first_query, last_query;
};

// What a mask may do to a block. An empty block lacks MAY_SEE, and a full one MAY_HIDE.
constexpr u32 MAY_SEE = 1, MAY_HIDE = 2;

// Bounds the mask over these queries and an inclusive range of keys, by interval arithmetic.
template <class Spec, class Params> DEV u32 bound_mask(const Params& p, const QueryBox& box, int first, int last) {
  ScorePoint<Spec> at(p, {box.batch, box.first_head, box.first_query, first});
  return Spec::bounds(at, box.batch, box.first_head, box.last_head, box.first_query, box.last_query, first, last);
}
