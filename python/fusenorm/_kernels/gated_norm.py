"""The operators `gated_norm` and `gated_norm_backward`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm import _C
from fusenorm._kernels.backward import BackwardKernel, dtype_if, pulled_back, workspace
from fusenorm._kernels.cast import CAST_COUNT, CAST_PARAMETERS, Cast
from fusenorm._kernels.kernel import Kernel
from fusenorm._kernels.results import Result, Role, Tensors, optional
from fusenorm._native import gated_norm as native

_TENSORS = "Tensor x, Tensor gate, Tensor? weight"
_OPTIONS = "int slice_width, float eps, bool gate_first, bool round_before_weight"


class Inputs(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor | None
    slice_width: int  # 0 for the whole row
    eps: float
    gate_first: bool
    round_before_weight: bool

    def for_binding(self) -> tuple[Tensor, Tensor, Tensor | None, float, bool, int, bool]:
        x, gate, weight, slice_width, eps, gate_first, round_before_weight = self
        return x, gate, weight, eps, gate_first, slice_width, round_before_weight


class GradientArguments(NamedTuple):
    inputs: Inputs
    statistics: Tensor
    dy: Tensor
    wanted: Sequence[bool]


class GatedNormKernel(Kernel[tuple[Inputs, Cast]]):
    name = "gated_norm"
    parameters = f"{_TENSORS}, {_OPTIONS}, {CAST_PARAMETERS}"
    outputs = ("y", "data", "scale", "statistics")
    for_backward = 1

    def unpack(self, values: Sequence[Any]) -> tuple[Inputs, Cast]:
        return Inputs._make(values[:-CAST_COUNT]), Cast._make(values[-CAST_COUNT:])

    def roles(self, arguments: tuple[Inputs, Cast]) -> tuple[Role, ...]:
        return Role.ROWS, Role.ROWS

    def results(self, arguments: tuple[Inputs, Cast]) -> tuple[Result | None, ...]:
        inputs, cast = arguments
        shape = inputs.x.shape
        saved = (*shape[:-1], native.slice_count(shape[-1], inputs.slice_width))
        return *cast.results(shape, inputs.x.dtype), Result(
            Role.ROWS, saved, torch.float32, differentiable=False
        )

    def launch(self, arguments: tuple[Inputs, Cast], outputs: Tensors) -> None:
        inputs, cast = arguments
        y, data, scale, statistics = outputs
        fp8 = cast.describe(data, scale)
        _C.gated_norm_forward(*inputs.for_binding(), y, fp8, None, statistics)

    def save(self, ctx: Any, values: Sequence[Any], outputs: Tensors) -> None:
        ctx.save_for_backward(*values[:3], outputs[3])
        ctx.options = tuple(values[3:-CAST_COUNT])

    def backward(self, ctx: Any, gradients: Tensors) -> Tensors:
        if gradients[0] is None:
            return ()
        return GATED_NORM_BACKWARD(
            *ctx.saved_tensors, gradients[0], *ctx.options, *ctx.needs_input_grad[:3]
        )


class GatedNormBackwardKernel(BackwardKernel[GradientArguments]):
    name = "gated_norm_backward"
    parameters = (
        f"{_TENSORS}, Tensor statistics, Tensor dy, {_OPTIONS}, "
        "bool want_dx, bool want_dgate, bool want_dweight"
    )
    outputs = ("dx", "dgate", "dweight")

    def unpack(self, values: Sequence[Any]) -> GradientArguments:
        return GradientArguments(
            Inputs._make((*values[:3], *values[5:-3])), values[3], values[4], values[-3:]
        )

    def roles(self, arguments: GradientArguments) -> tuple[Role, ...]:
        return Role.ROWS, Role.ROWS, Role.SHARED, Role.ROWS, Role.ROWS

    def results(self, arguments: GradientArguments) -> tuple[Result | None, ...]:
        shape = arguments.dy.shape
        dx, dgate, dweight = map(dtype_if, arguments.wanted, arguments.inputs[:3])
        return (
            optional(Role.ROWS, shape, dx),
            optional(Role.ROWS, shape, dgate),
            optional(Role.SUM, shape[-1:], dweight),
        )

    def launch(self, arguments: GradientArguments, outputs: Tensors) -> None:
        inputs, statistics, dy, _ = arguments
        dx, dgate, dweight = outputs
        _C.gated_norm_backward(
            *inputs.for_binding(), dy, statistics.contiguous(),
            dx, dgate, dweight, workspace(dy, dweight),
        )  # fmt: skip

    def formula(self, arguments: GradientArguments) -> Tensors:
        inputs = arguments.inputs

        def forward(x: Tensor, gate: Tensor, weight: Tensor | None) -> Tensor:
            return native.gated_norm(x, gate, weight, *inputs.for_binding()[3:])

        return pulled_back(forward, inputs[:3], arguments.dy)


GATED_NORM = GatedNormKernel()
GATED_NORM_BACKWARD = GatedNormBackwardKernel()
