// The fields that the records of the norms share, with modulation or without.
#pragma once

#include "python/call.hpp"

namespace fusenorm::python {

NormInputs shared_inputs(const Call& call);
NormInputs forward_inputs(const Call& call);
NormOutputs outputs_of_norm(const Call& call);
NormGradients gradients_of_norm(const Call& call);

}  // namespace fusenorm::python
