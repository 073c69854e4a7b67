// total[column] = the sum of that column of the partial rows, rounded once.
#include "cpu/row.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {

template <>
void kernel(const Totals& problem, const Task& task) {
  const auto& [extent, sum, sums] = problem;
  for (int64_t which = task.first_row; which < task.end_row; ++which) {
    const Row row{extent, which};
    if (sums.partial_rows == 0) {
      row.write(sum.total, [](int64_t) { return Floats{}; });
      continue;
    }
    const Buffer total{sum.partials + which * sums.pitch};
    for (int64_t index = 1; index < sums.partial_rows; ++index) {
      const Buffer partial = total.from(index * sums.totals * sums.pitch);
      row.each([=](int64_t column) { total.add(column, partial(column)); });
    }
    row.write(sum.total, total);
  }
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
