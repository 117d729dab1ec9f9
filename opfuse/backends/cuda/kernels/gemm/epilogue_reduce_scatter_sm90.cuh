// Hopper's GEMM epilogue for a large tile whose K is split among the blocks of a cluster.
//
// The blocks share out the tile's boxes. Each sends its accumulators for the others' boxes into the stages that their
// main loops have drained, and finishes its own from registers, as an unsplit tile's are. A cluster's blocks are
// resident together, so none can wait for a block that has not started.
#pragma once
#include "device/packed.cuh"
#include "kernels/gemm/epilogue_sm90.cuh"

template <class Base> struct ReduceScatterEpilogue : ConsumerEpilogue<Base> {
  using ConsumerEpilogue<Base>::slabs;
  using Tile = typename Base::Tile;
  static constexpr int SUBTILES = Base::SUBTILES, BOX_BYTES = Base::BOX_BYTES, MOST_SPLITS = 8;
  // A piece is the least that a block can finish alone: one box, or a slab's four if they are transposed.
  static constexpr int BOXES_IN_PIECE = Base::COLUMN_MAJOR ? 4 : 1, PIECES_DOWN = 4 * Tile::SLABS / BOXES_IN_PIECE;
  static constexpr int PARTIAL_BYTES = 2 * BOX_BYTES;  // of one split's sums for one box
  static_assert(Tile::SLABS_PER_CONSUMER == 1 && Base::BOX_ROWS == 16);
  static_assert(Tile::PRODUCTS == 1 && Base::Body::PARTNER + Base::Body::FOLDS == 0);

  // Returns the most boxes that one block finishes.
  static DEV constexpr int own_boxes(int splits) { return ceil_div(PIECES_DOWN * SUBTILES, splits) * BOXES_IN_PIECE; }

  struct Params {
#include "kernels/gemm/epilogue.py:ReduceScatterParams"
  };

  struct SharedStorage {
    u8 boxes[own_boxes(2)][BOX_BYTES];
    typename Base::RowStorage rows;
    Barrier arrived[Tile::CONSUMERS];  // the input and the other splits' sums, for a consumer's boxes
  };

  struct Place {
    u32 split, box;  // the block that finishes a box, and its number there
  };

  const Params& p;
  SharedStorage& shared;
  Barrier& arrived;

  DEV ReduceScatterEpilogue(const Params& p, SharedStorage& shared, int group, int warp)
      : ConsumerEpilogue<Base>(p.base, shared.rows, group, warp),
        p(p),
        shared(shared),
        arrived(shared.arrived[group]) {}

  static DEV void init(SharedStorage& shared) {
    for (Barrier& each : shared.arrived) each.init(4);
    Barrier::publish_inits();
  }
  static DEV void prefetch_input(const Params&, const GemmWorkTile&) {}
  template <bool, class Cursor> static DEV void producer_load(const Params&, const GemmWorkTile&, Cursor&) {}
  DEV void wait_for_borrowed_stage() {}

  DEV u32 splits() const { return u32(p.splits.size); }
  DEV u32 own_split() const { return cluster_rank() / p.patch_blocks; }
  static DEV constexpr int columns_of(int subtile) { return least(Base::COLUMNS - 64 * subtile, 64); }

  // Calls step(subtile, place) for each of this warp's boxes. The pieces are dealt out in turn, and each subtile starts
  // one further down, so that a warp's boxes are spread over the blocks.
  template <class Step> DEV void each_box(Step step) const {
    const u32 warp = slabs[0].first_row() / 16;
    static_for<SUBTILES>([&](auto subtile) {
      u32 piece = subtile * PIECES_DOWN + (warp / BOXES_IN_PIECE + subtile) % PIECES_DOWN;
      const u32 split = divide(piece, p.splits);
      step(subtile, Place{split, piece * BOXES_IN_PIECE + warp % BOXES_IN_PIECE});
    });
  }

  // Also starts loading the TMA_TILE input of this block's boxes, and counts the bytes that they wait for.
  DEV void load_broadcasts(const GemmWorkTile& tile) {
    ConsumerEpilogue<Base>::load_broadcasts(tile);
    if (elect_one()) {
      u32 bytes = 0;
      each_box([&](auto subtile, Place place) {
        if (place.split != own_split()) return;
        bytes += (splits() - 1) * columns_of(subtile) * (PARTIAL_BYTES / 64);
        const int row = slabs[0].first_row();
        if (!Base::TMA_LOADS || !Base::has_box(subtile, row)) return;
        bytes += BOX_BYTES;
        p.base.input.load(shared_address(shared.boxes[place.box]), arrived,
                          Base::input_coordinates(p.base, tile, subtile, row));
      });
      arrived.arrive_expecting(bytes);
    }
    __syncwarp();
  }

  // Returns the offset in the stages of this lane's first four sums from one of a box's other splits.
  DEV u32 partials_of(Place place, u32 split) const {
    return (place.box * (splits() - 1) + split - (split > place.split)) * PARTIAL_BYTES + threadIdx.x % 32 * 16;
  }

  template <class Accumulator> DEV void send_partials(const Accumulator* accumulators, u32 stages) const {
    each_box([&](auto subtile, Place place) {
      if (place.split == own_split()) return;
      const u32 block = place.split * u32(p.patch_blocks.size) + cluster_rank() % p.patch_blocks;
      const u32 target = address_in_block(stages + partials_of(place, own_split()), block);
      const u32 barrier = address_in_block(arrived.address(), block);
#pragma unroll
      for (int i = 0; i < columns_of(subtile) / 8; ++i)
        send_four(target + i * 32 * 16, accumulators + 32 * subtile + 4 * i, barrier);
    });
  }

  // Adds the other splits' sums to a box's COUNT accumulators. Tiles may overlap at an edge, where different blocks
  // must get the same bits, so all add in the order of the splits.
  template <int COUNT, class Accumulator> DEV void add_partials(Accumulator* own, Place place, const u8* stages) const {
    const auto add = [&](Accumulator* sums, u32 split, bool is_first) {
      const auto terms = reinterpret_cast<const Packed<Accumulator, 4>*>(stages + partials_of(place, split));
#pragma unroll
      for (int i = 0; i < COUNT; i += 4) {
        const Packed<Accumulator, 4> four = terms[8 * i];
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i + j] = is_first ? four.at(j) : op::add(sums[i + j], four.at(j));
      }
    };
    if (place.split > 0) {
      Accumulator earlier[COUNT];
      add(earlier, 0, true);
#pragma unroll 1
      for (u32 split = 1; split < place.split; ++split) add(earlier, split, false);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) own[i] = op::add(earlier[i], own[i]);
    }
#pragma unroll 1
    for (u32 split = place.split + 1; split < splits(); ++split) add(own, split, false);
  }

  template <class Accumulator, class Cursor>
  DEV void store(const GemmWorkTile& tile, Accumulator* accumulators, Cursor& pipeline) {
    static_for<MOST_SPLITS>([](auto others) {
      static_assert(own_boxes(others + 1) * others * PARTIAL_BYTES <= sizeof(Cursor::stages));
    });
    sync_cluster_execution();  // until no wgmma reads the stages
    send_partials(accumulators, shared_address(pipeline.stages));
    arrived.wait(0);
    each_box([&](auto subtile, Place place) {
      if (place.split != own_split()) return;
      const u32 buffer = shared_address(shared.boxes[place.box]) - slabs[0].first_row() * SWIZZLE_BYTES;
      add_partials<columns_of(subtile) / 2>(accumulators + 32 * subtile, place, pipeline.stages[0]);
      this->template finish_subtile<subtile>(tile, buffer, accumulators);
    });
#pragma unroll
    for (int i = 0; i < Tile::N / 2; ++i) accumulators[i] = 0;  // or ptxas moves them while wgmma is in flight
  }
};
