"""Calls of transformers' functions that build an attention mask.

Where padding or packing could be dropped, the call is only described, and the loop over the layers
decides whether to make it. Given positions, such a function also looks in them for packed
sequences, which makes the host wait for the GPU. So it gets none that the `forward` has just
counted out itself.
"""

import abc
import ast
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._ops.attention.varlen import Reach
from fusenorm._patch.analysis.draft import Draft, load, store
from fusenorm._patch.analysis.flow import in_order
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.probing.twins import afresh, attempt
from fusenorm._patch.runtime import unseen
from fusenorm._patch.runtime.state import record_of
from fusenorm._torch import internals

_Function = Callable[..., Any]
_Result = TypeVar("_Result")

_HOME, _POSITIONS = "transformers.masking_utils", "position_ids"
CACHES = ("cache", "past_key_values", "cache_params")  # the argument's names in transformers
_KNOWN = frozenset({"config", "inputs_embeds", "attention_mask", _POSITIONS, *CACHES})
_ACROSS = frozenset({"config", "inputs_embeds", "attention_mask", "encoder_hidden_states"})
_NOTE = "_fusenorm_mask"  # the attribute of a mask that had to be built, which describes it
_WINDOW = 3  # in a probe


class Mask:
    """A call that has not been made yet.

    Attributes:
        padding: The 2-D mask, or None for a batch that may be packed.
        promise: Why the padding may be dropped, unless the user has asked for that.
    """

    def __init__(
        self, function: _Function, given: dict[str, Any], promise: unseen.Promise | None
    ) -> None:
        self._function, self._given, self.promise = function, given, promise
        self.padding: Tensor | None = given.get("attention_mask")
        self.positions: Tensor | None = given.get(_POSITIONS)
        self.config, self.shape = given["config"], given["inputs_embeds"].shape[:2]

    @functools.cached_property
    def dense(self) -> Tensor | None:
        mask: Tensor | None = self._function(**self._given)
        return mask

    @functools.cached_property
    def is_for_mixers(self) -> bool:
        """Whether it only hands the padding on."""
        return "recurrent" in self._function.__name__ and _hands_on(self._function)

    @property
    def is_across(self) -> bool:
        """Whether it lets every query see an encoder's states, but for their padding."""
        names = {name for name, value in self._given.items() if value is not None}
        return names | {"attention_mask"} == _ACROSS and _only_pads(self._function)

    @functools.cached_property
    def reach(self) -> Reach | None:
        """None for a mask that is more than borders and a window."""
        has_borders = self.padding is not None or (self._found and self._found.packs)
        return self.band if has_borders else None

    @property
    def band(self) -> Reach | None:
        """The same, within one sequence."""
        window = getattr(self.config, "sliding_window", None) or 0
        return self._found and Reach(*(n + window - _WINDOW if n else n for n in self._found.reach))

    @functools.cached_property
    def _found(self) -> "_Meaning | None":
        if any(value is not None for name, value in self._given.items() if name not in _KNOWN):
            return None
        names = frozenset(self._given) & _KNOWN
        return _meaning(self._function, names, bool(getattr(self.config, "is_causal", True)))


class OwnMasks(abc.ABC):
    """A cache that answers a mask's call by itself."""

    @abc.abstractmethod
    def mask(self, call: Mask) -> object: ...


def described(value: object) -> Mask | None:
    found = value.__dict__.get(_NOTE) if type(value) is Tensor else value
    return found if type(found) is Mask else None


class _Site(NamedTuple):
    functions: list[_Function]
    may_describe: bool  # whether nothing changes the result in place
    may_wait: bool  # whether it goes nowhere but to a loop's site

    def __call__(
        self, module: Module, counted: object, cache: Any, function: _Function, /, **given: Any
    ) -> object:
        """`cache` is the one that the caller has passed in."""
        if function not in self.functions:
            return function(**given)
        if not internals.is_dynamo_compiling() and issubclass(type(cache), OwnMasks):
            return cache.mask(Mask(function, given, None))
        if counted is not None and given.get(_POSITIONS) is counted:
            given[_POSITIONS] = None
        may = self.may_describe and not internals.is_dynamo_compiling()
        may = may and (cache is None or cache is getattr(unseen.thread.promise, "cache", None))
        mask = _describe(module, function, given) if may else None
        if mask is None:
            return function(**given)
        if self.may_wait:
            return mask
        # The description gets a tensor of its own, or there would be a cycle of references.
        if type(mask.dense) is Tensor:
            vars(noted := mask.dense.detach())[_NOTE] = mask
            return noted
        if mask.promise is not None:
            mask.promise.is_met = True
        return mask.dense


