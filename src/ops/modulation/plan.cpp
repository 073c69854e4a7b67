#include "ops/modulation/plan.hpp"

#include "cuda/classify.hpp"

namespace fusenorm::cuda {
namespace {

// A LayerNorm in 16 bits with a scale and nothing else, whose modulation's gradients are sums.
bool is_usual(const ModulatedBackward& p, const Choice& choice, Streams rows) {
  const auto is_flat = [](const Stream* stream) { return stream->middle_carry == 0; };
  return choice.is_typed() && choice.element_size() == 2 && choice.has(modulation::with_norm) &&
         p.centred && p.scale && p.dx && !p.sums_affine && p.out_scale == 1 && p.dx_scale == 1 &&
         !(p.weight || p.dscale || p.dshift || p.dgate) && std::ranges::all_of(rows, is_flat);
}

// A LayerNorm in 16 bits with a scale, a shift and nothing else, whose only result is the usual
// FP8.
bool is_lean(const ModulatedForward& p, Access access) {
  const auto& [x, x2, residual, x_scale, round_sum] = p.terms;
  const Sink& sink = p.sink;
  const auto is_narrow = [&](const Stream& stream) {
    return stream && stream.dtype == p.terms.x.dtype;
  };
  return access == Access::uniform && size_of(x.dtype) == 2 && p.centred && is_narrow(p.scale) &&
         is_narrow(p.shift) && !(x2 || residual || p.weight || p.bias || sink.plain) &&
         x_scale == 1 && p.out_scale == 1 && has_usual_fp8(sink) && sink.rounding == x.dtype &&
         x.middle_carry == 0 && sink.fp8.middle_carry == 0 &&
         p.extent.width <= int64_t{modulation::lean_threads} * 4 * vector_width;
}

}  // namespace

int64_t modulation::parts(int64_t samples, int64_t rows_each, int64_t width) {
  const Geometry all = summing_geometry(samples * rows_each, width);
  return std::clamp<int64_t>(all.row_blocks / samples, 1, divide_up<int64_t>(rows_each, all.teams));
}

Plan plan_for(const ModulatedForward& problem, const Gpu& gpu) {
  const auto& [x, x2, residual, x_scale, round_sum] = problem.terms;
  const Sink& sink = problem.sink;
  const Access access = access_for(
      problem.extent, x.dtype, {&x, &x2, &residual, &problem.new_residual, &sink.plain},
      {&problem.weight, &problem.bias, &problem.scale, &problem.shift, &problem.gate, &sink.fp8});
  const bool lean = is_lean(problem, access);
  const Room room{residual ? 2 : 1, lean ? 4 : modulation::most_vectors};
  Plan plan = plan_forward(problem.extent, x2 ? at_most_mixed(access) : access, x.dtype, sink,
                           sink.plain || sink.fp8, room, gpu);
  if (lean && plan.choice.vectors > general_vectors) {
    plan.choice.form = Form::layer;
    plan.choice.options = norm::lean;
  }
  plan.choice.set(norm::with_residual, residual && plan.choice.is_typed());
  plan.choice.set(norm::with_fp8, static_cast<bool>(sink.fp8));
  plan.geometry.rows_ahead = norm::rows_ahead(problem, plan, gpu);
  return plan;
}

Plan plan_for(const ModulatedBackward& problem, const Gpu& gpu) {
  const auto& [x, x2, residual, x_scale, round_sum] = problem.terms;
  const Streams rows = {&x,
                        &x2,
                        &residual,
                        &problem.normalised,
                        &problem.dy,
                        &problem.dnew_residual,
                        &problem.dx,
                        &problem.dresidual,
                        &problem.dscale,
                        &problem.dshift,
                        &problem.dgate};
  const Access access = access_for(problem.extent, x.dtype, rows,
                                   {&problem.weight, &problem.bias, &problem.scale, &problem.gate});
  // Only the ragged kernels have the code to combine the terms again.
  const bool combines = x2 || x_scale != 1 || (problem.dy && !problem.normalised);
  Plan plan = plan_summing(problem.extent, combines ? Access::ragged : access, x.dtype, gpu);
  plan.choice.ragged |= plan.choice.streamed;
  plan.choice.set(problem.modulation_alone ? modulation::alone : modulation::with_norm,
                  static_cast<bool>(problem.dy));
  const auto is_narrow = [&](const Stream& stream) { return !stream || stream.dtype == x.dtype; };
  if (is_usual(problem, plan.choice, rows) && is_narrow(problem.scale) && is_narrow(problem.gate)) {
    plan.choice.form = Form::layer;
    plan.choice.set(modulation::gated, problem.gate || problem.dresidual || problem.gate_sum.total);
  }
  plan.geometry.row_blocks = problem.samples * problem.parts;
  return plan;
}

}  // namespace fusenorm::cuda
