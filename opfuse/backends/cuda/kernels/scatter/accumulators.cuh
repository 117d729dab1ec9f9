// Accumulators whose result does not depend on the order of their terms, so that atomics give the same bits on every
// run. Each destination has a peak, which takes the maximum of its terms' peaks, or a sum, or both. Both start at 0.
#pragma once
#include "device/folds.cuh"

template <class T> using Word = Either<sizeof(T) == 8, u64, u32>;

template <class T> struct IntegerSum {
  static constexpr bool HAS_PEAK = false, HAS_SUM = true;
  using Peak = u32;
  using Sum = Word<T>;
  static DEV Sum sum_of(T x, Peak, int) { return Sum(x); }
  static DEV T result(Peak, Sum sum, int) { return T(sum); }
};

// A maximum or a minimum, as the maximum of unsigned keys. NaN has the greatest key, and 0 stands for no term.
template <class T, bool IS_MIN> struct Extreme {
  static constexpr bool HAS_PEAK = true, HAS_SUM = false;
  using Peak = Word<T>;
  using Sum = u32;
  using Signed = Either<sizeof(T) == 8, i64, i32>;
  static constexpr Peak ALL = ~Peak(0), SIGN = ~(ALL >> 1), FLIP = IS_MIN ? ALL : 0;

  static DEV Peak peak_of(T x) {
    if constexpr (is_float<T>) return x != x ? ALL : bits_of(x) ^ (bits_of(x) & SIGN ? ALL : SIGN) ^ FLIP;
    else return Peak(Signed(x)) ^ SIGN ^ FLIP;
  }

  static DEV T result(Peak peak, Sum, int) {
    if (peak == 0) return Either<IS_MIN, fold::Min, fold::Max>::template identity<T>();
    peak ^= FLIP;
    if constexpr (is_float<T>) return from_bits<T>(peak ^ (peak & SIGN ? SIGN : ALL));
    else return T(peak ^ SIGN);
  }
};

// A sum of f32 in fixed point. The peak is the greatest exponent among a destination's terms. Once it is known, each
// term is scaled to at most `bits` bits and added as an integer. The host leaves room for the carries of all terms.
struct FixedPointSum {
  static constexpr bool HAS_PEAK = true, HAS_SUM = true;
  using Peak = u32;
  using Sum = u64;
  static constexpr Peak BIAS = 126, INFINITE = 255, NOT_A_NUMBER = 256;

  // Returns x * 2^exponent. The power may be out of f32's range, so it takes two steps.
  static DEV f32 scaled(f32 x, int exponent) {
    const int half = exponent >> 1;
    return __fmul_rn(x * from_bits<f32>(half + 127 << 23), from_bits<f32>(exponent - half + 127 << 23));
  }

  static DEV Peak peak_of(f32 x) { return x != x ? NOT_A_NUMBER : greatest(bits_of(x) >> 23 & 0xff, 1u); }

  // If there is an infinity, the two halves of the sum count those of each sign instead.
  static DEV Sum sum_of(f32 x, Peak peak, int bits) {
    const f32 count = x == infinity() ? 1.f : x == -infinity() ? 0x1p32f : 0.f;
    return __float2ll_rn(peak < INFINITE ? scaled(x, bits - int(peak - BIAS)) : count);
  }

  static DEV f32 result(Peak peak, Sum sum, int bits) {
    if (peak < INFINITE) return peak ? scaled(f32(i64(sum)), int(peak - BIAS) - bits) : -0.f;
    if (peak == NOT_A_NUMBER) return infinity() * 0.f;
    return (u32(sum) ? infinity() : 0.f) - (sum >> 32 ? infinity() : 0.f);
  }

  // The same in fewer instructions, if the peak is ordinary: neither tiny, nor infinite, nor NaN.
  static DEV bool is_ordinary(Peak peak) { return peak == 0 || peak - 64 < INFINITE - 64; }
  static DEV f32 ordinary_result(Peak peak, Sum sum, int bits) {
    return __fmul_rn(f32(i64(sum)), peak ? from_bits<f32>(peak + 1 - bits << 23) : -1.f);
  }
};

template <class Fold, class T>
using AccumulatorFor = Either<is_same<Fold, fold::Sum>, Either<is_float<T>, FixedPointSum, IntegerSum<T>>,
                              Extreme<T, is_same<Fold, fold::Min>>>;

