// kernel.scan of rows that lie side by side in memory, as the columns of a matrix do. The scanned axis is still the
// domain's last, and vectors lie along the one before it.
#pragma once
#include "kernels/scan/scan.cuh"

// The columns are cut into strips of ACROSS vectors, and each strip into tiles. A block scans one tile, and each of its
// threads takes DEPTH rows of one vector. Consecutive blocks take the same tile of consecutive strips, so that memory
// is read in order.
//
// With many strips it is a CHAINED scan: each tile waits for the prefix of the tile above it. With few strips the
// chains would leave the GPU idle, so the tiles look back through a tree instead.
template <class Body, int AXES, int RANK, class Modes, class Index, int WARPS, int ACROSS, int DEPTH, bool CHAINED,
          int RESIDENT>
struct ScanColumns {
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = RESIDENT, WIDTH = Modes::WIDTH;
  static constexpr int ROWS = THREADS / ACROSS * DEPTH, COLUMNS = ACROSS * WIDTH;
  using Params = ScanParams<Body, AXES, RANK>;
  using Points = PointVector<Body, AXES, RANK, Signed<Index>, Along<Modes, 1>>;
  using Fold = typename Body::Fold;
  using T = Compute<typename Body::Sum>;
  using Carry = Total<T>;
  using Tree = TreeLookBack<Fold, T, THREADS, COLUMNS>;

  struct Shared {
    T totals[WARPS][COLUMNS];        // the aggregate of each warp's rows; later, their exclusive prefix
    T lanes_before[WIDTH][THREADS];  // that of the earlier lanes' rows, while the look-back needs the registers
    typename Tree::Shared tree;
    u32 epoch;
  };

  // Returns this thread's vector in row `depth` of its rows. In this kernel, `p.rows` is the number of strips.
  static DEV Points vector_at(const Params& p, u32 strip, u32 tile, int depth) {
    using Coordinate = Signed<Index>;
    const u32 strips_per_row = ceil_div<u32>(p.domain.sizes[AXES - 2], COLUMNS);
    Points vector{&p.domain.operands};
    unravel<0, AXES - 2>(strip / strips_per_row, p.domain.sizes, vector.coordinates);
    const Coordinate row = vector.coordinates[AXES - 1] =
        Coordinate(tile) * ROWS + threadIdx.x / ACROSS * DEPTH + depth;
    const Coordinate column = vector.coordinates[AXES - 2] =
        (Coordinate(strip % strips_per_row) * ACROSS + threadIdx.x % ACROSS) * WIDTH;
    vector.count = row < Coordinate(p.domain.length) && column < Coordinate(p.domain.sizes[AXES - 2]) ? WIDTH : 0;
    return vector;
  }

  // Turns `totals` into exclusive prefixes, which take in the earlier tiles.
  static DEV void look_back(const Params& p, Shared& shared, u32 strip, u32 tile) {
    const int column = threadIdx.x;
    T total = Fold::template identity<T>(), carry = total;
    if (column < COLUMNS) {
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) total = Fold::combine(total, shared.totals[warp][column]);
    }
    if constexpr (!CHAINED) {
      carry =
          Tree(p.tile_status, strip, p.statuses).exclusive_prefix(tile, u32(p.tiles), total, shared.epoch, shared.tree);
    } else if (column < COLUMNS && p.tiles > 1) {
      carry = T(chained_prefix<Fold>(Status<Carry>::all(p.tile_status)[i64(strip) * COLUMNS + column], tile,
                                     Carry(total), shared.epoch));
    }
    if (column >= COLUMNS) return;
    total = Fold::template identity<T>();
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const T own = shared.totals[warp][column];
      shared.totals[warp][column] = Fold::combine(carry, total);
      total = Fold::combine(total, own);
    }
  }

  static DEV void run(const Params& p) {
    __shared__ Shared shared;
    const u32 strip = blockIdx.x % u32(p.rows), tile = blockIdx.x / u32(p.rows);
    wait_for_previous_kernel();
    const u32 epoch = p.tiles > 1 && threadIdx.x == 0 ? acquire_epoch(p.tile_status, CHAINED ? u32(p.tiles) : 1) : 0;

    Points vectors[DEPTH];
    T before[WIDTH], totals[WIDTH];
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) (vectors[d] = vector_at(p, strip, tile, d)).load();
    if constexpr (!CHAINED) Tree(p.tile_status, strip, p.statuses).prefetch(tile, u32(p.tiles));
    T* warp_totals = shared.totals[threadIdx.x / 32] + threadIdx.x % ACROSS * WIDTH;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      T total = Fold::template identity<T>();
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) advance<Body>(total, vectors[d].point(i));
      shared.lanes_before[i][threadIdx.x] = scan_lanes<Fold, 32, ACROSS>(total);
      if (threadIdx.x % 32 < ACROSS) warp_totals[i] = total;
    }
    if (threadIdx.x == 0) shared.epoch = epoch;
    __syncthreads();
