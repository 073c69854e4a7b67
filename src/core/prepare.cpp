#include "core/prepare.hpp"

#include <limits>
#include <utility>

#include "core/operands.hpp"

namespace fusenorm {
namespace {

void add_inputs(const NormInputs& in, Operands& operands, NormProblem& problem) {
  if (in.kind > Norm::l2) refuse("kind", "a Norm", "another value");
  require_eps(in.eps);
  require_finite("x_scale", in.x_scale.value_or(1));
  require_finite("weight_offset", in.weight_offset);
  require_finite("out_scale", in.out_scale);
  require_absent("x_scale", in.x_scale && in.x2.present(), "together with x2");
  require_dtype("x2", in.x2, in.x.dtype, in.x.dtype);
  require_dtype("residual", in.residual, in.x.dtype, DType::float32);

  Terms& terms = problem.terms;
  operands.rows("x", in.x, Use::read, terms.x);
  // T(x + x2) is a rounded residual sum, so the kernels that are tuned for that serve it.
  const bool has_residual = in.residual.present();
  operands.rows("x2", in.x2, Use::read, has_residual ? terms.x2 : terms.residual);
  operands.rows("residual", in.residual, Use::read, terms.residual);
  operands.columns("weight", in.weight, Use::read, problem.weight);
  terms.round_sum = in.round_sum || !has_residual;
  terms.x_scale = in.x_scale.value_or(1);

  problem.centred = in.kind == Norm::layer;
  if (in.kind != Norm::l2) problem.divisor = static_cast<float>(in.x.shape[in.x.rank - 1]);
  if (in.weight_offset != 0) problem.weight_offset = in.weight_offset;
  problem.out_scale = in.out_scale;
}

bool is_packed(const ActivationInputs& in) { return in.gated && !in.up.present(); }

// The gate's and up's views of a tensor, which are its halves if it is packed.
std::pair<ConstView, ConstView> halves(const char* name, const ConstView& x, const ConstView& up,
                                       bool packed) {
  if (!packed || !x.present()) return {x, up};
  require_well_formed(name, x);
  const int last = x.rank - 1;
  if (x.shape[last] % 2 != 0) refuse(name, "an even width", std::to_string(x.shape[last]));
  ConstView first = x;
  first.shape[last] /= 2;
  ConstView second = first;
  if (x.data != nullptr) {
    second.data =
        static_cast<const char*>(x.data) + first.shape[last] * x.strides[last] * size_of(x.dtype);
  }
  return {first, second};
}

void add_inputs(const ActivationInputs& in, const ConstView& gate, const ConstView& up,
                Operands& operands, ActivationProblem& problem) {
  if (in.kind > Activation::relu_squared) refuse("kind", "an Activation", "another value");
  require_absent("up", !in.gated && in.up.present(), "unless gated");
  require_absent("limit", !in.gated && in.limit, "unless gated");
  require_absent("bias", in.gated && in.bias.present(), "when gated");
  require_dtype("up", up, gate.dtype, gate.dtype);
  if (in.limit && !(*in.limit > 0)) refuse("limit", "a number above 0", std::to_string(*in.limit));
  operands.rows("x", gate, Use::read, problem.gate);
  operands.rows("up", up, Use::read, problem.up);
  operands.columns("bias", in.bias, Use::read, problem.bias);
  problem.kind = in.kind;
  problem.limited = in.limit.has_value();
  problem.limit = in.limit.value_or(std::numeric_limits<float>::infinity());
}

}  // namespace

NormForward prepare(const NormInputs& inputs, const NormOutputs& outputs) {
  NormForward problem;
  Operands operands("x", inputs.x);
  add_inputs(inputs, operands, problem);
  require_absent("residual_out", outputs.new_residual.present() && !inputs.residual.present(),
                 "without a residual");
  require_dtype("residual_out", outputs.new_residual, inputs.residual.dtype, inputs.residual.dtype);
  operands.columns("bias", inputs.bias, Use::read, problem.bias);
  const bool adds_only =
      outputs.new_residual.present() && !outputs.y.plain.present() && !outputs.y.fp8.data.present();
  require_absent("statistics", adds_only && outputs.statistics.present(), "without out");
  problem.sink.rounding = inputs.x.dtype;
  if (!adds_only) operands.sink(outputs.y, inputs.x.dtype, problem.sink);
  operands.rows("residual_out", outputs.new_residual, Use::write, problem.new_residual);
  problem.statistics = operands.statistics(outputs.statistics, Use::write, problem.centred ? 2 : 1);
  problem.eps = inputs.eps;
  problem.round_before_weight = inputs.round_before_weight;
  problem.extent = operands.finish();
  return problem;
}

NormBackward prepare(const NormInputs& inputs, const NormGradients& gradients,
                     const Context& context) {
  NormBackward problem;
  Operands operands("x", inputs.x);
  add_inputs(inputs, operands, problem);
  require_present("dy", gradients.dy);
  require_present("statistics", gradients.statistics);
  require_finite("dx_scale", gradients.dx_scale);
  operands.rows("dy", gradients.dy, Use::read, problem.dy);
  operands.rows("dnew_residual", gradients.dnew_residual, Use::read, problem.dnew_residual);
  operands.rows("dx", gradients.dx, Use::write, problem.dx);
  operands.rows("dresidual", gradients.dresidual, Use::write, problem.dresidual);
  problem.statistics =
      operands.statistics(gradients.statistics, Use::read, problem.centred ? 2 : 1);
  operands.column_sums(gradients.dweight, gradients.dbias, context, problem.sums);
  problem.dx_scale = gradients.dx_scale * problem.terms.x_scale;
  problem.extent = operands.finish();
  return problem;
}

ActivationForward prepare(const ActivationInputs& inputs, const Output& y) {
  const auto [gate, up] = halves("x", inputs.x, inputs.up, is_packed(inputs));
  ActivationForward problem;
  Operands operands("x", gate);
  add_inputs(inputs, gate, up, operands, problem);
  operands.sink(y, gate.dtype, problem.sink);
  problem.extent = operands.finish();
  return problem;
}

ActivationBackward prepare(const ActivationInputs& inputs, const ActivationGradients& gradients,
                           const Context& context) {
  const auto [gate, up] = halves("x", inputs.x, inputs.up, is_packed(inputs));
  const auto [dgate, dup] = halves("dx", gradients.dx, gradients.dup, is_packed(inputs));
  ActivationBackward problem;
  Operands operands("x", gate);
  add_inputs(inputs, gate, up, operands, problem);
  require_present("dy", gradients.dy);
  require_absent("dup", gradients.dup.present() && !inputs.up.present(), "without up");
  require_absent("dbias", gradients.dbias.present() && inputs.gated, "when gated");
  operands.rows("dy", gradients.dy, Use::read, problem.dy);
  operands.rows("dx", dgate, Use::write, problem.dgate);
  operands.rows("dup", dup, Use::write, problem.dup);
  operands.column_sums({}, gradients.dbias, context, problem.sums);
  problem.extent = operands.finish();
  return problem;
}

ActivationForward prepare_quantize(const ConstView& x, const Fp8Tensor& out) {
  ActivationForward problem;
  Operands operands("x", x);
  require_present("fp8.data", out.data);
  operands.rows("x", x, Use::read, problem.gate);
  operands.sink({.fp8 = out}, x.dtype, problem.sink);
  problem.activated = false;
  problem.extent = operands.finish();
  return problem;
}

Dequantize prepare_dequantize(const ConstFp8Tensor& quantized, const View& out) {
  Dequantize problem;
  Operands operands("fp8.data", quantized.data);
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

}  // namespace fusenorm
