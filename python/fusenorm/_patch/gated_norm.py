"""RMSNorm modules with a SiLU gate."""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._ops.gated_norm import gated_rms_norm
from fusenorm._patch import forward, norm, probe


@dataclass(frozen=True)
class GatedNormMatch:
    weight: str
    eps: float
    gate_first: bool
    group: int | None
    # round_before_weight, by the dtypes of x, the gate and the weight
    rounding: dict[tuple[torch.dtype, ...], bool]
    ranks: tuple[int, ...]
    settings: tuple[tuple[str, float], ...]

    def __str__(self) -> str:
        text = f"gated_rms_norm, eps={self.eps:g}{', gate_first' if self.gate_first else ''}"
        text += f", group={self.group}" if self.group else ""
        return text + probe.dtype_note({key[0] for key in self.rounding if len(set(key)) == 1})


class GatedNormPatch(forward.Patch[GatedNormMatch]):
    def fused(self, arguments: dict[str, Any]) -> Any:
        match, x, gate = self.match, arguments.get(self.names[0]), arguments.get(self.names[1])
        if len(arguments) != 2 or not (isinstance(x, Tensor) and isinstance(gate, Tensor)):
            return None
        weight = getattr(self.module, match.weight)
        early = match.rounding.get((x.dtype, gate.dtype, weight.dtype))
        if (
            early is None
            or x.dim() not in match.ranks
            or (gate.shape, weight.shape) != (x.shape, x.shape[-1:])
        ):
            return None
        for name, value in match.settings:
            if getattr(self.module, name) != value:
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
        t.dim() for t in probe.own_tensors(module).values()
    ] != [1]:
        return False
    second = forward.parameters(module)[1]
    return second.default is second.empty or "gate" in second.name


def match(module: Module) -> GatedNormMatch:
    ((name, parameter),) = probe.own_tensors(module).items()
    width = parameter.shape[0]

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
    sizes = [size for size in probe.numbers(module, int).values() if width % size == 0]
    groups = dict.fromkeys([None, *sizes, *(width // size for size in sizes)])
    samples = [sample(wide), sample(wide, training=True)]
    forms = itertools.product(norm.eps_candidates(module), (False, True), groups)
    form = next(
        (f for f in forms if all(probe.agree(ours(inputs, f), y) for y, inputs in samples)), None
    )
    if form is None:
        raise probe.Mismatch("it is not an RMSNorm with a SiLU gate before or after it")

    rounding, ranks = {}, []
    for dtypes in itertools.product(FLOAT_DTYPES, repeat=3):
        with contextlib.suppress(probe.Mismatch):
            y, inputs = sample(dtypes)
            late, early = ours(inputs, form), ours(inputs, form, True)
            if probe.agree(late, y):
                rounding[dtypes] = bool((early == y).sum() > (late == y).sum())
    for leading in ((12,), probe.TOKENS, (2, 3, 2)):
        with contextlib.suppress(probe.Mismatch):
            y, inputs = sample(wide, leading)
            ranks += [len(leading) + 1] if probe.agree(ours(inputs, form), y) else []
    settings = [item for item in probe.numbers(module, float).items() if item[1] == form[0]]
    return GatedNormMatch(name, form[0], form[1], form[2], rounding, tuple(ranks), tuple(settings))
