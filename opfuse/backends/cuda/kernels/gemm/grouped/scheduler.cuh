// The tile scheduler of a grouped GEMM. It deals the tiles round-robin to clusters that stay resident, and the number
// of tiles is known only on the device. An empty group has none, and a block may get none.
#pragma once
#include "kernels/gemm/grouped/groups.cuh"

template <class Tile, class Table> struct GroupedTileScheduler {
  struct Params {
#include "kernels/gemm/grouped/groups.py:GroupedSchedulerParams"
  };
  using SharedStorage = Table;

  static constexpr bool READS_MEMORY = true;

  const Params& p;
  const Table& groups;
  u32 next = blockIdx.x / p.patch.blocks;

  static DEV void prepare(const Params& p, Table& groups) { groups.prepare(p.groups); }

  DEV GroupedTileScheduler(const Params& p, const Table& groups) : p(p), groups(groups) {}
  DEV bool is_first() const { return next < u32(p.resident); }
  DEV bool is_done() const { return next >= groups.count(p.groups); }
  DEV void advance() { next += u32(p.resident); }
  DEV GemmWorkTile tile() const { return placed(groups.locate(p.groups, next)); }
  DEV GemmWorkTile tile_or_any() const { return placed(is_done() ? GroupTile{0, 0, 1} : groups.locate(p.groups, next)); }

  DEV GemmWorkTile placed(const GroupTile& patch) const {
    const int width = Tile::MAY_NARROW ? int(p.width) : Tile::COLUMNS;
    const int row = patch.row + p.patch.own_row() * Tile::M, row_end = least(patch.group_end, row + Tile::M);
    const int column = least<int>((patch.across * u32(p.patch.columns) + p.patch.own_column()) * width, p.last_column);
    return {patch.group, 0, row, column, 0, int(p.k), 0, row_end, Tile::MAY_NARROW ? least(column + width, int(p.n)) : int(p.n)};
  }
};
