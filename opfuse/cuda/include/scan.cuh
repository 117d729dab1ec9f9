// kernel.scan, in one pass over memory. Three strategies share how a warp scans a span of a row.
// `Spec` gives the types In and Out, the Fold, and EXCLUSIVE. A reversed scan is a negative step.
#pragma once
#include "folds.cuh"
#include "point.cuh"

// The first AXES axes of each operand pick the row, and the last runs along it.
template <int AXES> struct ScanParams {
  i64 rows, length;
  Operand<AXES + 1> x, out;
  u64* state;  // for ScanTiles: a ticket counter, then each tile's status; all zero at the start
};

template <class Spec> struct ScanRow {
  const typename Spec::In* x;
  typename Spec::Out* out;
  i64 x_step, out_step, length;

  template <int AXES> DEV ScanRow(const ScanParams<AXES>& p, i64 row) {
    i64 where[AXES];
    unravel<0, AXES>(row, p.x.sizes, where);
    x = p.x.template address<typename Spec::In>(where);
    out = p.out.template address<typename Spec::Out>(where);
    x_step = p.x.strides[AXES], out_step = p.out.strides[AXES], length = p.length;
  }
};

// VECTORS times 32 lanes times WIDTH elements, in registers. The order of the arithmetic does not depend
// on ALIGNED, which only widens the accesses.
template <class Spec, int VECTORS, bool ALIGNED> struct WarpSpan {
  using In = typename Spec::In;
  using Out = typename Spec::Out;
  using Fold = typename Spec::Fold;
  using T = Compute<Out>;
  static constexpr int WIDTH = least<int>(16 / greatest(sizeof(In), sizeof(Out)), 8), LENGTH = VECTORS * 32 * WIDTH;

  T items[VECTORS][WIDTH];

  // How much of the row is left at this lane's first element, kept in 32 bits.
  static DEV int remaining(const ScanRow<Spec>& row, i64 first) {
    return int(greatest<i64>(least<i64>(row.length - first, LENGTH), 0));
  }

  DEV void load(const ScanRow<Spec>& row, i64 start) {
    const i64 first = start + threadIdx.x % 32 * WIDTH, step = ALIGNED ? 1 : row.x_step;
    const int left = remaining(row, first);
    const In* source = row.x + first * step;
    Vector<In, WIDTH> raw[VECTORS] = {};
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      if (ALIGNED && v * 32 * WIDTH + WIDTH <= left)
        raw[v] = reinterpret_cast<const Vector<In, WIDTH>*>(source)[v * 32];
    if (!ALIGNED || left % WIDTH) {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v)
#pragma unroll
        for (int i = 0; i < WIDTH; ++i)
          if (v * 32 * WIDTH + i < left) raw[v].at[i] = source[(v * 32 * WIDTH + i) * step];
    }
    // What lies past the row's end reaches only later positions, which are not stored.
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) items[v][i] = op::convert<Out>(widen(raw[v].at[i]));
  }

  // Scans the span as if it began the row, and returns its total.
  DEV T scan() {
    const int lane = threadIdx.x % 32;
    T total = Fold::template identity<T>();
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
#pragma unroll
      for (int i = 1; i < WIDTH; ++i) items[v][i] = Fold::combine(items[v][i - 1], items[v][i]);
      T through = items[v][WIDTH - 1];
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const T earlier = shuffle_up(through, distance);
        if (lane >= distance) through = Fold::combine(earlier, through);
      }
      const T lanes_before = shuffle_up(through, 1), before = lane ? Fold::combine(total, lanes_before) : total;
