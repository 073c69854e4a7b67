#include "ops/cast/problem.hpp"

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "ops/cast/plan.hpp"

namespace fusenorm {

Quantize prepare(const ConstView& x, const Fp8Tensor& out) {
  Quantize problem;
  Operands operands("x", x);
  require_present("fp8.data", out.data);
  operands.rows("x", x, Use::read, problem.x);
  operands.sink({.fp8 = out}, x.dtype, problem.sink);
  problem.extent = operands.finish();
  return problem;
}

Dequantize prepare(const ConstFp8Tensor& quantized, const View& out) {
  Dequantize problem;
  require_present("fp8.data", quantized.data);
  const bool halved = quantized.options.format >= Format::nvfp4;
  Operands operands(halved ? "out" : "fp8.data", halved ? out : quantized.data);
  require_present("out", out);
  operands.fp8(quantized, Use::read, problem.fp8, problem.scales);
  operands.rows("out", out, Use::write, problem.out);
  problem.extent = operands.finish();
  return problem;
}

TileCast prepare(const ConstView& x, const TileOutputs& out) {
  constexpr int64_t side = TileCast::side;
  Operands operands("x", x);
  if (x.rank != 2) refuse("x", "2 dimensions", std::to_string(x.rank));
  require_present("scales", out.scales);
  require_valid({.min_amax = out.min_amax});
  const int64_t width = x.shape[1];
  const int64_t down = divide_up(x.shape[0], side);

  TileCast problem{.tiles_across = divide_up(width, side), .per_column = out.per_column};
  operands.rows("x", x, Use::read, problem.x);
  operands.fp8_rows("data", out.data, problem.data);
  const ConstView transposed{.dtype = DType::float8_e4m3, .rank = 2, .shape = {width, down * side}};
  problem.transposed = {
      .data = operands.dense_tensor("transposed", out.transposed, Use::write, transposed, 8),
      .row_stride = down * side,
      .column_stride = 1,
      .dtype = DType::float8_e4m3};
  const int64_t across = out.per_column ? width : problem.tiles_across;
  problem.scales = {.data = operands.dense_tensor("scales", out.scales, Use::write,
                                                  {.rank = 2, .shape = {down, across}}, 4),
                    .rows = down,
                    .groups = across,
                    .min_amax = out.min_amax,
                    .format_max = E4M3::largest};
  problem.matrix = operands.finish();
  problem.extent = {.rows = down * problem.tiles_across, .width = side * side};
  return problem;
}

void quantize(const ConstView& x, const Fp8Tensor& out, const Context& context) {
  run(prepare(x, out), context);
}

void dequantize(const ConstFp8Tensor& quantized, const View& out, const Context& context) {
  run(prepare(quantized, out), context);
}

void quantize_tiles(const ConstView& x, const TileOutputs& out, const Context& context) {
  run(prepare(x, out), context);
}

std::size_t scale_bytes(int64_t rows, int64_t width, const Fp8Options& options) {
  if (rows < 0) refuse("rows", "at least 0", std::to_string(rows));
  if (width < 0) refuse("width", "at least 0", std::to_string(width));
  require_valid(options);
  return lay_out_scales(rows, width, options).bytes();
}

}  // namespace fusenorm
