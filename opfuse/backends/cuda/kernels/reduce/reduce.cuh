// kernel.reduce. The first OUTER axes select the row, and the others are reduced. schedule.py describes the choices.
#pragma once
#include "kernels/map/tile_order.cuh"
#include "kernels/reduce/accumulators.cuh"
#include "kernels/reduce/row_threads.cuh"
#include "kernels/reduce/row_vector.cuh"
#include "kernels/reduce/staging.cuh"

constexpr int ALL_PASSES = -1;

// A thread holds VECTORS vectors at a time of each of DEPTH rows or, with COLUMNS, of DEPTH vectors of rows. RESIDENT
// rows are loaded once, and stay in registers; the others stream through them once for each pass.
//
// With ALL_PASSES, a block or a cluster does the whole work. Otherwise the rows are split between `splits` blocks, and
// a launch does one PASS and leaves its states to CombineSplits; the launch after the last pass writes the points.
template <class Body, int OUTER, int AXES, int RANK, class Index, class Modes, u32 STAGED, int GAP, int THREADS_,
          int ROW_THREADS, int DEPTH, int VECTORS, bool RESIDENT, int CLUSTER, int BLOCKS_PER_SM_, int PASS>
struct Reduce {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = BLOCKS_PER_SM_;
  static constexpr bool COLUMNS = Modes::AXIS_FROM_END > 0;
  static constexpr int ACROSS = COLUMNS ? Modes::WIDTH : 1, ALONG = Modes::WIDTH / ACROSS, OWN = DEPTH * ACROSS;
  static constexpr int AXIS = AXES - 1 - Modes::AXIS_FROM_END, STEP = ROW_THREADS * CLUSTER, BATCH = VECTORS * STEP;
  static constexpr int REGISTERS = 65536 / (THREADS * BLOCKS_PER_SM);
  static constexpr bool IS_CROWDED = RESIDENT && DEPTH * VECTORS * Modes::WIDTH > 32;  // registers are short
  static constexpr bool HAS_INNER_ENDS = Modes::PEELED && AXES - OUTER > 1;  // any vector of a row may be partial
  using Passes = Either<RESIDENT, typename Body::Passes, typename Body::OnlinePasses>;
  using Threads = RowThreads<THREADS, ROW_THREADS, OWN, COLUMNS, CLUSTER, Passes::COUNT>;
  using Staging = StagedRows<Body, AXES, STAGED, THREADS, Threads::ROWS, BATCH, GAP>;
  using Vector = RowVector<Body, AXES, RANK, Index, Modes>;
  using Totals = typename Body::Totals;

  struct Params {
#include "kernels/reduce/family.py:ReduceParams"
  };

  const Params& p;
  const Operands<Body, RANK>& operands;
  const u32 splits = PASS == ALL_PASSES ? 1 : p.splits, split = blockIdx.x % splits;
  const Index thread = blockIdx.x % CLUSTER * ROW_THREADS + Threads::thread();  // among those that share a batch
  Vector vectors[DEPTH][VECTORS];
  Vector starts[DEPTH];  // of the rows, with the inputs that only their own results read
  Totals totals[OWN];
  typename Body::Row rows[OWN];

  // Returns the number of the thread's row or, with COLUMNS, of its vector of rows.
  DEV Index row(int depth) const {
    return (Index(blockIdx.x / (splits * CLUSTER)) * DEPTH + depth) * Threads::SLOTS + Threads::slot();
  }
  DEV bool has_row(int depth) const { return Threads::SLOTS * DEPTH == 1 || row(depth) < Index(p.rows); }

  // A thread that has no row repeats the last one, so that only its stores need a check.
  DEV Index row_to_read(int depth) const {
    return Threads::SLOTS * DEPTH == 1 ? row(depth) : min(row(depth), Index(p.rows) - 1);
  }
  DEV Index own_row(int own) const { return row_to_read(own / ACROSS) * ACROSS + own % ACROSS; }

