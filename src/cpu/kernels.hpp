// What each instruction set's build of the CPU kernels offers to the back end.
#pragma once

#include "core/problems.hpp"

namespace fusenorm::cpu {

inline constexpr int scratch_rows = 8;
inline constexpr int64_t scratch_multiple = 128;  // whole vectors, whole FP8 groups

// A run of rows for one thread.
struct Task {
  int64_t first_row, end_row;
  int64_t index;   // the partial row that its sums over rows go to
  float* scratch;  // scratch_rows buffers of `pitch` floats, aligned to 64 bytes
  int64_t pitch;

  [[nodiscard]] FUSENORM_INLINE float* buffer(int which) const { return scratch + which * pitch; }
};

// Each operation's cpu.cpp is compiled once for each instruction set, which FUSENORM_ISA names, and
// specialises `kernel` for its problems.
namespace baseline {
template <class Problem>
void kernel(const Problem& problem, const Task& task);
}
namespace avx2 {
template <class Problem>
void kernel(const Problem& problem, const Task& task);
}
namespace avx512 {
template <class Problem>
void kernel(const Problem& problem, const Task& task);
}

enum class InstructionSet : uint8_t { baseline, avx2, avx512 };

InstructionSet active_instruction_set();

template <class Problem>
auto active_kernel() {
  [[maybe_unused]] const InstructionSet active = active_instruction_set();
#ifdef __x86_64__
  if (active == InstructionSet::avx512) return avx512::kernel<Problem>;
  if (active == InstructionSet::avx2) return avx2::kernel<Problem>;
#endif
  return baseline::kernel<Problem>;
}

// Adds up one gradient's partial rows; with none, it writes zeros. Its "rows" are the totals.
struct Totals {
  Extent extent;
  const ColumnSum& sum;
  const ColumnSums& sums;
};

// Switches the whole process to that instruction set; false if this processor lacks it.
bool use_instruction_set(std::string_view name);

}  // namespace fusenorm::cpu
