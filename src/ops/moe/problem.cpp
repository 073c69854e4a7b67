#include "ops/moe/problem.hpp"

#include <vector>

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "ops/moe/plan.hpp"

namespace fusenorm {
namespace {

constexpr int64_t slot_limit = int64_t{1} << 30;

int64_t width_of(const ConstView& view) { return view.shape[view.rank - 1]; }

ConstView with_dtype(ConstView view, DType dtype) {
  view.dtype = dtype;
  return view;
}

int64_t slots_of(const char* name, const ConstView& choices) {
  require_present(name, choices);
  require_well_formed(name, choices);
  const int64_t slots = rows_of(choices) * width_of(choices);
  if (width_of(choices) == 0 || width_of(choices) >= slot_limit || slots >= slot_limit)
    refuse(name, "a choice for each token, and under 2^30 in all", std::to_string(slots));
  return slots;
}

Offsets offsets_of(const ConstView& view, Use use, Operands& operands) {
  require_present("offsets", view);
  const int64_t experts = view.shape[0];
  if (experts < 1 || experts >= slot_limit)
    refuse("offsets", "1 to 2^30 experts", std::to_string(experts));
  const ConstView like{.dtype = DType::int32, .rank = 1, .shape = {experts}};
  return {reinterpret_cast<std::int32_t*>(operands.dense_tensor("offsets", view, use, like, 4)),
          static_cast<int>(experts)};
}

// A call has views of tokens and views of permuted rows, which are checked in two sets. Each set
// also knows the other's views, so that no output overlaps them.
class Sides {
 public:
  Sides(const char* name, const ConstView& of_tokens, const Routing& routing, Routed& problem)
      : tokens(name, of_tokens),
        permuted("y", shape_of_rows(of_tokens, routing.rows)),
        choices_(of_tokens),
        problem_(problem) {
    choices_.shape[choices_.rank - 1] = width_of(routing.rows);
    problem.choices = static_cast<int>(width_of(routing.rows));
    problem.rows = reinterpret_cast<std::int32_t*>(tokens.dense_tensor(
        "rows", routing.rows, Use::read, with_dtype(choices_, DType::int32), 4));
    problem.offsets = offsets_of(routing.offsets, Use::read, tokens);
    permuted.apart(name, of_tokens);
    permuted.apart("rows", routing.rows);
    permuted.apart("offsets", routing.offsets);
  }

  SlotNumbers numbers(const char* name, const ConstView& view, Use use) {
    if (!view.present()) return {};
    require_floating(name, view.dtype);
    permuted.apart(name, view);
    const ConstView like = with_dtype(choices_, view.dtype);
    return {tokens.dense_tensor(name, view, use, like, size_of(view.dtype)), view.dtype};
  }

  void finish() {
    problem_.tokens = tokens.finish();
    problem_.permuted = permuted.finish();
  }

  Operands tokens, permuted;

 private:
  // Only its shape is used.
  static ConstView shape_of_rows(const ConstView& of_tokens, const ConstView& rows) {
    static const float anywhere = 0;
    return {&anywhere, DType::float32, 2, {slots_of("rows", rows), width_of(of_tokens)}};
  }

  ConstView choices_;
  Routed& problem_;
};

void scatter(Sides& sides, MoeScatter& problem, const Context& context) {
  sides.finish();
  problem.extent = problem.permuted;
  problem.per_token = Divisor::of(problem.choices);
  std::vector<uint8_t> taken;
  if (context.device == Device::cpu && problem.extent.width != 0) {
    taken.resize(problem.extent.rows);
    for (int64_t slot = 0; slot < problem.extent.rows; ++slot) {
      if (const int64_t row = problem.row_of(slot); row >= 0) taken[row] = 1;
    }
    problem.taken = taken.data();
  }
  run(problem, context);
}

}  // namespace

void moe_route(const ConstView& expert_ids, const View& rows, const View& offsets,
               const Context& context) {
  MoeRoute problem{.slots = static_cast<int>(slots_of("expert_ids", expert_ids))};
  require_dtype("expert_ids", expert_ids, DType::int64, DType::int32);
  require_present("rows", rows);
  Operands operands("offsets", offsets);
  const Offsets ends = offsets_of(offsets, Use::write, operands);
  problem.ends = const_cast<std::int32_t*>(ends.ends);
  problem.experts = ends.experts;
  problem.wide = expert_ids.dtype == DType::int64;
  require_shape("rows", rows, expert_ids);
  if (problem.slots != 0) {
    problem.ids = operands.dense_tensor("expert_ids", expert_ids, Use::read, expert_ids, 4);
    problem.rows = reinterpret_cast<std::int32_t*>(
        operands.dense_tensor("rows", rows, Use::write, with_dtype(expert_ids, DType::int32), 4));
  }
  operands.finish();
  run(problem, context);
}

void moe_permute(const ConstView& x, const Routing& routing, const Output& y,
                 const Context& context) {
  MoeScatter problem;
  Sides sides("x", x, routing, problem);
  sides.tokens.rows("x", x, Use::read, problem.x);
  sides.permuted.sink(y, x.dtype, problem.sink);
  scatter(sides, problem, context);
}

void moe_combine_forward(const CombineInputs& inputs, const View& out, const Context& context) {
  MoeCombine problem;
  Sides sides("out", out, inputs.routing, problem);
  require_present("y", inputs.y);
  sides.permuted.rows("y", inputs.y, Use::read, problem.y);
  sides.tokens.apart("y", inputs.y);
  sides.tokens.rows("out", out, Use::write, problem.out);
  problem.weights = sides.numbers("weights", inputs.weights, Use::read);
  sides.finish();
  problem.extent = problem.tokens;
  run(problem, context);
}

void moe_combine_backward(const CombineInputs& inputs, const CombineGradients& gradients,
                          const Context& context) {
  MoeScatter problem;
  Sides sides("dout", gradients.dout, inputs.routing, problem);
  sides.tokens.rows("dout", gradients.dout, Use::read, problem.x);
  problem.weights = sides.numbers("weights", inputs.weights, Use::read);
  problem.dweights = sides.numbers("dweights", gradients.dweights, Use::write);
  if (gradients.dweights.present()) {
    require_present("y", inputs.y);
    require_absent("dweights", width_of(gradients.dout) == 0, "for rows without columns");
    sides.permuted.rows("y", inputs.y, Use::read, problem.y);
    sides.permuted.apart("y", inputs.y);
    sides.tokens.apart("y", inputs.y);
  }
  sides.permuted.rows("dy", gradients.dy, Use::write, problem.sink.plain);
  problem.sink.rounding = gradients.dy.present() ? gradients.dy.dtype : gradients.dout.dtype;
  scatter(sides, problem, context);
}

void moe_add_bias(const View& y, const ConstView& bias, const ConstView& offsets,
                  const Context& context) {
  MoeBias problem;
  Operands operands("y", y);
  operands.rows("y", y, Use::write, problem.y);
  problem.offsets = offsets_of(offsets, Use::read, operands);
  if (bias.present()) {
    require_shape("bias", bias, {.rank = 2, .shape = {problem.offsets.experts, width_of(y)}});
    Operands table("bias", bias);
    table.rows("bias", bias, Use::read, problem.bias);
    table.finish();
    operands.apart("bias", bias);
  }
  problem.extent = operands.finish();
  run(problem, context);
}

}  // namespace fusenorm
