// kernel.map with TRANSPOSED inputs, which are contiguous along the second-to-last axis. A block takes one tile of the
// last two axes.
#pragma once
#include "kernels/map/map.cuh"

template <class Body, int AXES, int RANK = AXES, int DIGITS = 1> struct TransposingParams {
#include "kernels/map/transposing.py:TransposingParams"

  // Finds this block's coordinates. The last two of the domain's are counted in tiles.
  DEV void locate(u32 (&block)[AXES + 1]) const {
    unravel<0, AXES + 1>(blockIdx.x, blocks, block);
    block[AXES - 2] = block[AXES - 2] * u32(blocks[AXES].size) + block[AXES];
  }
};

// For aligned operands: each thread takes WIDTH x WIDTH points, and transposes in registers. A warp's threads form 4
// rows by 8 columns, so that accesses along both axes use whole memory sectors.
template <class Body, int AXES, class Modes> struct RegisterTranspose {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, SIDE = 16, WIDTH = Modes::WIDTH;
  using Row = PointVector<Body, AXES, AXES, i64, Modes>;
  using Params = TransposingParams<Body, AXES>;

  static DEV void run(const Params& p) {
    prefetch_params(p);
    wait_for_previous_kernel();
    u32 block[AXES + 1];
    p.locate(block);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Row rows[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      rows[i] = {&p.domain.operands, {}, WIDTH};
#pragma unroll
      for (int axis = 0; axis < AXES - 2; ++axis) rows[i].coordinates[axis] = block[axis];
      rows[i].coordinates[AXES - 2] = (i64(block[AXES - 2]) * SIDE + warp % 4 * 4 + lane % 4) * WIDTH + i;
      rows[i].coordinates[AXES - 1] = (i64(block[AXES - 1]) * SIDE + warp / 4 * 8 + lane / 4) * WIDTH;
    }
    const auto& corner = rows[0].coordinates;
    if (corner[AXES - 2] >= p.domain.sizes[AXES - 2] || corner[AXES - 1] >= p.domain.length) return;

    static_for<Body::Inputs::COUNT>([&](auto index) {
      if constexpr (Modes::at(index) == TRANSPOSED) {
        using T = TypeAt<index, typename Body::Inputs>;
        const Operand<AXES>& operand = p.domain.operands.input(index);
        Packed<T, WIDTH> columns[WIDTH];
#pragma unroll
        for (int j = 0; j < WIDTH; ++j)
          columns[j] =
              *reinterpret_cast<Packed<T, WIDTH>*>(operand.template address<T>(corner) + j * operand.strides[AXES - 1]);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i)
          get<index>(rows[i].inputs) = Packed<T, WIDTH>::of([&](int j) { return columns[j].at(i); });
      }
    });
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) rows[i].load();
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) rows[i].finish([](auto& at) { Body::apply(at); });
  }
};

// For any sizes and alignment. The tile's columns are read into shared memory RUN elements at a time, and its rows are
// computed in vectors that are aligned in the results. If those are PEELED, the tile reaches WIDTH columns to the left.
// If they are FLAT too, a row's last vector runs on into the next row, so that few stores are partial.
// With several DIGITS, the columns are that many axes of the transposed input, which the other operands merge.
template <class Body, int AXES, int RANK, class Index, class Modes, int ROWS, int COLUMNS, int RUN, int DIGITS>
struct SharedTranspose {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 4, WIDTH = Modes::WIDTH, ROW = AXES - 2, COLUMN = AXES - 1;
  static constexpr int HALO = Modes::PEELED ? WIDTH : 0, VECTORS = ROWS * COLUMNS / WIDTH / THREADS;
  static constexpr int LANES = ROWS / RUN, STEP = THREADS / LANES;  // between the columns that one thread reads
  static constexpr int PER_THREAD = ceil_div(HALO + COLUMNS, STEP), INPUTS = Body::Inputs::COUNT;
  using Params = TransposingParams<Body, AXES, RANK, DIGITS>;
  using Coordinate = Signed<Index>;
  using Points = PointVector<Body, AXES, RANK, Coordinate, Modes>;
  using Loads = typename Modes::Loads;
  template <int I> using In = Bits<TypeAt<I, typename Body::Inputs>>;

