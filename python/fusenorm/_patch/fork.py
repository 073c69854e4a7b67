"""An RMSNorm whose input also goes round it, as a layer's residual does.

Autograd would add the two gradients in a pass of its own. Here the norm's backward kernel does.
This is for compiled graphs only: in eager mode it would cost the host more than it saves the GPU.
"""

from typing import Any

import torch
from torch import Tensor

from fusenorm import _torch
from fusenorm._kernels.cast import cast_of
from fusenorm._kernels.norm import NORM, NORM_BACKWARD, input_gradients, save_for_backward
from fusenorm._kernels.results import Tensors
from fusenorm._native.norm import RMS
from fusenorm._norms import RMS_NORM
from fusenorm._patch import forward
from fusenorm._patch.norm import NormPatch


def fork(norm: Any, x: Tensor) -> Any:
    """`norm(x), x`."""
    compiles = _torch.is_dynamo_compiling() and x.requires_grad
    patch = forward.bypassable(norm, NormPatch) if compiles else None
    found = patch.covering_call(x) if patch is not None and patch.rank == 1 else None
    if found is not None:
        ((centred, eps, offset, early), dtype), weight, _ = found
        usual = not centred and dtype == x.dtype and _torch.compiles_plain_training((x, weight))
        if usual and RMS_NORM.select(x, weight) in ("cuda", "cpu"):
            options = RMS, eps, None, offset, 1.0, early, True, dtype, *cast_of(None)
            return Fork.apply(x, None, None, weight, None, options)  # type: ignore[no-untyped-call]
    return norm(x), x


class Fork(torch.autograd.Function):
    """Takes the five tensors of the operator `norm`, then its other arguments in a tuple."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        values = *arguments[:-1], *arguments[-1]
        y, *_, statistics = NORM.operate(*values)
        save_for_backward(ctx, values, None, statistics)
        return y, values[0].view_as(values[0])

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dresidual: Tensor) -> Tensors:
        return *input_gradients(ctx, dy, dresidual, NORM_BACKWARD), None
