// Hopper's two GEMM epilogues. Both work in subtiles of 64 columns, each a swizzled tile in shared memory: TMA loads
// an input there, such as a residual, and the consumers overwrite it with an output. Each warp then stores its own
// 16 rows by TMA, so that warps need not wait for one another.
#pragma once
#include "device/hopper.cuh"
#include "kernels/gemm/epilogue.cuh"

// What the two share: the broadcast inputs, and the work on one subtile.
// With RAGGED, a work tile's valid rows may end before the tensor's do, where TMA would not clip a store.
template <class Body_, class Tile_, class InputAccess_, class OutputAccess, bool RAGGED> struct HopperEpilogue {
  using Body = Body_;
  using Tile = Tile_;
  using InputAccess = InputAccess_;
  using Fragment = EpilogueFragment<Body, InputAccess, OutputAccess>;
  static constexpr int COLUMNS = Tile::COLUMNS, SUBTILES = ceil_div(COLUMNS, 64);
  static constexpr int SUBTILE_BYTES = Tile::M * SWIZZLE_BYTES, ROW_INPUTS = InputAccess::count(ROW_BROADCAST);
  static constexpr bool TMA_LOADS = InputAccess::count(TMA_TILE), TMA_STORES = OutputAccess::count(TMA_TILE);
  static_assert(Tile::PRODUCTS == Body::PRODUCTS && Tile::PARTNER == Body::PARTNER);
  static_assert(Tile::M % 64 == 0 || !(TMA_LOADS || TMA_STORES));

  struct Params {
#include "kernels/gemm/epilogue.py:HopperEpilogueParams"
  };
  using RowStorage = float2[Tile::CONSUMERS][greatest(ROW_INPUTS, 1)][COLUMNS / 2];

  const Params& p;
  RowStorage& rows;
  const int group;                            // which 64 rows of the tile
  Values<typename Body::Inputs> incoming[2];  // broadcast inputs of the tile that is in its main loop
  Values<typename Body::Inputs> per_row[2];   // COLUMN_BROADCAST inputs of the tile that is stored next

  DEV int thread() const { return threadIdx.x % WARPGROUP; }
  DEV int first_row() const { return group * 64 + thread() / 32 * 16; }  // of this warp, in the tile
  DEV bool leads_warp() const { return threadIdx.x % 32 == 0; }

  // Returns the TMA coordinates of a subtile of the TMA_TILE input.
  static DEV int4 input_coordinates(const Params& p, const GemmWorkTile& tile, int subtile, int first_row = 0) {
    int4 at = {};
    static_for<Body::Inputs::COUNT>([&](auto i) {
      if constexpr (InputAccess::at(i) == TMA_TILE)
        at = tile.tma_coordinates(p.operands.all[i].strides, tile.column + subtile * 64, tile.row + first_row);
    });
    return at;
  }

  // Starts loading the broadcast inputs. It runs before the main loop, which hides the latency.
  DEV void load_broadcasts(const GemmWorkTile& tile) {
    static_for<Body::Inputs::COUNT>([&](auto i) {
      constexpr bool IS_ROW = InputAccess::at(i) == ROW_BROADCAST;
      if constexpr (IS_ROW || InputAccess::at(i) == COLUMN_BROADCAST) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const int row = least(tile.row + first_row() + thread() % 32 / 4 + 8 * j, tile.row_end - 1);
          const int column = least(tile.column + Tile::matrix_column(2 * thread() + j), p.operands.n() - 1);
          const int where[] = {tile.outer, tile.inner, IS_ROW ? 0 : row, IS_ROW ? column : 0};
          get<i>(incoming[j]) = widen(*p.operands.all[i].template address<typename Fragment::template In<i>>(where));
        }
      }
    });
  }

  // Replaces the previous tile's broadcast inputs with those just loaded. That tile must have been stored.
  DEV void commit_broadcasts() {
    per_row[0] = incoming[0], per_row[1] = incoming[1];
    if constexpr (ROW_INPUTS > 0) {
      sync_threads(1 + group, WARPGROUP);  // until no warp reads the previous tile's
      static_for<Body::Inputs::COUNT>([&](auto i) {
        if constexpr (InputAccess::at(i) == ROW_BROADCAST)
          if (thread() < COLUMNS / 2)
            rows[group][InputAccess::count(ROW_BROADCAST, i)][thread()] = {get<i>(incoming[0]), get<i>(incoming[1])};
      });
      sync_threads(1 + group, WARPGROUP);
    }
  }

  DEV void load_inputs(Fragment& fragment, const GemmWorkTile& tile, int column, u32 address) {
    fragment.load(p.operands, tile.moved(first_row(), 0), Tile::matrix_column(column));
    static_for<Body::Inputs::COUNT>([&](auto i) {
      constexpr Access HOW = InputAccess::at(i);
      u32 pairs[4];
      float2 two[2];
      if constexpr (HOW == TMA_TILE) load_fragment(pairs, address);
      if constexpr (HOW == ROW_BROADCAST) {
        const auto* row = rows[group][InputAccess::count(ROW_BROADCAST, i)] + column / 2 + thread() % 4;
        two[0] = row[0], two[1] = row[4];
      }
#pragma unroll
      for (int point = 0; point < 8; ++point) {
        auto& input = get<i>(fragment.points[point].inputs);
        if constexpr (HOW == TMA_TILE) input = unpack<typename Fragment::template In<i>>(pairs[point / 2], point % 2);
        if constexpr (HOW == COLUMN_BROADCAST) input = get<i>(per_row[point / 2 % 2]);
        if constexpr (HOW == ROW_BROADCAST) input = point % 2 ? two[point / 4].y : two[point / 4].x;
      }
    });
  }

  // Writes a fragment of the TMA_TILE output to shared memory.
  DEV void stage_output(Fragment& fragment, u32 address) {
    static_for<Body::Outputs::COUNT>([&](auto i) {
      if constexpr (OutputAccess::at(i) == TMA_TILE) {
        u32 pairs[4];
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
          pairs[pair] = pack<typename Fragment::template Out<i>>(get<i>(fragment.points[2 * pair].outputs),
                                                                 get<i>(fragment.points[2 * pair + 1].outputs));
        store_fragment(address, pairs);
      }
    });
  }

  // TMA stores whole boxes, so it cannot store a subtile that has columns or rows of another tile.
  static DEV constexpr bool has_all_columns(int subtile) { return COLUMNS % 64 == 0 || subtile < COLUMNS / 64; }
  DEV bool lacks_rows(const GemmWorkTile& tile) const { return RAGGED && tile.row + first_row() + 16 > tile.row_end; }

  // Computes COUNT fragments of a subtile, which lies at `buffer`: all the loads first, and then the arithmetic.
  // accumulator_at(i) returns the thread's accumulator i, counted from the start of the subtile.
  template <int FIRST, int COUNT, class AccumulatorAt>
  DEV void compute_fragments(const GemmWorkTile& tile, int subtile, u32 buffer, AccumulatorAt accumulator_at) {
    Fragment fragments[COUNT];
    auto address = [&](int i) { return buffer + fragment_offset(first_row(), FIRST + i); };
#pragma unroll
    for (int i = 0; i < COUNT; ++i) load_inputs(fragments[i], tile, subtile * 64 + (FIRST + i) * 16, address(i));
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int own = (FIRST + i) * 16, column = subtile * 64 + own;
      int other = own + (Body::PRODUCTS - 1) * COLUMNS;
      Fragment partner;
      if constexpr (Body::PARTNER > 1) {
        other = partner_of<Body>(column, Tile::PARTNER_IN_TILE) - subtile * 64;
        int partner_column = subtile * 64 + other;
        if (other < 0) forget(partner_column);  // or the compiler keeps an earlier subtile's terms, and spills
        load_inputs(partner, tile, partner_column, 0);
      }
      decltype(accumulator_at(0)) first[8], second[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) first[j] = accumulator_at(own / 2 + j), second[j] = accumulator_at(other / 2 + j);
      fragments[i].compute(first, second, partner);
      const GemmWorkTile origin = tile.moved(first_row(), 0);
      const int right = Tile::matrix_column(column);
      if (lacks_rows(tile)) {
        if constexpr (RAGGED) fragments[i].template store<GLOBAL_STRIDED>(p.operands, origin, right);
      } else if (has_all_columns(subtile)) {
        fragments[i].store(p.operands, origin, right);
        stage_output(fragments[i], address(i));
      } else {
        fragments[i].template store<GLOBAL_PAIRS>(p.operands, origin, right);
      }
    }
  }

  // Starts the TMA store of this warp's rows of a subtile.
  DEV void store_subtile(const GemmWorkTile& tile, int subtile, u32 buffer) {
    if (!TMA_STORES || !has_all_columns(subtile) || lacks_rows(tile)) return;
    fence_for_async_reads();
    __syncwarp();
    if (leads_warp())
      p.output.store(buffer + first_row() * SWIZZLE_BYTES,
                     {tile.column + subtile * 64, tile.row + first_row(), tile.inner, tile.output_outer});
  }

  // Shared memory must outlive the stores that read it.
  DEV void store_tail() {
    if constexpr (TMA_STORES) wait_for_store_reads<0>();
  }
};

