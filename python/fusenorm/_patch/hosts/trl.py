"""Our log-probabilities for TRL's trainers.

They give a model a `forward` of their own, which calls neither its head nor its loss, but one
private autograd function. That `forward` is made anew for each model, and by the time that we come
others may have wrapped it. So it gets new code, which asks the model for that function's stand-in.
"""

import ast
import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.nn import Module

from fusenorm._dispatch.op import OPS
from fusenorm._linear.products import ORDINARY
from fusenorm._ops.loss.formulas import SUMMARY
from fusenorm._patch.analysis import source
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions import Fusion
from fusenorm._patch.fusions.loss.logits import is_ordinary
from fusenorm._patch.fusions.padding import promises
from fusenorm._patch.hosts.places import Edit, Place, cell_of, home_of
from fusenorm._patch.probing import samples, twins
from fusenorm._patch.probing.facts import function_of
from fusenorm._patch.runtime.state import CHANGED, Finding, Settings, warn_of_fallback
from fusenorm._torch.internals import is_dynamo_compiling

# The modules whose trainers' `compute_loss` we know.
TRAINERS = {f"trl.trainer.{n}_trainer" for n in ("sft", "dpo", "kto", "grpo", "rloo", "reward")}

_MARK = "_fusenorm_log_probs"
_SEAM = "_ChunkedLogProbFunction"
_PARAMETERS = ("hidden", "weight", "bias", "targets", "temperature", "chunk_size")
_PARAMETERS += ("final_logit_softcapping", "logit_scale", "outputs")  # type: ignore[assignment]
_CLASSES = "vocab_size"  # of TRL's further parameters, the one that we take
_OUTPUTS = ("log_probs", "entropy", "mean_logits", "is_top1")
_UNKNOWN = "this release of TRL is not one whose head we know"

_summary = OPS["linear_log_probs"]._variant(kind=SUMMARY, converts=True)
_codes: dict[CodeType, CodeType] = {}  # TRL's and ours, to ours


class _StandIn:
    def __init__(self, original: Any, further: dict[str, Any]) -> None:
        self._original = original
        self._further = further  # their defaults

    def instead_of(self, function: Any) -> Any:
        if function is self._original:
            return self
        warn_of_fallback("TRL trainer", CHANGED)
        return function

    def backbone(self, model: Module, labels: object, shifted: object, backbone: Module) -> object:
        """TRL's head returns only what belongs to the labels."""

        def call(*args: object, **kwargs: object) -> object:
            with promises.of_labels(model, kwargs.get("attention_mask"), labels, shifted):
                return backbone(*args, **kwargs)

        return backbone if is_dynamo_compiling() else call

    def apply(self, *args: Any) -> Any:
        given = dict(zip((*_PARAMETERS, *self._further), args, strict=False))
        classes = given.pop(_CLASSES, None)
        asked = [
            name for name, usual in self._further.items() if given.get(name, usual) is not usual
        ]
        if cause := _lacking(given["outputs"], given["weight"], given["hidden"], asked):
            warn_of_fallback("TRL trainer", f"it keeps its own head, since {cause}")
            return self._original.apply(*args)
        if classes is not None:
            given |= {n: given[n][:classes] for n in ("weight", "bias") if given[n] is not None}
        inputs = tuple(given[name] for name in ("hidden", "weight", "targets", "bias"))
        options = {name: given[name] for name in ("temperature", "logit_scale")}
        found = _summary(*inputs, softcap=given["final_logit_softcapping"], **options)
        wanted = given["outputs"]
        return (
            found["log_prob"],
            found["entropy"] if "entropy" in wanted else None,
            None,
            found["mean_logit"].detach() if "mean_logits" in wanted else None,
            found["argmax"] == given["targets"] if "is_top1" in wanted else None,
            None,
        )


def _lacking(
    outputs: Any, weight: Any, hidden: Any = None, options: Sequence[str] = ()
) -> str | None:
    if asked := [*(name for name in outputs if name not in _OUTPUTS), *options]:
        return f"it asks for {' and '.join(asked)}"
    if hasattr(weight, "ds_id"):
        return "ZeRO-3 would not gather the weight for our backward pass"
    if hidden is not None and not (is_ordinary(hidden) and type(weight) in ORDINARY):
        return "its tensors are not plain ones of float32, float16 or bfloat16"
    return None


