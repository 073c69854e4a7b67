"""The site of a RoPE call, and the pending results that pass through it."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._patch.fusions.norm.calls import Carry, Site
from fusenorm._patch.fusions.norm.leaf import Affine
from fusenorm._patch.fusions.rope.forms import Form
from fusenorm._patch.probing.facts import Facts
from fusenorm._patch.runtime import guards, joins
from fusenorm._patch.runtime.deferred import Pending, settle
from fusenorm._patch.runtime.guards import is_plain_inference
from fusenorm._patch.runtime.state import ran_fused, ran_unfused
from fusenorm._torch import internals

_UNCOVERED = "its RoPE has shapes or dtypes that we do not take"


class Heads(Pending):
    """A norm's input, on its way to RoPE."""

    def __init__(self, affine: Affine, x: Tensor, transposed: bool = False) -> None:
        self.affine, self.like, self.transposed, self.dtype = affine, x, transposed, affine.dtype

    @property
    def shape(self) -> Any:
        return (self.like.transpose(1, 2) if self.transposed else self.like).shape

    def transpose(self, *_: int) -> Any:
        if self.result is not None:
            return self.result.transpose(1, 2)
        return Heads(self.affine, self.like, not self.transposed)

    def compute(self) -> Tensor:
        y = self.affine.normalise(self.like)
        return y.transpose(1, 2) if self.transposed else y


class Joined(Pending):
    """Heads of several runs of tokens, each with its own norm, on their way to RoPE."""

    def __init__(self, parts: Any, dim: int) -> None:
        self.parts, self.dim = parts, dim

    def compute(self) -> Tensor:
        return torch.cat([settle(part) for part in self.parts], self.dim)


class Rotated(Pending):
    """RoPE's result, on its way to a concatenation."""

    def __init__(self, site: "Rotation", module: Module, x: Any, tables: Any) -> None:
        self.like, self.dtype = x.like if type(x) is Heads else x, x.dtype
        self._site, self._module, self._values = site, module, (x, *tables)

    def compute(self) -> Any:
        return self._site.apply(self._module, None, self._values)

    def write(self, out: Tensor) -> None:
        if (result := self._site.apply(self._module, None, self._values, out)) is not out:
            out.copy_(result)


def defer(site: Site, module: Module, x: Any) -> Any:
    affine = site.affine(module, x)
    if affine is None or affine.patch.centred or not affine.can_add(x, x) or x.dim() != 4:
        return site.normalise(module, Carry(), x)
    return Heads(affine, x)


