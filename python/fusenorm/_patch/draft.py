"""A module's `forward` while the rules work on it.

Every rule reads the original tree, and notes which nodes should become what. A new node calls a
site: an object that checks what its fusion needs, and otherwise does what the node did.
"""

import ast
import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor
from torch.nn import Module

from fusenorm._patch import forward, probe
from fusenorm._patch.calling import is_plain_inference
from fusenorm._patch.flow import Flow, in_order
from fusenorm._patch.report import Mismatch
from fusenorm._patch.source import Source

_PLAIN_TEST = (ast.Attribute, ast.Name, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp)
_PLAIN_TEST += (ast.Tuple, ast.List, ast.cmpop, ast.boolop, ast.unaryop, ast.Load)  # type: ignore[assignment]


class Draft:
    def __init__(
        self, module: Module, source: Source, is_forward: bool, holder: int | None = 0
    ) -> None:
        """`holder` is the place of the parameter that is the module, if any is."""
        self.is_forward = is_forward  # or a method that it calls
        self.module, self.source, self.flow = module, source, _flow(source.tree)
        self.parameters = [*source.tree.args.posonlyargs, *source.tree.args.args][holder:]
        self.me = load("?" if holder is None or not self.parameters else self.parameters[0].arg)
        self._refuse_the_opaque()
        self.settings = {} if holder is None else settings(module, source, holder)
        self.live = in_order(n for s in source.tree.body for n in self._live(s))
        self.calls: list[Any] = [node for node in self.live if isinstance(node, ast.Call)]

        # For the report. A minor fusion is told only if there is nothing else to tell.
        self.fused: list[str] = []
        self.minor: list[str] = []
        self.left: list[str] = []
        self.heads: list[str] = []  # these two are `Finding`'s
        self.keeps_logits: list[str] = []
        self.modulates = False
        self.needed = False  # whether to install it even so
        self.facts: list[Any] = []  # what each probe's verdict rests on, whatever that is
        self.prologue: list[ast.stmt] = []
        self.replaced: dict[ast.AST, ast.AST] = {}
        self._wrappers: dict[ast.AST, list[Callable[[Any], ast.expr]]] = defaultdict(list)
        self._bound: dict[str, object] = {}
        self._variables = 0
        self._inference: ast.Name | None = None

    def child(self, call: ast.AST | None) -> str | None:
        """The name in `self.name(...)`, if that is a child."""
        return self.attribute(call.func) if isinstance(call, ast.Call) else None

    def attribute(self, node: ast.AST) -> str | None:
        mine = isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == self.me.id
        name = getattr(node, "attr", "")
        child = self.module._modules.get(name) if mine else None
        return name if child is not None and getattr(self.module, name) is child else None

    def applied(self, call: Any, test: Callable[[Any], object]) -> Any:
        """The name in `self.name(x)`, if that is a child that passes the test."""
        name = self.child(call)
        simple = name and len(call.args) == 1 and not call.keywords
        simple = simple and not isinstance(call.args[0], ast.Starred)
        return name if simple and test(self.module._modules[name]) else None  # type: ignore[index]

    def projection(self, call: Any) -> Any:
        return self.applied(call, probe.is_projection)

    def patch_of(self, name: str) -> Any:
        return forward.installed(self.module._modules[name])

    def receiver(self, node: ast.AST) -> Any:
        """The call that this is an argument of, or None."""
        parent = self.flow.parents[node]
        parent = self.flow.parents[parent] if isinstance(parent, ast.keyword) else parent
        return parent if isinstance(parent, ast.Call) and parent.func is not node else None

    def truth(self, test: ast.expr) -> bool | None:
        """By the module's settings now. That decides what is worth fusing, never what is right."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            inner = self.truth(test.operand)
            return None if inner is None else not inner
        if isinstance(test, ast.BoolOp):
            decisive, parts = isinstance(test.op, ast.Or), set(map(self.truth, test.values))
            return decisive if decisive in parts else None if None in parts else not decisive
        return self.settings.get(test)

    def leave(self, node: Any, reason: str) -> None:
        self.left.append(f"{reason}, at {self.source.line(node)}")

    def bind(self, value: object) -> ast.Name:
        name = f"_fusenorm_{len(self._bound)}"
        self._bound[name] = value
        return load(name)

    def call(self, site: object, *arguments: ast.expr) -> ast.Call:
        return ast.Call(self.bind(site), list(arguments), [])

    def variable(self, initial: ast.expr | None = None) -> ast.Name:
        self._variables += 1
        name = load(f"_fusenorm_value_{self._variables}")
        if initial is not None:
            self.prologue.append(ast.Assign([store(name.id)], initial))
        return name

    def inference(self, node: ast.AST) -> ast.expr:
        """`is_plain_inference()` there. Outside every `with`, it is asked once for all."""
        if self.flow.context(node) is not None:
            return self.call(is_plain_inference)
        self._inference = self._inference or self.variable(self.call(is_plain_inference))
        return self._inference

    def replace(self, node: ast.AST, new: ast.AST) -> None:
        """`new` may hold nodes of the original, which get their own changes."""
        assert node not in self.replaced
        self.replaced[node] = new

    def wrap(self, node: ast.AST, wrapper: Callable[[Any], ast.expr]) -> None:
        """Around whatever the node becomes."""
        self._wrappers[node].append(wrapper)

    def compiled(self) -> FunctionType:
        tree = self._built(self.source.tree)
        tree.body = [ast.copy_location(s, tree.body[0]) for s in self.prologue] + tree.body
        return self.source.compiled(tree, self._bound)

    def _built(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._built(item) for item in node]
        if not isinstance(node, ast.AST):
            return node
        if node in self.replaced:
            new = self._built(ast.copy_location(self.replaced[node], node))
        else:
            new = copy.copy(node)
            vars(new).update({field: self._built(v) for field, v in ast.iter_fields(node)})
        for wrapper in self._wrappers.get(node, ()):
            new = ast.copy_location(wrapper(new), node)
        return new

    def _live(self, node: Any) -> Iterator[ast.AST]:
        if node in self.flow.nested:
            return
        if isinstance(node, (ast.expr, ast.stmt)):
            yield node
        children: list[Any] = list(ast.iter_child_nodes(node))
        if isinstance(node, (ast.If, ast.IfExp)) and (truth := self.truth(node.test)) is not None:
            branch = node.body if truth else node.orelse
            children = branch if isinstance(branch, list) else [branch]
        for child in children:
            yield from self._live(child)

    def _refuse_the_opaque(self) -> None:
        if not self.parameters:
            raise Mismatch("its forward names no `self`")
        for node in ast.walk(self.source.tree):
            name = node.id if isinstance(node, ast.Name) else ""
            rebinds = name == self.me.id and isinstance(node.ctx, ast.Store)  # type: ignore[attr-defined]
            escapes = isinstance(node, (ast.Yield, ast.YieldFrom, ast.Nonlocal, ast.Global))
            if rebinds or escapes or name in ("locals", "eval", "exec"):
                where = self.source.line(self.flow.statement(node))
                raise Mismatch(f"its variables cannot be followed, at {where}")


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def is_plain_test(test: ast.expr) -> bool:
    """Whether it only reads variables and attributes, and compares them."""
    return all(isinstance(node, _PLAIN_TEST) for node in ast.walk(test))


def settings(module: Module, source: Source, holder: int = 0) -> dict[ast.expr, bool]:
    """The outcome of each test in the function that reads nothing but the module's settings."""
    found = {}
    for test, (code, me) in _tests(source.tree, holder).items():
        try:
            value = eval(code, {me: module})
        except (AttributeError, TypeError, RuntimeError):  # another test guards this one
            continue
        if not isinstance(value, Tensor):
            found[test] = bool(value)
    return found


_flow = functools.cache(Flow)


@functools.cache
def _tests(tree: ast.FunctionDef, holder: int) -> dict[ast.expr, tuple[CodeType, str]]:
    me = [argument.arg for argument in (*tree.args.posonlyargs, *tree.args.args)][holder:][:1]
    waiting = [node.test for node in ast.walk(tree) if isinstance(node, (ast.If, ast.IfExp))]
    found = {}
    for test in waiting:
        names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
        attributes = {node.attr for node in ast.walk(test) if isinstance(node, ast.Attribute)}
        if isinstance(test, ast.BoolOp):
            waiting += test.values
        elif isinstance(test, ast.UnaryOp):
            waiting.append(test.operand)
        elif is_plain_test(test) and [*names] == me and "training" not in attributes:
            found[test] = compile(ast.Expression(test), "<test>", "eval"), me[0]
    return found
