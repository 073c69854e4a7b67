// `prepare` for the model operations: qk_norm_rope and gated_rms_norm.
#include "core/operands.hpp"
#include "core/prepare.hpp"

namespace fusenorm {
namespace {

// What an error calls the operands of one side.
struct SideNames {
  const char *x, *weight, *out, *dy, *dx, *dweight;
};
constexpr std::array<SideNames, 2> side_names{
    {{"q", "q_weight", "q_out", "dq_out", "dq", "dq_weight"},
     {"k", "k_weight", "k_out", "dk_out", "dk", "dk_weight"}}};

// A table [..., rotary_dim] as [..., heads, rotary_dim], the same for every head.
ConstView for_each_head(const char* name, const ConstView& table, const ConstView& x) {
  require_present(name, table);
  require_well_formed(name, table);
  const int last = x.rank - 1;
  if (table.rank != last) {
    refuse(name, std::to_string(last) + " dimensions", std::to_string(table.rank));
  }
  ConstView view = table;
  view.rank = x.rank;
  view.shape[last] = table.shape[last - 1];
  view.strides[last] = table.strides[last - 1];
  view.shape[last - 1] = x.shape[last - 1];
  view.strides[last - 1] = 0;
  return view;
}

void check_rope(const RopeInputs& in, RopeProblem& problem) {
  for (const auto& [name, x] : {std::pair{"q", in.q}, {"k", in.k}}) {
    require_present(name, x);
    require_well_formed(name, x);
    if (x.rank < 2) refuse(name, "heads and head_dim", "one dimension");
  }
  const int last = in.q.rank - 1;
  ConstView like = in.q;
  like.shape[last - 1] = in.k.shape[last - 1];
  require_shape("k", in.k, like);
  require_dtype("k", in.k, in.q.dtype, in.q.dtype);
  require_eps(in.eps);
  require_finite("weight_offset", in.weight_offset);
  require_absent("q_weight", in.q_weight.present() && !in.normalise, "without the norm");
  require_absent("k_weight", in.k_weight.present() && !in.normalise, "without the norm");
  problem.rotary_width = for_each_head("cos", in.cos, in.q).shape[last];
  if (problem.rotary_width % 2 != 0 || problem.rotary_width > in.q.shape[last]) {
    refuse("cos", "an even width of at most head_dim", std::to_string(problem.rotary_width));
  }
  problem.eps = in.eps;
  problem.interleaved = in.interleaved;
  problem.normalised = in.normalise;
  problem.round_before_weight = in.round_before_weight;
}

void add_side(const RopeInputs& in, int index, int64_t rotary_width, Operands& operands,
              RopeSide& side) {
  const SideNames& names = side_names.at(index);
  const ConstView& x = index == 0 ? in.q : in.k;
  operands.rows(names.x, x, Use::read, side.terms.x);
  operands.columns(names.weight, index == 0 ? in.q_weight : in.k_weight, Use::read, side.weight);
  operands.short_rows("cos", for_each_head("cos", in.cos, x), rotary_width, side.cos);
  operands.short_rows("sin", for_each_head("sin", in.sin, x), rotary_width, side.sin);
  // A thread reads its columns' partners too, so nothing works in place.
  operands.apart("q", in.q);
  operands.apart("k", in.k);
  operands.apart(side_names.at(1 - index).weight, index == 0 ? in.k_weight : in.q_weight);
  side.heads = x.shape[x.rank - 2];
  side.divisor = static_cast<float>(x.shape[x.rank - 1]);
  if (in.weight_offset != 0) side.weight_offset = in.weight_offset;
}

int larger_side(const RopeInputs& in) {
  return in.k.shape[in.k.rank - 2] > in.q.shape[in.q.rank - 2] ? 1 : 0;
}

void add_inputs(const GatedNormInputs& in, Operands& operands, GatedNorm& problem) {
  require_eps(in.eps);
  require_present("gate", in.gate);
  const int64_t width = in.x.shape[in.x.rank - 1];
  if (in.group < 0 || (in.group != 0 && width % in.group != 0)) {
    refuse("group", "a divisor of " + std::to_string(width), std::to_string(in.group));
  }
  operands.rows("x", in.x, Use::read, problem.terms.x);
  operands.rows("gate", in.gate, Use::read, problem.gate);
  operands.columns("weight", in.weight, Use::read, problem.weight);
  problem.slices = in.group == 0 ? 1 : width / in.group;
  problem.divisor = static_cast<float>(in.group == 0 ? width : in.group);
  problem.gate_first = in.gate_first;
}

void finish(Operands& operands, GatedNorm& problem) {
  problem.slice = problem.extent = operands.finish();
  problem.slice.width /= larger<int64_t>(problem.slices, 1);
}

}  // namespace

RopeForward prepare(const RopeInputs& inputs, const RopeOutputs& outputs) {
  RopeForward problem;
  check_rope(inputs, problem);
  const std::array<ConstView, 2> results{outputs.q, outputs.k};
  const std::array<ConstView, 2> statistics{outputs.q_statistics, outputs.k_statistics};
  for (const int index : {0, 1}) {
    const SideNames& names = side_names.at(index);
    RopeSide& side = problem.sides[index];
    Operands operands(names.x, index == 0 ? inputs.q : inputs.k);
    add_side(inputs, index, problem.rotary_width, operands, side);
    require_present(names.out, results.at(index));
    require_dtype(names.out, results.at(index), inputs.q.dtype, inputs.q.dtype);
    require_absent("statistics", statistics.at(index).present() && !inputs.normalise,
                   "without the norm");
    operands.rows(names.out, results.at(index), Use::write, side.out);
    side.statistics = operands.statistics(statistics.at(index), Use::write, 1);
    operands.apart(side_names.at(1 - index).out, results.at(1 - index));
    operands.apart("statistics", statistics.at(1 - index));
    side.extent = operands.finish();
  }
  problem.extent = problem.sides[larger_side(inputs)].extent;
  return problem;
}

RopeBackward prepare(const RopeInputs& inputs, const RopeGradients& gradients,
                     const Context& context) {
  RopeBackward problem;
  check_rope(inputs, problem);
  const std::array dy{gradients.dq_out, gradients.dk_out};
  const std::array statistics{gradients.q_statistics, gradients.k_statistics};
  const std::array<ConstView, 2> dx{gradients.dq, gradients.dk};
  const std::array<ConstView, 2> dweight{gradients.dq_weight, gradients.dk_weight};
  const int larger = larger_side(inputs);
  for (const int index : {larger, 1 - larger}) {
    const SideNames &names = side_names.at(index), &other = side_names.at(1 - index);
    RopeSide& side = problem.sides[index];
    Operands operands(names.x, index == 0 ? inputs.q : inputs.k);
    add_side(inputs, index, problem.rotary_width, operands, side);
    if (dx.at(index).present() || dweight.at(index).present()) {
      require_present(names.dy, dy.at(index));
      if (inputs.normalise) require_present("statistics", statistics.at(index));
    }
    require_absent(names.dweight, dweight.at(index).present() && !inputs.normalise,
                   "without the norm");
    operands.rows(names.dy, dy.at(index), Use::read, side.dy);
    operands.rows(names.dx, dx.at(index), Use::write, side.out);
    side.statistics = operands.statistics(statistics.at(index), Use::read, 1);
    operands.apart("dq_out", gradients.dq_out);
    operands.apart("dk_out", gradients.dk_out);
    operands.apart(other.dx, dx.at(1 - index));
    operands.apart("statistics", statistics.at(1 - index));
    if (index == larger) {
      operands.column_sums(gradients.dq_weight, gradients.dk_weight, context, problem.sums,
                           {"dq_weight", "dk_weight"});
    }
    side.extent = operands.finish();
  }
  problem.extent = problem.sides[larger].extent;
  for (const int index : {0, 1}) {
    RopeSide& side = problem.sides[index];
    side.dweight = index == 0 ? problem.sums.weight : problem.sums.bias;
    if (!side.out && !side.dweight.total) side.extent.rows = side.heads = 0;
  }
  return problem;
}

GatedNormForward prepare(const GatedNormInputs& inputs, const GatedNormOutputs& outputs) {
  GatedNormForward problem;
  Operands operands("x", inputs.x);
  add_inputs(inputs, operands, problem);
  operands.sink(outputs.y, inputs.x.dtype, problem.sink);
  const Fp8Options& options = outputs.y.fp8.options;
  if (outputs.y.fp8.data.present() && problem.slices > 1 && !options.fixed_scale &&
      (options.group == 0 || inputs.group % options.group != 0)) {
    refuse("group", "a multiple of the FP8 group", std::to_string(inputs.group));
  }
  problem.statistics = operands.statistics(outputs.statistics, Use::write, problem.slices);
  problem.eps = inputs.eps;
  problem.round_before_weight = inputs.round_before_weight;
  finish(operands, problem);
  return problem;
}

GatedNormBackward prepare(const GatedNormInputs& inputs, const GatedNormGradients& gradients,
                          const Context& context) {
  GatedNormBackward problem;
  Operands operands("x", inputs.x);
  add_inputs(inputs, operands, problem);
  require_present("dy", gradients.dy);
  require_present("statistics", gradients.statistics);
  operands.rows("dy", gradients.dy, Use::read, problem.dy);
  operands.rows("dx", gradients.dx, Use::write, problem.dx);
  operands.rows("dgate", gradients.dgate, Use::write, problem.dgate);
  problem.statistics = operands.statistics(gradients.statistics, Use::read, problem.slices);
  operands.column_sums(gradients.dweight, {}, context, problem.sums);
  finish(operands, problem);
  return problem;
}

}  // namespace fusenorm
