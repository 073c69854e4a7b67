#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <fusenorm/fusenorm.hpp>
#include <random>
#include <set>

#include "core/overlap.hpp"

#include "cuda/fault.hpp"

namespace fusenorm {
namespace {

class ArgumentsTest : public ::testing::Test {
 protected:
  View rows(std::size_t offset, int64_t width = 8) {
    return dense(&memory_[offset], DType::float32, {4, width});
  }
  View columns(std::size_t offset, int64_t width = 8) {
    return dense(&memory_[offset], DType::float32, {width});
  }

  template <class Call>
  void expect_refused(const std::string& message, Call call) {
    try {
      call();
      ADD_FAILURE() << "not refused: " << message;
    } catch (const std::invalid_argument& error) {
      EXPECT_EQ(error.what(), message);
    }
    EXPECT_EQ(std::ranges::count(memory_, 3.0F), memory_.size());
  }

  void expect_refused(const std::string& message, const NormInputs& in, const View& y) {
    expect_refused(message, [&] { norm_forward(in, {.y = {y}}); });
  }

  std::vector<float> memory_ = std::vector<float>(512, 3.0F);
};

TEST_F(ArgumentsTest, NormForward) {
  const View x = rows(0), y = rows(64);
  expect_refused("x: expected a view, got none", {}, y);
  expect_refused("out: expected a view, got none", {.x = x}, {});
  expect_refused("out: expected shape [4, 8], got [4, 7]", {.x = x}, rows(64, 7));
  expect_refused("weight: expected shape [8], got [9]", {.x = x, .weight = columns(128, 9)}, y);
  expect_refused("eps: expected a finite number, got nan", {.x = x, .eps = NAN}, y);
  expect_refused("eps: expected a number of at least 0, got -1", {.x = x, .eps = -1}, y);
  expect_refused("x_scale: expected none together with x2, got one",
                 {.x = x, .x2 = rows(128), .x_scale = 2}, y);
  expect_refused("out: expected memory apart from x, or exactly the same, got an overlap", {.x = x},
                 rows(1));
  expect_refused("out: expected memory apart from weight, got an overlap",
                 {.x = x, .weight = columns(64)}, y);
  expect_refused("residual: expected float32, got float16",
                 {.x = x, .residual = dense(&memory_[128], DType::float16, {4, 8})}, y);
  View odd = x;
  odd.data = nullptr;
  expect_refused("x: expected memory, got a null pointer", {.x = odd}, y);
  odd = x;
  odd.strides[0] = -8;
  expect_refused("x: expected no negative stride, got [-8, 1]", {.x = odd}, y);
  odd.strides[0] = 0;
  expect_refused(
      "out: expected a place for each element, got strides that overlap, as an expanded tensor's "
      "do",
      {.x = y}, odd);
}

TEST_F(ArgumentsTest, BuffersThatAreTooSmall) {
  const NormGradients gradients{
      .dy = rows(64), .statistics = rows(128, 1), .dweight = columns(256)};
  expect_refused("workspace: expected 64 bytes, got 0",
                 [&] { norm_backward({.x = rows(0)}, gradients); });
  const Fp8Tensor out{dense(&memory_[64], DType::float8_e4m3, {4, 8}), &memory_[128], 15};
  expect_refused("fp8.scales: expected 16 bytes, padding included, got 15",
                 [&] { quantize(rows(0), out); });
}

TEST_F(ArgumentsTest, ActivationsAndFp8Options) {
  expect_refused("x: expected an even width, got 7",
                 [&] { activation_forward({.x = rows(0, 7)}, {rows(64, 3)}); });
  expect_refused("group: expected 32 for the mx layout, got 128",
                 [] { scale_bytes(1, 1, {.power_of_two = true, .layout = ScaleLayout::mx}); });
}

TEST_F(ArgumentsTest, AFourthLeadingStrideHasItsOwnError) {
  View x = dense(memory_.data(), DType::float32, {2, 2, 2, 2, 1});
  const View y = dense(&memory_[256], DType::float32, {2, 2, 2, 2, 1});
  x.strides = {40, 12, 4, 1, 1};
  EXPECT_THROW(norm_forward({.x = x}, {.y = {y}}), TooManyStrides);
  x.strides[0] = 24;
  EXPECT_NO_THROW(norm_forward({.x = x}, {.y = {y}}));
}

TEST_F(ArgumentsTest, NoRowsGiveAZeroWeightGradient) {
  const View none = dense(static_cast<void*>(nullptr), DType::float32, {0, 8});
  const View statistics = dense(static_cast<void*>(nullptr), DType::float32, {0, 1});
  norm_backward({.x = none}, {.dy = none, .statistics = statistics, .dweight = columns(0)});
  EXPECT_EQ(std::ranges::count(memory_, 0.0F), 8);
}

TEST(Driver, AnOldOneIsNamedWithItsCure) {
  EXPECT_EQ(cuda::driver_fault(12080, 13000),
            "the NVIDIA driver is for CUDA 12.8, but fusenorm was built with CUDA 13.0: update the "
            "driver, or build fusenorm with an nvcc no newer than 12.8");
}

TEST(OverlapTest, MatchesACountOfTheBytes) {
  std::mt19937 random(0);
  std::array<char, 1024> memory{};
  const auto draw = [&](std::set<int64_t>& bytes) {
    const int64_t size = random() % 2 == 0 ? 2 : 4;
    const auto below = [&](unsigned limit) { return static_cast<int64_t>(random() % limit); };
    const int64_t start = size * below(20);
    const ConstView view{&memory[start],
                         size == 2 ? DType::float16 : DType::float32,
                         2,
                         {below(5), below(5)},
                         {below(16), below(4)}};
    for (int64_t i = 0; i < view.shape[0] * view.shape[1] * size; ++i) {
      const int64_t row = i / size / view.shape[1], column = i / size % view.shape[1];
      bytes.insert(start + (row * view.strides[0] + column * view.strides[1]) * size + i % size);
    }
    return view;
  };
  for (int trial = 0; trial < 20000; ++trial) {
    std::set<int64_t> first, second;
    const ConstView a = draw(first), b = draw(second);
    if (std::ranges::any_of(first, [&](int64_t byte) { return second.contains(byte); })) {
      ASSERT_THROW(require_apart("a", a, "b", b, Aliasing::forbidden), std::invalid_argument);
    } else {
      ASSERT_NO_THROW(require_apart("a", a, "b", b, Aliasing::forbidden));
    }
  }
}

}  // namespace
}  // namespace fusenorm
