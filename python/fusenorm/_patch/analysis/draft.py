"""A module's `forward` while the fusions work on it.

Every fusion reads the original tree, and notes which nodes should become what. A new node calls a
site: an object that checks what its fusion needs, and otherwise does what the node did.
"""

import ast
import copy
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar

import numpy
from torch import Tensor
from torch.nn import Module

from fusenorm._patch.analysis.flow import in_order
from fusenorm._patch.analysis.modules import is_projection
from fusenorm._patch.analysis.source import Source

_PLAIN_TEST = (ast.Attribute, ast.Name, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp)
_PLAIN_TEST += (ast.Tuple, ast.List, ast.cmpop, ast.boolop, ast.unaryop, ast.Load)  # type: ignore[assignment]


_Shared = TypeVar("_Shared")
# These libraries' decorators leave a call's arguments and modes as they are.
_TRANSPARENT = ("transformers.", "diffusers.", "kernels.")


class Rules(NamedTuple):
    fusions: frozenset[str]  # those that are switched on
    skipped_children: frozenset[str]  # which must be called as written


class Draft:
    """One function of one module.

    Attributes:
        fused: For the report, as are `minor` and `left`. A minor fusion is told only if there is
            nothing else to tell.
        needed: Whether to install the result even with nothing to tell.
        facts: What another module must pass to get this result, whether it fuses or not.
        offers: What a fusion tells its own part in the module's parent, by its type.
    """

    def __init__(
        self,
        module: Module,
        source: Source,
        rules: Rules,
        forward: Callable[..., object] | None = None,
        holder: int | None = 0,
    ) -> None:
        """`forward` is the function with its decorators, unless it is one that `forward` calls.

        `holder` is the place of the parameter that is the module, if any is.
        """
        self._module = weakref.ref(module)  # a draft has cycles, and so may outlive its use
        self.source, self.flow, self.rules = source, source.flow, rules
        self.is_forward = forward is not None
        self.is_bare = forward is not None and _is_bare(forward)
        self.parameters = [*source.tree.args.posonlyargs, *source.tree.args.args][holder:]
        self.me = load("?" if holder is None else self.parameters[0].arg)
        self._outcomes = {} if holder is None else outcomes(module, source, holder)
        self.live = in_order(n for s in source.tree.body for n in self._live(s))
        self.calls: list[Any] = [node for node in self.live if isinstance(node, ast.Call)]

        self.fused: list[str] = []
        self.minor: list[str] = []
        self.left: list[str] = []
        self.needed = False
        self.facts: list[Callable[[Module], bool]] = []
        self.offers: dict[type, object] = {}
        self.offers_of_methods: list[dict[type, object]] = []
        self.other_sources: list[str] = []  # of the helper functions that were rewritten for it
        self.replaced: dict[ast.AST, ast.AST] = {}
        self._prologue: list[ast.stmt] = []
        self._contexts: list[ast.withitem] = []
        self._wrappers: dict[ast.AST, list[Callable[[Any], ast.expr]]] = defaultdict(list)
        self._bound: dict[str, object] = {}
        self._shared: dict[object, Any] = {}
        self._variables = 0

    @property
    def module(self) -> Module:
        module = self._module()
        assert module is not None
        return module

    def shared(self, make: Callable[["Draft"], _Shared]) -> _Shared:
        """The one result of `make(self)`, for fusions that work on the same expressions."""
        if make not in self._shared:
            self._shared[make] = make(self)
        found: _Shared = self._shared[make]
        return found

    def child(self, call: ast.AST | None) -> str | None:
        """The name in `self.name(...)`, if that is a child."""
        return self.attribute(call.func) if isinstance(call, ast.Call) else None

    def attribute(self, node: ast.AST) -> str | None:
        name = getattr(node, "attr", "")
        child = self.module._modules.get(name) if self.is_own(node) else None
        return name if child is not None and getattr(self.module, name) is child else None

    def is_own(self, node: ast.AST) -> bool:
        """Whether it is `self.name`."""
        return isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == self.me.id

    def applied(self, call: Any, test: Callable[[Module], object], inputs: int = 1) -> Any:
        """The name in `self.name(x)`, if that is a child that passes the test and may be fused."""
        name = self.child(call)
        if name is None or name in self.rules.skipped_children:
            return None
        plain = not call.keywords and not any(isinstance(a, ast.Starred) for a in call.args)
        return name if plain and len(call.args) == inputs and test(self.part(name)) else None

    def projection(self, call: ast.AST | None) -> Any:
        return self.applied(call, is_projection)

    def part(self, name: str) -> Module:
        return self.module.get_submodule(name)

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
        return self._outcomes.get(test)

    def leave(self, node: Any, reason: str) -> None:
        self.left.append(f"{reason}, at {self.source.line(node)}")

    def bind(self, value: object) -> ast.Name:
        """The name says what it is, for the user who reads the result."""
        title = getattr(value, "__name__", type(value).__name__.lower())
        name = f"_fusenorm_{title.strip('_<>')}_{len(self._bound)}"
        self._bound[name] = value
        return load(name)

    def call(self, site: object, *arguments: ast.expr) -> ast.Call:
        return ast.Call(self.bind(site), list(arguments), [])

    def variable(self, initial: ast.expr | None = None) -> ast.Name:
        self._variables += 1
        name = load(f"_fusenorm_value_{self._variables}")
        if initial is not None:
            self._prologue.append(ast.Assign([store(name.id)], initial))
        return name

    def once(self, question: Callable[[], object]) -> ast.Name:
        """A variable that holds its answer, from the start of each call."""
        if question not in self._shared:
            self._shared[question] = self.variable(self.call(question))
        name: ast.Name = self._shared[question]
        return name

    def replace(self, node: ast.AST, new: ast.AST) -> None:
        """`new` may hold nodes of the original, which get their own changes."""
        assert node not in self.replaced
        self.replaced[node] = new

    def wrap(self, node: ast.AST, wrapper: Callable[[Any], ast.expr]) -> None:
        """Around whatever the node becomes."""
        self._wrappers[node].append(wrapper)

    def route(self, call: ast.Call, site: object, *first: ast.expr) -> None:
        """`f(x)` becomes `site(*first, f, x)`, whatever other fusions make of f and x."""
        function = site if isinstance(site, ast.expr) else self.bind(site)
        self._wrappers[call].insert(
            0, lambda new: ast.Call(function, [*first, new.func, *new.args], new.keywords)
        )

    def route_value(self, node: ast.AST, site: ast.expr) -> None:
        self.wrap(node, lambda new: ast.Call(site, [new], []))

    def enclose(self, context: ast.expr) -> None:
        """Put the whole body into a `with`, which must not change how tensors are computed."""
        self._contexts.append(ast.withitem(context))
        self.needed = True

    def compiled(self) -> tuple[FunctionType, str]:
        """The new function, and its text."""
        tree = self._built(self.source.tree)
        if self._contexts:
            tree.body = [ast.copy_location(ast.With(self._contexts, tree.body), tree.body[0])]
        tree.body = [ast.copy_location(s, tree.body[0]) for s in self._prologue] + tree.body
        return self.source.compiled(tree, self._bound), ast.unparse(tree)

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


def _is_bare(function: Callable[..., object]) -> bool:
    """Whether no decorator may change its arguments, or a mode such as autocast."""
    home = str(getattr(function, "__globals__", {}).get("__name__"))
    inner = getattr(function, "__wrapped__", None)
    return inner is None or (home.startswith(_TRANSPARENT) and _is_bare(inner))


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def is_plain_test(test: ast.expr) -> bool:
    """Whether it only reads variables and attributes, and compares them."""
    return all(isinstance(node, _PLAIN_TEST) for node in ast.walk(test))


def outcomes(module: Module, source: Source, holder: int = 0) -> dict[ast.expr, bool]:
    """The outcome of each test in the function that reads nothing but the module's settings."""
    found = {}
    for test, (code, me) in _tests(source.tree, holder).items():
        try:
            value = eval(code, {me: module})
        except (
            AttributeError,
            TypeError,
            ValueError,
            RuntimeError,
        ):  # another test guards this one
            continue
        if not isinstance(value, (Tensor, numpy.ndarray)):
            found[test] = bool(value)
    return found


@functools.lru_cache(maxsize=256)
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
