#include "ops/gated_norm/problem.hpp"

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "ops/gated_norm/plan.hpp"

namespace fusenorm {
namespace {

void add_inputs(const GatedNormInputs& in, Operands& operands, GatedNorm& problem) {
  require_eps(in.eps);
  require_present("gate", in.gate);
  const int64_t width = in.x.shape[in.x.rank - 1];
  if (in.group < 0 || (in.group != 0 && width % in.group != 0)) {
    refuse("group", "a divisor of " + std::to_string(width), std::to_string(in.group));
  }
  operands.rows("x", in.x, Use::read, problem.terms.x);
  operands.rows("gate", in.gate, Use::read, problem.gate);
  operands.columns("weight", in.weight, Use::read, problem.weight);
  problem.slices = in.group == 0 ? 1 : width / in.group;
  problem.divisor = static_cast<float>(in.group == 0 ? width : in.group);
  problem.gate_first = in.gate_first;
}

void finish(Operands& operands, GatedNorm& problem) {
  problem.slice = problem.extent = operands.finish();
  problem.slice.width /= larger<int64_t>(problem.slices, 1);
}

}  // namespace

bool casts_across_slices(const GatedNormInputs& inputs, const Fp8Tensor& fp8) {
  const Fp8Options& options = fp8.options;
  const bool sliced =
      inputs.x.present() && inputs.group > 0 && inputs.group < inputs.x.shape[inputs.x.rank - 1];
  return sliced && fp8.data.present() && !options.fixed_scale &&
         (options.group == 0 || inputs.group % options.group != 0);
}

GatedNormForward prepare(const GatedNormInputs& inputs, const GatedNormOutputs& outputs) {
  GatedNormForward problem;
  Operands operands("x", inputs.x);
  add_inputs(inputs, operands, problem);
  operands.sink(outputs.y, inputs.x.dtype, problem.sink);
  if (casts_across_slices(inputs, outputs.y.fp8)) {
    refuse("group", "a multiple of the FP8 group", std::to_string(inputs.group));
  }
  problem.statistics = operands.statistics(outputs.statistics, Use::write, problem.slices);
  problem.eps = inputs.eps;
  problem.round_before_weight = inputs.round_before_weight;
  finish(operands, problem);
  return problem;
}

GatedNormBackward prepare(const GatedNormInputs& inputs, const GatedNormGradients& gradients,
                          const Context& context) {
  GatedNormBackward problem;
  Operands operands("x", inputs.x);
  add_inputs(inputs, operands, problem);
  require_present("dy", gradients.dy);
  require_present("statistics", gradients.statistics);
  operands.rows("dy", gradients.dy, Use::read, problem.dy);
  operands.rows("dx", gradients.dx, Use::write, problem.dx);
  operands.rows("dgate", gradients.dgate, Use::write, problem.dgate);
  problem.statistics = operands.statistics(gradients.statistics, Use::read, problem.slices);
  operands.column_sums(gradients.dweight, {}, context, problem.sums);
  finish(operands, problem);
  return problem;
}

void gated_norm_forward(const GatedNormInputs& inputs, const GatedNormOutputs& outputs,
                        const Context& context) {
  run(prepare(inputs, outputs), context);
}

void gated_norm_backward(const GatedNormInputs& inputs, const GatedNormGradients& gradients,
                         const Context& context) {
  run(prepare(inputs, gradients, context), context);
}

}  // namespace fusenorm
