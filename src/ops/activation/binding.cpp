// The kernels of the activations, as python/fusenorm/_ops/activation calls them.
#include "python/call.hpp"

namespace fusenorm::python {
namespace {

ActivationInputs inputs_of(const Call& call) {
  return {.kind = call.choice<Activation>("kind"),
          .gated = call.flag("gated"),
          .x = call.view("x"),
          .up = call.view("up"),
          .bias = call.view("bias"),
          .limit = call.optional_number("limit"),
          .alpha = call.number("alpha"),
          .up_offset = call.number("up_offset"),
          .interleaved = call.flag("interleaved"),
          .round_activation = call.flag("round_activation")};
}

void forward(Call& call) {
  ActivationInputs inputs = inputs_of(call);
  inputs.counts = call.view("counts");
  call.run(activation_forward, inputs, call.output(inputs.x.dtype));
}

// `gradients` has what only some of the records do.
void backward_into(Call& call, ActivationGradients gradients) {
  gradients.dy = call.view("dy");
  gradients.dx = call.view("dx");
  gradients.dup = call.view("dup");
  gradients.dbias = call.view("dbias");
  call.add_workspace(gradients.dy, {&gradients.dbias});
  call.run(activation_backward, inputs_of(call), gradients);
}

void backward(Call& call) { backward_into(call, {}); }
void backward_and_result(Call& call) { backward_into(call, {.y = call.view("y")}); }

void scaled_backward(Call& call) {
  backward_into(call, {.y = call.view("y"),
                       .row_scale = call.view("row_scale"),
                       .drow_scale = call.view("drow_scale")});
}

const Binding forward_binding("activation", forward);
const Binding backward_binding("activation_backward", backward);
const Binding result_binding("activation_backward_and_result", backward_and_result);
const Binding scaled_binding("scaled_activation_backward", scaled_backward);

}  // namespace
}  // namespace fusenorm::python
