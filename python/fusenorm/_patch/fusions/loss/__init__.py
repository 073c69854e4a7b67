"""A cross-entropy over a vocabulary, with the head before it and any scale or cap between them.

The loss is fused by itself. Its head joins it if the logits go nowhere else but to the result.
"""

import ast
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.nn import CrossEntropyLoss, Embedding, Module

from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.analysis.modules import output_width, parameters
from fusenorm._patch.fusions import Fusion
from fusenorm._patch.fusions.linear import products_of
from fusenorm._patch.fusions.loss import heads, logits
from fusenorm._patch.fusions.loss import sites as losses
from fusenorm._patch.runtime import guards
from fusenorm._patch.runtime.state import Finding, Settings, offer, patch_of, record_of

_FUSED = "cross_entropy"
_NO_LABELS = (
    "its loss has not run, since no call has passed labels. Pass `labels=`, or call"
    " `fusenorm.cross_entropy` on the logits"
)
_STEPS = ("tanh", "float", "contiguous", "view", "reshape")  # methods of `Logits`
_METADATA = ("shape", "size", "device", "dtype")
_LEAST_VOCABULARY = 32  # a classifier's labels may be as many as its token types


class _SameLoss(NamedTuple):
    function: Any
    site: Any

    def hold(self, module: Module) -> bool:
        function = getattr(module, "loss_function", None)
        return function is self.function and (self.site is None or self.site.knows(function))


class _HasVocabulary(NamedTuple):
    answer: bool

    def hold(self, module: Module) -> bool:
        return _has_vocabulary(module) == self.answer


class _Heads(NamedTuple):
    """Offered by a module with a loss."""

    joined: list[str]  # the children whose logits a fused loss can do without
    reasons: list[str]  # why others cannot
    direct: bool = False  # whether no other code of the module gets the logits on their way out


def _rewrite(draft: Draft) -> None:
    found = _Heads([], [], draft.is_bare)
    for inner in filter(None, (offers.get(_Heads) for offers in draft.offers_of_methods)):
        assert isinstance(inner, _Heads)
        found = _Heads(found.joined + inner.joined, found.reasons + inner.reasons)
    sites = {call: site for call in draft.calls if (site := _site(draft, call)) is not None}
    owners = {call: _head_of(draft, call, site) for call, site in sites.items()}
    joined = set()
    for head in dict.fromkeys(owners.values()):
        try:
            _join(draft, head, set(sites))
        except Mismatch as reason:
            found.reasons.append(str(reason))
        else:
            joined.add(head)
            found.joined.append(draft.projection(head))
    draft.offers |= {_Heads: found} if found.joined or found.reasons else {}
    if sites:
        draft.variable(draft.call(losses.note_call, draft.me))
    for call, site in sites.items():
        has_head = ast.Constant(owners[call] in joined)
        new = draft.call(site, draft.me, has_head, call.func, *call.args)
        new.keywords = call.keywords
        draft.replace(call, new)
        draft.fused.append(_FUSED)


def _site(draft: Draft, call: ast.Call) -> Any:
    if ast.unparse(call.func) == f"{draft.me.id}.loss_function":
        function, site = getattr(draft.module, "loss_function", None), None
        try:
            site = losses.site_for(function)
        except Mismatch as reason:
            draft.leave(call, str(reason))
        draft.facts.append(_SameLoss(function, site).hold)
        return site
    if not _is_criterion(draft, call.func):
        return None
    fact = _HasVocabulary(_has_vocabulary(draft.module))
    draft.facts.append(fact.hold)
    return losses.Criterion() if fact.answer else None


def _name(node: Any) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _is_criterion(draft: Draft, function: ast.expr) -> bool:
    if (child := draft.attribute(function)) is not None:
        return type(draft.module._modules[child]) is CrossEntropyLoss
    makers = [getattr(source, "func", None) for source in draft.flow.sources(function)]
    if ast.unparse(function).endswith(("F.cross_entropy", "functional.cross_entropy")):
        return True
    return all(_name(maker) == "CrossEntropyLoss" for maker in makers) and len(makers) > 0


def _has_vocabulary(module: Module) -> bool:
    parts = list(module.modules())
    sizes = {m.num_embeddings for m in parts if isinstance(m, Embedding)}
    widths = {output_width(m) for m in parts}
    return "lm_head" in module._modules or any(size >= _LEAST_VOCABULARY for size in sizes & widths)


def _logits_of(call: ast.Call) -> Any:
    named = [keyword.value for keyword in call.keywords if keyword.arg == "logits"]
    return next(iter([*named, *call.args]), None)


