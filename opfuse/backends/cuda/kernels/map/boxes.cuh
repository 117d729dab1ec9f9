// kernel.map over operands in any number of memory orders. A block takes a box of the domain in which each of them has
// long runs. It reads each input that lies across the results in that input's own order, and passes it through shared
// memory. The box's sides are powers of two, so the bits of a point's number in the box are its coordinates.
#pragma once
#include "kernels/map/scalars.cuh"

template <int... EACH> struct Numbers {
  static constexpr int COUNT = sizeof...(EACH);
  static DEV constexpr int at(int i) {
    constexpr int all[] = {EACH...};
    return all[i];
  }
};

// `Sides` has the logarithms of the box's sides. An order says where each axis starts among the bits of a point's number.
// `Order` is that of the results. `Orders` has that of each input, or void for one that is read in the results' order.
template <class Body, class Index, class Sides, class Order, class Orders, int THREADS_, int POINTS> struct BoxMap {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 2, AXES = Sides::COUNT, INPUTS = Body::Inputs::COUNT;
  using Coordinate = Signed<Index>;
  using Base = StridedPoint<Body, AXES, AXES, Coordinate, Coordinate>;
  template <int I> using In = typename Base::template In<I>;
  template <int I> static constexpr bool IS_STAGED = !is_same<TypeAt<I, Orders>, void>;
  template <class T> using Elements = Word<T>[POINTS];

  struct Params {
#include "kernels/map/boxes.py:BoxParams"
  };

  template <int I> static DEV Bits<In<I>>* tile() {
    __shared__ Bits<In<I>> elements[THREADS * POINTS];
    return elements;
  }

  // A thread's points in one order. All that depends on the point alone is a constant, or the same for the whole block.
  template <class Own> struct Walk {
    const Params& p;
    const Coordinate (&corner)[AXES];

    static DEV constexpr int digit(u32 number, int axis) { return number >> Own::at(axis) & (1 << Sides::at(axis)) - 1; }
    DEV Coordinate first(int axis) const { return corner[axis] + digit(threadIdx.x, axis); }
    DEV Coordinate coordinate(int i, int axis) const { return first(axis) + digit(i * THREADS, axis); }

    DEV bool has(int i) const {
      bool inside = true;
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis)
        if (Sides::at(axis)) inside &= digit(i * THREADS, axis) < Coordinate(p.sizes[axis]) - first(axis);
      return inside;
    }

    template <class T> DEV T* address(const Operand<AXES>& operand, int i) const {
      Coordinate start[AXES], further[AXES];
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis) start[axis] = first(axis), further[axis] = digit(i * THREADS, axis);
      const Coordinate offset = operand.template offset<Coordinate>(start);
      return static_cast<T*>(operand.data) + op::add(offset, operand.template offset<Coordinate>(further));
    }

    // Returns a point's number in the results' order, with its higher bits folded into those that select the bank.
    template <class T> static DEV constexpr u32 swizzled(u32 own) {
      constexpr u32 BANKS = 31 * ceil_div<u32>(4, sizeof(T));
      u32 number = 0;
      for (int axis = 0; axis < AXES; ++axis) number |= digit(own, axis) << Order::at(axis);
      return number ^ (number >> 5 ^ number >> 10) & BANKS;
    }
    template <int I> static DEV Bits<In<I>>& staged(int i) {
      return tile<I>()[swizzled<In<I>>(threadIdx.x) ^ swizzled<In<I>>(i * THREADS)];
    }
  };

  struct Point : Base {
    const Values<typename Body::Inputs, Elements>* inputs;
    int number;

    template <int I> DEV auto read() {
      if constexpr (IS_STAGED<I>) return from_word<In<I>>(Walk<Order>::template staged<I>(number));
      else return from_word<In<I>>(get<I>(*inputs)[number]);
    }
    template <int I, class T> DEV void write(T value) { get<I>(this->results) = value; }
  };

  static DEV void run(const Params& p) {
    Coordinate corner[AXES];
    unravel<0, AXES>(Index(blockIdx.x), p.grid, corner);
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) corner[axis] <<= Sides::at(axis);
    prefetch_params(p);
    wait_for_previous_kernel();

    Values<typename Body::Inputs, Elements> inputs;
    static_for<INPUTS>([&](auto index) {
      const Walk<Either<IS_STAGED<index>, TypeAt<index, Orders>, Order>> walk{p, corner};
#pragma unroll
      for (int i = 0; i < POINTS; ++i)
        get<index>(inputs)[i] = load_if(walk.has(i), walk.template address<In<index>>(p.operands.input(index), i));
    });
    static_for<INPUTS>([&](auto index) {
      if constexpr (IS_STAGED<index>)
#pragma unroll
        for (int i = 0; i < POINTS; ++i) Walk<TypeAt<index, Orders>>::template staged<index>(i) = get<index>(inputs)[i];
    });
    __syncthreads();

    const Walk<Order> walk{p, corner};
#pragma unroll
    for (int i = 0; i < POINTS; ++i) {
      Point point{{&p.operands}, &inputs, i};
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis) point.coordinates[axis] = walk.coordinate(i, axis);
      Body::apply(point);
      static_for<Body::Outputs::COUNT>([&](auto index) {
        using T = typename Base::template Out<index>;
        store_if(walk.has(i), walk.template address<T>(p.operands.output(index), i), narrow<T>(get<index>(point.results)));
      });
    }
  }
};
