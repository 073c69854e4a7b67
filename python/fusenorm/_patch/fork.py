"""An RMSNorm whose input also goes round it, as a layer's residual does.

Autograd would add the two gradients in a pass of its own. Here the norm's backward kernel does.
This is for compiled graphs only: in eager mode it would cost the host more than it saves the GPU.
"""

from typing import Any

import torch
from torch import Tensor

from fusenorm import _torch
from fusenorm._kernels.cast import cast_of
from fusenorm._kernels.norm import NORM, NORM_BACKWARD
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
            return Fork.apply(x, weight, eps, offset, early)  # type: ignore[no-untyped-call]
    return norm(x), x


class Fork(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, offset: float, early: bool
    ) -> tuple[Tensor, Tensor]:
        options = RMS, eps, None, offset, 1.0, early, True, x.dtype, *cast_of(None)
        y, *_, statistics = NORM.operate(x, None, None, weight, None, *options)
        ctx.save_for_backward(x, weight, statistics)
        ctx.options = RMS, eps, None, offset, 1.0, True, 1.0
        return y, x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dresidual: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, statistics = ctx.saved_tensors
        dtypes = x.dtype, None, weight.dtype if ctx.needs_input_grad[1] else None, None
        dx, _, dweight, _ = NORM_BACKWARD(
            dy, dresidual, x, None, None, weight, statistics, *ctx.options, *dtypes
        )
        return dx, dweight, None, None, None
