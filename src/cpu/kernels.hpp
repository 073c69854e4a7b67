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

struct Kernels {
  const char* instruction_set;
  void (*run)(const AnyProblem& problem, const Task& task);
  void (*column_sum)(const ColumnSum& sum, const ColumnSums& sums, int64_t width);
};

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

const Kernels& active_kernels();

// Switches the whole process to that instruction set; false if this processor lacks it.
bool use_instruction_set(std::string_view name);

}  // namespace fusenorm::cpu