#pragma unroll
      for (int i = WIDTH - 1; i >= 0; --i) {
        const int last = i - Spec::EXCLUSIVE;
        items[v][i] = last < 0 ? before : Fold::combine(before, items[v][greatest(last, 0)]);
      }
      total = Fold::combine(total, shuffle(through, 31));
    }
    return total;
  }

  DEV void store(const ScanRow<Spec>& row, i64 start, T before) const {
    const i64 first = start + threadIdx.x % 32 * WIDTH, step = ALIGNED ? 1 : row.out_step;
    const int left = remaining(row, first);
    Out* target = row.out + first * step;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      Vector<Out, WIDTH> done;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) done.at[i] = narrow<Out>(Fold::combine(before, items[v][i]));
      if (ALIGNED && v * 32 * WIDTH + WIDTH <= left) {
        reinterpret_cast<Vector<Out, WIDTH>*>(target)[v * 32] = done;
      } else {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i)
          if (v * 32 * WIDTH + i < left) target[(v * 32 * WIDTH + i) * step] = done.at[i];
      }
    }
  }
};

// For short rows, or many: a warp walks each row.
template <class Spec, int AXES, int VECTORS, bool ALIGNED> struct ScanRows {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 1;
  using Params = ScanParams<AXES>;
  using Span = WarpSpan<Spec, VECTORS, ALIGNED>;
  using Carry = Total<typename Span::T>;

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    const i64 index = (i64(blockIdx.x) * THREADS + threadIdx.x) / 32;
    if (index >= p.rows) return;
    const ScanRow<Spec> row(p, index);
    Carry carry = Spec::Fold::template identity<Carry>();
    for (i64 start = 0; start < p.length; start += Span::LENGTH) {
      Span span;
      span.load(row, start);
      const Carry total = span.scan();
      span.store(row, start, typename Span::T(carry));
      carry = Spec::Fold::combine(carry, total);
    }
  }
};

// For rows that lie side by side in memory, as on an inner axis: a thread walks each row.
template <class Spec, int AXES> struct ScanColumns {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 1, BATCH = 16;
  using Params = ScanParams<AXES>;
  using Out = typename Spec::Out;
  using Carry = Total<Compute<Out>>;

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (index >= p.rows) return;
    const ScanRow<Spec> row(p, index);
    Carry carry = Spec::Fold::template identity<Carry>();
    for (i64 start = 0; start < p.length; start += BATCH) {
      typename Spec::In items[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) items[i] = row.x[least(start + i, p.length - 1) * row.x_step];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const Carry before = carry;
        carry = Spec::Fold::combine(carry, Carry(op::convert<Out>(widen(items[i]))));
        if (start + i < p.length) row.out[(start + i) * row.out_step] = narrow<Out>(Spec::EXCLUSIVE ? before : carry);
      }
    }
  }
};

