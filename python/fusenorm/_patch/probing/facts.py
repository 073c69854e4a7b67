"""What a probe's verdict rests on: every value that the code which ran could have read.

The walk starts at the module and at the globals of that code, and follows each attribute that the
code names, through containers, closures and settings objects. It becomes one Python expression, so
that checking it on each call is cheap, and so that `torch.compile` turns it into guards.
"""

import enum
import functools
import inspect
import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Sequential

from fusenorm._patch.analysis import source
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.probing.code import is_library, summary

Codes = Mapping[CodeType, dict[str, object]]  # each with its globals

_EQUAL = (numbers.Number, str, bytes, torch.dtype, torch.device, numpy.generic, frozenset, range)
_EVERY_MODULE_HAS = frozenset(dir(Module()))
_ABSENT = SimpleNamespace()
_MOST_CHECKS = 200
Hold = Callable[[Module | None], bool]
# By the id of its code, for a profile function that has to know which of them a call has asked.
HOLDS: weakref.WeakValueDictionary[int, Hold] = weakref.WeakValueDictionary()


class _Globals:
    """`torch.compile` follows an attribute more lightly than a key of a module's dictionary."""

    def __init__(self, variables: dict[str, object]) -> None:
        self.__dict__ = variables


class Imported:
    """Stands for a function that the code imports each time that it runs."""

    def __init__(self, home: ModuleType, name: str) -> None:
        self.home, self.name = home, name

    def __call__(self, *args: object, **kwargs: object) -> object:
        return getattr(self.home, self.name)(*args, **kwargs)


class Facts:
    """It holds no module, so modules that are alike can share it.

    Attributes:
        hold: Whether all those values are, for this module and now, what the probe saw.
        children: The module's descendants that the code may call.
    """

    def __init__(self, codes: Codes, module: Module | None, function: object = None) -> None:
        walk = Walk(codes, {"module": module}, function)
        test = " and ".join(walk.checks) or "True"
        self.hold: Hold = walk.compiled(test)
        HOLDS[id(self.hold.__code__)] = self.hold
        self.children: Callable[[Module], list[Module]]
        self.children = walk.compiled(f"[{', '.join(walk.children)}]")


