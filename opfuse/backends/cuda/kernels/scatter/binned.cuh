// kernel.scatter_reduce with more destinations than shared memory holds, in two launches and with no global atomics.
// The destinations are dealt out to bins, 32 neighbours at a time, so that any range of them is spread over many.
// BinUpdates groups each chunk of the updates by bin, and BinnedScatter accumulates each bin in a block.
#pragma once
#include "device/point.cuh"
#include "device/shared_tiles.cuh"
#include "kernels/scatter/accumulators.cuh"
#include "kernels/scatter/counting_sort.cuh"
#include "kernels/scatter/prefetch.cuh"
#include "kernels/scatter/runs.cuh"

template <class C> struct BinnedParams {
#include "kernels/scatter/binned.py:BinnedParams"
};

// Returns by how many cells a batch's are shifted, so that their vectors are aligned in `out`.
template <class T, class C> DEV u32 cells_skipped(const BinnedParams<C>& p, u32 batch) {
  return (u32(u64(p.out) / sizeof(T)) + batch * u32(p.rows) * u32(p.columns.size)) % RUN_WIDTH;
}

// A thread takes PER_THREAD updates, and counts those of EACH bins.
template <class Spec, class Index, int THREADS_, int PER_THREAD, int EACH> struct BinUpdates {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = sizeof(typename Spec::T) == 8 ? 1 : 1024 / THREADS;
  static constexpr int CHUNK = THREADS * PER_THREAD, SLOTS = CHUNK / 8;
  static constexpr u32 NONE = ~0u, GRANULE = 32;
  using T = typename Spec::T;
  using C = Compute<T>;
  using Params = BinnedParams<C>;

  struct Shared {
    u32 counts[EACH * THREADS];  // of each bin; later, its next free place
    u32 warp_counts[THREADS / 32];
    union {
      struct {
        Vector<C, 4> terms[CHUNK / 4];
        Vector<u16, 4> cells[CHUNK / 4];
      } grouped;
      struct {
        Accumulators<typename Spec::Fold, T, SLOTS, THREADS> cells;
        u32 owners[SLOTS];
      } merging;
    };
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  // A thread's updates. A key is a bin, and in its low half a cell of that bin.
  struct Updates {
    u32 keys[PER_THREAD];
    C terms[PER_THREAD];

    DEV Updates(const Params& p, u32 batch, u32 chunk) {
      const u32 columns = u32(p.columns.size), count = u32(p.updates.sizes[1]) * columns;
      u32 first = chunk * CHUNK + threadIdx.x;
      const auto locate = [&](int i, u32(&at)[3]) {
        at[0] = batch, at[1] = least(first + i * THREADS, count - 1), at[2] = divide(at[1], p.columns);
      };
      u32 at[3];
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i) {
        locate(i, at);
        const u64 row = i64(*p.indices.template address<Index, i32>(at));
        const u32 cell = u32(row) * columns + at[2] + cells_skipped<T>(p, batch);
        u32 granule = cell / GRANULE;
        const u32 bin = divide(granule, p.bins);
        const bool exists = row < u64(p.rows) && first + i * THREADS < count;
        keys[i] = exists ? bin << 16 | granule * GRANULE + cell % GRANULE : NONE;
      }
      forget(first);
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i) locate(i, at), terms[i] = widen(*p.updates.template address<T, i32>(at));
    }

    template <class Visit> DEV void for_each(Visit visit) {
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i)
        if (forget(keys[i]); keys[i] != NONE) visit(i);  // or what derives from each key would stay in registers
    }
  };

  // One block adds up a whole bin, so a frequent destination would hold it up. This merges the chunk's updates of such
  // ones. Each slot of a hash table goes to the destination that comes first in the chunk, as a frequent one likely
  // does.
  static DEV void merge_frequent(const Params& p, Shared& shared, Updates& own) {
    const auto slot = [&](int i) { return __umulhi(own.keys[i] * 0x9e3779b1u, SLOTS); };
    for (u32 i = threadIdx.x; i < SLOTS; i += THREADS) shared.merging.owners[i] = 0;
    shared.merging.cells.clear(SLOTS);
    const auto priority = [](int i) { return CHUNK - (i * THREADS + thread_index_anew()); };
    own.for_each([&](int i) {
      if (u32& owner = shared.merging.owners[slot(i)]; priority(i) > *static_cast<volatile u32*>(&owner))
        atomicMax(&owner, priority(i));
    });
    __syncthreads();
    u32 firsts = 0, merged = 0;
    own.for_each([&](int i) { firsts |= u32(shared.merging.owners[slot(i)] == priority(i)) << i; });
    __syncthreads();
    own.for_each([&](int i) {
      if (firsts >> i & 1) shared.merging.owners[slot(i)] = own.keys[i];
    });
    __syncthreads();
    own.for_each([&](int i) { merged |= u32(shared.merging.owners[slot(i)] == own.keys[i]) << i; });
    const auto one = [&](int i) { return UpdateBatch<C, 1>{{merged >> i & 1 ? slot(i) : NO_CELL}, {own.terms[i]}}; };
    using A = AccumulatorFor<typename Spec::Fold, C>;
    if constexpr (A::HAS_PEAK) own.for_each([&](int i) { shared.merging.cells.raise(one(i)); }), __syncthreads();
    if constexpr (A::HAS_SUM)
      own.for_each([&](int i) { shared.merging.cells.add(one(i), int(p.bits)); }), __syncthreads();
    own.for_each([&](int i) {
      if (firsts >> i & 1) own.terms[i] = shared.merging.cells.result(slot(i), int(p.bits));
      else if (merged >> i & 1) atomicAdd(&shared.counts[own.keys[i] >> 16], ~0u), own.keys[i] = NONE;
    });
    __syncthreads();
  }

  // Turns the counts into the bins' first places.
  static DEV void place_bins(Shared& shared) {
    const u32 first = threadIdx.x * EACH;
    u32 own = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) own += shared.counts[first + i];
    u32 place = block_prefix_sum(own, shared.warp_counts).before;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const u32 count = shared.counts[first + i];
      shared.counts[first + i] = place, place += count;
    }
    __syncthreads();
  }

  static DEV void run(const Params& p) {
    prefetch_params(p);
    p.prefetch.start();
    Shared& shared = dynamic_shared<Shared>();
    const u32 bins = u32(p.bins.size);
#pragma unroll
    for (int i = 0; i < EACH; ++i) shared.counts[i * THREADS + threadIdx.x] = 0;
    __syncthreads();
    wait_for_previous_kernel();
    Updates own(p, blockIdx.x / u32(p.chunks), blockIdx.x % u32(p.chunks));
    bool is_skewed = false;
    own.for_each([&](int i) { is_skewed |= atomicAdd(&shared.counts[own.keys[i] >> 16], 1u) >= u32(p.crowded); });
    if (__builtin_expect(__syncthreads_or(is_skewed), false)) merge_frequent(p, shared, own);
    place_bins(shared);
    own.for_each([&](int i) {
      const u32 place = atomicAdd(&shared.counts[own.keys[i] >> 16], 1u);
      shared.grouped.terms[place / 4].at[place % 4] = own.terms[i];
      shared.grouped.cells[place / 4].at[place % 4] = u16(own.keys[i]);
    });
    __syncthreads();
    // These are whole sectors, since L2 would fetch the rest of any other.
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (const u32 bin = i * THREADS + threadIdx.x; bin < u32(p.ends_stride))
        p.ends[blockIdx.x * p.ends_stride + bin] = shared.counts[bin];
    const auto store = [&](auto* target, const auto* grouped) {
      using Piece = Vector<u32, 4>;
      constexpr u32 COUNT = sizeof(Piece) / sizeof(*target);
      for (u32 i = threadIdx.x; i / 2 * 2 * COUNT < shared.counts[bins]; i += THREADS)
        store_whole(target + i64(blockIdx.x) * CHUNK + i * COUNT, reinterpret_cast<const Piece*>(grouped)[i]);
    };
    store(p.terms, shared.grouped.terms), store(p.cells, shared.grouped.cells);
  }
};

