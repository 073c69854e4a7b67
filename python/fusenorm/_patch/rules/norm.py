"""RMSNorm and LayerNorm modules, recognised by their bits."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._ops.norm.formulas import LAYER, RMS
from fusenorm._ops.norm.functions import (
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    norm_then_add,
    rms_norm,
)
from fusenorm._patch import forward, probe
from fusenorm._patch.calling import parameter
from fusenorm._patch.facts import Facts
from fusenorm._patch.formulas import Formula
from fusenorm._patch.report import Finding, Mismatch
from fusenorm._torch import internals

_USUAL_EPS = (1e-5, 1e-6, *(torch.finfo(dtype).eps for dtype in FLOAT_DTYPES))
_ANY_WIDTH = (48, 80)  # for a norm that states none

Rule = tuple[Formula, torch.dtype]  # and the output's dtype


class Affine(NamedTuple):
    """A norm as it stands now, for an input of one dtype."""

    patch: "NormPatch"
    formula: Formula
    dtype: torch.dtype  # of the result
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


class NormPatch(forward.Leaf):
    def __init__(self, module: Module, facts: Facts) -> None:
        super().__init__(type(module), 1)
        self.facts = facts
        tensors = probe.own_tensors(module)
        names: list[Any] = [*sorted(tensors, key=lambda n: n in ("bias", "beta")), None, None]
        self.weight, self.bias = names[:2]
        stated = getattr(module, "normalized_shape", None)
        stated = probe.shape_of(tensors[self.weight]) if tensors else stated
        self.shape = whole(stated) if isinstance(stated, (tuple, list)) else None
        self.rank = len(self.shape or [0])

        prober = _Prober(module, self.weight, self.bias, self.shape, _Autocast(widens=False))
        base = prober.formula(eps_candidates(facts))
        self.centred = base.centred
        # Autocast may run ATen's norms in float32, and the module's own code may ask about it.
        self.aten = prober.autocast.seen
        self.rules = prober.rules(base)
        widening = dataclasses.replace(prober, autocast=_Autocast(widens=True))
        self.widened = widening.rules(base) if self.aten else {}
        self.under_autocast = not any("autocast" in name for name in facts.names)
        self.leading_ranks = prober.leading_ranks(base)
        self.keeps_strides, self.keeps_input = prober.keeps_strides(), self.aten is not None

    def __str__(self) -> str:
        alike = {x: rule for (x, weight), rule in self.rules.items() if weight in (x, None)}
        formula, _ = alike.get(torch.bfloat16, alike[torch.float32])
        note = "" if self.under_autocast else ", outside autocast"
        return f"{formula}{probe.dtype_note(set(alike))}{note}"

    def fused(self, module: Any, /, *inputs: Any) -> Any:
        (x,) = inputs
        affine = self.affine(module, x)
        return affine and affine.normalise(x.clone() if affine.must_copy(x) else x)

    def affine(self, module: Any, x: Any, given: torch.dtype | None = None) -> Affine | None:
        """None if the call is not covered. `given` is the input's dtype, if x is not cast yet."""
        facts = self.facts
        if not isinstance(x, Tensor) or x.is_nested or not facts.hold(module, warns=True):
            return None
        rules, shape, sizes = self.rules, self.shape, x.shape
        if (self.aten or not self.under_autocast) and internals.is_autocast(x):
            if not self.under_autocast:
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
        if facts.children and facts.is_watched(module):
            return None
        return Affine(self, rule[0], rule[1], weight, bias)


def examine(module: Module, facts: Facts) -> Finding:
    patch = NormPatch(module, facts)
    return Finding(patch, str(patch))


def whole(shape: Sequence[int]) -> tuple[int, ...]:
    """A probe of nothing would match anything."""
    if 0 in shape:
        raise Mismatch("its parameters are empty: patch it before they are partitioned")
    return tuple(shape)


def is_named_like_one(module: Module) -> bool:
    return "norm" in type(module).__name__.lower() and not any(module.children())


def has_the_parts(module: Module, inputs: int) -> bool:
    """At most a weight and a bias, and a forward that can be called with that many tensors."""
    if any(map(probe.has_parameters, module.children())) or probe.is_projection(module):
        return False
    tensors = probe.own_tensors(module).values()
    arguments = forward.parameters(type(module))
    if len(arguments) < inputs or any(p.default is p.empty for p in arguments[inputs:]):
        return False
    if any(torch.nn.parameter.is_lazy(tensor) for tensor in tensors):
        return False
    shapes = set(map(probe.shape_of, tensors))
    named = is_named_like_one(module) or any("eps" in name for name in vars(module))
    fits = (
        len(tensors) <= 2
        and len(shapes) <= 1
        and all(shapes)
        and all(t.is_floating_point() for t in tensors)
    )
    return fits and (named or (bool(shapes) and all(len(shape) == 1 for shape in shapes)))


