"""`Fp8` and its kin, which describe a cast, and `Quantized`, its result."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm._torch import internals

Format = Literal["e4m3", "e5m2"]
Layout = Literal["row", "column", "column_aligned", "packed_ue8m0", "mx"]

DATA_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
LAYOUTS = ("row", "column", "column_aligned", "packed_ue8m0", "mx")  # in ScaleLayout's order
FP8, INT8, NVFP4, MXFP4 = range(4)  # fusenorm::Format, where MXFP4 has one number for each rule
RULES = ("ceil", "floor", "even")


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


class _NotFp8:
    """What `Fp8` can set, and the other formats cannot."""

    scale: ClassVar[None] = None
    power_of_two: ClassVar[bool] = False
    min_amax: ClassVar[float] = 1.0


@dataclass(frozen=True)
class Int8(_NotFp8):
    """Symmetric INT8. docs/formats.md has the arithmetic of this and the next two.

    Attributes:
        group: Columns that share a scale: 32, 64, 128, or None for one scale a row.
    """

    group: int | None = None
    _: KW_ONLY
    keep_unquantized: bool = False

    layout: ClassVar[str] = "row"

    def __post_init__(self) -> None:
        checks.one_of("group", self.group, int, (32, 64, 128, None))
        checks.flag("keep_unquantized", self.keep_unquantized)


@dataclass(frozen=True)
class NvFp4(_NotFp8):
    """FP4 with an e4m3 scale for each 16 columns.

    Attributes:
        global_scale: A one-element float32 tensor, usually `2688 / amax`.
        layout: "row", or the swizzled "mx".
    """

    global_scale: Tensor = field(hash=False)
    _: KW_ONLY
    layout: Literal["row", "mx"] = "row"
    keep_unquantized: bool = False

    group: ClassVar[int] = 16

    def __post_init__(self) -> None:
        check_fixed_scale("global_scale", self.global_scale)
        checks.one_of("layout", self.layout, str, ("row", "mx"))
        checks.flag("keep_unquantized", self.keep_unquantized)


@dataclass(frozen=True, kw_only=True)
class MxFp4(_NotFp8):
    """FP4 with a power of two for each 32 columns.

    Attributes:
        rule: How that is chosen: "ceil", "floor" (the OCP's) or "even" (vLLM's).
        layout: "row", or the swizzled "mx".
    """

    rule: Literal["ceil", "floor", "even"] = "ceil"
    layout: Literal["row", "mx"] = "row"
    keep_unquantized: bool = False

    group: ClassVar[int] = 32

    def __post_init__(self) -> None:
        checks.one_of("rule", self.rule, str, RULES)
        checks.one_of("layout", self.layout, str, ("row", "mx"))
        checks.flag("keep_unquantized", self.keep_unquantized)


Cast = Fp8 | Int8 | NvFp4 | MxFp4
CASTS = (Fp8, Int8, NvFp4, MxFp4)


def format_of(spec: Cast) -> int:
    if isinstance(spec, MxFp4):
        return MXFP4 + RULES.index(spec.rule)
    return NVFP4 if isinstance(spec, NvFp4) else INT8 if isinstance(spec, Int8) else FP8


def global_scale_of(spec: Cast) -> Tensor | None:
    return spec.global_scale if isinstance(spec, NvFp4) else None


def data_dtype(spec: Cast) -> torch.dtype:
    if isinstance(spec, Fp8):
        return DATA_DTYPES[spec.format]
    return torch.int8 if isinstance(spec, Int8) else torch.float4_e2m1fn_x2


def values_in(data: tuple[int, ...], format: int) -> tuple[int, ...]:
    """The shape of what data of this shape holds."""
    return (*data[:-1], 2 * data[-1]) if format >= NVFP4 else data


@dataclass(frozen=True, eq=False)
class Quantized:
    """Quantised data with its scales.

    Attributes:
        data: The values, in the shape of the result; FP4 has two in each element.
        scale: The scales, as `spec.layout` lays them out.
        spec: What made it, such as an `Fp8`.
        unquantized: The plain result if `spec.keep_unquantized`. Gradients flow through it only.
    """

    data: Tensor
    scale: Tensor
    spec: Cast
    unquantized: Tensor | None = None
    # `unquantized` is the very tensor that `quantize` was given, which no `out=` may overwrite.
    _borrowed: bool = field(default=False, repr=False, kw_only=True)

    @property
    def _global_scale(self) -> Tensor | None:
        return global_scale_of(self.spec)


def check_fixed_scale(name: str, scale: object, device: torch.device | None = None) -> None:
    shape = (1,) * scale.dim() if isinstance(scale, Tensor) else None
    checks.tensor(name, scale, dtypes=(torch.float32,), shape=shape, device=device)


_SETTINGS = ("group", "format", "power_of_two", "layout", "min_amax", "keep_unquantized")
_OTHERS: dict[str, tuple[type[Cast], tuple[str, ...]]] = {
    "Int8": (Int8, ("group", "keep_unquantized")),
    "NvFp4": (NvFp4, ("layout", "keep_unquantized")),
    "MxFp4": (MxFp4, ("rule", "layout", "keep_unquantized")),
}


Settings = tuple[Any, ...]


class _Borrowing(Settings):
    """The pytree context of a result whose `unquantized` may be an input. It equals the plain one.

    A saved program does not record this, so all its results count as such.
    """


def settings(spec: Cast) -> Settings:
    """A spec without its tensor. FP8's ends with whether its scale is fixed; others are named."""
    for name, (kind, names) in _OTHERS.items():
        if isinstance(spec, kind):
            return name, *[getattr(spec, setting) for setting in names]
    return (*(getattr(spec, name) for name in _SETTINGS), spec.scale is not None)


