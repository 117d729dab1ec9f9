// The main loop of transposed.cuh on mma.sync. A warp covers the whole tile of one B, and the warps take turns along K.
// No thread reads what another has loaded, so the loop has no barrier.
#pragma once
#include "device/ampere.cuh"
#include "kernels/gemm/quantised/transposed.cuh"

// A short sum of true f32 products, each made of three in tf32. Tensor cores truncate, so a long sum would drift.
struct Tf32Sums {
  f32 high[4], low[4];

  static DEV u32 rest(u32 x) { return bits_of(from_bits<f32>(x) - from_bits<f32>(x & 0xffffe000)); }

  DEV void add_product(const u32 (&a)[4], const u32 (&b)[2]) {
    const u32 rest_of_a[] = {rest(a[0]), rest(a[1]), rest(a[2]), rest(a[3])}, rest_of_b[] = {rest(b[0]), rest(b[1])};
    mma<f32>(high, a, b), mma<f32>(low, rest_of_a, b), mma<f32>(low, a, rest_of_b);
  }

  // An infinite factor makes the low part NaN.
  DEV void add_to(f32 (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += isinf(high[i]) ? high[i] : high[i] + low[i];
  }
};

// A circular buffer in shared memory, in which each lane keeps its own VECTORS loads of 16 bytes for the next STAGES
// steps. Registers have room for one step, and that is too little in flight to keep memory busy.
//
// Loads return in order, so A's next step waits for all that was requested before it. More than two stages gain nothing.
template <int STAGES_, int VECTORS> struct CodeStages {
  static constexpr int STAGES = STAGES_, STAGE_BYTES = VECTORS * 512, BYTES = STAGES * STAGE_BYTES;

  const u32 first;  // this lane's first address
  u32 stage = 0;    // as an offset

  // Refills the current stage, and moves to the next. each_vector(step) lists the loads, as a Decoder does.
  template <class EachVector> DEV void request(bool exists, EachVector each_vector) {
    u32 target = first + stage;
    if (exists)
      each_vector([&](u32*, const void* source) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
        target += 512;
      });
    commit_copies();
    stage = stage + STAGE_BYTES == BYTES ? 0 : stage + STAGE_BYTES;
  }

  template <class EachVector> DEV void read(EachVector each_vector) const {
    u32 source = first + stage;
    wait_for_copies<STAGES - 1>();
    each_vector([&](u32* words, const void*) {
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(source)
                   : "memory");
      source += 512;
    });
  }
};