  // Rows are padded so that those which a warp writes together start in different banks.
  template <class T> struct Tile {
    static constexpr int SPREAD = (RUN > 1 ? 1 : greatest(32 / ROWS, 1)) * greatest<int>(4 / sizeof(T), 1);
    static constexpr int PITCH = (ceil_div(HALO + COLUMNS, SPREAD) | 1) * SPREAD;
    T at[1 + ROWS][PITCH];
  };

  // The tiles of the inputs are numbered first, and then those of the loads.
  template <int NUMBER, class T> static DEV Tile<T>& tile() {
    __shared__ Tile<T> tile;
    return tile;
  }

  // Stores the thread's i-th run in a tile, starting at this row.
  template <class T> static DEV void put(Tile<T>& tile, int row, int i, const Packed<T, RUN>& run) {
    const int column = threadIdx.x / LANES + i * STEP;
#pragma unroll
    for (int j = 0; j < RUN; ++j)
      if ((i + 1) * STEP <= HALO + COLUMNS || column < HALO + COLUMNS) tile.at[1 + row + j][column] = run.at(j);
  }

  static DEV Coordinate column_offset(const Params& p, Coordinate column, Coordinate stride) {
    if constexpr (DIGITS == 1) return column * stride;
    Coordinate digits[DIGITS], offset = 0;
    unravel<0, DIGITS>(Index(column), p.digit_sizes, digits);
#pragma unroll
    for (int i = 0; i < DIGITS; ++i) offset += digits[i] * Coordinate(p.digit_strides[i]);
    return offset;
  }

  // Loads from global memory, which the compiler cannot tell of an address that it has had to `forget`.
  template <class Whole> static DEV Whole load_whole(const void* source) {
    __builtin_assume(__isGlobal(source));
    return *static_cast<const Whole*>(source);
  }