// Shared memory has no 64-bit atomic addition, only a loop of compare-and-swap. This adds each half, with the carry.
DEV void add_in_shared(u32& sum, u32 term) { atomicAdd(&sum, term); }
DEV void add_in_shared(u64& sum, u64 term) {
  u32* halves = reinterpret_cast<u32*>(&sum);
  const u32 low = u32(term), high = u32(term >> 32) + (atomicAdd(halves, low) > ~low);
  if (high) atomicAdd(halves + 1, high);
}

constexpr u32 NO_CELL = ~0u;

template <class C, int COUNT> struct UpdateBatch {
  u32 cells[COUNT];  // or NO_CELL
  C terms[COUNT];
};

// The accumulators of up to CELLS destinations, in shared memory. All of a block's THREADS call each function.
template <class Fold, class T, int CELLS, int THREADS> struct alignas(16) Accumulators {
  using A = AccumulatorFor<Fold, Compute<T>>;
  typename A::Sum sums[A::HAS_SUM ? CELLS : 4];
  typename A::Peak peaks[A::HAS_PEAK ? CELLS : 4];

  template <class Word> static DEV void clear(Word* words, u32 count) {
    using Zeros = Vector<Word, 16 / sizeof(Word)>;
    for (u32 i = threadIdx.x; i * sizeof(Zeros) < count * sizeof(Word); i += THREADS)
      reinterpret_cast<Zeros*>(words)[i] = {};
  }

  DEV void clear(u32 count) {
    if constexpr (A::HAS_SUM) clear(sums, count);
    if constexpr (A::HAS_PEAK) clear(peaks, count);
    __syncthreads();
  }

  DEV typename A::Peak peak(u32 cell) const { return A::HAS_PEAK ? peaks[cell] : 0; }
  DEV Compute<T> result(u32 cell, int bits) const {
    if constexpr (is_same<A, FixedPointSum>)
      if (__builtin_expect(A::is_ordinary(peaks[cell]), true)) return A::ordinary_result(peaks[cell], sums[cell], bits);
    return A::result(peak(cell), A::HAS_SUM ? sums[cell] : 0, bits);
  }

  // Takes in all the `updates`, whose next(batch) fills a batch of this thread's, or returns false if none is left.
  // A sum of floats needs each twice, but the last batch is then still in registers.
  template <int COUNT, class Updates> DEV void accumulate(int bits, const Updates& updates) {
    UpdateBatch<Compute<T>, COUNT> batch;
    int batches = 0;
    if constexpr (A::HAS_PEAK) {
      for (Updates left = updates; left.next(batch); ++batches) raise(batch);
      __syncthreads();
    }
    if constexpr (A::HAS_SUM) {
      Updates left = updates;
      for (bool is_held = batches > 0; is_held || ((!A::HAS_PEAK || --batches > 0) && left.next(batch));
           is_held = false)
        add(batch, bits);
      __syncthreads();
    }
  }

  template <int COUNT> DEV void raise(const UpdateBatch<Compute<T>, COUNT>& batch) {
    typename A::Peak known[COUNT];  // atomics on one address are serialised, so a term that changes nothing is left out
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      known[i] = batch.cells[i] == NO_CELL ? ~typename A::Peak(0)
                                           : *static_cast<volatile typename A::Peak*>(&peaks[batch.cells[i]]);
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (const auto peak = A::peak_of(batch.terms[i]); peak > known[i]) atomicMax(&peaks[batch.cells[i]], peak);
  }

  template <int COUNT> DEV void add(const UpdateBatch<Compute<T>, COUNT>& batch, int bits) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (const u32 cell = batch.cells[i]; cell != NO_CELL)
        add_in_shared(sums[cell], A::sum_of(batch.terms[i], peak(cell), bits));
  }

  // Combines the first `count` cells with x, if there is one, and stores them. locate(cell, source, target) returns
  // whether the cell has a destination, and gives its addresses. The threads start `skipped` places before cell 0.
  template <int UNROLL, class Out, class Locate>
  DEV void store(u32 count, int skipped, int bits, bool has_x, Locate locate) const {
#pragma unroll 1
    for (int first = int(threadIdx.x) - skipped; first < int(count); first += UNROLL * THREADS) {
      const T* source;
      Out* targets[UNROLL];
      T old[UNROLL] = {};
      bool exists[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        exists[i] = (u32(first + i * THREADS) < count) & locate(first + i * THREADS, source, targets[i]);
        if (exists[i] && has_x) old[i] = *source;
      }
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        if (!exists[i]) continue;
        const Compute<T> total = result(first + i * THREADS, bits);
        *targets[i] = narrow<Out>(has_x ? Fold::combine(widen(old[i]), total) : total);
      }
    }
  }
};
