// What a problem's streams and options let a kernel assume.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "cuda/plan.hpp"

namespace fusenorm::cuda {

inline constexpr int64_t short_limit = int64_t{1} << 31;

using Streams = std::initializer_list<const Stream*>;

// `others` are the streams that a uniform kernel takes in more than one dtype: FP8 data, and
// weights, which it takes in float32 too.
Access access_for(const Extent& extent, DType dtype, Streams rows, Streams others);

// Whether dtypes, strides and sizes suit a uniform kernel, whatever the alignment.
bool are_alike(const Extent& extent, DType dtype, Streams rows, Streams others);

// Whether each row is dense, and starts where a whole vector can be read.
bool are_vectorisable(Streams streams);

// Whether the elements of each row are next to each other.
bool have_dense_rows(Streams streams);

inline bool has_other_format(const Sink& sink) {
  return sink.fp8 && sink.scales.format != Format::fp8;
}

// E4M3 whose scales the kernel chooses, which is all that a usual kernel's FP8 can be.
inline bool has_usual_fp8(const Sink& sink) {
  return sink.fp8 && sink.fp8.dtype == DType::float8_e4m3 && !sink.scales.fixed;
}

inline Access at_most_mixed(Access access) { return std::max(access, Access::mixed); }

}  // namespace fusenorm::cuda
