"""Gives transformers' `DynamicCache` room to grow in place, and tells the kernels where it is.

Each layer's keys and values become views of buffers with spare slots, and are renewed after every
step. So the cache is always a valid one of its class, and any code may read it or replace its
tensors. We keep none of its memory alive. A mixer's states need no room (states.py).
"""

import math
import operator
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._graphs import Refusal
from fusenorm._ops.attention.decode import MOST_WIDTH
from fusenorm._patch.fusions.decoding import states
from fusenorm._patch.fusions.padding.arguments import pair_class
from fusenorm._patch.fusions.padding.masks import CACHES
from fusenorm._torch import internals

_HOME = "transformers.cache_utils"
_LAYERS = (
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "DummyLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
)
OF_HEADS = 4  # columns of the table. The addresses of the layer's two states follow.
_LEAST_ROOM, _GROWTH = 64, 1 / 16
_SHARED_BYTES = 1 << 27  # of a buffer that layers share. Reordering it takes as much again.
_PAUSE = 2.0  # seconds without a step, after which a cache that somebody keeps counts as idle


class Heads(NamedTuple):
    """What one layer of a cache holds for a token."""

    number: int
    width: int
    dtype: torch.dtype
    window: int | None


class Shape(NamedTuple):
    """All that a graph fixes of a cache. A layer that the model never fills is None."""

    kind: type
    rows: int
    layers: tuple[Heads | None, ...]
    states: tuple[states.States | None, ...]  # empty unless the model is a hybrid
    across: tuple[Heads | None, ...] = ()  # an encoder-decoder's layers for cross-attention


class Places(NamedTuple):
    """On the device, as `decode_attention` takes them."""

    table: Tensor  # one row for each layer
    position: Tensor
    starts: Tensor

    def without_states(self) -> "Places":
        """With these, a step writes to spare slots alone."""
        table = self.table.clone()
        table[:, OF_HEADS:] = 0
        return self._replace(table=table)


