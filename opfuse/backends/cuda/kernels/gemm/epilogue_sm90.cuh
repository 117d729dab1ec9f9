// Hopper's GEMM epilogue that stages its operands in shared memory. It works in subtiles of 64 columns, each a swizzled
// tile: TMA loads an input there, such as a residual, and the consumers overwrite it with an output. Each warp then
// stores its own box, which is 16 rows of the swizzled tile, so that warps need not wait for one another.
#pragma once
#include "device/hopper.cuh"
#include "kernels/gemm/epilogue.cuh"

// One consumer's work on one slab, under any schedule: the broadcast inputs, and the subtiles.
// With RAGGED, a work tile's valid rows may end before the tensor's do, where TMA would not clip a store.
// With COLUMN_MAJOR, the operands that TMA moves are column-major, so each slab of a subtile is staged transposed. A
// box then holds 16 columns of the slab, to which all four warps contribute.
// With SHARED_TABLES, the GLOBAL_PAIRS inputs are the same in every head, as rope's tables are.
template <class Body_, class Tile_, class InputAccess_, class OutputAccess, bool RAGGED, bool COLUMN_MAJOR_ = false,
          bool SHARED_TABLES = false>
struct HopperEpilogue {
  using Body = Body_;
  using Tile = Tile_;
  using InputAccess = InputAccess_;
  static constexpr bool WHOLE_HEADS =
      Body::HEAD > 0 && Body::HEAD % 16 == 0 && Tile::COLUMNS % greatest(Body::HEAD, 1) == 0 && !Tile::MAY_NARROW;
  using Fragment = EpilogueFragment<Body, InputAccess, OutputAccess, WHOLE_HEADS>;
  static constexpr int COLUMNS = Tile::COLUMNS, SUBTILES = ceil_div(COLUMNS, 64);
  static constexpr int SUBTILE_BYTES = Tile::M * SWIZZLE_BYTES, ROW_INPUTS = InputAccess::count(ROW_BROADCAST);
  static constexpr bool IS_STAGED = OutputAccess::count(BY_LANES) || OutputAccess::count(BY_ELEMENTS);  // not by TMA
  static constexpr bool TMA_LOADS = InputAccess::count(TMA_TILE);
  static constexpr bool TMA_STORES = OutputAccess::count(TMA_TILE) || IS_STAGED;
  static constexpr bool COLUMN_MAJOR = COLUMN_MAJOR_;
  static constexpr int BOX_ROWS = COLUMNS % 16 ? 8 : 16;  // a tile that ends in half a fragment needs half boxes
  static constexpr int BOX_BYTES = 16 * SWIZZLE_BYTES;
  // Rope's tables come from L2, which all blocks would ask at once. So spare registers hold those of the next AHEAD
  // fragments, and the first are loaded before the main loop. If they hold a whole head's, the next head reuses them.
  static constexpr int SPARE = Tile::PING_PONG ? 0 : Tile::CONSUMER_REGISTERS - Tile::N / 2 - (OutputAccess::count(GLOBAL_PAIRS) ? 88 : 40);
  static constexpr int TABLES = Body::PARTNER > 0 ? InputAccess::count(GLOBAL_PAIRS) : 0;
  static constexpr int ROOM = TABLES && SPARE > 0 ? SPARE / (4 * TABLES) : 0;
  static constexpr bool HOLDS_HEAD = SHARED_TABLES && WHOLE_HEADS && 16 * ROOM >= Body::HEAD;
  static constexpr int AHEAD = HOLDS_HEAD ? Body::HEAD / 16 : least(least(ROOM, 4), COLUMNS / 16);
  static constexpr int PRELOADED = least(AHEAD, 4);  // the others wait until accumulators have made room
  static_assert(!(RAGGED && COLUMN_MAJOR) && (COLUMNS % 16 == 0 || COLUMN_MAJOR));
  static_assert(Tile::PRODUCTS == Body::PRODUCTS && Tile::PARTNER == Body::PARTNER);
  static_assert(Tile::M % 64 == 0 || !(TMA_LOADS || TMA_STORES));

  struct Params {
#include "kernels/gemm/epilogue.py:HopperEpilogueParams"
  };
  using RowStorage = float2[Tile::SLABS][greatest(ROW_INPUTS, 1)][ceil_div(COLUMNS, 16) * 8];

