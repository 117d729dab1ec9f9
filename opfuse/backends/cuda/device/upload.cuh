// Writes bytes that arrive as a kernel parameter to global memory. Unlike a copy from host memory, this takes them at
// launch, so it never waits for the device and it can be captured in a graph.
#pragma once
#include "device/threads.cuh"

template <int WORDS> struct Upload {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 1;
  static_assert(WORDS <= THREADS);

  struct Params {
    u64* target;
    u64 count;
    u64 words[WORDS];
  };

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    if (threadIdx.x < p.count) p.target[threadIdx.x] = p.words[threadIdx.x];
  }
};
