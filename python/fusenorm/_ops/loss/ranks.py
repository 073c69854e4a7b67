"""Losses over several ranks.

Each rank runs the usual kernels on its own classes. Their few results for each token are all that
crosses ranks, and they are joined by differentiable PyTorch, in float64.
"""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from fusenorm._dispatch.record import Named, Route
from fusenorm._ops.loss.formulas import LOG_PROBS, MEAN, SUM, SUMMARY, LossCall, ProcessGroup
from fusenorm._torch import internals

_NOTHING = -1e300  # in place of a logsumexp of -inf, which would give NaN gradients


class _Summed(torch.autograd.Function):
    """Every rank goes on with the same sum, and so each has the whole of its gradient."""

    @staticmethod
    def forward(part: Tensor, group: ProcessGroup) -> Tensor:
        return internals.all_reduced(part.contiguous(), group)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ProcessGroup], output: Tensor) -> None:
        ctx.group = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Shared.apply(gradient, ctx.group), None


class _Shared(_Summed):
    """The reverse: every rank makes something else of one tensor."""

    @staticmethod
    def forward(whole: Tensor, group: ProcessGroup) -> Tensor:
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Summed.apply(gradient, ctx.group), None


def execute(call: LossCall, route: Route) -> object:
    """What the public function returns, wherever the call's classes and tokens are."""
    if any([internals.is_dtensor(tensor) for tensor in call.tensors().values()]):  # noqa: C419
        return call.returned(_of_dtensors(call, route))
    return call.returned(_of_plain_tensors(call, route))


def _of_plain_tensors(call: LossCall, route: Route) -> Named:
    if call.process_group is None:
        return route.launch(call.prepared(), {})
    return _of_split_classes(call, call.process_group, route)


def _gathered(own: Tensor, group: ProcessGroup) -> Tensor:
    rank, ranks = distributed.get_rank(group), distributed.get_world_size(group)
    placed = functional.pad(own[None], (0, 0) * own.dim() + (rank, ranks - 1 - rank))
    return _Summed.apply(placed, group)  # type: ignore[no-any-return]


def _of_split_classes(call: LossCall, group: ProcessGroup, route: Route) -> Named:
    classes, labels = call.classes(), call.labels.long()
    sizes = _gathered(torch.full((), classes, device=labels.device), group)
    start, ignored = sizes[: distributed.get_rank(group)].sum(), labels == call.ignore_index
    strays = call.strays(labels, sizes.sum())
    owns = (labels >= start) & (labels < start + classes) & ~ignored
    fields = {"x": _Shared.apply(call.first(), group)} if "x" in call.names else {}
    own_labels = (labels - start).masked_fill(~owns, -1)
    own = route.launch(
        call.replaced(kind=SUMMARY, labels=own_labels, ignore_index=-1, **fields), {}
    )

    names = "log_prob", "entropy", "logsumexp", "mean_logit", "max_logit"
    numbers = [(own[name] * strays).double() for name in names]
    stacked = torch.stack([*numbers, (own["argmax"] + start).double(), owns.double()])
    if call.kind < LOG_PROBS:
        stacked = stacked.masked_fill(ignored, 0)
    found = _joined(_gathered(stacked, group), sizes, ignored)
    if call.kind < LOG_PROBS:
        found = call.reduced({"loss": call.token_losses(found, ignored)}, labels)
    return {
        name: value.long() if name == "argmax" else value.float() for name, value in found.items()
    }


def _joined(numbers: Tensor, sizes: Tensor, ignored: Tensor) -> Named:
    log_prob, entropy, logsumexp, mean, top, argmax, owns = numbers.unbind(1)
    dead = logsumexp == -torch.inf
    parts = logsumexp.masked_fill(dead, _NOTHING)
    log_shares = parts.log_softmax(0)
    # The other ranks' mass beside that of the label's, where 1 - share would cancel.
    odds = parts.masked_fill(owns == 1, _NOTHING).logsumexp(0) - (parts * owns).sum(0)
    weights = (sizes.double() / sizes.sum()).view(-1, *[1] * ignored.dim())
    return {
        "log_prob": (log_prob.sum(0) - functional.softplus(odds)).masked_fill(ignored, 0),
        "entropy": (log_shares.exp() * (entropy - log_shares)).masked_fill(dead, 0).sum(0),
        "logsumexp": parts.logsumexp(0),
        "argmax": argmax.gather(0, top.argmax(0, keepdim=True))[0].detach().nan_to_num(0),
        "mean_logit": (mean * weights).sum(0),
        "max_logit": top.amax(0).detach(),
    }


def _of_dtensors(call: LossCall, route: Route) -> Named:
    """Tokens stay where they are, and so do classes along one dimension of the mesh."""
    from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

    tensors, last = call.tensors(), call.first().dim() - 1
    mesh = next(t.device_mesh for t in tensors.values() if isinstance(t, DTensor))
    placed = {
        name: t
        if isinstance(t, DTensor)
        else DTensor.from_local(t, mesh, [Replicate()] * mesh.ndim)
        for name, t in tensors.items()
    }
    holder, axis = ("weight", 0) if "weight" in placed else ("logits", last)
    split = next((i for i, p in enumerate(placed[holder].placements) if _is_on(p, [axis])), None)
    rows = [
        p if i != split and _is_on(p, list(range(last))) else Replicate()
        for i, p in enumerate(placed[call.names[0]].placements)
    ]

    def local(name: str) -> Tensor:
        summed = name in ("weight", "bias")
        wanted: list[Placement] = [Replicate()] * mesh.ndim if summed else list(rows)
        if split is not None and (summed or name == "logits"):
            wanted[split] = Shard(axis)
        pairs = zip(wanted, rows, strict=True)
        gradient = [Partial() if summed and row.is_shard() else p for p, row in pairs]
        return placed[name].redistribute(mesh, wanted).to_local(grad_placements=gradient)

    group = None if split is None else mesh.get_group(split)
    fields = {name: local(name) for name in placed}
    kind = SUM if call.reduces() else call.kind
    found = _of_plain_tensors(call.replaced(kind=kind, process_group=group, **fields), route)
    if call.reduces():
        both = torch.stack([found["loss"], call.count_of(fields["labels"])])
        for dimension, row in enumerate(rows):
            both = _Summed.apply(both, mesh.get_group(dimension)) if row.is_shard() else both
        found = {"loss": both[0] / both[1] if call.kind == MEAN else both[0]}
        rows = [Replicate()] * mesh.ndim
    if not isinstance(call.first(), DTensor):
        return found
    like = torch.empty(() if call.reduces() else call.labels.shape, device="meta")
    return {
        name: DTensor.from_local(value, mesh, rows, shape=like.shape, stride=like.stride())
        for name, value in found.items()
        if name != "statistics"
    }


def _is_on(placement: Any, dimensions: list[int]) -> bool:
    """A subclass of `Shard` has another order."""
    return type(placement).__name__ == "Shard" and placement.dim in dimensions
