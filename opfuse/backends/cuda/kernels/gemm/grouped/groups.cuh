// The groups of a grouped GEMM, which each block works out from the offsets. A group is an outer batch of B and of
// the epilogue's inputs, and all groups share one A and one set of outputs.
#pragma once
#include "kernels/gemm/epilogue_vector.cuh"

template <class Body> struct GroupParams {
#include "kernels/gemm/grouped/groups.py:GroupParams"
};

// A row of tiles, which all lie in one group.
struct GroupTile {
  int group, row, group_end;
  u32 across;  // which tile of that row
};

// Runs the epilogue on a row of no group, where the products and the inputs by group are 0.
template <class Body> DEV void finish_ungrouped(const GroupParams<Body>& p, i64 row) {
  using Epilogue = EpilogueVector<Body, 1, 0>;
#pragma unroll 1
  for (i64 column = threadIdx.x; column < p.epilogue.sizes()[3]; column += blockDim.x) {
    const i64 where[] = {0, 0, row, column};
    Epilogue own;
    own.load(p.epilogue, where);
    static_for<Epilogue::INPUTS>([&](auto i) {
      if (p.inputs_by_group >> i & 1) get<i>(own.points[0].inputs) = 0;
    });
    own.compute([](int, int) { return typename Epilogue::Accumulator(0); });
    own.store(p.epilogue, where, 0);
  }
}

// Numbers a group's tiles down the columns of one band after another, so that those which run together share their
// loads in L2.
template <class Body>
DEV GroupTile tile_of_group(const GroupParams<Body>& p, int group, int start, int end, u32 rows_of_tiles, u32 index) {
  const u32 band = index / p.across / p.band_rows * u32(p.band_rows.size);
  const u32 band_rows = least(rows_of_tiles - band, u32(p.band_rows.size));
  const u32 in_band = index - band * u32(p.across.size), down = band + in_band % band_rows;
  return {group, start + int(down * u32(p.tile_rows.size)), end, in_band / band_rows};
}

// A table for up to 32 * PER_LANE - 1 groups. Tiles are numbered group by group.
template <class Body, int PER_LANE> struct Groups {
  static constexpr int CAPACITY = 32 * PER_LANE;
  using Params = GroupParams<Body>;

  int starts[CAPACITY];      // the offsets, clamped to the rows and raised to the one before
  u32 first_rows[CAPACITY];  // how many rows of tiles come before each group

  // All the block's threads must call it, after the previous kernel has finished.
  DEV void prepare(const Params& p) {
    if (threadIdx.x < 32) count_tiles(p);
    __syncthreads();
    const i64 first = starts[0], end = starts[CAPACITY - 1];
    for (i64 row = blockIdx.x; row < p.rows - (end - first); row += gridDim.x)
      finish_ungrouped(p, row < first ? row : row + end - first);
  }

  DEV u32 count(const Params& p) const { return first_rows[CAPACITY - 1] * u32(p.across.size); }

  DEV int start_of(const GroupTile& tile) const { return starts[tile.group]; }

  DEV GroupTile locate(const Params& p, u32 index) const {
    const u32 row_of_tiles = index / p.across;
    u32 group = 0;
#pragma unroll
    for (u32 step = CAPACITY / 2; step; step /= 2) group += first_rows[group + step] <= row_of_tiles ? step : 0;
    const u32 within = index - first_rows[group] * u32(p.across.size);
    return tile_of_group(p, group, starts[group], starts[group + 1], first_rows[group + 1] - first_rows[group], within);
  }

 private:
  // Returns the aggregate of the earlier lanes' values, which are not negative.
  template <class Combine> static DEV int before_lane(int value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      if (const int earlier = shuffle_up(value, distance); threadIdx.x >= distance) value = combine(earlier, value);
    value = shuffle_up(value, 1);
    return threadIdx.x ? value : 0;
  }

  // Each lane takes consecutive groups. The spare entries become empty groups.
  DEV void count_tiles(const Params& p) {
    const int first = threadIdx.x * PER_LANE, last = int(p.offsets.sizes[0]) - 1;
    int greatest_so_far = 0, rows_of_tiles = 0;
#pragma unroll 8
    for (int i = first; i < first + PER_LANE; ++i) {
      const int offset = *p.offsets.template address<int>({least(i, last)});
      starts[i] = greatest_so_far = greatest(greatest_so_far, least(offset, int(p.rows)));
    }
    const int floor = before_lane(greatest_so_far, [](int a, int b) { return greatest(a, b); });
    int start = threadIdx.x ? floor : starts[0];
#pragma unroll 8
    for (int i = first; i < first + PER_LANE; ++i) {
      const int next = starts[i] = greatest(starts[i], floor);
      first_rows[i] = rows_of_tiles += u32(next - start + p.tile_rows.size - 1) / p.tile_rows;
      start = next;
    }
    const int earlier = before_lane(rows_of_tiles, [](int a, int b) { return a + b; });
#pragma unroll 8
    for (int i = first; i < first + PER_LANE; ++i) first_rows[i] += earlier;
  }
};

// The same for up to 32 rows that were not sorted. The offsets are each row's group, and each row is a row of tiles.
template <class Body, class Id> struct UnsortedGroups {
  using Params = GroupParams<Body>;

  int rows[32], groups[32];  // of the rows that have a group
  u32 grouped;               // a bit for each of those

  DEV void prepare(const Params& p) {
    if (const int row = threadIdx.x; row < 32) {
      const i64 id = row < p.rows ? i64(*p.offsets.template address<Id>({row})) : -1;
      const u32 found = __ballot_sync(ALL_LANES, u64(id) < u64(p.groups)), place = __popc(found & (1u << row) - 1);
      if (found >> row & 1) rows[place] = row, groups[place] = int(id);
      if (row == 0) grouped = found;
    }
    __syncthreads();
    for (u32 row = blockIdx.x; row < u32(p.rows); row += gridDim.x)
      if (!(grouped >> row & 1)) finish_ungrouped(p, row);
  }

  DEV u32 count(const Params& p) const { return __popc(grouped) * u32(p.across.size); }

  DEV GroupTile locate(const Params& p, u32 index) const {
    const u32 place = index / p.across;
    return {groups[place], rows[place], rows[place] + 1, index % p.across};
  }
};

// The same for a product that is not grouped, and has no offsets.
template <class Body> struct OneGroup {
  using Params = GroupParams<Body>;

  static DEV u32 rows_of_tiles(const Params& p) { return u32(p.rows + p.tile_rows.size - 1) / p.tile_rows; }

  DEV void prepare(const Params&) { __syncthreads(); }
  DEV u32 count(const Params& p) const { return rows_of_tiles(p) * u32(p.across.size); }
  DEV int start_of(const GroupTile&) const { return 0; }
  DEV GroupTile locate(const Params& p, u32 index) const {
    return tile_of_group(p, 0, 0, p.rows, rows_of_tiles(p), index);
  }
};
