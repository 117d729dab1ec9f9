// kernel.rows. A row stays in the registers of LANES threads through all its steps: folds, scans and sorts.
// `Body` lists the Steps. term(step, point, known) gives a step's operand from the results of those before it.
#pragma once
#include "kernels/scan/scan.cuh"
#include "kernels/scan/sort_rows.cuh"

// How the points of a row are spread: thread `lane` holds the vectors lane, lane + LANES, and so on.
template <int THREADS_, int LANES_, int VECTORS_, int WIDTH_> struct RowShape {
  static constexpr int THREADS = THREADS_, LANES = LANES_, VECTORS = VECTORS_, WIDTH = WIDTH_, COUNT = VECTORS * WIDTH;
  static constexpr int IN_WARP = least(LANES, 32), WARPS = LANES / IN_WARP;

  static DEV u32 position(int i) { return (i / WIDTH * LANES + threadIdx.x % LANES) * WIDTH + i % WIDTH; }
  // The warp of this row whose total the thread takes in a scan across them.
  static DEV u32 other_warp() { return threadIdx.x / LANES * WARPS + threadIdx.x % WARPS; }
};

// A step replaces each term with its result. NUMBER gives each step shared memory of its own.
template <class Fold, class T> struct Folding {
  using Result = Record<T, u32>;

  template <class Row, int NUMBER> static DEV void run(Result (&terms)[Row::COUNT], u32 length) {
    using State = Either<is_same<Fold, fold::Prod>, Total<T>, T>;
    State state = Fold::template identity<State>();
#pragma unroll
    for (int i = 0; i < Row::COUNT; ++i)
      if (Row::position(i) < length) state = Fold::combine(state, State(terms[i].value));
    state = across_lanes<Fold, Row::IN_WARP>(state);
    if constexpr (Row::WARPS > 1) {
      __shared__ State of_warps[Row::THREADS / 32];
      if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = state;
      __syncthreads();
      state = across_lanes<Fold, Row::WARPS>(of_warps[Row::other_warp()]);
    }
#pragma unroll
    for (int i = 0; i < Row::COUNT; ++i) terms[i].value = T(state);
  }
};

template <class Plain, class T, bool EXCLUSIVE, bool INDEXED> struct Running {
  using Result = Record<T, u32>;
  using Fold = Either<INDEXED, Latest<Plain>, Plain>;
  using State = Either<INDEXED, Result, T>;

  static DEV State& state_of(Result& result) {
    if constexpr (INDEXED) return result;
    else return result.value;
  }

  template <class Row, int NUMBER> static DEV void run(Result (&terms)[Row::COUNT], u32) {
    __shared__ State of_warps[Row::VECTORS][Row::THREADS / 32];
    State before[Row::VECTORS], totals[Row::VECTORS];
#pragma unroll
    for (int r = 0; r < Row::VECTORS; ++r) {
      State& total = totals[r] = Fold::template identity<State>();
#pragma unroll
      for (int i = r * Row::WIDTH; i < (r + 1) * Row::WIDTH; ++i) {
        const State earlier = total;
        terms[i].position = Row::position(i);
        total = Fold::combine(total, state_of(terms[i]));
        state_of(terms[i]) = EXCLUSIVE ? earlier : total;
      }
      before[r] = scan_lanes<Fold, Row::IN_WARP>(total);
      if (Row::WARPS > 1 && threadIdx.x % 32 == 0) of_warps[r][threadIdx.x / 32] = total;
    }
    if constexpr (Row::WARPS > 1) __syncthreads();
    State carry = Fold::template identity<State>();
#pragma unroll
    for (int r = 0; r < Row::VECTORS; ++r) {
      if constexpr (Row::WARPS > 1) {
        totals[r] = of_warps[r][Row::other_warp()];
        before[r] = Fold::combine(shuffle(scan_lanes<Fold, Row::WARPS>(totals[r]), threadIdx.x / 32 % Row::WARPS), before[r]);
      }
      before[r] = Fold::combine(carry, before[r]), carry = Fold::combine(carry, totals[r]);
#pragma unroll
      for (int i = r * Row::WIDTH; i < (r + 1) * Row::WIDTH; ++i)
        state_of(terms[i]) = Fold::combine(before[r], state_of(terms[i]));
    }
  }
};

