"""The operators `norm`, `norm_into` and `norm_backward`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm import _C, _torch
from fusenorm._checks import FLOAT_DTYPES
from fusenorm._kernels.backward import BackwardKernel, dtype_if, workspace
from fusenorm._kernels.cast import CAST_COUNT, CAST_PARAMETERS, Cast, is_cast
from fusenorm._kernels.kernel import Kernel
from fusenorm._kernels.results import Result, Role, Tensors, optional
from fusenorm._native import norm as native


class NormArguments(NamedTuple):
    x: Tensor
    x2: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    kind: int
    eps: float
    x_scale: float | None
    weight_offset: float
    out_scale: float
    round_before_weight: bool
    round_sum: bool
    out_dtype: torch.dtype
    cast: Cast


class GradientArguments(NamedTuple):
    dy: Tensor
    dnew_residual: Tensor | None
    x: Tensor
    x2: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    statistics: Tensor
    kind: int
    eps: float
    x_scale: float | None
    weight_offset: float
    out_scale: float
    round_sum: bool
    dx_scale: float
    dx_dtype: torch.dtype | None
    dresidual_dtype: torch.dtype | None
    dweight_dtype: torch.dtype | None
    dbias_dtype: torch.dtype | None


class NormKernel(Kernel[NormArguments]):
    name = "norm"
    parameters = (
        "Tensor x, Tensor? x2, Tensor? residual, Tensor? weight, Tensor? bias, int kind, "
        "float eps, float? x_scale, float weight_offset, float out_scale, "
        f"bool round_before_weight, bool round_sum, ScalarType out_dtype, {CAST_PARAMETERS}"
    )
    outputs = ("y", "data", "scale", "new_residual", "statistics")
    writable = 4
    for_backward = 1

    def unpack(self, values: Sequence[Any]) -> NormArguments:
        return NormArguments._make((*values[:-CAST_COUNT], Cast._make(values[-CAST_COUNT:])))

    def roles(self, arguments: NormArguments) -> tuple[Role, ...]:
        return (Role.ROWS,) * 3

    def results(self, arguments: NormArguments) -> tuple[Result | None, ...]:
        shape = arguments.x.shape
        saved = (*shape[:-1], 2 if arguments.kind == native.LAYER else 1)
        return (
            *arguments.cast.results(shape, arguments.out_dtype),
            optional(Role.ROWS, shape, dtype_if(True, arguments.residual)),
            Result(Role.ROWS, saved, torch.float32, differentiable=False),
        )

    def launch(self, arguments: NormArguments, outputs: Tensors) -> None:
        a = arguments
        y, data, scale, new_residual, statistics = outputs
        with a.cast.target(data, scale) as fp8:
            _C.norm_forward(
                a.kind, a.x, a.x2, a.residual, a.weight, a.bias,
                a.eps, a.x_scale, a.weight_offset, a.out_scale, a.round_before_weight, a.round_sum,
                y, fp8, FLOAT_DTYPES.index(a.out_dtype), new_residual, statistics,
            )  # fmt: skip

    def shortcut(self, values: Sequence[Any], for_backward: bool) -> Tensors | None:
        x, x2, residual, weight, bias, kind, *options, out_dtype = values[:-CAST_COUNT]
        if not for_backward or out_dtype != x.dtype or is_cast(values):
            return None
        _torch.require_dense_columns(x2)
        y, new_residual, statistics = _C.norm_training_shortcut(
            kind, x, x2, residual, weight, bias, *options
        )
        return y, None, None, new_residual, statistics

    def save(self, ctx: Any, values: Sequence[Any], outputs: Tensors) -> None:
        save_for_backward(ctx, values, *outputs[3:])

    def backward(self, ctx: Any, gradients: Tensors) -> Tensors:
        return input_gradients(ctx, gradients[0], gradients[3], NORM_BACKWARD)


def save_for_backward(
    ctx: Any, values: Sequence[Any], new_residual: Tensor | None, statistics: Tensor | None
) -> None:
    """`values` are the arguments of the operator `norm`, at least up to `round_sum`."""
    x, x2, residual, weight, _, kind, eps, x_scale, offset, out_scale, _, round_sum = values[:12]
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in values[:5]]
    ctx.scale = scale = 1.0 if x_scale is None else x_scale
    # Where the new residual is the very row that was normalised, it alone need be kept.
    if new_residual is not None and (round_sum or new_residual.dtype == torch.float32):
        ctx.save_for_backward(new_residual, None, None, weight, statistics)
        ctx.options = kind, eps, None, offset, out_scale, round_sum, scale
    else:
        ctx.save_for_backward(x, x2, residual, weight, statistics)
        ctx.options = kind, eps, x_scale, offset, out_scale, round_sum, 1.0


def input_gradients(
    ctx: Any, dy: Tensor | None, dnew_residual: Tensor | None, kernel: Callable[..., Tensors]
) -> Tensors:
    """Of x, x2, residual, weight and bias. `kernel` takes the arguments of `norm_backward`."""
    needed = zip(ctx.needs_input_grad, ctx.dtypes, strict=False)
    x, x2, residual, weight, bias = [dtype if wanted else None for wanted, dtype in needed]
    term = x or x2
    dweight = dbias = None
    if dy is not None:
        # Usually x and the residual have the same gradient, which is then written once.
        same = term == residual and ctx.scale == 1
        dtypes = term, None if same else residual, weight, bias
        dx, dresidual, dweight, dbias = kernel(
            dy, dnew_residual, *ctx.saved_tensors, *ctx.options, *dtypes
        )
        dresidual = dx if same else dresidual
    else:
        dresidual = dx = dnew_residual
        if dx is not None and term:
            dx = (dx if ctx.scale == 1 else dx * ctx.scale).to(term)
    return dx if x else None, dx if x2 else None, dresidual if residual else None, dweight, dbias


class NormBackwardKernel(BackwardKernel[GradientArguments]):
    name = "norm_backward"
    parameters = (
        "Tensor dy, Tensor? dnew_residual, Tensor x, Tensor? x2, Tensor? residual, Tensor? weight, "
        "Tensor statistics, int kind, float eps, float? x_scale, float weight_offset, "
        "float out_scale, bool round_sum, float dx_scale, ScalarType? dx_dtype, "
        "ScalarType? dresidual_dtype, ScalarType? dweight_dtype, ScalarType? dbias_dtype"
    )
    outputs = ("dx", "dresidual", "dweight", "dbias")

    def unpack(self, values: Sequence[Any]) -> GradientArguments:
        return GradientArguments._make(values)

    def roles(self, arguments: GradientArguments) -> tuple[Role, ...]:
        return (Role.ROWS,) * 5 + (Role.SHARED, Role.ROWS)

    def results(self, arguments: GradientArguments) -> tuple[Result | None, ...]:
        shape = arguments.dy.shape
        return (
            optional(Role.ROWS, shape, arguments.dx_dtype),
            optional(Role.ROWS, shape, arguments.dresidual_dtype),
            optional(Role.SUM, shape[-1:], arguments.dweight_dtype),
            optional(Role.SUM, shape[-1:], arguments.dbias_dtype),
        )

    def launch(self, arguments: GradientArguments, outputs: Tensors) -> None:
        a = arguments
        dx, dresidual, dweight, dbias = outputs
        _C.norm_backward(
            a.kind, a.x, a.x2, a.residual, a.weight, None,
            a.eps, a.x_scale, a.weight_offset, a.out_scale, False, a.round_sum,
            a.dy, a.dnew_residual, a.statistics.contiguous(), dx, dresidual, dweight, dbias,
            a.dx_scale, workspace(a.dy, dweight, dbias),
        )  # fmt: skip

    def shortcut(self, values: Sequence[Any], for_backward: bool) -> Tensors | None:
        _torch.require_dense_columns(*values[2:5])
        return _C.norm_backward_shortcut(*values)

    def formula(self, arguments: GradientArguments) -> Tensors:
        a = arguments
        v, _ = native.combine(a.x, a.x2, a.residual, a.x_scale, a.round_sum)
        n, r = native.normalise(v, a.kind, a.eps)
        d = a.dy.float() * a.out_scale
        g = d if a.weight is None else d * (a.weight.float() + a.weight_offset)
        dv = g - n * native.average(g * n, a.kind)
        if a.kind == native.LAYER:
            dv = dv - native.average(g, a.kind)
        dv = dv * r if a.dnew_residual is None else dv * r + a.dnew_residual
        dx = dv * a.dx_scale * (1.0 if a.x_scale is None else a.x_scale)
        return dx, dv, (d * n).sum_to_size(d.shape[-1]), d.sum_to_size(d.shape[-1])


NORM = NormKernel()
NORM_BACKWARD = NormBackwardKernel()
