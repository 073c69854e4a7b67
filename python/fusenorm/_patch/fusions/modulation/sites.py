"""The sites of `norm(x) * (1 + scale) + shift` and `residual + gate * x`, and of casts around them.

Each takes tensors or pending results, and otherwise does what its expression did. A pending result
has the dtype that the expression would have had. Its kernel reads the uncast tensors, and rounds
once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._ops.norm.modulation import gated_add
from fusenorm._patch.fusions.norm.calls import Site
from fusenorm._patch.fusions.norm.leaf import Affine
from fusenorm._patch.probing.facts import function_of
from fusenorm._patch.runtime.deferred import Pending, settle
from fusenorm._patch.runtime.state import CHANGED, ran_unfused, warn_of_fallback

_UNCOVERED = "its modulation has shapes or dtypes that we do not take"


class Widened(Pending):
    def __init__(self, source: Any) -> None:
        self.source, self.like, self.dtype = source, _like(source), torch.float32

    def compute(self) -> Any:
        return settle(self.source).float()


class Raised(Pending):
    """`1 + scale`. Views of it are views of the scale."""

    def __init__(self, scale: Tensor) -> None:
        self.like, self.dtype = scale, scale.dtype

    def compute(self) -> Any:
        return 1 + self.like

    def __getitem__(self, index: Any) -> "Raised":
        return Raised(self.like[index])

    def unsqueeze(self, *args: Any, **kwargs: Any) -> "Raised":
        return Raised(self.like.unsqueeze(*args, **kwargs))


class Gated(Pending):
    def __init__(self, x: Tensor, gate: Tensor, dtype: torch.dtype) -> None:
        self.like, self.gate, self.dtype = x, gate, dtype

    def compute(self) -> Any:
        return self.like.to(self.dtype) * self.gate


class Sum(Pending):
    def __init__(self, x: Tensor, gate: Any, residual: Tensor, dtype: torch.dtype) -> None:
        self.like, self.gate, self.residual, self.dtype = x, gate, residual, dtype

    def compute(self) -> Any:
        x, residual = self.like, self.residual.to(self.dtype)
        return residual + x if self.gate is None else gated_add(x, residual, self.gate)


class Normalised(Pending):
    def __init__(self, affine: Affine, source: Any, early: bool, owner: Module) -> None:
        self.affine, self.source, self.early, self.owner = affine, source, early, owner
        self.like, self.dtype = _like(source), affine.dtype
        self.scale: Any = None
        self.shift: Any = None

    def but(self, dtype: torch.dtype, scale: Any, shift: Any) -> "Normalised":
        other = Normalised(self.affine, self.source, self.early, self.owner)
        other.dtype, other.scale, other.shift = dtype, scale, shift
        return other

    def compute(self) -> Any:
        formula, total = self.affine.formula, self.source
        formula = formula._replace(round_before_weight=formula.round_before_weight and self.early)
        affine = self.affine._replace(dtype=self.dtype, formula=formula)
        modulation = {"scale": self.scale, "shift": self.shift}
        if type(total) is not Sum or total.result is not None:
            return affine.rows(settle(total), affine.weight, affine.bias, **modulation)
        y, total.result = affine.add_then_normalise(
            total.like, total.residual.to(total.dtype), gate=total.gate, **modulation
        )
        return y


def _like(value: Any) -> Any:
    return value.like if isinstance(value, Pending) else value


def _is_float(value: Any) -> bool:
    tensor = _like(value)
    dense = isinstance(tensor, Tensor) and not tensor.is_nested and tensor.dim() > 0
    return dense and value.dtype in FLOAT_DTYPES


def _uncast(value: Any) -> Any:
    return value.source if type(value) is Widened else value


def _is_open(value: Any, kind: type) -> bool:
    return type(value) is kind and value.result is None  # type: ignore[attr-defined]


def _broadcast(factor: Tensor, x: Any) -> Tensor | None:
    """With x's rank, if it changes neither x's shape nor its device."""
    missing = len(x.shape) - factor.dim()
    if missing < 0 or factor.device != x.device or factor.shape[-1] != x.shape[-1]:
        return None
    for size, whole in zip(factor.shape, x.shape[missing:], strict=True):
        if size != 1 and size != whole:
            return None
    return factor[(None,) * missing] if missing else factor


def normalise(site: Site, module: Module, x: Any) -> Any:
    source = _uncast(x)
    source = source if _is_open(source, Sum) else settle(source)
    like = _like(source)
    affine = site.affine(module, like, x.dtype) if _is_float(x) else None
    if affine is None or not affine.can_add(like, like):
        return getattr(module, site.name)(settle(x))
    if affine.patch.keeps_strides and like.stride(-1) != 1:
        return affine.normalise(settle(x))
    early = x.dtype == source.dtype
    if early and site.given and source is like and affine.must_copy(like):
        source = source.clone()
    return Normalised(affine, source, early, module)


def one_plus(one: Any, scale: Any) -> Any:
    return Raised(scale) if isinstance(scale, Tensor) and _is_float(scale) else one + scale


def multiply(left: Any, right: Any) -> Any:
    if not (_is_float(left) and _is_float(right)):
        return settle(left) * settle(right)
    dtype = torch.promote_types(left.dtype, right.dtype)
    for n, factor in ((left, right), (right, left)):
        if _is_open(n, Normalised) and n.scale is None and type(factor) is Raised:
            if (scale := _broadcast(factor.like, n)) is not None:
                return n.but(dtype, scale, None)
            ran_unfused(n.owner, _UNCOVERED, warns=True)
    first, second = settle(_uncast(left)), settle(_uncast(right))
    for x, factor in ((first, second), (second, first)):
        if (gate := _broadcast(factor, x)) is not None:
            return Gated(x, gate, dtype)
    return settle(left) * settle(right)


def add(left: Any, right: Any) -> Any:
    if not (_is_float(left) and _is_float(right)):
        return settle(left) + settle(right)
    dtype = torch.promote_types(left.dtype, right.dtype)
    for n, term in ((left, right), (right, left)):
        modulates = _is_open(n, Normalised) and n.scale is not None and n.shift is None
        if modulates and (shift := _broadcast(settle(_uncast(term)), n)) is not None:
            return n.but(dtype, n.scale, shift)
    if left.shape != right.shape or left.device != right.device:
        return settle(left) + settle(right)
    branch, residual = (left, right) if _is_open(_uncast(left), Gated) else (right, left)
    branch, residual = _uncast(branch), settle(_uncast(residual))
    if _is_open(branch, Gated):
        return Sum(branch.like, branch.gate, residual, dtype)
    return Sum(settle(branch), None, residual, dtype)


def cast(value: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    dtype = _target(value, method, [*args, *kwargs.values()]) if _is_float(value) else None
    if dtype is not None and dtype == value.dtype:
        return value
    if dtype is not None and _is_open(value, Normalised):
        return value.but(dtype, value.scale, value.shift)
    if dtype == torch.float32:
        return Widened(value)
    if _is_open(value, Sum) and dtype == value.like.dtype == value.residual.dtype:
        return Sum(value.like, value.gate, value.residual, dtype)
    return getattr(settle(value), method)(*[settle(argument) for argument in args], **kwargs)


def _target(value: Any, method: str, arguments: list[Any]) -> Any:
    """The dtype, if a cast changes nothing else."""
    if method == "float":
        return None if arguments else torch.float32
    wanted = arguments[0] if len(arguments) == 1 else None
    if isinstance(wanted, (Tensor, Pending)) and wanted.device == value.device:
        wanted = wanted.dtype
    return wanted if isinstance(wanted, torch.dtype) and wanted in FLOAT_DTYPES else None


class Helper:
    """A function or a method that modulates its argument."""

    def __init__(self, original: Any, rewritten: Any, owner: str) -> None:
        self._original, self._rewritten, self._owner = original, rewritten, owner

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # First, since traced by PyTorch 2.11 a method `is` its function.
        if function_of(function) is self._original:
            return self._rewritten(function.__self__, *args, **kwargs)
        if function is self._original:
            return self._rewritten(*args, **kwargs)
        warn_of_fallback(self._owner, CHANGED)
        return function(*[settle(argument) for argument in args], **kwargs)
