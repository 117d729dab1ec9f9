// What the GEMM kernels share: the problem, the order of tiles, and the epilogue on one fragment.
#pragma once
#include "device/point.cuh"

// What a Body has unless it says otherwise.
struct PlainEpilogue {
  static constexpr int HEAD = 0;       // the columns are cut into heads of this many
  static constexpr int PARTNER = 0;    // `apply` also gets `term` of the column at this distance, in runs of twice it
  static constexpr u32 SCATTERED = 0;  // a bit for each output whose rows go to slots that the epilogue names
};

template <class Body> DEV constexpr int partner_of(int column, int distance = Body::PARTNER) {
  return column % (2 * distance) < distance ? column + distance : column - distance;
}

struct ExtraStrides {
  i64 head, slot, slots;
};

// The domain is [outer batch, inner batch, m, n]. With several splits, each takes a range of K and
// writes its own copy of the outer batch.
template <class Body> struct GemmProblem {
  static constexpr int INPUTS = Body::Inputs::COUNT;
  i64 sizes[4], k, splits, k_per_split;
  Operand<4> a, b[Body::PRODUCTS];  // as [., ., m, k] and [., ., n, k]
  Operands<Body, 4> operands;
  ExtraStrides extras[INPUTS + Body::Outputs::COUNT];

  DEV int m() const { return int(sizes[2]); }
  DEV int n() const { return int(sizes[3]); }

  // Operands are numbered inputs first.
  template <class Index> DEV i64 column_offset(int operand, Index column, i64 stride) const {
    if constexpr (Body::HEAD == 0) return column * stride;
    else return column / Body::HEAD * extras[operand].head + column % Body::HEAD * stride;
  }

  // Null for a slot that does not exist.
  template <class T> DEV T* slot_address(int operand, i64 slot) const {
    return u64(slot) < u64(extras[operand].slots)
               ? static_cast<T*>(operands.all[operand].data) + slot * extras[operand].slot
               : nullptr;
  }
};

// One point of an epilogue, whose inputs have been loaded.
template <class Body> struct EpiloguePoint {
  Values<typename Body::Inputs> inputs;
  Values<typename Body::Outputs> outputs;
  i64 slots[Body::Outputs::COUNT];

  template <int I> DEV auto read() { return get<I>(inputs); }
  template <int I, class T> DEV void write(T value) { get<I>(outputs) = value; }
  template <int I, class T> DEV void scatter(T value, i64 slot) { get<I>(outputs) = value, slots[I] = slot; }
};

struct GemmTile {
  int outer, inner, row, column, first_k, last_k;
  int out_outer;  // the outer batch of the outputs
};

// Numbers the tiles so that those which run together form a near-square patch, and share the L2 cache.
template <int ROWS, int COLUMNS> struct TileOrder {
  static constexpr int BAND = 2048 / ROWS;
  u32 down, across, count;

  template <class Problem>
  DEV TileOrder(const Problem& p)
      : down(ceil_div(p.m(), ROWS)),
        across(ceil_div(p.n(), COLUMNS)),
        count(down * across * u32(p.sizes[0] * p.sizes[1] * p.splits)) {}

  template <class Problem> DEV GemmTile locate(const Problem& p, u32 number) const {
    const u32 matrix = number / (down * across), within = number % (down * across);
    const u32 band = within / (BAND * across), in_band = within % (BAND * across);
    const u32 band_rows = least<u32>(BAND, down - band * BAND);
    const u32 out_outer = matrix / u32(p.sizes[1]), split = out_outer / u32(p.sizes[0]);
    const int first_k = split * int(p.k_per_split);
    return {int(out_outer % u32(p.sizes[0])),
            int(matrix % u32(p.sizes[1])),
            int(band * BAND + in_band % band_rows) * ROWS,
            int(in_band / band_rows) * COLUMNS,
            first_k,
            least(first_k + int(p.k_per_split), int(p.k)),
            int(out_outer)};
  }
};

// How the epilogue reaches an operand. The host picks from the strides; the last three are Hopper's.
enum Access {
  SINGLY,  // from global memory, at any strides
  PAIRS,   // from global memory, two columns at a time
  ROW,     // the same in every row: through shared memory, once for a tile
  COLUMN,  // the same in every column: in registers
  TILE,    // through shared memory, by TMA
};

template <Access... EACH> struct Accesses {
  static DEV constexpr Access at(int i) {
    constexpr Access all[] = {EACH..., SINGLY};
    return all[i];
  }
  static DEV constexpr int count(Access kind, int among_first = sizeof...(EACH)) {
    return among_first ? count(kind, among_first - 1) + (at(among_first - 1) == kind) : 0;
  }
};