class Held:
    """What we know of one cache.

    Attributes:
        is_unseen: Whether `generate` has made it, and will show it to nobody.
        is_sealed: Whether, besides, only the libraries' code runs between two of its steps.
        beams: How many rows each prompt has, if a beam search has it to itself (beams.py).
        length: Its tokens.
        steps: How many it has had.
        refusal: Why its model's steps run as written, once that is known.
        state: Gives that of the model in the step before, unless it is gone.
    """

    places: Places

    def __init__(self) -> None:
        self.is_unseen = self.is_sealed = False
        self.beams, self.steps, self.refusal = 1, 0, ""
        self.state: Callable[[], Any] = lambda: None
        self._views: list[weakref.ref[Tensor]] = []
        self._shape: Shape | None = None
        self.length = self._room = 0
        # Of each buffer: its first layer, how many tensors it has, and the position in slot 0.
        self._buffers: list[tuple[weakref.ref[Any], int, int]] = []
        self._mask: Tensor | None = None  # what the masks up to the last spare slot will be
        self.note_use()

    def note_use(self) -> None:
        self._thread, self._time = threading.current_thread(), time.monotonic()

    def is_in_use_elsewhere(self) -> bool:
        other = self._thread is not threading.current_thread() and self._thread.is_alive()
        return other and (self.is_unseen or time.monotonic() - self._time < _PAUSE)

    def shape(self, cache: Any, device: torch.device, autocast: torch.dtype | None) -> Shape:
        """Raises Refusal for a cache that the kernels do not take."""
        if self._shape is not None and self.is_as_left(cache):
            return self._shape
        self._room, self._shape = 0, None
        require_default(cache)
        narrow = autocast if self.is_unseen else None
        layers = tuple([heads_of(layer, device, narrow) for layer in cache.layers])
        sizes = {(len(layer.keys), layer.get_seq_length()) for layer in _filled(cache)}
        kinds = tuple([states.kind_of(layer, device) for layer in cache.layers])
        counts = {kind[0][0] for own in kinds if own for kind in own.kinds if kind}
        sizes = sizes or {(rows, 0) for rows in counts}  # without attention, no length matters
        if len(sizes) != 1 or len(counts | {rows for rows, _ in sizes}) != 1:
            raise Refusal("the layers of their cache differ in length")
        rows, self.length = sizes.pop()
        self._views = list(map(weakref.ref, tensors(cache)))
        self._shape = Shape(type(cache), rows, layers, kinds if any(kinds) else ())
        return self._shape

    def prepare(self, cache: Any, mask: Tensor | None) -> Places:
        """After `shape`: makes room for a token, and finds where each row starts."""
        assert self._shape is not None
        if not self._room:
            self._grow(cache)
        if mask is None or not any(self._shape.layers):
            if self._mask is not None:
                self._mask, starts = None, torch.zeros_like(self.places.starts)
                self.places = self.places._replace(starts=starts)
        elif self._mask is None or not self._expects(mask, self._mask):
            self._follow(mask)
        return self.places

    def advance(self, cache: Any) -> None:
        """Shows the token that the kernels have written."""
        self.length, self._room, views = self.length + 1, self._room - 1, list[Tensor]()
        for layer in _filled(cache):
            rows, heads, kept, width = layer.keys.shape
            strides, gone = layer.keys.stride(), 0
            if layer.is_sliding:
                layer.cumulative_length += 1
                if kept == layer.sliding_window - 1:
                    kept, gone = kept - 1, width
            shape = rows, heads, kept + 1, width
            keys, values = layer.keys, layer.values
            layer.keys = keys.as_strided(shape, strides, keys.storage_offset() + gone)
            layer.values = values.as_strided(shape, strides, values.storage_offset() + gone)
            views += layer.keys, layer.values
        if self._shape is not None and self._shape.states:
            states.count_a_token(mixers := _mixers(cache))
            views += states_of(mixers)
        self._views = list(map(weakref.ref, views))
        table, position, starts = self.places
        self.places, self.steps = Places(table, position + 1, starts), self.steps + 1

    def slots(self, start: int, end: int) -> list[Tensor]:
        """For beams: those positions of each buffer, `[tensors, rows, heads, tokens, width]`."""
        found = []
        for layer, count, first in self._buffers:
            keys, skipped = vars(layer())["keys"], max(start - first, 0)
            (rows, heads, _, width), strides = keys.shape, keys.stride()
            shape = count, rows, heads, end - first - skipped, width
            found.append(keys.as_strided(shape, (rows * strides[0], *strides), skipped * width))
        return found

    def _expects(self, mask: Tensor, coming: Tensor) -> bool:
        """`generate` only ever appends ones, so its mask need not be read from the device."""
        return self.is_sealed or mask.equal(coming[:, : self.length + 1])

    def is_as_left(self, cache: Any) -> bool:
        return holds(cache, self._views) and not any(map(_records, cache.layers))

    def _grow(self, cache: Any) -> None:
        """One buffer after another, so that the cache never exists twice."""
        assert self._shape is not None
        room, self._buffers = max(_LEAST_ROOM, int(_GROWTH * self.length)), []
        alike: dict[tuple[Heads, int], list[tuple[Any, str]]] = {}
        for layer, heads in zip(cache.layers, self._shape.layers, strict=True):
            if heads is not None:
                names = (layer, "keys"), (layer, "values")
                alike.setdefault((heads, layer.keys.shape[2]), []).extend(names)
        for (heads, kept), places in alike.items():
            shape = self._shape.rows, heads.number, kept + room, heads.width
            pairs = max(1, _SHARED_BYTES // (2 * math.prod(shape) * heads.dtype.itemsize))
            most = 2 * pairs if self.beams > 1 else 1
            for part in (places[n : n + most] for n in range(0, len(places), most)):
                buffer = part[0][0].keys.new_zeros((len(part), *shape), dtype=heads.dtype)
                for n, (layer, name) in enumerate(part):
                    setattr(layer, name, buffer[n, :, :, :kept].copy_(getattr(layer, name)))
                self._buffers.append((weakref.ref(part[0][0]), len(part), self.length - kept))
        table = [[0] * OF_HEADS + states.addresses(layer) for layer in cache.layers]
        for row, layer in zip(table, cache.layers, strict=True):
            if _has_keys(layer):
                addresses, kept = (
                    (layer.keys.data_ptr(), layer.values.data_ptr()),
                    layer.keys.shape[2],
                )
                row[:OF_HEADS] = *addresses, kept + room, self.length - kept
        views = tensors(cache)
        numbers = table, [self.length], [0] * self._shape.rows
        self.places = Places(*[torch.tensor(part, device=views[0].device) for part in numbers])
        self._views, self._room, self._mask = list(map(weakref.ref, views)), room, None

    def _follow(self, mask: Tensor) -> None:
        count = self.length + 1
        if mask.shape != (len(self.places.starts), count):
            raise Refusal("their mask does not have one entry for each token")
        starts = count - mask.count_nonzero(1).clamp(min=1)
        coming = torch.arange(self.length + self._room, device=mask.device) >= starts[:, None]
        if not mask.equal((coming := coming.to(mask.dtype))[:, :count]):
            raise Refusal("their mask has padding elsewhere than at the left")
        self._mask, self.places = coming, self.places._replace(starts=starts)


def is_a_pair(cache: object) -> bool:
    return type(cache) is pair_class()


def growing(cache: Any) -> Any:
    """The part that gains a token in each step."""
    return cache.self_attention_cache if is_a_pair(cache) else cache


def require_default(cache: Any) -> None:
    if type(cache).__name__ != "DynamicCache" or type(cache).__module__ != _HOME:
        raise Refusal(f"their cache is a {type(cache).__name__}, and not the default one")
    if cache.offloading or "update" in vars(cache):
        raise Refusal("their cache offloads, or other code has replaced its `update`")


def _has_keys(layer: Any) -> bool:
    return layer.__dict__.get("keys") is not None and layer.is_initialized


def _filled(cache: Any) -> list[Any]:
    return list(filter(_has_keys, cache.layers))


def _mixers(cache: Any) -> list[Any]:
    return list(filter(states.are_in, cache.layers))


def states_of(layers: list[Any]) -> list[Tensor]:
    held = filter(states.are_in, layers)
    return [state for layer in held for state in states.tensors(layer) if state is not None]


def tensors(cache: Any) -> list[Tensor]:
    heads = [tensor for layer in _filled(cache) for tensor in (layer.keys, layer.values)]
    return heads + states_of(cache.layers)


def holds(cache: Any, views: list[weakref.ref[Tensor]]) -> bool:
    """Whether its tensors are these very ones."""
    now = tensors(cache)
    return len(now) == len(views) and all(map(operator.is_, now, map(weakref.ref.__call__, views)))


def _records(layer: Any) -> bool:
    return bool(layer.__dict__.get("record_past"))


def heads_of(layer: Any, device: torch.device, narrow: torch.dtype | None) -> Heads | None:
    """`narrow` is a dtype to which attention will round it anyway."""
    kind = type(layer)
    if kind.__name__ not in _LAYERS or kind.__module__ != _HOME:
        raise Refusal(f"their cache has a {kind.__name__}")
    if not _has_keys(layer):
        return None
    keys, values = layer.keys, layer.values
    window = layer.sliding_window if layer.is_sliding else None
    if _records(layer) or (window is not None and keys.shape[-2:-1] >= (window,)):
        raise Refusal("their cache keeps tokens beyond its window, for an assistant")
    if not all(internals.is_plain(t) and t.device == device for t in (keys, values)):
        raise Refusal("their cache is on another device, or has no plain tensors")
    if keys.dim() != 4 or keys.shape != values.shape or not keys.numel():
        raise Refusal("their keys and values differ in shape")
    if keys.shape[3] % 8 or keys.shape[3] > MOST_WIDTH:
        raise Refusal(f"their heads' width is no multiple of 8 up to {MOST_WIDTH}")
    if keys.dtype not in FLOAT_DTYPES or (narrow is None and keys.dtype != values.dtype):
        raise Refusal("their cache is in float64, or has two dtypes and may be looked at")
    return Heads(keys.shape[1], keys.shape[3], narrow or keys.dtype, window)


_known: weakref.WeakKeyDictionary[object, Held] = weakref.WeakKeyDictionary()
# Held during a capture, in which PyTorch would refuse another thread's random numbers.
capturing = threading.Lock()


def held(cache: object) -> Held:
    """Waits for a capture that began before this cache was known to be in use."""
    with capturing:
        found = _known.get(cache) or _known.setdefault(cache, Held())
        found.note_use()
    return found


def others_decode() -> bool:
    """For the thread that holds `capturing`."""
    return any(known.is_in_use_elsewhere() for known in _known.values())


def name_in(arguments: Mapping[str, object]) -> str | None:
    return next((name for name in CACHES if arguments.get(name) is not None), None)