  // Returns the row of the reduction of which the thread's own is a piece.
  DEV Index whole_row(int own) const {
    Index row = own_row(own);
    divide(row, p.pieces);
    return row;
  }

  DEV void place(Vector& vector, int depth, Index number, bool exists) const {
    unravel<0, OUTER>(Modes::TILED ? p.tiles(row_to_read(depth)) : row_to_read(depth), p.grid, vector.coordinates);
    unravel<OUTER, AXES>(number, p.grid, vector.coordinates);
    vector.coordinates[AXIS] *= Modes::WIDTH;
    vector.operands = &operands, vector.skipped = 0, vector.count = exists ? Modes::WIDTH : 0,
    vector.mask = Vector::WHOLE;
  }

  // Whether every thread's vector i of a RESIDENT row is whole. VECTORS is the least that holds the row, and the first
  // vector and the last two of a peeled row may be partial.
  static DEV constexpr bool is_always_whole(int i) {
    return RESIDENT && !HAS_INNER_ENDS && (Modes::PEELED ? i > 0 && i < VECTORS - 2 : i < VECTORS - 1);
  }

  template <bool ALL_WHOLE, u32 WANTED = ~0u> DEV void load(Index batch, int first = 0, int last = VECTORS) {
#pragma unroll
    for (int depth = 0; depth < DEPTH; ++depth)
#pragma unroll
      for (int i = 0; i < VECTORS; ++i) {
        if (i < first || i >= last) continue;
        Vector& vector = vectors[depth][i];
        const Index number = batch * BATCH + thread + i * STEP;
        const bool is_whole = ALL_WHOLE || is_always_whole(i);
        place(vector, depth, number, is_whole || number < Index(p.vectors));
        if constexpr (Modes::PEELED) vector.peel();
        if (Modes::PEELED && !is_whole) vector.clip(p.length);
        vector.template load<WANTED>();
        if constexpr (WANTED == ~0u) vector.gather([](auto& at) { Body::gather(at); });
      }
  }

  // Loads each of this block's batches, and calls step(). Away from the row's ends, a copy of the code checks nothing.
  template <bool BACKWARDS, class Step> DEV void each_batch(Step step) {
    if constexpr (RESIDENT) return step();
    const Index batches = ceil_div<Index>(p.vectors, BATCH);
#pragma unroll 1
    for (Index number = split; number < batches; number += splits) {
      const Index batch = BACKWARDS ? batches - 1 - number : number, first = batch * BATCH + thread;
      const bool is_inside =
          first + BATCH - STEP + 2 * Modes::PEELED < Index(p.vectors) && (first > 0 || !Modes::PEELED);
      if (!HAS_INNER_ENDS && __all_sync(ALL_LANES, is_inside)) load<true>(batch), step();
      else load<false>(batch), step();
    }
  }

  // The compiler removes what follows from unfinished folds, since nothing reads it yet.
  DEV void update_rows() {
    typename Vector::Base anywhere{&operands};
#pragma unroll
    for (int own = 0; own < OWN; ++own) rows[own] = Body::row_from(anywhere, totals[own]);
  }

  // Returns the terms of a fold in one of the thread's rows.
  template <int FOLD> DEV auto terms(Constant<FOLD> fold, int own) {
    auto& held = vectors[own / ACROSS];
#pragma unroll
    for (Vector& vector : held) vector.gather([&](auto& at) { Body::term(fold, at, rows[own]); }, Body::EARLY_LOADS);
    auto at = held[0].point(0);
    Batch<decltype(Body::term(fold, at, rows[0])), VECTORS, ALONG, STEP * ALONG, Modes::PEELED> batch;
    batch.first = held[0].coordinates[AXES - 1];
#pragma unroll
    for (int i = 0; i < batch.COUNT; ++i) {
      const int point = COLUMNS ? own % ACROSS : i % ALONG;
      at = held[i / ALONG].point(point);
      batch.terms[i] = Body::term(fold, at, rows[own]), batch.exists[i] = held[i / ALONG].exists(point);
    }
    return batch;
  }

