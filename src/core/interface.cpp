// The public functions: check the arguments, then hand the problem to the device's back end.
#include <fusenorm/fusenorm.hpp>

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "core/prepare.hpp"

namespace fusenorm {
namespace {

template <class Problem>
void run(const Problem& problem, const Context& context) {
  const Backend& backend = backend_for(context.device);
  if (problem.extent.width == 0) return;
  if (problem.extent.rows != 0) backend.run(&problem, context);
  if constexpr (requires { problem.sums; }) {
    if (problem.sums.weight.total || problem.sums.bias.total) {
      backend.finish(problem.sums, problem.extent.width, context);
    }
  }
}

}  // namespace

void norm_forward(const NormInputs& inputs, const NormOutputs& outputs, const Context& context) {
  run(prepare(inputs, outputs), context);
}

void norm_backward(const NormInputs& inputs, const NormGradients& gradients,
                   const Context& context) {
  run(prepare(inputs, gradients, context), context);
}

void rope_forward(const RopeInputs& inputs, const RopeOutputs& outputs, const Context& context) {
  run(prepare(inputs, outputs), context);
}

void rope_backward(const RopeInputs& inputs, const RopeGradients& gradients,
                   const Context& context) {
  run(prepare(inputs, gradients, context), context);
}

void gated_norm_forward(const GatedNormInputs& inputs, const GatedNormOutputs& outputs,
                        const Context& context) {
  run(prepare(inputs, outputs), context);
}

void gated_norm_backward(const GatedNormInputs& inputs, const GatedNormGradients& gradients,
                         const Context& context) {
  run(prepare(inputs, gradients, context), context);
}

void activation_forward(const ActivationInputs& inputs, const Output& y, const Context& context) {
  run(prepare(inputs, y), context);
}

void activation_backward(const ActivationInputs& inputs, const ActivationGradients& gradients,
                         const Context& context) {
  run(prepare(inputs, gradients, context), context);
}

void quantize(const ConstView& x, const Fp8Tensor& out, const Context& context) {
  run(prepare_quantize(x, out), context);
}

void dequantize(const ConstFp8Tensor& quantized, const View& out, const Context& context) {
  run(prepare_dequantize(quantized, out), context);
}

void quantize_tiles(const ConstView& x, const TileOutputs& out, const Context& context) {
  run(prepare(x, out), context);
}

std::size_t scale_bytes(int64_t rows, int64_t width, const Fp8Options& options) {
  if (rows < 0) refuse("rows", "at least 0", std::to_string(rows));
  if (width < 0) refuse("width", "at least 0", std::to_string(width));
  require_valid(options);
  return lay_out_scales(rows, width, options).bytes();
}

std::string_view version() { return FUSENORM_VERSION; }

}  // namespace fusenorm
