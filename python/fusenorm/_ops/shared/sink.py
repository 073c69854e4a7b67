"""The options `quant` and `out`, which end every forward record that has them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fusenorm._base import checks, formats
from fusenorm._base.formats import (
    CASTS,
    FP8,
    LAYOUTS,
    NVFP4,
    Cast,
    Quantized,
    check_fixed_scale,
    settings,
)
from fusenorm._base.scales import ScaleLayout, scale_layout
from fusenorm._dispatch.record import Added, Call, Constant, Local, Named, Result, Role, Route
from fusenorm._ops.shared import fp8_formulas, other_formats
from fusenorm._torch import internals

SCALE_ROLES = (Role.ROWS, Role.FLAT_ROWS, Role.FLAT_ROWS, Role.FLAT_ROWS, Role.TILED)
_Optional = dict[str, Tensor | None]


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Sink(Call):
    """A call whose result goes to the outputs `y`, or `data` and `scale`, or to all three."""

    # `quant` in the types that an operator takes. Without a dtype, nothing is quantised.
    group: int = 128
    layout: int = 0
    power_of_two: bool = False
    min_amax: float = 1.0
    keep_unquantized: bool = True
    fp8_dtype: torch.dtype | None = None
    fixed_scale: Constant[Tensor | None] = None
    format: Added[int] = FP8  # FP4's `fp8_dtype` is uint8, since saved programs cannot name its own
    global_scale: Added[Constant[Tensor | None]] = None

    quant: Local[Cast | None] = None
    out: Local[Any] = None  # a tensor, or with `quant` a `Quantized`

    def scales_for_each(self) -> bool:
        """`scale_layout`'s `each`."""
        return False

    def check_sink(
        self, shape: tuple[int, ...], dtype: torch.dtype, inputs: _Optional
    ) -> _Optional:
        """For a result of this shape and dtype. Returns the caller's tensors that it will write."""
        quant, out, device = self.quant, self.out, self.first().device
        if quant is None:
            if out is not None:
                checks.tensor("out", out, dtypes=(dtype,), shape=shape, device=device)
            return {"out": out}
        check_cast("quant", quant)
        self.format, self.global_scale = formats.format_of(quant), formats.global_scale_of(quant)
        for name, scale in (
            ("quant.scale", quant.scale),
            ("quant.global_scale", self.global_scale),
        ):
            if scale is not None:
                check_fixed_scale(name, scale, device)
                checks.no_gradient("quant", {name: scale}, "detach it")
        if self.format >= NVFP4 and shape[-1] % (quant.group or 1):
            expected = f"a result whose width is a multiple of {quant.group}, FP4's block"
            raise checks.wrong_value("quant", expected, shape[-1])
        if not quant.keep_unquantized:
            checks.no_gradient("quant", inputs, "detach it, or set keep_unquantized=True")
        self.group, self.layout = quant.group or 0, LAYOUTS.index(quant.layout)
        self.power_of_two, self.min_amax = quant.power_of_two, quant.min_amax
        self.keep_unquantized, self.fixed_scale = quant.keep_unquantized, quant.scale
        self.fp8_dtype = torch.uint8 if self.format >= NVFP4 else formats.data_dtype(quant)
        if out is None:
            return {}

        if not isinstance(out, Quantized):
            raise checks.wrong_type("out", "a Quantized, since quant is given", out)
        check_cast("out.spec", out.spec)
        if settings(out.spec) != settings(quant):
            raise checks.wrong_value("out.spec", quant, out.spec)
        checks.tensor(
            "out.data", out.data, dtypes=(formats.data_dtype(quant),), shape=self._packed(shape)
        )
        check_quantized("out", out, device, self.scales_for_each())
        if quant.scale is None:
            _check_scale_memory(out, self.scales_for_each())
        if quant.keep_unquantized and not out._borrowed:
            checks.tensor(
                "out.unquantized", out.unquantized, dtypes=(dtype,), shape=shape, device=device
            )
        return {f"out.{'unquantized' if n == 'y' else n}": t for n, t in self.given().items()}

    def _packed(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] // 2) if self.format >= NVFP4 else shape

    def sink_results(self, shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Result]:
        results = {"y": Result(Role.ROWS, shape, dtype)} if self.keep_unquantized else {}
        if self.fp8_dtype is not None:
            narrow = torch.float4_e2m1fn_x2 if self.format >= NVFP4 else self.fp8_dtype
            results["data"] = Result(Role.ROWS, self._packed(shape), narrow, differentiable=False)
            if self.fixed_scale is None:
                layout = scale_layout(
                    shape, self.group, LAYOUTS[self.layout], self.scales_for_each(), self.format
                )
                role = SCALE_ROLES[self.layout]
                results["scale"] = Result(role, layout.shape, layout.dtype, False, layout)
        return results

    def sink_formula(self, y: Tensor) -> Named:
        """For the plain result, in its own dtype."""
        if self.quant is None:
            return {"y": y}
        if isinstance(self.quant, formats.Fp8):
            data, scale = fp8_formulas.quantize(y, self.quant, self.scales_for_each())
        else:
            data, scale = other_formats.quantize(y, self.quant)
        return {"y": y, "data": data, "scale": scale}

    def given(self) -> Named:
        """The caller's tensors for the outputs."""
        out = self.out
        if self.quant is None or out is None:
            return {} if out is None else {"y": out}
        given = {"data": out.data}
        if self.fixed_scale is None:
            given["scale"] = out.scale
        if self.keep_unquantized and not out._borrowed:
            given["y"] = out.unquantized
        return given

    def execute(self, route: Route) -> object:
        return self.deliver(route, route.launch(self, self.given()))

    def deliver(self, route: Route, outputs: Named, borrowed: bool = False) -> Tensor | Quantized:
        quant = self.quant
        out: Quantized | None = self.out
        if quant is None:
            return outputs["y"]
        if out is None:
            scale = outputs["scale"] if quant.scale is None else quant.scale
            return Quantized(outputs["data"], scale, quant, outputs.get("y"), _borrowed=borrowed)
        # An earlier result may hold tensors that are the caller's. It lets go of those.
        if quant.scale is not None and out.scale is not quant.scale:
            if out.scale is out.spec.scale:
                route.then(_rebind, out, "scale", quant.scale)
                route.then(_rebind, out, "spec", quant)
            else:
                route.then(_copy_scale, out.scale, quant.scale)
        if formats.global_scale_of(out.spec) is not self.global_scale:
            route.then(_rebind, out, "spec", quant)
        if quant.keep_unquantized and out._borrowed:
            route.then(_rebind, out, "unquantized", outputs["y"])
            route.then(_rebind, out, "_borrowed", borrowed)
        return out