  const Params& p;
  RowStorage& rows;
  const int group;                            // which slab of the tile
  const int warp;                             // of the warpgroup, in a uniform register, as TMA's operands must be
  Values<typename Body::Inputs> incoming[2];  // broadcast inputs of the tile that is in its main loop
  Values<typename Body::Inputs> per_row[2];   // COLUMN_BROADCAST inputs of the tile that is stored next
  HeadSums<Body> head_sums[2];                // of the head that is being stored, in the thread's two rows
  i64 slots[2];                               // of a BY_LANES output in those rows, if it is scattered
  typename Fragment::PackedInputs tables[greatest(AHEAD, 1)];

  DEV int thread() const { return threadIdx.x % WARPGROUP; }
  DEV int first_row() const { return group * 64 + warp * 16; }  // of this warp, in the tile

  DEV void sync_warpgroup() const { sync_threads(threadIdx.x / WARPGROUP, WARPGROUP); }

  // Returns the two innermost TMA coordinates of the box that starts at this row of a subtile's swizzled tile.
  static DEV int2 box_start(const GemmWorkTile& tile, int subtile, int row) {
    const int column = tile.column + subtile * 64;
    return COLUMN_MAJOR ? int2{tile.row + row / 64 * 64, column + row % 64} : int2{column, tile.row + row};
  }

  // Returns whether that box has any of the tile's columns.
  static DEV constexpr bool has_box(int subtile, int row) { return !COLUMN_MAJOR || subtile * 64 + row % 64 < COLUMNS; }

  // Returns the TMA coordinates of that box of the TMA_TILE input.
  static DEV int4 input_coordinates(const Params& p, const GemmWorkTile& tile, int subtile, int row = 0) {
    const int2 start = box_start(tile, subtile, row);
    int4 at = {};
    static_for<Body::Inputs::COUNT>([&](auto i) {
      if constexpr (InputAccess::at(i) == TMA_TILE)
        at = tile.tma_coordinates(p.operands.all[i].strides, start.x, start.y);
    });
    return at;
  }

  // Calls step(tensor map, subtile, row) for each of the TMA_TILE input's boxes of ROWS, in some subtiles. Transposed
  // boxes of whole slabs would reach past a tile that ends within a subtile, so that one has a map of its own.
  template <int ROWS, class Step> static DEV void each_input_box(const Params& p, int first, int end, Step step) {
    for (int subtile = first; TMA_LOADS && subtile < least(end, SUBTILES); ++subtile)
#pragma unroll 1
      for (int row = 0; row < Tile::M; row += ROWS)
        if (has_box(subtile, row))
          step(COLUMN_MAJOR && ROWS == 64 && subtile == COLUMNS / 64 ? p.last_input : p.input, subtile, row);
  }

  template <int ROWS> static DEV void prefetch_input(const Params& p, const GemmWorkTile& tile) {
    each_input_box<ROWS>(p, 0, SUBTILES, [&](const TensorMap& map, int subtile, int row) {
      map.prefetch_to_l2(input_coordinates(p, tile, subtile, row));
    });
  }

  DEV void load_tables(const GemmWorkTile& tile, int column) {
    if (column < (HOLDS_HEAD ? Body::HEAD : COLUMNS))
      Fragment().load_packed(tables[column / 16 % greatest(AHEAD, 1)], p.operands, tile.moved(first_row(), 0),
                             Tile::matrix_column(column));
  }

