// GEMM on Hopper: persistent blocks, a producer thread that feeds a ring of stages by TMA, and one or two
// consumer warpgroups that each own 64 rows of the tile.
#pragma once
#include "kernels/gemm/epilogue_sm90.cuh"
#include "device/wgmma.cuh"

template <class Body, class Tiles, bool A_K_MAJOR, bool B_K_MAJOR, class InputAccess, class OutputAccess>
struct HopperGemm {
  using T = typename Body::Factor;
  using Layout = GemmLayout<Body, Tiles, InputAccess, OutputAccess>;
  using Params = typename Layout::Params;
  using Shared = typename Layout::Shared;

  static constexpr int TILE_M = Tiles::TILE_M, TILE_N = Tiles::TILE_N, CLUSTER = Tiles::CLUSTER;
  static constexpr int CONSUMERS = Layout::CONSUMERS, THREADS = (1 + CONSUMERS) * WARPGROUP, BLOCKS_PER_SM = 1;
  static constexpr int SLAB_K = SWIZZLE_BYTES / sizeof(T), STAGE_K = Tiles::K_SLABS * SLAB_K;
  static constexpr int A_SLAB = Layout::A_SLAB, B_SLAB = Layout::B_SLAB, A_BYTES = Tiles::K_SLABS * A_SLAB;
  static constexpr int SQUARE_SLAB = 64 * SWIZZLE_BYTES, PREFETCH_BYTES = 32768;
  static constexpr int SHARED_BYTES = sizeof(Shared);

  static DEV int steps_of(const GemmTile& tile) { return ceil_div(tile.last_k - tile.first_k, STAGE_K); }

  static DEV u32 stage_bytes_loaded(const GemmProblem<Body>& problem) {
    const int missing_rows = A_K_MAJOR ? greatest(TILE_M - problem.m(), 0) : 0;
    return Layout::STAGE_BYTES - missing_rows * Tiles::K_SLABS * SWIZZLE_BYTES;
  }

