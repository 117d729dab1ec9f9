// The gather of a grouped product's rows.
#pragma once
#include "kernels/gemm/tile.cuh"

struct RowPicks {
#include "kernels/gemm/quantised/products.py:RowPicks"

  // Turns a row of the product into one of the stored A. If it picks none, this gives row 0, and returns false.
  // Index is the type of the list of rows, or void if they are in order.
  template <class Index> DEV bool locate(int& row) const {
    if constexpr (!is_same<Index, void>) {
      const i64 index = *rows.address<Index>({row});
      const bool exists = u64(index) < u64(indices);
      row = exists ? u32(index) / repeats : 0;
      return exists;
    } else {
      return true;
    }
  }
};
