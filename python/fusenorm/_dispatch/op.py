"""`Op`: an operation's function, its back ends, and the choice among them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from fusenorm import _C
from fusenorm._base import checks
from fusenorm._base.formats import Quantized
from fusenorm._dispatch import backends, routes, steering
from fusenorm._dispatch.backends import Arguments, Backend
from fusenorm._dispatch.plans import Plans
from fusenorm._dispatch.record import Call, Route
from fusenorm._dispatch.steering import thread
from fusenorm._torch import internals
from fusenorm._torch.internals import is_dynamo_compiling

_Function = TypeVar("_Function", bound=Callable[..., object])

_DEFAULT_ORDER = ("cuda", "cpu", "native")
OPS: dict[str, "Op"] = {}


def operation(record: type[Call], **fixed: object) -> Callable[[_Function], _Function]:
    """Make a signature and a docstring into a function that runs `record.of(**fixed, **those)`."""

    def decorate(declared: _Function) -> _Function:
        op = OPS[declared.__name__] = Op(declared, record, fixed)
        plans = op._plans

        def function(*args: object, **kwargs: object) -> object:
            if not (is_dynamo_compiling() or thread.steered):
                result = _C.replay(plans, args, kwargs)
                if result is not NotImplemented:
                    return result
            return op._call(args, kwargs, None)

        # Dynamo counts its compilations by the code object, and tracebacks show its name.
        function.__code__ = function.__code__.replace(co_name=op.name)
        return functools.wraps(declared)(function)  # type: ignore[return-value]

    return decorate


def private_operation(record: type[Call], **fixed: object) -> Callable[[_Function], _Function]:
    """The same under the name of a public one, as which it is traced. It has our back ends only."""

    def decorate(declared: _Function) -> _Function:
        op = Op(declared, record, fixed)
        return lambda *args, **kwargs: op._call(args, kwargs, None)  # type: ignore[return-value]

    return decorate


class Op:
    """One operation, as `fusenorm.ops` offers it.

    Attributes:
        name: The function's name.
        backends: Its back ends by name.
    """

    def __init__(
        self, declared: Callable[..., object], record: type[Call], fixed: Arguments
    ) -> None:
        self.name: str = declared.__name__
        self.backends: dict[str, Backend] = {
            "cuda": backends.Fused(self, "cuda"),
            "cpu": backends.Fused(self, "cpu"),
            "torch_compile": backends.Compiled(self, "torch_compile"),
            "native": backends.Native(self, "native"),
        }
        self._declared, self._record = declared, record
        self._fixed = fixed
        # Those that the function may replay unasked, and those that follow a choice made in Python.
        self._plans: Plans = {}
        self._chosen_plans: Plans = {}
        named = inspect.signature(declared).parameters
        self._takes_backend = "backend" in named
        parameters = [p for p in named.values() if p.name != "backend"]
        self._positional = tuple(p.name for p in parameters if p.kind != p.KEYWORD_ONLY)
        self._options = tuple(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def __repr__(self) -> str:
        return f"<fusenorm.ops.{self.name}>"

    def select(self, *args: object, backend: str | None = None, **kwargs: object) -> str:
        """The name of the back end that a call with these arguments would use."""
        arguments = self._bind(args, kwargs)
        return self._choose(self._check(arguments), arguments, backend).name

    def priority(self, names: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        """Within the `with`, and on this thread, try these back ends before the usual ones."""
        if isinstance(names, str):
            raise checks.wrong_type("names", "a list of back ends", names)
        names = tuple(names)
        for name in names:
            if name not in self.backends:
                raise checks.wrong_value("names", f"some of {list(self.backends)}", repr(name))
        return steering.prefer(self.name, names)

    def register_backend(
        self,
        name: str,
        available: bool = True,
        supports: Callable[..., bool] | None = None,
        options: Iterable[str] = (),
    ) -> Callable[[_Function], _Function]:
        """Decorate a function as a back end. It runs only when it is asked for by name.

        The function and `supports` get every positional argument of the operation, and as keywords
        the options that differ from their defaults. The function brings its own autograd.

        Args:
            name: A name that this operation has no back end of.
            available: Whether it can run on this machine.
            supports: Whether it can take a call; None means every call.
            options: The keyword options that it handles. A call that sets another skips it.
        """
        if not isinstance(name, str):
            raise checks.wrong_type("name", "a str", name)
        checks.flag("available", available)
        if supports is not None and not callable(supports):
            raise checks.wrong_type("supports", "a function", supports)
        if isinstance(options, str):
            raise checks.wrong_type("options", "a list of names", options)
        handled = tuple(options)
        for option in handled:
            if option not in self._options:
                raise checks.wrong_value("options", f"some of {list(self._options)}", repr(option))

        def register(function: _Function) -> _Function:
            if name in self.backends or not name or "," in name:
                expected = f"a name without commas that {self.name} has no back end of"
                raise checks.wrong_value("name", expected, repr(name))
            self.backends[name] = backends.Registered(
                self, name, function, available, supports, handled
            )
            return function

        return register

    def _variant(self, **fixed: object) -> Callable[..., Any]:
        """A `private_operation` with this one's signature."""
        return private_operation(self._record, **self._fixed | fixed)(self._declared)

    def _call(self, args: tuple[object, ...], kwargs: Arguments, backend: str | None) -> object:
        """The function, for a call that it has no plan for or that is steered."""
        arguments = self._bind(args, self._without_backend(kwargs) if backend is None else kwargs)
        call = self._check(arguments)
        chosen = self._choose(call, arguments, backend or kwargs.get("backend"))
        if is_dynamo_compiling():
            return chosen._execute(call, arguments)
        result, route = NotImplemented, None
        if isinstance(chosen, backends.Fused):
            # Another package's back end may turn down this call, and take the next.
            others = [self.backends.get(name) for name in _order(self.name)[0]]
            steered = thread.priorities or any(isinstance(b, backends.Registered) for b in others)
            plans = self._chosen_plans if steered or backend else self._plans
            if not call.composed:
                result = routes.by_plan(
                    plans, self._execute, args, kwargs, self._checked, self.name
                )
            route = "operator" if result is NotImplemented else "plan"
        if thread.traces:
            self._trace(arguments, chosen, route)
        if result is not NotImplemented:
            return result
        # A profile is how users tell that the kernels ran, so it names no other back end.
        with internals.profiled(self.name) if route else contextlib.nullcontext():
            return chosen._execute(call, arguments)

    def _execute(self, route: Route, /, *args: object, **kwargs: object) -> object:
        return self._checked(args, kwargs).execute(route)

    def _checked(self, args: tuple[object, ...], kwargs: Arguments) -> Call:
        return self._check(self._bind(args, self._without_backend(kwargs)))

    def _without_backend(self, kwargs: Arguments) -> Arguments:
        return {k: v for k, v in kwargs.items() if k != "backend" or not self._takes_backend}

    def _check(self, arguments: Arguments) -> Call:
        call = self._record.of(**self._fixed, **arguments)
        call.check()
        return call

    def _choose(self, call: Call, arguments: Arguments, backend: str | None) -> Backend:
        if backend is not None:
            return self._require(call, arguments, backend)
        order, unknown = _order(self.name)
        if unknown is not None:
            raise self._cannot(
                call, arguments, "FUSENORM_BACKEND", f"{unknown!r}, which is unknown"
            )
        for name in order:
            if name in self.backends and self.backends[name]._refusal(call, arguments) is None:
                return self.backends[name]
            if name == "cuda" and call.first().is_cuda:
                backends.warn_once_if_gpu_lacks_kernels(call.first().device.index)
        raise AssertionError("native takes every call")

    def _require(self, call: Call, arguments: Arguments, name: str) -> Backend:
        if not isinstance(name, str):
            raise checks.wrong_type("backend", "a str", name)
        if name not in self.backends:
            raise self._cannot(call, arguments, "backend", f"{name!r}, which is unknown")
        refusal = self.backends[name]._refusal(call, arguments)
        if refusal is not None:
            raise self._cannot(call, arguments, "backend", f"{name!r}, but {refusal}")
        return self.backends[name]

    def _cannot(self, call: Call, arguments: Arguments, argument: str, got: str) -> ValueError:
        able = [name for name, b in self.backends.items() if b._refusal(call, arguments) is None]
        expected = f"one that can take this call of {self.name} ({', '.join(able)})"
        return checks.wrong_value(argument, expected, got)

    def _bind(self, args: tuple[object, ...], kwargs: Arguments) -> Arguments:
        """Every argument, in the signature's order. Unlike `inspect`, this can be traced."""
        if len(args) > len(self._positional):
            raise TypeError(
                f"{self.name} takes at most {len(self._positional)} positional arguments"
            )
        for name in kwargs:
            if name not in self._positional[len(args) :] + self._options:
                raise TypeError(f"{self.name} got an unexpected or repeated argument {name!r}")
        values = {**self._defaults, **dict(zip(self._positional, args, strict=False)), **kwargs}
        for name in self._positional + self._options:
            if name not in values:
                raise TypeError(f"{self.name} is missing its argument {name!r}")
        return {name: values[name] for name in self._positional + self._options}

    def _unbind(self, arguments: Arguments) -> tuple[list[object], Arguments]:
        """The positional arguments, and the options that differ from their defaults."""
        options = {}
        for name in self._options:
            value, default = arguments[name], self._defaults[name]
            if (value is not None) if default is None else (value != default):
                options[name] = value
        return [arguments[name] for name in self._positional], options

    def _trace(self, arguments: Arguments, backend: Backend, route: str | None) -> None:
        tensors = [
            value.data if isinstance(value, Quantized) else value
            for value in arguments.values()
            if isinstance(value, (Tensor, Quantized))
        ]
        for calls in thread.traces:
            calls.append(steering.traced(self.name, backend.name, *tensors, route=route))


@internals.fixed_when_traced
def is_steered(op: str) -> bool:
    """Whether a priority or FUSENORM_BACKEND prefers one of the operation's back ends."""
    return _order(op)[0] != _DEFAULT_ORDER


@internals.fixed_when_traced
def _order(op: str) -> tuple[tuple[str, ...], str | None]:
    """The back ends to try, and any name in FUSENORM_BACKEND that no operation knows."""
    preferred = [name for whose, names in thread.priorities if whose == op for name in names]
    unknown = None
    for name in filter(None, map(str.strip, _C.backend_variable().split(","))):
        if name in OPS[op].backends:
            preferred.append(name)
        elif not any(name in other.backends for other in OPS.values()):
            unknown = name
    return tuple(dict.fromkeys([*preferred, *_DEFAULT_ORDER])), unknown
