// A run is a few points side by side along the last axis, so that each operand moves in one wide access.
// Maps, reductions and scans all reach memory through it.
#pragma once
#include "device/point.cuh"

// How a run reaches an operand. The host picks from the strides.
enum Reach {
  APART,      // an access for each point
  WIDE,       // contiguous and aligned
  BACKWARD,   // the same, at a step of -1
  SAME,       // one element for all the points
  DOWN,       // contiguous and aligned along the axis before the last: see TransposingMap
  ELSEWHERE,  // not at the point: gathered, scattered, or a size
};

// EACH lists the inputs, then the outputs. Without RAGGED, the last axis is a whole number of runs.
template <int WIDTH_, bool RAGGED_, Reach... EACH> struct Reaches {
  static constexpr int WIDTH = WIDTH_;
  static constexpr bool RAGGED = RAGGED_;
  static DEV constexpr Reach at(int i) {
    constexpr Reach all[] = {EACH...};
    return all[i];
  }
};

// COUNT elements as they lie in memory: narrow ones share registers.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT) Packed {
  static constexpr int PER_WORD = sizeof(T) < 4 && sizeof(T) * COUNT >= 4 ? 4 / sizeof(T) : 1, BITS = 32 / PER_WORD;
  Either<PER_WORD == 1, T, u32> words[COUNT / PER_WORD];

  DEV T at(int i) const {
    if constexpr (PER_WORD == 1) return words[i];
    else return from_bits<T>(Bits<T>(words[i / PER_WORD] >> i % PER_WORD * BITS));
  }

  DEV Compute<T> widened(int i) const {
    if constexpr (is_half<T> && PER_WORD == 2) return unpack<T>(words[i / 2], i % 2);
    else return widen(at(i));
  }

  template <class Element> static DEV Packed of(Element element) {
    Packed packed = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if constexpr (PER_WORD == 1) packed.words[i] = element(i);
      else packed.words[i / PER_WORD] |= u32(bits_of<T>(element(i))) << i % PER_WORD * BITS;
    }
    return packed;
  }

  template <class Value> static DEV Packed narrowed(Value value) {
    if constexpr (is_half<T> && PER_WORD == 2) {
      Packed packed;
#pragma unroll
      for (int i = 0; i < COUNT; i += 2) packed.words[i / 2] = pack<T>(value(i), value(i + 1));
      return packed;
    } else {
      return of([&](int i) { return narrow<T>(value(i)); });
    }
  }
};

