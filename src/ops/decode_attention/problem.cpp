#include "ops/decode_attention/problem.hpp"

#include <numbers>

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "ops/decode_attention/plan.hpp"

namespace fusenorm {
namespace {

constexpr int64_t most_tokens = int64_t{1} << 30;  // so that the kernels can count them in an int

Heads heads_of(Operands& operands, const char* name, const ConstView& view, const ConstView& like) {
  require_floating(name, view.dtype);
  require_shape(name, view, like);
  operands.apart(name, view);
  const int size = size_of(view.dtype);
  const auto* data = static_cast<const char*>(view.data);
  if (view.rank == 1) return {data, 0, view.strides[0] * size, 0, view.dtype};
  return {data, view.strides[0] * size, view.strides[1] * size, view.strides[2] * size, view.dtype};
}

const int64_t* integers(Operands& operands, const char* name, const ConstView& view, int64_t size) {
  require_present(name, view);
  const ConstView like{.dtype = DType::int64, .rank = 1, .shape = {size}};
  return reinterpret_cast<const int64_t*>(operands.dense_tensor(name, view, Use::read, like, 8));
}

void require_heads(const ConstView& q, const ConstView& k) {
  if (q.rank != 3) refuse("q", "3 dimensions", std::to_string(q.rank));
  if (k.rank != 3) refuse("k", "3 dimensions", std::to_string(k.rank));
  if (q.shape[2] < 8 || q.shape[2] > DecodeAttention::most_width || q.shape[2] % 8 != 0)
    refuse("q", "a width that is a multiple of 8 up to 256", std::to_string(q.shape[2]));
  if (k.shape[1] < 1 || q.shape[1] < 1 || q.shape[1] % k.shape[1] != 0)
    refuse("k", "a number of heads that divides q's", std::to_string(k.shape[1]));
  if (rows_of(q) > most_tokens) refuse("q", "at most 2^30 heads in all", "more");
}

}  // namespace

std::size_t decode_workspace_bytes(const ConstView& q, const ConstView& k, Device device) {
  const ConstView& keys = k.present() ? k : q;
  require_heads(q, keys);
  if (device != Device::cuda) return 0;
  return cuda::decode::workspace_bytes(q.shape[0] * keys.shape[1], q.shape[1] / keys.shape[1],
                                       q.shape[2]);
}

void decode_attention(const DecodeArguments& arguments, const View& out, const Context& context) {
  const auto& [q, k, v, table, position, starts, sinks, bias, cache_dtype, scale, window, softcap] =
      arguments;
  const std::size_t workspace = decode_workspace_bytes(q, k, context.device);
  require_floating("cache_dtype", cache_dtype);
  require_floating("dtype", out.dtype);
  require_finite("scale", scale);
  if (softcap) require_within("softcap", *softcap, 1e-30F);
  if (window < 0) refuse("window", "at least 1", std::to_string(window));
  require_shape("out", out, q);

  Operands operands("q", q);
  const int64_t batch = q.shape[0], width = q.shape[2];
  const int64_t key_heads = (k.present() ? k : q).shape[1];
  const int size = size_of(out.dtype);
  DecodeAttention problem{
      .extent = {.rows = batch * key_heads, .width = DecodeAttention::scratch_width},
      .q = heads_of(operands, "q", q, q),
      .out = {.data = operands.dense_tensor("out", out, Use::write, out, size),
              .row_stride = width * size,
              .column_stride = size,
              .dtype = out.dtype},
      .table = integers(operands, "table", table, 4),
      .position = integers(operands, "position", position, k.present() ? 1 : batch),
      .starts = integers(operands, "starts", starts, batch),
      .workspace = operands.workspace(context, workspace),
      .window = window == 0 ? most_tokens : smaller(window, most_tokens),
      .key_heads = static_cast<int>(key_heads),
      .group = static_cast<int>(q.shape[1] / key_heads),
      .width = static_cast<int>(width),
      .cache_dtype = cache_dtype,
      .capped = softcap.has_value(),
      .inner = scale / softcap.value_or(1.0F),
      .outer = static_cast<float>(softcap.value_or(scale) * std::numbers::log2e)};
  if (k.present()) {
    const ConstView new_token{.rank = 3, .shape = {batch, key_heads, width}};
    problem.k = heads_of(operands, "k", k, new_token);
    problem.v = heads_of(operands, "v", v, new_token);
  } else {
    require_absent("v", v.present(), "without k");
  }
  if (bias.present()) {
    const int64_t columns = bias.rank == 2 ? bias.shape[1] : 0;
    if (columns < 1 || columns > most_tokens)
      refuse("bias", "2 dimensions, and from 1 to 2^30 columns", std::to_string(columns));
    const ConstView like{.dtype = DType::float32, .rank = 2, .shape = {q.shape[1], columns}};
    problem.bias =
        reinterpret_cast<const float*>(operands.dense_tensor("bias", bias, Use::read, like, 4));
    problem.bias_width = static_cast<int>(columns);
  }
  if (sinks.present())
    problem.sinks = heads_of(operands, "sinks", sinks, {.rank = 1, .shape = {q.shape[1]}});
  operands.finish();
  run(problem, context);
}

}  // namespace fusenorm
