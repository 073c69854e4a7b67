"""RMSNorm and LayerNorm modules, recognised by their bits."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from fusenorm._base import internals
from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fusenorm._patch import forward, probe
from fusenorm._patch.formulas import Formula

_USUAL_EPS = (1e-5, 1e-6, *(torch.finfo(dtype).eps for dtype in FLOAT_DTYPES))
_ANY_WIDTH = (48, 80)  # for a norm that states none

Rule = tuple[Formula, torch.dtype]  # and the output's dtype


@dataclass(frozen=True)
class NormMatch:
    weight: str | None
    bias: str | None
    shape: tuple[int, ...] | None
    rules: dict[tuple[torch.dtype, torch.dtype | None], Rule]  # by the dtypes of x and the weight
    leading_ranks: tuple[int, ...]
    settings: tuple[tuple[str, float], ...]  # the attributes that eps may have come from
    casts_under_autocast: bool

    def __str__(self) -> str:
        alike = {x: rule for (x, weight), rule in self.rules.items() if weight in (x, None)}
        formula, _ = alike.get(torch.bfloat16, alike[torch.float32])
        return f"{formula}{probe.dtype_note(set(alike))}"


class NormPatch(forward.Patch[NormMatch]):
    def fused(self, arguments: dict[str, Any]) -> Any:
        x = arguments.get(self.names[0])
        return self.normalise(x) if len(arguments) == 1 and isinstance(x, Tensor) else None

    def covering(self, dtype: torch.dtype, like: Tensor) -> tuple[Rule, Any, Any] | None:
        """For an input of this dtype on `like`'s device: the rule, the weight and the bias."""
        module, match = self.module, self.match
        weight = None if match.weight is None else getattr(module, match.weight)
        bias = None if match.bias is None else getattr(module, match.bias)
        rule = match.rules.get((dtype, None if weight is None else weight.dtype))
        if rule is None or (bias is not None and (weight is None or bias.dtype != weight.dtype)):
            return None
        if match.casts_under_autocast and rule[1] != torch.float32 and internals.is_autocast(like):
            return None
        for name, value in match.settings:
            if getattr(module, name) != value:
                return None
        return rule, weight, bias

    def normalise(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """y, or with a residual of x's dtype also the sum; None if the call is not covered."""
        shape, found = self.match.shape, self.covering(x.dtype, x)
        rank = 1 if shape is None else len(shape)
        if found is None or x.dim() - rank not in self.match.leading_ranks or x.is_nested:
            return None
        ((centred, eps, offset, early), dtype), weight, bias = found
        if shape is not None and (
            x.shape[-rank:] != shape or (weight is not None and weight.shape != shape)
        ):
            return None
        options: dict[str, Any] = {"weight_offset": offset, "round_before_weight": early}
        if dtype != x.dtype:
            options["out_dtype"] = dtype
        affine: tuple[Any, ...] = (weight, bias) if centred else (weight,)
        if residual is not None:
            adding: Any = add_layer_norm if centred else add_rms_norm
            return adding(x, residual, *affine, eps, **options) if rank == 1 else None
        function: Any = layer_norm if centred else rms_norm
        if rank == 1:
            return function(x, *affine, eps, **options)
        flat = [None if tensor is None else tensor.flatten(-rank) for tensor in (x, *affine)]
        return function(*flat, eps, **options).view(x.shape)


def is_named_like_one(module: Module) -> bool:
    return "norm" in type(module).__name__.lower() and not any(module.children())


def has_the_parts(module: Module, inputs: int) -> bool:
    """At most a weight and a bias, and a forward that can be called with that many tensors."""
    if any(map(probe.has_parameters, module.children())) or probe.is_projection(module):
        return False
    tensors = probe.own_tensors(module).values()
    arguments = forward.parameters(module)
    if len(arguments) < inputs or any(p.default is p.empty for p in arguments[inputs:]):
        return False
    if any(torch.nn.parameter.is_lazy(tensor) for tensor in tensors):
        return False
    shapes = {tensor.shape for tensor in tensors}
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


def eps_candidates(module: Module) -> list[float]:
    return list(dict.fromkeys([*probe.numbers(module, float).values(), *_USUAL_EPS, 0.0]))


def match(module: Module) -> NormMatch:
    tensors = probe.own_tensors(module)
    names: list[Any] = [*sorted(tensors, key=lambda name: name in ("bias", "beta")), None, None]
    stated = tensors[names[0]].shape if tensors else getattr(module, "normalized_shape", None)
    shape = tuple(stated) if isinstance(stated, (tuple, list)) else None
    prober = _Prober(module, names[0], names[1], shape)

    with _Watcher() as watcher:
        probe.run_original(
            probe.twin(module, torch.float32, False), prober.inputs(torch.float32)[0]
        )
    kinds = (True,) if names[1] else (False, True)
    forms = itertools.product(kinds, eps_candidates(module), (0.0, 1.0) if tensors else (0.0,))
    base = prober.rule((Formula(*form, False) for form in forms), torch.float32, torch.float32)
    if base is None:
        raise probe.Mismatch("it has the bits of none of our norms")

    rules = {}
    for x, weight in itertools.product(FLOAT_DTYPES, FLOAT_DTYPES if tensors else [None]):
        epsilons = dict.fromkeys([base[0].eps, torch.finfo(x).eps])
        variants = (
            base[0]._replace(eps=eps, round_before_weight=early)
            for eps in epsilons
            for early in (False, True)
        )
        with contextlib.suppress(probe.Mismatch):
            if rule := prober.rule(variants, x, weight or x):
                rules[x, weight] = rule
    settings = [item for item in probe.numbers(module, float).items() if item[1] == base[0].eps]
    return NormMatch(
        names[0],
        names[1],
        shape,
        rules,
        prober.leading_ranks(base[0]),
        tuple(settings),
        watcher.saw_aten_norm,
    )


class _Watcher(TorchFunctionMode):
    """Autocast may run ATen's norms in float32, which a probe on the CPU cannot show."""

    saw_aten_norm = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_aten_norm |= getattr(func, "__name__", "") in ("layer_norm", "rms_norm")
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Prober:
    module: Module
    weight: str | None
    bias: str | None
    shape: tuple[int, ...] | None

    def inputs(self, dtype: torch.dtype) -> list[Tensor]:
        shapes = [self.shape] * 2 if self.shape else [(width,) for width in _ANY_WIDTH]
        return [probe.rows(f"x{index}", shape, dtype) for index, shape in enumerate(shapes)]

    def sample(
        self, x: Tensor, weight_dtype: torch.dtype, training: bool
    ) -> tuple[Any, ...] | None:
        """The arguments of `Formula.explains`; None if the result cannot be a norm's."""
        copy = probe.twin(self.module, weight_dtype, training)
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
        for leading in ((), (12,), probe.TOKENS, (2, 3, 2), (1, 2, 3, 2), (1, 2, 1, 3, 2)):
            with contextlib.suppress(probe.Mismatch):
                sample = self.sample(
                    x.view(*leading, *x.shape[2:]) if leading else x[0, 0], torch.float32, False
                )
                ranks += [len(leading)] if sample and formula.explains(*sample) else []
        return tuple(ranks)
