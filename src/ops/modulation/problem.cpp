#include "ops/modulation/problem.hpp"

#include <utility>

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "ops/modulation/plan.hpp"

namespace fusenorm {
namespace {

bool has_shape(const ConstView& view, const ConstView& like) {
  return view.rank == like.rank && view.rank >= 0 && view.rank <= max_rank &&
         std::equal(view.shape.begin(), view.shape.begin() + view.rank, like.shape.begin());
}

bool is_sum(const ConstView& gradient, const ConstView& x) {
  return gradient.present() && !has_shape(gradient, x);
}

// As [samples, width].
View flattened(const char* name, const View& sum, const ConstView& x) {
  require_well_formed(name, sum);
  const int last = sum.rank - 1;
  if (last != 0) {
    ConstView like = x;
    for (int axis = x.rank - 2; axis >= 0 && sum.shape[axis] == 1; --axis) like.shape[axis] = 1;
    require_shape(name, sum, like);
  }
  for (int64_t axis = last, stride = 1; axis >= 0; stride *= sum.shape[axis--]) {
    if (sum.shape[axis] > 1 && sum.strides[axis] != stride && rows_of(sum) * sum.shape[last] != 0)
      refuse(name, "dense strides", "others");
  }
  return dense(sum.data, sum.dtype, {rows_of(sum), sum.shape[last]});
}

struct Layout {
  int64_t samples = 1, rows_each = 0, parts = 0, pitch = 0;
  int sums = 0;

