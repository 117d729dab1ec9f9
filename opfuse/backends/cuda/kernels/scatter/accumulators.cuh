// Accumulators whose result does not depend on the order of their terms, so that atomics give the same bits on every
// run. Each destination has a peak, which takes the maximum of its terms' peaks, or a sum, or both. Both start at 0.
#pragma once
#include "device/folds.cuh"
#include "device/packed.cuh"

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

constexpr u32 NO_CELL = ~0u;

template <class C, int COUNT> struct UpdateBatch {
  u32 cells[COUNT];  // or NO_CELL
  C terms[COUNT];
};

// The accumulators of up to CELLS destinations, in shared memory. All of a block's THREADS call each function.
template <class Fold, class T, int CELLS, int THREADS> struct alignas(16) Accumulators {
  using A = AccumulatorFor<Fold, Compute<T>>;
  using Sum = typename A::Sum;
  static constexpr int HALVES = sizeof(Sum) / 4;
  u32 sums[HALVES][A::HAS_SUM ? CELLS : 4];  // shared memory has no 64-bit atomic addition
  typename A::Peak peaks[A::HAS_PEAK ? CELLS : 4];

  template <class Word> static DEV void clear(Word* words, u32 count) {
    using Zeros = Vector<Word, 16 / sizeof(Word)>;
#pragma unroll 1
    for (u32 i = threadIdx.x; i * u32(16 / sizeof(Word)) < count; i += THREADS) reinterpret_cast<Zeros*>(words)[i] = {};
  }

  DEV void clear(u32 count) {
    if constexpr (A::HAS_SUM) clear(sums[0], count);
    if constexpr (A::HAS_SUM && HALVES == 2) clear(sums[1], count);
    if constexpr (A::HAS_PEAK) clear(peaks, ceil_div(count, 4u) * 4);
    __syncthreads();
  }

  DEV typename A::Peak peak(u32 cell) const { return A::HAS_PEAK ? peaks[cell] : 0; }

  // Gives the results of COUNT cells, from a multiple of that on.
  template <int COUNT> DEV void results(u32 first, int bits, Compute<T> (&totals)[COUNT]) const {
    Packed<typename A::Peak, COUNT> own_peaks = {};
    Packed<u32, COUNT> halves[2] = {};
    if constexpr (A::HAS_PEAK) own_peaks = *reinterpret_cast<const decltype(own_peaks)*>(peaks + first);
#pragma unroll
    for (int half = 0; half < HALVES * A::HAS_SUM; ++half)
      halves[half] = *reinterpret_cast<const Packed<u32, COUNT>*>(sums[half] + first);
    const auto sum = [&](int i) { return Sum(u64(halves[1].at(i)) << 32 | halves[0].at(i)); };
    if constexpr (is_same<A, FixedPointSum>) {
      bool are_ordinary = true;
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        are_ordinary &= A::is_ordinary(own_peaks.at(i)), totals[i] = A::ordinary_result(own_peaks.at(i), sum(i), bits);
      if (__builtin_expect(are_ordinary, true)) return;
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) totals[i] = A::result(own_peaks.at(i), sum(i), bits);
  }

  DEV Compute<T> result(u32 cell, int bits) const {
    Compute<T> total[1];
    return results(cell, bits, total), total[0];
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
      if (const u32 cell = batch.cells[i]; cell != NO_CELL) {
        const Sum term = A::sum_of(batch.terms[i], peak(cell), bits);
        const u32 low = u32(term), carry = atomicAdd(&sums[0][cell], low) > ~low;
        if constexpr (HALVES == 2)
          if (const u32 high = u32(term >> 32) + carry) atomicAdd(&sums[1][cell], high);
      }
  }

  // Combines the first `count` cells with x, if there is one, and stores them. locate(cell, source, target) returns
  // whether the cell has a destination, and gives its addresses.
  template <int UNROLL, class Out, class Locate> DEV void store(u32 count, int bits, bool has_x, Locate locate) const {
#pragma unroll 1
    for (int first = threadIdx.x; first < int(count); first += UNROLL * THREADS) {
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
