"""Finds where a `forward` runs through a list of layers, and what else reads their results."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch.nn import Module, ModuleList

from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.analysis.flow import in_order


class Loop(NamedTuple):
    node: ast.For
    path: str  # of the list, from the module
    layer: ast.Name  # the loop's variable
    calls: list[ast.Call]


def loops(draft: Draft) -> Iterator[Loop]:
    for node in (node for node in draft.live if isinstance(node, ast.For)):
        for variable, path in _walked(draft, node.target, node.iter):
            uses = draft.flow.uses(variable)
            if calls := [call for call in draft.calls if call.func in uses]:
                yield Loop(node, path, variable, calls)


def at(module: Module | None, path: str) -> Module | None:
    for name in path.split("."):
        module = None if module is None else module._modules.get(name)
    return module


def place_of_layer(call: tuple[object, ...]) -> int:
    """In a function and its arguments, when a layer's call may go through sites."""
    place = 0
    while not isinstance(call[place], Module):
        place += 1
    return place


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def other_uses(draft: Draft, calls: list[ast.Call]) -> tuple[list[ast.expr], set[ast.expr]]:
    """Of the layers' results, besides being the next layer's input; and where they are unpacked."""
    inputs = [argument for call in calls for argument in arguments(call)[:1]]
    indexed: set[ast.expr] = set()
    uses = {use for call in calls for use in _uses(draft, call, indexed)}
    return in_order(uses.difference(inputs)), indexed


def _walked(draft: Draft, target: ast.expr, items: ast.expr) -> Iterator[tuple[ast.Name, str]]:
    """The loop's variables that go through a list in order, and that list's path."""
    if isinstance(items, ast.Call) and (name := ast.unparse(items.func)) in ("enumerate", "zip"):
        parts = getattr(target, "elts", [])[name == "enumerate" :]
        for part, inner in zip(parts, items.args, strict=False):
            yield from _walked(draft, part, inner)
    elif isinstance(items, ast.Subscript):
        if isinstance(items.slice, ast.Slice) and items.slice.step is None:
            yield from _walked(draft, target, items.value)
    elif isinstance(target, ast.Name):
        me, _, path = ast.unparse(items).partition(".")
        if me == draft.me.id and isinstance(at(draft.module, path), ModuleList):
            yield target, path


def _uses(draft: Draft, value: ast.AST, indexed: set[ast.expr]) -> Iterator[ast.expr]:
    """Of a layer's result, which may be the first of a tuple."""
    flow = draft.flow
    for use in flow.consumers(value):
        parent, target = flow.parents[use], flow.target(use)
        index = ast.unparse(parent.slice) if isinstance(parent, ast.Subscript) else ""
        if isinstance(target, ast.Tuple) and isinstance(target.elts[0], ast.Name):
            indexed.add(use)
            yield from _uses(draft, target.elts[0], indexed)
        elif re.fullmatch(r"\d+|[1-9]:", index):
            indexed.add(use)
            yield from _uses(draft, parent, indexed) if index == "0" else ()
        elif getattr(getattr(draft.receiver(use), "func", None), "id", "") != "isinstance":
            yield use
