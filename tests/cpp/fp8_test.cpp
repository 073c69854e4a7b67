// The Python tests hold the CPU's bytes against an independent reference.
#include "arena.hpp"

namespace fusenorm::testing {
namespace {

class Fp8Test : public OnTarget {};
FUSENORM_ON_EVERY_TARGET(Fp8Test);

TEST_P(Fp8Test, QuantizeIsTheSameEverywhere) {
  expect_same_as_baseline(GetParam(), Match::exact, 150, [](Arena& arena) {
    const View x = arena.rows("x", arena.dtype);
    const Fp8Tensor out = arena.fp8();
    quantize(x, out, arena.context());
  });
}

TEST_P(Fp8Test, DequantizeOfRandomBytesIsTheSameEverywhere) {
  expect_same_as_baseline(GetParam(), Match::exact, 100, [](Arena& arena) {
    const auto [data, scales, bytes, options] = arena.fp8();
    const View out = arena.rows("out", arena.dtype);
    dequantize({data, scales, bytes, options}, out, arena.context());
  });
}

}  // namespace
}  // namespace fusenorm::testing
