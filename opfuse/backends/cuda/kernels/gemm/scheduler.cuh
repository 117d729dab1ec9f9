// Tile schedulers, which decide the work tiles that each block computes, and their order.
//
// A scheduler is an iterator. Each thread that needs tiles makes its own, and all in a block see the same sequence:
//
//   for (Scheduler scheduler(params, shared); !scheduler.is_done(); scheduler.advance()) work_on(scheduler.tile());
//
// is_first() holds until the first advance(). A deferred epilogue also needs tile_or_any(), which returns any tile
// of the problem once the scheduler is done. The blocks of a Patch must get equally many tiles,
// with the same batch and range of K. On Hopper, the parameters must have that `patch`.
#pragma once
#include "kernels/gemm/tile.cuh"

// Numbers the patches of a batched GEMM down the columns of one band of rows after another, so that those that run
// together form a near-square and share L2.
template <class Tile> struct TileRasterizer {
  struct Params {
#include "kernels/gemm/scheduler.py:SchedulerParams"
  };
  struct SharedStorage {};

  static constexpr bool READS_MEMORY = false;  // one that does has prepare(), which the whole block calls first

  const Params& p;

  DEV u32 count() const { return u32(p.count); }

  // Returns this block's tile of patch number `index`.
  DEV GemmWorkTile locate(u32 index) const {
    const u32 matrix = index / p.per_matrix, within = index % p.per_matrix;
    const u32 band = within / p.per_band, in_band = within % p.per_band;
    const Divisor& band_rows = band < u32(p.whole_bands) ? p.band_rows : p.last_band_rows;
    const u32 down = (band * u32(p.band_rows.size) + in_band % band_rows) * u32(p.patch.rows.size);
    const u32 across = in_band / band_rows * u32(p.patch.columns);
    const u32 output_outer = matrix / p.inner;
    const int k_begin = output_outer / p.outer * int(p.k_per_split);
    const int width = Tile::MAY_NARROW ? int(p.width) : Tile::COLUMNS;
    int column = least<int>((across + p.patch.own_column()) * width, p.last_column);
    if constexpr (Tile::SPLITS_HEAD) column -= column % (2 * Tile::PARTNER) / 2;
    return {int(output_outer % p.outer),
            int(matrix % p.inner),
            least<int>((down + p.patch.own_row()) * Tile::M, p.last_row),
            column,
            k_begin,
            least(k_begin + int(p.k_per_split), int(p.k)),
            int(output_outer),
            int(p.m),
            Tile::MAY_NARROW || Tile::COLUMNS % 16 ? least(column + width, int(p.n)) : int(p.n)};
  }
};

// Gives each block in a range of the grid one tile.
template <class Tile> struct SingleTileScheduler : TileRasterizer<Tile> {
  using Base = TileRasterizer<Tile>;
  bool has_advanced = false;

  DEV SingleTileScheduler(const typename Base::Params& p, typename Base::SharedStorage&) : Base{p} {}
  DEV bool is_first() const { return !has_advanced; }
  DEV bool is_done() const { return has_advanced; }
  DEV void advance() { has_advanced = true; }
  DEV u32 index() const { return blockIdx.x - u32(this->p.first_block); }
  DEV GemmWorkTile tile() const { return this->locate(index()); }
};

// Deals the patches round-robin to the clusters in a range of the grid, which stay resident.
template <class Tile> struct PersistentTileScheduler : TileRasterizer<Tile> {
  using Base = TileRasterizer<Tile>;
  using Base::p;
  u32 next = first();

  DEV PersistentTileScheduler(const typename Base::Params& p, typename Base::SharedStorage&) : Base{p} {}
  DEV u32 first() const { return (blockIdx.x - u32(p.first_block)) / p.patch.blocks; }
  DEV bool is_first() const { return next < u32(p.resident); }
  DEV bool is_done() const { return next >= this->count(); }
  DEV void advance() { next += u32(p.resident); }
  DEV u32 index() const { return next; }
  DEV GemmWorkTile tile() const { return this->locate(next); }
  DEV GemmWorkTile tile_or_any() const { return this->locate(is_done() ? 0 : next); }
};

// Gives each cluster all the splits of K of one patch. The grid has a block for every work tile.
template <class Tile> struct ClusterSplitScheduler : PersistentTileScheduler<Tile> {
  using Base = PersistentTileScheduler<Tile>;
  using Base::Base, Base::p;

  DEV GemmWorkTile tile() const {
    const u32 split = this->index() % p.splits, patch = this->index() / p.splits;
    GemmWorkTile tile = this->locate(split * (this->count() / p.splits) + patch);
    tile.output_outer = tile.outer;
    return tile;
  }
};