def _flatten_with_keys(
    quantized: Quantized,
) -> tuple[list[tuple[object, Tensor]], Settings]:
    names = ["data", "scale", *["_global_scale"] * isinstance(quantized.spec, NvFp4)]
    names += [] if quantized.unquantized is None else ["unquantized"]
    context = settings(quantized.spec)
    return (
        [(internals.pytree.GetAttrKey(name), getattr(quantized, name)) for name in names],
        _Borrowing(context) if quantized._borrowed else context,
    )


def _flatten(quantized: Quantized) -> tuple[list[Tensor], Settings]:
    leaves, context = _flatten_with_keys(quantized)
    return [leaf for _, leaf in leaves], context


def _unflatten(leaves: Iterable[Tensor], context: Settings) -> Quantized:
    """Tensors are set unchecked: a pytree's leaves may be anything."""
    data, scale, *kept = leaves
    if context[0] not in _OTHERS:
        spec: Cast = Fp8(**dict(zip(_SETTINGS, context[:-1], strict=True)))
        if context[-1]:
            object.__setattr__(spec, "scale", scale)
    else:
        kind, names = _OTHERS[context[0]]
        spec = object.__new__(kind)
        for name, value in zip(names, context[1:], strict=True):
            object.__setattr__(spec, name, value)
        if kind is NvFp4:
            object.__setattr__(spec, "global_scale", kept.pop(0))
    return Quantized(data, scale, spec, *kept, _borrowed=isinstance(context, _Borrowing))


internals.register_pytree_node(
    Quantized,
    _flatten,
    _unflatten,
    serialized_type_name="fusenorm.Quantized",
    to_dumpable_context=list,
    from_dumpable_context=_Borrowing,
    flatten_with_keys_fn=_flatten_with_keys,
)

# Saved files name these classes, so they name the public place, which will not move.
for _kind in (*CASTS, Quantized):
    _kind.__module__ = "fusenorm"
    torch.serialization.add_safe_globals([_kind])
    internals.RECORDS[_kind] = tuple(part.name for part in fields(_kind))
