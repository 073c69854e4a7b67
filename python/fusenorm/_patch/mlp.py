"""Gated MLPs, with separate or packed projections. The projections stay the model's own modules."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._ops import activation as activations
from fusenorm._patch import forward, probe
from fusenorm._patch.projections import project

_FUNCTIONS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
_Dtypes = tuple[torch.dtype, torch.dtype]  # of x, and of the projections' results


@dataclasses.dataclass(frozen=True)
class MlpMatch:
    function: str
    inputs: tuple[str, ...]  # gate and up, or one packed projection
    down: str
    up_first: bool
    limit: float | None
    # The activation and any dropout: their types, since a call no longer reaches them.
    bypassed: tuple[tuple[str, type[Module]], ...]
    reads_weight: bool  # T5 casts to the dtype of its last weight
    dtypes: frozenset[_Dtypes] = frozenset({(torch.float32, torch.float32)})
    trains: bool = True

    def __str__(self) -> str:
        text = f"{self.function} of {' and '.join(self.inputs)}"
        text += f", limit={self.limit:g}" if self.limit else ""
        text += probe.dtype_note({x for x, projected in self.dtypes if x == projected})
        return text + ("" if self.trains else ", outside training only")


class MlpPatch(forward.Patch[MlpMatch]):
    def fused(self, arguments: dict[str, Any]) -> Any:
        x = arguments.get(self.names[0])
        if len(arguments) != 1 or not isinstance(x, Tensor) or not self._covers(x):
            return None
        return self.run(x)

    def run(self, x: Tensor) -> Any:
        module, match = self.module, self.match
        parts = project(x, [getattr(module, name) for name in match.inputs])
        if match.up_first:
            parts = parts[0].chunk(2, -1)[::-1]
        if parts[0].dtype != parts[-1].dtype:
            parts = [part.float() for part in parts]
        activated = getattr(activations, match.function)(*parts, limit=match.limit)
        return getattr(module, match.down)(activated)

    def _covers(self, x: Tensor) -> bool:
        module, match = self.module, self.match
        dtype = forward.projected_dtype(x)
        if (x.dtype, dtype) not in match.dtypes or (module.training and not match.trains):
            return False
        for name, kind in match.bypassed:
            child = getattr(module, name)
            if (
                type(child) is not kind
                or forward.has_hooks(child)
                or (child.training and not match.trains)
            ):
                return False
        return not match.reads_weight or getattr(module, match.down).weight.dtype == dtype


def _projections(module: Module) -> dict[str, Any]:
    return {name: child for name, child in module.named_children() if probe.is_projection(child)}


def _arrangements(module: Module) -> Iterator[tuple[tuple[str, ...], str]]:
    """The ways in which the projections' sizes fit a gated MLP: its inputs, and its output."""
    found = _projections(module)
    for *inputs, down in itertools.permutations(found) if len(found) in (2, 3) else ():
        inner = found[down].in_features * 2 // len(inputs)
        if {(found[name].in_features, found[name].out_features) for name in inputs} == {
            (found[inputs[0]].in_features, inner)
        }:
            yield tuple(inputs), down


def is_candidate(module: Module) -> bool:
    arguments = forward.parameters(module)
    others = [child for child in module.children() if not probe.is_projection(child)]
    if len(arguments) != 1 or probe.own_tensors(module) or any(map(probe.has_parameters, others)):
        return False
    return any(_arrangements(module))


def match(module: Module) -> MlpMatch:
    projections = _projections(module)
    bypassed = tuple(
        (name, type(child)) for name, child in module.named_children() if name not in projections
    )
    limits = probe.numbers(module, int, float)
    limits |= {
        k: v
        for k, v in probe.numbers(getattr(module, "config", None), int, float).items()
        if "limit" in k
    }
    wide = torch.float32, torch.float32

    def first_that_agrees(
        matches: list[MlpMatch], dtypes: _Dtypes, training: bool
    ) -> MlpMatch | None:
        """They share their projections."""
        log: probe.Log = {}
        stand_ins = {
            name: probe.projection(name, real, log, dtypes[1]) for name, real in projections.items()
        }
        if matches[0].reads_weight:
            stand_ins[matches[0].down].weight = torch.empty(0, dtype=dtypes[1])
        copy = probe.twin(module, dtypes[0], training, stand_ins)
        x = probe.rows("x", (projections[matches[0].inputs[0]].in_features,), dtypes[0])
        expected = probe.logged(log, probe.run_original, copy, x.clone())
        agreeing = (
            m
            for m in matches
            if not probe.first_difference(probe.logged(log, MlpPatch(copy, m).run, x), expected)
        )
        return next(agreeing, None)

    found, reason = None, probe.Mismatch("it is not down(act(gate) * up) with SiLU or GELU")
    for reads_weight, (inputs, down) in itertools.product((False, True), _arrangements(module)):
        orders = (False,) if len(inputs) == 2 else (False, True)
        forms = itertools.product(dict.fromkeys([None, *limits.values()]), _FUNCTIONS, orders)
        matches = [
            MlpMatch(f, inputs, down, order, limit, bypassed, reads_weight)
            for limit, f, order in forms
        ]
        with contextlib.suppress(probe.Mismatch):
            found = found or first_that_agrees(matches, wide, False)
    if found is None:
        raise reason

    def holds(dtypes: _Dtypes, training: bool) -> bool:
        with contextlib.suppress(probe.Mismatch):
            return first_that_agrees([found], dtypes, training) is not None
        return False

    pairs = [
        (x, projected) for x in FLOAT_DTYPES for projected in dict.fromkeys([x, *FLOAT_DTYPES[1:]])
    ]
    covered = frozenset(pair for pair in pairs if holds(pair, False))
    return dataclasses.replace(found, dtypes=covered, trains=holds(wide, True))
