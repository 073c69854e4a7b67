// The C interface, which docs/c.md describes. Each struct and function is that of the same name in
// the C++ headers beside this one, and their comments say what the fields mean.
//
// A struct that starts with `size` must be filled by its `_init` function first. It only gains
// fields at its end, whose default is zero. The other structs never change.
#ifndef FUSENORM_FUSENORM_H
#define FUSENORM_FUSENORM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef int32_t fusenorm_status;
enum {
  FUSENORM_OK,
  FUSENORM_INVALID_ARGUMENT,  // nothing was written or launched
  FUSENORM_TOO_MANY_STRIDES,  // likewise; a dense copy would be taken
  FUSENORM_DEVICE_ERROR,
  FUSENORM_OTHER_ERROR,  // such as the host's memory running out
};

enum { FUSENORM_CPU, FUSENORM_CUDA };
enum {
  FUSENORM_DEFAULT_DTYPE = -1,  // for `fusenorm_output.dtype` only
  FUSENORM_FLOAT32,
  FUSENORM_FLOAT16,
  FUSENORM_BFLOAT16,
  FUSENORM_FLOAT8_E4M3,
  FUSENORM_FLOAT8_E5M2,
  FUSENORM_INT32,
  FUSENORM_INT64,
  FUSENORM_INT8,
  FUSENORM_FLOAT4_E2M1X2,
  FUSENORM_UINT8,
};
enum {
  FUSENORM_LAYOUT_ROW,
  FUSENORM_LAYOUT_COLUMN,
  FUSENORM_LAYOUT_COLUMN_ALIGNED,
  FUSENORM_LAYOUT_PACKED_UE8M0,
  FUSENORM_LAYOUT_MX,
};
enum {
  FUSENORM_FORMAT_FP8,
  FUSENORM_FORMAT_INT8,
  FUSENORM_FORMAT_NVFP4,
  FUSENORM_FORMAT_MXFP4_CEIL,
  FUSENORM_FORMAT_MXFP4_FLOOR,
  FUSENORM_FORMAT_MXFP4_EVEN,
};
enum { FUSENORM_FOUR_BIT_NF4, FUSENORM_FOUR_BIT_FP4 };
enum { FUSENORM_NORM_RMS, FUSENORM_NORM_LAYER, FUSENORM_NORM_L2 };
enum { FUSENORM_SILU, FUSENORM_GELU, FUSENORM_GELU_TANH, FUSENORM_RELU, FUSENORM_RELU_SQUARED };

// Any call may be given one. A call that fails leaves its reason there.
typedef struct fusenorm_error {
  char message[256];
} fusenorm_error;

// Absent if `rank` is 0. Strides count elements. An input's memory is only read.
typedef struct fusenorm_view {
  void* data;
  int32_t dtype, rank;
  int64_t shape[8], strides[8];
} fusenorm_view;

typedef struct fusenorm_optional {
  int32_t present;
  float value;
} fusenorm_optional;

typedef struct fusenorm_fp8_options {
  int32_t group, power_of_two, layout, fixed_scale;
  float min_amax;
  int32_t format;
  const float* global_scale;
  uint64_t reserved[4];  // zeros
} fusenorm_fp8_options;

typedef struct fusenorm_fp8_tensor {
  fusenorm_view data;
  void* scales;
  size_t scale_bytes;
  fusenorm_fp8_options options;
} fusenorm_fp8_tensor;

typedef struct fusenorm_output {
  fusenorm_view plain;
  fusenorm_fp8_tensor fp8;
  int64_t dtype;
} fusenorm_output;

typedef struct fusenorm_routing {
  fusenorm_view rows, offsets;
} fusenorm_routing;

// A null context is the CPU, with OpenMP's threads.
typedef struct fusenorm_context {
  size_t size;
  int32_t device, device_index;
  void* stream;
  int64_t threads;
  void* workspace;
  size_t workspace_bytes;
} fusenorm_context;

typedef struct fusenorm_norm_inputs {
  size_t size;
  fusenorm_view x, x2, residual, weight, bias, shift, scale, gate;
  int32_t kind;
  float eps;
  fusenorm_optional x_scale;
  float weight_offset, out_scale;
  int32_t round_before_weight, round_sum;
} fusenorm_norm_inputs;

