// The functions through which a generated Body reads and writes its operands at one point of the iteration
// space. Each kernel supplies a Point type that implements them; StridedPoint does so directly on global memory.
#pragma once
#include "device/math.cuh"

template <int I, class Point> DEV auto read(Point& at) { return at.template read<I>(); }
template <int I, class Point> DEV i64 scalar(Point& at) { return at.template scalar<I>(); }

// A Body whose domain the planner has permuted. POSITIONS says where each of the region's axes went.
template <class Body, int... POSITIONS> struct Permuted : Body {};
template <class Body, int AXES, int RANK, class Index, class Offset> struct StridedPoint;
template <int AXIS> DEV constexpr int position_of(const void*) { return AXIS; }
template <int AXIS, class Body, int... POSITIONS, int AXES, int RANK, class Index, class Offset>
DEV constexpr int position_of(const StridedPoint<Permuted<Body, POSITIONS...>, AXES, RANK, Index, Offset>*) {
  constexpr int all[] = {POSITIONS...};
  return all[AXIS];
}

template <int AXIS, class Point> DEV i64 coordinate(Point& at) { return at.coordinates[position_of<AXIS>(&at)]; }
template <int AXIS, class Point> DEV i64 coordinate_from_end(Point& at) {
  return at.operands->output(0).sizes[AXIS] - 1 - at.coordinates[AXIS];
}
template <int I, class Point, class T> DEV void write(Point& at, T value) { at.template write<I>(value); }

// The region's NUMBER-th kernel.load, which reads input I.
template <int I, int NUMBER, class Point, class... Where> DEV auto load(Point& at, Where... where) {
  return at.template load<I>(Constant<NUMBER>{}, where...);
}
template <int I, class Point, class T, class... Where> DEV void scatter(Point& at, T value, Where... where) {
  at.template scatter<I>(value, where...);
}

// The signed counterpart of Index.
template <class Index> using Signed = Either<sizeof(Index) == 4, i32, i64>;

// What a load outside its tensor reads. With no branch around them, loads can be issued early, and equal ones shared.
__device__ Vector<u32, 8> ZEROS;

// A load's coordinate that is out of bounds only at spare points. Their values do not matter, so it is just clamped.
struct InBounds {
  i64 coordinate;
  DEV operator i64() const { return coordinate; }
};

// A strided tensor in global memory. Offsets into it are computed in the type Offset, which may be i32 if it is small.
template <int RANK> struct Operand {
#include "params.py:Operand"

  template <class Offset, class Index, int AXES> DEV Offset offset(const Index (&where)[AXES]) const {
    Offset offset = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) offset = op::add(offset, op::mul<Offset>(where[axis], strides[axis]));
    return offset;
  }

  template <class T, class Offset = i64, class Index, int AXES> DEV T* address(const Index (&where)[AXES]) const {
    return static_cast<T*>(data) + offset<Offset>(where);
  }

  // Sets `element` to the address at these coordinates, and returns whether they are in bounds. It leaves out the axes
  // SKIPPED.
  template <class Offset, int... SKIPPED, class T, class... Where> DEV bool locate(T*& element, Where... where) const {
    const i64 coordinates[] = {where..., 0};
    constexpr bool IS_CLAMPED[] = {is_same<Where, InBounds>..., false};
    Offset offset = 0;
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < int(sizeof...(where)); ++axis) {
      if (((axis == SKIPPED) || ...)) continue;
      Offset coordinate = coordinates[axis];
      if (IS_CLAMPED[axis]) coordinate = least(Bits<Offset>(coordinate), Bits<Offset>(sizes[axis] - 1));
      else inside &= (coordinate == coordinates[axis]) & (Bits<Offset>(coordinate) < Bits<Offset>(sizes[axis]));
      offset = op::add(offset, op::mul<Offset>(coordinate, strides[axis]));
    }
    element = static_cast<T*>(data) + offset;
    return inside;
  }

  // Returns the element's address, or null if the coordinates are out of bounds.
  template <class T, class Offset = i64, class... Where> DEV T* checked_address(Where... where) const {
    T* element;
    return locate<Offset>(element, where...) ? element : nullptr;
  }

  // Returns the WHOLE that starts at these coordinates, or zeros if they are out of bounds.
  template <class T, class Whole, class Offset, class... Where> DEV Whole load_or_zero(Where... where) const {
    T* element;
    const bool inside = locate<Offset>(element, where...);
    return *static_cast<const Whole*>(inside ? static_cast<void*>(element) : &ZEROS);
  }

  // Returns the address just past the highest element.
  template <class T, class Offset> DEV const T* end() const {
    Offset offset = 1;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) offset += (Offset(sizes[axis]) - 1) * greatest<Offset>(strides[axis], 0);
    return static_cast<T*>(data) + offset;
  }
};

