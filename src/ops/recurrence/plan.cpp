#include "ops/recurrence/plan.hpp"

#include <algorithm>

namespace fusenorm::cuda {

bool runs_in_chunks(const Recurrence& problem, DType dtype) {
  return dtype != DType::float32 && problem.sequences.tokens > 1 &&
         (problem.key_width == 64 || problem.key_width == 128) &&
         problem.value_width % walked_columns == 0;
}

RecurrencePlan plan_for(const Recurrence& problem, const Gpu& gpu) {
  const Sequences& sequences = problem.sequences;
  if (!problem.chunked) {
    return {.one_step = !problem.backward && sequences.tokens == 1 &&
                        sequences.borders == nullptr &&
                        problem.key_width <= RecurrencePlan::most_step_keys &&
                        problem.value_width % 4 == 0 && problem.state.in_vectors &&
                        problem.final_state.in_vectors};
  }
  const int64_t walks =
      problem.extent.rows * (problem.value_width / walked_columns) * (problem.backward ? 2 : 1);
  const auto room = static_cast<int>(gpu.multiprocessors / walks);
  return {.chunked = true,
          .movers = room > 0,
          .segments = std::clamp(std::min(room, sequences.tokens / chunk_tokens), 1, 4)};
}

RecurrencePlan plan_for(const RecurrenceTotals& /*problem*/, const Gpu& /*gpu*/) { return {}; }

}  // namespace fusenorm::cuda
