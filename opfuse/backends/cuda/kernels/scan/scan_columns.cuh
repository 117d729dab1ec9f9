// kernel.scan along the second-to-last axis. The columns are cut into strips of ACROSS vectors, and each strip into
// tiles. A block scans one tile, and each of its threads takes DEPTH rows of one vector. Consecutive blocks take
// the same tile of consecutive strips, so that memory is read in order.
#pragma once
#include "kernels/scan/scan.cuh"

// With many strips it is a CHAINED scan: each tile waits for the prefix of the tile above it. With few strips the
// chains would leave the GPU idle, so each column of a tile does a decoupled look-back instead.
template <class Body, int AXES, int RANK, class Modes, int WARPS, int ACROSS, int DEPTH, bool CHAINED, int RESIDENT>
struct ScanColumns {
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = RESIDENT, WIDTH = Modes::WIDTH;
  static constexpr int ROWS = THREADS / ACROSS * DEPTH, COLUMNS = ACROSS * WIDTH, ALONG = AXES - 2;
  using Params = ScanParams<Body, AXES, RANK>;
  using Points = PointVector<Body, AXES, RANK, i64, Modes>;
  using Fold = typename Body::Fold;
  using T = Compute<typename Body::Sum>;
  using Carry = Total<T>;

  struct Shared {
    T totals[WARPS][COLUMNS];  // the aggregate of each warp's rows; later, their exclusive prefix
    u32 epoch;
  };

  // Returns this thread's vector in row `depth` of its rows. In this kernel, `p.rows` is the number of strips.
  static DEV Points vector_at(const Params& p, u32 strip, i64 tile, int depth) {
    const u32 strips_per_row = ceil_div<u32>(p.domain.sizes[AXES - 1], ACROSS);
    Points vector{&p.domain.operands};
    unravel<0, ALONG>(i64(strip / strips_per_row), p.domain.sizes, vector.coordinates);
    const i64 row = vector.coordinates[ALONG] = tile * ROWS + threadIdx.x / ACROSS * DEPTH + depth;
    const i64 column = vector.coordinates[AXES - 1] =
        (i64(strip % strips_per_row) * ACROSS + threadIdx.x % ACROSS) * WIDTH;
    vector.count = row < p.domain.sizes[ALONG] && column < p.domain.length ? WIDTH : 0;
    return vector;
  }

  // Turns `totals` into exclusive prefixes by a chained scan, with one thread for each column.
  static DEV void follow_chain(const Params& p, Shared& shared, u32 strip, u32 tile) {
    for (int column = threadIdx.x; column < COLUMNS; column += THREADS) {
      T total = Fold::template identity<T>();
#pragma unroll 8
      for (int warp = 0; warp < WARPS; ++warp) total = Fold::combine(total, shared.totals[warp][column]);
      LookBack<Fold, Carry> chain(p.tile_status, i64(strip) * COLUMNS + column, shared.epoch);
      const Carry carry = p.tiles > 1 ? chain.chained_prefix(tile, total) : Fold::template identity<Carry>();
      total = Fold::template identity<T>();
#pragma unroll 8
      for (int warp = 0; warp < WARPS; ++warp) {
        const T own = shared.totals[warp][column];
        shared.totals[warp][column] = Fold::combine(T(carry), total);
        total = Fold::combine(total, own);
      }
    }
  }

  // The same by decoupled look-back, with one warp for each column, and one lane for each row of `totals`.
  static DEV void look_back(const Params& p, Shared& shared, u32 strip, u32 tile) {
    const int lane = threadIdx.x % 32;
    for (int column = threadIdx.x / 32; column < COLUMNS; column += WARPS) {
      T total = shared.totals[lane % WARPS][column];
      const T before = scan_lanes<Fold, WARPS>(total);
      const LookBack<Fold, Carry> chain(p.tile_status, (i64(strip) * COLUMNS + column) * p.tiles, shared.epoch);
      const Carry carry = chain.exclusive_prefix(tile, total);
      __syncwarp();
      if (lane < WARPS) shared.totals[lane][column] = Fold::combine(T(carry), before);
    }
  }

  static DEV void run(const Params& p) {
    __shared__ Shared shared;
    const u32 strip = blockIdx.x % u32(p.rows), tile = blockIdx.x / u32(p.rows);
    wait_for_previous_kernel();
    const u32 epoch = p.tiles > 1 && threadIdx.x == 0 ? acquire_epoch(p.tile_status, CHAINED ? u32(p.tiles) : 1) : 0;

    Points vectors[DEPTH];
    T items[DEPTH][WIDTH], before[WIDTH];
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) (vectors[d] = vector_at(p, strip, tile, d)).load();
    T* warp_totals = shared.totals[threadIdx.x / 32] + threadIdx.x % ACROSS * WIDTH;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      T total = Fold::template identity<T>();
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) {
        auto at = vectors[d].point(i);
        const T earlier = total;
        total = Fold::combine(total, Body::term(at));
        items[d][i] = Body::EXCLUSIVE ? earlier : total;
      }
      const T lanes_before = scan_lanes<Fold, 32, ACROSS>(total);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) items[d][i] = Fold::combine(lanes_before, items[d][i]);
      if (threadIdx.x % 32 < ACROSS) warp_totals[i] = total;
    }
    if (threadIdx.x == 0) shared.epoch = epoch;
    __syncthreads();
#pragma unroll
    for (int d = 0; d < DEPTH; ++d)
      if (const u32 later = blockIdx.x + u32(p.prefetch_distance); p.prefetch_distance)
        vector_at(p, later % u32(p.rows), later / u32(p.rows), d).prefetch();
    if constexpr (CHAINED) follow_chain(p, shared, strip, tile);
    else look_back(p, shared, strip, tile);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < WIDTH; ++i) before[i] = warp_totals[i];
    u32 own_tile = tile;
    forget(own_tile);
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      Points vector = vector_at(p, strip, own_tile, d);
      vector.load();
      vector.finish([&](auto& at) { Body::apply(at, Fold::combine(before[at.number], items[d][at.number])); });
    }
  }
};
