// With n = (v - mean) * r, d = dy * out_scale and g = d * (weight + offset):
//
//   dv = (g - n * mean(g * n) - mean(g)) * r + dnew_residual     (mean(g) for LayerNorm only)
//   dweight = sum over rows of d * n                             dbias = sum over rows of d
//
// A fixed number of teams each walk every so-many-th row, so that a thread keeps the same columns
// and can hold their sums in registers. Few threads fit beside those registers, too few to cover
// DRAM's latency with loads, so each team prefetches its next row into L2.
#include "cuda/accumulator.cuh"
#include "cuda/norm.cuh"
#include "ops/norm/plan.hpp"
#include "ops/norm/terms.cuh"

namespace fusenorm::cuda {
namespace {

template <class Variant>
FUSENORM_KERNEL(Variant::vectors == 3 ? backward_threads / 2 : backward_threads)
void norm_backward_kernel(FUSENORM_PARAMETER NormBackward problem,
                          FUSENORM_PARAMETER Geometry geometry) {
  using Floats = Values<Variant::vectors>;
  using State = Factors<Variant::vectors>;
  const Extent& extent = problem.extent;
  const bool centred = Variant::centres(problem);
  const auto saved = [&](int64_t row) { return problem.statistics + (centred ? 2 * row : row); };
  Team<Variant> team(geometry, extent, Walk{}, problem.terms.x, problem.dy);
  Accumulator<Variant> dweight(problem.sums.weight, problem.sums.pitch, team);
  Accumulator<Variant> dbias(problem.sums.bias, problem.sums.pitch, team);

  // Without the rarer options, the registers have room for the weight.
  [[maybe_unused]] Floats weight;
  if constexpr (Variant::usual) {
    using Untyped = cuda::Variant<void, Variant::vectors, Form::any, Variant::ragged>;
    weight = TileAccess<Untyped>{extent, team.columns()}.load(problem.weight);
    weight.update([&](float value) { return value + problem.weight_offset; });
  }

  team.for_each_row([&](int64_t row, int64_t next_row) {
    const bool real = team.has(row);
    const float r = real ? saved(row)[0] : 0.0F;
    const float mean = real && centred ? saved(row)[1] : 0.0F;

    const auto factors = load_row(team, row, [&](const Tile& tile) {
      const TileAccess<Variant> access{extent, tile};
      State state;
      state.n = combine<Variant, false>(problem.terms, access, [&] {
        const auto dy = access.load_when_unpacked(problem.dy);
        // Needed only after the reduction. Fetching it a row ahead instead is 6% slower.
        access.prefetch(problem.dnew_residual);
        if (!Variant::streamed && team.has(next_row)) {
          team.prefetch(next_row, problem.terms.x, problem.dy);
          if (!Variant::uniform) team.prefetch(next_row, problem.terms.residual);
          prefetch_to_l2(saved(next_row));
        }
        state.g = dy.unpack();
      });
      if (centred) state.n.update([&](float value) { return value - mean; });
      state.n.scale(r);
      if (Variant::rarely(problem.out_scale != 1)) state.g.scale(problem.out_scale);
      dweight.add(tile, state.g, state.n);
      if constexpr (Variant::form != Form::rms) dbias.add(tile, state.g);
      if constexpr (Variant::usual) {
        state.g.multiply(weight);
      } else {
        apply_weight(problem, access, state.g);
      }
      return state;
    });

    through_norm(factors, problem, centred, r).finish([&](const Tile& tile, State& state) {
      const TileAccess<Variant> access{extent, tile};
      Floats& dv = state.g;
      if (problem.dnew_residual) dv.add(access.template load<Reuse::once>(problem.dnew_residual));
      if (Variant::rarely(static_cast<bool>(problem.dresidual)))
        access.store(problem.dresidual, dv);
      if (Variant::rarely(problem.dx_scale != 1)) dv.scale(problem.dx_scale);
      if (!Variant::rarely(!problem.dx)) access.store(problem.dx, dv);
    });
  });
  dweight.flush();
  if constexpr (Variant::form != Form::rms) dbias.flush();
}

}  // namespace

void launch_planned(const NormBackward& problem, const Plan& plan, const DeviceScope& device) {
  with_choice<norm::backward_is_built>(plan, [&]<class Chosen>(Chosen) {
    using Variant = typename Chosen::Variant;
    launch(norm_backward_kernel<Variant>, plan.shape(), device, problem, plan.geometry);
  });
}

}  // namespace fusenorm::cuda
