// kernel.scan of short rows whose length does not suit vectors. A tile is a run of whole rows, so global memory is
// accessed in flat, aligned vectors. The terms are scanned in shared memory.
#pragma once
#include "kernels/scan/scan.cuh"

// STEP is 1, or -1 for a reverse scan.
template <class Body, int AXES, int RANK, class Modes, class Index, int VECTORS, int STEP, int RESIDENT>
struct ScanStaged {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = RESIDENT, WIDTH = Modes::WIDTH;
  using Points = PointVector<Body, AXES, RANK, Signed<Index>, Peeled<Modes>>;
  using Fold = typename Body::Fold;
  using T = Compute<typename Body::Sum>;

  struct Params {
#include "kernels/scan/staged.py:StagedParams"
  };

  // A row is cut into chunks, one to a thread, and a part is the chunks of a row that one warp scans.
  struct Shared {
    Vector<T, WIDTH> items[VECTORS * THREADS];
    T part_totals[THREADS / 32];
  };

  struct Tile {
    Index start;
    int rows, points;

    DEV Tile(const Params& p, u32 block) {
      const Index first = Index(block) * Index(p.tile_rows);
      rows = int(least<Index>(p.tile_rows, Index(p.rows) - first));
      start = first * Index(p.length), points = rows * int(p.length);
    }

    DEV int shift() const { return int(start % WIDTH); }

    DEV Points vector(const Params& p, int number) const {
      const int first = (number * THREADS + threadIdx.x) * WIDTH - shift();
      Points vector{&p.operands, {}, points - first};
      vector.skipped = number ? 0 : -first, vector.sizes = p.sizes;
      unravel<0, AXES>(Index(start + first), p.divisors, vector.coordinates);
      return vector;
    }
  };

  // One thread's part of one row, in the order of the scan.
  struct Chunk {
    T* first;
    int count;

    DEV Chunk(const Params& p, Shared& shared, const Tile& tile, u32 row) {
      const int length = int(p.length), done = divide(row, p.chunks) * int(p.chunk_length);
      count = row < tile.rows ? least(int(p.chunk_length), length - done) : 0;
      first = shared.items->at + tile.shift() + row * length + (STEP < 0 ? length - 1 - done : done);
    }

    DEV T total() const {
      T total = Fold::template identity<T>();
#pragma unroll 8
      for (int i = 0; i < count; ++i) total = Fold::combine(total, first[i * STEP]);
      return total;
    }

    DEV void scan(T before) const {
      constexpr int BATCH = 4;  // a load cannot pass the store before it, so several are issued together
      T total = Fold::template identity<T>(), *item = first;
      const auto advance = [&](T term) {
        const T earlier = total;
        total = Fold::combine(total, term);
        *item = Fold::combine(before, Body::EXCLUSIVE ? earlier : total), item += STEP;
      };
      int left = count;
#pragma unroll 1
      for (; left >= BATCH; left -= BATCH) {
        T terms[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) terms[i] = item[i * STEP];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) advance(terms[i]);
      }
#pragma unroll 1
      for (; left > 0; --left) advance(*item);
    }
  };

  // Copies a vector to or from shared memory. If it takes two accesses, every other four lanes do them in the opposite
  // order, which avoids bank conflicts.
  static DEV void move_items(Vector<T, WIDTH>& slot, Vector<T, WIDTH>& own, bool stores) {
    if constexpr (sizeof(slot) != 32) {
      if (stores) slot = own;
      else own = slot;
    } else {
      constexpr int HALF = WIDTH / 2;
      const int swaps = threadIdx.x / 4 % 2;
      Vector<T, HALF>*slots = reinterpret_cast<Vector<T, HALF>*>(&slot), halves[2];
      if (!stores) halves[0] = slots[swaps], halves[1] = slots[!swaps];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        if (stores) halves[i / HALF].at[i % HALF] = swaps ? own.at[i ^ HALF] : own.at[i];
        else own.at[i] = swaps ? halves[1 - i / HALF].at[i % HALF] : halves[i / HALF].at[i % HALF];
      }
      if (stores) slots[swaps] = halves[0], slots[!swaps] = halves[1];
    }
  }

  // Returns the aggregate of the row's chunks before this thread's, given that of its own.
  static DEV T chunk_prefix(const Params& p, Shared& shared, T through) {
    const u32 chunks = u32(p.chunks.size), lanes = least(chunks, 32u), lane = threadIdx.x & lanes - 1;
    for (u32 distance = 1; distance < lanes; distance *= 2)
      if (const T earlier = shuffle_up(through, distance); lane >= distance) through = Fold::combine(earlier, through);
    const T before = shuffle_up(through, 1);
    T total = Fold::template identity<T>();
    if (chunks > 32) {
      if (lane == 31) shared.part_totals[threadIdx.x / 32] = through;
      __syncthreads();
#pragma unroll 1
      for (u32 part = (threadIdx.x & -chunks) / 32; part < threadIdx.x / 32; ++part)
        total = Fold::combine(total, shared.part_totals[part]);
    }
    return lane ? Fold::combine(total, before) : total;
  }

  static DEV void run(const Params& p) {
    __shared__ Shared shared;
    const Tile tile(p, blockIdx.x);
    wait_for_previous_kernel();
    Points vectors[VECTORS];
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) (vectors[r] = tile.vector(p, r)).load();
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) {
      Vector<T, WIDTH> terms;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        auto at = vectors[r].point(i);
        terms.at[i] = Body::term(at);
      }
      move_items(shared.items[r * THREADS + threadIdx.x], terms, true);
    }
    __syncthreads();
    if (const u32 later = blockIdx.x + u32(p.prefetch_distance); p.prefetch_distance && later < gridDim.x) {
#pragma unroll
      for (int r = 0; r < VECTORS; ++r) Tile(p, later).vector(p, r).prefetch();
    }

    if (p.chunks.size > 1) {
      const Chunk chunk(p, shared, tile, threadIdx.x);
      chunk.scan(chunk_prefix(p, shared, chunk.total()));
    } else {
#pragma unroll 1
      for (u32 row = threadIdx.x; row < tile.rows; row += THREADS)
        Chunk(p, shared, tile, row).scan(Fold::template identity<T>());
    }
    __syncthreads();

    u32 block = blockIdx.x;
    forget(block);
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) {
      Vector<T, WIDTH> prefixes;
      move_items(shared.items[r * THREADS + threadIdx.x], prefixes, false);
      Points vector = Tile(p, block).vector(p, r);
      vector.load();
      vector.finish([&](auto& at) { Body::apply(at, prefixes.at[at.number]); });
    }
  }
};
