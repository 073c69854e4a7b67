"""To FP8, INT8 or FP4, and back. Nothing here has a backward pass."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fusenorm._base import checks, formats
from fusenorm._base.formats import FP8, LAYOUTS, Cast, Fp8, Quantized
from fusenorm._base.scales import ScaleLayout, scale_layout
from fusenorm._dispatch.op import operation
from fusenorm._dispatch.operators import kernel
from fusenorm._dispatch.record import Added, Call, Constant, Local, Named, Result, Role, Route, Rows
from fusenorm._ops.shared import fp8_formulas, other_formats
from fusenorm._ops.shared.sink import SCALE_ROLES, Sink, check_cast, check_quantized

TILE = 128


@kernel
class Quantize(Sink):
    name = "quantize"
    outputs = writable = ("data", "scale")

    x: Rows

    def check(self) -> None:
        x = self.x
        checks.tensor("x", x)
        check_cast("quant", self.quant)
        checks.writes(self.check_sink(x.shape, x.dtype, {"x": x}), {"x": x}, {})

    def results(self) -> dict[str, Result]:
        return {n: r for n, r in self.sink_results(self.x.shape, self.x.dtype).items() if n != "y"}

    def formula(self) -> Named:
        return self.sink_formula(self.x)

    def execute(self, route: Route) -> Tensor | Quantized:
        given = self.given()
        outputs = route.launch(self, given)
        if "y" in given:
            route.then(Tensor.copy_, given["y"], self.x)
        kept = {"y": self.x} if self.keep_unquantized else {}
        return self.deliver(route, {**outputs, **kept}, borrowed=self.keep_unquantized)


@kernel
class Dequantize(Call):
    name = "dequantize"
    outputs = ("y",)

    data: Rows
    scale: Tensor
    group: int
    layout: int
    fixed: bool
    dtype: torch.dtype
    format: Added[int] = FP8
    global_scale: Added[Constant[Tensor | None]] = None

    q: Local[Quantized] = None  # type: ignore[assignment]  # an operator has none

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        q = arguments["q"]
        if not isinstance(q, Quantized):
            raise checks.wrong_type("q", "a Quantized", q)
        check_quantized("q", q)
        group, layout, fixed = (
            q.spec.group or 0,
            LAYOUTS.index(q.spec.layout),
            q.spec.scale is not None,
        )
        arguments |= {"format": formats.format_of(q.spec), "global_scale": q._global_scale}
        return cls(data=q.data, scale=q.scale, group=group, layout=layout, fixed=fixed, **arguments)

    def check(self) -> None:
        checks.float_dtype("dtype", self.dtype)
        parts = {"data": self.data, "scale": self.scale, "spec.global_scale": self.global_scale}
        checks.no_gradient("dequantize", {f"q.{n}": t for n, t in parts.items()}, "detach it")

    def beyond_kernels(self) -> str | None:
        return (
            "each expert has its own scales" if fp8_formulas.has_scales_for_each(self.q) else None
        )

    def roles(self) -> dict[str, Role]:
        return super().roles() | {"scale": Role.SHARED if self.fixed else SCALE_ROLES[self.layout]}

    def _shape(self) -> tuple[int, ...]:
        return formats.values_in(self.data.shape, self.format)

    def buffers(self) -> dict[str, ScaleLayout]:
        layout = scale_layout(self._shape(), self.group, LAYOUTS[self.layout], format=self.format)
        return {} if self.fixed else {"scale": layout}

    def results(self) -> dict[str, Result]:
        return {"y": Result(Role.ROWS, self._shape(), self.dtype, differentiable=False)}

    def formula(self) -> Named:
        home = fp8_formulas if self.format == FP8 else other_formats
        return {"y": home.dequantize(self.q, self.dtype)}


@kernel
class Tiles(Call):
    name = "quantize_tiles"
    outputs = ("data", "scale")

    x: Rows
    per_column: int
    transposed: bool
    min_amax: float

    def check(self) -> None:
        checks.tensor("x", self.x)
        if self.x.dim() != 2:
            raise checks.wrong_value("x", "2 dimensions", list(self.x.shape))
        self.per_column = int(self.per_column)

    def results(self) -> dict[str, Result]:
        rows, width = self.x.shape
        down, across = (rows + TILE - 1) // TILE, (width + TILE - 1) // TILE
        shape = (width, down * TILE) if self.transposed else (rows, width)
        scales = down, width if self.per_column else across
        return {
            "data": Result(Role.TILED, shape, torch.float8_e4m3fn, differentiable=False),
            "scale": Result(Role.TILED, scales, torch.float32, differentiable=False),
        }

    def formula(self) -> Named:
        options = bool(self.per_column), self.transposed, self.min_amax
        data, scale = fp8_formulas.quantize_tiles(self.x, *options)
        return {"data": data, "scale": scale}

    def execute(self, route: Route) -> tuple[Tensor, Tensor]:
        outputs = route.launch(self, {})
        return outputs["data"], outputs["scale"]


@operation(Quantize)
def quantize(
    x: Tensor,
    quant: Cast = Fp8(),  # noqa: B008 (it is frozen)
    *,
    out: Quantized | None = None,
    backend: str | None = None,
) -> Quantized:
    """Quantise x in groups along its last dimension.

    Args:
        x: float32, float16 or bfloat16. If it needs a gradient, `quant` must keep it unquantized.
        quant: How to quantise.
        out: Write the result here and return it.
        backend: A back end's name. It is an error if that one cannot take the call.
    """


@operation(Dequantize)
def dequantize(q: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return each value times its scale, computed in float32 and rounded to `dtype`."""


@operation(Tiles)
def quantize_tiles(
    x: Tensor, per_column: bool, transposed: bool, min_amax: float
) -> tuple[Tensor, Tensor]:
    """e4m3 of a matrix, with a scale for each 128x128 tile or for each column of one.

    Returns the data, or its transpose with the rows padded to whole tiles; and the scales, with a
    row for each row of tiles.
    """
