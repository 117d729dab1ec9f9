// Tile schedulers, which decide the work tiles that each block computes, and their order.
//
// A scheduler is an iterator. Each thread that needs tiles makes its own, and all in a block see the same sequence:
//
//   for (Scheduler scheduler(params, shared); !scheduler.is_done(); scheduler.advance()) work_on(scheduler.tile());
//
// is_first() holds until the first advance(). A deferred epilogue also needs tile_or_any(), which returns any tile
// of the problem once the scheduler is done. Every block must get a tile, and the blocks of a cluster equally many,
// with the same batch, columns and range of K.
#pragma once
#include "kernels/gemm/tile.cuh"

// Numbers the tiles of a batched GEMM, so that those that run together form a near-square patch and share L2.
template <class Tile> struct TileRasterizer {
  struct Params {
#include "kernels/gemm/scheduler.py:SchedulerParams"
  };
  struct SharedStorage {};

  static constexpr bool READS_MEMORY = false;  // if it did, it would have to wait for the previous kernel first
  static constexpr int ROWS = Tile::M * Tile::CLUSTER, BAND = 2048 / ROWS;  // a cluster's rows, and a patch's clusters

  const Params& p;

  DEV int m() const { return int(p.sizes[2]); }
  DEV int n() const { return int(p.sizes[3]); }
  DEV u32 tiles_m() const { return ceil_div(m(), ROWS); }
  DEV u32 tiles_n() const { return ceil_div(n(), Tile::COLUMNS); }
  DEV u32 count() const { return tiles_m() * tiles_n() * u32(p.sizes[0] * p.sizes[1] * p.splits); }

  // Returns this block's part of the cluster's tile number `index`.
  DEV GemmWorkTile locate(u32 index) const {
    const u32 down = tiles_m(), across = tiles_n();
    const u32 matrix = index / (down * across), within = index % (down * across);
    const u32 band = within / (BAND * across), in_band = within % (BAND * across);
    const u32 band_rows = least<u32>(BAND, down - band * BAND);
    const u32 output_outer = matrix / u32(p.sizes[1]), split = output_outer / u32(p.sizes[0]);
    const int k_begin = split * int(p.k_per_split);
    GemmWorkTile tile = {int(output_outer % u32(p.sizes[0])),
                         int(matrix % u32(p.sizes[1])),
                         int(band * BAND + in_band % band_rows) * ROWS,
                         int(in_band / band_rows) * Tile::COLUMNS,
                         k_begin,
                         least(k_begin + int(p.k_per_split), int(p.k)),
                         int(output_outer),
                         m()};
    tile.row += blockIdx.x % Tile::CLUSTER * Tile::M;
    if constexpr (Tile::SPLITS_HEAD) tile.column -= tile.column % (2 * Tile::PARTNER) / 2;
    return tile;
  }
};

// Gives each block of the grid one tile.
template <class Tile> struct SingleTileScheduler : TileRasterizer<Tile> {
  using Base = TileRasterizer<Tile>;
  bool has_advanced = false;

  DEV SingleTileScheduler(const typename Base::Params& p, typename Base::SharedStorage&) : Base{p} {}
  DEV bool is_first() const { return !has_advanced; }
  DEV bool is_done() const { return has_advanced; }
  DEV void advance() { has_advanced = true; }
  DEV u32 index() const { return blockIdx.x; }
  DEV GemmWorkTile tile() const { return this->locate(index()); }
};

// Deals the tiles round-robin to the clusters in a range of the grid, which stay resident.
template <class Tile> struct PersistentTileScheduler : TileRasterizer<Tile> {
  using Base = TileRasterizer<Tile>;
  using Base::p;
  u32 next = first();

  DEV PersistentTileScheduler(const typename Base::Params& p, typename Base::SharedStorage&) : Base{p} {}
  DEV u32 first() const { return (blockIdx.x - u32(p.first_block)) / Tile::CLUSTER; }
  DEV bool is_first() const { return next == first(); }
  DEV bool is_done() const { return next >= this->count(); }
  DEV void advance() { next += u32(p.blocks) / Tile::CLUSTER; }
  DEV u32 index() const { return next; }
  DEV GemmWorkTile tile() const { return locate(next); }
  DEV GemmWorkTile tile_or_any() const { return locate(is_done() ? 0 : next); }

  // TMA is slow outside a tensor, so a tile at the edge moves back over its neighbour, and writes the same bits there.
  DEV GemmWorkTile locate(u32 index) const {
    GemmWorkTile tile = Base::locate(index);
    if (!p.may_overlap) return tile;
    tile.row = moved_inside(tile.row, Tile::M, this->m());
    tile.column = moved_inside(tile.column, Tile::SPLITS_HEAD ? 0 : Tile::COLUMNS, this->n());
    return tile;
  }

  // The start stays a multiple of 8, so that it is 16-byte aligned.
  static DEV int moved_inside(int start, int extent, int size) {
    return least(start, greatest(size - extent + 7, 0) / 8 * 8);
  }
};
