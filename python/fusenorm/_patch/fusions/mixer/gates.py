"""The expressions around a mixer's functions that would launch kernels for nothing.

In a decoding step a gate is only described, and the recurrence's kernel computes it. Any other use
of the description fails the step's dry run, and the step then runs as written.
"""

import ast
import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from fusenorm._graphs import Refusal
from fusenorm._linear import few
from fusenorm._patch.analysis.draft import Draft
from fusenorm._torch.internals import is_dynamo_compiling

OTHER_USE = "they use a state or a gate outside the mixers that we know"
_NAME = r"([\w.]+)"
_LIBRARIES = {"torch": torch, "F": functional}


class Described:
    """Stands for a tensor that only the kernels of a decoding step can use."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal(OTHER_USE)

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise Refusal(OTHER_USE)


@dataclasses.dataclass(frozen=True)
class Sigmoid(Described):
    logits: Tensor


@dataclasses.dataclass(frozen=True)
class Decay(Described):
    log_rates: Tensor
    steps: Tensor
    bias: Tensor


@dataclasses.dataclass(frozen=True)
class Rates(Described):
    """`-exp(logs)` in float32."""

    logs: Tensor

    def __getitem__(self, index: Any) -> "Rates":
        return Rates(self.logs[index])

    def expand(self, *sizes: int) -> "Rates":
        return Rates(self.logs.expand(*sizes))

    def to(self, dtype: torch.dtype) -> "Rates | Tensor":
        return self if dtype == torch.float32 else -self.logs.float().exp().to(dtype)


@dataclasses.dataclass(frozen=True)
class Repeated:
    """Key heads, each to be repeated for the value heads that share it."""

    heads: Tensor
    times: int

    def written(self) -> Tensor:
        return self.heads.repeat_interleave(self.times, dim=2)


def _is_stepping() -> bool:
    return not is_dynamo_compiling() and few.thread.is_on


def _sigmoid(logits: Tensor) -> Tensor | Sigmoid:
    return Sigmoid(logits) if _is_stepping() else logits.sigmoid()


def _decay(log_rates: Tensor, steps: Tensor, bias: Tensor) -> Tensor | Decay:
    if _is_stepping() and log_rates.shape == bias.shape == steps.shape[2:] and steps.dim() == 3:
        return Decay(log_rates, steps, bias)
    return -log_rates.float().exp() * functional.softplus(steps.float() + bias)


def _rates(logs: Tensor) -> Tensor | Rates:
    return Rates(logs) if _is_stepping() else -torch.exp(logs.float())


def _split(x: Tensor, end: int) -> Sequence[Tensor]:
    """A slice of all the tokens would still cost its backward pass two kernels."""
    return (x, x[:, end:]) if end == x.shape[1] else torch.tensor_split(x, [end], dim=1)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(list(parts), dim=1)


def grouped(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A delta rule's arguments for our kernels, which share a key head without a copy."""
    both = len(args) > 2 and type(args[0]) is Repeated and type(args[1]) is Repeated
    if both and args[0].times == args[1].times:
        return args[0].heads, args[1].heads, *args[2:]
    return as_written(args)


def as_written(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([x.written() if type(x) is Repeated else x for x in args])


# Each site gets what its pattern's groups stand for.
_OF_DELTA_RULE = {
    rf"{_NAME}\.sigmoid\(\)": _sigmoid,
    rf"-{_NAME}\.float\(\)\.exp\(\) \* F\.softplus\({_NAME}\.float\(\) \+ {_NAME}\)": _decay,
}
_REPEAT = rf"{_NAME}\.repeat_interleave\(([\w. /]+), dim=2\)"
_ANYWHERE = {
    rf"-torch\.exp\({_NAME}\.float\(\)\)": _rates,
    rf"torch\.tensor_split\({_NAME}, \[(\w+)\], dim=1\)": _split,
    r"torch\.cat\((all_outputs), dim=1\)": _joined,
}


def rewrite(draft: Draft, delta_rules: Collection[ast.Call]) -> None:
    """For a function in which all the mixer's functions are sites."""
    flow, variables = draft.flow, draft.source.function.__globals__
    if any(flow.is_local(n) or variables.get(n, m) is not m for n, m in _LIBRARIES.items()):
        return
    heads = [argument for call in delta_rules for argument in call.args[:2]]
    gates = [k.value for call in delta_rules for k in call.keywords if k.arg in ("g", "beta")]
    for node in draft.live:
        if not isinstance(node, ast.Assign) or node.value in draft.replaced:
            continue
        sites: dict[str, object] = {**_ANYWHERE}
        uses = list(flow.consumers(node.value))
        if any(use in gates for use in uses):
            sites |= _OF_DELTA_RULE
        if all(use in heads for use in uses):
            sites[_REPEAT] = Repeated
        text = ast.unparse(node.value)
        for pattern, site in sites.items():
            if (found := re.fullmatch(pattern, text)) and not flow.is_overwritten(node.value):
                parts = {ast.unparse(n): n for n in ast.walk(node.value) if isinstance(n, ast.expr)}
                draft.replace(node.value, draft.call(site, *map(parts.__getitem__, found.groups())))