def _describe(module: Module, function: _Function, given: dict[str, Any]) -> Mask | None:
    padding, x, promise = given.get("attention_mask"), given.get("inputs_embeds"), None
    source = given.get(_POSITIONS) if padding is None else padding
    if type(source) is not Tensor or source.dim() != 2 or not isinstance(x, Tensor):
        return None
    if "config" not in given or source.shape[1] != x.shape[1] or len(source) not in (1, len(x)):
        return None
    if not (internals.may_read(source) and source.numel()):
        return None
    if padding is None:
        cached = any(given.get(name) is not None for name in CACHES)
        return None if cached else Mask(function, given, None)
    record, offered = record_of(module), unseen.thread.promise
    if record is None or record.settings.keep_padding or (offered and offered.cache is not None):
        promise = offered
        if promise is None or not padding.is_set_to(promise.mask):
            return None
    # The cache is empty now, and may no longer be when the call is made.
    given = given | {name: None for name in CACHES if name in given}
    return Mask(function, given, promise) if len(padding) == len(x) else None


class _Meaning(NamedTuple):
    reach: Reach
    packs: bool  # whether it puts borders where positions restart, if there is no 2-D mask


@functools.cache
def _meaning(function: _Function, names: frozenset[str], is_causal: bool) -> _Meaning | None:
    def find() -> _Meaning | None:
        config = _config("sdpa", is_causal=is_causal)
        positions = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 2], [4, 5, 6, 7, 8, 9, 10, 11, 7]])
        real = torch.tensor([[1, 1, 1, 1, 1, 1, 1, 0, 0], [0, 1, 1, 0, 1, 1, 1, 1, 1]]).bool()
        numbers = positions.diff(prepend=positions[:, :1]).ne(1).cumsum(1)

        def gives(padding: Tensor | None, expected: Tensor, queries: Tensor) -> bool:
            given = {"config": config, "inputs_embeds": torch.zeros(2, 9, 1).float()}
            given |= {"attention_mask": padding, _POSITIONS: positions}
            got = function(**{name: given.get(name) for name in names})
            return got is not None and torch.equal(got[:, 0][queries], expected[queries])

        limits = None, _WINDOW - 1, _WINDOW
        for reach in itertools.starmap(Reach, itertools.product(limits, (0, *limits))):
            band = reach.mask(9, real.device)
            if gives(real, band & real[:, None], real):
                same = numbers[:, None] == numbers[..., None]
                return _Meaning(reach, gives(None, band & same, torch.ones_like(real)))
        return None

    return _probed(find)


@functools.cache
def _hands_on(function: _Function) -> bool:
    def given(padding: Tensor | None, length: int) -> Any:
        x, positions = torch.zeros(2, length, 1), torch.arange(length)[None] % 2
        return function(_config("sdpa"), x, padding, None, position_ids=positions)

    def find() -> bool:
        real = torch.tensor([[0, 1, 1, 0], [1, 0, 1, 1]])
        return torch.equal(given(real, 4), real) and given(None, 4) is given(real, 1) is None

    return bool(_probed(find))


@functools.cache
def _only_pads(function: _Function) -> bool:
    def find() -> bool:
        real = torch.tensor([[1, 1, 1, 1, 1, 1, 1, 0, 0], [0, 1, 1, 0, 1, 1, 1, 1, 1]]).bool()
        x, states = torch.zeros(2, 1, 1).float(), torch.zeros(2, 9, 1).float()
        mask = functools.partial(function, _config("sdpa"), x, encoder_hidden_states=states)
        whole = mask(attention_mask=None)
        pads = torch.equal(mask(attention_mask=real), real[:, None, None])
        return pads and (whole is None or bool(whole.all()))

    return bool(_probed(find))


def _probed(find: Callable[[], _Result]) -> _Result | None:
    """None if transformers' function does not run on the probe's inputs."""
    with contextlib.suppress(Mismatch):
        return afresh(lambda: attempt(find))
    return None


def _config(implementation: str, **settings: object) -> object:
    return sys.modules["transformers"].PreTrainedConfig(
        sliding_window=_WINDOW,
        attention_chunk_size=_WINDOW,
        attn_implementation=implementation,
        **settings,
    )


