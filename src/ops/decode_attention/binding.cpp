// Attention over a cache, as python/fusenorm/_ops/attention/decode.py calls it.
#include "core/operands.hpp"
#include "ops/decode_attention/problem.hpp"
#include "python/call.hpp"

namespace fusenorm::python {
namespace {

void attend_to_cache(Call& call) {
  // It has one element, in any number of dimensions, or one for each row.
  const View position = call.column("position");
  const DecodeArguments arguments{
      .q = call.view("q"),
      .k = call.view("k"),
      .v = call.view("v"),
      .table = call.view("table"),
      .position = dense(position.data, position.dtype, {rows_of(position)}),
      .starts = call.view("starts"),
      .sinks = call.view("sinks"),
      .bias = call.view("bias"),
      .cache_dtype = call.dtype("cache_dtype"),
      .scale = call.number("scale"),
      .window = call.integer("window"),
      .softcap = call.optional_number("softcap")};
  call.add_workspace(decode_workspace_bytes(arguments.q, arguments.k, call.context.device));
  call.run(decode_attention, arguments, call.view("y"));
}

const Binding binding("decode_attention", attend_to_cache);

}  // namespace
}  // namespace fusenorm::python
