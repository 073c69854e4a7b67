#include "ops/loss/problem.hpp"

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "ops/loss/plan.hpp"

namespace fusenorm {
namespace {

constexpr int64_t class_limit = int64_t{1} << 30;  // the kernels count classes in 32 bits
constexpr float least_divisor = 1e-30F;

void add_inputs(const LossInputs& in, Operands& operands, Loss& problem) {
  const int64_t classes = in.logits.shape[in.logits.rank - 1];
  if (classes < 1 || classes >= class_limit) {
    refuse("logits", "at least one class and under 2^30", std::to_string(classes));
  }
  require_present("labels", in.labels);
  require_finite("logit_scale", in.logit_scale);
  require_within("softcap", in.softcap.value_or(1), least_divisor);
  require_within("temperature", in.temperature, least_divisor);
  require_within("label_smoothing", in.label_smoothing, 0, 1);
  require_within("z_loss", in.z_loss, 0);
  operands.rows("logits", in.logits, Use::read, problem.logits);
  operands.numbers("labels", in.labels, Use::read, problem.labels, DType::int64, DType::int32);
  problem.ignore_index = in.ignore_index;
  problem.capped = in.softcap.has_value();
  problem.inner = in.logit_scale / in.softcap.value_or(1);
  problem.outer = in.softcap.value_or(in.logit_scale) / in.temperature;
  problem.smoothing = in.label_smoothing;
  problem.z_loss = in.z_loss;
}

void finish(Operands& operands, const ConstView& statistics, Use use, const Context& context,
            Loss& problem) {
  constexpr int64_t floats = sizeof(LossStatistics) / sizeof(float);
  problem.statistics =
      reinterpret_cast<LossStatistics*>(operands.statistics(statistics, use, floats));
  problem.extent = operands.finish();
  if (context.device != Device::cpu) return;
  for (int64_t row = 0; row < problem.extent.rows; ++row) {
    if (!problem.is_stray(problem.label(row))) continue;
    refuse("labels",
           "0 to " + std::to_string(problem.extent.width - 1) + " or " +
               std::to_string(problem.ignore_index),
           std::to_string(problem.label(row)));
  }
}

}  // namespace

void loss_forward(const LossInputs& inputs, const LossOutputs& outputs, const Context& context) {
  LossForward problem;
  Operands operands("logits", inputs.logits);
  add_inputs(inputs, operands, problem);
  operands.numbers("loss", outputs.loss, Use::write, problem.loss);
  operands.numbers("log_prob", outputs.log_prob, Use::write, problem.log_prob);
  operands.numbers("entropy", outputs.entropy, Use::write, problem.entropy);
  operands.numbers("logsumexp", outputs.logsumexp, Use::write, problem.logsumexp);
  operands.numbers("argmax", outputs.argmax, Use::write, problem.argmax, DType::int64);
  operands.numbers("mean_logit", outputs.mean_logit, Use::write, problem.mean_logit);
  operands.numbers("max_logit", outputs.max_logit, Use::write, problem.max_logit);
  problem.reads_ignored = !problem.loss || problem.log_prob || problem.entropy ||
                          problem.logsumexp || problem.argmax || problem.mean_logit ||
                          problem.max_logit;
  LossTotal total{.sum = operands.scalar("sum", outputs.sum, Use::write),
                  .mean = operands.scalar("mean", outputs.mean, Use::write),
                  .count = operands.scalar("count", outputs.count, Use::write)};
  const bool reduces = total.sum != nullptr || total.mean != nullptr || total.count != nullptr;
  if (reduces) require_present("loss", outputs.loss);
  finish(operands, outputs.statistics, Use::write, context, problem);

  run(problem, context);
  total.tokens = static_cast<const Loss&>(problem);
  total.loss = problem.loss;
  if (reduces) run(total, context);
}

void loss_backward(const LossInputs& inputs, const LossGradients& gradients,
                   const Context& context) {
  LossBackward problem;
  Operands operands("logits", inputs.logits);
  add_inputs(inputs, operands, problem);
  require_present("statistics", gradients.statistics);
  require_present("dlogits", gradients.dlogits);
  operands.numbers("dloss", gradients.dloss, Use::read, problem.dloss);
  operands.numbers("dlog_prob", gradients.dlog_prob, Use::read, problem.dlog_prob);
  operands.numbers("dentropy", gradients.dentropy, Use::read, problem.dentropy);
  operands.numbers("dlogsumexp", gradients.dlogsumexp, Use::read, problem.dlogsumexp);
  operands.numbers("dmean_logit", gradients.dmean_logit, Use::read, problem.dmean_logit);
  problem.divisor = operands.scalar("divisor", gradients.divisor, Use::read);
  operands.rows("dlogits", gradients.dlogits, Use::write, problem.dlogits);
  finish(operands, gradients.statistics, Use::read, context, problem);
  run(problem, context);
}

void loss_and_gradient(const LossInputs& inputs, const ConstView& dloss, const ConstView& divisor,
                       const View& loss, const View& statistics, const View& dlogits,
                       const Context& context) {
  LossBoth problem;
  Operands operands("logits", inputs.logits);
  add_inputs(inputs, operands, problem);
  require_present("statistics", statistics);
  require_present("loss", loss);
  require_present("dlogits", dlogits);
  operands.numbers("dloss", dloss, Use::read, problem.dloss);
  problem.divisor = operands.scalar("divisor", divisor, Use::read);
  operands.numbers("loss", loss, Use::write, problem.forward.loss);
  operands.rows("dlogits", dlogits, Use::write, problem.dlogits);
  finish(operands, statistics, Use::write, context, problem);
  static_cast<Loss&>(problem.forward) = static_cast<const Loss&>(problem);
  run(problem, context);
}

}  // namespace fusenorm