  // This block's share of one slab of B.
  template <class Step> static DEV void each_box_of_b(const Params& p, const GemmTile& tile, int k, Step step) {
    constexpr int PARTS = B_K_MAJOR ? greatest(CLUSTER, Body::PRODUCTS + Layout::SPREADS) : TILE_N / 64;
    constexpr int PART_N = TILE_N / PARTS, COLUMNS = Layout::COLUMNS;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      if (part * CLUSTER / PARTS != blockIdx.x % CLUSTER) continue;
      const int product = part * PART_N / COLUMNS, n = tile.column + Layout::spread(part * PART_N % COLUMNS);
      step(p.b[product], Layout::box(p.problem.b[product], tile, B_K_MAJOR ? k : n, B_K_MAJOR ? n : k),
           part * PART_N * SWIZZLE_BYTES);
    }
  }

  static DEV void load_factors(const Params& p, const GemmTile& tile, int k, u32 a_slab, u32 b_slab, Barrier& full) {
    if constexpr (A_K_MAJOR) {
      p.a.load(a_slab, full, Layout::box(p.problem.a, tile, k, tile.row));
    } else {
#pragma unroll
      for (int part = 0; part < CONSUMERS; ++part)
        p.a.load(a_slab + part * SQUARE_SLAB, full, Layout::box(p.problem.a, tile, tile.row + part * 64, k));
    }
    each_box_of_b(p, tile, k, [&](const TensorMap& map, int4 at, int offset) {
      if constexpr (TILE_M < 64) map.stream(b_slab + offset, full, at);
      else map.load_for_cluster<CLUSTER>(b_slab + offset, full, at);
    });
  }

  // Memory would stand idle between two kernels. L2 is coherent, so this is safe before the last one ends.
  static DEV void prefetch_weights(const Params& p) {
    const GemmTile tile = Layout::locate(p, Layout::first_tile(p));
    const int end = least(tile.first_k + PREFETCH_BYTES / B_SLAB * SLAB_K, tile.last_k);
    for (int k = tile.first_k + threadIdx.x % 32 * SLAB_K; k < end; k += 32 * SLAB_K)
      each_box_of_b(p, tile, k, [](const TensorMap& map, int4 at, int) { map.prefetch_to_l2(at); });
  }

  static DEV void produce(const Params& p, Shared& shared) {
    constexpr int SLABS = Layout::BORROWS_STAGES ? Layout::RESULT_SLABS : 0;  // for a PromptEpilogue
    typename Layout::State at;
    Layout::each_tile(p, [&](const GemmTile& tile) {
      // The residual starts on its way to L2 early enough to have arrived, and late enough to stay.
      const int prefetch_k = tile.first_k + greatest(steps_of(tile) - 8, 0) * STAGE_K;
      for (int k = tile.first_k; k < tile.last_k; k += STAGE_K, at.advance()) {
        Barrier& full = shared.ring.acquire(at, stage_bytes_loaded(p.problem));
#pragma unroll
        for (int slab = 0; slab < Tiles::K_SLABS; ++slab)
          load_factors(p, tile, k + slab * SLAB_K, shared.stage(at) + slab * A_SLAB,
                       shared.stage(at) + A_BYTES + slab * B_SLAB, full);
        if (Layout::LOADS_TILE && k == prefetch_k)
          for (int slab = 0; slab < SLABS; ++slab) p.tile_in.prefetch_to_l2(Layout::tile_in_box(p, tile, slab));
      }
      for (int first = 0; first < SLABS; first += Layout::SLABS_PER_STAGE, at.advance()) {
        const int slabs = Layout::LOADS_TILE ? least(Layout::SLABS_PER_STAGE, SLABS - first) : 0;
        Barrier& full = shared.ring.acquire(at, slabs * A_SLAB);
        for (int slab = 0; slab < slabs; ++slab)
          p.tile_in.load(shared.stage(at) + slab * A_SLAB, full, Layout::tile_in_box(p, tile, first + slab));
      }
    });
  }

  struct Consumer {
    const Params& p;
    const int group;  // which 64 rows of the tile
    typename Layout::Cursor ring;
    TensorCoreSum<T> sums[TILE_N / 2];

    // Starts the steps of K from `done` up to `end`, and leaves the last one running.
    DEV void multiply(int& done, int end) {
#pragma unroll 1
      for (; done < end; ++done) {
        const wgmma::Descriptor<A_K_MAJOR> a(ring.stage() + group * SQUARE_SLAB, SQUARE_SLAB);
        const wgmma::Descriptor<B_K_MAJOR> b(ring.stage() + A_BYTES, SQUARE_SLAB);
        ring.wait_until_full();
        wgmma::fence();
#pragma unroll
        for (int step = 0; step < 4 * Tiles::K_SLABS; ++step)
          wgmma::multiply<T, A_K_MAJOR, B_K_MAJOR>(sums, a.at(step % 4, step / 4 * A_SLAB),
                                                   b.at(step % 4, step / 4 * B_SLAB), step || done);
        wgmma::commit();
        if (Layout::BORROWS_STAGES && done == 0) wait_for_store_reads<0>();
        wgmma::wait<1>();
        ring.release_held();
        ring.hold_and_advance();
      }
    }

    DEV void wait_for_sums() {
      wgmma::wait<0>();
      wgmma::pin(sums);
      ring.release_held();
    }

    DEV void run_promptly() {
      PromptEpilogue<Layout> epilogue{{p, ring.shared, group}};
      Layout::each_tile(p, [&](const GemmTile& tile) {
        int done = 0;
        epilogue.load_early(tile);
        multiply(done, steps_of(tile));
        epilogue.adopt_early();
        wait_for_sums();
        epilogue.finish(tile, ring, sums);
      });
    }

    // One more turn than there are tiles: the last has an epilogue, and no products.
    DEV void run_deferring() {
      DeferredEpilogue<Layout> epilogue{{p, ring.shared, group}};
      constexpr int FRAGMENTS = DeferredEpilogue<Layout>::FRAGMENTS;
      for (u32 number = Layout::first_tile(p);; number = Layout::next_tile(p, number)) {
        const bool exists = Layout::exists(p, number), is_first = number == Layout::first_tile(p);
        const GemmTile tile = Layout::locate(p, exists ? number : 0);
        // The epilogue ends two steps early, so that its staging can be refilled before the next one needs it.
        const int steps = exists ? steps_of(tile) : 0, span = least(greatest(steps - 2, 0), 2 * FRAGMENTS);
        int done = 0;
        epilogue.load_early(tile);
        if (exists) epilogue.prefetch(tile);
        if (!is_first)
          epilogue.finish([&](u32 fragment) { multiply(done, least<int>(1 + fragment * span / FRAGMENTS, steps)); });
        if (!exists) return wgmma::wait<0>();
        multiply(done, least(done + 1, steps));
        epilogue.prepare(tile);
        multiply(done, steps);
        epilogue.adopt_early();
        wait_for_sums();
        epilogue.hold(tile, sums);
      }
    }

    DEV void run() {
      if constexpr (Tiles::DEFERS) run_deferring();
      else run_promptly();
      if constexpr (Layout::STORES_TILE) wait_for_store_reads<0>();
    }
  };

  static DEV void run(const Params& p) {
    static_assert(!Layout::BORROWS_STAGES || TILE_M % 64 == 0);
    Shared& shared = dynamic_shared<Shared>();
    if (threadIdx.x == 0) {
      p.a.prefetch_descriptor();
      p.b[0].prefetch_descriptor();
      shared.ring.init(Layout::WARPS);
      for (int i = 0; Tiles::DEFERS && i < 2 * Layout::WARPS; ++i) shared.staged[i / 2][i % 2].init(1);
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
      Consumer{p, group - 1, {shared}}.run();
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
