#include "ops/recurrence/problem.hpp"

#include <utility>

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "ops/recurrence/plan.hpp"

namespace fusenorm {
namespace {

int width_of(const char* name, const ConstView& heads) {
  const int64_t width = heads.shape[3];
  if (width < 1 || width > Recurrence::most_width)
    refuse(name, "heads of width 1 to 256", std::to_string(width));
  return static_cast<int>(width);
}

Recurrence shape_of(const RecurrenceInputs& in, Device device, bool backward) {
  const Sequences sequences = sequences_of("q", in.q, 4, in.cu_seqlens);
  require_present("v", in.v);
  require_well_formed("v", in.v);
  const int64_t key_heads = in.q.shape[2], heads = in.v.shape[2];
  const int64_t batch = in.q.shape[0], tokens = in.q.shape[1];
  require_shape("v", in.v, {.rank = 4, .shape = {batch, tokens, heads, in.v.shape[3]}});
  if (key_heads < 1) refuse("q", "at least one head", "none");
  if (heads < 1 || heads % key_heads != 0)
    refuse("v", "a multiple of " + std::to_string(key_heads) + " heads", std::to_string(heads));
  constexpr int64_t most = int64_t{1} << 28;  // so that each launch fits a grid
  if (heads > most || batch * tokens * key_heads > 4 * most ||
      sequences.slots(chunk_tokens) * heads > most) {
    refuse("v", "fewer heads or tokens", "more than one launch can take");
  }
  Recurrence problem{.sequences = sequences,
                     .key_heads = static_cast<int>(key_heads),
                     .heads = static_cast<int>(heads),
                     .group = static_cast<int>(heads / key_heads),
                     .key_width = width_of("q", in.q),
                     .value_width = width_of("v", in.v),
                     .scale = in.scale,
                     .delta = in.beta.present(),
                     .normalize = in.normalize_qk,
                     .backward = backward};
  const int64_t work = (tokens + 1) * problem.key_width * problem.value_width;
  problem.extent = {.rows = sequences.count * heads,
                    .width = std::clamp<int64_t>(work, 4096, 32768)};
  problem.chunked = device == Device::cuda && cuda::runs_in_chunks(problem, in.q.dtype);
  return problem;
}

// Shares out the workspace, if there is one, and returns its size.
std::size_t lay_out(Recurrence& problem, const ConstView& q, void* workspace) {
  std::size_t used = 0;
  const auto take = [&]<class Element>(Element*& part, int64_t count) {
    if (workspace != nullptr)
      part = reinterpret_cast<Element*>(static_cast<char*>(workspace) + used);
    used += round_up(count * static_cast<int64_t>(sizeof(Element)), 128);
  };
  const int64_t chunks = int64_t{problem.sequences.slots(chunk_tokens)} * problem.heads;
  const bool may_overflow = problem.chunked && q.dtype == DType::float16;
  if (may_overflow) take(problem.overflows, int64_t{problem.sequences.count} * problem.key_heads);
  const std::size_t start = used;
  if (problem.chunked) take(problem.summaries, chunks);
  if (problem.chunked && problem.backward) {
    const int64_t states = chunks * problem.value_width * problem.key_width;
    const int64_t values = chunks * problem.value_width * chunk_tokens;
    for (Trail* trail : {&problem.forward_trail, &problem.backward_trail}) {
      take(trail->states, states);
      if (!problem.delta) continue;
      if (q.dtype == DType::bfloat16) take(trail->state_rests, states);
      take(trail->values, values);
      take(trail->rests, values);
    }
  }
  const std::size_t in_chunks = std::exchange(used, start);
  if (problem.backward && (may_overflow || !problem.chunked)) {
    take(problem.checkpoints, chunks * problem.key_width * Recurrence::most_columns);
    take(problem.notes, q.shape[0] * q.shape[1] * problem.heads * problem.note_floats());
  }
  return std::max(used, in_chunks);
}

ConstView like_state(const Recurrence& problem) {
  return {
      .rank = 4,
      .shape = {problem.sequences.count, problem.heads, problem.key_width, problem.value_width}};
}

Recurrence add_inputs(Operands& operands, const RecurrenceInputs& in, const Context& context,
                      bool backward) {
  Recurrence problem = shape_of(in, context.device, backward);
  require_finite("scale", in.scale);
  require_present("k", in.k);
  require_present("g", in.g);
  add_borders(operands, in.cu_seqlens, problem.sequences, context.device);
  const auto like_v = [&](DType dtype, int rank) {
    return ConstView{nullptr, dtype, rank, in.v.shape};
  };
  problem.q = add_array(operands, "q", in.q, Use::read, in.q);
  problem.k = add_array(operands, "k", in.k, Use::read, in.q);
  problem.v = add_array(operands, "v", in.v, Use::read, like_v(in.q.dtype, 4));
  problem.g = add_array(operands, "g", in.g, Use::read, like_v(in.g.dtype, 3));
  problem.beta = add_array(operands, "beta", in.beta, Use::read, like_v(in.beta.dtype, 3));
  problem.state = add_array(operands, "state", in.state, Use::read, like_state(problem));
  lay_out(problem, in.q, operands.workspace(context, lay_out(problem, in.q, nullptr)));
  return problem;
}

Array add_output(Operands& operands, const char* name, const View& view, const ConstView& like) {
  require_present(name, view);
  return add_array(operands, name, view, Use::write, like);
}

}  // namespace

std::size_t recurrence_workspace_bytes(Device device, const RecurrenceInputs& inputs,
                                       bool backward) {
  Recurrence problem = shape_of(inputs, device, backward);
  return lay_out(problem, inputs.q, nullptr);
}

void gated_recurrence_forward(const RecurrenceInputs& inputs, const RecurrenceOutputs& outputs,
                              const Context& context) {
  Operands operands("q", inputs.q);
  Recurrence problem = add_inputs(operands, inputs, context, false);
  problem.y = add_output(operands, "out", outputs.out, inputs.v);
  problem.final_state =
      add_array(operands, "final_state", outputs.final_state, Use::write, like_state(problem));
  operands.finish();
  run(problem, context);
}

void gated_recurrence_backward(const RecurrenceInputs& inputs, const RecurrenceGradients& gradients,
                               const Context& context) {
  Operands operands("q", inputs.q);
  Recurrence problem = add_inputs(operands, inputs, context, true);
  const auto& [dout, dfinal_state, dq, dk, dv, dg, dbeta, dstate] = gradients;
  const ConstView state = like_state(problem);
  problem.dy = add_array(operands, "dout", dout, Use::read, inputs.v);
  problem.dfinal_state = add_array(operands, "dfinal_state", dfinal_state, Use::read, state);
  problem.dq = add_output(operands, "dq", dq, inputs.q);
  problem.dk = add_output(operands, "dk", dk, inputs.k);
  problem.dv = add_output(operands, "dv", dv, inputs.v);
  problem.dg = add_output(operands, "dg", dg, inputs.g);
  require_absent("dbeta", dbeta.present() && !problem.delta, "without beta");
  if (problem.delta) problem.dbeta = add_output(operands, "dbeta", dbeta, inputs.beta);
  problem.dstate = add_array(operands, "dstate", dstate, Use::write, state);
  operands.finish();
  run(problem, context);
  if (problem.chunked) return;
  run(RecurrenceTotals{{.rows = rows_of(inputs.q), .width = 4096}, problem}, context);
}

}  // namespace fusenorm
