// kernel.map in which a thread takes points down a column: they differ only in their coordinate on one outer axis.
// Whatever the Body derives from the other coordinates is then computed once: which part of a concat holds the
// point, a window's bounds, an interpolation's indices and weights. Accesses are scalar, but neighbouring threads take
// neighbouring points, so they coalesce for rows of any length.
#pragma once
#include "kernels/map/scalars.cuh"

// One of the Body's loads, of input INPUT. FOLLOWED is the tensor's axis whose subscript is the point's row, or -1 if the
// load does not vary down a column. Loads of which a column is inside one at most, as in a concat, share the instructions
// of the one numbered LEADER.
template <int INPUT_, int FOLLOWED_, int LEADER_> struct ColumnLoad {
  static constexpr int INPUT = INPUT_, FOLLOWED = FOLLOWED_, LEADER = LEADER_;
};

// VARYING has a bit for each pointwise input that varies down a column. A column may be WIDTH points wide, if those are
// one aligned chunk of up to 8 bytes in every operand.
template <class Body, int AXES, int RANK, class Index, int AXIS, int POINTS, int WIDTH, u32 VARYING, class Loads>
struct ColumnMap {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, INPUTS = Body::Inputs::COUNT;
  using Coordinate = Signed<Index>;
  using Base = StridedPoint<Body, AXES, RANK, Coordinate, Coordinate>;
  template <int I> using In = typename Base::template In<I>;
  template <class T> using Chunk = Bits<Packed<T, WIDTH>>;
  template <class T> using InputWords = Word<Chunk<T>>[POINTS];

  template <class T> static DEV auto load_chunk(bool condition, const T* first) {
    return load_if(condition, reinterpret_cast<const Chunk<T>*>(first));
  }
  template <class T> static DEV Compute<T> element_of(Word<Chunk<T>> chunk, int i = 0) {
    return from_word<T>(chunk >> 8 * sizeof(T) * i);
  }

  struct Params {
#include "kernels/map/columns.py:ColumnParams"
  };

  // What one load reads in the thread's column.
  template <class Load> struct Gathered {
    using T = In<Load::INPUT>;
    T* first_row;
    Coordinate stride;
    u32 inside;       // all ones if it is, else 0: there are too few predicate registers
    bool has_source;  // whether it, or a load that it leads, is inside
    InputWords<T> words;
  };

  struct Column {
    Coordinate top, step;  // the row of the first point, and the distance to the next
    Values<typename Body::Inputs, InputWords> inputs;
    Values<Loads, Gathered> gathered;