// Runs straight after the main loop, so the tensor cores are idle during its arithmetic. It keeps its subtiles in
// stages borrowed from the main loop's pipeline, while the other stages fill with the next tile's operands.
template <class Base> struct NonOverlappedEpilogue : Base {
  using Body = typename Base::Body;
  using Params = typename Base::Params;
  static constexpr bool IS_DEFERRED = false, BORROWS_STAGES = Base::TMA_LOADS || Base::TMA_STORES;
  static constexpr int SUBTILES = Base::SUBTILES, SUBTILE_BYTES = Base::SUBTILE_BYTES;
  template <class Cursor> static constexpr int PER_STAGE = least(2, Cursor::STAGE_BYTES / SUBTILE_BYTES);

  struct SharedStorage {
    typename Base::RowStorage rows;
  };

  DEV NonOverlappedEpilogue(const Params& p, SharedStorage& shared, int group) : Base{p, shared.rows, group} {}
  static DEV void init(SharedStorage&) {}

  static DEV void producer_prefetch(const Params& p, const GemmWorkTile& tile) {
    if constexpr (Base::TMA_LOADS)
      for (int i = 0; i < SUBTILES; ++i) p.input.prefetch_to_l2(Base::input_coordinates(p, tile, i));
  }

  // Acquires the stages that store() will use, and loads the TMA_TILE input into them if there is one.
  template <class Cursor> static DEV void producer_load(const Params& p, const GemmWorkTile& tile, Cursor& pipeline) {
    for (int first = 0; BORROWS_STAGES && first < SUBTILES; first += PER_STAGE<Cursor>, pipeline.advance()) {
      const int count = Base::TMA_LOADS ? least(PER_STAGE<Cursor>, SUBTILES - first) : 0;
      Barrier& full = pipeline.acquire(count * SUBTILE_BYTES);
      for (int i = 0; i < count; ++i)
        p.input.load(pipeline.stage() + i * SUBTILE_BYTES, full, Base::input_coordinates(p, tile, first + i));
    }
  }

  template <int SUBTILE, class AccumulatorAt>
  DEV void compute_subtile(const GemmWorkTile& tile, u32 buffer, AccumulatorAt accumulator_at) {
    // As many fragments are in flight at once as their inputs leave registers for.
    constexpr int FRAGMENTS = least(Base::COLUMNS - SUBTILE * 64, 64) / 16;
    constexpr int INPUTS = Body::Inputs::COUNT - Base::InputAccess::count(COLUMN_BROADCAST) + (Body::PARTNER ? 3 : 0);
    constexpr int MOST = INPUTS <= 1 || (INPUTS <= 2 && Base::Tile::N <= 128) ? 4 : INPUTS <= 3 ? 2 : 1;
    constexpr int BATCH = FRAGMENTS % 2 ? 1 : least(FRAGMENTS, MOST);
    static_for<FRAGMENTS / BATCH>([&](auto batch) {
      this->template compute_fragments<BATCH * batch, BATCH>(tile, SUBTILE, buffer, accumulator_at);
    });
    this->store_subtile(tile, SUBTILE, buffer);
  }

  // It returns still holding its last stage, which the next main loop releases after wait_for_borrowed_stage().
  template <class Accumulator, class Cursor>
  DEV void store(const GemmWorkTile& tile, const Accumulator* accumulators, Cursor& pipeline) {
    static_for<SUBTILES>([&](auto subtile) {
      constexpr int IN_STAGE = subtile % PER_STAGE<Cursor>;
      constexpr bool ENDS_STAGE = IN_STAGE == PER_STAGE<Cursor> - 1 || subtile == SUBTILES - 1;
      if (BORROWS_STAGES && IN_STAGE == 0) pipeline.wait_until_full();
      compute_subtile<subtile>(tile, pipeline.stage() + IN_STAGE * SUBTILE_BYTES,
                               [&](int i) { return accumulators[32 * subtile + i]; });
      if constexpr (BORROWS_STAGES && IN_STAGE == 0 && subtile > 0) {
        wait_for_store_reads<Base::has_all_columns(subtile)>();  // all but this subtile's own store, if it made one
        pipeline.release_held();
      }
      if (BORROWS_STAGES && ENDS_STAGE) pipeline.hold_and_advance();
    });
  }

  DEV void wait_for_borrowed_stage() {
    if constexpr (BORROWS_STAGES) wait_for_store_reads<0>();
  }
};