  [[nodiscard]] int64_t floats_each() const { return samples * parts * pitch; }
  [[nodiscard]] std::size_t bytes() const { return sums * floats_each() * sizeof(float); }
};

Layout layout_of(Device device, const ConstView& x, const NormGradients& gradients) {
  require_present("x", x);
  require_well_formed("x", x);
  Layout layout;
  for (const auto& [name, view] : {std::pair{"dscale", &gradients.dscale},
                                   {"dshift", &gradients.dshift},
                                   {"dgate", &gradients.dgate}}) {
    if (!is_sum(*view, x)) continue;
    const int64_t samples = flattened(name, *view, x).shape[0];
    if (layout.sums++ != 0 && samples != layout.samples)
      refuse(name, std::to_string(layout.samples) + " samples", std::to_string(samples));
    layout.samples = samples;
  }
  layout.sums += static_cast<int>(gradients.dweight.present()) + gradients.dbias.present();
  const int64_t rows = rows_of(x), width = x.shape[x.rank - 1];
  if (rows == 0 || width == 0) return layout;
  layout.rows_each = rows / layout.samples;
  layout.parts = device == Device::cuda
                     ? cuda::modulation::parts(layout.samples, layout.rows_each, width)
                     : divide_up(cpu::partial_rows(rows), layout.samples);
  layout.pitch = partial_pitch(width);
  return layout;
}

struct Sums {
  ColumnSum weight, bias, scale, shift, gate;
};

void add_gradients(const NormInputs& in, const NormGradients& gradients, Operands& operands,
                   ModulatedBackward& problem) {
  require_finite("dx_scale", gradients.dx_scale);
  problem.dx_scale = gradients.dx_scale * problem.terms.x_scale;
  operands.rows("dy", gradients.dy, Use::read, problem.dy);
  operands.rows("dnew_residual", gradients.dnew_residual, Use::read, problem.dnew_residual);
  operands.rows("new_residual", gradients.new_residual, Use::read, problem.normalised);
  operands.rows("dx", gradients.dx, Use::write, problem.dx);
  operands.rows("dresidual", gradients.dresidual, Use::write, problem.dresidual);
  operands.columns("bias", in.bias, Use::read, problem.bias);
  operands.broadcast_rows("scale", in.scale, Use::read, problem.scale);
  operands.broadcast_rows("gate", in.gate, Use::read, problem.gate);
  if (gradients.dy.present()) {
    require_present("statistics", gradients.statistics);
    problem.statistics =
        operands.statistics(gradients.statistics, Use::read, problem.centred ? 2 : 1);
    return;
  }
  require_present("dy", gradients.dnew_residual);
  for (const View* view :
       {&gradients.dweight, &gradients.dbias, &gradients.dscale, &gradients.dshift})
    require_absent("the norm's gradients", view->present(), "without dy");
}

// Runs with these as the first two sums, each of which has `totals`.
void run_pass(ModulatedBackward problem, const ColumnSum& products, const ColumnSum& plain,
              int64_t totals, const Context& context) {
  problem.product_sum = products;
  problem.plain_sum = plain;
  const int64_t partials = problem.samples * problem.parts;
  const std::array<ColumnSums, 2> sums{
      {{products, plain, partials / larger<int64_t>(totals, 1), problem.pitch, totals},
       {problem.gate_sum, {}, problem.parts, problem.pitch, problem.samples}}};
  run(problem, context, partials, sums);
}

}  // namespace

bool is_modulated(const NormInputs& in) {
  return in.scale.present() || in.gate.present() ||
         (in.shift.present() && !has_shape(in.shift, in.x));
}

bool is_modulated(const NormInputs& in, const NormGradients& gradients) {
  return in.scale.present() || in.gate.present() || gradients.new_residual.present() ||
         gradients.dscale.present() || gradients.dshift.present() || gradients.dgate.present() ||
         !gradients.dy.present();
}

std::size_t norm_workspace_bytes(Device device, const NormInputs& inputs,
                                 const NormGradients& gradients) {
  const Layout layout = layout_of(device, inputs.x, gradients);
  if (is_modulated(inputs, gradients)) return layout.bytes();
  const ConstView& x = inputs.x;
  return workspace_bytes(device, rows_of(x), x.shape[x.rank - 1], layout.sums);
}

void modulated_forward(const NormInputs& inputs, const NormOutputs& outputs,
                       const Context& context) {
  ModulatedForward problem;
  Operands operands("x", inputs.x);
  add_forward(inputs, outputs, operands, problem);
  require_absent("gate", inputs.gate.present() && !inputs.residual.present(), "without a residual");
  operands.broadcast_rows("scale", inputs.scale, Use::read, problem.scale);
  operands.broadcast_rows("shift", inputs.shift, Use::read, problem.shift);
  operands.broadcast_rows("gate", inputs.gate, Use::read, problem.gate);
  problem.extent = operands.finish();
  run(problem, context);
}

void modulated_backward(const NormInputs& inputs, const NormGradients& gradients,
                        const Context& context) {
  const Layout layout = layout_of(context.device, inputs.x, gradients);
  ModulatedBackward problem;
  Operands operands("x", inputs.x);
  add_inputs(inputs, operands, problem);
  add_gradients(inputs, gradients, operands, problem);

  Sums sums;
  const auto add = [&](const char* name, const View& view, Stream& rows, ColumnSum& sum) {
    if (!is_sum(view, inputs.x)) return operands.broadcast_rows(name, view, Use::write, rows);
    operands.totals(name, flattened(name, view, inputs.x), layout.samples, sum.total);
  };
  add("dscale", gradients.dscale, problem.dscale, sums.scale);
  add("dshift", gradients.dshift, problem.dshift, sums.shift);
  add("dgate", gradients.dgate, problem.dgate, sums.gate);
  operands.columns("dweight", gradients.dweight, Use::write, sums.weight.total);
  operands.columns("dbias", gradients.dbias, Use::write, sums.bias.total);
  float* next = operands.workspace(context, layout.bytes());
  for (ColumnSum* sum : {&sums.weight, &sums.bias, &sums.scale, &sums.shift, &sums.gate}) {
    if (sum->total) sum->partials = std::exchange(next, next + layout.floats_each());
  }
  problem.extent = operands.finish();

  Terms& terms = problem.terms;
  if (!inputs.residual.present()) std::swap(terms.x2, terms.residual);  // see `add_inputs`
  if (!problem.normalised && !terms.residual && !terms.x2 && terms.x_scale == 1)
    problem.normalised = terms.x;
  problem.samples = layout.samples;
  problem.rows_each = layout.rows_each;
  problem.parts = layout.parts;
  problem.pitch = layout.pitch;

  bool modulation = sums.scale.total || sums.shift.total;
  if ((modulation && (sums.weight.total || sums.bias.total)) ||
      (gradients.dscale.present() && (problem.weight || problem.bias))) {
    ModulatedBackward first = problem;  // since the other pass may overwrite its inputs
    first.dx = first.dresidual = first.dgate = problem.dscale = problem.dshift = {};
    first.modulation_alone = true;
    run_pass(first, sums.scale, sums.shift, layout.samples, context);
    modulation = false;
  }
  problem.gate_sum = sums.gate;
  problem.sums_affine = !modulation;
  if (modulation) return run_pass(problem, sums.scale, sums.shift, layout.samples, context);
  run_pass(problem, sums.weight, sums.bias, 1, context);
}

}  // namespace fusenorm
