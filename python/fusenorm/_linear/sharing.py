"""One gradient for the input of several linear layers, accumulated in their matmuls.

Autograd would add the layers' gradients in passes of its own. Here each layer adds its part to a
common sum, and the last one that runs in a backward pass hands that sum to autograd.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from fusenorm._ops.products.sums import accumulate, sum_of_products
from fusenorm._torch import internals


class InputGradient:
    """The sum, during one backward pass."""

    rows: Any = None  # the input as a matrix, once a layer has needed it
    total: Tensor | None = None
    _adapters: tuple[tuple[int, Tensor, Tensor], ...] = ()

    def __init__(self, layers: int) -> None:
        self.waiting = layers

    def add(self, left: Tensor, right: Tensor) -> None:
        """This cannot wait, since a hook may update a weight as soon as that has its gradient."""
        self.total = accumulate(self.total, left, right)

    def add_whole(self, product: Tensor) -> None:
        self.total = product if self.total is None else self.total + product

    def add_adapter(self, dlow: Tensor, down: Tensor, start: int | None) -> None:
        """Adapters whose As were copied into one matrix wait, and then take one matmul."""
        if start is None:
            self.add(dlow, down)
        else:
            self._adapters += ((start, dlow, down),)

    def finish(self, shape: torch.Size) -> Tensor | None:
        """End a layer's turn. The last layer gets the sum."""
        self.waiting -= 1
        if self.waiting:
            return None
        if self._adapters:
            adapters = sorted(self._adapters, key=lambda adapter: adapter[0])
            dlows, downs = torch.cat([dlow for _, dlow, _ in adapters], 1), adapters[0][2]
            if dlows.shape[1] < downs.shape[0]:  # some layer is not in this pass
                downs = torch.cat([downs[n : n + dlow.shape[1]] for n, dlow, _ in adapters])
            self.add(dlows, downs)
        return self._sum(shape)

    def _sum(self, shape: torch.Size) -> Tensor | None:
        return None if self.total is None else self.total.view(*shape)


class TracedInputGradient(InputGradient):
    """A compiled graph accumulates inside one operator."""

    _factors: tuple[tuple[Tensor, Tensor], ...] = ()

    def add(self, left: Tensor, right: Tensor) -> None:
        self._factors = ((left, right), *self._factors)

    def _sum(self, shape: torch.Size) -> Tensor | None:
        left, right = [a for a, _ in self._factors], [b for _, b in self._factors]
        if left:
            self.add_whole(sum_of_products(left, right) if left[1:] else left[0] @ right[0])
        return super()._sum(shape)


class Siblings:
    """The autograd nodes of the layers that have one input."""

    def __init__(self) -> None:
        self.nodes: list[weakref.ref[object]] = []
        self._passes: dict[int, InputGradient] = {}

    def gradient_for(self, node: object) -> InputGradient:
        """The sum that this node adds to in the current backward pass."""
        # Compiled autograd, or a call of the node itself, runs it outside any pass.
        key = -1 if internals.is_dynamo_compiling() else internals.backward_pass()
        if key == -1:
            return InputGradient(1)
        gradient = self._passes.pop(key, None)
        if gradient is None:
            gradient = InputGradient(1)
            for reference in self.nodes:
                other = reference()
                if other is not node and other is not None and internals.will_run(other):
                    gradient.waiting += 1
        if gradient.waiting > 1:
            self._passes[key] = gradient
        return gradient