// One warp's share of a work tile: a step of 4 x DEPTH values of K in every SLICES. With two BUFFERS, it loads one step
// while it multiplies another. If there are Stages, B's wide loads come through those instead. With RAGGED, K may end
// within a step.
template <class Decoder, class Stages, int ROWS, int COLUMNS, int SLICES, int BUFFERS, bool RAGGED> struct WarpSlice {
  using T = typename Decoder::Element;
  using B = DecodedLines<Decoder, greatest(Decoder::LINES, 2)>;
  static constexpr int LINES = COLUMNS / 8, UNITS = LINES / B::LINES, GROUPS = ROWS / 8;  // of each thread
  static constexpr int DEPTH = Decoder::DEPTH, WORDS = DEPTH * sizeof(T) / 4, STRIDE = SLICES * 4 * DEPTH;
  static constexpr int LOADED = least<int>(Decoder::RUN * sizeof(T), 16);  // bytes of A at a time
  static constexpr bool IS_STAGED = Stages::STAGES > 0;

  const typename Decoder::Params& p;
  const int k_end;
  B b[UNITS];
  const T* rows[GROUPS];
  typename B::Raw raw_b[BUFFERS][UNITS];
  u32 raw_a[BUFFERS][GROUPS][WORDS];
  f32 sums[LINES / 2][GROUPS][4] = {};

  DEV WarpSlice(const typename Decoder::Params& p, const GemmWorkTile& tile) : p(p), k_end(tile.k_end) {
#pragma unroll
    for (int i = 0; i < UNITS; ++i) b[i].locate(p, tile, threadIdx.x % 32 / 4 * LINES + i * B::LINES);
  }

  // Returns where this lane's patches start, in the step at `k`.
  DEV int own_k(int k) const {
    k += threadIdx.x % 4 * Decoder::RUN;
    return RAGGED && !Decoder::IS_DEALT ? least(k, k_end - DEPTH) : k;
  }

  DEV void fetch_b(int slot, int k) {
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) b[unit].template fetch<!IS_STAGED>(p, own_k(k), raw_b[slot][unit]);
  }

  DEV auto vectors_of(int slot, int k) {
    return [this, slot, k](auto step) {
#pragma unroll
      for (int unit = 0; unit < UNITS; ++unit) b[unit].each_vector(p, own_k(k), raw_b[slot][unit], step);
    };
  }

  DEV void fetch_a(int slot, int k) {
#pragma unroll
    for (int i = 0; i < GROUPS * WORDS; i += LOADED / 4) {
      const int value = i % WORDS * 4 / sizeof(T),
                along = value / Decoder::RUN * 4 * Decoder::RUN + value % Decoder::RUN;
      fetch_bytes<LOADED, true>(raw_a[slot][i / WORDS] + i % WORDS, rows[i / WORDS] + own_k(k) + along);
    }
  }

  template <bool IS_USUAL> DEV void multiply(int slot, int unit, int k, const typename Decoder::Tables& tables) {
    const u32 kept = IS_USUAL || !RAGGED || k + threadIdx.x % 4 * Decoder::RUN < k_end ? ~0u : 0;
    typename B::Decoded decoded;
    b[unit].template decode<IS_USUAL>(p, own_k(k), raw_b[slot][unit], tables, decoded);
    Tf32Sums of_step[B::LINES / 2][GROUPS] = {};
#pragma unroll
    for (int word = 0; word < WORDS; word += 2)
#pragma unroll
      for (int i = 0; i < B::LINES / 2 * GROUPS; ++i) {
        const int two = i / GROUPS, group = i % GROUPS;
        u32 of_b[4];
        B::fragment(decoded, 2 * two, word, kept, of_b);
        auto word_at = [&](int j) { return raw_a[slot][group][j] & kept; };
        const u32 of_a[] = {spread_pair<Decoder::SPREAD>(word, word_at),
                            spread_pair<Decoder::SPREAD>(word + 1, word_at)};
        f32(&total)[4] = sums[unit * B::LINES / 2 + two][group];
        if constexpr (is_half<T>) mma<T>(total, of_b, of_a);
        else of_step[two][group].add_product(of_b, of_a);
        if (!is_half<T> && word + 2 == WORDS) of_step[two][group].add_to(total);
      }
  }

  // A usual step is whole, and may take the decoder's shortcut.
  DEV void multiply(int slot, int k, const typename Decoder::Tables& tables) {
    if constexpr (Decoder::HAS_SHORTCUT || RAGGED) {
      bool is_usual = !RAGGED || k + 4 * DEPTH <= k_end;
#pragma unroll
      for (int unit = 0; unit < UNITS; ++unit) is_usual &= b[unit].is_usual(p, own_k(k), raw_b[slot][unit], tables);
      if (__builtin_expect(is_usual, true))
        return static_for<UNITS>([&](auto unit) { multiply<true>(slot, unit, k, tables); });
      forget_words(raw_b[slot]);
    }
    static_for<UNITS>([&](auto unit) { multiply<false>(slot, unit, k, tables); });
  }

  // Keeps the compiler from doing what both branches share before them, which would take too many registers.
  static DEV void forget_words(typename B::Raw (&raw)[UNITS]) {
#pragma unroll
    for (int i = 0; i < UNITS * B::PATCHES; ++i)
#pragma unroll
      for (u32& word : raw[i / B::PATCHES][i % B::PATCHES].words) forget(word);
  }

  // Runs the steps from the one at `k` on. row_at(i, row) finds a row of the tile, and returns whether it is not zeros.
  template <class RowAt> DEV void run(int k, bool b_is_settled, Stages stages, RowAt row_at) {
    if (!b_is_settled) wait_for_previous_kernel();
    if (k < k_end) fetch_b(0, k);
#pragma unroll
    for (int i = 0; i < Stages::STAGES; ++i) stages.request(k + i * STRIDE < k_end, vectors_of(0, k + i * STRIDE));
    wait_for_previous_kernel();
    u32 exists[GROUPS];  // four bits for each row
#pragma unroll
    for (int i = 0; i < GROUPS; ++i)
      exists[i] = __ballot_sync(ALL_LANES, row_at(8 * i + threadIdx.x % 32 / 4, rows[i]));
    if (k >= k_end) return;
    fetch_a(0, k);
    typename Decoder::Tables tables;
    Decoder::tabulate(p, tables);
#pragma unroll 1
    while (k < k_end) {
#pragma unroll
      for (int slot = 0; slot < BUFFERS; ++slot, k += STRIDE) {
        if (k >= k_end) break;
        auto fetch = [&](int next) {
          if (next < k_end) fetch_b(BUFFERS - 1 - slot, next), fetch_a(BUFFERS - 1 - slot, next);
        };
        auto request = [&, ahead = k + Stages::STAGES * STRIDE] {
          if constexpr (IS_STAGED) stages.request(ahead < k_end, vectors_of(slot, ahead));
        };
        int zero = IS_STAGED ? k_end >> 31 & raw_a[slot][GROUPS - 1][WORDS - 1] : 0;
        if constexpr (IS_STAGED) stages.read(vectors_of(slot, k));
#pragma unroll
        for (int unit = 0; unit < UNITS; ++unit) {
          b[unit].look_up(p, own_k(k), raw_b[slot][unit], tables);
          zero |= B::zero_after(raw_b[slot][unit], k_end);
        }
        if (BUFFERS == 2) fetch(k + STRIDE + zero), request();
        multiply(slot, k, tables);
        if (BUFFERS == 1) fetch(k + STRIDE);
        if (BUFFERS == 1) request();
      }
    }
#pragma unroll
    for (int i = 0; i < LINES * GROUPS * 2; ++i) {
      const int group = i / 4 % GROUPS, row = threadIdx.x % 4 * 2 + i % 2;
      if (~exists[group] && !(exists[group] >> 4 * row & 1)) sums[i / 4 / GROUPS][group][i % 4] = 0;
    }
  }
};

