// Lets each block of a small scatter read all the indices and find its own few, with no launch to group them.
#pragma once
#include "device/core.cuh"

// A line of indices. Its stride is in bytes, and is not negative.
template <class Index> struct IndexLine {
  const u8* first;
  u32 stride, length;

  // Past the end it reads the last again. Loads with no predicate can all be in flight at once.
  DEV u64 operator[](u32 number) const {
    return i64(*reinterpret_cast<const Index*>(first + u64(least(number, length - 1)) * stride));
  }
};

// Each thread has a bit for each of COUNT indices, which is set if the index is the block's.
template <int THREADS, int COUNT> struct Marks {
  using Word = Either<(COUNT > 32), u64, u32>;
  Word bits = 0;

  template <class Index, class IsOwn> DEV void find(const IndexLine<Index>& indices, IsOwn is_own) {
    constexpr int UNROLL = COUNT <= 16 ? COUNT : COUNT % 16 ? 12 : 16;
    static_assert(COUNT % UNROLL == 0);
#pragma unroll 1
    for (u32 done = 0; done < COUNT; done += UNROLL) {
      u64 rows[UNROLL];
      u32 found = 0;
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) rows[i] = indices[(done + i) * THREADS + threadIdx.x];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (is_own(rows[i])) found |= 1u << i;
      bits |= Word(found) << done;
    }
    const u32 existing = (indices.length + THREADS - 1 - threadIdx.x) / THREADS;
    if (existing < COUNT) bits &= (Word(1) << existing) - 1;
  }

  // Clears the first mark, and returns the number of its index; or 0, if there is none.
  DEV u32 take() {
    const u32 number = bits ? ((COUNT > 32 ? __ffsll(bits) : __ffs(bits)) - 1) * THREADS + threadIdx.x : 0;
    return bits &= bits - 1, number;
  }

  // Calls visit(number) for each marked index, in order.
  template <class Visit> DEV void for_each(Visit visit) const {
#pragma unroll 1
    for (Marks left = *this; left.bits;) visit(left.take());
  }
};
