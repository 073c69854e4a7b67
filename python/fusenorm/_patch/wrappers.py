"""Where TRL, tensor parallelism and others' hooks keep a module's `forward` when they wrap it."""

from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch.nn import Module

_SLOTS = ("forward", "_old_forward")


def places(module: Module) -> Iterator[tuple[Any, str]]:
    """Each is something like a dictionary, and a key of it."""
    yield from ((vars(module), name) for name in _SLOTS)
    registry: Any = vars(module).get("_diffusers_hook")
    if getattr(registry, "_module_ref", None) is module:
        for reference in registry._fn_refs[:1]:
            yield from ((vars(reference), name) for name in ("original_forward", "forward"))
    parallel = [f for f in [vars(module).get("forward")] if _home_of(f).endswith("tensor_parallel")]
    for wrapper in (*by_trl(module), *parallel):
        cell = _Cell(cell_of(wrapper, "original_forward"))
        if getattr(cell.get(""), "__self__", None) is module:  # a copy shares the wrapper
            yield cell, ""
    if _home_of(outer := vars(module).get("forward")).endswith("expert_parallel"):
        yield _Exchanges(cell_of(outer, "implementation").cell_contents, module), "experts_forward"


class _Exchanges:
    """An exchange of tokens between ranks, and those it chooses among, as one dictionary."""

    def __init__(self, exchange: object, module: Module) -> None:
        found = [
            getattr(e, "__dict__", {})
            for e in (exchange, *getattr(exchange, "__dict__", {}).values())
        ]
        self._fields = [
            f for f in found if getattr(f.get("experts_forward"), "__self__", None) is module
        ]

    def get(self, name: str) -> Any:
        return self._fields[0][name] if self._fields else None

    def __setitem__(self, name: str, value: Any) -> None:
        for fields in self._fields:
            fields[name] = value


class _Cell:
    """A closure's variable, as a dictionary with one entry."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def get(self, _: str) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, _: str, value: Any) -> None:
        self._cell.cell_contents = value


def cell_of(function: Any, name: str) -> CellType:
    cells: dict[str, CellType] = dict(
        zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    )
    return cells.get(name, CellType(None))


def by_trl(module: Module) -> Iterator[FunctionType]:
    """Each of TRL's trainers wraps `forward` once. The outermost comes first."""
    waiting = [vars(module).get(name) for name in (*_SLOTS, "_original_forward")]
    for method in waiting:
        function = function_of(method)
        if _home_of(function).startswith("trl."):
            yield function
            waiting.append(cell_of(function, "original_forward").cell_contents)


def _home_of(function: object) -> str:
    return str(function.__globals__.get("__name__")) if isinstance(function, FunctionType) else ""


def function_of(method: object) -> Any:
    """Traced by PyTorch 2.11, `getattr` with a default finds no `__func__`."""
    return method.__func__ if isinstance(method, MethodType) else None
