"""Which of our norms a module is, for each dtype and rank. It is known by its bits."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._patch.analysis import modules
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions.norm.formulas import Formula
from fusenorm._patch.probing import samples
from fusenorm._patch.probing.twins import twin
from fusenorm._patch.probing.watch import Probe

OPERATORS = """
    mean sum var var_mean rsqrt sqrt reciprocal linalg_vector_norm native_layer_norm _fused_rms_norm
"""
_ANY_WIDTH = (48, 80)  # for a norm that states none

Rule = tuple[Formula, torch.dtype, bool]  # the output's dtype, and whether it takes two steps
Rules = dict[tuple[torch.dtype, torch.dtype | None], Rule]  # by the dtypes of x and the weight


def is_candidate(module: Module) -> bool:
    return has_the_parts(module, 1) or is_named_like_one(module)


def is_named_like_one(module: Module) -> bool:
    return "norm" in type(module).__name__.lower() and not any(module.children())


def has_the_parts(module: Module, inputs: int) -> bool:
    """At most a weight and a bias, and a forward that can be called with that many tensors."""
    if any(map(modules.has_parameters, module.children())) or modules.is_projection(module):
        return False
    tensors = modules.own_tensors(module).values()
    if len(tensors) > 2 or any(torch.nn.parameter.is_lazy(tensor) for tensor in tensors):
        return False
    shapes = set(map(modules.shape_of, tensors))
    named = is_named_like_one(module) or any("eps" in name for name in vars(module))
    fits = len(shapes) <= 1 and all(shapes) and all(t.is_floating_point() for t in tensors)
    if not (fits and (named or (shapes and all(len(shape) == 1 for shape in shapes)))):
        return False
    arguments = modules.parameters(type(module))
    return len(arguments) >= inputs and all(p.default is not p.empty for p in arguments[inputs:])


def whole(shape: Sequence[int]) -> tuple[int, ...]:
    """A probe of nothing would match anything."""
    if 0 in shape:
        raise Mismatch("its parameters are empty: patch it before they are partitioned")
    return tuple(shape)


def eps_candidates(probe: Probe) -> list[float]:
    return [*(n for n in probe.numbers if type(n) is float and 0 < n < 1e30), 0.0]


class AtenNorms(TorchFunctionMode):
    """Notes which of ATen's norms is called, and can run it in float32 as a GPU's autocast does."""

    def __init__(self) -> None:
        super().__init__()
        self.widens = False
        self.seen: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in ("layer_norm", "rms_norm"):
            return func(*args, **kwargs)
        self.seen, tensors = name, [v for v in (*args, *kwargs.values()) if isinstance(v, Tensor)]
        # With mixed dtypes ATen's RMSNorm computes the same in float32, but warns of it.
        if not (self.widens or (name == "rms_norm" and tensors[0].dtype != tensors[-1].dtype)):
            return func(*args, **kwargs)
        y = func(*map(_widened, args), **{key: _widened(v) for key, v in kwargs.items()})
        return y if self.widens else y.to(tensors[0].dtype)


def _widened(value: object) -> object:
    return value.float() if isinstance(value, Tensor) else value


class Prober:
    def __init__(self, module: Module) -> None:
        if not has_the_parts(module, 1):
            raise Mismatch("its parameters or arguments are not those of a norm that we have")
        self.module, tensors = module, modules.own_tensors(module)
        names = [*sorted(tensors, key=lambda name: name in ("bias", "beta")), None, None]
        self.weight, self.bias = names[:2]
        stated = getattr(module, "normalized_shape", None)
        stated = modules.shape_of(tensors[self.weight]) if self.weight else stated
        self.shape = whole(stated) if isinstance(stated, (tuple, list)) else None
        self.rank = len(self.shape or [0])
        self.probe, self.aten = Probe(OPERATORS, self.rank), AtenNorms()
        self._twins: dict[tuple[torch.dtype, bool], Module] = {}

    def formula(self) -> Formula:
        """In float32, with its gradients."""
        runs = self._runs(torch.float32, torch.float32)
        kinds = (True,) if self.bias else (False, True)
        offsets = (0.0, 1.0) if self.weight else (0.0,)
        forms = itertools.product(kinds, eps_candidates(self.probe), offsets)
        found = _explaining((Formula(*form, False) for form in forms), runs)
        if found is None:
            raise Mismatch("it has the bits of none of our norms")

        def ours(module: Module, x: Tensor) -> Tensor:
            return next(found.spellings(x.flatten(-self.rank), *self._affine(module))).view(x.shape)

        for training, x in enumerate(self._inputs(torch.float32)):
            module = self._twin(torch.float32, bool(training))
            if not self.probe.has_gradients_of(ours, type(module).forward, module, x):
                raise Mismatch(self.probe.reason)
        return found

    def rules(self, base: Formula) -> Rules:
        rules = {}
        for x, weight in itertools.product(FLOAT_DTYPES, FLOAT_DTYPES if self.weight else [None]):
            epsilons = dict.fromkeys([base.eps, torch.finfo(x).eps])
            variants = (
                base._replace(eps=eps, round_before_weight=early)
                for eps in epsilons
                for early in (False, True)
            )
            with contextlib.suppress(Mismatch):
                runs = self._runs(x, weight or x)
                if formula := _explaining(variants, runs):
                    rules[x, weight] = formula, runs[0][0].dtype, False
                elif all(base.explains_in_steps(*run) for run in runs):
                    rules[x, weight] = base, runs[0][0].dtype, True
        return rules

    def keeps_strides(self) -> bool:
        x = self._inputs(torch.float32)[0].transpose(0, 1)
        with contextlib.suppress(Mismatch):
            return self._run(self._twin(torch.float32, False), x).stride() == x.stride()
        return False

    def leading_ranks(self, formula: Formula) -> tuple[int, ...]:
        """Some modules treat an input of another rank as channels first."""
        x, ranks = self._inputs(torch.float32)[0], []
        for rank in range(6):
            with contextlib.suppress(Mismatch):
                run = self._sample(samples.with_leading(x, rank), torch.float32, False)
                ranks += [rank] if formula.explains(*run) else []
        return tuple(ranks)

    def _inputs(self, dtype: torch.dtype) -> list[Tensor]:
        shapes = [self.shape] * 2 if self.shape else [(width,) for width in _ANY_WIDTH]
        return [samples.rows(f"x{index}", shape, dtype) for index, shape in enumerate(shapes)]

    def _twin(self, dtype: torch.dtype, training: bool) -> Module:
        if (dtype, training) not in self._twins:
            self._twins[dtype, training] = twin(self.module, dtype, training)
        return self._twins[dtype, training]

    def _affine(self, module: Module) -> list[Any]:
        return [name and getattr(module, name).flatten() for name in (self.weight, self.bias)]

    def _run(self, module: Module, x: Tensor) -> Tensor:
        self.probe.wrote = False
        with self.aten:
            y = self.probe.run(type(module).forward, module, x.clone())
        if self.probe.wrote:
            raise Mismatch("it writes to its input")
        if self.probe.pins_width and not self.shape:
            raise Mismatch("it branches on a width that it does not state")
        if not (isinstance(y, Tensor) and y.shape == x.shape and y.dtype in FLOAT_DTYPES):
            raise Mismatch("its result is not shaped like a norm's")
        return y

    def _sample(self, x: Tensor, weight_dtype: torch.dtype, training: bool) -> tuple[Any, ...]:
        """The arguments of `Formula.explains`."""
        y = self._run(module := self._twin(weight_dtype, training), x)
        return y.flatten(-self.rank), x.flatten(-self.rank), *self._affine(module)

    def _runs(self, dtype: torch.dtype, weight_dtype: torch.dtype) -> list[tuple[Any, ...]]:
        """One in each mode."""
        return [self._sample(x, weight_dtype, bool(i)) for i, x in enumerate(self._inputs(dtype))]


def _explaining(formulas: Iterable[Formula], runs: list[tuple[Any, ...]]) -> Formula | None:
    return next((f for f in formulas if all(f.explains(*run) for run in runs)), None)
