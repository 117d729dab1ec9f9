// kernel.scan with a kernel.sorted: a bitonic sort of short rows in registers. A tile of whole rows passes through
// shared memory in the order of the results, so that global memory is accessed in vectors whichever axis is sorted.
// `Body` defines the element Sorted, DESCENDING, term(point), and apply(point, value) or apply(point, value, index).
#pragma once
#include "device/vector.cuh"
#include "kernels/ranking/order.cuh"

// A radix key above a tag, in as few registers as hold them. The tag is the element's index, which makes the sort
// stable, and then a float's sign, which the keys of zeros and NaNs lack. Integers need one only for their indices.
template <class T, bool DESCENDING, bool INDEXED> struct SortItem {
  using Keys = Order<T, DESCENDING>;
  static constexpr int TAG_BITS = INDEXED || is_float<T> ? 16 : 0, BITS = Keys::BITS + TAG_BITS;
  static constexpr int SHIFT = TAG_BITS && Keys::BITS == 32 ? 32 : TAG_BITS;
  using Type = Either<(BITS > 64), typename Keys::Item, Either<(BITS > 32), u64, u32>>;

  static DEV Type of(T x) {
    const u32 sign = is_float<T> ? u32(bits_of(x) >> Keys::BITS - 1) : 0;
    if constexpr (BITS > 64) return {sign, Keys::key_of(x)};
    else return Type(Keys::key_of(x)) << SHIFT | sign;
  }

  static DEV Type last() {
    if constexpr (BITS > 64) return Type::last();
    else return ~Type(0);
  }

  static DEV Type at(Type item, u32 index) {
    if constexpr (BITS > 64) return {item.index | index << 1, item.key};
    else return TAG_BITS ? item | index << 1 : item;
  }

  static DEV u32 tag(Type item) {
    if constexpr (BITS > 64) return item.index;
    else return u16(item);
  }

  static DEV T value(Type item) {
    T x;
    if constexpr (BITS > 64) x = Keys::value_of(item.key);
    else x = Keys::value_of(typename Keys::Key(item >> SHIFT));
    if constexpr (is_float<T>) x = from_bits<T>(Bits<T>(bits_of(x) | Bits<T>(tag(item) & 1) << Keys::BITS - 1));
    return x;
  }

  static DEV Type from_lane(Type item, int mask) {
    if constexpr (BITS > 64) return {shuffle_xor(item.index, mask), shuffle_xor(item.key, mask)};
    else return shuffle_xor(item, mask);
  }

  static DEV Type pick(Type own, Type other, bool is_low) {
    if constexpr (BITS <= 32) return is_low ? least(own, other) : greatest(own, other);
    else return (other < own) == is_low ? other : own;
  }
};

// One thread's ITEMS of a row that LANES threads sort. Every comparison puts the lesser item first, so the padding
// after LENGTH stays at the end. Threads of different warps exchange items through `place`, in shared memory.
template <class Items, int LANES, int ITEMS, int LENGTH> struct BitonicRow {
  using Item = typename Items::Type;
  Item items[ITEMS];

  static DEV u32 position(int i) { return threadIdx.x % LANES * ITEMS + i; }

  template <class Place> DEV void store(const Place& place) const {
#pragma unroll
    for (int i = 0; i < least(ITEMS, LENGTH); ++i) place.store(position(i), items[i]);
  }

  // Compares each item with the one whose position differs in the bits MASK, of which TOP is the highest.
  template <int MASK, int TOP, class Place> DEV void exchange(const Place& place) {
    if constexpr (TOP < ITEMS) {
#pragma unroll
      for (int i = 0; i < ITEMS; ++i)
        if (const Item a = items[i], b = items[i ^ MASK]; !(i & TOP) && (i ^ MASK) < LENGTH)
          items[i] = Items::pick(a, b, true), items[i ^ MASK] = Items::pick(b, a, false);
    } else {
      constexpr bool IS_FAR = TOP / ITEMS >= 32;
      Item others[ITEMS];
      if constexpr (IS_FAR) store(place), __syncthreads();
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        if constexpr (IS_FAR) others[i] = place.load(position(i) ^ MASK);
        else others[i] = Items::from_lane(items[i ^ MASK % ITEMS], MASK / ITEMS);
      }
      if constexpr (IS_FAR) __syncthreads();
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) items[i] = Items::pick(items[i], others[i], !(position(0) & TOP));
    }
  }

  template <int HALF = 1, int DISTANCE = HALF, class Place> DEV void sort(const Place& place) {
    if constexpr (HALF < LANES * ITEMS) {
      exchange<DISTANCE == HALF ? 2 * HALF - 1 : DISTANCE, DISTANCE>(place);
      if constexpr (DISTANCE > 1) sort<HALF, DISTANCE / 2>(place);
      else sort<2 * HALF>(place);
    }
  }
};

