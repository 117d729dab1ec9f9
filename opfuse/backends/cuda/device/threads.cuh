// Communication between threads: within a warp, between blocks, and from one kernel to the next.
#pragma once
#include "device/core.cuh"

constexpr u32 ALL_LANES = 0xffffffff;

// Returns threadIdx.x behind an optimisation barrier. Use it after a main loop, so that values derived from it
// are recomputed there, and hold no registers during the loop.
DEV u32 thread_index_anew() {
  u32 index = threadIdx.x;
  forget(index);
  return index;
}

template <class T> DEV T shuffle(T x, int lane) { return T(__shfl_sync(ALL_LANES, +x, lane)); }
template <class T> DEV T shuffle_up(T x, int distance) { return T(__shfl_up_sync(ALL_LANES, +x, distance)); }
template <class T> DEV T shuffle_xor(T x, int mask) { return T(__shfl_xor_sync(ALL_LANES, +x, mask)); }

template <class T> DEV T warp_sum(T x) {
#pragma unroll
  for (int mask = 16; mask; mask /= 2) x += shuffle_xor(x, mask);
  return x;
}

// Returns the inclusive prefix sum over the warp.
template <class T> DEV T warp_prefix_sum(T x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    if (const T earlier = shuffle_up(x, distance); threadIdx.x % 32 >= distance) x += earlier;
  return x;
}

// Counts an arrival, and returns whether it is the last of `expected`. The last one sees all that the others wrote
// before they arrived, and resets the counter to zero.
DEV bool count_arrival(u32* counter, u32 expected) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(expected - 1) : "memory");
  return before == expected - 1;
}

DEV void store_relaxed(u32* word, u32 value) {
  asm volatile("st.relaxed.gpu.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}
DEV u32 load_relaxed(const u32* word) {
  u32 value;
  asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}
DEV void store_relaxed(u64* word, u64 value) {
  asm volatile("st.relaxed.gpu.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}
DEV u64 load_relaxed(const u64* word) {
  u64 value;
  asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
DEV void store_relaxed(u64* words, u64 first, u64 second) {
  asm volatile("st.relaxed.gpu.v2.u64 [%0], {%1, %2};" ::"l"(words), "l"(first), "l"(second) : "memory");
}
DEV void load_relaxed(const u64* words, u64& first, u64& second) {
  asm volatile("ld.relaxed.gpu.v2.u64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(words) : "memory");
}

DEV void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Reads each line of a kernel's parameters into the constant cache, whose misses would otherwise come one after another.
// The compiler does not know that blockIdx.y is 0, and so keeps the reads. Every thread must call this: after a trap in
// divergent code, ptxas gives up the uniform registers.
template <class Params> DEV void prefetch_params(const Params& p) {
  u32 all = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Params) / 4; i += 16) all |= reinterpret_cast<const u32*>(&p)[i];
  if (all & blockIdx.y) __trap();
}

// On Hopper, programmatic dependent launch starts a kernel before the previous one has finished. This waits for
// that one, so before calling it a kernel must not write global memory, nor read any that `Plan.is_settled` rejects.
DEV void wait_for_previous_kernel() {
  if constexpr (IS_HOPPER) asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

// Lets the next kernel start even before the previous one has finished. The first launch of a call must not do so.
DEV void let_next_kernel_start() {
  if constexpr (IS_HOPPER) asm volatile("griddepcontrol.launch_dependents;");
}
