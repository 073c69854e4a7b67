// Cross-entropy, log-probabilities and entropy, from logits whose last dimension is the classes.
//
// With z = softcap * tanh(logits * logit_scale / softcap) / temperature, L = logsumexp(z) and
// p = exp(z - L). A view with one number for each token is [..., 1], at any strides, and float32
// unless noted.
#pragma once

#include <cstdint>
#include <fusenorm/context.hpp>
#include <fusenorm/view.hpp>
#include <optional>

namespace fusenorm {

struct LossInputs {
  ConstView logits{};
  // int64 or int32, one for each token. One that is neither a class nor `ignore_index` is refused
  // on the CPU. On a GPU it makes that token's results and gradient NaN.
  ConstView labels{};
  std::int64_t ignore_index = -100;
  float logit_scale = 1;
  std::optional<float> softcap{};
  float temperature = 1;
  float label_smoothing = 0;
  float z_loss = 0;
};

// Absent outputs are not computed. With `loss` alone, an ignored token's logits are not read.
struct LossOutputs {
  View loss{};      // cross-entropy, with smoothing and z_loss * L * L; 0 if ignored
  View log_prob{};  // z[label] - L; 0 if ignored
  View entropy{}, logsumexp{};
  View argmax{};                   // int64: the first NaN, or the first of equals
  View mean_logit{}, max_logit{};  // of z
  View statistics{};               // for the backward pass: dense float32 [..., 3]
  // Each float32 [1]. They need `loss`. `count` is the number of labels that are not ignored.
  View sum{}, mean{}, count{};
};

// An absent gradient counts as zero. For that of `sum` or `mean`, give `dloss` strides of zero.
struct LossGradients {
  ConstView statistics{};
  ConstView dloss{}, dlog_prob{}, dentropy{}, dlogsumexp{}, dmean_logit{};
  ConstView divisor{};  // optional float32 [1], which divides dloss: `count`, for a mean
  View dlogits{};       // may be exactly the logits
};

void loss_forward(const LossInputs& inputs, const LossOutputs& outputs,
                  const Context& context = {});
void loss_backward(const LossInputs& inputs, const LossGradients& gradients,
                   const Context& context = {});

// Both at once, for a `dloss` that is known beforehand. The views are those of the structs above.
// Without a cap or smoothing, a GPU reads bfloat16 logits once, if the classes are a multiple of 8
// that its clusters can hold. It then sums in an order of its own, so a last place may differ.
void loss_and_gradient(const LossInputs& inputs, const ConstView& dloss, const ConstView& divisor,
                       const View& loss, const View& statistics, const View& dlogits,
                       const Context& context = {});

}  // namespace fusenorm
