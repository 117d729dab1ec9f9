// The epilogue of the kernels whose accumulators are not in fragments. It works on a few neighbours in one row.
#pragma once
#include "device/vector.cuh"
#include "kernels/gemm/epilogue.cuh"

// Returns the sum, added in pairs, which rounds less than adding in turn. It overwrites the terms.
template <class T, int COUNT> DEV T pairwise_sum(T (&terms)[COUNT]) {
#pragma unroll
  for (int distance = 1; distance < COUNT; distance *= 2)
#pragma unroll
    for (int i = 0; i + distance < COUNT; i += 2 * distance) terms[i] = op::add(terms[i], terms[i + distance]);
  return terms[0];
}

// WIDTH divides the number of columns, and the width of a head. CONTIGUOUS has a bit for each operand that one aligned
// instruction can access.
template <class Body_, int WIDTH_, u32 CONTIGUOUS> struct EpilogueVector {
  using Body = Body_;
  using Params = EpilogueOperands<Body>;
  using Accumulator = Compute<typename Body::Accumulator>;
  static constexpr int WIDTH = WIDTH_, INPUTS = Body::Inputs::COUNT;

  EpiloguePoint<Body> points[WIDTH];

  template <int OPERAND> static DEV i64 stride(const Params& p) {
    return CONTIGUOUS >> OPERAND & 1 ? 1 : p.all[OPERAND].strides[3];
  }

  DEV void load(const Params& p, const i64 (&where)[4]) {
    static_for<INPUTS>([&](auto input) {
      using T = TypeAt<input, typename Body::Inputs>;
      const T* source = p.template row_address<T>(input, where[0], where[1], where[2]) +
                        p.column_offset(input, where[3], stride<input>(p));
      if constexpr (CONTIGUOUS >> input & 1) {
        const auto whole = *reinterpret_cast<const Packed<T, WIDTH>*>(source);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) get<input>(points[i].inputs) = whole.widened(i);
      } else {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) get<input>(points[i].inputs) = widen(source[i * stride<input>(p)]);
      }
    });
  }

  // Runs the Body. accumulator_at(product, i) returns the accumulator of point i.
  template <class AccumulatorAt> DEV void compute(AccumulatorAt accumulator_at) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      if constexpr (Body::PRODUCTS == 2) Body::apply(points[i], accumulator_at(0, i), accumulator_at(1, i));
      else Body::apply(points[i], accumulator_at(0, i));
    }
  }

  // Each split of K has its own copy of the outputs, along the outer batch axis.
  DEV void store(const Params& p, const i64 (&where)[4], i64 output_outer) {
    static_for<Body::Outputs::COUNT>([&](auto output) {
      using T = TypeAt<output, typename Body::Outputs>;
      constexpr int OPERAND = INPUTS + output;
      T* row = p.template row_address<T>(OPERAND, output_outer, where[1], where[2]);
      if constexpr (Body::SCATTERED >> output & 1)
        if (!p.move_to_slot(row, OPERAND, points[0].slots[output])) return;
      T* target = row + p.column_offset(OPERAND, where[3], stride<OPERAND>(p));
      const auto result = [&](int i) { return get<OPERAND - INPUTS>(points[i].outputs); };
      if constexpr (CONTIGUOUS >> OPERAND & 1) {
        store_whole(target, Packed<T, WIDTH>::narrowed(result));
      } else {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) target[i * stride<OPERAND>(p)] = narrow<T>(result(i));
      }
    });
  }
};
