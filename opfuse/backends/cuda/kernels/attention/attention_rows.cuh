// A warp's 16 rows of a work tile: masking, the softmax between QK and PV, and the epilogue.
// Both tensor-core kernels use it, since mma.sync and wgmma lay out their accumulators alike.
#pragma once
#include "kernels/attention/attention_merge.cuh"
#include "kernels/attention/block_scores.cuh"

// PRESCALED applies the scale before the softmax. It is needed for a cap or a score region, for f32, and for a negative
// or extreme scale. Modes is that of BlockScores, and LAZY that of OnlineSoftmax. SLICES neighbouring warps, or
// groups of SLICE_THREADS, share the rows, and each accumulates a slice of V's VALUES features. Blocks of keys must be
// visited from the last to the first.
template <class Spec, int VALUES, int KEYS, bool PRESCALED, class Modes, bool LAZY, int SLICES, int SLICE_THREADS = 32>
struct QueryRows : ThreadRows<Spec> {
  using T = typename Spec::T;
  using Scores = f32[KEYS / 2];
  using Block = BlockScores<Spec, KEYS, Modes>;
  using Partials = SplitKvPartials<Spec, VALUES>;
  using Base = ThreadRows<Spec>;
  using Base::lane, Base::first_column, Base::row_number, Base::query_of;
  using Base::p, Base::schedule, Base::tile, Base::first_row;
  static constexpr int FEATURES = VALUES / SLICES;

  int ancestor[2];  // in a tree, each row's latest ancestor that no block so far contained
  OnlineSoftmax<T, PRESCALED> softmax;
  f32 acc[FEATURES / 2] = {};
  u64 own_target;  // the address of the result's row that has the lane's number, or 0 if there is none

  static DEV int slice() { return thread_index_anew() / SLICE_THREADS % SLICES; }
  static DEV int first_feature() { return slice() * FEATURES + first_column(); }

  DEV QueryRows(const AttentionProblem<Spec>& p, const AttentionSchedule& schedule, const AttentionTile<Spec>& tile,
                int first_row)
      : Base{p, schedule, tile, first_row}, softmax(f32(p.scale)) {
    if constexpr (Spec::TREE) ancestor[0] = query_of(0).token, ancestor[1] = query_of(1).token;
  }

  // Returns a bit for each of the thread's columns in this block that is an ancestor of the row's node, or the node.
  DEV u32 ancestors_in(int block, int row) {
    const int first_node = block * KEYS - tile.sequence.prefix();
    u32 bits = 0;
    for (int& node = ancestor[row]; node >= greatest(first_node, 0); node = tile.sequence.parent(p, node)) {
      const int column = node - first_node;
      if (column < KEYS && column % 8 / 2 == lane() % 4) bits |= 1 << (column / 8 * 2 + column % 2);
    }
    return bits;
  }

  // Returns a bit for each of the thread's columns in a block that lies before the key.
  static DEV u32 columns_before(int key, int block) {
    static_assert(KEYS <= 128);
    const u32 distance = greatest(key - block * KEYS - first_column(), 0);
    return __funnelshift_lc(~0u, 0, distance / 8 * 2 + least(distance % 8, 2u));
  }