def _operands(node: Any) -> list[Any]:
    """What a step that `Logits` can take may be applied to."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Mult, ast.Div)):
        return [node.left, node.right] if isinstance(node.op, ast.Mult) else [node.left]
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        return [node.value]
    if not isinstance(node, ast.Call) or node.keywords or _name(node.func) not in _STEPS:
        return []
    if _is_tanh(node):
        return node.args
    return [node.func.value] if isinstance(node.func, ast.Attribute) else []


def _is_tanh(node: Any) -> bool:
    return _name(getattr(node, "func", None)) == "tanh" and len(node.args) == 1


def _origins(draft: Draft, node: Any, seen: set[ast.AST]) -> Iterator[Any]:
    for source in draft.flow.sources(node, seen):
        yield from [source] if draft.projection(source) else ()
        for operand in _operands(source):
            yield from _origins(draft, operand, seen)


def _head_of(draft: Draft, call: ast.Call, site: losses.Site) -> Any:
    node = _logits_of(call)
    found = [] if node is None else list(_origins(draft, node, set()))
    if isinstance(site, losses.Criterion):  # the module may have a classifier too
        widths = [getattr(draft.module, draft.projection(head)).out_features for head in found]
        found = found if min(widths, default=0) >= _LEAST_VOCABULARY else []
    return found[0] if len(found) == 1 else None


def _join(draft: Draft, head: Any, calls: set[ast.Call]) -> None:
    if head is None:
        raise Mismatch("its loss does not read the result of one linear layer")
    flow, waiting = draft.flow, [head]
    uses: dict[Any, Any] = {}  # of the logits, each with the site that it needs
    shown = set()
    for value in waiting:
        for use in flow.consumers(value):
            parent, (method, call) = flow.parents[use], flow.method(use)
            step = call if method in _STEPS else parent
            if use in uses:
                pass
            elif use in _operands(step) and use not in flow.nested:
                waiting.append(step)
                uses[use] = None
            elif method in _METADATA or (draft.receiver(use) in calls and _is_logits(draft, use)):
                uses[use] = None
            else:
                uses[use] = logits.returned if _is_returned(draft, use) else logits.whole
            shown |= {value} if uses[use] and value is not head else set()

    live = set(draft.live) | flow.nested
    for use, site in uses.items():
        needed = site is logits.whole and use in live
        changed = not isinstance(getattr(use, "ctx", ast.Load()), ast.Load) or flow.is_overwritten(
            use
        )
        if (
            needed
            or changed
            or use in draft.replaced
            or flow.context(use) is not flow.context(head)
        ):
            where = draft.source.line(flow.statement(use))
            raise Mismatch(f"it needs the whole logits, at {where}")
    if flow.is_overwritten(head.args[0]):
        raise Mismatch(f"it changes the input of its head, at {draft.source.line(head)}")

    for step in shown:
        draft.wrap(step, functools.partial(draft.call, logits.shown))
    for use, site in uses.items():
        if site is not None:
            draft.wrap(use, functools.partial(draft.call, site))
    for step in filter(_is_tanh, waiting):
        draft.replace(step, draft.call(logits.tanh, step.func, step.args[0]))
    name, has_steps = ast.Constant(draft.projection(head)), ast.Constant(len(waiting) > 1)
    given = (
        draft.me,
        name,
        has_steps,
        ast.Constant(draft.is_bare),
        guards.inference(draft, head),
        head.args[0],
    )
    draft.replace(head, draft.call(logits.begin, *given))


def _is_logits(draft: Draft, use: Any) -> bool:
    return _logits_of(draft.receiver(use)) is use


def _is_returned(draft: Draft, node: Any) -> bool:
    """As it is: in a tuple, or as the `logits` of an output class."""
    flow = draft.flow
    parent = flow.parents[node]
    if isinstance(parent, ast.Return):
        return True
    joins = isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add)
    joins = joins and any(isinstance(side, ast.Tuple) for side in (parent.left, parent.right))
    if isinstance(parent, ast.keyword) and parent.arg == "logits":
        parent = flow.parents[parent]
        joins = "output" in _name(parent.func).lower() or _name(parent.func) == "dict"
    if not (joins or isinstance(parent, (ast.Tuple, ast.Dict))):
        return False
    return all(_is_returned(draft, use) for use in flow.consumers(parent))


def is_expected_of(module: Module) -> bool:
    """Whether it is one of transformers' models with a head, and takes labels."""
    head = getattr(type(module), "get_output_embeddings", lambda _: None)
    takes_labels = any(p.name == "labels" for p in parameters(type(module)))
    return takes_labels and head(module) is not None


def has_loss(finding: Finding) -> bool:
    return offer(finding.patch, _Heads) is not None


def hides_logits(module: Module) -> bool:
    """Whether `keep_logits=False` keeps them from everyone in a call with labels."""
    found = offer(patch_of(module), _Heads)
    joined = found is not None and found.direct and not found.reasons
    return joined and heads.is_told_to_drop(module)


def _describe(module: Module, finding: Finding, settings: Settings) -> Finding:
    found = offer(finding.patch, _Heads)
    if found is None and not finding.left and is_expected_of(module):
        records = filter(None, map(record_of, module.modules()))
        if not any(has_loss(record.finding) for record in records):
            return finding.adding(left="its loss is no call of a cross-entropy that we know")
    record = record_of(module)
    calls = losses.Calls() if record is None else record.kept(losses.Calls)
    if calls.trains and not calls.has_loss:
        others = re.sub(rf"(^|[,;] ){_FUSED}\b", "", finding.fused).lstrip(",; ")
        return dataclasses.replace(finding, fused=others).adding(left=_NO_LABELS)
    if settings.keep_logits or found is None:
        return finding
    reasons, fused = list(found.reasons), finding.fused
    for name in found.joined:
        plain = products_of(module, [name])
        if heads.is_watched(getattr(module, name)):
            reasons.append(heads.WATCHED)
        elif (plain and not plain[0].adapters) or heads.is_sharded(getattr(module, name)):
            fused = fused.replace(_FUSED, f"linear_{_FUSED}").replace("linear_linear", "linear")
        else:
            fused += f"; {name}, called for one chunk of tokens at a time"
    left = [f"despite keep_logits=False, {reason}" for reason in reasons]
    return dataclasses.replace(finding, fused=fused).adding(left="; ".join(left))


FUSION = Fusion("loss", rewrite=_rewrite, describe=_describe)