// In a dual GEMM, half the warps take each B. Index is the type of a list of A's rows, or void if they are in order.
template <int ROWS_, int COLUMNS_, int PRODUCTS, int WARPS, int BUFFERS, bool RAGGED, class Stages, class Index,
          int BLOCKS>
struct MmaMainloop {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, SLICES = WARPS / PRODUCTS;
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = BLOCKS;

  struct Params {
#include "kernels/gemm/quantised/mma.py:MmaParams"
  };
  struct SharedStorage {
    SliceSums<ROWS, COLUMNS> sums[PRODUCTS * SLICES];
    alignas(16) u8 stages[greatest(WARPS * Stages::BYTES, 1)];
  };

  template <class Factors>
  static DEV void run(const Params& p, const Factors& b, bool b_is_settled, const GemmWorkTile& tile,
                      SharedStorage& shared) {
    const int warp = shuffle(int(threadIdx.x / 32), 0);
    b.with_decoder(PRODUCTS == 2 && warp >= SLICES, [&](auto decoder, const auto& params) {
      using T = typename decltype(decoder)::Element;
      WarpSlice<decltype(decoder), Stages, ROWS, COLUMNS, SLICES, BUFFERS, RAGGED> slice(params, tile);
      const Stages stages = {shared_address(shared.stages) + warp * Stages::BYTES + threadIdx.x % 32 * 16};
      slice.run(tile.k_begin + warp % SLICES * 4 * decoder.DEPTH, b_is_settled, stages, [&](int own, const T*& start) {
        int row = least(tile.row + own, tile.row_end - 1);  // those outside the matrix repeat its last
        const bool exists = p.picks.template locate<Index>(row);
        start = p.a.template address<T>({tile.outer, tile.inner, row});
        return exists;
      });
#pragma unroll
      for (int two = 0; two < COLUMNS / 16; ++two)
        shared.sums[warp].store(threadIdx.x % 32 / 4 * (COLUMNS / 8) + 2 * two, slice.sums[two][0]);
    });
  }
};