class Walk:
    """From these variables, the code's globals and a function's closure, to all that it can read.

    Attributes:
        checks: Expressions that are true for as long as those values stay.
        mutable: Whether it reached a container that the code could write to.
    """

    def __init__(self, codes: Codes, variables: Mapping[str, object], function: object) -> None:
        self._codes = codes
        summaries = [summary(code) for code in codes]
        self._names = {name for found in summaries for name in found.attributes}
        self._strings = {text for found in summaries for text in found.strings}
        self._quoted: set[str] = set()
        self._walk(variables, function)
        # Any string that the code holds or has read may be a key, or an attribute's name.
        if any({"getattr", "hasattr"} & found.globals for found in summaries):
            self._quoted = set(filter(str.isidentifier, self._strings))
        self._walk(variables, function)

    def compiled(self, expression: str) -> Any:
        made = eval(f"lambda {', '.join(self._bound)}: lambda module: {expression}", globals())
        return made(*self._bound.values())

    def _walk(self, variables: Mapping[str, object], function: object) -> None:
        self.checks: dict[str, None] = {}
        self.children: list[str] = []
        self.mutable = False
        self._bound: dict[str, object] = {}
        self._path: list[int] = []
        for name, value in variables.items():
            if isinstance(value, Module):
                self._module(name, value, is_twinned=True)
            elif value is not None:
                self._note(name, value)
        for code, home in self._codes.items():
            names = [n for n in sorted(summary(code).globals) if n in home]
            names = [n for n in names if not _is_library_module(home[n])]
            place = self._bind(_Globals(home)) if names else ""
            for name in names:
                self._note(_attribute(place, name), home[name], is_global=True)
        for cell in getattr(function, "__closure__", None) or ():
            value = source.contents(cell)
            if isinstance(value, Imported):
                place = _attribute(self._bind(value.home), value.name)
                self._note(place, getattr(value.home, value.name), is_global=True)

    def _bind(self, value: object) -> str:
        name = f"_{len(self._bound)}"
        self._bound[name] = value
        return name

    def _check(self, expression: str) -> None:
        self.checks[expression] = None
        if len(self.checks) > _MOST_CHECKS:
            raise Mismatch("it reads more settings than can be checked on each call")

    def _same(self, at: str, value: object) -> None:
        self._check(f"{at} is {self._bind(value)}")

    def _note(self, at: str, value: object, is_global: bool = False) -> None:
        """`at` is the expression that gives the value. A global is the same object in a copy."""
        if value is None or isinstance(value, bool):
            self._check(f"{at} is {value}")
        elif value is _ABSENT or value is Ellipsis or isinstance(value, enum.Enum):
            self._same(at, value)
        elif _is_constant(value):
            self._strings.update([value] if isinstance(value, str) else ())
            self._check(f"{at} == {self._bind(value)}")
        elif isinstance(value, Tensor):  # a twin has its own, and a probe may read no other
            self._check(f"{at} is not None")
        elif id(value) not in self._path:
            self._path.append(id(value))
            self._compound(at, value, is_global)
            self._path.pop()

    def _compound(self, at: str, value: object, is_global: bool) -> None:
        if is_global:
            self._same(at, value)
        if isinstance(value, (tuple, list, dict, set)):
            self._container(at, value, is_global)
        elif isinstance(value, FunctionType):
            self._function(at, value, is_global)
        elif isinstance(value, MethodType):
            self._note(f"function_of({at})", value.__func__, is_global=True)
            self._note(f"{at}.__self__", value.__self__)
        elif isinstance(value, functools.partial):
            self._same(f"type({at})", type(value))
            for part in ("func", "args", "keywords"):
                self._note(f"{at}.{part}", getattr(value, part))
        elif isinstance(value, Module):
            if not type(value).__module__.startswith("kernels."):  # which wraps a function in one
                self._module(at, value, is_twinned=False)
        elif isinstance(value, torch.jit.ScriptFunction):
            if "prim::If" in str(value.inlined_graph):
                raise Mismatch("it calls TorchScript with a branch, which a probe cannot follow")
            self._same(at, value)
        elif isinstance(value, (type, ModuleType)):
            self._same(at, value)
            if isinstance(value, type) and issubclass(value, Module):
                self._note(f"{at}.forward", value.forward, is_global=True)
            elif not is_library(value.__module__ if isinstance(value, type) else value.__name__):
                self._attributes(at, value)
        elif callable(value) and is_library(type(value).__module__):
            self._same(at, value)
            self.mutable |= not isinstance(getattr(value, "__self__", None), (ModuleType, type))
        elif hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            self._same(f"type({at})", type(value))
            self._attributes(at, value)
        else:
            raise Mismatch(f"it reads a {type(value).__name__}, whose changes we could not notice")

    def _container(self, at: str, value: Any, is_global: bool) -> None:
        self.mutable |= not isinstance(value, tuple)
        self._same(f"type({at})", type(value))
        if isinstance(value, set):
            self._check(f"{at} == {self._bind(set(value))}")
        elif isinstance(value, dict):
            self._check(f"len({at}) == {len(value)}")
            is_registry = is_global and len(value) > 8 and all(type(key) is str for key in value)
            for key, item in dict.items(value):
                if not is_registry or key in self._strings:
                    self._note(f"_item({at}, {self._bind(key)})", item)
        else:
            self._check(f"len({at}) == {len(value)}")
            for index, item in enumerate(value):
                self._note(f"{at}[{index}]", item)

    def _function(self, at: str, value: FunctionType, is_global: bool) -> None:
        """Each layer may have a lambda of its own. They are alike if their closures are."""
        if is_library(value.__globals__.get("__name__")):
            self._same(at, value)
            return
        if not is_global:
            self._same(f"getattr({at}, '__code__', None)", value.__code__)
        if value.__code__ not in self._codes:
            return
        for part in ("__defaults__", "__kwdefaults__"):
            # A function that is the same object can only differ by a default that is mutable.
            given = getattr(value, part)
            values = given.values() if isinstance(given, dict) else given or ()
            if values and not (is_global and all(map(_is_constant, values))):
                self._note(f"{at}.{part}", given)
        for index, cell in enumerate(value.__closure__ or ()):
            if value.__code__.co_freevars[index] != "__class__":
                self._note(f"{at}.__closure__[{index}].cell_contents", source.contents(cell))
        for name in sorted(self._names & vars(value).keys()):
            self._note(_attribute(at, name), vars(value)[name])

    def _module(self, at: str, module: Module, is_twinned: bool) -> None:
        """A twin is probed in both modes. A module that the code reaches otherwise is not."""
        kind = type(module)
        if at != "module" or kind.forward.__code__ in self._codes:
            self._note(f"getattr(type({at}), 'forward', None)", kind.forward, is_global=True)
        if "training" in self._names and not is_twinned:
            self._check(f"{at}.training is {module.training}")
        holds_all = isinstance(module, (Sequential, ModuleList, ModuleDict))
        if holds_all:
            self._check(f"list({at}._modules) == {list(module._modules)}")
        for name, child in module._modules.items():
            if holds_all or name in self._names | self._quoted:
                place = f"{at}._modules.get({name!r})"
                if child is not None and is_twinned:
                    self.children.append(place)
                    self._module(place, child, is_twinned)
                else:
                    self._note(place, child)
        for store in ("_parameters", "_buffers"):
            for name, tensor in getattr(module, store).items():
                if name in self._names | self._quoted:
                    self._note(f"{at}.{store}.get({name!r}, _ABSENT)", tensor)
        registered = {*module._modules, *module._parameters, *module._buffers}
        self._attributes(at, module, _EVERY_MODULE_HAS | registered)

    def _attributes(self, at: str, holder: object, but: Iterable[str] = ()) -> None:
        kind = type(holder)
        hooks = [getattr(kind, name, None) for name in ("__getattr__", "__getattribute__")]
        computes = any(getattr(hook, "__code__", None) in self._codes for hook in hooks)
        for name in sorted((self._names | self._quoted).difference(but)):
            value = inspect.getattr_static(holder, name, _ABSENT)
            own = name in getattr(holder, "__dict__", ())
            if isinstance(value, (FunctionType, classmethod, staticmethod)) and not own:
                method = getattr(holder, name)
                function = function_of(method) or method
                place = _attribute(at, name)
                self._note(place if function is method else f"function_of({place})", function, True)
            elif inspect.ismemberdescriptor(value) or not (hasattr(value, "__get__") and not own):
                # A property's own code has run under the probe, so what it reads is among these.
                if value is not _ABSENT or computes:
                    value = getattr(holder, name, _ABSENT)
                if value is not _ABSENT or name in self._quoted:
                    self._note(_attribute(at, name), value)


def _attribute(at: str, name: str) -> str:
    return f"getattr({at}, {name!r}, _ABSENT)"


def _item(values: dict[object, object], key: object) -> object:
    return values.get(key, _ABSENT) if type(values) is dict else dict.get(values, key, _ABSENT)


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, _EQUAL)


def _is_library_module(value: object) -> bool:
    return isinstance(value, ModuleType) and is_library(value.__name__)


def function_of(method: object) -> Any:
    """Traced by PyTorch 2.11, `getattr` with a default finds no `__func__`."""
    return method.__func__ if isinstance(method, MethodType) else None
