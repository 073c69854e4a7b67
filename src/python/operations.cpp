// python/fusenorm/_C.pyi names each function's arguments, which are read here in that order:
// braced initialisers are evaluated left to right.
#include "python/operations.hpp"

#include "python/method.hpp"
#include "python/norm_shortcut.hpp"
#include "python/shortcut.hpp"

namespace fusenorm::python {
namespace {

ActivationInputs activation_inputs(Arguments& read) {
  return {.kind = read.choice<Activation>(),
          .gated = read.flag(),
          .x = read.view(),
          .up = read.view(),
          .bias = read.view(),
          .limit = read.optional_number()};
}

// In Python a result has x's dtype unless the call names another, whatever `out` it brings.
Output output(Arguments& read, const ConstView& x) {
  return {
      .plain = read.view(), .fp8 = read.fp8(), .dtype = read.optional_dtype().value_or(x.dtype)};
}

PyObject* call_norm_forward(Arguments& read) {
  const NormInputs inputs = norm_inputs(read);
  const NormOutputs outputs{
      .y = output(read, inputs.x), .new_residual = read.view(), .statistics = read.view()};
  return released(norm_forward, inputs, outputs, read.context());
}

PyObject* call_plain_and_differentiated(Arguments& read) {
  const Route route = route_for(read.rest());
  if (route == Route::through_operator) return Py_NewRef(Py_None);
  return PyBool_FromLong(static_cast<long>(route == Route::autograd));
}

PyObject* call_norm_backward(Arguments& read) {
  const NormInputs inputs = norm_inputs(read);
  const NormGradients gradients{.dy = read.view(),
                                .dnew_residual = read.view(),
                                .statistics = read.view(),
                                .dx = read.view(),
                                .dresidual = read.view(),
                                .dweight = read.view(),
                                .dbias = read.view(),
                                .dx_scale = read.number()};
  return released(norm_backward, inputs, gradients, read.context_with_workspace());
}

RopeInputs rope_inputs(Arguments& read) {
  return {.q = read.view(),
          .k = read.view(),
          .q_weight = read.view(),
          .k_weight = read.view(),
          .cos = read.view(),
          .sin = read.view(),
          .eps = read.number(),
          .weight_offset = read.number(),
          .round_before_weight = read.flag(),
          .interleaved = read.flag(),
          .normalise = read.flag()};
}

PyObject* call_rope_forward(Arguments& read) {
  const RopeInputs inputs = rope_inputs(read);
  const RopeOutputs outputs{
      .q = read.view(), .k = read.view(), .q_statistics = read.view(), .k_statistics = read.view()};
  return released(rope_forward, inputs, outputs, read.context());
}

PyObject* call_rope_backward(Arguments& read) {
  const RopeInputs inputs = rope_inputs(read);
  const RopeGradients gradients{.dq_out = read.view(),
                                .dk_out = read.view(),
                                .q_statistics = read.view(),
                                .k_statistics = read.view(),
                                .dq = read.view(),
                                .dk = read.view(),
                                .dq_weight = read.view(),
                                .dk_weight = read.view()};
  return released(rope_backward, inputs, gradients, read.context_with_workspace());
}

GatedNormInputs gated_norm_inputs(Arguments& read) {
  return {.x = read.view(),
          .gate = read.view(),
          .weight = read.view(),
          .eps = read.number(),
          .gate_first = read.flag(),
          .group = read.integer(),
          .round_before_weight = read.flag()};
}

PyObject* call_gated_norm_forward(Arguments& read) {
  const GatedNormInputs inputs = gated_norm_inputs(read);
  const GatedNormOutputs outputs{.y = output(read, inputs.x), .statistics = read.view()};
  return released(gated_norm_forward, inputs, outputs, read.context());
}

PyObject* call_gated_norm_backward(Arguments& read) {
  const GatedNormInputs inputs = gated_norm_inputs(read);
  const GatedNormGradients gradients{.dy = read.view(),
                                     .statistics = read.view(),
                                     .dx = read.view(),
                                     .dgate = read.view(),
                                     .dweight = read.view()};
  return released(gated_norm_backward, inputs, gradients, read.context_with_workspace());
}

PyObject* call_activation_forward(Arguments& read) {
  const ActivationInputs inputs = activation_inputs(read);
  const Output y = output(read, inputs.x);
  return released(activation_forward, inputs, y, read.context());
}

PyObject* call_activation_backward(Arguments& read) {
  const ActivationInputs inputs = activation_inputs(read);
  const ActivationGradients gradients{
      .dy = read.view(), .dx = read.view(), .dup = read.view(), .dbias = read.view()};
  return released(activation_backward, inputs, gradients, read.context_with_workspace());
}

PyObject* call_quantize(Arguments& read) {
  const ConstView x = read.view();
  const Fp8Tensor out = read.fp8();
  return released(quantize, x, out, read.context());
}

PyObject* call_dequantize(Arguments& read) {
  const auto [data, scales, bytes, options] = read.fp8();
  const View out = read.view();
  return released(dequantize, ConstFp8Tensor{data, scales, bytes, options}, out, read.context());
}

PyObject* call_quantize_tiles(Arguments& read) {
  const ConstView x = read.view();
  const TileOutputs out{.data = read.view(),
                        .transposed = read.view(),
                        .scales = read.view(),
                        .per_column = read.flag(),
                        .min_amax = read.number()};
  return released(quantize_tiles, x, out, read.context());
}

}  // namespace

NormInputs norm_inputs(Arguments& read) {
  return {.kind = read.choice<Norm>(),
          .x = read.view(),
          .x2 = read.view(),
          .residual = read.view(),
          .weight = read.view(),
          .bias = read.view(),
          .eps = read.number(),
          .x_scale = read.optional_number(),
          .weight_offset = read.number(),
          .out_scale = read.number(),
          .round_before_weight = read.flag(),
          .round_sum = read.flag()};
}

PyMethodDef* operations() {
  static std::array methods{method<call_norm_forward>("norm_forward"),
                            method<call_norm_shortcut>("norm_shortcut"),
                            method<call_norm_training_shortcut>("norm_training_shortcut"),
                            method<call_norm_backward_shortcut>("norm_backward_shortcut"),
                            method<call_plain_and_differentiated>("plain_and_differentiated"),
                            method<call_norm_backward>("norm_backward"),
                            method<call_rope_forward>("rope_forward"),
                            method<call_rope_backward>("rope_backward"),
                            method<call_gated_norm_forward>("gated_norm_forward"),
                            method<call_gated_norm_backward>("gated_norm_backward"),
                            method<call_activation_forward>("activation_forward"),
                            method<call_activation_backward>("activation_backward"),
                            method<call_quantize>("quantize"),
                            method<call_dequantize>("dequantize"),
                            method<call_quantize_tiles>("quantize_tiles"),
                            PyMethodDef{}};
  return methods.data();
}

}  // namespace fusenorm::python