// A bin's updates from some of the chunks. A warp takes up to 32 chunks at a time, with a lane to look up each, and
// then walks their parts of the bin as one list.
template <class C, int THREADS> struct UpdatesOfBin {
  const BinnedParams<C>& p;
  u32 bin, chunk, end_chunk, together;
  u32 end = 0, offset = 0;  // where this lane's chunk ends in the list, and from there to its place in memory
  u32 done = 0, total = 0;

  DEV UpdatesOfBin(const BinnedParams<C>& p, u32 bin, u32 first_chunk, u32 chunks) : p(p), bin(bin) {
    together = least(ceil_div<u32>(chunks, THREADS / 32), 32u);
    chunk = first_chunk + threadIdx.x / 32 * together, end_chunk = first_chunk + chunks;
  }

  template <int COUNT> DEV bool next(UpdateBatch<C, COUNT>& batch) {
    const u32 lane = threadIdx.x % 32;
    for (; done >= total; chunk += THREADS / 32 * together) {
      if (chunk >= end_chunk) return false;
      const u16* ends = p.ends + (chunk + lane) * p.ends_stride + bin;
      const bool exists = lane < together && chunk + lane < end_chunk;
      const u32 start = exists && bin ? ends[-1] : 0, count = exists ? ends[0] - start : 0;
      end = warp_prefix_sum(count), offset = (chunk + lane) * u32(p.chunk) + start - (end - count);
      done = 0, total = shuffle(end, 31);
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i, done += 32) {
      u32 holder = 0;  // by a binary search of the lanes' ends
#pragma unroll
      for (u32 step = 16; step; step /= 2) holder += shuffle(end, holder + step - 1) <= done + lane ? step : 0;
      const u32 place = shuffle(offset, holder) + done + lane;
      batch.cells[i] = done + lane < total ? p.cells[place] : NO_CELL;
      batch.terms[i] = done + lane < total ? p.terms[place] : C();
    }
    return true;
  }
};

