// kernel.stencil: each thread computes a tile of windows in registers. It loads the patch of x under the tile once,
// and uses each element for every window that covers it. Neighbouring threads share their loads through L1.
#pragma once
#include "device/folds.cuh"
#include "device/vector.cuh"
#include "kernels/map/tile_order.cuh"

// The window along one axis, and a thread's share: TILE windows, of which it takes TAPS taps at each step. Windows
// that do not overlap may be SPACING apart in a tile, so that a warp takes neighbouring ones.
template <int WINDOW_, int STRIDE_, int DILATION_, int TILE_, int TAPS_, bool PADDED = false, int SPACING_ = 1>
struct WindowAxis {
  static constexpr bool MAY_BE_OUTSIDE = PADDED || TILE_ * SPACING_ > 1;
  static constexpr int SPACING = SPACING_;
  static constexpr int WINDOW = WINDOW_, STRIDE = STRIDE_, DILATION = DILATION_, TILE = TILE_, TAPS = TAPS_;
  static constexpr int STEPS = WINDOW / TAPS, PATCH = (TILE - 1) * STRIDE + (TAPS - 1) * DILATION + 1;

  // Returns how far the patch's i-th element is from its first.
  static DEV constexpr int distance(int i) { return i + i / STRIDE * STRIDE * (SPACING - 1); }
};

// The reduction of one window. The Fold's identity also stands for the padding.
template <class Fold, class T> struct WindowFold {
  T value;
  static DEV WindowFold start() { return {Fold::template identity<T>()}; }
  DEV void add(T x, bool, int) { value = Fold::combine(value, x); }
  DEV T result() const { return value; }
};

// The number of the first tap that is NaN or, if there is none, the greatest. Taps may arrive in any order.
template <class T> struct WindowFold<fold::Argmax, T> {
  T value;
  u32 best;
  static DEV WindowFold start() { return {fold::Max::identity<T>(), ~0u}; }
  DEV void add(T x, bool is_inside, int tap) {
    const bool is_nan = x != x, is_earlier = u32(tap) < best;  // & and | below, since && and || become branches
    const bool wins = is_inside & ((x > value) | (is_nan & (value == value)) | (is_earlier & (is_nan | (x == value))));
    value = wins ? x : value, best = wins ? tap : best;
  }
  DEV i32 result() const { return best == ~0u ? 0 : best; }
};

struct NoPrologue {
  using Inputs = Types<>;
  using Outputs = Types<void>;
};

// The tile spans two of the `Axes`: ROW and the last. A load takes X_WIDTH elements of the last, which are all in
// bounds or all out. To be aligned, the loads start LEAD elements before the patch.
// WEIGHTS says how the weights vary along a tile's row. SLIDING has a bit for each of the prologue's
// inputs that varies within a window.
template <class Body, class Prologue, u32 SLIDING, class Axes, int ROW, class Index, class Modes, int X_WIDTH,
          bool X_IS_DENSE, AccessMode WEIGHTS, int LEAD = 0>
struct Stencil {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 4, AXES = Axes::COUNT, LAST = AXES - 1;
  using T = typename Body::T;
  using Term = typename Body::Term;
  using Reduction = WindowFold<typename Body::Fold, Term>;
  using Rows = TypeAt<ROW, Axes>;
  using Columns = TypeAt<LAST, Axes>;
  using Tile = Reduction[Rows::TILE][Columns::TILE];
  using Weights = Term[Rows::TAPS][Columns::TAPS][Columns::TILE];

  struct Params {
#include "kernels/stencil/family.py:StencilParams"
  };

  // Where one step reads: the corner of its patch in x, and its first tap.
  struct Step {
    const T *x, *weights;
    Index at[AXES];
    bool is_inside;  // along the axes that the tile does not span
    int tap;
    Packed<T, X_WIDTH> padding;
  };

  template <int FROM> static DEV constexpr int steps() {
    if constexpr (FROM == AXES) return 1;
    else return TypeAt<FROM, Axes>::STEPS * steps<FROM + 1>();
  }

