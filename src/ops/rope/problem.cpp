#include "ops/rope/problem.hpp"

#include <utility>

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "ops/rope/plan.hpp"

namespace fusenorm {
namespace {

// What an error calls the operands of one side.
struct SideNames {
  const char *x, *weight, *out, *dy, *dx, *dweight;
};
constexpr std::array<SideNames, 2> side_names{
    {{"q", "q_weight", "q_out", "dq_out", "dq", "dq_weight"},
     {"k", "k_weight", "k_out", "dk_out", "dk", "dk_weight"}}};

// One block holds such a head, and so can read all of it before it writes any.
constexpr int64_t widest_in_place = 4096;

// The view with x's leading shape. Dimensions that it lacks or has once get a stride of 0.
ConstView broadcast(ConstView view, const ConstView& x) {
  ConstView wide{view.data, view.dtype, x.rank, x.shape};
  for (int axis = view.rank - 1, to = x.rank - 1; axis >= 0; --axis, --to) {
    if (view.shape[axis] == 1 && axis != view.rank - 1) continue;
    wide.shape[to] = view.shape[axis];
    wide.strides[to] = view.strides[axis];
  }
  return wide;
}

// A table [..., rotary_dim] as [..., heads, rotary_dim], the same for every head.
ConstView for_each_head(const char* name, ConstView table, const ConstView& x) {
  require_present(name, table);
  require_well_formed(name, table);
  if (table.rank >= x.rank) {
    refuse(name, "under " + std::to_string(x.rank) + " dimensions", std::to_string(table.rank));
  }
  const int last = table.rank++;
  table.shape[last] = std::exchange(table.shape[last - 1], 1);
  table.strides[last] = table.strides[last - 1];
  return broadcast(table, x);
}

// cos or sin for each head. With positions, that is the table's first row.
ConstView angles(const char* name, const ConstView& table, const RopeInputs& in,
                 const ConstView& x) {
  if (!in.positions.present()) return for_each_head(name, table, x);
  require_present(name, table);
  require_well_formed(name, table);
  if (table.rank != 2)
    refuse(name, "2 dimensions, [positions, rotary_dim]", std::to_string(table.rank));
  if (table.shape[0] == 0) refuse(name, "a row for each position", "none");
  require_shape(name, table, in.cos);
  return for_each_head(name, {table.data, table.dtype, 1, {table.shape[1]}, {table.strides[1]}}, x);
}

void add_positions(const RopeInputs& in, const ConstView& x, Operands& operands,
                   Positions& positions) {
  ConstView column = in.positions;
  require_well_formed("positions", column);
  if (column.rank > x.rank - 2) {
    refuse("positions", "at most the " + std::to_string(x.rank - 2) + " dimensions of q's tokens",
           std::to_string(column.rank));
  }
  column.shape[column.rank] = column.strides[column.rank] = 1;
  ++column.rank;
  operands.numbers("positions", for_each_head("positions", column, x), Use::read, positions.stream,
                   DType::int32, DType::int64);
  operands.apart("cos", in.cos);
  operands.apart("sin", in.sin);
  positions.table_rows = in.cos.shape[0];
  if (positions.table_rows == 1) return;  // whose stride may be any number
  positions.cos_stride = in.cos.strides[0] * size_of(in.cos.dtype);
  positions.sin_stride = in.sin.strides[0] * size_of(in.sin.dtype);
}

int64_t heads_of(const ConstView& x) { return x.shape[x.rank - 2]; }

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
  problem.rotary_width = angles("cos", in.cos, in, in.q).shape[last];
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
  const ConstView& weight = index == 0 ? in.q_weight : in.k_weight;
  const int64_t width = x.shape[x.rank - 1];
  side.heads = heads_of(x);
  side.weight_per_head = weight.rank == 2;
  if (side.weight_per_head) {
    require_well_formed(names.weight, weight);
    require_shape(names.weight, weight, {.rank = 2, .shape = {side.heads, width}});
    operands.short_rows(names.weight, broadcast(weight, x), width, side.weight);
  } else {
    operands.columns(names.weight, weight, Use::read, side.weight);
  }
  operands.short_rows("cos", angles("cos", in.cos, in, x), rotary_width, side.cos);
  operands.short_rows("sin", angles("sin", in.sin, in, x), rotary_width, side.sin);
  if (in.positions.present()) add_positions(in, x, operands, side.positions);
  operands.apart(side_names.at(1 - index).x, index == 0 ? in.k : in.q);
  operands.apart(side_names.at(1 - index).weight, index == 0 ? in.k_weight : in.q_weight);
  side.divisor = static_cast<float>(width);
  if (in.weight_offset != 0) side.weight_offset = in.weight_offset;
}

int larger_side(const RopeInputs& in) { return heads_of(in.k) > heads_of(in.q) ? 1 : 0; }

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
    problem.in_place |= side.extent.rows != 0 && side.out.data == side.terms.x.data;
  }
  problem.extent = problem.sides[larger_side(inputs)].extent;
  if (problem.in_place && problem.extent.width > widest_in_place) {
    refuse("q", "a head_dim of at most " + std::to_string(widest_in_place) + " to work in place",
           std::to_string(problem.extent.width));
  }
  return problem;
}

