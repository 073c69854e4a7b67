"""`torch.cat` of results that are still pending. In inference each is written into its place."""

import ast
from typing import Any

import torch
from torch import Tensor

from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.runtime.deferred import Pending, settle
from fusenorm._patch.runtime.guards import is_plain_inference
from fusenorm._torch import internals


def concatenate(parts: Any, dim: int) -> Tensor:
    if not (is_plain_inference() and any(map(_waits, parts)) and are_alike(parts, dim)):
        return torch.cat([settle(part) for part in parts], dim)
    sizes, shape = [part.shape[dim] for part in parts], list(parts[0].shape)
    shape[dim] = sum(sizes)
    whole = torch.empty(shape, dtype=parts[0].dtype, device=parts[0].device)
    for part, place in zip(parts, whole.split(sizes, dim), strict=True):
        if _waits(part):
            part.write(place)
        else:
            place.copy_(settle(part))
    return whole


def _waits(part: Any) -> bool:
    return isinstance(part, Pending) and part.result is None


def are_alike(parts: Any, dim: int) -> bool:
    """Whether they are plain tensors that differ in that size alone."""
    kinds = []
    for part in parts:
        tensor = part.like if isinstance(part, Pending) else part
        if not isinstance(tensor, Tensor) or not -tensor.dim() <= dim < tensor.dim():
            return False
        if not (internals.is_dynamo_compiling() or internals.is_plain(tensor)):
            return False
        others = [size for axis, size in enumerate(part.shape) if axis != dim % tensor.dim()]
        kinds.append((part.dtype, part.device, others))
    return all([kind == kinds[0] for kind in kinds])  # noqa: C419


def call_around(draft: Draft, part: ast.AST) -> Any:
    """The `torch.cat([...], constant)` that this is a part of, or None."""
    parts: Any = draft.flow.parents[part]
    call: Any = draft.receiver(parts) if isinstance(parts, (ast.List, ast.Tuple)) else None
    if call not in draft.calls or ast.unparse(call.func) != "torch.cat":
        return None
    if draft.flow.is_local("torch") or draft.source.function.__globals__.get("torch") is not torch:
        return None
    plain = not any(isinstance(element, ast.Starred) for element in parts.elts)
    return call if plain and call.args[:1] == [parts] and dim_of(call) is not None else None


def dim_of(call: ast.Call) -> int | None:
    rest = [*call.args[1:], *(k.value if k.arg == "dim" else k for k in call.keywords)]
    text = ast.unparse(rest[0]) if len(rest) == 1 else ""
    return int(text) if text.lstrip("-").isdigit() else None


def rewrite(draft: Draft, call: ast.Call, site: Any = concatenate) -> None:
    if call not in draft.replaced:
        draft.replace(call, draft.call(site, call.args[0], ast.Constant(dim_of(call))))
