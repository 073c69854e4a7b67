"""What an encoder-decoder's step reads of the encoder: the cache for cross-attention, and a mask.

Both stay where they are. The kernel finds that cache through a table, with each row's first and
last token, so a graph depends on neither the encoder's length nor its padding.
"""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm._graphs import Refusal
from fusenorm._patch.fusions.decoding import caches
from fusenorm._patch.fusions.decoding.caches import Heads, Places

OUTPUTS, MASK = "encoder_outputs", "attention_mask"


class Encoded(NamedTuple):
    """Takes the place of those two arguments in a step."""

    pair: type  # of the cache
    kind: Any  # of the outputs: a tuple, or a `ModelOutput`
    dtype: torch.dtype
    mask: torch.dtype | None
    whole: Places
    spans: tuple[Tensor, Tensor] | None  # each row's last and first token, if the mask gives such


def states_in(outputs: Any) -> Tensor:
    is_named = isinstance(outputs, Mapping) and [*outputs] == ["last_hidden_state"]
    if not (is_named or (type(outputs) is tuple and len(outputs) == 1)):
        raise Refusal("they are not given the encoder's last states, or more of its results")
    if type(states := outputs[0]) is not Tensor or states.dim() != 3:
        raise Refusal("their encoder's states are no 3-D tensor")
    return states


class Across:
    """What we know of one cache for cross-attention."""

    layers: tuple[Heads | None, ...]
    _whole: Places

    def __init__(self) -> None:
        self._views: list[weakref.ref[Tensor]] = []
        self._size = 0, 0  # the rows and the tokens
        self._mask: Tensor | None = None  # a copy of the one that the spans are from
        self._spans: tuple[Tensor, Tensor] | None = None

    def read(self, cache: Any, given: dict[str, Any], x: Tensor, is_sealed: bool) -> Encoded:
        """Raises Refusal for what the kernel does not take."""
        states, mask = states_in(given.get(OUTPUTS)), given.get(MASK)
        if not self.is_as_left(cache):
            self._find(cache.cross_attention_cache, x.device)
        if not all(cache.is_updated.get(n) for n, heads in enumerate(self.layers) if heads):
            raise Refusal("their cache for cross-attention is to be computed again")
        if states.shape[:2] != self._size or len(x) != len(states):
            raise Refusal("their cache for cross-attention is not of the encoder's size")
        # Whisper's has an entry for each frame of the audio, and its decoder ignores it.
        spans = None
        if mask is not None and mask.shape == self._size:
            if self._mask is None or not (is_sealed or mask.equal(self._mask)):
                self._mask, self._spans = mask.clone(), _spans(mask)
            spans = self._spans
        kinds = type(given[OUTPUTS]), states.dtype, None if mask is None else mask.dtype
        return Encoded(type(cache), *kinds, self._whole, spans)

    def is_as_left(self, cache: Any) -> bool:
        return bool(self._views) and caches.holds(cache.cross_attention_cache, self._views)

    def _find(self, part: Any, device: torch.device) -> None:
        self._views = []
        caches.require_default(part)
        self.layers = tuple([caches.heads_of(layer, device, None) for layer in part.layers])
        found = caches.tensors(part)
        sizes = {(len(tensor), tensor.shape[2]) for tensor in found}
        if len(sizes) != 1 or not all(t.is_contiguous() and not t.data_ptr() % 16 for t in found):
            raise Refusal("their cache for cross-attention is empty, uneven or not contiguous")
        rows, length = self._size = sizes.pop()
        table = [
            [layer.keys.data_ptr(), layer.values.data_ptr(), length, 0] if heads else [0] * 4
            for layer, heads in zip(part.layers, self.layers, strict=True)
        ]
        numbers = table, [length - 1] * rows, [0] * rows
        self._whole = Places(*[torch.tensor(own, device=device) for own in numbers])
        self._views = list(map(weakref.ref, found))


def _spans(mask: Tensor) -> tuple[Tensor, Tensor] | None:
    """None unless each row has tokens, and no padding between them."""
    real, places = mask.bool(), torch.arange(mask.shape[1], device=mask.device)
    last, first = places.where(real, -1).amax(1), places.where(real, len(places)).amin(1)
    return (last, first) if real.sum(1).equal(last - first + 1) else None


_known: weakref.WeakKeyDictionary[object, Across] = weakref.WeakKeyDictionary()


def across(cache: object) -> Across:
    return _known.get(cache) or _known.setdefault(cache, Across())
