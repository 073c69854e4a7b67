"""`Op`: an operation's back ends, and the choice among them."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from fusenorm import _backends, _checks, _steering, _torch
from fusenorm._backends import Backend
from fusenorm._C import backend_variable
from fusenorm._families.family import Family
from fusenorm._fp8 import Quantized
from fusenorm._steering import thread
from fusenorm._torch import is_dynamo_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])

_DEFAULT_ORDER = ("cuda", "cpu", "native")
_ops: dict[str, "Op"] = {}


class Op:
    """One operation, as `fusenorm.ops` offers it.

    Attributes:
        name: The function's name.
        backends: Its back ends by name.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        family: Family[Any],
        name: str | None = None,
        **fixed: Any,
    ) -> None:
        """`fixed` are the fields of the family's call record that the function sets itself."""
        self.name: str = name or function.__name__
        self.backends: dict[str, Backend] = {
            "cuda": _backends.Fused(self, "cuda"),
            "cpu": _backends.Fused(self, "cpu"),
            "torch_compile": _backends.Compiled(self, "torch_compile"),
            "native": _backends.Native(self, "native"),
        }
        self._family = family
        self._shortcut = family.shortcut
        self._fixed = fixed
        parameters = [
            p for p in inspect.signature(function).parameters.values() if p.name != "backend"
        ]
        self._positional = tuple(p.name for p in parameters if p.kind != p.KEYWORD_ONLY)
        self._options = tuple(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        _ops[self.name] = self

    def __repr__(self) -> str:
        return f"<fusenorm.ops.{self.name}>"

    def select(self, *args: Any, backend: str | None = None, **kwargs: Any) -> str:
        """The name of the back end that a call with these arguments would use."""
        call = self._bind(args, kwargs)
        self._family.check(call)
        return self._choose(call, backend).name

    def priority(self, names: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        """Within the `with`, and on this thread, try these back ends before the usual ones."""
        if isinstance(names, str):
            raise _checks.wrong_type("names", "a list of back ends", names)
        names = tuple(names)
        for name in names:
            if name not in self.backends:
                raise _checks.wrong_value("names", f"some of {list(self.backends)}", repr(name))
        return _steering.prefer(self.name, names)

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
            raise _checks.wrong_type("name", "a str", name)
        _checks.flag("available", available)
        if supports is not None and not callable(supports):
            raise _checks.wrong_type("supports", "a function", supports)
        if isinstance(options, str):
            raise _checks.wrong_type("options", "a list of names", options)
        handled = tuple(options)
        for option in handled:
            if option not in self._options:
                raise _checks.wrong_value("options", f"some of {list(self._options)}", repr(option))

        def register(function: _Function) -> _Function:
            if name in self.backends or not name or "," in name:
                expected = f"a name without commas that {self.name} has no back end of"
                raise _checks.wrong_value("name", expected, repr(name))
            self.backends[name] = _backends.Registered(
                self, name, function, available, supports, handled
            )
            return function

        return register

    def _dispatch(self, fields: tuple[Any, ...], backend: str | None) -> Any:
        """`fields` are those of the call record, which takes too long to make for a shortcut."""
        eager = not is_dynamo_compiling()
        if eager and backend is None and not (thread.steered or backend_variable()):
            try:
                result = self._shortcut(fields)
            except (TypeError, ValueError, RuntimeError, IndexError, AttributeError, BufferError):
                result = None  # nothing was written, and the way below finds the cause
            if result is not None:
                return result
        call = self._family.record(*fields)
        self._family.check(call)
        chosen = self._choose(call, backend)
        if eager and thread.traces:
            self._record(call, chosen)
        return chosen._execute(call)

    def _choose(self, call: Any, backend: str | None) -> Backend:
        if backend is not None:
            return self._require(call, backend)
        order, unknown = _order(self.name)
        if unknown is not None:
            raise self._cannot(call, "FUSENORM_BACKEND", f"{unknown!r}, which is unknown")
        for name in order:
            if self.backends[name]._refusal(call) is None:
                return self.backends[name]
            if name == "cuda" and self._family.first_tensor(call).is_cuda:
                _backends.warn_once_if_gpu_lacks_kernels(
                    self._family.first_tensor(call).device.index
                )
        raise AssertionError("native takes every call")

    def _require(self, call: Any, name: str) -> Backend:
        if not isinstance(name, str):
            raise _checks.wrong_type("backend", "a str", name)
        if name not in self.backends:
            raise self._cannot(call, "backend", f"{name!r}, which is unknown")
        refusal = self.backends[name]._refusal(call)
        if refusal is not None:
            raise self._cannot(call, "backend", f"{name!r}, but {refusal}")
        return self.backends[name]

    def _cannot(self, call: Any, argument: str, got: str) -> ValueError:
        able = [name for name, backend in self.backends.items() if backend._refusal(call) is None]
        expected = f"one that can take this call of {self.name} ({', '.join(able)})"
        return _checks.wrong_value(argument, expected, got)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call record for the function's arguments. Unlike `inspect`, this can be traced."""
        if len(args) > len(self._positional):
            raise TypeError(
                f"{self.name} takes at most {len(self._positional)} positional arguments"
            )
        for name in kwargs:
            if name not in self._positional[len(args) :] + self._options:
                raise TypeError(f"{self.name} got an unexpected or repeated argument {name!r}")
        values = {**self._defaults, **dict(zip(self._positional, args, strict=False)), **kwargs}
        for name in self._positional:
            if name not in values:
                raise TypeError(f"{self.name} is missing its argument {name!r}")
        return self._family.record(**self._fixed, **values)

    def _unbind(self, call: Any) -> tuple[list[Any], dict[str, Any]]:
        """The positional arguments, and the options that differ from their defaults."""
        options = {}
        for name in self._options:
            value, default = getattr(call, name), self._defaults[name]
            if (value is not None) if default is None else (value != default):
                options[name] = value
        return [getattr(call, name) for name in self._positional], options

    def _record(self, call: Any, backend: Backend) -> None:
        values = [getattr(call, name) for name in self._positional + self._options]
        tensors = [
            value.data if isinstance(value, Quantized) else value
            for value in values
            if isinstance(value, (Tensor, Quantized))
        ]
        shapes, dtypes = tuple(tuple(t.shape) for t in tensors), tuple(t.dtype for t in tensors)
        for calls in thread.traces:
            calls.append(_steering.TracedCall(self.name, backend.name, shapes, dtypes))


@_torch.fixed_when_traced
def _order(op: str) -> tuple[tuple[str, ...], str | None]:
    """The back ends to try, and any name in FUSENORM_BACKEND that no operation knows."""
    preferred = [name for whose, names in thread.priorities if whose == op for name in names]
    unknown = None
    for name in filter(None, map(str.strip, backend_variable().split(","))):
        if name in _ops[op].backends:
            preferred.append(name)
        elif not any(name in other.backends for other in _ops.values()):
            unknown = name
    return tuple(dict.fromkeys([*preferred, *_DEFAULT_ORDER])), unknown
