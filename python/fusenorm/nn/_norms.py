"""The norm modules."""

import abc
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fusenorm._base import checks
from fusenorm._ops.norm.functions import add_layer_norm, add_rms_norm, l2_norm, layer_norm, rms_norm

Device = torch.device | str | int | None


def _shape_of(normalized_shape: Any) -> tuple[int, ...]:
    single = not isinstance(normalized_shape, Iterable) or getattr(normalized_shape, "ndim", 1) == 0
    sizes = [normalized_shape] if single else normalized_shape
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise checks.wrong_type("normalized_shape", "an int or ints", normalized_shape) from None
    if not shape or min(shape) < 0:
        raise checks.wrong_value("normalized_shape", "one or more sizes, none negative", shape)
    return shape


class _Norm(Module, abc.ABC):
    weight: Parameter | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None,
        zero_centered_gamma: bool,
        round_before_weight: bool,
        parameters: dict[str, bool],
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        if eps is None:
            eps = torch.finfo(torch.float32).eps  # as in torch.nn, for every dtype that we take
        elif isinstance(eps, numbers.Real) and not isinstance(eps, int):
            eps = float(eps)  # NumPy's
        checks.number("eps", eps, at_least=0)
        checks.flag("zero_centered_gamma", zero_centered_gamma)
        checks.flag("round_before_weight", round_before_weight)
        self.normalized_shape = _shape_of(normalized_shape)
        self.eps = eps
        self.elementwise_affine = parameters["weight"]
        self.zero_centered_gamma = zero_centered_gamma
        self.round_before_weight = round_before_weight
        for name, present in parameters.items():
            values = torch.empty(self.normalized_shape, device=device, dtype=dtype)
            self.register_parameter(name, Parameter(values) if present else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Make the affine step the identity."""
        for name, parameter in self.named_parameters(recurse=False):
            one = name == "weight" and not self.zero_centered_gamma
            torch.nn.init.constant_(parameter, 1.0 if one else 0.0)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """Return y; or with a residual, the norm of `x + residual` and that sum."""
        rank = len(self.normalized_shape)
        if not isinstance(x, Tensor):
            raise checks.wrong_type("x", "a tensor", x)
        if x.shape[-rank:] != self.normalized_shape:
            expected = f"a shape that ends in {list(self.normalized_shape)}"
            raise checks.wrong_value("x", expected, list(x.shape))
        if rank == 1:
            return self._normalise(x, residual, *self._affine())
        checks.like("residual", residual, x, x.dtype, torch.float32)
        others = (None if t is None else t.flatten(-rank) for t in (residual, *self._affine()))
        result = self._normalise(x.flatten(-rank), *others)
        if residual is None:
            return result.unflatten(-1, self.normalized_shape)
        return tuple(tensor.unflatten(-1, self.normalized_shape) for tensor in result)

    def extra_repr(self) -> str:
        flags = [
            name for name in ("zero_centered_gamma", "round_before_weight") if getattr(self, name)
        ]
        always = (
            f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        )
        return ", ".join([always, *(f"{name}=True" for name in flags)])

    def _options(self) -> dict[str, Any]:
        return {
            "weight_offset": 1.0 if self.zero_centered_gamma else 0.0,
            "round_before_weight": self.round_before_weight,
        }

    @abc.abstractmethod
    def _affine(self) -> tuple[Tensor | None, ...]: ...

    @abc.abstractmethod
    def _normalise(self, x: Tensor, residual: Tensor | None, *affine: Tensor | None) -> Any: ...


class RMSNorm(_Norm):
    """`rms_norm` over the trailing `normalized_shape`. It loads `torch.nn.RMSNorm`'s state dicts.

    Args:
        normalized_shape: The sizes of the dimensions that are normalised together.
        eps: Added to the mean of squares. None is float32's epsilon.
        elementwise_affine: Whether there is a weight.
        zero_centered_gamma: Multiply by `1 + weight`, with a weight that starts at zero.
        round_before_weight: Round to x's dtype before the weight, as Hugging Face's Llama does.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-6,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered_gamma: bool = False,
        round_before_weight: bool = False,
    ) -> None:
        rounding = zero_centered_gamma, round_before_weight
        parameters = {"weight": elementwise_affine}
        super().__init__(normalized_shape, eps, *rounding, parameters, device, dtype)

    def _affine(self) -> tuple[Tensor | None, ...]:
        return (self.weight,)

    def _normalise(self, x: Tensor, residual: Tensor | None, *affine: Tensor | None) -> Any:
        if residual is None:
            return rms_norm(x, affine[0], self.eps, **self._options())
        return add_rms_norm(x, residual, affine[0], self.eps, **self._options())


class LayerNorm(_Norm):
    """`layer_norm` over the trailing `normalized_shape`, with `torch.nn.LayerNorm`'s state dict.

    The arguments are those of `RMSNorm`, and `bias`: whether there is one beside the weight.
    """

    bias: Parameter | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered_gamma: bool = False,
        round_before_weight: bool = False,
    ) -> None:
        rounding = zero_centered_gamma, round_before_weight
        parameters = {"weight": elementwise_affine, "bias": elementwise_affine and bias}
        super().__init__(normalized_shape, eps, *rounding, parameters, device, dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"

    def _affine(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias

    def _normalise(self, x: Tensor, residual: Tensor | None, *affine: Tensor | None) -> Any:
        weight, bias = affine
        if residual is None:
            return layer_norm(x, weight, bias, self.eps, **self._options())
        return add_layer_norm(x, residual, weight, bias, self.eps, **self._options())


class L2Norm(Module):
    """`l2_norm` over the last dimension. It has no parameters for `device` and `dtype` to place."""

    def __init__(
        self, eps: float = 1e-6, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        checks.number("eps", eps, at_least=0)
        self.eps = eps

    def reset_parameters(self) -> None:
        """There are none; this is for code that resets every module of a model."""

    def forward(self, x: Tensor) -> Tensor:
        return l2_norm(x, self.eps)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"
