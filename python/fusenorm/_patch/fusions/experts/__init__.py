"""Experts that keep their weights in one tensor, behind transformers' `ExpertsInterface`.

That interface says what such a module computes, from its flags and its gate. The choice among its
implementations is part of a configuration, which models may share and which is saved. So we take
the module's `forward` instead, for as long as the choice is one of transformers' plain ones.
"""

import contextlib
import functools
import inspect
import itertools
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._dispatch.routes import ByOperator
from fusenorm._dispatch.steering import note
from fusenorm._linear.products import ORDINARY
from fusenorm._ops.activation import functions as kernels
from fusenorm._ops.moe.functions import Experts, moe_experts
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.analysis.modules import own_tensors, shape_of
from fusenorm._patch.fusions import Fusion, activation, fp8
from fusenorm._patch.probing import samples, twins
from fusenorm._patch.probing.facts import Facts
from fusenorm._patch.probing.watch import Probe
from fusenorm._patch.runtime import guards
from fusenorm._patch.runtime.state import CHANGED, Finding, Leaf, ran_fused, ran_unfused
from fusenorm._torch import internals

_HOME = "transformers.integrations.moe"
_PLAIN = (None, "auto", "eager", "grouped_mm", "batched_mm")
_FLAGS = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm")
_UNCOVERED = "its experts have weights or inputs that we do not take, such as quantised ones"


def _is_candidate(module: Module) -> bool:
    if getattr(type(module).forward, "__globals__", {}).get("__name__") == _HOME:
        return True
    shapes = map(shape_of, own_tensors(module).values())
    return "expert" in type(module).__name__.lower() and any(len(s) == 3 for s in shapes)


def _own_gate(module: Any, rows: Tensor) -> Any:
    return module._apply_gate(rows) if module.has_gate else module.act_fn(rows)


class ExpertsPatch(Leaf):
    def __init__(self, kind: type[Module], gate: Any, facts: Facts | None) -> None:
        super().__init__(kind, 3)
        self._gate, self._facts = gate, facts
        self.offers[fp8.Grouped] = fp8.Grouped()

    def fused(self, module: Any, /, *inputs: Any) -> Any:
        kind = type(module)
        if internals.is_exporting_onnx():
            return None
        if kind.forward is not self.original or module.config._experts_implementation not in _PLAIN:
            ran_unfused(module, CHANGED, warns=True)
            return None
        gate, facts = self._gate, self._facts
        if facts is None or not guards.holds(facts, module):
            gate = functools.partial(_own_gate, module)
        result = _block(module, gate, *inputs)
        if result is None:
            ran_unfused(module, _UNCOVERED, warns=True)
        else:
            ran_fused(module)
        return result


def _block(module: Any, gate: Any, x: Any, ids: Any, weights: Any, may_narrow: bool = True) -> Any:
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
    finish = (
        module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
    )
    in_fp8 = may_narrow and fp8.takes_experts(module, rows, matrices)
    if finish is None and not in_fp8:
        return moe_experts(rows, ids, weights, gate_up, down, **options).to(x.dtype)
    fields = {"x": rows, "expert_ids": ids, "weights": weights, "gate_up": gate_up, "down": down}
    call = Experts(finish=finish, fp8=in_fp8, **fields, **options)
    call.check()
    note(moe_experts.__name__, x.device.type, x)
    return call.execute(ByOperator()).to(x.dtype)


def _choices(module: Any) -> tuple[object, ...]:
    return module.config._experts_implementation, *(getattr(module, n, False) for n in _FLAGS)