// The domain is [outer, LENGTH, inner], where each of the two may be several axes. A tile is whole matrices
// [LENGTH, inner], or a STRIP of one's columns. LANES threads sort a row, with ITEMS each.
template <class Body, int AXES, int RANK, class Modes, class Index, int VECTORS, int LENGTH, int LANES, int ITEMS,
          bool STRIP, bool INDEXED>
struct SortRowsInTiles {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 3, WIDTH = Modes::WIDTH;
  static constexpr int HELD = least(VECTORS, WIDTH == 1 ? 8 : 4);
  using Points = PointVector<Body, AXES, RANK, Signed<Index>, Modes>;
  using T = typename Body::Sorted;
  using Items = SortItem<T, Body::DESCENDING, INDEXED>;
  using Item = typename Items::Type;

  struct Params {
#include "kernels/scan/sort_rows.py:SortRowsParams"
  };

  // Swizzled, so that no stride of a power of two has bank conflicts.
  struct Shared {
    static constexpr u32 LINE = 128 / sizeof(Item);
    Item items[VECTORS * THREADS * WIDTH];
    DEV Item& at(u32 slot, u32 next = 0) { return items[slot ^ (slot / LINE ^ slot / LINE / LINE) % LINE ^ next]; }
  };

  struct Tile {
    Index start;
    int points;  // or of a strip, its columns

    DEV Tile(const Params& p) {
      if constexpr (STRIP) {
        u32 matrix = blockIdx.x;
        const Index column = Index(divide(matrix, p.strips)) * Index(p.columns.size);
        start = Index(matrix) * LENGTH * Index(p.inner) + column;
        points = int(least<Index>(Index(p.inner) - column, Index(p.columns.size)));
      } else {
        const Index whole = Index(p.rows) * LENGTH;
        start = blockIdx.x * whole, points = int(least<Index>(Index(p.points) - start, whole));
      }
    }

    static DEV u32 slot(int number) { return (number * THREADS + threadIdx.x) * WIDTH; }

    DEV Points vector(const Params& p, int number) const {
      u32 position = slot(number);
      const u32 column = STRIP ? divide(position, p.columns) : position;
      const bool exists = (!STRIP || position < LENGTH) && int(column) < points;
      Points vector{&p.operands, {}, exists ? points - int(column) : 0};
      vector.sizes = p.sizes;
      unravel<0, AXES>(start + (exists ? column + (STRIP ? position * Index(p.inner) : 0) : 0), p.divisors,
                       vector.coordinates);
      return vector;
    }
  };

  // Calls visit(vector, slot) on this thread's vectors, with the loads of several in flight.
  template <class Visit> static DEV void for_each_vector(const Params& p, const Tile& tile, Visit visit) {
#pragma unroll
    for (int first = 0; first < VECTORS; first += HELD) {
      Points vectors[HELD];
#pragma unroll
      for (int r = 0; r < least(HELD, VECTORS - first); ++r) (vectors[r] = tile.vector(p, first + r)).load();
#pragma unroll
      for (int r = 0; r < least(HELD, VECTORS - first); ++r) visit(vectors[r], Tile::slot(first + r));
    }
  }

  // Where a row lies in shared memory. The length is 0 for a spare row.
  struct Row {
    Shared& shared;
    u32 first, step, length;

    DEV Item load(u32 position) const { return position < length ? shared.at(first + position * step) : Items::last(); }
    DEV void store(u32 position, Item item) const {
      if (position < length) shared.at(first + position * step) = item;
    }
  };

  static DEV void run(const Params& p) {
    __shared__ Shared shared;
    prefetch_params(p);
    const Tile tile(p);
    wait_for_previous_kernel();
    for_each_vector(p, tile, [&](const Points& vector, u32 slot) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        auto at = vector.point(i);
        shared.at(slot, i) = Items::of(narrow<T>(Body::term(at)));
      }
    });
    __syncthreads();

#pragma unroll 1
    for (u32 first = 0; first < u32(p.rows); first += THREADS / LANES) {
      const u32 number = first + threadIdx.x / LANES, step = u32(p.columns.size);
      u32 matrix = number;
      const u32 column = divide(matrix, p.columns);
      const Row row{shared, matrix * LENGTH * step + column, step, number < u32(p.rows) ? LENGTH : 0u};
      if (LANES == 1 && !row.length) break;
      BitonicRow<Items, LANES, ITEMS, LENGTH> own;
#pragma unroll
      for (int i = 0; i < ITEMS; ++i)
        own.items[i] = i < LENGTH ? Items::at(row.load(own.position(i)), own.position(i)) : Items::last();
      own.sort(row);
      own.store(row);
    }
    __syncthreads();

    for_each_vector(p, tile, [&](const Points& vector, u32 slot) {
      vector.finish([&](auto& at) {
        const Item item = shared.at(slot, at.number);
        if constexpr (INDEXED) Body::apply(at, widen(Items::value(item)), i64(Items::tag(item) >> 1));
        else Body::apply(at, widen(Items::value(item)));
      });
    });
  }
};