RopeBackward prepare(const RopeInputs& inputs, const RopeGradients& gradients,
                     const Context& context, std::optional<int> only) {
  RopeBackward problem;
  require_absent("positions", inputs.positions.present(), "in a backward pass");
  check_rope(inputs, problem);
  const std::array dy{gradients.dq_out, gradients.dk_out};
  const std::array statistics{gradients.q_statistics, gradients.k_statistics};
  const std::array<ConstView, 2> dx{gradients.dq, gradients.dk};
  const std::array<ConstView, 2> dweight{gradients.dq_weight, gradients.dk_weight};
  const int leader = only.value_or(larger_side(inputs));
  for (const int index : {leader, 1 - leader}) {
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
    // A thread reads its columns' partners too, so nothing works in place.
    operands.apart(names.x, index == 0 ? inputs.q : inputs.k);
    operands.apart("dq_out", gradients.dq_out);
    operands.apart("dk_out", gradients.dk_out);
    operands.apart(other.dx, dx.at(1 - index));
    operands.apart("statistics", statistics.at(1 - index));
    if (dweight.at(index).present()) {
      require_shape(names.dweight, dweight.at(index),
                    side.weight_per_head
                        ? (index == 0 ? inputs.q_weight : inputs.k_weight)
                        : ConstView{.rank = 1, .shape = {inputs.q.shape[inputs.q.rank - 1]}});
    }
    if (index == leader) {
      if (only) operands.apart(other.dweight, dweight.at(1 - index));
      if (side.weight_per_head && dweight.at(index).present()) problem.sums.totals = side.heads;
      operands.column_sums(only == 1 ? View{} : gradients.dq_weight,
                           only == 0 ? View{} : gradients.dk_weight, context, problem.sums,
                           {"dq_weight", "dk_weight"});
    }
    side.extent = operands.finish();
  }
  problem.extent = problem.sides[leader].extent;
  for (const int index : {0, 1}) {
    RopeSide& side = problem.sides[index];
    side.dweight = index == 0 ? problem.sums.weight : problem.sums.bias;
    if (only == 1 - index || (!side.out && !side.dweight.total)) side.extent.rows = side.heads = 0;
  }
  return problem;
}

void rope_forward(const RopeInputs& inputs, const RopeOutputs& outputs, const Context& context) {
  run(prepare(inputs, outputs), context);
}

void rope_backward(const RopeInputs& inputs, const RopeGradients& gradients,
                   const Context& context) {
  if (gradients.dq_weight.rank != 2 && gradients.dk_weight.rank != 2) {
    return run(prepare(inputs, gradients, context), context);
  }
  // A thread must meet one head only, and q and k have different numbers of them.
  for (const RopeBackward& side :
       {prepare(inputs, gradients, context, 0), prepare(inputs, gradients, context, 1)}) {
    run(side, context);
  }
}

std::size_t rope_workspace_bytes(Device device, const RopeInputs& inputs) {
  RopeProblem problem;
  check_rope(inputs, problem);
  const auto bytes = [&](const ConstView& x, const ConstView& weight) {
    const int64_t rows = rows_of(x), width = x.shape[x.rank - 1];
    return std::max(workspace_bytes(device, rows, width, 2),
                    weight.rank == 2 ? partial_bytes(device, rows, width, heads_of(x)) : 0);
  };
  return std::max(bytes(inputs.q, inputs.q_weight), bytes(inputs.k, inputs.k_weight));
}

}  // namespace fusenorm
