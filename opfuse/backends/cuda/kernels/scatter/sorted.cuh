// kernel.scatter_reduce by a stable sort of the indices and a segmented reduction, which fixes the order of the terms.
#pragma once
#include "device/folds.cuh"
#include "device/vector.cuh"

// Writes the keys to sort. An index gives a key for each of its columns, and one out of range gives -1.
template <class Index, class Key> struct ScatterKeys {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1;

  struct Params {
#include "kernels/scatter/sorted.py:KeyParams"
  };

  static DEV void run(const Params& p) {
    const u64 number = u64(blockIdx.x) * THREADS + threadIdx.x;
    u64 at[3];
    unravel<0, 3>(number, p.indices.sizes, at);
    wait_for_previous_kernel();
    if (at[0] >= u64(p.indices.sizes[0])) return;
    const u64 row = i64(*p.indices.template address<Index>(at));
    p.keys[number] = row < u64(p.rows) ? Key(row * p.indices.sizes[2] + at[2]) : Key(-1);
  }
};

// Each thread walks a chunk of the sorted keys, for WIDTH columns, and reduces each run of equal keys. A run that lies
// wholly in its chunk updates `out`. A run that crosses either end leaves a carry. The carries, two for each chunk, are
// again sorted by key, and are the updates of the next launch.
template <class Spec, class Update, class Key, int WIDTH> struct SegmentedScatter {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 4;
  static constexpr int UNROLL = sizeof(Update) * WIDTH > 16 || sizeof(Update) == 1 ? 4 : 8;
  using T = typename Spec::T;
  using C = Compute<T>;
  using Fold = typename Spec::Fold;

  struct Params {
#include "kernels/scatter/sorted.py:SegmentParams"
  };

  // WIDTH carries may be too many bytes for one access.
  struct alignas(least<int>(sizeof(C) * WIDTH, 16)) Totals {
    C at[WIDTH];
  };
  using Loaded = Either<is_same<Update, C>, Totals, Packed<Update, WIDTH>>;

  static DEV C element(const Loaded& loaded, int i) {
    if constexpr (is_same<Update, C>) return loaded.at[i];
    else return loaded.widened(i);
  }

  static DEV Totals nothing() {
    Totals totals;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) totals.at[i] = Fold::template identity<C>();
    return totals;
  }

  static DEV void run(const Params& p) {
    u64 place[3];  // the batch, the chunk and the vector
    unravel<0, 3>(u64(blockIdx.x) * THREADS + threadIdx.x, p.grid, place);
    wait_for_previous_kernel();
    if (place[0] >= u64(p.grid[0])) return;
    const i64 corner[] = {i64(place[0]), 0, i64(place[2]) * WIDTH}, slot = 2 * (place[0] * p.grid[1] + place[1]);
    const Key* keys = p.keys + place[0] * p.key_stride;
    const i32* order = p.order ? p.order + place[0] * p.key_stride : nullptr;
    const Update* updates = p.updates.template address<Update>(corner);
    T* out = p.out.template address<T>(corner);
    const auto row_of_out = [&](i32 key) { return reinterpret_cast<Packed<T, WIDTH>*>(out + key * p.out.strides[1]); };
    const u32 length = u32(p.updates.sizes[1]), start = u32(place[1] * p.chunk);
    const u32 stop = least(start + u32(p.chunk), length);

    // The keys of the runs that cross the chunk's ends, or -1.
    const i32 head = start > 0 && keys[start - 1] == keys[start] ? keys[start] : -1;
    const i32 tail = stop < length && keys[stop - 1] == keys[stop] ? keys[stop] : -1;
    Totals* carries = reinterpret_cast<Totals*>(p.carries) + slot * p.grid[2] + place[2];
    if (p.carries && place[2] == 0) p.carry_keys[slot] = Key(head), p.carry_keys[slot + 1] = Key(tail);
    if (tail >= 0 && tail == head) carries[p.grid[2]] = nothing();

    Totals totals = nothing();
    for (u32 first = start; first < stop; first += UNROLL) {
      i32 key[UNROLL + 1], source[UNROLL];
      Loaded terms[UNROLL];
      Packed<T, WIDTH> old[UNROLL];
#pragma unroll
      for (int i = 0; i <= UNROLL; ++i) {
        key[i] = first + i < stop ? keys[first + i] : -1;
        if (i < UNROLL) source[i] = order && first + i < stop ? order[first + i] : first + i;
      }
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        if (key[i] >= 0) terms[i] = *reinterpret_cast<const Loaded*>(updates + source[i] * p.updates.strides[1]);
        if (key[i] >= 0 && key[i] != key[i + 1] && key[i] != head && key[i] != tail) old[i] = *row_of_out(key[i]);
      }
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        if (key[i] < 0) continue;
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) totals.at[j] = Fold::combine(totals.at[j], element(terms[i], j));
        if (key[i] == key[i + 1]) continue;
        if (key[i] == head || key[i] == tail) {
          carries[key[i] == head ? 0 : p.grid[2]] = totals;
        } else {
          const auto updated = [&](int j) { return Fold::combine(old[i].widened(j), totals.at[j]); };
          store_whole(row_of_out(key[i]), Packed<T, WIDTH>::narrowed(updated));
        }
        totals = nothing();
      }
    }
  }
};
