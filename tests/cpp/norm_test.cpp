#include <bit>
#include <cmath>

#include "arena.hpp"

namespace fusenorm::testing {
namespace {

NormInputs random_inputs(Arena& arena) {
  if (arena.chance(0.4)) {  // a usual call
    arena.reshape(arena.row_count, arena.row_count < 8 && arena.chance(0.3) ? 8200 : arena.width);
    NormInputs in{.x = arena.rows("x", arena.dtype), .weight = arena.columns("weight")};
    if (arena.chance(0.4)) {
      in.kind = Norm::layer;
      if (arena.chance(0.8)) in.bias = arena.columns("bias");
    } else if (arena.chance(0.5)) {
      in.residual = arena.rows("residual", arena.dtype);
    }
    in.round_before_weight = arena.chance(0.5);
    in.round_sum = arena.chance(0.5);
    return in;
  }
  NormInputs in{.kind = arena.one_of({Norm::rms, Norm::rms, Norm::layer, Norm::l2}),
                .x = arena.rows("x", arena.dtype)};
  if (arena.chance(0.2)) {
    in.x2 = arena.rows("x2", arena.dtype);
  } else if (arena.chance(0.2)) {
    in.x_scale = -2.3333F;
  }
  if (arena.chance(0.5)) {
    const bool wide = arena.some_dtype() == DType::float32;
    in.residual = arena.rows("residual", wide ? DType::float32 : arena.dtype);
  }
  if (arena.chance(0.8)) in.weight = arena.columns("weight");
  if (arena.chance(0.3)) in.bias = arena.columns("bias");
  in.weight_offset = arena.one_of({0.0F, 1.0F});
  in.out_scale = arena.one_of({1.0F, 1.5F});
  in.round_before_weight = arena.chance(0.5);
  in.round_sum = arena.chance(0.5);
  if (arena.chance(0.25)) in.shift = arena.rows("shift", arena.some_dtype());
  return in;
}

float tree_sum(std::vector<float> terms) {
  terms.resize(std::bit_ceil(terms.size()), -0.0F);
  for (std::size_t count = terms.size() / 2; count > 0; count /= 2) {
    for (std::size_t i = 0; i < count; ++i) terms[i] = terms[2 * i] + terms[2 * i + 1];
  }
  return terms[0];
}

struct Expected {
  std::vector<float> y, new_residual;
};

// docs/numerics.md, a scalar at a time.
Expected by_the_contract(const Arena& arena, const NormInputs& in, DType out_dtype) {
  const auto read = [&](const ConstView& view) {
    return view.present() ? arena.values(view) : std::vector<float>{};
  };
  const auto x2 = read(in.x2), residual = read(in.residual);
  const auto weight = read(in.weight), bias = read(in.bias), shift = read(in.shift);
  const auto width = static_cast<float>(arena.width);
  std::vector<float> all = read(in.x);
  Expected expected;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!x2.empty()) all[i] = round_to(in.x.dtype, all[i] + x2[i]);
    if (in.x_scale) all[i] = round_to(in.x.dtype, all[i] * *in.x_scale);
    if (residual.empty()) continue;
    expected.new_residual.push_back(round_to(in.residual.dtype, all[i] + residual[i]));
    all[i] = in.round_sum ? expected.new_residual.back() : all[i] + residual[i];
  }
  for (auto start = all.begin(); start != all.end(); start += arena.width) {
    std::vector<float> row(start, start + arena.width), squares;
    const float mean = tree_sum(row) / width;
    for (float& value : row) {
      if (in.kind == Norm::layer) value -= mean;
      squares.push_back(value * value);
    }
    const float total = tree_sum(squares);
    const float r = 1 / std::sqrt((in.kind == Norm::l2 ? total : total / width) + in.eps);
    for (int64_t i = 0; i < arena.width; ++i) {
      float y = in.round_before_weight ? round_to(in.x.dtype, row[i] * r) : row[i] * r;
      if (!weight.empty()) y *= in.weight_offset != 0 ? weight[i] + in.weight_offset : weight[i];
      if (!bias.empty()) y += bias[i];
      if (!shift.empty()) y += shift[expected.y.size()];
      expected.y.push_back(round_to(out_dtype, y * in.out_scale));
    }
  }
  return expected;
}

View writable(const ConstView& view) {
  return {const_cast<void*>(view.data), view.dtype, view.rank, view.shape, view.strides};
}

class NormTest : public OnTarget {};
FUSENORM_ON_EVERY_TARGET(NormTest);

TEST_P(NormTest, ForwardHasTheBitsOfTheContract) {
  for (const unsigned seed : GetParam().seeds(300)) {
    Arena arena(GetParam(), seed);
    const NormInputs in = random_inputs(arena);
    const bool in_place = arena.chance(0.3);
    NormOutputs out{.y = {in_place ? writable(in.x) : arena.rows("y", arena.some_dtype())}};
    if (in.residual.present()) {
      out.new_residual = in_place ? writable(in.residual) : arena.rows("new", in.residual.dtype);
    }
    const Expected expected = by_the_contract(arena, in, out.y.plain.dtype);
    norm_forward(in, out, arena.context());
    ASSERT_TRUE(same_bits(arena.values(out.y.plain), expected.y)) << "seed " << seed;
    if (!in.residual.present()) continue;
    ASSERT_TRUE(same_bits(arena.values(out.new_residual), expected.new_residual)) << seed;
  }
}