def is_candidate(module: Module) -> bool:
    return has_the_parts(module, 1)


def eps_candidates(facts: Facts) -> list[float]:
    return list(dict.fromkeys([*facts.numbers(float), *_USUAL_EPS, 0.0]))


class _Autocast(TorchFunctionMode):
    """Notes which of ATen's norms is called, and can run it in float32 as a GPU's autocast does."""

    def __init__(self, widens: bool) -> None:
        super().__init__()
        self.widens = widens
        self.seen: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("layer_norm", "rms_norm"):
            self.seen = name
            if self.widens:
                args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return func(*args, **(kwargs or {}))


@dataclasses.dataclass(frozen=True)
class _Prober:
    module: Module
    weight: str | None
    bias: str | None
    shape: tuple[int, ...] | None
    autocast: _Autocast

    def formula(self, epsilons: list[float]) -> Formula:
        kinds = (True,) if self.bias else (False, True)
        forms = itertools.product(kinds, epsilons, (0.0, 1.0) if self.weight else (0.0,))
        found = self.rule((Formula(*form, False) for form in forms), torch.float32, torch.float32)
        if found is None:
            raise Mismatch("it has the bits of none of our norms")
        return found[0]

    def rules(self, base: Formula) -> dict[tuple[torch.dtype, torch.dtype | None], Rule]:
        """By the dtypes of x and the weight."""
        rules = {}
        for x, weight in itertools.product(FLOAT_DTYPES, FLOAT_DTYPES if self.weight else [None]):
            epsilons = dict.fromkeys([base.eps, torch.finfo(x).eps])
            variants = (
                base._replace(eps=eps, round_before_weight=early)
                for eps in epsilons
                for early in (False, True)
            )
            with contextlib.suppress(Mismatch):
                if rule := self.rule(variants, x, weight or x):
                    rules[x, weight] = rule
        return rules

    def keeps_strides(self) -> bool:
        x = self.inputs(torch.float32)[0].transpose(0, 1)
        with contextlib.suppress(Mismatch):
            y = probe.run_original(probe.twin(self.module, torch.float32, False), x)
            return bool(y.stride() == x.stride())
        return False

    def inputs(self, dtype: torch.dtype) -> list[Tensor]:
        shapes = [self.shape] * 2 if self.shape else [(width,) for width in _ANY_WIDTH]
        return [probe.rows(f"x{index}", shape, dtype) for index, shape in enumerate(shapes)]

    def sample(
        self, x: Tensor, weight_dtype: torch.dtype, training: bool
    ) -> tuple[Any, ...] | None:
        """The arguments of `Formula.explains`; None if the result cannot be a norm's."""
        copy = probe.twin(self.module, weight_dtype, training)
        with self.autocast:
            y = probe.run_original(copy, given := x.clone())
        if not (
            isinstance(y, Tensor)
            and y.shape == x.shape
            and y.dtype in FLOAT_DTYPES
            and torch.equal(given, x)
        ):
            return None
        rank = len(self.shape or [0])
        affine = [name and getattr(copy, name).flatten() for name in (self.weight, self.bias)]
        return y.flatten(-rank), x.flatten(-rank), *affine

    def rule(
        self, formulas: Iterator[Formula], dtype: torch.dtype, weight_dtype: torch.dtype
    ) -> Rule | None:
        first, second = (
            self.sample(x, weight_dtype, training)
            for x, training in zip(self.inputs(dtype), (False, True), strict=True)
        )
        if first is None or second is None:
            return None
        found = next((f for f in formulas if f.explains(*first) and f.explains(*second)), None)
        return found and (found, first[0].dtype)

    def leading_ranks(self, formula: Formula) -> tuple[int, ...]:
        """Some modules treat an input of another rank as channels first."""
        x, ranks = self.inputs(torch.float32)[0], []
        for rank in range(6):
            with contextlib.suppress(Mismatch):
                sample = self.sample(probe.with_leading(x, rank), torch.float32, False)
                ranks += [rank] if sample and formula.explains(*sample) else []
        return tuple(ranks)
