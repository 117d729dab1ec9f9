// Tiles in shared memory, and the fragments that tensor cores keep in registers.
//
// A *swizzled tile* has rows of 128 bytes and is aligned to 1024. The index of each 16-byte chunk is XORed with the row
// number modulo 8. This is the 128-byte swizzle of TMA and wgmma.
//
// A *fragment* is a warp's 16 x 16 piece of an accumulator, eight values to a thread. Value i lies in row
// lane / 4 + 8 * (i / 2 % 2) and column 2 * (lane % 4) + 8 * (i / 4) + i % 2.
#pragma once
#include "device/threads.cuh"

constexpr int SWIZZLE_BYTES = 128;

DEV u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Returns the block's dynamic shared memory as a T. A kernel that uses it must have no static shared memory.
template <class T> DEV T& dynamic_shared() {
  extern __shared__ __align__(1024) u8 raw_shared[];
  return *reinterpret_cast<T*>(raw_shared);
}

DEV u32 swizzled_offset(int row, int chunk) { return row * SWIZZLE_BYTES + (chunk ^ row % 8) * 16; }

// Returns this lane's ldmatrix or stmatrix offset for 16-bit fragment `index`, of the four across a swizzled tile.
DEV u32 fragment_offset(int first_row, int index) {
  const int lane = threadIdx.x % 32;
  return first_row * SWIZZLE_BYTES + swizzled_offset(lane % 16, 2 * index + lane / 16);
}

template <bool TRANSPOSED = false> DEV void load_fragment(u32 (&pairs)[4], u32 address) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
}

template <bool TRANSPOSED = false> DEV void store_fragment(u32 address, const u32 (&pairs)[4]) {
  if constexpr (TRANSPOSED)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
}

// Stores fragment `index` of 16 rows of a swizzled tile. Only Hopper has stmatrix, so other GPUs use plain stores.
DEV void store_fragment(u8* rows, int index, const u32 (&pairs)[4]) {
  if constexpr (IS_HOPPER) return store_fragment(shared_address(rows) + fragment_offset(0, index), pairs);
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    reinterpret_cast<u32*>(rows + swizzled_offset(lane / 4 + i % 2 * 8, 2 * index + i / 2))[lane % 4] = pairs[i];
}

// Named barriers. Use numbers 1 to 15, since __syncthreads() uses 0.
DEV void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
DEV bool any_thread(int barrier, int threads, bool holds) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(barrier), "r"(threads), "r"(int(holds))
               : "memory");
  return any;
}
DEV void signal_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
