// GEMM on Hopper: persistent blocks, a producer thread that feeds a ring of stages by TMA, and one or two
// consumer warpgroups that each own 64 rows of the tile.
//
// The epilogue has no staging memory of its own: it takes the next stages of the ring. The producer fills
// them with the residual while the last products run, the consumers overwrite that with the result, and
// TMA stores it. Meanwhile the other stages are already filling with the next tile's operands.
#pragma once
#include "gemm.cuh"
#include "hopper.cuh"
#include "wgmma.cuh"

// TILE_N counts the columns of all products. Few rows of A load fewer than a warpgroup's 64: the rows
// after them then multiply whatever follows in shared memory, and are never stored.
template <int TILE_M_, int TILE_N_, int K_SLABS_, int STAGES_, int CLUSTER_> struct Tiling {
  static constexpr int TILE_M = TILE_M_, TILE_N = TILE_N_, K_SLABS = K_SLABS_, STAGES = STAGES_, CLUSTER = CLUSTER_;
};

template <class Body, class Tiles, bool A_K_MAJOR, bool B_K_MAJOR, class InputAccess, class OutputAccess>
struct HopperGemm {
  using T = typename Body::Factor;
  using Fragment = EpilogueFragment<Body, InputAccess, OutputAccess>;
  using Position = RingPosition<Tiles::STAGES>;

  static constexpr int TILE_M = Tiles::TILE_M, TILE_N = Tiles::TILE_N, CLUSTER = Tiles::CLUSTER;
  static constexpr int CONSUMERS = ceil_div(TILE_M, 64), THREADS = (1 + CONSUMERS) * WARPGROUP, BLOCKS_PER_SM = 1;
  static constexpr int COLUMNS = TILE_N / Body::PRODUCTS;  // of the results
  static constexpr int SLAB_K = SLAB_ROW_BYTES / sizeof(T), STAGE_K = Tiles::K_SLABS * SLAB_K;
  static constexpr int A_SLAB = TILE_M * SLAB_ROW_BYTES, B_SLAB = TILE_N * SLAB_ROW_BYTES;
  static constexpr int A_BYTES = Tiles::K_SLABS * A_SLAB, STAGE_BYTES = Tiles::K_SLABS * (A_SLAB + B_SLAB);
  static constexpr int SQUARE_SLAB = 64 * SLAB_ROW_BYTES, PREFETCH_BYTES = 32768;

  static constexpr bool LOADS_TILE = InputAccess::count(TILE), STORES_TILE = OutputAccess::count(TILE);
  static constexpr bool BORROWS_STAGES = LOADS_TILE || STORES_TILE;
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
    float2 rows[CONSUMERS][greatest(ROW_INPUTS, 1)][COLUMNS / 2];
    Ring<Tiles::STAGES, CLUSTER> ring;

    DEV u32 stage(Position at) { return shared_address(stages[at.stage]); }
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  // TMA is slow outside a tensor, so a tile at the edge moves back over its neighbour, and writes the same bits
  // there. For the same reason a factor with fewer rows than a tile has a shorter box.
  static DEV int kept_inside(int first, int side, int size) {
    return least(first, greatest(size - side + 7, 0) / 8 * 8);
  }
  static DEV u32 stage_bytes_loaded(const GemmProblem<Body>& problem) {
    return STAGE_BYTES - (A_K_MAJOR ? greatest(TILE_M - problem.m(), 0) * Tiles::K_SLABS * SLAB_ROW_BYTES : 0);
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

  template <class Step> static DEV void each_tile(const Params& p, Step step) {
    for (u32 number = first_tile(p); number < Order(p.problem).count; number += u32(p.blocks) / CLUSTER)
      step(locate(p, number));
  }

  // A broadcast batch axis has size 1 in its tensor map.
  static DEV int4 box(const Operand<4>& operand, const GemmTile& tile, int along_rows, int down_rows) {
    return {along_rows, down_rows, operand.strides[1] ? tile.inner : 0, operand.strides[0] ? tile.outer : 0};
  }

  // This block's share of one slab of B.
  template <class Step> static DEV void each_box_of_b(const Params& p, const GemmTile& tile, int k, Step step) {
    constexpr int PARTS = B_K_MAJOR ? greatest(CLUSTER, Body::PRODUCTS + SPREADS) : TILE_N / 64,
                  PART_N = TILE_N / PARTS;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      if (part * CLUSTER / PARTS != blockIdx.x % CLUSTER) continue;
      const int product = part * PART_N / COLUMNS, n = tile.column + spread(part * PART_N % COLUMNS);
      step(p.b[product], box(p.problem.b[product], tile, B_K_MAJOR ? k : n, B_K_MAJOR ? n : k),
           part * PART_N * SLAB_ROW_BYTES);
    }
  }

