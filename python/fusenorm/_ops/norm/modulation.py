"""The norms with `scale`, `shift` or `gate`, and `gated_add`."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm._dispatch.gradients import Gradients
from fusenorm._dispatch.op import operation
from fusenorm._dispatch.operators import kernel
from fusenorm._dispatch.plans import MOST_STRIDES
from fusenorm._dispatch.record import (
    Added,
    Call,
    Constant,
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
from fusenorm._ops.norm.kernels import Norm
from fusenorm._torch import internals

Modulation = Annotated[Tensor, Role.SAMPLES]
_FIELDS = ("scale_by", "shift", "gate")  # `scale` names FP8's


def _check(name: str, value: Tensor, x: Tensor) -> None:
    checks.tensor(name, value, device=x.device)
    sizes = zip(value.shape[:-1], x.shape, strict=False)
    fits = value.dim() in (1, x.dim()) and all([checks.broadcasts(*pair) for pair in sizes])  # noqa: C419
    if not fits or value.shape[-1] != x.shape[-1]:
        expected = f"shape [{x.shape[-1]}], or {list(x.shape)} with any but the last size 1"
        raise checks.wrong_value(name, expected, list(value.shape))


def _roles(call: Call, roles: dict[str, Role]) -> dict[str, Role]:
    ranks = {name: len(getattr(call, name).shape) for name in _FIELDS if name in roles}
    return roles | {name: Role.SHARED if r == 1 else Role.SAMPLES for name, r in ranks.items()}


def _gradient_fields(call: Call, x: Tensor, wanted: Wanted) -> dict[str, object]:
    """The kernel sums over one kind of sample. Autograd does whatever summing that leaves."""
    leading = x.dim() - 1
    shapes = {name: getattr(call, name).shape[:-1] for name in _FIELDS if name in wanted}
    own = {
        name: max([axis + 1 for axis, size in enumerate(shape) if size != 1], default=0)
        for name, shape in shapes.items()
    }
    shared = max([rank for rank in own.values() if rank < leading], default=0)
    fields: dict[str, object] = {}
    for name, shape in shapes.items():
        rank = shared if own[name] < leading <= MOST_STRIDES else leading
        made = (*x.shape[:rank], *[1] * (leading - rank))
        final = made == (tuple(shape) or (1,) * leading)
        fields |= {
            f"d{name}_summed": leading - rank,
            f"d{name}_dtype": wanted[name] if final else torch.float32,
        }
    return fields


@kernel
class ModulatedNorm(Norm):
    name = "modulated_norm"

    scale_by: Added[Modulation | None] = None
    gate: Added[Modulation | None] = None

    @classmethod
    def of(cls, **arguments: Any) -> Norm:  # type: ignore[override]
        scale, gate = arguments.pop("scale"), arguments.pop("gate", None)
        if scale is None and gate is None and arguments["shift"] is None:
            return Norm(**arguments)
        return cls(scale_by=scale, gate=gate, **arguments)

    def check_modulation(self) -> dict[str, Tensor | None]:
        named = {"scale": self.scale_by, "shift": self.shift, "gate": self.gate}
        for name, value in named.items():
            if value is not None:
                _check(name, value, self.x)
        return named

    def roles(self) -> dict[str, Role]:
        return _roles(self, super().roles())

    def modulation(self) -> tuple[Tensor | None, Tensor | None]:
        return self.scale_by, self.gate

    def kept(self) -> Sequence[str]:
        terms = super().kept()
        # dgate needs x, and a shift's gradient its shape.
        terms = (*terms, *("x", "x2") * internals.needs_gradient([self.gate]))
        terms = (*terms, *["shift"] * internals.needs_gradient([self.shift]))
        return list(dict.fromkeys([*terms, "bias", "scale_by", "gate"]))

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        if "y" not in incoming:
            wanted = {n: d for n, d in wanted.items() if n in ("x", "x2", "residual", "gate")}
        total, (dtypes, sources) = kept.get("new_residual"), self.gradients_for(wanted)
        call = ModulatedGradients.like(
            self,
            dy=incoming.get("y"),
            dnew_residual=incoming.get("new_residual"),
            normalised=total,
            statistics=kept["statistics"],
            **dtypes,
            **_gradient_fields(self, kept["statistics"], wanted),
        )
        if total is not None and "x" not in kept:
            call.x, call.normalised = total, None
            if self.x_scale is not None:
                call.x_scale, call.dx_scale = None, self.x_scale
        found = route.launch(call, {}) if wanted else {}
        return {name: found[source] for name, source in sources.items()}


@kernel
class ModulatedGradients(Gradients):
    """Without dy, those of the gated add alone. Without a residual, `gate` only multiplies dx."""

    name = "modulated_norm_backward"
    outputs = ("dx", "dresidual", "dweight", "dbias", "dscale_by", "dshift", "dgate")

    x: Rows
    x2: Rows | None = None
    residual: Rows | None = None
    normalised: Rows | None = None
    dy: Rows | None = None
    dnew_residual: Rows | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale_by: Modulation | None = None
    gate: Modulation | None = None
    statistics: Statistics | None = None
    kind: int = steps.RMS
    eps: float = 0.0
    x_scale: float | None = None
    weight_offset: float = 0.0
    out_scale: float = 1.0
    round_sum: bool = True
    dx_scale: float = 1.0
    dx_dtype: torch.dtype | None = None
    dresidual_dtype: torch.dtype | None = None
    dweight_dtype: torch.dtype | None = None
    dbias_dtype: torch.dtype | None = None
    dscale_by_dtype: torch.dtype | None = None
    dshift_dtype: torch.dtype | None = None
    dgate_dtype: torch.dtype | None = None
    # How many of x's leading dimensions each is summed over, from the last one.
    dscale_by_summed: int = 0
    dshift_summed: int = 0
    dgate_summed: int = 0
    numbers: Constant[Tensor | None] = None

    def roles(self) -> dict[str, Role]:
        return _roles(self, super().roles())

    def results(self) -> dict[str, Result]:
        *leading, width = shape = self.x.shape
        results = optional(Role.ROWS, shape, dx=self.dx_dtype, dresidual=self.dresidual_dtype)
        results |= optional(Role.SUM, (width,), dweight=self.dweight_dtype, dbias=self.dbias_dtype)
        for name in self.outputs[4:]:
            summed = getattr(self, f"{name}_summed")
            sizes = (*leading[: len(leading) - summed], *[1] * summed, width)
            role = Role.SAMPLES if summed else Role.ROWS
            results |= optional(role, sizes, **{name: getattr(self, f"{name}_dtype")})
        return results

    def formula(self) -> Named:
        branch, _ = steps.combine(self.x, self.x2, None, self.x_scale, False)
        found: Named = {}
        dv = branch.new_zeros(()) if self.dnew_residual is None else self.dnew_residual.float()
        if self.dy is not None:
            terms = self.x, self.x2, self.residual, self.x_scale, self.round_sum, self.gate
            v = steps.combine(*terms)[0] if self.normalised is None else self.normalised.float()
            n, r = steps.normalise(v, self.kind, self.eps)
            d = self.dy.float() * self.out_scale
            y = steps.affine(n, self.weight, self.bias, self.weight_offset, torch.float32)
            e = d if self.scale_by is None else d * (1 + self.scale_by.float())
            found = {"dscale_by": d * y, "dshift": d.clone(), "dweight": e * n, "dbias": e}
            dv = dv + steps.through_norm(e, n, r, self.weight, self.weight_offset, self.kind)
        dx = dv if self.gate is None else dv * self.gate.float()
        found["dx"] = dx * self.dx_scale * (1.0 if self.x_scale is None else self.x_scale)
        found |= {"dresidual": dv.clone(), "dgate": dv * branch}
        return {name: found[name].sum_to_size(r.shape) for name, r in self.results().items()}


@kernel
class GatedAdd(Call):
    name = "gated_add"
    outputs = ("new_residual",)

    x: Rows
    residual: Rows
    gate: Modulation

    def check(self) -> None:
        x = self.x
        checks.tensor("x", x)
        dtypes = x.dtype, torch.float32
        checks.tensor("residual", self.residual, dtypes=dtypes, shape=x.shape, device=x.device)
        _check("gate", self.gate, x)

    def roles(self) -> dict[str, Role]:
        return _roles(self, super().roles())

    def results(self) -> dict[str, Result]:
        return {"new_residual": Result(Role.ROWS, self.x.shape, self.residual.dtype)}

    def formula(self) -> Named:
        return {"new_residual": self.x.float() * self.gate.float() + self.residual.float()}

    def kept(self) -> Sequence[str]:
        return "gate", *["x"] * internals.needs_gradient([self.gate])

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        d = incoming["new_residual"]
        fields = {"dx_dtype": wanted.get("x"), **_gradient_fields(self, d, wanted)}
        call = ModulatedGradients.of(x=kept.get("x", d), dnew_residual=d, gate=self.gate, **fields)
        found = route.launch(call, {}) if call.results() else {}
        return {name: d if name == "residual" else found[f"d{name}"] for name in wanted}


@operation(GatedAdd)
def gated_add(x: Tensor, residual: Tensor, gate: Tensor, *, backend: str | None = None) -> Tensor:
    """Return `residual + gate * x`, rounded once to the residual's dtype.

    Args:
        residual: x's shape, in x's dtype or float32.
        gate: `[width]`, or x's rank and width with other sizes that are 1 or x's. Any float dtype.
    """
