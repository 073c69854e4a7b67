"""`Linear`, `LayerNormLinear` and `LayerNormMLP`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fusenorm._base import checks
from fusenorm._linear.matmuls import as_rows
from fusenorm._ops.activation import functions as kinds
from fusenorm.nn import _base
from fusenorm.nn._base import Initializer, Layer
from fusenorm.nn._norms import Device
from fusenorm.nn._projection import ActivationStage, Staged, project, unstaged, wanted_cast

Split = Sequence[str] | Mapping[str, int] | None

_ACTIVATIONS = {
    "gelu": ActivationStage(kinds.GELU_TANH, False),
    "geglu": ActivationStage(kinds.GELU_TANH, True),
    "silu": ActivationStage(kinds.SILU, False),
    "swiglu": ActivationStage(kinds.SILU, True),
    "relu": ActivationStage(kinds.RELU, False),
    "reglu": ActivationStage(kinds.RELU, True),
    "srelu": ActivationStage(kinds.RELU_SQUARED, False),
    "sreglu": ActivationStage(kinds.RELU_SQUARED, True),
    "qgeglu": ActivationStage(kinds.SILU, True, 1.702),
    "clamped_swiglu": ActivationStage(kinds.SILU, True, 1.702, 7.0, 1.0),
}


def _parts(split: Split, features: int) -> dict[str, int]:
    """The rows of each parameter, by the prefix of its name."""
    if split is None:
        return {"": features}
    if isinstance(split, str) or not split:
        raise checks.wrong_value("parameters_split", "one or more names", repr(split))
    sizes = split if isinstance(split, Mapping) else dict.fromkeys(split, features // len(split))
    if sum(sizes.values()) != features:
        raise checks.wrong_value(
            "parameters_split", f"parts that add up to {features}", dict(sizes)
        )
    parts = {f"{name.rstrip('_')}_": size for name, size in sizes.items()}
    if len(parts) != len(sizes):
        raise checks.wrong_value(
            "parameters_split", "names that differ by more than a final _", list(sizes)
        )
    return parts


class _Projecting(Layer):
    def _add_projection(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        return_bias: bool,
        init_method: Initializer | None,
        split: Split,
    ) -> None:
        checks.size("out_features", out_features)
        checks.flag("return_bias", return_bias)
        self.in_features, self.out_features = in_features, out_features
        self.use_bias, self.return_bias = bias, return_bias
        parts = _parts(split, out_features)
        self._prefixes = tuple(parts)
        for prefix, rows in parts.items():
            self._add_linear(prefix, (rows, in_features), bias, init_method)
        self.reset_parameters()

    def _prepared(self, inp: Tensor) -> Tensor:
        weight = getattr(self, f"{self._prefixes[0]}weight")
        return _base.in_compute_dtype(inp, self.in_features, weight)

    def _project(self, staged: Staged, x: Tensor, *extras: Tensor) -> _base.Returned:
        weights = [getattr(self, f"{prefix}weight") for prefix in self._prefixes]
        bias, *more = [getattr(self, f"{prefix}bias") for prefix in self._prefixes]
        if more and self.use_bias:
            bias = torch.cat([bias, *more])
        y = project(staged, weights, None if self.return_bias else bias, x.dtype)
        return _base.returned(_base.shaped_like(y, x), bias, self.return_bias, *extras)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.use_bias}"


class Linear(_Projecting):
    """`x @ weight.T + bias`, in FP8 under `fp8_autocast`.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether there is a bias.
        return_bias: Return `(y, bias)` without adding the bias.
        init_method: Fills a weight in place, or returns its values. The default is N(0, 0.023).
        parameters_split: Names, or names with row counts, that split the parameters into
            `<name>_weight` and `<name>_bias`.
        params_dtype: Transformer Engine's name for `dtype`.
    """

    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        return_bias: bool = False,
        init_method: Initializer | None = None,
        parameters_split: Split = None,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(device, _base.chosen_dtype(dtype, params_dtype))
        checks.size("in_features", in_features)
        sizes = in_features, out_features
        self._add_projection(*sizes, bias, return_bias, init_method, parameters_split)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """`is_first_microbatch` is a caching hint that changes nothing here."""
        x = self._prepared(inp)
        return self._project(unstaged(as_rows(x)), x)


class LayerNormLinear(_Projecting):
    """A norm, then `Linear`. Backward recomputes the norm's output instead of keeping it.

    The arguments are those of `Linear`, and:

    Args:
        eps: The norm's.
        normalization: "LayerNorm" or "RMSNorm".
        zero_centered_gamma: Multiply by `1 + layer_norm_weight`, which starts at zero.
        return_layernorm_output: Also return the norm's output, last.
    """

    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        bias: bool = True,
        return_bias: bool = False,
        init_method: Initializer | None = None,
        parameters_split: Split = None,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(device, _base.chosen_dtype(dtype, params_dtype))
        checks.size("in_features", in_features)
        self.return_layernorm_output = return_layernorm_output
        self._add_norm(in_features, eps, normalization, zero_centered_gamma)
        sizes = in_features, out_features
        self._add_projection(*sizes, bias, return_bias, init_method, parameters_split)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        x = self._prepared(inp)
        normalised = self._normalised(as_rows(x), None, self.return_layernorm_output)
        extras = [_base.shaped_like(normalised.plain, x)] if self.return_layernorm_output else []
        return self._project(normalised, x, *extras)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, normalization={self.normalization}, eps={self.eps}"


class LayerNormMLP(Layer):
    """A norm, `fc1`, an activation and `fc2`. Backward recomputes the norm and the activation.

    The arguments are those of `LayerNormLinear`, where `return_bias` concerns `fc2_bias`, and:

    Args:
        activation: "gelu" (the tanh form), "silu", "relu" or "srelu"; or a gated "geglu",
            "qgeglu", "swiglu", "clamped_swiglu", "reglu" or "sreglu", for which `fc1_weight` has
            the gate's rows and then up's.
        output_layer_init_method: `init_method` for `fc2_weight`.
    """

    fc1_weight: Parameter
    fc1_bias: Parameter | None
    fc2_weight: Parameter
    fc2_bias: Parameter | None

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *,
        activation: str = "gelu",
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(device, _base.chosen_dtype(dtype, params_dtype))
        checks.size("hidden_size", hidden_size)
        checks.size("ffn_hidden_size", ffn_hidden_size)
        checks.one_of("activation", activation, str, tuple(_ACTIVATIONS))
        checks.flag("return_bias", return_bias)
        self.hidden_size, self.ffn_hidden_size = hidden_size, ffn_hidden_size
        self.activation, self.return_bias = activation, return_bias
        self.return_layernorm_output = return_layernorm_output
        self._add_norm(hidden_size, eps, normalization, zero_centered_gamma)
        inner = ffn_hidden_size * (2 if _ACTIVATIONS[activation].gated else 1)
        self._add_linear("fc1_", (inner, hidden_size), bias, init_method)
        self._add_linear("fc2_", (hidden_size, ffn_hidden_size), bias, output_layer_init_method)
        self.reset_parameters()

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        *,
        _residual: Tensor | None = None,
    ) -> Any:
        """`_residual` is for `TransformerLayer`: it is added first, and the sum returned last."""
        x = _base.in_compute_dtype(inp, self.hidden_size, self.fc1_weight)
        residual = None if _residual is None else as_rows(_residual)
        normalised = self._normalised(as_rows(x), residual, self.return_layernorm_output)
        inner = project(normalised, [self.fc1_weight], self.fc1_bias, x.dtype)
        stage = _ACTIVATIONS[self.activation]
        activated = Staged(stage.apply(inner, quant=wanted_cast()), stage, (inner,))
        bias = None if self.return_bias else self.fc2_bias
        outputs = [project(activated, [self.fc2_weight], bias, x.dtype)]
        if self.return_layernorm_output:
            outputs.append(normalised.plain)
        if residual is not None:
            outputs.append(normalised.sources[0])
        y, *extras = [_base.shaped_like(rows, x) for rows in outputs]
        return _base.returned(y, self.fc2_bias, self.return_bias, *extras)

    def extra_repr(self) -> str:
        return (
            f"{self.hidden_size}, {self.ffn_hidden_size}, activation={self.activation}, "
            f"bias={self.fc1_bias is not None}, normalization={self.normalization}, eps={self.eps}"
        )
