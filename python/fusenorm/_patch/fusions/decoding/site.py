"""Decides for each call with a cache whether it is replayed, runs our kernels, or runs as written.

A step that has its proof runs the same kernels whether it has a graph yet or not. So a seed gives
the same tokens in the first call of `generate` as in any later one.
"""

import collections
import functools
import math
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._graphs import Refusal, forms, guards, pools
from fusenorm._graphs.passes import Call, autocast_for
from fusenorm._graphs.replay import Graph
from fusenorm._linear import few
from fusenorm._patch.fusions.decoding import beams, caches, encoders, steps
from fusenorm._patch.fusions.decoding.steps import Forward, Step
from fusenorm._patch.fusions.graphs import layers, site
from fusenorm._patch.fusions.graphs.proof import Proof
from fusenorm._patch.fusions.padding import promises
from fusenorm._patch.fusions.padding.arguments import is_cache, is_new_cache
from fusenorm._patch.runtime.state import MARK, record_of
from fusenorm._torch import internals

_DECODERS = "decoder_input_ids", "decoder_inputs_embeds"
_TOKENS = "input_ids", "inputs_embeds", *_DECODERS
_MOST_SIZES = 256
_STEPS_A_CHECK = 16  # where only another thread could change the model
_CALLS_BEFORE = 3  # a capture takes as long as a few eager steps
_TOO_LONG = "their cache is longer than the model's table of positions"
_THREADS = "another thread is generating, which a capture would disturb"


