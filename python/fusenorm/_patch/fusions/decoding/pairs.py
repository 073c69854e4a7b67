"""The stand-ins of an encoder-decoder's step, for its pair of caches and the encoder's results.

These models compute more with their cache's length than decoders do: BART makes a mask of that
many ones, M2M100 compares it with its table of positions, and T5 makes a bias for that many keys.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._graphs import Refusal
from fusenorm._patch.fusions.decoding import attention, biases, encoders, standins
from fusenorm._patch.fusions.decoding.caches import Heads, Places, Shape
from fusenorm._patch.fusions.decoding.standins import OTHER_ATTENTION, Sealed
from fusenorm._patch.fusions.padding.attention import OwnAttention
from fusenorm._patch.fusions.padding.masks import Mask, OwnMasks
from fusenorm._torch import internals

Bound = Callable[[int], None]  # is told the longest cache for which the step is right


class Length:
    """The cache's length, plus a number. To PyTorch's functions it is a tensor on the device."""

    def __init__(self, position: Tensor, bound: Bound, more: int = 0) -> None:
        self._position, self._bound, self.more = position, bound, more

    def tensor(self) -> Tensor:
        return self._position + self.more if self.more else self._position

    def __add__(self, other: Any) -> Any:
        if type(other) is int:
            return Length(self._position, self._bound, self.more + other)
        return self.tensor() + other

    __radd__ = __add__

    def __gt__(self, other: object) -> bool:
        if type(other) is not int:
            self._refuse()
        self._bound(other - self.more)
        return False

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal("they read their cache's length")

    __bool__ = __index__ = __eq__ = __lt__ = __le__ = __ge__ = __getattr__ = _refuse
    __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __floordiv__ = _refuse
    __hash__ = None  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ones and [*map(type, args)] == [int, cls] and args[1].more == 1:
            return _Ones.of(torch.empty(args[0], 0, **kwargs or {}), standins.OWN_MASK)
        if cls not in map(type, args):
            raise Refusal("they read their cache's length")
        return func(*[a.tensor() if type(a) is cls else a for a in args], **kwargs or {})


class _Ones(Sealed):
    """A decoder's mask without padding."""


class _Padding(Sealed):
    """The encoder's mask."""


class _Count(Sealed):
    """Of some keys."""

    of_decoder: bool

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.zeros and len(args) == 1 and [*map(type, args[0])] == [int] * 3 + [cls]:
            return biases.Bias(None)
        raise Refusal(OTHER_ATTENTION)


class _Keys(Sealed):
    @property
    def shape(self) -> Any:  # type: ignore[override]
        with internals.without_subclasses():
            rows, heads, _, width = self.size()
            count = _Count.of(self, OTHER_ATTENTION)
        count.of_decoder = type(self) is _Keys
        return rows, heads, count, width


@OwnAttention.register
class _EncodersKeys(_Keys):
    layer: tuple[Sealed, Heads, Places]  # with the values

    def attend(
        self, function: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        """Without a mask."""
        return _Spans(None).attend(function, *args, **kwargs)


class _Spans(OwnAttention):
    """The mask of cross-attention."""

    def __init__(self, spans: tuple[Tensor, Tensor] | None) -> None:
        self._spans = spans

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal("they read their mask outside attention")

    def attend(
        self, function: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        module, q, keys, values = args[:4]
        if type(keys) is not _EncodersKeys or values is not keys.layer[0]:
            raise Refusal(OTHER_ATTENTION)
        _, heads, places = keys.layer
        places = places if self._spans is None else Places(places.table, *self._spans)
        return attention.Call(function, module, q, kwargs).run(None, places, heads, None), None


class _Own(standins.Cache):
    _KEYS = _Keys


class _Across:
    """The cache for cross-attention, which may only be read."""

    def __init__(self, shape: Shape, whole: Places) -> None:
        self.layers = {}
        for n, heads in enumerate(shape.across):
            if heads is not None:
                sizes = shape.rows, heads.number, 0, heads.width
                like = whole.table.new_empty(sizes, dtype=heads.dtype)
                keys = _EncodersKeys.of(like, OTHER_ATTENTION)
                values = Sealed.of(like, OTHER_ATTENTION)
                keys.layer = values, heads, whole._replace(table=whole.table[n])
                self.layers[n] = SimpleNamespace(keys=keys, values=values)

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal(f"they use `{name}` of their cache for cross-attention")


class Pair(OwnMasks):
    """An `EncoderDecoderCache`.

    Attributes:
        arguments: The stand-ins for the encoder's outputs and mask.
    """

    def __init__(
        self, shape: Shape, places: Places, encoded: encoders.Encoded, bound: Bound
    ) -> None:
        self._encoded, self._bound = encoded, bound
        self.self_attention_cache = _Own(shape, places)
        self.cross_attention_cache = _Across(shape, encoded.whole)
        self.is_updated = dict.fromkeys(self.cross_attention_cache.layers, True)
        like = places.starts.new_empty((shape.rows, 0, 0), dtype=encoded.dtype)
        self.states = Sealed.of(like, "they compute with their encoder's states")
        kind = encoded.kind
        outputs = (self.states,) if kind is tuple else kind(last_hidden_state=self.states)
        self.arguments: dict[str, object] = {encoders.OUTPUTS: outputs}
        if encoded.mask is not None:
            like = places.starts.new_empty((shape.rows, 0), dtype=encoded.mask)
            self.arguments[encoders.MASK] = _Padding.of(like, standins.OWN_MASK)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as for the real one."""
        return self._encoded.pair

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal(f"they read their cache's `{name}`")

    def get_seq_length(self, layer_idx: int = 0) -> Length:
        return Length(self.self_attention_cache.get_seq_length(layer_idx), self._bound)

    def mask(self, call: Mask) -> object:
        if not call.is_across:
            call.padding = None if type(call.padding) is _Ones else call.padding
            return self.self_attention_cache.mask(call)
        if call.padding is None:
            return _Spans(None)
        if type(call.padding) is not _Padding or self._encoded.spans is None:
            raise Refusal("their encoder's mask has a row without tokens, or padding between them")
        return _Spans(self._encoded.spans)

    def require_written(self) -> None:
        self.self_attention_cache.require_written()
        if self.is_updated != dict.fromkeys(self.cross_attention_cache.layers, True):
            raise Refusal("they renew their cache for cross-attention")


def compute_bias(
    module: Module, compute: Callable[..., Tensor], /, *args: Any, **given: Any
) -> Any:
    """The site of T5's method."""
    if len(args) != 2 or type(args[1]) is not _Count:
        return compute(*args, **given)
    seen = given.pop("past_seen_tokens", None)
    is_next = args[0] == 1 and args[1].of_decoder and type(seen) is Length and not seen.more
    if not is_next or given.keys() - {"device"}:
        raise Refusal(biases.UNKNOWN)
    return biases.by_distance(module, compute, given.get("device"))
