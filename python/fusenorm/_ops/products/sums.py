"""The operator `sum_of_products`: PyTorch's matrix products, accumulated in place.

Shown the steps, the compiler would make each accumulation a copy and a product.
"""

from torch import Tensor

from fusenorm._dispatch.operators import define
from fusenorm._torch import internals


def sum_of_products(left: list[Tensor], right: list[Tensor]) -> Tensor:
    function = OPERATOR if internals.is_dynamo_compiling() else _accumulate
    return function(left, right)


def _accumulate(left: list[Tensor], right: list[Tensor]) -> Tensor:
    # `to`: autocast narrows the first product, but not the others.
    total = (left[0] @ right[0]).to(right[0].dtype)
    for a, b in zip(left[1:], right[1:], strict=True):
        total.addmm_(a, b)
    return total


OPERATOR = define(
    "sum_of_products(Tensor[] left, Tensor[] right) -> Tensor", _accumulate, _accumulate
)
