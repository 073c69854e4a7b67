#include "ops/norm/problem.hpp"

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "ops/modulation/problem.hpp"
#include "ops/norm/plan.hpp"

namespace fusenorm {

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

void add_forward(const NormInputs& inputs, const NormOutputs& outputs, Operands& operands,
                 NormForward& problem) {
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
}

NormForward prepare(const NormInputs& inputs, const NormOutputs& outputs) {
  NormForward problem;
  Operands operands("x", inputs.x);
  add_forward(inputs, outputs, operands, problem);
  operands.rows("shift", inputs.shift, Use::read, problem.shift);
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

void norm_forward(const NormInputs& inputs, const NormOutputs& outputs, const Context& context) {
  if (is_modulated(inputs)) return modulated_forward(inputs, outputs, context);
  run(prepare(inputs, outputs), context);
}

void norm_backward(const NormInputs& inputs, const NormGradients& gradients,
                   const Context& context) {
  if (is_modulated(inputs, gradients)) return modulated_backward(inputs, gradients, context);
  run(prepare(inputs, gradients, context), context);
}

}  // namespace fusenorm
