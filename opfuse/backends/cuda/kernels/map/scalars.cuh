// Scalar accesses under a predicate. The compiler would put a branch around each, compute the address inside it, and so
// share no work among several.
#pragma once
#include "kernels/map/map.cuh"

// The register that holds a T.
template <class T> using Word = Either<sizeof(T) == 8, u64, u32>;
template <class T> DEV Compute<T> from_word(Word<T> word) { return widen(from_bits<T>(Bits<T>(word))); }

// Returns the bits of an element in global memory, or 0. It is volatile, or it would sink to its use, after earlier stores.
template <class T> DEV Word<T> load_if(bool condition, const T* source) {
  Word<T> word = 0;
#define LOAD_IF(type, reg) \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global." type " %0, [%1];}" : "+" reg(word) : "l"(source), "r"(+condition))
  if constexpr (sizeof(T) == 1) LOAD_IF("u8", "r");
  else if constexpr (sizeof(T) == 2) LOAD_IF("u16", "r");
  else if constexpr (sizeof(T) == 4) LOAD_IF("u32", "r");
  else LOAD_IF("u64", "l");
#undef LOAD_IF
  return word;
}

template <class T> DEV void store_if(bool condition, T* target, T value) {
#define STORE_IF(type, operand) \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global." type " [%0], %1;}" ::"l"(target), operand, "r"(+condition))
  if constexpr (sizeof(T) == 1) STORE_IF("u8", "r"(u32(bits_of(value))));
  else if constexpr (sizeof(T) == 2) STORE_IF("u16", "h"(bits_of(value)));
  else if constexpr (sizeof(T) == 4) STORE_IF("u32", "r"(bits_of(value)));
  else STORE_IF("u64", "l"(bits_of(value)));
#undef STORE_IF
}
