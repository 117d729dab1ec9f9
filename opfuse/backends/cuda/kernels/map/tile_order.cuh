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
  // A number past the end stays as it is.
  template <class Index> DEV Index operator()(Index number) const {
    Index own_band = number;
    const Index within = divide(own_band, band), width = Index(columns);
    const bool is_last = own_band >= Index(last_band);
    const Divisor &whole = heights[0], &last = heights[1];
    const Divisor height = {is_last ? last.size : whole.size, is_last ? last.reciprocal : whole.reciprocal,
                            is_last ? last.shift : whole.shift};
    const int bits = within < Index(height.size) * (width >> lane_bits << lane_bits) ? int(lane_bits) : 0;
    Index tile = within >> bits;
    const Index row = own_band * Index(heights[0].size) + divide(tile, height);
    return number < Index(count) ? row * width + (tile << bits) + (within & (1 << bits) - 1) : number;
  }
};
