"""The records of the norms' kernels. docs/numerics.md gives each step and its rounding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm._dispatch.gradients import Gradients
from fusenorm._dispatch.numbers import value_of
from fusenorm._dispatch.operators import kernel
from fusenorm._dispatch.record import (
    Added,
    Call,
    Constant,
    Local,
    Named,
    Result,
    Role,
    Route,
    Rows,
    Statistics,
    Wanted,
    optional,
)
from fusenorm._ops.norm import formulas as steps
from fusenorm._ops.norm.formulas import LAYER
from fusenorm._ops.shared.sink import Sink
from fusenorm._torch import internals


@kernel
class Norm(Sink):
    name = "norm"
    outputs = ("y", "data", "scale", "new_residual", "statistics")
    writable = outputs[:4]
    for_backward = outputs[4:]

    x: Rows
    x2: Rows | None = None
    residual: Rows | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    kind: int
    eps: float
    x_scale: float | None = None
    weight_offset: float = 0.0
    out_scale: float = 1.0
    round_before_weight: bool = False
    round_sum: bool = True
    out_dtype: torch.dtype = None  # type: ignore[assignment]
    numbers: Added[Constant[Tensor | None]] = None
    shift: Added[Rows | None] = None

    adds: Local[bool] = False
    variance_size: Local[int | None] = None
    residual_out: Local[Tensor | None] = None

    def check(self) -> None:
        x, residual = self.x, self.residual
        checks.tensor("x", x)
        checks.like("x2", self.x2, x, x.dtype)
        if self.adds and residual is None:
            raise checks.wrong_type("residual", "a tensor", None)
        if residual is not None:
            checks.like("residual", residual, x, x.dtype, torch.float32)
            checks.like("residual_out", self.residual_out, x, residual.dtype)
        checks.per_column("weight", self.weight, x)
        checks.per_column("bias", self.bias, x)
        self._check_options()
        rows = {"x": x, "x2": self.x2, "residual": residual}
        columns = {"weight": self.weight, "bias": self.bias, **self.check_modulation()}
        written = self.check_sink(x.shape, self.out_dtype, {**rows, **columns})
        checks.writes({**written, "residual_out": self.residual_out}, rows, columns)

    def check_modulation(self) -> dict[str, Tensor | None]:
        """Returns its tensors by their arguments' names."""
        checks.like("shift", self.shift, self.x, *checks.FLOAT_DTYPES)
        return {}

    def modulation(self) -> tuple[Tensor | None, Tensor | None]:
        """The scale and the gate, which a subclass has."""
        return None, None

    def _check_options(self) -> None:
        checks.number("eps", self.eps, at_least=0)
        checks.number("weight_offset", self.weight_offset)
        checks.number("out_scale", self.out_scale)
        checks.flag("round_before_weight", self.round_before_weight)
        checks.flag("round_sum", self.round_sum)
        self.out_dtype = self.x.dtype if self.out_dtype is None else self.out_dtype
        checks.float_dtype("out_dtype", self.out_dtype)
        if self.x_scale is not None:
            checks.number("x_scale", self.x_scale)
            if self.x2 is not None:
                raise checks.wrong_value("x_scale", "None, since x2 is given", self.x_scale)
        if self.variance_size is not None:
            checks.size("variance_size", self.variance_size, at_most=self.x.shape[-1])

    def beyond_kernels(self) -> str | None:
        return None if self.variance_size is None else "it does not take variance_size"

    def results(self) -> dict[str, Result]:
        shape = self.x.shape
        results = self.sink_results(shape, self.out_dtype)
        if self.residual is not None:
            results["new_residual"] = Result(Role.ROWS, shape, self.residual.dtype)
        saved = (*shape[:-1], 2 if self.kind == LAYER else 1)
        return {**results, "statistics": Result(Role.ROWS, saved, torch.float32, False)}

    def formula(self) -> Named:
        scale, gate = self.modulation()
        v, total = steps.combine(self.x, self.x2, self.residual, self.x_scale, self.round_sum, gate)
        y = self._normalised(v)
        y = y if scale is None else y * (1 + scale.float())
        y = y if self.shift is None else y + self.shift.float()
        y = y if self.out_scale == 1 else y * self.out_scale
        outputs = self.sink_formula(y.to(self.out_dtype))
        return outputs if total is None else {**outputs, "new_residual": total}

    def _normalised(self, v: Tensor) -> Tensor:
        early = self.x.dtype if self.round_before_weight else torch.float32
        n = None
        if internals.is_exporting_onnx() and self.variance_size is None:
            whole = early == torch.float32 and not self.weight_offset
            affine = (self.weight, self.bias) if whole else (None, None)
            n = steps.as_onnx_node(v, self.kind, self.eps, *affine)
            if whole and n is not None:
                return n
        if n is None:
            n, _ = steps.normalise(v, self.kind, self.eps, self.variance_size)
        return steps.affine(n, self.weight, self.bias, self.weight_offset, early)

    def execute(self, route: Route) -> object:
        given = self.given()
        if self.residual_out is not None:
            given["new_residual"] = self.residual_out
        outputs = route.launch(self, given)
        y = self.deliver(route, outputs)
        return (y, outputs["new_residual"]) if self.adds else y

    def kept(self) -> Sequence[str]:
        # Where the new residual is the very row that was normalised, it alone need be kept.
        if self.residual is not None and (self.round_sum or self.residual.dtype == torch.float32):
            return "new_residual", "weight", "statistics"
        return "x", "x2", "residual", "weight", "statistics"

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        dtotal = incoming.get("new_residual")
        if "y" not in incoming:
            dx = dtotal = incoming["new_residual"]
            if self.x_scale is not None:
                dx = dx * value_of(self.x_scale, self.numbers)
            return {"x": dx, "x2": dx, "residual": dtotal}
        dtypes, sources = self.gradients_for(wanted)
        call = NormGradients.like(
            self, dy=incoming["y"], dnew_residual=dtotal, statistics=kept["statistics"], **dtypes
        )
        if "new_residual" in kept:
            call.x = kept["new_residual"]
            if self.x_scale is not None:
                call.x_scale, call.dx_scale = None, self.x_scale
        # The one function that gives this record a `shift` has no `out_scale`.
        found = {"dshift": incoming["y"], **(route.launch(call, {}) if call.results() else {})}
        return {name: found[source] for name, source in sources.items()}

    def gradients_for(self, wanted: Wanted) -> tuple[Wanted, dict[str, str]]:
        """The backward kernel's fields for their dtypes, and which output holds each."""
        term = wanted.get("x") or wanted.get("x2")
        # Usually x and the residual have the same gradient, which is then written once.
        unscaled = self.x_scale is None and self.modulation()[1] is None
        shared = ("x2", "residual") if unscaled and term == wanted.get("residual") else ("x2",)
        sources = {name: "dx" if name in shared else f"d{name}" for name in wanted}
        plain = [name for name in ("x", "x2", "residual", "weight", "bias") if name in wanted]
        return {f"{sources[name]}_dtype": wanted[name] for name in plain}, sources


