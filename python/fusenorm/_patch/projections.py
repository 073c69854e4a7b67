"""Several linear maps of one input, such as q, k and v.

Autograd would add their input gradients in a pass each. Here the matrix products accumulate them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, functional

from fusenorm._base import internals
from fusenorm._base.checkpoints import as_in_forward
from fusenorm._ops.products import sum_of_products
from fusenorm._patch.forward import has_hooks


def project(x: Tensor, modules: Sequence[Any]) -> Sequence[Tensor]:
    """Each module's result. It is called, unless nobody could tell."""
    if (
        x.requires_grad
        and len(modules) > 1
        and not internals.is_autocast(x)
        and all(map(_is_bare, modules))
    ):
        tensors = [x, *[module.weight for module in modules], *[module.bias for module in modules]]
        apply: Any = None
        if not internals.is_dynamo_compiling():
            plain = all(tensor is None or internals.is_plain(tensor) for tensor in tensors)
            if (
                plain
                and internals.needs_gradient(tensors)
                and not as_in_forward(internals.is_observed())
            ):
                apply = _apply
        elif internals.compiles_plain_training(tensors):
            apply = SharedInput.apply
        if apply is not None:
            return apply(*tensors)  # type: ignore[no-any-return]
    return [module(x) for module in modules]


def _is_bare(module: Module) -> bool:
    return type(module) is Linear and "forward" not in vars(module) and not has_hooks(module)


class SharedInput(torch.autograd.Function):
    """Takes x, the weights, then the biases."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        weights, biases = parameters[:count], parameters[count:]
        if not internals.is_dynamo_compiling():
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


_apply = internals.direct_apply(SharedInput)
