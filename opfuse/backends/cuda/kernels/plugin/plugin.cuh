// The tensors that a plug-in's kernel receives, and the entry point that calls it. docs/extending.md describes them.
#pragma once
#include "device/point.cuh"

namespace plugin {

// Every operand has BATCH_AXES leading axes of the same sizes. A tensor whose schema begins with `...` takes one
// index for them all, and then AXES more. Any other tensor is broadcast along them, and takes only the AXES.
template <int BATCH_AXES, bool IS_BATCHED, int AXES> struct Coordinates {
  i64 along[BATCH_AXES + AXES] = {};

  template <class... Index> DEV Coordinates(const i64* sizes, Index... indices) {
    static_assert(sizeof...(indices) == IS_BATCHED + AXES, "expected an index for each size, and one for the batch");
    const i64 given[] = {i64(indices)..., 0};
    if constexpr (IS_BATCHED) unravel<0, BATCH_AXES>(given[0], sizes, along);
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) along[BATCH_AXES + axis] = given[IS_BATCHED + axis];
  }
};

template <class T, class Where, int RANK> struct Tensor {
  using Element = T;
  const Operand<RANK>& operand;

  template <class... Index> DEV T* address(Index... indices) const {
    return operand.template address<T>(Where(operand.sizes, indices...).along);
  }
  template <class... Index> DEV Compute<T> operator()(Index... indices) const { return widen(*address(indices...)); }
};

// A result of an op that takes no epilogue. The kernel may read it back.
template <class T, class Where, int RANK> struct Result : Tensor<T, Where, RANK> {
  template <class... Index> DEV void store(Compute<T> value, Index... indices) const {
    *this->address(indices...) = narrow<T>(value);
  }
};

// A result whose elements go through an epilogue, `Body`, for which this supplies the point.
template <class T, class Where, int RANK, class Body> struct FusedResult {
  const Operand<RANK>* operands;  // the epilogue's inputs, and then its outputs

  struct Point {
    const Operand<RANK>* operands;
    Where where;

    template <int I> DEV auto read() {
      return widen(*operands[I].template address<TypeAt<I, typename Body::Inputs>>(where.along));
    }
    template <int I> DEV void write(Compute<TypeAt<I, typename Body::Outputs>> value) {
      using Out = TypeAt<I, typename Body::Outputs>;
      *operands[Body::Inputs::COUNT + I].template address<Out>(where.along) = narrow<Out>(value);
    }
  };

  template <class... Index> DEV void store(Compute<T> value, Index... indices) const {
    if constexpr (Body::Outputs::COUNT > 0) {
      Point at{operands, Where(operands->sizes, indices...)};
      Body::apply(at, value);
    }
  }
};

// Calls the function `kernel` that the plug-in defines beside Args.
template <class Args, int BLOCK_THREADS, int RANK, int OPERANDS, int SIZES> struct Entry {
  static constexpr int THREADS = BLOCK_THREADS, BLOCKS_PER_SM = 1;

  struct Params {
#include "kernels/plugin/family.py:PluginParams"
  };

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    kernel(Args::of(p.operands, p.sizes));
  }
};

}  // namespace plugin
