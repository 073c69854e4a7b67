// act(gate) * up, and act(x + bias).
#pragma once

#include <cstdint>
#include <fusenorm/context.hpp>
#include <fusenorm/fp8.hpp>
#include <fusenorm/view.hpp>
#include <optional>

namespace fusenorm {

enum class Activation : std::uint8_t { silu, gelu, gelu_tanh, relu, relu_squared };

struct ActivationInputs {
  Activation kind = Activation::silu;
  bool gated = true;
  ConstView x{};                 // the gate; when gated and `up` is absent, [gate | up]
  ConstView up{};                // gated only; x's dtype
  ConstView bias{};              // not gated only; [width]
  std::optional<float> limit{};  // gated only: clamps the gate from above and up from both sides
  // The rest are for gated calls, and exclude the gradients' `y`.
  float alpha = 1;                // SiLU only: gate * sigmoid(alpha * gate)
  float up_offset = 0;            // added to up, after the clamp
  bool interleaved = false;       // a packed x has the gate in even columns, and up in odd ones
  bool round_activation = false;  // to x's dtype, before the product
  // Forward only: dense int32 [E], for an x of [E, T, width]. Only each expert's first so many rows
  // are read or written. Each expert has scales of its own, laid out for T rows; not in `mx`.
  ConstView counts{};
};

// Absent outputs are not computed. dbias needs a workspace.
struct ActivationGradients {
  ConstView dy{};
  View dx{};  // x's shape, so both halves when x is packed
  View dup{};
  View dbias{};
  View y{};  // gated only: the forward result again, for a caller that did not keep it
  // Gated only, and without the rarer options: float32 [..., 1]. The forward result, of which dy
  // is the gradient and y a copy, is then act(gate) * up * row_scale. An expert's weight is one.
  ConstView row_scale{};
  View drow_scale{};
};

void activation_forward(const ActivationInputs& inputs, const Output& y,
                        const Context& context = {});
void activation_backward(const ActivationInputs& inputs, const ActivationGradients& gradients,
                         const Context& context = {});

}  // namespace fusenorm
