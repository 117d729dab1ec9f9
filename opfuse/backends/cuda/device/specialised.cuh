// Builds a kernel for one set of sizes and strides. Where threads compute an address for each element, that is most of
// their work. With constants, strides of 0 and 1 vanish, offsets become immediates, and many checks of bounds fold away.
#pragma once
#include "device/core.cuh"

// GIVEN + i stands for word i of the parameters as the launch gives it, such as an address.
constexpr i64 GIVEN = 1ll << 63;

// WORDS are the Kernel's parameters, 8 bytes at a time. The Kernel gets a local copy, which the compiler resolves as long
// as no index into it is computed at run time.
template <class Kernel, i64... WORDS> struct Specialised : Kernel {
  using Params = typename Kernel::Params;
  static_assert(sizeof(Params) == 8 * sizeof...(WORDS));

  template <i64 WORD> static DEV void set(Params& p, const Params& given, int i) {
    if constexpr (WORD < GIVEN + i64(sizeof...(WORDS)))
      memcpy(reinterpret_cast<void**>(&p) + i, reinterpret_cast<void* const*>(&given) + (WORD - GIVEN), 8);
    else reinterpret_cast<i64*>(&p)[i] = WORD;
  }

  static DEV void run(const Params& given) {
    Params p;
    int i = 0;
    (set<WORDS>(p, given, i++), ...);
    Kernel::run(p);
  }
};
