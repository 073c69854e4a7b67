"""The common eager call of a norm, with as little Python as will do.

A small norm takes less time on the GPU than `Kernel`'s general routes take on the host.
"""

from typing import Any

import torch
from torch import Tensor

from fusenorm import _C
from fusenorm._kernels.norm import NORM_BACKWARD, input_gradients, save_for_backward
from fusenorm._kernels.results import Tensors
from fusenorm._native.norm import LAYER
from fusenorm._torch import direct_apply, empty_rows, is_dynamo_compiling

_FLOAT32 = torch.float32


def shortcut(fields: tuple[Any, ...]) -> Any:
    """`Family.shortcut` for a `NormCall`."""
    result = _C.norm_shortcut(*fields)
    if result is not NotImplemented:
        return result
    x, kind, _, eps, residual, weight, bias, _, x2, x_scale, offset, early, scale = fields[:13]
    return _apply(
        x, x2, residual, weight, bias, (kind, eps, x_scale, offset, scale, early, fields[-1])
    )


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        x2: Any,
        residual: Any,
        weight: Any,
        bias: Any,
        options: tuple[Any, ...],
    ) -> Any:
        y = empty_rows(x)
        new_residual = None if residual is None else empty_rows(residual)
        kind, eps, x_scale, offset, scale, early, round_sum = options
        statistics = x.new_empty((*x.shape[:-1], 2 if kind == LAYER else 1), dtype=_FLOAT32)
        _C.norm_forward(
            kind, x, x2, residual, weight, bias, eps, x_scale, offset, scale, early, round_sum,
            y, None, None, new_residual, statistics,
        )  # fmt: skip
        if residual is None and x2 is None and bias is None:
            ctx.save_for_backward(x, weight, statistics)
            ctx.alone = options
            return y
        ctx.alone = None
        ctx.set_materialize_grads(False)
        save_for_backward(ctx, (x, x2, residual, weight, bias, *options), new_residual, statistics)
        return y if residual is None else (y, new_residual)

    @staticmethod
    def backward(ctx: Any, dy: Any, dnew_residual: Tensor | None = None) -> Tensors:
        if ctx.alone is None:
            return *input_gradients(ctx, dy, dnew_residual, _backward), None
        x, weight, statistics = ctx.saved_tensors
        kind, eps, x_scale, offset, scale, _, _ = ctx.alone
        wanted = ctx.needs_input_grad
        dx, _, dweight, _ = _backward(
            dy, None, x, None, None, weight, statistics, kind, eps, x_scale, offset, scale, True,
            1.0, x.dtype if wanted[0] else None, None, weight.dtype if wanted[3] else None, None,
        )  # fmt: skip
        return dx, None, None, dweight, None, None


_apply = direct_apply(FusedNorm)


def _backward(*values: Any) -> Tensors:
    """`NORM_BACKWARD`."""
    (dy, dnew_residual, x, x2, residual, weight, statistics, kind, eps, x_scale, offset, scale,
     round_sum, dx_scale, dx, dresidual, dweight, dbias) = values  # fmt: skip
    if (
        is_dynamo_compiling()  # with compiled autograd, this too is traced
        or _C.plain_and_differentiated(*values[:7]) is not False
        or not (dy.is_contiguous() and (dnew_residual is None or dnew_residual.is_contiguous()))
        or dresidual
        or dx is not dy.dtype
    ):
        return NORM_BACKWARD(*values)
    try:
        dx = torch.empty_like(dy)
        dweight = dweight and torch.empty_like(weight)
        dbias = dbias and dy.new_empty(dy.shape[-1:], dtype=dbias)
        sums = (dweight is not None) + (dbias is not None)
        workspace = statistics.new_empty(_C.workspace_floats(dy, sums)) if sums else None
        _C.norm_backward(
            kind, x, x2, residual, weight, None, eps, x_scale, offset, scale, False, round_sum,
            dy, dnew_residual, statistics, dx, None, dweight, dbias, dx_scale, workspace,
        )  # fmt: skip
    except (ValueError, RuntimeError, BufferError):
        return NORM_BACKWARD(*values)  # nothing was written, and this copes or explains
    return dx, None, dweight, dbias