def _replace(module: Any) -> Finding:
    interface = getattr(sys.modules.get(_HOME), "ALL_EXPERTS_FUNCTIONS", None)
    closure = inspect.getclosurevars(type(module).forward).nonlocals
    if interface is None or closure.get("experts_interface") is not interface:
        raise Mismatch("only experts behind transformers' own ExpertsInterface are fused")
    choices = _choices(module)
    if choices[0] not in _PLAIN:
        raise Mismatch(f"its experts_implementation is {choices[0]!r}, which it keeps")
    if not _keeps_the_contract(module):
        raise Mismatch("this release's ExpertsInterface computes something that we do not know")
    probe = Probe(activation.OPERATORS)
    gate, facts = _known_gate(module, probe), None
    with contextlib.suppress(Mismatch):
        facts = probe.facts(module, own=_own_gate)
    name = "its own activation" if gate is None or facts is None else gate.func.__name__
    patch = ExpertsPatch(type(module), gate, gate and facts)

    def is_alike(other: Module) -> bool:
        return _choices(other) == choices and facts is not None and facts.hold(other)

    return Finding(patch, f"moe_experts, with {name}", facts=(is_alike,))


def _keeps_the_contract(module: Any) -> bool:
    """On three small experts with a plain gate, as transformers' batched products run them."""
    twin = twins.twin(module, torch.float32, False)
    first, width = ("gate_up_proj", 12) if module.has_gate else ("up_proj", 6)
    for name, shape in ((first, (3, width, 8)), ("down_proj", (3, 8, 6))):
        matrices = samples.random(name, shape)
        twin._parameters[name] = matrices.mT.contiguous() if module.is_transposed else matrices
        twin._parameters[f"{name}_bias"] = samples.random(name, shape[:2])
    vars(twin).update(
        config=SimpleNamespace(_experts_implementation="batched_mm"),
        num_experts=3,
        act_fn=torch.tanh,
        _apply_gate=lambda rows: rows[..., :6].tanh() * rows[..., 6:],
        _apply_post_expert_norm=lambda rows, experts: rows.tanh() + experts[:, None],
    )
    ids = torch.tensor([[0, 2], [2, 1], [1, 0], [2, 0]])
    inputs = samples.random("x", (4, 8)), ids, samples.random("weights", (4, 2))
    with contextlib.suppress(Mismatch):
        got = twins.attempt(_block, twin, functools.partial(_own_gate, twin), *inputs, False)
        return samples.agree(got, twins.attempt(type(twin).forward, twin, *inputs))
    return False


def _known_gate(module: Any, probe: Probe) -> Any:
    inner = shape_of(module.down_proj)[1 if module.is_transposed else 2]

    def inputs(dtype: torch.dtype, training: bool) -> tuple[Module, Tensor]:
        largest = activation.beyond(probe.bounds)
        rows = samples.rows("x", (inner * (1 + module.has_gate),), dtype, largest)
        return twins.twin(module, dtype, training), rows.flatten(0, 1)

    def expected(dtype: torch.dtype, training: bool) -> tuple[Tensor, Tensor]:
        twin, rows = inputs(dtype, training)
        return rows, probe.run(_own_gate, twin, rows.clone())

    with contextlib.suppress(Mismatch):
        cases = list(itertools.product(FLOAT_DTYPES, (False, True)))
        for case in cases:  # to learn the clamps
            expected(*case)
        runs, limit = [expected(*case) for case in cases], activation.limit_of(probe.bounds)
        factors = [n for n in probe.numbers if type(n) is float and n > 0]
        for gate in _gates(module.has_gate, limit, factors):
            if all(samples.agree(gate(rows), y) for rows, y in runs):
                same = all(
                    probe.has_gradients_of(lambda _, x, f=gate: f(x), _own_gate, *inputs(*case))
                    for case in cases[:2]
                )
                covers = probe.bounds <= {0, limit, -(limit or 0)}
                return gate if same and covers and not probe.purity.asks_about_autocast else None
    return None


def _gates(gated: bool, limit: float | None, factors: list[float]) -> list[Any]:
    if not gated:
        kinds = range(5) if limit is None else ()
        return [functools.partial(kernels.activation, kind=kind, gated=False) for kind in kinds]
    gates = []
    for interleaved, offset in itertools.product((False, True), (0.0, 1.0)):
        options = {"limit": limit, "interleaved": interleaved, "up_offset": offset}
        gates += [functools.partial(function, **options) for function in kernels.GATED.values()]
        gates += [functools.partial(kernels.silu_and_mul, alpha=a, **options) for a in factors]
    return gates


FUSION = Fusion("experts", _is_candidate, _replace)
