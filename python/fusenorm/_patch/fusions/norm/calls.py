"""Calls of a child that is a norm. The caller's code shows more than the norm itself can know.

If only projections read the result, it is written in their dtype and not kept for backward. If
nothing overwrites the input, that is kept without a copy.
"""

import ast
import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._linear import products
from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.fusions import linear
from fusenorm._patch.fusions.norm.leaf import Affine, NormPatch
from fusenorm._patch.runtime.deferred import Ahead
from fusenorm._patch.runtime.guards import bypassable
from fusenorm._patch.runtime.rewritten import Rewritten
from fusenorm._patch.runtime.state import offer, patch_of, ran_unfused
from fusenorm._torch import checkpoints, internals
from fusenorm._torch.internals import is_dynamo_compiling

# A projection's name, with None; or another child's, with the place or name of its parameter.
_Readers = tuple[tuple[str, int | str | None], ...]
Reader = tuple["Site", Module]  # a norm's call, in a module


class Carry:
    """A norm's result that an add has computed ahead, for one call of a `forward`."""

    def __init__(self) -> None:
        self.reader: Reader | None = None  # for which it was
        self.ahead: Ahead | None = None
        self.next: Reader | None = None  # what will read this layer's result
        self.layer: object = None  # the one that a stack is calling, and does not overwrite


class _Thread(threading.local):
    carry: Carry | None = None


thread = _Thread()


def carry_for(module: Module) -> Carry:
    """That of the stack which is calling this layer, or a new one."""
    carry = None if is_dynamo_compiling() else thread.carry
    if carry is None or carry.layer is not module or checkpoints.is_checkpointed():
        return Carry()
    return carry


class Site:
    def __init__(self, name: str, readers: _Readers, overwritten: bool, given: bool) -> None:
        """`given`: the input is a parameter, which the caller may overwrite."""
        self.name, self.readers, self.overwritten, self.given = name, readers, overwritten, given

    def normalise(self, module: Module, carry: Carry, x: Any) -> Any:
        reader, ahead = carry.reader, carry.ahead
        if reader is not None and ahead is not None and reader[0] is self:
            carry.reader = carry.ahead = None
            if reader[1] is module and (y := ahead.take(None, x)) is not None:
                return y
        affine = self.affine(module, x)
        if affine is None:
            return getattr(module, self.name)(x)
        if self.overwritten and torch.is_grad_enabled() and not affine.must_copy(x):
            norm = getattr(module, self.name)
            ran_unfused(norm, "its input is changed in place before the backward pass")
            return type(norm).forward(norm, x)
        if (
            (self.overwritten or self.given)
            and affine.must_copy(x)
            and self._may_be_overwritten(module, carry)
        ):
            x = x.clone()
        affine = self._for_readers(module, affine, x)
        return self._noted(affine.normalise(x), affine, x)

    def add_ahead(
        self, module: Module, carry: Carry, x: Any, other: Any, scale: Any = None, x2: Any = None
    ) -> Any:
        """`x * scale + x2 + other`, with its norm left in `carry`; or None, with nothing run."""
        if (
            not (isinstance(x, Tensor) and isinstance(other, Tensor))
            or x.is_nested
            or other.is_nested
        ):
            return None
        if x.dtype != other.dtype:
            if x.dtype == torch.float32 and scale is None and x2 is None:
                x, other = other, x
            if other.dtype != torch.float32 or x.dtype not in FLOAT_DTYPES:
                return None
        if x.shape != other.shape:
            if x2 is not None or not (x.dim() and other.dim()):
                return None
            x, other = torch.broadcast_tensors(x, other)  # such as position embeddings
        affine = self.affine(module, other)
        if affine is None or not affine.can_add(x, other):
            return None
        affine = self._for_readers(module, affine, x)
        y, total = affine.add_then_normalise(x, other, x2=x2, x_scale=scale)
        carry.reader, carry.ahead = (
            (self, module),
            Ahead(total, {None: self._noted(y, affine, total)}),
        )
        return total

    def affine(self, module: Module, x: Any, given: torch.dtype | None = None) -> Affine | None:
        """The norm's formula and parameters for x, if nobody would notice that it is not called."""
        norm = module._modules.get(self.name)
        patch = bypassable(norm)
        if norm is None or type(patch) is not NormPatch or patch.has_own_call:
            return None
        return patch.affine(norm, x, given)

    def _may_be_overwritten(self, module: Module, carry: Carry) -> bool:
        if self.overwritten or carry.layer is module:
            return self.overwritten
        # A checkpoint keeps its input, so nobody overwrites that.
        return not (checkpoints.is_checkpointed() or internals.is_in_backward())

    def _for_readers(self, module: Module, affine: Affine, x: Tensor) -> Affine:
        if affine.dtype != torch.float32 or not self.readers or not internals.is_autocast(x):
            return affine
        for name, parameter in self.readers:
            holder: Any = module
            names: tuple[str, ...] | None = (name,)
            if parameter is not None:
                holder = module._modules.get(name)
                patch = bypassable(holder)
                if type(patch) is not Rewritten or not patch.is_current(holder):
                    return affine
                names = (offer(patch, linear.Readers) or linear.Readers()).get(parameter)
            if names is None or not linear.follow_autocast(holder, names):
                return affine
        return affine._replace(dtype=torch.get_autocast_dtype(x.device.type))

    def _noted(self, y: Tensor, affine: Affine, x: Tensor) -> Tensor:
        # Only for readers of the same parent, with which FSDP gathers the norm's weight.
        # No version counter tells of a write through `.data`.
        if y.requires_grad and self.readers and not self.overwritten:
            products.note_recipe(y, affine.again, (x, affine.weight, affine.bias))
        return y


