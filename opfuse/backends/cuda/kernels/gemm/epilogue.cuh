// What every GEMM epilogue shares: its parameters, and running the generated `Body` on one fragment.
#pragma once
#include "kernels/gemm/tile.cuh"

DEV void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// The base of every Body, which adds Inputs, Outputs, Accumulator (the matmul's result type), PRODUCTS and apply().
struct EpilogueDefaults {
  static constexpr int HEAD = 0;       // if not 0, the columns are divided into heads of this width
  static constexpr int PARTNER = 0;    // if not 0, apply() also gets term() of the column this far away, as for rope
  static constexpr int FOLDS = 0;      // how many sums of summand<FOLD>() over the head a point needs, as for a norm
  static constexpr u32 SCATTERED = 0;  // a bit for each output whose rows go to slots that the Body computes

  template <class... Any> static DEV f32 summand(Any&&...);  // so that a loop over no FOLDS still compiles
};

// Returns the column that is paired with this one. A head's columns pair up within groups of 2 * distance, and any
// that are left over at its end pair with themselves.
template <class Body> DEV constexpr int partner_of(int column, int distance = Body::PARTNER) {
  constexpr int LEFT_OVER = Body::HEAD % (2 * Body::PARTNER);
  const int within = LEFT_OVER ? column % Body::HEAD : column;
  if (LEFT_OVER && within >= Body::HEAD - LEFT_OVER) return column;
  return within % (2 * distance) < distance ? column + distance : column - distance;
}

// The sums over one head of one row. The summand of each may depend on those before it.
template <class Body> struct HeadSums {
  using Sum = Either<is_same<typename Body::Accumulator, f64>, f64, f32>;
  Sum at[greatest(Body::FOLDS, 1)];
};

// Adds up over the four lanes that share a row of a fragment.
template <class T> DEV T sum_across_fragment(T x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}

struct ExtraStrides {
#include "kernels/gemm/problem.py:ExtraStrides"
};

// The epilogue's inputs and then its outputs, each as [outer batch, inner batch, m, n].
template <class Body> struct EpilogueOperands {
  static constexpr int INPUTS = Body::Inputs::COUNT, COUNT = INPUTS + Body::Outputs::COUNT;
#include "kernels/gemm/epilogue.py:EpilogueOperands"

  DEV const i64* sizes() const { return all[INPUTS].sizes; }
  DEV int n() const { return int(sizes()[3]); }

  template <class Index> DEV i64 column_offset(int operand, Index column, i64 stride) const {
    if constexpr (Body::HEAD == 0) return column * stride;
    else return column / Body::HEAD * extras[operand].head + column % Body::HEAD * stride;
  }

  template <class T, class Index> DEV T* row_address(int operand, Index outer, Index inner, Index row) const {
    T* address = all[operand].template address<T>({outer, inner, row});
    if constexpr (Body::HEAD == 0) return address;
    else return address + u32(row) / sequence * extras[operand].sequence;
  }

  // Moves the address of a scattered output's row to a slot, and returns whether there is such a slot.
  template <class T> DEV bool move_to_slot(T*& row, int operand, i64 slot) const {
    row += slot * extras[operand].slot;
    return u64(slot) < u64(extras[operand].slots);
  }
};

// The inputs and outputs of one output element, in registers.
template <class Body> struct EpiloguePoint {
  Values<typename Body::Inputs> inputs;
  Values<typename Body::Outputs> outputs;
  i64 slots[Body::Outputs::COUNT];
  HeadSums<Body> sums;

  template <int I> DEV auto read() { return get<I>(inputs); }
  template <int I, class T> DEV void write(T value) { get<I>(outputs) = value; }
  template <int I, class T> DEV void scatter(T value, i64 slot) { get<I>(outputs) = value, slots[I] = slot; }
};

// How the epilogue reads or writes an operand. The host chooses from its strides. The last five need Hopper.
enum Access {
  GLOBAL_STRIDED,    // in global memory, an element at a time
  GLOBAL_PAIRS,      // in global memory, two columns at a time
  ROW_BROADCAST,     // the same in every row: copied to shared memory once for each tile
  COLUMN_BROADCAST,  // the same in every column: kept in registers
  TMA_TILE,          // through shared memory, by TMA
  BY_LANES,          // an output that no TMA box describes: through shared memory, 16 bytes to a lane
  BY_ELEMENTS,       // an output with rows of an odd length: through shared memory, an element to a lane
};

