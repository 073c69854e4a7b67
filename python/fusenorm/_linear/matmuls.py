"""The arithmetic of a linear layer and its LoRA adapter, with no autograd of its own."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from fusenorm._base.formats import Quantized
from fusenorm._ops.products import fp8
from fusenorm._ops.products.four_bit import FourBit
from fusenorm._ops.products.sums import sum_of_products
from fusenorm._torch import internals
from fusenorm._torch.internals import is_dynamo_compiling

Layer = tuple[Tensor | FourBit, Tensor | None, Tensor | None, Tensor | None]  # W, b, A and B
_Optional = TypeVar("_Optional", Tensor, Tensor | None)


def as_rows(x: Tensor) -> Tensor:
    if x.dim() == 2:
        return x
    width = x.shape[-1]
    # Batched gradients have no rule for `flatten`, and `reshape` cannot count empty rows.
    return x.reshape(-1 if width else x.shape[:-1].numel(), width)


def cast(tensor: _Optional, dtype: torch.dtype) -> _Optional:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def output(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    low: Tensor | None = None,
    up: Tensor | None = None,
    quantized: Quantized | None = None,
    differentiable: bool = False,
) -> Tensor:
    """`rows W^T + b + low B^T`. Unless it is `differentiable`, it is for an autograd function."""
    if quantized is not None:
        y = fp8.output(quantized, weight)
        y = y if low is None or up is None else y.addmm(low, up.t())
    elif low is None or up is None:
        return functional.linear(rows, weight, bias)
    elif differentiable or not is_dynamo_compiling():
        # The small matmul goes first, since the large one hides reading its result back.
        y = functional.linear(low, up, bias)
        return y.addmm(rows, weight.t()) if differentiable else y.addmm_(rows, weight.t())
    else:
        y = sum_of_products([low, rows], [up.t(), weight.t()])
    return y if bias is None else y + bias


def scaled(left: Tensor, right: Tensor, scale: float | None) -> Tensor:
    """`left @ right * scale`."""
    if scale is None or scale == 1:
        return torch.mm(left, right)
    if is_dynamo_compiling():  # the compiler may take an `addmm` apart
        return torch.mm(left, right) * scale
    return torch.addmm(right.new_empty(()), left, right, beta=0, alpha=scale)


def outer(left: Tensor, right: Tensor, parameter: Tensor | None) -> Tensor:
    """`left.T @ right`, a parameter's gradient. A GPU's matmul can write it in float32."""
    widens = parameter is not None and left.is_cuda and parameter.dtype == torch.float32
    if widens and left.dtype != torch.float32 and internals.is_plain(left):
        watched = torch.is_grad_enabled() or internals.is_observed() or internals.is_autocast(left)
        if not watched and internals.is_plain(right):
            return torch.mm(left.t(), right, out_dtype=torch.float32)
    return torch.mm(left.t(), right)
