// Runs the score and mask regions on the scores that a thread holds, and brings their inputs to it.
#pragma once
#include "device/ampere.cuh"
#include "kernels/attention/attention_schedule.cuh"
#include "kernels/attention/softmax.cuh"

// A thread's two rows, of the 16 of its warp.
template <class Spec> struct ThreadRows {
  const AttentionProblem<Spec>& p;
  const AttentionSchedule& schedule;
  const AttentionTile<Spec>& tile;  // in shared memory, to save registers
  const int first_row;              // the warp's

  static DEV int lane() { return thread_index_anew() % 32; }
  static DEV int first_column() { return lane() % 4 * 2; }
  DEV int row_number(int row) const { return first_row + lane() / 4 + 8 * row; }
  DEV TileRow query_of(int row) const { return tile.row(schedule, row_number(row)); }

  // Returns the queries of the warp's rows, with all the tile's heads.
  DEV QueryBox box() const {
    const int origin = tile.sequence.query_origin(), last_head = tile.first_head + int(schedule.heads) - 1;
    const int top = tile.row(schedule, first_row).token, bottom = tile.row(schedule, first_row + 15).token;
    return {tile.sequence.index, tile.first_head, last_head, origin + top, origin + bottom};
  }

  DEV ScorePoint<Spec> point(TileRow query, int key) const {
    const Sequence<Spec>& sequence = tile.sequence;
    return {p, {sequence.index, query.head, sequence.query_origin() + query.token, sequence.key_origin() + key}};
  }
};

// How a region's input is read. Those that differ between keys have neighbouring keys next to each other.
enum InputMode {
  BY_ROW,    // it does not differ between keys, or is not read at the point
  BY_KEY,    // it does not differ between heads or queries
  BY_HEAD,   // it does not differ between queries, and a tile has one head
  BY_SCORE,  // it differs between the rows of a tile
  STAGED,    // the same, through shared memory
};

// The rows of staged inputs start and end on multiples of BYTES, so that is the size of each copy. They are
// CACHED in L1 if many rows copy the same few lines, for which they would otherwise queue at one slice of L2.
template <int BYTES, bool CACHED, InputMode... MODES> struct InputModes {
  static constexpr int COPY_BYTES = BYTES;
  static constexpr bool THROUGH_L1 = CACHED;
  static constexpr InputMode OF[] = {MODES..., BY_ROW};
  static constexpr bool ANY_STAGED = ((MODES == STAGED) || ...);
};

// Reads one element of a pair. Narrow ones load as one word, which the read of the other element then shares.
template <class T> DEV Compute<T> half_of(const Vector<T, 2>* pair, bool is_second) {
  if constexpr (is_half<T>) {
    return unpack<T>(*reinterpret_cast<const u32*>(pair), is_second);
  } else if constexpr (is_same<T, i1>) {
    u32 word = *reinterpret_cast<const u16*>(pair);
    asm("" : "+r"(word));  // or the compiler narrows the load again
    return word & (is_second ? 0xff00 : 0xff);
  } else {
    return widen(pair->at[is_second]);
  }
}

