"""The operator `sum_of_products`: PyTorch's matrix products, accumulated in place.

Shown the steps, the compiler would make each accumulation a copy and a product.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fusenorm._dispatch.operators import define
from fusenorm._torch import internals


def accumulate(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, for which total may be overwritten."""
    if total is not None and internals.is_plain(left):  # not a batch of gradients, for one
        return total.addmm_(left, right)
    total = torch.mm(left, right) if total is None else total.addmm(left, right)
    # Autocast narrows these products, but not one in place.
    return total if total.dtype == right.dtype else total.to(right.dtype)


def _sum(left: list[Tensor], right: list[Tensor]) -> Tensor:
    total = accumulate(None, left[0], right[0])
    for a, b in zip(left[1:], right[1:], strict=True):
        total = accumulate(total, a, b)
    return total


sum_of_products: Callable[[list[Tensor], list[Tensor]], Tensor] = define(
    "sum_of_products(Tensor[] left, Tensor[] right) -> Tensor", _sum, _sum
)
