"""What runs in place of a norm's `forward`, and in place of its call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._ops.norm.formulas import LAYER, RMS
from fusenorm._ops.norm.functions import (
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    norm_then_add,
    rms_norm,
)
from fusenorm._patch.fusions import probed
from fusenorm._patch.fusions.norm.formulas import Formula
from fusenorm._patch.fusions.norm.prober import Prober
from fusenorm._patch.probing import samples
from fusenorm._patch.runtime import guards
from fusenorm._patch.runtime.guards import parameter
from fusenorm._patch.runtime.state import Finding, Leaf, ran_fused, ran_unfused
from fusenorm._torch import internals


class Affine(NamedTuple):
    """A norm as it stands now, for an input of one dtype."""

    patch: "NormPatch"
    formula: Formula
    dtype: torch.dtype  # of the result
    in_steps: bool  # whether PyTorch multiplies by the weight, after our kernel has rounded
    weight: Tensor | None
    bias: Tensor | None

    def normalise(self, x: Tensor) -> Tensor:
        return self.again(x, self.weight, self.bias)

    def again(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        rank = self.patch.rank
        if rank != 1:
            flat = [None if t is None else t.flatten(-rank) for t in (x, weight, bias)]
            return self.rows(*flat).view(x.shape)
        if x.is_contiguous() or not self.patch.keeps_strides:
            return self.rows(x, weight, bias)
        # The model may go on to `.view` what it knows to lie as x does.
        if x.stride(-1) != 1:
            return torch.empty_like(x, dtype=self.dtype).copy_(self.rows(x, weight, bias))
        order = _memory_order(x)
        y = self.rows(x.permute(order), weight, bias)
        return y.permute([order.index(dim) for dim in range(x.dim())])

    def must_copy(self, x: Tensor) -> bool:
        """Whether the original keeps a float32 copy for backward, so that x may be overwritten."""
        if self.patch.keeps_input or x.dtype == torch.float32 or internals.is_dynamo_compiling():
            return False
        return internals.needs_gradient([x, self.weight])

    def can_add(self, x: Tensor, other: Tensor) -> bool:
        """The next layer's weight may be on another device."""
        device, weight = x.device, self.weight
        return (
            self.patch.rank == 1
            and not self.in_steps
            and device == other.device
            and (weight is None or weight.device == device)
        )

    def add_then_normalise(self, x: Tensor, residual: Tensor, **more: Any) -> Any:
        centred, eps, offset, early = self.formula
        return (add_layer_norm if centred else add_rms_norm)(
            x,
            residual,
            self.weight,
            bias=self.bias,
            eps=eps,
            weight_offset=offset,
            round_before_weight=early and residual.dtype == x.dtype,
            out_dtype=self.dtype,
            **more,
        )

    def normalise_then_add(self, x: Tensor, other: Tensor) -> Tensor:
        centred, *options = self.formula
        dtype = self.dtype if self.dtype == other.dtype else torch.float32
        kind = LAYER if centred else RMS
        return norm_then_add(x, other, self.weight, self.bias, kind, *options, dtype)  # type: ignore[call-arg, arg-type]

    def rows(self, x: Any, weight: Any, bias: Any, **more: Any) -> Tensor:
        if self.in_steps and weight is not None:
            return self.rows(x, None, None).mul(weight)
        centred, eps, offset, early = self.formula
        return (layer_norm if centred else rms_norm)(  # type: ignore[no-any-return]
            x,
            weight,
            bias=bias,
            eps=eps,
            weight_offset=offset,
            round_before_weight=early,
            out_dtype=self.dtype,
            **more,
        )


def _memory_order(x: Tensor) -> list[int]:
    """The leading dimensions by falling stride, then the last. `sorted` takes no symbolic keys."""
    order: list[int] = []
    for dim in range(x.dim() - 1):
        order.insert(len([other for other in order if x.stride(other) >= x.stride(dim)]), dim)
    return [*order, x.dim() - 1]


class NormPatch(Leaf):
    def __init__(self, prober: Prober) -> None:
        super().__init__(type(prober.module), 1)
        self.weight, self.bias = prober.weight, prober.bias
        self.shape, self.rank = prober.shape, prober.rank
        base = prober.formula()
        self.centred, self.rules = base.centred, prober.rules(base)
        self.leading_ranks, self.keeps_strides = prober.leading_ranks(base), prober.keeps_strides()
        # Autocast may run ATen's norms in float32, and the module's own code may ask about it.
        self.aten, prober.aten.widens = prober.aten.seen, True
        self.widened = prober.rules(base) if self.aten else {}
        self.under_autocast = not prober.probe.purity.asks_about_autocast
        self.keeps_input = self.aten is not None
        self.facts = prober.probe.facts(prober.module)

    def __str__(self) -> str:
        alike = {x: rule for (x, weight), rule in self.rules.items() if weight in (x, None)}
        formula = alike.get(torch.bfloat16, alike[torch.float32])[0]
        note = "" if self.under_autocast else ", outside autocast"
        return f"{formula}{samples.dtype_note(set(alike))}{note}"

    def fused(self, module: Module, /, *inputs: Any) -> Tensor | None:
        (x,) = inputs
        if (affine := self.affine(module, x)) is not None:
            return affine.normalise(x.clone() if affine.must_copy(x) else x)
        if guards.holds(self.facts, module):
            ran_unfused(
                module, f"the probe did not cover such an input, of {getattr(x, 'dtype', type(x))}"
            )
        return None

    def affine(self, module: Module, x: object, given: torch.dtype | None = None) -> Affine | None:
        """None if the call is not covered. `given` is the input's dtype, if x is not cast yet."""
        facts = self.facts
        if not isinstance(x, Tensor) or x.is_nested or not facts.hold(module):
            return None
        rules, shape, sizes = self.rules, self.shape, x.shape
        if (self.aten or not self.under_autocast) and internals.is_autocast(x):
            if not (self.aten and self.under_autocast):
                return None
            rules = self.widened if internals.autocast_widens(self.aten, x.device.type) else rules
        weight = bias = dtype = None
        if self.weight is not None:
            weight = parameter(module, self.weight)
            if weight is None or weight.shape != shape:
                return None
            dtype = weight.dtype
        if self.bias is not None:
            bias = parameter(module, self.bias)
            if bias is None or bias.dtype != dtype:
                return None
        rule = rules.get((given or x.dtype, dtype))
        if rule is None or len(sizes) - self.rank not in self.leading_ranks:
            return None
        # A slice of sizes is slow.
        if shape and (sizes[-1] != shape[0] if self.rank == 1 else sizes[-self.rank :] != shape):
            return None
        if module._modules and guards.is_watched(facts, module):
            return None
        ran_fused(module)
        return Affine(self, *rule, weight, bias)


def replace(module: Module) -> Finding:
    prober = Prober(module)
    return probed(module, prober.probe, lambda: NormPatch(prober))