typedef struct fusenorm_norm_outputs {
  size_t size;
  fusenorm_output y;
  fusenorm_view new_residual, statistics;
} fusenorm_norm_outputs;

typedef struct fusenorm_norm_gradients {
  size_t size;
  fusenorm_view dy, dnew_residual, statistics, new_residual;
  fusenorm_view dx, dresidual, dweight, dbias, dscale, dshift, dgate;
  float dx_scale;
  int32_t initialised;  // set by `_init`
} fusenorm_norm_gradients;

typedef struct fusenorm_activation_inputs {
  size_t size;
  fusenorm_view x, up, bias, counts;
  int32_t kind, gated;
  fusenorm_optional limit;
  float alpha, up_offset;
  int32_t interleaved, round_activation;
} fusenorm_activation_inputs;

typedef struct fusenorm_activation_gradients {
  size_t size;
  fusenorm_view dy, dx, dup, dbias, y, row_scale, drow_scale;
} fusenorm_activation_gradients;

typedef struct fusenorm_gated_norm_inputs {
  size_t size;
  fusenorm_view x, gate, weight;
  int64_t group;
  float eps;
  int32_t gate_first, round_before_weight;
  int32_t initialised;  // set by `_init`
} fusenorm_gated_norm_inputs;

typedef struct fusenorm_gated_norm_outputs {
  size_t size;
  fusenorm_output y;
  fusenorm_view statistics;
} fusenorm_gated_norm_outputs;

typedef struct fusenorm_gated_norm_gradients {
  size_t size;
  fusenorm_view dy, statistics, dx, dgate, dweight;
} fusenorm_gated_norm_gradients;

typedef struct fusenorm_rope_inputs {
  size_t size;
  fusenorm_view q, k, q_weight, k_weight, cos, sin;
  float eps, weight_offset;
  int32_t round_before_weight, interleaved, normalise;
  int32_t initialised;  // set by `_init`
  fusenorm_view positions;
} fusenorm_rope_inputs;

typedef struct fusenorm_rope_outputs {
  size_t size;
  fusenorm_view q, k, q_statistics, k_statistics;
} fusenorm_rope_outputs;

typedef struct fusenorm_rope_gradients {
  size_t size;
  fusenorm_view dq_out, dk_out, q_statistics, k_statistics, dq, dk, dq_weight, dk_weight;
} fusenorm_rope_gradients;

typedef struct fusenorm_loss_inputs {
  size_t size;
  fusenorm_view logits, labels;
  int64_t ignore_index;
  fusenorm_optional softcap;
  float logit_scale, temperature, label_smoothing, z_loss;
} fusenorm_loss_inputs;

typedef struct fusenorm_loss_outputs {
  size_t size;
  fusenorm_view loss, log_prob, entropy, logsumexp, argmax, mean_logit, max_logit, statistics;
  fusenorm_view sum, mean, count;
} fusenorm_loss_outputs;

typedef struct fusenorm_loss_gradients {
  size_t size;
  fusenorm_view statistics, dloss, dlog_prob, dentropy, dlogsumexp, dmean_logit, divisor, dlogits;
} fusenorm_loss_gradients;

typedef struct fusenorm_combine_inputs {
  size_t size;
  fusenorm_view y;
  fusenorm_routing routing;
  fusenorm_view weights;
} fusenorm_combine_inputs;

typedef struct fusenorm_combine_gradients {
  size_t size;
  fusenorm_view dout, dy, dweights;
} fusenorm_combine_gradients;

typedef struct fusenorm_tile_outputs {
  size_t size;
  fusenorm_view data, transposed, scales;
  int32_t per_column;
  float min_amax;
} fusenorm_tile_outputs;

typedef struct fusenorm_four_bit_tensor {
  size_t size;
  fusenorm_view data, scales, scale_codes, scale_table, scale_offset;
  int32_t kind, rounding, block, scale_block;
} fusenorm_four_bit_tensor;

// These three come in arrays, so they have no size and no `_init`. Their defaults are zeros.
typedef struct fusenorm_gradient {
  const void* data;
  int64_t count, dtype;
} fusenorm_gradient;

