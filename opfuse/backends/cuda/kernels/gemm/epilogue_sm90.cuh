// Hopper's GEMM: two ways to turn a tile's sums into results. Both overwrite the residual with the result in
// shared memory, where each warp sends its own 16 rows off by TMA, so that warps need not wait for one another.
#pragma once
#include "kernels/gemm/tile.cuh"

// What the two share: the inputs that are kept on the chip, and the arithmetic.
template <class Layout> struct TileEpilogue {
  using Body = typename Layout::Body;
  using InputAccess = typename Layout::InputAccess;
  using OutputAccess = typename Layout::OutputAccess;
  using Fragment = EpilogueFragment<Body, InputAccess, OutputAccess>;
  static constexpr int COLUMNS = Layout::COLUMNS;

  const typename Layout::Params& p;
  typename Layout::Shared& shared;
  const int group;                                     // which 64 rows of the tile
  Values<typename Body::Inputs> early[2], columns[2];  // ROW and COLUMN inputs, as loaded; the latter, as used

  DEV int thread() const { return threadIdx.x % WARPGROUP; }
  DEV int first_row() const { return group * 64 + thread() / 32 * 16; }  // of this warp, in the tile
  DEV bool leads_warp() const { return threadIdx.x % 32 == 0; }

  // Before the tile's products.
  DEV void load_early(const GemmTile& tile) {
    static_for<Body::Inputs::COUNT>([&](auto i) {
      constexpr Access HOW = InputAccess::at(i);
      if constexpr (HOW == ROW || HOW == COLUMN) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const int row = least(tile.row + first_row() + thread() % 32 / 4 + 8 * j, p.problem.m() - 1);
          const int column = least(tile.column + Layout::spread(2 * thread() + j), p.problem.n() - 1);
          const int where[] = {tile.outer, tile.inner, HOW == ROW ? 0 : row, HOW == ROW ? column : 0};
          get<i>(early[j]) =
              widen(*p.problem.operands.input(i).template address<typename Fragment::template In<i>>(where));
        }
      }
    });
  }

  // After them, once the tile before is finished.
  DEV void adopt_early() {
    columns[0] = early[0], columns[1] = early[1];
    if constexpr (Layout::ROW_INPUTS > 0) {
      sync_threads(1 + group, WARPGROUP);  // the last tile's are no longer read
      static_for<Body::Inputs::COUNT>([&](auto i) {
        if constexpr (InputAccess::at(i) == ROW)
          if (thread() < COLUMNS / 2)
            shared.rows[group][InputAccess::count(ROW, i)][thread()] = {get<i>(early[0]), get<i>(early[1])};
      });
      sync_threads(1 + group, WARPGROUP);
    }
  }

  DEV void load_inputs(Fragment& fragment, const GemmTile& tile, int column, u32 address) {
    fragment.load(p.problem, {tile.outer, tile.inner, tile.row + first_row(), tile.column}, Layout::spread(column));
    static_for<Body::Inputs::COUNT>([&](auto i) {
      constexpr Access HOW = InputAccess::at(i);
      u32 pairs[4];
      float2 two[2];
      if constexpr (HOW == TILE) load_fragment(pairs, address);
      if constexpr (HOW == ROW) {
        const auto* row = shared.rows[group][InputAccess::count(ROW, i)] + column / 2 + thread() % 4;
        two[0] = row[0], two[1] = row[4];
      }
#pragma unroll
      for (int point = 0; point < 8; ++point) {
        auto& input = get<i>(fragment.points[point].inputs);
        if constexpr (HOW == TILE) input = unpack<typename Fragment::template In<i>>(pairs[point / 2], point % 2);
        if constexpr (HOW == COLUMN) input = get<i>(columns[point / 2 % 2]);
        if constexpr (HOW == ROW) input = point % 2 ? two[point / 4].y : two[point / 4].x;
      }
    });
  }

  DEV void stage_result(Fragment& fragment, u32 address) {
    static_for<Body::Outputs::COUNT>([&](auto i) {
      if constexpr (OutputAccess::at(i) == TILE) {
        u32 pairs[4];
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
          pairs[pair] = pack<typename Fragment::template Out<i>>(get<i>(fragment.points[2 * pair].outputs),
                                                                 get<i>(fragment.points[2 * pair + 1].outputs));
        store_fragment(address, pairs);
      }
    });
  }

  // TMA would store a slab that the tile only partly covers on into the next tile.
  static DEV constexpr bool is_whole(int slab) { return COLUMNS % 64 == 0 || slab < COLUMNS / 64; }

  // COUNT fragments of slab `index`: all the loads, then all the arithmetic. `sum_at` gives the thread's sums,
  // counted from the slab's first.
  template <int FIRST, int COUNT, class Sums>
  DEV void finish_fragments(const GemmTile& tile, int index, u32 slab, Sums sum_at) {
    Fragment fragments[COUNT];
    auto address = [&](int i) { return slab + fragment_offset(first_row(), FIRST + i); };
#pragma unroll
    for (int i = 0; i < COUNT; ++i) load_inputs(fragments[i], tile, index * 64 + (FIRST + i) * 16, address(i));
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int own = (FIRST + i) * 16, column = index * 64 + own;
      int other = own + (Body::PRODUCTS - 1) * COLUMNS;
      Fragment partner;
      if constexpr (Body::PARTNER > 1) {
        other = partner_of<Body>(column, Layout::TO_PARTNER) - index * 64;
        load_inputs(partner, tile, index * 64 + other, 0);
      }
      decltype(sum_at(0)) own_sums[8], other_sums[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) own_sums[j] = sum_at(own / 2 + j), other_sums[j] = sum_at(other / 2 + j);
      fragments[i].compute(own_sums, other_sums, partner);
      const int4 corner = {tile.out_outer, tile.inner, tile.row + first_row(), tile.column};
      if (is_whole(index)) {
        fragments[i].store(p.problem, corner, Layout::spread(column));
        stage_result(fragments[i], address(i));
      } else {
        fragments[i].template store<PAIRS>(p.problem, corner, Layout::spread(column));
      }
    }
  }

  DEV void send_slab(const GemmTile& tile, int index, u32 slab) {
    if (!Layout::STORES_TILE || !is_whole(index)) return;
    fence_for_async_reads();
    __syncwarp();
    if (leads_warp())
      p.tile_out.store(slab + first_row() * SWIZZLE_BYTES,
                       {tile.column + index * 64, tile.row + first_row(), tile.inner, tile.out_outer});
  }
};

