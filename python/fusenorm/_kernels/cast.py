"""The FP8 arguments that end each forward operator, and the operators that only cast."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm import _C
from fusenorm._fp8 import DATA_DTYPES, LAYOUTS, Fp8
from fusenorm._kernels.kernel import Kernel
from fusenorm._kernels.results import Result, Role, Tensors
from fusenorm._scales import ScaleLayout, bytes_from, scale_layout

_SCALE_ROLES = (Role.ROWS, Role.FLAT_ROWS, Role.FLAT_ROWS, Role.FLAT_ROWS, Role.TILED)

CAST_PARAMETERS = (
    "int group, int layout, bool power_of_two, float min_amax, bool keep_unquantized, "
    "ScalarType? fp8_dtype, Tensor? fixed_scale"
)


class Cast(NamedTuple):
    """An `Fp8` in the types that an operator takes. Without a dtype, nothing is quantised."""

    group: int = 128
    layout: int = 0
    power_of_two: bool = False
    min_amax: float = 1.0
    keep_unquantized: bool = True
    fp8_dtype: torch.dtype | None = None
    fixed_scale: Tensor | None = None

    def scale_layout(self, shape: Sequence[int]) -> ScaleLayout:
        return scale_layout(shape, self.group, LAYOUTS[self.layout])

    def results(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Result | None, ...]:
        """The plain result, the FP8 data and the scales."""
        plain = Result(Role.ROWS, shape, dtype) if self.keep_unquantized else None
        if self.fp8_dtype is None:
            return plain, None, None
        data = Result(Role.ROWS, shape, self.fp8_dtype, differentiable=False)
        if self.fixed_scale is not None:
            return plain, data, None
        return plain, data, Result(_SCALE_ROLES[self.layout], *self.scale_layout(shape), False)

    @contextlib.contextmanager
    def target(self, data: Tensor | None, scale: Tensor | None) -> Iterator["_C.Fp8Tensor | None"]:
        """The binding's view of FP8 outputs, for the time of a launch."""
        usable = scale
        # A compiler that copies a caller's scales may drop their padding or change their strides.
        if data is not None and scale is not None:
            layout = self.scale_layout(data.shape)
            usable = scale if layout.holds(scale) else layout.empty(data)
        yield self.describe(data, usable)
        if scale is not None and usable is not None and usable is not scale:
            scale.copy_(usable)

    def describe(self, data: Tensor | None, scale: Tensor | None) -> "_C.Fp8Tensor | None":
        fixed = self.fixed_scale is not None
        scale = self.fixed_scale if fixed else scale
        if data is None or scale is None:
            return None
        options = self.group, self.power_of_two, self.layout, fixed, self.min_amax
        return (data, scale, bytes_from(scale), *options)


CAST_COUNT = len(Cast._fields)


def is_cast(values: Sequence[Any]) -> bool:
    """Whether a forward operator's arguments ask for anything but the plain result."""
    keep_unquantized, fp8_dtype, _ = values[-3:]
    return fp8_dtype is not None or not keep_unquantized


def cast_of(spec: Fp8 | None) -> Cast:
    if spec is None:
        return Cast()
    return Cast(
        spec.group or 0,
        LAYOUTS.index(spec.layout),
        spec.power_of_two,
        spec.min_amax,
        spec.keep_unquantized,
        DATA_DTYPES[spec.format],
        spec.scale,
    )


class QuantizeKernel(Kernel[tuple[Tensor, Cast]]):
    name = "quantize"
    parameters = f"Tensor x, {CAST_PARAMETERS}"
    outputs = ("data", "scale")
    writable = 2

    def unpack(self, values: Sequence[Any]) -> tuple[Tensor, Cast]:
        return values[0], Cast(*values[1:])

    def roles(self, arguments: tuple[Tensor, Cast]) -> tuple[Role, ...]:
        return (Role.ROWS,)

    def results(self, arguments: tuple[Tensor, Cast]) -> tuple[Result | None, ...]:
        x, cast = arguments
        return cast.results(x.shape, x.dtype)[1:]

    def launch(self, arguments: tuple[Tensor, Cast], outputs: Tensors) -> None:
        x, cast = arguments
        with cast.target(*outputs) as fp8:
            _C.quantize(x, fp8)


class DequantizeArguments(NamedTuple):
    data: Tensor
    scale: Tensor
    group: int
    layout: int
    fixed: bool
    dtype: torch.dtype


class DequantizeKernel(Kernel[DequantizeArguments]):
    name = "dequantize"
    parameters = "Tensor data, Tensor scale, int group, int layout, bool fixed, ScalarType dtype"
    outputs = ("y",)

    def unpack(self, values: Sequence[Any]) -> DequantizeArguments:
        return DequantizeArguments(*values)

    def roles(self, arguments: DequantizeArguments) -> tuple[Role, ...]:
        return Role.ROWS, Role.SHARED if arguments.fixed else _SCALE_ROLES[arguments.layout]

    def results(self, arguments: DequantizeArguments) -> tuple[Result | None, ...]:
        return (Result(Role.ROWS, arguments.data.shape, arguments.dtype, differentiable=False),)

    def launch(self, arguments: DequantizeArguments, outputs: Tensors) -> None:
        data, scale, group, layout, fixed, _ = arguments
        cast = Cast(group, layout, power_of_two=not fixed, fixed_scale=scale if fixed else None)
        # Moving or cloning scales keeps their values, but not always their strides.
        if not fixed and not cast.scale_layout(data.shape).holds(scale):
            scale = cast.scale_layout(data.shape).empty(data).copy_(scale)
        _C.dequantize(cast.describe(data, scale), outputs[0])


QUANTIZE = QuantizeKernel()
DEQUANTIZE = DequantizeKernel()
