// The epilogue of mixed_input.cuh, which each consumer warpgroup runs on its own 64 lines.
#pragma once
#include "device/hopper.cuh"
#include "kernels/gemm/epilogue_vector.cuh"

// The inputs of an EpilogueVector that one instruction loads, as they are in memory. They take fewer registers so.
template <class Vector> struct FetchedInputs;
template <class Body, int WIDTH, u32 CONTIGUOUS> struct FetchedInputs<EpilogueVector<Body, WIDTH, CONTIGUOUS>> {
  template <class T> using Whole = Packed<T, WIDTH>;
  Values<typename Body::Inputs, Whole> inputs;

  DEV void fetch(const EpilogueOperands<Body>& p, const i64 (&where)[4]) {
    static_for<Body::Inputs::COUNT>([&](auto input) {
      using T = TypeAt<input, typename Body::Inputs>;
      const T* row = p.template row_address<T>(input, where[0], where[1], where[2]);
      if constexpr (CONTIGUOUS >> input & 1) get<input>(inputs) = *reinterpret_cast<const Whole<T>*>(row + where[3]);
    });
  }

  // Returns the vector with all its inputs. The compiler drops the second loads of those that were fetched.
  DEV auto completed(const EpilogueOperands<Body>& p, const i64 (&where)[4]) {
    EpilogueVector<Body, WIDTH, CONTIGUOUS> vector;
    vector.load(p, where);
    static_for<Body::Inputs::COUNT * WIDTH>([&](auto i) {
      constexpr int INPUT = i / WIDTH;
      if constexpr (CONTIGUOUS >> INPUT & 1)
        get<INPUT>(vector.points[i % WIDTH].inputs) = get<INPUT>(inputs).widened(i % WIDTH);
    });
    return vector;
  }
};

// The sums are transposed through shared memory, STEP rows at a time. A thread then has eight of one row: neighbouring
// columns, or in a dual GEMM four of each product.
template <class EpilogueVector, int ROWS> struct TransposingEpilogue {
  using Body = typename EpilogueVector::Body;
  using Params = EpilogueOperands<Body>;
  static constexpr int STEP = 16, STEPS = ROWS / STEP, PRODUCTS = Body::PRODUCTS, WIDTH = EpilogueVector::WIDTH;
  static constexpr int VECTORS = 8 / PRODUCTS / WIDTH;
  static constexpr int AHEAD = least(STEPS, Body::Inputs::COUNT > 2 || VECTORS > 1 ? 1 : 3);  // steps, for the inputs

  struct alignas(16) SharedStorage {
    f32 sums[least(STEPS, 2)][STEP][64 + 4];  // padded against bank conflicts
  };

  // A quad has two lines, which are the tensor cores' rows g and g + 8: so far apart in one B, or the same column of
  // each.
  static DEV u32 column_of(u32 quad, int line) { return PRODUCTS == 2 ? quad : quad + quad / 8 * 8 + 8 * line; }

  static DEV void prefetch(const Params& p, const GemmWorkTile& tile, int consumer) {
    const int column = tile.column + 64 / PRODUCTS * consumer;
#pragma unroll 1
    for (int row = tile.row + threadIdx.x % WARPGROUP; row < tile.row_end && column < tile.column_end; row += WARPGROUP)
      static_for<Body::Inputs::COUNT>([&](auto input) {
        const auto* start = p.template row_address<TypeAt<input, typename Body::Inputs>>(input, tile.outer, 0, row);
        if (p.all[input].strides[2] || row == tile.row) prefetch_to_l2(start + column * p.all[input].strides[3]);
      });
  }

  static DEV void store(const Params& p, const GemmWorkTile& tile, int consumer, const f32 (&sums)[ROWS / 2],
                        SharedStorage& shared) {
    const int thread = threadIdx.x % WARPGROUP, quad = thread / 4;
    const int own_row = thread / 16 * 2 + thread % 2, eighth = thread / 2 % 8;
    FetchedInputs<EpilogueVector> fetched[AHEAD][VECTORS];
    auto each_vector = [&](int step, auto action) {
#pragma unroll
      for (int i = 0; i < VECTORS; ++i) {
        const int row = tile.row + step * STEP + own_row;
        const int column = tile.column + (64 * consumer + 8 * eighth) / PRODUCTS + i * WIDTH;
        const i64 nearest[] = {tile.outer, 0, least(row, tile.row_end - 1), least(column, tile.column_end - WIDTH)};
        action(i, nearest, row < tile.row_end && column < tile.column_end);
      }
    };
    auto fetch = [&](int step) {
      each_vector(step, [&](int i, const i64(&where)[4], bool) { fetched[step % AHEAD][i].fetch(p, where); });
    };
    static_for<AHEAD>(fetch);
    sync_threads(1 + consumer, WARPGROUP);  // until the previous tile's sums have been read
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (tile.row + step * STEP >= tile.row_end) break;
      auto& transposed = shared.sums[step % 2];
#pragma unroll
      for (int i = 0; i < STEP / 2; ++i) {
        const int line = i / 2 % 2, place = PRODUCTS == 2 ? quad + quad / 4 * 4 + 4 * line : column_of(quad, line);
        transposed[i / 4 * 8 + thread % 4 * 2 + i % 2][place] = sums[step * STEP / 2 + i];
      }
      sync_threads(1 + consumer, WARPGROUP);
      const auto* own = reinterpret_cast<const Vector<f32, 4>*>(&transposed[own_row][8 * eighth]);
      const Vector<f32, 4> halves[] = {own[0], own[1]};
      each_vector(step, [&](int i, const i64(&where)[4], bool exists) {
        auto vector = fetched[step % AHEAD][i].completed(p, where);
        vector.compute(
            [&](int product, int j) { return halves[(i * WIDTH + j) / 4 + product].at[(i * WIDTH + j) % 4]; });
        if (exists) vector.store(p, where, tile.outer);
      });
      if (step + AHEAD < STEPS) fetch(step + AHEAD);
    }
  }
};
