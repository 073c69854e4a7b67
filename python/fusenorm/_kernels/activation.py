"""The operators `activation`, `activation_into` and `activation_backward`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusenorm import _C, _torch
from fusenorm._kernels.backward import BackwardKernel, dtype_if, pulled_back, workspace
from fusenorm._kernels.cast import CAST_COUNT, CAST_PARAMETERS, Cast, is_cast
from fusenorm._kernels.kernel import Kernel
from fusenorm._kernels.results import Result, Role, Tensors, optional
from fusenorm._native import activation as native

_INPUT_PARAMETERS = "Tensor x, Tensor? up, Tensor? bias, int kind, bool gated, float? limit"


class Inputs(NamedTuple):
    x: Tensor
    up: Tensor | None
    bias: Tensor | None
    kind: int
    gated: bool
    limit: float | None

    def for_binding(self) -> tuple[int, bool, Tensor, Tensor | None, Tensor | None, float | None]:
        return self.kind, self.gated, self.x, self.up, self.bias, self.limit


class GradientArguments(NamedTuple):
    dy: Tensor
    inputs: Inputs
    wanted: Sequence[bool]


def result_shape(x: Tensor, up: Tensor | None, gated: bool) -> tuple[int, ...]:
    return (*x.shape[:-1], x.shape[-1] // 2) if gated and up is None else x.shape


def activate(
    x: Tensor, up: Tensor | None, bias: Tensor | None, kind: int, gated: bool, limit: float | None
) -> Tensor:
    """For the shortcuts: the result without FP8."""
    _torch.require_dense_columns(x, up)
    y = x.new_empty(result_shape(x, up, gated)) if up is None else _torch.empty_rows(x)
    _C.activation_forward(kind, gated, x, up, bias, limit, y, None, None)
    return y


class ActivationKernel(Kernel[tuple[Inputs, Cast]]):
    name = "activation"
    parameters = f"{_INPUT_PARAMETERS}, {CAST_PARAMETERS}"
    outputs = ("y", "data", "scale")
    writable = 3

    def unpack(self, values: Sequence[Any]) -> tuple[Inputs, Cast]:
        return Inputs._make(values[:-CAST_COUNT]), Cast._make(values[-CAST_COUNT:])

    def roles(self, arguments: tuple[Inputs, Cast]) -> tuple[Role, ...]:
        return Role.ROWS, Role.ROWS

    def results(self, arguments: tuple[Inputs, Cast]) -> tuple[Result | None, ...]:
        inputs, cast = arguments
        return cast.results(result_shape(inputs.x, inputs.up, inputs.gated), inputs.x.dtype)

    def launch(self, arguments: tuple[Inputs, Cast], outputs: Tensors) -> None:
        inputs, cast = arguments
        y, data, scale = outputs
        with cast.target(data, scale) as fp8:
            _C.activation_forward(*inputs.for_binding(), y, fp8, None)

    def shortcut(self, values: Sequence[Any], for_backward: bool) -> Tensors | None:
        return None if is_cast(values) else (activate(*values[:-CAST_COUNT]), None, None)

    def save(self, ctx: Any, values: Sequence[Any], outputs: Tensors) -> None:
        inputs, _ = self.unpack(values)
        ctx.save_for_backward(*inputs[:3])
        ctx.options = inputs[3:]

    def backward(self, ctx: Any, gradients: Tensors) -> Tensors:
        if gradients[0] is None:
            return ()
        wanted = ctx.needs_input_grad[:3]
        return ACTIVATION_BACKWARD(gradients[0], *ctx.saved_tensors, *ctx.options, *wanted)


class ActivationBackwardKernel(BackwardKernel[GradientArguments]):
    name = "activation_backward"
    parameters = f"Tensor dy, {_INPUT_PARAMETERS}, bool want_dx, bool want_dup, bool want_dbias"
    outputs = ("dx", "dup", "dbias")

    def unpack(self, values: Sequence[Any]) -> GradientArguments:
        return GradientArguments(values[0], Inputs._make(values[1:-3]), values[-3:])

    def roles(self, arguments: GradientArguments) -> tuple[Role, ...]:
        return Role.ROWS, Role.ROWS, Role.ROWS, Role.SHARED

    def results(self, arguments: GradientArguments) -> tuple[Result | None, ...]:
        x, up, bias = arguments.inputs[:3]
        dx, dup, dbias = arguments.wanted
        return (
            optional(Role.ROWS, x.shape, dtype_if(dx, x)),
            optional(Role.ROWS, x.shape, dtype_if(dup, up)),
            optional(Role.SUM, x.shape[-1:], dtype_if(dbias, bias)),
        )

    def launch(self, arguments: GradientArguments, outputs: Tensors) -> None:
        dy, inputs, _ = arguments
        dx, dup, dbias = outputs
        _C.activation_backward(*inputs.for_binding(), dy, dx, dup, dbias, workspace(dy, dbias))

    def formula(self, arguments: GradientArguments) -> Tensors:
        dy, inputs, _ = arguments
        return pulled_back(
            lambda x, up, bias: native.activate(x, up, bias, *inputs[3:]), inputs[:3], dy
        )


ACTIVATION = ActivationKernel()
ACTIVATION_BACKWARD = ActivationBackwardKernel()
