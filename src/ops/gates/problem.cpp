#include "ops/gates/problem.hpp"

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "ops/gates/plan.hpp"

namespace fusenorm {
namespace {

using Sizes = std::initializer_list<int64_t>;

// In any float dtype.
Array add_sized(Operands& operands, const char* name, const ConstView& view, Sizes sizes,
                Use use = Use::read) {
  ConstView like{.dtype = view.dtype};
  for (const int64_t size : sizes) like.shape[like.rank++] = size;
  return add_array(operands, name, view, use, like);
}

const int64_t* add_address(Operands& operands, const ConstView& view) {
  require_present("address", view);
  const ConstView like{.dtype = DType::int64, .rank = 1, .shape = {1}};
  return reinterpret_cast<const int64_t*>(
      operands.dense_tensor("address", view, Use::read, like, 8));
}

int size_within(const char* name, int64_t size, int64_t most) {
  if (size < 1 || size > most)
    refuse(name, "a size of 1 to " + std::to_string(most), std::to_string(size));
  return static_cast<int>(size);
}

}  // namespace

void scale_heads(const ConstView& x, const ConstView& factors, const ConstView& other,
                 const View& y, const View& dots, const Context& context) {
  const Sequences sequences = sequences_of("x", x, 4, {});
  require_present("factors", factors);
  require_present("y", y);
  if (dots.present()) require_present("other", other);
  size_within("x", larger<int64_t>(rows_of(x), 1), int64_t{1} << 30);
  Operands operands("x", x);
  const Sizes leading = {x.shape[0], x.shape[1], x.shape[2]};
  const HeadScaling problem{
      .extent = {.rows = rows_of(x), .width = size_within("x", x.shape[3], 1 << 20)},
      .x = add_array(operands, "x", x, Use::read, x),
      .factors = add_sized(operands, "factors", factors, leading),
      .other = add_array(operands, "other", other, Use::read, x),
      .y = add_array(operands, "y", y, Use::write, x),
      .dots = add_sized(operands, "dots", dots, leading, Use::write),
      .tokens = static_cast<unsigned>(sequences.tokens),
      .heads = static_cast<unsigned>(x.shape[2])};
  operands.finish();
  run(problem, context);
}

void conv_step(const ConvStepArguments& arguments, const View& y, const Context& context) {
  const auto& [x, weight, bias, address, state_dtype, silu] = arguments;
  require_present("weight", weight);
  require_present("y", y);
  require_floating("state_dtype", state_dtype);
  Operands operands("x", x);
  const int64_t batch = x.shape[0], channels = x.shape[1];
  size_within("x", larger<int64_t>(batch * channels, 1), int64_t{1} << 36);
  const int taps = size_within("weight", weight.shape[1], ConvStep::most_taps);
  const ConvStep problem{.extent = {.rows = batch, .width = channels},
                         .x = add_sized(operands, "x", x, {batch, channels}),
                         .weight = add_sized(operands, "weight", weight, {channels, taps}),
                         .bias = add_sized(operands, "bias", bias, {channels}),
                         .y = add_sized(operands, "y", y, {batch, channels}, Use::write),
                         .address = add_address(operands, address),
                         .state_dtype = state_dtype,
                         .taps = taps,
                         .silu = silu};
  operands.finish();
  run(problem, context);
}

void recurrence_step(const RecurrenceStepArguments& arguments, const View& y,
                     const Context& context) {
  const auto& [q, k, v, g, beta, log_rates, bias, skip, address, normalize, is_logit] = arguments;
  require_present("k", k);
  require_present("v", v);
  require_present("g", g);
  require_present("y", y);
  Operands operands("q", q);
  constexpr int64_t most = int64_t{1} << 30;  // so that the launch fits a grid
  const int64_t batch = q.shape[0];
  const int key_heads = size_within("q", q.shape[1], most);
  const int heads = size_within("v", v.shape[1], most / larger<int64_t>(batch, 1));
  const int key_width = size_within("q", q.shape[2], RecurrenceStep::most_width);
  const int value_width = size_within("v", v.shape[2], RecurrenceStep::most_width);
  if (heads % key_heads != 0)
    refuse("v", "a multiple of " + std::to_string(key_heads) + " heads", std::to_string(heads));
  const RecurrenceStep problem{
      .extent = {.rows = batch * heads, .width = int64_t{key_width} * value_width},
      .q = add_sized(operands, "q", q, {batch, key_heads, key_width}),
      .k = add_sized(operands, "k", k, {batch, key_heads, key_width}),
      .v = add_sized(operands, "v", v, {batch, heads, value_width}),
      .g = add_sized(operands, "g", g, {batch, heads}),
      .beta = add_sized(operands, "beta", beta, {batch, heads}),
      .log_rates = add_sized(operands, "log_rates", log_rates, {heads}),
      .bias = add_sized(operands, "bias", bias, {heads}),
      .skip = add_sized(operands, "skip", skip, {heads}),
      .y = add_sized(operands, "y", y, {batch, heads, value_width}, Use::write),
      .address = add_address(operands, address),
      .heads = heads,
      .group = heads / key_heads,
      .key_width = key_width,
      .value_width = value_width,
      .scale = 1.0F / std::sqrt(static_cast<float>(key_width)),
      .normalize = normalize,
      .beta_is_logit = is_logit};
  operands.finish();
  run(problem, context);
}

}  // namespace fusenorm
