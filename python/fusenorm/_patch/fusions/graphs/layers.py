"""One layer's graphs, for each state that the layer has been in."""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fusenorm._graphs import Refusal, forms
from fusenorm._graphs.guards import Snapshot
from fusenorm._graphs.passes import Call, Tapped
from fusenorm._graphs.pools import Pool
from fusenorm._graphs.replay import Graph
from fusenorm._patch.fusions.graphs import caches, proof, records
from fusenorm._patch.probing import twins
from fusenorm._patch.runtime import copies, guards
from fusenorm._patch.runtime.state import record_of

_Result = TypeVar("_Result")
Thread = ThreadPoolExecutor | None
# Training and evaluation, each with the adapters on and off.
_STATES_KEPT = 4
_REPLAYS_THAT_PAY, _MOST_WASTED = 4, 12
# As transformers and diffusers name it. GRPO makes it anew in each step, and the site reads it.
CHECKPOINT = "_gradient_checkpointing_func"
HOOKED = "they have hooks, as under FSDP or offloading"


def function_of(
    layer: Module, weights: Mapping[int, Tensor]
) -> Callable[[tuple[caches.Given, records.Names]], tuple[object, object]]:
    """It calls a copy of the layer with those weights, which does not checkpoint itself."""
    made = copies.as_it_stands(layer, lambda tensor: weights.get(id(tensor), tensor))
    if vars(made).get("gradient_checkpointing"):
        vars(made)["gradient_checkpointing"] = False
    made._forward_hooks.clear()  # they only record, and are called after the replay
    return functools.partial(_call, made)


def _call(layer: Module, given: tuple[caches.Given, records.Names]) -> tuple[object, object]:
    (args, kwargs), uses = caches.with_sink(given[0])
    with records.collecting(given[1]) as logits:
        result = layer(*args, **kwargs)
    return Tapped(result, logits[0] if logits else None), uses


class State:
    """By size: the graph, or why there is none.

    Attributes:
        replays: How often it has been of use.
    """

    IGNORED: tuple[str, ...] = (CHECKPOINT,)  # the attributes that cannot affect these calls

    def __init__(self, layer: Module) -> None:
        self._obstacle = self._obstacle_in(layer)
        self.snapshot = Snapshot(layer, self.IGNORED)
        if not self.snapshot.is_whole:
            self._obstacle = "they hold more objects than can be checked on each call"
        self._graphs: dict[object, Graph | str | None] = {}  # None, once it has its proof
        self._proofs: dict[object, proof.Proof | str] = {}
        self._further: list[Callable[[], bool]] = []  # what the proofs rest on
        self.replays = 0

    def _obstacle_in(self, layer: Module) -> str:
        parts = list(layer.modules())
        with records.collecting(()):  # so transformers' own hooks are idle
            return HOOKED if guards.has_hooks(*parts) else obstacle(parts)

    def holds(self) -> bool:
        return self.snapshot.holds() and all([holds() for holds in self._further])  # noqa: C419

    def graph(self, size: object) -> Graph | None:
        found = self._obstacle or self._graphs.get(size)
        if isinstance(found, str):
            raise Refusal(found)
        self.replays += found is not None
        return found

    def keep(self, size: object, graph: Graph) -> None:
        self._graphs[size] = graph

    def prove(
        self,
        size: object,
        layer: Module,
        call: Call,
        inputs: Sequence[Tensor],
        shared: dict[object, proof.Proof],
    ) -> None:
        """Raises Refusal if there is no proof. `shared` has those of the layers that are alike."""

        def proved() -> proof.Proof | str:
            likeness = proof.likeness(layer), kind
            found: proof.Proof | str | None = shared.get(likeness)
            if not (isinstance(found, proof.Proof) and proof.Reads(found, layer)()):
                found = proof.prove(layer, self.snapshot, call, inputs)
            if isinstance(found, str):
                self._proofs[kind] = found
                return found
            self._further.append(proof.Reads(found, layer))
            # The user's own code may take another branch in another layer, or at another size.
            if found.is_of_libraries:
                self._proofs[kind] = shared[likeness] = found
            return found

        if size in self._graphs:
            return
        kind = call.trains, call.autocast, forms.without_numbers(call.form)
        if (found := self._proofs.get(kind)) is None:
            found = _beside(inputs[0].device, proved)
            if not isinstance(found, str) and not self.holds():
                found = "they read a value that depends on the thread"
        self._graphs[size] = found if isinstance(found, str) else None
        self.graph(size)

    def captured(
        self, size: object, pool: Pool, call: Call, inputs: Sequence[Tensor], thread: Thread = None
    ) -> Graph:
        """Of a size that has its proof. Layers that share a `thread` share cuDNN's plans."""
        capture = functools.partial(Graph, pool, self.snapshot, call, inputs)
        try:
            return _beside(inputs[0].device, capture, thread)
        except Exception as error:  # whatever it was, the eager call will show if it matters
            reason = f"their capture failed: {str(error).splitlines()[0][:100]}"
        self._graphs[size] = reason
        raise Refusal(reason)


class Layer:
    def __init__(self, kind: type[State] = State) -> None:
        self._kind = kind
        self._states: list[State] = []  # the latest first
        self._wasted = 0  # states that came and went without paying

    def state(self, layer: Module) -> State:
        states = self._states
        for place, state in enumerate(states):
            if state.holds():
                states.insert(0, states.pop(place))
                return state
        if self._wasted >= _MOST_WASTED:
            raise Refusal("their settings keep changing")
        if states and states[0].replays < _REPLAYS_THAT_PAY:
            self._wasted += 1
        self._states = [self._kind(layer), *states[: _STATES_KEPT - 1]]
        return self._states[0]


def obstacle(modules: list[Module]) -> str:
    """Other than a hook."""
    for module in modules:
        moves = hasattr(module, "_hf_hook") or "_compiled_call_impl" in vars(module)
        if moves or not guards.runs_its_class(module) or isinstance(module, torch.jit.ScriptModule):
            return "they are compiled, or other code has replaced a forward in them"
        if (record := record_of(module)) is not None and record.settings.is_skipped:
            return "`skip` names a part of them"
        if type(module).__module__.startswith("fusenorm."):
            return "they hold layers of fusenorm.nn, which follow fp8_autocast"
        weights = filter(lambda p: p is not None and p.requires_grad, module._parameters.values())
        if any(type(weight) is not Parameter for weight in weights):
            return "they train weights that are no plain tensors"
    return ""


def _beside(device: torch.device, work: Callable[[], _Result], thread: Thread = None) -> _Result:
    """On a thread without the caller's modes, but in the order of its stream."""
    streams = torch.get_device_module(device)
    stream = streams.current_stream(device)

    def run() -> _Result:
        with streams.stream(stream):
            return work()

    return twins.isolated(run, thread)