template <Access... EACH> struct Accesses {
  static DEV constexpr Access at(int i) {
    constexpr Access all[] = {EACH..., GLOBAL_STRIDED};
    return all[i];
  }
  static DEV constexpr int position(Access kind, int from = 0) {
    return from == sizeof...(EACH) || at(from) == kind ? from : position(kind, from + 1);
  }
  static DEV constexpr int count(Access kind, int among_first = sizeof...(EACH)) {
    return among_first ? count(kind, among_first - 1) + (at(among_first - 1) == kind) : 0;
  }
};

// A thread's eight elements of a 16 x 16 fragment. It loads and stores only the operands in global memory.
// With WHOLE_HEADS, every origin is at the start of a head, so that most of an address is known at compile time.
template <class Body, class InputAccess, class OutputAccess, bool WHOLE_HEADS = false> struct EpilogueFragment {
  template <int I> using In = TypeAt<I, typename Body::Inputs>;
  template <int I> using Out = TypeAt<I, typename Body::Outputs>;

  static constexpr int INPUTS = Body::Inputs::COUNT;
  static constexpr bool HAS_PARTNER = Body::PARTNER >= 16;  // the columns' partners lie in another fragment

  EpiloguePoint<Body> points[8];

  // Calls step(first point, address, column stride, columns left) for each of the thread's four pairs of elements.
  template <Access HOW, class T, int OPERAND, class Step>
  DEV void each_pair(const EpilogueOperands<Body>& p, const GemmWorkTile& origin, int right, Step step) const {
    const Operand<4>& operand = p.all[OPERAND];
    const int lane = threadIdx.x % 32, column = origin.column + lane % 4 * 2;
    i64 stride = HOW == GLOBAL_PAIRS ? 1 : operand.strides[3];
    if constexpr (HOW == GLOBAL_STRIDED) forget(stride);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int outer = OPERAND < INPUTS ? origin.outer : origin.output_outer, down = origin.row + lane / 4 + 8 * half;
      T* row = p.template row_address<T>(OPERAND, outer, origin.inner, down);
      int left = down < origin.row_end ? origin.column_end - column : 0;
      if constexpr (Body::SCATTERED << INPUTS >> OPERAND & 1)
        left = p.move_to_slot(row, OPERAND, points[2 * half].slots[OPERAND - INPUTS]) ? left : 0;
      if constexpr (WHOLE_HEADS) {
        const int head = u32(right) / Body::HEAD, within = u32(right) % Body::HEAD;
        row += (u32(origin.column) / Body::HEAD + head) * p.extras[OPERAND].head + lane % 4 * 2 * stride;
        left = left > head * Body::HEAD ? 2 : 0;
        step(2 * half, row + within * stride, stride, left);
        step(2 * half + 4, row + (within + 8) * stride, stride, left);
      } else {
        auto at = [&](int across) {
          return Body::HEAD ? row + p.column_offset(OPERAND, u32(column + across), stride)
                            : row + column * stride + across * stride;
        };
        step(2 * half, at(right), stride, left - right);
        step(2 * half + 4, at(right + 8), stride, left - right - 8);
      }
    }
  }

  // The fragment starts `right` columns from the start of `origin`.
  DEV void load(const EpilogueOperands<Body>& p, const GemmWorkTile& origin, int right) {
    static_for<Body::Inputs::COUNT>([&](auto index) {
      constexpr int I = index;
      constexpr Access HOW = InputAccess::at(I);
      using T = In<I>;
      if constexpr (HOW == GLOBAL_STRIDED || HOW == GLOBAL_PAIRS)
        each_pair<HOW, T, I>(p, origin, right, [&](int point, T* source, i64 stride, int left) {
          auto &first = get<I>(points[point].inputs), &second = get<I>(points[point + 1].inputs);
          if constexpr (HOW == GLOBAL_STRIDED) {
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

  // The 16-bit GLOBAL_PAIRS inputs as they lie in memory. Loads can wait in this form, in half the registers.
  template <int I> static constexpr bool IS_PACKED = InputAccess::at(I) == GLOBAL_PAIRS && is_half<In<I>>;
  using PackedInputs = u32[greatest(INPUTS, 1)][4];

  DEV void load_packed(PackedInputs& packed, const EpilogueOperands<Body>& p, const GemmWorkTile& origin, int right) {
    static_for<INPUTS>([&](auto index) {
      constexpr int I = index;
      if constexpr (IS_PACKED<I>)
        each_pair<GLOBAL_PAIRS, In<I>, I>(p, origin, right, [&](int point, In<I>* source, i64, int left) {
          packed[I][point / 2] = left > 0 ? *reinterpret_cast<u32*>(source) : 0;
        });
    });
  }

  // Replaces those inputs, so that the compiler drops the loads of them in load().
  DEV void set_packed(PackedInputs& packed, const EpilogueOperands<Body>& p) {
    static_for<INPUTS>([&](auto index) {
      constexpr int I = index;
      if constexpr (IS_PACKED<I>) {
#pragma unroll
        for (int i = 0; i < 8; ++i) get<I>(points[i].inputs) = unpack<In<I>>(packed[I][i / 2], i % 2);
        // They are used again only if this stride is 0. Unchanged, ptxas would keep them unpacked till then, and spill.
#pragma unroll
        for (int i = 0; i < 4; ++i) packed[I][i] += u32(p.extras[I].head);
      }
    });
  }

  // Starts bringing what load() will read into the cache.
  DEV void prefetch(const EpilogueOperands<Body>& p, const GemmWorkTile& origin, int right) const {
    static_for<Body::Inputs::COUNT>([&](auto index) {
      constexpr int I = index;
      constexpr Access HOW = InputAccess::at(I);
      if constexpr (HOW == GLOBAL_STRIDED || HOW == GLOBAL_PAIRS)
        each_pair<HOW, In<I>, I>(p, origin, right, [&](int point, const void* source, i64 stride, int left) {
          if (left > 0 && (HOW == GLOBAL_STRIDED || point < 4)) prefetch_to_l1(source);
          if (left > 1 && HOW == GLOBAL_STRIDED) prefetch_to_l1(static_cast<const In<I>*>(source) + stride);
        });
    });
  }

  // Gives each point the sums of its head. The thread has two rows.
  DEV void set_sums(const HeadSums<Body> (&of_rows)[2]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) points[i].sums = of_rows[i / 2 % 2];
  }

  // Adds the points' summands to the thread's parts of its two rows' sums.
  template <int FOLD, class Sum, class AccumulatorAt> DEV void add_summands(Sum (&parts)[2], AccumulatorAt accumulator_at) {
#pragma unroll
    for (int i = 0; i < 8; ++i) parts[i / 2 % 2] += Body::summand(Constant<FOLD>{}, points[i], accumulator_at(i));
  }

  // Runs the Body. `second` holds a dual GEMM's other accumulators, or else those of the `partner` fragment.
  template <class Accumulator>
  DEV void compute(const Accumulator* first, const Accumulator* second, EpilogueFragment& partner) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int near = i ^ (Body::PARTNER == 1 ? 1 : 4);  // the point that is 1 column away, or 8
      if constexpr (Body::PRODUCTS == 2) Body::apply(points[i], first[i], second[i]);
      else if constexpr (HAS_PARTNER) Body::apply(points[i], first[i], Body::term(partner.points[i], second[i]));
      else if constexpr (Body::PARTNER > 0) Body::apply(points[i], first[i], Body::term(points[near], first[near]));
      else Body::apply(points[i], first[i]);
    }
  }

  DEV void store(const EpilogueOperands<Body>& p, const GemmWorkTile& origin, int right) {
    static_for<Body::Outputs::COUNT>([&](auto index) {
      constexpr int I = index;
      constexpr Access HOW = OutputAccess::at(I);
      using T = Out<I>;
      if constexpr (HOW == GLOBAL_STRIDED || HOW == GLOBAL_PAIRS)
        each_pair<HOW, T, INPUTS + I>(p, origin, right, [&](int point, T* target, i64 stride, int left) {
          const auto first = get<I>(points[point].outputs), second = get<I>(points[point + 1].outputs);
          if constexpr (HOW == GLOBAL_STRIDED) {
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

// The Body that only stores the accumulators, for SplitKReduction to finish.
template <class T, int COUNT, class Stored = T> struct StorePartials : EpilogueDefaults {
  using Accumulator = T;
  using Inputs = Types<>;
  using Outputs = Either<COUNT == 2, Types<Stored, Stored>, Types<Stored>>;
  static constexpr int PRODUCTS = COUNT;

  template <class Point> static DEV void apply(Point& at, T first, T second = 0) {
    write<0>(at, first);
    if constexpr (COUNT == 2) write<1>(at, second);
  }
};
