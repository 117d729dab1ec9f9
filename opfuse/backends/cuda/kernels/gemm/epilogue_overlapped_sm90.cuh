// Hopper's GEMM epilogues that run while the tensor cores work on the next tile. They have buffers of their own, and
// each warp loads its own boxes of them, so the producer does nothing for them.
#pragma once
#include "kernels/gemm/epilogue_sm90.cuh"

// Runs a fragment at a time between the k-tiles of the next main loop, while the tensor cores work on those. Until
// then the accumulators are saved in half as many registers, rounded to the matmul's 16-bit result type. It has two
// subtile buffers.
template <class Base> struct DeferredEpilogue : Base {
  using Params = typename Base::Params;
  using Saved = typename Base::Body::Accumulator;
  static constexpr bool IS_DEFERRED = true;
  static constexpr int FRAGMENTS = Base::COLUMNS / 16, SUBTILES = Base::SUBTILES;
  static constexpr int WARPS = 4 * Base::Tile::CONSUMERS, SAVED_PAIRS = Base::Tile::N / 4;
  static_assert(Base::Body::PARTNER + Base::Body::FOLDS == 0 && Base::COLUMNS % 64 == 0 && !Base::COLUMN_MAJOR);

  struct SharedStorage {
    u8 buffers[2][Base::SUBTILE_BYTES];
    typename Base::RowStorage rows;
    Barrier loaded[WARPS][2];
  };

  SharedStorage& shared;
  GemmWorkTile saved_tile = {};
  u32 saved[SAVED_PAIRS] = {};
  u32 parities = 0;  // a bit for each of this warp's two barriers

  DEV DeferredEpilogue(const Params& p, SharedStorage& shared, int group, int warp)
      : Base{p, shared.rows, group, warp}, shared(shared) {}

  static DEV void init(SharedStorage& shared) {
    for (int i = 0; i < 2 * WARPS; ++i) shared.loaded[i / 2][i % 2].init(1);
  }

  static DEV void prefetch_input(const Params& p, const GemmWorkTile& tile) {
    Base::template prefetch_input<16>(p, tile);
  }
  template <bool, class Cursor> static DEV void producer_load(const Params&, const GemmWorkTile&, Cursor&) {}

  DEV u32 buffer(int subtile) const { return shared_address(shared.buffers[subtile % 2]); }
  DEV Barrier& loaded(int subtile) const { return shared.loaded[this->first_row() / 16][subtile % 2]; }

  DEV void load_subtile(const GemmWorkTile& tile, int subtile) {
    if (!Base::TMA_LOADS || subtile >= SUBTILES || !elect_one()) return;
    loaded(subtile).arrive_expecting(16 * SWIZZLE_BYTES);
    this->p.input.load(buffer(subtile) + this->first_row() * SWIZZLE_BYTES, loaded(subtile),
                       Base::input_coordinates(this->p, tile, subtile, this->first_row()));
  }

  DEV void wait_for_subtile(int subtile) {
    loaded(subtile).wait(parities >> subtile % 2 & 1);
    parities ^= 1 << subtile % 2;
  }

  // Prefetches this warp's rows of the TMA_TILE input to L2.
  DEV void prefetch(const GemmWorkTile& tile) {
    const int subtile = threadIdx.x % 32;
    if (Base::TMA_LOADS && subtile < SUBTILES)
      this->p.input.prefetch_to_l2(Base::input_coordinates(this->p, tile, subtile, this->first_row()));
  }

  // Starts loading the first two subtiles. The previous tile must have been stored.
  DEV void load(const GemmWorkTile& tile) {
    wait_for_store_reads<0>();
    load_subtile(tile, 0), load_subtile(tile, 1);
  }

  DEV void save(const GemmWorkTile& tile, const f32* accumulators) {
    saved_tile = tile;
#pragma unroll
    for (int i = 0; i < SAVED_PAIRS; ++i) saved[i] = pack<Saved>(accumulators[2 * i], accumulators[2 * i + 1]);
  }

  // Computes and stores the saved tile, and calls before_fragment(number) before each fragment. Unrolling the subtiles
  // would take seconds to compile, and registers cannot be indexed, so the saved values shift down after each.
  template <class BeforeFragment> DEV void store_saved(BeforeFragment before_fragment) {
#pragma unroll 1
    for (int subtile = 0; subtile < SUBTILES; ++subtile) {
      static_for<4>([&](auto i) {
        before_fragment(4 * subtile + i);
        if (Base::TMA_LOADS && i == 0) wait_for_subtile(subtile);
        this->template compute_fragments<i, 1>(saved_tile, subtile, buffer(subtile),
                                               [&](int j) { return unpack<Saved>(saved[j / 2], j % 2); });
        if (i == 0 && subtile > 0 && subtile + 1 < SUBTILES) {  // by now the store from the other buffer has read it
          wait_for_store_reads<0>();
          load_subtile(saved_tile, subtile + 1);
        }
      });
      this->store_subtile(saved_tile, subtile, buffer(subtile));
#pragma unroll
      for (int i = 16; i < SAVED_PAIRS; ++i) saved[i - 16] = saved[i];
    }
  }
};