  // Gives `value` to each score of a row whose bit is clear. One instruction turns seven bits into predicates.
  static DEV void keep_only(Scores& scores, int row, u32 bits, f32 value) {
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i)
      if (row_of(i) == row && !(bits >> bit_of(i) & 1)) scores[i] = value;
  }

  DEV void apply_mask(Scores& scores, int block) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = query_of(row).token;
      u32 seen = columns_before(Spec::TREE ? tile.end_unmasked : tile.sequence.end_key(token), block);
      if constexpr (Spec::TREE) seen |= ancestors_in(block, row);
      if constexpr (Spec::WINDOWED) seen &= ~columns_before(tile.sequence.first_key(p, token), block);
      keep_only(scores, row, seen, hidden_score<Spec, PRESCALED>(p));
    }
    if (const int keys = tile.sequence.keys.length; Spec::FILL && keys - block * KEYS < KEYS) {
#pragma unroll
      for (int row = 0; row < 2; ++row) keep_only(scores, row, columns_before(keys, block), -infinity());
    }
  }

  // Starts copying a step's staged inputs into the warp's `staging`. The kernel must wait for those copies.
  DEV void prefetch_inputs(int step, u8* staging) const {
    if constexpr (Modes::ANY_STAGED) {
      __syncwarp();  // all lanes have read the last block's
      if (step >= tile.first_step) Block::prefetch(*this, tile.block_at(step), tile.is_partial(step), staging);
    }
  }

  // Returns what masks the block of this step.
  DEV KeyBlock masks_of(int step) const {
    KeyBlock block = tile.template visit<KEYS>(step);
    if constexpr (Block::MASKS_BY_BITS)
      if (block.is_partial) Block::run_mask(*this, block.seen, block.number);
    return block;
  }

  // Replaces a block's products by their unnormalized probabilities.
  DEV void softmax_step(Scores& scores, const KeyBlock& block, u8* staging) {
    if constexpr (PRESCALED)
      Block::map(*this, scores, block.number, staging,
                 [&](auto& at, f32 product) { return Spec::score(at, scaled_and_capped(p, product)); });
    if (block.is_partial) {  // it selects, because adding the fill would keep a NaN
      const f32 hidden = hidden_score<Spec, PRESCALED>(p);
      if constexpr (Block::MASKS_BY_BITS) {
#pragma unroll
        for (int row = 0; row < 2; ++row) keep_only(scores, row, block.seen[row], hidden);
      } else if constexpr (Spec::MASK) {
        Block::map(*this, scores, block.number, staging,
                   [&](auto& at, f32 score) { return Spec::mask(at) ? score : hidden; });
      }
    }
    prefetch_inputs(block.step - 1, staging);
    if (!block.is_unmasked) apply_mask(scores, block.number);
    softmax.template update<LAZY>(scores);
  }

  DEV void rescale_acc() {
    if (LAZY && __all_sync(ALL_LANES, softmax.rescale[0] == 1.f && softmax.rescale[1] == 1.f)) return;
#pragma unroll
    for (int i = 0; i < FEATURES / 2; ++i) acc[i] *= softmax.rescale[row_of(i)];
  }

  DEV void rescale_row(int row, f32 factor) {
#pragma unroll
    for (int i = 0; i < FEATURES / 2; ++i)
      if (row_of(i) == row) acc[i] *= factor;
  }

  DEV void add_sinks() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const f32 sink = sink_of(p, query_of(row).head);
      softmax.add_equal_scores(row, PRESCALED ? sink : sink * approx::reciprocal(f32(p.scale)), 1);
      rescale_row(row, softmax.rescale[row]);
    }
  }

  DEV void add_filled_keys() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      auto rescale = [&](f32 factor) { rescale_row(row, factor); };
      add_skipped_keys(p, tile, softmax, row, rescale, [&](f32 weight, const T* values) {
        const int first = first_feature(), features_left = int(p.v.sizes[3]) - first;
#pragma unroll
        for (int i = 0; i < FEATURES / 2; ++i)
          if (row_of(i) == row && column_of(i) < features_left)
            acc[i] += weight * widen(values[(first + column_of(i)) * p.v.strides[3]]);
      });
    }
  }

  // Does the part of the epilogue that needs no accumulator, so that it can overlap the last product.
  template <bool THROUGH_SHARED> DEV void prepare_to_finish() {
    softmax.finish();
    if constexpr (THROUGH_SHARED) {
      const TileRow query = tile.row(schedule, first_row + lane() % 16);
      own_target = u64(tile.sequence.template query_row<T>(p.out, query.token, query.head));
      forget(own_target);  // or the compiler moves it after the product, and under a branch
      own_target = query.exists ? own_target : 0;
    }
  }

  // Then normalizes and stores the rows, or stores a split's partial results for Partials::merge_if_last.
  // THROUGH_SHARED needs 16-bit rows, and 16 rows of a swizzled tile in `staging`.
  template <bool THROUGH_SHARED> DEV void finish(u8* staging) {
    if constexpr (Spec::SINKS)
      if (tile.split == 0 && tile.sequence.is_real(p)) add_sinks();
    if (tile.splits > 1) return store_partial();
    if constexpr (Spec::FILL) add_filled_keys();
#pragma unroll
    for (int row = 0; row < 2; ++row) rescale_row(row, softmax.normalizer(row));
    if constexpr (THROUGH_SHARED) store_through(staging);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (THROUGH_SHARED && !p.lse.data) break;
      const TileRow query = query_of(row);
      if (!query.exists) continue;
      if (p.lse.data && first_feature() == 0)
        *tile.sequence.template query_row<f32>(p.lse, query.token, query.head) = softmax.lse(row);
      if constexpr (!THROUGH_SHARED) {
        T* target = tile.sequence.template query_row<T>(p.out, query.token, query.head);
        const int first = first_feature();
#pragma unroll
        for (int i = 2 * row; i < FEATURES / 2; i += 4) {
          const Vector<T, 2> values = {narrow<T>(acc[i]), narrow<T>(acc[i + 1])};
          store_features<2>(p, target, first + column_of(i), values.at, has_wide_rows(p));
        }
      }
    }
  }

  DEV void store_partial() const {
    const int first = first_feature();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!query_of(row).exists) continue;
      f32* target = Partials::row(schedule, tile.first_slot + tile.split, row_number(row));
