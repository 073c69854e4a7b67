// RMSNorm of each head of q and k, then rotary position embedding, in one kernel.
#pragma once

#include <fusenorm/context.hpp>
#include <fusenorm/view.hpp>

namespace fusenorm {

// With n the norm's output in q's dtype, the result is n * cos + rotate(n) * sin.
struct RopeInputs {
  ConstView q{}, k{};                // [..., heads, head_dim]; only their head counts may differ
  ConstView q_weight{}, k_weight{};  // optional; [head_dim], or [heads, head_dim]
  ConstView cos{}, sin{};            // [..., rotary_dim], where `...` broadcasts to q's
  float eps = 1e-6F;
  float weight_offset = 0.0F;
  bool round_before_weight = false;
  bool interleaved = false;  // pairs are columns 2i and 2i + 1, not the two halves
  bool normalise = true;     // if not, n is the input itself, and there are no weights
  // Optional, and for the forward pass only: int32 or int64 [...], which broadcasts to q's. cos and
  // sin are then tables [positions, rotary_dim]. A position outside them gives NaN.
  ConstView positions{};
};

// q and k may be exactly their inputs, up to a head_dim of 4096. Any other overlap is refused.
struct RopeOutputs {
  View q{}, k{};
  // Optional, for the backward pass: dense float32 [..., heads, 1].
  View q_statistics{}, k_statistics{};
};

// Absent outputs are not computed. The weights' gradients need a workspace.
struct RopeGradients {
  ConstView dq_out{}, dk_out{};  // either may be absent, and then the gradients of that side too
  ConstView q_statistics{}, k_statistics{};
  View dq{}, dk{};
  View dq_weight{}, dk_weight{};
};

// Enough for both weights' gradients. For weights of one dimension, so is `workspace_bytes` with
// the rows of q or of k, whichever has more.
std::size_t rope_workspace_bytes(Device device, const RopeInputs& inputs);

void rope_forward(const RopeInputs& inputs, const RopeOutputs& outputs,
                  const Context& context = {});
void rope_backward(const RopeInputs& inputs, const RopeGradients& gradients,
                   const Context& context = {});

}  // namespace fusenorm
