// Two reductions in one launch: one along rows, and then one along groups of each row of its result, as when a norm is
// quantised in groups of 128. A block takes a row, and neighbouring lanes take a group, which never leaves registers.
#pragma once
#include "device/vector.cuh"
#include "kernels/reduce/accumulators.cuh"
#include "kernels/reduce/row_threads.cuh"

// VECTORS vectors of one row of a kernel.reduce, STEP points apart. The row lies along the last of the AXES.
template <class Body_, int AXES, int RANK, class Modes, int VECTORS, int STEP> struct HeldRow {
  using Body = Body_;
  using Points = PointVector<Body, AXES, RANK, i32, Modes>;
  static constexpr int WIDTH = Modes::WIDTH;

  struct Params {
#include "kernels/reduce/groups.py:HeldRowParams"
  };

  Points vectors[VECTORS];
  typename Body::Totals totals;

  DEV void load(const Params& p, i32 row, i32 first, bool exists) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      Points& vector = vectors[i] = {&p.operands};
      unravel<0, AXES - 1>(row, p.sizes, vector.coordinates);
      vector.coordinates[AXES - 1] = first + i * STEP;
      vector.count = exists && first + i * STEP < i32(p.length) ? WIDTH : 0;
      vector.load();
    }
  }

  DEV auto known() const {
    typename Points::Base anywhere{vectors[0].operands};
    return Body::row_from(anywhere, totals);
  }

  template <int FOLD> DEV auto terms(Constant<FOLD> fold, const typename Body::Row& row) const {
    auto at = vectors[0].point(0);
    Batch<decltype(Body::term(fold, at, row)), VECTORS, WIDTH, STEP, false> batch;
    batch.first = vectors[0].coordinates[AXES - 1];
#pragma unroll
    for (int i = 0; i < batch.COUNT; ++i) {
      at = vectors[i / WIDTH].point(i % WIDTH);
      batch.terms[i] = Body::term(fold, at, row), batch.exists[i] = vectors[i / WIDTH].has(0);
    }
    return batch;
  }

  // Computes all the folds. Threads is the RowThreads that share the row.
  template <class Threads> DEV void fold() {
    static_for<Body::Passes::COUNT>([&](auto number) {
      using Pass = TypeAt<number, typename Body::Passes>;
      const auto row = known();
      typename Pass::State state[1] = {Pass::identity()};
      Pass::add(state[0], [&](auto fold) { return terms(fold, row); });
      Threads::template all_reduce<Pass, number>(state);
      typename Points::Base anywhere{vectors[0].operands};
      Pass::template finish<Body>(state[0], anywhere, totals);
    });
    if (Body::WRITES_ROWS && Threads::thread() == 0 && vectors[0].has(0)) {
      typename Points::Base at = vectors[0].point(0);
      Body::write_row(at, totals);
      at.store();
    }
  }
};

// The output RESULT of Rows is the first input of Groups. It is stored too, since a later kernel may read it.
template <class Rows, class Groups, int RESULT, int THREADS_, int LANES> struct RowsThenGroups {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1, WIDTH = Rows::WIDTH;

  struct Params {
#include "kernels/reduce/groups.py:RowsThenGroupsParams"
  };

  static DEV void run(const Params& p) {
    wait_for_previous_kernel();
    Rows row;
    row.load(p.rows, blockIdx.x, threadIdx.x * WIDTH, true);
    row.template fold<RowThreads<THREADS, THREADS, 1, false, 1, Rows::Body::Passes::COUNT>>();
    const auto of_row = row.known();
    i32 number = blockIdx.x * (i32(p.rows.length) / (LANES * WIDTH)) + threadIdx.x / LANES;
#pragma unroll
    for (auto& vector : row.vectors) {
      typename Rows::Points::Point points[WIDTH];
      vector.evaluate(points, [&](auto& at) { Rows::Body::write_point(at, of_row); });
      vector.store(points);

      Groups group;
      group.load(p.groups, number, threadIdx.x % LANES * WIDTH, vector.has(0));
      auto& source = get<0>(group.vectors[0].inputs);
      source = source.narrowed([&](int i) { return get<RESULT>(points[i].results); });
      group.template fold<RowThreads<THREADS, LANES, 1, false, 1, Groups::Body::Passes::COUNT>>();
      const auto of_group = group.known();
      group.vectors[0].finish([&](auto& at) { Groups::Body::write_point(at, of_group); });
      number += THREADS / LANES;
    }
  }
};
