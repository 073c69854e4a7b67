// The casts with row scales, as python/fusenorm/_ops/products/fp8_casts.py calls them.
#include "ops/row_fp8/problem.hpp"
#include "python/call.hpp"

namespace fusenorm::python {
namespace {

void cast_rows(Call& call) {
  const View x = call.view("x"), column_scales = call.view("column_scale");
  if (column_scales.present()) call.add_workspace(fp8_rows_workspace(x, call.context.device));
  call.run(fp8_rows, x, call.view("up"), call.choice<Activation>("kind"), call.dtype("rounding"),
           call.view("data"), call.view("scale"), column_scales);
}

void cast_columns(Call& call) {
  call.run(fp8_columns, call.view("x"), call.view("scale"), call.view("data"));
}

void cast_both(Call& call) {
  const View x = call.view("x"), largest = call.view("largest");
  const View data = call.view("data"), scales = call.view("scale");
  const View transposed = call.view("transposed");
  if (largest.present()) {
    return call.run(fp8_rows_and_columns, x, largest, call.view("known_scale"), data, scales,
                    transposed);
  }
  const View column_scales = call.view("column_scale");
  call.add_workspace(fp8_rows_workspace(x, call.context.device));
  call.run([&](const Context& context) {
    fp8_rows(x, {}, {}, x.dtype, data, scales, column_scales, context);
    fp8_columns(x, column_scales, transposed, context);
  });
}

void gated_backward(Call& call) {
  const View gate = call.view("x");
  call.add_workspace(fp8_gated_backward_workspace(gate, call.context.device));
  call.run(fp8_gated_backward, call.view("dy"), gate, call.view("up"),
           call.choice<Activation>("kind"), call.view("scale"), call.view("dx"), call.view("dup"),
           call.view("transposed"), call.view("largest"), call.view("column_scale"));
}

const Binding rows_binding("fp8_rows", cast_rows);
const Binding columns_binding("fp8_columns", cast_columns);
const Binding both_binding("fp8_rows_and_columns", cast_both);
const Binding gated_binding("gated_backward_and_fp8_columns", gated_backward);

}  // namespace
}  // namespace fusenorm::python
