// The norms, forward and backward. A row comes from memory once, and the later passes find it in
// the cache. backward.cu has the backward formulas.
#include "cpu/dense_row.hpp"
#include "cpu/norm.hpp"
#include "cpu/paired_row.hpp"
#include "cpu/sink.hpp"
#include "ops/norm/problem.hpp"
#include "ops/norm/terms.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {
namespace {

// The steps after `combine`. write(result) takes the row that they give.
template <class AnyRow, class Source, class Write>
void normalise(const NormForward& problem, const Task& task, int64_t index, Source values,
               Write write) {
  const AnyRow row{problem.extent, index};
  const Buffer scratch{task.buffer(1)}, weight{task.buffer(2)}, bias{task.buffer(3)};
  const float mean = problem.centred ? row.sum(values, scratch) / problem.divisor : 0;
  const auto centred = [=](int64_t column) { return values(column) - mean; };
  const float r = problem.centred
                      ? inverse_root(row, centred, problem.divisor, problem.eps, scratch)
                      : inverse_root(row, values, problem.divisor, problem.eps, scratch);
  if (problem.statistics != nullptr) {
    problem.saved(index)[0] = r;
    if (problem.centred) problem.saved(index)[1] = mean;
  }

  const bool biased = static_cast<bool>(problem.bias);
  const bool rare = problem.round_before_weight || problem.out_scale != 1 || problem.shift;
  if (!rare && biased)
    return write([=](int64_t at) { return centred(at) * r * weight(at) + bias(at); });
  if (!rare && !problem.centred)
    return write([=](int64_t at) { return values(at) * r * weight(at); });
  const DType early_rounding = problem.round_before_weight ? problem.terms.x.dtype : DType::float32;
  const auto affine = [=](int64_t column) {
    const Floats y = round_to(early_rounding, centred(column) * r) * weight(column);
    return biased ? y + bias(column) : y;
  };
  const float out_scale = problem.out_scale;
  if (!problem.shift) return write([=](int64_t column) { return affine(column) * out_scale; });
  const Buffer shifted{task.buffer(0)};
  row.read(problem.shift, [=](int64_t at, Floats shift) { shifted.put(at, affine(at) + shift); });
  write([=](int64_t column) { return shifted(column) * out_scale; });
}

// If x is the only term, and the output is just like it. Returns whether that is so.
template <class Type>
bool normalise_densely(const NormForward& problem, const Task& task, DType dtype) {
  const Terms& terms = problem.terms;
  const Stream& y = problem.sink.plain;
  using Dense = DenseRow<Type>;
  if (terms.x2 || terms.residual || terms.x_scale != 1 || problem.new_residual ||
      problem.sink.fp8 || !Dense::takes(problem.extent, terms.x, dtype) ||
      !Dense::takes(problem.extent, y, dtype))
    return false;
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Dense row{{problem.extent, index}};
    normalise<Row>(problem, task, index, row.view(terms.x),
                   [&](auto result) { row.write(y, result); });
  }
  Dense::finish_streaming();
  return true;
}

template <class AnyRow>
void differentiate(const NormBackward& problem, const Task& task, Buffer weight, Buffer dweight,
                   Buffer dbias) {
  const Buffer n{task.buffer(0)}, g{task.buffer(1)}, scratch{task.buffer(3)};
  const float out_scale = problem.out_scale;
  const float dx_scale = problem.dx_scale;
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const AnyRow row{problem.extent, index};
    const Statistics saved(problem, index);
    combine(problem.terms, row, n);
    row.read(problem.dy, [=](int64_t column, Floats dy) {
      const Floats d = dy * out_scale;
      const Floats normalised = saved.normalise(n(column));
      n.put(column, normalised);
      g.put(column, d * weight(column));
      if (dweight.data != nullptr) dweight.add(column, d * normalised);
      if (dbias.data != nullptr) dbias.add(column, d);
    });
    if (!problem.dx && !problem.dresidual) continue;

    through_norm(problem, row, n, g, saved.r, g, scratch);
    if (problem.dnew_residual) {
      row.read(problem.dnew_residual, [=](int64_t column, Floats d) { g.add(column, d); });
    }
    if (problem.dresidual) row.write(problem.dresidual, g);
    if (problem.dx) row.write(problem.dx, [=](int64_t column) { return g(column) * dx_scale; });
  }
}

}  // namespace

template <>
void kernel(const NormForward& problem, const Task& task) {
  const Terms& terms = problem.terms;
  const Sink& sink = problem.sink;
  const Buffer values{task.buffer(0)}, scratch{task.buffer(1)};
  const Buffer weight{task.buffer(2)}, bias{task.buffer(3)};
  load_weight(problem, weight);
  if (problem.bias) Row{problem.extent, 0}.read_into(problem.bias, bias);
  if (normalise_densely<Float16>(problem, task, DType::float16) ||
      normalise_densely<Float32>(problem, task, DType::float32))
    return;
  const bool paired = sink.plain && !sink.fp8 &&
                      PairedRow::takes(problem.extent, terms.x, terms.x2, terms.residual,
                                       problem.shift, sink.plain, problem.new_residual);
  if (paired) PairedRow::arrange(problem.extent, weight);
  if (paired && problem.bias) PairedRow::arrange(problem.extent, bias);

  const auto combine_terms = [&](const auto& row) {
    combine(terms, row, values);
    if (problem.new_residual) row.write(problem.new_residual, values);
  };
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    const PairedRow pairs{row};
    const auto write = [&](auto result) { write_row(sink, row, result, values, scratch); };
    const auto write_pairs = [&](auto result) { pairs.write(sink.plain, result); };
    if (!paired) {
      combine_terms(row);
      if (sink.plain || sink.fp8) normalise<Row>(problem, task, index, values, write);
    } else if (adds_in_one_pass(problem)) {
      const auto x = pairs.view(terms.x), residual = pairs.view(terms.residual);
      pairs.write(problem.new_residual, [=](int64_t at) { return x(at) + residual(at); });
      normalise<PairedRow>(problem, task, index, pairs.view(problem.new_residual), write_pairs);
    } else if (terms.residual || terms.x_scale != 1) {
      combine_terms(pairs);
      normalise<PairedRow>(problem, task, index, values, write_pairs);
    } else {
      normalise<PairedRow>(problem, task, index, pairs.view(terms.x), write_pairs);
    }
  }
}

template <>
void kernel(const NormBackward& problem, const Task& task) {
  const Terms& terms = problem.terms;
  const Buffer weight{task.buffer(2)};
  const Buffer dweight = start_partial(problem.sums.weight, problem.sums, task);
  const Buffer dbias = start_partial(problem.sums.bias, problem.sums, task);
  load_weight(problem, weight);
  if (!PairedRow::takes(problem.extent, terms.x, terms.x2, terms.residual, problem.dy,
                        problem.dnew_residual, problem.dx, problem.dresidual))
    return differentiate<Row>(problem, task, weight, dweight, dbias);
  PairedRow::arrange(problem.extent, weight);
  differentiate<PairedRow>(problem, task, weight, dweight, dbias);
  for (const Buffer sum : {dweight, dbias}) PairedRow::restore(problem.extent, sum);
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
