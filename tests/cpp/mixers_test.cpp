// The Python tests hold the mixers against float64. These reach every kernel through the library's
// own interfaces, with outputs that have gaps, and so also serve the sanitizers.
#include <cmath>
#include <utility>

#include "arena.hpp"
#include "cuda/device.hpp"

namespace fusenorm::emulator {
[[gnu::weak]] cuda::Gpu& gpu();  // null unless the emulator is linked
}

namespace fusenorm::testing {
namespace {

class MixersTest : public OnTarget {};
FUSENORM_ON_EVERY_TARGET(MixersTest);

// Random values. `gap` elements follow each row.
View tensor(Arena& arena, const char* name, DType dtype, std::initializer_list<int64_t> shape,
            int gap = 0) {
  View view{nullptr, dtype, static_cast<int>(shape.size())};
  int64_t count = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape.begin()[axis];
    view.strides[axis] = count;
    count *= view.shape[axis] + (axis == view.rank - 1 ? gap : 0);
  }
  view.data = arena.allocate(name, dtype, count + 1);
  return view;
}

template <class Number>
std::shared_ptr<char> upload(const Target& target, const std::vector<Number>& numbers) {
  const auto* bytes = reinterpret_cast<const char*>(numbers.data());
  return target.upload({bytes, bytes + numbers.size() * sizeof(Number)});
}

using Results = std::vector<std::vector<float>>;

// Runs a scenario on the target and on the baseline CPU kernels, and compares in each one's norm.
void expect_near_baseline(const Target& target, double allowed,
                          const std::function<Results(const Target&)>& scenario) {
  const Results got = scenario(target);
  const Target baseline{"baseline"};
  ASSERT_TRUE(baseline.activate());
  const Results expected = scenario(baseline);
  ASSERT_TRUE(target.activate());
  for (std::size_t which = 0; which < expected.size(); ++which) {
    double error = 0, norm = 0;
    for (std::size_t at = 0; at < expected[which].size(); ++at) {
      error += std::pow(double{got[which][at]} - expected[which][at], 2);
      norm += std::pow(expected[which][at], 2);
    }
    EXPECT_LE(std::sqrt(error), (target.device == Device::cpu ? 0 : allowed) * std::sqrt(norm))
        << "result " << which;
  }
}

Results values_of(const Arena& arena, std::initializer_list<View> views) {
  Results results;
  for (const View& view : views) {
    if (view.present()) results.push_back(arena.values(view));
  }
  return results;
}

Results convolve(const Target& target, DType dtype, int64_t taps, int gap) {
  Arena arena(target, 1);
  const auto borders = upload<std::int32_t>(target, {0, 1, 1, 140});
  const auto rows = [&](const char* name) { return tensor(arena, name, dtype, {1, 140, 40}, gap); };
  const auto state = [&](const char* name) {
    return tensor(arena, name, dtype, {3, taps - 1, 40});
  };
  const ConvInputs in{rows("x"),
                      tensor(arena, "weight", dtype, {40, taps}),
                      tensor(arena, "bias", DType::float32, {40}),
                      state("state"),
                      dense(borders.get(), DType::int32, {4}),
                      true};
  const ConvOutputs out{rows("y"), state("final_state")};
  const ConvGradients d{rows("dy"),
                        state("dfinal_state"),
                        rows("dx"),
                        tensor(arena, "dweight", dtype, {40, taps}, gap),
                        tensor(arena, "dbias", dtype, {40}),
                        state("dstate")};
  causal_conv1d_forward(in, out, arena.context());
  causal_conv1d_backward(in, d, arena.context_with(conv_workspace_bytes(in)));
  return values_of(arena, {out.y, out.final_state, d.dx, d.dweight, d.dbias, d.dstate});
}

Results recur(const Target& target, DType dtype, int64_t width, bool delta, int gap,
              int64_t tokens) {
  Arena arena(target, 2);
  const int64_t columns = std::min<int64_t>(width, 64);
  const auto borders = upload<std::int32_t>(target, {0, 3, static_cast<std::int32_t>(tokens)});
  const auto decays = upload(target, std::vector<float>(2 * tokens, -0.05F));
  const auto rates = upload(target, std::vector<float>(2 * tokens, 0.6F));
  const auto keys = [&](const char* name) {
    return tensor(arena, name, dtype, {1, tokens, 1, width}, gap);
  };
  const auto values = [&](const char* name) {
    return tensor(arena, name, dtype, {1, tokens, 2, columns}, gap);
  };
  const auto gates = [&](const char* name) {
    return tensor(arena, name, DType::float32, {1, tokens, 2});
  };
  const auto state = [&](const char* name) {
    return tensor(arena, name, DType::float32, {2, 2, width, columns}, gap);
  };
  const RecurrenceInputs in{keys("q"),
                            keys("k"),
                            values("v"),
                            dense(decays.get(), DType::float32, {1, tokens, 2}),
                            delta ? dense(rates.get(), DType::float32, {1, tokens, 2}) : View{},
                            state("state"),
                            dense(borders.get(), DType::int32, {3}),
                            0.5F,
                            true};
  const RecurrenceOutputs out{values("out"), state("final_state")};
  const RecurrenceGradients d{
      values("dout"), state("dfinal_state"),           keys("dq"),     keys("dk"), values("dv"),
      gates("dg"),    delta ? gates("dbeta") : View{}, state("dstate")};
  const auto context = [&](bool backward) {
    return arena.context_with(recurrence_workspace_bytes(target.device, in, backward));
  };
  gated_recurrence_forward(in, out, context(false));
  const std::vector<float> finished = arena.values(out.out);  // before its workspace goes
  gated_recurrence_backward(in, d, context(true));
  Results results = values_of(arena, {out.final_state, d.dq, d.dk, d.dv, d.dg, d.dbeta, d.dstate});
  results.push_back(finished);
  return results;
}

TEST_P(MixersTest, TheConvolutionIsTheSameEverywhere) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const auto& [taps, gap] : {std::pair{4, 8}, {2, 0}, {7, 1}}) {
      expect_near_baseline(GetParam(), dtype == DType::float32 ? 1e-5 : 1e-2,
                           [&](const Target& on) { return convolve(on, dtype, taps, gap); });
    }
  }
}

