"""An activation of a projection's result, alone or times another: the middle of an MLP.

The expression becomes a function of the projections' results, which is both what is probed and what
runs when the kernel cannot.
"""

import ast
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._ops.activation import functions as kernels
from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.analysis.modules import is_dense, output_width
from fusenorm._patch.fusions import Fusion, linear
from fusenorm._patch.fusions.activation.region import CASTS, METHODS, Region, is_activation, is_cast
from fusenorm._patch.fusions.activation.sites import Activation, Form
from fusenorm._patch.probing import samples
from fusenorm._patch.probing.twins import twin
from fusenorm._patch.probing.watch import CLAMPS, Probe
from fusenorm._patch.runtime import deferred, joins

OPERATORS = f"silu gelu relu tanh sigmoid erf {CLAMPS}"
_NAMES = ("silu", "gelu", "gelu_tanh", "relu", "relu_squared")


def _origins(draft: Draft, node: ast.AST, seen: set[ast.AST]) -> Iterator[str | None]:
    """The dense layers whose results, or slices of them, this may be. None for anything else."""
    flow = draft.flow
    for source in flow.sources(node, seen):
        unpacked = flow.value(flow.parents[source]) if isinstance(source, ast.Name) else None
        if isinstance(unpacked, ast.IfExp) and (truth := draft.truth(unpacked.test)) is not None:
            unpacked = unpacked.body if truth else unpacked.orelse
        method: Any = getattr(unpacked or source, "func", None)
        if isinstance(unpacked, ast.Tuple):
            yield from _origins(draft, unpacked.elts[flow.parents[source].elts.index(source)], seen)
        elif isinstance(source, ast.Subscript):
            yield from _origins(draft, source.value, seen)
        elif isinstance(source, ast.BinOp):
            yield from _origins(draft, source.left, seen)
        elif getattr(method, "attr", "") in METHODS | CASTS:
            yield from _origins(draft, method.value, seen)
        else:
            yield draft.applied(source, is_dense)


def _rewrite(draft: Draft) -> None:
    taken: set[ast.AST] = set()
    products_first = sorted(draft.live, key=lambda node: not isinstance(node, ast.BinOp))
    for root in products_first:
        multiplies = isinstance(root, ast.BinOp) and isinstance(root.op, ast.Mult)
        if root in taken or not (multiplies or is_activation(draft, root)):
            continue
        regions = [Region(draft, root, deep) for deep in (True, False)]
        if is_cast(cast := draft.flow.method(root)[1]):  # of a product in float32
            regions.insert(0, Region(draft, cast, deep=True))
        regions = [region for region in regions if _is_candidate(draft, region)]
        reasons: list[str] = []
        for region in regions:
            try:
                _rewrite_region(draft, region)
                break
            except Mismatch as reason:
                reasons.append(str(reason))
        else:
            if regions and (multiplies or len(regions[0].parts) > 1 or _fed(draft, root)):
                draft.leave(root, reasons[0])
        taken.update(*(region.members for region in regions))


def _is_candidate(draft: Draft, region: Region) -> bool:
    if region.members & draft.replaced.keys() or not region.is_closed():
        return False
    if any(map(draft.flow.is_overwritten, region.parts.values())):
        return False
    origins = [name for part in region.parts.values() for name in _origins(draft, part, set())]
    activates = any(is_activation(draft, node) for node in region.members)
    return activates and len(region.parts) in (1, 2) and bool(origins) and all(origins)


def _fed(draft: Draft, value: ast.AST) -> bool:
    """Whether a dense layer reads it, perhaps after dropout, or may in the caller, as in BERT."""
    for use in draft.flow.consumers(value):
        if isinstance(draft.flow.parents[use], ast.Return):
            return True
        call = draft.receiver(use)
        if call is not None and "dropout" in ast.unparse(call.func).lower() and _fed(draft, call):
            return True
        if draft.applied(call, is_dense):
            return True
    return False


def _feeds_a_product(draft: Draft, value: ast.AST) -> bool:
    """Whether one projection reads it, and nothing else does."""
    use, *more = list(draft.flow.consumers(value)) or [value]
    call = draft.receiver(use)
    alone = (
        not more and call in draft.calls and draft.flow.context(use) is draft.flow.context(value)
    )
    return alone and linear.is_fused(draft, call)


