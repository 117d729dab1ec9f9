// The ordering that sorting and sampling share.
#pragma once
#include "device/point.cuh"

// Maps values to unsigned radix keys, whose ascending order is the requested one. NaN is the greatest; -0 equals 0.
template <class T, bool DESCENDING> struct Order {
  using Key = Either<sizeof(T) == 8, u64, u32>;
  static constexpr int BITS = 8 * sizeof(T);
  static constexpr Key SIGN = Key(1) << (BITS - 1), ALL = SIGN | (SIGN - 1), FLIP = DESCENDING ? ALL : 0;
  static constexpr Key OFFSET = is_same<T, ui8> ? 0 : SIGN;  // the key of 0
  static constexpr int FRACTION_BITS = is_same<T, f16>    ? 10
                                       : is_same<T, bf16> ? 7
                                       : is_same<T, f32>  ? 23
                                       : is_same<T, f64>  ? 52
                                                          : 0;
  static constexpr Key INFINITE = (SIGN - 1) >> FRACTION_BITS << FRACTION_BITS;

  static DEV Key key_of(T x) {
    const Key bits = bits_of(x), magnitude = bits & ~SIGN;
    if constexpr (!is_float<T>) return bits ^ OFFSET ^ FLIP;
    return (magnitude > INFINITE ? ALL : bits > SIGN ? bits ^ ALL : bits | SIGN) ^ FLIP;
  }

  // Returns whether the key is that of the zeros or of the NaNs, whose bits `value_of` cannot recover.
  static DEV bool is_lossy(Key key) { return is_float<T> && ((key ^ FLIP) == SIGN || (key ^ FLIP) == ALL); }

  static DEV T value_of(Key key) {
    key ^= FLIP;
    return from_bits<T>(Bits<T>(is_float<T> && key < SIGN ? key ^ ALL : key ^ OFFSET));
  }

  // A key and its index in the row. The index breaks ties, so any sort of items is stable.
  struct alignas(2 * sizeof(Key)) Item {
    u32 index;
    Key key;

    static DEV Item last() { return {~0u, ~Key(0)}; }
    DEV bool operator<(const Item& other) const {
      if constexpr (sizeof(Key) == 4) return (u64(key) << 32 | index) < (u64(other.key) << 32 | other.index);
      else return key < other.key || (key == other.key && index < other.index);
    }
  };
};

// One row of a strided operand: its elements along the last axis.
template <class T> struct StridedRow {
  T* first;
  i64 step;

  template <int RANK> DEV StridedRow(const Operand<RANK>& operand, i64 number) : step(operand.strides[RANK - 1]) {
    i64 where[RANK - 1];
    unravel<0, RANK - 1>(number, operand.sizes, where);
    first = operand.template address<T>(where);
  }

  DEV T& operator[](u32 index) const { return first[index * step]; }
};
