"""A soft cap on logits that the caller gets, in no more memory than two such tensors.

As written, its three steps each make a tensor of the logits' size, in both passes.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fusenorm._torch import checkpoints, internals


def takes(z: Tensor) -> bool:
    # Hooks may hand a saved tensor to anyone.
    eager = not (internals.is_observed() or checkpoints.has_hooks())
    return eager and internals.is_plain(z)


def capped(z: Tensor, scale: float, cap: float, overwrites: bool) -> Tensor:
    """`cap * tanh(scale * z)`, which with `overwrites` may take z's memory."""
    if not internals.needs_gradient([z]):
        return (z.mul_(scale) if overwrites else z * scale).tanh_().mul_(cap)
    overwrites = overwrites and internals.base_of(z) is z  # autograd refuses that of a view
    result: Tensor = _Cap.apply(z, scale, cap, overwrites)[0]  # type: ignore[no-untyped-call]
    return result


class _Cap(torch.autograd.Function):
    """The tanh is an output too, since a second derivative passes through it."""

    @staticmethod
    def forward(
        ctx: Any, z: Tensor, scale: float, cap: float, overwrites: bool
    ) -> tuple[Tensor, Tensor]:
        tanh = (z * scale).tanh_()
        ctx.scale, ctx.cap = scale, cap
        ctx.save_for_backward(tanh)
        ctx.set_materialize_grads(False)
        if not overwrites:
            return tanh * cap, tanh
        ctx.mark_dirty(z)
        return torch.mul(tanh, cap, out=z), tanh

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtanh: Tensor | None) -> tuple[Tensor | None, ...]:
        (tanh,), through_tanh = ctx.saved_tensors, torch.ops.aten.tanh_backward
        if dtanh is not None:
            dy = dtanh / ctx.cap if dy is None else dy + dtanh / ctx.cap
        if dy is None:
            return None, None, None, None
        watched = internals.is_observed() or torch.is_grad_enabled()
        if watched or internals.keeps_graph() or not internals.is_plain(dy):
            dz = through_tanh(dy, tanh)
        else:
            dz = through_tanh.grad_input(dy, tanh, grad_input=tanh.detach())
        factor = ctx.scale * ctx.cap
        return dz if math.isclose(factor, 1) else dz.mul_(factor), None, None, None
