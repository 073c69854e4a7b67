// The Python tests hold the values against float64; these cover the geometries and layouts.
#include <algorithm>

#include "arena.hpp"
#include "core/formats.hpp"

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

ActivationInputs inputs_with_options(Arena& arena) {
  ActivationInputs in{.kind = arena.one_of({Activation::silu, Activation::silu, Activation::gelu,
                                            Activation::gelu_tanh}),
                      .up_offset = arena.one_of({1.0F, -0.5F}),
                      .interleaved = arena.chance(0.6)};
  const bool packed = in.interleaved || arena.chance(0.5);
  in.x = arena.rows("x", arena.dtype, packed ? 2 : 1);
  if (!packed) in.up = arena.rows("up", arena.dtype);
  if (arena.chance(0.5)) in.limit = 1.0F;
  if (in.kind == Activation::silu) in.alpha = arena.one_of({1.0F, 1.702F});
  return in;
}

// The rows from `first` on, of a view with one leading dimension.
View part_of(View view, int64_t first, int64_t rows) {
  view.data = static_cast<char*>(view.data) + first * view.strides[0] * size_of(view.dtype);
  view.shape[0] = rows;
  return view;
}

View in_matrices(const View& view, int64_t each) {
  return {view.data,
          view.dtype,
          3,
          {view.shape[0] / each, each, view.shape[1]},
          {each * view.strides[0], view.strides[0], view.strides[1]}};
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
    if (in.gated && arena.chance(0.5)) {
      gradients.row_scale = arena.numbers("row_scale", DType::float32);
      if (arena.chance(0.8)) gradients.drow_scale = arena.numbers("drow_scale", DType::float32);
    }
    if (in.bias.present()) gradients.dbias = arena.columns("dbias");
    activation_backward(in, gradients, arena.context(1));
  });
}

TEST_P(ActivationTest, TheRarerOptionsAgreeEverywhere) {
  expect_same_as_baseline(GetParam(), Match::rounded, 100, [](Arena& arena) {
    const ActivationInputs in = inputs_with_options(arena);
    activation_forward(in, {arena.rows("y", arena.dtype)}, arena.context());
    ActivationGradients gradients{.dy = arena.rows("dy", arena.some_dtype()),
                                  .dx = arena.rows("dx", arena.dtype, in.up.present() ? 1 : 2)};
    if (in.up.present()) gradients.dup = arena.rows("dup", arena.dtype);
    activation_backward(in, gradients, arena.context());
  });
}

TEST_P(ActivationTest, CountsDoWhatACallForEachExpertDoes) {
  for (const unsigned seed : GetParam().seeds(60)) {
    const auto run = [&](bool together) {
      Arena arena(GetParam(), seed);
      const int64_t experts = 3, each = std::clamp<int64_t>(arena.row_count, 2, 150);
      const int64_t width = arena.width;
      arena.reshape(experts, each + 2);
      const View counts =
          dense(arena.allocate("counts", DType::int32, experts), DType::int32, {experts});
      arena.reshape(experts * each, width);
      const View x = arena.rows("x", arena.dtype, 2), y = arena.rows("y", arena.dtype);
      Fp8Tensor fp8 = arena.fp8();
      const bool quantises = fp8.options.layout == ScaleLayout::row && !fp8.options.fixed_scale;
      ActivationInputs in{.up_offset = 1, .interleaved = arena.chance(0.5)};
      in.round_activation = arena.chance(0.5);
      if (together) {
        in.x = in_matrices(x, each);
        in.counts = counts;
        fp8.data = quantises ? in_matrices(fp8.data, each) : View{};
        activation_forward(in, {in_matrices(y, each), fp8}, arena.context());
        return arena.contents();
      }
      for (int64_t expert = 0; expert < experts; ++expert) {
        const int64_t used = std::min(static_cast<int64_t>(arena.values(counts)[expert]), each);
        const std::size_t bytes = fp8.scale_bytes / experts;
        const Fp8Tensor part{quantises ? part_of(fp8.data, expert * each, used) : View{},
                             static_cast<char*>(fp8.scales) + expert * bytes, bytes, fp8.options};
        in.x = part_of(x, expert * each, used);
        activation_forward(in, {part_of(y, expert * each, used), part}, arena.context());
      }
      return arena.contents();
    };
    const auto expected = run(false);
    for (const auto& [name, got] : run(true))
      ASSERT_TRUE(same_bits(got, expected.at(name))) << name << ", seed " << seed;
  }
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
    const ActivationInputs in =
        arena.chance(0.3) ? inputs_with_options(arena) : random_inputs(arena);
    const Output out{arena.rows("y", arena.dtype), arena.fp8()};
    activation_forward(in, fused ? out : Output{out.plain}, arena.context());
    return out;
  });
}

}  // namespace
}  // namespace fusenorm::testing
