// kernel.sample: one cluster samples each row of logits, in one launch and without sorting. Top-k and top-p each find
// their threshold by radix select, weighted by count and by probability mass respectively.
// `Spec` gives the element types Logit, U, Temperature, TopK and TopP.
#pragma once
#include "kernels/ranking/cluster.cuh"

template <class Spec, int BLOCKS, int THREADS_> struct Sample {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1024 / THREADS;
  using T = typename Spec::Logit;
  using Real = Compute<T>;
  using Keys = Order<T, true>;
  using Key = typename Keys::Key;
  using Cluster = ClusterRow<BLOCKS, THREADS>;

  struct Params {
#include "kernels/ranking/family.py:SampleParams"
  };

  struct Greatest : fold::Simple<Greatest> {
    static DEV u64 combine(u64 a, u64 b) { return greatest(a, b); }
  };

  template <class Element> static DEV Element& row_value(const Operand<1>& operand) {
    return *operand.address<Element>({blockIdx.x / BLOCKS});
  }

  static DEV f32 power_of_two(f32 x) { return approx::exp2(x); }  // accurate to 2 ulp
  static DEV f64 power_of_two(f64 x) { return exp2(x); }
  static DEV u64 rounded_up(f32 x) { return __float2ull_ru(x); }
  static DEV u64 rounded_up(f64 x) { return __double2ull_ru(x); }

  // The row's unnormalised softmax. Masses are in fixed point, scaled by `unit` so that their sum just fits 64 bits.
  struct Distribution {
    Real sign, log2_scale, unit, peak;
    Key last_kept = Keys::ALL;
    u32 batches = Cluster::ALL_BATCHES;  // a mask that includes every batch with a kept token

    template <class Threshold> DEV void keep_up_to(const Threshold& threshold) {
      last_kept = threshold.key, batches = threshold.batches;
    }

    DEV Key key_of(T x) const { return Keys::key_of(narrow<T>(widen(x) * sign)); }

    DEV u64 mass_of(T x) const {
      const Real below = widen(x) * sign - peak;
      return key_of(x) <= last_kept ? rounded_up((below < 0 ? power_of_two(below * log2_scale) : 1) * unit) : 0;
    }
  };

  static DEV Key best_key(Cluster& cluster, const StridedRow<T>& row, const Distribution& softmax) {
    Key best = Keys::ALL;
    cluster.for_each(row, cluster.ALL_BATCHES,
                     [&](T x, u32, bool) { return best = least(best, softmax.key_of(x)), true; });
    return ~Key(cluster.template over_cluster<Greatest>(Key(~best)).all);
  }

  static DEV void write_first_index(Cluster& cluster, const StridedRow<T>& row, Key key, i32& token) {
    u32 first = ~0u;
    cluster.for_each(row, cluster.ALL_BATCHES, [&](T x, u32 index, bool in_bounds) {
      if (in_bounds && Keys::key_of(x) == key) first = least(first, index);
      return true;
    });
    first = ~u32(cluster.template over_cluster<Greatest>(~first).all);
    if (cluster.block() == 0 && threadIdx.x == 0) token = first;
  }

  // Draws a token by inverting the cumulative distribution at u. The warp whose segment contains that point searches
  // for the batch, and then for the lane.
  static DEV void draw(Cluster& cluster, const StridedRow<T>& row, const Distribution& softmax, f64 u, i32& token) {
    u64 own = 0;
    cluster.for_each(row, softmax.batches,
                     [&](T x, u32, bool in_bounds) { return own += in_bounds ? softmax.mass_of(x) : 0, true; });
    const auto totals = cluster.template over_cluster<fold::Sum>(own);
    u64 point = (u < 1 ? least(u64(fmax(u, 0.0) * f64(totals.all)), totals.all - 1) : totals.all - 1) - totals.before;
    if (point >= warp_sum(own)) return;
    for (u32 start = cluster.first; start < cluster.end; start += 32 * Cluster::BATCH) {
      T batch[Cluster::BATCH];
      u64 masses[Cluster::BATCH], total = 0;
      cluster.load_batch(row, start, batch);
#pragma unroll
      for (int i = 0; i < Cluster::BATCH; ++i)
        total += masses[i] = start + 32 * i + cluster.lane() < cluster.end ? softmax.mass_of(batch[i]) : 0;
      if (total = warp_sum(total); point >= total) {
        point -= total;
        continue;
      }
#pragma unroll
      for (int i = 0; i < Cluster::BATCH; ++i) {
        const u64 inclusive = warp_prefix_sum(masses[i]);
        if (point - (inclusive - masses[i]) < masses[i]) token = start + 32 * i + cluster.lane();
        point -= shuffle(inclusive, 31);
      }
      return;
    }
  }

  static DEV void run(const Params& p) {
    __shared__ typename Cluster::Shared shared;
    const u32 vocabulary = u32(p.logits.sizes[1]);
    Cluster cluster(shared, vocabulary);
    const StridedRow<T> row(p.logits, blockIdx.x / BLOCKS);
    wait_for_previous_kernel();
    const f64 temperature = widen(row_value<typename Spec::Temperature>(p.temperature));
    const f64 top_p = widen(row_value<typename Spec::TopP>(p.top_p)), u = widen(row_value<typename Spec::U>(p.u));
    const i64 top_k = row_value<typename Spec::TopK>(p.top_k);
    i32& token = row_value<i32>(p.out);

    const Real log2_scale = Real(1.4426950408889634) / fabs(Real(temperature)),
               unit = Real(1ull << (31 + __clz(vocabulary)));
    Distribution softmax = {Real(log2_scale == 0 ? 0 : temperature < 0 ? -1 : 1), log2_scale, unit};
    const Key best = best_key(cluster, row, softmax);
    softmax.peak = widen(Keys::value_of(best));
    if (!(fabs(temperature) > 0) || !isfinite(softmax.peak))  // greedy decoding, or a row with no finite maximum
      return write_first_index(cluster, row, softmax.sign == 1 ? best : best_key(cluster, row, {1}), token);

    auto key_of = [&](T x) { return softmax.key_of(x); };
    if (top_k > 0 && top_k < vocabulary)
      softmax.keep_up_to(
          cluster.select(row, softmax.batches, key_of, [](T) { return 1ull; }, [&](u64) { return u64(top_k); }));
    if (!(top_p >= 1)) {
      auto target_of = [&](u64 all) { return least(u64(fmax(ceil(top_p * f64(all)), 1.0)), all); };
      softmax.keep_up_to(
          cluster.select(row, softmax.batches, key_of, [&](T x) { return softmax.mass_of(x); }, target_of));
    }
    draw(cluster, row, softmax, u, token);
  }
};
