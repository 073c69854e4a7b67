"""Decides for each call of a layer whether it runs eagerly, is captured, or is replayed."""

import contextlib
import dataclasses
import functools
import math
import threading
import time
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from fusenorm._dispatch import steering
from fusenorm._graphs import Refusal, forms, guards, pools, sizes
from fusenorm._graphs.passes import Call, autocast_for
from fusenorm._graphs.replay import Graph
from fusenorm._linear import casts, few
from fusenorm._patch.analysis.loops import place_of_layer
from fusenorm._patch.fusions.graphs import caches, layers, records
from fusenorm._patch.fusions.graphs.layers import CHECKPOINT, Layer
from fusenorm._patch.fusions.graphs.proof import Proof
from fusenorm._patch.probing import twins
from fusenorm._patch.runtime import guards as watchers
from fusenorm._patch.runtime.state import record_of
from fusenorm._torch import checkpoints, internals

NEW = "their size had not come often enough yet"
_BUSY = "the GPU limits their size, and not the host"
FULL = "too little of the GPU's memory is free"
MANY = "their model has as many graphs as we keep"
_DOUBT = 1.25  # of an estimate from another size
_MOST_SIZES, _MOST_COUNTED = 48, 512


@dataclasses.dataclass(eq=False)
class _Size:
    """What is known of one kind of call, whichever layer gets it."""

    calls: int = 0  # of the whole stack
    latest: object = None  # the one that was counted last
    host: float = math.inf  # the seconds of the quickest eager call of a layer
    pays: bool | None = None


class _Stack:
    def __init__(self) -> None:
        self.sizes: dict[object, _Size] = {}
        self.layers: weakref.WeakKeyDictionary[Module, Layer] = weakref.WeakKeyDictionary()
        self.captured = 0  # sizes
        self.busy_from: dict[object, float] = {}  # by the kind of call: the tokens that cannot pay
        self.largest = 0  # elements of a first argument
        self.caller = threading.get_ident()
        self.has_callers = False  # on several threads