    // Returns the address at a point, from that in row 0.
    template <class T> DEV T* at(int point, T* element, Coordinate stride) const {
      element += op::mul(top, stride);
      if constexpr (sizeof(Coordinate) == 8) element += point * step * stride;
      else asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(element) : "r"(step * stride), "r"(point * i32(sizeof(T))));
      return element;
    }
  };

  // The column's point in row 0. Applying the Body there locates each load, and reads all that does not vary.
  struct Head : Base {
    Column* column;

    template <class T> DEV T* element(const Operand<RANK>& operand) const {
      return operand.template address<T, Coordinate>(this->coordinates);
    }

    template <int I> DEV auto read() {
      auto& word = get<I>(column->inputs)[0];
      if constexpr (!(VARYING >> I & 1)) word = load_chunk(true, element<In<I>>(this->operands->input(I)));
      return element_of<In<I>>(word);
    }

    template <int I, int N, class... Where> DEV auto load(Constant<N>, Where... where) {
      using Load = TypeAt<N, Loads>;
      const Operand<RANK>& operand = this->operands->input(I);
      auto& own = get<N>(column->gathered);
      In<I>* element;
      const bool is_inside = operand.template locate<Coordinate, Load::FOLLOWED>(element, where...);
      own.inside = -u32(is_inside);
      if constexpr (is_shared<Load::LEADER>()) forget(own.inside);
      if constexpr (Load::FOLLOWED < 0) {
        own.words[0] = load_chunk(is_inside, element);
      } else {
        auto& leader = get<Load::LEADER>(column->gathered);
        leader.first_row = leader.has_source ? leader.first_row : element;
        leader.stride = leader.has_source ? leader.stride : Coordinate(operand.strides[Load::FOLLOWED]);
        leader.has_source |= is_inside;
      }
      return element_of<In<I>>(own.words[0]);
    }

    template <int I, class T> DEV void write(T) {}
  };

  struct Point : Base {
    const Column* column;
    int number, across;

    template <int I> DEV auto read() {
      return element_of<In<I>>(get<I>(column->inputs)[VARYING >> I & 1 ? number : 0], across);
    }

    template <int I, int N, class... Where> DEV auto load(Constant<N>, Where...) {
      using Load = TypeAt<N, Loads>;
      const auto& leader = get<Load::LEADER>(column->gathered);
      const Compute<In<I>> value = element_of<In<I>>(leader.words[Load::FOLLOWED < 0 ? 0 : number], across);
      if constexpr (!is_shared<Load::LEADER>()) return value;
      else return from_bits<Compute<In<I>>>(bits_of(value) & i32(get<N>(column->gathered).inside));
    }

    template <int I, class T> DEV void write(T value) { get<I>(this->results) = value; }
  };

  template <int LEADER, class... Each> static DEV constexpr bool is_shared(Types<Each...>) {
    return ((Each::LEADER == LEADER) + ... + 0) > 1;
  }
  template <int LEADER> static DEV constexpr bool is_shared() { return is_shared<LEADER>(Loads{}); }

  static DEV void load(const Head& head, Column& column) {
    static_for<INPUTS>([&](auto index) {
      if constexpr (VARYING >> index & 1) {
        const Operand<RANK>& operand = head.operands->input(index);
        In<index>* first_row = head.template element<In<index>>(operand);
#pragma unroll
        for (int i = 0; i < POINTS; ++i)
          get<index>(column.inputs)[i] = load_chunk(true, column.at(i, first_row, operand.strides[AXIS]));
      }
    });
    static_for<Loads::COUNT>([&](auto number) {
      auto& own = get<number>(column.gathered);
      if constexpr (TypeAt<number, Loads>::FOLLOWED >= 0 && TypeAt<number, Loads>::LEADER == number)
#pragma unroll
        for (int i = 0; i < POINTS; ++i) own.words[i] = load_chunk(own.has_source, column.at(i, own.first_row, own.stride));
    });
  }

  static DEV void run(const Params& p) {
    const Index number = Index(blockIdx.x) * THREADS + threadIdx.x;
    Coordinate place[AXES + 1];
    unravel<0, AXES + 1>(number, p.grid, place);
    const int shift = p.grid[AXIS + 1].shift;
    const Coordinate first = (place[AXIS] * POINTS << shift) + place[AXIS + 1], rows = p.rows;
    prefetch_params(p);
    wait_for_previous_kernel();
    if (number >= Index(p.threads) || first >= rows) return;
    // A column that would pass the end moves up, and stores only its own points. So no load needs a check of its row.
    const int borrowed = int(greatest<Coordinate>(POINTS - 1 - (rows - 1 - first >> shift), 0));
    Column column = {first - (borrowed << shift), 1 << shift};

    Head head = {{&p.operands}, &column};
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      head.coordinates[axis] = axis == AXIS ? 0 : place[axis + (axis > AXIS)] * (axis == AXES - 1 ? WIDTH : 1);
      __builtin_assume(head.coordinates[axis] >= 0);
    }
    Body::apply(head);
    load(head, column);
#pragma unroll
    for (int i = 0; i < POINTS; ++i) {
      Point points[WIDTH];
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) {
        points[j] = {head, &column, i, j};
        points[j].coordinates[AXIS] = column.top + i * column.step, points[j].coordinates[AXES - 1] += j;
        Body::apply(points[j]);
      }
      static_for<Body::Outputs::COUNT>([&](auto index) {
        using T = typename Base::template Out<index>;
        const Operand<RANK>& operand = p.operands.output(index);
        T* target = column.at(i, head.template element<T>(operand), operand.strides[AXIS]);
        constexpr int I = index;
        const auto results = Packed<T, WIDTH>::narrowed([&](int j) { return get<I>(points[j].results); });
        Chunk<T> chunk;
        memcpy(&chunk, &results, sizeof(chunk));
        store_if(i >= borrowed, reinterpret_cast<Chunk<T>*>(target), chunk);
      });
    }
  }
};
