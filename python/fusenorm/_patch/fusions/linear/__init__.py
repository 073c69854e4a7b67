"""Calls of linear layers. Those that share an input become one step of the backward pass."""

import ast
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Linear, Module, functional

from fusenorm._linear import few, products
from fusenorm._linear.products import Product
from fusenorm._linear.step import Recipe
from fusenorm._patch.analysis.draft import Draft, store
from fusenorm._patch.analysis.flow import position
from fusenorm._patch.fusions import Fusion, four_bit, fp8, lora
from fusenorm._patch.runtime import guards
from fusenorm._patch.runtime.deferred import Ahead
from fusenorm._patch.runtime.guards import has_hooks, parameter
from fusenorm._patch.runtime.state import IN_FP8
from fusenorm._torch import internals
from fusenorm._torch.checkpoints import as_in_forward

_JUMPS = (ast.Return, ast.Raise, ast.Break, ast.Continue)


class Readers(dict[int | str, tuple[str, ...]]):
    """For each parameter, by place and by name, that only projections read: their names."""


def products_of(module: Module, names: Sequence[str], x: object = None) -> list[Product] | None:
    """What those children compute of x, if that is products and nobody needs them to be called."""
    found: list[Product] = []
    skipped: list[Any] = []
    for name in names:
        layer: Any = module._modules.get(name)
        if type(layer).__call__ is not Module.__call__:
            return None
        if products.is_linear(layer):
            found.append(Product(parameter(layer, "weight"), parameter(layer, "bias")))
        elif product := (
            fp8.product_of(layer, x)
            if type(layer) is Linear  # which spares the host the other two questions
            else lora.product_of(layer, skipped, x)
            or four_bit.product_of(layer, x)
            or fp8.product_of(layer, x)
        ):
            found.append(product)
        else:
            return None
        skipped.append(layer)
    return None if has_hooks(*skipped) else found


def follow_autocast(module: Module, names: Sequence[str]) -> bool:
    """Whether those children give the same for an input that is in autocast's dtype already."""
    found = products_of(module, names)
    return found is not None and all(product.dtype is None for product in found)


def project(module: Module, name: str, inference: bool, x: Any, ahead: Ahead | None = None) -> Any:
    if inference and not few.thread.is_on:
        # With one token a layer takes as long as the host does, and this is its busiest path.
        layer = module._modules.get(name)
        if type(layer) is Linear and Linear.forward is products.LINEAR:
            fields = layer.__dict__
            own = fields["_parameters"]
            bare = not (
                fields["_forward_hooks"] or fields["_forward_pre_hooks"] or "forward" in fields
            )
            if bare and "weight" in own and "bias" in own:
                return functional.linear(x, own["weight"], own["bias"])
    if ahead is not None and (y := ahead.take(name, x)) is not None:
        return y
    results = _multiplied(module, (name,), x)
    return results[0] if results else getattr(module, name)(products.settle(x))


def together(module: Module, names: tuple[str, ...], inference: bool, x: Any) -> Ahead | None:
    """The results of layers that share an input, where computing them at once gains anything."""
    first = module._modules.get(names[0]) if inference else None
    if type(first) is Linear and not (few.thread.is_on or IN_FP8 in first.__dict__):
        return None
    results = _multiplied(module, names, x)
    return Ahead(x, dict(zip(names, results, strict=True))) if results else None


def _multiplied(module: Module, names: tuple[str, ...], x: Any) -> Sequence[Tensor]:
    found = products_of(module, names, x) if _may_bypass(x) else None
    return () if found is None else products.multiply(x, found)


def _may_bypass(x: Any) -> bool:
    if type(x) is Recipe:
        return True
    if not isinstance(x, Tensor) or x.is_nested:
        return False
    if internals.is_dynamo_compiling():
        return internals.is_plain_training([x])
    return not as_in_forward(internals.needs_modules())


def is_fused(draft: Draft, call: ast.AST | None) -> bool:
    """Whether it is a call of a linear layer that will become a site."""
    name = draft.projection(call) if "linear" in draft.rules.fusions else None
    if name is None or not isinstance(call, ast.Call) or draft.flow.is_overwritten(call.args[0]):
        return False  # a LoRA layer's own `forward` may keep a copy of its input
    return "lora" in draft.rules.fusions or not lora.claims(draft.part(name))


def _rewrite(draft: Draft) -> None:
    groups: list[list[ast.Call]] = []
    for call in [c for c in draft.calls if is_fused(draft, c) and c not in draft.replaced]:
        group = next((group for group in groups if _shares(draft, group, call)), None)
        groups += [[call]] if group is None else []
        (group or []).append(call)
    for group in groups:
        names = tuple(map(draft.projection, group))
        results = [draft.variable(ast.Constant(None))] if len(group) > 1 else []
        for call, name in zip(group, names, strict=True):
            given = guards.inference(draft, call), call.args[0]
            ahead: list[ast.expr] = [*results]
            if results and call is group[0]:
                every = draft.call(together, draft.me, ast.Constant(names), *given)  # type: ignore[arg-type]
                ahead = [ast.NamedExpr(store(results[0].id), every)]
            draft.replace(call, draft.call(project, draft.me, ast.Constant(name), *given, *ahead))
        if results:
            draft.minor.append(f"one input gradient for {', '.join(names[:-1])} and {names[-1]}")
    draft.offers[Readers] = _readers(draft)


def _shares(draft: Draft, group: list[ast.Call], call: ast.Call) -> bool:
    """Whether it can be computed at the group's first call, and is sure to be wanted."""
    flow, first, x, other = draft.flow, group[0], group[0].args[0], call.args[0]
    if draft.projection(call) in map(draft.projection, group):
        return False
    if not (isinstance(x, ast.Name) and isinstance(other, ast.Name) and x.id == other.id):
        return False
    if flow.definitions(x) != flow.definitions(other) or flow.block(x) is not flow.block(other):
        return False
    if flow.is_conditional(first) or flow.is_conditional(call) or flow.is_overwritten(x):
        return False
    if not flow.can_assign_at(first):
        return False
    for node in flow.between(first, call):
        rebinds = isinstance(node, ast.Name) and node.id == x.id and isinstance(node.ctx, ast.Store)
        if rebinds or isinstance(node, _JUMPS) or flow.may_write_state(node):
            return False
    # Whatever else gets x between the two might change it.
    uses = [use for source in flow.sources(x) for use in flow.consumers(source)]
    between = [use for use in uses if position(x) < position(use) < position(other)]
    return all(flow.reads_metadata(u) or draft.projection(draft.receiver(u)) for u in between)


def _readers(draft: Draft) -> Readers:
    """Under a decorator or a `with`, they might not run in the caller's autocast."""
    flow, found = draft.flow, Readers()
    for place, argument in enumerate(draft.parameters[1:]) if draft.is_bare else ():
        uses = [
            use for use in flow.consumers(argument) if not flow.reads_metadata(use, dtype=False)
        ]
        calls = [draft.receiver(use) if flow.context(use) is None else None for use in uses]
        if calls and all(is_fused(draft, call) for call in calls):
            found[place] = found[argument.arg] = tuple(map(draft.projection, calls))
    return found


FUSION = Fusion("linear", fp8.claims, fp8.replace, _rewrite, fp8.describe)
