// How the few-row GEMM fills its ScaleTable, for codes whose scales change along K.
#pragma once
#include "kernels/gemm/few_rows/weights.cuh"
#include "kernels/gemm/quantised/decoder.cuh"

struct NoScales {
  static constexpr bool EXIST = false;

  struct Params {
#include "kernels/gemm/few_rows/launch.py:NoScalesParams"
  };
};

// The decoders each give one scale, of a line and a k-block. A strip's columns share theirs.
template <class Shape, class OfA, class First, class Second> struct BlockScales {
  static constexpr bool EXIST = true;

  struct Params {
#include "kernels/gemm/few_rows/codes.py:BlockScalesParams"
  };

  // A warp takes every WARPS-th of COUNT lines, and a lane every 32nd k-block. Those past the end repeat the last.
  // with_line(i, step) calls step(decoder, its parameters, line), and a first round of that starts all the loads.
  template <class Raw, int COUNT, class WithLine>
  static DEV void fill(const Params& p, f32* target, int k_blocks, int first_block, WithLine with_line) {
    constexpr int OWN = ceil_div(COUNT, Shape::WARPS);
    const int warp = Shape::warp();
#pragma unroll 1
    for (int start = 0; start < k_blocks; start += 32) {
      const int block = start + threadIdx.x % 32, k = least(first_block + block, int(p.k_blocks) - 1);
      Raw raw[OWN];
#pragma unroll
      for (int i = 0; i < 2 * OWN; ++i) {
        const int number = i % OWN * Shape::WARPS + warp;
        if (number >= COUNT) continue;
        with_line(number, [&](auto decoder, const auto& params, int line) {
          using Decoder = decltype(decoder);
          auto& own = reinterpret_cast<typename Decoder::Raw&>(raw[i % OWN]);
          typename Decoder::Line at;
          Decoder::locate(params, line, at);
          if (i < OWN) return Decoder::fetch(params, at, k, own);
          typename Decoder::Tables tables;
          typename Decoder::Decoded decoded;
          Decoder::tabulate(params, tables);
          Decoder::look_up(params, at, k, own, tables);
          Decoder::decode(params, at, k, own, tables, decoded);
          if (block < k_blocks) target[number * (k_blocks | 1) + block] = decoded[0][0];
        });
      }
    }
  }

  static DEV void load_rows(const Params& p, const ScaleTable<Shape>& table, int first_block, int rows) {
    fill<typename OfA::Raw, Shape::ROWS>(p, &table.of_row(0, 0), table.k_blocks, first_block,
                                         [&](int row, auto step) { step(OfA{}, p.a, least(row, rows - 1)); });
  }

  template <class StripAt>
  static DEV void load_strips(const Params& p, const ScaleTable<Shape>& table, int first_block, StripAt strip_at) {
    using Raw = typename Either<(sizeof(typename First::Raw) > sizeof(typename Second::Raw)), First, Second>::Raw;
    fill<Raw, Shape::STRIPS>(p, &table.of_strip(0, 0), table.k_blocks, first_block, [&](int number, auto step) {
      const Strip strip = strip_at(number);
      p.b.with_decoder(strip.product, [&](auto decoder, const auto& params) {
        step(decoder, params, least(strip.column, int(p.columns) - 1));
      });
    });
  }
};
