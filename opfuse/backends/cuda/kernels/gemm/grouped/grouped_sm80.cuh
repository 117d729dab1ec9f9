// The grouped GEMMs that run on any GPU: the mma.sync kernel under the grouped scheduler, and the tiled one.
#pragma once
#include "kernels/gemm/gemm_sm80.cuh"
#include "kernels/gemm/gemm_tiled.cuh"
#include "kernels/gemm/grouped/scheduler.cuh"

// The grid has a block for the most tiles that any offsets can give.
template <class Tiled, class Table, int COLUMNS> struct GroupedTiledGemm {
  static constexpr int THREADS = Tiled::THREADS, BLOCKS_PER_SM = Tiled::BLOCKS_PER_SM;
  static constexpr int SHARED_BYTES = greatest<int>(Tiled::SHARED_BYTES, sizeof(Table));

  struct Params {
#include "kernels/gemm/grouped/family.py:GroupedTiledParams"
  };

  static DEV void run(const Params& p) {
    Table& groups = dynamic_shared<Table>();
    wait_for_previous_kernel();
    groups.prepare(p.groups);
    if (blockIdx.x >= groups.count(p.groups)) return;
    const GroupTile own = groups.locate(p.groups, blockIdx.x);
    __syncthreads();  // the stages now overwrite the table
    const StridedTile tile = {own.group, 0, own.row, i64(own.across) * COLUMNS, 0, p.product.a.sizes[3], 0};
    auto& shared = dynamic_shared<typename Tiled::SharedStorage>();
    Tiled::multiply(p.product, tile, shared);
    Tiled::store(p.product, tile, own.group_end, shared);
  }
};
