"""The loop over the layers: it gathers the real tokens, and scatters them for other readers."""

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._graphs import pools, sizes
from fusenorm._patch.analysis import loops
from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions.mixer.sites import Cuts
from fusenorm._patch.fusions.norm.leaf import NormPatch
from fusenorm._patch.fusions.padding import attention, layout, mixers, promises, proof
from fusenorm._patch.fusions.padding.arguments import Arguments, is_cache
from fusenorm._patch.fusions.padding.attention import Attends, Borders
from fusenorm._patch.fusions.padding.masks import Mask, described
from fusenorm._patch.runtime import guards, unseen
from fusenorm._patch.runtime.state import offer, patch_of, ran_padded, record_of
from fusenorm._torch import internals

_OTHER_MASK = "a layer's mask is more than borders and a window, or a window spans a hole in a row"
_WIDE = "attention without padding needs a CPU, or 16 bits on an NVIDIA GPU"
_LOST = (
    "fusenorm dropped the padding of a {}, but one of its layers did not attend through the mask"
    ' that the first one got. Call fusenorm.patch(model, skip=["padding"]).'
)


class Gathers:
    """Offered by a module whose loop has the site."""


class Rows:
    """One call of the `forward`. The first layer's call decides how all of them run."""

    def __init__(
        self, module: Module, path: str, norms: tuple[str, ...], obstacle: str, attends: bool
    ) -> None:
        self._module, self._path, self._norms, self._obstacle = module, path, norms, obstacle
        self._attends, self._is_first, self._has_padding = attends, True, True
        self._layout: layout.Layout | None = None
        self._proved: object = None  # the kinds of the first layer's arguments
        self._cuts: Cuts | None = None  # for the mixers
        self._gathered: dict[int, tuple[object, object]] = {}
        self._scattered: tuple[object, object] = None, None

    def call(self, /, *call: Any, **kwargs: Any) -> Any:
        """`call` is the layer with its arguments, after any sites that it goes through."""
        if internals.is_dynamo_compiling():
            return call[0](*call[1:], **kwargs)
        mask, is_first, self._is_first = None, self._is_first, False
        for value in (*call, *kwargs.values()):
            if type(value) is Mask or (type(value) is Tensor and value.__dict__):
                mask = mask or described(value)
        if mask is None and self._layout is None:
            return call[0](*call[1:], **kwargs)
        place = loops.place_of_layer(call)
        given = Arguments(call[place], call[place + 1 :], kwargs)
        if is_first and mask is not None:
            try:
                self._mask = mask
                self._layout = self._decide(mask, given)
            except Mismatch as reason:
                if self._has_padding:
                    ran_padded(self._module, str(reason))
        run = functools.partial(call[0], *call[1 : place + 1])
        if self._layout is None:
            return given.padded().call(run)
        return self._run(self._layout, given, run)

    def padded(self, value: Any) -> Any:
        """For any other use of a layer's result. They all get one tensor, which they may change."""
        if self._layout is None or not self._layout.is_gathered(value):
            return value
        if self._scattered[0] is not value:
            self._scattered = value, self._layout.scatter(value)
        return self._scattered[1]

    def _decide(self, mask: Mask, given: Arguments) -> layout.Layout | None:
        x, promise, module = given.first(), mask.promise, self._module
        if promise is not None:
            promise.is_met = True
        record = record_of(module)
        replays = record is not None and record.settings.graphs and x.device.type in pools.KINDS
        most = sizes.most_tokens(x.shape[-1]) if replays else 0
        narrow = x.dtype in (torch.float16, torch.bfloat16) or internals.is_autocast(x)
        is_served = x.is_cpu or (x.is_cuda and narrow)
        if mask.padding is not None and not is_served:  # before the mask is read from the device
            raise Mismatch(_WIDE)
        if mask.padding is not None:
            reads = promise.reads() if promise else None
            found = layout.of_padded(mask.padding, reads, x.device, most)
            self._has_padding = found is None or found.real < mask.shape.numel()
        else:
            assert mask.positions is not None
            found = layout.of_packed(mask.positions, mask.shape, x.device, most)
        if found is None:
            return None
        if self._obstacle or x.shape[:2] != mask.shape or x.dim() != 3:
            raise Mismatch(self._obstacle or "its hidden states are not [batch, length, width]")
        if self._attends and not attention.is_stock(chosen := mask.config._attn_implementation):
            raise Mismatch(f"its attention is {chosen!r}, and only 'sdpa' is replaced")
        if not is_served:
            raise Mismatch(_WIDE)
        layers = module.get_submodule(self._path)
        for norm in map(module.get_submodule, self._norms):
            if not _is_norm(norm) or guards.has_foreign_hooks(norm):
                raise Mismatch("its last norm has a hook, or is no longer one that we know")
        if promise is not None:
            promises.check(promise, layers)
        mixing = self._prove(layers, given)
        if mask.reach is None and not mask.is_for_mixers:
            raise Mismatch(_OTHER_MASK)
        if mixing.sites:
            is_unseen = (
                promise and promise.cache is None and unseen.thread.loss_only is promise.model
            )
            shows_states = not is_unseen and any(is_cache(value) for _, value in given.items())
            mixers.check(mixing, found, x.is_cuda, shows_states)
            if found.places is not None:
                self._cuts = Cuts(found.rows() if mask.padding is None else found.sequences.starts)
        if record is not None:
            record.tally.unpadded += self._has_padding
        self._proved = given.kinds()
        return found

    def _prove(self, layers: Module, given: Arguments) -> mixers.Mixing:
        record = record_of(self._module)
        known = proof.Known() if record is None else record.kept(proof.Known)
        return proof.require(layers, self._mask.config, given, known)

    def _borders(self, found: layout.Layout, mask: Mask) -> Borders | Cuts | None:
        if mask.is_for_mixers:
            return self._cuts
        reach = mask.reach and mask.reach.within(mask.shape[1])
        if reach is None or (found.has_holes and (reach.before is not None or reach.after)):
            raise Mismatch(_OTHER_MASK)
        return Borders(found.sequences, reach)

    def _run(self, found: layout.Layout, given: Arguments, run: Callable[..., Any]) -> Any:
        x = given.first()
        try:  # a layer that is called unlike the first may need the padding
            if given.kinds() != self._proved:
                self._prove(given.layer, given.with_first(x[:1, :1].expand(*found.shape, -1)))
            gathered = given.gathered(
                found, functools.partial(self._borders, found), self._gathered
            )
        except Mismatch as reason:
            if not given.masks() and self._mask.padding is not None and self._has_padding:
                raise RuntimeError(_LOST.format(type(self._module).__name__)) from None
            ran_padded(self._module, str(reason))
            y = given.padded().with_first(self.padded(x)).call(run)
            return (found.gather(y[0]), *y[1:]) if type(y) is tuple else found.gather(y)
        records = guards.records()
        counts = [len(values) for values in records]
        x = x if found.is_gathered(x) else found.gather(x)
        y = gathered.with_first(x).call(run)
        for values, count in zip(records, counts, strict=True):
            values[count:] = [_as_recorded(found, value) for value in values[count:]]
        return y


