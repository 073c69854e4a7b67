"""A cross-entropy whose gradient takes the logits' memory, if nobody else has them by then.

A trainer drops a model's outputs before the backward pass. The loss keeps the logits as a tensor of
its own, so the users of their storage can be counted.
"""

from typing import Any

import torch
from torch import Tensor

from fusenorm._dispatch.op import is_steered, private_operation
from fusenorm._dispatch.operators import fields
from fusenorm._dispatch.record import Route
from fusenorm._dispatch.routes import ByOperator
from fusenorm._ops.loss import functions as loss
from fusenorm._ops.loss.kernels import Loss, LossGradients, upstream
from fusenorm._torch import checkpoints, internals


def cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    eager = not internals.is_observed() and internals.is_plain_training([logits])
    # Hooks may hand a saved tensor to anyone.
    suits = eager and logits.grad_fn is not None and not checkpoints.has_hooks()
    if suits and logits.is_contiguous() and not is_steered("cross_entropy"):
        return _in_place(logits, labels, **options)
    return loss.cross_entropy(logits, labels, **options)


class _Own(torch.autograd.Function):
    """The same memory, version counter and history. A view would keep its base alive."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        return logits.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: Loss) -> Tensor:
        found = ByOperator().launch(call, {})
        ctx.call = call.replaced(logits=None, labels=None)
        (labels,) = internals.savable((call.labels,))
        ctx.save_for_backward(logits, labels, found["statistics"], found.get("count"))
        return found["loss"]

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, None]:
        logits, labels, statistics, count = ctx.saved_tensors
        incoming = upstream({"statistics": statistics, "count": count}, {"loss": dloss})
        call = LossGradients.like(ctx.call, logits=logits, labels=labels, **incoming)
        watched = internals.is_observed() or torch.is_grad_enabled() or internals.in_forward_mode()
        last = not watched and internals.is_plain(dloss) and not internals.keeps_graph()
        place = {"dlogits": logits.detach()} if last and internals.is_sole_user(logits) else {}
        return ByOperator().launch(call, place)["dlogits"], None


@fields
class _InPlace(Loss):
    composed = True

    def execute(self, route: Route) -> Any:
        if not isinstance(route, ByOperator):
            return Loss.like(self).execute(route)
        own = _Own.apply(self.logits)
        return _Overwriting.apply(own, Loss.like(self, logits=own))


_in_place = private_operation(_InPlace)(loss.cross_entropy)
