// The kernels of the modulated norms, as python/fusenorm/_ops/norm calls them.
#include "ops/norm/binding.hpp"

namespace fusenorm::python {
namespace {

NormInputs modulated(NormInputs inputs, const Call& call) {
  inputs.scale = call.view("scale_by");
  inputs.gate = call.view("gate");
  return inputs;
}

void forward(Call& call) {
  call.run(norm_forward, modulated(forward_inputs(call), call), outputs_of_norm(call));
}

void backward(Call& call) {
  NormInputs inputs = modulated(shared_inputs(call), call);
  inputs.bias = call.view("bias");
  NormGradients gradients = gradients_of_norm(call);
  gradients.new_residual = call.view("normalised");
  gradients.dscale = call.view("dscale_by");
  gradients.dshift = call.view("dshift");
  gradients.dgate = call.view("dgate");
  call.add_workspace(norm_workspace_bytes(call.context.device, inputs, gradients));
  call.run(norm_backward, inputs, gradients);
}

void gated_add(Call& call) {
  const NormInputs inputs{
      .x = call.view("x"), .residual = call.view("residual"), .gate = call.view("gate")};
  call.run(norm_forward, inputs, NormOutputs{.new_residual = call.view("new_residual")});
}

const Binding forward_binding("modulated_norm", forward);
const Binding backward_binding("modulated_norm_backward", backward);
const Binding add_binding("gated_add", gated_add);

}  // namespace
}  // namespace fusenorm::python
