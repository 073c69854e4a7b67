"""The operator `add`: the norms' first stage alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusenorm import _C
from fusenorm._kernels.kernel import Kernel
from fusenorm._kernels.results import Result, Role, Tensors
from fusenorm._native.norm import RMS


class AddCall(NamedTuple):
    x: Tensor
    residual: Tensor


class AddKernel(Kernel[AddCall]):
    name = "add"
    parameters = "Tensor x, Tensor residual"
    outputs = ("new_residual",)

    def unpack(self, values: Sequence[Any]) -> AddCall:
        return AddCall._make(values)

    def roles(self, arguments: AddCall) -> tuple[Role, ...]:
        return Role.ROWS, Role.ROWS

    def results(self, arguments: AddCall) -> tuple[Result | None, ...]:
        return (Result(Role.ROWS, arguments.x.shape, arguments.residual.dtype),)

    def launch(self, arguments: AddCall, outputs: Tensors) -> None:
        x, residual = arguments
        _C.norm_forward(
            RMS, x, None, residual, None, None, 0.0, None, 0.0, 1.0, False, True,
            None, None, None, outputs[0], None,
        )  # fmt: skip

    def backward(self, ctx: Any, gradients: Tensors) -> Tensors:
        return gradients * 2


ADD = AddKernel()
