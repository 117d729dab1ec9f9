// How the threads of a block, or of a cluster, share rows, and how they combine their states in a fixed order.
#pragma once
#include "device/hopper.cuh"

// A state as 32-bit words, for the instructions that move one word.
template <class State> struct Words {
  static constexpr int COUNT = (sizeof(State) + 3) / 4;
  u32 at[COUNT];

  Words() = default;
  DEV Words(const State& state) : at{} { memcpy(at, &state, sizeof(State)); }
  DEV operator State() const {
    State state;
    memcpy(&state, at, sizeof(State));
    return state;
  }
};

// A butterfly all-reduce over LANES lanes that lie STRIDE apart. Each of them gets the same bits.
template <class Pass, int LANES, int STRIDE = 1, class State> DEV State combine_lanes(State state) {
#pragma unroll
  for (int mask = STRIDE; mask < LANES * STRIDE; mask *= 2) {
    Words<State> low = state, high = state;
    const bool is_high = !Pass::COMMUTES && (threadIdx.x & mask);
#pragma unroll
    for (int i = 0; i < low.COUNT; ++i) {
      const u32 own = low.at[i], other = shuffle_xor(own, mask);
      low.at[i] = is_high ? other : own, high.at[i] = is_high ? own : other;
    }
    state = Pass::combine(low, high);
  }
  return state;
}

// A block has SLOTS groups of ROW_THREADS threads. Each group takes OWN rows at once, and shares them with the same
// group of the cluster's other blocks. With COLUMNS, adjacent threads are in adjacent groups; otherwise in the same.
template <int THREADS, int ROW_THREADS, int OWN, bool COLUMNS, int CLUSTER, int PASSES> struct RowThreads {
  static constexpr int SLOTS = THREADS / ROW_THREADS, ROWS = SLOTS * OWN;
  static constexpr int LANES = COLUMNS ? greatest(32 / SLOTS, 1) : least(ROW_THREADS, 32);  // of a group, in one warp
  static constexpr int WARPS = ROW_THREADS / LANES;                                         // that a group spans

  static DEV int slot() { return COLUMNS ? threadIdx.x % SLOTS : threadIdx.x / ROW_THREADS; }
  static DEV int thread() { return COLUMNS ? threadIdx.x / SLOTS : threadIdx.x % ROW_THREADS; }

  // Every thread calls this first: no block may send to another before that one has set up its barriers.
  static DEV void start() {
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x < PASSES) arrivals(threadIdx.x).init(1);
      Barrier::publish_inits();
      asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }
  }

  // Gives each thread the states of its whole rows. Each Pass has its own shared memory, and may be reduced once.
  template <class Pass, int NUMBER> static DEV void all_reduce(typename Pass::State (&states)[OWN]) {
    using State = typename Pass::State;
#pragma unroll
    for (int i = 0; i < OWN; ++i) states[i] = combine_lanes<Pass, LANES, COLUMNS ? SLOTS : 1>(states[i]);
    if constexpr (WARPS > 1 || CLUSTER > 1) {
      static_assert(COLUMNS ? ROWS <= THREADS : OWN == 1 && ROW_THREADS >= 32);
      __shared__ State of_warps[WARPS][ROWS];
      if (thread() % LANES == 0)
#pragma unroll
        for (int i = 0; i < OWN; ++i) of_warps[thread() / LANES][i * SLOTS + slot()] = states[i];
      __syncthreads();
      State state = gather<Pass>(of_warps);
      if constexpr (CLUSTER > 1) {
        __shared__ Words<State> of_blocks[CLUSTER][ROWS];
        if constexpr (NUMBER == 0) asm volatile("barrier.cluster.wait;" ::: "memory");
        if (threadIdx.x == 0) arrivals(NUMBER).arrive_expecting(sizeof(of_blocks));
        for (int block = threadIdx.x % TEAM; block < CLUSTER; block += TEAM)
          send(&of_blocks[blockIdx.x % CLUSTER][team_row()], state, arrivals(NUMBER), block);
        arrivals(NUMBER).wait(0);
        state = gather<Pass>(of_blocks);
      }
      if constexpr (COLUMNS) {
        __shared__ State of_rows[ROWS];
        if (threadIdx.x % TEAM == 0) of_rows[team_row()] = state;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < OWN; ++i) states[i] = of_rows[i * SLOTS + slot()];
      } else {
        states[0] = state;
      }
    }
  }

 private:
  // Between warps, each of the block's rows is combined by a team of adjacent threads.
  static constexpr int TEAM = greatest(THREADS / ROWS, 1);
  static DEV int team_row() { return threadIdx.x / TEAM; }

  template <class Pass, class Stored, int PARTS> static DEV auto gather(const Stored (&parts)[PARTS][ROWS]) {
    constexpr int WIDE = least(least(PARTS, TEAM), 32);
    typename Pass::State state = parts[threadIdx.x % WIDE][team_row()];
#pragma unroll
    for (int part = WIDE; part < PARTS; part += WIDE)
      state = Pass::combine(state, parts[part + threadIdx.x % WIDE][team_row()]);
    return combine_lanes<Pass, WIDE>(state);
  }

  static DEV Barrier& arrivals(int pass) {
    __shared__ Barrier barriers[greatest(PASSES, 1)];
    return barriers[pass];
  }

  static DEV u32 in_block(u32 address, int block) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
  }

  // Writes to the same shared-memory address in a block of the cluster, and counts the bytes on its barrier.
  template <class State> static DEV void send(Words<State>* own, State state, Barrier& arrived, int block) {
    const Words<State> words = state;
    const u32 target = in_block(shared_address(own), block), barrier = in_block(arrived.address(), block);
#pragma unroll
    for (int i = 0; i < words.COUNT; ++i)
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(target + 4 * i),
          "r"(words.at[i]), "r"(barrier)
          : "memory");
  }
};
