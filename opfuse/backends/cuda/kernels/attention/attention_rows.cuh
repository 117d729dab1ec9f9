// A warp's 16 rows of a work tile: masking, the softmax between QK and PV, and the epilogue.
// Both tensor-core kernels use it, since mma.sync and wgmma lay out their accumulators alike.
#pragma once
#include "kernels/attention/attention_merge.cuh"
#include "kernels/attention/score_ops.cuh"

// PRESCALED applies `Spec::modify` before the softmax. It is needed for score ops, and for a negative or extreme scale.
// LAZY suits wide accumulators; see OnlineSoftmax. Blocks of keys must be visited from the last to the first.
template <class Spec, int HEAD, int KEYS, bool PRESCALED, bool LAZY = false> struct QueryRows {
  using T = typename Spec::T;
  using Scores = f32[KEYS / 2];
  using Partials = SplitKvPartials<Spec, HEAD>;

  const AttentionProblem& p;
  const AttentionSchedule& schedule;
  const AttentionTile<Spec>& tile;  // in shared memory, to save registers
  const int first_row;
  int ancestor[2];  // in a tree, each row's latest ancestor that no block so far contained
  OnlineSoftmax<PRESCALED> softmax;
  f32 acc[HEAD / 2] = {};

  static DEV int lane() { return thread_index_anew() % 32; }
  static DEV int first_column() { return lane() % 4 * 2; }
  DEV int row_number(int row) const { return first_row + lane() / 4 + 8 * row; }
  DEV TileRow query_of(int row) const { return tile.row(schedule, row_number(row)); }

  DEV QueryRows(const AttentionProblem& p, const AttentionSchedule& schedule, const AttentionTile<Spec>& tile,
                int first_row)
      : p(p), schedule(schedule), tile(tile), first_row(first_row), softmax(f32(p.scale)) {
    if constexpr (Spec::TREE) ancestor[0] = query_of(0).token, ancestor[1] = query_of(1).token;
  }

  // The thread's scores for one block of keys, in the form that ScoreOps takes.
  struct BlockScores {
    const QueryRows& rows;
    Scores& scores;
    int block;

    template <class F> DEV void map(F f) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) scores[i] = f(scores[i]);
    }

    template <class E, class F> DEV void map_with(const Operand<4>& operand, F f) {
      const Sequence<Spec>& sequence = rows.tile.sequence;
      const bool varies_by_key_only = (operand.strides[1] | operand.strides[2]) == 0;
      const E* keys = operand.address<E>({sequence.index, 0, 0, block * KEYS});
      const bool is_whole = block * KEYS + KEYS <= sequence.keys.length && u64(keys) % (2 * sizeof(E)) == 0;
      if (varies_by_key_only && is_whole) map_by_key(reinterpret_cast<const Vector<E, 2>*>(keys + first_column()), f);
      else map_by_row<E>(operand, f);
    }

    // A padding mask is the same for every query, so one load serves four scores.
    template <class Pair, class F> DEV void map_by_key(const Pair* pairs, F f) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; i += 4) {
        const Pair pair = pairs[column_of(i) / 2];
#pragma unroll
        for (int j = 0; j < 4; ++j) scores[i + j] = f(scores[i + j], pair.at[j % 2]);
      }
    }

    template <class E, class F> DEV void map_by_row(const Operand<4>& operand, F f) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const TileRow query = rows.query_of(row);
        const int column = block * KEYS + first_column(), left = rows.tile.sequence.keys.length - column;
        const E* elements = operand.address<E>({rows.tile.sequence.index, query.head, query.token, column});
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i)
          if (row_of(i) == row) scores[i] = f(scores[i], column_of(i) < left ? elements[column_of(i)] : E{});
      }
    }
  };

  // Returns a bit for each of the thread's columns in this block that is an ancestor of the row's node, or the node.
  DEV u32 ancestors_in(int block, int row) {
    static_assert(!Spec::TREE || KEYS <= 128);
    const int first_node = block * KEYS - tile.sequence.prefix();
    u32 bits = 0;
    for (int& node = ancestor[row]; node >= greatest(first_node, 0); node = tile.sequence.parent(p, node)) {
      const int column = node - first_node;
      if (column < KEYS && column % 8 / 2 == lane() % 4) bits |= 1 << (column / 8 * 2 + column % 2);
    }
    return bits;
  }

  DEV void apply_mask(Scores& scores, int block) {
    const int column = block * KEYS + first_column();
    int first[2], end[2];  // the visible keys, counted from this thread's first column
    u32 ancestors[2] = {};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = query_of(row).token;
      first[row] = tile.sequence.first_key(p, token) - column;
      end[row] = (Spec::TREE ? tile.end_unmasked : tile.sequence.end_key(token)) - column;
      if constexpr (Spec::TREE) ancestors[row] = ancestors_in(block, row);
    }
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) {
      const bool is_late = column_of(i) >= end[row_of(i)], is_early = Spec::WINDOWED && column_of(i) < first[row_of(i)];
      const bool is_ancestor = Spec::TREE && ancestors[row_of(i)] >> (i / 4 * 2 + i % 2) & 1;
      if ((is_late && !is_ancestor) || is_early) scores[i] = -infinity();
    }
  }

  // Replaces a block's scores by their unnormalized probabilities.
  DEV void softmax_step(Scores& scores, int block, bool is_unmasked) {
    if constexpr (PRESCALED) Spec::modify(ScoreOps<T, BlockScores>{p, {*this, scores, block}});
    if (!is_unmasked) apply_mask(scores, block);
    softmax.template update<LAZY>(scores);
  }

  static DEV void pack_probs(u32 (&probs)[KEYS / 4], const Scores& scores) {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) probs[i] = pack<T>(scores[2 * i], scores[2 * i + 1]);
  }

  DEV void rescale_acc() {
    if (LAZY && __all_sync(ALL_LANES, softmax.rescale[0] == 1.f && softmax.rescale[1] == 1.f)) return;
#pragma unroll
    for (int i = 0; i < HEAD / 2; ++i) acc[i] *= softmax.rescale[row_of(i)];
  }

  // Adds the keys that `causal` hides, each with the fill as its score. The main loop skips them, which is exact while
  // their weight underflows to 0. Only a row whose scores are all near the fill, or below it, takes this slow loop.
  DEV void add_filled_keys() {
    const f32 fill = f32(PRESCALED ? p.causal_fill : p.unscaled_causal_fill);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!(approx::exp2((fill - softmax.row_max[row]) * softmax.scale_log2) > 0.f)) continue;
      const TileRow query = query_of(row);
      const int first = query.token + 1, end = tile.sequence.keys.length;
      if (!query.exists || first >= end) continue;
      const f32 weight = softmax.add_equal_scores(row, fill, end - first);