template <class Body, int RANK> struct Operands {
#include "params.py:Operands"

  DEV const Operand<RANK>& input(int i) const { return all[i]; }
  DEV const Operand<RANK>& output(int i) const { return all[Body::Inputs::COUNT + i]; }
};

// A number with its reciprocal, which turns the division of any position below 2^31 into a multiplication.
struct Divisor {
#include "kernels/domain.py:Divisor"
};

// Divides `position` in place, and returns the remainder.
template <class Index> DEV Index divide(Index& position, i64 size) {
  const Index remainder = position % Index(size);
  position /= Index(size);
  return remainder;
}
template <class Index> DEV Index divide(Index& position, const Divisor& by) {
  if constexpr (sizeof(Index) == 8) return divide(position, by.size);
  const u32 whole = u32(position);
  position = __umulhi(2 * whole, u32(by.reciprocal)) >> u32(by.shift);
  return whole - u32(position) * u32(by.size);
}

// Converts a linear index into the row-major coordinates FIRST ... LAST - 1.
template <int FIRST, int LAST, class Index, class Size, class Coordinate, int AXES>
DEV void unravel(Index position, const Size* sizes, Coordinate (&coordinates)[AXES]) {
#pragma unroll
  for (int axis = LAST - 1; axis > FIRST; --axis) coordinates[axis] = divide(position, sizes[axis]);
  if constexpr (FIRST < LAST) coordinates[FIRST] = position;
}

// A Point that accesses each operand through its strides. Results stay in registers until `store`, so that
// several points can have their loads in flight at once.
template <class Body, int AXES, int RANK, class Index, class Offset = i64> struct StridedPoint {
  template <int I> using In = TypeAt<I, typename Body::Inputs>;
  template <int I> using Out = TypeAt<I, typename Body::Outputs>;

  const Operands<Body, RANK>* operands;
  Index coordinates[AXES];
  Values<typename Body::Outputs> results;
  void* targets[Body::Outputs::COUNT] = {};

  template <int I> DEV auto read() { return widen(*operands->input(I).template address<In<I>, Offset>(coordinates)); }
  template <int I> DEV i64 scalar() { return i64(operands->input(I).data); }

  template <int I, class... Where> DEV auto load(int, Where... where) {
    return widen(operands->input(I).template load_or_zero<In<I>, In<I>, Offset>(where...));
  }

  template <int I> DEV void write(Compute<Out<I>> value) {
    get<I>(results) = value;
    targets[I] = operands->output(I).template address<Out<I>, Offset>(coordinates);
  }

  template <int I, class... Where> DEV void scatter(Compute<Out<I>> value, Where... where) {
    get<I>(results) = value;
    targets[I] = operands->output(I).template checked_address<Out<I>, Offset>(where...);
  }

  DEV void store() {
    static_for<Body::Outputs::COUNT>([&](auto i) {
      if (targets[i]) *static_cast<Out<i>*>(targets[i]) = narrow<Out<i>>(get<i>(results));
    });
  }
};