  // Starts loading the broadcast inputs and the first tables. It runs before the main loop, which hides the latency.
  DEV void load_broadcasts(const GemmWorkTile& tile) {
    static_for<PRELOADED>([&](auto fragment) { load_tables(tile, 16 * fragment); });
    static_for<Body::Inputs::COUNT>([&](auto i) {
      constexpr bool IS_ROW = InputAccess::at(i) == ROW_BROADCAST;
      if constexpr (IS_ROW || InputAccess::at(i) == COLUMN_BROADCAST) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const int row = least(tile.row + first_row() + thread() % 32 / 4 + 8 * j, tile.row_end - 1);
          const int column = least(tile.column + Tile::matrix_column(2 * thread() + j), p.operands.n() - 1);
          using T = typename Fragment::template In<i>;
          const T* start = p.operands.template row_address<T>(i, tile.outer, tile.inner, IS_ROW ? 0 : row);
          get<i>(incoming[j]) = widen(start[IS_ROW ? p.operands.column_offset(i, column, p.operands.all[i].strides[3]) : 0]);
        }
      }
    });
    if constexpr (Tile::M < 64)  // with so few rows, a miss after the main loop would be much of the kernel's time
      for (int band = 0; band < Tile::M; band += 16)
        for (int column = thread() / 32 * 16; column < COLUMNS; column += 64)
          Fragment().prefetch(p.operands, tile.moved(band, 0), Tile::matrix_column(column));
  }

  // Prefetches to L2 the slab's part of each input that is read from global memory. The epilogue has registers for only
  // a few fragments at a time, and each few would wait for memory in turn.
  DEV void prefetch_direct_inputs(const GemmWorkTile& tile) const {
    static_for<Body::Inputs::COUNT>([&](auto i) {
      if constexpr (InputAccess::at(i) <= GLOBAL_PAIRS && Body::HEAD + Body::PARTNER == 0 && Tile::M >= 64) {
        using T = typename Fragment::template In<i>;
        constexpr int LINE = 128 / sizeof(T);
        const Operand<4>& input = p.operands.all[i];
        const int row = tile.row + 64 * group, rows = least(tile.row_end - row, 64);
        const int columns = least(tile.column_end - tile.column, COLUMNS);
        const T* first = input.template address<T>({tile.outer, tile.inner, row, tile.column});
        const bool is_row_major = input.strides[3] == 1;
        if (rows <= 0 || columns <= 0 || !(is_row_major || input.strides[2] == 1)) return;
        const int lines = is_row_major ? rows : columns, length = is_row_major ? columns : rows;
#pragma unroll 1
        for (int line = thread_index_anew() % WARPGROUP; line < lines; line += WARPGROUP)
#pragma unroll 1
          for (int along = 0; along < length + LINE - 1; along += LINE)
            prefetch_to_l2(first + line * input.strides[is_row_major ? 2 : 3] + least(along, length - 1));
      }
    });
  }

  // Replaces the previous tile's broadcast inputs with those just loaded. That tile must have been stored.
  DEV void commit_broadcasts() {
    per_row[0] = incoming[0], per_row[1] = incoming[1];
    if constexpr (ROW_INPUTS > 0) {
      sync_warpgroup();  // until no warp reads the previous tile's
      static_for<Body::Inputs::COUNT>([&](auto i) {
        if constexpr (InputAccess::at(i) == ROW_BROADCAST)
          if (thread() < COLUMNS / 2)
            rows[group][InputAccess::count(ROW_BROADCAST, i)][thread()] = {get<i>(incoming[0]), get<i>(incoming[1])};
      });
      sync_warpgroup();
    }
  }

  DEV void load_inputs(Fragment& fragment, const GemmWorkTile& tile, int column, u32 address) {
    fragment.load(p.operands, tile.moved(first_row(), 0), Tile::matrix_column(column));
    static_for<Body::Inputs::COUNT>([&](auto i) {
      constexpr Access HOW = InputAccess::at(i);
      u32 pairs[4];
      float2 two[2];
      if constexpr (HOW == TMA_TILE) load_fragment<COLUMN_MAJOR>(pairs, address);
      if constexpr (HOW == ROW_BROADCAST) {
        const auto* row = rows[group][InputAccess::count(ROW_BROADCAST, i)] + column / 2 + thread() % 4;
        two[0] = row[0], two[1] = row[4];
      }
#pragma unroll
      for (int point = 0; point < 8; ++point) {
        auto& input = get<i>(fragment.points[point].inputs);
        if constexpr (HOW == TMA_TILE) input = unpack<typename Fragment::template In<i>>(pairs[point / 2], point % 2);
        if constexpr (HOW == COLUMN_BROADCAST) input = get<i>(per_row[point / 2 % 2]);
        if constexpr (HOW == ROW_BROADCAST) input = point % 2 ? two[point / 4].y : two[point / 4].x;
      }
    });
  }

  // Writes a fragment of the TMA_TILE, BY_LANES or BY_ELEMENTS output to shared memory.
  DEV void stage_output(Fragment& fragment, u32 address) {
    static_for<Body::Outputs::COUNT>([&](auto i) {
      if constexpr (OutputAccess::at(i) == BY_LANES && Body::SCATTERED >> i & 1)
        slots[0] = fragment.points[0].slots[i], slots[1] = fragment.points[2].slots[i];
      if constexpr (OutputAccess::at(i) >= TMA_TILE) {
        u32 pairs[4];
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
          pairs[pair] = pack<typename Fragment::template Out<i>>(get<i>(fragment.points[2 * pair].outputs),
                                                                 get<i>(fragment.points[2 * pair + 1].outputs));
        store_fragment<COLUMN_MAJOR>(address, pairs);
      }
    });
  }

  // Returns this lane's ldmatrix or stmatrix offset for one of its warp's four fragments of a subtile.
  DEV u32 offset_of_fragment(int index) const {
    if constexpr (!COLUMN_MAJOR) return fragment_offset(first_row(), index);
    const int lane = threadIdx.x % 32;
    return (group * 64 + index * 16) * SWIZZLE_BYTES +
           swizzled_offset(lane / 16 * 8 + lane % 8, thread() / 32 * 2 + lane / 8 % 2);
  }

  // Finds the sums over the head that starts at this column. accumulator_at(i) counts from there.
  template <class AccumulatorAt> DEV void sum_head(const GemmWorkTile& tile, int column, AccumulatorAt accumulator_at) {
    static_for<Body::FOLDS>([&](auto fold) {
      f32 parts[2] = {};
#pragma unroll
      for (int across = 0; across < Body::HEAD; across += 16) {
        Fragment fragment;
        load_inputs(fragment, tile, column + across, 0);
        fragment.set_sums(head_sums);
        fragment.template add_summands<fold>(parts, [&](int i) { return accumulator_at(across / 2 + i); });
      }
      head_sums[0].at[fold] = sum_across_fragment(parts[0]), head_sums[1].at[fold] = sum_across_fragment(parts[1]);
    });
  }

  // Computes COUNT fragments of a subtile, which lies at `buffer`: all the loads first, and then the arithmetic.
  // accumulator_at(i) returns the thread's accumulator i, counted from the start of the subtile.
  template <int FIRST, int COUNT, class AccumulatorAt>
  DEV void compute_fragments(const GemmWorkTile& tile, int subtile, u32 buffer, AccumulatorAt accumulator_at) {
    Fragment fragments[COUNT];
    auto address = [&](int i) { return buffer + offset_of_fragment(FIRST + i); };
#pragma unroll
    for (int i = 0; i < COUNT; ++i) load_inputs(fragments[i], tile, subtile * 64 + (FIRST + i) * 16, address(i));
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int own = (FIRST + i) * 16, column = subtile * 64 + own;
      int other = own + (Body::PRODUCTS - 1) * COLUMNS;
      Fragment partner;
      if constexpr (AHEAD > 0) {
        fragments[i].set_packed(tables[column / 16 % AHEAD], p.operands);
        if constexpr (!HOLDS_HEAD) load_tables(tile, column + 16 * AHEAD);
        else if (column / 16 + 2 >= PRELOADED) load_tables(tile, column + 32);
      }
      if constexpr (Body::FOLDS > 0) {
        if (column % Body::HEAD == 0) sum_head(tile, column, [&](int j) { return accumulator_at(own / 2 + j); });
        fragments[i].set_sums(head_sums), partner.set_sums(head_sums);
      }
      if constexpr (Fragment::HAS_PARTNER) {
        other = partner_of<Body>(column, Tile::PARTNER_IN_TILE) - subtile * 64;
        load_inputs(partner, tile, subtile * 64 + other, 0);
      }
      decltype(accumulator_at(0)) first[8], second[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) first[j] = accumulator_at(own / 2 + j), second[j] = accumulator_at(other / 2 + j);
      fragments[i].compute(first, second, partner);
      fragments[i].store(p.operands, tile.moved(first_row(), 0), Tile::matrix_column(column));
      stage_output(fragments[i], address(i));
    }
  }

  // Returns whether this warp's box holds only the tile's elements, and any outside the tensor, which TMA clips.
  DEV bool is_whole_box(const GemmWorkTile& tile, int subtile) const {
    if constexpr (COLUMN_MAJOR) return true;
    if (RAGGED && tile.row + first_row() + 16 > tile.row_end) return false;
    if (Tile::MAY_NARROW && tile.column + subtile * 64 + 64 > tile.column_end) return false;
    return COLUMNS % 64 == 0 || subtile < COLUMNS / 64;
  }

  // Stores a box of a BY_LANES output. Eight lanes write each row's 128 bytes, in one piece unless heads are shorter.
  DEV void scatter_box(const GemmWorkTile& tile, int subtile, u32 box) {
    constexpr int OUTPUT = OutputAccess::position(BY_LANES), OPERAND = Body::Inputs::COUNT + OUTPUT;
    const int lane = thread_index_anew() % 32, within = subtile * 64 + lane % 8 * 8, column = tile.column + within;
    const bool has_column = within < COLUMNS && column < tile.column_end;
    const i64 offset = p.operands.column_offset(OPERAND, u32(column), 1);
    u16* rows_of_lane[2];  // the two whose slots this lane knows, or null
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile.row + first_row() + lane / 4 + 8 * half;
      u16* target = p.operands.template row_address<u16>(OPERAND, tile.output_outer, tile.inner, row);
      const bool has_slot = !(Body::SCATTERED >> OUTPUT & 1) || p.operands.move_to_slot(target, OPERAND, slots[half]);
      rows_of_lane[half] = has_slot && row < tile.row_end ? target : nullptr;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 4 * i + lane / 8;
      const auto target = reinterpret_cast<u16*>(shuffle(u64(rows_of_lane[i / 2]), row % 8 * 4));
      const uint4 chunk = *static_cast<uint4*>(__cvta_shared_to_generic(box + swizzled_offset(row, lane % 8)));
      if (target && has_column) store_whole(target + offset, chunk);
    }
  }

  // Stores a box of a BY_ELEMENTS output. Each instruction writes 64 bytes of one row, where a fragment's would write a
  // few bytes of each of eight.
  DEV void copy_box_by_elements(const GemmWorkTile& tile, int subtile, u32 box) {
    const Operand<4>& output = p.operands.all[Body::Inputs::COUNT + OutputAccess::position(BY_ELEMENTS)];
    const int lane = thread_index_anew() % 32, column = subtile * 64 + lane;
    const int where[] = {tile.output_outer, tile.inner, tile.row + first_row()};
    const int rows = tile.row_end - where[2], left = least(COLUMNS, tile.column_end - tile.column) - column;
    u16* target = output.template address<u16>(where) + tile.column + column;
#pragma unroll 4
    for (int row = 0; row < 16; ++row, target += output.strides[2])
#pragma unroll
      for (int across = 0; across < 64; across += 32) {
        const u32 address = box + swizzled_offset(row, (across + lane) / 8) + lane % 8 * 2;
        const u16 element = *static_cast<u16*>(__cvta_shared_to_generic(address));
        if (row < rows && across < left) target[across] = element;
      }
  }

  // Stores the tile's part of any other box, 16 bytes to a lane. The output's width is a multiple of 8.
  DEV void copy_box(const GemmWorkTile& tile, int subtile, u32 box) {
    const Operand<4>& output = p.operands.all[Body::Inputs::COUNT + OutputAccess::position(TMA_TILE)];
    const int lane = thread_index_anew() % 32, column = subtile * 64 + lane / 16 * 8;
    const int where[] = {tile.output_outer, tile.inner, tile.row + first_row() + lane % 16};
    const int left = where[2] < tile.row_end ? least(COLUMNS, tile.column_end - tile.column) - column : 0;
    u16* target = output.template address<u16>(where) + tile.column + column;
#pragma unroll
    for (int i = 0; i < least(COLUMNS - subtile * 64, 64) / 16; ++i) {
      const uint4 chunk = *static_cast<uint4*>(__cvta_shared_to_generic(box + fragment_offset(0, i)));
      if (16 * i < left) store_whole(target + 16 * i, chunk);
    }
  }

  // Starts storing this warp's box of a subtile, as one group of TMA stores, or one for each half.
  DEV void store_subtile(const GemmWorkTile& tile, int subtile, u32 buffer) {
    const u32 box = buffer + first_row() * SWIZZLE_BYTES;
    if constexpr (TMA_STORES && !IS_STAGED) fence_for_async_reads();
    if constexpr (TMA_STORES && COLUMN_MAJOR) sync_warpgroup();
    else if constexpr (TMA_STORES) __syncwarp();
    if constexpr (IS_STAGED) {
      if constexpr (OutputAccess::count(BY_LANES)) scatter_box(tile, subtile, box);
      else copy_box_by_elements(tile, subtile, box);
    } else if constexpr (TMA_STORES) {
      const int2 start = box_start(tile, subtile, first_row());
      const bool is_whole = is_whole_box(tile, subtile);
      if (!is_whole) copy_box(tile, subtile, box);
      if (!elect_one()) return;
      if (is_whole && has_box(subtile, first_row()))
        p.output.store(box, {start.x, start.y, tile.inner, tile.output_outer});
      else commit_stores();
      if constexpr (BOX_ROWS == 8) {
        if (has_box(subtile, first_row() + 8))
          p.output.store(box + BOX_BYTES / 2, {start.x, start.y + 8, tile.inner, tile.output_outer});
        else commit_stores();
      }
    }
  }

  // Computes a subtile, with as many fragments in flight at once as their inputs leave registers for.
  template <int SUBTILE, class AccumulatorAt>
  DEV void compute_subtile(const GemmWorkTile& tile, u32 buffer, AccumulatorAt accumulator_at) {
    constexpr int FRAGMENTS = ceil_div(least(COLUMNS - SUBTILE * 64, 64), 16);
    constexpr int HELD = Tile::SLABS_PER_CONSUMER * Tile::N / 2;
    constexpr int INPUTS = Body::Inputs::COUNT - InputAccess::count(COLUMN_BROADCAST) + (Body::PARTNER ? 3 : 0);
    constexpr int FREE = Tile::CONSUMER_REGISTERS - HELD;
    constexpr int MOST = FREE < 72 ? 1 : INPUTS <= (FREE >= 168) + (FREE >= 104) ? 4 : INPUTS <= 3 ? 2 : 1;
    constexpr int BATCH = FRAGMENTS % 2 ? 1 : least(FRAGMENTS, MOST);
    GemmWorkTile own = tile;
    if constexpr (Body::PARTNER > 0) forget(own.row);  // or the rows' addresses stay in registers for the whole tile
    static_for<FRAGMENTS / BATCH>(
        [&](auto batch) { compute_fragments<BATCH * batch, BATCH>(own, SUBTILE, buffer, accumulator_at); });
    if constexpr (Fragment::HAS_PARTNER && !TMA_STORES) __syncwarp();  // or ptxas mixes two subtiles' code, and spills
  }

  // Shared memory must outlive the stores that read it.
  DEV void store_tail() {
    if constexpr (TMA_STORES) wait_for_store_reads<0>();
  }
};