  static DEV void load_factors(const Params& p, const GemmTile& tile, int k, u32 a_slab, u32 b_slab, Barrier& full) {
    if constexpr (A_K_MAJOR) {
      p.a.load(a_slab, full, box(p.problem.a, tile, k, tile.row));
    } else {
#pragma unroll
      for (int part = 0; part < CONSUMERS; ++part)
        p.a.load(a_slab + part * SQUARE_SLAB, full, box(p.problem.a, tile, tile.row + part * 64, k));
    }
    each_box_of_b(p, tile, k, [&](const TensorMap& map, int4 at, int offset) {
      if constexpr (TILE_M < 64) map.stream(b_slab + offset, full, at);
      else map.load_for_cluster<CLUSTER>(b_slab + offset, full, at);
    });
  }

  // Memory would stand idle between two kernels. L2 is coherent, so this is safe before the last one ends.
  static DEV void prefetch_weights(const Params& p) {
    const GemmTile tile = locate(p, first_tile(p));
    const int end = least(tile.first_k + PREFETCH_BYTES / B_SLAB * SLAB_K, tile.last_k);
    for (int k = tile.first_k + threadIdx.x % 32 * SLAB_K; k < end; k += 32 * SLAB_K)
      each_box_of_b(p, tile, k, [](const TensorMap& map, int4 at, int) { map.prefetch_to_l2(at); });
  }

  static DEV int4 tile_in_box(const Params& p, const GemmTile& tile, int slab) {
    int4 at = {};
    static_for<Body::Inputs::COUNT>([&](auto i) {
      if constexpr (InputAccess::at(i) == TILE)
        at = box(p.problem.operands.input(i), tile, tile.column + slab * 64, tile.row);
    });
    return at;
  }

  static DEV void produce(const Params& p, Shared& shared) {
    Position at;
    each_tile(p, [&](const GemmTile& tile) {
      // The residual starts on its way to L2 early enough to have arrived, and late enough to stay.
      const int prefetch_k = tile.first_k + greatest(ceil_div(tile.last_k - tile.first_k, STAGE_K) - 8, 0) * STAGE_K;
      for (int k = tile.first_k; k < tile.last_k; k += STAGE_K, at.advance()) {
        Barrier& full = shared.ring.acquire(at, stage_bytes_loaded(p.problem));
#pragma unroll
        for (int slab = 0; slab < Tiles::K_SLABS; ++slab)
          load_factors(p, tile, k + slab * SLAB_K, shared.stage(at) + slab * A_SLAB,
                       shared.stage(at) + A_BYTES + slab * B_SLAB, full);
        if (LOADS_TILE && k == prefetch_k)
          for (int slab = 0; slab < RESULT_SLABS; ++slab) p.tile_in.prefetch_to_l2(tile_in_box(p, tile, slab));
      }
      for (int first = 0; BORROWS_STAGES && first < RESULT_SLABS; first += SLABS_PER_STAGE, at.advance()) {
        const int slabs = LOADS_TILE ? least(SLABS_PER_STAGE, RESULT_SLABS - first) : 0;
        Barrier& full = shared.ring.acquire(at, slabs * A_SLAB);
        for (int slab = 0; slab < slabs; ++slab)
          p.tile_in.load(shared.stage(at) + slab * A_SLAB, full, tile_in_box(p, tile, first + slab));
      }
    });
  }

  struct Consumer {
    const Params& p;
    Shared& shared;
    const int group;  // which 64 rows of the tile
    Position at;
    int held_stage = -1;  // the one before `at`, until nothing reads it any more
    TensorCoreSum<T> sums[TILE_N / 2];
    Values<typename Body::Inputs> early[2];  // ROW and COLUMN inputs, loaded before the products

    DEV int thread() const { return threadIdx.x % WARPGROUP; }
    DEV int first_row() const { return group * 64 + thread() / 32 * 16; }  // of this warp, in the tile

