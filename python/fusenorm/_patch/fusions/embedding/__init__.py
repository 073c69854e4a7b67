"""An embedding whose weight is also the head's.

Its own gradient would be a whole matrix of zeros with a few rows set, which autograd then adds to
the head's. Instead the head hands its gradient to the lookup, where that is still to come in the
same backward pass, and the lookup adds its rows in place. The sum has the same values.
"""

import ast
import functools
import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Embedding, Module, functional

from fusenorm._linear.products import is_linear, own_forward
from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.fusions import Fusion
from fusenorm._patch.runtime.guards import has_hooks, inference
from fusenorm._torch import internals
from fusenorm._torch.checkpoints import as_in_forward

_Result = TypeVar("_Result", bound=Tensor)
_dense_gradient = torch.ops.aten.embedding_dense_backward.default
# The steps of autograd whose result for a weight is a tensor that nobody else has.
_GIVERS = ("TBackward0", "ToCopyBackward0", "FusedLinearBackward", "FusedLinearLossBackward")


class _Tie:
    """Between a lookup, which keeps it alive, and the heads that come after."""

    def __init__(self, lookup: Any) -> None:
        self._lookup = weakref.ref(lookup)
        self._held: dict[int, Tensor] = {}  # by backward pass
        self._finished: int | None = None

    def hold(self, place: int, gradients: tuple[Any, ...], _: object) -> tuple[Any, ...] | None:
        """A hook on the step whose result at `place` goes to the weight."""
        task, lookup, gradient = internals.backward_pass(), self._lookup(), gradients[place]
        if gradient is None or lookup is None or task in self._held or task == self._finished:
            return None
        watched = torch.is_grad_enabled() or torch.is_anomaly_enabled() or internals.is_observed()
        if watched or not internals.is_plain(gradient) or not internals.will_run(lookup):
            return None
        self._held[task] = gradient
        return *gradients[:place], None, *gradients[place + 1 :]

    def take(self) -> Tensor | None:
        self._finished = internals.backward_pass()
        return self._held.pop(self._finished, None)


_ties: weakref.WeakValueDictionary[int, _Tie] = weakref.WeakValueDictionary()  # by a weight's id


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.tie = _ties[id(weight)] = _Tie(ctx)
        ctx.rows, ctx.padding = len(weight), padding
        return functional.embedding(ids, weight).data  # which is no view, and so may be changed

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        (ids,), rows, total = ctx.saved_tensors, ctx.rows, ctx.tie.take()
        if total is None or not internals.is_plain(dy):
            own = _dense_gradient(dy, ids, rows, ctx.padding, False)
            return own if total is None else own + total, None, None
        # One place of each token gets that token's sum, and its others zeros: adding the rows then
        # rounds once, in whatever order.
        ids, count = ids.flatten().long(), ids.numel()
        places = ids.new_empty(rows).scatter_(0, ids, torch.arange(count, device=ids.device))[ids]
        places.masked_fill_(ids == ctx.padding, count)
        sums = _dense_gradient(dy.reshape(count, -1), places, count + 1, count, False)[:count]
        return total.index_add_(0, ids, sums.to(total.dtype)), None, None


def look_up(module: Module, name: str, inference: bool, ids: Any) -> Any:
    layer = getattr(module, name)
    if inference or internals.is_dynamo_compiling() or not _is_worth_it(module, layer, ids):
        return layer(ids)
    padding = -1 if layer.padding_idx is None else layer.padding_idx % len(layer.weight)
    return _Lookup.apply(layer.weight, ids, padding)  # type: ignore[no-untyped-call]


def _is_worth_it(module: Module, layer: Any, ids: Any) -> bool:
    if not (_is_plain(layer) and getattr(module.config, "tie_word_embeddings", False)):
        return False
    if layer.max_norm is not None or layer.sparse or layer.scale_grad_by_freq or has_hooks(layer):
        return False
    weight = layer.weight
    if type(weight) is not internals.Parameter or type(ids) is not Tensor or ids.is_nested:
        return False
    few = 0 < 2 * ids.numel() < len(weight)
    return (
        few and internals.needs_gradient([weight]) and not as_in_forward(internals.needs_modules())
    )


def _is_plain(layer: Any) -> bool:
    return type(layer).forward is own_forward(Embedding) and "forward" not in layer.__dict__


def of_head(module: Module, name: str, result: _Result) -> _Result:
    """For a result that was just computed from the head's weight."""
    if internals.is_dynamo_compiling() or not _ties or getattr(result, "grad_fn", None) is None:
        return result
    head = getattr(module, name)
    with torch.no_grad():  # or a checkpoint would note the answer
        tie = _ties.get(id(head.weight)) if is_linear(head) and not has_hooks(head) else None
    if tie is not None and (giver := _giver(result.grad_fn, head.weight)):
        giver[0].register_hook(functools.partial(tie.hold, giver[1]))
    return result


def _giver(last: Any, weight: Tensor) -> tuple[Any, int] | None:
    """The step that gives the weight its gradient, and at which place."""
    steps = [last]
    for _ in range(4):  # a view, the product, a transposition and a cast
        edges = [(s, i, edge[0]) for s in steps for i, edge in enumerate(s.next_functions)]
        for step, place, following in edges:
            if getattr(following, "variable", None) is weight and step.name() in _GIVERS:
                return step, place
        steps = [following for _, _, following in edges if following is not None]
    return None


def _rewrite(draft: Draft) -> None:
    for call in draft.calls if hasattr(draft.module, "config") else ():
        if (name := draft.applied(call, _is_plain)) and call not in draft.replaced:
            given = draft.me, ast.Constant(name), inference(draft, call), call.args[0]
            draft.replace(call, draft.call(look_up, *given))


FUSION = Fusion("embedding", rewrite=_rewrite)
