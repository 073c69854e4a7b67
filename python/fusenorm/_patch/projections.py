"""Several linear maps of one input, such as q, k and v.

Autograd would add their input gradients in a pass each. Here the matrix products accumulate them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, functional

from fusenorm import _C, _torch
from fusenorm._kernels.products import sum_of_products


def project(x: Tensor, modules: Sequence[Any]) -> Sequence[Tensor]:
    """Each module's result. It is called, unless nobody could tell."""
    if (
        x.requires_grad
        and len(modules) > 1
        and not _torch.is_autocast(x)
        and all(map(_is_bare, modules))
    ):
        tensors = [x, *[module.weight for module in modules], *[module.bias for module in modules]]
        apply: Any = None
        if not _torch.is_dynamo_compiling():
            apply = _apply if _C.plain_and_differentiated(*tensors) else None
        elif _torch.compiles_plain_training(tensors):
            apply = SharedInput.apply
        if apply is not None:
            return apply(*tensors)  # type: ignore[no-any-return]
    return [module(x) for module in modules]


def _is_bare(module: Module) -> bool:
    return type(module) is Linear and "forward" not in vars(module) and not _torch.has_hooks(module)


class SharedInput(torch.autograd.Function):
    """Takes x, the weights, then the biases."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        weights, biases = parameters[:count], parameters[count:]
        if not _torch.is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if any(w.requires_grad for w in weights) else None, *weights)
        ctx.shape = x.shape
        return tuple(functional.linear(x, *pair) for pair in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        used = {
            i: g.reshape(-1, weights[i].shape[0]) for i, g in enumerate(gradients) if g is not None
        }
        sums: list[Tensor | None] = [None] * (2 * len(weights))
        for index, dy in used.items():
            if ctx.needs_input_grad[1 + index]:
                sums[index] = dy.t() @ x.reshape(-1, ctx.shape[-1])
            if ctx.needs_input_grad[1 + len(weights) + index]:
                sums[len(weights) + index] = dy.sum(0)
        if not used:
            return None, *sums
        dx = sum_of_products(list(used.values()), [weights[index] for index in used])
        return dx.view(ctx.shape), *sums


_apply = _torch.direct_apply(SharedInput)
