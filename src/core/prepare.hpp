// From the public arguments to checked problems. A bad argument throws.
#pragma once

#include "core/problems.hpp"

namespace fusenorm {

NormForward prepare(const NormInputs& inputs, const NormOutputs& outputs);
NormBackward prepare(const NormInputs& inputs, const NormGradients& gradients,
                     const Context& context);
RopeForward prepare(const RopeInputs& inputs, const RopeOutputs& outputs);
RopeBackward prepare(const RopeInputs& inputs, const RopeGradients& gradients,
                     const Context& context);
GatedNormForward prepare(const GatedNormInputs& inputs, const GatedNormOutputs& outputs);
GatedNormBackward prepare(const GatedNormInputs& inputs, const GatedNormGradients& gradients,
                          const Context& context);
ActivationForward prepare(const ActivationInputs& inputs, const Output& y);
ActivationBackward prepare(const ActivationInputs& inputs, const ActivationGradients& gradients,
                           const Context& context);
ActivationForward prepare_quantize(const ConstView& x, const Fp8Tensor& out);
Dequantize prepare_dequantize(const ConstFp8Tensor& quantized, const View& out);
TileCast prepare(const ConstView& x, const TileOutputs& out);

}  // namespace fusenorm
