// The Python tests hold the values against float64; these cover the geometries and layouts.
#include <algorithm>

#include "arena.hpp"

namespace fusenorm::testing {
namespace {

struct Routed {
  Routing routing;
  View ids;
  int64_t tokens, choices, experts;
};

View matrix(Arena& arena, const std::string& name, DType dtype, int64_t rows, int64_t columns) {
  return dense(arena.allocate(name, dtype, rows * columns), dtype, {rows, columns});
}

// One token for each of the arena's rows. Some ids name no expert.
Routed random_routing(Arena& arena, int64_t choices, int64_t experts) {
  const int64_t tokens = arena.row_count, width = arena.width;
  arena.reshape(tokens, experts + arena.one_of({0, 1, 3}));
  const DType dtype = arena.one_of({DType::int64, DType::int32});
  const View ids = matrix(arena, "ids", dtype, tokens, choices);
  const View rows = matrix(arena, "rows", DType::int32, tokens, choices);
  const View offsets =
      dense(arena.allocate("offsets", DType::int32, experts), DType::int32, {experts});
  moe_route(ids, rows, offsets, arena.context());
  arena.reshape(tokens, width);
  return {{rows, offsets}, ids, tokens, choices, experts};
}

Routed random_routing(Arena& arena) {
  const int64_t choices = arena.width > 9000 ? 2 : arena.one_of({1, 2, 3, 8, 9});
  arena.reshape(std::max<int64_t>(arena.row_count / choices, 1), arena.width);
  return random_routing(arena, choices, arena.one_of({1, 4, 13}));
}

View weights_of(Arena& arena, const std::string& name, const Routed& routed) {
  const DType dtype = arena.one_of({DType::float32, DType::float16, DType::bfloat16});
  return matrix(arena, name, dtype, routed.tokens, routed.choices);
}

void to_permuted_rows(Arena& arena, const Routed& routed) {
  arena.reshape(routed.tokens * routed.choices, arena.width);
}

class MoeTest : public OnTarget {};
FUSENORM_ON_EVERY_TARGET(MoeTest);

TEST_P(MoeTest, RoutingIsAStableSort) {
  for (const unsigned seed : GetParam().seeds(30)) {
    Arena arena(GetParam(), seed);
    arena.reshape(arena.one_of({1, 31, 64, 129, 700, 1500}), 1);
    const Routed routed = random_routing(arena, arena.one_of({1, 3}), arena.one_of({1, 2, 7}));
    const std::vector<float> ids = arena.values(routed.ids);
    std::vector<float> rows(ids.size(), static_cast<float>(~0U)), ends;
    float next = 0;
    for (int64_t expert = 0; expert < routed.experts; ++expert) {
      for (std::size_t slot = 0; slot < ids.size(); ++slot) {
        if (ids[slot] == static_cast<float>(expert)) rows[slot] = next++;
      }
      ends.push_back(next);
    }
    ASSERT_TRUE(same_bits(arena.values(routed.routing.rows), rows)) << "seed " << seed;
    ASSERT_TRUE(same_bits(arena.values(routed.routing.offsets), ends)) << "seed " << seed;
  }
}

TEST_P(MoeTest, BothDirectionsGiveTheSameBitsEverywhere) {
  expect_same_as_baseline(GetParam(), Match::exact, 120, [](Arena& arena) {
    const Routed routed = random_routing(arena);
    const View x = arena.rows("x", arena.dtype), out = arena.rows("out", arena.some_dtype());
    to_permuted_rows(arena, routed);
    moe_permute(x, routed.routing, {arena.rows("permuted", arena.some_dtype())}, arena.context());

    CombineInputs in{arena.rows("y", arena.some_dtype()), routed.routing};
    CombineGradients gradients{.dout = x};
    if (arena.chance(0.8)) in.weights = weights_of(arena, "weights", routed);
    if (arena.chance(0.6)) gradients.dweights = weights_of(arena, "dweights", routed);
    if (arena.chance(0.8)) gradients.dy = arena.rows("dy", arena.some_dtype());
    moe_combine_forward(in, out, arena.context());
    moe_combine_backward(in, gradients, arena.context());
  });
}

TEST_P(MoeTest, BiasesGiveTheSameBitsEverywhere) {
  expect_same_as_baseline(GetParam(), Match::exact, 50, [](Arena& arena) {
    const Routed routed = random_routing(arena);
    arena.reshape(routed.experts, arena.width);
    const View bias = arena.chance(0.7) ? arena.rows("bias", arena.some_dtype()) : View{};
    to_permuted_rows(arena, routed);
    moe_add_bias(arena.rows("y", arena.dtype), bias, routed.routing.offsets, arena.context());
  });
}

TEST_P(MoeTest, FusingTheCastChangesNoBit) {
  expect_fusion_changes_nothing(GetParam(), 100, [](Arena& arena, bool fused) {
    const Routed routed = random_routing(arena);
    const View x = arena.rows("x", arena.dtype);
    to_permuted_rows(arena, routed);
    const Output out{arena.rows("y", arena.dtype), arena.fp8()};
    moe_permute(x, routed.routing, fused ? out : Output{out.plain}, arena.context());
    return out;
  });
}

}  // namespace
}  // namespace fusenorm::testing
