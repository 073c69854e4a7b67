"""The records of the kernels that route tokens to experts, and back."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from typing_extensions import Self

from fusenorm._base import checks
from fusenorm._dispatch.backends import Arguments
from fusenorm._dispatch.gradients import Gradients, by_formula, dtype_if
from fusenorm._dispatch.operators import fields, kernel, runner
from fusenorm._dispatch.record import Call, Named, Result, Role, Route, Rows, Wanted
from fusenorm._ops.shared.indices import Indices, running_counts
from fusenorm._ops.shared.sink import Sink
from fusenorm._torch import internals

Choices = Annotated[Rows, "constant", "contiguous"]  # one for each choice of each token


class Routing(NamedTuple):
    """Both are int32. The permuted rows go by expert, then token, then choice."""

    rows: Tensor  # `[..., k]`: the permuted row of each token's choices, or -1
    offsets: Tensor  # `[experts]`: the end of each expert's rows


Routing.__module__ = "fusenorm"  # saved files name it
internals.register_namedtuple(Routing, serialized_type_name="fusenorm.Routing")
torch.serialization.add_safe_globals([Routing])
internals.RECORDS[Routing] = Routing._fields


def check_choices(
    name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], like: Tensor | None = None
) -> None:
    """`like` is a tensor of the same tokens."""
    checks.tensor(name, value, dtypes=dtypes, device=None if like is None else like.device)
    if value.shape[-1] == 0 or (like is not None and value.shape[:-1] != like.shape[:-1]):
        tokens = "..." if like is None else ", ".join(map(str, like.shape[:-1]))
        raise checks.wrong_value(name, f"shape [{tokens}, k], with k above 0", list(value.shape))


def _unpacked(arguments: Arguments) -> Arguments:
    routing = arguments.pop("routing")
    if not isinstance(routing, Routing):
        raise checks.wrong_type("routing", "a Routing", routing)
    return {**arguments, "rows": routing.rows, "offsets": routing.offsets}


def _check_offsets(offsets: Tensor, device: torch.device) -> None:
    checks.tensor("routing.offsets", offsets, dtypes=(torch.int32,), device=device)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise checks.wrong_value("routing.offsets", "shape [experts]", list(offsets.shape))


def _places(rows: Tensor) -> Tensor:
    """Each choice's row, where a skipped one has a spare row after the last."""
    count = rows.numel()
    return rows.long().masked_fill((rows < 0) | (rows >= count), count)


@kernel
class MoeRoute(Call):
    name = "moe_route"
    outputs = ("rows", "offsets")

    expert_ids: Choices
    num_experts: int

    def check(self) -> None:
        check_choices("expert_ids", self.expert_ids, (torch.int64, torch.int32))
        checks.size("num_experts", self.num_experts, at_most=2**30 - 1)

    def results(self) -> dict[str, Result]:
        shapes = {"rows": self.expert_ids.shape, "offsets": (self.num_experts,)}
        return {n: Result(Role.WHOLE, shape, torch.int32, False) for n, shape in shapes.items()}

    def formula(self) -> Named:
        ids = self.expert_ids.flatten().long()
        skipped = (ids < 0) | (ids >= self.num_experts)
        ordered, order = ids.masked_fill(skipped, self.num_experts).sort(stable=True)
        rows = order.argsort().masked_fill(skipped, -1).view(self.expert_ids.shape)
        return {"rows": rows, "offsets": running_counts(ordered, self.num_experts)}

    def execute(self, route: Route) -> Routing:
        outputs = route.launch(self, {})
        return Routing(outputs["rows"], outputs["offsets"])