    DEV void release_held() {
      if (held_stage >= 0) shared.ring.release(held_stage);
      held_stage = -1;
    }

    DEV void hold_and_advance() {
      held_stage = at.stage;
      at.advance();
    }

    DEV void load_early(const GemmTile& tile) {
      static_for<Body::Inputs::COUNT>([&](auto i) {
        constexpr Access HOW = InputAccess::at(i);
        if constexpr (HOW == ROW || HOW == COLUMN) {
#pragma unroll
          for (int j = 0; j < 2; ++j) {
            const int row = least(tile.row + first_row() + thread() % 32 / 4 + 8 * j, p.problem.m() - 1);
            const int column = least(tile.column + spread(2 * thread() + j), p.problem.n() - 1);
            const int where[] = {tile.outer, tile.inner, HOW == ROW ? 0 : row, HOW == ROW ? column : 0};
            get<i>(early[j]) =
                widen(*p.problem.operands.input(i).template address<typename Fragment::template In<i>>(where));
          }
        }
      });
    }

    DEV void multiply(const GemmTile& tile) {
      for (int k = tile.first_k; k < tile.last_k; k += STAGE_K) {
        const wgmma::Descriptor<A_K_MAJOR> a(shared.stage(at) + group * SQUARE_SLAB, SQUARE_SLAB);
        const wgmma::Descriptor<B_K_MAJOR> b(shared.stage(at) + A_BYTES, SQUARE_SLAB);
        shared.ring.wait_until_full(at);
        wgmma::fence();
#pragma unroll
        for (int step = 0; step < 4 * Tiles::K_SLABS; ++step)
          wgmma::multiply<T, A_K_MAJOR, B_K_MAJOR>(sums, a.at(step % 4, step / 4 * A_SLAB),
                                                   b.at(step % 4, step / 4 * B_SLAB), step || k != tile.first_k);
        wgmma::commit();
        if (STORES_TILE && k == tile.first_k) wait_for_store_reads<0>();
        wgmma::wait<1>();
        release_held();
        hold_and_advance();
      }
    }

    DEV void share_rows() {
      if constexpr (ROW_INPUTS > 0) {
        sync_threads(1 + group, WARPGROUP);  // the last tile's are no longer read
        static_for<Body::Inputs::COUNT>([&](auto i) {
          if constexpr (InputAccess::at(i) == ROW)
            if (thread() < COLUMNS / 2)
              shared.rows[group][InputAccess::count(ROW, i)][thread()] = {get<i>(early[0]), get<i>(early[1])};
        });
        sync_threads(1 + group, WARPGROUP);
      }
    }

