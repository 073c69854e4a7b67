// qk_norm_rope, forward and backward. kernels.cu has the formulas.
#include <cmath>

#include "cpu/norm.hpp"
#include "ops/rope/problem.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {
namespace {

// The rotation of one token's heads, or with kBackward its transpose.
template <bool kBackward>
struct Rotation {
  const RopeProblem& problem;
  Buffer cos, sin;

  void load(const RopeSide& side, int64_t index) const {
    Extent rotated = side.extent;
    rotated.width = problem.rotary_width;
    const Row row{rotated, index};
    const Positions& positions = side.positions;
    const int64_t position = positions.stream ? positions.of(side.extent, index) : 0;
    row.read_into(moved(side.cos, position, positions.cos_stride), cos);
    row.read_into(moved(side.sin, position, positions.sin_stride), sin);
    if (position >= 0) return;
    for (int64_t column = 0; column < rotated.width; ++column) cos.data[column] = NAN;
  }

  void apply(Buffer values) const {
    const auto turn = [row = values.data, cos = cos.data, sin = sin.data](int64_t a, int64_t b) {
      const float first = row[a], second = row[b];
      row[a] = first * cos[a] + second * (kBackward ? sin[b] : -sin[a]);
      row[b] = second * cos[b] + first * (kBackward ? -sin[a] : sin[b]);
    };
    const int64_t pairs = problem.rotary_width / 2;
    if (problem.interleaved) {
      for (int64_t pair = 0; pair < pairs; ++pair) turn(2 * pair, 2 * pair + 1);
    } else {
      for (int64_t pair = 0; pair < pairs; ++pair) turn(pair, pair + pairs);
    }
  }

  // Calls step(row) for this side's share of a task, which counts the rows of the problem's extent.
  template <class Step>
  void for_each_row(const RopeSide& side, const Task& task, Step step) const {
    if (side.heads == 0) return;
    const int64_t most_heads = problem.extent.rows / (side.extent.rows / side.heads);
    for (int64_t token = task.first_row / most_heads; token < task.end_row / most_heads; ++token) {
      load(side, token * side.heads);
      for (int64_t head = 0; head < side.heads; ++head)
        step(Row{side.extent, token * side.heads + head});
    }
  }
};

}  // namespace

template <>
void kernel(const RopeForward& problem, const Task& task) {
  const Buffer values{task.buffer(0)}, scratch{task.buffer(1)}, weight{task.buffer(2)};
  const Rotation<false> rotation{problem, {task.buffer(3)}, {task.buffer(4)}};
  for (const RopeSide& side : problem.sides) {
    const DType dtype = side.terms.x.dtype;
    const DType early_rounding = problem.round_before_weight ? dtype : DType::float32;
    if (!side.weight_per_head) load_weight(side, weight);
    rotation.for_each_row(side, task, [&](const Row& row) {
      row.read_into(side.terms.x, values);
      if (side.weight_per_head) load_weight(side, weight, row.row);
      if (problem.normalised) {
        const float r = inverse_root(row, values, side.divisor, problem.eps, scratch);
        if (side.statistics != nullptr) *side.saved(row.row) = r;
        row.each([=](int64_t at) {
          values.put(at, round_to(dtype, round_to(early_rounding, values(at) * r) * weight(at)));
        });
      }
      rotation.apply(values);
      row.write(side.out, values);
    });
  }
}

template <>
void kernel(const RopeBackward& problem, const Task& task) {
  const Buffer n{task.buffer(0)}, g{task.buffer(1)}, weight{task.buffer(2)},
      scratch{task.buffer(3)};
  const Rotation<true> rotation{problem, {task.buffer(4)}, {task.buffer(5)}};
  for (const RopeSide& side : problem.sides) {
    const Buffer partials = start_partial(side.dweight, problem.sums, task);
    if (!side.weight_per_head) load_weight(side, weight);
    rotation.for_each_row(side, task, [&](const Row& row) {
      row.read_into(side.dy, g);
      rotation.apply(g);
      if (side.weight_per_head) load_weight(side, weight, row.row);
      if (problem.normalised) {
        const float r = *side.saved(row.row);
        const int64_t total = row.row % problem.sums.totals * problem.sums.pitch;
        row.read(side.terms.x, [=](int64_t column, Floats x) {
          n.put(column, x * r);
          if (partials.data != nullptr) partials.add(total + column, g(column) * n(column));
          g.put(column, g(column) * weight(column));
        });
        through_norm(side, row, n, g, r, g, scratch);
      }
      if (side.out) row.write(side.out, g);
    });
  }
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
