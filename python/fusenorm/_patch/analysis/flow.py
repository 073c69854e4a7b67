"""Where the values of a function come from and go to: reaching definitions over its syntax tree."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

Definition = ast.AST  # an argument, or a name that is stored to
_State = dict[str, frozenset[Definition]]

_SCOPES = (ast.Lambda, ast.FunctionDef, ast.ClassDef, ast.GeneratorExp)
_SCOPES += (ast.ListComp, ast.SetComp, ast.DictComp)  # type: ignore[assignment]
_METADATA = frozenset({"shape", "size", "dim", "ndim", "device", "is_cuda"})


class Flow:
    def __init__(self, function: ast.FunctionDef) -> None:
        self.parents: dict[ast.AST, Any] = {
            child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)
        }
        self.nested: set[ast.AST] = set()  # in a scope of their own, which may run at any time
        self._reaching: dict[ast.AST, set[Definition]] = defaultdict(set)
        self._all: dict[str, set[Definition]] = defaultdict(set)
        self._jumps: list[_State] = []
        self._weak = False  # whether an assignment may be skipped or undone

        state: _State = {}
        for node in ast.walk(function.args):
            if isinstance(node, ast.arg):
                self._define(node.arg, node, state)
        self._block(function.body, state)
        self._uses: dict[Definition, list[ast.Name]] = defaultdict(list)
        for name in in_order(n for n in ast.walk(function) if isinstance(n, ast.Name)):
            if name in self.nested:
                self._reaching[name] = self._all[name.id]
            for definition in self._reaching[name]:
                self._uses[definition].append(name)

    def is_local(self, name: str) -> bool:
        return bool(self._all.get(name))

    def definitions(self, name: ast.Name) -> set[Definition]:
        return self._reaching[name]

    def uses(self, definition: Definition) -> list[ast.Name]:
        return self._uses[definition]

    def target(self, value: ast.AST) -> Any:
        """What an expression is assigned to, also in `a, b = x, y`; or None."""
        return self._opposite(value, "value", "targets")

    def value(self, definition: Definition) -> Any:
        return self._opposite(definition, "targets", "value")

    def consumers(self, value: ast.AST, seen: set[ast.AST] | None = None) -> Iterator[Any]:
        """The expressions that may be this very object, where they are put to use."""
        seen = set() if seen is None else seen
        if value in seen:
            return
        seen.add(value)
        parent, target = self.parents[value], self.target(value)
        if isinstance(value, ast.arg) or is_stored(value, self):
            for use in self.uses(value):
                yield from self.consumers(use, seen)
        elif isinstance(target, ast.Name):
            yield from self.consumers(target, seen)
        elif isinstance(parent, ast.IfExp) and value is not parent.test:
            yield from self.consumers(parent, seen)
        else:
            yield value

    def sources(self, node: ast.AST, seen: set[ast.AST] | None = None) -> Iterator[Any]:
        """The reverse of `consumers`: expressions, or definitions that have none of their own."""
        seen = set() if seen is None else seen
        if node in seen:
            return
        seen.add(node)
        if isinstance(node, ast.IfExp):
            yield from self.sources(node.body, seen)
            yield from self.sources(node.orelse, seen)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and self._reaching[node]:
            for definition in in_order(self._reaching[node]):
                value = self.value(definition)
                yield from [definition] if value is None else self.sources(value, seen)
        else:
            yield node

    def method(self, receiver: ast.AST) -> tuple[str, Any]:
        """The attribute that is read from an expression, and the call of that if there is one."""
        parent = self.parents[receiver]
        if not isinstance(parent, ast.Attribute):
            return "", None
        call = self.parents[parent]
        return parent.attr, call if isinstance(call, ast.Call) and call.func is parent else None

    def reads_metadata(self, node: ast.AST, dtype: bool = True) -> bool:
        name = self.method(node)[0]
        return name in _METADATA or (dtype and name == "dtype")

    def is_overwritten(self, value: ast.AST) -> bool:
        """Whether the function, in plain sight, changes this tensor in place."""
        uses = (use for source in self.sources(value) for use in self.consumers(source))
        return any(map(self._writes, uses))

    def between(self, first: ast.AST, second: ast.AST) -> list[ast.AST]:
        """All that is written after the first and before the second."""
        nodes = (node for node in self.parents if isinstance(node, (ast.expr, ast.stmt)))
        return [node for node in nodes if position(first) < position(node) < position(second)]

    def may_write_state(self, node: ast.AST) -> bool:
        """Whether it may change a weight or a setting, of which no version counter need tell."""
        if isinstance(node, (ast.Attribute, ast.Subscript)):
            return not isinstance(node.ctx, ast.Load) or getattr(node, "attr", "") == "data"
        called = node.func if isinstance(node, ast.Call) else None
        name = getattr(called, "attr", None) or getattr(called, "id", "")
        # A call whose result is dropped is there for its effect.
        dropped = called is not None and isinstance(self.parents[node], ast.Expr)
        return name.endswith("_") or (dropped and not re.match("append|extend|warn|print", name))

    def statement(self, node: ast.AST) -> ast.stmt:
        return node if isinstance(node, ast.stmt) else self.statement(self.parents[node])

    def block(self, node: ast.AST) -> list[ast.stmt]:
        """The statements beside the node's."""
        statement = self.statement(node)
        fields = ast.iter_fields(self.parents[statement])
        return next(v for _, v in fields if isinstance(v, list) and statement in v)

    def following(self, statement: ast.stmt) -> list[ast.stmt]:
        """What runs next, to the end of the function or of a loop's body."""
        block, parent = self.block(statement), self.parents[statement]
        outer = self.following(parent) if isinstance(parent, (ast.If, ast.With)) else []
        return block[block.index(statement) + 1 :] + outer

    def context(self, node: ast.AST) -> ast.AST | None:
        """The `with` around it, which may change how tensors are computed."""
        parent = self.parents.get(node)
        return parent if parent is None or isinstance(parent, ast.With) else self.context(parent)

    def is_conditional(self, node: ast.AST) -> bool:
        """Whether its statement may run without evaluating it exactly once."""
        return self._is_within(node, (ast.IfExp, ast.BoolOp, ast.Compare, ast.While, ast.Assert))

    def can_assign_at(self, node: ast.AST) -> bool:
        """Whether Python allows `:=` there."""
        return not self._is_within(node, (ast.comprehension,))

    def _is_within(self, node: ast.AST, kinds: tuple[type, ...]) -> bool:
        if isinstance(node, ast.stmt):
            return False
        return isinstance(self.parents[node], kinds) or self._is_within(self.parents[node], kinds)

    def _writes(self, node: ast.AST) -> bool:
        parent, (name, call) = self.parents[node], self.method(node)
        if isinstance(parent, ast.Subscript) and parent.value is node:
            return isinstance(parent.ctx, ast.Store) or self._writes(parent)
        if isinstance(parent, ast.Attribute) and parent.attr == "data":
            return isinstance(parent.ctx, ast.Store) or self._writes(parent)
        if isinstance(parent, ast.AugAssign):
            return parent.target is node
        if call is not None and re.fullmatch("detach|view|narrow|select|transpose|flatten", name):
            return self._writes(call)
        if isinstance(parent, ast.Call) and parent.args[:1] == [node]:
            name, call = getattr(parent.func, "attr", ""), parent
            if any(keyword.arg == "inplace" for keyword in call.keywords):
                return True
        return (call is not None and name.endswith("_")) or getattr(parent, "arg", "") == "out"

    def _opposite(self, node: ast.AST, side: str, other: str) -> Any:
        parent = self.parents[node]
        if isinstance(parent, ast.Tuple):
            mirror = self._opposite(parent, side, other)
            both = [*parent.elts, *getattr(mirror, "elts", ())]
            if isinstance(mirror, ast.Tuple) and len(mirror.elts) == len(parent.elts):
                starred = any(isinstance(element, ast.Starred) for element in both)
                return None if starred else mirror.elts[parent.elts.index(node)]  # type: ignore[arg-type]
        targets: list[Any] = [parent.target] if isinstance(parent, ast.AnnAssign) else []
        targets = parent.targets if isinstance(parent, ast.Assign) else targets
        sides = {"targets": targets[0], "value": parent.value} if len(targets) == 1 else {}
        return sides[other] if sides.get(side) is node else None

    def _define(self, name: str, node: Definition, state: _State, weak: bool = False) -> None:
        self._all[name].add(node)
        earlier = state.get(name, frozenset()) if weak or self._weak else frozenset()
        state[name] = earlier | {node}

    def _block(self, nodes: list[Any], state: _State) -> _State:
        for node in nodes:
            state = self._visit(node, state)
        return state

    def _visit(self, node: ast.AST, state: _State) -> _State:
        if isinstance(node, _SCOPES):
            # A comprehension's first iterable is evaluated at once, and outside it.
            outside = [loop.iter for loop in getattr(node, "generators", [])[:1]]
            self.nested.update({*ast.walk(node)}.difference(*map(ast.walk, outside)))
            self._block(outside, state)
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                self._define(node.name, node, state)
        elif isinstance(node, ast.Name):
            parent = self.parents[node]
            if not is_stored(node, self):
                self._reaching[node] |= state.get(node.id, frozenset())
            if isinstance(node.ctx, ast.Store):
                self._define(node.id, node, state, isinstance(parent, ast.NamedExpr))
        elif isinstance(node, ast.alias):
            self._define((node.asname or node.name).partition(".")[0], node, state)
        elif isinstance(node, ast.If):
            self._visit(node.test, state)
            return _merged(self._block(node.body, dict(state)), self._block(node.orelse, state))
        elif isinstance(node, (ast.For, ast.While)):
            return self._loop(node, state)
        elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            return self._block([node.value, *targets] if node.value else [], state)
        elif isinstance(node, (ast.Break, ast.Continue)):
            self._jumps.append(dict(state))
        else:
            outer = self._weak
            self._weak |= type(node).__name__ in ("Try", "TryStar", "Match")
            state = self._block(list(ast.iter_child_nodes(node)), state)
            self._weak = outer
            if isinstance(node, (ast.Return, ast.Raise)) and not self._weak:
                return {}
        return state

    def _loop(self, node: ast.For | ast.While, state: _State) -> _State:
        head = [node.iter, node.target] if isinstance(node, ast.For) else [node.test]
        first_jump = len(self._jumps)
        for _ in range(2):  # the second pass sees what the first one left
            end = self._block([*head, *node.body], dict(state))
            state = _merged(state, end, *self._jumps[first_jump:])
        return _merged(state, self._block(node.orelse, dict(state)))


def is_stored(node: ast.AST, flow: Flow) -> bool:
    """Without being read: the target of `+=` is a use as well."""
    stored = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    return stored and not isinstance(flow.parents[node], ast.AugAssign)


def in_order(nodes: Any) -> list[Any]:
    return sorted(nodes, key=position)


def position(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _merged(*states: _State) -> _State:
    names = {name for state in states for name in state}
    return {n: frozenset().union(*(state.get(n, ()) for state in states)) for n in names}
