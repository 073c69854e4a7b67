"""The two passes of a function, as a rehearsal runs them and a capture records them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

from fusenorm._graphs import Refusal, forms
from fusenorm._linear import accumulation
from fusenorm._torch import checkpoints, internals

# It gets stand-ins for the weights, by their ids, and returns a function of the arguments. That
# returns a pair: its result, and further tensors that seldom get a gradient.
Function = Callable[[Mapping[int, Tensor]], Callable[[Any], tuple[object, object]]]


class Tapped(NamedTuple):
    """A function's result, with a tensor that it has computed on the way, or None."""

    result: Any
    tap: Any


def autocast_for(x: Tensor) -> torch.dtype | None:
    return torch.get_autocast_dtype(x.device.type) if internals.is_autocast(x) else None


class Call(NamedTuple):
    function: Function
    form: forms.Form  # of the arguments
    trains: bool
    autocast: torch.dtype | None

    @contextlib.contextmanager
    def modes(self, device: torch.device) -> Iterator[None]:
        """Without autocast's cache of weights, whose copies a replay would not renew."""
        narrows = torch.autocast(device.type, self.autocast, self.autocast is not None, False)
        with torch.set_grad_enabled(self.trains), narrows:
            yield


class Passes:
    """They run on tensors of their own, so no hook and no history of the real ones takes part.

    Attributes:
        leaves: The inputs, and then the weights that train.
        outputs: The new tensors among the results. `form` counts the inputs before them.
        roots: Those of the result itself that take a gradient, by their places in `outputs`.
        inner: The roots that the first one is computed from. Zeros there equal no seed.
        tap: The last of the roots, if that is a `Tapped` result's tap.
        factors: The matmuls that are left to run: each with the place of its weight in `leaves`.
    """

    def __init__(self, call: Call, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        self._call, self._inputs = call, inputs
        self._weights = {id(weight): Parameter(weight.detach()) for weight in weights}
        self._function = call.function(self._weights)

    def forward(self, buffer: Callable[[Tensor], Tensor]) -> None:
        call = self._call
        given = [buffer(x).requires_grad_(call.trains and x.requires_grad) for x in self._inputs]
        self.leaves = [*given, *self._weights.values()]
        # The checkpoint holds the function, which therefore must not hold the results.
        function = self._function

        def run(*tensors: Tensor) -> tuple[object, object]:
            results = function(arguments := forms.built(call.form, tensors))
            if forms.form_of(arguments, list(tensors)) != call.form:
                raise Refusal("it writes to a container that it is given")
            return results

        with call.modes(given[0].device), checkpoints.keeping_nothing():
            # Whoever replays the backward pass first sets the generator back.
            options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
            result, others = checkpoint(run, *given, **options) if call.trains else run(*given)
        tensors = list(given)
        main, count = forms.form_of(result, tensors), len(tensors) - len(given)
        self.form = tuple, (main, forms.form_of(others, tensors))
        self.outputs = tensors[len(given) :]
        self.roots = [place for place in range(count) if self.outputs[place].requires_grad]
        edges = _edges_before(self.outputs[self.roots[0]]) if self.roots[1:] else set()
        self.inner = [p for p in self.roots if _edge_of(self.outputs[p]) in edges]
        self.tap = None
        if isinstance(result, Tapped) and getattr(result.tap, "requires_grad", False):
            self.tap = self.roots[-1] if self.roots else -1
            if self.tap not in self.inner or self.outputs[self.tap] is not result.tap:
                raise Refusal("what is recorded of it does not enter its result")

    def backward(self, buffer: Callable[[Tensor], Tensor]) -> None:
        roots = [self.outputs[place] for place in self.roots]
        self.seeds = [buffer(root) for root in roots]
        with torch.autograd.set_multithreading_enabled(False), accumulation.postponing() as left:
            found = gradients(roots, self.leaves, self.seeds)
        places = {id(leaf): place for place, leaf in enumerate(self.leaves)}
        if not all(id(weight) in places for weight, _, _ in left):
            raise Refusal("it trains a weight that is not its own")
        self.factors = [(places[id(weight)], dy, rows) for weight, dy, rows in left]
        # Laid out as their leaves, they can all be copied out in one kernel and then be kept.
        self.gradients = [
            g if g is None or g.stride() == x.stride() else torch.empty_like(x).copy_(g)
            for x, g in zip(self.leaves, found, strict=True)
        ]


def _edge_of(x: Tensor) -> tuple[object, int]:
    return x.grad_fn, x.output_nr


def _edges_before(y: Tensor) -> set[tuple[object, int]]:
    nodes, edges = [y.grad_fn], set[tuple[object, int]]()
    for node in nodes:
        new = {*getattr(node, "next_functions", ())} - edges
        nodes += [edge[0] for edge in new]
        edges |= new
    return edges - {(None, 0)}


def gradients(
    roots: Sequence[Tensor], leaves: Sequence[Tensor], seeds: Sequence[Tensor]
) -> list[Tensor | None]:
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    anew = torch.is_grad_enabled() and internals.is_in_backward()
    found = iter(torch.autograd.grad(roots, wanted, seeds, create_graph=anew, allow_unused=True))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]
