// The usual RMSNorm on a few rows, in few bytes.
//
// Such a call takes as long as one thread does, from cold caches: each line of parameters and of
// code is a miss. So its kernel gets only this, and unpacks it into a problem whose other fields
// are constants. The compiler then drops the code that they would choose.
#pragma once

#include "cuda/variant.cuh"
#include "ops/norm/problem.hpp"

namespace fusenorm::cuda {

template <class Known>
struct SmallBatchVariant : Variant<Known, general_vectors, Form::rms> {
  static constexpr bool small_batch = true;
};

struct SmallBatch {
  struct Rows {
    char* data;
    int64_t stride;

    FUSENORM_INLINE operator Stream() const { return {data, stride}; }
  };

  // What the first loads need comes first.
  Rows x, residual;
  char* weight;
  uint32_t width;
  bool round_before_weight;
  Rows new_residual, y;
  float divisor, eps, weight_offset;
  Rows fp8;
  Scales scales;

  static SmallBatch of(const NormForward& problem) {
    const auto rows = [](const Stream& stream) { return Rows{stream.data, stream.row_stride}; };
    return {rows(problem.terms.x),
            rows(problem.terms.residual),
            problem.weight.data,
            static_cast<uint32_t>(problem.extent.width),
            problem.round_before_weight,
            rows(problem.new_residual),
            rows(problem.sink.plain),
            problem.divisor,
            problem.eps,
            problem.weight_offset,
            rows(problem.sink.fp8),
            problem.sink.scales};
  }

  // Without FP8 there are no rows of padding, and every block has a row.
  template <bool kQuantized>
  [[nodiscard]] FUSENORM_DEVICE NormForward unpack() const {
    NormForward problem;
    problem.extent = {.rows = kQuantized ? scales.rows : block_yz() + 1, .width = width};
    problem.terms = {.x = x, .residual = residual};
    problem.weight = {weight};
    problem.divisor = divisor;
    problem.weight_offset = weight_offset;
    problem.new_residual = new_residual;
    problem.sink = {.plain = y, .fp8 = fp8, .scales = scales};
    problem.eps = eps;
    problem.round_before_weight = round_before_weight;
    return problem;
  }
};

}  // namespace fusenorm::cuda