#pragma unroll
      for (int i = 2 * row; i < FEATURES / 2; i += 4)
        *reinterpret_cast<float2*>(target + first + column_of(i)) = {acc[i], acc[i + 1]};
      if (first == 0) *reinterpret_cast<float2*>(target + VALUES) = {softmax.row_max[row], softmax.row_sum[row]};
    }
  }

  // Stores the rows through shared memory, so that each goes out in whole cache lines. A TMA store would run on into
  // the next sequence.
  DEV void store_through(u8* staging) const {
    u32 results[FEATURES / 16][4];
#pragma unroll
    for (int i = 0; i < FEATURES / 4; ++i) results[i / 4][i % 4] = pack<T>(acc[2 * i], acc[2 * i + 1]);
    const int top = lane() / 8, chunk = lane() % 8;
    auto target_of = [&](int row) { return reinterpret_cast<T*>(shuffle(own_target, row)); };
    auto staged = [&](int row) { return reinterpret_cast<const Vector<T, 8>*>(staging + swizzled_offset(row, chunk)); };
    T* const targets[] = {target_of(top), target_of(top + 4), target_of(top + 8), target_of(top + 12)};
    static_for<ceil_div(FEATURES, 64)>([&](auto sub) {
      static_for<least(FEATURES - sub * 64, 64) / 16>(
          [&](auto i) { store_fragment(staging, i, results[4 * sub + i]); });
      __syncwarp();
      const int first = slice() * FEATURES + sub * 64 + chunk * 8;
      if (has_wide_rows(p)) {  // all loads come first, so that their latencies overlap
        const Vector<T, 8> chunks[] = {*staged(top), *staged(top + 4), *staged(top + 8), *staged(top + 12)};
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if ((targets[i] != nullptr) & (first < int(p.out.sizes[3]))) store_whole(targets[i] + first, chunks[i]);
      } else {
#pragma unroll 1
        for (int down = 0; down < 16; down += 4)
          if (T* target = target_of(top + down)) store_features<8>(p, target, first, staged(top + down)->at, false);
      }
      __syncwarp();
    });
  }
};