#pragma unroll
    for (int d = 0; d < DEPTH; ++d)
      if (const u32 later = blockIdx.x + u32(p.prefetch_distance); p.prefetch_distance)
        vector_at(p, later % u32(p.rows), later / u32(p.rows), d).prefetch();
    look_back(p, shared, strip, tile);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      before[i] = Fold::combine(warp_totals[i], shared.lanes_before[i][threadIdx.x]);
      totals[i] = Fold::template identity<T>();
    }
    u32 block = blockIdx.x;
    forget(block);
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      Points vector = vector_at(p, block % u32(p.rows), block / u32(p.rows), d), terms = vector;
      vector.load();
      keep_packed(terms.inputs = vectors[d].inputs);
      vector.finish([&](auto& at) {
        Body::apply(at, Fold::combine(before[at.number], advance<Body>(totals[at.number], terms.point(at.number))));
      });
    }
  }
};

// For short columns, or very many: each thread walks down one vector of them, DEPTH rows at a time.
template <class Body, int AXES, int RANK, class Modes, class Index, int DEPTH> struct ScanWalk {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 4, WIDTH = Modes::WIDTH;
  using Params = ScanParams<Body, AXES, RANK>;
  using Coordinate = Signed<Index>;
  using Points = PointVector<Body, AXES, RANK, Coordinate, Along<Modes, 1>>;
  using Fold = typename Body::Fold;
  using T = Compute<typename Body::Sum>;

  // In this kernel, `p.rows` is the number of vectors.
  static DEV void run(const Params& p) {
    Index number = Index(blockIdx.x) * THREADS + threadIdx.x;
    wait_for_previous_kernel();
    if (number >= Index(p.rows)) return;
    Points top{&p.domain.operands};
    top.coordinates[AXES - 2] = divide(number, p.domain.sizes[AXES - 2] / WIDTH) * WIDTH;
    unravel<0, AXES - 2>(number, p.domain.sizes, top.coordinates);
    Total<T> carries[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) carries[i] = Fold::template identity<Total<T>>();

#pragma unroll 1
    for (Coordinate row = 0; row < Coordinate(p.domain.length); row += DEPTH) {
      Points vectors[DEPTH];
      T before[WIDTH], totals[WIDTH];
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) {
        vectors[d] = top;
        vectors[d].coordinates[AXES - 1] = row + d,
                                      vectors[d].count = row + d < Coordinate(p.domain.length) ? WIDTH : 0;
        vectors[d].load();
      }
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) before[i] = T(carries[i]), totals[i] = Fold::template identity<T>();
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
        vectors[d].finish(
            [&](auto& at) { Body::apply(at, Fold::combine(before[at.number], advance<Body>(totals[at.number], at))); });
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) carries[i] = Fold::combine(carries[i], Total<T>(totals[i]));
    }
  }
};
