// The Python tests hold the values against float64; these cover the geometries and layouts.
#include "arena.hpp"

namespace fusenorm::testing {
namespace {

NormInputs random_inputs(Arena& arena) {
  NormInputs in{.kind = arena.one_of({Norm::rms, Norm::layer}),
                .x = arena.rows("x", arena.dtype),
                .out_scale = arena.one_of({1.0F, 1.0F, 0.5F}),
                .round_before_weight = arena.chance(0.2),
                .round_sum = arena.chance(0.8)};
  if (arena.chance(0.6)) {
    in.residual = arena.rows("residual", arena.chance(0.2) ? DType::float32 : arena.dtype);
    if (arena.chance(0.8)) in.gate = arena.broadcast("gate", in.x);
  }
  if (arena.chance(0.1)) {
    in.x2 = arena.rows("x2", arena.dtype);
  } else if (arena.chance(0.1)) {
    in.x_scale = 1.5F;
  }
  if (arena.chance(0.4)) in.weight = arena.columns("weight");
  if (arena.chance(0.3)) in.bias = arena.columns("bias");
  if (!in.gate.present() || arena.chance(0.8)) in.scale = arena.broadcast("scale", in.x);
  if (arena.chance(0.8)) in.shift = arena.broadcast("shift", in.x);
  return in;
}

NormOutputs run_forward(Arena& arena, const NormInputs& in, bool normalises) {
  NormOutputs out;
  if (in.residual.present()) out.new_residual = arena.rows("new_residual", in.residual.dtype);
  if (normalises) {
    out.y.plain = arena.rows("y", arena.some_dtype());
    out.statistics = arena.statistics(in.kind == Norm::layer ? 2 : 1);
  }
  norm_forward(in, out, arena.context());
  return out;
}

class ModulationTest : public OnTarget {};
FUSENORM_ON_EVERY_TARGET(ModulationTest);

TEST_P(ModulationTest, ForwardGivesTheSameBitsEverywhere) {
  expect_same_as_baseline(GetParam(), Match::exact, 150, [](Arena& arena) {
    const NormInputs in = random_inputs(arena);
    run_forward(arena, in, !in.residual.present() || arena.chance(0.7));
  });
}

TEST_P(ModulationTest, BackwardAgreesEverywhere) {
  expect_same_as_baseline(GetParam(), Match::rounded, 150, [](Arena& arena) {
    const NormInputs in = random_inputs(arena);
    const bool normalises = !in.residual.present() || arena.chance(0.7);
    const NormOutputs out = run_forward(arena, in, normalises);
    NormGradients gradients{.statistics = out.statistics, .dx = arena.rows("dx", arena.dtype)};
    ConstView samples = in.x;
    for (int axis = arena.one_of({0, 1, 1, 2}); axis + 1 < samples.rank; ++axis)
      samples.shape[axis] = 1;
    const auto of_modulation = [&](const char* name) {
      if (arena.chance(0.2)) return View{};
      return arena.chance(0.8) ? arena.dense_floats(name, samples, arena.width)
                               : arena.rows(name, arena.some_dtype());
    };
    if (in.residual.present()) {
      gradients.dnew_residual = arena.rows("dnew_residual", in.residual.dtype);
      gradients.dresidual = arena.rows("dresidual", in.residual.dtype);
      gradients.dgate = of_modulation("dgate");
      if (in.round_sum && arena.chance(0.8)) gradients.new_residual = out.new_residual;
    }
    if (normalises) {
      gradients.dy = arena.rows("dy", arena.some_dtype());
      gradients.dscale = of_modulation("dscale");
      gradients.dshift = of_modulation("dshift");
      if (in.weight.present()) gradients.dweight = arena.columns("dweight");
      if (in.bias.present()) gradients.dbias = arena.columns("dbias");
    }
    const std::size_t bytes = norm_workspace_bytes(arena.context().device, in, gradients);
    norm_backward(in, gradients, arena.context_with(bytes));
  });
}

TEST_P(ModulationTest, FusingTheCastChangesNoBit) {
  expect_fusion_changes_nothing(GetParam(), 80, [](Arena& arena, bool fused) {
    const NormInputs in = random_inputs(arena);
    const Output out{arena.rows("y", arena.dtype), arena.fp8()};
    norm_forward(in, {fused ? out : Output{out.plain}}, arena.context());
    return out;
  });
}

}  // namespace
}  // namespace fusenorm::testing
