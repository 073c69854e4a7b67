// The token mixers of hybrid models. docs/mixers.md is their manual.
//
// A call has N sequences: the B rows of its batch, or those that `cu_seqlens` (dense int32 [N + 1],
// on the device, rising from 0 to T) cuts from a batch of one row. An absent state, or an absent
// gradient of a result, stands for zeros. No output may overlap an input.
#pragma once

#include <cstddef>
#include <fusenorm/context.hpp>
#include <fusenorm/view.hpp>

namespace fusenorm {

struct ConvInputs {
  ConstView x{};       // [B, T, C]
  ConstView weight{};  // [C, K], with K from 1 to 8
  ConstView bias{};    // optional; [C]
  ConstView state{};  // optional; the K - 1 inputs before each sequence: [N, K - 1, C] of x's dtype
  ConstView cu_seqlens{};
  bool silu = false;
};

// Both have x's dtype.
struct ConvOutputs {
  View y{};
  View final_state{};  // optional
};

// Absent outputs are not computed. All but dweight and dbias have x's dtype.
struct ConvGradients {
  ConstView dy{}, dfinal_state{};
  View dx{}, dweight{}, dbias{}, dstate{};
};

// For the backward pass, if it computes dweight or dbias.
std::size_t conv_workspace_bytes(const ConvInputs& inputs);

void causal_conv1d_forward(const ConvInputs& inputs, const ConvOutputs& outputs,
                           const Context& context = {});
void causal_conv1d_backward(const ConvInputs& inputs, const ConvGradients& gradients,
                            const Context& context = {});

// With `beta` this is the gated delta rule, and without it Mamba2's scan.
struct RecurrenceInputs {
  ConstView q{}, k{};  // [B, T, Hk, Dk], with Dk from 1 to 256
  ConstView v{};       // [B, T, Hv, Dv] of their dtype, with Dv from 1 to 256; Hk divides Hv
  ConstView g{};       // [B, T, Hv]: the decay's logarithm
  ConstView beta{};    // optional; [B, T, Hv]
  ConstView state{};   // optional; float32 [N, Hv, Dk, Dv]
  ConstView cu_seqlens{};
  float scale = 1;
  bool normalize_qk = false;
};

struct RecurrenceOutputs {
  View out{};          // like v
  View final_state{};  // optional
};

// Each has the shape and dtype of its tensor. dstate is optional, and dbeta comes with beta.
struct RecurrenceGradients {
  ConstView dout{}, dfinal_state{};
  View dq{}, dk{}, dv{}, dg{}, dbeta{}, dstate{};
};

// For the forward pass, or for the backward pass, which needs nothing that the forward one left.
std::size_t recurrence_workspace_bytes(Device device, const RecurrenceInputs& inputs,
                                       bool backward);

void gated_recurrence_forward(const RecurrenceInputs& inputs, const RecurrenceOutputs& outputs,
                              const Context& context = {});
void gated_recurrence_backward(const RecurrenceInputs& inputs, const RecurrenceGradients& gradients,
                               const Context& context = {});

}  // namespace fusenorm
