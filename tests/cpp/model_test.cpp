// qk_norm_rope and gated_rms_norm. The Python tests hold the CPU's results against the references.
#include <algorithm>
#include <cmath>

#include "arena.hpp"
#include "core/formats.hpp"

namespace fusenorm::testing {
namespace {

// The arena's last leading dimension becomes q's heads, and k has only the first few of them.
ConstView fewer_heads(ConstView view, int64_t heads) {
  view.shape[view.rank - 2] = heads;
  return view;
}

View writable(const ConstView& view) {
  return {const_cast<void*>(view.data), view.dtype, view.rank, view.shape, view.strides};
}

// The view with one index of its first dimension.
View row_of(const ConstView& view, int64_t index) {
  View row = writable(view);
  row.data = static_cast<char*>(row.data) + index * view.strides[0] * size_of(view.dtype);
  row.shape[0] = 1;
  return row;
}

struct RopeCall {
  RopeInputs in;
  RopeOutputs out;
  int64_t k_heads;

  View like_k(Arena& arena, const std::string& name) const {
    View view = arena.rows(name, arena.dtype);
    view.shape[view.rank - 2] = k_heads;
    return view;
  }
};

DType table_dtype(Arena& arena) { return arena.chance(0.3) ? DType::float32 : arena.some_dtype(); }

ConstView table(Arena& arena, const std::string& name, int64_t width, DType dtype) {
  ConstView view = arena.rows(name, dtype);
  --view.rank;
  view.shape[view.rank - 1] = width;
  view.strides[view.rank - 1] = view.strides[view.rank];
  if (view.rank > 1 && arena.chance(0.3)) view.strides[0] = 0;
  if (view.rank > 1 && arena.chance(0.2)) view.shape[0] = 1;
  return view;
}

// One for `each` of x's heads, or one for all.
View head_weight(Arena& arena, const std::string& name, const ConstView& x, bool each) {
  if (!each) return arena.columns(name);
  const int64_t heads = x.shape[x.rank - 2];
  const DType dtype = arena.some_dtype();
  return dense(arena.allocate(name, dtype, heads * arena.width), dtype, {heads, arena.width});
}

RopeCall random_rope(Arena& arena) {
  const bool usual = arena.chance(0.35);
  if (arena.chance(0.4)) arena.width = arena.one_of({64, 128, 256});
  if (usual) {
    arena.width = arena.one_of({64, 128});
    arena.dtype = arena.one_of({DType::bfloat16, DType::float16});
  }
  RopeCall call{.in = {.q = arena.rows("q", arena.dtype)}};
  RopeInputs& in = call.in;
  call.k_heads = (in.q.shape[in.q.rank - 2] + 2) / 3;
  in.k = fewer_heads(arena.rows("k", arena.dtype), call.k_heads);
  const int64_t multiple = arena.one_of({2, 8, 16});
  const int64_t rotary =
      usual ? arena.width : arena.width / arena.one_of({1, 1, 2, 3}) / multiple * multiple;
  in.cos = table(arena, "cos", rotary, table_dtype(arena));
  in.sin = table(arena, "sin", rotary, usual ? in.cos.dtype : table_dtype(arena));
  in.normalise = arena.chance(0.75);
  if (in.normalise && arena.chance(0.8))
    in.q_weight = head_weight(arena, "q_weight", in.q, !usual && arena.chance(0.3));
  if (in.normalise && arena.chance(0.8))
    in.k_weight = head_weight(arena, "k_weight", in.k, !usual && arena.chance(0.3));
  in.weight_offset = arena.one_of({0.0F, 1.0F});
  in.round_before_weight = arena.chance(0.5);
  in.interleaved = arena.chance(0.3);
  call.out = {.q = arena.rows("q_out", arena.dtype), .k = call.like_k(arena, "k_out")};
  if (in.normalise) {
    call.out.q_statistics = arena.dense_floats("q_statistics", in.q, 1);
    call.out.k_statistics = arena.dense_floats("k_statistics", in.k, 1);
  }
  rope_forward(in, call.out, arena.context());
  return call;
}

GatedNormInputs random_gated(Arena& arena, int64_t multiple) {
  const auto slices = arena.one_of<int64_t>({1, 1, 2, 5});
  if (slices > 1) arena.width = ((arena.width / slices - 1) / multiple + 1) * multiple;
  const int64_t group = slices > 1 ? arena.width : 0;
  arena.width *= slices;
  GatedNormInputs in{.x = arena.rows("x", arena.dtype),
                     .gate = arena.rows("gate", arena.some_dtype()),
                     .group = group};
  if (arena.chance(0.8)) in.weight = arena.columns("weight");
  if (arena.width / slices < 8) in.eps = 0.1F;  // or dx is all cancellation
  in.gate_first = arena.chance(0.5);
  in.round_before_weight = arena.chance(0.5);
  return in;
}

class ModelTest : public OnTarget {};
FUSENORM_ON_EVERY_TARGET(ModelTest);

TEST_P(ModelTest, RopeIsTheSameEverywhere) {
  expect_same_as_baseline(GetParam(), Match::exact, 240, [](Arena& arena) { random_rope(arena); });
}

TEST_P(ModelTest, RopeInPlaceChangesNoBit) {
  for (const unsigned seed : GetParam().seeds(80)) {
    Arena arena(GetParam(), seed);
    arena.width = std::min<int64_t>(arena.width, 4096);
    const auto [in, out, k_heads] = random_rope(arena);
    rope_forward(in, {writable(in.q), writable(in.k)}, arena.context());
    ASSERT_TRUE(same_bits(arena.values(in.q), arena.values(out.q))) << "seed " << seed;
    ASSERT_TRUE(same_bits(arena.values(in.k), arena.values(out.k))) << "seed " << seed;
  }
}

// Each token by itself, with its row of the tables.
TEST_P(ModelTest, RopeTakesEachPositionsRowOfTheTables) {
  const std::vector<int64_t> positions{3, 0, -1, 4, 3, 5, 1};
  for (const unsigned seed : GetParam().seeds(30)) {
    Arena arena(GetParam(), seed);
    const auto width = arena.one_of<int64_t>({6, 64, 80, 128, 128, 520});
    const int64_t tokens = std::ssize(positions), rotary = arena.chance(0.7) ? width : 4;
    const auto heads = [&](const std::string& name, int64_t count) {
      const std::array shape{tokens, count, width};
      return dense(arena.allocate(name, arena.dtype, tokens * count * width), arena.dtype, shape);
    };
    const auto table = [&](const std::string& name, DType dtype, int64_t gap) {
      return ConstView{arena.allocate(name, dtype, 5 * (rotary + gap)),
                       dtype,
                       2,
                       {5, rotary},
                       {rotary + gap, 1}};
    };
    const auto bytes = std::as_bytes(std::span(positions));
    const auto* first = reinterpret_cast<const char*>(bytes.data());
    const auto memory = GetParam().upload(std::vector<char>(first, first + bytes.size()));
    const bool low_halves = arena.chance(0.5);
    const RopeInputs in{.q = heads("q", 3),
                        .k = heads("k", 1),
                        .cos = table("cos", table_dtype(arena), arena.one_of({0, 8})),
                        .sin = table("sin", table_dtype(arena), arena.one_of({0, 0, 1})),
                        .interleaved = arena.chance(0.3),
                        .normalise = arena.chance(0.5),
                        .positions = {memory.get(),
                                      low_halves ? DType::int32 : DType::int64,
                                      1,
                                      {tokens},
                                      {low_halves ? 2 : 1}}};
    const View q = heads("q_expected", 3), k = heads("k_expected", 1);
    for (int64_t token = 0; token < tokens; ++token) {
      RopeInputs one = in;
      one.positions = {};
      one.q = row_of(in.q, token);
      one.k = row_of(in.k, token);
      one.cos = row_of(in.cos, std::clamp<int64_t>(positions[token], 0, 4));
      one.sin = row_of(in.sin, std::clamp<int64_t>(positions[token], 0, 4));
      rope_forward(one, {row_of(q, token), row_of(k, token)}, arena.context());
    }
    rope_forward(in, {writable(in.q), writable(in.k)}, arena.context());
    for (const auto& [got, wanted] : {std::pair{in.q, q}, {in.k, k}}) {
      std::vector<float> expected = arena.values(wanted);
      for (int64_t head = 0; head < tokens * got.shape[1]; ++head) {
        const int64_t position = positions[head / got.shape[1]];
        if (position < 0 || position > 4) std::fill_n(&expected[head * width], rotary, NAN);
      }
      ASSERT_TRUE(same_bits(arena.values(got), expected)) << "seed " << seed;
    }
  }
}

TEST_P(ModelTest, RopeRefusesWhatAnEngineCannotHave) {
  Arena arena(GetParam(), 0);
  const auto view = [&](const std::string& name, const std::vector<int>& shape) {
    return dense(arena.allocate(name, DType::float32, 9000), DType::float32, shape);
  };
  View positions = view("positions", {2});
  positions.dtype = DType::int32;
  const View q = view("q", {2, 1, 8}), k = view("k", {2, 1, 8}), table = view("table", {2, 8});
  const RopeInputs good{.q = q, .k = k, .cos = table, .sin = table, .positions = positions};
  const auto refused = [&](const char* name, ConstView RopeInputs::* field, const ConstView& bad) {
    RopeInputs in = good;
    in.*field = bad;
    expect_refusal(name, [&] { rope_forward(in, {q, k}, arena.context()); });
  };
  refused("positions", &RopeInputs::positions, view("floats", {2}));
  refused("positions", &RopeInputs::positions, dense(positions.data, DType::int32, {3}));
  refused("positions", &RopeInputs::positions, dense(positions.data, DType::int32, {2, 1}));
  refused("cos", &RopeInputs::cos, view("one row", {8}));
  refused("cos", &RopeInputs::cos, view("no row", {0, 8}));
  refused("sin", &RopeInputs::sin, view("longer", {3, 8}));
  refused("q_out", &RopeInputs::sin, dense(q.data, DType::float32, {2, 8}));
  expect_refusal("q_out", [&] { rope_forward(good, {k, q}, arena.context()); });
  expect_refusal("positions", [&] { rope_backward(good, {}, arena.context()); });
  const View wide = view("wide", {2, 1, 4098}), other = view("other", {2, 1, 4098});
  expect_refusal("q", [&] {
    rope_forward({.q = wide, .k = other, .cos = table, .sin = table}, {wide, other},
                 arena.context());
  });
}

TEST_P(ModelTest, RopeBackwardAgreesEverywhere) {
  expect_same_as_baseline(GetParam(), Match::rounded, 180, [](Arena& arena) {
    const RopeCall call = random_rope(arena);
    RopeGradients gradients{.dq_out = arena.rows("dq_out", arena.dtype),
                            .q_statistics = call.out.q_statistics,
                            .k_statistics = call.out.k_statistics};
    if (arena.chance(0.8)) gradients.dq = arena.rows("dq", arena.dtype);
    if (call.in.q_weight.present())
      gradients.dq_weight = head_weight(arena, "dq_weight", call.in.q, call.in.q_weight.rank == 2);
    if (arena.chance(0.8)) {
      gradients.dk_out = call.like_k(arena, "dk_out");
      gradients.dk = call.like_k(arena, "dk");
      if (call.in.k_weight.present())
        gradients.dk_weight =
            head_weight(arena, "dk_weight", call.in.k, call.in.k_weight.rank == 2);
    }
    const std::size_t bytes = rope_workspace_bytes(arena.context().device, call.in);
    rope_backward(call.in, gradients, arena.context_with(bytes));
  });
}

TEST_P(ModelTest, GatedNormAgreesEverywhere) {
  expect_same_as_baseline(GetParam(), Match::rounded, 120, [](Arena& arena) {
    GatedNormInputs in = random_gated(arena, arena.one_of({1, 8, 8}));
    // A rounding after the exponential would make a last-place difference into a whole step.
    in.round_before_weight = in.round_before_weight && !in.gate_first;
    const View statistics =
        arena.dense_floats("statistics", in.x, in.group == 0 ? 1 : arena.width / in.group);
    gated_norm_forward(in, {{arena.rows("y", arena.dtype)}, statistics}, arena.context());
    GatedNormGradients gradients{.dy = arena.rows("dy", arena.dtype), .statistics = statistics};
    if (arena.chance(0.9)) gradients.dx = arena.rows("dx", arena.dtype);
    if (arena.chance(0.9)) gradients.dgate = arena.rows("dgate", in.gate.dtype);
    if (arena.chance(0.8)) gradients.dweight = arena.columns("dweight");
    gated_norm_backward(in, gradients, arena.context(1));
  });
}

TEST_P(ModelTest, FusingTheCastIntoTheGatedNormChangesNoBit) {
  expect_fusion_changes_nothing(GetParam(), 80, [](Arena& arena, bool fused) {
    const GatedNormInputs in = random_gated(arena, 128);
    Output out{arena.rows("y", arena.dtype), arena.fp8()};
    while (in.group != 0 && out.fp8.options.group == 0) out.fp8 = arena.fp8();
    gated_norm_forward(in, {fused ? out : Output{out.plain}}, arena.context());
    return out;
  });
}

}  // namespace
}  // namespace fusenorm::testing