// Runs on one consumer's whole tile during the other consumer's main loop. Tiles use the BUFFERS in rotation, and the
// consumer that has emptied one loads the input of its next tile. With two buffers that load starts a main loop
// earlier, which a short K needs. With one, the pipeline has more stages.
template <class Base, int BUFFERS_> struct PingPongEpilogue : ConsumerEpilogue<Base> {
  using ConsumerEpilogue<Base>::slabs;
  using Params = typename Base::Params;
  using Tile = typename Base::Tile;
  static constexpr bool USES_BUFFERS = Base::TMA_LOADS || Base::TMA_STORES;
  static constexpr int BUFFERS = BUFFERS_, SUBTILES = Base::SUBTILES;
  static_assert(Tile::PING_PONG && Tile::SLABS == 2);

  struct SharedStorage {
    u8 buffers[BUFFERS][SUBTILES][Base::SUBTILE_BYTES];
    typename Base::RowStorage rows[2];
    Barrier ready[2];  // for each consumer: the buffer of its next tile is free, and holds the input
  };

  SharedStorage& shared;

  DEV PingPongEpilogue(const Params& p, SharedStorage& shared, int consumer, int warp)
      : ConsumerEpilogue<Base>(p, shared.rows[consumer], 0, warp), shared(shared) {}

  static DEV void init(SharedStorage& shared) { shared.ready[0].init(4), shared.ready[1].init(4); }
  static DEV void prefetch_input(const Params& p, const GemmWorkTile& tile) {
    Base::template prefetch_input<16>(p, tile);
  }
  template <bool, class Cursor> static DEV void producer_load(const Params&, const GemmWorkTile&, Cursor&) {}

  DEV u32 buffer(u32 turn, int subtile) const { return shared_address(shared.buffers[turn % BUFFERS][subtile]); }

  // Prefetches this warp's rows of the TMA_TILE input to L2.
  DEV void prefetch(const GemmWorkTile& tile) {
    const int subtile = threadIdx.x % 32 / 2, row = slabs[0].first_row() + threadIdx.x % 2 * 64;
    if (Base::TMA_LOADS && subtile < SUBTILES && Base::has_box(subtile, row))
      slabs[0].p.input.prefetch_to_l2(Base::input_coordinates(slabs[0].p, tile, subtile, row));
    __syncwarp();
  }

  // Hands this consumer's buffer to the block's tile number `turn`, and starts loading that tile's input into it.
  DEV void load(const GemmWorkTile& tile, u32 turn) {
    if constexpr (!USES_BUFFERS) return;
    if constexpr (Base::COLUMN_MAJOR && !Base::TMA_STORES) slabs[0].sync_warpgroup();  // all warps read every box
    wait_for_store_reads<0>();
    if (!elect_one()) return;
    const Params& p = slabs[0].p;
    const int row = slabs[0].first_row();
    const int subtiles = Base::TMA_LOADS ? SUBTILES - !Base::has_box(SUBTILES - 1, row) : 0;
    Barrier& ready = shared.ready[turn % 2];
    ready.arrive_expecting(2 * subtiles * Base::BOX_BYTES);
    for (int box = 0; box < 2 * subtiles; ++box)
      p.input.load(buffer(turn, box / 2) + (row + box % 2 * 64) * SWIZZLE_BYTES, ready,
                   Base::input_coordinates(p, tile, box / 2, row + box % 2 * 64));
  }

  template <class Accumulator> DEV void store(const GemmWorkTile& tile, u32 turn, Accumulator* accumulators) {
    if constexpr (USES_BUFFERS) shared.ready[turn % 2].wait(turn / 2 % 2);
    static_for<SUBTILES>(
        [&](auto subtile) { this->template finish_subtile<subtile>(tile, buffer(turn, subtile), accumulators); });
    this->release(accumulators);
  }
};
