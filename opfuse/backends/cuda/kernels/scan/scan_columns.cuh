// kernel.scan along the axis before the last: a block to a tile, which is ACROSS runs wide, and in which each
// thread takes DEPTH rows of one run. Blocks start a whole row of tiles at a time, so memory is read in order.
#pragma once
#include "kernels/scan/scan.cuh"

// With many strips of columns, each tile can simply wait for the one above it, CHAINED. With few, the chains
// would be too slow, and a tile looks back for each of its columns.
template <class Body, int AXES, int RANK, class How, int WARPS, int ACROSS, int DEPTH, bool CHAINED, int RESIDENT>
struct ScanColumns {
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = RESIDENT, WIDTH = How::WIDTH;
  static constexpr int ROWS = THREADS / ACROSS * DEPTH, COLUMNS = ACROSS * WIDTH, ALONG = AXES - 2;
  using Params = ScanParams<Body, AXES, RANK>;
  using OneRun = Run<Body, AXES, RANK, i64, How>;
  using Fold = typename Body::Fold;
  using T = Compute<typename Body::Sum>;
  using Carry = Total<T>;

  struct Shared {
    T totals[WARPS][COLUMNS];  // of each warp's rows, and then of everything before them
    u32 launch;
  };

  // `p.rows` counts the strips.
  static DEV OneRun run_at(const Params& p, u32 strip, i64 tile, int depth) {
    const u32 side_by_side = ceil_div<u32>(p.domain.sizes[AXES - 1], ACROSS);
    OneRun run{&p.domain.operands};
    unravel<0, ALONG>(i64(strip / side_by_side), p.domain.sizes, run.coordinates);
    const i64 row = run.coordinates[ALONG] = tile * ROWS + threadIdx.x / ACROSS * DEPTH + depth;
    const i64 column = run.coordinates[AXES - 1] = (i64(strip % side_by_side) * ACROSS + threadIdx.x % ACROSS) * WIDTH;
    run.count = row < p.domain.sizes[ALONG] && column < p.domain.length ? WIDTH : 0;
    return run;
  }

  // A thread to a column.
  static DEV void follow_chain(const Params& p, Shared& shared, u32 strip, u32 tile) {
    for (int column = threadIdx.x; column < COLUMNS; column += THREADS) {
      T total = Fold::template identity<T>();
#pragma unroll 8
      for (int warp = 0; warp < WARPS; ++warp) total = Fold::combine(total, shared.totals[warp][column]);
      LookBack<Fold, Carry> chain(p.state, i64(strip) * COLUMNS + column, shared.launch);
      const Carry carry = p.tiles > 1 ? chain.pass_along(tile, total) : Fold::template identity<Carry>();
      total = Fold::template identity<T>();
#pragma unroll 8
      for (int warp = 0; warp < WARPS; ++warp) {
        const T own = shared.totals[warp][column];
        shared.totals[warp][column] = Fold::combine(T(carry), total);
        total = Fold::combine(total, own);
      }
    }
  }

  // A warp to a column, and a lane for each warp's rows.
  static DEV void look_back(const Params& p, Shared& shared, u32 strip, u32 tile) {
    const int lane = threadIdx.x % 32;
    for (int column = threadIdx.x / 32; column < COLUMNS; column += WARPS) {
      T total = shared.totals[lane % WARPS][column];
      const T before = scan_lanes<Fold, WARPS>(total);
      const LookBack<Fold, Carry> chain(p.state, (i64(strip) * COLUMNS + column) * p.tiles, shared.launch);
      const Carry carry = chain.total_before(tile, total);
      __syncwarp();
      if (lane < WARPS) shared.totals[lane][column] = Fold::combine(T(carry), before);
    }
  }

  static DEV void run(const Params& p) {
    __shared__ Shared shared;
    const u32 strip = blockIdx.x % u32(p.rows), tile = blockIdx.x / u32(p.rows);
    wait_for_previous_kernel();
    const u32 launch = p.tiles > 1 && threadIdx.x == 0 ? join_launch(p.state, CHAINED ? u32(p.tiles) : 1) : 0;

    OneRun runs[DEPTH];
    T items[DEPTH][WIDTH], before[WIDTH];
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) (runs[d] = run_at(p, strip, tile, d)).load();
    T* warp_totals = shared.totals[threadIdx.x / 32] + threadIdx.x % ACROSS * WIDTH;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      T total = Fold::template identity<T>();
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) {
        auto at = runs[d].point(i);
        const T earlier = total;
        total = Fold::combine(total, Body::term(at));
        items[d][i] = Body::EXCLUSIVE ? earlier : total;
      }
      const T lanes_before = scan_lanes<Fold, 32, ACROSS>(total);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) items[d][i] = Fold::combine(lanes_before, items[d][i]);
      if (threadIdx.x % 32 < ACROSS) warp_totals[i] = total;
    }
    if (threadIdx.x == 0) shared.launch = launch;
    __syncthreads();
#pragma unroll
    for (int d = 0; d < DEPTH; ++d)
      if (const u32 later = blockIdx.x + u32(p.ahead); p.ahead)
        run_at(p, later % u32(p.rows), later / u32(p.rows), d).prefetch();
    if constexpr (CHAINED) follow_chain(p, shared, strip, tile);
    else look_back(p, shared, strip, tile);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < WIDTH; ++i) before[i] = warp_totals[i];
    u32 own_tile = tile;
    forget(own_tile);
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      OneRun run = run_at(p, strip, own_tile, d);
      run.load();
      run.finish([&](auto& at) { Body::apply(at, Fold::combine(before[at.number], items[d][at.number])); });
    }
  }
};
