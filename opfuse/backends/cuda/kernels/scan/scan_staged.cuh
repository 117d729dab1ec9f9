// kernel.scan through shared memory, for shapes whose rows do not suit vectors. The domain is seen as
// [slabs, length, columns], scanned along the length. A tile is a run of consecutive points: some whole slabs, or some
// rows of one. So global memory is accessed in flat, aligned vectors, whatever the sizes.
#pragma once
#include "kernels/scan/scan.cuh"

// If a slab has several tiles, COLUMNS is the power of two that covers its columns, and otherwise it is 0. STEP is the
// distance from one point of a scan to the next, if it is a constant.
template <class Body, int AXES, int RANK, class Modes, class Index, int VECTORS, int COLUMNS, int STEP, int RESIDENT>
struct ScanStaged {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = RESIDENT, WIDTH = Modes::WIDTH;
  using Points = PointVector<Body, AXES, RANK, Signed<Index>, Peeled<Modes>>;
  using Fold = typename Body::Fold;
  using T = Compute<typename Body::Sum>;
  using Tree = TreeLookBack<Fold, T, (COLUMNS > 1 ? THREADS : 32), greatest(COLUMNS, 1)>;

  struct Params {
#include "kernels/scan/staged.py:StagedParams"
  };

  // A line is one column of one slab, within the tile. It is cut into chunks, one to a thread, and a part is the
  // chunks of a line that one warp scans.
  struct Shared {
    Vector<T, WIDTH> items[VECTORS * THREADS];
    T chunk_totals[THREADS];  // later, their exclusive prefixes within the part
    T part_totals[THREADS];
    T carries[greatest(COLUMNS, 1)];  // of each column, from the earlier tiles
    typename Tree::Shared tree;
    u32 epoch;
  };

  struct Tile {
    Index start;
    int slabs, rows, points;

    DEV Tile(const Params& p, u32 block) {
      const Index done = Index(divide(block, p.tiles)) * Index(p.tile_rows), slab = Index(block) * Index(p.tile_slabs);
      rows = int(least<Index>(p.tile_rows, Index(p.length) - done));
      slabs = int(least<Index>(p.tile_slabs, Index(p.slabs) - slab));
      start = (slab * Index(p.length) + (p.reverse ? Index(p.length) - done - rows : done)) * Index(p.columns.size);
      points = slabs * rows * int(p.columns.size);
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

  // One thread's rows of one line, in the order of the scan.
  struct Chunk {
    T* first;
    int step, rows;
    u32 column, line, number;

    DEV Chunk(const Params& p, Shared& shared, const Tile& tile, u32 thread) {
      const int columns = int(p.columns.size);
      column = divide(thread, p.columns), number = divide(thread, p.chunks), line = thread * columns + column;
      const int row = number * int(p.chunk_rows);
      rows = thread < tile.slabs ? least(int(p.chunk_rows), tile.rows - row) : 0;
      step = STEP ? STEP : p.reverse ? -columns : columns;
      first = shared.items->at + tile.shift() +
              (thread * tile.rows + (p.reverse ? tile.rows - 1 - row : row)) * columns + column;
    }

    DEV T total() const {
      T total = Fold::template identity<T>();
#pragma unroll 8
      for (int i = 0; i < rows; ++i) total = Fold::combine(total, first[i * step]);
      return total;
    }

    DEV void scan(T before) const {
      constexpr int BATCH = 4;  // a load cannot pass the store before it, so several are issued together
      T total = Fold::template identity<T>(), *item = first;
      const auto advance = [&](T term) {
        const T earlier = total;
        total = Fold::combine(total, term);
        *item = Fold::combine(before, Body::EXCLUSIVE ? earlier : total), item += step;
      };
      int left = rows;
#pragma unroll 1
      for (; left >= BATCH; left -= BATCH) {
        T terms[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) terms[i] = item[i * step];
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

  // Returns the aggregate of all that comes before the thread's chunk, in this tile and the earlier ones.
  static DEV T chunk_prefix(const Params& p, Shared& shared, const Chunk& chunk) {
    const u32 chunks = u32(p.chunks.size), lanes = least(chunks, 32u), parts = ceil_div(chunks, 32u);
    const u32 slot = chunk.line * chunks + chunk.number, lane = threadIdx.x & lanes - 1;
    const bool has_slot = chunk.line < u32(p.tile_slabs * p.columns.size);
    if (has_slot) shared.chunk_totals[slot] = chunk.total();
    __syncthreads();
    T through = shared.chunk_totals[threadIdx.x];
    for (u32 distance = 1; distance < lanes; distance *= 2)
      if (const T earlier = shuffle_up(through, distance); lane >= distance) through = Fold::combine(earlier, through);
    const T before = shuffle_up(through, 1);
    shared.chunk_totals[threadIdx.x] = lane ? before : Fold::template identity<T>();
    if (lane == lanes - 1) shared.part_totals[threadIdx.x / lanes] = through;
    __syncthreads();

    const auto first_parts = [&](u32 line, u32 count) {
      T total = Fold::template identity<T>();
#pragma unroll 1
      for (u32 part = 0; part < count; ++part) total = Fold::combine(total, shared.part_totals[line * parts + part]);
      return total;
    };
    const T in_tile =
        has_slot ? Fold::combine(first_parts(chunk.line, chunk.number / 32), shared.chunk_totals[slot]) : T();
    if constexpr (COLUMNS == 0) {
      return in_tile;
    } else {
      u32 slab = blockIdx.x;
      const u32 tile = divide(slab, p.tiles), columns = u32(p.columns.size);
      const T own = threadIdx.x < columns ? first_parts(threadIdx.x, parts) : T();
      if (COLUMNS > 1 || threadIdx.x < 32) {
        const T carry = Tree(p.tile_status, slab, p.statuses, columns)
                            .exclusive_prefix(tile, u32(p.tiles.size), own, shared.epoch, shared.tree);
        if (threadIdx.x < columns) shared.carries[threadIdx.x] = carry;
      }
      __syncthreads();
      return Fold::combine(shared.carries[chunk.column], in_tile);
    }
  }

  static DEV void run(const Params& p) {
    __shared__ Shared shared;
    const Tile tile(p, blockIdx.x);
    wait_for_previous_kernel();
    const u32 epoch = COLUMNS && threadIdx.x == 0 ? acquire_epoch(p.tile_status) : 0;
    Points vectors[VECTORS];
#pragma unroll
    for (int r = 0; r < VECTORS; ++r) (vectors[r] = tile.vector(p, r)).load();
    if (u32 slab = blockIdx.x; COLUMNS) {
      const u32 number = divide(slab, p.tiles);
      Tree(p.tile_status, slab, p.statuses, u32(p.columns.size)).prefetch(number, u32(p.tiles.size));
    }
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
    if (threadIdx.x == 0) shared.epoch = epoch;
    __syncthreads();
    if (const u32 later = blockIdx.x + u32(p.prefetch_distance); p.prefetch_distance && later < gridDim.x) {
#pragma unroll
      for (int r = 0; r < VECTORS; ++r) Tile(p, later).vector(p, r).prefetch();
    }

    if (COLUMNS || p.chunks.size > 1) {
      const Chunk chunk(p, shared, tile, threadIdx.x);
      chunk.scan(chunk_prefix(p, shared, chunk));
    } else {
#pragma unroll 1
      for (u32 line = threadIdx.x; line < tile.slabs * u32(p.columns.size); line += THREADS)
        Chunk(p, shared, tile, line).scan(Fold::template identity<T>());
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
