"""Calls of a child that is a norm. The caller's code shows more than the norm itself can know.

If only projections read the result, it is written in their dtype and not kept for backward. If
nothing overwrites the input, that is kept without a copy.
"""

import ast
import threading
from typing import Any

import torch
from torch import Tensor

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._linear import products
from fusenorm._patch import forward
from fusenorm._patch.draft import Draft
from fusenorm._patch.forward import bypassable
from fusenorm._patch.keeping import KEEPS
from fusenorm._patch.rules import projections
from fusenorm._patch.rules.norm import Affine, NormPatch
from fusenorm._torch import checkpoints, internals
from fusenorm._torch.internals import is_dynamo_compiling

# A projection's name, with None; or another child's, with the place or name of its parameter.
_Readers = tuple[tuple[str, int | str | None], ...]


class Carry:
    """A norm's result that an add has computed ahead, for one call of a `forward`."""

    def __init__(self) -> None:
        self.site: Any = None
        self.ahead: Any = None  # the site's module, the sum, the result and the modes
        self.next: Any = None  # the site and module that will read this layer's result
        self.layer: Any = None  # the one that a stack is calling, and does not overwrite


class _Thread(threading.local):
    carry: Carry | None = None


thread = _Thread()


def carry_for(module: Any) -> Carry:
    """That of the stack which is calling this layer, or a new one."""
    carry = None if is_dynamo_compiling() else thread.carry
    if carry is None or carry.layer is not module or checkpoints.is_checkpointed():
        return Carry()
    return carry


def _modes(x: Tensor) -> tuple[bool, bool]:
    return torch.is_grad_enabled(), internals.is_autocast(x)


class Site:
    def __init__(self, name: str, readers: _Readers, overwritten: bool, given: bool) -> None:
        """`given`: the input is a parameter, which the caller may overwrite."""
        self.name, self.readers, self.overwritten, self.given = name, readers, overwritten, given

    def normalise(self, module: Any, carry: Carry, x: Any) -> Any:
        if carry.site is self:
            owner, total, y, modes = carry.ahead
            carry.site = carry.ahead = None
            if owner is module and total is x and modes == _modes(x):
                return y
        affine = self.affine(module, x)
        if affine is None:
            return getattr(module, self.name)(x)
        if (
            (self.overwritten or self.given)
            and affine.must_copy(x)
            and self._is_exposed(module, carry)
        ):
            x = x.clone()
        affine = self._for_readers(module, affine, x)
        return self._noted(module, affine.normalise(x), affine, x)

    def add_ahead(
        self, module: Any, carry: Carry, x: Any, other: Any, scale: Any = None, x2: Any = None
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
        modes = _modes(x)
        affine = self._for_readers(module, affine, x) if modes[1] else affine
        y, total = affine.add_then_normalise(x, other, x2=x2, x_scale=scale)
        y = self._noted(module, y, affine, total) if modes[0] else y
        carry.site, carry.ahead = self, (module, total, y, modes)
        return total

    def affine(self, module: Any, x: Any, given: torch.dtype | None = None) -> Affine | None:
        """The norm's formula and parameters for x, if nobody would notice that it is not called."""
        norm = module._modules.get(self.name)
        patch = bypassable(norm)
        return patch.affine(norm, x, given) if type(patch) is NormPatch else None

    def _is_exposed(self, module: Any, carry: Carry) -> bool:
        if self.overwritten or carry.layer is module:
            return self.overwritten
        # A checkpoint keeps its input, so nobody overwrites that.
        return not (checkpoints.is_checkpointed() or internals.is_in_backward())

    def _for_readers(self, module: Any, affine: Affine, x: Tensor) -> Affine:
        if affine.dtype != torch.float32 or not self.readers or not internals.is_autocast(x):
            return affine
        for name, parameter in self.readers:
            holder = module
            names: Any = (name,)
            if parameter is not None:
                holder = module._modules.get(name)
                patch = bypassable(holder)
                names = getattr(patch, "readers", {}).get(parameter)
                if names is None or not patch.is_current(holder):
                    return affine
            if projections.products_of(holder, names) is None:
                return affine
        return affine._replace(dtype=torch.get_autocast_dtype(x.device.type))

    def _noted(self, module: Any, y: Tensor, affine: Affine, x: Tensor) -> Tensor:
        # Only for readers of the same parent, with which FSDP gathers the norm's weight.
        if y.requires_grad and self.readers and KEEPS not in module.__dict__:
            products.note_recipe(y, affine.again, (x, affine.weight, affine.bias))
        return y


class Norms:
    """The sites of a draft's calls. Other rules take some, and `rewrite` does the rest."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._carry: Any = None
        self.sites: dict[Any, Site] = {}
        self.carries: dict[ast.Call, ast.Name] = {}  # where it is not the function's own
        for call in draft.calls:
            if name := draft.applied(call, lambda c: isinstance(forward.installed(c), NormPatch)):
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

    def rewrite(self) -> None:
        draft = self._draft
        for call, site in self.sites.items():
            carry = self.carries.get(call) or self.carry()
            draft.replace(call, draft.call(site.normalise, draft.me, carry, call.args[0]))
            draft.needed |= bool(site.readers) or not draft.patch_of(site.name).keeps_input

    def _readers(self, call: ast.Call) -> _Readers:
        draft, found = self._draft, []
        for use in draft.flow.consumers(call):
            if draft.flow.reads_metadata(use, dtype=False):
                continue
            receiver: Any = None if use in draft.flow.nested else draft.receiver(use)
            if (name := draft.child(receiver)) is None:
                return ()
            parameter = None if draft.projection(receiver) else _parameter(receiver, use)
            if parameter is not None and parameter not in getattr(
                draft.patch_of(name), "readers", ()
            ):
                return ()
            found.append((name, parameter))
        return tuple(found)


def _parameter(call: ast.Call, argument: ast.expr) -> int | str:
    if any(isinstance(other, ast.Starred) for other in call.args):
        return ""
    if argument in call.args:
        return call.args.index(argument)
    return next(keyword.arg or "" for keyword in call.keywords if keyword.value is argument)
