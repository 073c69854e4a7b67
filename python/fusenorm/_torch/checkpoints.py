"""Lets a checkpointed region's recomputation follow its forward pass.

PyTorch restores autocast and the random state there, and offers no place for anyone else's. So we
find the object that stands for the region, and leave notes on it: the frame of a non-reentrant
checkpoint, or the `ctx` of a reentrant one, which may be any library's autograd function.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch

from fusenorm._torch.internals import is_dynamo_compiling, top_hooks
from fusenorm._torch.names import private

_T = TypeVar("_T")
_Pack = Callable[[torch.Tensor], object]
_EFFECT = "cannot make a checkpoint's recomputation follow fp8_autocast"
_current_node = private("_C._current_autograd_node", lambda: None, _EFFECT)
_is_forward_gradient_on = private("_C._is_fwd_grad_enabled", lambda: True, _EFFECT)
_pop_hooks = private("_C._autograd._pop_saved_tensors_default_hooks", None, _EFFECT)
_push_hooks = private("_C._autograd._push_saved_tensors_default_hooks", None, _EFFECT)


class _Thread(threading.local):
    may_keep = True  # a tensor of a checkpoint's forward pass, for its recomputation


thread = _Thread()


@contextlib.contextmanager
def keeping_nothing() -> Iterator[None]:
    before, thread.may_keep = thread.may_keep, False
    try:
        yield
    finally:
        thread.may_keep = before


def as_in_forward(decision: _T) -> _T:
    """This decision; or during a recomputation, the one that was made at this point before.

    For whatever changes which tensors are saved: a non-reentrant checkpoint demands the same ones.
    """
    hooks = None if is_dynamo_compiling() else top_hooks(True)
    if hooks is None:
        return decision
    if (frame := _captured(hooks[0], "frame")) is not None:
        vars(frame).setdefault("fusenorm_decisions", []).append(decision)
    elif (reference := _captured(hooks[0], "target_frame_ref")) is not None:
        # Each recomputation has its own hook.
        made = iter(getattr(reference(), "fusenorm_decisions", ()))
        return next(vars(hooks[0]).setdefault("fusenorm_decisions", made), decision)
    return decision


def has_hooks() -> bool:
    """Whether saved tensors go through anyone's hooks, a checkpoint's included."""
    return top_hooks(True) is not None


def is_checkpointed() -> bool:
    """Whether this is part of a non-reentrant checkpoint, in either of its passes."""
    hooks = top_hooks(True)
    return hooks is not None and any(_captured(hooks[0], n) for n in ("frame", "target_frame_ref"))


def regions() -> tuple[list[object], object]:
    """Those whose forward pass this is part of, and the one that it may be recomputing."""
    running, recomputed = list(_enclosing_functions()), _current_node()
    for pack in _pack_hooks():
        if (frame := _captured(pack, "frame")) is not None:
            running.append(frame)
        elif (reference := _captured(pack, "target_frame_ref")) is not None:
            return running, reference()
    return running, recomputed


def _captured(pack: _Pack, name: str) -> Any:
    function = inspect.unwrap(pack)
    if getattr(function, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells[name].cell_contents if name in cells else None


def _pack_hooks() -> list[_Pack]:
    """The innermost first. PyTorch shows only the top of the stack."""
    stack = []
    while _pop_hooks and _push_hooks and (hooks := top_hooks(True)) is not None:
        stack.append(hooks)
        _pop_hooks()
    for hooks in reversed(stack):
        _push_hooks(*hooks)
    return [pack for pack, _ in stack]


def _enclosing_functions() -> Iterator[object]:
    # An autograd function's `forward` runs with both kinds of gradient off.
    if _is_forward_gradient_on() or torch.is_inference_mode_enabled():
        return
    frame: FrameType | None = sys._getframe()
    while frame and (frame := frame.f_back):
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, torch.autograd.function.FunctionCtx):
                yield first
