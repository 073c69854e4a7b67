"""Beam search's reordering of the cache, in place and only where the beams differ.

transformers' own makes new tensors of all that the cache holds, which would then need room again.
But a beam only ever takes the place of another of its prompt. So what those have in common stays:
the prompt's tokens, and all of the cache for cross-attention.
"""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm._patch.fusions.decoding import caches, encoders
from fusenorm._patch.runtime.doors import Door

_NAME = "reorder_cache"


class _Common(NamedTuple):
    tokens: int
    across: bool


_known: weakref.WeakKeyDictionary[object, _Common] = weakref.WeakKeyDictionary()


def is_search(frame: FrameType) -> bool:
    is_named = frame.f_code.co_name == "_beam_search"
    return is_named and frame.f_globals.get("__name__") == "transformers.generation.utils"


def expect(cache: object, held: caches.Held) -> None:
    """After a step. The search reorders once after each, so its result has nothing of ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_search(frame):
        frame = frame.f_back
    if frame is not None and id(cache) in map(id, frame.f_locals["model_kwargs"].values()):
        vars(cache).setdefault(_NAME, Door(cache, _NAME, _reorder))
    else:  # the search has returned it, and its new owner may mix any rows
        held.beams = 1


def _reorder(cache: Any, stock: Callable[[Tensor], None], order: Tensor) -> None:
    del vars(cache)[_NAME]
    held, own = caches.held(cache), caches.growing(cache)
    is_pair = own is not cache
    if not held.is_as_left(own) or (is_pair and not encoders.across(cache).is_as_left(cache)):
        _known.pop(cache, None)
        return stock(order)
    if (common := _known.get(cache)) is None:
        prompt = held.length - 1
        tokens = prompt * _are_common(held.slots(0, prompt), 1, held.beams)
        across = caches.tensors(cache.cross_attention_cache) if is_pair else []
        common = _known[cache] = _Common(tokens, _are_common(across, 0, held.beams))
    for slots in held.slots(common.tokens, held.length):
        slots.copy_(slots.index_select(1, order.to(slots.device)))
    for state in caches.states_of(own.layers):
        state.copy_(state.index_select(0, order.to(state.device)))
    if not common.across:
        cache.cross_attention_cache.reorder_cache(order)
    return None


def _are_common(tensors: list[Tensor], rows: int, beams: int) -> bool:
    """Whether each prompt's beams have equal values. `rows` is their dimension."""
    groups = (tensor.unflatten(rows, (-1, beams)) for tensor in tensors)
    equal = [(group == group.narrow(rows + 1, 0, 1)).all() for group in groups]
    return not equal or bool(torch.stack(equal).all())
