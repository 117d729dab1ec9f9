// A reduction's vector of points. Unlike a map's, it may run along any AXIS: along a row, or across neighbouring rows.
#pragma once
#include "device/vector.cuh"

// Index is signed. Modes::RAGGED means that rows are peeled: a row's first vector starts at the aligned address at or
// before the row. Its first and last vectors are then partial, and all are aligned in each CONTIGUOUS operand.
template <class Body, int AXES, int RANK, class Index, class Modes, int AXIS, class Staging> struct RowVector {
  static constexpr int WIDTH = Modes::WIDTH, INPUTS = Body::Inputs::COUNT;
  static constexpr u32 WHOLE = (1 << WIDTH) - 1;
  using Base = StridedPoint<Body, AXES, RANK, Index>;
  template <class T> using Fragment = Packed<T, WIDTH>;

  const Domain<Body, AXES, RANK>* domain;
  Index coordinates[AXES];  // of the first point
  u32 mask;                 // bit i says whether point i exists
  Values<typename Body::Inputs, Fragment> inputs;

  struct Point : Base {
    const RowVector* vector;
    int number;
    bool written[Body::Outputs::COUNT];

    template <int I> DEV auto read() { return get<I>(vector->inputs).widened(number); }
    template <int I, class T> DEV void write(T value) { get<I>(this->results) = value, written[I] = true; }
  };

  DEV bool has(int i) const { return Modes::RAGGED ? mask >> i & 1 : mask; }
  DEV bool is_whole() const { return Modes::RAGGED ? mask == WHOLE : mask; }

  DEV Point point(int i) const {
    Point point = {{&domain->operands}, this, i};
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) point.coordinates[axis] = coordinates[axis] + (axis == AXIS ? i : 0);
    return point;
  }

  template <int I> DEV Index stride(int axis) const {
    if (axis == AXIS && Modes::at(I) != STRIDED) return Modes::at(I) == CONTIGUOUS;
    return domain->operands.all[I].strides[axis];
  }

  // Returns where operand I has the first point, in elements from its start.
  template <int I> DEV Index offset() const {
    Index offset = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) offset += coordinates[axis] * stride<I>(axis);
    return offset;
  }

  template <int I, class T> DEV T* address() const {
    if constexpr (Staging::holds(I)) return Staging::template address<I, T>(coordinates, domain->length);
    else return static_cast<T*>(domain->operands.all[I].data) + offset<I>();
  }

  // Moves the vector back to an aligned address of the first CONTIGUOUS input.
  template <int I = 0> DEV void peel() {
    if constexpr (Modes::at(I) != CONTIGUOUS) {
      peel<I + 1>();
    } else {
      const u32 start = u64(domain->operands.all[I].data) / sizeof(typename Base::template In<I>);
      coordinates[AXIS] -= Index((start + u32(offset<I>() - coordinates[AXIS])) % WIDTH);
    }
  }

  DEV void mask_outside_row() {
    const Index before = -coordinates[AXIS], after = coordinates[AXIS] + WIDTH - Index(domain->length);
    mask &= WHOLE << greatest<Index>(before, 0) & WHOLE >> least<Index>(greatest<Index>(after, 0), WIDTH);
  }

  // Whether the vector reaches past operand I's last element. Any other partial vector may be read whole.
  template <int I> DEV bool overhangs() const {
    Index last = domain->length - 1;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis)
      if (axis != AXIS) last += Index(domain->sizes[axis] - 1) * greatest<Index>(stride<I>(axis), 0);
    return Modes::RAGGED && !is_whole() && offset<I>() > last - (WIDTH - 1);
  }

  template <int I> DEV void load_input() {
    using T = typename Base::template In<I>;
    const T* source = address<I, T>();
    Fragment<T>& fragment = get<I>(inputs) = {};
    if constexpr (Modes::at(I) == BROADCAST) {
      const T element = mask ? *source : T{};
      fragment = Fragment<T>::of([&](int) { return element; });
    } else if constexpr (Modes::at(I) == STRIDED) {
      fragment = Fragment<T>::of([&](int i) { return has(i) ? source[i * stride<I>(AXIS)] : T{}; });
    } else {
      if (mask && !overhangs<I>()) fragment = *reinterpret_cast<const Fragment<T>*>(source);
      if (mask && overhangs<I>())  // at most once in a tensor, so the loop stays rolled, and shifts the elements in
#pragma unroll 1
        for (int i = WIDTH - 1; i >= 0; --i) {
          const T element = has(i) ? source[i] : T{};
          fragment = Fragment<T>::of([&](int j) { return j ? fragment.at(j - 1) : element; });
        }
    }
  }

  // Loads the inputs whose bits are set. The compiler removes the loads whose values the Body does not use.
  template <u32 WANTED = ~0u> DEV void load() {
    static_for<INPUTS>([&](auto index) {
      if constexpr (Modes::at(index) != INDIRECT && (WANTED >> index & 1)) load_input<index>();
    });
  }

  // Makes the compiler recompute what it derived from a word, which would take many more registers to keep.
  // ptxas sees through an empty asm, but does not know that blockIdx.y is 0.
  static DEV void forget_word(u32& word) { asm volatile("add.u32 %0, %0, %1;" : "+r"(word) : "r"(blockIdx.y)); }

  DEV void forget_inputs() {
    static_for<INPUTS>([&](auto index) {
      constexpr bool IS_PACKED = Fragment<typename Base::template In<index>>::PER_WORD > 1;
      if constexpr (IS_PACKED && Modes::at(index) == CONTIGUOUS && (Body::FOLDED_INPUTS >> index & 1))
#pragma unroll
        for (u32& word : get<index>(inputs).words) forget_word(word);
    });
  }

  // Calls apply(point, i) at the first COUNT points, and stores what it writes.
  template <int COUNT, class Apply> DEV void finish(Apply apply) const {
    Point points[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) apply(points[i] = point(i), i);
    static_for<Body::Outputs::COUNT>([&](auto index) {
      if (points[0].written[index]) store<index>(points);
    });
  }

  template <int I, int COUNT> DEV void store(const Point (&points)[COUNT]) const {
    using T = typename Base::template Out<I>;
    T* target = address<INPUTS + I, T>();
    const auto results = Packed<T, COUNT>::narrowed([&](int i) { return get<I>(points[i].results); });
    if constexpr (Modes::at(INPUTS + I) == CONTIGUOUS && COUNT > 1)
      if (is_whole()) return store_whole(target, results);
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (has(i)) target[i * stride<INPUTS + I>(AXIS)] = results.at(i);
  }
};
