"""All that a replay takes for granted: the state of some objects, and PyTorch's own settings."""

import copy
import functools
import weakref
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda, cudnn

from fusenorm import _C
from fusenorm._graphs.forms import CONSTANTS
from fusenorm._torch import internals

# These hooks of a module cannot affect its calls.
_IDLE = ("_state_dict_", "_load_state_dict_", "_forward_hooks_", "_forward_pre_hooks_")
_FOREIGN = ("logging", "threading", "torch.distributed", "accelerate", "fusenorm._patch")


class _Same:
    """Equals one object only, whatever that object's own `==` does."""

    __slots__ = ("get",)

    def __init__(self, value: object) -> None:
        self.get = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        return other is not None and self.get() is other


class _SameTensor:
    __slots__ = ("get", "state")

    def __init__(self, tensor: Tensor) -> None:
        self.get, self.state = weakref.ref(tensor), _state_of(tensor)

    def __eq__(self, other: object) -> bool:
        tensor = self.get()
        return tensor is not None and tensor is other and _state_of(tensor) == self.state


def _state_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.requires_grad, tensor.dtype, tensor.shape, tensor.stride()


class Snapshot:
    """A copy of the attributes of all that an object holds, which keeps none of it alive.

    A model with adapters has thousands of modules. So the check is one comparison of two lists of
    dictionaries, which runs in C.
    """

    def __init__(self, root: object) -> None:
        self._tensors: list[_SameTensor] = []
        self._waiting, self._seen = [root], {id(root)}
        self._empty: list[object] = []
        self._cells: list[CellType] = []
        self._contents: list[CellType] = []
        with internals.without_subclasses():
            self._fields = [self._fields_of(holder) for holder in self._waiting]
        self._holders = [weakref.ref(holder) for holder in self._waiting]
        self._kinds: list[Any] = list(map(type, self._waiting))
        self._forwards = {kind: kind.forward for kind in self._kinds if hasattr(kind, "forward")}
        del self._waiting, self._seen

    def is_of(self, root: object) -> bool:
        return self._holders[0]() is root

    def holds(self) -> bool:
        holders = list(map(weakref.ref.__call__, self._holders))
        try:
            with internals.without_subclasses():
                return (
                    self._kinds == list(map(type, holders))
                    and not any(self._empty)
                    and self._fields == list(map(vars, holders))
                    and self._contents == self._cells
                    and all([kind.forward is old for kind, old in self._forwards.items()])  # noqa: C419
                )
        except (ReferenceError, RuntimeError, ValueError):  # a number has become an array
            return False

    def tensors(self) -> list[Tensor]:
        """Those that are alive, which are all of them while the snapshot holds."""
        return [tensor for same in self._tensors if (tensor := same.get()) is not None]

    def _fields_of(self, holder: object) -> dict[str, object]:
        return {
            name: value if name.startswith(_IDLE) else self._copy(value)
            for name, value in vars(holder).items()
        }

    def _copy(self, value: Any) -> object:
        kind: Any = type(value)
        if kind in CONSTANTS:
            return value
        if isinstance(value, (dict, list, set)) and not value:  # as most of a module's are
            self._empty.append(value)
            return value
        if isinstance(value, dict):
            return {key: self._copy(part) for key, part in dict.items(value)}
        if isinstance(value, (list, tuple)):
            parts = [self._copy(part) for part in value]
            return parts if isinstance(value, list) else tuple(parts)
        if kind is set:
            return copy.copy(value)
        if not kind.__weakrefoffset__:
            return value
        if isinstance(value, Tensor):
            self._tensors.append(same := _SameTensor(value))
            self._enter(value)  # a quantised weight has its scales as attributes
            return same
        if kind is MethodType:
            return weakref.proxy(value)
        self._enter(value)
        return weakref.proxy(value) if kind.__eq__ is object.__eq__ else _Same(value)

    def _enter(self, value: object) -> None:
        if id(value) in self._seen or isinstance(value, (type, ModuleType)):
            return
        self._seen.add(id(value))
        if isinstance(value, functools.partial):
            self._copy([value.func, value.args, value.keywords])
        elif isinstance(value, FunctionType):
            for cell in [cell for cell in value.__closure__ or () if cell != CellType()]:
                self._cells.append(cell)
                self._contents.append(contents := CellType())
                contents.cell_contents = self._copy(cell.cell_contents)
        elif getattr(value, "__dict__", None) and not type(value).__module__.startswith(_FOREIGN):
            self._waiting.append(value)


def settings() -> tuple[object, ...]:
    """The process's own, by which PyTorch and we choose kernels."""
    return (
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cudnn.enabled,
        cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
        _C.backend_variable(),
    )
