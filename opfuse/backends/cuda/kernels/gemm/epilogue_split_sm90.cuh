// Hopper's GEMM epilogue for a tile whose K is split among the blocks of a cluster, if the tile is low, or its columns
// depend on one another. epilogue_reduce_scatter_sm90.cuh serves the others.
//
// Each block leaves its accumulators in the stages that its main loop has drained. The cluster's warps then share out
// the tile's fragments. A warp adds up its fragments through distributed shared memory, always in the order of the
// splits, and runs the fused ops directly on global memory. A cluster's blocks are resident together, so none can wait
// for a block that has not started.
#pragma once
#include "device/hopper.cuh"
#include "kernels/gemm/epilogue.cuh"

template <class Body, class Tile, class InputAccess, class OutputAccess> struct ClusterSplitEpilogue {
  using Fragment = EpilogueFragment<Body, InputAccess, OutputAccess>;
  struct Params {
#include "kernels/gemm/epilogue.py:ClusterSplitParams"
  };
  struct SharedStorage {};

  static constexpr bool IS_DEFERRED = false;
  static constexpr int WARPS = 4 * Tile::CONSUMERS, CONSUMERS_BARRIER = 4;
  static constexpr int ACROSS = Tile::COLUMNS / 16, HALF_FRAGMENT_BYTES = 32 * 16;

  static_assert(Tile::SLABS_PER_CONSUMER == 1);

  const Params& p;
  const int warp;  // among the consumers'

  DEV ClusterSplitEpilogue(const Params& p, SharedStorage&, int group, int warp) : p(p), warp(4 * group + warp) {}
  static DEV void init(SharedStorage&) {}
  static DEV void prefetch_input(const Params&, const GemmWorkTile&) {}
  template <bool, class Cursor> static DEV void producer_load(const Params&, const GemmWorkTile&, Cursor&) {}
  DEV void wait_for_borrowed_stage() {}
  DEV void commit_broadcasts() {}

  // Calls step(row, column) for each of the fragments that this warp finishes.
  template <class Step> DEV void each_fragment(const GemmWorkTile& tile, Step step) const {
    const int count = ceil_div(least(Tile::M, tile.row_end - tile.row), 16) * ACROSS, splits = int(p.splits);
#pragma unroll 1
    for (int number = warp * splits + cluster_rank() / p.patch_blocks; number < count; number += WARPS * splits)
      step(number / ACROSS * 16, number % ACROSS * 16);
  }

  DEV void load_broadcasts(const GemmWorkTile& tile) {
    each_fragment(tile, [&](int row, int column) {
      Fragment().prefetch(p.operands, tile.moved(row, 0), Tile::matrix_column(column));
    });
  }

  // Returns the offset of this lane's first four values of a fragment. Its other four are HALF_FRAGMENT_BYTES on.
  static DEV u32 offset_of(int row, int column) { return (row * Tile::N + column * 16) * 4 + threadIdx.x % 32 * 16; }

  template <class Accumulator> static DEV void read_fragment(Accumulator (&values)[8], u32 address, int block) {
    const u32 remote = address_in_block(address, block);
    read_four_in_cluster(values, remote), read_four_in_cluster(values + 4, remote + HALF_FRAGMENT_BYTES);
  }

  // Adds up one fragment of every split, of which there are at least two. It reads two at a time.
  template <class Accumulator> DEV void sum_splits(Accumulator (&sums)[8], u32 address) const {
    const int stride = int(p.patch_blocks.size), end = stride * int(p.splits);
    auto add = [&](const Accumulator(&terms)[8]) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = op::add(sums[i], terms[i]);
    };
    Accumulator first[8], second[8];
    int block = cluster_rank() % p.patch_blocks;
    read_fragment(sums, address, block), read_fragment(second, address, block + stride);
    add(second);
#pragma unroll 1
    for (block += 2 * stride; block < end; block += 2 * stride) {
      const bool has_second = block + stride < end;
      read_fragment(first, address, block), read_fragment(second, address, has_second ? block + stride : block);
      add(first);
      if (has_second) add(second);
    }
  }

  // Each fragment's part of the sums over its head, as a pair of f32 for each two rows that a lane holds.
  using FragmentSums = u64[Tile::M / 16][ACROSS][8];

  // Gives a fragment the first COUNT sums of its head. The four lanes of a row read the parts in turn.
  template <int COUNT> DEV void gather_sums(Fragment& fragment, const FragmentSums* parts, int row, int column) const {
    HeadSums<Body> sums[2] = {};
    static_for<COUNT>([&](auto fold) {
      constexpr int IN_HEAD = Body::HEAD / 16;
      const int lane = threadIdx.x % 32;
      f32 upper = 0, lower = 0;
#pragma unroll
      for (int i = 0; i < IN_HEAD; i += 4) {
        if (i + lane % 4 >= IN_HEAD) continue;
        const int across = column / Body::HEAD * IN_HEAD + i + lane % 4;
        const int split = u32(row / 16 * ACROSS + across) % u32(p.splits);
        const u64 pair = read_from_block(&parts[fold][row / 16][across][lane / 4],
                                         split * int(p.patch_blocks.size) + cluster_rank() % p.patch_blocks);
        upper += from_bits<f32>(u32(pair)), lower += from_bits<f32>(u32(pair >> 32));
      }
      sums[0].at[fold] = sum_across_fragment(upper), sums[1].at[fold] = sum_across_fragment(lower);
    });
    fragment.set_sums(sums);
  }

  // Leaves each fragment's part of a sum in the block that finishes the fragment, for the cluster to read.
  template <int FOLD, class Accumulator> DEV void share_sums(const GemmWorkTile& tile, u32 partials, FragmentSums* parts) {
    each_fragment(tile, [&](int row, int column) {
      Fragment fragment;
      Accumulator values[8];
      f32 own[2] = {};
      fragment.load(p.operands, tile.moved(row, 0), column);
      gather_sums<FOLD>(fragment, parts, row, column);
      sum_splits(values, partials + offset_of(row, column));
      fragment.template add_summands<FOLD>(own, [&](int i) { return values[i]; });
      const float2 pair = {sum_across_fragment(own[0]), sum_across_fragment(own[1])};
      if (threadIdx.x % 4 == 0) reinterpret_cast<float2&>(parts[FOLD][row / 16][column / 16][threadIdx.x % 32 / 4]) = pair;
    });
    sync_cluster_shared_memory();
  }

  template <class Accumulator, class Cursor>
  DEV void store(const GemmWorkTile& tile, const Accumulator* accumulators, Cursor& pipeline) {
    constexpr int PARTIAL_BYTES = Tile::M * Tile::N * sizeof(Accumulator);
    static_assert(PARTIAL_BYTES + Body::FOLDS * sizeof(FragmentSums) <= sizeof(pipeline.stages));
    u8* const partials = pipeline.stages[0];
    const auto parts = reinterpret_cast<FragmentSums*>(partials + PARTIAL_BYTES);
    sync_threads(CONSUMERS_BARRIER, 32 * WARPS);  // until no wgmma reads the stages
    if (16 * warp < Tile::M) {
#pragma unroll
      for (int i = 0; i < Tile::N / 8; ++i) {
        const Accumulator* four = accumulators + 4 * i;
        *reinterpret_cast<Vector<Accumulator, 4>*>(partials + offset_of(16 * warp, 0) + i * HALF_FRAGMENT_BYTES) = {
            four[0], four[1], four[2], four[3]};
      }
    }
    sync_cluster_shared_memory();
    static_for<Body::FOLDS>([&](auto fold) { share_sums<fold, Accumulator>(tile, shared_address(partials), parts); });
    each_fragment(tile, [&](int row, int column) {
      const GemmWorkTile origin = tile.moved(row, 0);
      Fragment fragment, partner;
      Accumulator first[8], second[8];
      fragment.load(p.operands, origin, Tile::matrix_column(column));
      gather_sums<Body::FOLDS>(fragment, parts, row, column);
      sum_splits(first, shared_address(partials) + offset_of(row, column));
      if constexpr (Fragment::HAS_PARTNER) {
        partner.set_sums({fragment.points[0].sums, fragment.points[2].sums});
        const int other = partner_of<Body>(column, Tile::PARTNER_IN_TILE);
        partner.load(p.operands, origin, Tile::matrix_column(other));
        sum_splits(second, shared_address(partials) + offset_of(row, other));
      } else if constexpr (Body::PRODUCTS == 2) {
        sum_splits(second, shared_address(partials) + offset_of(row, column + Tile::COLUMNS));
      }
      fragment.compute(first, second, partner);
      fragment.store(p.operands, origin, Tile::matrix_column(column));
    });
  }

  // A block's shared memory must outlive the other blocks' reads of it.
  DEV void store_tail() { sync_cluster_execution(); }
};
