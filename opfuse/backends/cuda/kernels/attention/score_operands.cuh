// Brings the elements of masks and biases to the threads that hold their scores.
#pragma once
#include "device/ampere.cuh"
#include "kernels/attention/attention_schedule.cuh"
#include "kernels/attention/softmax.cuh"

// A thread's two rows, of the 16 of its warp.
template <class Spec> struct ThreadRows {
  const AttentionProblem& p;
  const AttentionSchedule& schedule;
  const AttentionTile<Spec>& tile;  // in shared memory, to save registers
  const int first_row;              // the warp's

  static DEV int lane() { return thread_index_anew() % 32; }
  static DEV int first_column() { return lane() % 4 * 2; }
  DEV int row_number(int row) const { return first_row + lane() / 4 + 8 * row; }
  DEV TileRow query_of(int row) const { return tile.row(schedule, row_number(row)); }
};

// A thread's scores for one block of keys, in the form that ScoreOps takes.
//
// A thread needs only two neighbouring elements of a row, which makes for slow loads from global memory. So an operand
// that differs between rows is staged: each warp copies its 16 rows into shared memory of its own, a block ahead.
// STAGED has a bit for each such operand. Their rows must start and end on 16-byte boundaries.
template <class Spec, int KEYS, int STAGED> struct BlockScores {
  template <int I> using Element = TypeAt<I, typename Spec::ScoreOperands>;
  template <int I> using Pair = Vector<Element<I>, 2>;

  // The padding puts the rows of one load in different banks.
  template <int I> static constexpr int PITCH = KEYS * sizeof(Element<I>) + greatest<int>(8 * sizeof(Element<I>), 16);

  // Returns where operand I starts in a warp's staging memory.
  template <int I> static DEV constexpr int staging_offset() {
    if constexpr (I == 0) return 0;
    else return staging_offset<I - 1>() + (STAGED >> (I - 1) & 1) * 16 * PITCH<I - 1>;
  }
  static constexpr int STAGING_BYTES = staging_offset<Spec::ScoreOperands::COUNT>();

  const ThreadRows<Spec>& rows;
  f32 (&scores)[KEYS / 2];
  int block;
  const u8* staging;

  template <int I> static DEV const Element<I>* row_of_operand(const ThreadRows<Spec>& rows, TileRow query, int key) {
    return rows.p.score_operands[I].template address<Element<I>>(
        {rows.tile.sequence.index, query.head, query.token, key});
  }

  // Starts copying a block's staged operands. The four lanes that share a row of scores copy that row.
  static DEV void prefetch(const ThreadRows<Spec>& rows, int block, u8* staging) {
    static_for<Spec::ScoreOperands::COUNT>([&](auto operand) {
      constexpr int I = operand, PER_CHUNK = 16 / sizeof(Element<I>);
      if constexpr (STAGED >> I & 1) {
        const int lane = rows.lane(), first = lane % 4 * PER_CHUNK;
        const int left = rows.tile.sequence.keys.length - block * KEYS - first;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const TileRow query = rows.query_of(row);
          const Element<I>* source = row_of_operand<I>(rows, query, block * KEYS + first);
          const u32 target =
              shared_address(staging) + staging_offset<I>() + (lane / 4 + 8 * row) * PITCH<I> + lane % 4 * 16;
#pragma unroll
          for (int key = 0; key < KEYS; key += 4 * PER_CHUNK)
            if (key + 4 * PER_CHUNK <= KEYS || key + first < KEYS)
              copy_async_or_zeros(target + key * sizeof(Element<I>), source + key, query.exists && key < left);
        }
      }
    });
    commit_copies();
  }

  template <class F> DEV void map(F f) {
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) scores[i] = f(scores[i]);
  }

  template <int I, class F> DEV void map_with(F f) {
    if constexpr (STAGED >> I & 1) {
      const u8* upper = staging + staging_offset<I>() + rows.lane() / 4 * PITCH<I>;
      map_pairs<I>(upper, upper + 8 * PITCH<I>, f);
    } else {
      const Operand<4>& operand = rows.p.score_operands[I];
      const bool varies_by_key_only = (operand.strides[1] | operand.strides[2]) == 0;
      const Element<I>* keys = row_of_operand<I>(rows, {}, block * KEYS);
      const bool is_whole = block * KEYS + KEYS <= rows.tile.sequence.keys.length && u64(keys) % sizeof(Pair<I>) == 0;
      if (varies_by_key_only && is_whole) map_pairs<I>(keys, keys, f);
      else map_elements<I>(f);
    }
  }

  // `upper` and `lower` point at the block's first key, in the thread's two rows.
  template <int I, class F> DEV void map_pairs(const void* upper, const void* lower, F f) {
    const int first = rows.first_column() / 2;
#pragma unroll
    for (int i = 0; i < KEYS / 2; i += 2) {
      const Pair<I> pair = (static_cast<const Pair<I>*>(row_of(i) ? lower : upper) + first)[column_of(i) / 2];
      scores[i] = f(scores[i], pair.at[0]), scores[i + 1] = f(scores[i + 1], pair.at[1]);
    }
  }

  template <int I, class F> DEV void map_elements(F f) {
    const int column = block * KEYS + rows.first_column(), left = rows.tile.sequence.keys.length - column;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Element<I>* elements = row_of_operand<I>(rows, rows.query_of(row), column);
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i)
        if (row_of(i) == row) scores[i] = f(scores[i], column_of(i) < left ? elements[column_of(i)] : Element<I>{});
    }
  }
};
