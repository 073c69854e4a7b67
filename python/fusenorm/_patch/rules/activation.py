"""An activation of a projection's result, alone or times another: the middle of an MLP.

The expression becomes a function of the projections' results, which is both what is probed and what
runs when the kernel cannot.
"""

import ast
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._linear import products
from fusenorm._linear.step import Recipe
from fusenorm._ops.activation import functions as kernels
from fusenorm._patch import forward, pending, probe
from fusenorm._patch.calling import is_plain_inference
from fusenorm._patch.draft import Draft
from fusenorm._patch.facts import Facts
from fusenorm._patch.region import CASTS, METHODS, Region, is_activation, is_cast
from fusenorm._patch.report import Mismatch
from fusenorm._patch.rules import joins

_UNCOVERED = "its activation has operands of shapes or dtypes that we do not take"
_NAMES = ("silu", "gelu", "gelu_tanh", "relu", "relu_squared")


@dataclasses.dataclass(frozen=True)
class Form:
    kind: int
    gated: bool
    up_first: bool = False
    limit: float | None = None

    def operands(self, parts: Any) -> tuple[Tensor, Tensor | None]:
        if self.up_first:
            parts = (parts[0].chunk(2, -1) if len(parts) == 1 else parts)[::-1]
        return parts[0], parts[1] if len(parts) == 2 else None

    def apply(self, x: Tensor, up: Tensor | None = None) -> Any:
        if self.gated and self.kind in kernels.GATED:
            return kernels.GATED[self.kind](x, up, limit=self.limit)
        if self.kind == kernels.GELU_TANH:
            return kernels.bias_gelu(x)
        return kernels.activation(x, self.kind, self.gated, up, limit=self.limit)

    def pull_back(self, dy: Tensor, x: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
        return kernels.gated_backward(dy, x, up, self.kind, self.limit, up is not None)


class Gelu(pending.Pending):
    """On its way to a concatenation."""

    def __init__(self, x: Tensor) -> None:
        self.like, self.dtype = x, x.dtype

    def compute(self) -> Tensor:
        return kernels.bias_gelu(self.like)

    def write(self, out: Tensor) -> None:
        kernels.bias_gelu(self.like, out=out)


@dataclasses.dataclass(frozen=True)
class Activation:
    as_written: Any
    facts: Facts
    form: Form
    dtypes: tuple[torch.dtype, ...]
    ranks: tuple[int, ...]
    width: int | None  # if it matters
    feeds_a_product: bool = False

    def activate(self, module: Any, *parts: Any) -> Any:
        if not self._covers(module, parts[0], parts[-1]):
            return self.as_written(module, *parts)
        form, operands = self.form, self.form.operands(parts)
        trains = self.feeds_a_product and torch.is_grad_enabled()
        if not (trains and products.may_recompute(operands)):
            return form.apply(*operands)
        if form.gated:
            return Recipe(form.apply, operands, form.pull_back)
        return products.note_recipe(form.apply(*operands), form.apply, operands)

    def activate_later(self, module: Any, x: Any) -> Any:
        if not self._covers(module, x, x):
            return self.as_written(module, x)
        return Gelu(x) if is_plain_inference() else self.form.apply(x)

    def _covers(self, module: Any, x: Any, up: Any) -> bool:
        if not (isinstance(x, Tensor) and isinstance(up, Tensor)) or x.is_nested:
            return False
        if x.dtype not in self.dtypes or not self.facts.hold(module, warns=True):
            return False
        shape = x.shape
        alike = up.dtype == x.dtype and up.shape == shape and len(shape) in self.ranks
        if not alike or (self.width is not None and shape[-1] != self.width):
            forward.warn_of_fallback(type(module).__name__, _UNCOVERED)
            return False
        return not self.facts.is_watched(module)


def _origins(draft: Draft, node: ast.AST, seen: set[ast.AST]) -> Iterator[str | None]:
    """The dense layers whose results, or slices of them, this may be. None for anything else."""
    flow = draft.flow
    for source in flow.sources(node, seen):
        unpacked = flow.value(flow.parents[source]) if isinstance(source, ast.Name) else None
        if isinstance(unpacked, ast.IfExp) and (truth := draft.truth(unpacked.test)) is not None:
            unpacked = unpacked.body if truth else unpacked.orelse
        method: Any = getattr(unpacked or source, "func", None)
        if isinstance(unpacked, ast.Tuple):
            yield from _origins(draft, unpacked.elts[flow.parents[source].elts.index(source)], seen)
        elif isinstance(source, ast.Subscript):
            yield from _origins(draft, source.value, seen)
        elif isinstance(source, ast.BinOp):
            yield from _origins(draft, source.left, seen)
        elif getattr(method, "attr", "") in METHODS | CASTS:
            yield from _origins(draft, method.value, seen)
        else:
            yield draft.applied(source, probe.is_dense)


def rewrite(draft: Draft) -> None:
    taken: set[ast.AST] = set()
    products_first = sorted(draft.live, key=lambda node: not isinstance(node, ast.BinOp))
    for root in products_first:
        multiplies = isinstance(root, ast.BinOp) and isinstance(root.op, ast.Mult)
        if root in taken or not (multiplies or is_activation(draft, root)):
            continue
        regions = [Region(draft, root, deep) for deep in (True, False)]
        if is_cast(cast := draft.flow.method(root)[1]):  # of a product in float32
            regions.insert(0, Region(draft, cast, deep=True))
        regions = [region for region in regions if _is_candidate(draft, region)]
        fused = any(_rewrite_region(draft, region) for region in regions)
        if regions and not fused and (multiplies or len(regions[0].parts) > 1 or _fed(draft, root)):
            draft.leave(root, "the activation is none of SiLU, GELU and ReLU, gated or not")
        taken.update(*(region.members for region in regions))


def _is_candidate(draft: Draft, region: Region) -> bool:
    if region.members & draft.replaced.keys() or not region.is_closed():
        return False
    if any(map(draft.flow.is_overwritten, region.parts.values())):
        return False
    origins = [name for part in region.parts.values() for name in _origins(draft, part, set())]
    activates = any(is_activation(draft, node) for node in region.members)
    return activates and len(region.parts) in (1, 2) and bool(origins) and all(origins)


def _fed(draft: Draft, value: ast.AST) -> bool:
    """Whether a dense layer reads it, perhaps after dropout."""
    for use in draft.flow.consumers(value):
        call = draft.receiver(use)
        if call is not None and "dropout" in ast.unparse(call.func).lower() and _fed(draft, call):
            return True
        if draft.applied(call, probe.is_dense):
            return True
    return False


def _feeds_a_product(draft: Draft, value: ast.AST) -> bool:
    """Whether one projection reads it, and nothing else does."""
    use, *more = list(draft.flow.consumers(value)) or [value]
    call = draft.receiver(use)
    alone = (
        not more and call in draft.calls and draft.flow.context(use) is draft.flow.context(value)
    )
    return alone and draft.projection(call) is not None


def _rewrite_region(draft: Draft, region: Region) -> bool:
    root, parts = region.root, region.arguments()
    origins = [str(next(_origins(draft, part, set()))) for part in parts]
    width = probe.output_width(getattr(draft.module, origins[0])) if region.is_sliced() else None
    site = _probed(draft, region, width)
    if site is None:
        return False
    form = site.form
    joined = [use for use in draft.flow.consumers(root) if joins.call_around(draft, use)]
    if joined and form == Form(kernels.GELU_TANH, False) and pending.can_wait(draft, root, parts):
        region.replace(functools.partial(draft.call, site.activate_later, draft.me))
        pending.let_wait(draft, root, joined)
        for use in joined:
            joins.rewrite(draft, joins.call_around(draft, use))
        draft.fused.append(f"gelu_tanh of {origins[0]}, into its concatenation")
        return True
    if not form.gated and (form.kind == kernels.RELU or not _fed(draft, root)):
        return True  # ATen's own kernel is as quick, and keeps no more
    site = dataclasses.replace(site, feeds_a_product=_feeds_a_product(draft, root))
    region.replace(functools.partial(draft.call, site.activate, draft.me))

    origins = origins[::-1] if form.up_first else origins
    text = f"{_NAMES[form.kind]}{'_and_mul' * form.gated} of {' and '.join(dict.fromkeys(origins))}"
    text += f", limit={form.limit:g}" if form.limit else ""
    draft.fused.append(text + probe.dtype_note(set(site.dtypes)))
    return True


def _probed(draft: Draft, region: Region, width: int | None) -> Activation | None:
    module, function, count = draft.module, region.function(), len(region.parts)
    named = any(isinstance(part, ast.Name) for part in region.parts.values())
    draft.facts.append(facts := Facts(module, function))
    absent = {n: Module() for n, child in module.named_children() if probe.has_parameters(child)}
    constants = [c for c in function.__code__.co_consts if type(c) in (int, float) and c > 0]
    limits = [None, *facts.numbers(int, float), *constants, *_limits_within(facts)]

    def agreeing(forms: list[Form], dtype: torch.dtype, rank: int, training: bool) -> Form | None:
        parts = [probe.rows(n, (width or 48,), dtype) for n in "xy"[:count]]
        parts = [probe.with_leading(part, rank - 1) for part in parts]
        twin = probe.twin(module, dtype, training, absent)
        with contextlib.suppress(Mismatch):
            expected = probe.attempt(function, twin, *(given := [part.clone() for part in parts]))
            if named and not all(map(torch.equal, given, parts)):
                return None  # it works in place, and the variable may be read again
            same = (f for f in forms if probe.agree(f.apply(*f.operands(parts)), expected))
            return next(same, None)
        return None

    kinds = range(len(_NAMES))
    forms = [Form(kind, False) for kind in kinds if count == 1]
    if count == 2 or (width or 0) % 2 == 0:
        choices = itertools.product(dict.fromkeys(limits), kinds, (False, True))
        forms += [Form(kind, True, up_first, limit) for limit, kind, up_first in choices]
    form = agreeing(forms, torch.float32, 3, False)
    if form is None or not agreeing([form], torch.float32, 3, True):
        return None
    dtypes = [dtype for dtype in FLOAT_DTYPES if agreeing([form], dtype, 3, False)]
    ranks = [rank for rank in range(1, 7) if agreeing([form], torch.float32, rank, False)]
    return Activation(function, facts, form, tuple(dtypes), tuple(ranks), width)


def _limits_within(facts: Facts) -> list[Any]:
    """The numbers written in the functions that the module holds."""
    codes = [getattr(function, "__code__", None) for _, function in facts.methods]
    constants = [c for code in codes if code is not None for c in code.co_consts]
    return [c for c in constants if type(c) in (int, float) and c > 0]
