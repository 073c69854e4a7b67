// With n = (v - mean) * r, d = dy * out_scale and g = d * (weight + offset):
//
//   dv = (g - n * mean(g * n) - mean(g)) * r + dnew_residual     (mean(g) for LayerNorm only)
//   dweight = sum over rows of d * n                             dbias = sum over rows of d
//
// A fixed number of teams each walk every so-many-th row, so that a thread keeps the same columns
// and can hold their sums in registers. Few threads fit beside those registers, too few to cover
// DRAM's latency with a row's own loads. So a team loads its next row while it works on this one,
// or where the registers have no room for that, prefetches it into L2.
#include "cuda/accumulator.cuh"
#include "cuda/norm.cuh"
#include "ops/norm/plan.hpp"
#include "ops/norm/terms.cuh"

namespace fusenorm::cuda {
namespace {

struct Saved {
  float r, mean;
};

template <class Variant>
class Pass {
  using Floats = Values<Variant::vectors>;
  using State = Factors<Variant::vectors>;
  using Access = TileAccess<Variant>;

 public:
  FUSENORM_DEVICE Pass(const NormBackward& problem, Team<Variant>& team)
      : problem_(problem),
        team_(team),
        dweight_(problem.sums.weight, problem.sums.pitch, team),
        dbias_(problem.sums.bias, problem.sums.pitch, team) {
    if constexpr (Variant::usual) {
      using Untyped = cuda::Variant<void, Variant::vectors, Form::any, Variant::ragged>;
      weight_ = TileAccess<Untyped>{problem.extent, team.columns()}.load(problem.weight);
      weight_.update([&](float value) { return value + problem.weight_offset; });
    }
  }

  FUSENORM_DEVICE void walk_prefetching() {
    const Terms& terms = problem_.terms;
    team_.for_each_row([&](int64_t row, int64_t next_row) {
      const auto load = [&](const Access& access) {
        State state;
        state.n = combine<Variant, false>(terms, access, [&] {
          const auto dy = access.load_when_unpacked(problem_.dy);
          // Needed only after the reduction. Fetching it a row ahead instead is 6% slower.
          access.prefetch(problem_.dnew_residual);
          if (!Variant::streamed && team_.has(next_row)) {
            team_.prefetch(next_row, terms.x, problem_.dy);
            if (!Variant::uniform) team_.prefetch(next_row, terms.residual);
            prefetch_to_l2(statistics(next_row));
          }
          state.g = dy.unpack();
        });
        return state;
      };
      take(row, saved(row), load, [&](const Access& access) { return late_residual(access); });
    });
  }

  FUSENORM_DEVICE void walk_loading_ahead() {
    constexpr bool has_room = Variant::form == Form::rms;  // for dnew_residual
    struct Started {
      Packed<typename Variant::Type, Variant::vectors> x, dy, dnew_residual;
      Saved saved;
    };
    const auto start = [&](int64_t row) {
      const Tile tile = team_.tile(row);
      const Access access{problem_.extent, tile};
      Started started{access.start_load(problem_.terms.x), access.start_load(problem_.dy)};
      if (has_room && problem_.dnew_residual)
        started.dnew_residual = access.start_load(problem_.dnew_residual);
      started.saved = saved(row);
      return started;
    };
    team_.for_each_started_row(start, [&](int64_t row, const Started& started) {
      const auto load = [&](const Access& access) {
        if (!has_room) access.prefetch(problem_.dnew_residual);
        return State{started.x.unpack(), started.dy.unpack()};
      };
      take(row, started.saved, load, [&](const Access& access) {
        return has_room ? started.dnew_residual.unpack() : late_residual(access);
      });
    });
  }

  FUSENORM_DEVICE void flush() const {
    dweight_.flush();
    if constexpr (Variant::form != Form::rms) dbias_.flush();
  }

 private:
  [[nodiscard]] FUSENORM_DEVICE bool centred() const { return Variant::centres(problem_); }

  [[nodiscard]] FUSENORM_DEVICE const float* statistics(int64_t row) const {
    return problem_.statistics + (centred() ? 2 * row : row);
  }

  [[nodiscard]] FUSENORM_DEVICE Saved saved(int64_t row) const {
    const bool real = team_.has(row);
    return {real ? statistics(row)[0] : 0.0F, real && centred() ? statistics(row)[1] : 0.0F};
  }

  [[nodiscard]] FUSENORM_DEVICE Floats late_residual(const Access& access) const {
    return access.template load<Reuse::once>(problem_.dnew_residual);
  }

  // `load` gives a tile's v and dy, and `dnew_residual` that tile of it.
  template <class Load, class Residual>
  FUSENORM_DEVICE void take(int64_t row, Saved saved, Load load, Residual dnew_residual) {
    const NormBackward& problem = problem_;
    const auto factors = load_row(team_, row, [&](const Tile& tile) {
      const Access access{problem.extent, tile};
      State state = load(access);
      if (centred()) state.n.update([&](float value) { return value - saved.mean; });
      state.n.scale(saved.r);
      if (Variant::rarely(problem.out_scale != 1)) state.g.scale(problem.out_scale);
      dweight_.add(tile, state.g, state.n);
      if constexpr (Variant::form != Form::rms) dbias_.add(tile, state.g);
      if constexpr (Variant::usual) {
        state.g.multiply(weight_);
      } else {
        apply_weight(problem, access, state.g);
      }
      return state;
    });

    through_norm(factors, problem, centred(), saved.r).finish([&](const Tile& tile, State& state) {
      const Access access{problem.extent, tile};
      Floats& dv = state.g;
      if (problem.dnew_residual) dv.add(dnew_residual(access));
      if (Variant::rarely(static_cast<bool>(problem.dresidual)))
        access.store(problem.dresidual, dv);
      if (Variant::rarely(problem.dx_scale != 1)) dv.scale(problem.dx_scale);
      if (!Variant::rarely(!problem.dx)) access.store(problem.dx, dv);
    });
  }

  const NormBackward& problem_;
  Team<Variant>& team_;
  Accumulator<Variant> dweight_, dbias_;
  Floats weight_;  // without the rarer options, the registers have room for it
};

template <class Variant>
FUSENORM_KERNEL(Variant::vectors == 3 ? backward_threads / 2 : backward_threads)
void norm_backward_kernel(FUSENORM_PARAMETER NormBackward problem,
                          FUSENORM_PARAMETER Geometry geometry) {
  Team<Variant> team(geometry, problem.extent, Walk{}, problem.terms.x, problem.dy);
  Pass<Variant> pass(problem, team);
  // Three vectors leave so few warps on an SM that they are quicker with the prefetch.
  if constexpr (Variant::usual && !Variant::ragged && Variant::element_size == 2 &&
                Variant::vectors == general_vectors) {
    pass.walk_loading_ahead();
  } else {
    pass.walk_prefetching();
  }
  pass.flush();
}

}  // namespace

void launch_planned(const NormBackward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<norm::backward_is_built>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    launch(norm_backward_kernel<Variant>, plan.shape(), device, problem, plan.geometry);
  });
}

}  // namespace fusenorm::cuda
