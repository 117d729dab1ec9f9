// Short runs of elements in registers, and wide loads of them at any alignment.
#pragma once
#include "device/core.cuh"

// COUNT elements in their memory format. Elements narrower than 32 bits are packed into 32-bit registers.
template <class T, int COUNT> struct alignas(least<int>(sizeof(T) * COUNT, 16)) Packed {
  static constexpr int PER_WORD = sizeof(T) < 4 && sizeof(T) * COUNT >= 4 ? 4 / sizeof(T) : 1, BITS = 32 / PER_WORD;
  Either<PER_WORD == 1, T, u32> words[COUNT / PER_WORD];

  DEV T at(int i) const {
    if constexpr (PER_WORD == 1) return words[i];
    else return from_bits<T>(Bits<T>(words[i / PER_WORD] >> i % PER_WORD * BITS));
  }

  DEV Compute<T> widened(int i) const {
    if constexpr (is_half<T> && PER_WORD == 2) return unpack<T>(words[i / 2], i % 2);
    else return widen(at(i));
  }

  template <class Element> static DEV Packed of(Element element) {
    Packed packed = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if constexpr (PER_WORD == 1) packed.words[i] = element(i);
      else packed.words[i / PER_WORD] |= u32(bits_of<T>(element(i))) << i % PER_WORD * BITS;
    }
    return packed;
  }

  template <class Value> static DEV Packed narrowed(Value value) {
    if constexpr (is_half<T> && PER_WORD == 2) {
      Packed packed;
#pragma unroll
      for (int i = 0; i < COUNT; i += 2) packed.words[i / 2] = pack<T>(value(i), value(i + 1));
      return packed;
    } else if constexpr (is_same<T, f8E4M3FN> && IS_HOPPER && PER_WORD == 4) {
      Packed packed = {};
#pragma unroll
      for (int i = 0; i < COUNT; i += 2) {
        u16 pair;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(f32(value(i + 1))), "f"(f32(value(i))));
        packed.words[i / 4] |= u32(pair) << i % 4 * 8;
      }
      return packed;
    } else {
      return of([&](int i) { return narrow<T>(value(i)); });
    }
  }
};

// Returns first[begin] ... first[end - 1] in their places among COUNT elements, with zeros in the others. Narrow
// elements are cut out of the one or two aligned vectors that hold them, unless those pass `limit`, the tensor's end.
template <int COUNT, class T> DEV Packed<T, COUNT> load_unaligned(const T* first, int begin, int end, const T* limit) {
  using Whole = Packed<T, COUNT>;
  const auto one_by_one = [&] { return Whole::of([&](int i) { return begin <= i && i < end ? first[i] : T{}; }); };
  if constexpr (Whole::PER_WORD == 1) {
    return one_by_one();
  } else {
    constexpr int WORDS = sizeof(Whole) / 4;
    Whole result = {};
    if (begin >= end) return result;
    const int shift = u32(u64(first)) / sizeof(T) % COUNT;
    const Whole* pair = reinterpret_cast<const Whole*>(first - shift);
    if (first - shift + 2 * COUNT > limit) return one_by_one();
    Whole low = {}, high = {};
    if (shift + begin < COUNT) low = pair[0];
    if (shift + end > COUNT) high = pair[1];

    u32 words[2 * WORDS];
#pragma unroll
    for (int i = 0; i < WORDS; ++i) words[i] = low.words[i], words[WORDS + i] = high.words[i];
#pragma unroll
    for (int distance = WORDS / 2; distance; distance /= 2)  // a barrel shifter: registers cannot be indexed
#pragma unroll
      for (int i = 0; i < WORDS + distance; ++i)
        words[i] = shift & distance * Whole::PER_WORD ? words[i + distance] : words[i];
#pragma unroll
    for (int i = 0; i < WORDS; ++i) result.words[i] = __funnelshift_r(words[i], words[i + 1], shift * Whole::BITS);
    if (begin == 0 && end == COUNT) return result;

    const auto lowest = [](int count) { return __funnelshift_lc(~0u, 0, greatest(count, 0) * Whole::BITS); };
#pragma unroll
    for (int i = 0; i < WORDS; ++i)
      result.words[i] &= lowest(end - i * Whole::PER_WORD) & ~lowest(begin - i * Whole::PER_WORD);
    return result;
  }
}
