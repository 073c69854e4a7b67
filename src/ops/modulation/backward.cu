// With n = (v - mean) * r and d = dy * out_scale:
//
//   dscale = d * (n * (weight + offset) + bias)      dshift = d
//   dx = dv * gate                                   dgate = dv * x
//
// where dv, dweight and dbias are a plain norm's for the gradient d * (1 + scale).
//
// As in a plain norm, a thread keeps its columns and holds their sums in registers. A block walks
// the rows of one sample only.
#include "cuda/accumulator.cuh"
#include "cuda/norm.cuh"
#include "ops/modulation/plan.hpp"
#include "ops/norm/terms.cuh"

namespace fusenorm::cuda {
namespace {

template <class Variant>
class Pass {
  using Floats = Values<Variant::vectors>;
  using Access = TileAccess<Variant>;
  using State = Factors<Variant::vectors>;

 public:
  FUSENORM_DEVICE Pass(const ModulatedBackward& problem, Team<Variant>& team)
      : problem_(problem),
        team_(team),
        products_(problem.product_sum, problem.pitch, team),
        plain_(problem.plain_sum, problem.pitch, team),
        gates_(problem.gate_sum, problem.pitch, team) {}

  // Calls function(row, the row after it). A row may lie past the last.
  template <class Function>
  FUSENORM_DEVICE void for_each_row(Function function) const {
    using Index = typename Variant::Index;
    if (team_.block >= team_.geometry.row_blocks) return;
    const auto samples = static_cast<unsigned>(problem_.samples);
    const auto each = static_cast<Index>(problem_.rows_each);
    const auto step = static_cast<Index>(problem_.parts * team_.geometry.teams);
    const auto none = static_cast<Index>(problem_.extent.rows);
    const Index first = team_.block % samples * each, end = first + each;
    Index row = first + Index{team_.block / samples} * team_.geometry.teams + thread_y();
    for (; row - thread_y() < end; row += step)
      function(row < end ? row : none, row + step < end ? row + step : none);
  }

  FUSENORM_DEVICE void through_add(int64_t row, int64_t next_row) {
    if (!Variant::streamed) team_.prefetch(next_row, problem_.dnew_residual);
    prefetch_x(next_row);
    load_row(team_, row, [&](const Tile& tile) {
      return Access{problem_.extent, tile}.load(problem_.dnew_residual);
    }).finish([&](const Tile& tile, Floats& dv) { distribute(tile, dv); });
  }

  FUSENORM_DEVICE void to_modulation_alone(int64_t row, int64_t next_row) {
    factors_of(row, next_row).finish([&](const Tile& tile, State& state) {
      const Access access{problem_.extent, tile};
      apply_weight(problem_, access, state.n);
      if (problem_.bias) access.weigh(state.n, problem_.bias, Plus{});
      collect(tile, state, true);
    });
  }

  FUSENORM_DEVICE void through_norm_and_add(int64_t row, int64_t next_row) {
    const auto factors = factors_of(row, next_row).then([&](const Tile& tile, State& state) {
      const Access access{problem_.extent, tile};
      collect(tile, state, !problem_.sums_affine);
      weigh_by_row(access, state.g, problem_.scale, TimesWeight{1});
      if (problem_.sums_affine) add_to_sums(tile, state);
      apply_weight(problem_, access, state.g);
    });
    through_norm(factors, problem_, problem_.centred, saved(row, 0))
        .finish([&](const Tile& tile, State& state) {
          if (problem_.dnew_residual) {
            state.g.add(
                Access{problem_.extent, tile}.template load<Reuse::once>(problem_.dnew_residual));
          }
          distribute(tile, state.g);
        });
  }

  FUSENORM_DEVICE void flush(unsigned option) const {
    if (option != 0) products_.flush();
    if (option != 0) plain_.flush();
    if (option != modulation::alone) gates_.flush();
  }

 private:
  [[nodiscard]] FUSENORM_DEVICE bool wants_dgate() const {
    return problem_.dgate || problem_.gate_sum.total;
  }

  FUSENORM_DEVICE void prefetch_x(int64_t row) const {
    if (!Variant::streamed && wants_dgate()) team_.prefetch(row, problem_.terms.x);
  }

  [[nodiscard]] FUSENORM_DEVICE State load(const Tile& tile, int64_t next_row) const {
    const Access access{problem_.extent, tile};
    const auto prefetch = [&] {
      access.prefetch(problem_.dnew_residual);  // these two are needed only after the reduction
      if (Variant::uniform) prefetch_x(tile.row);
      if (Variant::streamed || !team_.has(next_row)) return;
      team_.prefetch(next_row, problem_.normalised, problem_.dy);
      if (Variant::uniform) prefetch_to_l2(problem_.saved(next_row));
    };
    if constexpr (Variant::ragged) {
      if (!problem_.normalised) {
        const auto gate = [&](Floats& x) { weigh_by_row(access, x, problem_.gate, Times{}); };
        return {combine<Variant, false>(problem_.terms, access, prefetch, gate),
                access.load(problem_.dy)};
      }
    }
    const auto v = access.start_load(problem_.normalised);
    const auto dy = access.load_when_unpacked(problem_.dy);
    prefetch();
    return {v.unpack(), dy.unpack()};
  }

