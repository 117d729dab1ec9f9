// kernel.scan along the axis before the last. A tile is ACROSS runs wide, and each thread takes DEPTH rows of
// one run. With many strips of columns, a block walks all the way down one. With few, a block takes one tile,
// and looks back for each of its columns.
#pragma once
#include "scan.cuh"

template <class Body, int AXES, int RANK, class How, int WARPS, int ACROSS, int DEPTH, bool WALKS> struct ScanColumns {
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = 1, WIDTH = How::WIDTH;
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

  // Warps share out the columns. For each, a lane stands for one warp's rows.
  static DEV void scan_warps(const Params& p, Shared& shared, u32 strip, u32 tile, Carry (&carries)[ceil_div(COLUMNS, WARPS)]) {
    const int lane = threadIdx.x % 32;
#pragma unroll(WALKS ? COLUMNS : 1)
    for (int turn = 0; turn < ceil_div(COLUMNS, WARPS); ++turn) {
      const int column = turn * WARPS + threadIdx.x / 32;
      if (column >= COLUMNS) break;
      T total = shared.totals[lane % WARPS][column];
      const T before = scan_lanes<Fold, WARPS>(total);
      Carry carry;
      if constexpr (WALKS) carry = carries[turn], carries[turn] = Fold::combine(carry, Carry(total));
      else carry = LookBack<Fold, Carry>(p.state, (i64(strip) * COLUMNS + column) * p.tiles, shared.launch).total_before(tile, total);
      __syncwarp();
      if (lane < WARPS) shared.totals[lane][column] = T(Fold::combine(carry, Carry(before)));
    }
  }

  static DEV void run(const Params& p) {
    __shared__ Shared shared;
    const u32 strip = blockIdx.x % u32(p.rows);
    Carry carries[ceil_div(COLUMNS, WARPS)];
#pragma unroll
    for (Carry& carry : carries) carry = Fold::template identity<Carry>();
    wait_for_previous_kernel();
    if (!WALKS && threadIdx.x == 0) shared.launch = join_launch(p.state);

    u32 tile = blockIdx.x / u32(p.rows);
    do {
      OneRun runs[DEPTH];
      T items[DEPTH][WIDTH], lanes_before[WIDTH];
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) (runs[d] = run_at(p, strip, tile, d)).load();
      T* warp_totals = shared.totals[threadIdx.x / 32] + threadIdx.x % ACROSS * WIDTH;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        T total = Fold::template identity<T>();
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
          auto at = runs[d].point(i);
          const T before = total;
          total = Fold::combine(total, Body::term(at));
          items[d][i] = Body::EXCLUSIVE ? before : total;
        }
        lanes_before[i] = scan_lanes<Fold, 32, ACROSS>(total);
        __syncwarp();  // the last tile's have been read
        if (threadIdx.x % 32 < ACROSS) warp_totals[i] = total;
      }
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
        if (p.ahead) run_at(p, strip, i64(tile) + p.ahead, d).prefetch();
      __syncthreads();
      scan_warps(p, shared, strip, tile, carries);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) lanes_before[i] = Fold::combine(warp_totals[i], lanes_before[i]);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) {
        runs[d].load();
        runs[d].finish([&](auto& at) { Body::apply(at, Fold::combine(lanes_before[at.number], items[d][at.number])); });
      }
    } while (WALKS && ++tile < u32(p.tiles));
  }
};
