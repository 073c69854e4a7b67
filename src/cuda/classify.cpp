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

}  // namespace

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

bool have_dense_rows(Streams streams) {
  return std::ranges::all_of(streams, [](const Stream* stream) {
    return !*stream || stream->column_stride == size_of(stream->dtype);
  });
}

bool are_vectorisable(Streams streams) { return std::ranges::all_of(streams, is_vectorisable); }

Access access_for(const Extent& extent, DType dtype, Streams rows, Streams others) {
  if (extent.width % vector_width != 0 || !are_vectorisable(rows) || !are_vectorisable(others))
    return Access::ragged;
  return are_alike(extent, dtype, rows, others) ? Access::uniform : Access::mixed;
}

}  // namespace fusenorm::cuda
