"""Each thread's priorities and traces."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class TracedCall:
    """One call. `shapes` and `dtypes` are those of its tensor arguments, x first."""

    op: str
    backend: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    # To the kernels: "plan" or "operator".
    _route: str | None = field(default=None, repr=False, compare=False)


class _ThreadState(threading.local):
    # Pairs of an operation's name and its preferred back ends, the innermost `with` first.
    priorities: tuple[tuple[str, tuple[str, ...]], ...] = ()
    traces: tuple[list[TracedCall], ...] = ()
    steered = False  # whether there is either: one lookup on every call


thread = _ThreadState()
_AS_IT_IS = contextlib.nullcontext()


@contextlib.contextmanager
def _steering(**fields: object) -> Iterator[None]:
    outer = thread.priorities, thread.traces, thread.steered
    vars(thread).update(fields, steered=True)
    try:
        yield
    finally:
        thread.priorities, thread.traces, thread.steered = outer


@contextlib.contextmanager
def prefer(op: str, names: tuple[str, ...]) -> Iterator[None]:
    with _steering(priorities=((op, names), *thread.priorities)):
        yield


def unsteered() -> contextlib.AbstractContextManager[None]:
    """For calls that are not the user's. Compiled ones are not traced, and choose only once."""
    steered = not torch.compiler.is_dynamo_compiling() and thread.steered
    return _steering(priorities=(), traces=()) if steered else _AS_IT_IS


def traced(op: str, backend: str, *tensors: torch.Tensor, route: str | None = None) -> TracedCall:
    shapes, dtypes = tuple(tuple(t.shape) for t in tensors), tuple(t.dtype for t in tensors)
    return TracedCall(op, backend, shapes, dtypes, route)


def note(op: str, backend: str, *tensors: torch.Tensor) -> None:
    """For a step that is no operation of ours, and so has no record."""
    for calls in thread.traces:
        calls.append(traced(op, backend, *tensors))


@contextlib.contextmanager
def trace() -> Iterator[list[TracedCall]]:
    """List this thread's eager calls, each with its `op`, `backend`, `shapes` and `dtypes`."""
    calls: list[TracedCall] = []
    with _steering(traces=(*thread.traces, calls)):
        yield calls