// A thread's scores for one block of keys.
//
// A thread needs only two neighbouring elements of a row, which makes for slow loads from global memory. So an input
// that differs between rows is staged: each warp copies its 16 rows into shared memory of its own, a block ahead.
template <class Spec, int KEYS, class Modes> struct BlockScores {
  template <int I> using Input = TypeAt<I, typename Spec::Inputs>;
  template <int I> using Pair = Vector<Input<I>, 2>;
  static constexpr int INPUTS = Spec::Inputs::COUNT, LAST_COLUMN = column_of(KEYS / 2 - 1);

  // The padding puts the rows of one load in different banks.
  template <int I> static constexpr int PITCH = KEYS * sizeof(Input<I>) + greatest<int>(8 * sizeof(Input<I>), 16);

  // Returns where input I starts in a warp's staging memory.
  template <int I> static DEV constexpr int staging_offset() {
    if constexpr (I == 0) return 0;
    else return staging_offset<I - 1>() + (Modes::OF[I - 1] == STAGED) * 16 * PITCH<I - 1>;
  }
  static constexpr int STAGING_BYTES = staging_offset<INPUTS>();

  // A mask that is staged is as cheap to apply as a bit for each score would be.
  static constexpr bool MASKS_BY_BITS = Spec::MASK && staging_offset<Spec::SCORE_INPUTS>() == STAGING_BYTES;

  // Starts copying a block's staged inputs. The four lanes that share a row of scores copy that row.
  static DEV void prefetch(const ThreadRows<Spec>& rows, int block, bool is_partial, u8* staging) {
    static_for<INPUTS>([&](auto input) {
      constexpr int I = input, BYTES = greatest<int>(Modes::COPY_BYTES, sizeof(Input<I>));
      constexpr int PER_CHUNK = BYTES / sizeof(Input<I>);
      if constexpr (Modes::OF[I] == STAGED) {
        if (I >= Spec::SCORE_INPUTS && !is_partial) return;
        const int lane = rows.lane(), first = lane % 4 * PER_CHUNK;
        const int left = rows.tile.sequence.keys.length - block * KEYS - first;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const TileRow query = rows.query_of(row);
          const Input<I>* source = rows.point(query, block * KEYS + first).template address<I>();
          const u32 target =
              shared_address(staging) + staging_offset<I>() + (lane / 4 + 8 * row) * PITCH<I> + lane % 4 * BYTES;
#pragma unroll
          for (int key = 0; key < KEYS; key += 4 * PER_CHUNK)
            if (key + 4 * PER_CHUNK <= KEYS || key + first < KEYS)
              copy_async_or_zeros<BYTES, Modes::THROUGH_L1>(target + key * sizeof(Input<I>), source + key,
                                                            query.exists && key < left);
        }
      }
    });
    commit_copies();
  }

  // The Point of a row's first score. A dry run of a region on it finds where the row's elements start in each input,
  // and whether all of them can be read with no checks. The compiler drops the rest of that run.
  struct RowStart : ScorePoint<Spec> {
    const u8* staged;  // the warp's staging memory
    int row, left;     // among the warp's 16; the keys from here to the sequence's end
    int first_head;    // the tile's
    bool is_interior;
    const void* runs[Spec::RUNS + 1];
    f32 converted[Spec::RUNS + 1];

    template <int I> DEV const Input<I>* elements() const {
      const int(&at)[4] = this->coordinates;
      if constexpr (Modes::OF[I] == STAGED)
        return reinterpret_cast<const Input<I>*>(staged + staging_offset<I>() + row * PITCH<I>) +
               ThreadRows<Spec>::first_column();
      constexpr bool HAS_ROWS = Modes::OF[I] != BY_KEY && Modes::OF[I] != BY_HEAD;
      const int head = Modes::OF[I] == BY_HEAD ? first_head : HAS_ROWS * at[HEAD_AXIS];
      return this->inputs[I].template address<Input<I>>({at[BATCH], head, HAS_ROWS * at[QUERY]}) +
             (Modes::OF[I] == BY_ROW ? 0 : at[KEY]);
    }

    template <int I> DEV auto read() {
      if constexpr (Modes::OF[I] == BY_ROW) return widen(*elements<I>());
      if constexpr (Modes::OF[I] != BY_ROW && Modes::OF[I] != STAGED)
        is_interior &= (left > LAST_COLUMN) & (u64(elements<I>()) % sizeof(Pair<I>) == 0);
      return Compute<Input<I>>{};
    }

    template <int I, int NUMBER, int AXIS, class... Where> DEV auto load_run(Where... where) {
      const Operand<Spec::RANK>& input = this->inputs[I];
      const i64 subscripts[] = {where...};
      Input<I>* first;
      is_interior &= input.template locate<i64>(first, where...) & (input.strides[AXIS] == 1) &
                     (subscripts[AXIS] < input.sizes[AXIS] - LAST_COLUMN);
      runs[NUMBER] = first;
      return Compute<Input<I>>{};
    }

    template <int NUMBER, int STEP> DEV f32 convert_run(i64 value) {
      is_interior &= u64(value + (1 << 23)) < 1 << 24;  // so that the sums are exact
      return converted[NUMBER] = f32(i32(value));
    }
  };

  // The Point of the score that lies `column` keys after a row's first.
  template <bool IS_INTERIOR> struct Point : ScorePoint<Spec> {
    const RowStart& start;
    int column;

    template <int I> DEV auto read() const {
      const Input<I>* elements = start.template elements<I>();
      if constexpr (Modes::OF[I] == BY_ROW) {
        return widen(*elements);
      } else if constexpr (Modes::OF[I] == STAGED || IS_INTERIOR) {
        return half_of(reinterpret_cast<const Pair<I>*>(elements) + u32(column) / 2, column & 1);
      } else {
        return widen(column < start.left ? elements[column] : Input<I>{});
      }
    }

    template <int I, int NUMBER, int AXIS, class... Where> DEV auto load_run(Where... where) const {
      if constexpr (IS_INTERIOR) return widen(static_cast<const Input<I>*>(start.runs[NUMBER])[column]);
      else return this->template load<I>(NUMBER, where...);
    }

    template <int NUMBER, int STEP> DEV f32 convert_run(i64 value) const {
      return IS_INTERIOR ? start.converted[NUMBER] + STEP * column : f32(value);
    }
  };

  // Calls `run(point_of, is_interior)`, where `point_of(row, column)` is a Point on which `region(at)` can run.
  template <class Region, class Run>
  static DEV void with_points(const ThreadRows<Spec>& rows, int block, const u8* staging, Region region, Run run) {
    const int key = block * KEYS + rows.first_column(), left = rows.tile.sequence.keys.length - key;
    const int upper = rows.lane() / 4, head = rows.tile.first_head;
    RowStart starts[] = {{rows.point(rows.query_of(0), key), staging, upper, left, head, true},
                         {rows.point(rows.query_of(1), key), staging, upper + 8, left, head, true}};
    region(starts[0]), region(starts[1]);
    auto run_as = [&](auto is_interior) {
      auto point_of = [&](int row, int column) {
        Point<decltype(is_interior){} != 0> at = {starts[row], starts[row], column};
        at.coordinates[KEY] += column;
        return at;
      };
      run(point_of, is_interior);
    };
    if (starts[0].is_interior & starts[1].is_interior) run_as(Constant<1>{});
    else run_as(Constant<0>{});
  }

  // Replaces each score by `f(at, score)`.
  template <class F>
  static DEV void map(const ThreadRows<Spec>& rows, f32 (&scores)[KEYS / 2], int block, const u8* staging, F f) {
    with_points(rows, block, staging, [&](auto& at) { f(at, 0.f); }, [&](auto point_of, auto) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) {
        auto at = point_of(row_of(i), column_of(i));
        scores[i] = f(at, scores[i]);
      }
    });
  }

  // Runs the mask region, and sets bit `bit_of(i)` of a row's word if score i is seen. That needs no scores, so it can
  // overlap their product. Much of a partial block is often empty or full for the warp's own rows, so its lanes first
  // classify a cell of keys each.
  static DEV void run_mask(const ThreadRows<Spec>& rows, u32 (&seen)[2], int block) {
    static_assert(KEYS <= 128);
    constexpr int CELLS = ceil_div(KEYS, CELL);
    constexpr bool BY_CELL = Spec::SKIPS && CELLS > 1;
    u32 partial = (1 << CELLS) - 1;
    seen[0] = seen[1] = 0;
    if constexpr (BY_CELL) {
      const int cell = rows.lane() / 8, first = block * KEYS + cell * CELL, keys = rows.tile.sequence.keys.length;
      const int origin = rows.tile.sequence.key_origin(), last = least(first + CELL, keys) - 1;
      const bool exists = cell < CELLS && first < keys;
      const u32 kind = exists ? classify<Spec>(rows.p, rows.box(), origin + first, origin + last) : 0;
      seen[0] = seen[1] = __ballot_sync(ALL_LANES, kind == MAY_SEE);  // a cell has 8 lanes, as it has 8 bits
      partial = __reduce_or_sync(ALL_LANES, (kind == (MAY_SEE | MAY_HIDE)) << cell);
      if (!partial) return;
    }
    auto run = [&](auto point_of, auto is_interior) {
      auto run_cell = [&](u32 cell) {
        constexpr int UNROLLED = decltype(is_interior){} || !Spec::RUNS ? 2 : 1;  // checked loads take many registers
#pragma unroll UNROLLED
        for (u32 half = 0; half < 2; ++half) {
          const u32 fragment = 2 * cell + half;
          if (KEYS % CELL && fragment == KEYS / 16) break;
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            auto at = point_of(row_of(i), 16 * fragment + column_of(i));
            if (Spec::mask(at)) seen[row_of(i)] |= 1 << bit_of(i) << 4 * fragment;
          }
        }
      };
      if constexpr (BY_CELL || Spec::RUNS) {
#pragma unroll 1
        for (u32 cells = partial; cells; cells &= cells - 1) run_cell(__ffs(cells) - 1);
      } else {
        static_for<CELLS>([&](auto cell) { run_cell(cell); });
      }
    };
    with_points(rows, block, nullptr, [](auto& at) { Spec::mask(at); }, run);
  }
};