def wrappers(module: Module) -> Iterator[FunctionType]:
    """Each of TRL's trainers wraps `forward` once. The outermost comes first."""
    waiting = [vars(module).get(name) for name in ("forward", "_old_forward", "_original_forward")]
    for method in waiting:
        if home_of(function := function_of(method)).startswith("trl."):
            yield function
            waiting.append(cell_of(function, "original_forward").cell_contents)


def wraps(module: Module) -> bool:
    return any(wrappers(module))


def places(module: Module) -> Iterator[Place]:
    for function in wrappers(module):
        yield Place(cell_of(function, "original_forward"), "cell_contents")


def edits(module: Module, settings: Settings) -> list[Edit]:
    """Those that give a model which has TRL's head our own."""
    with contextlib.suppress(Mismatch):
        return [] if "loss" in settings.skip or settings.is_skipped else _edits(module)
    return []


def _edits(module: Any) -> list[Edit]:
    function = next(wrappers(module), None)
    if function is None:
        return []
    if not (_SEAM in function.__code__.co_names and "outputs" in function.__code__.co_freevars):
        raise Mismatch(_UNKNOWN)
    stand_in = twins.isolated(lambda: _probed(function.__globals__.get(_SEAM)))
    outputs = cell_of(function, "outputs").cell_contents
    if cause := _lacking(outputs, getattr(module.get_output_embeddings(), "weight", None)):
        raise Mismatch(cause)
    return [
        Edit(Place(function, "__code__"), _asking(function)),
        Edit(Place(module, _MARK), stand_in),
    ]


def _describe(module: Module, finding: Finding, _: Settings) -> Finding:
    try:
        wanted = _edits(module)
    except Mismatch as reason:
        return finding.adding(left=f"the trainer keeps its own head, since {reason}")
    if wanted and _MARK not in vars(module):
        return finding.adding(left="a trainer has added its own head since: patch the trainer")
    return finding.adding(fused="linear_log_probs for the trainer" * bool(wanted))


@functools.cache
def _probed(original: Any) -> _StandIn:
    parameters = inspect.signature(getattr(original, "forward", lambda: None)).parameters
    names = tuple(parameters)[1:]
    further = {name: parameters[name].default for name in names[len(_PARAMETERS) :]}
    stand_in = _StandIn(original, further)
    with contextlib.suppress(Mismatch):
        tensors = (
            samples.random("x", (5, 8)),
            samples.random("w", (4, 8)),
            samples.random("b", (4,)),
        )
        start = *tensors, torch.tensor([0, 1, 2, 1, 0])
        padded = [3 if name == _CLASSES else usual for name, usual in further.items()]
        calls = [
            (1.0, 2, None, 1.0, _OUTPUTS[:1], *further.values()),
            (0.7, 2, 3.0, 1.5, _OUTPUTS, *padded),
        ]
        if names[: len(_PARAMETERS)] == _PARAMETERS and all(
            samples.agree(*[twins.attempt(f.apply, *start, *c) for f in (stand_in, original)])
            for c in calls
        ):
            return stand_in
    raise Mismatch(_UNKNOWN)


def _asking(function: FunctionType) -> CodeType:
    if function.__code__ not in _codes:
        text = source.read(function)
        tree = copy.deepcopy(text.tree)
        me = tree.args.args[0].arg
        mark, backbone = f"{me}.__dict__.get({_MARK!r})", f"getattr({me}, backbone_attr)"
        # What is called in place of each of these, by a model that has the mark.
        ours = {f"{_SEAM}.apply": f"{mark}.instead_of({_SEAM}).apply"}
        ours["_use_triton"] = "bool"  # on any device, only the rows with a label are then scored
        if {"labels", "shift_labels"} <= {*function.__code__.co_varnames}:
            ours[backbone] = f"{mark}.backbone({me}, labels, shift_labels, {backbone})"
        for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
            if (called := ast.unparse(call.func)) not in ours:
                continue
            if _SEAM in called and (len(call.args) < len(_PARAMETERS) or call.keywords):
                raise Mismatch(_UNKNOWN)
            new = ast.parse(f"{ours[called]} if {mark} else {called}", mode="eval").body
            for node in ast.walk(new):
                ast.copy_location(node, call.func)
            call.func = new
        code = text.compiled(tree, {}).__code__
        if "instead_of" not in code.co_names:
            raise Mismatch(_UNKNOWN)
        _codes[function.__code__] = _codes[code] = code
    return _codes[function.__code__]


HEAD = Fusion("loss", describe=_describe)