// Runs straight after the products, in the next stages of the ring, which the producer has filled with the residual.
// Meanwhile the other stages are already filling with the next tile's operands.
template <class Layout> struct PromptEpilogue : TileEpilogue<Layout> {
  using Body = typename Layout::Body;

  template <int SLAB, class Sums> DEV void finish_slab(const GemmTile& tile, u32 slab, Sums sum_at) {
    constexpr int FRAGMENTS = least(Layout::COLUMNS - SLAB * 64, 64) / 16;
    constexpr int INPUTS = Body::Inputs::COUNT - Layout::InputAccess::count(COLUMN) + (Body::PARTNER ? 3 : 0);
    constexpr int MOST = INPUTS <= 1 || (INPUTS <= 2 && Layout::TILE_N <= 128) ? 4 : INPUTS <= 3 ? 2 : 1;
    constexpr int BATCH = FRAGMENTS % 2 ? 1 : least(FRAGMENTS, MOST);
    static_for<FRAGMENTS / BATCH>(
        [&](auto batch) { this->template finish_fragments<BATCH * batch, BATCH>(tile, SLAB, slab, sum_at); });
    this->send_slab(tile, SLAB, slab);
  }

  template <class Sum> DEV void finish(const GemmTile& tile, typename Layout::Cursor& ring, const Sum* sums) {
    static_for<Layout::RESULT_SLABS>([&](auto index) {
      constexpr int IN_STAGE = index % Layout::SLABS_PER_STAGE;
      constexpr bool ENDS_STAGE = IN_STAGE == Layout::SLABS_PER_STAGE - 1 || index == Layout::RESULT_SLABS - 1;
      if (Layout::BORROWS_STAGES && IN_STAGE == 0) ring.wait_until_full();
      finish_slab<index>(tile, ring.stage() + IN_STAGE * Layout::A_SLAB, [&](int i) { return sums[32 * index + i]; });
      if constexpr (Layout::BORROWS_STAGES && IN_STAGE == 0 && index > 0) {
        wait_for_store_reads<TileEpilogue<Layout>::is_whole(index)>();
        ring.release_held();
      }
      if (Layout::BORROWS_STAGES && ENDS_STAGE) ring.hold_and_advance();
    });
  }
};

