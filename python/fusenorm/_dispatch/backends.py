"""The kinds of back end. Each gets a checked call's record, and its arguments by name."""

import abc
import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from fusenorm import _C
from fusenorm._base.formats import CASTS, Quantized, settings
from fusenorm._dispatch.record import Call, Named
from fusenorm._dispatch.routes import ByFormula, ByOperator
from fusenorm._torch import internals, names

Arguments = dict[str, Any]


class _Operation(Protocol):
    name: str

    def _bind(self, args: tuple[object, ...], kwargs: Arguments) -> Arguments: ...
    def _unbind(self, arguments: Arguments) -> tuple[list[object], Arguments]: ...
    def _check(self, arguments: Arguments) -> Call: ...
    def _call(self, args: tuple[object, ...], kwargs: Arguments, backend: str | None) -> object: ...


class Backend(abc.ABC):
    """One way to run an operation. `supports` and `run` take the operation's own arguments."""

    def __init__(self, op: _Operation, name: str) -> None:
        self._op = op
        self.name = name

    def __repr__(self) -> str:
        return f"<back end {self.name!r} of {self._op.name}>"

    @property
    def available(self) -> bool:
        """Whether it can run on this machine, with this build."""
        return True

    def supports(self, *args: object, **kwargs: object) -> bool:
        """Whether it can take this call. None can take one with a bad argument."""
        arguments = self._op._bind(args, kwargs)
        try:
            call = self._op._check(arguments)
        except (TypeError, ValueError):
            return False
        return self._refusal(call, arguments) is None

    def run(self, *args: object, **kwargs: object) -> Any:
        """Run the call here, or raise ValueError if it is not supported."""
        return self._op._call(args, kwargs, self.name)

    def _refusal(self, call: Call, arguments: Arguments) -> str | None:
        """Why it cannot take the call, if it cannot."""
        return None

    @abc.abstractmethod
    def _execute(self, call: Call, arguments: Arguments) -> object: ...


@functools.cache
def _gpu_has_kernels(index: int) -> bool:
    return torch.version.hip is None and not _C.gpu_fault(index)


@internals.fixed_when_traced
def gpu_has_kernels(index: int) -> bool:
    return _gpu_has_kernels(index)


def why_gpu_lacks_kernels(index: int) -> str:
    """The cause and the cure."""
    if torch.version.hip is not None:
        return "On ROCm, FUSENORM_BACKEND=torch_compile is faster."
    fault, built = _C.gpu_fault(index), _C.cuda_architectures()
    if "NVIDIA driver" in fault:
        return f"The cause: {fault}."
    return (
        f"This build has {f'code for architectures {built} ({fault})' if built else 'no CUDA code'}"
        ". To get kernels, install fusenorm from source on this machine with nvcc on PATH. They "
        "need compute capability 8.0."
    )


_warned: set[int] = set()


@internals.fixed_when_traced
def warn_once_if_gpu_lacks_kernels(index: int) -> None:
    if index in _warned or gpu_has_kernels(index):
        return
    _warned.add(index)
    message = (
        f"fusenorm has no kernels for cuda:{index} and falls back to plain PyTorch. "
        f"{why_gpu_lacks_kernels(index)}"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class Fused(Backend):
    """The C++ kernels for the device that it is named after."""

    @property
    def available(self) -> bool:
        if self.name == "cpu":
            return True
        return torch.cuda.is_available() and gpu_has_kernels(torch.cuda.current_device())

    def _refusal(self, call: Call, arguments: Arguments) -> str | None:
        device = call.first().device
        if device.type != self.name:
            return f"the tensors are on {device.type}"
        if device.type == "cuda" and not gpu_has_kernels(device.index):
            return "this build has no kernels for the GPU"
        if names.lacking:
            return f"this release of PyTorch has no {names.lacking[0]}"
        if internals.in_forward_mode():
            return "it has no forward-mode derivatives"
        if internals.is_exporting_onnx():
            return "ONNX has no such operator"
        return call.beyond_kernels()

    def _execute(self, call: Call, arguments: Arguments) -> object:
        return call.execute(ByOperator())


class Native(Backend):
    """Plain PyTorch: it takes every call on every device."""

    def _execute(self, call: Call, arguments: Arguments) -> object:
        return call.execute(ByFormula())


class Compiled(Backend):
    """`native` under `torch.compile`."""

    def __init__(self, op: _Operation, name: str) -> None:
        super().__init__(op, name)
        self._compiled: dict[tuple[object, ...], Callable[[Call], Named]] = {}

    def _execute(self, call: Call, arguments: Arguments) -> object:
        if internals.is_dynamo_compiling():
            return call.execute(ByFormula())
        key = tuple(map(_specialisation, arguments.values()))
        if key not in self._compiled:
            # PyTorch stops compiling a function after a few variants, so each gets its own copy.
            formula = type(call).formula
            copy = types.FunctionType(formula.__code__.replace(), formula.__globals__)
            self._compiled[key] = torch.compile(copy)
        return call.execute(ByFormula(self._compiled[key]))


def _specialisation(value: object) -> object:
    """What about an argument calls for separately compiled code."""
    if isinstance(value, Tensor):
        return value.dtype, value.dim(), value.device, internals.needs_gradient([value])
    if callable(value):
        return None
    if isinstance(value, tuple):
        return tuple(map(_specialisation, value))
    if isinstance(value, Quantized):
        return _specialisation(value.data), settings(value.spec)
    return settings(value) if isinstance(value, CASTS) else value


class Registered(Backend):
    """Another package's function."""

    def __init__(
        self,
        op: _Operation,
        name: str,
        function: Callable[..., object],
        available: bool,
        supports: Callable[..., bool] | None,
        options: tuple[str, ...],
    ) -> None:
        super().__init__(op, name)
        self._function = function
        self._available = available
        self._supports = supports
        self._options = options

    @property
    def available(self) -> bool:
        return self._available

    def _refusal(self, call: Call, arguments: Arguments) -> str | None:
        if not self._available:
            return "it is not available"
        args, options = self._op._unbind(arguments)
        for option in options:
            if option not in self._options:
                return f"it does not take {option}"
        if self._supports is not None and not self._supports(*args, **options):
            return "its supports() declined"
        return None

    def _execute(self, call: Call, arguments: Arguments) -> object:
        args, options = self._op._unbind(arguments)
        return self._function(*args, **options)