// Runs a fragment at a time between the k-tiles of the next main loop, while the tensor cores work on those. Until
// then the accumulators are saved in half as many registers, rounded to the matmul's 16-bit result type. It has two
// subtile buffers of its own, and each warp loads its own rows of them, so the producer does nothing for it.
template <class Base> struct DeferredEpilogue : Base {
  using Params = typename Base::Params;
  using Saved = typename Base::Body::Accumulator;
  static constexpr bool IS_DEFERRED = true;
  static constexpr int FRAGMENTS = Base::COLUMNS / 16, SUBTILES = Base::SUBTILES;
  static constexpr int WARPS = 4 * Base::Tile::CONSUMERS, SAVED_PAIRS = Base::Tile::N / 4;
  static_assert(Base::Body::PARTNER == 0 && Base::COLUMNS % 64 == 0);

  struct SharedStorage {
    u8 buffers[2][Base::SUBTILE_BYTES];
    typename Base::RowStorage rows;
    Barrier loaded[WARPS][2];
  };

  SharedStorage& shared;
  GemmWorkTile saved_tile = {};
  u32 saved[SAVED_PAIRS] = {};
  u32 parities = 0;  // a bit for each of this warp's two barriers

  DEV DeferredEpilogue(const Params& p, SharedStorage& shared, int group)
      : Base{p, shared.rows, group}, shared(shared) {}

  static DEV void init(SharedStorage& shared) {
    for (int i = 0; i < 2 * WARPS; ++i) shared.loaded[i / 2][i % 2].init(1);
  }

  static DEV void producer_prefetch(const Params&, const GemmWorkTile&) {}
  template <class Cursor> static DEV void producer_load(const Params&, const GemmWorkTile&, Cursor&) {}

  DEV u32 buffer(int subtile) const { return shared_address(shared.buffers[subtile % 2]); }
  DEV Barrier& loaded(int subtile) const { return shared.loaded[this->first_row() / 16][subtile % 2]; }

  DEV void load_subtile(const GemmWorkTile& tile, int subtile) {
    if (!Base::TMA_LOADS || subtile >= SUBTILES || !this->leads_warp()) return;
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
