// kernel.sample: a team to a row of logits, in one launch, with no sort. Top-k and top-p each find the last
// logit that they keep by radix select, one over counts and one over masses.
// `Spec` gives the elements Logit, U, Temperature, TopK and TopP.
#pragma once
#include "kernels/ranking/cluster.cuh"

template <class Spec, int BLOCKS, int THREADS_> struct Sample {
  static constexpr int THREADS = THREADS_, BLOCKS_PER_SM = 1024 / THREADS;
  using T = typename Spec::Logit;
  using Real = Compute<T>;
  using Keys = Order<T, true>;
  using Key = typename Keys::Key;
  using RowTeam = Team<BLOCKS, THREADS>;

  struct Params {
    Operand<2> logits;
    Operand<1> u, temperature, top_k, top_p, out;
  };

  struct Greatest : fold::Simple<Greatest> {
    static DEV u64 combine(u64 a, u64 b) { return greatest(a, b); }
  };

  template <class Element> static DEV Element& of_row(const Operand<1>& operand) {
    return *operand.address<Element>({blockIdx.x / BLOCKS});
  }

  static DEV f32 power_of_two(f32 x) { return approx::exp2(x); }  // good to 2 units in the last place
  static DEV f64 power_of_two(f64 x) { return exp2(x); }
  static DEV u64 rounded_up(f32 x) { return __float2ull_ru(x); }
  static DEV u64 rounded_up(f64 x) { return __double2ull_ru(x); }

  // The row as the softmax sees it. Masses are in fixed point, as fine as their sum allows.
  struct Distribution {
    Real sign, sharpness, unit, peak;
    Key last_kept = Keys::ALL;
    u32 batches = RowTeam::EVERY_BATCH;  // all that hold a kept token

    template <class Cut> DEV void keep_up_to(const Cut& cut) { last_kept = cut.key, batches = cut.batches; }

    DEV Key key_of(T x) const { return Keys::key_of(narrow<T>(widen(x) * sign)); }

    DEV u64 mass_of(T x) const {
      const Real below = widen(x) * sign - peak;
      return key_of(x) <= last_kept ? rounded_up((below < 0 ? power_of_two(below * sharpness) : 1) * unit) : 0;
    }
  };

  static DEV Key least_key(RowTeam& team, const StridedRow<T>& row, const Distribution& seen) {
    Key best = Keys::ALL;
    team.sweep(row, team.EVERY_BATCH, [&](T x, u32, bool) { return best = least(best, seen.key_of(x)), true; });
    return ~Key(team.template over_team<Greatest>(Key(~best)).all);
  }

  static DEV void pick_first_with(RowTeam& team, const StridedRow<T>& row, Key key, i32& token) {
    u32 first = ~0u;
    team.sweep(row, team.EVERY_BATCH, [&](T x, u32 index, bool exists) {
      if (exists && Keys::key_of(x) == key) first = least(first, index);
      return true;
    });
    first = ~u32(team.template over_team<Greatest>(~first).all);
    if (team.block() == 0 && threadIdx.x == 0) token = first;
  }

  // The one warp whose stretch holds the point narrows it down to a batch, and then to a lane.
  static DEV void draw(RowTeam& team, const StridedRow<T>& row, const Distribution& seen, f64 u, i32& token) {
    u64 own = 0;
    team.sweep(row, seen.batches, [&](T x, u32, bool exists) { return own += exists ? seen.mass_of(x) : 0, true; });
    const auto totals = team.template over_team<fold::Sum>(own);
    u64 point = (u < 1 ? least(u64(fmax(u, 0.0) * f64(totals.all)), totals.all - 1) : totals.all - 1) - totals.before;
    if (point >= warp_sum(own)) return;
    for (u32 start = team.first; start < team.end; start += 32 * RowTeam::BATCH) {
      T batch[RowTeam::BATCH];
      u64 masses[RowTeam::BATCH], total = 0;
      team.load_batch(row, start, batch);
#pragma unroll
      for (int i = 0; i < RowTeam::BATCH; ++i)
        total += masses[i] = start + 32 * i + team.lane() < team.end ? seen.mass_of(batch[i]) : 0;
      if (total = warp_sum(total); point >= total) {
        point -= total;
        continue;
      }
#pragma unroll
      for (int i = 0; i < RowTeam::BATCH; ++i) {
        const u64 through = warp_prefix_sum(masses[i]);
        if (point - (through - masses[i]) < masses[i]) token = start + 32 * i + team.lane();
        point -= shuffle(through, 31);
      }
      return;
    }
  }

  static DEV void run(const Params& p) {
    __shared__ typename RowTeam::Shared shared;
    const u32 vocabulary = u32(p.logits.sizes[1]);
    RowTeam team(shared, vocabulary);
    const StridedRow<T> row(p.logits, blockIdx.x / BLOCKS);
    wait_for_previous_kernel();
    const f64 temperature = widen(of_row<typename Spec::Temperature>(p.temperature));
    const f64 top_p = widen(of_row<typename Spec::TopP>(p.top_p)), u = widen(of_row<typename Spec::U>(p.u));
    const i64 top_k = of_row<typename Spec::TopK>(p.top_k);
    i32& token = of_row<i32>(p.out);

    const Real sharpness = Real(1.4426950408889634) / fabs(Real(temperature)),
               unit = Real(1ull << (31 + __clz(vocabulary)));
    Distribution seen = {Real(sharpness == 0 ? 0 : temperature < 0 ? -1 : 1), sharpness, unit};
    const Key best = least_key(team, row, seen);
    seen.peak = widen(Keys::value_of(best));
    if (!(fabs(temperature) > 0) || !isfinite(seen.peak))  // a row with no softmax still gives an index in range
      return pick_first_with(team, row, seen.sign == 1 ? best : least_key(team, row, {1}), token);

    auto key_of = [&](T x) { return seen.key_of(x); };
    if (top_k > 0 && top_k < vocabulary)
      seen.keep_up_to(team.select(row, seen.batches, key_of, [](T) { return 1ull; }, [&](u64) { return u64(top_k); }));
    if (!(top_p >= 1)) {
      auto goal_of = [&](u64 all) { return least(u64(fmax(ceil(top_p * f64(all)), 1.0)), all); };
      seen.keep_up_to(team.select(row, seen.batches, key_of, [&](T x) { return seen.mass_of(x); }, goal_of));
    }
    draw(team, row, seen, u, token);
  }
};
