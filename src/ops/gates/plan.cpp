#include "ops/gates/plan.hpp"

namespace fusenorm::cuda {

StepPlan plan_for(const ConvStep& problem, const Gpu& /*gpu*/) {
  const int64_t elements = problem.extent.rows * problem.extent.width;
  return {static_cast<unsigned>(divide_up<int64_t>(elements, StepPlan::threads))};
}

StepPlan plan_for(const RecurrenceStep& problem, const Gpu& /*gpu*/) {
  return {static_cast<unsigned>(problem.extent.rows),
          static_cast<unsigned>(divide_up(problem.value_width, +StepPlan::columns))};
}

}  // namespace fusenorm::cuda
