#include "cuda/classify.hpp"

#include <cstdlib>

namespace fusenorm::cuda {
namespace {

bool is_vectorisable(const Stream* stream) {
  const int size = size_of(stream->dtype);
  const int64_t offsets = reinterpret_cast<std::intptr_t>(stream->data) | stream->row_stride |
                          stream->middle_carry | stream->outer_carry;
  return !*stream || (stream->column_stride == size && offsets % (size == 1 ? 8 : 16) == 0);
}

bool has_short_strides(const Stream* stream) {
  return stream->row_stride < short_limit && std::abs(stream->middle_carry) < short_limit &&
         stream->outer_carry == 0;
}

bool are_alike(const Extent& extent, DType dtype, Streams rows, Streams others) {
  const auto matches = [&](const Stream* stream) {
    return !*stream || (stream->dtype == dtype && has_short_strides(stream));
  };
  const auto is_taken = [&](const Stream* stream) {
    return matches(stream) || (size_of(stream->dtype) != 2 && has_short_strides(stream));
  };
  return std::max(extent.rows, extent.width) < short_limit / 2 &&
         std::ranges::all_of(rows, matches) && std::ranges::all_of(others, is_taken);
}

// Even a uniform kernel finds the rows of cos and sin in 64 bits, so only their alignment counts.
Stream alignment_of(Stream table) {
  table.row_stride = (table.row_stride | table.middle_carry | table.outer_carry) & 15;
  table.middle_carry = table.outer_carry = 0;
  return table;
}

}  // namespace

Access access_for(const Extent& extent, DType dtype, Streams rows, Streams others) {
  if (extent.width % vector_width != 0 || !std::ranges::all_of(rows, is_vectorisable) ||
      !std::ranges::all_of(others, is_vectorisable)) {
    return Access::ragged;
  }
  return are_alike(extent, dtype, rows, others) ? Access::uniform : Access::mixed;
}

Access access_for(const GatedNorm& problem, Streams rows, Streams others) {
  if (problem.slice.width % vector_width != 0) return Access::ragged;
  return access_for(problem.extent, problem.terms.x.dtype, rows, others);
}

Access access_for(const RopeProblem& problem) {
  Access access = problem.rotary_width % vector_width == 0 ? Access::uniform : Access::ragged;
  const bool partners_in_warp =
      problem.rotary_width % (int64_t{2} * vector_width) == 0 &&
      problem.extent.width <= warp_lanes * general_vectors * int64_t{vector_width};
  if (!problem.interleaved && !partners_in_warp) access = at_most_mixed(access);
  for (const RopeSide& side : problem.sides) {
    const Stream cos = alignment_of(side.cos), sin = alignment_of(side.sin);
    access = std::max(
        access, access_for(side.extent, side.terms.x.dtype, {&side.terms.x, &side.dy, &side.out},
                           {&side.weight, &cos, &sin}));
  }
  return access;
}

Form form_of(const NormProblem& problem, bool biased, Streams rows, Streams others) {
  const Terms& terms = problem.terms;
  const bool usual = !problem.extent.nested && problem.weight && !terms.x2 && terms.x_scale == 1 &&
                     problem.out_scale == 1 &&
                     are_alike(problem.extent, terms.x.dtype, rows, others);
  if (!usual) return Form::any;
  if (problem.centred) return terms.residual ? Form::any : Form::layer;
  return biased ? Form::any : Form::rms;
}

bool is_usual(const Sink& sink) {
  return !sink.fp8 ||
         (sink.fp8.dtype == DType::float8_e4m3 && !sink.scales.fixed && !sink.scales.per_row);
}

}  // namespace fusenorm::cuda
