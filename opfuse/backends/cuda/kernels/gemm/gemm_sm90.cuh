// Hopper's GEMM kernel, which joins a scheduler, a main loop and an epilogue. It is warp-specialised: two producer
// threads issue the loads, and up to three consumer warpgroups multiply and run the epilogue. If B is quantised,
// decoder warpgroups take the place of its producer.
#pragma once
#include "device/ampere.cuh"
#include "kernels/gemm/epilogue_overlapped_sm90.cuh"
#include "kernels/gemm/epilogue_reduce_scatter_sm90.cuh"
#include "kernels/gemm/epilogue_split_sm90.cuh"
#include "kernels/gemm/horizontal_fusion.cuh"
#include "kernels/gemm/mainloop_sm90.cuh"
#include "kernels/gemm/scheduler.cuh"

template <class Scheduler, class Mainloop, class Epilogue> struct HopperGemm {
  using Tile = typename Mainloop::Tile;
  using Cursor = typename Mainloop::Cursor;
  static constexpr int THREADS = Tile::WARPGROUPS * WARPGROUP, BLOCKS_PER_SM = 1, GATHERERS = Mainloop::GATHERERS;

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

  // Loads one operand. The producer of A also loads for the epilogue, unless A is gathered.
  template <bool IS_A> static DEV void produce(const Params& p, SharedStorage& shared) {
    constexpr bool SERVES_EPILOGUE = IS_A || GATHERERS > 0;
    Cursor pipeline(shared.mainloop.stages, shared.barriers, p.scheduler.patch);
    Sharers sharers = Sharers::of<IS_A>(p.scheduler.patch);
    for (Scheduler scheduler(p.scheduler, shared.scheduler); !scheduler.is_done(); scheduler.advance()) {
      const GemmWorkTile tile = scheduler.tile();
      Mainloop::template load<IS_A>(p.mainloop, tile, pipeline, sharers);
      Epilogue::template producer_load<SERVES_EPILOGUE>(p.epilogue, tile, pipeline);
    }
    if (IS_A && p.scheduler.patch.blocks.size > 1) pipeline.drain();
  }

  // Starts on the first tile's operands, since memory would otherwise be idle between two kernels.
  template <bool IS_A> static DEV void prefetch(const Params& p, SharedStorage& shared) {
    const GemmWorkTile tile = Scheduler(p.scheduler, shared.scheduler).tile();
    Mainloop::template prefetch<IS_A>(p.mainloop, tile);
    if (IS_A && Mainloop::is_short(p.mainloop)) Epilogue::prefetch_input(p.epilogue, tile);
  }

  static DEV void gather(const Params& p, SharedStorage& shared) {
    Cursor pipeline(shared.mainloop.stages, shared.barriers, p.scheduler.patch);
    for (Scheduler scheduler(p.scheduler, shared.scheduler); !scheduler.is_done(); scheduler.advance()) {
      Mainloop::gather(p.mainloop, scheduler.tile(), pipeline);
      Epilogue::template producer_load<false>(p.epilogue, {}, pipeline);
    }
    wait_for_all_copies();
    if (p.scheduler.patch.blocks.size > 1) pipeline.drain();
  }

  // Runs each tile's main loop, and then its epilogue.
  static DEV void consume(const Params& p, Scheduler scheduler, Cursor& pipeline, Epilogue& epilogue, int group) {
    typename Mainloop::Accumulators accumulators = {};
    for (; !scheduler.is_done(); scheduler.advance()) {
      const GemmWorkTile tile = scheduler.tile();
      int k_tile = 0;
      epilogue.load_broadcasts(tile);
      Mainloop::mma(p.mainloop, tile, accumulators, pipeline, group, k_tile, Mainloop::k_tiles(tile),
                    [&] { epilogue.wait_for_borrowed_stage(); });
      epilogue.commit_broadcasts();
      Mainloop::mma_tail(accumulators, pipeline);
      Mainloop::finish(p.mainloop, tile, accumulators, group);
      epilogue.store(tile, accumulators, pipeline);
    }
  }

  // Runs each tile's epilogue during the next tile's main loop. The last iteration has only an epilogue.
  static DEV void consume_deferring(const Params& p, Scheduler scheduler, Cursor& pipeline, Epilogue& epilogue,
                                    int group) {
    typename Mainloop::Accumulators accumulators = {};
    for (;; scheduler.advance()) {
      const bool has_tile = !scheduler.is_done(), is_first = scheduler.is_first();
      const GemmWorkTile tile = scheduler.tile_or_any();
      const int k_tiles = has_tile ? Mainloop::k_tiles(tile) : 0;
      // The epilogue is spread over `span` k-tiles. It ends two early, so that the next one's input can arrive.
      const int span = least(greatest(k_tiles - 2, 0), 2 * Epilogue::FRAGMENTS);
      int k_tile = 0;
      auto mma_until = [&](int end) {
        Mainloop::mma(p.mainloop, tile, accumulators, pipeline, group, k_tile, end, [] {});
      };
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

  // Runs every other tile. The two consumers take turns at the main loop, so each one's epilogue overlaps the other's.
  static DEV void consume_in_turn(const Params& p, Scheduler scheduler, Cursor& pipeline, Epilogue& epilogue,
                                  int consumer) {
    constexpr int TURN_BARRIER = 4;  // and the next: one for each consumer
    auto load_input = [&](int ahead, u32 turn) {
      Scheduler later = scheduler;
      for (int i = 0; i < ahead && !later.is_done(); ++i) later.advance();
      if (!later.is_done()) epilogue.load(later.tile(), turn);
    };
    typename Mainloop::Accumulators accumulators = {};
    for (u32 turn = 0; !scheduler.is_done(); ++turn) {
      const GemmWorkTile tile = scheduler.tile();
      if (turn % 2 != consumer) {
        pipeline.skip(Mainloop::k_tiles(tile));
        scheduler.advance();
        continue;
      }
      int k_tile = 0;
      epilogue.load_broadcasts(tile);
      if (turn == 1 || (turn > 1 && Epilogue::BUFFERS == 1)) epilogue.prefetch(tile);  // its load is not yet under way
      if (turn > 0) sync_threads(TURN_BARRIER + consumer, 2 * WARPGROUP);
      Mainloop::mma(p.mainloop, tile, accumulators, pipeline, 0, k_tile, Mainloop::k_tiles(tile), [&] {
        if (turn < Epilogue::BUFFERS) epilogue.load(tile, turn);  // only now, so that A and B arrive first
      });
      scheduler.advance();
      if (!scheduler.is_done()) signal_threads(TURN_BARRIER + 1 - consumer, 2 * WARPGROUP);
      epilogue.commit_broadcasts();
      Mainloop::mma_tail(accumulators, pipeline);
      epilogue.store(tile, turn, accumulators);
      load_input(Epilogue::BUFFERS - 1, turn + Epilogue::BUFFERS);
    }
  }

  template <int COUNT> static DEV void set_registers() {
    if constexpr (Tile::WARPGROUPS > 2 && COUNT < Tile::LAUNCH_REGISTERS) give_up_registers<COUNT>();
    if constexpr (Tile::WARPGROUPS > 2 && COUNT > Tile::LAUNCH_REGISTERS) claim_registers<COUNT>();
  }

  static DEV void run(const Params& p) {
    // The shuffle keeps the address in a register. The compiler would otherwise derive it anew in every k-tile.
    const u32 address = shuffle(shared_address(&dynamic_shared<SharedStorage>()), 0);
    SharedStorage& shared = *static_cast<SharedStorage*>(__cvta_shared_to_generic(address));
    const int warp = shuffle(int(threadIdx.x / 32), 0);
    const bool multicasts = p.scheduler.patch.blocks.size > 1;
    constexpr int RELEASING_WARPS = 4 * Tile::SLABS / Tile::SLABS_PER_CONSUMER;
    if (warp == 0 && elect_one()) Mainloop::prefetch_descriptors(p.mainloop);
    if (warp == 1 && elect_one()) shared.barriers.init_full(greatest(GATHERERS, 1) + (Tile::DECODERS ? 4 : 1));
    if (warp == 2 && elect_one()) shared.barriers.init_empty(RELEASING_WARPS, p.scheduler.patch);
    if (warp == 3 && elect_one()) Epilogue::init(shared.epilogue);
    if (multicasts) Barrier::publish_inits(), sync_cluster_execution();
    __syncthreads();
    if constexpr (Scheduler::READS_MEMORY) wait_for_previous_kernel(), Scheduler::prepare(p.scheduler, shared.scheduler);
    if (warp < 4) {
      set_registers<Tile::PRODUCER_REGISTERS>();
      if constexpr (GATHERERS > 0) {
        if (warp >= 4 - GATHERERS / 32) gather(p, shared);
      } else if (warp == 0 && elect_one()) {
        produce<true>(p, shared);
      }
      if constexpr (Tile::DECODERS == 0) {
        if (warp == 1 && elect_one()) produce<false>(p, shared);
        if (!Scheduler::READS_MEMORY && warp == 2 && elect_one()) prefetch<false>(p, shared);
        if (!Scheduler::READS_MEMORY && warp == 3 && elect_one()) prefetch<true>(p, shared);
        if (warp >= 2)
          Mainloop::assist(p.mainloop, Scheduler(p.scheduler, shared.scheduler),
                           Cursor(shared.mainloop.stages, shared.barriers, p.scheduler.patch));
      }
    } else if (Tile::DECODERS > 0 && warp >= 4 * (1 + Tile::CONSUMERS)) {
      if constexpr (Tile::DECODERS > 0) {
        set_registers<Tile::DECODER_REGISTERS>();
        Mainloop::decode(p.mainloop, Scheduler(p.scheduler, shared.scheduler),
                         Cursor(shared.mainloop.stages, shared.barriers, p.scheduler.patch),
                         warp - 4 * (1 + Tile::CONSUMERS), [&](const GemmWorkTile& tile, auto& pipeline) {
                           Epilogue::template producer_load<false>(p.epilogue, tile, pipeline);
                         });
      }
    } else {
      set_registers<Tile::CONSUMER_REGISTERS>();
      const int group = warp / 4 - 1;
      Cursor pipeline(shared.mainloop.stages, shared.barriers, p.scheduler.patch);
      Epilogue epilogue(p.epilogue, shared.epilogue, group, warp % 4);
      const Scheduler scheduler(p.scheduler, shared.scheduler);
      wait_for_previous_kernel();
      if constexpr (Tile::PING_PONG) consume_in_turn(p, scheduler, pipeline, epilogue, group);
      else if constexpr (Epilogue::IS_DEFERRED) consume_deferring(p, scheduler, pipeline, epilogue, group);
      else consume(p, scheduler, pipeline, epilogue, group);
      epilogue.store_tail();
      pipeline.release_held();
    }
  }
};