def _rewrite_region(draft: Draft, region: Region) -> None:
    root, parts = region.root, region.arguments()
    origins = [str(next(_origins(draft, part, set()))) for part in parts]
    site = _probed(draft, region, output_width(draft.part(origins[0])))
    form = site.form
    joined = [use for use in draft.flow.consumers(root) if joins.call_around(draft, use)]
    if joined and form == Form(kernels.GELU_TANH, False) and deferred.can_wait(draft, root, parts):
        region.replace(functools.partial(draft.call, site.activate_later, draft.me))
        deferred.let_wait(draft, root, joined)
        for use in joined:
            joins.rewrite(draft, joins.call_around(draft, use))
        draft.fused.append(f"gelu_tanh of {origins[0]}, into its concatenation")
        return
    if not form.gated and (form.kind == kernels.RELU or not _fed(draft, root)):
        return  # ATen's own kernel is as quick, and keeps no more
    site = dataclasses.replace(site, feeds_a_product=_feeds_a_product(draft, root))
    region.replace(functools.partial(draft.call, site.activate, draft.me))

    origins = origins[::-1] if form.up_first else origins
    text = f"{_NAMES[form.kind]}{'_and_mul' * form.gated} of {' and '.join(dict.fromkeys(origins))}"
    text += f", limit={form.limit:g}" if form.limit else ""
    text += f", alpha={form.alpha:g}" if form.alpha != 1 else ""
    draft.fused.append(text + samples.dtype_note(set(site.dtypes)))


def beyond(bounds: set[float]) -> float:
    """How large a probe's inputs must get, for each of those clamps to show."""
    return max([1e4, *(4 * abs(bound) for bound in bounds if abs(bound) < 1e15)])


def limit_of(bounds: set[float]) -> float | None:
    """Our kernels clamp at one limit and its negative. A bound of 0 may be a ReLU."""
    return max((abs(bound) for bound in bounds if 0 < abs(bound) < 1e15), default=None)


def _probed(draft: Draft, region: Region, width: int | None) -> Activation:
    """`width` is that of the first projection's result."""
    function, probe = region.function(), Probe(OPERATORS)
    try:
        return _matched(
            draft.module, region, function, probe, width if region.is_sliced() else None
        )
    except Mismatch as reason:
        raise Mismatch(f"the activation is not fused, since {reason}") from None
    finally:
        probe.note_facts(draft, draft.module)


def _matched(
    module: Module, region: Region, function: FunctionType, probe: Probe, width: int | None
) -> Activation:
    count = len(region.parts)
    twins = functools.cache(functools.partial(twin, module))

    def inputs(dtype: torch.dtype, rank: int) -> list[Tensor]:
        parts = [samples.rows(n, (width or 48,), dtype, beyond(probe.bounds)) for n in "xy"[:count]]
        return [samples.with_leading(part, rank - 1) for part in parts]

    def agreeing(forms: list[Form], dtype: torch.dtype, rank: int, training: bool) -> Form | None:
        parts, probe.bounds = inputs(dtype, rank), set()
        expected = probe.run(function, twins(dtype, training), *[part.clone() for part in parts])
        forms = [f for f in forms if probe.bounds <= {0, f.limit, -(f.limit or 0)}]
        return next((f for f in forms if samples.agree(f.of(*parts), expected)), None)

    def covers(dtype: torch.dtype, rank: int) -> bool:
        with contextlib.suppress(Mismatch):
            return all(
                agreeing([form], dtype, rank, mode) for mode in (False, True)[: 1 + (rank == 3)]
            )
        return False

    agreeing([], torch.float32, 3, False)  # to learn its clamps
    kinds, limit = range(len(_NAMES)), limit_of(probe.bounds)
    forms = [Form(kind, False) for kind in kinds if count == 1]
    factors = [n for n in probe.numbers if type(n) is float and n > 0 and count == 1]
    forms += [Form(kernels.SILU, False, alpha=factor) for factor in factors]
    if count == 2 or (width or 0) % 2 == 0:
        forms += [Form(k, True, up, limit) for k, up in itertools.product(kinds, (False, True))]
    found = agreeing(forms, torch.float32, 3, False)
    if found is None or not agreeing([found], torch.float32, 3, True):
        raise Mismatch("it is none of SiLU, GELU and ReLU, gated or not")
    form, bounds = found, set(probe.bounds)
    for training in (False, True):
        given = twins(torch.float32, training), *inputs(torch.float32, 3)
        if not probe.has_gradients_of(lambda _, *parts: form.of(*parts), function, *given):
            raise Mismatch(probe.reason)
    if probe.bounds != bounds:
        raise Mismatch("it clamps its gradient")
    dtypes = [dtype for dtype in FLOAT_DTYPES if covers(dtype, 3)]
    ranks = [rank for rank in range(1, 7) if covers(torch.float32, rank)]
    if probe.wrote and any(isinstance(part, ast.Name) for part in region.parts.values()):
        raise Mismatch("it works in place, on a variable that may be read again")
    if probe.purity.asks_about_autocast or (probe.pins_width and width is None):
        raise Mismatch("it branches on autocast or on the width")
    return Activation(function, probe.facts(module), form, tuple(dtypes), tuple(ranks), width)


FUSION = Fusion("activation", rewrite=_rewrite)
