// The Python tests hold the values against float64; these cover the geometries and layouts.
#include "arena.hpp"

namespace fusenorm::testing {
namespace {

ActivationInputs random_inputs(Arena& arena) {
  ActivationInputs in{
      .kind = arena.one_of({Activation::silu, Activation::gelu, Activation::gelu_tanh,
                            Activation::relu, Activation::relu_squared}),
      .gated = arena.chance(0.7)};
  const bool packed = in.gated && arena.chance(0.5);
  in.x = arena.rows("x", arena.dtype, packed ? 2 : 1);
  if (in.gated && !packed) in.up = arena.rows("up", arena.dtype);
  if (in.gated && arena.chance(0.3)) in.limit = 1.0F;
  if (!in.gated && arena.chance(0.8)) in.bias = arena.columns("bias");
  return in;
}

class ActivationTest : public OnTarget {};
FUSENORM_ON_EVERY_TARGET(ActivationTest);

TEST_P(ActivationTest, BothDirectionsAgreeEverywhere) {
  expect_same_as_baseline(GetParam(), Match::rounded, 150, [](Arena& arena) {
    const ActivationInputs in = random_inputs(arena);
    activation_forward(in, {arena.rows("y", arena.dtype)}, arena.context());
    const bool packed = in.gated && !in.up.present();
    ActivationGradients gradients{.dy = arena.rows("dy", arena.some_dtype()),
                                  .dx = arena.rows("dx", arena.dtype, packed ? 2 : 1)};
    if (in.up.present()) gradients.dup = arena.rows("dup", arena.dtype);
    if (in.gated && arena.chance(0.3)) gradients.y = arena.rows("again", arena.dtype);
    if (in.bias.present()) gradients.dbias = arena.columns("dbias");
    activation_backward(in, gradients, arena.context(1));
  });
}

TEST_P(ActivationTest, BackwardCanWriteTheForwardResultAgain) {
  for (const unsigned seed : GetParam().seeds(100)) {
    Arena arena(GetParam(), seed);
    const ActivationInputs in = random_inputs(arena);
    if (!in.gated) continue;
    const View y = arena.rows("y", arena.dtype);
    const ActivationGradients gradients{.dy = arena.rows("dy", arena.some_dtype()),
                                        .y = arena.rows("again", arena.dtype)};
    activation_forward(in, {y}, arena.context());
    activation_backward(in, gradients, arena.context());
    ASSERT_TRUE(same_bits(arena.values(gradients.y), arena.values(y))) << "seed " << seed;
  }
}

TEST_P(ActivationTest, FusingTheCastChangesNoBit) {
  expect_fusion_changes_nothing(GetParam(), 160, [](Arena& arena, bool fused) {
    const ActivationInputs in = random_inputs(arena);
    const Output out{arena.rows("y", arena.dtype), arena.fp8()};
    activation_forward(in, fused ? out : Output{out.plain}, arena.context());
    return out;
  });
}

}  // namespace
}  // namespace fusenorm::testing
