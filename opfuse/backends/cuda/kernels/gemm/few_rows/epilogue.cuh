// The end of the few-row GEMM: the warps' sums meet in shared memory, and are added in a fixed order for the epilogue.
#pragma once
#include "kernels/gemm/epilogue_heads.cuh"
#include "kernels/gemm/few_rows/weights.cuh"

// Block `row % SPLITS` of a cluster finishes a row, so each warp sends its sums for that row there.
template <class Shape> struct PartialSums {
  static constexpr int SPLITS = Shape::SPLITS, TERMS = SPLITS * Shape::WARPS_K, ROWS = ceil_div(Shape::ROWS, SPLITS);
  static constexpr int PITCH = 8 * (Shape::STRIPS | 1);  // an odd number of strips spreads the rows over the banks

  alignas(16) f32 sums[TERMS][ROWS][PITCH];
  Barrier arrived;

  static DEV int own_rows(int rows) { return (rows + SPLITS - 1 - Shape::split()) / SPLITS; }

  // Every thread calls this first, and then wait_for_cluster(): no block may send to one that has not started.
  DEV void start(int rows) {
    if constexpr (SPLITS > 1) {
      if (threadIdx.x == 0) {
        arrived.init(1);
        arrived.arrive_expecting(own_rows(rows) * TERMS * Shape::STRIPS * 8 * sizeof(f32));
        Barrier::publish_inits();
      }
      __syncwarp();
      asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }
  }
  static DEV void wait_for_cluster() {
    if constexpr (SPLITS > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
  }

  DEV void send(int warp_k, int row, int column, f32 first, f32 second) {
    f32* target = &sums[Shape::split() * Shape::WARPS_K + warp_k][row / SPLITS][column];
    if constexpr (SPLITS == 1) *reinterpret_cast<Vector<f32, 2>*>(target) = {first, second};
    else arrived.send(row % SPLITS, target, first, second);
  }

  DEV void wait() {
    if constexpr (SPLITS == 1) __syncthreads();
    else arrived.wait(0);
  }

  template <int WIDTH> DEV Vector<f32, WIDTH> total(int own_row, int column) const {
    using Sums = Vector<f32, WIDTH>;
    Sums all = *reinterpret_cast<const Sums*>(&sums[0][own_row][column]);
#pragma unroll 16
    for (int term = 1; term < TERMS; ++term) {
      const Sums next = *reinterpret_cast<const Sums*>(&sums[term][own_row][column]);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) all.at[i] += next.at[i];
    }
    return all;
  }
};

