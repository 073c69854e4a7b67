"""The casts of FP8 products with row scales: a matrix by its rows, by its columns, or by both.

The data is e4m3, and the rows are padded with zeros to a multiple of 16, as the products need.

A column's scale is a power of two, so that a part of the rows can tell its own in one byte. A row's
is not. With such a scale, a sixteenth of a pretrained model's bfloat16 weights would lie exactly
between two FP8 numbers, and the first small update would move each of them by a whole FP8 step.
"""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusenorm._base import checks
from fusenorm._base.formats import Fp8
from fusenorm._dispatch.op import operation
from fusenorm._dispatch.operators import kernel
from fusenorm._dispatch.record import Call, Named, Result, Role, Route
from fusenorm._ops.activation.kernels import SILU, Activation, ActivationGradientsAndResult
from fusenorm._ops.products.fp8 import MULTIPLE
from fusenorm._ops.shared import fp8_formulas

BY_ROWS = Fp8(None, min_amax=1e-30)  # also for a kernel that makes the rows, and casts them itself
_BY_COLUMNS = Fp8(None, power_of_two=True, min_amax=BY_ROWS.min_amax)
_Whole = Annotated[Tensor, Role.WHOLE, "constant"]


def _check_matrix(x: Tensor) -> None:
    checks.tensor("x", x)
    if x.dim() != 2 or not x.numel() or x.shape[1] % MULTIPLE:
        expected = f"a matrix that is not empty, with a width that is a multiple of {MULTIPLE}"
        raise checks.wrong_value("x", expected, list(x.shape))


def _check_scales(name: str, scales: Tensor | None, count: int, x: Tensor) -> None:
    checks.tensor(name, scales, dtypes=(torch.float32,), shape=(count, 1), device=x.device)


def _padded_rows(x: Tensor) -> int:
    return (x.shape[0] + MULTIPLE - 1) // MULTIPLE * MULTIPLE


def _padded(x: Tensor) -> Tensor:
    return pad(x.detach(), (0, 0, 0, -x.shape[0] % MULTIPLE))


def _result(rows: int, width: int, dtype: torch.dtype = torch.float32) -> Result:
    return Result(Role.WHOLE, (rows, width), dtype, differentiable=False)


def _column_scale(x: Tensor) -> Tensor:
    return fp8_formulas.quantize(x.detach().t(), _BY_COLUMNS)[1]


def _transposed(x: Tensor, scale: Tensor) -> Tensor:
    scaled = _padded(x).t().float() * scale.reciprocal()
    return fp8_formulas.encoded(scaled, ~scaled.isnan(), torch.float8_e4m3fn)


class _Cast(Call):
    def execute(self, route: Route) -> tuple[Tensor | None, ...]:
        return tuple(map(route.launch(self, {}).get, self.outputs))


@kernel
class Fp8Rows(_Cast):
    name = "fp8_rows"
    outputs = ("data", "scale", "column_scale")

    x: _Whole
    up: _Whole | None = None
    kind: int = SILU
    rounding: torch.dtype
    rows: bool
    columns: bool

    def check(self) -> None:
        _check_matrix(self.x)
        checks.like("up", self.up, self.x, self.x.dtype)
        self.rounding = self.rounding or self.x.dtype
        checks.float_dtype("rounding", self.rounding)
        checks.flag("rows", self.rows)
        checks.flag("columns", self.columns)

    def results(self) -> dict[str, Result]:
        rows, width = _padded_rows(self.x), self.x.shape[1]
        found = {"column_scale": _result(width, 1)} if self.columns else {}
        if self.rows:
            found |= {"data": _result(rows, width, torch.float8_e4m3fn), "scale": _result(rows, 1)}
        return found

    def formula(self) -> Named:
        gated = Activation(x=self.x, up=self.up, kind=self.kind)
        x, found = (
            _padded(self.x.to(self.rounding) if self.up is None else gated.formula()["y"]),
            {},
        )
        if self.rows:
            found["data"], found["scale"] = fp8_formulas.quantize(x, BY_ROWS)
        if self.columns:
            found["column_scale"] = _column_scale(x)
        return found


@kernel
class Fp8Columns(Call):
    name = "fp8_columns"
    outputs = ("data",)

    x: _Whole
    scale: Annotated[_Whole, "contiguous"]

    def check(self) -> None:
        _check_matrix(self.x)
        _check_scales("scale", self.scale, self.x.shape[1], self.x)

    def results(self) -> dict[str, Result]:
        return {"data": _result(self.x.shape[1], _padded_rows(self.x), torch.float8_e4m3fn)}

    def formula(self) -> Named:
        return {"data": _transposed(self.x, self.scale)}


