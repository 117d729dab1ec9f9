// The main loop of transposed.cuh on mma.sync. Both factors go straight from global memory to registers. A warp covers
// the whole tile of one B, and the warps take turns along K.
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

// One warp's share of a work tile: a step of 4 x DEPTH values of K in every SLICES. Its loads run AHEAD steps before
// their use. With RAGGED, K may end within a step.
template <class Decoder, int ROWS, int COLUMNS, int SLICES, int AHEAD, bool RAGGED> struct WarpSlice {
  using T = typename Decoder::Element;
  using B = DecodedLines<Decoder, greatest(Decoder::LINES, 2)>;
  static constexpr int LINES = COLUMNS / 8, UNITS = LINES / B::LINES, GROUPS = ROWS / 8;  // of each thread
  static constexpr int DEPTH = Decoder::DEPTH, WORDS = DEPTH * sizeof(T) / 4, STRIDE = SLICES * 4 * DEPTH;

  const typename Decoder::Params& p;
  const int k_end;
  B b[UNITS];
  const T* rows[GROUPS];
  typename B::Raw raw_b[AHEAD][UNITS];
  u32 raw_a[AHEAD][GROUPS][WORDS];
  f32 sums[LINES / 2][GROUPS][4] = {};

  // Rows outside the matrix repeat its last.
  DEV WarpSlice(const Operand<4>& a, const typename Decoder::Params& p, const GemmWorkTile& tile)
      : p(p), k_end(tile.k_end) {
    const int quad = threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < UNITS; ++i) b[i].locate(p, tile, quad * LINES + i * B::LINES);
#pragma unroll
    for (int i = 0; i < GROUPS; ++i)
      rows[i] = a.address<T>({tile.outer, tile.inner, least(tile.row + 8 * i + quad, tile.row_end - 1)});
  }

  // Returns where this lane's patches start, in the step at `k`.
  DEV int own_k(int k) const {
    k += threadIdx.x % 4 * DEPTH;
    return RAGGED ? least(k, k_end - DEPTH) : k;
  }

  DEV void fetch_a(int slot, int k) {
#pragma unroll
    for (int i = 0; i < GROUPS * WORDS / 4; ++i) {
      const int group = i / (WORDS / 4), vector = i % (WORDS / 4);
      fetch_bytes<16, true>(raw_a[slot][group] + 4 * vector, rows[group] + own_k(k) + 16 / sizeof(T) * vector);
    }
  }

  DEV void multiply(int slot, int unit, int k, const typename Decoder::Tables& tables) {
    const u32 kept = !RAGGED || k + threadIdx.x % 4 * DEPTH < k_end ? ~0u : 0;
    typename B::Decoded decoded;
    b[unit].decode(p, own_k(k), raw_b[slot][unit], tables, decoded);
    Tf32Sums of_step[B::LINES / 2][GROUPS] = {};
#pragma unroll
    for (int word = 0; word < WORDS; word += 2)
#pragma unroll
      for (int i = 0; i < B::LINES / 2 * GROUPS; ++i) {
        const int two = i / GROUPS, group = i % GROUPS;
        u32 of_b[4];
        B::fragment(decoded, 2 * two, word, kept, of_b);
        const u32 of_a[] = {raw_a[slot][group][word] & kept, raw_a[slot][group][word + 1] & kept};
        f32(&total)[4] = sums[unit * B::LINES / 2 + two][group];
        if constexpr (is_half<T>) mma<T>(total, of_b, of_a);
        else of_step[two][group].add_product(of_b, of_a);
        if (!is_half<T> && word + 2 == WORDS) of_step[two][group].add_to(total);
      }
  }

  // Runs the steps from the one at `k` on.
  DEV void run(int k, bool b_is_settled, bool prefetches) {
    if (prefetches && !b_is_settled && k < k_end) b[0].prefetch(p, own_k(k));
    if (!b_is_settled) wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < AHEAD * UNITS; ++i)
      if (const int early = k + i / UNITS * STRIDE; early < k_end)
        b[i % UNITS].fetch(p, own_k(early), raw_b[i / UNITS][i % UNITS]);
    typename Decoder::Tables tables;
    Decoder::tabulate(p, tables);
    wait_for_previous_kernel();
#pragma unroll
    for (int slot = 0; slot < AHEAD; ++slot)
      if (k + slot * STRIDE < k_end) fetch_a(slot, k + slot * STRIDE);
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int slot = 0; slot < AHEAD; ++slot, k += STRIDE) {
        if (k >= k_end) return;
        const int later = k + AHEAD * STRIDE;
#pragma unroll
        for (int unit = 0; unit < UNITS; ++unit) {
          multiply(slot, unit, k, tables);
          if (later < k_end) b[unit].fetch(p, own_k(later), raw_b[slot][unit]);
        }
        if (later < k_end) fetch_a(slot, later);
      }
    }
  }
};

// In a dual GEMM, half the warps take each B.
template <int ROWS_, int COLUMNS_, int PRODUCTS, int WARPS, int AHEAD, bool RAGGED, int BLOCKS> struct MmaMainloop {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, SLICES = WARPS / PRODUCTS;
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = BLOCKS;

  struct Params {
#include "kernels/gemm/quantised/mma.py:MmaParams"
  };
  struct SharedStorage {
    SliceSums<ROWS, COLUMNS> sums[PRODUCTS * SLICES];
  };

  template <class Factors>
  static DEV void run(const Params& p, const Factors& b, bool b_is_settled, const GemmWorkTile& tile, SharedStorage& shared) {
    const int warp = shuffle(int(threadIdx.x / 32), 0);
    b.with_decoder(PRODUCTS == 2 && warp >= SLICES, [&](auto decoder, const auto& params) {
      WarpSlice<decltype(decoder), ROWS, COLUMNS, SLICES, AHEAD, RAGGED> slice(p.a, params, tile);
      slice.run(tile.k_begin + warp % SLICES * 4 * decoder.DEPTH, b_is_settled, p.prefetches);
#pragma unroll
      for (int two = 0; two < COLUMNS / 16; ++two)
        shared.sums[warp].store(threadIdx.x % 32 / 4 * (COLUMNS / 8) + 2 * two, slice.sums[two][0]);
    });
  }
};