def _as_recorded(found: layout.Layout, value: object) -> object:
    """A router's logits have one row for each token."""
    if not isinstance(value, Tensor):
        return value
    if found.is_gathered(value):
        return found.scatter(value)
    return found.scatter(value[None]).flatten(0, 1) if found.is_gathered(value[None]) else value


def _is_norm(module: Module) -> bool:
    patch = patch_of(module)
    return isinstance(patch, NormPatch) and patch.rank == 1


def rewrite(draft: Draft) -> list[ast.Call]:
    """Returns the layers' calls."""
    for loop in loops.loops(draft):
        parts = list(draft.part(loop.path).modules())
        attends = any(offer(patch_of(part), Attends) for part in parts)
        starred = any(isinstance(a, ast.Starred) for c in loop.calls for a in c.args)
        if (attends or any(map(mixers.is_mixer, parts))) and not starred:
            _rewrite_loop(draft, loop, attends)
            return loop.calls
    return []


def _rewrite_loop(draft: Draft, loop: loops.Loop, attends: bool) -> None:
    flow, obstacle, norms, readers = draft.flow, "", [], []
    others, indexed = loops.other_uses(draft, loop.calls)
    inside = set(ast.walk(loop.node))
    for use in others:
        receiver, parent = draft.receiver(use), flow.parents[use]
        recorded = isinstance(parent, ast.Tuple) or ".append(" in ast.unparse(parent)
        loaded = isinstance(getattr(use, "ctx", ast.Load()), ast.Load)
        # A comprehension counts as reading any value, but one before the loop has run by then.
        is_lazy = any(
            isinstance(n, (ast.Lambda, ast.GeneratorExp, ast.FunctionDef))
            for n in ast.walk(flow.statement(use))
        )
        is_over = use in flow.nested and use.lineno < loop.node.lineno and not is_lazy
        if is_over or flow.method(use)[0] in ("dtype", "device"):
            continue
        if not loaded or use in flow.nested or (use in inside and not recorded):
            where = draft.source.line(flow.statement(use))
            obstacle = f"its loop works on the layers' results, at {where}"
        elif name := draft.applied(receiver, _is_norm):
            norms.append(name)
            readers.append(receiver)
        else:
            readers.append(use)
    if not draft.rules.skipped_children.isdisjoint(loop.path.split(".")[:1]):
        obstacle = "`skip` names a part of its layers"
    names = ast.Tuple([*map(ast.Constant, norms)], ast.Load())
    settings = ast.Constant(loop.path), names, ast.Constant(obstacle), ast.Constant(attends)
    rows = draft.variable(draft.call(Rows, draft.me, *settings))
    for call in loop.calls:
        draft.route(call, ast.Attribute(rows, "call", ast.Load()))
    for node in () if obstacle else (*readers, *indexed - flow.nested):
        draft.route_value(node, ast.Attribute(rows, "padded", ast.Load()))
    draft.offers[Gathers], draft.needed = Gathers(), True
