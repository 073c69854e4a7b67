"""RMSNorm modules with a SiLU gate."""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._ops.gated_norm.functions import gated_rms_norm
from fusenorm._patch import forward, probe
from fusenorm._patch.facts import Facts
from fusenorm._patch.report import Finding, Mismatch
from fusenorm._patch.rules import norm


@dataclass(frozen=True)
class GatedNormMatch:
    weight: str
    eps: float
    gate_first: bool
    group: int | None
    # round_before_weight, by the dtypes of x, the gate and the weight
    rounding: dict[tuple[torch.dtype, ...], bool]
    ranks: tuple[int, ...]

    def __str__(self) -> str:
        text = f"gated_rms_norm, eps={self.eps:g}{', gate_first' if self.gate_first else ''}"
        text += f", group={self.group}" if self.group else ""
        return text + probe.dtype_note({key[0] for key in self.rounding if len(set(key)) == 1})


class GatedNormPatch(forward.Leaf):
    def __init__(self, kind: type[Module], facts: Facts, match: GatedNormMatch) -> None:
        super().__init__(kind, 2)
        self.facts, self.match = facts, match

    def fused(self, module: Any, /, *inputs: Any) -> Any:
        match, (x, gate) = self.match, inputs
        if not (
            isinstance(x, Tensor)
            and isinstance(gate, Tensor)
            and self.facts.hold(module, warns=True)
        ):
            return None
        weight = getattr(module, match.weight)
        early = match.rounding.get((x.dtype, gate.dtype, weight.dtype))
        if (
            early is None
            or x.dim() not in match.ranks
            or (gate.shape, weight.shape) != (x.shape, x.shape[-1:])
            or self.facts.is_watched(module)
        ):
            return None
        return gated_rms_norm(
            x,
            gate,
            weight,
            match.eps,
            gate_first=match.gate_first,
            group=match.group,
            round_before_weight=early,
        )


def is_candidate(module: Module) -> bool:
    if not norm.has_the_parts(module, 2) or [
        len(probe.shape_of(t)) for t in probe.own_tensors(module).values()
    ] != [1]:
        return False
    second = forward.parameters(type(module))[1]
    return second.default is second.empty or "gate" in second.name


def examine(module: Module, facts: Facts) -> Finding:
    ((name, parameter),) = probe.own_tensors(module).items()
    width = norm.whole(probe.shape_of(parameter))[0]

    def sample(
        dtypes: tuple[torch.dtype, ...],
        leading: tuple[int, ...] = probe.TOKENS,
        training: bool = False,
    ) -> tuple[Any, ...]:
        x, gate = (
            probe.rows("x", (width,), dtypes[0]),
            probe.rows("gate", (width,), dtypes[1], 30).flip(0),
        )
        copy = probe.twin(module, dtypes[2], training)
        x, gate = x.view(*leading, width), gate.view(*leading, width)
        return probe.run_original(copy, x.clone(), gate.clone()), (x, gate, getattr(copy, name))

    def ours(inputs: tuple[Any, ...], form: tuple[Any, ...], early: bool = False) -> Tensor:
        x, gate, weight = inputs
        return gated_rms_norm(
            x, gate, weight, form[0], gate_first=form[1], group=form[2], round_before_weight=early
        )

    wide = (torch.float32,) * 3
    sizes = [size for size in facts.numbers(int) if width % size == 0]
    groups = dict.fromkeys([None, *sizes, *(width // size for size in sizes)])
    samples = [sample(wide), sample(wide, training=True)]
    forms = itertools.product(norm.eps_candidates(facts), (False, True), groups)
    form = next(
        (f for f in forms if all(probe.agree(ours(inputs, f), y) for y, inputs in samples)), None
    )
    if form is None:
        raise Mismatch("it is not an RMSNorm with a SiLU gate before or after it")

    rounding, ranks = {}, []
    for dtypes in itertools.product(FLOAT_DTYPES, repeat=3):
        with contextlib.suppress(Mismatch):
            y, inputs = sample(dtypes)
            late, early = ours(inputs, form), ours(inputs, form, True)
            if probe.agree(late, y):
                rounding[dtypes] = bool((early == y).sum() > (late == y).sum())
    for leading in ((12,), probe.TOKENS, (2, 3, 2)):
        with contextlib.suppress(Mismatch):
            y, inputs = sample(wide, leading)
            ranks += [len(leading) + 1] if probe.agree(ours(inputs, form), y) else []
    match = GatedNormMatch(name, form[0], form[1], form[2], rounding, tuple(ranks))
    return Finding(GatedNormPatch(type(module), facts, match), str(match))
