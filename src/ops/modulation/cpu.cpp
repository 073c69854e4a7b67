// The norms with modulation, and the gated add alone. The CUDA files have the formulas.
#include "cpu/norm.hpp"
#include "cpu/paired_row.hpp"
#include "cpu/sink.hpp"
#include "ops/modulation/problem.hpp"
#include "ops/norm/terms.hpp"

namespace fusenorm::cpu::FUSENORM_ISA {
namespace {

constexpr float nothing = -0.0F;  // adding it changes no value, not even a zero's sign

// A stream's row plus `offset`, read again only when another is asked for. An absent stream holds
// `neutral`, which changes no bit of a result.
class Held {
 public:
  Held(const Stream& stream, const Extent& extent, float* memory, bool paired, float neutral,
       float offset = nothing)
      : stream_(stream), extent_(extent), buffer_{memory}, paired_(paired), offset_(offset) {
    if (!stream) Row{extent, 0}.each([&](int64_t column) { buffer_.put(column, splat(neutral)); });
  }

  Buffer at(int64_t row) {
    const char* start = stream_ ? extent_.row_start(stream_, row) : nullptr;
    if (start == start_) return buffer_;
    start_ = start;
    const auto put = [buffer = buffer_, offset = offset_](int64_t at, Floats value) {
      buffer.put(at, value + offset);
    };
    if (paired_ && PairedRow::takes(extent_, stream_)) {
      PairedRow{extent_, row}.read(stream_, put);
    } else {
      Row{extent_, row}.read(stream_, put);
      if (paired_) PairedRow::arrange(extent_, buffer_);
    }
    return buffer_;
  }

 private:
  const Stream& stream_;
  const Extent& extent_;
  Buffer buffer_;
  bool paired_;
  float offset_;
  const char* start_ = nullptr;
};

struct Factors {
  Held weight, bias, scale, gate;

  template <class Problem>
  Factors(const Problem& problem, const Task& task, bool paired)
      : weight(problem.weight, problem.extent, task.buffer(2), paired, 1, problem.weight_offset),
        bias(problem.bias, problem.extent, task.buffer(3), paired, nothing),
        scale(problem.scale, problem.extent, task.buffer(4), paired, 1, 1),
        gate(problem.gate, problem.extent, task.buffer(5), paired, 1) {}
};

Terms without_residual(Terms terms) {
  terms.residual = {};
  return terms;
}

template <class AnyRow>
void combine_gated(const Terms& terms, const AnyRow& row, Buffer gate, Buffer sum) {
  combine(without_residual(terms), row, sum);
  if (!terms.residual) return;
  const DType rounding = terms.round_sum ? terms.residual.dtype : DType::float32;
  row.read(terms.residual, [=](int64_t column, Floats residual) {
    sum.put(column, round_to(rounding, sum(column) * gate(column) + residual));
  });
}

template <class AnyRow, class Source, class Write>
void normalise(const ModulatedForward& problem, const Task& task, Factors& factors, Buffer shift,
               int64_t index, Source values, Write write) {
  const AnyRow row{problem.extent, index};
  const Buffer scratch{task.buffer(1)}, scale = factors.scale.at(index);
  const float mean = problem.centred ? row.sum(values, scratch) / problem.divisor : 0;
  const auto centred = [=](int64_t column) { return values(column) - mean; };
  const float r = inverse_root(row, centred, problem.divisor, problem.eps, scratch);
  if (problem.statistics != nullptr) {
    problem.saved(index)[0] = r;
    if (problem.centred) problem.saved(index)[1] = mean;
  }
  if (!problem.weight && !problem.bias && !problem.round_before_weight && problem.out_scale == 1)
    return write([=](int64_t at) { return centred(at) * r * scale(at) + shift(at); });
  const Buffer weight = factors.weight.at(index), bias = factors.bias.at(index);
  const DType early_rounding = problem.round_before_weight ? problem.terms.x.dtype : DType::float32;
  write([=, out_scale = problem.out_scale](int64_t at) {
    const Floats y = round_to(early_rounding, centred(at) * r) * weight(at) + bias(at);
    return (y * scale(at) + shift(at)) * out_scale;
  });
}

// One row of a sum, and of a gradient that is none. Either may be absent.
struct Collector {
  Buffer partial;
  const Stream& rows;

