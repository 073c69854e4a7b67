#include "python/norm_shortcut.hpp"

#include <cstring>

#include "python/method.hpp"
#include "python/operations.hpp"
#include "python/shortcut.hpp"

namespace fusenorm::python {
namespace {

// The remaining arguments, as a struct with a PyObject* for each.
template <class Call>
Call named(const Arguments& read) {
  Call call{};
  if (read.rest().size_bytes() != sizeof call)
    throw std::invalid_argument("expected an argument for each field");
  std::memcpy(&call, static_cast<const void*>(read.rest().data()), sizeof call);
  return call;
}

}  // namespace

PyObject* call_norm_shortcut(Arguments& read) {
  struct NormCall {
    PyObject *x, *kind, *adds, *eps, *residual, *weight, *bias, *variance_size, *x2, *x_scale,
        *weight_offset, *round_before_weight, *out_scale, *out_dtype, *quant, *out, *residual_out,
        *round_sum;
  };
  const auto call = named<NormCall>(read);
  const bool adds = call.adds == Py_True;
  if (call.variance_size != Py_None || call.out_dtype != Py_None || call.quant != Py_None ||
      adds == (call.residual == Py_None)) {
    return Py_NewRef(Py_None);
  }
  const Route route = route_for(std::array{call.x, call.weight, call.residual, call.bias, call.x2,
                                           call.out, call.residual_out});
  if (route != Route::direct) {
    const bool writes = call.out != Py_None || call.residual_out != Py_None;
    return Py_NewRef(route == Route::autograd && !writes ? Py_NotImplemented : Py_None);
  }

  const std::array in_order{call.kind,
                            call.x,
                            call.x2,
                            call.residual,
                            call.weight,
                            call.bias,
                            call.eps,
                            call.x_scale,
                            call.weight_offset,
                            call.out_scale,
                            call.round_before_weight,
                            call.round_sum};
  const NormInputs inputs = norm_inputs(read.then(in_order));
  const Context context = read.context();
  const Allocator allocate(context);
  const Owned y(call.out == Py_None ? allocate.like(inputs.x) : Py_NewRef(call.out));
  const Owned sum(call.residual_out == Py_None ? allocate.like(inputs.residual)
                                               : Py_NewRef(call.residual_out));
  const std::array results{y.get(), sum.get()};
  const NormOutputs outputs{.y = {.plain = read.then(results).view(), .dtype = inputs.x.dtype},
                            .new_residual = read.view()};
  const Owned nothing(released(norm_forward, inputs, outputs, context));
  mark_written(call.out, call.residual_out);
  return adds ? PyTuple_Pack(2, y.get(), sum.get()) : Py_NewRef(y.get());
}

PyObject* call_norm_training_shortcut(Arguments& read) {
  const NormInputs inputs = norm_inputs(read);
  const Context context = read.context();
  const Allocator allocate(context);
  const Owned y(allocate.like(inputs.x)), sum(allocate.like(inputs.residual));
  ConstView saved = inputs.x;
  if (!saved.present()) throw std::invalid_argument("x: expected a tensor, got None");
  saved.shape[saved.rank - 1] = inputs.kind == Norm::layer ? 2 : 1;
  const Owned statistics(allocate.empty(shape_of(saved), DType::float32));
  const std::array results{y.get(), sum.get(), statistics.get()};
  const NormOutputs outputs{.y = {.plain = read.then(results).view(), .dtype = inputs.x.dtype},
                            .new_residual = read.view(),
                            .statistics = read.view()};
  const Owned nothing(released(norm_forward, inputs, outputs, context));
  return PyTuple_Pack(3, y.get(), sum.get(), statistics.get());
}

PyObject* call_norm_backward_shortcut(Arguments& read) {
  struct GradientArguments {
    PyObject *dy, *dnew_residual, *x, *x2, *residual, *weight, *statistics, *kind, *eps, *x_scale,
        *weight_offset, *out_scale, *round_sum, *dx_scale, *dx_dtype, *dresidual_dtype,
        *dweight_dtype, *dbias_dtype;
  };
  const auto call = named<GradientArguments>(read);
  if (route_for(read.rest().first(7)) != Route::direct) return Py_NewRef(Py_None);

  const std::array in_order{
      call.kind,    call.x,         call.x2,      call.residual,      call.weight,
      Py_None,      call.eps,       call.x_scale, call.weight_offset, call.out_scale,
      Py_False,     call.round_sum, call.dy,      call.dnew_residual, call.statistics,
      call.dx_scale};
  const NormInputs inputs = norm_inputs(read.then(in_order));
  NormGradients gradients{.dy = read.view(),
                          .dnew_residual = read.view(),
                          .statistics = read.view(),
                          .dx_scale = read.number()};
  if (!gradients.dy.present()) throw std::invalid_argument("dy: expected a tensor, got None");
  require_dense_columns(gradients.dy);
  require_dense_columns(gradients.dnew_residual);

  Context context = read.context();
  const Allocator allocate(context);
  const auto shape = shape_of(gradients.dy);
  const Owned dx(allocate.empty(shape, call.dx_dtype)),
      dresidual(allocate.empty(shape, call.dresidual_dtype));
  const Owned dweight(allocate.empty(shape.last(1), call.dweight_dtype)),
      dbias(allocate.empty(shape.last(1), call.dbias_dtype));
  const int sums = int{call.dweight_dtype != Py_None} + int{call.dbias_dtype != Py_None};
  const std::array floats{workspace_floats(context.device, gradients.dy, sums)};
  const Owned workspace(sums == 0 ? Py_NewRef(Py_None) : allocate.empty(floats, DType::float32));

  const std::array results{dx.get(), dresidual.get(), dweight.get(), dbias.get(), workspace.get()};
  read.then(results);
  for (View* view : {&gradients.dx, &gradients.dresidual, &gradients.dweight, &gradients.dbias}) {
    *view = read.view();
  }
  context.workspace = read.view().data;
  context.workspace_bytes = floats[0] * sizeof(float);
  const Owned nothing(released(norm_backward, inputs, gradients, context));
  return PyTuple_Pack(4, dx.get(), dresidual.get(), dweight.get(), dbias.get());
}

}  // namespace fusenorm::python