// One consumer's slabs.
template <class Base> struct ConsumerEpilogue {
  static constexpr int SLABS = Base::Tile::SLABS_PER_CONSUMER;
  static constexpr bool IS_DEFERRED = false;
  Base slabs[2];  // the second is unused if there is only one

  DEV ConsumerEpilogue(const typename Base::Params& p, typename Base::RowStorage& rows, int group, int warp)
      : slabs{{p, rows, SLABS * group, warp}, {p, rows, SLABS * group + 1, warp}} {}

  DEV void load_broadcasts(const GemmWorkTile& tile) {
    static_for<SLABS>([&](auto slab) {
      slabs[slab].load_broadcasts(tile);
      slabs[slab].prefetch_direct_inputs(tile);
    });
  }
  DEV void commit_broadcasts() {
    static_for<SLABS>([&](auto slab) { slabs[slab].commit_broadcasts(); });
  }
  DEV void store_tail() { slabs[0].store_tail(); }

  // The next wgmma ignores the accumulators, but the compiler does not know that. Once they are cleared here, each dies
  // at its last use, and a term that waits for its partner can take its register.
  template <class Accumulator> static DEV void release(Accumulator* accumulators) {
    if constexpr (Base::Fragment::HAS_PARTNER || Base::Body::FOLDS > 0) {
#pragma unroll
      for (int i = 0; i < SLABS * Base::Tile::N / 2; ++i) accumulators[i] = 0;
    }
  }

  // Computes one subtile of each slab, and starts a group of stores for each.
  template <int SUBTILE, class Accumulator>
  DEV void finish_subtile(const GemmWorkTile& tile, u32 buffer, const Accumulator* accumulators) {
    static_for<SLABS>([&](auto slab) {
      slabs[slab].template compute_subtile<SUBTILE>(tile, buffer, [&](int i) {
        constexpr int COUNT = Base::Tile::N / 2;
        return 32 * SUBTILE + i < COUNT ? accumulators[slab * COUNT + 32 * SUBTILE + i] : 0;
      });
      slabs[slab].store_subtile(tile, SUBTILE, buffer);
    });
  }
};

