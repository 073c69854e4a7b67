#include "ops/gates/plan.hpp"

namespace fusenorm::cuda {

ScalingPlan plan_for(const HeadScaling& problem, const Gpu& /*gpu*/) {
  const int64_t threads = problem.extent.rows * ScalingPlan::lanes;
  const bool is_whole = problem.extent.width * size_of(problem.x.dtype) % 16 == 0;
  return {static_cast<unsigned>(divide_up<int64_t>(threads, ScalingPlan::threads)),
          is_whole && problem.x.in_vectors && problem.other.in_vectors && problem.y.in_vectors};
}

StepPlan plan_for(const ConvStep& problem, const Gpu& /*gpu*/) {
  const int64_t elements = problem.extent.rows * problem.extent.width;
  return {static_cast<unsigned>(divide_up<int64_t>(elements, StepPlan::threads))};
}

StepPlan plan_for(const RecurrenceStep& problem, const Gpu& /*gpu*/) {
  return {static_cast<unsigned>(problem.extent.rows),
          static_cast<unsigned>(divide_up(problem.value_width, +StepPlan::columns))};
}

}  // namespace fusenorm::cuda
