// Hopper's GEMM: the sizes of its tiles, its parameters and shared memory, and where each tile lies.
#pragma once
#include "kernels/gemm/epilogue.cuh"
#include "device/hopper.cuh"

// TILE_N counts the columns of all products. Few rows of A load fewer than a warpgroup's 64: the rows
// after them then multiply whatever follows in shared memory, and are never stored.
template <int TILE_M_, int TILE_N_, int K_SLABS_, int STAGES_, int CLUSTER_, bool DEFERS_> struct Tiling {
  static constexpr int TILE_M = TILE_M_, TILE_N = TILE_N_, K_SLABS = K_SLABS_, STAGES = STAGES_, CLUSTER = CLUSTER_;
  static constexpr bool DEFERS = DEFERS_;  // see DeferredEpilogue
};

template <class Body_, class Tiles, class InputAccess_, class OutputAccess_> struct GemmLayout {
  using Body = Body_;
  using InputAccess = InputAccess_;
  using OutputAccess = OutputAccess_;
  using State = PipelineState<Tiles::STAGES>;

  static constexpr int TILE_M = Tiles::TILE_M, TILE_N = Tiles::TILE_N, CLUSTER = Tiles::CLUSTER;
  static constexpr int CONSUMERS = ceil_div(TILE_M, 64), WARPS = 4 * CONSUMERS;
  static constexpr int COLUMNS = TILE_N / Body::PRODUCTS;  // of the results
  static constexpr int A_SLAB = TILE_M * SWIZZLE_BYTES, B_SLAB = TILE_N * SWIZZLE_BYTES;
  static constexpr int STAGE_BYTES = Tiles::K_SLABS * (A_SLAB + B_SLAB);

  static constexpr bool LOADS_TILE = InputAccess::count(TILE), STORES_TILE = OutputAccess::count(TILE);
  static constexpr bool BORROWS_STAGES = !Tiles::DEFERS && (LOADS_TILE || STORES_TILE);
  static constexpr int RESULT_SLABS = ceil_div(COLUMNS, 64), SLABS_PER_STAGE = least(2, STAGE_BYTES / A_SLAB);
  static constexpr int ROW_INPUTS = InputAccess::count(ROW);

  // A column and its partner must meet in one thread. So a tile that is narrower than a head SPREADS: it takes
  // half its columns from each half of the head.
  static constexpr bool SPREADS = COLUMNS < 2 * Body::PARTNER;
  static constexpr int TO_PARTNER = SPREADS ? COLUMNS / 2 : Body::PARTNER;  // within the tile
  static DEV constexpr int spread(int column) {
    return SPREADS && column >= COLUMNS / 2 ? column - COLUMNS / 2 + Body::PARTNER : column;
  }

  struct Params {
    TensorMap a, b[Body::PRODUCTS], tile_in, tile_out;
    GemmProblem<Body> problem;
    i64 first_block, blocks;  // of the grid, which other products may share
    i64 is_in_place;          // an output is also an input
  };

  struct Shared {
    u8 stages[Tiles::STAGES][STAGE_BYTES];
    u8 staging[2][Tiles::DEFERS ? A_SLAB : 4];  // a deferred epilogue's two slabs
    float2 rows[CONSUMERS][greatest(ROW_INPUTS, 1)][COLUMNS / 2];
    Pipeline<Tiles::STAGES, CLUSTER> ring;
    Barrier staged[WARPS][2];

    DEV u32 stage(State at) { return shared_address(stages[at.stage]); }
  };

  // A consumer's place in the ring. It holds the stage before `at` until nothing reads that any more.
  struct Cursor {
    Shared& shared;
    State at;
    int held_stage = -1;

    DEV u32 stage() const { return shared.stage(at); }
    DEV void wait_until_full() const { shared.ring.wait_until_full(at); }

    DEV void release_held() {
      if (held_stage >= 0) shared.ring.release(held_stage);
      held_stage = -1;
    }

    DEV void hold_and_advance() {
      held_stage = at.stage;
      at.advance();
    }
  };

  // TMA is slow outside a tensor, so a tile at the edge moves back over its neighbour, and writes the same bits
  // there. For the same reason a factor with fewer rows than a tile has a shorter box.
  static DEV int kept_inside(int first, int side, int size) {
    return least(first, greatest(size - side + 7, 0) / 8 * 8);
  }

  // The blocks of a cluster take tiles one above another, and share their loads of B.
  using Order = TileOrder<TILE_M * CLUSTER, COLUMNS>;
  static DEV GemmTile locate(const Params& p, u32 number) {
    GemmTile tile = Order(p.problem).locate(p.problem, number);
    tile.row += blockIdx.x % CLUSTER * TILE_M;
    if constexpr (SPREADS) tile.column -= tile.column % (2 * Body::PARTNER) / 2;
    if (p.is_in_place) return tile;
    tile.row = kept_inside(tile.row, TILE_M, p.problem.m());
    tile.column = kept_inside(tile.column, SPREADS ? 0 : COLUMNS, p.problem.n());
    return tile;
  }

  static DEV u32 first_tile(const Params& p) { return (blockIdx.x - u32(p.first_block)) / CLUSTER; }
  static DEV u32 next_tile(const Params& p, u32 number) { return number + u32(p.blocks) / CLUSTER; }
  static DEV bool exists(const Params& p, u32 number) { return number < Order(p.problem).count; }

  template <class Step> static DEV void each_tile(const Params& p, Step step) {
    for (u32 number = first_tile(p); exists(p, number); number = next_tile(p, number)) step(locate(p, number));
  }

  // A broadcast batch axis has size 1 in its tensor map.
  static DEV int4 box(const Operand<4>& operand, const GemmTile& tile, int along_rows, int down_rows) {
    return {along_rows, down_rows, operand.strides[1] ? tile.inner : 0, operand.strides[0] ? tile.outer : 0};
  }

  static DEV int4 tile_in_box(const Params& p, const GemmTile& tile, int slab, int first_row = 0) {
    int4 at = {};
    static_for<Body::Inputs::COUNT>([&](auto i) {
      if constexpr (InputAccess::at(i) == TILE)
        at = box(p.problem.operands.input(i), tile, tile.column + slab * 64, tile.row + first_row);
    });
    return at;
  }
};
