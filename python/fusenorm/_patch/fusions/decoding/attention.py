"""A call of transformers' attention for one token, as a call of our kernel.

The implementations differ in which of their options they heed: 'sdpa' may ignore a soft cap that
'eager' applies. So a probe finds out what each function computes for each module.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._graphs import Refusal
from fusenorm._graphs.forms import CONSTANTS
from fusenorm._graphs.passes import autocast_for
from fusenorm._ops.attention.decode import decode_attention
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions.decoding.biases import UNKNOWN, Bias
from fusenorm._patch.fusions.decoding.caches import Heads, Places
from fusenorm._patch.fusions.padding.attention import stock_function
from fusenorm._patch.probing import samples, twins

_SINKS, _BIAS, _UNREAD = "s_aux", "position_bias", ("position_ids", "attention_mask")
_LOGITS = (1.0, 30.0, 1000.0)  # a probe's: where a sink shows, and where any cap does
_TOKENS = 6


class _Heeds(NamedTuple):
    softcap: bool
    sinks: bool


_verdicts: dict[object, _Heeds | None] = {}


class Call:
    def __init__(
        self, function: Callable[..., Any], module: Module, q: Tensor, options: dict[str, Any]
    ) -> None:
        home, name = (getattr(function, n, "") for n in ("__module__", "__name__"))
        is_eager = name == "eager_attention_forward" and home.startswith("transformers.models.")
        if not is_eager and function is not stock_function():
            raise Refusal("their attention is neither 'sdpa' nor 'eager'")
        if options.get("dropout"):
            raise Refusal("their attention has dropout")
        self._function, self._module, self._q = function, module, q
        self._sinks: Tensor | None = options.get(_SINKS)
        self._options = {n: v for n, v in options.items() if n not in (_SINKS, *_UNREAD)}
        is_known = type(options.get(_BIAS)) is Bias
        self._bias: Bias | None = self._options.pop(_BIAS) if is_known else None
        if q.shape[2] != 1 or not {*map(type, self._options.values())} <= CONSTANTS:
            raise Refusal("their attention takes a bias, or another tensor that we do not know")

    def run(
        self, new: tuple[Tensor, Tensor] | None, places: Places, heads: Heads, window: int | None
    ) -> Tensor:
        """`new` is the token's key and value. The result is `[rows, 1, heads, width]`."""
        q, module = self._q, self._module
        bias = None if self._bias is None else self._bias.table
        if new is None and (q.shape[1], q.shape[3]) != (heads.number, heads.width):
            raise Refusal("their cross-attention has grouped keys")
        if bias is not None and (new is None or heads.window or len(bias) != q.shape[1]):
            raise Refusal(UNKNOWN)
        fields = [(n, value) for n, value in vars(module).items() if type(value) in CONSTANTS]
        extras = self._sinks is None, self._bias is None
        key = self._function, type(module), *fields, *self._options.items(), extras
        if key not in _verdicts:
            _verdicts[key] = twins.afresh(
                lambda: self._probe(q.shape[1], heads.number, heads.width)
            )
        if (heeds := _verdicts[key]) is None:
            raise Refusal("their attention computes something that we do not know")
        wanted = autocast_for(q) or q.dtype
        k, v = (None, None) if new is None else (new[0][:, :, 0], new[1][:, :, 0])
        options = self._kernel_options(heeds, q.shape[3], self._sinks)
        options |= {"cache_dtype": heads.dtype, "dtype": wanted, "window": window, "bias": bias}
        y = decode_attention(q[:, :, 0], k, v, *places, **options)
        return y[:, None]

    def _kernel_options(self, heeds: _Heeds, width: int, sinks: Tensor | None) -> dict[str, Any]:
        scale, cap = self._options.get("scaling"), self._options.get("softcap")
        return {
            "scale": width**-0.5 if scale is None else float(scale),
            "softcap": float(cap) if heeds.softcap and cap else None,
            "sinks": sinks if heeds.sinks else None,
        }

    def _probe(self, heads: int, key_heads: int, width: int) -> _Heeds | None:
        twin, rows, last = twins.twin(self._module, torch.float32, False), len(_LOGITS), _TOKENS - 1
        own = [name for name, p in self._module._parameters.items() if p is self._sinks is not None]
        sinks = None if self._sinks is None else samples.random("sinks", (heads,))
        twin._parameters.update(dict.fromkeys(own, sinks))
        sizes = torch.tensor(_LOGITS, dtype=torch.float32).view(-1, 1, 1, 1)
        q = samples.random("q", (rows, heads, 1, width)) * sizes
        k, v = (samples.random(name, (rows, key_heads, _TOKENS, width)) for name in "kv")
        table = torch.tensor([k.data_ptr(), v.data_ptr(), _TOKENS, 0])
        places = Places(table, torch.tensor([last]), torch.zeros(rows, dtype=torch.int64))
        token = q[:, :, 0], k[:, :, last].clone(), v[:, :, last].clone()
        given = self._options | ({} if sinks is None else {_SINKS: sinks})
        bias = None if self._bias is None else samples.random("bias", (heads, _TOKENS))
        given |= {} if bias is None else {_BIAS: bias[None, :, None]}
        with contextlib.suppress(Mismatch):
            expected = twins.attempt(self._function, twin, q, k, v, None, **given)[0]
            for heeds in itertools.starmap(_Heeds, itertools.product((True, False), repeat=2)):
                options = self._kernel_options(heeds, width, sinks)
                got = decode_attention(
                    *token, *places, cache_dtype=k.dtype, dtype=k.dtype, bias=bias, **options
                )
                if samples.agree(got[:, None], expected, within=2e-3):
                    return heeds
        return None
