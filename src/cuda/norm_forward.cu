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
  // Where the registers have room, the weight is loaded alongside x.
  constexpr bool weight_first = Variant::usual && Variant::vectors < 4;
  constexpr bool latency_bound = Variant::uniform && Variant::vectors < 4;
  Team<Variant> team(geometry, problem.extent, Place{}, problem.terms.x,
                     kResidual ? problem.terms.residual : Stream{},
                     latency_bound ? problem.weight : Stream{},
                     latency_bound && !Variant::usual ? problem.bias : Stream{});
  const int64_t row = team.first_row();

  [[maybe_unused]] std::conditional_t<
      weight_first, Packed<typename Variant::Type, Variant::vectors>, int> early_weight;
  const auto combined = load_row(team, row, [&](const Tile& tile) {
    const TileAccess<Variant> access{problem.extent, tile};
    const Floats sum = combine<Variant, kResidual>(problem.terms, access, [&] {
      if constexpr (weight_first) early_weight = access.start_weight(problem.weight);
    });
    if ((kResidual || !Variant::uniform) && problem.new_residual && tile.last_pass) {
      access.store(problem.new_residual, sum);
    }
    return sum;
  });

  const auto saves = [&] { return problem.statistics != nullptr && team.leads() && team.has(row); };
  // Four vectors, FP8 and a mean do not fit the registers together, and are never planned.
  const bool centres = Variant::rarely(problem.centred) && !(kQuantized && Variant::vectors == 4);
  float mean = 0;
  if (centres) {
    mean = combined.template reduce<Sum>([](const Floats& v) { return v; }) / problem.divisor;
    if (saves()) problem.saved(row)[1] = mean;
  }
  const auto centred = combined.then([&](const Tile&, Floats& values) {
    if (centres) values.update([&](float value) { return value - mean; });
  });
  const float r = inverse_root(centred, problem, problem.eps);
  constexpr bool saves_last = Variant::usual && !kQuantized;  // off the critical path
  if (!saves_last && saves()) problem.saved(row)[0] = r;

  const auto result = centred.then([&](const Tile& tile, Floats& values) {
    const TileAccess<Variant> access{problem.extent, tile};
    values.scale(r);
    if (problem.round_before_weight) round_to<Variant>(problem.terms.x.dtype, values);
    if constexpr (weight_first) {
      values.update(TimesWeight{problem.weight_offset}, early_weight.unpack());
    } else if (kQuantized && !Variant::rarely(!problem.weight || problem.weight_offset != 0)) {
      // With FP8 output, instructions run out before bandwidth does: this saves one an element.
      access.weigh(values, problem.weight, Times{});
    } else if (!Variant::rarely(!problem.weight)) {
      access.weigh(values, problem.weight, TimesWeight{problem.weight_offset});
    }
    if (Variant::rarely(static_cast<bool>(problem.bias)))
      access.weigh(values, problem.bias, Plus{});
    if (Variant::rarely(problem.out_scale != 1)) values.scale(problem.out_scale);
  });
  write_row<kQuantized>(problem.sink, team, result);
  if (saves_last && saves()) problem.statistics[row] = r;
}

}  // namespace

void launch_planned(const NormForward& problem, const Plan& plan, const DeviceScope& device) {
  constexpr Family family{.uniform = true, .usual = true, .four_vectors = true, .streamed = true};
  with_variant<family>(plan, problem.terms.x.dtype, [&]<class Variant>(Variant) {
    with_flag(static_cast<bool>(problem.terms.residual), [&]<class Residual>(Residual) {
      with_flag(static_cast<bool>(problem.sink.fp8), [&]<class Quantized>(Quantized) {
        constexpr bool residual = Residual::value && Variant::uniform;
        constexpr bool quantized =
            Quantized::value && !(Variant::usual && Variant::ragged);  // never planned
        launch(norm_forward_kernel<Variant, residual, quantized>, plan.shape(), device, problem,
               plan.geometry);
      });
    });
  });
}

}  // namespace fusenorm::cuda