def answer(
    forward: Forward, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    if torch.is_grad_enabled() or few.thread.is_on or (name := caches.name_in(kwargs)) is None:
        return None
    cache = kwargs[name]
    has_encoder = caches.is_a_pair(cache) and getattr(model.config, "is_encoder_decoder", False)
    tokens = map(kwargs.get, _DECODERS) if has_encoder else (*args[:1], *map(kwargs.get, _TOKENS))
    x = next((x for x in tokens if x is not None), None)
    if not (isinstance(x, Tensor) and may_replay(model, x)):
        return None
    if not is_cache(cache) or is_new_cache(caches.growing(cache)):
        return None
    try:
        if reason := site.watcher(x) or _unusual(model, x, args, kwargs):
            raise Refusal(reason)
        mask = kwargs.get(mask_name := steps.mask_name(has_encoder))
        apart = name, mask_name, *(encoders.OUTPUTS, encoders.MASK) * has_encoder
        others = {n: value for n, value in kwargs.items() if n not in apart}
        step = Step(args, others, name, None if mask is None else mask.dtype)
        decoder = vars(model)[MARK].kept(Decoder)
        result, reason = decoder.run(model, forward, step, x, kwargs, has_encoder)
    except Refusal as refusal:
        result, reason = None, str(refusal)
    count(model, reason)
    return result


def may_replay(model: Module, x: Tensor) -> bool:
    record = record_of(model)
    return record is not None and record.settings.graphs and x.device.type in pools.KINDS


def count(model: Module, reason: str) -> None:
    """A step that was replayed has no reason."""
    tally = vars(model)[MARK].tally
    if reason:
        tally.eager[f"decoding steps: {reason}"] += 1
    else:
        tally.replayed += 1


def _unusual(model: Module, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    if x.shape[1:2] != (1,):
        return "they are given several tokens at once"
    if len(args) > 1 or kwargs.get("labels") is not None:
        return "they are given labels, or more than their tokens without a keyword"
    if promises.shows_records(model, kwargs):
        return "they return each layer's results"
    for mask in kwargs.get("attention_mask"), kwargs.get("decoder_attention_mask"):
        plain = type(mask) is Tensor and internals.is_plain(mask) and mask.device == x.device
        if not (mask is None or (plain and mask.dim() == 2)):
            return "their mask is no 2-D tensor"
    return ""


class Decoder:
    """One model's graphs, by its state and by the kind of call."""

    def __init__(self) -> None:
        self._states, self._lock = layers.Layer(steps.State), threading.Lock()
        self._proofs: dict[object, Proof] = {}
        self._calls: collections.Counter[object] = collections.Counter()
        self._longest = math.inf  # the cache for which its graphs are right

    def run(
        self,
        model: Module,
        forward: Forward,
        step: Step,
        x: Tensor,
        kwargs: dict[str, Any],
        has_encoder: bool,
    ) -> tuple[object, str]:
        """The result, and why it is not from a graph. Raises Refusal with nothing changed."""
        held = caches.held(cache := kwargs[step.cache])
        if held.refusal:
            raise Refusal(held.refusal)
        autocast, inputs = autocast_for(x), list[Tensor]()
        own, real = caches.growing(cache) if has_encoder else cache, [cache]
        shape = held.shape(own, x.device, autocast)
        if has_encoder:
            across = encoders.across(cache)
            step = step._replace(encoded=across.read(cache, kwargs, x, held.is_sealed))
            shape = shape._replace(across=across.layers)
            real.append(kwargs[encoders.OUTPUTS][0])
        try:
            bound = functools.partial(self._bound, held.length)
            bound(self._longest)
            given = step, held.prepare(own, kwargs.get(steps.mask_name(has_encoder)))
            function = functools.partial(steps.function_of, model, forward, shape, bound)
            call = Call(function, forms.form_of(given, inputs), False, autocast)
            size = shape, guards.settings(), *call[1:], forms.kinds_of(inputs)
            again = _again_once if shape.states else _again
            result, reason = again(held, model, size, call, inputs), ""
            if result is None:
                with self._lock:
                    graph = self._graph(held, model, size, call, inputs, bool(shape.states))
                if isinstance(graph, str):
                    result, reason = steps.run(model, forward, shape, bound, given)[0], graph
                else:
                    result = graph(call, inputs)[0]
        except Refusal as refusal:
            held.refusal = str(refusal)
            raise
        held.advance(own)
        if held.beams > 1:
            beams.expect(cache, held)
        return result.with_given(*real), reason

    def _bound(self, length: int, longest: float) -> None:
        self._longest = min(self._longest, longest)
        if length > longest:
            raise Refusal(_TOO_LONG)

    def _graph(
        self,
        held: caches.Held,
        model: Module,
        size: object,
        call: Call,
        inputs: list[Tensor],
        has_states: bool,
    ) -> Graph | str:
        """Or why there is none for now, although the step has its proof."""
        state = self._states.state(model)
        assert isinstance(state, steps.State)
        held.state = weakref.ref(state)
        if graph := state.graph(size):
            return graph
        if size not in self._calls and len(self._calls) >= _MOST_SIZES:
            raise Refusal(site.MANY)
        if any(tensor.device != inputs[-1].device for tensor in inputs):
            raise Refusal("their inputs are on several devices")
        self._calls[size] += 1
        if has_states:  # which must stay as they are until nothing can refuse the step
            step, places = forms.built(call.form, inputs)
            forms.form_of((step, places.without_states()), inputs := [])
        state.prove(size, model, call, inputs, self._proofs)
        if has_states and size not in state.tried:  # its proof may be that of another size
            steps.try_out(call, forms.built(call.form, inputs))
            state.tried.add(size)
        if self._calls[size] < _CALLS_BEFORE:
            return site.NEW
        with caches.capturing:
            if caches.others_decode():
                return _THREADS
            if not (pool := pools.pool_for(inputs[0].device)).has_room(1):
                return site.FULL
            state.keep(size, graph := state.captured(size, pool, call, inputs))
        return graph


def _again(held: caches.Held, model: Module, size: object, call: Call, inputs: list[Tensor]) -> Any:
    """The result from the state that the step before has found, if the model is still in it.

    Checking that takes half as long as a step. So the GPU starts first, and works meanwhile.
    """
    state: layers.State | None = held.state()
    if state is None or not state.snapshot.is_of(model):
        return None
    if not (held.is_sealed or state.snapshot.has_its_memory()) or not (graph := state.graph(size)):
        return None
    result = graph(call, inputs)[0]
    is_brief = held.is_sealed and held.steps % _STEPS_A_CHECK
    return result if (state.snapshot.has_its_memory() if is_brief else state.holds()) else None


def _again_once(
    held: caches.Held, model: Module, size: object, call: Call, inputs: list[Tensor]
) -> Any:
    """The same for a step that updates states in place, and so must be checked before it starts."""
    state: layers.State | None = held.state()
    if state is None or not state.snapshot.is_of(model):
        return None
    if not (state.snapshot.has_its_memory() if held.is_sealed else state.holds()):
        return None
    if not (graph := state.graph(size)):
        return None
    result = graph(call, inputs)[0]
    # Another thread's change counts as made after this step.
    if held.is_sealed and not held.steps % _STEPS_A_CHECK and not state.holds():
        held.state = lambda: None
    return result
