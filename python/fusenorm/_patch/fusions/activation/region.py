"""Gathers an element-wise expression around an activation from the statements that spell it."""

import ast
import copy
import re
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from fusenorm._patch.analysis.draft import Draft, load, store
from fusenorm._patch.analysis.flow import in_order
from fusenorm._patch.analysis.modules import has_parameters

_NAMED = re.compile(r"silu|swish|gelu|relu|glu|sigmoid")  # only nominates: the probe decides
METHODS = {"clamp", "clamp_max", "clamp_min", "clip", "sigmoid", "square", "chunk", "split"}
CASTS = {"float", "to", "type_as"}


class Region:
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
        stored = [
            n for s in self.statements() for n in ast.walk(s.targets[0]) if type(n) is ast.Name
        ]
        return all({*self._flow.uses(n)} <= {*self.absorbed.get(n, ())} for n in stored)

    def statements(self) -> set[Any]:
        return {self._flow.statement(definition) for definition in self.absorbed}

    def is_sliced(self) -> bool:
        """Whether it may hold for one width only."""
        nodes = list(ast.walk(self.body))
        return any(isinstance(n, ast.Slice) or getattr(n, "attr", "") == "split" for n in nodes)

    def replace(self, call: Callable[..., ast.expr]) -> None:
        """By `call(*parts)`. Each part is still evaluated by the statement that holds it."""
        flow, draft, parts = self._flow, self._draft, self.arguments()
        held = {p: draft.variable() for p in parts if flow.statement(p) in self.statements()}
        for statement in self.statements():
            own = [part for part in held if flow.statement(part) is statement]
            targets = ast.Tuple([store(held[part].id) for part in own], ast.Store())
            draft.replace(statement, ast.Assign([targets], ast.Tuple(own, ast.Load())))
        draft.replace(self.root, call(*[held.get(part, part) for part in parts]))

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
        elif is_activation(self._draft, node) or _is_setting(self._draft, node.func):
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
        if is_cast(self.root) and (is_cast(node) or getattr(node, "attr", "") == "dtype"):
            return True
        if isinstance(node, ast.Subscript):
            return self._deep and _is_setting(draft, node.slice)
        if not isinstance(node, ast.Call) or not all(_is_setting(draft, k) for k in node.keywords):
            return False
        if is_activation(draft, node):
            return True
        rest = node.args[_is_setting(draft, node.func) :]  # `torch.clamp(x, ...)` or `x.clamp(...)`
        named = self._deep and getattr(node.func, "attr", "") in METHODS
        return named and all(_is_setting(draft, argument) for argument in rest)

    def _inlined(self, name: ast.Name) -> Any:
        flow, (definition, *more) = self._flow, self._flow.definitions(name) or [None]
        if more or not isinstance(definition, ast.Name):
            return None
        statement: Any = flow.statement(definition)
        if type(statement) is not ast.Assign or flow.block(statement) is not flow.block(self.root):
            return None
        target: Any = statement.targets[0]
        if len(statement.targets) > 1 or not self._belongs(statement.value):
            return None
        if target is not definition and not all(type(e) is ast.Name for e in target.elts):
            return None
        self.absorbed.setdefault(definition, []).append(name)
        value = self._expanded(statement.value)
        if target is definition:
            return value
        return ast.Subscript(value, ast.Constant(target.elts.index(definition)), ast.Load())


def is_cast(node: Any) -> bool:
    return getattr(getattr(node, "func", None), "attr", "") in CASTS and not node.keywords


def _is_setting(draft: Draft, node: ast.AST) -> bool:
    """Whether it is made of constants, globals and the module's attributes."""
    nodes = list(ast.walk(node))
    names = {n.id for n in nodes if isinstance(n, ast.Name)} - {draft.me.id}
    calls = any(isinstance(n, ast.Call) for n in nodes)
    return not (calls or any(map(draft.flow.is_local, names)))


def is_activation(draft: Draft, call: Any) -> bool:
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
        return not (passes or has_parameters(value) or name in draft.rules.skipped_children)
    # A method of the module's own may do anything, unless it is named for an activation.
    named = _NAMED.search(getattr(value, "__name__", "")) is not None
    return named or (callable(value) and not hasattr(value, "__self__"))