// A thread's eight points of a fragment. This moves the operands that live in global memory.
template <class Body, class InputAccess, class OutputAccess> struct EpilogueFragment {
  template <int I> using In = TypeAt<I, typename Body::Inputs>;
  template <int I> using Out = TypeAt<I, typename Body::Outputs>;

  static constexpr int INPUTS = Body::Inputs::COUNT;

  EpiloguePoint<Body> points[8];

  // Calls step(first point, address, column stride, columns left) for each of the thread's four pairs.
  template <Access HOW, class T, int OPERAND, class Step>
  DEV void each_pair(const GemmProblem<Body>& p, int4 corner, int right, Step step) const {
    const Operand<4>& operand = p.operands.all[OPERAND];
    const int lane = threadIdx.x % 32, column = corner.w + lane % 4 * 2;
    i64 stride = HOW == PAIRS ? 1 : operand.strides[3];
    if constexpr (HOW == SINGLY) forget(stride);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int where[] = {corner.x, corner.y, corner.z + lane / 4 + 8 * half};
      T* row = operand.template address<T>(where);
      int left = where[2] < p.m() ? p.n() - column : 0;
      if constexpr (Body::SCATTERED << INPUTS >> OPERAND & 1) {
        row = p.template slot_address<T>(OPERAND, points[2 * half].slots[OPERAND - INPUTS]);
        left = row ? left : 0;
      }
      auto at = [&](int across) {
        return Body::HEAD ? row + p.column_offset(OPERAND, u32(column + across), stride)
                          : row + column * stride + across * stride;
      };
      step(2 * half, at(right), stride, left - right);
      step(2 * half + 4, at(right + 8), stride, left - right - 8);
    }
  }

  // The fragment starts `right` columns from `corner`, which is outer batch, inner batch, row and column.
  DEV void load(const GemmProblem<Body>& p, int4 corner, int right) {
    static_for<Body::Inputs::COUNT>([&](auto index) {
      constexpr int I = index;
      constexpr Access HOW = InputAccess::at(I);
      using T = In<I>;
      if constexpr (HOW == SINGLY || HOW == PAIRS)
        each_pair<HOW, T, I>(p, corner, right, [&](int point, T* source, i64 stride, int left) {
          auto &first = get<I>(points[point].inputs), &second = get<I>(points[point + 1].inputs);
          if constexpr (HOW == SINGLY) {
            first = widen(left > 0 ? source[0] : T{}), second = widen(left > 1 ? source[stride] : T{});
          } else if constexpr (is_half<T>) {
            const u32 pair = left > 0 ? *reinterpret_cast<u32*>(source) : 0;
            first = unpack<T>(pair, 0), second = unpack<T>(pair, 1);
          } else {
            const Vector<T, 2> pair = left > 0 ? *reinterpret_cast<Vector<T, 2>*>(source) : Vector<T, 2>{};
            first = pair.at[0], second = pair.at[1];
          }
        });
    });
  }

  // `second` is the other product, where there are two, or else the product at the `partner`'s points.
  template <class Accumulator>
  DEV void compute(const Accumulator* first, const Accumulator* second, EpilogueFragment& partner) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (Body::PRODUCTS == 2) Body::apply(points[i], first[i], second[i]);
      else if constexpr (Body::PARTNER == 1) Body::apply(points[i], first[i], Body::term(points[i ^ 1], first[i ^ 1]));
      else if constexpr (Body::PARTNER > 1) Body::apply(points[i], first[i], Body::term(partner.points[i], second[i]));
      else Body::apply(points[i], first[i]);
    }
  }

  template <Access FOR_TILE = TILE> DEV void store(const GemmProblem<Body>& p, int4 corner, int right) {
    static_for<Body::Outputs::COUNT>([&](auto index) {
      constexpr int I = index;
      constexpr Access HOW = OutputAccess::at(I) == TILE ? FOR_TILE : OutputAccess::at(I);
      using T = Out<I>;
      if constexpr (HOW == SINGLY || HOW == PAIRS)
        each_pair<HOW, T, INPUTS + I>(p, corner, right, [&](int point, T* target, i64 stride, int left) {
          const auto first = get<I>(points[point].outputs), second = get<I>(points[point + 1].outputs);
          if constexpr (HOW == SINGLY) {
            if (left > 0) target[0] = narrow<T>(first);
            if (left > 1) target[stride] = narrow<T>(second);
          } else if constexpr (is_half<T>) {
            const u32 pair = pack<T>(first, second);
            if (left > 0) *reinterpret_cast<u32*>(target) = pair;
          } else {
            if (left > 0) store_whole(target, Vector<T, 2>{first, second});
          }
        });
    });
  }
};

// What tensor cores accumulate factors of type T in.
template <class T> using TensorCoreSum = Either<is_float<T>, f32, i32>;

// The epilogue of one split of K: it stores the sums as they are, for SumPartials.
template <class T, class Sum, int COUNT> struct PartialProducts : PlainEpilogue {
  using Factor = T;
  using Product = Sum;
  using Inputs = Types<>;
  using Outputs = Either<COUNT == 2, Types<Sum, Sum>, Types<Sum>>;
  static constexpr int PRODUCTS = COUNT;

  template <class Point> static DEV void apply(Point& at, Sum first, Sum second = 0) {
    write<0>(at, first);
    if constexpr (COUNT == 2) write<1>(at, second);
  }
};
