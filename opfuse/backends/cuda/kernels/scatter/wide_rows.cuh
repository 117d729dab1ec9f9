// kernel.scatter_reduce of up to a few thousand whole rows, in one launch and with no sort. A warp takes a strip of one
// row of the result. It finds that row's updates by ballots over the indices, and combines them in order.
#pragma once
#include "device/folds.cuh"
#include "device/packed.cuh"
#include "device/point.cuh"
#include "kernels/scatter/prefetch.cuh"

// The operands have RANK axes, and the indices pick along AXIS. SPLIT warps share a strip, each with PER_LANE indices
// to a lane. LANES lanes lie side by side, with VECTORS each; the groups of them take the updates in turn.
// An operand that is not ALIGNED is read an element at a time. In place and with few updates, there is a warp for
// each update instead, BY_UPDATE, and the first of a row's does the work.
template <class Spec, class Index, int RANK, int AXIS, int WIDTH, int VECTORS, int DEPTH, int LANES, int SPLIT,
          int PER_LANE, bool X_ALIGNED, bool UPDATES_ALIGNED, bool BY_UPDATE>
struct WideRowsScatter {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 2, WARPS = THREADS / 32, GROUPS = 32 / LANES;
  using T = typename Spec::T;
  using C = Compute<T>;
  using Fold = typename Spec::Fold;
  using Stored = Packed<T, WIDTH>;

  struct Params {
#include "kernels/scatter/wide_rows.py:WideRowsParams"
  };

  template <bool ALIGNED> static DEV Stored load(const Operand<RANK>& operand, i32 offset) {
    const T* first = static_cast<const T*>(operand.data) + offset;
    if constexpr (ALIGNED) return *reinterpret_cast<const Stored*>(first);
    else return Stored::of([&](int i) { return first[i * i32(operand.strides[RANK - 1])]; });
  }

  // Lists the updates of the row among this warp's share of the indices, and returns their count.
  // BY_UPDATE, `corner` has the number of an update along AXIS, and gets its row.
  static DEV u32 find(const Params& p, u32 (&corner)[RANK], u32 part, u16* list) {
    const Index* indices = static_cast<const Index*>(p.indices.data);
#pragma unroll
    for (int axis = 0; axis < AXIS; ++axis) indices += i32(corner[axis]) * i32(p.indices.strides[axis]);
    const u32 lane = threadIdx.x % 32, first = part * PER_LANE * 32 + lane;
    const i64 row = BY_UPDATE ? i64(indices[i32(corner[AXIS]) * i32(p.indices.strides[AXIS])]) : corner[AXIS];
    i64 rows[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      rows[i] = first + 32 * i < u32(p.updates.sizes[AXIS]) ? i64(indices[i32(first + 32 * i) * i32(p.indices.strides[AXIS])]) : -1;
    u32 count = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const u32 found = __ballot_sync(ALL_LANES, rows[i] == row);
      if (found >> lane & 1) list[count + __popc(found & (1u << lane) - 1)] = u16(first + 32 * i);
      count += __popc(found);
    }
    __syncwarp();
    if (BY_UPDATE && (u64(row) >= u64(p.out.sizes[AXIS]) || list[0] != corner[AXIS])) return 0;
    return corner[AXIS] = u32(row), count;
  }

  static DEV void run(const Params& p) {
    __shared__ u16 lists[WARPS][32 * PER_LANE];
    __shared__ C partials[SPLIT > 1 ? WARPS : 1][VECTORS * WIDTH][LANES];
    prefetch_params(p);
    p.prefetch.start();
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % LANES, group = threadIdx.x % 32 / LANES;
    const u32 number = blockIdx.x * (WARPS / SPLIT) + warp / SPLIT, part = warp % SPLIT;
    u32 row = least(number, u32(p.all_strips) - 1), at[RANK];
    const u32 strip = divide(row, p.strips);
    unravel<0, AXIS + 1>(row, p.sizes, at);

    const u32 own = at[AXIS];
    if (BY_UPDATE) at[AXIS] = 0;
    bool exists[VECTORS], stores[VECTORS];
    i32 sources[VECTORS], olds[VECTORS], targets[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const u32 column = ((strip * VECTORS + v) * LANES + lane) * WIDTH;
      exists[v] = column < u32(p.columns), stores[v] = exists[v] && number < u32(p.all_strips) && !part && !group;
      unravel<AXIS + 1, RANK>(column, p.sizes, at);
      olds[v] = p.x.template offset<i32>(at), targets[v] = p.out.template offset<i32>(at);
      sources[v] = op::sub(p.updates.template offset<i32>(at), op::mul<i32>(at[AXIS], p.updates.strides[AXIS]));
    }

    // x is loaded first if it can be. In place, a row with no update is not touched at all.
    Stored old[VECTORS];
    const auto load_old = [&] {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v)
        if (stores[v]) old[v] = load<X_ALIGNED>(p.x, olds[v]);
    };
    const bool is_old_last = p.loads_early || (SPLIT == 1 && p.in_place);
    if (!p.loads_early) wait_for_previous_kernel();
    if (!is_old_last) load_old();
    at[AXIS] = own;
    const u32 count = find(p, at, part, lists[warp]);
    if (SPLIT == 1 && p.in_place && !count) return wait_for_previous_kernel();
#pragma unroll
    for (int v = 0; v < VECTORS * BY_UPDATE; ++v) olds[v] = targets[v] += i32(at[AXIS]) * i32(p.out.strides[AXIS]);

    C totals[VECTORS][WIDTH];
#pragma unroll
    for (int i = 0; i < VECTORS * WIDTH; ++i) totals[i / WIDTH][i % WIDTH] = neutral<Fold, C>();
    if (is_old_last && !p.loads_early) load_old();
#pragma unroll 1
    for (u32 first = group; first < count; first += DEPTH * GROUPS) {
      Stored terms[DEPTH][VECTORS];
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) {
        if (first + d * GROUPS >= count) continue;
        const i32 offset = lists[warp][first + d * GROUPS] * i32(p.updates.strides[AXIS]);
#pragma unroll
        for (int v = 0; v < VECTORS; ++v)
          if (exists[v]) terms[d][v] = load<UPDATES_ALIGNED>(p.updates, sources[v] + offset);
      }
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) {
        if (first + d * GROUPS >= count) continue;
#pragma unroll
        for (int i = 0; i < VECTORS * WIDTH; ++i) {
          C& total = totals[i / WIDTH][i % WIDTH];
          total = Fold::combine(total, terms[d][i / WIDTH].widened(i % WIDTH));
        }
      }
    }
    if (p.loads_early) wait_for_previous_kernel(), load_old();

#pragma unroll
    for (int i = 0; i < VECTORS * WIDTH; ++i) {
      C& total = totals[i / WIDTH][i % WIDTH];
#pragma unroll
      for (int mask = LANES; mask < 32; mask *= 2) total = Fold::combine(total, shuffle_xor(total, mask));
      if (SPLIT > 1 && !group) partials[SPLIT > 1 ? warp : 0][i][lane] = total;
    }
    if constexpr (SPLIT > 1) __syncthreads();
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      if (!stores[v]) continue;
      store_whole(static_cast<T*>(p.out.data) + targets[v], Stored::narrowed([&](int i) {
                    C total = totals[v][i];
#pragma unroll
                    for (int other = 1; other < SPLIT; ++other)
                      total = Fold::combine(total, partials[warp + other][v * WIDTH + i][lane]);
                    return Fold::combine(old[v].widened(i), total);
                  }));
    }
  }
};