// What a tile tells those after it. Each half of the value shares a word with the status, so that
// relaxed accesses suffice: a reader believes it only when both words agree.
template <class Carry> struct TileStatus {
  static constexpr u32 NOTHING = 0, OWN_TOTAL = 1, PREFIX = 2;
  u32 status;
  Carry value;

  DEV void publish(u64* words) const {
    u64 bits = u64(value);
    if constexpr (is_float<Carry>) bits = __double_as_longlong(value);
    const u64 tag = u64(status) << 32;
    asm volatile("st.relaxed.gpu.v2.u64 [%0], {%1, %2};" ::"l"(words), "l"(tag | u32(bits)), "l"(tag | bits >> 32)
                 : "memory");
  }

  static DEV TileStatus peek(const u64* words) {
    u64 low, high;
    asm volatile("ld.relaxed.gpu.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(words) : "memory");
    const u64 bits = high << 32 | u32(low);
    const u32 status = low >> 32 == high >> 32 ? u32(low >> 32) : NOTHING;
    if constexpr (is_float<Carry>) return {status, __longlong_as_double(bits)};
    else return {status, Carry(bits)};
  }
};

// For a few long rows: a block to a tile, and each tile looks back for the total of those before it.
template <class Spec, int AXES, int VECTORS, int WARPS, bool ALIGNED> struct ScanTiles {
  static constexpr bool FITS_64_REGISTERS =
      __CUDA_ARCH__ == 900 && ALIGNED && sizeof(typename Spec::In) == 4 && sizeof(typename Spec::Out) == 4;
  static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = (FITS_64_REGISTERS ? 1024 : 512) / THREADS;
  static constexpr int WINDOWS = 2;  // a look back covers this many times 32 tiles
  using Params = ScanParams<AXES>;
  using Span = WarpSpan<Spec, VECTORS, ALIGNED>;
  using Fold = typename Spec::Fold;
  using T = typename Span::T;
  using Carry = Total<T>;
  using Status = TileStatus<Carry>;

  // Finds the nearest published prefix, and adds the later tiles' totals to it one by one, in order.
  // Whichever prefix it finds, the arithmetic is the same: so floats get the same bits on every run.
  static DEV Carry look_back(const u64* own_words, i64 tiles_before) {
    const int lane = threadIdx.x % 32;
    for (;;) {
      Status seen[WINDOWS];
      u64 prefixes = 0, missing = 0;  // bit d stands for the tile d + 1 back
#pragma unroll
      for (int w = 0; w < WINDOWS; ++w) {
        const int back = w * 32 + lane + 1;
        seen[w] = back <= tiles_before ? Status::peek(own_words - 2 * back) : Status{Status::NOTHING};
      }
#pragma unroll
      for (int w = 0; w < WINDOWS; ++w) {
        prefixes |= u64(__ballot_sync(ALL_LANES, seen[w].status == Status::PREFIX)) << 32 * w;
        missing |= u64(__ballot_sync(ALL_LANES, seen[w].status == Status::NOTHING)) << 32 * w;
      }
      const int nearest = __ffsll(prefixes) - 1;
      if (nearest < 0 || (missing & ((1ull << nearest) - 1))) continue;
      Carry carry = Fold::template identity<Carry>();
#pragma unroll
      for (int w = WINDOWS - 1; w >= 0; --w)
#pragma unroll 4
        for (int source = least(nearest - w * 32, 31); source >= 0; --source)
          carry = Fold::combine(carry, shuffle(seen[w].value, source));
      return carry;
    }
  }

  static DEV void run(const Params& p) {
    __shared__ u32 shared_ticket;
    __shared__ T warp_totals[WARPS];
    __shared__ Carry shared_carry;
    const int warp = threadIdx.x / 32;
    wait_for_previous_kernel();

    // Tiles go by ticket, so that every tile which this one waits for is already running.
    const u32 row_tiles = u32(ceil_div<i64>(p.length, WARPS * Span::LENGTH));
    u32 ticket = blockIdx.x;
    if (row_tiles > 1) {
      if (threadIdx.x == 0) shared_ticket = u32(atomicAdd(p.state, 1ull));
      __syncthreads();
      ticket = shared_ticket;
    }
    const u32 tile = ticket % row_tiles;
    const ScanRow<Spec> row(p, ticket / row_tiles);
    const i64 start = (i64(tile) * WARPS + warp) * Span::LENGTH;

    Span span;
    span.load(row, start);
    const T own = span.scan();
    if (threadIdx.x % 32 == 0) warp_totals[warp] = own;
    __syncthreads();

    T warps_before = Fold::template identity<T>(), total = warps_before;
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      if (other == warp) warps_before = total;
      total = Fold::combine(total, warp_totals[other]);
    }
    if (warp == 0) {
      u64* words = p.state + 2 + 2 * i64(ticket);
      const bool tells = threadIdx.x == 0 && tile + 1 < row_tiles;
      if (tells && tile) Status{Status::OWN_TOTAL, total}.publish(words);
      const Carry carry = tile ? look_back(words, tile) : Fold::template identity<Carry>();
      if (tells) Status{Status::PREFIX, Fold::combine(carry, Carry(total))}.publish(words);
      if (threadIdx.x == 0) shared_carry = carry;
    }
    __syncthreads();
    span.store(row, start, T(Fold::combine(shared_carry, Carry(warps_before))));
  }
};
