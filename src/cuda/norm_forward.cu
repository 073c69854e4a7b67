// y = ((v - mean) * r * (weight + offset) + bias) * out_scale, where v = x + x2 + residual and
// r = 1 / sqrt(mean((v - mean)^2) + eps). docs/numerics.md has the rounding points.
//
// One team a row. Each thread holds its vectors of the row in registers from load to store.
#include "cuda/kernels.hpp"
#include "cuda/norm.cuh"
#include "cuda/sink.cuh"
#include "cuda/terms.cuh"

namespace fusenorm::cuda {
namespace {

template <class Variant, bool kResidual, bool kQuantized>
FUSENORM_KERNEL(Variant::most_threads)
void norm_forward_kernel(FUSENORM_PARAMETER NormForward problem,
                         FUSENORM_PARAMETER Geometry geometry) {
  using Floats = Values<Variant::vectors>;
  Team<Variant> team(geometry, problem.extent);
  const int64_t row = team.first_row();

  // With one vector a thread, latency is all: the weight is loaded alongside x.
  constexpr bool weight_first = Variant::vectors == 1;
  [[maybe_unused]] Floats early_weight{};
  const auto combined = load_row(team, row, [&](const Tile& tile) {
    const TileAccess<Variant> access{problem.extent, tile};
    const Floats sum = combine<Variant, kResidual>(problem.terms, access, [&] {
      if (weight_first && problem.weight) {
        access.with_weight(problem.weight, [&](const Floats& weight) { early_weight = weight; });
      }
    });
    if ((kResidual || !Variant::uniform) && problem.new_residual && tile.last_pass) {
      access.store(problem.new_residual, sum);
    }
    return sum;
  });

  const auto saves = [&] { return problem.statistics != nullptr && team.leads() && team.has(row); };
  // Four vectors, FP8 and a mean do not fit the registers together, and are never planned.
  const bool centres = problem.centred && !(kQuantized && Variant::vectors == 4);
  float mean = 0;
  if (centres) {
    mean = combined.template reduce<Sum>([](const Floats& v) { return v; }) / problem.divisor;
    if (saves()) problem.saved(row)[1] = mean;
  }
  const auto centred = combined.then([&](const Tile&, Floats& values) {
    if (centres) values.update([&](float value) { return value - mean; });
  });
  const float r = inverse_root(centred, problem, problem.eps);
  if (saves()) problem.saved(row)[0] = r;

  const auto result = centred.then([&](const Tile& tile, Floats& values) {
    const TileAccess<Variant> access{problem.extent, tile};
    values.scale(r);
    if (problem.round_before_weight) round_to<Variant>(problem.terms.x.dtype, values);
    if (kQuantized && !weight_first && problem.weight && problem.weight_offset == 0) {
      // With FP8 output, instructions run out before bandwidth does: this saves one an element.
      access.with_weight(problem.weight, [&](const Floats& weight) { values.multiply(weight); });
    } else if constexpr (weight_first) {
      if (problem.weight) apply_weight(problem, early_weight, values);
    } else {
      load_and_apply_weight(problem, access, values);
    }
    if (problem.bias) access.with_weight(problem.bias, [&](const Floats& b) { values.add(b); });
    if (problem.out_scale != 1) values.scale(problem.out_scale);
  });
  write_row<kQuantized>(problem.sink, team, result);
}

}  // namespace

void launch_planned(const NormForward& problem, const Plan& plan, const DeviceScope& device) {
  constexpr Family family{.uniform = true, .tuned = true, .streamed = true};
  with_variant<family>(plan, problem.terms.x.dtype, [&]<class Variant>(Variant) {
    with_flag(static_cast<bool>(problem.terms.residual), [&]<class Residual>(Residual) {
      with_flag(static_cast<bool>(problem.sink.fp8), [&]<class Quantized>(Quantized) {
        launch(norm_forward_kernel < Variant, Residual::value && Variant::uniform,
               Quantized::value >, plan.shape(), device, problem, plan.geometry);
      });
    });
  });
}

}  // namespace fusenorm::cuda
