"""What a model's code gets in place of its cache and its mask, during one decoding step.

A graph must not depend on the cache's length. So these tell it only as a tensor on the device, and
raise Refusal at any other use than the usual one.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor
from typing_extensions import Self

from fusenorm._graphs import Refusal
from fusenorm._patch.fusions.decoding import attention
from fusenorm._patch.fusions.decoding.caches import OF_HEADS, Places, Shape
from fusenorm._patch.fusions.decoding.states import States
from fusenorm._patch.fusions.mixer.gates import OTHER_USE
from fusenorm._patch.fusions.mixer.steps import State
from fusenorm._patch.fusions.padding.attention import OwnAttention
from fusenorm._patch.fusions.padding.masks import Mask, OwnMasks, is_named_for_it
from fusenorm._torch import internals

_ASKED = {Tensor.dim, *(getattr(Tensor, name).__get__ for name in ("ndim", "dtype", "device"))}
_MAY_CHANGE_NOTHING = {Tensor.to, Tensor.contiguous}
_BY_KIND = "LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING"
OWN_MASK = "they compute with their mask"
OTHER_ATTENTION = "their attention does not take the cache's keys to transformers' interface"


class Sealed(Tensor):
    """Has the rank, dtype and device of a tensor that grows with each step, and nothing else."""

    reason: str

    @classmethod
    def of(cls, like: Tensor, reason: str) -> Self:
        sealed = like.as_subclass(cls)
        sealed.reason = reason
        return sealed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        with internals.without_subclasses():
            if isinstance(first, cls):
                if func in _ASKED:
                    return func(*args)
                if func in _MAY_CHANGE_NOTHING and func(*args, **kwargs or {}) is first:
                    return first
                if func is Tensor.view and args[1:] == (len(first), -1) and first.dim() == 2:
                    return first
        raise Refusal(first.reason if isinstance(first, cls) else OTHER_ATTENTION)


class Cache(OwnMasks):
    _KEYS = Sealed

    def __init__(self, shape: Shape, places: Places) -> None:
        self._shape, self._places = shape, places
        self._given: dict[int, tuple[Sealed, Sealed, Tensor, Tensor]] = {}  # by the layer
        self._written: set[int] = set()
        self._mixers = [_Mixer(own, places.table, n) for n, own in enumerate(shape.states)]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as for the real one."""
        return self._shape.kind

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal(f"they read their cache's `{name}`")

    @property
    def is_sliding(self) -> list[bool]:
        return [heads is not None and heads.window is not None for heads in self._shape.layers]

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        is_first_of_a_hybrid = layer_idx == 0 and self._mixers and any(self._shape.layers)
        if self._shape.layers[layer_idx] is None and not is_first_of_a_hybrid:
            raise Refusal("they ask for the length of an empty layer of their cache")
        return self._places.position[0]

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        """Attention's kernel does the writing."""
        heads = self._shape.layers[layer_idx] if layer_idx < len(self._shape.layers) else None
        shape = heads and (self._shape.rows, heads.number, 1, heads.width)
        if layer_idx in self._given or not keys.shape == values.shape == shape:
            raise Refusal("they add to their cache otherwise than one token for each layer")
        sealed = self._KEYS.of(keys, OTHER_ATTENTION), Sealed.of(values, OTHER_ATTENTION)
        self._given[layer_idx] = *sealed, keys, values
        return sealed

    @property
    def layers(self) -> list["_Mixer"]:
        if not self._mixers:
            raise Refusal("they read their cache's `layers`")
        return self._mixers

    def has_previous_state(self, layer_idx: int, state_idx: int | None = None) -> bool:
        return bool(self.layers[layer_idx].conv_states)

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> State | None:
        return self.layers[layer_idx].conv_states.get(state_idx)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> State | None:
        return self.layers[layer_idx].recurrent_states.get(state_idx)

    def update_recurrent_state(self, state: object, layer_idx: int, state_idx: int = 0) -> State:
        """The mixer's kernel has done the writing."""
        own = self.get_recurrent_state(layer_idx, state_idx)
        if own is None or state is not own or not own.is_advanced:
            raise Refusal(OTHER_USE)
        own.is_apart = False
        return own

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        self.layers[layer_idx].uncounted -= 1

    def mask(self, call: Mask) -> object:
        if call.is_for_mixers:
            return None
        if call.padding is not None and type(call.padding) is not Sealed:
            raise Refusal("they make a mask of their own")
        if call.band is None or call.band.after != 0:
            raise Refusal("their mask is more than padding and a window")
        window = None if call.band.before is None else call.band.before + 1
        return _Mask(self, window, call.padding is not None)

    def masks(self, function: Callable[..., object], given: dict[str, Any]) -> object:
        """What transformers' function for all of a model's masks gives, if each comes from here."""

        def asking(single: Any) -> object:
            if isinstance(single, dict):  # for a layer with attention and a mixer
                return {kind: asking(part) for kind, part in single.items()}
            return lambda **own: self.mask(Mask(single, own, None))

        code = inspect.unwrap(function)
        names = {n: asking(f) for n, f in code.__globals__.items() if is_named_for_it(n)}
        by_kind = {kind: asking(f) for kind, f in code.__globals__[_BY_KIND].items()}
        scope = code.__globals__ | names | {_BY_KIND: by_kind}
        return FunctionType(code.__code__, scope, argdefs=code.__defaults__)(**given)

    def attend(self, mask: "_Mask", call: attention.Call, keys: object, values: object) -> Tensor:
        for layer, (own_keys, own_values, k, v) in self._given.items():
            heads = self._shape.layers[layer]
            if keys is own_keys and values is own_values and heads is not None:
                window = min(filter(None, [mask.window, heads.window]), default=None)
                table, position, starts = self._places
                starts = starts if mask.has_padding else self._from_the_first()
                self._written.add(layer)
                places = Places(table[layer, :OF_HEADS], position, starts)
                return call.run((k, v), places, heads, window)
        raise Refusal(OTHER_ATTENTION)

    def _from_the_first(self) -> Tensor:
        if "_zeros" not in vars(self):
            self._zeros = torch.zeros_like(self._places.starts)
        return self._zeros

    def require_written(self) -> None:
        if self._written != {n for n, heads in enumerate(self._shape.layers) if heads}:
            raise Refusal(OTHER_ATTENTION)
        if not all(mixer.is_written() for mixer in self._mixers):
            raise Refusal(OTHER_USE)


class _Mixer:
    """One layer of a hybrid model's cache."""

    record_past = False

    def __init__(self, own: States | None, table: Tensor, layer: int) -> None:
        self.conv_states: dict[int, State] = {}
        self.recurrent_states: dict[int, State] = {}
        self.uncounted = int(own is not None and own.is_counted)
        for place, held in enumerate((self.conv_states, self.recurrent_states)):
            if own is not None and (kind := own.kinds[place]) is not None:
                held[0] = State(table[layer, OF_HEADS + place, None], *kind)

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal(f"they read `{name}` of a layer of their cache")

    def is_written(self) -> bool:
        held = *self.conv_states.values(), *self.recurrent_states.values()
        return not self.uncounted and all(s.is_advanced and not s.is_apart for s in held)


class _Mask(OwnAttention):
    def __init__(self, cache: Cache, window: int | None, has_padding: bool) -> None:
        self._cache, self.window, self.has_padding = cache, window, has_padding

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal("they read their mask outside attention")

    def attend(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        call = attention.Call(function, args[0], args[1], kwargs)
        return self._cache.attend(self, call, *args[2:4]), None
