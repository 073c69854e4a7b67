"""The call of transformers' `AttentionInterface`, which may get borders in place of a mask."""

import abc
import ast
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fusenorm._ops.attention.varlen import Reach, Sequences, varlen_attention
from fusenorm._patch.analysis.draft import Draft

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"


class Attends:
    """Offered by a module whose every call of the interface is our site."""


class Borders(NamedTuple):
    """It travels as an argument, so a checkpoint's recomputation gets it too."""

    sequences: Sequences
    reach: Reach


class OwnAttention(abc.ABC):
    """A mask that answers the interface's call by itself; or keys that do, if there is no mask."""

    @abc.abstractmethod
    def attend(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object: ...


def stock_function() -> Any:
    return sys.modules["transformers.integrations.sdpa_attention"].sdpa_attention_forward


def is_stock(implementation: str) -> bool:
    registry = getattr(sys.modules["transformers.modeling_utils"], _REGISTRY)
    return implementation == "sdpa" and registry[implementation] is stock_function()


def attend(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    borders = args[4] if len(args) > 4 else kwargs.get("attention_mask")
    if borders is None and type(args[2]) is not Tensor:
        borders = args[2]
    if borders is None or type(borders) is Tensor:
        return function(*args, **kwargs)
    if isinstance(borders, OwnAttention):
        return borders.attend(function, *args, **kwargs)
    if type(borders) is not Borders:
        return function(*args, **kwargs)
    q, k, v = (heads.transpose(1, 2).flatten(0, 1) for heads in args[1:4])
    options = kwargs.get("scaling"), kwargs.get("dropout", 0.0)
    y = varlen_attention(q, k, v, borders.sequences, borders.reach, *options)
    return y.unflatten(0, (len(args[1]), -1)).contiguous(), None


def rewrite(draft: Draft) -> None:
    calls = [
        call
        for call in draft.calls
        if isinstance(call.func, ast.Name)
        and any(_REGISTRY in ast.unparse(source) for source in draft.flow.sources(call.func))
    ]
    starred = any(isinstance(a, ast.Starred) for call in calls for a in call.args)
    if calls and not starred and all(len(call.args) in (4, 5) for call in calls):
        for call in calls:
            draft.route(call, attend)
        draft.offers[Attends], draft.needed = Attends(), True
