"""`qk_norm_rope` and `rope`. docs/numerics.md gives the rounding points."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm._dispatch.gradients import Gradients, by_formula
from fusenorm._dispatch.op import operation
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
    Tokens,
    Wanted,
)
from fusenorm._dispatch.routes import ByOperator
from fusenorm._ops.norm import formulas as steps
from fusenorm._ops.shared.rounding import rounded
from fusenorm._torch import internals


@kernel
class Rope(Call):
    name = "rope"
    outputs = ("q_out", "k_out", "q_statistics", "k_statistics")
    for_backward = outputs[2:]
    token_rank = 2

    q: Rows
    k: Rows
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    cos: Tokens
    sin: Tokens
    normalise: int = 1
    eps: float = 1e-6
    weight_offset: float = 0.0
    round_before_weight: bool = False
    interleaved: bool = False
    numbers: Added[Constant[Tensor | None]] = None

    out: Local[Tensor | None] = None  # q's

    def check(self) -> None:
        q, k = self.q, self.k
        checks.tensor("q", q)
        if q.dim() < 2:
            raise checks.wrong_value("q", "shape [..., heads, head_dim]", list(q.shape))
        checks.tensor("k", k, dtypes=(q.dtype,), device=q.device)
        if k.dim() != q.dim() or k.shape[:-2] != q.shape[:-2] or k.shape[-1] != q.shape[-1]:
            raise checks.wrong_value(
                "k", f"q's shape {list(q.shape)}, but for the heads", list(k.shape)
            )
        _check_weight("q_weight", self.q_weight, q)
        _check_weight("k_weight", self.k_weight, k)
        _check_table("cos", self.cos, q)
        _check_table("sin", self.sin, q)
        if self.sin.shape[-1] != self.cos.shape[-1]:
            raise checks.wrong_value(
                "sin", f"the width of cos, {self.cos.shape[-1]}", self.sin.shape[-1]
            )
        checks.number("eps", self.eps, at_least=0)
        checks.number("weight_offset", self.weight_offset)
        checks.flag("round_before_weight", self.round_before_weight)
        checks.flag("interleaved", self.interleaved)
        checks.like("out", self.out, q, q.dtype)

    def roles(self) -> dict[str, Role]:
        return {**super().roles(), **_weights_by_head(self)}

    def results(self) -> dict[str, Result]:
        results = {}
        for side, x in (("q", self.q), ("k", self.k)):
            results[f"{side}_out"] = Result(Role.ROWS, x.shape, x.dtype)
            if self.normalise:
                saved = Result(Role.ROWS, (*x.shape[:-1], 1), torch.float32, differentiable=False)
                results[f"{side}_statistics"] = saved
        return results

    def formula(self) -> Named:
        return {
            "q_out": self._side(self.q, self.q_weight),
            "k_out": self._side(self.k, self.k_weight),
        }

    def _side(self, x: Tensor, weight: Tensor | None) -> Tensor:
        n = x.float()
        if self.normalise:
            early = x.dtype if self.round_before_weight else torch.float32
            n, _ = steps.normalise(n, steps.RMS, self.eps)
            n = rounded(steps.affine(n, weight, None, self.weight_offset, early), x.dtype)
        width = self.cos.shape[-1]
        cos, sin = (table.float().unsqueeze(-2) for table in (self.cos, self.sin))
        turned = n[..., :width] * cos + _rotate(n[..., :width], self.interleaved) * sin
        return turned if width == n.shape[-1] else torch.cat([turned, n[..., width:]], -1)

    def execute(self, route: Route) -> tuple[Tensor, Tensor]:
        outputs = route.launch(self, {} if self.out is None else {"q_out": self.out})
        return outputs["q_out"], outputs["k_out"]

    def kept(self) -> Sequence[str]:
        normalised = "q", "k", "q_weight", "k_weight", "q_statistics", "k_statistics"
        rotated = ("q", "k") * internals.needs_gradient([self.cos, self.sin])
        return "cos", "sin", *(normalised if self.normalise else rotated)

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        tables: Named = {}
        if "cos" in wanted or "sin" in wanted:
            route = ByOperator()  # a plan holds one kernel, and nothing of PyTorch's
            tables = self._table_gradients(route, incoming)
        reached = [name for name in wanted if f"{name[0]}_out" in incoming]
        if not reached:
            return tables
        fields = {}
        for side in "qk":
            fields[f"d{side}_out"] = dy = incoming.get(f"{side}_out")
            fields[f"{side}_statistics"] = kept.get(f"{side}_statistics")
            if not self.normalise:  # the rotation alone reads only the shapes of q and k
                fields[side] = next(iter(incoming.values())) if dy is None else dy
        return tables | RopeGradients.of_wanted(self, route, reached, **fields)

    def _table_gradients(self, route: Route, incoming: Named) -> Named:
        """Tables are rarely learned, so PyTorch sums these, in float32."""
        heads = {"q_out": self.q, "k_out": self.k}
        if self.normalise:  # tables without columns leave the norm's result as it is
            empty = self.cos.detach()[..., :0]
            heads = route.launch(self.replaced(cos=empty, sin=empty), {})
        width = self.cos.shape[-1]
        dy, n = (
            torch.cat([sides[name][..., :width] for name in incoming], -2).float()
            for sides in (incoming, heads)
        )
        return {
            "cos": (dy * n).sum(-2).sum_to_size(self.cos.shape),
            "sin": (dy * _rotate(n, self.interleaved)).sum(-2).sum_to_size(self.sin.shape),
        }


@kernel
class RopeGradients(Gradients):
    name = "rope_backward"
    outputs = ("dq", "dk", "dq_weight", "dk_weight")
    token_rank = 2

    q: Rows
    k: Rows
    q_weight: Tensor | None
    k_weight: Tensor | None
    cos: Tokens
    sin: Tokens
    q_statistics: Statistics | None
    k_statistics: Statistics | None
    dq_out: Rows | None
    dk_out: Rows | None
    normalise: int
    eps: float
    weight_offset: float
    round_before_weight: bool
    interleaved: bool
    want_dq: bool = False
    want_dk: bool = False
    want_dq_weight: bool = False
    want_dk_weight: bool = False
    numbers: Added[Constant[Tensor | None]] = None

    def roles(self) -> dict[str, Role]:
        return {**super().roles(), **_weights_by_head(self)}

    def results(self) -> dict[str, Result]:
        results = {}
        for name in ("q", "k", "q_weight", "k_weight"):
            tensor = getattr(self, name)
            if tensor is not None and getattr(self, f"want_d{name}"):
                sums = Role.HEAD_SUMS if len(tensor.shape) == 2 else Role.SUM
                role = Role.ROWS if name in ("q", "k") else sums
                results[f"d{name}"] = Result(role, tensor.shape, tensor.dtype)
        return results

    def formula(self) -> Named:
        incoming = {"q_out": self.dq_out, "k_out": self.dk_out}
        return by_formula(Rope.like(self), {n: dy for n, dy in incoming.items() if dy is not None})


def _weights_by_head(call: Rope | RopeGradients) -> dict[str, Role]:
    weights = {"q_weight": call.q_weight, "k_weight": call.k_weight}
    return {n: Role.HEADS for n, w in weights.items() if w is not None and len(w.shape) == 2}


def _check_weight(name: str, weight: Tensor | None, x: Tensor) -> None:
    if weight is not None:
        by_head = isinstance(weight, Tensor) and weight.dim() > 1
        checks.tensor(name, weight, shape=x.shape[-2 if by_head else -1 :], device=x.device)


def _check_table(name: str, table: Tensor, q: Tensor) -> None:
    checks.tensor(name, table, device=q.device)
    tokens = q.shape[:-2]
    sizes = zip(reversed(table.shape[:-1]), reversed(tokens), strict=False)
    if table.dim() >= q.dim() or not all(checks.broadcasts(*pair) for pair in sizes):
        expected = f"shape [..., rotary_dim], where ... broadcasts to {list(tokens)}"
        raise checks.wrong_value(name, expected, list(table.shape))
    if table.shape[-1] % 2 or table.shape[-1] > q.shape[-1]:
        raise checks.wrong_value(name, f"an even width of at most {q.shape[-1]}", table.shape[-1])


def _rotate(n: Tensor, interleaved: bool) -> Tensor:
    """Each pair (a, b) becomes (-b, a)."""
    if interleaved:
        return torch.stack([-n[..., 1::2], n[..., ::2]], -1).flatten(-2)
    half = n.shape[-1] // 2
    return torch.cat([-n[..., half:], n[..., :half]], -1)


@operation(Rope)
def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    interleaved: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `n * cos + rotate(n) * sin` for q and for k, where n is each head's `rms_norm`.

    Args:
        q: `[..., heads, head_dim]`. A view into a packed QKV tensor is read where it lies.
        k: Like q, with any number of heads.
        q_weight: `[head_dim]`, `[heads, head_dim]`, or None for a norm without a weight.
        k_weight: The same for k.
        cos: `[..., rotary_dim]`, where `...` broadcasts to q's. Later columns are not rotated.
        sin: Like cos.
        eps: Added to the mean of squares.
        interleaved: Pair columns 2i and 2i + 1, not the two halves.
        weight_offset: Multiply by `weight + weight_offset`.
        round_before_weight: Round to q's dtype before the weight.
        backend: A back end's name. It is an error if that one cannot take the call.
    """


@operation(Rope, normalise=0)
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `x * cos + rotate(x) * sin` for q and for k: `qk_norm_rope` without the norm."""


@operation(Rope)
def rope_into(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    normalise: int,
    interleaved: bool,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    """Either of the two, with q's result in `out`. For inference."""
