"""What the layers share: Transformer Engine's parameters, state dicts and handling of inputs."""

import functools
from collections.abc import Callable
from typing import Any, TypedDict, TypeGuard

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fusenorm._base import checks
from fusenorm._torch import internals
from fusenorm.nn._norms import Device
from fusenorm.nn._projection import NormStage, Staged, wanted_cast

Initializer = Callable[[Tensor], object]
Returned = Tensor | tuple[Tensor, ...]

_NORMAL = functools.partial(torch.nn.init.normal_, std=0.023)


class Placement(TypedDict):
    device: Device
    dtype: torch.dtype | None


def _is_new_tensor(values: object, parameter: Tensor) -> TypeGuard[Tensor]:
    if not isinstance(values, Tensor) or values is parameter or values.dim() == 0:
        return False
    return not internals.share_storage(values, parameter)


class LoadsTransformerEngine(Module):
    """Its checkpoints hold FP8 bookkeeping that block scaling has no use for, and empty biases."""

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            name = key.removeprefix(prefix)
            empty = name.endswith("bias") and getattr(self, name, 0) is None
            if name.endswith("_extra_state") or (empty and state_dict[key].numel() == 0):
                del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *rest)


def chosen_dtype(dtype: torch.dtype | None, params_dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is not None and params_dtype not in (None, dtype):
        raise checks.wrong_value("params_dtype", f"None or {dtype}, like dtype", params_dtype)
    return dtype or params_dtype


def in_compute_dtype(x: Tensor, width: int, weight: Tensor) -> Tensor:
    """Check a layer's input. A layer computes in autocast's dtype, or else in its weights'."""
    checks.tensor("input", x, device=weight.device)
    if x.shape[-1] != width:
        raise checks.wrong_value("input", f"a shape that ends in {width}", list(x.shape))
    if internals.is_autocast(x):
        return x.to(torch.get_autocast_dtype(x.device.type))
    if x.dtype != weight.dtype:
        raise TypeError(f"input: expected the weights' {weight.dtype} or autocast, got {x.dtype}")
    return x


def shaped_like(rows: Tensor, x: Tensor) -> Tensor:
    """The inverse of `as_rows`, for any width."""
    return rows.reshape(*x.shape[:-1], rows.shape[-1])


class Layer(LoadsTransformerEngine):
    """Makes parameters and remembers how to initialise them."""

    layer_norm_weight: Parameter
    layer_norm_bias: Parameter | None

    def __init__(self, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._placement: Placement = {"device": device, "dtype": dtype}
        self._initializers: dict[str, Initializer] = {}

    def reset_parameters(self) -> None:
        """Initialise this module's own parameters again."""
        with torch.no_grad():
            for name, initializer in self._initializers.items():
                parameter = getattr(self, name)
                values = initializer(parameter)
                if _is_new_tensor(values, parameter):
                    checks.tensor(
                        "init_method's result",
                        values,
                        dtypes=(values.dtype,),
                        shape=parameter.shape,
                    )
                    parameter.copy_(values)

    def _add(self, name: str, shape: tuple[int, ...], initializer: Initializer | None) -> None:
        """Without an initializer, the parameter is None."""
        if name in self._parameters:
            raise checks.wrong_value(
                "parameters_split", "names that no other parameter has", repr(name)
            )
        if initializer is None:
            self.register_parameter(name, None)
            return
        self.register_parameter(name, Parameter(torch.empty(shape, **self._placement)))
        self._initializers[name] = initializer

    def _add_linear(
        self, prefix: str, shape: tuple[int, int], bias: bool, initializer: Initializer | None
    ) -> None:
        checks.flag("bias", bias)
        self._add(f"{prefix}weight", shape, initializer or _NORMAL)
        self._add(f"{prefix}bias", shape[:1], torch.nn.init.zeros_ if bias else None)

    def _add_norm(self, width: int, eps: float, normalization: str, zero_centered: bool) -> None:
        checks.one_of("normalization", normalization, str, ("LayerNorm", "RMSNorm"))
        checks.number("eps", eps, at_least=0)
        checks.flag("zero_centered_gamma", zero_centered)
        self.eps, self.normalization, self.zero_centered_gamma = eps, normalization, zero_centered
        zeros = torch.nn.init.zeros_
        self._add("layer_norm_weight", (width,), zeros if zero_centered else torch.nn.init.ones_)
        self._add("layer_norm_bias", (width,), zeros if normalization == "LayerNorm" else None)

    def _normalised(self, rows: Tensor, residual: Tensor | None, keep_plain: bool) -> Staged:
        """The norm of `rows + residual`, which is then the first of its sources."""
        rms, quant = self.normalization == "RMSNorm", wanted_cast(keep_plain)
        stage = NormStage(rms, self.eps, 1.0 if self.zero_centered_gamma else 0.0)
        weight, bias = self.layer_norm_weight, self.layer_norm_bias
        affine = (weight,) if rms or bias is None else (weight, bias)
        if residual is None:
            value = stage.apply(rows, *affine, quant=quant)
        else:
            value, rows = stage.add_and_apply(rows, residual, *affine, quant=quant)
        return Staged(value, stage, (rows, *affine))


def returned(y: Tensor, bias: Tensor | None, return_bias: bool, *extras: Tensor) -> Returned:
    """y alone, or in a tuple with the bias that was not added (empty if none) and the extras."""
    if return_bias:
        extras = (y.new_empty((0,)) if bias is None else bias.to(y.dtype), *extras)
    return (y, *extras) if extras else y
