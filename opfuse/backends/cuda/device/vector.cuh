// Vectorised memory access for maps, reductions and scans. A thread handles a vector of consecutive points along
// the last axis, so that it can load or store each operand with one instruction.
#pragma once
#include "device/point.cuh"

// How a vector accesses one operand. The host chooses it from the operand's strides and alignment.
enum AccessMode {
  STRIDED,     // one scalar access for each point
  CONTIGUOUS,  // stride 1 and aligned: one vector access
  REVERSED,    // the same, with stride -1
  BROADCAST,   // stride 0: one element for all the points
  TRANSPOSED,  // contiguous and aligned along the second-to-last axis: see TransposingMap
  INDIRECT,    // not accessed at the point's coordinates: gathered, scattered, or a size
};

// The vector width, and the access mode of each input and then each output. RAGGED means that the last axis is not
// a multiple of the width, so that a row's last vector is partial.
template <int WIDTH_, bool RAGGED_, AccessMode... EACH> struct AccessModes {
  static constexpr int WIDTH = WIDTH_;
  static constexpr bool RAGGED = RAGGED_;
  static DEV constexpr AccessMode at(int i) {
    constexpr AccessMode all[] = {EACH...};
    return all[i];
  }
};

// COUNT elements in their memory format. Elements narrower than 32 bits are packed into 32-bit registers.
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

// WIDTH consecutive points, with their inputs in registers. `load` reads every input; the compiler removes the
// loads whose values the Body does not use.
template <class Body, int AXES, int RANK, class Index, class Modes> struct PointVector {
  static constexpr int WIDTH = Modes::WIDTH, LAST = AXES - 1;
  using Base = StridedPoint<Body, AXES, RANK, Index>;
  template <class T> using Fragment = Packed<T, WIDTH>;

  const Operands<Body, RANK>* operands;
  Index coordinates[AXES];  // of the first point
  int count;                // how many points are in bounds; it may exceed WIDTH, or be negative
  Values<typename Body::Inputs, Fragment> inputs;

  struct Point : Base {
    const PointVector* vector;
    int number;
    bool written[Body::Outputs::COUNT];

    template <int I> DEV auto read() { return get<I>(vector->inputs).widened(number); }
    template <int I, class T> DEV void write(T value) { get<I>(this->results) = value, written[I] = true; }
  };

  DEV bool has(int i) const { return Modes::RAGGED ? i < count : count > 0; }

  DEV Point point(int i) const {
    Point point = {{operands}, this, i};
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) point.coordinates[axis] = coordinates[axis] + (axis == LAST ? i : 0);
    return point;
  }

  template <AccessMode MODE> static DEV i64 step(const Operand<RANK>& operand) {
    return MODE == CONTIGUOUS ? 1 : MODE == REVERSED ? -1 : MODE == BROADCAST ? 0 : operand.strides[LAST];
  }

  template <class T, AccessMode MODE> DEV T* address(const Operand<RANK>& operand) const {
    i64 offset = i64(coordinates[LAST]) * step<MODE>(operand);
#pragma unroll
    for (int axis = 0; axis < LAST; ++axis) offset += i64(coordinates[axis]) * operand.strides[axis];
    return static_cast<T*>(operand.data) + offset;
  }

  DEV void load() {
    static_for<Body::Inputs::COUNT>([&](auto index) {
      constexpr AccessMode MODE = Modes::at(index);
      using T = typename Base::template In<index>;
      if constexpr (MODE != INDIRECT && MODE != TRANSPOSED) {
        const T* source = address<T, MODE>(operands->input(index));
        const i64 stride = step<MODE>(operands->input(index));
        Fragment<T>& fragment = get<index>(inputs) = {};
        if ((MODE == CONTIGUOUS || MODE == REVERSED) && has(WIDTH - 1)) {
          const Fragment<T> whole =
              *reinterpret_cast<const Fragment<T>*>(MODE == CONTIGUOUS ? source : source - (WIDTH - 1));
          fragment = MODE == CONTIGUOUS ? whole : Fragment<T>::of([&](int i) { return whole.at(WIDTH - 1 - i); });
        } else if (has(0)) {
          fragment = Fragment<T>::of([&](int i) { return MODE == BROADCAST || has(i) ? source[i * stride] : T{}; });
        }
      }
    });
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
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) apply(points[i] = point(i));
    static_for<Body::Outputs::COUNT>([&](auto index) {
      if constexpr (Modes::at(Body::Inputs::COUNT + index) == INDIRECT) scatter<index>(points);
      else if (points[0].written[index]) store<index>(points);
    });
  }

  template <int I> DEV void store(const Point (&points)[WIDTH]) const {
    constexpr AccessMode MODE = Modes::at(Body::Inputs::COUNT + I);
    using T = typename Base::template Out<I>;
    T* target = address<T, MODE>(operands->output(I));
    if ((MODE == CONTIGUOUS || MODE == REVERSED) && has(WIDTH - 1)) {
      const auto result = [&](int i) { return get<I>(points[MODE == CONTIGUOUS ? i : WIDTH - 1 - i].results); };
      store_whole(MODE == CONTIGUOUS ? target : target - (WIDTH - 1), Fragment<T>::narrowed(result));
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        if (has(i)) target[i * step<MODE>(operands->output(I))] = narrow<T>(get<I>(points[i].results));
    }
  }

  // Stores a scattered output. Scatters usually move whole rows, so it uses one vector store if the targets turn
  // out to be contiguous and aligned.
  template <int I> DEV void scatter(const Point (&points)[WIDTH]) const {
    using T = typename Base::template Out<I>;
    T* first = static_cast<T*>(points[0].targets[I]);
    bool is_contiguous = WIDTH > 1 && has(WIDTH - 1) && first && u64(first) % sizeof(Fragment<T>) == 0;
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

  // Moves a vector to linear index `number` of the axes from FIRST on. Unless it `exists`, it gets no points.
  template <int FIRST, class Points, class Index> DEV void place(Points& vector, Index number, bool exists) const {
    vector.operands = &operands;
    unravel<FIRST, AXES>(number, sizes, vector.coordinates);
    const Index first = vector.coordinates[AXES - 1] *= Points::WIDTH;
    vector.count = exists ? int(least<Index>(Index(length) - first, Points::WIDTH)) : 0;
  }
};
