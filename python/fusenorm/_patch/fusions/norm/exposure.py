"""Whether code could get hold of a residual sum, and ask for its gradient.

A norm that is fused with the add before it sends its gradient past the sum. So `retain_grad`, a
hook or `autograd.grad` on the sum itself would see a part of its gradient only.
"""

import ast
import contextlib
import inspect
import re

from torch.nn import Dropout, Module

from fusenorm._patch.analysis import source
from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.analysis.modules import is_dense
from fusenorm._patch.runtime.state import Leaf, patch_of

_SHOWS_GRADIENT = ("retain_grad", "register_hook", "backward")
_MAY_RETURN_ITSELF = ("to", "contiguous", "float", "half", "bfloat16", "type", "type_as")
_COMPUTES = re.compile(r"len|isinstance|(F|nn\.functional|torch)\.(?!autograd|utils)[\w.]+")
_READS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.AugAssign, ast.Delete)


def is_exposed(draft: Draft, value: ast.AST, may_return: bool = False) -> bool:
    """`may_return` excuses the function's own result, which its caller then has to look after."""
    return any(_exposes(draft, use, may_return) for use in draft.flow.consumers(value))


def _exposes(draft: Draft, use: ast.expr, may_return: bool) -> bool:
    parent, (name, call) = draft.flow.parents[use], draft.flow.method(use)
    if name in _MAY_RETURN_ITSELF and call is not None:
        return is_exposed(draft, call, may_return)
    if name:
        return name in _SHOWS_GRADIENT
    if isinstance(parent, (ast.List, ast.Tuple)) and draft.receiver(parent):  # as in `torch.cat`
        return not _COMPUTES.fullmatch(ast.unparse(draft.receiver(parent).func))
    if isinstance(parent, ast.Return) or getattr(parent, "elts", [])[:1] == [use]:
        return not may_return
    if (receiver := draft.receiver(use)) is None:
        return not isinstance(parent, _READS)
    called = receiver.func
    if _COMPUTES.fullmatch(ast.unparse(called)) or getattr(called, "attr", "") in ("to", "type_as"):
        return False
    if child := draft.child(receiver):
        return _child_exposes(draft, draft.part(child), receiver, use)
    # A child that this module does not have is called only by those that do.
    return (
        not draft.is_own(called)
        or inspect.getattr_static(draft.module, called.attr, None) is not None
    )


def _child_exposes(draft: Draft, child: Module, call: ast.Call, use: ast.expr) -> bool:
    if is_dense(child) or isinstance(patch_of(child), Leaf) or type(child) is Dropout:
        return False
    function = type(child).forward
    starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    with contextlib.suppress(Mismatch):
        if inspect.isfunction(function) and not (starred or hasattr(function, "__wrapped__")):
            text = source.read(function)
            text.require_plain()
            inner = Draft(child, text, draft.rules)
            given = dict(zip([p.arg for p in inner.parameters[1:]], call.args, strict=False))
            given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
            found = [p for p in inner.parameters if given.get(p.arg) is use]
            return not found or is_exposed(inner, found[0])
    return True
