// y = act(gate) * up, or act(x + bias), or for `quantize` x itself.
//
// Blocks take independent segments of a row, unless one scale a row makes them a team.
#include "core/activations.hpp"
#include "cuda/kernels.hpp"
#include "cuda/sink.cuh"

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

template <class Variant>
FUSENORM_KERNEL(Variant::most_threads)
void quantize_kernel(FUSENORM_PARAMETER ActivationForward problem,
                     FUSENORM_PARAMETER Geometry geometry) {
  Team<Variant> team(geometry, problem.extent, Place{}, problem.gate);
  const auto x = load_row(team, team.first_row(), [&](const Tile& tile) {
    return TileAccess<Variant>{problem.extent, tile}.load(problem.gate);
  });
  quantize_row(problem.sink, team, x);
}

}  // namespace

void launch_planned(const ActivationForward& problem, const Plan& plan, const DeviceScope& device) {
  const DType dtype = problem.gate.dtype;
  if (!problem.activated) {
    constexpr Family family{.uniform = true, .streams = 1, .streamed = true};
    return with_variant<family>(plan, dtype, [&]<class Variant>(Variant) {
      launch(quantize_kernel<Variant>, plan.shape(), device, problem, plan.geometry);
    });
  }
  with_variant<Family{.uniform = true, .streamed = true}>(plan, dtype, [&]<class Variant>(Variant) {
    with_flag(static_cast<bool>(problem.up), [&]<class Gated>(Gated) {
      with_flag(static_cast<bool>(problem.sink.fp8), [&]<class Quantized>(Quantized) {
        // Only a scale for the whole row makes an activation stream.
        constexpr bool quantized = Quantized::value || Variant::streamed;
        launch(activation_forward_kernel<Variant, Gated::value, quantized>, plan.shape(), device,
               problem, plan.geometry);
      });
    });
  });
}

}  // namespace fusenorm::cuda
