// The kernels of the losses, as python/fusenorm/_ops/loss calls them.
#include "python/call.hpp"

namespace fusenorm::python {
namespace {

enum class Kind : std::uint8_t { none, sum, mean };  // the first of the record's

LossInputs inputs_of(const Call& call) {
  return {.logits = call.view("logits"),
          .labels = call.column("labels"),
          .ignore_index = call.integer("ignore_index"),
          .logit_scale = call.number("logit_scale"),
          .softcap = call.optional_number("softcap"),
          .temperature = call.number("temperature"),
          .label_smoothing = call.number("label_smoothing"),
          .z_loss = call.number("z_loss")};
}

bool reduces(const Call& call) {
  const auto kind = call.choice<Kind>("kind");
  return kind == Kind::sum || kind == Kind::mean;
}

void forward(Call& call) {
  const LossInputs inputs = inputs_of(call);
  LossOutputs outputs{.loss = call.column("loss"),
                      .log_prob = call.column("log_prob"),
                      .entropy = call.column("entropy"),
                      .logsumexp = call.column("logsumexp"),
                      .argmax = call.column("argmax"),
                      .mean_logit = call.column("mean_logit"),
                      .max_logit = call.column("max_logit"),
                      .statistics = call.view("statistics"),
                      .count = call.column("count")};
  if (reduces(call)) {
    (call.choice<Kind>("kind") == Kind::sum ? outputs.sum : outputs.mean) = outputs.loss;
    outputs.loss = call.scratch_like({.rank = inputs.labels.rank, .shape = inputs.labels.shape});
  }
  call.run(loss_forward, inputs, outputs);
}

// That of a sum or a mean is every token's.
ConstView dloss_of(const Call& call, const LossInputs& inputs) {
  const ConstView dloss = call.column("dloss");
  if (!reduces(call) || dloss.rank != 1 || dloss.shape[0] != 1) return dloss;
  return {dloss.data, dloss.dtype, inputs.labels.rank, inputs.labels.shape};
}

void backward(Call& call) {
  const LossInputs inputs = inputs_of(call);
  const LossGradients gradients{.statistics = call.view("statistics"),
                                .dloss = dloss_of(call, inputs),
                                .dlog_prob = call.column("dlog_prob"),
                                .dentropy = call.column("dentropy"),
                                .dlogsumexp = call.column("dlogsumexp"),
                                .dmean_logit = call.column("dmean_logit"),
                                .divisor = call.column("count"),
                                .dlogits = call.view("dlogits")};
  call.run(loss_backward, inputs, gradients);
}

void both(Call& call) {
  const LossInputs inputs = inputs_of(call);
  call.run(loss_and_gradient, inputs, dloss_of(call, inputs), call.column("count"),
           call.column("loss"), call.view("statistics"), call.view("dlogits"));
}

const Binding both_binding("loss_and_gradient", both);
const Binding forward_binding("loss", forward);
const Binding backward_binding("loss_backward", backward);

}  // namespace
}  // namespace fusenorm::python
