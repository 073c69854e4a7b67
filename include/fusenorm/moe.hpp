// What lies between the products of a mixture of experts.
//
// Each of T tokens chooses k experts. A view of tokens is [..., width], one of choices is dense
// [..., k], and one of permuted rows is [T * k, width]. Nothing here may be done in place, but for
// `moe_add_bias`.
#pragma once

#include <fusenorm/context.hpp>
#include <fusenorm/fp8.hpp>
#include <fusenorm/view.hpp>

namespace fusenorm {

// Rows go by expert, then token, then choice.
struct Routing {
  ConstView rows{};     // int32: each choice's permuted row. Any other number skips the choice.
  ConstView offsets{};  // dense int32 [experts]: the end of each expert's rows
};

// `expert_ids` is int64 or int32. One that names no expert gets the row -1.
void moe_route(const ConstView& expert_ids, const View& rows, const View& offsets,
               const Context& context = {});

// y[rows[t, j]] = x[t], and zeros in the rows that no choice has. Its gradient is a combine.
void moe_permute(const ConstView& x, const Routing& routing, const Output& y,
                 const Context& context = {});

// out[t] = the sum of weights[t, j] * y[rows[t, j]] for rising j. Absent weights are ones.
struct CombineInputs {
  ConstView y{};  // backward needs it for dweights only
  Routing routing{};
  ConstView weights{};
};

// Absent outputs are not computed.
struct CombineGradients {
  ConstView dout{};
  View dy{}, dweights{};
};

void moe_combine_forward(const CombineInputs& inputs, const View& out, const Context& context = {});
void moe_combine_backward(const CombineInputs& inputs, const CombineGradients& gradients,
                          const Context& context = {});

// Adds its expert's row of `bias`, [experts, width] or absent, to each permuted row. The rows after
// the last expert's, which a grouped product leaves unwritten, become zeros.
void moe_add_bias(const View& y, const ConstView& bias, const ConstView& offsets,
                  const Context& context = {});

}  // namespace fusenorm
