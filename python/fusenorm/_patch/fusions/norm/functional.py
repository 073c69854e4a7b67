"""PyTorch's `rms_norm` and `layer_norm` called as functions: inline, or in a helper function."""

import ast
import contextlib
import functools
from collections.abc import Callable, Sequence
from types import FunctionType

import torch
from torch import Tensor
from torch.nn import Module, functional

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._linear.products import ORDINARY
from fusenorm._ops.norm.functions import layer_norm, rms_norm
from fusenorm._patch.analysis import source
from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.runtime.state import ran_fused, ran_unfused
from fusenorm._torch import internals

_NAMES = ("rms_norm", "layer_norm")
_RMS, _LAYER = functional.rms_norm, functional.layer_norm
_UNCOVERED = "its functional norm got tensors that are not plain, of one dtype and of one width"


@functools.cache
def _default_eps() -> dict[torch.dtype, float]:
    """That of the dtype, or in some releases that of float32."""
    found = {}
    for dtype in FLOAT_DTYPES:
        y = _RMS(torch.full((1, 2), 1e-4, dtype=dtype, device="cpu"), (2,))
        found[dtype] = torch.finfo(torch.float32 if y[0, 0] > 0.1 else dtype).eps
    return found


def _dtype(name: str, x: object, shape: object, *affine: Tensor | None) -> torch.dtype | None:
    """The result's, if we take the call."""
    if type(x) is not Tensor or x.is_nested or x.dtype not in FLOAT_DTYPES or not x.is_contiguous():
        return None
    if not isinstance(shape, (tuple, list)) or not x.dim() or tuple(shape) != tuple(x.shape[-1:]):
        return None
    widens = internals.is_autocast(x) and internals.autocast_widens(name, x.device.type)
    for t in affine:
        fits = type(t) in ORDINARY and t is not None and t.shape == x.shape[-1:]
        if t is not None and not (fits and (t.dtype == x.dtype or widens)):
            return None
    return torch.float32 if widens else x.dtype


class _Site:
    def __init__(self) -> None:
        self._eps = _default_eps()

    def normalise(
        self, module: Module | None, function: Callable[..., Tensor], /, *args: object, **kw: object
    ) -> Tensor:
        ours: Callable[..., Tensor | None] = self._rms if function is _RMS else self._layer
        y = ours(*args, **kw) if function is _RMS or function is _LAYER else None
        if module is not None:
            ran_unfused(module, _UNCOVERED) if y is None else ran_fused(module)
        return function(*args, **kw) if y is None else y

    def _rms(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        eps: float | None = None,
    ) -> Tensor | None:
        if (dtype := _dtype("rms_norm", input, normalized_shape, weight)) is None:
            return None
        return rms_norm(input, weight, self._eps[dtype] if eps is None else eps, out_dtype=dtype)

    def _layer(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if (dtype := _dtype("layer_norm", input, normalized_shape, weight, bias)) is None:
            return None
        return layer_norm(input, weight, bias=bias, eps=eps, out_dtype=dtype)


def _instead_of(original: FunctionType, rewritten: FunctionType, function: object) -> object:
    return rewritten if function is original else function


def rewrite(draft: Draft, module: ast.expr | None = None) -> None:
    """`module` stands for the module where the function, a helper, has none."""
    for call in draft.calls:
        function = _global(draft, call.func)
        # The original may keep a float32 copy for backward, and so let its input be overwritten.
        if call in draft.replaced or not call.args or draft.flow.is_overwritten(call.args[0]):
            continue
        if function is _RMS or function is _LAYER:
            new = draft.call(_Site().normalise, module or draft.me, call.func, *call.args)
            new.keywords = call.keywords
            draft.replace(call, new)
            draft.fused.append(_NAMES[function is _LAYER])
        elif module is None and _may_be_a_helper(function):
            assert isinstance(function, FunctionType)
            with contextlib.suppress(Mismatch):
                _rewrite_helper(draft, call, function)


def _global(draft: Draft, node: ast.expr) -> object:
    if isinstance(node, ast.Attribute):
        return getattr(_global(draft, node.value), "__dict__", {}).get(node.attr)
    if isinstance(node, ast.Name) and not draft.flow.is_local(node.id):
        return draft.source.function.__globals__.get(node.id)
    return None


def _may_be_a_helper(function: object) -> bool:
    if type(function) is not FunctionType or hasattr(function, "__wrapped__"):
        return False
    return function.__module__ != functional.__name__ and any(
        name in function.__code__.co_names for name in _NAMES
    )


def _rewrite_helper(draft: Draft, call: ast.Call, function: FunctionType) -> None:
    text = source.read(function)
    text.require_plain(None)
    inner = Draft(draft.module, text, draft.rules, holder=None)
    rewrite(inner, ast.Constant(None))
    if inner.fused:
        new, shown = inner.compiled()
        chosen = functools.partial(_instead_of, function, source.dressed(new, function))
        draft.wrap(call.func, functools.partial(draft.call, chosen))
        draft.fused += [f"{name} in {function.__name__}" for name in inner.fused]
        draft.other_sources += [shown] * (shown not in draft.other_sources)