@kernel
class Fp8RowsAndColumns(_Cast):
    name = "fp8_rows_and_columns"
    outputs = ("data", "scale", "transposed", "column_scale")

    x: _Whole
    largest: Annotated[_Whole, "contiguous"] | None = None
    known_scale: Annotated[_Whole, "contiguous"] | None = None

    def check(self) -> None:
        x = self.x
        _check_matrix(x)
        if self.largest is not None or self.known_scale is not None:
            _check_scales("largest", self.largest, _padded_rows(x), x)
            _check_scales("known_scale", self.known_scale, x.shape[1], x)

    def results(self) -> dict[str, Result]:
        rows, width = _padded_rows(self.x), self.x.shape[1]
        found = {"column_scale": _result(width, 1)} if self.largest is None else {}
        return found | {
            "data": _result(rows, width, torch.float8_e4m3fn),
            "scale": _result(rows, 1),
            "transposed": _result(width, rows, torch.float8_e4m3fn),
        }

    def formula(self) -> Named:
        x, known = self.x, self.known_scale
        found = Fp8Rows(x=x, rounding=x.dtype, rows=True, columns=known is None).formula()
        return found | {
            "transposed": _transposed(x, found["column_scale"] if known is None else known)
        }


@kernel
class GatedBackwardAndFp8Columns(_Cast):
    name = "gated_backward_and_fp8_columns"
    outputs = ("dx", "dup", "transposed", "largest", "column_scale")

    x: _Whole
    up: _Whole
    dy: _Whole
    kind: int
    scale: Annotated[_Whole, "contiguous"]

    def check(self) -> None:
        x = self.x
        _check_matrix(x)
        for name, tensor in ("up", self.up), ("dy", self.dy):
            checks.tensor(name, tensor, dtypes=(x.dtype,), shape=x.shape, device=x.device)
        _check_scales("scale", self.scale, x.shape[1], x)

    def results(self) -> dict[str, Result]:
        rows, width = _padded_rows(self.x), self.x.shape[1]
        gradient = _result(self.x.shape[0], width, self.x.dtype)
        largest, scale = (
            Result(Role.WHOLE, (2, n, 1), torch.float32, False) for n in (rows, width)
        )
        found = gradient, gradient, _result(width, rows, torch.float8_e4m3fn), largest, scale
        return dict(zip(self.outputs, found, strict=True))

    def formula(self) -> Named:
        plain = ActivationGradientsAndResult.like(self, gated=True, want_dx=True, want_dup=True)
        found = {name: t.detach().to(self.x.dtype) for name, t in plain.formula().items()}
        gradients = found["dx"], found["dup"]
        found["largest"] = torch.stack([_padded(t).abs().amax(1, keepdim=True) for t in gradients])
        found["column_scale"] = torch.stack([_column_scale(t) for t in gradients])
        found["transposed"] = _transposed(found.pop("y"), self.scale)
        return found


@operation(Fp8Rows)
def fp8_rows(
    x: Tensor,
    rows: bool,
    columns: bool,
    up: Tensor | None = None,
    kind: int = SILU,
    rounding: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One read of x gives it in FP8 with a scale for each row, and the scales of its columns.

    Args:
        x: `[rows, width]` in any float dtype. The width is a multiple of 16. Each row is dense, and
            starts at a multiple of 16 bytes.
        rows: Whether to return the data and the rows' scales.
        columns: Whether to return the columns' scales.
        up: Like x. With it, what is cast is the gated activation `act(x) * up` in x's dtype.
        kind: That activation.
        rounding: A float32 x without `up` may be rounded to this dtype first.

    Returns:
        The data, `[padded rows, width]`; its scales, `[padded rows, 1]`; and the columns' scales,
        `[width, 1]`. Those that were not asked for are None.
    """


@operation(Fp8Columns)
def fp8_columns(x: Tensor, scale: Tensor) -> Tensor:
    """`x.T` in FP8, as `[width, padded rows]`, with the columns' scales that `fp8_rows` gave."""


@operation(Fp8RowsAndColumns)
def fp8_rows_and_columns(
    x: Tensor, largest: Tensor | None = None, known_scale: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Both of those casts. With the last two arguments, x is read once instead of twice.

    Args:
        x: As for `fp8_rows`.
        largest: The largest magnitude in each of x's rows, `[padded rows, 1]`.
        known_scale: The scales of x's columns.

    Returns:
        The data and its scales; then the transposed data, and its scales unless they were given.
    """


@operation(GatedBackwardAndFp8Columns)
def gated_backward_and_fp8_columns(
    x: Tensor, up: Tensor, dy: Tensor, kind: int, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The backward pass of `y = act(x) * up`, for matrices that `fp8_rows` would take.

    Returns:
        The gradients of x and of up; `fp8_columns(y, scale)`; and the two gradients' `largest` and
        `known_scale` for `fp8_rows_and_columns`, each stacked.
    """
