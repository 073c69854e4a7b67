// The kernels of the norms, as python/fusenorm/_ops/norm calls them.
#include "ops/norm/binding.hpp"

namespace fusenorm::python {

NormInputs shared_inputs(const Call& call) {
  return {.kind = call.choice<Norm>("kind"),
          .x = call.view("x"),
          .x2 = call.view("x2"),
          .residual = call.view("residual"),
          .weight = call.view("weight"),
          .eps = call.number("eps"),
          .x_scale = call.optional_number("x_scale"),
          .weight_offset = call.number("weight_offset"),
          .out_scale = call.number("out_scale"),
          .round_sum = call.flag("round_sum")};
}

NormInputs forward_inputs(const Call& call) {
  NormInputs inputs = shared_inputs(call);
  inputs.bias = call.view("bias");
  inputs.shift = call.view("shift");
  inputs.round_before_weight = call.flag("round_before_weight");
  return inputs;
}

NormOutputs outputs_of_norm(const Call& call) {
  return {.y = call.output(call.dtype("out_dtype")),
          .new_residual = call.view("new_residual"),
          .statistics = call.view("statistics")};
}

NormGradients gradients_of_norm(const Call& call) {
  return {.dy = call.view("dy"),
          .dnew_residual = call.view("dnew_residual"),
          .statistics = call.view("statistics"),
          .dx = call.view("dx"),
          .dresidual = call.view("dresidual"),
          .dweight = call.view("dweight"),
          .dbias = call.view("dbias"),
          .dx_scale = call.number("dx_scale")};
}

namespace {

void forward(Call& call) { call.run(norm_forward, forward_inputs(call), outputs_of_norm(call)); }

void backward(Call& call) {
  const NormGradients gradients = gradients_of_norm(call);
  call.add_workspace(gradients.dy, {&gradients.dweight, &gradients.dbias});
  call.run(norm_backward, shared_inputs(call), gradients);
}

void add(Call& call) {
  call.run(norm_forward, NormInputs{.x = call.view("x"), .residual = call.view("residual")},
           NormOutputs{.new_residual = call.view("new_residual")});
}

const Binding forward_binding("norm", forward);
const Binding backward_binding("norm_backward", backward);
const Binding add_binding("add", add);

}  // namespace
}  // namespace fusenorm::python
