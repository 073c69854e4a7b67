"""A residual add that no norm follows."""

from typing import Any

from torch import Tensor

from fusenorm import _checks
from fusenorm._families.family import Family
from fusenorm._kernels.add import ADD, AddCall


class Adds(Family[AddCall]):
    record = AddCall

    def check(self, call: AddCall) -> None:
        _checks.tensor("x", call.x)
        _checks.like("residual", call.residual, call.x, call.x.dtype)

    def fused(self, call: AddCall) -> Any:
        return ADD(*call)[0]

    def native(self, call: AddCall) -> Tensor:
        return call.x + call.residual
