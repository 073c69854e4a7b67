// RMSNorm with a SiLU gate after it or before it.
#pragma once

#include <cstdint>
#include <fusenorm/context.hpp>
#include <fusenorm/fp8.hpp>
#include <fusenorm/view.hpp>

namespace fusenorm {

struct GatedNormInputs {
  ConstView x{}, gate{};
  ConstView weight{};  // optional; [width]
  float eps = 1e-6F;
  bool gate_first = false;  // norm(x * silu(gate)), not norm(x) * silu(gate)
  std::int64_t group = 0;   // normalise slices of this width, a divisor of the row's; 0 is the row
  bool round_before_weight = false;
};

struct GatedNormOutputs {
  Output y{};         // an FP8 group may not reach across two slices
  View statistics{};  // optional, for the backward pass: dense float32 [..., slices]
};

// Absent outputs are not computed. dweight needs a workspace.
struct GatedNormGradients {
  ConstView dy{};
  ConstView statistics{};
  View dx{}, dgate{}, dweight{};
};

void gated_norm_forward(const GatedNormInputs& inputs, const GatedNormOutputs& outputs,
                        const Context& context = {});
void gated_norm_backward(const GatedNormInputs& inputs, const GatedNormGradients& gradients,
                         const Context& context = {});

}  // namespace fusenorm
