// The first stage of a norm, in both directions: load x, x2 and the residual, and combine them.
#pragma once

#include "cuda/access.cuh"

namespace fusenorm::cuda {

// `weigh`, with an optional stream's own row.
template <class Variant, class Function>
FUSENORM_DEVICE void weigh_by_row(const TileAccess<Variant>& access,
                                  Values<Variant::vectors>& values, const Stream& stream,
                                  Function function) {
  if (!stream) return;
  // Even in a usual call, its rows may be a sample's.
  using Nested = cuda::Variant<typename Variant::Type, Variant::vectors>;
  const char* row = row_start<Nested>(access.extent, stream, access.tile.row);
  access.weigh(values, row, stream, function);
}

struct Unchanged {
  template <class Floats>
  FUSENORM_DEVICE void operator()(Floats& /*values*/) const {}
};

// A uniform variant knows from kResidual whether there is a residual, and never has x2.
// `meanwhile` runs between issuing its loads and using them: the place to issue more. `gate`
// changes what is added to the residual.
template <class Variant, bool kResidual, class Meanwhile, class Gate = Unchanged>
FUSENORM_DEVICE Values<Variant::vectors> combine(const Terms& terms,
                                                 const TileAccess<Variant>& access,
                                                 Meanwhile meanwhile, Gate gate = {}) {
  Values<Variant::vectors> sum;
  if constexpr (Variant::uniform) {
    auto x = access.start_load(terms.x);
    [[maybe_unused]] const auto residual = kResidual ? access.start_load(terms.residual) : x;
    meanwhile();
    // x stays packed across this branch, where two unpacked streams would not fit the registers.
    if (Variant::rarely(terms.x_scale != 1)) {
      sum = x.unpack();
      sum.scale(terms.x_scale);
      x = x.from(sum);
    }
    sum = x.unpack();
    if constexpr (kResidual) {
      gate(sum);
      sum.add(residual.unpack());
    }
  } else {
    // One stream at a time fits the registers; the prefetches keep the others from waiting in turn.
    access.prefetch(terms.x2);
    access.prefetch(terms.residual);
    sum = access.load(terms.x);
    if (terms.x_scale != 1) {
      sum.scale(terms.x_scale);
      round_to<Variant>(terms.x.dtype, sum);
    }
    if (terms.x2) {
      sum.add(access.load(terms.x2));
      round_to<Variant>(terms.x.dtype, sum);
    }
    if (terms.residual) {
      gate(sum);
      sum.add(access.load(terms.residual));
    }
    meanwhile();
  }
  if ((Variant::uniform ? kResidual : static_cast<bool>(terms.residual)) && terms.round_sum) {
    round_to<Variant>(terms.residual.dtype, sum);
  }
  return sum;
}

}  // namespace fusenorm::cuda
