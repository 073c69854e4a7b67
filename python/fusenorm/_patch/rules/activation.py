"""An activation of a projection's result, alone or times another: the middle of an MLP.

The expression is gathered from however many statements spell it. It becomes a function of the
projections' results, which is both what is probed and what runs when the kernel cannot.
"""

import ast
import contextlib
import copy
import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._ops import activation as kernels
from fusenorm._patch import forward, probe, products
from fusenorm._patch.draft import Draft, load, store
from fusenorm._patch.facts import Facts
from fusenorm._patch.flow import in_order
from fusenorm._patch.product_step import Recipe
from fusenorm._patch.report import Mismatch

_NAMED = re.compile(r"silu|swish|gelu|relu|glu|sigmoid")  # only nominates: the probe decides
_METHODS = {"clamp", "clamp_max", "clamp_min", "clip", "sigmoid", "square", "chunk", "split"}
_CASTS = {"float", "to", "type_as"}
_GATED = {
    kernels.SILU: kernels.silu_and_mul,
    kernels.GELU: kernels.gelu_and_mul,
    kernels.GELU_TANH: kernels.gelu_tanh_and_mul,
}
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
        if self.gated and self.kind in _GATED:
            return _GATED[self.kind](x, up, limit=self.limit)
        if self.kind == kernels.GELU_TANH:
            return kernels.bias_gelu(x)
        return kernels.activation(x, self.kind, self.gated, up, limit=self.limit)

    def pull_back(self, dy: Tensor, x: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
        return kernels.gated_backward(dy, x, up, self.kind, self.limit, up is not None)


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
        if not (self.feeds_a_product and products.may_recompute(operands)):
            return form.apply(*operands)
        if form.gated:
            return Recipe(form.apply, operands, form.pull_back)
        return products.note_recipe(form.apply(*operands), form.apply, operands)

    def _covers(self, module: Any, x: Any, up: Any) -> bool:
        if not (isinstance(x, Tensor) and isinstance(up, Tensor)) or x.is_nested:
            return False
        if x.dtype not in self.dtypes or not self.facts.check(module):
            return False
        shape = x.shape
        alike = up.dtype == x.dtype and up.shape == shape and len(shape) in self.ranks
        if not alike or (self.width is not None and shape[-1] != self.width):
            forward.warn_of_fallback(type(module).__name__, _UNCOVERED)
            return False
        return not self.facts.is_watched(module)


class _Region:
    """An expression, with the statements that only it needs, as a function of its other parts."""

    def __init__(self, draft: Draft, root: ast.expr, deep: bool) -> None:
        """Unless `deep`, only products and activations belong to it."""
        self._draft, self._flow, self.root, self._deep = draft, draft.flow, root, deep
        self.parts: dict[Any, ast.expr] = {}  # by what makes two the same
        self.absorbed: dict[Any, list[ast.Name]] = {}  # each definition, with its uses in here
        self.members: set[ast.AST] = set()
        self._names: dict[Any, ast.Name] = {}
        self.body = self._expanded(root)

    def is_closed(self) -> bool:
        """Whether nothing else needs the statements' results."""
        statements = {self._flow.statement(definition) for definition in self.absorbed}
        stored = [n for s in statements for n in ast.walk(s.targets[0]) if isinstance(n, ast.Name)]  # type: ignore[attr-defined]
        return all({*self._flow.uses(n)} <= {*self.absorbed.get(n, ())} for n in stored)

    def arguments(self) -> list[ast.expr]:
        return in_order(self.parts.values())

    def function(self) -> Any:
        keys = {part: key for key, part in self.parts.items()}
        names = [self._names[keys[part]].id for part in self.arguments()]
        return self._draft.source.expression(self.body, [self._draft.me.id, *names])

    def _expanded(self, node: Any) -> Any:
        if _is_setting(self._draft, node):
            return node
        if isinstance(node, ast.Name) and (value := self._inlined(node)) is not None:
            return value
        if not self._belongs(node):
            key = frozenset(self._flow.definitions(node)) if isinstance(node, ast.Name) else node
            self.parts.setdefault(key, node)
            return self._names.setdefault(key, load(f"_fusenorm_part_{len(self._names)}"))
        self.members.add(node)
        new = copy.copy(node)
        if isinstance(node, ast.BinOp):
            new.left, new.right = self._expanded(node.left), self._expanded(node.right)
        elif isinstance(node, (ast.Subscript, ast.Attribute)):
            new.value = self._expanded(node.value)
        elif _is_activation(self._draft, node) or _is_setting(self._draft, node.func):
            new.args = [self._expanded(argument) for argument in node.args]
        else:
            new.func = copy.copy(node.func)
            new.func.value = self._expanded(node.func.value)
            new.args = [self._expanded(argument) for argument in node.args]
        return new

    def _belongs(self, node: Any) -> bool:
        draft = self._draft
        if isinstance(node, ast.BinOp):
            return isinstance(node.op, ast.Mult) and (self._deep or node is self.root)
        if _is_cast(self.root) and (_is_cast(node) or getattr(node, "attr", "") == "dtype"):
            return True
        if isinstance(node, ast.Subscript):
            return self._deep and _is_setting(draft, node.slice)
        if not isinstance(node, ast.Call) or not all(_is_setting(draft, k) for k in node.keywords):
            return False
        if _is_activation(draft, node):
            return True
        rest = node.args[_is_setting(draft, node.func) :]  # `torch.clamp(x, ...)` or `x.clamp(...)`
        named = self._deep and getattr(node.func, "attr", "") in _METHODS
        return named and all(_is_setting(draft, argument) for argument in rest)

    def _inlined(self, name: ast.Name) -> Any:
        flow, (definition, *more) = self._flow, self._flow.definitions(name) or [None]
        if more or not isinstance(definition, ast.Name):
            return None
        statement: Any = flow.statement(definition)
        if type(statement) is not ast.Assign or flow.block(statement) is not flow.block(self.root):
            return None
        target = statement.targets[0]
        if len(statement.targets) > 1 or not self._belongs(statement.value):
            return None
        if target is not definition and not all(type(e) is ast.Name for e in target.elts):
            return None
        self.absorbed.setdefault(definition, []).append(name)
        value = self._expanded(statement.value)
        if target is definition:
            return value
        return ast.Subscript(value, ast.Constant(target.elts.index(definition)), ast.Load())


def _is_cast(node: Any) -> bool:
    return getattr(getattr(node, "func", None), "attr", "") in _CASTS and not node.keywords


def _is_setting(draft: Draft, node: ast.AST) -> bool:
    """Whether it is made of constants, globals and the module's attributes."""
    nodes = list(ast.walk(node))
    names = {n.id for n in nodes if isinstance(n, ast.Name)} - {draft.me.id}
    return not any(isinstance(n, ast.Call) for n in nodes) and not any(
        map(draft.flow.is_local, names)
    )


def _is_activation(draft: Draft, call: Any) -> bool:
    if not (isinstance(call, ast.Call) and call.args and _is_setting(draft, call.func)):
        return False
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return False
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    if getattr(getattr(call.func, "value", None), "id", "") != draft.me.id:
        return _NAMED.search(name.lower()) is not None
    value = vars(draft.module).get(name, draft.module._modules.get(name))
    if isinstance(value, Module):
        passes = re.search("Dropout|Identity|Norm|Rotary|Pool|Softmax", type(value).__name__)
        return not (passes or probe.has_parameters(value))
    return (callable(value) and not hasattr(value, "__self__")) or _NAMED.search(
        getattr(value, "__name__", "")
    ) is not None


def _origins(draft: Draft, node: ast.AST, seen: set[ast.AST]) -> Iterator[str | None]:
    """The dense layers whose results, or slices of them, this may be. None for anything else."""
    flow = draft.flow
    for source in flow.sources(node, seen):
        unpacked = flow.value(flow.parents[source]) if isinstance(source, ast.Name) else None
        if isinstance(unpacked, ast.IfExp) and (truth := draft.truth(unpacked.test)) is not None:
            unpacked = unpacked.body if truth else unpacked.orelse
        if isinstance(unpacked, ast.Tuple):
            yield from _origins(draft, unpacked.elts[flow.parents[source].elts.index(source)], seen)
        elif isinstance(source, ast.Subscript):
            yield from _origins(draft, source.value, seen)
        elif isinstance(source, ast.BinOp):
            yield from _origins(draft, source.left, seen)
        elif (
            getattr(getattr(call := unpacked or source, "func", None), "attr", "")
            in _METHODS | _CASTS
        ):
            yield from _origins(draft, call.func.value, seen)
        else:
            yield draft.applied(source, probe.is_dense)


def rewrite(draft: Draft) -> None:
    taken: set[ast.AST] = set()
    products_first = sorted(draft.live, key=lambda node: not isinstance(node, ast.BinOp))
    for root in products_first:
        multiplies = isinstance(root, ast.BinOp) and isinstance(root.op, ast.Mult)
        if root in taken or not (multiplies or _is_activation(draft, root)):
            continue
        regions = [_Region(draft, root, deep) for deep in (True, False)]
        if _is_cast(cast := draft.flow.method(root)[1]):  # of a product in float32
            regions.insert(0, _Region(draft, cast, deep=True))
        regions = [region for region in regions if _is_candidate(draft, region)]
        fused = any(_rewrite_region(draft, region) for region in regions)
        if regions and not fused and (multiplies or len(regions[0].parts) > 1 or _fed(draft, root)):
            draft.leave(root, "the activation is none of SiLU, GELU and ReLU, gated or not")
        taken.update(*(region.members for region in regions))


def _is_candidate(draft: Draft, region: _Region) -> bool:
    if region.members & draft.replaced.keys() or not region.is_closed():
        return False
    origins = [name for part in region.parts.values() for name in _origins(draft, part, set())]
    activates = any(_is_activation(draft, node) for node in region.members)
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


def _rewrite_region(draft: Draft, region: _Region) -> bool:
    root, parts = region.root, region.arguments()
    origins = [str(next(_origins(draft, part, set()))) for part in parts]
    sliced = any(
        isinstance(n, ast.Slice) or getattr(n, "attr", "") == "split" for n in ast.walk(region.body)
    )
    width = probe.output_width(draft.module._modules[origins[0]]) if sliced else None
    site = _probed(draft, region.function(), len(parts), width)
    if site is None:
        return False
    form = site.form
    if not form.gated and (form.kind == kernels.RELU or not _fed(draft, root)):
        return True  # ATen's own kernel is as quick, and keeps no more
    uses = list(draft.flow.consumers(root))
    feeds = (
        len(uses) == 1
        and uses[0] not in draft.flow.nested
        and draft.receiver(uses[0]) in draft.calls
    )
    feeds = feeds and draft.projection(draft.receiver(uses[0])) is not None
    site = dataclasses.replace(site, feeds_a_product=feeds)

    # A part is still evaluated by the statement that holds it.
    held = {
        part: draft.variable()
        for part in parts
        if draft.flow.statement(part) is not draft.flow.statement(root)
    }
    for statement in {draft.flow.statement(definition) for definition in region.absorbed}:
        own = [part for part in held if draft.flow.statement(part) is statement]
        targets = ast.Tuple([store(held[part].id) for part in own], ast.Store())
        draft.replace(
            statement, ast.Assign([targets], ast.Tuple(own, ast.Load())) if own else ast.Pass()
        )
    draft.replace(root, draft.call(site.activate, draft.me, *[held.get(p, p) for p in parts]))

    origins = origins[::-1] if form.up_first else origins
    text = f"{_NAMES[form.kind]}{'_and_mul' * form.gated} of {' and '.join(dict.fromkeys(origins))}"
    text += f", limit={form.limit:g}" if form.limit else ""
    draft.fused.append(text + probe.dtype_note(set(site.dtypes)))
    return True


def _probed(draft: Draft, function: Any, count: int, width: int | None) -> Activation | None:
    module = draft.module
    draft.facts.append(facts := Facts(module, function))
    absent = {n: Module() for n, child in module.named_children() if probe.has_parameters(child)}
    constants = [c for c in function.__code__.co_consts if type(c) in (int, float) and c > 0]
    limits = [None, *facts.numbers(int, float), *constants, *_limits_within(facts)]

    def agreeing(forms: list[Form], dtype: torch.dtype, rank: int, training: bool) -> Form | None:
        parts = [probe.rows(n, (width or 48,), dtype) for n in "xy"[:count]]
        parts = [probe.with_leading(part, rank - 1) for part in parts]
        twin = probe.twin(module, dtype, training, absent)
        with contextlib.suppress(Mismatch):
            expected = probe.attempt(function, twin, *[part.clone() for part in parts])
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
