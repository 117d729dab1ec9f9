// Hopper's asynchronous features: mbarriers, producer-consumer pipelines, clusters and TMA copies.
#pragma once
#include "device/shared_tiles.cuh"

constexpr int WARPGROUP = 128;

// Returns this thread's warpgroup. The shuffle marks it as warp-uniform, which keeps descriptors in uniform registers.
DEV int warpgroup_index() { return shuffle(int(threadIdx.x / WARPGROUP), 0); }

template <int COUNT> DEV void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEV void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int CLUSTER> DEV void sync_cluster() {
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else __syncthreads();
}

// Reads the same shared-memory address in another block of the cluster (distributed shared memory).
DEV u64 read_from_block(const u64* own, int block) {
  u64 value;
  asm volatile("{.reg .u32 a; mapa.shared::cluster.u32 a, %1, %2; ld.shared::cluster.u64 %0, [a];}"
               : "=l"(value)
               : "r"(shared_address(own)), "r"(block)
               : "memory");
  return value;
}

// Makes ordinary writes to shared memory visible to the async proxy, through which TMA and wgmma read.
DEV void fence_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Barrier {
  u64 state;

  DEV u32 address() const { return shared_address(this); }
  DEV void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  static DEV void publish_inits() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
  DEV void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // Arrives on the same barrier of another block of the cluster.
  DEV void arrive_at(int block) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address()), "r"(block));
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote) : "memory");
  }

  // Arrives, and makes the phase also wait until TMA has delivered that many bytes.
  DEV void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  DEV bool has_passed(u32 parity) {
    u32 passed;
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(passed)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return passed;
  }

  DEV void wait(u32 parity) {
#ifdef OPFUSE_BOUNDED_WAITS  // for debugging: a missing arrival traps after about a second
    for (const i64 start = clock64(); !has_passed(parity);)
      if (clock64() - start > 1ll << 31) __trap();
#else
    while (!has_passed(parity)) {
    }
#endif
  }
};

// A stage index and its phase parity. The producer and each consumer keep their own.
template <int STAGES> struct PipelineState {
  u32 stage = 0, parity = 0;

  DEV void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// A circular buffer of stages. One producer fills them in order, and every consumer warp of the cluster releases each.
// One lane arrives per warp, or all with EVERY_LANE, which racecheck needs if the stages see ordinary loads and stores.
template <int STAGES, int CLUSTER = 1, bool EVERY_LANE = false> struct Pipeline {
  static constexpr int LANES = EVERY_LANE ? 32 : 1;
  using State = PipelineState<STAGES>;
  Barrier full[STAGES], empty[STAGES];

  DEV void init(int consumer_warps) {
    for (int stage = 0; stage < STAGES; ++stage) {
      full[stage].init(LANES);
      empty[stage].init(consumer_warps * CLUSTER * LANES);
    }
  }

  DEV void wait_until_empty(State at) { empty[at.stage].wait(at.parity ^ 1); }
  DEV void wait_until_full(State at) { full[at.stage].wait(at.parity); }

  // Waits until the stage is empty, and returns the barrier that its `bytes` of TMA loads must signal.
  DEV Barrier& acquire(State at, u32 bytes) {
    wait_until_empty(at);
    full[at.stage].arrive_expecting(bytes);
    return full[at.stage];
  }

  DEV void release(u32 stage) {
    const int lane = threadIdx.x % 32;
    if constexpr (CLUSTER > 1) {
      if (lane < CLUSTER) empty[stage].arrive_at(lane);
    } else if (lane < LANES) {
      empty[stage].arrive();
    }
  }
};

// A TMA descriptor: a tensor of rank 4, and the box that one copy moves. Coordinates start with the innermost axis. Out
// of bounds, loads read zeros, though slowly, and stores are dropped.
struct alignas(64) TensorMap {
  u64 opaque[16];

  DEV void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  DEV void load(u32 target, Barrier& done, int4 at) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(target),
        "l"(this), "r"(done.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
        : "memory");
  }

  // Loads with an evict-first L2 policy, for data that will not be read again soon.
  DEV void stream(u32 target, Barrier& done, int4 at) const {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(target),
        "l"(this), "r"(done.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(policy)
        : "memory");
  }

  // Multicasts the box to the same address, and signals the same barrier, in every block of the cluster.
  template <int CLUSTER> DEV void load_for_cluster(u32 target, Barrier& done, int4 at) const {
    if constexpr (CLUSTER == 1) load(target, done, at);
    else
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(target),
          "l"(this), "r"(done.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(u16((1 << CLUSTER) - 1))
          : "memory");
  }

  DEV void prefetch_to_l2(int4 at) const {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(this), "r"(at.x), "r"(at.y),
                 "r"(at.z), "r"(at.w)
                 : "memory");
  }

  DEV void store(u32 source, int4 at) const {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(this),
                 "r"(source), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;");
  }
};

// Waits until all but the last PENDING of the warp's TMA stores have finished reading shared memory.
template <int PENDING> DEV void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
  __syncwarp();
}
