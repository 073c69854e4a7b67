"""Watches the Python that a probe runs, and stops it before it does anything but compute.

Each function is inspected as it is entered, and each builtin before it is called. So a side effect
never happens, not even once. Code that passes can only have chosen its way by its tensors, which
watch.py looks after, and by values that facts.py can find.
"""

import contextlib
import gc
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.probing.code import is_library, summary
from fusenorm._patch.probing.facts import Walk

# The libraries' functions that the code may call, by module and name.
_CALLS = re.compile(
    r"(torch\.(nn\.functional|functional|_tensor|_ops|_VF|_jit_internal|_library.*|overrides)"
    r"|torch\.nn\.modules\.(container|activation|utils)|torch\.(cuda\.)?amp\.autocast_mode"
    r"|einops.*|kernels.*|fusenorm.*|enum|typing.*|functools|contextlib|abc|types"
    r"|(_frozen_)?importlib[\w.]*):.*"
    r"|torch\.nn\.modules\.module:(_wrapped_call_impl|__getattr__|__init__)"
    r"|torch\._dynamo\.mutation_guard:patched_init"  # once anything has been compiled
    r"|torch\.autograd\.function:(apply|save_for_backward)"
    r"|torch[\w.]*:(is_tensor|is_scripting|is_tracing|is_\w*(compiling|exporting)|__getattr__)"
)
_BUILTINS = re.compile(
    r"(math|_operator|torch\._C\._(nn|special|linalg)):.*"
    r"|builtins:(abs|all|any|callable|divmod|getattr|hasattr|isinstance|issubclass|len|max|min"
    r"|pow|round|sorted|sum)"
    r"|torch:(_VariableFunctionsClass\..*|promote_types)"
)
_READS = frozenset({"get", "__getitem__", "keys", "values", "items", "index", "count"})
_IMMUTABLE = (str, tuple, int, float, frozenset, Tensor)  # a tensor's methods are watch.py's


class Stopped(BaseException):
    """Leaves the code at once: no `except Exception` of its own catches this."""


class Purity:
    """A profile function, for the probe's own thread.

    Attributes:
        codes: The model's functions that ran, each with its globals.
        asks_about_autocast: Whether they did, so that the verdict holds outside autocast only.
        depth: How many of them are running.
        aside: The frame of an import or of the collector's callback, while that runs.
        paused: Set while PyTorch runs an operation.
    """

    def __init__(self, stop: Callable[[str], NoReturn], trusted: tuple[str, ...] = ()) -> None:
        """Code of the `trusted` packages may do anything."""
        self._trusted = trusted
        self.codes: dict[CodeType, dict[str, object]] = {}
        self.asks_about_autocast = self.paused = False
        self.depth = 0
        self._stop = stop
        self.aside: FrameType | None = None
        self._passed: set[CodeType] = set()

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        if self.aside is not None or (event == "call" and not self.paused and _is_aside(frame)):
            ends = event == "return" and frame is self.aside
            self.aside = None if ends else self.aside or frame
            return
        if self.paused:
            return
        if not self.inspects(frame):
            if event == "call" and frame.f_back is not None and self.inspects(frame.f_back):
                name = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"
                if not (_CALLS.fullmatch(name) or name.startswith(self._trusted)):
                    self._stop(f"it calls {name.replace(':', '.')}")
        elif event == "c_call":
            self._builtin(argument)
        elif event == "return":
            self.depth -= 1
        elif event == "call":
            self.depth += 1
            if frame.f_code not in self._passed:
                self._enter(frame)

    def inspects(self, frame: FrameType) -> bool:
        trusted = self._trusted and str(frame.f_globals.get("__name__")).startswith(self._trusted)
        return is_inspected(frame) and not trusted

    def _enter(self, frame: FrameType) -> None:
        code, found = frame.f_code, summary(frame.f_code)
        self.codes[code] = frame.f_globals
        if found.stores is not None:
            self._stop(f"it assigns `{found.stores}`")
        if "__dict__" in found.attributes:
            self._stop("it reads a `__dict__`")
        if found.imports and any(map(_is_being_imported, list(sys.modules.values()))):
            self._stop("it imports, which would wait for the import that is calling patch")
        if found.updates:
            try:
                writes = Walk({code: frame.f_globals}, frame.f_locals, None).mutable
            except Mismatch:
                writes = True
            if writes:
                self._stop("it may write to a container")
        self._passed.add(code)

    def _builtin(self, function: object) -> None:
        owner, name = getattr(function, "__self__", None), getattr(function, "__qualname__", "")
        if "autocast" in name and name.startswith(("is_", "get_")):
            self.asks_about_autocast = True
        elif not (
            isinstance(owner, _IMMUTABLE)
            or (isinstance(owner, (dict, list)) and name.rpartition(".")[2] in _READS)
            or (isinstance(owner, type) and issubclass(owner, torch.autograd.Function))
            or _BUILTINS.fullmatch(f"{getattr(function, '__module__', None)}:{name}")
        ):
            self._stop(f"it calls {name}")


@contextlib.contextmanager
def profiled_by(function: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(None)


def _is_aside(frame: FrameType) -> bool:
    """A first import, and whatever the garbage collector calls, are no part of the code."""
    code = frame.f_code
    if code.co_name in ("_find_and_load", "__del__"):
        return True
    if any(getattr(callback, "__code__", None) is code for callback in gc.callbacks):
        return True
    given: list[Any] = [*map(frame.f_locals.get, code.co_varnames[: code.co_argcount][:2])]
    return any(issubclass(type(v), weakref.ref) and weakref.ref.__call__(v) is None for v in given)


def is_inspected(frame: FrameType) -> bool:
    """PyTorch's own modules have settings too, so each `forward` of those counts as the model's."""
    home = frame.f_globals.get("__name__")
    if frame.f_code.co_name == "forward" and str(home).startswith("torch."):
        return True
    return not is_library(home) and not frame.f_code.co_filename.startswith("<frozen")


def _is_being_imported(module: ModuleType) -> bool:
    return bool(getattr(getattr(module, "__dict__", {}).get("__spec__"), "_initializing", False))
