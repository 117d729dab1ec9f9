// Hopper's GEMM kernel, which joins a scheduler, a main loop and an epilogue. It is warp-specialised: one producer
// thread issues the loads, and one or two consumer warpgroups each compute 64 rows of the tile.
#pragma once
#include "kernels/gemm/epilogue_sm90.cuh"
#include "kernels/gemm/mainloop_sm90.cuh"
#include "kernels/gemm/scheduler.cuh"

template <class Scheduler, class Mainloop, class Epilogue> struct HopperGemm {
  using Tile = typename Mainloop::Tile;
  using Cursor = typename Mainloop::Cursor;
  static constexpr int THREADS = (1 + Tile::CONSUMERS) * WARPGROUP, BLOCKS_PER_SM = 1;

  struct Params {
#include "kernels/gemm/tensor_cores.py:KernelParams"
  };

  struct SharedStorage {
    typename Mainloop::SharedStorage mainloop;
    typename Epilogue::SharedStorage epilogue;
    typename Cursor::Barriers barriers;
    typename Scheduler::SharedStorage scheduler;
  };
  static constexpr int SHARED_BYTES = sizeof(SharedStorage);
  static_assert(sizeof(typename Mainloop::SharedStorage) % 1024 == 0, "the epilogue's swizzled tiles follow");

  static DEV void produce(const Params& p, SharedStorage& shared) {
    Cursor pipeline{shared.mainloop.stages, shared.barriers};
    for (Scheduler scheduler(p.scheduler, shared.scheduler); !scheduler.is_done(); scheduler.advance()) {
      const GemmWorkTile tile = scheduler.tile();
      Mainloop::load(p.mainloop, tile, pipeline, [&] { Epilogue::producer_prefetch(p.epilogue, tile); });
      Epilogue::producer_load(p.epilogue, tile, pipeline);
    }
  }

  // Runs each tile's main loop, and then its epilogue.
  static DEV void consume(const Params& p, Scheduler scheduler, Cursor& pipeline, Epilogue& epilogue, int group) {
    typename Mainloop::Accumulators accumulators = {};
    for (; !scheduler.is_done(); scheduler.advance()) {
      const GemmWorkTile tile = scheduler.tile();
      int k_tile = 0;
      epilogue.load_broadcasts(tile);
      Mainloop::mma(accumulators, pipeline, group, k_tile, Mainloop::k_tiles(tile),
                    [&] { epilogue.wait_for_borrowed_stage(); });
      epilogue.commit_broadcasts();
      Mainloop::mma_tail(accumulators, pipeline);
      Mainloop::finish(p.mainloop, tile, accumulators, group);
      epilogue.store(tile, accumulators, pipeline);
    }
  }

  // Runs each tile's epilogue during the next tile's main loop. The last iteration has only an epilogue.
  static DEV void consume_deferring(Scheduler scheduler, Cursor& pipeline, Epilogue& epilogue, int group) {
    typename Mainloop::Accumulators accumulators = {};
    for (;; scheduler.advance()) {
      const bool has_tile = !scheduler.is_done(), is_first = scheduler.is_first();
      const GemmWorkTile tile = scheduler.tile_or_any();
      const int k_tiles = has_tile ? Mainloop::k_tiles(tile) : 0;
      // The epilogue is spread over `span` k-tiles. It ends two early, so that the next one's input can arrive.
      const int span = least(greatest(k_tiles - 2, 0), 2 * Epilogue::FRAGMENTS);
      int k_tile = 0;
      auto mma_until = [&](int end) { Mainloop::mma(accumulators, pipeline, group, k_tile, end, [] {}); };
      epilogue.load_broadcasts(tile);
      if (has_tile) epilogue.prefetch(tile);
      if (!is_first)
        epilogue.store_saved(
            [&](u32 fragment) { mma_until(least<int>(1 + fragment * span / Epilogue::FRAGMENTS, k_tiles)); });
      if (!has_tile) return wgmma::wait<0>();
      mma_until(least(k_tile + 1, k_tiles));
      epilogue.load(tile);
      mma_until(k_tiles);
      epilogue.commit_broadcasts();
      Mainloop::mma_tail(accumulators, pipeline);
      epilogue.save(tile, accumulators);
    }
  }

  static DEV void run(const Params& p) {
    SharedStorage& shared = dynamic_shared<SharedStorage>();
    if (threadIdx.x == 0) {
      Mainloop::prefetch_descriptors(p.mainloop);
      shared.barriers.init(4 * Tile::CONSUMERS);
      Epilogue::init(shared.epilogue);
      Barrier::publish_inits();
    }
    if (!Scheduler::READS_MEMORY && threadIdx.x / 32 == 1)  // memory would otherwise be idle between two kernels
      Mainloop::prefetch_b(p.mainloop, Scheduler(p.scheduler, shared.scheduler).tile());
    sync_cluster<Tile::CLUSTER>();
    wait_for_previous_kernel();
    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      if constexpr (Tile::CONSUMERS > 1) give_up_registers<40>();
      if (threadIdx.x == 0) produce(p, shared);
    } else {
      if constexpr (Tile::CONSUMERS > 1) claim_registers<232>();
      const int group = warpgroup - 1;
      Cursor pipeline{shared.mainloop.stages, shared.barriers};
      Epilogue epilogue(p.epilogue, shared.epilogue, group);
      const Scheduler scheduler(p.scheduler, shared.scheduler);
      if constexpr (Epilogue::IS_DEFERRED) consume_deferring(scheduler, pipeline, epilogue, group);
      else consume(p, scheduler, pipeline, epilogue, group);
      epilogue.store_tail();
    }
    if constexpr (Tile::CLUSTER > 1) sync_cluster<Tile::CLUSTER>();  // the other block may still arrive on our barriers
  }
};

// Runs several GEMMs in one launch, each on its own range of blocks. Neighbours of one type share their code.
template <class First_, class... Rest> struct HorizontalFusion {
  using First = First_;
  using Others = HorizontalFusion<Rest...>;
  static constexpr int THREADS = First::THREADS, BLOCKS_PER_SM = First::BLOCKS_PER_SM;
  static constexpr int SHARED_BYTES = greatest(First::SHARED_BYTES, Others::SHARED_BYTES);

  struct Params {
#include "kernels/gemm/tensor_cores.py:HorizontalFusionParams"
  };

  static DEV const auto* first_params(const Params& p) { return &p.first; }
  static DEV void run(const Params& p) { dispatch(p, &p.first); }

  // `chosen` are this block's parameters, unless it belongs to a GEMM after the first.
  static DEV void dispatch(const Params& p, const typename First::Params* chosen) {
    const bool is_later = blockIdx.x >= p.first.scheduler.first_block + p.first.scheduler.blocks;
    if constexpr (is_same<First, typename Others::First>)
      Others::dispatch(p.rest, is_later ? Others::first_params(p.rest) : chosen);
    else if (is_later) Others::run(p.rest);
    else First::run(*chosen);
  }
};

template <class Last> struct HorizontalFusion<Last> {
  using First = Last;
  using Params = typename Last::Params;
  static constexpr int SHARED_BYTES = Last::SHARED_BYTES;

  static DEV const Params* first_params(const Params& p) { return &p; }
  static DEV void run(const Params& p) { Last::run(p); }
  static DEV void dispatch(const Params&, const Params* chosen) { Last::run(*chosen); }
};