template <class Spec, int THREADS_, int CELLS, int BATCH, int HELD, bool ALIGNED> struct BinnedScatter {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1024 / THREADS;
  using T = typename Spec::T;
  using Params = BinnedParams<Compute<T>>;
  using Cells = Accumulators<typename Spec::Fold, T, CELLS, THREADS>;
  static constexpr int SHARED_BYTES = sizeof(Cells);

  static DEV void run(const Params& p) {
    prefetch_params(p);
    p.prefetch.start();
    Cells& cells = dynamic_shared<Cells>();
    u32 batch = blockIdx.x;
    const u32 bin = divide(batch, p.bins), size = u32(p.rows * p.columns.size), skipped = cells_skipped<T>(p, batch);
    const auto position = [&](u32 cell) { return (cell / 32 * u32(p.bins.size) + bin) * 32 + cell % 32; };
    CellRuns<typename Spec::Fold, T, THREADS, HELD, ALIGNED, decltype(position)> runs = {
        static_cast<const T*>(p.x) + batch * p.x_stride - skipped,
        static_cast<T*>(p.out) + i64(batch) * size - skipped,
        u32(p.bin_cells),
        skipped,
        skipped + size,
        position};
    const UpdatesOfBin<Compute<T>, THREADS> updates(p, bin, batch * u32(p.chunks), u32(p.chunks));
    constexpr bool HOLDS_X = BATCH <= 4 && sizeof(T) < 8;  // while the updates take their registers
    if (HOLDS_X && p.loads_early) runs.load();
    cells.clear(runs.cells);
    wait_for_previous_kernel();
    if (HOLDS_X && !p.loads_early) runs.load();
    runs.prefetch(HOLDS_X * HELD);
    cells.template accumulate<BATCH>(int(p.bits), updates);
    if (!HOLDS_X) runs.load();
    runs.store(cells, int(p.bits));
  }
};