class Norms:
    """The sites of a draft's calls. Other fusions take some, and `rewrite` does the rest."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._carry: Any = None
        self.sites: dict[Any, Site] = {}
        self.carries: dict[ast.Call, ast.Name] = {}  # where it is not the function's own
        for call in draft.calls:
            if name := draft.applied(call, lambda c: isinstance(patch_of(c), NormPatch)):
                sources = list(draft.flow.sources(call.args[0]))
                given = any(isinstance(source, ast.arg) for source in sources)
                overwritten = draft.flow.is_overwritten(call.args[0])
                self.sites[call] = Site(name, self._readers(call), overwritten, given)

    def carry(self) -> Any:
        draft = self._draft
        if self._carry is None:
            shared = draft.is_forward
            self._carry = draft.variable(
                draft.call(carry_for, draft.me) if shared else draft.call(Carry)
            )
        return self._carry

    def patch(self, site: Site) -> NormPatch:
        patch = patch_of(self._draft.part(site.name))
        assert isinstance(patch, NormPatch)
        return patch

    def _readers(self, call: ast.Call) -> _Readers:
        """They must run in the norm's own modes, since the result is rounded for autocast."""
        draft, flow, found = self._draft, self._draft.flow, []
        for use in flow.consumers(call) if "linear" in draft.rules.fusions else ():
            if flow.reads_metadata(use, dtype=False):
                continue
            receiver: Any = None if use in flow.nested else draft.receiver(use)
            name = draft.child(receiver)
            if name is None or flow.context(use) is not flow.context(call):
                return ()
            parameter = None if draft.projection(receiver) else _parameter(receiver, use)
            offered = offer(patch_of(draft.part(name)), linear.Readers) or linear.Readers()
            if parameter is not None and parameter not in offered:
                return ()
            found.append((name, parameter))
        return tuple(found)


def rewrite(draft: Draft) -> None:
    norms = draft.shared(Norms)
    for call, site in norms.sites.items():
        carry = norms.carries.get(call) or norms.carry()
        draft.replace(call, draft.call(site.normalise, draft.me, carry, call.args[0]))
        draft.needed |= bool(site.readers) or not norms.patch(site).keeps_input


def _parameter(call: ast.Call, argument: ast.expr) -> int | str:
    if any(isinstance(other, ast.Starred) for other in call.args):
        return ""
    if argument in call.args:
        return call.args.index(argument)
    return next(keyword.arg or "" for keyword in call.keywords if keyword.value is argument)