    // Fills in the inputs that are already on the chip.
    DEV void gather(Fragment& fragment, int column, u32 address) {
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
          if constexpr (HOW == COLUMN) input = get<i>(early[point / 2 % 2]);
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
    static DEV constexpr bool is_whole(int slab) { return slab * 64 + 64 <= COLUMNS; }

    // Up to 64 columns. Fragments go in batches: all the loads, then all the arithmetic.
    template <int SLAB> DEV void finish_slab(const GemmTile& tile, u32 slab) {
      constexpr int FRAGMENTS = least(COLUMNS - SLAB * 64, 64) / 16;
      constexpr int INPUTS = Body::Inputs::COUNT - InputAccess::count(COLUMN) + (Body::PARTNER ? 3 : 0);
      constexpr int MOST = INPUTS <= 1 || (INPUTS <= 2 && TILE_N <= 128) ? 4 : INPUTS <= 3 ? 2 : 1;
      constexpr int BATCH = FRAGMENTS % 2 ? 1 : least(FRAGMENTS, MOST);
#pragma unroll
      for (int first = 0; first < FRAGMENTS; first += BATCH) {
        Fragment fragments[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const int column = SLAB * 64 + (first + i) * 16;
          fragments[i].load(p.problem, {tile.outer, tile.inner, tile.row + first_row(), tile.column}, spread(column));
          gather(fragments[i], column, slab + fragment_offset(first_row(), first + i));
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const int column = SLAB * 64 + (first + i) * 16;
          int second = column + COLUMNS;
          Fragment partner;
          if constexpr (Body::PARTNER > 1) {
            second = partner_of<Body>(column, TO_PARTNER);
            partner.load(p.problem, {tile.outer, tile.inner, tile.row + first_row(), tile.column}, spread(second));
            gather(partner, second, 0);
          }
          fragments[i].compute(sums + column / 2, sums + second / 2, partner);
          const int4 corner = {tile.out_outer, tile.inner, tile.row + first_row(), tile.column};
          fragments[i].template store<is_whole(SLAB) ? TILE : PAIRS>(p.problem, corner, spread(column));
          if constexpr (is_whole(SLAB)) stage_result(fragments[i], slab + fragment_offset(first_row(), first + i));
        }
      }
    }

    // Each warp stores its own 16 rows, so that warps need not wait for one another.
    DEV void finish(const GemmTile& tile) {
      static_for<RESULT_SLABS>([&](auto index) {
        constexpr int IN_STAGE = index % SLABS_PER_STAGE;
        const u32 slab = shared.stage(at) + IN_STAGE * A_SLAB;
        if (BORROWS_STAGES && IN_STAGE == 0) shared.ring.wait_until_full(at);
        finish_slab<index>(tile, slab);
        if constexpr (STORES_TILE && is_whole(index)) {
          fence_for_async_reads();
          __syncwarp();
          if (thread() % 32 == 0)
            p.tile_out.store(slab + first_row() * SLAB_ROW_BYTES,
                             {tile.column + index * 64, tile.row + first_row(), tile.inner, tile.out_outer});
        }
        if constexpr (BORROWS_STAGES && IN_STAGE == 0 && index > 0) {
          wait_for_store_reads<is_whole(index)>();
          release_held();
        }
        if (BORROWS_STAGES && (IN_STAGE == SLABS_PER_STAGE - 1 || index == RESULT_SLABS - 1)) hold_and_advance();
      });
    }

    DEV void run() {
      each_tile(p, [&](const GemmTile& tile) {
        load_early(tile);
        multiply(tile);
        share_rows();
        wgmma::wait<0>();
        wgmma::pin(sums);
        release_held();
        finish(tile);
      });
      if constexpr (STORES_TILE) wait_for_store_reads<0>();
    }
  };

  static DEV void run(const Params& p) {
    static_assert(!BORROWS_STAGES || TILE_M % 64 == 0);
    Shared& shared = dynamic_shared<Shared>();
    if (threadIdx.x == 0) {
      p.a.prefetch_descriptor();
      p.b[0].prefetch_descriptor();
      shared.ring.init(4 * CONSUMERS);
      Barrier::publish_inits();
    }
    if (threadIdx.x / 32 == 1) prefetch_weights(p);
    sync_cluster<CLUSTER>();
    wait_for_previous_kernel();
    const int group = warpgroup_index();
    if (group == 0) {
      if constexpr (CONSUMERS > 1) give_up_registers<40>();
      if (threadIdx.x == 0) produce(p, shared);
    } else {
      if constexpr (CONSUMERS > 1) claim_registers<232>();
      Consumer{p, shared, group - 1}.run();
    }
    if constexpr (CLUSTER > 1) sync_cluster<CLUSTER>();  // the other block may still arrive on our barriers
  }
};

// Several products in one launch, each on its own range of blocks. Neighbours of one type share their code.
template <class First, class... Rest> struct SideBySide {
  using Others = SideBySide<Rest...>;
  using Own = typename First::Params;
  static constexpr int THREADS = First::THREADS, BLOCKS_PER_SM = First::BLOCKS_PER_SM;
  static constexpr int SHARED_BYTES = greatest(First::SHARED_BYTES, Others::SHARED_BYTES);

  struct Params {
    Own first;
    typename Others::Params rest;
  };

  static DEV void run(const Params& p) { run_one(p, &p.first); }

  static DEV void run_one(const Params& p, const Own* chosen) {
    const bool is_later = blockIdx.x >= p.first.first_block + p.first.blocks;
    if constexpr (is_same<Own, typename Others::Own>) Others::run_one(p.rest, is_later ? &p.rest.first : chosen);
    else if (is_later) Others::run(p.rest);
    else First::run(*chosen);
  }
};

template <class Last> struct SideBySide<Last> {
  using Own = typename Last::Params;
  static constexpr int SHARED_BYTES = Last::SHARED_BYTES;

  struct Params {
    Own first;
  };

  static DEV void run(const Params& p) { Last::run(p.first); }
  static DEV void run_one(const Params&, const Own* chosen) { Last::run(*chosen); }
};
