"""RMSNorm modules with a SiLU gate."""

import ast
import contextlib
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._ops.gated_norm.functions import gated_rms_norm
from fusenorm._patch.analysis import modules
from fusenorm._patch.analysis.draft import Draft
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions import Fusion, probed
from fusenorm._patch.fusions.norm import prober
from fusenorm._patch.probing import samples
from fusenorm._patch.probing.twins import twin
from fusenorm._patch.probing.watch import Probe
from fusenorm._patch.runtime import guards
from fusenorm._patch.runtime.state import Finding, Leaf, patch_of, ran_fused, ran_unfused
from fusenorm._torch import internals


class _Form(NamedTuple):
    eps: float
    gate_first: bool
    group: int | None

    def apply(self, x: Tensor, gate: Tensor, weight: Tensor, early: bool = False) -> Tensor:
        eps, first, group = self
        return gated_rms_norm(
            x, gate, weight, eps, gate_first=first, group=group, round_before_weight=early
        )


class GatedNormPatch(Leaf):
    def __init__(self, module: Module, probe: Probe) -> None:
        super().__init__(type(module), 2)
        ((self.weight, tensor),) = modules.own_tensors(module).items()
        width, wide = prober.whole(modules.shape_of(tensor))[0], (torch.float32,) * 3

        def inputs(dtypes: tuple[torch.dtype, ...], training: bool = False) -> tuple[Any, ...]:
            x = samples.rows("x", (width,), dtypes[0])
            gate = samples.rows("gate", (width,), dtypes[1], 30).flip(0)
            return twin(module, dtypes[2], training), x, gate

        def original(made: Module, x: Tensor, gate: Tensor) -> Any:
            with prober.AtenNorms():
                return probe.run(self.original, made, x.clone(), gate.clone())

        runs = [(given, original(*given)) for given in (inputs(wide), inputs(wide, True))]
        sizes = [n for n in probe.numbers if type(n) is int and 1 < n < width and width % n == 0]
        for values in itertools.product(
            prober.eps_candidates(probe), (False, True), [None, *sizes]
        ):
            self.form = _Form(*values)
            if all(samples.agree(self._ours(*given), y) for given, y in runs):
                break
        else:
            raise Mismatch("it is not an RMSNorm with a SiLU gate before or after it")
        if not all(probe.has_gradients_of(self._ours, self.original, *given) for given, _ in runs):
            raise Mismatch(probe.reason)

        # round_before_weight, by the dtypes of x, the gate and the weight
        self.rounding: dict[tuple[torch.dtype, ...], bool] = {}
        for dtypes in itertools.product(FLOAT_DTYPES, repeat=3):
            with contextlib.suppress(Mismatch):
                y = original(*(given := inputs(dtypes)))
                late, early = self._ours(*given), self._ours(*given, early=True)
                if samples.agree(late, y):
                    self.rounding[dtypes] = bool((early == y).sum() > (late == y).sum())
        self.ranks, (made, *tensors) = [], runs[0][0]
        for rank in (1, 2, 3):
            with contextlib.suppress(Mismatch):
                given = made, *[samples.with_leading(t, rank) for t in tensors]
                self.ranks += [rank + 1] * samples.agree(self._ours(*given), original(*given))
        if probe.wrote or probe.purity.asks_about_autocast:
            raise Mismatch("it writes to an input, or asks about autocast")
        self.facts = probe.facts(module)

    def __str__(self) -> str:
        eps, first, group = self.form
        text = (
            f"gated_rms_norm, eps={eps:g}{', gate_first' * first}{f', group={group}' * bool(group)}"
        )
        return text + samples.dtype_note({key[0] for key in self.rounding if len(set(key)) == 1})

    def _ours(self, module: Module, x: Tensor, gate: Tensor, *, early: bool = False) -> Tensor:
        return self.form.apply(x, gate, guards.parameter(module, self.weight), early)

    def fused(self, module: Module, /, *inputs: Any, copies: bool = True) -> Tensor | None:
        """The original keeps float32 copies for backward, so its inputs may be overwritten."""
        x, gate = inputs
        if not guards.holds(self.facts, module):
            return None
        weight, early = guards.parameter(module, self.weight), None
        if isinstance(x, Tensor) and isinstance(gate, Tensor) and x.dim() in self.ranks:
            fits = not x.is_nested and (gate.shape, weight.shape) == (x.shape, x.shape[-1:])
            early = self.rounding.get((x.dtype, gate.dtype, weight.dtype)) if fits else None
        if early is None:
            ran_unfused(module, "the probe did not cover inputs of such shapes or dtypes")
            return None
        ran_fused(module)
        if (
            copies
            and not internals.is_dynamo_compiling()
            and internals.needs_gradient([*inputs, weight])
        ):
            x, gate = [t if t.dtype == torch.float32 else t.clone() for t in inputs]
        return self.form.apply(x, gate, weight, early)


def gate(module: Module, name: str, x: object, gate: object) -> object:
    """In place of a call whose inputs nobody overwrites."""
    norm: Any = module._modules.get(name)
    patch = guards.bypassable(norm)
    if type(patch) is not GatedNormPatch or patch.has_own_call:
        return getattr(module, name)(x, gate)
    y = patch.fused(norm, x, gate, copies=False)
    return type(norm).forward(norm, x, gate) if y is None else y


def _is_candidate(module: Module) -> bool:
    ranks = [
        len(modules.shape_of(t)) for t in modules.own_tensors(module).values() if not is_lazy(t)
    ]
    if ranks != [1] or not prober.has_the_parts(module, 2):
        return False
    second = modules.parameters(type(module))[1]
    return second.default is second.empty or "gate" in second.name


def _replace(module: Module) -> Finding:
    probe = Probe(f"{prober.OPERATORS} silu sigmoid")
    return probed(module, probe, lambda: GatedNormPatch(module, probe))


def _rewrite(draft: Draft) -> None:
    flow = draft.flow
    for call in draft.calls:
        name = draft.applied(call, lambda child: isinstance(patch_of(child), GatedNormPatch), 2)
        sources = [source for x in call.args for source in flow.sources(x)] if name else []
        given = any(isinstance(source, ast.arg) for source in sources)
        if name and not (given or any(map(flow.is_overwritten, call.args))):
            draft.replace(call, draft.call(gate, draft.me, ast.Constant(name), *call.args))
            draft.needed = True


FUSION = Fusion("gated_norm", _is_candidate, _replace, _rewrite)
