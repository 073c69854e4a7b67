"""Results that are computed later or earlier than the model's code says.

A `Pending` waits for its readers, so that one kernel can serve several expressions. A fusion lets a
site return one, and has each use that is no site of its own call `settle`, so the model's code
never sees it. An `Ahead` was computed beside an earlier expression, and is used if it still holds.
"""

import ast
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.analysis.flow import position
from fusenorm._torch import internals


class Ahead:
    """Results of one input, with what they depended on when they were computed."""

    def __init__(self, x: Tensor, results: dict[object, Tensor]) -> None:
        self.x, self._results, self._state = x, results, _state_of(x)

    def take(self, key: object, x: object) -> Tensor | None:
        """That result, once, if it is what computing it now from x would give."""
        result = self._results.pop(key, None)
        return result if x is self.x and self._state == _state_of(self.x) else None


def _state_of(x: Tensor) -> tuple[object, ...]:
    """Where there is no version counter, the analysis of the source has to show that x stays."""
    counts = not (internals.is_dynamo_compiling() or x.is_inference())
    narrow = internals.is_autocast(x) and torch.get_autocast_dtype(x.device.type)
    return torch.is_grad_enabled(), narrow, counts and x._version


class Pending:
    like: Any  # has its shape and device
    dtype: torch.dtype
    result: Tensor | None = None

    @property
    def shape(self) -> Any:
        return self.like.shape

    @property
    def device(self) -> Any:
        return self.like.device

    def compute(self) -> Tensor:
        raise NotImplementedError

    def write(self, out: Tensor) -> None:
        """In plain inference only."""
        out.copy_(settle(self))


def settle(value: Any) -> Any:
    if not isinstance(value, Pending):
        return value
    if value.result is None:
        value.result = value.compute()
    return value.result


def settle_at(draft: Draft, nodes: Iterable[ast.AST]) -> None:
    for node in nodes:
        draft.wrap(node, functools.partial(draft.call, settle))


def let_wait(draft: Draft, value: ast.AST, takers: Collection[ast.AST]) -> None:
    """`takers` are the uses that accept a `Pending`."""
    uses = [use for use in draft.flow.consumers(value) if use not in takers]
    settle_at(
        draft, [u for u in uses if draft.flow.method(u)[0] not in ("dtype", "shape", "device")]
    )


def can_wait(
    draft: Draft, value: Any, operands: Iterable[ast.AST], sites: Collection[ast.AST] = ()
) -> bool:
    """Whether computing it at any of its uses gives the same. `sites` may pass it on."""
    flow, uses = draft.flow, list(draft.flow.consumers(value))
    if any(use in flow.nested or flow.context(use) is not flow.context(value) for use in uses):
        return False
    if not all(isinstance(getattr(use, "ctx", ast.Load()), ast.Load) for use in uses):
        return False
    last = max(map(position, _reach(draft, value, sites, set())), default=position(value))
    for operand in operands:
        if flow.is_overwritten(operand):
            return False
        # A function that gets the same tensor meanwhile might change it.
        for other in (use for source in flow.sources(operand) for use in flow.consumers(source)):
            call = draft.receiver(other)
            if call and call not in sites and position(operand) < position(other) < last:
                return False
    return True


def _reach(draft: Draft, value: Any, sites: Collection[ast.AST], seen: set[Any]) -> Iterator[Any]:
    for use in draft.flow.consumers(value):
        yield use
        for site in (draft.flow.parents[use], draft.flow.method(use)[1]):
            if site in sites and site not in seen:
                seen.add(site)
                yield from _reach(draft, site, sites, seen)
