#include "core/formats.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "core/problems.hpp"

namespace fusenorm {
namespace {

template <class Format>
class FormatTest : public ::testing::Test {};
using Formats = ::testing::Types<Float16, E4M3, E5M2>;
TYPED_TEST_SUITE(FormatTest, Formats);

template <class Format>
float value_of(uint32_t code) {
  const int exponent = static_cast<int>(code >> Format::mantissa_bits);
  const uint32_t one = 1U << Format::mantissa_bits;
  const int bias = (1 << (Format::exponent_bits - 1)) - 1;
  return std::ldexp(static_cast<float>(code % one + (exponent == 0 ? 0 : one)),
                    std::max(exponent, 1) - bias - Format::mantissa_bits);
}

TYPED_TEST(FormatTest, EveryCodeAndEveryTieIsRight) {
  using Format = TypeParam;
  const uint32_t sign = 1U << (Format::exponent_bits + Format::mantissa_bits);
  const auto code_of = [](float value) { return encode<Format, uint32_t>(value); };
  for (uint32_t code = 0; code <= Format::largest_code; ++code) {
    const float value = value_of<Format>(code);
    ASSERT_EQ((decode<Format, float>(code)), value);
    ASSERT_EQ((decode<Format, float>(code | sign)), -value);
    ASSERT_EQ(code_of(value), code);
    ASSERT_EQ(code_of(-value), code | sign);
    const float tie = (value + value_of<Format>(code + 1)) / 2;
    const uint32_t next = std::min(code + 1, Format::overflow_code);
    ASSERT_EQ(code_of(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(code_of(tie), code % 2 == 0 ? code : next);
    ASSERT_EQ(code_of(std::nextafter(tie, INFINITY)), next);
  }
  EXPECT_EQ(code_of(3e38F), Format::overflow_code);
  EXPECT_EQ(code_of(-NAN), sign - 1);
  EXPECT_TRUE(std::isnan(decode<Format, float>(sign - 1)));
}

TEST(BFloat16Test, RoundsTiesToEvenAndKeepsNans) {
  const auto code_of = [](uint32_t bits) {
    return encode_bfloat16<uint32_t>(reinterpret_bits<float>(bits));
  };
  EXPECT_EQ(code_of(0x3F808000), 0x3F80U);
  EXPECT_EQ(code_of(0x3F808001), 0x3F81U);
  EXPECT_EQ(code_of(0xBF818000), 0xBF82U);
  EXPECT_EQ(code_of(0x7F7FFFFF), 0x7F80U);
  EXPECT_EQ(code_of(0x7F800001), 0x7FFFU);
  EXPECT_EQ(code_of(0xFFFFFFFF), 0x7FFFU);
}

TEST(DivisorTest, MatchesDivisionAtEveryMagnitude) {
  std::mt19937_64 random(0);
  const auto draw = [&] { return static_cast<int64_t>(random() >> (1 + random() % 63)); };
  for (int trial = 0; trial < 200000; ++trial) {
    const int64_t divisor = std::max<int64_t>(draw(), 1);
    const int64_t multiple = draw() / divisor * divisor;
    for (const int64_t number : {draw(), multiple, std::max<int64_t>(multiple - 1, 0)}) {
      ASSERT_EQ(Divisor::of(divisor).divide(number), number / divisor);
      if (std::max(number, divisor) >= int64_t{1} << 31) continue;
      ASSERT_EQ(Divisor::of(divisor).divide_short(number), number / divisor);
    }
  }
}

}  // namespace
}  // namespace fusenorm