#pragma unroll
      for (int i = 0; i < HEAD / 2; ++i)
        if (row_of(i) == row) acc[i] *= softmax.rescale[row];
      const int features_left = int(p.v.sizes[3]) - first_column();
#pragma unroll 1
      for (int key = first; key < end; ++key) {
        const T* values = p.v.address<T>({tile.sequence.index, key, tile.kv_head, first_column()});
#pragma unroll
        for (int i = 0; i < HEAD / 2; ++i)
          if (row_of(i) == row && column_of(i) < features_left)
            acc[i] += weight * widen(values[column_of(i) * p.v.strides[3]]);
      }
    }
  }

  // Normalizes and stores the rows, or stores a split's partial results for Partials::merge_if_last.
  // `staging` is 16 rows of a swizzled tile.
  template <bool STAGED> DEV void finish(u8* staging) {
    softmax.finish();
    if constexpr (Spec::CAUSAL_FILL)
      if (tile.first_block == 0 && tile.last_block >= 0) add_filled_keys();  // exactly one split has the first block
    if (tile.splits > 1) return store_partial();
    u32 results[HEAD / 16][4];
#pragma unroll
    for (int i = 0; i < HEAD / 4; ++i)
      results[i / 4][i % 4] =
          pack<T>(acc[2 * i] * softmax.normalizer(i % 2), acc[2 * i + 1] * softmax.normalizer(i % 2));
    if constexpr (STAGED) store_through(staging, results);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (STAGED && !p.lse.data) break;
      const TileRow query = query_of(row);
      if (!query.exists) continue;
      if (p.lse.data && lane() % 4 == 0)
        *tile.sequence.template query_row<f32>(p.lse, query.token, query.head) = softmax.lse(row);
      if constexpr (!STAGED) {
        T* target = tile.sequence.template query_row<T>(p.out, query.token, query.head);
#pragma unroll
        for (int i = 0; i < HEAD / 8; ++i) {
          const u32 pair = results[i / 2][i % 2 * 2 + row];
          const Vector<T, 2> values = {{{u16(pair)}, {u16(pair >> 16)}}};
          store_features<2>(p, target, 8 * i + first_column(), values.at, has_wide_rows(p));
        }
      }
    }
  }

  DEV void store_partial() const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!query_of(row).exists) continue;
      f32* target = Partials::row(schedule, tile.first_slot + tile.split, row_number(row));
#pragma unroll
      for (int i = 0; i < HEAD / 2; i += 4)
        *reinterpret_cast<float2*>(target + first_column() + column_of(i)) = {acc[i + 2 * row], acc[i + 2 * row + 1]};
      if (lane() % 4 == 0) *reinterpret_cast<float2*>(target + HEAD) = {softmax.row_max[row], softmax.row_sum[row]};
    }
  }

  // Stores the rows through shared memory, so that each goes out in whole cache lines. A TMA store would run on into
  // the next sequence.
  DEV void store_through(u8* staging, const u32 (&results)[HEAD / 16][4]) const {
    const TileRow query = tile.row(schedule, first_row + lane() % 16);
    const u64 own_target = query.exists ? u64(tile.sequence.template query_row<T>(p.out, query.token, query.head)) : 0;
    static_for<ceil_div(HEAD, 64)>([&](auto sub) {
      static_for<least(HEAD - sub * 64, 64) / 16>([&](auto i) { store_fragment(staging, i, results[4 * sub + i]); });
      __syncwarp();
      auto store_rows = [&](int first, bool is_wide) {
        const int row = first + lane() / 8, chunk = lane() % 8;
        if (T* target = reinterpret_cast<T*>(shuffle(own_target, row)))
          store_features<8>(p, target, sub * 64 + chunk * 8,
                            reinterpret_cast<T*>(staging + swizzled_offset(row, chunk)), is_wide);
      };
      if (has_wide_rows(p)) {
#pragma unroll
        for (int first = 0; first < 16; first += 4) store_rows(first, true);
      } else {
#pragma unroll 1
        for (int first = 0; first < 16; first += 4) store_rows(first, false);
      }
      __syncwarp();
    });
  }
};