// Runs a fragment at a time between the next tile's steps of K, while the tensor cores work on those. The sums wait
// in half the registers, rounded to the product's 16-bit type. Each warp fetches its own rows of the residual.
template <class Layout> struct DeferredEpilogue : TileEpilogue<Layout> {
  using Product = typename Layout::Body::Product;
  static constexpr int FRAGMENTS = Layout::COLUMNS / 16, SLABS = Layout::RESULT_SLABS;

  GemmTile tile;
  u32 held[Layout::TILE_N / 4];
  u32 parities = 0;  // a bit for each of the two slabs of staging

  DEV u32 staging(int slab) const { return shared_address(this->shared.staging[slab % 2]); }
  DEV Barrier& arrival(int slab) const { return this->shared.staged[this->first_row() / 16][slab % 2]; }

  DEV void fetch(const GemmTile& of, int slab) {
    if (!Layout::LOADS_TILE || slab >= SLABS || !this->leads_warp()) return;
    arrival(slab).arrive_expecting(16 * SWIZZLE_BYTES);
    this->p.tile_in.load(staging(slab) + this->first_row() * SWIZZLE_BYTES, arrival(slab),
                         Layout::tile_in_box(this->p, of, slab, this->first_row()));
  }

  DEV void wait_for_residual(int slab) {
    arrival(slab).wait(parities >> slab % 2 & 1);
    parities ^= 1 << slab % 2;
  }

  DEV void prefetch(const GemmTile& next) {
    const int slab = threadIdx.x % 32;
    if (Layout::LOADS_TILE && slab < SLABS)
      this->p.tile_in.prefetch_to_l2(Layout::tile_in_box(this->p, next, slab, this->first_row()));
  }

  // Once the tile before is finished.
  DEV void prepare(const GemmTile& next) {
    wait_for_store_reads<0>();
    fetch(next, 0), fetch(next, 1);
  }

  DEV void hold(const GemmTile& next, const f32* sums) {
    tile = next;
#pragma unroll
    for (int i = 0; i < Layout::TILE_N / 4; ++i) held[i] = pack<Product>(sums[2 * i], sums[2 * i + 1]);
  }

  // Calls `pause` with each fragment's number before it. The slabs share their code, since it takes seconds to
  // compile once for each, and so the sums move up after each slab.
  template <class Pause> DEV void finish(Pause pause) {
    static_assert(Layout::Body::PARTNER == 0 && Layout::COLUMNS % 64 == 0);
#pragma unroll 1
    for (int slab = 0; slab < SLABS; ++slab) {
      static_for<4>([&](auto i) {
        pause(4 * slab + i);
        if (Layout::LOADS_TILE && i == 0) wait_for_residual(slab);
        this->template finish_fragments<i, 1>(tile, slab, staging(slab),
                                              [&](int sum) { return unpack<Product>(held[sum / 2], sum % 2); });
        if (i == 0 && slab > 0 && slab + 1 < SLABS) {  // the slab before has had time to leave
          wait_for_store_reads<0>();
          fetch(tile, slab + 1);
        }
      });
      this->send_slab(tile, slab, staging(slab));
#pragma unroll
      for (int i = 16; i < Layout::TILE_N / 4; ++i) held[i - 16] = held[i];
    }
  }
};
