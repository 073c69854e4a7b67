"""The common eager call of a norm, with as little Python as will do.

A small norm takes less time on the GPU than `Kernel`'s general routes take on the host.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusenorm import _C
from fusenorm._kernels.norm import (
    NORM_BACKWARD,
    GradientArguments,
    input_gradients,
    save_for_backward,
)
from fusenorm._kernels.results import Tensors
from fusenorm._native.norm import LAYER
from fusenorm._torch import empty_rows, mark_written, plain_and_differentiated


def shortcut(call: tuple[Any, ...]) -> Any:
    """`Family.shortcut` for a `NormCall`."""
    (x, kind, adds, eps, residual, weight, bias, variance_size, x2, x_scale, weight_offset,
     round_before_weight, out_scale, out_dtype, quant, out, residual_out, round_sum) = call  # fmt: skip
    if variance_size is not None or out_dtype is not None or quant is not None:
        return None
    differentiated = plain_and_differentiated((x, weight, residual, bias, x2, out, residual_out))
    if differentiated is None or adds is (residual is None):
        return None
    writes = out is not None or residual_out is not None
    if differentiated:
        options = kind, eps, x_scale, weight_offset, out_scale, round_before_weight, round_sum
        return None if writes else _apply(x, x2, residual, weight, bias, options)

    y = empty_rows(x) if out is None else out
    new_residual = empty_rows(residual) if adds and residual_out is None else residual_out
    _C.norm_forward(
        kind, x, x2, residual, weight, bias,
        eps, x_scale, weight_offset, out_scale, round_before_weight, round_sum,
        y, None, None, new_residual, None,
    )  # fmt: skip
    if writes:
        mark_written((out, residual_out))
    return (y, new_residual) if adds else y


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        x, x2, residual, weight, bias, (kind, eps, x_scale, offset, scale, early, round_sum) = (
            arguments
        )
        y = empty_rows(x)
        new_residual = None if residual is None else empty_rows(residual)
        statistics = x.new_empty((*x.shape[:-1], 2 if kind == LAYER else 1), dtype=torch.float32)
        _C.norm_forward(
            kind, x, x2, residual, weight, bias, eps, x_scale, offset, scale, early, round_sum,
            y, None, None, new_residual, statistics,
        )  # fmt: skip
        ctx.set_materialize_grads(False)
        save_for_backward(ctx, arguments[:5] + arguments[5], new_residual, statistics)
        return y if residual is None else (y, new_residual)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dnew_residual: Tensor | None = None) -> Tensors:
        return *input_gradients(ctx, dy, dnew_residual, _backward), None


_apply: Callable[..., Any] = FusedNorm.apply


def _backward(*values: Any) -> Tensors:
    dy, dnew_residual = values[:2]
    # With compiled autograd, this too is traced.
    if (
        not torch.compiler.is_dynamo_compiling()
        and plain_and_differentiated(values[:7]) is False
        and dy.is_contiguous()
        and (dnew_residual is None or dnew_residual.is_contiguous())
    ):
        dx, dresidual, dweight, dbias = values[-4:]  # their dtypes, or None
        width = dy.shape[-1:]
        outputs: Tensors = (
            dx and torch.empty_like(dy, dtype=dx),
            dresidual and torch.empty_like(dy, dtype=dresidual),
            dweight and dy.new_empty(width, dtype=dweight),
            dbias and dy.new_empty(width, dtype=dbias),
        )
        try:
            NORM_BACKWARD.launch(GradientArguments._make(values), outputs)
        except (ValueError, RuntimeError, BufferError):
            pass  # nothing was written, and the general route copes or explains
        else:
            return outputs
    return NORM_BACKWARD(*values)
