// y = act(gate) * up, or act(x + bias).
//
// Blocks take independent segments of a row, unless one scale a row makes them a team.
#include "core/activations.hpp"
#include "cuda/sink.cuh"
#include "ops/activation/plan.hpp"

namespace fusenorm::cuda {
namespace {

template <class Variant, bool kGated, bool kQuantized>
FUSENORM_KERNEL(Variant::most_threads)
void activation_forward_kernel(FUSENORM_PARAMETER ActivationForward problem,
                               FUSENORM_PARAMETER Geometry geometry) {
  using Floats = Values<Variant::vectors>;
  using Functions = Activations<Math>;
  Team<Variant> team(geometry, problem.extent, Place{}, problem.gate,
                     kGated ? problem.up : Stream{});

  const auto result = load_row(team, team.first_row(), [&](const Tile& tile) {
    const TileAccess<Variant> access{problem.extent, tile};
    const auto activate = [&](Floats& values) {
      Functions::visit(problem.kind, [&](auto function) {
        values.update([&](float value) { return function(value).value; });
      });
    };
    if constexpr (kGated) {
      const auto pending_gate = access.start_load(problem.gate);
      const auto pending_up = access.start_load(problem.up);
      Floats values = pending_gate.unpack();
      if (problem.limited) values.update([&](float g) { return Math::at_most(g, problem.limit); });
      activate(values);
      if (problem.limited) {
        values.update([&](float a, float u) { return a * Functions::clamp(u, problem.limit); },
                      pending_up.unpack());
      } else {
        values.multiply(pending_up.unpack());
      }
      return values;
    } else {
      Floats values = access.load(problem.gate);
      if (problem.bias) access.weigh(values, problem.bias, Plus{});
      activate(values);
      return values;
    }
  });
  write_row<kQuantized>(problem.sink, team, result);
}

}  // namespace

void launch_planned(const ActivationForward& problem, const Plan& plan, const DeviceScope& device) {
  if (problem.has_options) return launch_with_options(problem, plan, device);
  with_choice<activation::forward_is_built, having<activation::with_fp8>>(
      plan, [&]<class Chosen>(Chosen) {
        using Variant = typename Chosen::Variant;
        launch(activation_forward_kernel<Variant, Chosen::has(activation::gated),
                                         Chosen::has(activation::with_fp8)>,
               plan.shape(), device, problem, plan.geometry);
      });
}

}  // namespace fusenorm::cuda
