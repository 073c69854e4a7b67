// RMSNorm, LayerNorm and L2 norm over the last dimension.
#pragma once

#include <cstdint>
#include <fusenorm/context.hpp>
#include <fusenorm/fp8.hpp>
#include <fusenorm/view.hpp>
#include <optional>

namespace fusenorm {

enum class Norm : std::uint8_t { rms, layer, l2 };

// What both directions read. Only x is required.
struct NormInputs {
  Norm kind = Norm::rms;
  ConstView x{};
  ConstView x2{};        // normalise x + x2; x's dtype
  ConstView residual{};  // x's dtype or float32
  ConstView weight{};    // [width]
  ConstView bias{};      // [width]
  float eps = 1e-6F;
  std::optional<float> x_scale{};  // normalise x * x_scale; excludes x2
  float weight_offset = 0.0F;
  float out_scale = 1.0F;
  bool round_before_weight = false;
  bool round_sum = true;
  // The modulation. Each is [width], or has x's rank and width and other sizes that are 1 or x's.
  ConstView shift{};  // y * (1 + scale) + shift, after the bias
  ConstView scale{};
  ConstView gate{};  // the new residual is x * gate + residual
};

// An output may be exactly an input with the same element size; any other overlap is refused.
struct NormOutputs {
  Output y{};           // may be absent if new_residual alone is wanted
  View new_residual{};  // optional; residual's dtype
  // Optional, for the backward pass: dense float32 [..., 1] holding r, or for Norm::layer
  // [..., 2] holding r and the mean.
  View statistics{};
};

// Absent outputs are not computed. dweight and dbias need a workspace.
struct NormGradients {
  ConstView dy{};
  ConstView dnew_residual{};  // optional
  ConstView statistics{};     // as norm_forward wrote them
  View dx{};                  // also x2's gradient
  View dresidual{};
  View dweight{};
  View dbias{};
  // Multiplies dx, on top of x_scale. A caller that kept the new residual alone passes it as x,
  // and the forward pass's x_scale here.
  float dx_scale = 1.0F;
  // The rest are for modulation, with which dy may be absent if dnew_residual is not. Without a
  // residual among the inputs, `gate` only multiplies dx.
  ConstView new_residual{};  // the row that was normalised, if kept; x then serves dgate alone
  // Each has x's shape; or is dense, with x's first few sizes and then ones, and holds a sum for
  // each sample. All sums are over the same samples. They need `norm_workspace_bytes`.
  View dscale{}, dshift{}, dgate{};
};

std::size_t norm_workspace_bytes(Device device, const NormInputs& inputs,
                                 const NormGradients& gradients);

void norm_forward(const NormInputs& inputs, const NormOutputs& outputs,
                  const Context& context = {});
void norm_backward(const NormInputs& inputs, const NormGradients& gradients,
                   const Context& context = {});

}  // namespace fusenorm
