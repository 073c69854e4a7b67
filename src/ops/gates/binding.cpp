// The mixers' gates, as steps.py and scaling.py in python/fusenorm/_ops/mixers call them.
#include "ops/gates/problem.hpp"
#include "python/call.hpp"

namespace fusenorm::python {
namespace {

void convolve(Call& call) {
  const ConvStepArguments arguments{.x = call.view("x"),
                                    .weight = call.view("weight"),
                                    .bias = call.view("bias"),
                                    .address = call.view("address"),
                                    .state_dtype = call.dtype("state_dtype"),
                                    .silu = call.flag("silu")};
  call.run(conv_step, arguments, call.view("y"));
}

void recur(Call& call) {
  const RecurrenceStepArguments arguments{.q = call.view("q"),
                                          .k = call.view("k"),
                                          .v = call.view("v"),
                                          .g = call.view("g"),
                                          .beta = call.view("beta"),
                                          .log_rates = call.view("log_rates"),
                                          .bias = call.view("bias"),
                                          .skip = call.view("skip"),
                                          .address = call.view("address"),
                                          .normalize_qk = call.flag("normalize_qk"),
                                          .beta_is_logit = call.flag("beta_is_logit")};
  call.run(recurrence_step, arguments, call.view("y"));
}

void scale(Call& call) {
  call.run(scale_heads, call.view("x"), call.view("factors"), call.view("addend"), call.view("y"),
           View{});
}

void scale_backward(Call& call) {
  call.run(scale_heads, call.view("dy"), call.view("factors"), call.view("x"), call.view("dx"),
           call.view("dfactors"));
}

const Binding scale_binding("scale_heads", scale);
const Binding scale_backward_binding("scale_heads_backward", scale_backward);
const Binding conv_binding("conv_step", convolve);
const Binding recurrence_binding("recurrence_step", recur);

}  // namespace
}  // namespace fusenorm::python
