// The kernels of gated_rms_norm, as python/fusenorm/_ops/gated_norm calls them.
#include "ops/gated_norm/problem.hpp"
#include "python/call.hpp"

namespace fusenorm::python {
namespace {

GatedNormInputs inputs_of(const Call& call) {
  return {.x = call.view("x"),
          .gate = call.view("gate"),
          .weight = call.view("weight"),
          .eps = call.number("eps"),
          .gate_first = call.flag("gate_first"),
          .group = call.integer("slice_width"),
          .round_before_weight = call.flag("round_before_weight")};
}

void forward(Call& call) {
  const GatedNormInputs inputs = inputs_of(call);
  GatedNormOutputs outputs{.y = call.output(inputs.x.dtype), .statistics = call.view("statistics")};
  if (!casts_across_slices(inputs, outputs.y.fp8))
    return call.run(gated_norm_forward, inputs, outputs);
  // Different blocks hold the slices, so the cast is a kernel of its own.
  const Fp8Tensor fp8 = std::exchange(outputs.y.fp8, {});
  if (!outputs.y.plain.present()) outputs.y.plain = call.scratch_like(inputs.x);
  call.run(gated_norm_forward, inputs, outputs);
  call.run(quantize, outputs.y.plain, fp8);
}

void backward(Call& call) {
  const GatedNormGradients gradients{.dy = call.view("dy"),
                                     .statistics = call.view("statistics"),
                                     .dx = call.view("dx"),
                                     .dgate = call.view("dgate"),
                                     .dweight = call.view("dweight")};
  call.add_workspace(gradients.dy, {&gradients.dweight});
  call.run(gated_norm_backward, inputs_of(call), gradients);
}

const Binding forward_binding("gated_norm", forward);
const Binding backward_binding("gated_norm_backward", backward);

}  // namespace
}  // namespace fusenorm::python