TEST_P(NormTest, FusedFp8IsTheSameEverywhere) {
  expect_same_as_baseline(GetParam(), Match::exact, 400, [](Arena& arena) {
    const NormInputs in = random_inputs(arena);
    NormOutputs out{.y = {.fp8 = arena.fp8(), .dtype = arena.some_dtype()},
                    .statistics = arena.statistics(in.kind == Norm::layer ? 2 : 1)};
    if (arena.chance(0.3)) out.y.plain = arena.rows("y", out.y.dtype.value_or(arena.dtype));
    if (in.residual.present()) out.new_residual = arena.rows("new", in.residual.dtype);
    norm_forward(in, out, arena.context());
  });
}

TEST_P(NormTest, ANanOfAnyPayloadInAFloatOperandStaysOne) {
  for (const uint32_t nan : {0x7FFFFFFFU, 0xFFFFFFFFU, 0x7F800001U}) {
    Arena arena(GetParam(), 0);
    const auto uploaded = [&](auto value) {
      const std::vector elements(64, value);
      const auto* bytes = reinterpret_cast<const char*>(elements.data());
      return GetParam().upload({bytes, bytes + sizeof value * elements.size()});
    };
    const auto nans = uploaded(nan), ones = uploaded(1.0F), halves = uploaded(uint16_t{0x3F00});
    const View x = dense(halves.get(), DType::bfloat16, {1, 64});
    const View bad = dense(nans.get(), DType::float32, {64});
    const View y = dense(arena.allocate("y", DType::bfloat16, 64), DType::bfloat16, {1, 64});
    const auto expect_nans = [&] {
      for (const float value : arena.values(y)) ASSERT_TRUE(std::isnan(value)) << std::hex << nan;
    };
    const auto backward = [&](const NormInputs& in, const auto& statistics) {
      norm_backward(
          in, {.dy = x, .statistics = dense(statistics.get(), DType::float32, {1, 1}), .dx = y},
          arena.context());
      expect_nans();
    };
    for (const NormInputs& in :
         {NormInputs{.x = x, .weight = bad}, NormInputs{.x = x, .scale = bad}}) {
      norm_forward(in, {.y = {y}}, arena.context());
      expect_nans();
      backward(in, ones);
    }
    backward({.x = x}, nans);
    backward({.x = x, .scale = x}, nans);
  }
}

TEST_P(NormTest, WithoutYTheResidualIsStillAdded) {
  for (const unsigned seed : GetParam().seeds(60)) {
    Arena arena(GetParam(), seed);
    NormInputs in = random_inputs(arena);
    if (!in.residual.present()) in.residual = arena.rows("residual", arena.dtype);
    const View sum = arena.rows("new", in.residual.dtype);
    const Expected expected = by_the_contract(arena, in, arena.dtype);
    norm_forward(in, {.new_residual = sum}, arena.context());
    ASSERT_TRUE(same_bits(arena.values(sum), expected.new_residual)) << "seed " << seed;
  }
}

// The usual calls have kernels of their own, for each number of vectors a thread.
TEST_P(NormTest, TheUsualCallsAreTheSameEverywhere) {
  expect_same_as_baseline(GetParam(), Match::exact, 40, [](Arena& arena) {
    int count = 0;
    const auto name = [&] { return std::to_string(count++); };
    for (const int64_t width : {64, 136, 520, 8200}) {
      arena.reshape(2, width);
      for (const int call : {0, 1, 2, 3, 4, 5}) {
        NormInputs in{.x = arena.rows(name(), arena.dtype), .weight = arena.columns(name())};
        if (call % 3 == 1) in.residual = arena.rows(name(), arena.dtype);
        if (call % 3 == 2) in.kind = Norm::layer, in.bias = arena.columns(name());
        const View sum = call % 3 == 1 ? arena.rows(name(), arena.dtype) : View{};
        in.round_sum = arena.chance(0.5);
        Output y;
        if (call < 3) {
          y.plain = arena.rows(name(), arena.dtype);
        } else {
          const std::size_t bytes = scale_bytes(2, width, {});
          y.fp8 = {arena.rows(name(), DType::float8_e4m3),
                   arena.allocate(name(), DType::float8_e4m3, static_cast<int64_t>(bytes)), bytes};
        }
        norm_forward(in, {.y = y, .new_residual = sum}, arena.context());
      }
    }
  });
}

