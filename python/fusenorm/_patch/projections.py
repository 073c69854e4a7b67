"""Several linear maps of one input, such as q, k and v.

Autograd would add their input gradients in a pass each. Here the matrix products accumulate them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, functional

from fusenorm import _C, _torch


def project(x: Tensor, modules: Sequence[Any]) -> Sequence[Tensor]:
    """Each module's result. It is called, unless nobody could tell."""
    if (
        x.requires_grad
        and len(modules) > 1
        and not (_torch.is_dynamo_compiling() or _torch.is_autocast(x))
        and all(map(_is_bare, modules))
    ):
        parameters = [module.weight for module in modules] + [module.bias for module in modules]
        if _C.plain_and_differentiated(x, *parameters):
            results: Sequence[Tensor] = _apply(x, *parameters)
            return results
    return [module(x) for module in modules]


def _is_bare(module: Module) -> bool:
    return type(module) is Linear and "forward" not in vars(module) and not _torch.has_hooks(module)


class SharedInput(torch.autograd.Function):
    """Takes x, the weights, then the biases."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        weights, biases = parameters[:count], parameters[count:]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if any(w.requires_grad for w in weights) else None, *weights)
        ctx.shape = x.shape
        return tuple(functional.linear(x, *pair) for pair in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        dx = None
        sums: list[Tensor | None] = [None] * (2 * len(weights))
        for index, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
            if gradient is None:
                continue
            dy = gradient.reshape(-1, weight.shape[0])
            # `to`: a backward pass under autocast narrows the first product, but not the others.
            dx = (dy @ weight).to(weight.dtype) if dx is None else dx.addmm_(dy, weight)
            if ctx.needs_input_grad[1 + index]:
                sums[index] = dy.t() @ x.reshape(-1, weight.shape[1])
            if ctx.needs_input_grad[1 + len(weights) + index]:
                sums[len(weights) + index] = dy.sum(0)
        return None if dx is None else dx.view(ctx.shape), *sums


_apply = _torch.direct_apply(SharedInput)
