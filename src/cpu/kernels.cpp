// Compiled once for each instruction set, which FUSENORM_ISA names.
#include "cpu/activation.hpp"
#include "cpu/dequantize.hpp"
#include "cpu/gated_norm.hpp"
#include "cpu/norm.hpp"
#include "cpu/rope.hpp"
#include "cpu/tile_cast.hpp"

#define FUSENORM_QUOTE(name) #name
#define FUSENORM_NAME(name) FUSENORM_QUOTE(name)

namespace fusenorm::cpu::FUSENORM_ISA {
namespace {

void column_sum(const ColumnSum& sum, const ColumnSums& sums, int64_t width) {
  const Extent extent{.rows = 1, .width = width};
  const Row row{extent, 0};
  if (sums.partial_rows == 0) return row.write(sum.total, [](int64_t) { return Floats{}; });
  const Buffer total{sum.partials};
  for (int64_t index = 1; index < sums.partial_rows; ++index) {
    const Buffer partial{sum.partials + index * sums.pitch};
    row.each([=](int64_t column) { total.add(column, partial(column)); });
  }
  row.write(sum.total, total);
}

void run_any(const AnyProblem& problem, const Task& task) {
  std::visit([&](const auto* known) { run(*known, task); }, problem);
}

}  // namespace

const Kernels kernels{FUSENORM_NAME(FUSENORM_ISA), run_any, column_sum};

}  // namespace fusenorm::cpu::FUSENORM_ISA
