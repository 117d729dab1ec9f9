// The GEMM kernel for sm_80 and later, which joins a scheduler, a main loop and an epilogue.
#pragma once
#include "kernels/gemm/epilogue_sm80.cuh"
#include "kernels/gemm/horizontal_fusion.cuh"
#include "kernels/gemm/mainloop_sm80.cuh"
#include "kernels/gemm/scheduler.cuh"

template <class Scheduler, class Mainloop, class Epilogue> struct AmpereGemm {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 2;

  struct Params {
#include "kernels/gemm/tensor_cores.py:KernelParams"
  };

  struct SharedStorage {
    typename Mainloop::SharedStorage mainloop;
    typename Epilogue::SharedStorage epilogue;
    typename Scheduler::SharedStorage scheduler;
  };
  static constexpr int SHARED_BYTES = sizeof(SharedStorage);

  static DEV void run(const Params& p) {
    SharedStorage& shared = dynamic_shared<SharedStorage>();
    wait_for_previous_kernel();
    if constexpr (Scheduler::READS_MEMORY) Scheduler::prepare(p.scheduler, shared.scheduler);
    for (Scheduler scheduler(p.scheduler, shared.scheduler); !scheduler.is_done(); scheduler.advance()) {
      if (!scheduler.is_first()) __syncthreads();  // until no warp reads the previous tile's stages
      const GemmWorkTile tile = scheduler.tile();
      typename Mainloop::Accumulators accumulators = {};
      Mainloop::mma(p.mainloop, shared.mainloop, tile, accumulators);
      Epilogue::store(p.epilogue, shared.epilogue, tile, accumulators);
    }
  }
};
