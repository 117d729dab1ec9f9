// A small scatter is a chain of dependent loads. Its blocks share out the operands and prefetch them into L2, so that
// only the first load waits for DRAM. A prefetch reads no value, so it may come before wait_for_previous_kernel.
#pragma once
#include "device/threads.cuh"

struct PrefetchedBytes {
#include "kernels/scatter/prefetch.py:PrefetchedBytes"
};

struct Prefetch {
#include "kernels/scatter/prefetch.py:Prefetch"

  DEV void start() const {
    if constexpr (IS_HOPPER) {
      if (threadIdx.x != blockDim.x - 1 || blockIdx.x >= u32(blocks)) return;
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        const u32 start = blockIdx.x * u32(spans[i].share),
                  size = least(u32(spans[i].share), u32(spans[i].bytes) - start);
        if (start < u32(spans[i].bytes))
          asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(spans[i].data + start), "r"(size));
      }
    }
  }
};
