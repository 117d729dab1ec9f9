// Where a step of a sort finds its items, and where it leaves them.
#pragma once
#include "kernels/ranking/order.cuh"

template <class Spec, class Index_> struct WithIndex : Spec {
  using Index = Index_;
};

// `Spec` gives the element T, DESCENDING, and the element Index of the indices.
template <class Spec, int RANK> struct SortRows {
  using T = typename Spec::T;
  using Keys = Order<T, Spec::DESCENDING>;
  using Item = typename Keys::Item;
#include "kernels/ranking/rows.py:SortRows"

  // Reads one row: items if there are any, and otherwise x.
  struct Reader {
    const Item* items;
    StridedRow<T> x;

    // Reads position(0) ... position(COUNT - 1), all at once. Past `length`, it gives items that sort last.
    template <int COUNT, class Position> DEV void read(Item (&own)[COUNT], u32 length, Position position) const {
      if (items) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) own[i] = position(i) < length ? items[position(i)] : Item::last();
      } else {
        T elements[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; ++i) elements[i] = x[least(position(i), length - 1)];
#pragma unroll
        for (int i = 0; i < COUNT; ++i)
          own[i] = position(i) < length ? Item{position(i), Keys::key_of(elements[i])} : Item::last();
      }
    }
  };

  // Writes one row of the results.
  struct Writer {
    StridedRow<T> x, values;
    StridedRow<typename Spec::Index> indices;
    u32 kept;

    DEV void write(u32 position, Item item) const {
      if (position >= kept) return;
      indices[position] = item.index;
      values[position] = Keys::is_lossy(item.key) ? x[item.index] : Keys::value_of(item.key);
    }
  };

  DEV Reader reader(const Item* items, i64 row) const { return {items ? items + row * length : nullptr, {x, row}}; }
  DEV Writer writer(i64 row) const { return {{x, row}, {values, row}, {indices, row}, u32(values.sizes[RANK - 1])}; }
};
