// The functions through which a generated Body reads and writes its operands at one point of the iteration
// space. Each kernel supplies a Point type that implements them; StridedPoint does so directly on global memory.
#pragma once
#include "device/math.cuh"

template <int I, class Point> DEV auto read(Point& at) { return at.template read<I>(); }
template <int I, class Point> DEV i64 scalar(Point& at) { return at.template scalar<I>(); }
template <int AXIS, class Point> DEV i64 coordinate(Point& at) { return at.coordinates[AXIS]; }
template <int AXIS, class Point> DEV i64 coordinate_from_end(Point& at) {
  return at.operands->output(0).sizes[AXIS] - 1 - at.coordinates[AXIS];
}
template <int I, class Point, class T> DEV void write(Point& at, T value) { at.template write<I>(value); }

template <int I, class Point, class... Where> DEV auto load(Point& at, Where... where) {
  return at.template load<I>(where...);
}
template <int I, class Point, class T, class... Where> DEV void scatter(Point& at, T value, Where... where) {
  at.template scatter<I>(value, where...);
}

// A strided tensor in global memory.
template <int RANK> struct Operand {
#include "params.py:Operand"

  template <class T, class Index, int AXES> DEV T* address(const Index (&where)[AXES]) const {
    i64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) offset += i64(where[axis]) * strides[axis];
    return static_cast<T*>(data) + offset;
  }

  // Returns the element's address, or null if the coordinates are out of bounds.
  template <class T, class... Where> DEV T* checked_address(Where... where) const {
    const i64 coordinates[] = {where..., 0};
    i64 offset = 0;
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < int(sizeof...(where)); ++axis) {
      inside &= u64(coordinates[axis]) < u64(sizes[axis]);
      offset = op::add(offset, op::mul(coordinates[axis], strides[axis]));
    }
    return inside ? static_cast<T*>(data) + offset : nullptr;
  }
};

template <class Body, int RANK> struct Operands {
#include "params.py:Operands"

  DEV const Operand<RANK>& input(int i) const { return all[i]; }
  DEV const Operand<RANK>& output(int i) const { return all[Body::Inputs::COUNT + i]; }
};

// Converts a linear index into the row-major coordinates FIRST ... LAST - 1.
template <int FIRST, int LAST, class Index, int AXES>
DEV void unravel(Index position, const i64* sizes, Index (&coordinates)[AXES]) {
#pragma unroll
  for (int axis = LAST - 1; axis > FIRST; --axis) {
    coordinates[axis] = position % Index(sizes[axis]);
    position /= Index(sizes[axis]);
  }
  coordinates[FIRST] = position;
}

// A Point that accesses each operand through its strides. Results stay in registers until `store`, so that
// several points can have their loads in flight at once.
template <class Body, int AXES, int RANK, class Index> struct StridedPoint {
  template <int I> using In = TypeAt<I, typename Body::Inputs>;
  template <int I> using Out = TypeAt<I, typename Body::Outputs>;

  const Operands<Body, RANK>* operands;
  Index coordinates[AXES];
  Values<typename Body::Outputs> results;
  void* targets[Body::Outputs::COUNT] = {};

  template <int I> DEV auto read() { return widen(*operands->input(I).template address<In<I>>(coordinates)); }
  template <int I> DEV i64 scalar() { return i64(operands->input(I).data); }

  template <int I, class... Where> DEV auto load(Where... where) {
    const In<I>* source = operands->input(I).template checked_address<In<I>>(where...);
    return widen(source ? *source : In<I>{});
  }

  template <int I> DEV void write(Compute<Out<I>> value) {
    get<I>(results) = value;
    targets[I] = operands->output(I).template address<Out<I>>(coordinates);
  }

  template <int I, class... Where> DEV void scatter(Compute<Out<I>> value, Where... where) {
    get<I>(results) = value;
    targets[I] = operands->output(I).template checked_address<Out<I>>(where...);
  }

  DEV void store() {
    static_for<Body::Outputs::COUNT>([&](auto i) {
      if (targets[i]) *static_cast<Out<i>*>(targets[i]) = narrow<Out<i>>(get<i>(results));
    });
  }
};