// It loads every input, and the compiler drops the loads that nothing uses.
template <class Body, int AXES, int RANK, class Index, class How> struct Run {
  static constexpr int WIDTH = How::WIDTH, LAST = AXES - 1;
  using Base = StridedPoint<Body, AXES, RANK, Index>;
  template <class T> using Held = Packed<T, WIDTH>;

  const Operands<Body, RANK>* operands;
  Index coordinates[AXES];  // of the first point
  int count;                // of the points that exist; it may be more than WIDTH, or negative
  Values<typename Body::Inputs, Held> inputs;

  struct Point : Base {
    const Run* run;
    int number;
    bool written[Body::Outputs::COUNT];

    template <int I> DEV auto read() { return get<I>(run->inputs).widened(number); }
    template <int I, class T> DEV void write(T value) { get<I>(this->results) = value, written[I] = true; }
  };

  DEV bool has(int i) const { return How::RAGGED ? i < count : count > 0; }

  DEV Point point(int i) const {
    Point point = {{operands}, this, i};
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) point.coordinates[axis] = coordinates[axis] + (axis == LAST ? i : 0);
    return point;
  }

  template <Reach HOW> static DEV i64 step(const Operand<RANK>& operand) {
    return HOW == WIDE ? 1 : HOW == BACKWARD ? -1 : HOW == SAME ? 0 : operand.strides[LAST];
  }

  template <class T, Reach HOW> DEV T* address(const Operand<RANK>& operand) const {
    i64 offset = i64(coordinates[LAST]) * step<HOW>(operand);
#pragma unroll
    for (int axis = 0; axis < LAST; ++axis) offset += i64(coordinates[axis]) * operand.strides[axis];
    return static_cast<T*>(operand.data) + offset;
  }

  DEV void load() {
    static_for<Body::Inputs::COUNT>([&](auto index) {
      constexpr Reach HOW = How::at(index);
      using T = typename Base::template In<index>;
      if constexpr (HOW != ELSEWHERE && HOW != DOWN) {
        const T* source = address<T, HOW>(operands->input(index));
        const i64 stride = step<HOW>(operands->input(index));
        Held<T>& held = get<index>(inputs) = {};
        if ((HOW == WIDE || HOW == BACKWARD) && has(WIDTH - 1)) {
          const Held<T> whole = *reinterpret_cast<const Held<T>*>(HOW == WIDE ? source : source - (WIDTH - 1));
          held = HOW == WIDE ? whole : Held<T>::of([&](int i) { return whole.at(WIDTH - 1 - i); });
        } else if (has(0)) {
          held = Held<T>::of([&](int i) { return HOW == SAME || has(i) ? source[i * stride] : T{}; });
        }
      }
    });
  }

  DEV void prefetch() const {
    static_for<Body::Inputs::COUNT>([&](auto index) {
      constexpr Reach HOW = How::at(index);
      if constexpr (HOW != ELSEWHERE && HOW != SAME)
        if (has(0)) prefetch_to_l2(address<typename Base::template In<index>, HOW>(operands->input(index)));
    });
  }

  // Calls apply(point) at each point, and stores what it writes.
  template <class Apply> DEV void finish(Apply apply) const {
    Point points[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) apply(points[i] = point(i));
    static_for<Body::Outputs::COUNT>([&](auto index) {
      if constexpr (How::at(Body::Inputs::COUNT + index) == ELSEWHERE) scatter<index>(points);
      else if (points[0].written[index]) store<index>(points);
    });
  }

  template <int I> DEV void store(const Point (&points)[WIDTH]) const {
    constexpr Reach HOW = How::at(Body::Inputs::COUNT + I);
    using T = typename Base::template Out<I>;
    T* target = address<T, HOW>(operands->output(I));
    if ((HOW == WIDE || HOW == BACKWARD) && has(WIDTH - 1)) {
      store_whole(HOW == WIDE ? target : target - (WIDTH - 1),
                  Held<T>::narrowed([&](int i) { return get<I>(points[HOW == WIDE ? i : WIDTH - 1 - i].results); }));
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        if (has(i)) target[i * step<HOW>(operands->output(I))] = narrow<T>(get<I>(points[i].results));
    }
  }

  // Whole rows are the usual thing to scatter, and then the points land side by side after all.
  template <int I> DEV void scatter(const Point (&points)[WIDTH]) const {
    using T = typename Base::template Out<I>;
    T* first = static_cast<T*>(points[0].targets[I]);
    bool is_wide = WIDTH > 1 && has(WIDTH - 1) && first && u64(first) % sizeof(Held<T>) == 0;
#pragma unroll
    for (int i = 1; i < WIDTH; ++i) is_wide &= points[i].targets[I] == first + i;
    if (is_wide) {
      store_whole(first, Held<T>::narrowed([&](int i) { return get<I>(points[i].results); }));
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        if (has(i) && points[i].targets[I])
          *static_cast<T*>(points[i].targets[I]) = narrow<T>(get<I>(points[i].results));
    }
  }
};

// What kernels over a domain of points are given. In `sizes` the last axis counts runs, and in `length` points.
template <class Body, int AXES, int RANK> struct Domain {
#include "kernels/domain.py:DomainParams"

  // Sets the coordinates from FIRST on, for the `number`th run of those axes.
  template <int FIRST, class AnyRun, class Index> DEV void place(AnyRun& run, Index number, bool exists) const {
    run.operands = &operands;
    unravel<FIRST, AXES>(number, sizes, run.coordinates);
    const Index first = run.coordinates[AXES - 1] *= AnyRun::WIDTH;
    run.count = exists ? int(least<Index>(Index(length) - first, AnyRun::WIDTH)) : 0;
  }
};
