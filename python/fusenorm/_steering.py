"""Each thread's priorities and traces."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class TracedCall:
    """One call. `shapes` and `dtypes` are those of its tensor arguments, x first."""

    op: str
    backend: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]


class _ThreadState(threading.local):
    # Pairs of an operation's name and its preferred back ends, the innermost `with` first.
    priorities: tuple[tuple[str, tuple[str, ...]], ...] = ()
    traces: tuple[list[TracedCall], ...] = ()


thread = _ThreadState()


@contextlib.contextmanager
def prefer(op: str, names: tuple[str, ...]) -> Iterator[None]:
    outer = thread.priorities
    thread.priorities = ((op, names), *outer)
    try:
        yield
    finally:
        thread.priorities = outer


@contextlib.contextmanager
def trace() -> Iterator[list[TracedCall]]:
    """List this thread's eager calls, each with its `op`, `backend`, `shapes` and `dtypes`."""
    calls: list[TracedCall] = []
    outer = thread.traces
    thread.traces = (*outer, calls)
    try:
        yield calls
    finally:
        thread.traces = outer
