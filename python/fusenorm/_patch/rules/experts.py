"""Experts that keep their weights in one tensor, behind transformers' `ExpertsInterface`.

That interface says what such a module computes, from its flags and its gate. The choice among its
implementations is part of a configuration, which models may share and which is saved. So we take
the module's `forward` instead, for as long as the choice is one of transformers' plain ones.
"""

import contextlib
import functools
import itertools
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._dispatch.routes import ByOperator
from fusenorm._linear.products import ORDINARY
from fusenorm._ops.activation import functions as kernels
from fusenorm._ops.moe.functions import Experts, moe_experts
from fusenorm._patch import forward, probe, wrappers
from fusenorm._patch.facts import Facts
from fusenorm._patch.report import Finding, Mismatch
from fusenorm._torch import internals

_HOME = "transformers.integrations.moe"
_PLAIN = (None, "auto", "eager", "grouped_mm", "batched_mm")
_FLAGS = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm")
_UNCOVERED = "its experts have weights or inputs that we do not take, such as quantised ones"

_findings: dict[object, list[tuple[Facts, Finding]]] = {}


def is_candidate(module: Module) -> bool:
    if getattr(type(module).forward, "__globals__", {}).get("__name__") == _HOME:
        return True
    shapes = map(probe.shape_of, probe.own_tensors(module).values())
    return "expert" in type(module).__name__.lower() and any(len(s) == 3 for s in shapes)


def _own_gate(module: Any, rows: Tensor) -> Any:
    return module._apply_gate(rows) if module.has_gate else module.act_fn(rows)


class ExpertsPatch(forward.Leaf):
    def __init__(self, kind: type[Module], gate: Any, facts: Facts) -> None:
        super().__init__(kind, 3)
        self._gate, self._facts = gate, facts

    def fused(self, module: Any, /, *inputs: Any) -> Any:
        kind = type(module)
        if internals.is_exporting_onnx():
            return None
        if kind.forward is not self.original or module.config._experts_implementation not in _PLAIN:
            forward.warn_of_fallback(kind.__name__, forward.CHANGED)
            return None
        gate, facts = self._gate, self._facts
        if gate is None or not facts.hold(module, warns=True) or facts.is_watched(module):
            gate = functools.partial(_own_gate, module)
        result = _block(module, gate, *inputs)
        if result is None:
            forward.warn_of_fallback(kind.__name__, _UNCOVERED)
        return result


def _block(module: Any, gate: Any, x: Any, ids: Any, weights: Any) -> Any:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    matrices = [getattr(module, first), module.down_proj]
    biases = [getattr(module, f"{first}_bias"), module.down_proj_bias] if module.has_bias else []
    for tensor in (x, weights, *matrices, *biases):
        if type(tensor) not in ORDINARY or tensor.dtype not in FLOAT_DTYPES:
            return None
    if matrices[0].dim() != 3 or ids.shape != weights.shape or ids.shape[:-1] != x.shape[:-1]:
        return None
    if not internals.is_autocast(x):
        biases = [bias.to(matrices[0].dtype) for bias in biases]
    gate_up, down = [m.mT if module.is_transposed else m for m in matrices]
    rows = x if internals.is_autocast(x) else x.to(gate_up.dtype)
    gate_up_bias, down_bias = biases or (None, None)
    options = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "activation": gate}
    if not getattr(module, "has_post_expert_norm", False):
        return moe_experts(rows, ids, weights, gate_up, down, **options).to(x.dtype)
    fields = {"x": rows, "expert_ids": ids, "weights": weights, "gate_up": gate_up, "down": down}
    call = Experts(finish=module._apply_post_expert_norm, **fields, **options)
    call.check()
    return call.execute(ByOperator()).to(x.dtype)


