"""The arguments of a layer's call, as they are with and without the padding."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.nn import Module

from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.analysis.modules import is_a, parameters, unwrapped
from fusenorm._patch.fusions.padding.layout import Layout
from fusenorm._patch.fusions.padding.masks import Mask, described

# The arguments that have a value for each token, and the dimensions that may come before the batch.
BY_TOKEN = {"position_embeddings": {3: 0}, "position_ids": {2: 0, 3: 1}}
# These describe the batch to other packages' kernels. No graph could take their changing sizes.
_FOR_FLASH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class EmptyCache:
    """Answers a mixer's questions as a new cache does."""

    __slots__ = ()

    def has_previous_state(self, *_: object, **__: object) -> bool:
        return False

    def get_conv_state(self, *_: object, **__: object) -> None:
        return None

    get_recurrent_state = get_conv_state

    def get_recurrent_states_to_keep(self, *_: object, **__: object) -> int:
        return 0


class CacheWriter(EmptyCache):
    """Fills the empty cache of this call in the padded layout, which attention does not read."""

    def __init__(self, cache: Any, layout: Layout | None) -> None:
        self._cache, self._layout = cache, layout

    def update(
        self, keys: Tensor, values: Tensor, *args: object, **kw: object
    ) -> tuple[Tensor, ...]:
        if self._layout is not None:
            padded = [self._layout.scatter(x.transpose(1, 2)) for x in (keys, values)]
            self._cache.update(*[x.transpose(1, 2) for x in padded], *args, **kw)
        return keys, values

    def update_conv_state(self, inputs: Tensor, *args: object, **kw: object) -> Tensor:
        if self._layout is not None:
            self._cache.update_conv_state(self._layout.scatter(inputs.mT).mT, *args, **kw)
        return inputs

    def update_recurrent_state(self, states: Tensor, *args: object, **kw: object) -> None:
        """After the rows' own states come those of the spare sequences."""
        if self._layout is not None:
            self._cache.update_recurrent_state(states[: self._layout.shape[0]], *args, **kw)


class Arguments:
    def __init__(self, layer: Module, args: Iterable[Any], kwargs: dict[str, Any]) -> None:
        self.layer, self._args, self._kwargs = layer, list(args), kwargs

    def items(self) -> list[tuple[str, Any]]:
        kind: type = type(unwrapped(self.layer))
        names = itertools.chain(_names(kind), itertools.repeat(""))
        return [*zip(names, self._args, strict=False), *self._kwargs.items()]

    def kinds(self) -> tuple[object, ...]:
        """All that may make a layer take another branch, but for the hidden states."""
        items = self.items()[1:]
        return tuple(
            [(n, v if type(v) in (bool, str) else type(described(v) or v)) for n, v in items]
        )

    def masks(self) -> list[Mask]:
        return [*filter(None, map(described, (*self._args, *self._kwargs.values())))]

    def first(self) -> Tensor:
        x = self.items()[0][1]
        if not isinstance(x, Tensor):
            raise Mismatch("the first argument of its layers is no tensor")
        return x

    def mapped(self, change: Callable[[str, Any], object]) -> "Arguments":
        return self._of([change(name, value) for name, value in self.items()])

    def with_first(self, x: Tensor) -> "Arguments":
        return self._of([x, *[*self._args, *self._kwargs.values()][1:]])

    def padded(self) -> "Arguments":
        return self.mapped(lambda _, value: value.dense if type(value) is Mask else value)

    def gathered(
        self,
        layout: Layout,
        borders: Callable[[Mask], object],
        known: dict[int, tuple[object, object]],
    ) -> "Arguments":
        """`known` keeps what earlier layers have got, by the id of the original."""

        def change(name: str, value: Any) -> object:
            if value is None or type(value) is bool:
                return value
            if name in BY_TOKEN:
                if id(value) not in known:
                    known[id(value)] = value, by_token(name, value, layout.gather, layout.shape[1])
                return known[id(value)][1]
            if mask := described(value):
                return borders(mask)
            return CacheWriter(value, layout) if is_cache(value) else value

        found = self.mapped(change)
        for name in _FOR_FLASH:
            found._kwargs.pop(name, None)
        return found

    def call(self, function: Callable[..., Any]) -> Any:
        return function(*self._args, **self._kwargs)

    def _of(self, values: list[object]) -> "Arguments":
        keywords = zip(self._kwargs, values[len(self._args) :], strict=True)
        return Arguments(self.layer, values[: len(self._args)], dict(keywords))


def is_cache(value: object) -> bool:
    return hasattr(value, "get_seq_length") and is_a(value, "transformers.Cache")


def pair_class() -> Any:
    """Of an encoder-decoder's cache. None unless transformers is loaded."""
    return getattr(sys.modules.get("transformers.cache_utils"), "EncoderDecoderCache", None)


def is_new_cache(value: Any) -> bool:
    """Whether it is one of the default kind that holds no token yet."""
    grows = type(value).__name__ == "DynamicCache" and is_cache(value)
    return grows and all(map(_is_new, value.layers))


def _is_new(layer: Any) -> bool:
    states = getattr(layer, "has_previous_state", None)
    if states is not None and (layer.record_past or any(states.values())):
        return False
    return type(layer).__name__ == "DummyLayer" or not getattr(layer, "is_initialized", not states)


def by_token(name: str, value: object, change: Callable[[Tensor], Tensor], length: int) -> object:
    """`change` gets each tensor as `[batch, length, ...]`."""
    if type(value) is tuple:
        return tuple(by_token(name, part, change, length) for part in value)
    before = BY_TOKEN[name].get(value.dim()) if isinstance(value, Tensor) else None
    if not isinstance(value, Tensor) or before is None or value.shape[before + 1] != length:
        raise Mismatch(f"its {name} do not have one entry for each token")
    return change(value.movedim(0, -1)).movedim(-1, 0) if before else change(value)


@functools.lru_cache(maxsize=64)
def _names(kind: type[Module]) -> list[str]:
    return [parameter.name for parameter in parameters(kind)]
