// AdamW and the gradients' norm, over many tensors at once. docs/optimizer.md has their arithmetic.
// Every pointer is to the context's device, and neither call waits for it.
#pragma once

#include <cstdint>
#include <fusenorm/context.hpp>
#include <fusenorm/view.hpp>
#include <span>

namespace fusenorm {

// `count` consecutive elements of float32, float16 or bfloat16.
struct Gradient {
  const void* data = nullptr;
  std::int64_t count = 0;
  DType dtype = DType::float32;
};

// A parameter and its state. Each array has `gradient.count` consecutive elements.
struct AdamWTensor {
  Gradient gradient{};  // in the parameter's dtype, or in float32
  void* parameter = nullptr;
  // The moments have the parameter's dtype, or with `master` they are float32.
  void* exp_avg = nullptr;
  void* exp_avg_sq = nullptr;
  // Optional for 16-bit parameters: a float32 copy of a float16 one, or the low 16 bits of a
  // bfloat16 one's float32 value. Zeros are a valid start for both.
  void* master = nullptr;
  float* step = nullptr;  // the number of steps that this parameter has taken
  DType dtype = DType::float32;
  int group = 0;  // an index into the groups
};

struct AdamWGroup {
  double lr = 0, beta1 = 0, beta2 = 0, eps = 0, weight_decay = 0;
  // Each of these that is given replaces its number, so that a CUDA graph can follow a schedule.
  const float *device_lr = nullptr, *device_beta1 = nullptr, *device_beta2 = nullptr;
  bool maximize = false;
};

// What happens to the gradients on their way into a step. They are never written.
struct AdamWOptions {
  const float* grad_scale = nullptr;  // they are divided by this
  const float* found_inf = nullptr;   // unless this is 0, the step changes nothing
  // Their norm after that division. With it they are clipped to `max_grad_norm`, which is positive.
  const float* grad_norm = nullptr;
  float max_grad_norm = 0;
};

std::size_t gradient_norm_workspace_bytes(std::span<const Gradient> gradients);

// Writes the Euclidean norm of all the gradients together.
void gradient_norm(std::span<const Gradient> gradients, float* norm, const Context& context);

std::size_t adamw_workspace_bytes(std::size_t tensors);

// If two parameters share memory, the tensors take their steps one after another. Any other array
// that a tensor writes must be apart from those of the other tensors, which is not checked.
void adamw_step(std::span<const AdamWTensor> tensors, std::span<const AdamWGroup> groups,
                const AdamWOptions& options, const Context& context);

}  // namespace fusenorm
