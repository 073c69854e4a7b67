// Cuts a problem into runs of rows and gives them to threads.
#pragma once

#include <functional>

#include "cpu/kernels.hpp"
#include "cpu/pages.hpp"

namespace fusenorm::cpu {

// Enough runs to occupy a large machine, but long enough that their partial rows cost little.
inline int64_t partial_rows(int64_t rows) {
  return smaller<int64_t>(divide_up<int64_t>(rows, 32), 128);
}

// `tasks` is the number of runs of rows, or 0 for one a thread.
void run_tasks(const std::function<void(const Task&)>& kernel, const Extent& extent, int64_t tasks,
               const Context& context);

template <class Problem>
void run(const Problem& problem, int64_t tasks, const Context& context) {
  ask_for_huge_pages(problem);
  run_tasks(
      [&problem, kernel = active_kernel<Problem>()](const Task& task) { kernel(problem, task); },
      problem.extent, tasks, context);
}

void finish(const ColumnSums& sums, int64_t width);

}  // namespace fusenorm::cpu
