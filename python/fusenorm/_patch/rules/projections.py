"""Calls of linear layers. Those that share an input become one step of the backward pass."""

import ast
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Linear, functional

from fusenorm._linear import products
from fusenorm._linear.products import Product
from fusenorm._linear.step import Recipe
from fusenorm._patch.calling import bare_parameters, has_hooks, parameter
from fusenorm._patch.draft import Draft, store
from fusenorm._patch.flow import position
from fusenorm._patch.rules import lora
from fusenorm._torch import internals
from fusenorm._torch.checkpoints import as_in_forward


def products_of(module: Any, names: Sequence[str]) -> list[Product] | None:
    """What those children compute, if that is products and nobody needs them to be called."""
    found: list[Product] = []
    skipped: list[Any] = []
    for name in names:
        layer = module._modules.get(name)
        if products.is_linear(layer):
            found.append(Product(parameter(layer, "weight"), parameter(layer, "bias")))
        elif (product := lora.product_of(layer, skipped)) is not None:
            found.append(product)
        else:
            return None
        skipped.append(layer)
    return None if has_hooks(*skipped) else found


def project(module: Any, name: str, inference: bool, x: Any) -> Any:
    results = project_together(module, (name,), inference, x)
    return results[0] if results else getattr(module, name)(products.settle(x))


def project_together(module: Any, names: tuple[str, ...], inference: bool, x: Any) -> list[Tensor]:
    """Their results, from the first on: all, some or none."""
    if inference:
        # With one token a layer takes as long as the host does, and this is its busiest path.
        results, children = [], module._modules
        for name in names:
            layer = children.get(name)
            if type(layer) is not Linear or Linear.forward is not products.LINEAR:
                break
            parameters = bare_parameters(layer)
            if "weight" not in parameters or "bias" not in parameters:
                break
            results.append(functional.linear(x, parameters["weight"], parameters["bias"]))
        if results:
            return results
    found = products_of(module, names) if _may_bypass(x) else None
    return [] if found is None else list(products.multiply(x, found))


def _may_bypass(x: Any) -> bool:
    if type(x) is Recipe:
        return True
    if not isinstance(x, Tensor) or x.is_nested:
        return False
    if internals.is_dynamo_compiling():
        return internals.is_plain_training([x])
    return not as_in_forward(internals.needs_modules())


def rewrite(draft: Draft) -> None:
    groups: list[list[Any]] = []
    for call in [c for c in draft.calls if draft.projection(c) and c not in draft.replaced]:
        group = next((group for group in groups if _shares(draft, group[0], call)), None)
        groups += [[call]] if group is None else []
        (group or []).append(call)
    for group in groups:
        names = tuple(map(draft.projection, group))
        results = draft.variable() if len(group) > 1 else None
        for call, name in zip(group, names, strict=True):
            given = draft.inference(call), call.args[0]
            new: ast.expr = draft.call(project, draft.me, ast.Constant(name), *given)
            if results is not None:
                test: ast.expr = results
                if call is group[0]:
                    every = draft.call(project_together, draft.me, draft.bind(names), *given)
                    test = ast.NamedExpr(store(results.id), every)
                new = ast.IfExp(
                    test,
                    ast.Call(ast.Attribute(results, "pop", ast.Load()), [ast.Constant(0)], []),
                    new,
                )
            draft.replace(call, new)
        if results is not None:
            draft.minor.append(f"one input gradient for {', '.join(names[:-1])} and {names[-1]}")


def _shares(draft: Draft, first: Any, call: Any) -> bool:
    flow, x, other = draft.flow, first.args[0], call.args[0]
    if not (isinstance(x, ast.Name) and isinstance(other, ast.Name) and x.id == other.id):
        return False
    if flow.definitions(x) != flow.definitions(other) or flow.block(x) is not flow.block(other):
        return False
    if flow.is_conditional(first) or flow.is_conditional(call) or flow.is_overwritten(x):
        return False
    if not flow.can_assign_at(first):
        return False
    # Whatever else gets x between the two might change it.
    uses = [use for source in flow.sources(x) for use in flow.consumers(source)]
    between = [use for use in uses if position(x) < position(use) < position(other)]
    return all(flow.reads_metadata(u) or draft.projection(draft.receiver(u)) for u in between)


def readers(draft: Draft) -> dict[int | str, tuple[str, ...]]:
    """For each parameter, by place and by name, that only projections read: their names."""
    found: dict[int | str, tuple[str, ...]] = {}
    for place, argument in enumerate(draft.parameters[1:]):
        uses = draft.flow.consumers(argument)
        uses = (use for use in uses if not draft.flow.reads_metadata(use, dtype=False))
        names = [draft.projection(draft.receiver(use)) for use in uses]
        if names and all(names):
            found[place] = found[argument.arg] = tuple(names)
    return found
