// Hopper's asynchronous features: mbarriers, producer-consumer pipelines, clusters and TMA copies.
#pragma once
#include "device/shared_tiles.cuh"

constexpr int WARPGROUP = 128;

// Returns this thread's warpgroup. The shuffle marks it as warp-uniform, which keeps descriptors in uniform registers.
DEV int warpgroup_index() { return shuffle(int(threadIdx.x / WARPGROUP), 0); }

// Returns true in one lane of a converged warp. The compiler then knows that the lane is alone, and issues its TMA
// copies straight from uniform registers; after a test of threadIdx, it wraps each in a loop over the active lanes.
DEV bool elect_one() {
  u32 is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(is_elected));
  return is_elected;
}

template <int COUNT> DEV void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEV void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int CLUSTER> DEV void sync_cluster() {
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else __syncthreads();
}

// Waits for the cluster's threads that have not exited, and orders no memory accesses, so it need not wait for stores.
DEV void sync_cluster_execution() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// As sync_cluster(), but orders only accesses to shared memory. From CUDA 12.8 on, that needs no GPU-wide fence.
DEV void sync_cluster_shared_memory() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  sync_cluster_execution();
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  sync_cluster<2>();
#endif
}

DEV int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Returns where a shared-memory address of another block of the cluster appears to this one.
DEV u32 address_in_block(u32 address, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

// Reads 16 bytes at such an address.
template <class T> DEV void read_four_in_cluster(T* values, u32 address) {
  u32 words[4];
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = from_bits<T>(words[i]);
}

// Writes 16 bytes at such an address, and counts them on an mbarrier of that block.
template <class T> DEV void send_four(u32 address, const T* values, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(address), "r"(bits_of(values[0])), "r"(bits_of(values[1])), "r"(bits_of(values[2])),
                 "r"(bits_of(values[3])), "r"(barrier)
               : "memory");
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
  DEV void invalidate() { asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(address()) : "memory"); }
  // Arrives once this thread's cp.async copies so far have landed.
  DEV void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  static DEV void publish_inits() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
  DEV void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // Arrives on a barrier in any block of the cluster.
  static DEV void arrive_in_cluster(u32 address) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Arrives, and makes the phase also wait until TMA has delivered that many bytes.
  DEV void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Writes two values to the same shared-memory address in a block of the cluster, and counts their bytes on that
  // block's copy of this barrier.
  DEV void send(int block, f32* own, f32 first, f32 second) const {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                     address_in_block(shared_address(own), block)),
                 "f"(first), "f"(second), "r"(address_in_block(address(), block))
                 : "memory");
  }

  DEV bool has_passed(u32 parity) {
    u32 passed;
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(passed)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return passed;
  }

  // As has_passed(), which may wait for a while before it gives up, but returns at once.
  DEV bool test(u32 parity) {
    u32 passed;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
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

// A circular buffer of stages. One producer fills them in order, and every consumer warp releases each.
// One lane arrives per warp, or all with EVERY_LANE, which racecheck needs if the stages see ordinary loads and stores.
template <int STAGES, bool EVERY_LANE = false> struct Pipeline {
  static constexpr int LANES = EVERY_LANE ? 32 : 1;
  using State = PipelineState<STAGES>;
  Barrier full[STAGES], empty[STAGES];

  DEV void init(int consumer_warps) {
    for (int stage = 0; stage < STAGES; ++stage) {
      full[stage].init(LANES);
      empty[stage].init(consumer_warps * LANES);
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
    if (int(threadIdx.x % 32) < LANES) empty[stage].arrive();
  }
};

// Closes a group of TMA stores, which may be empty, for wait_for_store_reads() to count.
DEV void commit_stores() { asm volatile("cp.async.bulk.commit_group;"); }

// Prefetches consecutive bytes into L2. The address and the size are multiples of 16.
DEV void bulk_prefetch(const void* source, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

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

  // Loads with an evict-first L2 policy, for data that no other block reads. L2 merges requests from neighbouring
  // multiprocessors for the same line, but not those with a policy.
  DEV void stream(u32 target, Barrier& done, int4 at) const {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(target),
        "l"(this), "r"(done.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(policy)
        : "memory");
  }

  // Loads the box to the same address, and signals the same barrier, in each block of the cluster whose bit is set.
  DEV void multicast(u32 target, Barrier& done, int4 at, u32 blocks) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(target),
        "l"(this), "r"(done.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(u16(blocks))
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
    commit_stores();
  }
};

// Waits until all but the last PENDING of the warp's TMA stores have finished reading shared memory.
template <int PENDING> DEV void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
  __syncwarp();
}
