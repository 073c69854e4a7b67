"""A cross-entropy of logits that its caller may go on to hold, change or drop.

The loss keeps a copy-on-write clone. A write to the logits, even through `.data`, then leaves the
gradient right, and logits that were dropped before the backward pass make room for their gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fusenorm._dispatch.op import is_steered, private_operation
from fusenorm._dispatch.operators import fields
from fusenorm._dispatch.record import Named, Route
from fusenorm._dispatch.routes import ByOperator
from fusenorm._ops.loss import functions as loss
from fusenorm._ops.loss.kernels import Loss, LossGradients, upstream
from fusenorm._torch import checkpoints, internals


def cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    eager = not internals.is_observed() and internals.is_plain_training([logits])
    # Hooks may hand a saved tensor to anyone.
    suits = eager and logits.grad_fn is not None and not checkpoints.has_hooks()
    if suits and not is_steered("cross_entropy"):
        return _in_place(logits, labels, **options)
    return loss.cross_entropy(logits, labels, **options)


class _Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, clone: Tensor, call: Loss, found: Named) -> Tensor:
        ctx.call = call.replaced(logits=None, labels=None)
        ctx.original = StorageWeakRef(call.logits.untyped_storage())
        (labels,) = internals.savable((call.labels,))
        ctx.save_for_backward(clone, labels, found["statistics"], found.get("count"))
        return found["loss"]

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, None, None]:
        logits, labels, statistics, count = ctx.saved_tensors
        # Our kernel would count as a write, and PyTorch's copy for that ignores the current stream.
        shared = not ctx.original.expired()
        logits = logits.clone() if shared else logits
        incoming = upstream({"statistics": statistics, "count": count}, {"loss": dloss})
        call = LossGradients.like(ctx.call, logits=logits, labels=labels, **incoming)
        watched = internals.is_observed() or torch.is_grad_enabled() or internals.in_forward_mode()
        last = not watched and internals.is_plain(dloss) and (shared or not internals.keeps_graph())
        place = {"dlogits": logits.detach()} if last and logits.is_contiguous() else {}
        return ByOperator().launch(call, place)["dlogits"], None, None


@fields
class _InPlace(Loss):
    composed = True

    def execute(self, route: Route) -> Any:
        call = Loss.like(self)
        if not isinstance(route, ByOperator):
            return call.execute(route)
        with torch.no_grad():
            found = route.launch(call, {})
        return _Overwriting.apply(internals.lazy_clone(self.logits), call, found)


_in_place = private_operation(_InPlace)(loss.cross_entropy)