  template <int NUMBER, class Pass = TypeAt<NUMBER, Passes>> DEV void fold() {
    typename Pass::State states[OWN];
    update_rows();
#pragma unroll
    for (int own = 0; own < OWN; ++own) states[own] = Pass::identity();
    each_batch<false>([&] {
#pragma unroll
      for (int own = 0; own < OWN; ++own) Pass::add(states[own], [&](auto fold) { return terms(fold, own); });
    });
    Threads::template all_reduce<Pass, NUMBER>(states);
    typename Vector::Base anywhere{&operands};
#pragma unroll
    for (int own = 0; own < OWN; ++own) {
      if constexpr (PASS == ALL_PASSES) Pass::template finish<Body>(states[own], anywhere, totals[own]);
      else if (thread == 0 && has_row(own / ACROSS))
        static_cast<typename Pass::State*>(p.states)[i64(own_row(own)) * splits + split] = states[own];
    }
    if constexpr (RESIDENT) free_registers();
  }

  DEV void free_registers() {
#pragma unroll
    for (int i = 0; i < DEPTH * VECTORS; ++i) {
      Vector& vector = vectors[i / VECTORS][i % VECTORS];
      if (IS_CROWDED) vector.forget_inputs();
      if (Modes::PEELED && !is_always_whole(i % VECTORS)) Vector::forget_word(vector.mask);
    }
  }

  // Streaming goes backwards, since the cache is likeliest to hold what the last pass read last. If registers are short, the
  // inputs that no fold reads, such as weights, are loaded only now, and perhaps a few vectors at a time.
  DEV void write_points() {
    update_rows();
    constexpr bool LOADS_LATE = RESIDENT && DEPTH * VECTORS > 2 && DEPTH * VECTORS * registers(~0u) > REGISTERS / 3;
    constexpr int FREE = REGISTERS - DEPTH * VECTORS * registers(Body::FOLDED_INPUTS) - 8;
    constexpr int LATE = registers(~Body::FOLDED_INPUTS);
    constexpr int AT_ONCE = LOADS_LATE && LATE * VECTORS > FREE + 16 ? greatest(FREE / greatest(LATE, 1), 1) : VECTORS;
#pragma unroll
    for (int first = 0; first < VECTORS; first += AT_ONCE) {
      if constexpr (LOADS_LATE) load<false, ~Body::FOLDED_INPUTS>(0, first, first + AT_ONCE);
      each_batch<true>([&] { write_points(first, first + AT_ONCE); });
    }
  }

