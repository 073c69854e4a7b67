"""Runs a rewritten `forward` beside its original, on a twin whose heavy children are stand-ins.

The arguments are guessed from their names. Where the original does not run on those, the probes of
the replaced statements are the only check.
"""

import ast
import contextlib
import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from fusenorm._patch import probe
from fusenorm._patch.draft import Draft
from fusenorm._patch.report import Mismatch
from fusenorm._patch.rules.norm import NormPatch

_TABLES = ("position_embeddings", "rotary_emb", "rotary_pos_emb")
_HEAD_SIZES = ("rotary_ndims", "rotary_dim", "qk_rope_head_dim", "head_dim", "head_size")


def difference(draft: Draft, new: FunctionType) -> str | None:
    """The child whose arguments differ first, or "the result"."""
    with contextlib.suppress(Mismatch):
        expected = _observed(draft, draft.source.function)
        try:
            return probe.first_difference(_observed(draft, new), expected)
        except Mismatch:
            return "that it fails"
    return None


def _observed(draft: Draft, function: FunctionType) -> probe.Log:
    log: probe.Log = {}
    stand_ins = {
        name: _stand_in(draft, name, child, log)
        for name, child in draft.module.named_children()
        if probe.has_parameters(child) and not isinstance(draft.patch_of(name), NormPatch)
    }
    copy = probe.twin(draft.module, torch.float32, False, stand_ins)
    if hasattr(copy, "config"):
        vars(copy)["config"] = _Eager(copy.config)
    torch.default_generator.manual_seed(0)  # `torch.manual_seed` would reach the GPUs too
    result = probe.attempt(function, copy, **_arguments(draft))
    return {**log, "the result": [result]}


class _Eager:
    """A config whose attention runs on the CPU."""

    _attn_implementation = "eager"

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _stand_in(draft: Draft, name: str, real: Any, log: probe.Log) -> probe.StandIn:
    calls = [call for call in draft.calls if draft.child(call) == name]
    length = max((_length(draft, call) for call in calls), default=0)

    def answer(*args: Any, **kwargs: Any) -> Any:
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        y = probe.random(name, (*x.shape[:-1], probe.output_width(real) or x.shape[-1])) / 4
        return (y, *[None] * (length - 1)) if length else y

    return probe.StandIn(name, log, answer)


def _length(draft: Draft, call: ast.Call) -> int:
    """Of the tuple that the caller takes the result for; 0 if it takes it for a tensor."""
    target = draft.flow.target(call)
    if isinstance(target, ast.Tuple):
        return len(target.elts)
    parents = [draft.flow.parents[use] for use in draft.flow.consumers(call)]
    indexed = any(isinstance(getattr(p, "slice", None), ast.Constant) for p in parents)
    return 3 if indexed and not draft.projection(call) else 0


def _arguments(draft: Draft) -> dict[str, Any]:
    module: Any = draft.module
    parameters = list(inspect.signature(draft.source.function).parameters.values())[1:]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    arguments: dict[str, Any] = {p.name: None for p in named if p.default is p.empty}
    for parameter, node in zip(named, draft.parameters[1:], strict=False):
        if parameter.name in _TABLES:
            size = next(filter(None, (getattr(module, name, 0) for name in _HEAD_SIZES)), 2)
            tables = (probe.random(name, (*probe.TOKENS, size)).sin() for name in ("cos", "sin"))
            arguments[parameter.name] = tuple(tables)
        elif parameter is named[0] or (parameter.name in arguments and _is_added(draft, node)):
            width = _width(draft, node if parameter is named[0] else None)
            arguments[parameter.name] = probe.random(parameter.name, (*probe.TOKENS, width))
    return arguments


def _is_added(draft: Draft, parameter: ast.arg) -> bool:
    uses = draft.flow.consumers(parameter)
    return any(isinstance(draft.flow.parents[use], ast.BinOp) for use in uses)


def _width(draft: Draft, parameter: ast.arg | None) -> int:
    """That of the projection which reads it, or else of a norm."""
    for use in draft.flow.consumers(parameter) if parameter else ():
        if name := draft.projection(draft.receiver(use)):
            return int(getattr(draft.module, name).in_features)
    patches = [draft.patch_of(name) for name, _ in draft.module.named_children()]
    shapes = [patch.shape for patch in patches if isinstance(patch, NormPatch) and patch.shape]
    return max((shape[-1] for shape in shapes), default=64)
