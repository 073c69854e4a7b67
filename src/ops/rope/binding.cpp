// The kernels of qk_norm_rope, as python/fusenorm/_ops/rope calls them.
#include "python/call.hpp"

namespace fusenorm::python {
namespace {

RopeInputs inputs_of(const Call& call) {
  return {.q = call.view("q"),
          .k = call.view("k"),
          .q_weight = call.view("q_weight"),
          .k_weight = call.view("k_weight"),
          .cos = call.view("cos"),
          .sin = call.view("sin"),
          .eps = call.number("eps"),
          .weight_offset = call.number("weight_offset"),
          .round_before_weight = call.flag("round_before_weight"),
          .interleaved = call.flag("interleaved"),
          .normalise = call.flag("normalise")};
}

void forward(Call& call) {
  const RopeOutputs outputs{.q = call.view("q_out"),
                            .k = call.view("k_out"),
                            .q_statistics = call.view("q_statistics"),
                            .k_statistics = call.view("k_statistics")};
  call.run(rope_forward, inputs_of(call), outputs);
}

void backward(Call& call) {
  const RopeInputs inputs = inputs_of(call);
  const RopeGradients gradients{.dq_out = call.view("dq_out"),
                                .dk_out = call.view("dk_out"),
                                .q_statistics = call.view("q_statistics"),
                                .k_statistics = call.view("k_statistics"),
                                .dq = call.view("dq"),
                                .dk = call.view("dk"),
                                .dq_weight = call.view("dq_weight"),
                                .dk_weight = call.view("dk_weight")};
  if (gradients.dq_weight.present() || gradients.dk_weight.present()) {
    call.add_workspace(rope_workspace_bytes(call.context.device, inputs));
  }
  call.run(rope_backward, inputs, gradients);
}

const Binding forward_binding("rope", forward);
const Binding backward_binding("rope_backward", backward);

}  // namespace
}  // namespace fusenorm::python
