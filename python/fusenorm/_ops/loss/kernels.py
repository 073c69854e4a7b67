"""The records of the losses' kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm._dispatch.gradients import Gradients, by_formula, of_fields
from fusenorm._dispatch.operators import fields, kernel, runner
from fusenorm._dispatch.record import (
    Constant,
    Named,
    Result,
    Role,
    Route,
    Rows,
    Statistics,
    Wanted,
)
from fusenorm._ops.loss import ranks as loss_ranks
from fusenorm._ops.loss.formulas import DIFFERENTIABLE, OUTPUTS, LossCall


@kernel
class Loss(LossCall):
    name = "loss"
    outputs = OUTPUTS
    for_backward = ("statistics", "count")

    logits: Rows
    labels: Constant[Rows]

    def classes(self) -> int:
        return self.logits.shape[-1]

    def check(self) -> None:
        checks.tensor("logits", self.logits)
        if self.classes() == 0:
            raise checks.wrong_value("logits", "at least one class", "none")
        self.check_options(self.labels)

    def results(self) -> dict[str, Result]:
        return self.loss_results()

    def formula(self) -> Named:
        return self.reduced(self.token_formula(self.logits, self.labels), self.labels)

    def execute(self, route: Route) -> object:
        return loss_ranks.execute(self, route)

    def kept(self) -> Sequence[str]:
        return "logits", "labels", "statistics", "count"

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        call = LossGradients.like(self, **upstream(kept, incoming))
        return of_fields(route.launch(call, {}))


def upstream(kept: Named, incoming: Named) -> dict[str, Tensor | None]:
    """The fields that a backward record has beyond its forward one's."""
    gradients = {f"d{name}": incoming.get(name) for name in DIFFERENTIABLE}
    return {"statistics": kept["statistics"], "count": kept.get("count"), **gradients}


def incoming_of(call: Gradients) -> Named:
    present = call.tensors()
    return {name: present[f"d{name}"] for name in DIFFERENTIABLE if f"d{name}" in present}


@kernel
class LossGradients(LossCall, Gradients):
    name = "loss_backward"
    outputs = writable = ("dlogits",)

    logits: Rows
    labels: Constant[Rows]
    statistics: Statistics
    count: Constant[Tensor | None]
    dloss: Rows | None  # a scalar, for a sum or a mean
    dlog_prob: Rows | None
    dentropy: Rows | None
    dlogsumexp: Rows | None
    dmean_logit: Rows | None

    def results(self) -> dict[str, Result]:
        return {"dlogits": Result(Role.ROWS, self.logits.shape, self.logits.dtype)}

    def formula(self) -> Named:
        return by_formula(Loss.like(self), incoming_of(self))


@fields
class LossAndGradient(LossCall):
    """Each token's loss, and the gradient of their sum or mean in the logits' place."""

    name = "loss_and_gradient"
    outputs = writable = ("statistics", "loss", "dlogits")

    logits: Rows
    labels: Constant[Rows]
    count: Constant[Tensor | None]
    dloss: Tensor

    def results(self) -> dict[str, Result]:
        return {
            "statistics": self.loss_results()["statistics"],
            "loss": Result(Role.ROWS, self.labels.shape, torch.float32),
            "dlogits": Result(Role.ROWS, self.logits.shape, self.logits.dtype),
        }

    def run(self) -> Named:
        results = self.results()
        found = {name: results[name].empty(self.logits) for name in ("statistics", "loss")}
        _run_both(*[getattr(self, name) for name in self.names], *found.values(), self.logits)
        return found


_run_both = runner(LossAndGradient)