@kernel
class MoePermute(Sink):
    name = "moe_permute"
    outputs = ("y", "data", "scale")

    x: Rows
    rows: Choices
    offsets: Indices

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        return cls(**_unpacked(arguments))

    def _shape(self) -> tuple[int, ...]:
        return math.prod(self.rows.shape), self.x.shape[-1]

    def check(self) -> None:
        checks.tensor("x", self.x)
        check_choices("routing.rows", self.rows, (torch.int32,), self.x)
        _check_offsets(self.offsets, self.x.device)
        self.check_sink(self._shape(), self.x.dtype, {"x": self.x})

    def results(self) -> dict[str, Result]:
        results = self.sink_results(self._shape(), self.x.dtype).items()
        return {
            n: Result(Role.WHOLE, r.shape, r.dtype, r.differentiable, r.layout) for n, r in results
        }

    def formula(self) -> Named:
        count, width = self._shape()
        copies = self.x.float().unsqueeze(-2).expand(*self.rows.shape, width).reshape(count, width)
        y = copies.new_zeros(count + 1, width).index_put((_places(self.rows).flatten(),), copies)
        return self.sink_formula(y[:count].to(self.x.dtype))

    def kept(self) -> Sequence[str]:
        return "rows", "offsets"

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        call = MoeCombine(y=incoming["y"], rows=self.rows, offsets=self.offsets, weights=None)
        return {"x": route.launch(call, {})["out"]}


@kernel
class MoeCombine(Call):
    name = "moe_combine"
    outputs = ("out",)

    y: Tensor
    rows: Indices
    offsets: Indices
    weights: Annotated[Tensor, "contiguous"] | None

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        return cls(**_unpacked(arguments))

    def check(self) -> None:
        y, rows = self.y, self.rows
        checks.tensor("y", y)
        check_choices("routing.rows", rows, (torch.int32,))
        checks.on_device("routing.rows", rows, y.device)
        _check_offsets(self.offsets, y.device)
        if y.dim() != 2 or y.shape[0] != rows.numel():
            raise checks.wrong_value("y", f"shape [{rows.numel()}, width]", list(y.shape))
        if self.weights is not None:
            checks.tensor("weights", self.weights, shape=rows.shape, device=y.device)

    def beyond_kernels(self) -> str | None:
        if self.rows.dim() > 8:
            return "the routing has more than 8 dimensions"
        return "the rows have no columns" if self.y.shape[1] == 0 else None

    def results(self) -> dict[str, Result]:
        return {"out": Result(Role.WHOLE, (*self.rows.shape[:-1], self.y.shape[1]), self.y.dtype)}

    def formula(self) -> Named:
        places = _places(self.rows)
        terms = functional.pad(self.y.float(), (0, 0, 0, 1))[places]
        if self.weights is not None:
            terms = terms * self.weights.float().masked_fill(places == places.numel(), 0)[..., None]
        total = torch.zeros_like(terms[..., 0, :])
        for term in terms.unbind(-2):
            total = total + term
        return {"out": total}

    def kept(self) -> Sequence[str]:
        return "rows", "offsets", "weights", *["y"] * internals.needs_gradient([self.weights])

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        return MoeCombineGradients.of_wanted(self, route, wanted, dout=incoming["out"])


@fields
class _CombineInto(MoeCombine):
    """Into a tensor of any dtype."""

    writable = ("out",)


combine_into = runner(_CombineInto)


@kernel
class MoeCombineGradients(Gradients):
    name = "moe_combine_backward"
    outputs = ("dy", "dweights")

    dout: Rows
    y: Tensor | None
    rows: Choices
    offsets: Indices
    weights: Annotated[Rows, "contiguous"] | None
    want_dy: bool = False
    want_dweights: bool = False

    def _shape(self) -> tuple[int, ...]:
        return math.prod(self.rows.shape), self.dout.shape[-1]

    def results(self) -> dict[str, Result]:
        results = {"dy": Result(Role.WHOLE, self._shape(), self.dout.dtype)} if self.want_dy else {}
        if dtype := dtype_if(self.want_dweights, self.weights):
            results["dweights"] = Result(Role.WHOLE, self.rows.shape, dtype)
        return results

    def formula(self) -> Named:
        y = self.dout.new_zeros(self._shape()) if self.y is None else self.y
        return by_formula(MoeCombine.like(self, y=y), {"out": self.dout})