@functools.cache
def _needs_no_positions(function: _Function) -> bool:
    def masks_agree() -> bool:
        x = torch.zeros(2, 7, 1).float()
        mask = functools.partial(function, _config("eager"), x, None, None)
        return torch.equal(mask(position_ids=torch.arange(7)[None]), mask(position_ids=None))

    with contextlib.suppress(Mismatch):
        return attempt(masks_agree)
    return False


def rewrite(draft: Draft, takers: Collection[ast.Call]) -> None:
    """`takers` are the layers' calls, which take a mask that is only described."""
    flow = draft.flow
    lambdas = [node.body for node in in_order(n for n in flow.nested if isinstance(n, ast.Lambda))]
    named = [c for c in (*draft.calls, *lambdas) if isinstance(c, ast.Call) and not c.args]
    calls = {call: found for call in named if (found := _functions(draft, call))}
    values = [n for n in draft.live if calls and getattr(flow.target(n), "id", "") == _POSITIONS]
    values = [v for v in values if _counts_up(draft, v, set()) and not flow.is_overwritten(v)]
    nothing = ast.Constant(None)
    counted = draft.variable(nothing) if values else nothing
    for value in values:
        draft.wrap(value, functools.partial(ast.NamedExpr, store(ast.unparse(counted))))
    caches = [load(p.arg) for p in draft.parameters if p.arg in CACHES and calls]
    cache = draft.variable(caches[0]) if caches else nothing
    for call, functions in calls.items():
        uses = list(_ends(draft, call))
        may_wait = all(use not in flow.nested and draft.receiver(use) in takers for use in uses)
        site = _Site(functions, not flow.is_overwritten(call), may_wait)
        told = counted if all(map(_needs_no_positions, functions)) else nothing
        draft.route(call, site, draft.me, told, cache)
        draft.needed = True


def _ends(draft: Draft, value: ast.AST) -> Iterator[ast.expr]:
    """Its uses, past a dictionary that holds one mask for each kind of layer."""
    flow = draft.flow
    for use in flow.consumers(value):
        parent, target = flow.parents[use], flow.target(use)
        if isinstance(parent, ast.Dict) and use in parent.values:
            holders = [parent]
        elif isinstance(target, ast.Subscript):
            holders = list(flow.sources(target.value))
        else:
            yield use
            continue
        yield from [use] * (not all(isinstance(holder, ast.Dict) for holder in holders))
        for reader in (reader for holder in holders for reader in flow.consumers(holder)):
            item = flow.parents[reader]
            name, call = flow.method(reader)
            if name == "get" and call is not None:
                yield from flow.consumers(call)
            elif not isinstance(item, ast.Subscript) or item.value is not reader:
                yield item
            elif isinstance(item.ctx, ast.Load):
                yield from flow.consumers(item)


def _counts_up(draft: Draft, node: ast.AST, seen: set[ast.AST]) -> bool:
    """Whether it is `torch.arange` without a step, perhaps after the cache's length, as one row."""

    def counts(source: ast.AST) -> bool:
        if isinstance(source, ast.BinOp) and isinstance(source.op, ast.Add):
            return _counts_up(draft, source.left, seen) and _is_length(draft, source.right)
        if not isinstance(source, ast.Call) or not isinstance(source.func, ast.Attribute):
            return False
        if ast.unparse(source.func) == "torch.arange":
            options = {keyword.arg for keyword in source.keywords}
            plain = not any(isinstance(argument, ast.Starred) for argument in source.args)
            return plain and len(source.args) <= 2 and options <= {"device"}
        one_row = ast.unparse(source).endswith(".unsqueeze(0)")
        return one_row and _counts_up(draft, source.func.value, seen)

    return all(map(counts, draft.flow.sources(node, seen)))


def _is_length(draft: Draft, node: ast.AST) -> bool:
    texts = map(ast.unparse, draft.flow.sources(node))
    return all(text == "0" or text.endswith(".get_seq_length()") for text in texts)


def is_named_for_it(name: str) -> bool:
    return name.startswith("create_") and name.endswith("_mask")


def _functions(draft: Draft, call: ast.Call) -> list[_Function]:
    names = [getattr(source, "id", "") for source in draft.flow.sources(call.func)]
    found = [draft.source.function.__globals__.get(n) for n in names if is_named_for_it(n)]
    return [f for f in found if f is not None and getattr(f, "__module__", "") == _HOME]
