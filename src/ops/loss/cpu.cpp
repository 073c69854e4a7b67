// The losses, forward and backward. softmax.hpp has the formulas.
//
// Forward reads a row once, into a buffer. Its sums are pairwise, so every instruction set gives
// the same bits.
#include "cpu/row.hpp"
#include "ops/loss/softmax.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {
namespace {

using Steps = Softmax<Math>;

// Fills the buffer with z, and finds the first of its largest.
template <bool kCapped>
RowSummary read_z(const Loss& shared, const Row& row, Buffer z) {
  const Loss problem = shared;  // the buffer's stores could be to the original
  const int width = static_cast<int>(row.extent.width);
  Floats tops = splat(-INFINITY);
  Integers places{};
  row.read(problem.logits, [&](int64_t at, Floats logits) {
    const int column = static_cast<int>(at);
    Floats values = Steps::transformed<kCapped>(problem, logits).value;
    if (width - column < lanes) values = keep_first(width - column, values, -INFINITY);
    z.put(column, values);
    places = values > tops ? Integers{} + column : places;
    tops = values > tops ? values : tops;
  });
  RowSummary found;
  for (int lane = 0; lane < lanes; ++lane) {
    const int place = places[lane] + lane;
    if (tops[lane] > found.top || (tops[lane] == found.top && place < found.argmax)) {
      found.top = tops[lane];
      found.argmax = place;
    }
  }
  return found;
}

// As in PyTorch, the first NaN is a row's largest z. Only a row whose sum is NaN is searched.
void find_nan(const Loss& problem, const Row& row, Buffer z, RowSummary& found) {
  (problem.capped ? read_z<true> : read_z<false>)(problem, row, z);
  for (int column = 0; column < row.extent.width; ++column) {
    if (!__builtin_isnan(z.data[column])) continue;
    found.top = NAN;
    found.argmax = column;
    return;
  }
}

RowSummary summarise(const LossForward& problem, const Row& row, int64_t label, const Task& task) {
  const Buffer z{task.buffer(0)}, scratch{task.buffer(1)};
  RowSummary found = (problem.capped ? read_z<true> : read_z<false>)(problem, row, z);
  if (problem.selects(label)) found.chosen = z.data[label];
  if (problem.mean_logit || problem.smoothing != 0) found.total = row.sum(z, scratch);
  if (z.data[found.argmax] == found.top) z.data[found.argmax] = -INFINITY;  // unless it is a NaN
  found.rest = row.sum(
      [z, top = finite_top(found.top)](int64_t column) {
        const Floats d = Steps::below(z(column), top), e = Steps::exp(d);
        z.put(column, e * d);
        return e;
      },
      scratch);
  if (problem.entropy || problem.statistics != nullptr) found.weighted = row.sum(z, scratch);
  if (__builtin_isnan(found.rest)) find_nan(problem, row, z, found);
  return found;
}

template <bool kCapped>
void write_gradient(const LossBackward& shared, const Row& row, Buffer gradient) {
  const Loss problem = shared;
  const int64_t label = problem.label(row.row);
  const Slopes slopes =
      slopes_of(shared, upstream_of(shared, row.row, label), shared.statistics[row.row]);
  if (slopes.idle) return row.write(shared.dlogits, [](int64_t) { return Floats{}; });
  const int64_t chosen = problem.selects(label) ? label - label % lanes : -1;
  row.read(problem.logits, [=](int64_t column, Floats logits) {
    gradient.put(column, slopes.of_class<Math, kCapped>(problem, logits));
    if (column == chosen)
      gradient.data[label] = slopes.of_label<Math, kCapped>(problem, logits)[label - chosen];
  });
  row.write(shared.dlogits, gradient);
}

}  // namespace

template <>
void kernel(const LossForward& problem, const Task& task) {
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const int64_t label = problem.label(index);
    const bool reads = problem.reads_ignored || problem.selects(label);
    write_results(problem, index, label,
                  reads ? summarise(problem, {problem.extent, index}, label, task) : RowSummary{});
  }
}

template <>
void kernel(const LossBackward& problem, const Task& task) {
  const auto write = problem.capped ? write_gradient<true> : write_gradient<false>;
  for (int64_t index = task.first_row; index < task.end_row; ++index)
    write(problem, {problem.extent, index}, {task.buffer(0)});
}

// A row at a time, which backward then finds in the cache.
template <>
void kernel(const LossBoth& problem, const Task& task) {
  for (Task one = task; one.first_row < task.end_row; ++one.first_row) {
    one.end_row = one.first_row + 1;
    kernel(problem.forward, one);
    kernel<LossBackward>(problem, one);
  }
}

template <>
void kernel(const LossTotal& problem, const Task& /*task*/) {
  problem.write(problem.part(0, 1));
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