  template <class AnyRow, class Source>
  void add(const AnyRow& row, Source terms) const {
    if (rows) row.write(rows, terms);
    if (partial.data != nullptr)
      row.each([=, sum = partial](int64_t column) { sum.add(column, terms(column)); });
  }
};

template <class AnyRow>
void differentiate(const ModulatedBackward& problem, const Task& task) {
  const Buffer n{task.buffer(0)}, g{task.buffer(1)}, scratch{task.buffer(6)};
  const ColumnSums layout{.pitch = problem.pitch};
  const Buffer products = start_partial(problem.product_sum, layout, task);
  const Buffer plain = start_partial(problem.plain_sum, layout, task), none{nullptr};
  const Stream absent;
  const bool affine = problem.sums_affine;
  const Collector dscale{affine ? none : products, problem.dscale};
  const Collector dshift{affine ? none : plain, problem.dshift};
  const Collector dweight{affine ? products : none, absent}, dbias{affine ? plain : none, absent};
  const Collector dgate{start_partial(problem.gate_sum, layout, task), problem.dgate};
  const bool wants_dgate = problem.dgate || problem.gate_sum.total;
  const bool sums_alone = !problem.dx && !problem.dresidual && !wants_dgate;
  // Sums for the scale and the shift, and no weight or bias: one pass serves.
  const bool usual = dscale.partial.data != nullptr && dshift.partial.data != nullptr &&
                     !problem.weight && !problem.bias;
  constexpr bool paired = std::is_same_v<AnyRow, PairedRow>;
  Factors factors(problem, task, paired);

  const int64_t first = task.index % problem.samples * problem.rows_each;
  const int64_t part = task.index / problem.samples;
  const int64_t each = divide_up(problem.rows_each, problem.parts);
  const int64_t end = first + smaller((part + 1) * each, problem.rows_each);
  for (int64_t index = first + part * each; index < end; ++index) {
    const AnyRow row{problem.extent, index};
    const Buffer gate = factors.gate.at(index);
    if (problem.dy) {
      const Buffer weight = factors.weight.at(index), bias = factors.bias.at(index);
      const Buffer scale = factors.scale.at(index);
      const Statistics saved(problem, index);
      if (problem.normalised) {
        row.read_into(problem.normalised, n);
      } else {
        combine_gated(problem.terms, row, gate, n);
      }
      const float out_scale = problem.out_scale;
      if (usual) {
        row.read(problem.dy, [=](int64_t at, Floats dy) {
          const Floats normalised = saved.normalise(n(at)), d = dy * out_scale;
          n.put(at, normalised);
          g.put(at, d * scale(at));
          plain.add(at, d);
          products.add(at, d * normalised);
        });
      } else {
        row.read(problem.dy, [=](int64_t column, Floats dy) {
          n.put(column, saved.normalise(n(column)));
          g.put(column, dy * out_scale);
        });
        dshift.add(row, g);
        dscale.add(row, [=](int64_t at) { return g(at) * (n(at) * weight(at) + bias(at)); });
        dbias.add(row, [=](int64_t at) { return g(at) * scale(at); });
        dweight.add(row, [=](int64_t at) { return g(at) * scale(at) * n(at); });
        if (!sums_alone) row.each([=](int64_t at) { g.put(at, g(at) * scale(at) * weight(at)); });
      }
      if (sums_alone) continue;
      through_norm(problem, row, n, g, saved.r, g, scratch);
      if (problem.dnew_residual)
        row.read(problem.dnew_residual, [=](int64_t column, Floats d) { g.add(column, d); });
    } else {
      row.read_into(problem.dnew_residual, g);
    }
    if (wants_dgate) {
      combine(without_residual(problem.terms), row, n);
      dgate.add(row, [=](int64_t column) { return g(column) * n(column); });
    }
    if (problem.dresidual) row.write(problem.dresidual, g);
    if (problem.dx) {
      row.write(problem.dx,
                [=, factor = problem.dx_scale](int64_t at) { return g(at) * gate(at) * factor; });
    }
  }
  if (!paired) return;
  for (const Buffer sum : {products, plain, dgate.partial}) PairedRow::restore(problem.extent, sum);
}

}  // namespace

template <>
void kernel(const ModulatedForward& problem, const Task& task) {
  const Terms& terms = problem.terms;
  const Sink& sink = problem.sink;
  const Buffer values{task.buffer(0)}, scratch{task.buffer(1)};
  const bool paired =
      !sink.fp8 && PairedRow::takes(problem.extent, terms.x, terms.x2, terms.residual, sink.plain,
                                    problem.new_residual);
  Factors factors(problem, task, paired);
  Held shifts(problem.shift, problem.extent, task.buffer(6), paired, nothing);
  for (int64_t index = task.first_row; index < task.end_row; ++index) {
    const Row row{problem.extent, index};
    const PairedRow pairs{row};
    const auto add = [&](const auto& any) {
      combine_gated(terms, any, factors.gate.at(index), values);
      if (problem.new_residual) any.write(problem.new_residual, values);
      return sink.plain || sink.fp8;
    };
    const auto write = [&](auto result) { write_row(sink, row, result, values, scratch); };
    const auto write_pairs = [&](auto result) { pairs.write(sink.plain, result); };
    const Buffer shift = shifts.at(index);
    if (!paired) {
      if (add(row)) normalise<Row>(problem, task, factors, shift, index, values, write);
    } else if (!terms.residual && terms.x_scale == 1) {
      normalise<PairedRow>(problem, task, factors, shift, index, pairs.view(terms.x), write_pairs);
    } else if (adds_in_one_pass(problem)) {
      const auto x = pairs.view(terms.x), residual = pairs.view(terms.residual);
      const Buffer gate = factors.gate.at(index);
      pairs.write(problem.new_residual,
                  [=](int64_t at) { return x(at) * gate(at) + residual(at); });
      const auto sum = pairs.view(problem.new_residual);
      if (sink.plain) normalise<PairedRow>(problem, task, factors, shift, index, sum, write_pairs);
    } else if (add(pairs)) {
      normalise<PairedRow>(problem, task, factors, shift, index, values, write_pairs);
    }
  }
}

template <>
void kernel(const ModulatedBackward& problem, const Task& task) {
  const Terms& terms = problem.terms;
  const bool paired =
      PairedRow::takes(problem.extent, terms.x, terms.x2, terms.residual, problem.normalised,
                       problem.dy, problem.dnew_residual, problem.dx, problem.dresidual,
                       problem.dscale, problem.dshift, problem.dgate);
  if (paired) return differentiate<PairedRow>(problem, task);
  differentiate<Row>(problem, task);
}

}  // namespace fusenorm::cpu::FUSENORM_ISA
