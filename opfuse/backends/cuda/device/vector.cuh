// Vectorised memory access for maps, reductions and scans. A thread handles a vector of consecutive points, so that
// it can load or store each operand with one instruction.
#pragma once
#include "device/packed.cuh"
#include "device/point.cuh"

// How a vector accesses one operand. The host chooses it from the operand's strides and alignment.
enum AccessMode {
  STRIDED,     // one scalar access for each point
  CONTIGUOUS,  // stride 1 and aligned: one vector access
  REVERSED,    // the same, with stride -1
  UNALIGNED,   // stride 1 at any alignment: see load_unaligned. Stores are scalar
  BROADCAST,   // stride 0: one element for all the points
  GROUPED,     // in a flat vector, stride 1 and aligned within each group of points: one access for each group
  PER_ROW,     // stride 0 within each of the two rows that a flat vector spans
  TRANSPOSED,  // contiguous along the second-to-last axis: see transposing.cuh
  SPACED,      // for a `Load`: one scalar access for each point, at even steps
  INDIRECT,    // not accessed at the point's coordinates: gathered, scattered, or a size
};

// The vector width, and the access mode of each input and then each output. RAGGED means that a vector may be partial.
template <int WIDTH_, bool RAGGED_, AccessMode... EACH> struct AccessModes {
  static constexpr int WIDTH = WIDTH_, AXIS_FROM_END = 0, LENGTH = 0, GROUP = 1;
  static constexpr bool RAGGED = RAGGED_, PEELED = false, FLAT = false, TILED = false;
  using Loads = Types<>;
  static DEV constexpr AccessMode at(int i) {
    constexpr AccessMode all[] = {EACH...};
    return all[i];
  }
};

// Vectors lie along another axis than the last.
template <class Modes, int AXIS_FROM_END_> struct Along : Modes {
  static constexpr int AXIS_FROM_END = AXIS_FROM_END_;
};
// Vectors start at aligned addresses, so the first one of a row may start before the row does.
template <class Modes> struct Peeled : Modes {
  static constexpr bool RAGGED = true, PEELED = true;
};
// Vectors run on from the end of one row into the next, through the axes in the bit mask RUN. An operand is CONTIGUOUS
// if it is so across those rows too. LENGTH is the size of the last axis, if that is short enough to be a constant,
// or LONG if a vector spans two rows at most. Rows and vectors both consist of whole GROUPs of points.
constexpr int LONG = -1;
template <class Modes, u32 RUN_ = ~0u, int LENGTH_ = 0, int GROUP_ = 1> struct Flat : Modes {
  static constexpr bool FLAT = true;
  static constexpr u32 RUN = RUN_;
  static constexpr int LENGTH = LENGTH_, GROUP = GROUP_;
};

// How a vector does one kernel.load. If it is CONTIGUOUS or UNALIGNED, the coordinate AXIS advances by 1 at each point
// and no other varies. In flat vectors it advances at each row, whose points the coordinate INNER numbers. If it is
// SPACED, it advances by INNER at each point. If it is TRANSPOSED, the coordinate INNER advances by 1 at each row,
// and AXIS by STEP at each point.
template <class Element, AccessMode MODE_, int AXIS_ = 0, int INNER_ = -1, int STEP_ = 1> struct Load {
  using T = Element;
  static constexpr AccessMode MODE = MODE_;
  static constexpr int AXIS = AXIS_, INNER = INNER_, STEP = STEP_;
};
// The Load of each kernel.load in the region. Without this they are all STRIDED.
template <class Modes, class... Each> struct WithLoads : Modes {
  using Loads = Types<Each...>;
};

