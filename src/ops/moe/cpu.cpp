// The kernels of a mixture of experts. The CUDA files have the formulas.
#include "cpu/paired_row.hpp"
#include "cpu/sink.hpp"
#include "ops/moe/problem.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {
namespace {

constexpr auto zeros = [](int64_t) { return Floats{}; };

bool is_a_copy(const MoeScatter& problem) {
  const Stream &x = problem.x, &y = problem.sink.plain;
  return !problem.weights && !problem.dweights && !problem.sink.fp8 && y && x.dtype == y.dtype &&
         x.column_stride == size_of(x.dtype) && y.column_stride == x.column_stride;
}

// Scattered rows defeat the processor's prefetcher, and memcpy would wait for each line.
void copy(char* target, const char* source, int64_t bytes, const char* next_target) {
  constexpr int64_t line = 64, size = sizeof(Words);
  int64_t at = 0;
  for (; at + line <= bytes; at += line) {
    __builtin_prefetch(next_target + at, 0, 2);
    for (int64_t part = 0; part < line; part += size)
      store(target + at + part, load<Words>(source + at + part));
  }
  __builtin_memcpy(target + at, source + at, bytes - at);
}

template <class AnyRow>
void combine(const MoeCombine& problem, const Task& task) {
  const Buffer sum{task.buffer(0)};
  for (int64_t token = task.first_row; token < task.end_row; ++token) {
    const AnyRow result{problem.extent, token};
    result.each([=](int64_t column) { sum.put(column, Floats{}); });
    for (int64_t slot = token * problem.choices; slot < (token + 1) * problem.choices; ++slot) {
      const int64_t index = problem.row_of(slot);
      if (index < 0) continue;
      const AnyRow row{problem.permuted, index};
      const float weight = problem.weights ? cleaned(problem.weights.read(slot)) : 1.0F;
      row.read(problem.y, [=](int64_t column, Floats y) { sum.add(column, weight * y); });
    }
    result.write(problem.out, sum);
  }
}

}  // namespace

// A counting sort, with each expert's next row where its end will be.
template <>
void kernel(const MoeRoute& problem, const Task& /*task*/) {
  std::int32_t* next = problem.ends;
  __builtin_memset(next, 0, problem.experts * sizeof *next);
  for (int slot = 0; slot < problem.slots; ++slot) {
    const int expert = problem.expert_of(slot);
    if (expert >= 0 && expert + 1 < problem.experts) ++next[expert + 1];
  }
  for (int expert = 1; expert < problem.experts; ++expert) next[expert] += next[expert - 1];
  for (int slot = 0; slot < problem.slots; ++slot) {
    const int expert = problem.expert_of(slot);
    problem.rows[slot] = expert < 0 ? -1 : next[expert]++;
  }
}

template <>
void kernel(const MoeScatter& problem, const Task& task) {
  const Buffer x{task.buffer(0)}, first{task.buffer(1)}, second{task.buffer(2)};
  const Sink& sink = problem.sink;
  const bool writes = sink.plain || sink.fp8, copies = is_a_copy(problem);
  int64_t held = -1;
  for (int64_t slot = task.first_row; slot < task.end_row; ++slot) {
    if (writes && problem.taken[slot] == 0)
      write_row(sink, {problem.extent, slot}, zeros, first, second);
    const int64_t token = slot / problem.choices;
    const Row row{problem.extent, problem.row_of(slot)};
    if (row.row < 0) {
      if (problem.dweights) problem.dweights.write(slot, 0);
      continue;
    }
    if (copies) {
      const int64_t next = slot + 1 < task.end_row ? problem.row_of(slot + 1) : row.row;
      copy(problem.extent.row_start(sink.plain, row.row),
           problem.tokens.row_start(problem.x, token),
           problem.extent.width * problem.x.column_stride,
           problem.extent.row_start(sink.plain, larger<int64_t>(next, 0)));
      continue;
    }
    if (held != token) Row{problem.tokens, held = token}.read_into(problem.x, x);
    if (problem.dweights) {
      row.read(problem.y, [=](int64_t column, Floats y) { first.put(column, y * x(column)); });
      problem.dweights.write(slot, row.sum(first, second));
    }
    const float weight = problem.weights ? problem.weights.read(slot) : 1.0F;
    if (writes) write_row(sink, row, [=](int64_t at) { return x(at) * weight; }, first, second);
  }
}

template <>
void kernel(const MoeCombine& problem, const Task& task) {
  if (PairedRow::takes(problem.extent, problem.y, problem.out))
    return combine<PairedRow>(problem, task);
  combine<Row>(problem, task);
}

template <>
void kernel(const MoeBias& problem, const Task& task) {
  const Buffer values{task.buffer(0)};
  const Extent table{.rows = problem.offsets.experts, .width = problem.extent.width};
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    if (index >= problem.offsets.total()) {
      row.write(problem.y, zeros);
    } else if (problem.bias) {
      Row{table, problem.offsets.expert_of(index)}.read_into(problem.bias, values);
      row.read(problem.y, [=](int64_t column, Floats y) { values.add(column, y); });
      row.write(problem.y, values);
    }
  }
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
