// A kernel.reduce of very short rows as the Body of a map, whose points are the rows: see unrolled.py.
#pragma once
#include "device/point.cuh"
#include "kernels/reduce/accumulators.cuh"

// Bit I of VARYING says whether the reduction's operand I varies along a row. If so, the map has LENGTH operands for it.
template <class Body, int LENGTH, u64 VARYING, class Inputs_, class Outputs_> struct UnrolledRows {
  using Inputs = Inputs_;
  using Outputs = Outputs_;
  static constexpr int INPUTS = Body::Inputs::COUNT;

  // Returns the map's number for an operand at one position of the row, counting from the operand `first`.
  static DEV constexpr int number(int first, int operand, int position) {
    int found = VARYING >> operand & 1 ? position : 0;
    for (int earlier = first; earlier < operand; ++earlier) found += VARYING >> earlier & 1 ? LENGTH : 1;
    return found;
  }

  // One position of the row at the map's point.
  template <class MapPoint, int POSITION> struct Point {
    MapPoint& at;

    template <int I> DEV auto read() { return at.template read<number(0, I, POSITION)>(); }
    template <int I, class T> DEV void write(T value) { at.template write<number(INPUTS, INPUTS + I, POSITION)>(value); }
  };

  template <class MapPoint> static DEV void apply(MapPoint& at) {
    Point<MapPoint, 0> start{at};
    typename Body::Totals totals{};
    static_for<Body::Passes::COUNT>([&](auto index) {
      using Pass = TypeAt<index, typename Body::Passes>;
      const auto row = Body::row_from(start, totals);
      auto state = Pass::identity();
      Pass::add(state, [&](auto fold) {
        Batch<decltype(Body::term(fold, start, row)), 1, LENGTH, LENGTH, false> batch;
        batch.first = 0;
        static_for<LENGTH>([&](auto position) {
          Point<MapPoint, position> own{at};
          batch.terms[position] = Body::term(fold, own, row), batch.exists[position] = true;
        });
        return batch;
      });
      Pass::template finish<Body>(state, start, totals);
    });
    Body::write_row(start, totals);
    const auto row = Body::row_from(start, totals);
    static_for<LENGTH>([&](auto position) {
      Point<MapPoint, position> own{at};
      Body::write_point(own, row);
    });
  }
};
