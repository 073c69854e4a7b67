"""What stands for a head's logits between the head and the loss, in a rewritten `forward`.

It notes the steps that the code takes, so that the loss can take them in its kernel. Whoever needs
the tensor gets it, computed as written.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._dispatch.op import OPS
from fusenorm._linear import products
from fusenorm._ops.loss.functions import linear_cross_entropy
from fusenorm._ops.loss.in_place import cross_entropy
from fusenorm._ops.loss.linear_loss import chunks
from fusenorm._patch.fusions.embedding import of_head
from fusenorm._patch.fusions.linear import products_of, project
from fusenorm._patch.runtime.guards import bypassable, has_hooks
from fusenorm._patch.runtime.state import ran_unfused, record_of
from fusenorm._torch import internals

WATCHED = "its head has hooks or is offloaded or sharded, so it is called once for the whole logits"

# Each chunk rewrites the weight's gradient. Half as many save 1% of a step with a large head, for
# memory that is small beside the layers'.
_in_long_chunks = OPS["linear_cross_entropy"]._variant(long_chunks=True)


def drops(module: torch.nn.Module) -> bool:
    record = record_of(module)
    return record is not None and not record.settings.keep_logits


def is_watched(head: Any) -> bool:
    parts = list(head.modules())
    wrapped = [m for m in parts if "forward" in m.__dict__ and bypassable(m) is None]
    return len(wrapped) > 0 or has_hooks(*parts)


def is_ordinary(x: Any) -> bool:
    return type(x) is Tensor and x.dtype in FLOAT_DTYPES and x.dim() > 0 and not x.is_nested


def begin(module: Any, name: str, has_steps: bool, inference: bool, x: Any) -> Any:
    """In place of `module.name(x)`."""
    if not (has_steps or drops(module)):
        return _projected(module, name, inference, x)
    head = _Head(module, name, inference, products.settle(x))
    if not head.drops or not is_ordinary(head.x) or is_watched(getattr(module, name)):
        head.result()
    return Logits(head, _Steps()) if is_ordinary(head.source()) else head.result()


def _projected(module: Any, name: str, inference: bool, x: Any) -> Any:
    return of_head(module, name, project(module, name, inference, x))


class _Head:
    """One call of a head."""

    def __init__(self, module: Any, name: str, inference: bool, x: Any) -> None:
        self.module, self.name, self.inference, self.x = module, name, inference, x
        self.drops = drops(module)
        self.logits: Any = None
        self.has_loss = False

    def result(self) -> Any:
        if self.logits is None:
            self.logits = _projected(self.module, self.name, self.inference, self.x)
        return self.logits

    def source(self) -> Any:
        return self.x if self.logits is None else self.logits

    def classes(self) -> Any:
        if self.logits is not None:
            return self.logits.shape[-1]
        layer = getattr(self.module, self.name)
        return layer.weight.shape[0] if products.is_linear(layer) else layer.out_features

    def loss(self, rows: Tensor, labels: Tensor, reduction: Any, options: dict[str, Any]) -> Tensor:
        """`rows` are some of the source's."""
        if self.logits is not None:
            if self.drops:
                ran_unfused(self.module, WATCHED, warns=True)
            return cross_entropy(rows, labels, reduction=reduction, **options)
        found = products_of(self.module, (self.name,))
        if found and not found[0].adapters and type(found[0].weight) in products.ORDINARY:
            weight, bias, _ = found[0]
            function = (
                _in_long_chunks if internals.needs_gradient([weight]) else linear_cross_entropy
            )
            loss = function(rows, weight, labels, bias, reduction=reduction, **options)
            return of_head(self.module, self.name, loss)  # type: ignore[no-any-return]
        losses = self._losses_in_chunks(rows.reshape(-1, rows.shape[-1]), labels.flatten(), options)
        if reduction == "mean":
            return losses.sum() / labels.ne(options["ignore_index"]).sum()
        return losses.sum() if reduction == "sum" else losses

    def _losses_in_chunks(self, x: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
        """For an adapted or quantised head, whose own `forward` must run."""
        layer = getattr(self.module, self.name)

        def losses(x: Tensor, labels: Tensor) -> Tensor:
            return cross_entropy(layer(x), labels, reduction="none", **options)

        parts = chunks(len(x), self.classes(), x.device)
        return torch.cat([checkpoint(losses, x[p], labels[p], use_reentrant=False) for p in parts])


class _Steps(NamedTuple):
    """They make `scale * z`, or with a cap `cap * tanh(scale * z)`, of the selected rows."""

    indices: tuple[Any, ...] = ()
    scale: float = 1.0
    cap: float | None = None
    widened: bool = False
    flat: bool = False


class Logits:
    """Its methods are `Tensor`'s. One whose step the loss cannot take returns a tensor."""

    def __init__(self, head: _Head, steps: _Steps, make: Any = None) -> None:
        self.head, self._steps, self._make = head, steps, make
        self._tensor: Any = None

    def tensor(self) -> Any:
        if self._tensor is None:
            self._tensor = self.head.result() if self._make is None else self._make()
        return self._tensor

    def cross_entropy(self, labels: Tensor, reduction: Any, **options: Any) -> Tensor:
        _, scale, cap, _, _ = self._steps
        rows = self._rows()
        options |= (
            {"logit_scale": scale} if cap is None else {"logit_scale": scale * cap, "softcap": cap}
        )
        loss = self.head.loss(rows, labels.reshape(rows.shape[:-1]), reduction, options)
        return loss.reshape(labels.shape) if reduction == "none" else loss

    def _rows(self) -> Any:
        rows = self.head.source()
        for index in self._steps.indices:
            rows = rows[index]
        return rows

    def _then(self, step: Callable[[Any], Any], takes: bool = True, **changes: Any) -> Any:
        if not takes:
            return step(self.tensor())
        steps = self._steps._replace(**changes)
        return Logits(self.head, steps, lambda: step(self.tensor()))

    def _scaled(self, step: Callable[[Any], Any], number: Any, power: int) -> Any:
        if not isinstance(number, (int, float)) or not 1e-9 < number < 1e9:
            return step(self.tensor())
        if self._steps.cap is None:
            return self._then(step, scale=self._steps.scale * number**power)
        return self._then(step, cap=self._steps.cap * number**power)

    def __mul__(self, other: Any) -> Any:
        return self._scaled(lambda t: t * whole(other), other, 1)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._scaled(lambda t: t / whole(other), other, -1)

    def __getitem__(self, index: Any) -> Any:
        """Slices of the tokens, as in `logits[..., :-1, :]`."""
        parts = index if isinstance(index, tuple) else (index,)
        slices = [part for part in parts if isinstance(part, slice)]
        dots = [part for part in parts if part is Ellipsis]
        takes = len(slices) + len(dots) == len(parts) > 0 and not self._steps.flat
        if takes and (dots or len(parts) == len(self.shape)):
            last = parts[-1]
            takes = last is Ellipsis or (last.start is last.stop is last.step is None)
            takes = takes and (last is not Ellipsis or len(slices) < len(self.shape))
        return self._then(lambda t: t[index], takes, indices=(*self._steps.indices, index))

    def tanh(self) -> Any:
        return self._then(lambda t: t.tanh(), self._steps.cap is None, cap=1.0)

    def float(self) -> Any:
        return self._then(lambda t: t.float(), widened=True)

    def contiguous(self) -> Any:
        return self._then(lambda t: t.contiguous())

    def view(self, *sizes: Any) -> Any:
        return self._then(lambda t: t.view(*sizes), self._flattens(sizes), flat=True)

    def reshape(self, *sizes: Any) -> Any:
        return self._then(lambda t: t.reshape(*sizes), self._flattens(sizes), flat=True)

    def _flattens(self, sizes: tuple[Any, ...]) -> bool:
        if len(sizes) != 2 or sizes[1] != self.shape[-1]:
            return False
        return bool(sizes[0] == -1 or sizes[0] == math.prod(self.shape[:-1]))

    @property
    def shape(self) -> torch.Size:
        tokens = self._rows().shape[:-1]
        return torch.Size(
            [*([math.prod(tokens)] if self._steps.flat else tokens), self.head.classes()]
        )

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def device(self) -> Any:
        return self.head.source().device

    @property
    def dtype(self) -> Any:
        source = self.head.source()
        if self._steps.widened:
            return torch.float32
        narrows = self.head.logits is None and internals.is_autocast(source)
        return torch.get_autocast_dtype(source.device.type) if narrows else source.dtype


def whole(value: Any) -> Any:
    return value.tensor() if isinstance(value, Logits) else value


def returned(value: Any) -> Any:
    dropped = isinstance(value, Logits) and value.head.drops and value.head.has_loss
    return None if dropped else whole(value)


def tanh(function: Any, value: Any) -> Any:
    known = function is torch.tanh or function is torch.nn.functional.tanh
    return value.tanh() if known and isinstance(value, Logits) else function(whole(value))
