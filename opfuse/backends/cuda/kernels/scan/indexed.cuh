// A running maximum or minimum that keeps the index of its element, as cummax does, in the same pass.
#pragma once
#include "device/folds.cuh"
#include "device/point.cuh"

// An extreme so far, and how far along the scan the latest element is that equals it or is NaN.
template <class T, class Position> struct alignas(sizeof(T) == 8 || sizeof(Position) == 8 ? 16 : 8) Record {
  T value;
  Position position;
};

template <class T, class P> DEV Record<T, P> shuffle(Record<T, P> x, int lane) {
  return {shuffle(x.value, lane), shuffle(x.position, lane)};
}
template <class T, class P> DEV Record<T, P> shuffle_up(Record<T, P> x, int distance) {
  return {shuffle_up(x.value, distance), shuffle_up(x.position, distance)};
}
template <class T, class P> DEV Record<T, P> shuffle_xor(Record<T, P> x, int mask) {
  return {shuffle_xor(x.value, mask), shuffle_xor(x.position, mask)};
}

// The fold of Records. It is commutative, since a look-back combines tiles in any order.
template <class Extreme> struct Latest {
  template <class R> static DEV R identity() { return {Extreme::template identity<decltype(R::value)>(), 0}; }

  template <class T, class P> static DEV Record<T, P> combine(Record<T, P> a, Record<T, P> b) {
    const T best = Extreme::combine(a.value, b.value);
    const auto claim = [&](Record<T, P> x) { return x.value == best || x.value != x.value ? x.position : 0; };
    return {best, greatest(claim(a), claim(b))};
  }
};

// Turns a Body whose `apply` also takes an index into one that any scan kernel runs. The scanned axis must be the last.
template <class Body, class Position, bool REVERSE> struct Indexed : Body {
  using Sum = Record<Compute<typename Body::Sum>, Position>;
  using Fold = Latest<typename Body::Fold>;
  template <class Point> static constexpr int LAST = sizeof(Point::coordinates) / sizeof(*Point::coordinates) - 1;

  template <class Point> static DEV Sum term(Point& at) {
    return {Body::term(at), Position(at.coordinates[LAST<Point>])};
  }

  template <class Point> static DEV void apply(Point& at, Sum record) {
    const Position last = Position(at.operands->output(0).sizes[LAST<Point>]) - 1;
    Body::apply(at, record.value, i64(REVERSE ? last - record.position : record.position));
  }
};
