"""transformers fills an empty cache even in training. A graph returns what its layer puts there."""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm._graphs import Refusal
from fusenorm._patch.fusions.padding.arguments import (
    CacheWriter,
    EmptyCache,
    is_cache,
    is_new_cache,
    pair_class,
)
from fusenorm._patch.runtime import unseen

Given = tuple[tuple[Any, ...], dict[str, Any]]
USED = "they use a cache"
_HALVES, _FLAGS = ("self_attention_cache", "cross_attention_cache"), "is_updated"


class Uses(NamedTuple):
    """What a layer has done with its cache. Each starts with a pair's attribute, and a method."""

    questions: list[tuple[str, str, int]]  # about a layer's slot, which was taken to be empty
    updates: list[tuple[str, str, tuple[Any, ...], dict[str, Any]]]


class _Mark(enum.Enum):
    CACHE = enum.auto()
    PAIR = enum.auto()  # an encoder-decoder's, of a cache for each kind of attention


class _Flags:
    """A pair's `is_updated`."""

    def __init__(self, uses: Uses) -> None:
        self._uses, self._values = uses, dict[int, bool]()

    def get(self, index: int) -> bool:
        if index not in self._values:
            self._uses.questions.append((_FLAGS, "get", index))
        return self._values.get(index, False)

    def __setitem__(self, index: int, value: bool) -> None:
        self._values[index] = value
        self._uses.updates.append((_FLAGS, "__setitem__", (index, value), {}))


class _Sink(EmptyCache):
    __slots__ = ("_lengths", "_part", "_uses")

    def __init__(self, uses: Uses, part: str = "") -> None:
        self._uses, self._part, self._lengths = uses, part, dict[int, int]()

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if layer_idx not in self._lengths:
            self._uses.questions.append((self._part, "get_seq_length", layer_idx))
        return self._lengths.setdefault(layer_idx, 0)

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.get_seq_length(layer_idx):
            raise Refusal(USED)
        self._lengths[layer_idx] = keys.shape[-2]
        self._note("update", (keys, values, layer_idx, *args), kwargs)
        return keys, values

    def update_conv_state(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._note("update_conv_state", (inputs, *args), kwargs)
        missing = (kwargs.get("conv_kernel_size") or 0) - inputs.shape[-1]
        return torch.nn.functional.pad(inputs, (missing, 0)) if missing > 0 else inputs

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> None:
        self._note("update_recurrent_state", args, kwargs)

    def _note(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._uses.updates.append((self._part, method, args, kwargs))

    def __getattr__(self, name: str) -> object:
        raise Refusal(USED)


def is_empty(value: Any) -> bool:
    """Before the first layer. Without gradients, a real cache counts only if it is a prompt's."""
    known = torch.is_grad_enabled() or value is getattr(unseen.thread.promise, "cache", None)
    return type(value) is CacheWriter or (known and _is_new(value))


def _is_new(value: Any) -> bool:
    if type(value) is pair_class():
        return all(is_new_cache(getattr(value, half)) for half in _HALVES)
    return is_new_cache(value)


def is_filled(value: object) -> bool:
    return is_cache(value) and not is_empty(value)


def taken_out(
    args: tuple[Any, ...], kwargs: dict[str, Any], has_one: bool, is_checkpointed: bool
) -> tuple[Given, Any]:
    """The arguments with a mark in the cache's place, and the cache."""
    if not has_one:
        return (args, kwargs), None
    if is_checkpointed:
        raise Refusal(USED)
    for value in (*args, *kwargs.values()):
        if type(value) is CacheWriter or is_cache(value):
            mark = _Mark.PAIR if type(value) is pair_class() else _Mark.CACHE
            return _replaced((args, kwargs), value, mark), value
    return (args, kwargs), None


def with_sink(given: Given) -> tuple[Given, Uses]:
    uses = Uses([], [])
    if not any(value is _Mark.PAIR for value in (*given[0], *given[1].values())):
        return _replaced(given, _Mark.CACHE, _Sink(uses)), uses
    pair = object.__new__(pair_class())  # the layers ask for its class
    vars(pair).update({half: _Sink(uses, half) for half in _HALVES}, **{_FLAGS: _Flags(uses)})
    return _replaced(given, _Mark.PAIR, pair), uses


def require_empty(cache: Any, uses: Uses) -> None:
    """A slot is not, if an earlier layer of this call has the same index."""
    for part, method, index in () if type(cache) is CacheWriter else uses.questions:
        if _method(cache, part, method)(index):
            raise Refusal(USED)


def fill(cache: Any, uses: Uses) -> None:
    for part, method, args, kwargs in uses.updates:
        _method(cache, part, method)(*args, **kwargs)


def _method(cache: object, part: str, name: str) -> Any:
    return getattr(getattr(cache, part) if part else cache, name)


def _replaced(given: Given, old: object, new: object) -> Given:
    args = tuple([new if value is old else value for value in given[0]])
    return args, {name: new if value is old else value for name, value in given[1].items()}