def examine(module: Any) -> Finding:
    kind = type(module)
    interface = getattr(sys.modules.get(_HOME), "ALL_EXPERTS_FUNCTIONS", object())
    if wrappers.cell_of(kind.forward, "experts_interface").cell_contents is not interface:
        raise Mismatch("only experts behind transformers' own ExpertsInterface are fused")
    if (chosen := module.config._experts_implementation) not in _PLAIN:
        raise Mismatch(f"its experts_implementation is {chosen!r}, which it keeps")
    flags = tuple(getattr(module, name, False) for name in _FLAGS)
    shapes = tuple(map(probe.shape_of, probe.own_tensors(module).values()))
    known = _findings.setdefault((kind, kind.forward, flags, shapes), [])
    for facts, finding in known:
        if facts.hold(module):
            return finding
    if not _keeps_the_contract(module):
        raise Mismatch("this release's ExpertsInterface computes something that we do not know")
    facts = Facts(module, _own_gate)
    gate = _known_gate(module, facts)
    name = "its own activation" if gate is None else gate.func.__name__
    known.append((facts, Finding(ExpertsPatch(kind, gate, facts), f"moe_experts, with {name}")))
    return known[-1][1]


def _keeps_the_contract(module: Any) -> bool:
    """On three small experts with a plain gate, as transformers' batched products run them."""
    twin = probe.twin(
        module, torch.float32, False, {n: Module() for n, _ in module.named_children()}
    )
    first, width = ("gate_up_proj", 12) if module.has_gate else ("up_proj", 6)
    for name, shape in ((first, (3, width, 8)), ("down_proj", (3, 8, 6))):
        matrices = probe.random(name, shape)
        twin._parameters[name] = matrices.mT.contiguous() if module.is_transposed else matrices
        twin._parameters[f"{name}_bias"] = probe.random(name, shape[:2])
    vars(twin).update(
        config=SimpleNamespace(_experts_implementation="batched_mm"),
        num_experts=3,
        act_fn=torch.tanh,
        _apply_gate=lambda rows: rows[..., :6].tanh() * rows[..., 6:],
        _apply_post_expert_norm=lambda rows, experts: rows.tanh() + experts[:, None],
    )
    ids = torch.tensor([[0, 2], [2, 1], [1, 0], [2, 0]])
    inputs = probe.random("x", (4, 8)), ids, probe.random("weights", (4, 2))
    with contextlib.suppress(Mismatch):
        got = probe.attempt(_block, twin, functools.partial(_own_gate, twin), *inputs)
        return probe.agree(got, probe.run_original(twin, *inputs))
    return False


def _known_gate(module: Any, facts: Facts) -> Any:
    absent = {n: Module() for n, child in module.named_children() if probe.has_parameters(child)}
    inner = probe.shape_of(module.down_proj)[1 if module.is_transposed else 2]

    def agrees(gate: Any, dtype: torch.dtype, training: bool) -> bool:
        rows = probe.rows("x", (inner * (1 + module.has_gate),), dtype).flatten(0, 1)
        if (dtype, training) not in expected:
            twin = probe.twin(module, dtype, training, absent)
            expected[dtype, training] = probe.attempt(_own_gate, twin, rows.clone())
        return probe.agree(gate(rows), expected[dtype, training])

    expected: dict[tuple[torch.dtype, bool], Any] = {}
    with contextlib.suppress(Mismatch):
        for gate in _gates(module.has_gate, facts.numbers(float, int)):
            if agrees(gate, torch.float32, False):
                cases = itertools.product(FLOAT_DTYPES, (False, True))
                return gate if all(agrees(gate, *case) for case in cases) else None
    return None


def _gates(gated: bool, numbers: list[float]) -> list[Any]:
    if not gated:
        return [functools.partial(kernels.activation, kind=kind, gated=False) for kind in range(5)]
    gates = []
    for limit, interleaved, offset in itertools.product(
        [None, *numbers], (False, True), (0.0, 1.0)
    ):
        options = {"limit": limit, "interleaved": interleaved, "up_offset": offset}
        gates += [functools.partial(function, **options) for function in kernels.GATED.values()]
        gates += [functools.partial(kernels.silu_and_mul, alpha=a, **options) for a in numbers]
    return gates