// Runs straight after the main loop, so the tensor cores are idle during its arithmetic. It keeps its subtiles in
// stages borrowed from the main loop's pipeline, while the other stages fill with the next tile's operands.
template <class Base> struct NonOverlappedEpilogue : ConsumerEpilogue<Base> {
  using Params = typename Base::Params;
  static constexpr bool BORROWS_STAGES = Base::TMA_LOADS || Base::TMA_STORES;
  static constexpr int SUBTILES = Base::SUBTILES, SUBTILE_BYTES = Base::SUBTILE_BYTES;
  template <class Cursor> static constexpr int PER_STAGE = least(2, Cursor::STAGE_BYTES / SUBTILE_BYTES);

  struct SharedStorage {
    typename Base::RowStorage rows;
  };

  DEV NonOverlappedEpilogue(const Params& p, SharedStorage& shared, int group, int warp)
      : ConsumerEpilogue<Base>(p, shared.rows, group, warp) {}
  static DEV void init(SharedStorage&) {}

  // The input's boxes span whole subtiles if it is row-major, and otherwise slabs.
  static constexpr int BOX_ROWS = Base::COLUMN_MAJOR ? 64 : Base::Tile::M;
  static DEV void prefetch_input(const Params& p, const GemmWorkTile& tile) {
    Base::template prefetch_input<BOX_ROWS>(p, tile);
  }

  // Acquires the stages that store() will use. One producer also loads the TMA_TILE input into them.
  template <bool LOADS, class Cursor>
  static DEV void producer_load(const Params& p, const GemmWorkTile& tile, Cursor& pipeline) {
    for (int first = 0; BORROWS_STAGES && first < SUBTILES; first += PER_STAGE<Cursor>, pipeline.advance()) {
      const int end = first + PER_STAGE<Cursor>;
      const int columns = least(64 * end, Base::COLUMN_MAJOR ? Base::COLUMNS : 64 * SUBTILES) - 64 * first;
      Barrier& full = pipeline.acquire(LOADS && Base::TMA_LOADS ? columns * (SUBTILE_BYTES / 64) : 0);
      const auto load = [&](const TensorMap& map, int subtile, int row) {
        map.load(pipeline.stage() + (subtile - first) * SUBTILE_BYTES + row * SWIZZLE_BYTES, full,
                 Base::input_coordinates(p, tile, subtile, row));
      };
      if constexpr (LOADS) Base::template each_input_box<BOX_ROWS>(p, first, end, load);
    }
  }

  // It returns still holding its last stage, which the next main loop releases after wait_for_borrowed_stage().
  template <class Accumulator, class Cursor>
  DEV void store(const GemmWorkTile& tile, Accumulator* accumulators, Cursor& pipeline) {
    static_for<ceil_div(SUBTILES, PER_STAGE<Cursor>)>([&](auto stage) {
      constexpr int FIRST = stage * PER_STAGE<Cursor>, COUNT = least(PER_STAGE<Cursor>, SUBTILES - FIRST);
      if constexpr (BORROWS_STAGES) pipeline.wait_until_full();
      static_for<COUNT>([&](auto i) {
        this->template finish_subtile<FIRST + i>(tile, pipeline.stage() + i * SUBTILE_BYTES, accumulators);
      });
      if constexpr (BORROWS_STAGES && stage > 0) {
        wait_for_store_reads<COUNT * Base::Tile::SLABS_PER_CONSUMER * 16 / Base::BOX_ROWS>();  // all but this stage's
        pipeline.release_held();
      }
      if constexpr (BORROWS_STAGES) pipeline.hold_and_advance();
    });
    this->release(accumulators);
  }

  DEV void wait_for_borrowed_stage() {
    if constexpr (BORROWS_STAGES) wait_for_store_reads<0>();
  }
};