  template <int FROM> static DEV constexpr int taps() {
    if constexpr (FROM == AXES) return 1;
    else return TypeAt<FROM, Axes>::WINDOW * taps<FROM + 1>();
  }

  static DEV Step step_at(const Params& p, const Index (&corner)[AXES], int number) {
    Step step = {nullptr, nullptr, {}, true, 0};
    if constexpr (!is_same<typename Body::Fold, fold::Sum>)
      step.padding = Packed<T, X_WIDTH>::narrowed([](int) { return Reduction::start().value; });
    Index x = 0, weight = 0;
    static_for<AXES>([&](auto axis) {
      using Axis = TypeAt<axis, Axes>;
      const int tap = number / steps<axis + 1>() % Axis::STEPS * Axis::TAPS;
      const Index at = step.at[axis] = corner[axis] * Axis::STRIDE + tap * Axis::DILATION - Index(p.padding[axis]);
      if (axis != ROW && axis != LAST) step.is_inside &= is_within<axis>(p, at);
      x += at * Index(p.x.strides[axis]);
      weight += corner[axis] * Index(p.weights.strides[axis]) + tap * Index(p.tap_strides[axis]);
      step.tap += tap * taps<axis + 1>();
    });
    step.x = static_cast<const T*>(p.x.data) + x, step.weights = static_cast<const T*>(p.weights.data) + weight;
    return step;
  }

  template <int AXIS> static DEV bool is_within(const Params& p, Index at) {
    return !TypeAt<AXIS, Axes>::MAY_BE_OUTSIDE || Bits<Index>(at) < Bits<Index>(p.x.sizes[AXIS]);
  }

  static DEV void load_weights(const Params& p, const Step& step, Weights& weights) {
    constexpr int WIDTH = WEIGHTS == CONTIGUOUS ? Columns::TILE : 1;
    const Index stride = WEIGHTS == STRIDED ? Index(p.weights.strides[LAST]) : 0;
#pragma unroll
    for (int row = 0; row < Rows::TAPS; ++row)
#pragma unroll
      for (int column = 0; column < Columns::TAPS; ++column) {
        const T* first = step.weights + (row * Index(p.tap_strides[ROW]) + column * Index(p.tap_strides[LAST]));
#pragma unroll
        for (int i = 0; i < Columns::TILE; i += WIDTH) {
          const auto loaded = *reinterpret_cast<const Packed<T, WIDTH>*>(first + i * stride);
#pragma unroll
          for (int j = 0; j < WIDTH; ++j) weights[row][column][i + j] = loaded.widened(j);
        }
      }
  }

  // The prologue's view of one element of the patch. Coordinates are clamped, and are 0 where an input does not vary,
  // so that the loads need no branch and the compiler can share them.
  struct Element {
    const Params& p;
    Index coordinates[AXES];
    Term result;

    template <int I> DEV auto read() const {
      Index at[AXES];
      static_for<AXES>([&](auto axis) {
        const bool varies = SLIDING >> I & 1 || TypeAt<axis, Axes>::WINDOW == 1;
        at[axis] = varies ? least(Bits<Index>(coordinates[axis]), Bits<Index>(p.x.sizes[axis] - 1)) : 0;
      });
      return widen(*p.prologue.input(I).template address<TypeAt<I, typename Prologue::Inputs>, Index>(at));
    }
    template <int> DEV void write(Term value) { result = value; }
  };