TEST_P(MixersTest, TheRecurrencesAreTheSameEverywhere) {
  const auto check = [&](DType dtype, int64_t width, bool delta, int gap) {
    expect_near_baseline(GetParam(), dtype == DType::float32 ? 1e-5 : 1e-2, [&](const Target& on) {
      return recur(on, dtype, width, delta, gap, width % 64 == 0 ? 70 : 5);
    });
  };
  check(DType::bfloat16, 128, true, 8);
  check(DType::bfloat16, 64, false, 0);
  check(DType::float16, 64, true, 1);
  check(DType::float16, 128, false, 0);
  check(DType::float32, 37, true, 1);
}

TEST_P(MixersTest, IdleMultiprocessorsShareTheWalksAndChangeNoBit) {
  if (&emulator::gpu == nullptr) GTEST_SKIP() << "only the emulator's card can be changed";
  for (const bool delta : {false, true}) {
    const auto results = [&] { return recur(GetParam(), DType::bfloat16, 64, delta, 0, 134); };
    const Results alone = results();
    const int before = std::exchange(emulator::gpu().multiprocessors, 16);
    const Results shared = results();
    emulator::gpu().multiprocessors = before;
    EXPECT_EQ(shared, alone);
  }
}

TEST_P(MixersTest, ABadArgumentIsRefusedBeforeAnythingIsWritten) {
  Arena arena(GetParam(), 3);
  const View x = tensor(arena, "x", DType::float32, {2, 3, 4});
  const View y = tensor(arena, "y", DType::float32, {2, 3, 4});
  const View weight = tensor(arena, "weight", DType::float32, {4, 2});
  const View q = tensor(arena, "q", DType::float32, {2, 3, 4, 5});
  const View out = tensor(arena, "out", DType::float32, {2, 3, 4, 5});
  const auto before = arena.contents();
  const Context context = arena.context();
  expect_refusal("x", [&] { causal_conv1d_forward({q, weight}, {y}, context); });
  expect_refusal("weight", [&] { causal_conv1d_forward({x, x}, {y}, context); });
  expect_refusal("y", [&] { causal_conv1d_forward({x, weight}, {x}, context); });
  expect_refusal("final_state", [&] { causal_conv1d_forward({x, weight}, {y, out}, context); });
  expect_refusal("g", [&] { gated_recurrence_forward({q, q, q, weight}, {out}, context); });
  expect_refusal("out", [&] { gated_recurrence_forward({q, q, q, x}, {q}, context); });
  expect_refusal("workspace", [&] { gated_recurrence_backward({q, q, q, x}, {}, context); });
  EXPECT_EQ(arena.contents(), before);
}

}  // namespace
}  // namespace fusenorm::testing
