#include "ops/norm/plan.hpp"

#include <optional>

#include "cuda/classify.hpp"

namespace fusenorm::cuda {
namespace {

// As far as the inputs go. A usual call also has usual outputs.
Form form_of(const NormProblem& problem, bool biased, Streams rows, Streams others) {
  const Terms& terms = problem.terms;
  const bool usual = !problem.extent.nested && problem.weight && !terms.x2 && terms.x_scale == 1 &&
                     problem.out_scale == 1 &&
                     are_alike(problem.extent, terms.x.dtype, rows, others);
  if (!usual) return Form::any;
  if (problem.centred) return terms.residual ? Form::any : Form::layer;
  return biased ? Form::any : Form::rms;
}

bool is_wider(const Stream& weight, DType dtype) { return weight && weight.dtype != dtype; }

bool has_wide_weight(const NormForward& problem) {
  const DType dtype = problem.terms.x.dtype;
  return is_wider(problem.weight, dtype) || is_wider(problem.bias, dtype);
}

// Usual FP8 has a scale for each group; or for each row, in a ragged or a lean kernel.
bool has_usual_sink(const NormForward& problem, Access access) {
  const Sink& sink = problem.sink;
  const DType dtype = problem.terms.x.dtype;
  if (sink.rounding != dtype || !have_dense_rows({&sink.plain, &sink.fp8, &problem.new_residual}))
    return false;
  if (!sink.fp8) return static_cast<bool>(sink.plain);
  if (problem.weight_offset != 0) return false;
  if (has_other_format(sink)) return access == Access::uniform;
  if (!has_usual_fp8(sink)) return false;
  if (!sink.scales.per_row) return access == Access::uniform;
  return access != Access::mixed && size_of(dtype) == 2 && !problem.terms.residual;
}

// The kernels for usual calls know the dtype even if the rows are ragged.
void specialise(Choice& choice, Form form, DType dtype, Codes codes = Codes::fp8) {
  Choice usual = choice;
  usual.form = form;
  usual.element = element_of(dtype);
  usual.codes = codes;
  if (form != Form::any && has_codes(usual)) choice = usual;
}

// A block of several warps for each row, and few enough that they all start at once.
bool is_small_batch(const Extent& extent, const Gpu& gpu) {
  const int64_t threads = divide_up<int64_t>(extent.width, int64_t{general_vectors} * vector_width);
  return threads > warp_lanes && threads <= norm::small_batch_threads &&
         extent.rows * std::max<int64_t>(threads, forward_threads / 4) <=
             int64_t{gpu.multiprocessors} * forward_threads;
}

// For a usual RMSNorm.
bool suits_small_batch(const NormForward& problem, Access access, const Gpu& gpu) {
  const Terms& terms = problem.terms;
  return access == Access::uniform && size_of(terms.x.dtype) == 2 && !has_wide_weight(problem) &&
         !has_other_format(problem.sink) && problem.statistics == nullptr &&
         (!terms.residual || problem.new_residual) && is_small_batch(problem.extent, gpu);
}

Plan plan_small_batch(const NormForward& problem) {
  Geometry geometry = cover(problem.extent.width, general_vectors, warp_lanes, 0);
  geometry.row_blocks = std::max(problem.extent.rows, problem.sink.scales.padded_rows);
  const Terms& terms = problem.terms;
  Choice choice{
      .element = element_of(terms.x.dtype), .form = Form::rms, .options = norm::small_batch};
  choice.set(norm::with_residual, static_cast<bool>(terms.residual));
  choice.set(norm::rounds_sum, terms.residual && terms.round_sum);
  choice.set(norm::with_fp8, static_cast<bool>(problem.sink.fp8));
  return {geometry, choice};
}

// For a usual call. Each stream must be one aligned stretch, of enough rows to pay for the copies.
bool suits_staging(const NormForward& problem) {
  const int64_t rows = problem.extent.rows, width = problem.extent.width;
  const Sink& sink = problem.sink;
  const auto is_stretch = [&](const Stream& stream) {
    return !stream || (stream.row_stride == width * size_of(stream.dtype) &&
                       reinterpret_cast<std::uintptr_t>(stream.data) % 16 == 0);
  };
  const Stream& x = problem.terms.x;
  return width % vector_width != 0 && width > norm::piece && width < norm::staged_width &&
         rows * width >= 1 << 17 && rows * width < short_limit && size_of(x.dtype) == 2 &&
         !problem.terms.residual && have_dense_rows({&x}) && is_stretch(x) &&
         is_stretch(sink.plain) && is_stretch(sink.fp8) &&
         (!sink.fp8 || sink.scales.padded_rows == rows);
}

Plan plan_staged(const NormForward& problem, Form form) {
  Choice choice{.element = element_of(problem.terms.x.dtype),
                .form = form,
                .ragged = true,
                .options = norm::staged};
  choice.set(norm::with_fp8, static_cast<bool>(problem.sink.fp8));
  // Few threads work between the barriers of a reduction, so several blocks must share an SM.
  const int pieces = divide_up(static_cast<int>(problem.extent.width), norm::piece);
  const int rows = std::min(64, norm::staged_threads / (8 * pieces) * 8);
  return {{.warps = divide_up(rows * pieces, warp_lanes),
           .row_blocks = divide_up<int64_t>(problem.extent.rows, rows),
           .run = static_cast<unsigned>(rows)},
          choice};
}

// For a usual call. Its team is one block. Beside ragged rows, the weights must be aligned.
bool suits_lean(const NormForward& problem, Access access) {
  const Stream& x = problem.terms.x;
  const int64_t width = problem.extent.width;
  const bool ragged = access == Access::ragged;
  if (ragged && (width < norm::staged_width || !have_dense_rows({&x}) ||
                 !are_vectorisable({&problem.weight, &problem.bias})))
    return false;
  return size_of(x.dtype) == 2 && !has_wide_weight(problem) && !problem.terms.residual &&
         !problem.sink.plain && has_usual_fp8(problem.sink) &&
         width <= int64_t{most_forward_threads(ragged, false)} * 4 * vector_width;
}

// None for a small batch, which wants more threads.
std::optional<Plan> plan_lean(const NormForward& problem, Form form, Access access,
                              const Gpu& gpu) {
  const DType dtype = problem.terms.x.dtype;
  const Room room{.streams = 1, .most_vectors = 5, .lean = true};
  Plan plan = plan_forward(problem.extent, access, dtype, problem.sink, true, room, gpu);
  Choice& choice = plan.choice;
  const bool one_warp = plan.geometry.warps == 1;
  if (!one_warp && choice.vectors == general_vectors) return {};
  specialise(choice, form, dtype);
  choice.options = norm::lean | norm::with_fp8;
  choice.set(norm::one_warp, one_warp && choice.vectors != 3);
  return plan;
}

// The kernel of forward.cu that takes whatever the others do not.
Plan plan_ordinary(const NormForward& problem, Form form, Access access, const Gpu& gpu) {
  const auto& [x, x2, residual, x_scale, round_sum] = problem.terms;
  const Sink& sink = problem.sink;
  const bool wide_weight = has_wide_weight(problem);
  const bool crowded =
      (wide_weight && !takes_wide_weight(form, 4)) ||
      (sink.fp8 && (problem.centred || !norm::quantizes_four(form, size_of(x.dtype))));
  const Choice widest{
      .element = element_of(x.dtype), .vectors = 4, .form = form, .codes = codes_of(sink.scales)};
  const Room room{.streams = residual ? 2 : 1,
                  .most_vectors = 4 - static_cast<int>(crowded),
                  .for_other_formats = has_codes(widest)};
  Plan plan = plan_forward(problem.extent, x2 ? at_most_mixed(access) : access, x.dtype, sink,
                           sink.plain || sink.fp8, room, gpu);
  Choice& choice = plan.choice;
  if (!choice.streamed && (!wide_weight || takes_wide_weight(form, choice.vectors)))
    specialise(choice, form, x.dtype, widest.codes);
  choice.set(norm::with_residual, residual && choice.is_typed());
  choice.set(norm::with_fp8, static_cast<bool>(sink.fp8));
  return plan;
}

// The first kernel that suits the call, from the most special on.
Plan plan_threads(const NormForward& problem, const Gpu& gpu) {
  const auto& [x, x2, residual, x_scale, round_sum] = problem.terms;
  const Sink& sink = problem.sink;
  const Streams rows{&x, &x2, &residual, &problem.shift, &problem.new_residual, &sink.plain};
  const Streams others{&problem.weight, &problem.bias, &sink.fp8};
  const Access access = access_for(problem.extent, x.dtype, rows, others);
  const Form form = has_usual_sink(problem, access) && !problem.shift
                        ? form_of(problem, static_cast<bool>(problem.bias), rows, others)
                        : Form::any;
  // Of the usual kernels for uniform rows, only the lean ones can scale a whole row.
  const bool lean_only = access == Access::uniform && has_usual_fp8(sink) && sink.scales.per_row;

  if (form != Form::any && suits_staging(problem)) return plan_staged(problem, form);
  if (form == Form::rms && !lean_only && suits_small_batch(problem, access, gpu))
    return plan_small_batch(problem);
  if (form != Form::any && suits_lean(problem, access)) {
    if (const auto plan = plan_lean(problem, form, access, gpu)) return *plan;
  }
  return plan_ordinary(problem, lean_only ? Form::any : form, access, gpu);
}

}  // namespace

unsigned norm::rows_ahead(const NormForward& problem, const Plan& plan, const Gpu& gpu) {
  const Terms& terms = problem.terms;
  // A lean block prefetches its rows as one stretch.
  if (plan.choice.has(lean) && plan.geometry.teams > 1 &&
      terms.x.row_stride != problem.extent.width * size_of(terms.x.dtype))
    return 0;
  const int column_bytes =
      size_of(terms.x.dtype) + (terms.residual ? size_of(terms.residual.dtype) : 0);
  return cuda::rows_ahead(problem.extent, column_bytes, gpu);
}

Plan plan_for(const NormForward& problem, const Gpu& gpu) {
  Plan plan = plan_threads(problem, gpu);
  plan.geometry.rows_ahead = norm::rows_ahead(problem, plan, gpu);
  return plan;
}

Plan plan_for(const NormBackward& problem, const Gpu& gpu) {
  const auto& [x, x2, residual, x_scale, round_sum] = problem.terms;
  const Streams rows{
      &x, &x2, &residual, &problem.dy, &problem.dnew_residual, &problem.dx, &problem.dresidual};
  const Access access = access_for(problem.extent, x.dtype, rows, {&problem.weight});
  Plan plan = plan_summing(problem.extent, residual ? at_most_mixed(access) : access, x.dtype, gpu);
  if (!plan.choice.streamed && !residual && problem.dx && problem.dx_scale == 1 &&
      !problem.dresidual && have_dense_rows({&problem.dx})) {
    specialise(plan.choice, form_of(problem, static_cast<bool>(problem.sums.bias.total), rows, {}),
               x.dtype);
  }
  // One warp with three vectors, where two with two would be a quarter empty. The teams stay
  // the same, and with them the order of the sums.
  Choice three = plan.choice;
  three.vectors = 3;
  if (plan.geometry.warps == 2 && problem.extent.width <= 3 * warp_lanes * vector_width &&
      norm::backward_is_built(three)) {
    plan.choice = three;
    plan.geometry.warps = 1;
  }
  return plan;
}

}  // namespace fusenorm::cuda
