"""What a probe's verdict rests on, in a form that is cheap to check on each call.

That is whatever the code names: attributes of its module, the module's methods and children, and
global functions and constants, with all that those name in turn.
"""

import functools
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._patch import forward, source
from fusenorm._patch.calling import has_hooks

_SIMPLE = (bool, int, float, str, type(None), torch.dtype)
_EVERY_MODULE_HAS = frozenset(dir(Module()))


class _Globals:
    """`torch.compile` follows an attribute more lightly than a key of a module's dictionary."""

    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__globals__


class Imported:
    """Stands for a function that the code imports each time that it runs."""

    def __init__(self, home: Any, name: str) -> None:
        self.home, self.name = home, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.home, self.name)(*args, **kwargs)


class Facts:
    """Of a function that gets `holder` as `self`; by default, of a module's own `forward`."""

    def __init__(self, holder: Any, function: Any = None, names: set[str] | None = None) -> None:
        self.forward = type(holder).forward if function is None and names is None else None
        self.names = names or set()
        self.values: Any = {}
        self.methods: Any = {}
        self.parts: Any = {}
        self.shared: Any = {}
        self._seen: set[object] = set()
        self._holder = holder
        self._read(function or self.forward)
        for name in sorted(self.names) if names else ():
            self._note(name)
        del self._seen, self._holder
        self.children = tuple(item for item in self.parts.items() if item[1].forward is not None)
        self.shared = tuple((at, name, value) for (_, name), (at, value) in self.shared.items())
        self.values, self.methods, self.parts = (
            tuple(found.items()) for found in (self.values, self.methods, self.parts)
        )

    def hold(self, holder: Any, warns: bool = False) -> bool:
        holds = self.forward is None or getattr(type(holder), "forward", None) is self.forward
        for name, value in self.values:
            holds = holds and getattr(holder, name, None) == value
        for name, value in self.methods:
            holds = holds and _identity(getattr(holder, name, None)) == value
        for name, part in self.parts:
            child = holder._modules.get(name) if holds and part.forward is not None else None
            holds = holds and part.hold(getattr(holder, name, None) if child is None else child)
        for place, name, value in self.shared:
            holds = holds and getattr(place, name, None) == value
        if warns and not holds:
            forward.warn_of_fallback(type(holder).__name__, forward.CHANGED)
        return holds

    def is_watched(self, module: Any) -> bool:
        """Whether someone would notice that a child is not called."""
        for name, part in self.children:
            child = module._modules.get(name)
            if child is None or has_hooks(child) or not forward.is_stock(child):
                return True
            if part.children and part.is_watched(child):
                return True
        return False

    def numbers(self, *kinds: type) -> list[Any]:
        """The positive ones, which are the candidates for an eps, a limit or a size."""
        found = [value for _, value in self.values] + [value for *_, value in self.shared]
        found += [number for _, part in self.parts for number in part.numbers(*kinds)]
        return list(dict.fromkeys(n for n in found if type(n) in kinds and 0 < n < 1e30))

    def _read(self, function: Any, depth: int = 0) -> None:
        if isinstance(function, Imported):
            home, name, function = (
                function.home,
                function.name,
                getattr(function.home, function.name),
            )
            self.shared[id(vars(home)), name] = home, function
        if isinstance(function, Module):  # the `kernels` package turns functions into modules
            function = type(function).forward
        function = function.func if isinstance(function, functools.partial) else function
        if type(function) is not FunctionType or function in self._seen:
            return
        if depth and _is_library(function.__globals__.get("__name__", "")):
            return
        self._seen.add(function)
        codes = list(source.codes_in(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        quoted = {c for code in codes for c in code.co_consts if type(c) is str}
        self.names |= {*names, *quoted}
        for name in names:
            self._note(name)
        if {"getattr", "hasattr"} & set(names):
            for name in sorted(filter(str.isidentifier, quoted)):
                self._note(name, even_if_absent=True)
        called = [source.contents(cell) for cell in function.__closure__ or ()]
        for value in called + list(self._globals(_Globals(function), names)):
            if depth < 4:
                self._read(value, depth + 1)

    def _globals(self, place: Any, names: list[str]) -> Iterator[object]:
        for name in names:
            value = vars(place).get(name)
            if isinstance(value, ModuleType):
                if not isinstance(place, ModuleType) and not _is_library(value.__name__):
                    yield from self._globals(value, names)
            elif name in vars(place) and (callable(value) or type(value) in _SIMPLE):
                self.shared[id(vars(place)), name] = place, value
                yield value

    def _note(self, name: str, even_if_absent: bool = False) -> None:
        if self._holder is None or name in _EVERY_MODULE_HAS or name in self.parts:
            return
        if not (even_if_absent or hasattr(self._holder, name)):
            return
        value = getattr(self._holder, name, None)
        if _is_simple(value):
            self.values[name] = value
        elif isinstance(value, Module):
            self.parts[name] = Facts(value)
        elif callable(value):
            self.methods[name] = _identity(value)
            self._read(value.__func__ if isinstance(value, MethodType) else value)
        elif not isinstance(value, Tensor) and isinstance(self._holder, Module):
            self.parts[name] = Facts(value, names=set(self.names))  # such as a config


def _is_simple(value: object) -> bool:
    return all(map(_is_simple, value)) if isinstance(value, tuple) else type(value) in _SIMPLE


def _identity(function: Any) -> object:
    """Equal for a function and for its like in a copy of the module."""
    if isinstance(function, functools.partial):
        return function.func, function.args, tuple(function.keywords.items())
    return function.__func__ if isinstance(function, MethodType) else function


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("torch", "numpy", "fusenorm") or package in sys.stdlib_module_names