  DEV void write_points(int first, int last) {
#pragma unroll
    for (int depth = 0; depth < DEPTH; ++depth)
      if (has_row(depth))
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
          if (i < first || i >= last) continue;
          const auto write = [&](auto& at) { Body::write_point(at, rows[depth * ACROSS + at.number % ACROSS]); };
          vectors[depth][i].gather(write, Body::EARLY_LOADS);
          vectors[depth][i].finish(write);
        }
  }

  // Returns how many registers one vector of these inputs takes.
  template <int I = 0> static DEV constexpr int registers(u32 inputs) {
    if constexpr (I == Body::Inputs::COUNT) {
      return 0;
    } else {
      const bool is_held = inputs >> I & 1 && Modes::at(I) != BROADCAST && Modes::at(I) != INDIRECT;
      return is_held * ceil_div<int>(sizeof(TypeAt<I, typename Body::Inputs>) * Modes::WIDTH, 4) + registers<I + 1>(inputs);
    }
  }

  // These loads come before the folds, so that no thread waits for memory twice.
  DEV void load_starts() {
#pragma unroll
    for (int depth = 0; depth < DEPTH; ++depth) {
      place(starts[depth], depth, 0, true);
      starts[depth].Vector::Points::load();
    }
  }

  DEV void write_rows() {
#pragma unroll
    for (int depth = 0; depth < DEPTH; ++depth) {
      if (thread != starts[depth].template zero_after<Body::ROW_INPUTS, ACROSS>() || !has_row(depth)) continue;
      const auto write = [&](auto& at) { Body::write_row(at, totals[depth * ACROSS + at.number]); };
      starts[depth].gather(write);
      if constexpr (COLUMNS) starts[depth].finish(write);
      else starts[depth].finish_first(write);
    }
  }

  DEV void all_passes() {
    if constexpr (Body::WRITES_ROWS) load_starts();
    if constexpr (STAGED != 0) Staging::fetch(p.operands, p.rows, p.length, p.gap);
    if constexpr (RESIDENT) load<false>(0);
    static_for<Passes::COUNT>([&](auto number) { fold<number>(); });
    if constexpr (Body::WRITES_ROWS) write_rows();
    if constexpr (Body::WRITES_POINTS) write_points();
    if constexpr (STAGED >> Staging::INPUTS != 0) Staging::write_back(p.operands, p.rows, p.length);
  }

  DEV void one_pass() {
    if constexpr (PASS > 0)
#pragma unroll
      for (int own = 0; own < OWN; ++own) totals[own] = static_cast<const Totals*>(p.totals)[whole_row(own)];
    if constexpr (PASS < Passes::COUNT) fold<PASS>();
    else write_points();
  }

  static DEV void run(const Params& p) {
    if constexpr (PASS == ALL_PASSES && sizeof(Index) == 4)  // with built-in sizes, `has_row` may then always hold
      __builtin_assume(blockIdx.x < u32(ceil_div<i64>(p.rows, Threads::SLOTS * DEPTH)) * CLUSTER);
    __builtin_assume(threadIdx.x < THREADS);
    Threads::start();
    prefetch_params(p);
    wait_for_previous_kernel();
    if constexpr (STAGED != 0) Reduce{p, Staging::redirected(p.operands, p.length, p.gap)}.all_passes();
    else if constexpr (PASS == ALL_PASSES) Reduce{p, p.operands}.all_passes();
    else Reduce{p, p.operands}.one_pass();
  }
};

// Combines the states that the splits of each row left in one PASS. After the last, it writes the results for the row.
template <class Body, int AXES, int RANK, int ROW_THREADS, int PASS> struct CombineSplits {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = 1, UNROLL = 4;
  using Threads = RowThreads<THREADS, ROW_THREADS, 1, false, 1, 1>;
  using Pass = TypeAt<PASS, typename Body::OnlinePasses>;
  using State = typename Pass::State;

  struct Params {
#include "kernels/reduce/family.py:CombineParams"
  };

  static DEV void run(const Params& p) {
    prefetch_params(p);
    wait_for_previous_kernel();
    const i64 row = i64(blockIdx.x) * Threads::SLOTS + Threads::slot();
    const int count = row < p.rows ? p.splits : 0;
    const State* states = static_cast<const State*>(p.states) + row * p.splits;
    State state[1] = {Pass::identity()};
    for (int first = Threads::thread(); first < count; first += UNROLL * ROW_THREADS) {
      State loaded[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        loaded[i] = first + i * ROW_THREADS < count ? states[first + i * ROW_THREADS] : Pass::identity();
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) state[0] = Pass::combine(state[0], loaded[i]);
    }
    Threads::template all_reduce<Pass, 0>(state);
    if (Threads::thread() != 0 || row >= p.rows) return;

    auto* stored = static_cast<typename Body::Totals*>(p.totals) + row;
    auto totals = PASS > 0 ? *stored : typename Body::Totals{};
    StridedPoint<Body, AXES, RANK, u64> at{&p.operands};
    unravel<0, AXES - 1>(u64(row), p.sizes, at.coordinates);
    Pass::template finish<Body>(state[0], at, totals);
    *stored = totals;
    if constexpr (PASS == Body::OnlinePasses::COUNT - 1) {
      Body::write_row(at, totals);
      at.store();
    }
  }
};