def _rebind(out: Quantized, name: str, value: object) -> None:
    object.__setattr__(out, name, value)


def _copy_scale(target: Tensor, scale: Tensor) -> None:
    target.copy_(scale.reshape(target.shape))


def check_cast(name: str, spec: object) -> None:
    if not isinstance(spec, CASTS):
        raise checks.wrong_type(name, "an Fp8, Int8, NvFp4 or MxFp4", spec)


def _layout_of(quantized: Quantized, each: bool) -> ScaleLayout:
    spec, format = quantized.spec, formats.format_of(quantized.spec)
    shape = formats.values_in(quantized.data.shape, format)
    return scale_layout(shape, spec.group, spec.layout, each, format)


def check_quantized(
    name: str, quantized: Quantized, device: torch.device | None = None, each: bool | None = None
) -> None:
    """That its parts fit its spec and each other."""
    data, spec = quantized.data, quantized.spec
    check_cast(f"{name}.spec", spec)
    checks.tensor(f"{name}.data", data, dtypes=(formats.data_dtype(spec),), device=device)
    if (overall := formats.global_scale_of(spec)) is not None:
        check_fixed_scale(f"{name}.spec.global_scale", overall, data.device)
    if spec.scale is not None:
        check_fixed_scale(f"{name}.scale", quantized.scale, data.device)
        return
    each = fp8_formulas.has_scales_for_each(quantized) if each is None else each
    shape, dtype, _ = _layout_of(quantized, each)
    checks.tensor(
        f"{name}.scale", quantized.scale, dtypes=(dtype,), shape=shape, device=data.device
    )


def _check_scale_memory(out: Quantized, each: bool) -> None:
    layout = _layout_of(out, each)
    if not internals.is_plain(out.scale) or layout.holds(out.scale):
        return
    strides = "dense strides" if layout.pitch is None else f"strides {layout.strides()}"
    expected = f"{strides} and room for the padding of layout {out.spec.layout!r}"
    raise checks.wrong_value("out.scale", expected, f"strides {out.scale.stride()}")
