"""`Fp8`, which describes a cast, and `Quantized`, its result."""

from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fusenorm._base import checks, internals

Format = Literal["e4m3", "e5m2"]
Layout = Literal["row", "column", "column_aligned", "packed_ue8m0", "mx"]

DATA_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
LAYOUTS = ("row", "column", "column_aligned", "packed_ue8m0", "mx")  # in ScaleLayout's order


@dataclass(frozen=True)
class Fp8:
    """How to quantise. docs/fp8.md has the arithmetic and the layouts.

    Attributes:
        group: Columns that share a scale: 32, 64, 128, or None for one scale a row.
        format: "e4m3" or "e5m2".
        power_of_two: Round each scale up to a power of two.
        layout: How the scales lie in memory, which depends on the GEMM that will read them.
        scale: A one-element float32 tensor: a fixed scale for the whole tensor.
        min_amax: The floor under a group's largest value. Gradients need a low one, such as 1e-30.
        keep_unquantized: Also return the plain result, through which gradients flow.
    """

    group: int | None = 128
    _: KW_ONLY
    format: Format = "e4m3"
    power_of_two: bool = False
    layout: Layout = "row"
    scale: Tensor | None = field(default=None, hash=False)
    min_amax: float = 1e-4
    keep_unquantized: bool = False

    def __post_init__(self) -> None:
        checks.one_of("group", self.group, int, (32, 64, 128, None))
        checks.one_of("format", self.format, str, tuple(DATA_DTYPES))
        checks.one_of("layout", self.layout, str, LAYOUTS)
        checks.flag("power_of_two", self.power_of_two)
        checks.flag("keep_unquantized", self.keep_unquantized)
        checks.number("min_amax", self.min_amax, at_least=1e-30)
        if self.layout in ("packed_ue8m0", "mx") and not self.power_of_two:
            reason = f"True, since layout {self.layout!r} stores only exponents"
            raise checks.wrong_value("power_of_two", reason, False)
        if self.layout == "mx" and self.group != 32:
            raise checks.wrong_value("group", "32, the block size of layout 'mx'", self.group)
        if self.scale is None:
            return
        check_fixed_scale("scale", self.scale)
        for name, default in (("group", 128), ("layout", "row"), ("power_of_two", False)):
            if getattr(self, name) != default:
                reason = f"the default {default!r}, since a fixed scale covers the whole tensor"
                raise checks.wrong_value(name, reason, repr(getattr(self, name)))


@dataclass(frozen=True, eq=False)
class Quantized:
    """FP8 data with its scales.

    Attributes:
        data: The FP8 values, in the shape of the result.
        scale: The scales, as `spec.layout` lays them out.
        spec: The `Fp8` that made it.
        unquantized: The plain result if `spec.keep_unquantized`. Gradients flow through it only.
    """

    data: Tensor
    scale: Tensor
    spec: Fp8
    unquantized: Tensor | None = None
    # `unquantized` is the very tensor that `quantize` was given, which no `out=` may overwrite.
    _borrowed: bool = field(default=False, repr=False, kw_only=True)


def check_fixed_scale(name: str, scale: object, device: torch.device | None = None) -> None:
    shape = (1,) * scale.dim() if isinstance(scale, Tensor) else None
    checks.tensor(name, scale, dtypes=(torch.float32,), shape=shape, device=device)


_SETTINGS = ("group", "format", "power_of_two", "layout", "min_amax", "keep_unquantized")


def settings(spec: Fp8) -> tuple[Any, ...]:
    """A spec without its tensor: the other fields, then whether its scale is fixed."""
    return (*(getattr(spec, name) for name in _SETTINGS), spec.scale is not None)


def _flatten(quantized: Quantized) -> tuple[list[Any], tuple[Any, ...]]:
    kept = [] if quantized.unquantized is None else [quantized.unquantized]
    return [quantized.data, quantized.scale, *kept], settings(quantized.spec)


def _flatten_with_keys(quantized: Quantized) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    leaves, context = _flatten(quantized)
    keys = map(pytree.GetAttrKey, ("data", "scale", "unquantized"))
    return list(zip(keys, leaves, strict=False)), context


def _unflatten(leaves: Any, context: tuple[Any, ...]) -> Quantized:
    data, scale, *kept = leaves
    spec = Fp8(**dict(zip(_SETTINGS, context[:-1], strict=True)))
    if context[-1]:
        object.__setattr__(spec, "scale", scale)  # unchecked: a pytree's leaves may be anything
    return Quantized(data, scale, spec, *kept)


pytree.register_pytree_node(
    Quantized,
    _flatten,
    _unflatten,
    serialized_type_name="fusenorm.Quantized",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=_flatten_with_keys,
)

# Saved files name these classes, so they name the public place, which will not move.
Fp8.__module__ = Quantized.__module__ = "fusenorm"
torch.serialization.add_safe_globals([Fp8, Quantized])
internals.RECORDS.update(
    {kind: tuple(part.name for part in fields(kind)) for kind in (Fp8, Quantized)}
)