// It needs a row within a warp, with one vector to a thread.
template <class T, bool DESCENDING, bool INDEXED> struct Sorting {
  using Result = Record<Compute<T>, u32>;
  using Items = SortItem<T, DESCENDING, INDEXED>;

  template <class Row, int NUMBER> static DEV void run(Result (&terms)[Row::COUNT], u32 length) {
    static_assert(Row::VECTORS == 1 && Row::WARPS == 1);
    BitonicRow<Items, Row::LANES, Row::WIDTH, Row::LANES * Row::WIDTH> row;
#pragma unroll
    for (int i = 0; i < Row::COUNT; ++i) {
      const auto item = Items::at(Items::of(narrow<T>(terms[i].value)), Row::position(i));
      row.items[i] = Row::position(i) < length ? item : Items::last();
    }
    row.sort(nullptr);
#pragma unroll
    for (int i = 0; i < Row::COUNT; ++i) terms[i] = {widen(Items::value(row.items[i])), Items::tag(row.items[i]) >> 1};
  }
};

// Makes one step of the Body of a kernel.scan, whose reverse scan has negative strides.
template <class Body, bool INDEXED, bool REVERSE> struct OneScan : Body {
  using Steps = Types<Running<typename Body::Fold, Compute<typename Body::Sum>, Body::EXCLUSIVE, INDEXED>>;

  template <class Point, class Known> static DEV auto term(Constant<0>, Point& at, const Known&) {
    return Compute<typename Body::Sum>(Body::term(at));
  }
  template <class Point, class Known> static DEV void write_row(Point&, const Known&) {}
  template <class Point, class Known> static DEV void write_point(Point& at, const Known& known) {
    if constexpr (INDEXED) Indexed<Body, u32, REVERSE>::apply(at, get<0>(known));
    else Body::apply(at, get<0>(known).value);
  }
};

template <class Step> using ResultOf = typename Step::Result;

// A thread takes DEPTH rows, if they are short.
template <class Body, int AXES, int RANK, class Modes, class Index, int THREADS_, int LANES, int VECTORS, int DEPTH>
struct ResidentRows {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = greatest(512 / THREADS, 1), WIDTH = Modes::WIDTH;
  using Points = PointVector<Body, AXES, RANK, Signed<Index>, Modes>;
  using Row = RowShape<THREADS, LANES, VECTORS, WIDTH>;
  using Known = Values<typename Body::Steps, ResultOf>;

  struct Params {
#include "kernels/scan/resident_rows.py:ResidentRowsParams"
  };

  static DEV void run(const Params& p) {
    Points held[DEPTH][VECTORS];
    const u32 length = u32(p.length);
    prefetch_params(p);
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < DEPTH * VECTORS; ++i) {
      const Index row = (Index(blockIdx.x) * DEPTH + i / VECTORS) * (THREADS / LANES) + threadIdx.x / LANES;
      const int position = Row::position(i % VECTORS * WIDTH);
      Points& vector = held[i / VECTORS][i % VECTORS] = {&p.operands, {}, row < Index(p.rows) ? int(length) - position : 0};
      unravel<0, AXES - 1>(least(row, Index(p.rows) - 1), p.sizes, vector.coordinates);
      vector.coordinates[AXES - 1] = position;
      vector.load();
    }
#pragma unroll
    for (const auto& vectors : held) {
      Known known[Row::COUNT];
      static_for<Body::Steps::COUNT>([&](auto number) {
        using Step = TypeAt<number, typename Body::Steps>;
        typename Step::Result terms[Row::COUNT];
#pragma unroll
        for (int i = 0; i < Row::COUNT; ++i) {
          auto at = vectors[i / WIDTH].point(i % WIDTH);
          terms[i] = {Body::term(number, at, known[i]), 0};
        }
        Step::template run<Row, number>(terms, length);
#pragma unroll
        for (int i = 0; i < Row::COUNT; ++i) get<number>(known[i]) = terms[i];
      });
      if (threadIdx.x % LANES == 0 && vectors[0].count > 0) {
        typename Points::Base at = vectors[0].point(0);
        Body::write_row(at, known[0]);
        at.store();
      }
#pragma unroll
      for (int r = 0; r < VECTORS; ++r)
        vectors[r].finish([&](auto& at) { Body::write_point(at, known[r * WIDTH + at.number]); });
    }
  }
};
