"""What stands for a head's logits between the head and the loss, in a rewritten `forward`.

It notes the steps that the code takes, so that the loss can take them in its kernel. Whoever needs
the tensor gets it, computed as written.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._linear import products
from fusenorm._patch.fusions.loss import caps
from fusenorm._patch.fusions.loss.heads import Head, drops, is_watched, projected
from fusenorm._torch import internals


def is_ordinary(x: Any) -> bool:
    return type(x) is Tensor and x.dtype in FLOAT_DTYPES and x.dim() > 0 and not x.is_nested


def begin(
    module: Module, name: str, has_steps: bool, only_returns: bool, inference: bool, x: Any
) -> object:
    """In place of `module.name(x)`."""
    dropped = drops(module, only_returns)
    if not (has_steps or dropped):
        return projected(module, name, inference, x)
    head = Head(module, name, inference, dropped, products.settle(x))
    if not head.drops or not is_ordinary(head.x) or is_watched(head.layer):
        head.result()
    return Logits(head, _Steps()) if is_ordinary(head.source()) else head.result()


def shown(value: object) -> object:
    """For a step whose result the caller may get. The loss's gradient has to pass through that."""
    if not isinstance(value, Logits) or value.head.drops:
        return value
    old = value.head
    head = Head(old.module, old.name, old.inference, old.drops, old.x)
    head.logits, head.is_read = value.in_one_step(), True
    return Logits(head, _Steps())


class _Steps(NamedTuple):
    """They make `scale * z`, or with a cap `cap * tanh(scale * z)`, of the selected rows."""

    indices: tuple[Any, ...] = ()
    scale: float = 1.0
    cap: float | None = None
    widened: bool = False
    flat: bool = False


class Logits:
    """Its methods are `Tensor`'s. One whose step the loss cannot take returns a tensor."""

    def __init__(self, head: Head, steps: _Steps, make: Any = None) -> None:
        self.head, self._steps, self._make = head, steps, make
        self._tensor: Any = None

    def tensor(self) -> Any:
        self._tensor = self._computed()
        return self._tensor

    def in_one_step(self) -> Any:
        """`tensor`, where a soft cap is one step of autograd."""
        steps, z = self._steps, self.head.logits
        only_caps = not (steps.indices or steps.widened or steps.flat) and self._tensor is None
        if only_caps and steps.cap is not None and z is not None and caps.takes(z):
            self._tensor = caps.capped(z, steps.scale, steps.cap, self.head.give_up())
        return self.tensor()

    def _computed(self) -> Any:
        """Not kept, so that each step's result is freed by the next, as in the stock code."""
        if self._tensor is not None:
            return self._tensor
        self.head.is_read = True
        return self.head.result() if self._make is None else self._make()

    def cross_entropy(self, labels: Tensor, reduction: Any, **options: Any) -> Tensor:
        _, scale, cap, _, _ = self._steps
        rows = self._rows()
        options |= (
            {"logit_scale": scale} if cap is None else {"logit_scale": scale * cap, "softcap": cap}
        )
        loss = self.head.loss(rows, labels.reshape(rows.shape[:-1]), reduction=reduction, **options)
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
        return Logits(self.head, steps, lambda: step(self._computed()))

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
