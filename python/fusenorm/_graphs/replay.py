"""The graphs of one function at one size, behind an ordinary node of autograd."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusenorm._dispatch import steering
from fusenorm._graphs import forms, passes
from fusenorm._graphs.guards import Snapshot
from fusenorm._graphs.passes import Call, Passes
from fusenorm._graphs.pools import Pool, Replay
from fusenorm._linear import accumulation, casts
from fusenorm._torch import internals

_CHANGED = (
    "a layer was changed after its forward pass, which fusenorm replayed from a graph, and this"
    " backward pass has to run it again. Call fusenorm.patch(model, graphs=False)."
)


def weights_of(snapshot: Snapshot) -> list[Tensor]:
    with internals.without_subclasses():
        return [tensor for tensor in snapshot.tensors() if tensor.requires_grad]


class Graph:
    """It may be replayed for as long as the snapshot holds.

    Attributes:
        others: The second of the function's results, with None for each tensor.
    """

    def __init__(
        self, pool: Pool, snapshot: Snapshot, call: Call, inputs: Sequence[Tensor]
    ) -> None:
        self.pool, self.snapshot = pool, snapshot
        self._draws: bool | None = None  # from the generator, as its first replay shows
        weights = weights_of(snapshot) if call.trains else []
        both = Passes(call, inputs, weights)
        with steering.trace() as self._calls:
            self._forward, _ = pool.capture(lambda: both.forward(pool.buffer))
        self._form, self.roots, self.tap = both.form, both.roots, both.tap
        self._inner = both.inner
        blanks: list[Any] = [None] * (len(inputs) + len(both.outputs))
        self.others = forms.built(both.form[1][1], blanks)
        self.constant = [not y.requires_grad for y in both.outputs]
        self._inputs = [pool.borrowed(x) for x in both.leaves[: len(inputs)]]
        self._outputs = [pool.borrowed(y) for y in both.outputs]
        self._backward: Replay | None = None
        # Which of the inputs and the weights get a gradient.
        self._used = [False] * len(both.leaves)
        if self.roots:
            self._backward, _ = pool.capture(lambda: both.backward(pool.buffer))
            self._seeds = [pool.borrowed(seed) for seed in both.seeds]
            self._plan_gradients(both)
        pairs = zip(weights, self._used[len(inputs) :], strict=True)
        self._weights = [weakref.ref(weight) for weight, used in pairs if used]

    def _plan_gradients(self, both: Passes) -> None:
        """Each is noted by its place among the inputs and the weights that get one."""
        borrowed, count = self.pool.borrowed, len(self._inputs)
        found = {place: g for place, g in enumerate(both.gradients) if g is not None}
        for place in (*found, *[place for place, _, _ in both.factors]):
            self._used[place] = True
        ranks = list(itertools.accumulate([True] * count + self._used[count:], initial=0))
        self._of_inputs = {p: borrowed(g) for p, g in found.items() if p < count}
        self._of_weights = {ranks[p]: borrowed(g) for p, g in found.items() if p >= count}
        self._factors = [(ranks[p], borrowed(dy), borrowed(x)) for p, dy, x in both.factors]

    def seconds(self, inputs: Sequence[Tensor]) -> float:
        """Of the forward pass on the device."""
        with drawing_from(self.pool.generator, self.pool.generator.get_state()), self.pool.turn():
            return self.pool.seconds(lambda: self._run(self._forward, self._inputs, inputs))

    def __call__(self, call: Call, inputs: Sequence[Tensor]) -> Any:
        """The function's pair of results."""
        for calls in steering.thread.traces:
            calls.append(steering.traced("replay", inputs[0].device.type, *inputs))
            calls += self._calls
        if not call.trains:
            return forms.built(self._form, [*inputs, *self.forward(inputs)])
        weights = map(weakref.ref.__call__, self._weights)
        outputs = _apply((self, call), *internals.savable(tuple(inputs)), *weights)
        if self.tap is not None:
            outputs = [*_join(self.tap, *outputs[: self.tap + 1]), *outputs[self.tap :]]
        return forms.built(self._form, [*inputs, *outputs])

    def remembered(self, inputs: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """The forward pass; and the generator's state before it, if it has drawn from that."""
        state = None if self._draws is False else self.pool.generator.get_state()
        outputs = self.forward(inputs)
        if state is not None and self._draws is None:
            self._draws = not state.equal(self.pool.generator.get_state())
        return outputs, state if self._draws else None

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        with self.pool.turn():
            self._run(self._forward, self._inputs, inputs[: len(self._inputs)])
            return tuple([y.clone() for y in self._outputs])

    def backward(self, saved: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor | None]:
        assert self._backward is not None
        count = len(self._inputs)
        with self.pool.turn():
            self._run(self._backward, [*self._inputs, *self._seeds], [*saved[:count], *seeds])
            found = {place: gradient.clone() for place, gradient in self._of_inputs.items()}
            found |= _taken_out(self._of_weights, saved)
            for place, dy, rows in self._factors:
                if (part := accumulation.gradient(saved[place], dy, rows)) is not None:
                    found[place] = part + found[place] if place in found else part
        return list(map(found.get, range(len(saved))))

    def eagerly(
        self, call: Call, saved: Sequence[Tensor], seeds: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """For a second derivative, batched gradients, or other roots than the graph has."""
        leaves, outputs = self.recomputed(call, saved)
        return _gradients(outputs, leaves, seeds)

    def recomputed(self, call: Call, saved: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves and the outputs of an eager call."""
        if not self.snapshot.holds():
            raise RuntimeError(_CHANGED)
        count = len(self._inputs)
        with call.modes(saved[0].device), steering.unsteered():
            # A view's gradient is this call's share alone, and fires none of the user's hooks.
            leaves = [tensor.view_as(tensor) for tensor in saved]
            weights = dict(zip(map(id, saved[count:]), leaves[count:], strict=True))
            tensors = leaves[:count]
            forms.form_of(call.function(weights)(forms.built(call.form, tensors)), tensors)
        return leaves, tensors[count:]

    def completed(self, seeds: dict[int, Tensor]) -> list[Tensor] | None:
        """One for each root; or None, if the backward graph does not serve these."""
        if [*seeds] == self.roots:
            return [*seeds.values()]
        if {*seeds, *self._inner} != {*self.roots}:
            return None
        pairs = zip(self.roots, self._seeds, strict=True)
        return [seeds[place] if place in seeds else torch.zeros_like(like) for place, like in pairs]

    @staticmethod
    def _run(replay: Callable[[], None], buffers: list[Tensor], given: Sequence[Tensor]) -> None:
        internals.copy_each(buffers, list(given))
        replay()


def _gradients(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], seeds: Sequence[Tensor | None]
) -> list[Tensor | None]:
    roots = {y: seed for y, seed in zip(outputs, seeds, strict=True) if seed is not None}
    return passes.gradients([*roots], leaves, [*roots.values()])


def _taken_out(gradients: dict[int, Tensor], leaves: Sequence[Tensor]) -> dict[int, Tensor]:
    """Adds each to its `.grad` where autograd would, and copies the others. Each is one kernel."""
    places = gradients if accumulation.may_add() else ()
    sums = {p: total for p in places if (total := accumulation.sum_of(leaves[p])) is not None}
    if sums:
        internals.add_each(list(sums.values()), [gradients[place] for place in sums])
    others = [place for place in gradients if place not in sums]
    return dict(zip(others, internals.copies([gradients[place] for place in others]), strict=True))


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: tuple[Graph, Call], *tensors: Tensor) -> tuple[Tensor, ...]:
        graph, ctx.call = both
        ctx.graph, ctx.count, own = graph, len(tensors), graph.snapshot.tensors()
        with internals.without_subclasses():
            # The backward graph reads this memory, even if the weights have been moved by then.
            ctx.memory = [*map(Tensor.untyped_storage, own), *casts.lenders]
            frozen = [t for t in own if not (t.requires_grad or t.is_inference())]
        ctx.save_for_backward(*tensors, *frozen)  # so that writing to them is an error
        outputs, ctx.state = graph.remembered(tensors)
        ctx.mark_non_differentiable(*[y for y, c in zip(outputs, graph.constant, strict=True) if c])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        graph: Graph = ctx.graph
        saved = ctx.saved_tensors[: ctx.count]
        memory = ctx.memory  # which lives until this returns
        ctx.memory = memory if internals.keeps_graph() else None
        if graph.tap is not None:
            seeds = _from_outside(ctx, graph.tap, seeds)
        given = {place: seed for place, seed in enumerate(seeds) if seed is not None}
        if not given:
            return (None,) * (1 + len(saved))
        plain = not (torch.is_grad_enabled() or internals.is_observed())
        plain = plain and all(map(internals.is_plain, given.values()))
        with drawing_from(graph.pool.generator, ctx.state):
            if plain and (complete := graph.completed(given)):
                return None, *graph.backward(saved, complete)
            return None, *graph.eagerly(ctx.call, saved, seeds)


class Joined(torch.autograd.Function):
    """Puts a tap before the other outputs in autograd's graph, where it is in the eager call.

    A hook on the tap, or `autograd.grad`, must find the gradient that comes through the rest of the
    layer. That part is computed only for them, and is taken off again before the graph adds it.
    """

    @staticmethod
    def forward(ctx: Any, place: int, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.tap, ctx.node = outputs[place], outputs[place].grad_fn
        results = tuple([y.detach() for y in outputs[:place]])
        pairs = zip(results, outputs, strict=False)
        ctx.mark_non_differentiable(*[result for result, y in pairs if not y.requires_grad])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        tap, node, place, part = ctx.tap, ctx.node, len(seeds), None
        is_seen = tap.retains_grad or internals.has_tensor_hooks(tap)
        if (is_seen or not internals.fills_every_grad()) and any(s is not None for s in seeds):
            with drawing_from(node.graph.pool.generator, node.state):
                _, outputs = node.graph.recomputed(node.call, node.saved_tensors[: node.count])
            (part,) = _gradients(outputs[:place], outputs[place : place + 1], seeds)
        node.shown = internals.backward_pass(), part
        return None, *seeds, part


def _from_outside(
    ctx: Any, tap: int, seeds: tuple[Tensor | None, ...]
) -> tuple[Tensor | None, ...]:
    """Without the part of the tap's gradient that `Joined` has shown."""
    seed, (number, part) = seeds[tap], vars(ctx).pop("shown", (None, None))
    if seed is None or part is None or number != internals.backward_pass():
        return seeds
    return *seeds[:tap], seed - part, *seeds[tap + 1 :]


_apply, _join = internals.direct_apply(Replayed), internals.direct_apply(Joined)


@contextlib.contextmanager
def drawing_from(generator: torch.Generator, state: Tensor | None) -> Iterator[None]:
    """Afterwards the generator is as it was before. Without a state this does nothing."""
    before = None if state is None else generator.get_state()
    try:
        if state is not None:
            generator.set_state(state)
        yield
    finally:
        if before is not None:
            generator.set_state(before)
