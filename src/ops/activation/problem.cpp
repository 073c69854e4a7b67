#include "ops/activation/problem.hpp"

#include <limits>
#include <utility>

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "ops/activation/plan.hpp"

namespace fusenorm {
namespace {

bool is_packed(const ActivationInputs& in) { return in.gated && !in.up.present(); }

// The gate's and up's views of a tensor, which are its halves if it is packed.
std::pair<ConstView, ConstView> halves(const char* name, const ConstView& x, const ConstView& up,
                                       const ActivationInputs& in) {
  if (!is_packed(in) || !x.present()) return {x, up};
  require_well_formed(name, x);
  const int last = x.rank - 1;
  if (x.shape[last] % 2 != 0) refuse(name, "an even width", std::to_string(x.shape[last]));
  ConstView first = x;
  first.shape[last] /= 2;
  if (in.interleaved && first.shape[last] > 1) first.strides[last] *= 2;
  ConstView second = first;
  const int64_t skipped =
      in.interleaved ? smaller<int64_t>(first.shape[last], 1) : first.shape[last];
  if (x.data != nullptr)
    second.data = static_cast<const char*>(x.data) + skipped * x.strides[last] * size_of(x.dtype);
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

  require_finite("alpha", in.alpha);
  require_finite("up_offset", in.up_offset);
  require_absent("alpha", in.alpha != 1 && in.kind != Activation::silu, "but for SiLU");
  require_absent("interleaved", in.interleaved && in.up.present(), "with up");
  problem.gating = {problem.limit, in.alpha, in.up_offset == 0 ? -0.0F : in.up_offset};
  problem.interleaved = in.interleaved;
  problem.round_activation = in.round_activation;
  problem.has_options = in.alpha != 1 || in.up_offset != 0 || in.interleaved ||
                        in.round_activation || in.counts.present();
  require_absent("options", problem.has_options && !in.gated, "unless gated");
}

// Returns the number of matrices that the rows make.
int64_t add_counts(const ActivationInputs& in, const Output& y, Operands& operands,
                   ActivationForward& problem) {
  if (!in.counts.present()) return 1;
  if (in.x.rank != 3) refuse("x", "3 dimensions with counts", std::to_string(in.x.rank));
  require_absent("counts", y.fp8.data.present() && y.fp8.options.layout == ScaleLayout::mx,
                 "with the mx layout");
  const ConstView like{.dtype = DType::int32, .rank = 1, .shape = {in.x.shape[0]}};
  problem.counts = reinterpret_cast<std::int32_t*>(
      operands.dense_tensor("counts", in.counts, Use::read, like, 4));
  problem.experts = in.x.shape[0];
  problem.rows_each = in.x.shape[1];
  return larger<int64_t>(in.x.shape[0], 1);
}

}  // namespace

ActivationForward prepare(const ActivationInputs& inputs, const Output& y) {
  const auto [gate, up] = halves("x", inputs.x, inputs.up, inputs);
  ActivationForward problem;
  Operands operands("x", gate);
  add_inputs(inputs, gate, up, operands, problem);
  operands.sink(y, gate.dtype, problem.sink, add_counts(inputs, y, operands, problem));
  problem.extent = operands.finish();
  return problem;
}

ActivationBackward prepare(const ActivationInputs& inputs, const ActivationGradients& gradients,
                           const Context& context) {
  const auto [gate, up] = halves("x", inputs.x, inputs.up, inputs);
  const auto [dgate, dup] = halves("dx", gradients.dx, gradients.dup, inputs);
  ActivationBackward problem;
  Operands operands("x", gate);
  add_inputs(inputs, gate, up, operands, problem);
  require_present("dy", gradients.dy);
  require_absent("dup", gradients.dup.present() && !inputs.up.present(), "without up");
  require_absent("dbias", gradients.dbias.present() && inputs.gated, "when gated");
  require_absent("y", gradients.y.present() && !inputs.gated, "unless gated");
  require_absent("y", gradients.y.present() && problem.has_options, "with the rarer options");
  require_absent("counts", inputs.counts.present(), "in backward");
  const bool scaled = gradients.row_scale.present();
  require_absent("row_scale", scaled && !inputs.gated, "unless gated");
  require_absent("row_scale", scaled && problem.has_options, "with the rarer options");
  require_absent("row_scale", scaled && gate.shape[gate.rank - 1] == 0, "for rows without columns");
  require_absent("drow_scale", gradients.drow_scale.present() && !scaled, "without row_scale");
  operands.numbers("row_scale", gradients.row_scale, Use::read, problem.row_scale);
  operands.numbers("drow_scale", gradients.drow_scale, Use::write, problem.drow_scale);
  operands.rows("dy", gradients.dy, Use::read, problem.dy);
  operands.rows("dx", dgate, Use::write, problem.dgate);
  operands.rows("dup", dup, Use::write, problem.dup);
  operands.rows("y", gradients.y, Use::write, problem.y);
  operands.column_sums({}, gradients.dbias, context, problem.sums);
  problem.extent = operands.finish();
  return problem;
}

void activation_forward(const ActivationInputs& inputs, const Output& y, const Context& context) {
  run(prepare(inputs, y), context);
}

void activation_backward(const ActivationInputs& inputs, const ActivationGradients& gradients,
                         const Context& context) {
  run(prepare(inputs, gradients, context), context);
}

}  // namespace fusenorm
