"""What transformers' own hooks record: each layer's result, and the logits of its router.

A hook on the layer itself is called after the replay. One inside it fills a list of ours during the
capture, and the graph returns what that list holds.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from fusenorm._graphs import Refusal
from fusenorm._patch.runtime import guards

RECORDED = "a hook records their results"
_STATES, _LOGITS = "hidden_states", "router_logits"
Names = tuple[str, ...]


def wanted() -> Names:
    return tuple(guards.recording())


def can_serve(names: Names) -> bool:
    return {*names} <= {_STATES, _LOGITS}


@contextlib.contextmanager
def collecting(names: Names) -> Iterator[list[object]]:
    """The list gets the router's logits."""
    found: dict[str, list[object]] = {name: [] for name in names}
    collector = guards.collector()
    token = collector and collector.set(found)
    try:
        yield found.get(_LOGITS, [])
    finally:
        if collector:
            collector.reset(token)
    if found.get(_STATES) or len(found.get(_LOGITS, ())) > 1:
        raise Refusal(RECORDED)


def fill(layer: Module, args: tuple[Any, ...], result: object, logits: object) -> None:
    if logits is not None:
        guards.recording()[_LOGITS].append(logits)
    for hook in layer._forward_hooks.values():
        hook(layer, args, result)
