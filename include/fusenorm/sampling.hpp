// Temperature, top-k, top-p and min-p for sampling. docs/numerics.md defines what is kept.
#pragma once

#include <cstdint>
#include <fusenorm/context.hpp>
#include <fusenorm/view.hpp>

namespace fusenorm {

struct FilterInputs {
  ConstView logits{};  // [..., classes], with at most 2^24 classes

  // Each of these that is present replaces its number below, with one value a row: [..., 1].
  // `top_ks` are int32 or int64, and the others floats.
  ConstView temperatures{}, top_ks{}, top_ps{}, min_ps{};

  double temperature = 1;
  std::int64_t top_k = 0;  // 0 keeps all
  float top_p = 1;
  float min_p = 0;
};

struct FilterOutputs {
  View scores{};  // float32: the logits over the temperature, and -inf where they are cut
  View kept{};    // optional, for the backward pass: dense uint8 of the same shape, 0 where cut
};

struct FilterGradients {
  ConstView dscores{};
  ConstView kept{};
  ConstView temperatures{};  // as in the forward pass
  View dlogits{};
  double temperature = 1;
};

void filter_logits(const FilterInputs& inputs, const FilterOutputs& outputs,
                   const Context& context = {});

void filter_logits_backward(const FilterGradients& gradients, const Context& context = {});

}  // namespace fusenorm
