// Stores a factor in full, with K innermost, for a product that reads each element too often to decode it each time.
#pragma once
#include "kernels/gemm/quantised/decoder.cuh"

// A thread decodes one patch. A warp has 4 x 8 of them, which suits codes that are packed along either axis.
// Elements of fewer than 8 BITS share bytes, the first lowest.
template <class Decoder, int BITS> struct Expansion {
  using T = typename Decoder::Element;
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, LINES = Decoder::LINES, DEPTH = Decoder::DEPTH;
  static constexpr int PER_BYTE = greatest(8 / BITS, 1);

  struct Params {
#include "kernels/gemm/quantised/expansion.py:ExpansionParams"
  };

  static DEV void run(const Params& p) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, lines = u32(p.target.sizes[0]),
              length = u32(p.target.sizes[1]) * PER_BYTE;
    const u32 line = (blockIdx.x / p.blocks_along_k * 8 + warp / 4 * 4 + lane / 8) * LINES;
    const u32 k = (blockIdx.x % p.blocks_along_k * 32 + warp % 4 * 8 + lane % 8) * DEPTH;
    typename Decoder::Line at;
    typename Decoder::Tables tables;
    typename Decoder::Raw raw;
    typename Decoder::Decoded decoded;
    Decoder::locate(p.factor, least(line, lines - LINES), at);
    wait_for_previous_kernel();
    Decoder::fetch(p.factor, at, least(k, length - DEPTH), raw);
    Decoder::tabulate(p.factor, tables);
    Decoder::look_up(p.factor, at, least(k, length - DEPTH), raw, tables);
    Decoder::decode(p.factor, at, least(k, length - DEPTH), raw, tables, decoded);
    if (line >= lines || k >= length) return;
#pragma unroll
    for (int i = 0; i < LINES; ++i) {
      T* target = p.target.template address<T>({line + i}) + k / PER_BYTE;
      if constexpr (PER_BYTE > 1) {
        Vector<u8, DEPTH / PER_BYTE> bytes = {};
#pragma unroll
        for (int j = 0; j < DEPTH; ++j) bytes.at[j / PER_BYTE] |= (decoded[i][j] & (1 << BITS) - 1) << j % PER_BYTE * BITS;
        *reinterpret_cast<decltype(bytes)*>(target) = bytes;
      } else if constexpr (Decoder::IN_PAIRS) {
        store_whole(target, decoded[i]);
      } else {
        Vector<T, DEPTH> narrowed;
#pragma unroll
        for (int j = 0; j < DEPTH; ++j) narrowed.at[j] = narrow<T>(decoded[i][j]);
        *reinterpret_cast<Vector<T, DEPTH>*>(target) = narrowed;
      }
    }
  }
};
