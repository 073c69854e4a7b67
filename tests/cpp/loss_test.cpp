// The Python tests hold the values against float64; these cover the geometries and layouts.
#include <cmath>

#include "arena.hpp"

namespace fusenorm::testing {
namespace {

LossInputs random_inputs(Arena& arena) {
  LossInputs in{.logits = arena.rows("logits", arena.dtype),
                .labels = arena.labels(-100),
                .logit_scale = arena.one_of({1.0F, 3.0F}),
                .temperature = arena.one_of({1.0F, 0.7F}),
                .label_smoothing = arena.one_of({0.0F, 0.1F}),
                .z_loss = arena.one_of({0.0F, 0.01F})};
  if (arena.chance(0.3)) in.softcap = 4.0F;
  return in;
}

// To rows whose gradient takes several blocks, the last of which may be nearly empty.
void sometimes_widen(Arena& arena) {
  if (arena.chance(0.15)) arena.reshape(4, arena.one_of({16385, 32000, 50257}));
}

View scalar(Arena& arena, const std::string& name) {
  return dense(arena.allocate(name, DType::float32, 1), DType::float32, {1});
}

class LossTest : public OnTarget {};
FUSENORM_ON_EVERY_TARGET(LossTest);

TEST_P(LossTest, BothDirectionsAgreeEverywhere) {
  expect_same_as_baseline(GetParam(), Match::rounded, 150, [](Arena& arena) {
    sometimes_widen(arena);
    const LossInputs in = random_inputs(arena);
    const auto numbers = [&](const char* name) { return arena.numbers(name, DType::float32); };
    LossOutputs out{.loss = numbers("loss"),
                    .statistics = arena.statistics(3),
                    .sum = scalar(arena, "sum"),
                    .count = scalar(arena, "count")};
    LossGradients gradients{.statistics = out.statistics,
                            .dloss = numbers("dloss"),
                            .dlogits = arena.rows("dlogits", arena.some_dtype())};
    if (arena.chance(0.5)) {
      gradients.divisor = out.count;
    } else {
      out.log_prob = numbers("log_prob");
      out.entropy = numbers("entropy");
      out.logsumexp = numbers("logsumexp");
      out.max_logit = numbers("max_logit");
      if (!in.softcap) out.argmax = arena.numbers("argmax", DType::int64);
      gradients.dlog_prob = numbers("dlog_prob");
      gradients.dentropy = numbers("dentropy");
      gradients.dlogsumexp = numbers("dlogsumexp");
      gradients.dmean_logit = numbers("dmean_logit");
    }
    loss_forward(in, out, arena.context());
    loss_backward(in, gradients, arena.context());
  });
}

// The baseline takes the two passes.
TEST_P(LossTest, OnePassAgreesWithTwo) {
  expect_same_as_baseline(GetParam(), Match::rounded, 80, [](Arena& arena) {
    const bool usual = arena.chance(0.8);
    if (usual) arena.dtype = DType::bfloat16;
    if (usual && arena.chance(0.3)) arena.reshape(3, arena.one_of({32000, 50304, 151936, 262144}));
    LossInputs in = random_inputs(arena);
    if (usual) {
      in.softcap.reset();
      in.label_smoothing = 0;
    }
    const View logits = arena.rows("place", arena.dtype),
               loss = arena.numbers("loss", DType::float32);
    in.logits = logits;
    const bool ignores = arena.chance(0.5);
    if (!ignores) in.labels = arena.labels(0);
    const View statistics = arena.statistics(3), dloss = arena.numbers("dloss", DType::float32);
    const View divisor = arena.chance(0.5) ? scalar(arena, "divisor") : View{};
    const View apart = arena.rows("dlogits", arena.dtype);
    loss_and_gradient(in, dloss, divisor, loss, statistics, apart, arena.context());
    loss_and_gradient(in, dloss, divisor, loss, statistics, logits, arena.context());
    if (ignores) arena.statistics(3);  // an ignored token's `top` would swamp the comparison
  });
}

TEST_P(LossTest, TheGradientMayTakeTheLogitsPlace) {
  for (const unsigned seed : GetParam().seeds(60)) {
    Arena arena(GetParam(), seed);
    sometimes_widen(arena);
    LossInputs in = random_inputs(arena);
    const View logits = arena.rows("place", arena.dtype), statistics = arena.statistics(3);
    const View apart = arena.rows("dlogits", arena.dtype);
    in.logits = logits;
    loss_forward(in, {.statistics = statistics}, arena.context());
    const View dloss = arena.numbers("dloss", DType::float32);
    for (const View& dlogits : {apart, logits})
      loss_backward(in, {.statistics = statistics, .dloss = dloss, .dlogits = dlogits},
                    arena.context());
    ASSERT_TRUE(same_bits(arena.values(logits), arena.values(apart))) << "seed " << seed;
  }
}

TEST_P(LossTest, ALabelOutOfRangeIsRefusedOrGivesNaN) {
  Arena arena(GetParam(), 0);
  arena.reshape(40, 72);
  LossInputs in{.logits = arena.rows("logits", arena.dtype), .labels = arena.labels(72)};
  const LossOutputs out{.loss = arena.numbers("loss", DType::float32),
                        .mean = scalar(arena, "mean")};
  const auto before = arena.contents();
  if (GetParam().device == Device::cpu) {
    EXPECT_THROW(loss_forward(in, out, arena.context()), std::invalid_argument);
    EXPECT_EQ(arena.contents(), before);
  } else {
    loss_forward(in, out, arena.context());
    EXPECT_TRUE(std::isnan(arena.values(out.mean)[0]));
  }
  in.ignore_index = 72;
  loss_forward(in, out, arena.context());
  EXPECT_GT(arena.values(out.mean)[0], 0);
}

}  // namespace
}  // namespace fusenorm::testing