  static DEV Term prepared(const Params& p, const Step& step, int row, int column, Term x, bool exists) {
    if constexpr (is_same<Prologue, NoPrologue>) {
      return x;
    } else {
      Element element{p};
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis)
        element.coordinates[axis] = step.at[axis] + (axis == ROW ? Rows::distance(row) : axis == LAST ? column : 0);
      Prologue::apply(element, x);
      return exists ? element.result : x;
    }
  }

  // Adds one row of the patch to each window of the tile that has a tap in it.
  static DEV void add_row(const Params& p, const Step& step, int row, const Weights& weights, Tile& tile) {
    const bool row_is_inside = step.is_inside && is_within<ROW>(p, step.at[ROW] + Rows::distance(row));
    const T* first = step.x + Rows::distance(row) * Index(p.x.strides[ROW]);
    const Index stride = X_IS_DENSE ? 1 : Index(p.x.strides[LAST]);
    constexpr int LOADED = ceil_div(LEAD + Columns::PATCH, X_WIDTH) * X_WIDTH;
    constexpr bool ARE_CHANNELS = X_WIDTH > 1 && Columns::WINDOW == 1 && Columns::STRIDE == 1 && Columns::TILE == X_WIDTH;
    Term terms[LOADED];
    bool is_inside[LOADED];
#pragma unroll
    for (int i = -LEAD; i < Columns::PATCH; i += X_WIDTH) {
      const bool exists = row_is_inside && (ARE_CHANNELS || is_within<LAST>(p, step.at[LAST] + i));
      auto loaded = step.padding;
      if (exists) loaded = *reinterpret_cast<const Packed<T, X_WIDTH>*>(first + i * stride);
#pragma unroll
      for (int j = 0; j < X_WIDTH; ++j)
        if (i + j >= 0) terms[i + j] = prepared(p, step, row, i + j, loaded.widened(j), exists), is_inside[i + j] = exists;
    }
#pragma unroll
    for (int own = 0; own < Rows::TILE; ++own) {
      const int distance = row - own * Rows::STRIDE, down = distance / Rows::DILATION;
      if (distance < 0 || distance % Rows::DILATION || down >= Rows::TAPS) continue;
#pragma unroll
      for (int across = 0; across < Columns::TAPS; ++across)
#pragma unroll
        for (int i = 0; i < Columns::TILE; ++i) {
          const int at = i * Columns::STRIDE + across * Columns::DILATION;
          Term term = terms[at];
          if constexpr (Body::WEIGHTED) term = op::mul(term, weights[down][across][i]);
          tile[own][i].add(term, is_inside[at], step.tap + down * taps<ROW + 1>() + across);
        }
    }
  }

  static DEV void run(const Params& p) {
    using Number = Bits<Index>;
    const Number number = Number(blockIdx.x) * THREADS + threadIdx.x;
    Number place[AXES + 1];
    unravel<0, AXES + 1>(Modes::TILED ? p.tiles(number) : number, p.grid, place);
    place[AXES] += place[1] * Number(p.grid[AXES].size);
    Index corner[AXES];
    static_for<AXES>([&](auto axis) {
      using Axis = TypeAt<axis, Axes>;
      const Number own = place[axis ? axis + 1 : 0], within = own % Axis::SPACING;
      corner[axis] = (own - within) * Axis::TILE + within;
    });
    prefetch_params(p);
    wait_for_previous_kernel();
    if (place[0] >= Number(p.grid[0].size)) return;

    Tile tile;
#pragma unroll
    for (int i = 0; i < Rows::TILE * Columns::TILE; ++i)
      tile[i / Columns::TILE][i % Columns::TILE] = Reduction::start();
    constexpr int STEPS = steps<0>(), WORK = Rows::TILE * Rows::TAPS * Columns::TILE * Columns::TAPS;
#pragma unroll(STEPS <= 256 / WORK ? STEPS : WORK < 16 ? 4 : 1)
    for (int number = 0; number < STEPS; ++number) {
      const Step step = step_at(p, corner, number);
      Weights weights;
      if constexpr (Body::WEIGHTED) load_weights(p, step, weights);
#pragma unroll
      for (int row = 0; row < Rows::PATCH; ++row) add_row(p, step, row, weights, tile);
    }

#pragma unroll
    for (int row = 0; row < Rows::TILE; ++row) {
      PointVector<Body, AXES, AXES, Number, Modes> points = {&p.operands};
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis) points.coordinates[axis] = corner[axis] + (axis == ROW ? row * Rows::SPACING : 0);
      const i64* sizes = p.operands.output(0).sizes;
      if (corner[ROW] + row * Rows::SPACING >= Index(sizes[ROW])) break;
      points.count = int(least<Index>(Index(sizes[LAST]) - corner[LAST], Columns::TILE));
      points.load();
      points.finish([&](auto& at) { Body::apply(at, tile[row][at.number].result()); });
    }
  }
};