class Replays:
    """One call of the `forward` that has the loop."""

    def __init__(self, module: Module) -> None:
        self._module, self._is_on, self._is_first = module, True, True
        self._obstacle, self._has_empty_cache = "", False
        self._thread: layers.Thread = None
        self._busy: object = None  # the class of a layer that the GPU limits in this call

    def call(self, /, *call: Any, **kwargs: Any) -> Any:
        """`call` is the layer with its arguments, after any sites that it goes through."""
        if internals.is_dynamo_compiling() or not self._is_on:
            return call[0](*call[1:], **kwargs)
        place = place_of_layer(call)
        layer, args = call[place], call[place + 1 :]
        x: Any = args[0] if args else next(iter(kwargs.values()), None)
        record, size = record_of(self._module), None
        if self._is_first:
            self._begin(x, [*args, *kwargs.values()])
        if record is None or not self._is_on:
            return call[0](*call[1:], **kwargs)
        # These calls are never replayed, so they must not pay for the checks below.
        obstacle = self._obstacle or (type(layer) is self._busy and _BUSY)
        if obstacle := obstacle or (watchers.has_own_hooks(layer) and layers.HOOKED):
            record.tally.eager[obstacle] += 1
            return call[0](*call[1:], **kwargs)
        try:
            recomputes = _is_checkpointed(layer, x, call[0] if place else None, self._module)
            if recomputes and self._recorded and _is_reentrant(layer):
                raise Refusal(records.RECORDED)  # and what it records there has no gradient
            given, cache = caches.taken_out(args, kwargs, self._has_empty_cache, recomputes)
            inputs: list[Tensor] = []
            function = functools.partial(layers.function_of, layer)
            form = forms.form_of((given, self._recorded), inputs)
            work = Call(function, form, torch.is_grad_enabled(), autocast_for(x))
            kinds = forms.kinds_of(inputs)
            size = self._size((type(layer), recomputes, self._settings, *work[1:], kinds))
            graph = self._graph(layer, size, work, inputs, recomputes)
            caches.require_empty(cache, graph.others)
        except Refusal as reason:
            record.tally.eager[str(reason)] += 1
        else:
            record.tally.replayed += 1
            if work.trains and not recomputes:  # the caller may then overwrite what it has passed
                inputs = [tensor.clone() if tensor.requires_grad else tensor for tensor in inputs]
            (result, logits), uses = graph(work, inputs)
            caches.fill(cache, uses)
            if self._recorded:
                records.fill(layer, args, result, logits)
            return result
        start = time.perf_counter()
        # Until it is captured, a size keeps no more than its replay will.
        waits = size is not None and size.pays is not False
        self._busy = None if waits or size is None else type(layer)
        with checkpoints.keeping_nothing() if waits else contextlib.nullcontext():
            result = call[0](*call[1:], **kwargs)
        if size is not None:
            size.host = min(size.host, time.perf_counter() - start)
        return result

    def _begin(self, x: object, values: list[object]) -> None:
        """Finds out what holds for all the layers."""
        record, self._is_first, self._is_on = record_of(self._module), False, False
        if record is None or not record.settings.graphs or not isinstance(x, Tensor):
            return
        if x.device.type not in pools.KINDS or x.is_nested or not x.dim() or twins.is_isolated():
            return
        if few.thread.is_on:  # a decoding step is replayed whole
            return
        self._is_on = True
        self._has_empty_cache = any(map(caches.is_empty, values))
        self._recorded = records.wanted()
        self._obstacle = _obstacle(x, values, self._recorded)
        if self._obstacle:
            return
        stack, pool = record.kept(_Stack), pools.living(x.device)
        stack.has_callers |= stack.caller != threading.get_ident()
        # A batch that is larger than any before may need the pool's memory.
        if x.numel() > stack.largest > 0 and pool and not pool.has_room(x.numel() / stack.largest):
            stack.layers.clear()
        stack.largest = max(stack.largest, x.numel())
        self._proofs: dict[object, Proof] = {}
        self._stack, self._token = stack, object()

    @functools.cached_property
    def _settings(self) -> tuple[object, ...]:
        return guards.settings(), *[copies.number for copies in casts.lenders]

    def _size(self, key: object) -> _Size:
        known = self._stack.sizes
        if (size := known.get(key)) is None:
            if len(known) >= _MOST_COUNTED:
                known = self._stack.sizes = {k: size for k, size in known.items() if size.pays}
            size = known[key] = _Size()
        if size.latest is not self._token:
            size.calls, size.latest = size.calls + 1, self._token
        return size

    def _graph(
        self, layer: Module, size: _Size, work: Call, inputs: list[Tensor], recomputes: bool
    ) -> Graph:
        stack = self._stack
        if size.pays is False:
            raise Refusal(_BUSY)
        if size.calls < (2 if stack.captured else 3):
            raise Refusal(NEW)
        x, kind = inputs[0], (type(layer), work.trains, recomputes)
        tokens = x.shape[:-1].numel()
        is_slow = sizes.least_seconds(tokens, x.shape[-1]) > size.host
        if size.pays is None and (is_slow or tokens >= stack.busy_from.get(kind, math.inf)):
            size.pays = False  # without a trial, which takes time and the pool's memory
            raise Refusal(_BUSY)
        if size.pays is None and stack.captured >= _MOST_SIZES:
            raise Refusal(MANY)
        if checkpoints.has_hooks() or not all(map(internals.is_plain, inputs)):
            raise Refusal("their tensors are no plain ones, or are saved through hooks")
        own = stack.layers.get(layer) or stack.layers.setdefault(layer, Layer())
        state = own.state(layer)
        if graph := state.graph(size):
            return graph
        if stack.has_callers:
            raise Refusal("several threads call their model, which a capture would disturb")
        pool = pools.pool_for(inputs[0].device)
        if not pool.has_room(1):
            raise Refusal(FULL)
        state.prove(size, layer, work, inputs, self._proofs)
        self._thread = self._thread or twins.new_thread()
        graph = state.captured(size, pool, work, inputs, self._thread)
        if size.pays is None:
            # Without a checkpoint, the graph's recomputation is work that the eager call has not.
            margin = 2.2 if work.trains and not recomputes else 1.1
            share = margin * graph.seconds(inputs) / size.host
            size.pays = share < 1
            stack.captured += size.pays
        if not size.pays:
            # The GPU's time falls no faster than the tokens, but for attention's part.
            stack.busy_from[kind] = tokens * min(1, max(_DOUBT / share, 0.5))
            del graph, pool
            pools.release(x.device)
            raise Refusal(_BUSY)
        state.keep(size, graph)
        return graph


def _obstacle(x: Tensor, values: list[object], recorded: records.Names) -> str:
    if x.shape[:-1].numel() > sizes.most_tokens(x.shape[-1]):
        return _BUSY
    if any(map(caches.is_filled, values)):
        return caches.USED
    return _observer(x) if records.can_serve(recorded) else records.RECORDED


def watcher(x: Tensor) -> str:
    """Who has to see this call run, if anyone does."""
    return records.RECORDED if records.wanted() else _observer(x)


def _observer(x: Tensor) -> str:
    if internals.has_global_hooks():
        return records.RECORDED
    watched = internals.is_observed() or torch.is_anomaly_enabled() or steering.thread.priorities
    if watched or internals.is_in_backward() or not internals.may_read(x):
        return "a mode, a transform, a priority or another capture has to see their operators"
    return ""


def _is_reentrant(layer: Module) -> bool:
    options = getattr(layer.__dict__.get(CHECKPOINT), "keywords", {})
    return bool(options.get("use_reentrant", True))


def _is_checkpointed(layer: Module, x: Tensor, caller: object, module: Module) -> bool:
    """transformers' layers checkpoint themselves, and diffusers' are handed to a function."""
    fields = layer.__dict__
    if caller is not None and caller is module.__dict__.get(CHECKPOINT):
        function = caller
    elif fields.get("gradient_checkpointing") and layer.training and torch.is_grad_enabled():
        function = fields.get(CHECKPOINT)
    else:
        return False
    plain = isinstance(function, functools.partial) and function.func is checkpoint
    options = getattr(function, "keywords", {})
    if plain and {*options} <= {"use_reentrant"}:
        if options.get("use_reentrant", True) and not x.requires_grad:
            raise Refusal("a reentrant checkpoint gives no gradients, since its input takes none")
        return True
    if getattr(function, "__module__", "") == "diffusers.models.modeling_utils":
        return True
    raise Refusal("their checkpoints offload, or are selective")
