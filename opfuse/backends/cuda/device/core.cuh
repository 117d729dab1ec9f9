// Element types, compile-time type lists and the kernel entry point. No device code needs a CUDA header.
#pragma once

#define DEV __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i1 = bool;
using i8 = signed char;
using ui8 = unsigned char;
using i16 = short;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct f8E4M3FN {
  u8 bits;
};
struct f8E5M2 {
  u8 bits;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool IS_HOPPER = true;
#else
constexpr bool IS_HOPPER = false;
#endif

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <class T> constexpr bool is_fp8 = is_same<T, f8E4M3FN> || is_same<T, f8E5M2>;
template <class T> constexpr bool is_storage_only = is_half<T> || is_fp8<T>;
template <class T> constexpr bool is_float = is_storage_only<T> || is_same<T, f32> || is_same<T, f64>;

template <bool FIRST, class A, class B> struct Choose {
  using Type = A;
};
template <class A, class B> struct Choose<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B> using Either = typename Choose<FIRST, A, B>::Type;

template <class T>
using Bits = Either<sizeof(T) == 1, u8, Either<sizeof(T) == 2, u16, Either<sizeof(T) == 4, u32, u64>>>;

template <class T> DEV Bits<T> bits_of(T x) {
  if constexpr (is_storage_only<T>) return x.bits;
  else if constexpr (is_same<T, f32>) return __float_as_uint(x);
  else if constexpr (is_same<T, f64>) return __double_as_longlong(x);
  else return Bits<T>(x);
}

template <class T> DEV T from_bits(Bits<T> bits) {
  if constexpr (is_storage_only<T>) return T{bits};
  else if constexpr (is_same<T, f32>) return __uint_as_float(bits);
  else if constexpr (is_same<T, f64>) return __longlong_as_double(bits);
  else return T(bits);
}

// Compute is the type for arithmetic on T, and Total the type that accumulates a long row of T.
template <class T> using Compute = Either<is_storage_only<T>, f32, T>;
template <class T> using Total = Either<is_float<T>, f64, T>;

template <class T> DEV constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> DEV constexpr T greatest(T a, T b) { return a < b ? b : a; }
template <class T> DEV constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
DEV f32 infinity() { return __int_as_float(0x7f800000); }

template <class T> DEV Compute<T> widen(T x) {
  if constexpr (is_same<T, f16>) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
  } else if constexpr (is_same<T, bf16>) {
    return __uint_as_float(u32(x.bits) << 16);
  } else if constexpr (is_same<T, f8E5M2>) {
    return widen(f16{u16(x.bits << 8)});
  } else if constexpr (is_same<T, f8E4M3FN> && IS_HOPPER) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(x.bits)));
    return widen(f16{u16(pair)});
  } else if constexpr (is_same<T, f8E4M3FN>) {
    const u32 magnitude = x.bits & 0x7f, sign = x.bits & 0x80;
    return magnitude == 0x7f ? infinity() * 0.f : widen(f16{u16(sign << 8 | magnitude << 7)}) * 256.f;
  } else {
    return x;
  }
}

