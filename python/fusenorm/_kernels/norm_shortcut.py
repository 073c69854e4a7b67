"""The common eager call of a norm, with as little Python as will do.

A small norm takes less time on the GPU than `Kernel`'s general routes take on the host.
"""

from typing import Any

import torch
from torch import Tensor

from fusenorm import _C
from fusenorm._kernels.norm import NORM_BACKWARD, input_gradients, save_for_backward
from fusenorm._kernels.results import Tensors
from fusenorm._torch import direct_apply, is_dynamo_compiling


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
        y, new_residual, statistics = _C.norm_training_shortcut(
            options[0], x, x2, residual, weight, bias, *options[1:]
        )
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
    if not is_dynamo_compiling():  # with compiled autograd, this too is traced
        try:
            if gradients := _C.norm_backward_shortcut(*values):
                return gradients
        except (ValueError, RuntimeError, BufferError):
            pass  # nothing was written, and the way below copes or explains
    return NORM_BACKWARD(*values)