@kernel
class NormGradients(Gradients):
    name = "norm_backward"
    outputs = ("dx", "dresidual", "dweight", "dbias")

    dy: Rows
    dnew_residual: Rows | None = None
    x: Rows
    x2: Rows | None = None
    residual: Rows | None = None
    weight: Tensor | None = None
    statistics: Statistics
    kind: int
    eps: float
    x_scale: float | None = None
    weight_offset: float = 0.0
    out_scale: float = 1.0
    round_sum: bool = True
    dx_scale: float = 1.0
    dx_dtype: torch.dtype | None = None
    dresidual_dtype: torch.dtype | None = None
    dweight_dtype: torch.dtype | None = None
    dbias_dtype: torch.dtype | None = None
    numbers: Added[Constant[Tensor | None]] = None

    def results(self) -> dict[str, Result]:
        shape = self.dy.shape
        return {
            **optional(Role.ROWS, shape, dx=self.dx_dtype, dresidual=self.dresidual_dtype),
            **optional(Role.SUM, shape[-1:], dweight=self.dweight_dtype, dbias=self.dbias_dtype),
        }

    def formula(self) -> Named:
        v, _ = steps.combine(self.x, self.x2, self.residual, self.x_scale, self.round_sum)
        n, r = steps.normalise(v, self.kind, self.eps)
        d = self.dy.float() * self.out_scale
        dv = steps.through_norm(d, n, r, self.weight, self.weight_offset, self.kind)
        dv = dv if self.dnew_residual is None else dv + self.dnew_residual
        dx = dv * self.dx_scale * (1.0 if self.x_scale is None else self.x_scale)
        dweight, dbias = (d * n).sum_to_size(d.shape[-1]), d.sum_to_size(d.shape[-1])
        return {"dx": dx, "dresidual": dv, "dweight": dweight, "dbias": dbias}


@kernel
class Add(Call):
    name = "add"
    outputs = ("new_residual",)

    x: Rows
    residual: Rows

    def check(self) -> None:
        checks.tensor("x", self.x)
        checks.like("residual", self.residual, self.x, self.x.dtype)

    def results(self) -> dict[str, Result]:
        return {"new_residual": Result(Role.ROWS, self.x.shape, self.residual.dtype)}

    def formula(self) -> Named:
        return {"new_residual": self.x + self.residual}

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        return dict.fromkeys(wanted, incoming["new_residual"])