typedef struct fusenorm_adamw_tensor {
  fusenorm_gradient gradient;
  void *parameter, *exp_avg, *exp_avg_sq, *master;
  float* step;
  int32_t dtype, group;
  uint64_t reserved[2];  // zeros
} fusenorm_adamw_tensor;

typedef struct fusenorm_adamw_group {
  double lr, beta1, beta2, eps, weight_decay;
  const float *device_lr, *device_beta1, *device_beta2;
  int64_t maximize;
  uint64_t reserved[4];  // zeros
} fusenorm_adamw_group;

typedef struct fusenorm_adamw_options {
  size_t size;
  const float *grad_scale, *found_inf, *grad_norm;
  double max_grad_norm;
} fusenorm_adamw_options;

typedef struct fusenorm_conv_inputs {
  size_t size;
  fusenorm_view x, weight, bias, state, cu_seqlens;
  int32_t silu;
} fusenorm_conv_inputs;

typedef struct fusenorm_conv_outputs {
  size_t size;
  fusenorm_view y, final_state;
} fusenorm_conv_outputs;

typedef struct fusenorm_conv_gradients {
  size_t size;
  fusenorm_view dy, dfinal_state, dx, dweight, dbias, dstate;
} fusenorm_conv_gradients;

typedef struct fusenorm_recurrence_inputs {
  size_t size;
  fusenorm_view q, k, v, g, beta, state, cu_seqlens;
  float scale;
  int32_t normalize_qk;
} fusenorm_recurrence_inputs;

typedef struct fusenorm_recurrence_outputs {
  size_t size;
  fusenorm_view out, final_state;
} fusenorm_recurrence_outputs;

typedef struct fusenorm_recurrence_gradients {
  size_t size;
  fusenorm_view dout, dfinal_state, dq, dk, dv, dg, dbeta, dstate;
} fusenorm_recurrence_gradients;

typedef struct fusenorm_filter_inputs {
  size_t size;
  fusenorm_view logits, temperatures, top_ks, top_ps, min_ps;
  double temperature;
  int64_t top_k;
  float top_p, min_p;
} fusenorm_filter_inputs;

typedef struct fusenorm_filter_outputs {
  size_t size;
  fusenorm_view scores, kept;
} fusenorm_filter_outputs;

typedef struct fusenorm_filter_gradients {
  size_t size;
  fusenorm_view dscores, kept, temperatures, dlogits;
  double temperature;
} fusenorm_filter_gradients;

// Each fills `size` bytes, which is the struct's size to the caller, with the defaults.
void fusenorm_fp8_options_init(fusenorm_fp8_options* target, size_t size);
void fusenorm_fp8_tensor_init(fusenorm_fp8_tensor* target, size_t size);
void fusenorm_output_init(fusenorm_output* target, size_t size);
void fusenorm_context_init(fusenorm_context* target, size_t size);
void fusenorm_norm_inputs_init(fusenorm_norm_inputs* target, size_t size);
void fusenorm_norm_outputs_init(fusenorm_norm_outputs* target, size_t size);
void fusenorm_norm_gradients_init(fusenorm_norm_gradients* target, size_t size);
void fusenorm_activation_inputs_init(fusenorm_activation_inputs* target, size_t size);
void fusenorm_activation_gradients_init(fusenorm_activation_gradients* target, size_t size);
void fusenorm_gated_norm_inputs_init(fusenorm_gated_norm_inputs* target, size_t size);
void fusenorm_gated_norm_outputs_init(fusenorm_gated_norm_outputs* target, size_t size);
void fusenorm_gated_norm_gradients_init(fusenorm_gated_norm_gradients* target, size_t size);
void fusenorm_rope_inputs_init(fusenorm_rope_inputs* target, size_t size);
void fusenorm_rope_outputs_init(fusenorm_rope_outputs* target, size_t size);
void fusenorm_rope_gradients_init(fusenorm_rope_gradients* target, size_t size);
void fusenorm_loss_inputs_init(fusenorm_loss_inputs* target, size_t size);
void fusenorm_loss_outputs_init(fusenorm_loss_outputs* target, size_t size);
void fusenorm_loss_gradients_init(fusenorm_loss_gradients* target, size_t size);
void fusenorm_combine_inputs_init(fusenorm_combine_inputs* target, size_t size);
void fusenorm_combine_gradients_init(fusenorm_combine_gradients* target, size_t size);
void fusenorm_tile_outputs_init(fusenorm_tile_outputs* target, size_t size);
void fusenorm_four_bit_tensor_init(fusenorm_four_bit_tensor* target, size_t size);
void fusenorm_adamw_options_init(fusenorm_adamw_options* target, size_t size);
void fusenorm_conv_inputs_init(fusenorm_conv_inputs* target, size_t size);
void fusenorm_conv_outputs_init(fusenorm_conv_outputs* target, size_t size);
void fusenorm_conv_gradients_init(fusenorm_conv_gradients* target, size_t size);
void fusenorm_recurrence_inputs_init(fusenorm_recurrence_inputs* target, size_t size);
void fusenorm_recurrence_outputs_init(fusenorm_recurrence_outputs* target, size_t size);
void fusenorm_recurrence_gradients_init(fusenorm_recurrence_gradients* target, size_t size);
void fusenorm_filter_inputs_init(fusenorm_filter_inputs* target, size_t size);
void fusenorm_filter_outputs_init(fusenorm_filter_outputs* target, size_t size);
void fusenorm_filter_gradients_init(fusenorm_filter_gradients* target, size_t size);