// WIDTH consecutive points, with their inputs in registers. `load` reads every input; the compiler removes the
// loads whose values the Body does not use. Index may be i32 only if that holds every offset into the operands too.
template <class Body, int AXES, int RANK, class Index, class Modes> struct PointVector {
  static constexpr int WIDTH = Modes::WIDTH, LAST = AXES - 1, ALONG = LAST - Modes::AXIS_FROM_END;
  // Whether `rows_around` applies. It needs a bound on the rows' length, and a first point within a row of its own.
  static constexpr bool KNOWS_ROWS = Modes::LENGTH == LONG || (Modes::LENGTH > 0 && !Modes::PEELED);
  static constexpr int PERIOD = Modes::LENGTH > 0 ? Modes::LENGTH : WIDTH;
  using Offset = Either<is_same<Index, i32>, i32, i64>;
  using Base = StridedPoint<Body, AXES, RANK, Index, Offset>;
  template <class T> using Fragment = Packed<T, WIDTH>;
  template <class Load> using Gathered = Fragment<typename Load::T>;

  const Operands<Body, RANK>* operands;
  Index coordinates[AXES];  // of the first point
  int count;                // where the points in bounds end; it may exceed WIDTH, or be negative
  Values<typename Body::Inputs, Fragment> inputs;
  int skipped;       // where they begin, if PEELED
  const i64* sizes;  // of the domain, if FLAT
  Values<typename Modes::Loads, Gathered> gathered;

  struct Point : Base {
    const PointVector* vector;
    int number;
    bool written[Body::Outputs::COUNT];
    PointVector* gathering;  // see `gather`
    u32 known;               // a bit for each load that it leaves out

    // A broadcast is read at its first place, so that the compiler does the work on it alone only once.
    template <int I> DEV auto read() { return get<I>(vector->inputs).widened(Modes::at(I) == BROADCAST ? 0 : number); }
    template <int I, class T> DEV void write(T value) { get<I>(this->results) = value, written[I] = true; }

    template <int I, int N, class... Where> DEV auto load(Constant<N>, Where... where) {
      if constexpr (!is_gathered<N>()) {
        return Base::template load<I>(N, where...);
      } else {
        using Load = TypeAt<N, typename Modes::Loads>;
        if constexpr (Load::MODE != TRANSPOSED)
          if (gathering && !(N < 32 && known >> N % 32 & 1))
            get<N>(gathering->gathered) = fetch<Load>(this->operands->input(I), where...);
        return get<N>(vector->gathered).widened(Load::MODE == BROADCAST ? 0 : number);
      }
    }
  };

  DEV int begin() const { return Modes::PEELED ? skipped : 0; }
  DEV int end() const { return Modes::RAGGED ? least(count, WIDTH) : count > 0 ? WIDTH : 0; }
  DEV bool has(int i) const { return Modes::RAGGED ? begin() <= i && i < count : count > 0; }
  DEV bool is_whole() const { return has(0) && has(WIDTH - 1); }

  DEV Point point(int i) const {
    Point point = {{operands}, this, i};
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) point.coordinates[axis] = coordinates[axis];
    if constexpr (!Modes::FLAT) {
      point.coordinates[ALONG] += i;
    } else if constexpr (KNOWS_ROWS) {
      Index own[AXES], next[AXES];
      const bool wraps = rows_around(i, own, next);
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis) point.coordinates[axis] = wraps ? next[axis] : own[axis];
      point.coordinates[LAST] += i % PERIOD;
    } else {
#pragma unroll
      for (int steps = 0; steps < WIDTH - 1; ++steps)
        if (steps < i) advance(point.coordinates);
    }
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis)  // which lets the compiler do the Body's i64 arithmetic on them in 32 bits
      if (sizeof(Index) == 4 && !(Modes::PEELED && axis == ALONG)) __builtin_assume(point.coordinates[axis] >= 0);
    return point;
  }

  // Steps to the next point of a flat vector.
  DEV void advance(Index (&at)[AXES]) const {
    bool carries = true;
#pragma unroll
    for (int axis = LAST; axis >= 0; --axis) {
      if (!(Modes::RUN >> axis & 1)) continue;
      const bool is_outermost = !(Modes::RUN & (1u << axis) - 1);
      at[axis] += carries;
      carries =
          carries && !is_outermost && at[axis] == Index(axis == LAST && Modes::LENGTH > 0 ? Modes::LENGTH : sizes[axis]);
      if (carries) at[axis] = 0;
    }
  }

  // A flat vector's point i is i % PERIOD further along a row than `own` or, if this returns true, than `next`. Points of
  // one PERIOD share those two, and points of one GROUP the outcome, so the compiler shares their work too.
  DEV bool rows_around(int i, Index (&own)[AXES], Index (&next)[AXES]) const {
    const Index length = Modes::LENGTH > 0 ? Modes::LENGTH : Index(sizes[LAST]);
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) next[axis] = coordinates[axis];
#pragma unroll
    for (int row = 0; row < ceil_div(WIDTH, PERIOD); ++row) {
      if (row > i / PERIOD) break;
#pragma unroll
      for (int axis = 0; axis < LAST; ++axis) own[axis] = next[axis];
      next[LAST] = length - 1;
      advance(next);
    }
    own[LAST] = coordinates[LAST], next[LAST] = coordinates[LAST] - length;
    const int within = i % PERIOD / Modes::GROUP * Modes::GROUP;
    return within > 0 && within >= length - coordinates[LAST];
  }

  template <AccessMode MODE> static DEV Offset step(const Operand<RANK>& operand) {
    if (MODE == CONTIGUOUS || MODE == UNALIGNED) return 1;
    return MODE == REVERSED ? -1 : MODE == BROADCAST ? 0 : operand.strides[ALONG];
  }

  // Finds the address of the operand's element at each point.
  template <AccessMode MODE, class T> DEV void locate(const Operand<RANK>& operand, T* (&addresses)[WIDTH]) const {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      if constexpr (!Modes::FLAT || (MODE != STRIDED && MODE != GROUPED)) {
        addresses[i] = address<T, MODE>(operand) + i64(i) * step<MODE>(operand);
      } else if constexpr (KNOWS_ROWS) {
        Index own[AXES], next[AXES];
        const bool wraps = rows_around(i, own, next);
        const Offset below = operand.template offset<Offset>(next), above = operand.template offset<Offset>(own);
        addresses[i] = static_cast<T*>(operand.data) + (wraps ? below : above) + i % PERIOD * operand.strides[LAST];
      } else {
        addresses[i] = operand.template address<T, Offset>(point(i).coordinates);
      }
    }
  }

  // Returns the address of the operand's element at the first point.
  template <class T, AccessMode MODE> DEV T* address(const Operand<RANK>& operand) const {
    Offset offset = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis)
      offset = op::add(offset,
                       op::mul<Offset>(coordinates[axis], axis == ALONG ? step<MODE>(operand) : operand.strides[axis]));
    return static_cast<T*>(operand.data) + offset;
  }

  // Loads the inputs. Those that are UNALIGNED come last, since the thread has to wait for each of them.
  DEV void load() {
    static_for<Body::Inputs::COUNT>([&](auto index) {
      constexpr AccessMode MODE = Modes::at(index);
      using T = typename Base::template In<index>;
      if constexpr (MODE == PER_ROW) {
        Index first[AXES], next[AXES];
        rows_around(0, first, next);
        const Index left = -next[LAST];
        const Operand<RANK>& operand = operands->input(index);
        const T own = begin() < least<Index>(left, end()) ? *operand.template address<T, Offset>(coordinates) : T{};
        const T below = left < end() ? *operand.template address<T, Offset>(next) : T{};
        get<index>(inputs) = Fragment<T>::of([&](int i) { return i < left ? own : below; });
      } else if constexpr (MODE != INDIRECT && MODE != TRANSPOSED && MODE != UNALIGNED) {
        T* sources[WIDTH];
        locate<MODE>(operands->input(index), sources);
        Fragment<T>& fragment = get<index>(inputs) = {};
        if ((MODE == CONTIGUOUS || MODE == REVERSED) && is_whole()) {
          const Fragment<T> whole = *reinterpret_cast<const Fragment<T>*>(sources[MODE == CONTIGUOUS ? 0 : WIDTH - 1]);
          fragment = MODE == CONTIGUOUS ? whole : Fragment<T>::of([&](int i) { return whole.at(WIDTH - 1 - i); });
        } else if constexpr (MODE == GROUPED) {
          Packed<T, Modes::GROUP> groups[WIDTH / Modes::GROUP] = {};
#pragma unroll
          for (int i = 0; i < WIDTH; i += Modes::GROUP)
            if (has(i)) groups[i / Modes::GROUP] = *reinterpret_cast<const Packed<T, Modes::GROUP>*>(sources[i]);
          fragment = Fragment<T>::of([&](int i) { return groups[i / Modes::GROUP].at(i % Modes::GROUP); });
        } else if (count > begin()) {
          fragment = Fragment<T>::of([&](int i) { return MODE == BROADCAST || has(i) ? *sources[i] : T{}; });
        }
      }
    });
    static_for<Body::Inputs::COUNT>([&](auto index) {
      using T = typename Base::template In<index>;
      const Operand<RANK>& operand = operands->input(index);
      if constexpr (Modes::at(index) == UNALIGNED)
        get<index>(inputs) =
            load_unaligned<WIDTH>(address<T, UNALIGNED>(operand), begin(), end(), operand.template end<T, Offset>());
    });
  }

  // Does the loads that Modes::Loads widens. It learns their coordinates by a dry run of `apply` at the first point.
  template <class Apply> DEV void gather(Apply apply, u32 known = 0) {
    Point first = point(0);
    first.gathering = this, first.known = known;
    apply(first);
  }

  template <int N> static DEV constexpr bool is_gathered() {
    if constexpr (N < Modes::Loads::COUNT) return TypeAt<N, typename Modes::Loads>::MODE != STRIDED;
    return false;
  }

  // Returns what a kernel.load gives at all the points, from its coordinates at the first.
  template <class Load, class... Where> static DEV Gathered<Load> fetch(const Operand<RANK>& operand, Where... where) {
    using T = typename Load::T;
    if constexpr (Load::MODE == BROADCAST) {
      const T element = operand.template load_or_zero<T, T, Offset>(where...);
      return Fragment<T>::of([&](int) { return element; });
    } else if constexpr (Load::MODE == CONTIGUOUS) {
      return operand.template load_or_zero<T, Fragment<T>, Offset>(i64(where)...);  // clamping would misalign it
    } else if constexpr (Load::MODE == SPACED) {
      constexpr int STEP = Load::INNER, BEHIND = least(STEP, 0) * WIDTH, AHEAD = greatest(STEP, 0) * WIDTH;
      const i64 coordinates[] = {where...}, start = coordinates[Load::AXIS], size = operand.sizes[Load::AXIS];
      T* base;
      if (!(operand.template locate<Offset, Load::AXIS>(base, where...) & (start >= -AHEAD) & (start < size - BEHIND)))
        return {};
      return Fragment<T>::of([&](int i) {
        const Offset position = Offset(start) + i * STEP;
        return Bits<Offset>(position) < Bits<Offset>(size) ? base[position * Offset(operand.strides[Load::AXIS])] : T{};
      });
    } else {
      constexpr int INNER = Load::INNER;
      const i64 coordinates[] = {where...}, row = coordinates[Load::AXIS], rows = operand.sizes[Load::AXIS];
      const Offset length = INNER < 0 ? 1 : operand.sizes[greatest(INNER, 0)];
      T* base;
      const bool is_near =
          operand.template locate<Offset, Load::AXIS, INNER>(base, where...) & (row > -WIDTH) & (row <= rows);
      const Offset start =
          op::add<Offset>(op::mul<Offset>(row, length), INNER < 0 ? 0 : coordinates[greatest(INNER, 0)]);
      const Offset left = op::sub(Offset(rows) * length, start);
      return load_unaligned<WIDTH>(base + start, is_near ? greatest<Offset>(op::neg(start), 0) : 0,
                                   is_near ? least<Offset>(left, WIDTH) : 0, operand.template end<T, Offset>());
    }
  }

  DEV void prefetch() const {
    static_for<Body::Inputs::COUNT>([&](auto index) {
      constexpr AccessMode MODE = Modes::at(index);
      if constexpr (MODE != INDIRECT && MODE != BROADCAST)
        if (has(0)) prefetch_to_l2(address<typename Base::template In<index>, MODE>(operands->input(index)));
    });
  }

  // Calls apply(point) at each point, and stores what it writes.
  template <class Apply> DEV void finish(Apply apply) const {
    Point points[WIDTH];
    evaluate(points, apply);
    store(points);
  }

  template <class Apply> DEV void evaluate(Point (&points)[WIDTH], Apply apply) const {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) apply(points[i] = point(i));
  }

  DEV void store(const Point (&points)[WIDTH]) const {
    static_for<Body::Outputs::COUNT>([&](auto index) {
      if constexpr (Modes::at(Body::Inputs::COUNT + index) == INDIRECT) scatter<index>(points);
      else if (points[0].written[index]) store<index>(points);
    });
  }

  template <int I> DEV void store(const Point (&points)[WIDTH]) const {
    constexpr AccessMode MODE = Modes::at(Body::Inputs::COUNT + I);
    using T = typename Base::template Out<I>;
    T* targets[WIDTH];
    locate<MODE>(operands->output(I), targets);
    if ((MODE == CONTIGUOUS || MODE == REVERSED) && is_whole()) {
      const auto result = [&](int i) { return get<I>(points[MODE == CONTIGUOUS ? i : WIDTH - 1 - i].results); };
      store_whole(targets[MODE == CONTIGUOUS ? 0 : WIDTH - 1], Fragment<T>::narrowed(result));
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        if (has(i)) *targets[i] = narrow<T>(get<I>(points[i].results));
    }
  }

  // Stores a scattered output. Scatters usually move whole rows, so it uses one vector store if the targets turn
  // out to be contiguous and aligned.
  template <int I> DEV void scatter(const Point (&points)[WIDTH]) const {
    using T = typename Base::template Out<I>;
    T* first = static_cast<T*>(points[0].targets[I]);
    bool is_contiguous = WIDTH > 1 && is_whole() && first && u64(first) % sizeof(Fragment<T>) == 0;
#pragma unroll
    for (int i = 1; i < WIDTH; ++i) is_contiguous &= points[i].targets[I] == first + i;
    if (is_contiguous) {
      store_whole(first, Fragment<T>::narrowed([&](int i) { return get<I>(points[i].results); }));
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        if (has(i) && points[i].targets[I])
          *static_cast<T*>(points[i].targets[I]) = narrow<T>(get<I>(points[i].results));
    }
  }
};

// The iteration space of a map, a reduction or a scan, and its operands.
template <class Body, int AXES, int RANK> struct Domain {
#include "kernels/domain.py:DomainParams"
};
