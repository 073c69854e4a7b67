// A large new tensor takes longer to fault in, 4 KiB at a time, than to compute. As NumPy does for
// its arrays, we ask Linux for huge pages under the outputs that a call is about to fill.
#pragma once

#include <sys/mman.h>

#include "core/problems.hpp"

namespace fusenorm::cpu {

inline void ask_for_huge_pages([[maybe_unused]] const Extent& extent,
                               [[maybe_unused]] const Stream& output) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t page = 2 << 20;
  const int64_t row_bytes = extent.width * size_of(output.dtype);
  // Twice the row: the halves of a packed gradient.
  const bool filled =
      !extent.nested && output.row_stride >= row_bytes && output.row_stride <= 2 * row_bytes;
  const int64_t bytes = filled ? (extent.rows - 1) * output.row_stride + row_bytes : 0;
  if (!output || bytes < 2 * page) return;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<std::uintptr_t>(output.data) % page);
  madvise(output.data + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
#endif
}

template <class Problem>
void ask_for_huge_pages(const Problem& problem) {
  const auto ask = [&](const Stream& output) { ask_for_huge_pages(problem.extent, output); };
  if constexpr (requires { problem.sink; }) {
    ask(problem.sink.plain);
    ask(problem.sink.fp8);
  }
  if constexpr (requires { problem.new_residual; }) ask(problem.new_residual);
  if constexpr (requires { problem.dx; }) ask(problem.dx);
  if constexpr (requires { problem.dgate; }) ask(problem.dgate);
  if constexpr (requires { problem.dlogits; }) ask(problem.dlogits);
  if constexpr (requires { problem.dup; }) ask(problem.dup);
  if constexpr (requires { problem.out; }) ask(problem.out);
}

}  // namespace fusenorm::cpu
