"""transformers fills an empty cache even in training. A graph returns what its layer puts there."""

import enum
from typing import Any

import torch
from torch import Tensor

from fusenorm._graphs import Refusal
from fusenorm._patch.fusions.padding.arguments import (
    CacheWriter,
    EmptyCache,
    is_cache,
    is_new_cache,
)
from fusenorm._patch.runtime import unseen

Given = tuple[tuple[Any, ...], dict[str, Any]]
Updates = list[tuple[str, tuple[Any, ...], dict[str, Any]]]  # each with the cache's method


class _Mark(enum.Enum):
    CACHE = enum.auto()


class _Sink(EmptyCache):
    __slots__ = ("updates",)

    def __init__(self) -> None:
        self.updates: Updates = []

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.updates.append(("update", args, kwargs))
        return args[0], args[1]

    def update_conv_state(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.updates.append(("update_conv_state", (inputs, *args), kwargs))
        missing = (kwargs.get("conv_kernel_size") or 0) - inputs.shape[-1]
        return torch.nn.functional.pad(inputs, (missing, 0)) if missing > 0 else inputs

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> None:
        self.updates.append(("update_recurrent_state", args, kwargs))

    def __getattr__(self, name: str) -> object:
        raise Refusal("they use a cache")


def is_empty(value: Any) -> bool:
    """Before the first layer. Without gradients, a real cache counts only if it is a prompt's."""
    known = torch.is_grad_enabled() or value is getattr(unseen.thread.promise, "cache", None)
    return type(value) is CacheWriter or (known and is_new_cache(value))


def is_filled(value: object) -> bool:
    return is_cache(value) and not is_empty(value)


def taken_out(
    args: tuple[Any, ...], kwargs: dict[str, Any], has_one: bool, is_checkpointed: bool
) -> tuple[Given, Any]:
    """The arguments with a mark in the cache's place, and the cache."""
    if not has_one:
        return (args, kwargs), None
    if is_checkpointed:
        raise Refusal("they use a cache")
    for value in (*args, *kwargs.values()):
        if type(value) is CacheWriter or is_cache(value):
            return _replaced((args, kwargs), value, _Mark.CACHE), value
    return (args, kwargs), None


def with_sink(given: Given) -> tuple[Given, Updates]:
    sink = _Sink()
    return _replaced(given, _Mark.CACHE, sink), sink.updates


def fill(cache: Any, updates: Updates) -> None:
    for method, args, kwargs in updates:
        getattr(cache, method)(*args, **kwargs)


def _replaced(given: Given, old: object, new: object) -> Given:
    args = tuple([new if value is old else value for value in given[0]])
    return args, {name: new if value is old else value for name, value in given[1].items()}
