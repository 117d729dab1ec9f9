// The order in which threads cover a matrix when operands disagree about its layout: see tiling.py.
#pragma once
#include "device/point.cuh"

// Modes whose threads take their vectors in a TileOrder.
template <class Modes> struct Tiled : Modes {
  static constexpr bool TILED = true;
};

struct TileOrder {
#include "kernels/map/tiling.py:TileOrder"

  // Returns the row-major position of the element that comes `number`-th. Columns that fill no tile come one by one.
  template <class Index> DEV Index operator()(Index number) const {
    const Index within = divide(number, band), width = Index(columns);
    const Divisor& height = heights[number >= Index(last_band)];
    const int bits = within < Index(height.size) * (width >> lane_bits << lane_bits) ? int(lane_bits) : 0;
    Index tile = within >> bits;
    const Index row = number * Index(heights[0].size) + divide(tile, height);
    return row * width + (tile << bits) + (within & (1 << bits) - 1);
  }
};
