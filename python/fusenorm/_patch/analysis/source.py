"""Reads a function's source, and compiles changed source to take the function's place."""

import __future__

import ast
import copy
import dataclasses
import functools
import linecache
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from fusenorm._patch.analysis.flow import Flow
from fusenorm._patch.analysis.mismatch import Mismatch

_NAME = "_fusenorm_function"


@dataclasses.dataclass(frozen=True)
class Source:
    function: FunctionType  # without its decorators
    tree: ast.FunctionDef
    flow: Flow
    owner: str  # the enclosing class, which decides how private names are mangled

    def line(self, node: ast.expr | ast.stmt) -> str:
        """For the report."""
        file = self.function.__code__.co_filename.replace("\\", "/").rpartition("/")[2]
        text = ast.unparse(node).splitlines()[0]
        return f"{file}:{node.lineno}: `{text if len(text) < 70 else text[:67] + '...'}`"

    def require_plain(self, holder: int | None = 0) -> None:
        """Raises Mismatch unless its variables can be followed. `holder` is the module's place."""
        named = [*self.tree.args.posonlyargs, *self.tree.args.args][holder:]
        if not named:
            raise Mismatch("its forward names no `self`")
        for node in ast.walk(self.tree):
            name = node.id if isinstance(node, ast.Name) else ""
            rebinds = name == named[0].arg and isinstance(getattr(node, "ctx", None), ast.Store)
            escapes = isinstance(node, (ast.Yield, ast.YieldFrom, ast.Nonlocal, ast.Global))
            if (rebinds and holder is not None) or escapes or name in ("locals", "eval", "exec"):
                where = self.line(self.flow.statement(node))
                raise Mismatch(f"its variables cannot be followed, at {where}")

    def compiled(self, tree: ast.FunctionDef, bound: Mapping[str, object]) -> FunctionType:
        """`tree` with the function's globals and closure, and these further names."""
        code = self.function.__code__
        cells = dict(zip(code.co_freevars, self.function.__closure__ or (), strict=True))
        cells |= {name: CellType(value) for name, value in bound.items()}
        # Underscores keep the class from hiding its namesake, and mangling ignores them.
        scopes: Any = ast.parse(f"def scope({', '.join(cells)}):\n class ___{self.owner}: pass")
        inner = copy.copy(tree)
        inner.name, inner.decorator_list = _NAME, []
        scopes.body[0].body[0].body = [inner]
        built = _compile(ast.fix_missing_locations(scopes), code.co_filename, _flags(code))
        new = next(c for c in codes_in(built) if c.co_name == _NAME).replace(co_name=code.co_name)
        closure = tuple(cells[name] for name in new.co_freevars)
        return FunctionType(new, self.function.__globals__, None, None, closure)

    def expression(self, body: ast.expr, parameters: list[str], **bound: object) -> FunctionType:
        """A function that evaluates one of its expressions."""
        tree: Any = ast.parse(f"def f({', '.join(parameters)}): pass").body[0]
        tree.body = [ast.copy_location(ast.Return(body), body)]
        return self.compiled(tree, bound)


def read(function: FunctionType) -> Source:
    """Raises Mismatch unless the source compiles to the very code that was loaded."""
    text = "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))
    if not text:
        raise Mismatch("its forward has no source: define its class in a file")
    return Source(function, *_found(function.__code__, text))


@functools.lru_cache(maxsize=256)
def _found(code: CodeType, text: str) -> tuple[ast.FunctionDef, Flow, str]:
    """Cached by the code, which unlike a function cannot hold a model."""
    stale = Mismatch(f"the source of its forward is not the code that runs: {code.co_filename}")
    try:
        module, codes = _parsed(text, code.co_filename, _flags(code))
    except SyntaxError:
        raise stale from None
    for statement in module.body:
        for tree, owner in _functions(statement, ""):
            if min([tree.lineno, *(n.lineno for n in tree.decorator_list)]) != code.co_firstlineno:
                continue
            # A notebook compiles a cell one statement at a time, which changes some instructions.
            alone = ast.Module([statement], [])
            if code in codes or code in codes_in(_compile(alone, code.co_filename, _flags(code))):
                return tree, Flow(tree), owner
    raise stale


def rewrapped(outer: Any, old: FunctionType, new: FunctionType) -> FunctionType | None:
    """A copy of the decorators between `outer` and `old`, around `new`; None if they hide it."""
    if outer is old:
        return dressed(new, old)
    inner = getattr(outer, "__wrapped__", None)
    replacement = rewrapped(inner, old, new) if inner and type(outer) is FunctionType else None
    cells = outer.__closure__ or () if replacement else ()
    holders = [cell for cell in cells if contents(cell) is inner]
    if not holders:
        return None
    closure = tuple(CellType(replacement) if any(c is h for h in holders) else c for c in cells)
    return dressed(FunctionType(outer.__code__, outer.__globals__, None, None, closure), outer)


def dressed(function: FunctionType, like: FunctionType) -> FunctionType:
    function.__defaults__, function.__kwdefaults__ = like.__defaults__, like.__kwdefaults__
    function.__qualname__ = like.__qualname__
    return function


def contents(cell: CellType) -> object:
    return None if cell == CellType() else cell.cell_contents


@functools.lru_cache(maxsize=8)
def _parsed(text: str, file: str, flags: int) -> tuple[ast.Module, list[CodeType]]:
    module = ast.parse(text, file)
    return module, list(codes_in(_compile(module, file, flags)))


def _compile(module: ast.Module, file: str, flags: int) -> CodeType:
    code: CodeType = compile(module, file, "exec", flags, dont_inherit=True)
    return code


def _flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _functions(node: ast.AST, owner: str) -> Iterator[tuple[ast.FunctionDef, str]]:
    if isinstance(node, ast.FunctionDef):
        yield node, owner
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _functions(child, node.name if isinstance(node, ast.ClassDef) else owner)