// Rounds to the nearest FP8, ties to even. f8E4M3FN saturates, and f8E5M2 overflows to infinity. Both keep NaN.
template <class T> DEV T round_to_fp8(f32 x) {
  constexpr bool IS_E4M3 = is_same<T, f8E4M3FN>;
  if constexpr (IS_HOPPER) {
    u16 pair;
    if constexpr (IS_E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return T{u8(pair + (!IS_E4M3 && fabsf(x) >= 61440.f))};  // infinity is the code after the largest
  } else {
    constexpr u32 FRACTION_BITS = IS_E4M3 ? 3 : 2, BIAS = IS_E4M3 ? 7 : 15, LAST_CODE = IS_E4M3 ? 0x7e : 0x7c;
    // Adding a power of two whose last place is the FP8's own does the rounding, for subnormals too.
    const f32 magnitude = fminf(fabsf(x), 65536.f);
    const u32 exponent = greatest(bits_of(magnitude) >> 23, 128 - BIAS);
    const u32 steps = bits_of(__fadd_rn(magnitude, from_bits<f32>((exponent + 23 - FRACTION_BITS) << 23))) & 0xff;
    const u32 code = least(((exponent - (128 - BIAS)) << FRACTION_BITS) + steps, LAST_CODE);
    return T{u8(x != x ? 0x7f : code | (bits_of(x) >> 24 & 0x80))};
  }
}

template <class T> DEV T narrow(Compute<T> x) {
  T rounded;
  if constexpr (is_same<T, f16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
  else if constexpr (is_same<T, bf16>)  // converting a pair has four times the throughput of converting one
    asm("{.reg .b32 pair; cvt.rn.bf16x2.f32 pair, %1, %1; cvt.u16.u32 %0, pair;}" : "=h"(rounded.bits) : "f"(x));
  else if constexpr (is_fp8<T>) rounded = round_to_fp8<T>(x);
  else rounded = x;
  return rounded;
}

// Rounds two values to the 16-bit float T, and returns them in one register.
template <class T> DEV u32 pack(f32 low, f32 high) {
  u32 pair;
  if constexpr (is_same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T> DEV f32 unpack(u32 pair, int half) {
  if constexpr (is_same<T, bf16>) return __uint_as_float(half ? pair & 0xffff0000 : pair << 16);
  else return widen(T{u16(half ? pair >> 16 : pair)});
}

// COUNT elements, aligned so that one instruction loads or stores them all.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT) Vector {
  T at[COUNT];
};

// Stores a value to global memory with one instruction. The compiler would store a struct member by member.
template <class Whole> DEV void store_whole(void* target, const Whole& value) {
  u32 words[4] = {};
  memcpy(words, &value, sizeof(Whole));
  if constexpr (sizeof(Whole) == 16)
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3]));
  else if constexpr (sizeof(Whole) == 8)
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(target), "r"(words[0]), "r"(words[1]));
  else *static_cast<Bits<Whole>*>(target) = Bits<Whole>(words[0]);
}

template <class... Each> struct Types {
  static constexpr int COUNT = sizeof...(Each);
};

template <int I, class List> struct Pick;
template <class First, class... Rest> struct Pick<0, Types<First, Rest...>> {
  using Type = First;
};
template <int I, class First, class... Rest> struct Pick<I, Types<First, Rest...>> : Pick<I - 1, Types<Rest...>> {};
template <int I, class List> using TypeAt = typename Pick<I, List>::Type;

// A tuple with one Stored<T> for each type T of the list.
template <class List, template <class> class Stored = Compute> struct Values {};
template <class First, class... Rest, template <class> class Stored> struct Values<Types<First, Rest...>, Stored> {
  Stored<First> first;
  Values<Types<Rest...>, Stored> rest;
};

template <int I, class Tuple> DEV auto& get(Tuple& values) {
  if constexpr (I == 0) return values.first;
  else return get<I - 1>(values.rest);
}

template <int I> struct Constant {
  DEV constexpr operator int() const { return I; }
};

// Calls step(0) ... step(COUNT - 1). The argument is a compile-time constant, so it can index a type list.
template <int COUNT, int I = 0, class Step> DEV void static_for(Step step) {
  if constexpr (I < COUNT) {
    step(Constant<I>{});
    static_for<COUNT, I + 1>(step);
  }
}

// An optimisation barrier for one value. The compiler must recompute whatever derives from it afterwards,
// instead of keeping earlier results live in registers.
template <class T> DEV void forget(T& x) {
  if constexpr (sizeof(T) == 8) asm volatile("" : "+l"(x));
  else asm volatile("" : "+r"(x));
}

// Defines a kernel's entry point. PARAM_BYTES is the size that the host packed its Params to: see params.py.
#define OPFUSE_KERNEL(name, Kernel, PARAM_BYTES)                                           \
  static_assert(sizeof(Kernel::Params) == PARAM_BYTES, "the host packs other parameters"); \
  extern "C" __global__ void __launch_bounds__(Kernel::THREADS, Kernel::BLOCKS_PER_SM)     \
      name(const __grid_constant__ Kernel::Params params) {                                \
    Kernel::run(params);                                                                   \
  }