@dataclasses.dataclass
class Rotation:
    as_written: Any  # with the tables apart
    facts: Facts
    count: int  # of the tensors of heads, which the tables follow
    forms: dict[tuple[int, int], Form]
    dense: bool
    switches_autocast: bool  # whether the function does, so that attention may not round q and k
    packed: Any = None  # the call as it is written, if that has both tables in one argument

    def rotate(self, module: Module, cache: Any, *values: Any) -> Any:
        if self.packed is None and type(values[0]) is not Joined:
            return self.apply(module, cache, values)
        return settle(self.rotate_later(module, cache, *values))

    def rotate_later(self, module: Module, cache: Any, *values: Any) -> Any:
        if self.packed is not None:
            if type(values[-1]) not in (tuple, list) or len(values[-1]) != 2:
                ran_unfused(module, _UNCOVERED, warns=True)
                return self.packed(*[settle(value) for value in values])
            values = (*values[:-1], *values[-1])
        x, *tables = values
        if self.count != 1 or cache is not None:
            return self.apply(module, cache, values)
        if type(x) is not Joined:
            return self._later(module, x, tables)
        if x.result is not None or not self._can_split(x.parts, tables):
            return self._later(module, settle(x), tables)
        sizes, axis = [part.shape[1] for part in x.parts], int(tables[0].dim() > 2)
        pieces = zip(x.parts, *[table.split(sizes, axis) for table in tables], strict=True)
        return joins.concatenate([self._later(module, part, own) for part, *own in pieces], 1)

    def apply(self, module: Module, cache: Any, values: Any, out: Any = None) -> Any:
        results, count = None, self.count
        if guards.holds(self.facts, module):
            stored = cache is not None
            results = self._fused(values[0], values[count - 1], values[count:], stored, out)
            if results is None:
                ran_unfused(module, _UNCOVERED, getattr(values[-1], "dtype", None) != torch.float64)
        if results is None:
            return self.as_written(*[settle(value) for value in values])
        ran_fused(module)
        results = (
            tuple([x.contiguous() for x in results]) if self.dense and out is None else results
        )
        return results[0] if count == 1 else results

    def _form(self, x: Any, tables: Any) -> Any:
        """For heads that come after their tokens, or else None."""
        if not (isinstance(x, (Tensor, Heads)) and _are_alike(tables[0], tables[-1])):
            return None
        form = self.forms.get((4, tables[0].dim())) if len(x.shape) == 4 else None
        return None if form is None or form.heads_first or getattr(x, "transposed", False) else form

    def _can_split(self, parts: Any, tables: Any) -> bool:
        if not (joins.are_alike(parts, 1) and all([self._form(part, tables) for part in parts])):  # noqa: C419
            return False
        tokens = tables[0].shape[int(tables[0].dim() > 2)]
        return bool(tokens == sum([part.shape[1] for part in parts]))

    def _later(self, module: Module, x: Any, tables: Any) -> Any:
        form = self._form(x, tables) if is_plain_inference() else None
        real = x.like if type(x) is Heads else x
        if form and x.dtype == real.dtype == form.dtypes.get((x.dtype, tables[0].dtype)):
            return Rotated(self, module, x, tables)
        return self.apply(module, None, (x, *tables))

    def _fused(self, q: Any, k: Any, tables: Any, stored: bool, out: Any) -> Any:
        """With one tensor of heads, k is q."""
        x, table = q.like if type(q) is Heads else settle(q), tables[0]
        if not (isinstance(x, Tensor) and _are_alike(table, tables[-1])):
            return None
        form = self.forms.get((x.dim(), table.dim()))
        if form is None:
            return None
        dtype, first = x.dtype, form.heads_first
        narrow = internals.is_autocast(x) and dtype == torch.get_autocast_dtype(x.device.type)
        narrow = narrow and not self.switches_autocast
        if not form.regroups and _can_join(q, k) and (narrow or q.affine.dtype == dtype):
            norms, given = (q.affine, k.affine), q.affine.dtype
            q = x if q.transposed == first else x.transpose(1, 2)
            k = k.like if k.transposed == first else k.like.transpose(1, 2)
        else:
            norms, q, k = None, settle(q), settle(k)
            if not isinstance(k, Tensor) or k.dim() != q.dim():
                return None
            given, narrow = q.dtype, narrow and q.dtype == dtype
            q, k = (q.transpose(1, 2), k.transpose(1, 2)) if first else (q, k)

        wanted = form.dtypes.get((given, table.dtype))
        if wanted is None:
            return None
        cos, sin = form.cos_and_sin([t[: q.shape[-3]] for t in tables] if form.cuts else tables)
        if not _fit(q, k, cos, form.partial):
            return None
        widens = wanted != q.dtype
        if widens and not narrow:
            if norms is not None:
                return None
            q, k = q.to(wanted), k.to(wanted)
        results = form.apply(q, k if self.count == 2 else None, cos, sin, norms, out)
        # Attention would round them next. But a cache gets its keys in the stock model's dtype.
        return (*results[:-1], results[-1].to(wanted)) if widens and stored else results


def _are_alike(cos: Any, sin: Any) -> bool:
    if not (isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        return False
    return cos.dtype == sin.dtype and cos.shape == sin.shape


def _can_join(q: Any, k: Any) -> bool:
    if not (type(q) is Heads and type(k) is Heads and q.result is None and k.result is None):
        return False
    return q.affine.formula == k.affine.formula and q.affine.dtype == k.affine.dtype


def _fit(q: Tensor, k: Tensor, cos: Tensor, partial: bool) -> bool:
    """The heads have one or two dimensions of tokens, and the table no more."""
    ours, others, angles = q.shape, k.shape, cos.shape
    if (
        q.dtype != k.dtype
        or ours[0] != others[0]
        or ours[-3] != others[-3]
        or ours[-1] != others[-1]
    ):
        return False
    if angles[-1] % 2 or not (angles[-1] == ours[-1] or (partial and angles[-1] < ours[-1])):
        return False
    batch = len(angles) == 2 or angles[0] == 1 or angles[0] == ours[0]
    return batch and (angles[-2] == ours[-3] or angles[-2] == 1)