// These three strings last as long as the library.
const char* fusenorm_version(void);
const char* fusenorm_cuda_architectures(void);
fusenorm_status fusenorm_cpu_instruction_set(const char** name, fusenorm_error* error);
// FUSENORM_OK if this build has kernels that run on that GPU.
fusenorm_status fusenorm_check_gpu(int32_t device_index, fusenorm_error* error);

fusenorm_status fusenorm_workspace_bytes(int32_t device, int64_t rows, int64_t width, int32_t sums,
                                         size_t* bytes, fusenorm_error* error);
fusenorm_status fusenorm_norm_workspace_bytes(int32_t device, const fusenorm_norm_inputs* inputs,
                                              const fusenorm_norm_gradients* gradients,
                                              size_t* bytes, fusenorm_error* error);
fusenorm_status fusenorm_rope_workspace_bytes(int32_t device, const fusenorm_rope_inputs* inputs,
                                              size_t* bytes, fusenorm_error* error);
fusenorm_status fusenorm_scale_bytes(int64_t rows, int64_t width,
                                     const fusenorm_fp8_options* options, size_t* bytes,
                                     fusenorm_error* error);

fusenorm_status fusenorm_norm_forward(const fusenorm_norm_inputs* inputs,
                                      const fusenorm_norm_outputs* outputs,
                                      const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_norm_backward(const fusenorm_norm_inputs* inputs,
                                       const fusenorm_norm_gradients* gradients,
                                       const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_activation_forward(const fusenorm_activation_inputs* inputs,
                                            const fusenorm_output* y,
                                            const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_activation_backward(const fusenorm_activation_inputs* inputs,
                                             const fusenorm_activation_gradients* gradients,
                                             const fusenorm_context* context,
                                             fusenorm_error* error);
fusenorm_status fusenorm_gated_norm_forward(const fusenorm_gated_norm_inputs* inputs,
                                            const fusenorm_gated_norm_outputs* outputs,
                                            const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_gated_norm_backward(const fusenorm_gated_norm_inputs* inputs,
                                             const fusenorm_gated_norm_gradients* gradients,
                                             const fusenorm_context* context,
                                             fusenorm_error* error);
fusenorm_status fusenorm_rope_forward(const fusenorm_rope_inputs* inputs,
                                      const fusenorm_rope_outputs* outputs,
                                      const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_rope_backward(const fusenorm_rope_inputs* inputs,
                                       const fusenorm_rope_gradients* gradients,
                                       const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_loss_forward(const fusenorm_loss_inputs* inputs,
                                      const fusenorm_loss_outputs* outputs,
                                      const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_loss_backward(const fusenorm_loss_inputs* inputs,
                                       const fusenorm_loss_gradients* gradients,
                                       const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_loss_and_gradient(const fusenorm_loss_inputs* inputs,
                                           const fusenorm_view* dloss, const fusenorm_view* divisor,
                                           const fusenorm_view* loss,
                                           const fusenorm_view* statistics,
                                           const fusenorm_view* dlogits,
                                           const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_moe_route(const fusenorm_view* expert_ids, const fusenorm_view* rows,
                                   const fusenorm_view* offsets, const fusenorm_context* context,
                                   fusenorm_error* error);
fusenorm_status fusenorm_moe_permute(const fusenorm_view* x, const fusenorm_routing* routing,
                                     const fusenorm_output* y, const fusenorm_context* context,
                                     fusenorm_error* error);
fusenorm_status fusenorm_moe_combine_forward(const fusenorm_combine_inputs* inputs,
                                             const fusenorm_view* out,
                                             const fusenorm_context* context,
                                             fusenorm_error* error);
fusenorm_status fusenorm_moe_combine_backward(const fusenorm_combine_inputs* inputs,
                                              const fusenorm_combine_gradients* gradients,
                                              const fusenorm_context* context,
                                              fusenorm_error* error);
fusenorm_status fusenorm_moe_add_bias(const fusenorm_view* y, const fusenorm_view* bias,
                                      const fusenorm_view* offsets, const fusenorm_context* context,
                                      fusenorm_error* error);
fusenorm_status fusenorm_quantize(const fusenorm_view* x, const fusenorm_fp8_tensor* out,
                                  const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_dequantize(const fusenorm_fp8_tensor* quantized, const fusenorm_view* out,
                                    const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_quantize_tiles(const fusenorm_view* x, const fusenorm_tile_outputs* out,
                                        const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_dequantize_4bit(const fusenorm_four_bit_tensor* quantized,
                                         const fusenorm_view* out, const fusenorm_context* context,
                                         fusenorm_error* error);
fusenorm_status fusenorm_gradient_norm_workspace_bytes(const fusenorm_gradient* gradients,
                                                       size_t count, size_t* bytes,
                                                       fusenorm_error* error);
fusenorm_status fusenorm_gradient_norm(const fusenorm_gradient* gradients, size_t count,
                                       float* norm, const fusenorm_context* context,
                                       fusenorm_error* error);
fusenorm_status fusenorm_adamw_workspace_bytes(size_t tensors, size_t* bytes,
                                               fusenorm_error* error);
fusenorm_status fusenorm_adamw_step(const fusenorm_adamw_tensor* tensors, size_t tensor_count,
                                    const fusenorm_adamw_group* groups, size_t group_count,
                                    const fusenorm_adamw_options* options,
                                    const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_conv_workspace_bytes(const fusenorm_conv_inputs* inputs, size_t* bytes,
                                              fusenorm_error* error);
fusenorm_status fusenorm_recurrence_workspace_bytes(int32_t device,
                                                    const fusenorm_recurrence_inputs* inputs,
                                                    int32_t backward, size_t* bytes,
                                                    fusenorm_error* error);
fusenorm_status fusenorm_causal_conv1d_forward(const fusenorm_conv_inputs* inputs,
                                               const fusenorm_conv_outputs* outputs,
                                               const fusenorm_context* context,
                                               fusenorm_error* error);
fusenorm_status fusenorm_causal_conv1d_backward(const fusenorm_conv_inputs* inputs,
                                                const fusenorm_conv_gradients* gradients,
                                                const fusenorm_context* context,
                                                fusenorm_error* error);
fusenorm_status fusenorm_gated_recurrence_forward(const fusenorm_recurrence_inputs* inputs,
                                                  const fusenorm_recurrence_outputs* outputs,
                                                  const fusenorm_context* context,
                                                  fusenorm_error* error);
fusenorm_status fusenorm_gated_recurrence_backward(const fusenorm_recurrence_inputs* inputs,
                                                   const fusenorm_recurrence_gradients* gradients,
                                                   const fusenorm_context* context,
                                                   fusenorm_error* error);
fusenorm_status fusenorm_filter_logits(const fusenorm_filter_inputs* inputs,
                                       const fusenorm_filter_outputs* outputs,
                                       const fusenorm_context* context, fusenorm_error* error);
fusenorm_status fusenorm_filter_logits_backward(const fusenorm_filter_gradients* gradients,
                                                const fusenorm_context* context,
                                                fusenorm_error* error);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
