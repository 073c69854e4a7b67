"""transformers' causal masks, for positions that the `forward` has just counted out itself.

Given positions, a mask function looks in them for packed sequences. That stops the host until the
GPU has finished all earlier work, and the GPU then waits for the host's next launches. Positions
that count up hold one sequence, so the function gets none.
"""

import ast
import functools
import sys
from typing import Any

import torch

from fusenorm._patch.analysis.draft import Draft, store
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions import Fusion
from fusenorm._patch.probing.twins import attempt

_HOME, _POSITIONS = "transformers.masking_utils", "position_ids"


class _Mask:
    def __init__(self, functions: list[Any]) -> None:
        self._functions = functions

    def __call__(self, counted: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            counted is not None
            and kwargs.get(_POSITIONS) is counted
            and function in self._functions
        ):
            kwargs[_POSITIONS] = None
        return function(*args, **kwargs)


def _rewrite(draft: Draft) -> None:
    flow = draft.flow
    values = [n for n in draft.live if getattr(flow.target(n), "id", "") == _POSITIONS]
    values = [v for v in values if _counts_up(draft, v, set()) and not flow.is_overwritten(v)]
    calls = {call: _mask_functions(draft, call) for call in draft.calls if values}
    if not any(calls.values()):
        return
    counted = draft.variable(ast.Constant(None))
    for value in values:
        draft.wrap(value, functools.partial(ast.NamedExpr, store(counted.id)))
    for call, functions in calls.items():
        if functions:
            new = draft.call(_Mask(functions), counted, call.func, *call.args)
            new.keywords = call.keywords
            draft.replace(call, new)
    draft.minor.append("no search of its own positions for packed sequences")


def _counts_up(draft: Draft, node: ast.AST, seen: set[ast.AST]) -> bool:
    """Whether it is `torch.arange` without a step, perhaps after the cache's length, as one row."""

    def counts(source: Any) -> bool:
        if isinstance(source, ast.BinOp) and isinstance(source.op, ast.Add):
            return _counts_up(draft, source.left, seen) and _is_length(draft, source.right)
        if not isinstance(source, ast.Call) or not isinstance(source.func, ast.Attribute):
            return False
        if ast.unparse(source.func) == "torch.arange":
            options = {keyword.arg for keyword in source.keywords}
            plain = not any(isinstance(argument, ast.Starred) for argument in source.args)
            return plain and len(source.args) <= 2 and options <= {"device"}
        return ast.unparse(source).endswith(".unsqueeze(0)") and _counts_up(
            draft, source.func.value, seen
        )

    return all(map(counts, draft.flow.sources(node, seen)))


def _is_length(draft: Draft, node: ast.AST) -> bool:
    return all(
        ast.unparse(source) == "0" or ast.unparse(source).endswith(".get_seq_length()")
        for source in draft.flow.sources(node)
    )


def _mask_functions(draft: Draft, call: ast.Call) -> list[Any]:
    names = [getattr(source, "id", "") for source in draft.flow.sources(call.func)]
    found = map(draft.source.function.__globals__.get, names)
    ours = [function for function in found if getattr(function, "__module__", "") == _HOME]
    return [function for function in ours if _needs_no_positions(function)]


@functools.cache
def _needs_no_positions(function: Any) -> bool:
    def masks_agree() -> bool:
        config = sys.modules["transformers"].PreTrainedConfig(
            sliding_window=3, attention_chunk_size=3, attn_implementation="eager"
        )
        mask = functools.partial(function, config, torch.zeros(2, 7, 1).float(), None, None)
        return torch.equal(mask(position_ids=torch.arange(7)[None]), mask(position_ids=None))

    try:
        return bool(attempt(masks_agree))
    except Mismatch:
        return False


FUSION = Fusion("padding", rewrite=_rewrite)