// PlanTest shows that these reach the lean and the staged kernels.
TEST_P(NormTest, DenseRowsIn16BitsAreTheSameEverywhere) {
  // Elements of a batch that is not small. The emulator has one multiprocessor.
  const int64_t batch = GetParam().name == "gpu" ? 5 << 18 : 1 << 14;
  expect_same_as_baseline(GetParam(), Match::exact, 240, [&](Arena& arena) {
    const bool staged = arena.chance(0.15);
    const int64_t width =
        staged ? arena.one_of({33, 67, 100, 127, 131, 515, 1027, 1151})
        : arena.chance(0.3)
            ? arena.one_of({1153, 1279, 1531, 2049, 4095, 4100})
            : arena.one_of({64, 96, 128, 256, 320, 448, 544, 800, 1056, 1280, 1536, 3072, 8224});
    const int64_t rows = (staged ? 1 << 17 : batch) / width + arena.one_of({1, 2, 7});
    const DType dtype = arena.one_of({DType::float16, DType::bfloat16});
    const auto make = [&](const char* name, DType type, int64_t count) {
      return dense(arena.allocate(name, type, count * width), type, {count, width});
    };
    const auto columns = [&](const char* name) {
      const DType type = arena.chance(0.2) ? DType::float32 : dtype;
      return dense(arena.allocate(name, type, width), type, {width});
    };
    arena.reshape(rows, width);
    NormInputs in{.kind = arena.one_of({Norm::rms, Norm::layer, Norm::layer}),
                  .x = make("x", dtype, rows)};
    if (in.kind == Norm::layer && width % 8 == 0 && arena.chance(0.4)) {
      in.scale = make("scale", dtype, 1), in.shift = make("shift", dtype, 1);
    } else {
      in.weight = columns("weight");
      if (in.kind == Norm::layer && arena.chance(0.8)) in.bias = columns("bias");
    }
    in.round_before_weight = arena.chance(0.5);
    NormOutputs out{.statistics = arena.statistics(in.kind == Norm::layer ? 2 : 1)};
    if (!staged || arena.chance(0.5)) {
      Fp8Options options{.group = width % 8 == 0 ? arena.one_of({0, 32, 64, 128}) : 0};
      options.power_of_two = arena.chance(0.5);
      if (options.power_of_two && options.group == 32) options.layout = ScaleLayout::packed_ue8m0;
      const std::size_t bytes = scale_bytes(rows, width, options);
      out.y.fp8 = {make("fp8", DType::float8_e4m3, rows),
                   arena.allocate("scales", DType::float8_e4m3, static_cast<int64_t>(bytes)), bytes,
                   options};
    } else {
      in.weight_offset = arena.one_of({0.0F, 1.0F});
    }
    if (!out.y.fp8.data.present() || arena.chance(0.2))
      out.y.plain = arena.chance(0.3) ? writable(in.x) : make("y", dtype, rows);
    norm_forward(in, out, arena.context());
  });
}

// On the CPU, an aligned output of 32 MiB is written past the caches.
TEST_P(NormTest, ALargeOutputHasTheBitsOfItsHalves) {
  if (GetParam().device != Device::cpu) GTEST_SKIP() << "this is about the CPU's stores";
  struct alignas(64) Kibibyte {
    uint32_t words[256];
    bool operator==(const Kibibyte&) const = default;
  };
  constexpr int64_t rows = 32 << 10;
  std::vector<Kibibyte> x(rows), whole(rows), halves(rows);
  uint32_t seed = 1;
  for (Kibibyte& row : x) {
    for (uint32_t& word : row.words) word = ((seed *= 69069) & 0x8FFF8FFF) | 0x30003000;
  }
  for (const DType dtype : {DType::float16, DType::float32}) {
    const auto normalise = [&](std::vector<Kibibyte>& y, int64_t first, int64_t count) {
      const int64_t width = dtype == DType::float16 ? 512 : 256;
      norm_forward({.x = dense(&x[first], dtype, {count, width})},
                   {.y = {dense(&y[first], dtype, {count, width})}});
    };
    normalise(whole, 0, rows);
    normalise(halves, 0, rows / 2);
    normalise(halves, rows / 2, rows / 2);
    EXPECT_TRUE(whole == halves);
  }
}

// The Python tests hold the CPU's gradients against float64.
TEST_P(NormTest, BackwardAgreesEverywhere) {
  expect_same_as_baseline(GetParam(), Match::rounded, 200, [](Arena& arena) {
    NormInputs in = random_inputs(arena);
    if (arena.chance(0.6)) in.x2 = in.residual = {};
    const View statistics = arena.statistics(in.kind == Norm::layer ? 2 : 1);
    norm_forward(in, {.y = {arena.rows("y", arena.dtype)}, .statistics = statistics},
                 arena.context());
    NormGradients gradients{.dy = arena.rows("dy", arena.some_dtype()), .statistics = statistics};
    if (arena.chance(0.4)) gradients.dnew_residual = arena.rows("dnew", arena.some_dtype());
    if (arena.chance(0.9)) gradients.dx = arena.rows("dx", arena.dtype);
    if (arena.chance(0.3)) gradients.dresidual = arena.rows("dresidual", arena.some_dtype());
    if (arena.chance(0.8)) gradients.dweight = arena.columns("dweight");
    if (arena.chance(0.4)) gradients.dbias = arena.columns("dbias");
    norm_backward(in, gradients, arena.context(2));
  });
}

}  // namespace
}  // namespace fusenorm::testing