// Decides which strips a cluster computes, and runs the Body of an EpilogueVector on them.
//
// A dual GEMM's strips alternate between its products. With PAIRS_STRIPS, each strip is followed by its partner under
// rope, so that a cluster need not hold whole heads. Otherwise they are in order.
template <class Shape, class Epilogue, bool PAIRS_STRIPS> struct FewRowEpilogue {
  using Body = typename Epilogue::Body;
  using Params = typename Epilogue::Params;
  using Sums = PartialSums<Shape>;
  static constexpr int PRODUCTS = Body::PRODUCTS, WIDTH = Epilogue::WIDTH, COLUMNS = 8 * Shape::STRIPS / PRODUCTS;
  static constexpr int VECTORS = COLUMNS / WIDTH;
  static constexpr int SWAP = Body::PARTNER > 0 && Body::PARTNER < WIDTH;  // neighbours pair up within the vector

  const Params& p;
  const int tile, rows = Sums::own_rows(int(p.sizes()[2]));
  Epilogue own, partner;

  DEV Strip strip(int number) const {
    int place = tile * (COLUMNS / 8) + number / PRODUCTS;
    if constexpr (PAIRS_STRIPS) {
      constexpr u32 HEAD = Body::HEAD / 8, HALF = Body::PARTNER / 8;
      const u32 in_head = u32(place) % HEAD, in_group = in_head % (2 * HALF);
      if (in_head < HEAD - HEAD % (2 * HALF)) place += in_group % 2 * HALF + in_group / 2 - in_group;
    }
    return {number % PRODUCTS, 8 * place};
  }

  // Where a vector of the block's results is, in the sums and in the matrix.
  struct Place {
    int own_row, sum, row, column;
    bool exists;

    DEV int partner_column() const {
      if constexpr (Body::PARTNER == 0 || SWAP) return column;
      else return partner_of<Body>(column);
    }
    DEV int partner_sum() const {
      return PAIRS_STRIPS && partner_column() != column ? sum ^ 8 : sum + partner_column() - column;
    }
  };

  DEV Place place_of(u32 vector) const {
    const int own_row = vector / VECTORS, across = vector % VECTORS * WIDTH, number = across / 8 * PRODUCTS;
    const int column = strip(number).column + across % 8;
    return {own_row, 8 * number + across % 8, own_row * Shape::SPLITS + Shape::split(), column,
            own_row < rows && column < p.n()};
  }

  // Brings the operands into L2, and the parameters into the constant cache, beside the previous kernel.
  DEV void prefetch() const {
    const Place at = place_of(threadIdx.x);
    if (!at.exists) return;
    static_for<Params::COUNT>([&](auto operand) {
      constexpr bool IS_OUTPUT = operand >= Params::INPUTS;
      using List = Either<IS_OUTPUT, typename Body::Outputs, typename Body::Inputs>;
      using T = TypeAt<operand - IS_OUTPUT * Params::INPUTS, List>;
      prefetch_to_l2(p.template row_address<T>(operand, 0, 0, at.row) +
                     p.column_offset(operand, u32(at.column), Epilogue::template stride<operand>(p)));
    });
  }

  // Loads the inputs of a vector. Those of a thread's first vector are loaded before the main loop.
  DEV void load(u32 vector) {
    const Place at = place_of(vector);
    if (Body::FOLDS > 0 || !at.exists) return;
    own.load(p, {0, 0, at.row, at.column});
    if constexpr (Body::PARTNER > 0) partner.load(p, {0, 0, at.row, at.partner_column()});
  }

  DEV void finish_vector(const Sums& sums, const Place& at) {
    const auto first = sums.template total<WIDTH>(at.own_row, at.sum);
    if constexpr (Body::PARTNER > 0) {
      const auto others = sums.template total<WIDTH>(at.own_row, at.partner_sum());
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        Body::apply(own.points[i], first.at[i], Body::term(partner.points[i ^ SWAP], others.at[i ^ SWAP]));
    } else {
      const auto second = PRODUCTS == 2 ? sums.template total<WIDTH>(at.own_row, at.sum + 8) : first;
      own.compute([&](int product, int i) { return (product ? second : first).at[i]; });
    }
    own.store(p, {0, 0, at.row, at.column}, 0);
  }

  DEV void finish(const Sums& sums) {
    if constexpr (Body::FOLDS > 0) {
      constexpr int HEADS = COLUMNS / Body::HEAD;
#pragma unroll 1
      for (int head = threadIdx.x / 32; head < rows * HEADS; head += Shape::WARPS) {
        const Place at = place_of(head * (Body::HEAD / WIDTH));
        if (at.exists)
          finish_head<Epilogue>(p, {0, 0, at.row, at.column}, [&](i64 column) {
            return sums.template total<WIDTH>(at.own_row, int(column) - tile * COLUMNS);
          });
      }
    } else {
#pragma unroll 1
      for (u32 vector = threadIdx.x; vector < rows * VECTORS; vector += Shape::THREADS) {
        if (Sums::ROWS * VECTORS > Shape::THREADS && vector >= Shape::THREADS) load(vector);
        if (const Place at = place_of(vector); at.exists) finish_vector(sums, at);
        if (Sums::ROWS * VECTORS <= Shape::THREADS) break;
      }
    }
  }
};
