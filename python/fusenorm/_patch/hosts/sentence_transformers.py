"""sentence-transformers, whose pooling and scoring read no padded position."""

import contextlib
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._patch.analysis.draft import Draft, load
from fusenorm._patch.analysis.modules import is_a
from fusenorm._patch.fusions import Fusion
from fusenorm._patch.fusions.padding import promises
from fusenorm._patch.hosts import trainers
from fusenorm._patch.runtime import guards, unseen
from fusenorm._torch.internals import is_dynamo_compiling

_HOME = "sentence_transformers."
_AFTERWARDS = {"Dense", "Normalize", "LayerNorm", "Dropout"}  # which read the pooled vector


def _promise(model: Module, features: object) -> promises.Context:
    parts: list[Any] = [] if is_dynamo_compiling() else list(model.children())
    names = [_name(part) for part in parts]
    if names[:1] != ["Transformer"] or not isinstance(features, Mapping) or _returns_all():
        return contextlib.nullcontext()
    inner, mask = trainers.inner(parts[0].model), features.get("attention_mask")
    reader = names[1] if names[1:] else None
    if inner is None or promises.shows_records(inner, {}) or not {*names[2:]} <= _AFTERWARDS:
        return contextlib.nullcontext()
    if reader is None and parts[0].transformer_task == "sequence-classification":
        return unseen.knowing(loss_only=inner)
    if reader not in ("Pooling", "LogitScore") or not isinstance(mask, Tensor):
        return contextlib.nullcontext()

    def reads() -> Tensor:
        """A row without tokens has only padding to pool."""
        last = torch.arange(mask.shape[1], device=mask.device) == mask.shape[1] - 1
        return ~mask.any(1, keepdim=True).bool() | (last & (reader == "LogitScore"))

    return promises.promising(inner, mask, reads)


def _name(part: Module) -> str:
    stock = type(part).forward.__module__.startswith(_HOME) and guards.runs_its_class(part)
    return type(part).__name__ if stock and not guards.has_foreign_hooks(part) else ""


def _returns_all() -> bool:
    """`encode(output_value=None)` returns each token's vector, those of the padding too."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and "output_value" not in frame.f_code.co_varnames:
        frame = frame.f_back
    return frame is not None and frame.f_locals.get("output_value") is None


def _rewrite(draft: Draft) -> None:
    ours = draft.source.function.__module__.startswith(_HOME) and draft.is_forward
    if ours and is_a(draft.module, "torch.Sequential"):
        draft.enclose(draft.call(_promise, draft.me, load(draft.parameters[1].arg)))


POOLING = Fusion("padding", rewrite=_rewrite)
