"""One call of a head, and the ways in which its loss can do without the whole logits."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from fusenorm._dispatch.op import OPS
from fusenorm._linear import products
from fusenorm._ops.loss.functions import linear_cross_entropy
from fusenorm._ops.loss.in_place import cross_entropy
from fusenorm._ops.loss.linear_loss import chunks
from fusenorm._patch.analysis.modules import is_from_a_library, output_width
from fusenorm._patch.fusions.embedding import of_head
from fusenorm._patch.fusions.linear import products_of, project
from fusenorm._patch.runtime import guards, unseen
from fusenorm._patch.runtime.copies import as_it_stands
from fusenorm._patch.runtime.state import ran_unfused, record_of
from fusenorm._torch import internals

WATCHED = (
    "its head has hooks, is offloaded or is no linear layer that we know, so it is called once for"
    " the whole logits"
)

# Each chunk rewrites the weight's gradient. Half as many save 1% of a step with a large head, for
# memory that is small beside the layers'.
_in_long_chunks = OPS["linear_cross_entropy"]._variant(long_chunks=True)


def is_told_to_drop(module: Module) -> bool:
    record = record_of(module)
    return record is not None and not record.settings.keep_logits


def drops(module: Module, only_returns: bool) -> bool:
    """`only_returns`: no code of the module itself reads the logits on their way out."""
    if is_told_to_drop(module):
        return True
    return (
        only_returns and not internals.is_dynamo_compiling() and unseen.thread.loss_only is module
    )


def is_watched(head: Module) -> bool:
    """Whether it must be called as written: once, and for all the tokens."""
    if output_width(head) is None:
        return True
    parts = list(head.modules())
    for part in parts:
        if "forward" in part.__dict__ and guards.bypassable(part) is None:
            return True
        if not (products.is_linear(part) or is_from_a_library(part)):
            return True
    return guards.has_hooks(*parts) and not is_sharded(head)


def is_sharded(head: Module) -> bool:
    """Whether it is a plain linear layer whose only hooks are those of FSDP2."""
    plain = not internals.is_dynamo_compiling() and products.is_linear(head)
    return plain and guards.has_hooks(head) and not guards.has_foreign_hooks(head)


def projected(module: Module, name: str, inference: bool, x: object) -> Any:
    record = record_of(module)
    if record is not None and "linear" in record.settings.skip:
        return of_head(module, name, getattr(module, name)(x))
    return of_head(module, name, project(module, name, inference, x))


class Head:
    def __init__(self, module: Module, name: str, inference: bool, drops: bool, x: Tensor) -> None:
        self.module, self.name, self.inference, self.x = module, name, inference, x
        self.layer: Module = getattr(module, name)
        self.drops = drops
        self.logits: Tensor | None = None
        self.has_loss = False
        self.is_read = False  # whether any code has been given `logits`

    def result(self) -> Tensor:
        if self.logits is None:
            self.logits = projected(self.module, self.name, self.inference, self.x)
        return self.logits

    def give_up(self) -> bool:
        """Let go of the logits, if nobody else has them and they could be computed again."""
        if self.is_read or self.has_loss or is_watched(self.layer):
            return False
        if not products.is_linear(self.layer) or guards.has_hooks(self.layer):
            return False
        self.logits = None
        return True

    def source(self) -> Tensor:
        return self.x if self.logits is None else self.logits

    def classes(self) -> Any:
        if self.logits is not None:
            return self.logits.shape[-1]
        layer: Any = self.layer
        weight = getattr(layer, "weight", None)  # a quantised one is packed
        plain = isinstance(weight, Tensor) and weight.shape[1:] == self.x.shape[-1:]
        return layer.weight.shape[0] if plain else layer.out_features

    def loss(self, rows: Tensor, labels: Tensor, **options: Any) -> Tensor:
        """`rows` are some of the source's."""
        if self.logits is not None:
            if is_told_to_drop(self.module):
                ran_unfused(self.module, WATCHED, warns=True)
            return cross_entropy(rows, labels, **options)
        if options["reduction"] != "none":
            rows, labels = _labelled(rows, labels, options["ignore_index"])
        if is_sharded(self.layer):
            return self._inside_hooks(rows, labels, options)
        found = products_of(self.module, (self.name,))
        weight = found[0].weight if found and not found[0].adapters else None
        if found and isinstance(weight, Tensor) and type(weight) in products.ORDINARY:
            loss = _linear(rows, weight, found[0].bias, labels, options)
            return of_head(self.module, self.name, loss)
        losses = self._in_chunks(rows.reshape(-1, rows.shape[-1]), labels.flatten(), options)
        if options["reduction"] == "mean":
            return losses.sum() / labels.ne(options["ignore_index"]).sum()
        return losses.sum() if options["reduction"] == "sum" else losses

    def _inside_hooks(self, rows: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
        """FSDP2's hooks gather the weight around the layer's call, and watch what it returns."""
        layer: Any = self.layer
        losses = []  # as they are, since the last hook may round its result

        def forward(x: Tensor) -> Tensor:
            losses.append(_linear(x, layer.weight, layer.bias, labels, options))
            return losses[0]

        vars(layer)["forward"] = forward
        try:
            layer(rows)
        finally:
            del vars(layer)["forward"]
        return losses[0]

    def _in_chunks(self, x: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
        """For an adapted or quantised head, whose own `forward` runs again in backward."""
        layer = self.layer if internals.is_dynamo_compiling() else as_it_stands(self.layer, _alias)

        def losses(x: Tensor, labels: Tensor) -> Tensor:
            return cross_entropy(layer(x), labels, **options | {"reduction": "none"})

        parts = chunks(len(x), self.classes(), x.device)
        run = functools.partial(checkpoint, losses, use_reentrant=False)
        return torch.cat([run(x[part], labels[part]) for part in parts])


def _labelled(x: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Only the rows that have a label, where the copy costs less than the matmuls that it saves."""
    if not internals.may_read(labels):
        return x, labels
    places = labels.flatten().ne(ignored).nonzero().squeeze(1)
    if not 0 < len(places) < 0.97 * labels.numel():
        return x, labels
    return x.flatten(0, -2).index_select(0, places), labels.flatten()[places]


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, options: dict[str, Any]
) -> Tensor:
    function = _in_long_chunks if internals.needs_gradient([weight]) else linear_cross_entropy
    loss: Tensor = function(x, weight, labels, bias, **options)
    return loss


def _alias(weight: Tensor) -> Tensor:
    """It may be frozen later, or its adapter switched off."""
    if type(weight) not in products.ORDINARY:
        return weight
    return weight.view_as(weight) if weight.requires_grad else weight.detach()