  [[nodiscard]] FUSENORM_DEVICE float saved(int64_t row, int which) const {
    return team_.has(row) && (which == 0 || problem_.centred) ? problem_.saved(row)[which] : 0.0F;
  }

  // A row of n and d.
  [[nodiscard]] FUSENORM_DEVICE auto factors_of(int64_t row, int64_t next_row) const {
    const float r = saved(row, 0), mean = saved(row, 1);
    return load_row(team_, row, [this, next_row, r, mean](const Tile& tile) {
      State state = load(tile, next_row);
      state.n.update([&](float value) { return (value - mean) * r; });
      state.g.scale(problem_.out_scale);
      return state;
    });
  }

  FUSENORM_DEVICE void add_to_sums(const Tile& tile, const State& state) {
    products_.add(tile, state.g, state.n);
    plain_.add(tile, state.g);
  }

  // dscale and dshift.
  FUSENORM_DEVICE void collect(const Tile& tile, const State& state, bool sums) {
    const Access access{problem_.extent, tile};
    if (sums) add_to_sums(tile, state);
    if (problem_.dshift && tile.last_pass) access.store(problem_.dshift, state.g);
    if (problem_.dscale && tile.last_pass) {
      Floats dscale = state.n;
      dscale.multiply(state.g);
      access.store(problem_.dscale, dscale);
    }
  }

  // Gives dv to the terms. x is read before any output can take its place.
  FUSENORM_DEVICE void distribute(const Tile& tile, Floats& dv) {
    const Access access{problem_.extent, tile};
    if (wants_dgate()) {
      Terms branch = problem_.terms;
      branch.residual = {};
      Floats dgate =
          Variant::ragged ? combine<Variant, false>(branch, access, [] {}) : access.load(branch.x);
      dgate.multiply(dv);
      gates_.add(tile, dgate);
      if (problem_.dgate) access.store(problem_.dgate, dgate);
    }
    if (problem_.dresidual) access.store(problem_.dresidual, dv);
    if (!problem_.dx) return;
    weigh_by_row(access, dv, problem_.gate, Times{});
    if (problem_.dx_scale != 1) dv.scale(problem_.dx_scale);
    access.store(problem_.dx, dv);
  }

  const ModulatedBackward& problem_;
  Team<Variant>& team_;
  Accumulator<Variant> products_, plain_, gates_;
};

// Tells the compiler what the plan found in a usual call.
FUSENORM_DEVICE void make_usual(ModulatedBackward& problem, bool gated) {
  problem.centred = true;
  problem.sums_affine = false;
  problem.out_scale = problem.dx_scale = 1;
  problem.weight = problem.dscale = problem.dshift = problem.dgate = {};
  if (!gated) problem.gate = problem.dresidual = problem.gate_sum.total = {};
  assume(problem.scale.data != nullptr);
  assume(problem.dx.data != nullptr);
}

template <class Variant, unsigned kOptions>
FUSENORM_KERNEL(backward_threads)
void modulated_backward_kernel(FUSENORM_PARAMETER ModulatedBackward given,
                               FUSENORM_PARAMETER Geometry geometry) {
  constexpr unsigned kOption = kOptions & ~unsigned{modulation::gated};
  std::conditional_t<Variant::usual, ModulatedBackward, const ModulatedBackward&> problem = given;
  if constexpr (Variant::usual) make_usual(problem, kOption != kOptions);
  Team<Variant> team(geometry, problem.extent, Place{});
  Pass<Variant> pass(problem, team);
  pass.for_each_row([&](int64_t row, int64_t next_row) {
    if constexpr (kOption == modulation::alone) {
      pass.to_modulation_alone(row, next_row);
    } else if constexpr (kOption == modulation::with_norm) {
      pass.through_norm_and_add(row, next_row);
    } else {
      pass.through_add(row, next_row);
    }
  });
  pass.flush(kOption);
}

}  // namespace

void launch_planned(const ModulatedBackward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<modulation::backward_is_built>(plan, [&]<class Chosen>(Chosen) {
    launch(modulated_backward_kernel<typename Chosen::Variant, Chosen::options>, plan.shape(),
           device, problem, plan.geometry);
  });
}

}  // namespace fusenorm::cuda
