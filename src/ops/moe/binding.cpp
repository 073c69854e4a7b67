// The kernels of a mixture of experts, as python/fusenorm/_ops/moe calls them.
#include "python/call.hpp"

namespace fusenorm::python {
namespace {

Routing routing_of(const Call& call) { return {call.view("rows"), call.view("offsets")}; }

CombineInputs inputs_of(const Call& call) {
  return {call.view("y"), routing_of(call), call.view("weights")};
}

void route(Call& call) {
  call.run(moe_route, call.view("expert_ids"), call.view("rows"), call.view("offsets"));
}

void permute(Call& call) {
  const ConstView x = call.view("x");
  call.run(moe_permute, x, routing_of(call), call.output(x.dtype));
}

void combine(Call& call) { call.run(moe_combine_forward, inputs_of(call), call.view("out")); }

void combine_backward(Call& call) {
  const CombineGradients gradients{call.view("dout"), call.view("dy"), call.view("dweights")};
  call.run(moe_combine_backward, inputs_of(call), gradients);
}

void add_bias(Call& call) {
  call.run(moe_add_bias, call.view("y"), call.view("bias"), call.view("offsets"));
}

const Binding route_binding("moe_route", route);
const Binding permute_binding("moe_permute", permute);
const Binding combine_binding("moe_combine", combine);
const Binding combine_backward_binding("moe_combine_backward", combine_backward);
const Binding bias_binding("moe_add_bias", add_bias);

}  // namespace
}  // namespace fusenorm::python
