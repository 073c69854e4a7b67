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
    const Fp8Tensor quantized = arena.fp8();
    const View out = arena.rows("out", arena.dtype);
    dequantize(quantized, out, arena.context());
  });
}

TEST_P(Fp8Test, TheOtherFormatsAreTheSameEverywhere) {
  expect_same_as_baseline(GetParam(), Match::exact, 120, [](Arena& arena) {
    arena.other_formats = true;
    if (arena.chance(0.8)) arena.width = (arena.width + 31) / 32 * 32;
    const View x = arena.rows("x", arena.dtype), back = arena.rows("back", arena.dtype);
    const Fp8Tensor out = arena.fp8();
    if (arena.chance(0.7)) quantize(x, out, arena.context());
    dequantize(out, back, arena.context());
  });
}

TEST_P(Fp8Test, TileCastsAreTheSameEverywhere) {
  expect_same_as_baseline(GetParam(), Match::exact, 60, [](Arena& arena) {
    const auto rows = arena.one_of<int64_t>({1, 77, 128, 130, 300});
    arena.reshape(rows, std::min<int64_t>(arena.width, 520));
    const int64_t down = (rows + 127) / 128;
    const View x = arena.rows("x", arena.dtype);
    TileOutputs out{.per_column = arena.chance(0.5)};
    out.scales = arena.dense_floats("scales", {.rank = 2, .shape = {down}},
                                    out.per_column ? arena.width : (arena.width + 127) / 128);
    if (arena.chance(0.6)) out.data = arena.rows("data", DType::float8_e4m3);
    if (arena.chance(0.6)) {
      void* memory = arena.allocate("transposed", DType::float8_e4m3, arena.width * down * 128);
      out.transposed = dense(memory, DType::float8_e4m3, {arena.width, down * 128});
    }
    quantize_tiles(x, out, arena.context());
  });
}

}  // namespace
}  // namespace fusenorm::testing