  // Copies input I's tile to shared memory. Coordinates outside the matrix are clamped, which is cheaper than masking.
  template <int I> static DEV void stage(const Params& p, const Coordinate (&corner)[AXES]) {
    using Run = Packed<In<I>, RUN>;
    const Operand<RANK>& operand = p.domain.operands.input(I);
    const int row = threadIdx.x % LANES * RUN, slot = threadIdx.x / LANES;
    const Coordinate rows = p.domain.sizes[ROW], length = p.domain.length, stride = operand.strides[COLUMN];
    Coordinate start[AXES] = {};
#pragma unroll
    for (int axis = 0; axis < ROW; ++axis) start[axis] = corner[axis];
    start[ROW] = least(corner[ROW] + row, rows - RUN);
    const In<I>* source = operand.template address<In<I>, Coordinate>(start);
    forget(source);
    // For flat vectors, a row's first columns come again after the last of the row above. A single element is read
    // from the next row. That would misalign a run, which is stored a row higher instead.
    const bool has_more = Modes::FLAT && (RUN > 1 || start[ROW] + 1 < rows);
    const Index last = length - 1 + (has_more ? WIDTH : 0);
    Run runs[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const Coordinate column = least<Index>(corner[COLUMN] - HALO + slot + i * STEP, last);
      const bool wraps = Modes::FLAT && column >= length;
      const Coordinate offset = column_offset(p, wraps ? column - length : column, stride) + (wraps && RUN == 1);
      runs[i] = load_whole<Run>(source + offset);
    }
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const bool wraps = Modes::FLAT && RUN > 1 && corner[COLUMN] - HALO + slot + i * STEP >= length;
      put(tile<I, In<I>>(), row - wraps, i, runs[i]);
    }
  }

  // Copies the tile of the N-th load, whose coordinates at the corner are `where`, with zeros outside the tensor.
  // Returns false, and copies nothing, if the whole tile is outside, as it is for all parts of a concat but one.
  template <int N, class... Where> static DEV bool stage_load(const Operand<RANK>& operand, Where... where) {
    using Load = TypeAt<N, Loads>;
    using T = Bits<typename Load::T>;
    using Run = Packed<T, RUN>;
    const i64 coordinates[] = {where...}, top = coordinates[Load::INNER], left = coordinates[Load::AXIS];
    const Coordinate rows = operand.sizes[Load::INNER], columns = operand.sizes[Load::AXIS];
    T* source;
    const bool exists = operand.template locate<Coordinate, Load::AXIS, Load::INNER>(source, where...);
    if (!(exists & (top > -ROWS) & (top < rows) & (left > -COLUMNS * Load::STEP) & (left < columns + HALO * Load::STEP)))
      return false;
    const int row = threadIdx.x % LANES * RUN;
    const Coordinate down = Coordinate(top) + row, stride = operand.strides[Load::AXIS];
    Run runs[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const Coordinate column = Coordinate(left) + (int(threadIdx.x / LANES) + i * STEP - HALO) * Load::STEP;
      runs[i] = {};
      if (Index(down) < Index(rows) && Index(column) < Index(columns))
        runs[i] = load_whole<Run>(source + (column * stride + down));
    }
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) put(tile<INPUTS + N, T>(), row, i, runs[i]);
    return true;
  }

  // The tile's first point. Applying the Body there stages each TRANSPOSED load; the compiler drops the rest.
  struct Corner : Points::Base {
    u32 staged;  // a bit for each load

    template <int I, int N, class... Where> DEV auto load(Constant<N>, Where... where) {
      if constexpr (TypeAt<N, Loads>::MODE == TRANSPOSED)
        staged |= u32(stage_load<N>(this->operands->input(I), where...)) << N;
      return Points::Base::template load<I>(N, where...);
    }
  };

  template <int NUMBER, class T> static DEV Packed<T, WIDTH> row_of_tile(int row, int slot) {
    const Bits<T>* first = &tile<NUMBER, Bits<T>>().at[1 + row][slot];
    return Packed<T, WIDTH>::of([&](int i) { return from_bits<T>(first[i]); });
  }

  static DEV Points vector_at(const Params& p, const Coordinate (&corner)[AXES], int number) {
    Points vector{&p.domain.operands};
    const int position = (number * THREADS + threadIdx.x) * WIDTH;
    u32 shift = u32(p.shift);
#pragma unroll
    for (int axis = 0; axis < COLUMN; ++axis) {
      vector.coordinates[axis] = corner[axis] + (axis == ROW ? position / COLUMNS : 0);
      shift += u32(vector.coordinates[axis]) * u32(p.shifts[axis]);
    }
    const Coordinate rows = p.domain.sizes[ROW], row = vector.coordinates[ROW];
    const Coordinate column = vector.coordinates[COLUMN] =
        corner[COLUMN] + position % COLUMNS - (Modes::PEELED ? int(shift % WIDTH) : 0);
    vector.count = row < rows ? int(least<Coordinate>(Coordinate(p.domain.length) - column, WIDTH)) : 0;
    vector.skipped = int(greatest<Coordinate>(-column, 0)), vector.sizes = p.sizes;
    if (Modes::FLAT && vector.count > 0 && row + 1 < rows && (RUN == 1 || position / COLUMNS + 1 < ROWS))
      vector.count = WIDTH;
    if (Modes::FLAT && column < 0 && (RUN == 1 ? row : position / COLUMNS) > 0) vector.count = 0;
    return vector;
  }

  static DEV void run(const Params& p) {
    u32 block[AXES + 1];
    p.locate(block);
    Coordinate corner[AXES];
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis)
      corner[axis] = Coordinate(block[axis]) * (axis == ROW ? ROWS : axis == COLUMN ? COLUMNS : 1);
    prefetch_params(p);
    wait_for_previous_kernel();
    static_for<INPUTS>([&](auto index) {
      if constexpr (Modes::at(index) == TRANSPOSED) stage<index>(p, corner);
    });
    Corner first{{&p.domain.operands}};
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) first.coordinates[axis] = corner[axis];
    if constexpr (Loads::COUNT > 0) Body::apply(first);
    const auto apply = [](auto& at) { Body::apply(at); };
    Points vectors[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) (vectors[v] = vector_at(p, corner, v)).load();
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) vectors[v].gather(apply);
    __syncthreads();

#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const int row = (v * THREADS + threadIdx.x) * WIDTH / COLUMNS,
                slot = int(vectors[v].coordinates[COLUMN] - corner[COLUMN]) + HALO;
      static_for<INPUTS>([&](auto index) {
        if constexpr (Modes::at(index) == TRANSPOSED)
          get<index>(vectors[v].inputs) = row_of_tile<index, TypeAt<index, typename Body::Inputs>>(row, slot);
      });
      static_for<Loads::COUNT>([&](auto number) {
        if constexpr (TypeAt<number, Loads>::MODE == TRANSPOSED) {
          auto& gathered = get<number>(vectors[v].gathered) = {};
          if (first.staged >> number & 1)
            gathered = row_of_tile<INPUTS + number, typename TypeAt<number, Loads>::T>(row, slot);
        }
      });
      vectors[v].finish(apply);
    }
  }
};
