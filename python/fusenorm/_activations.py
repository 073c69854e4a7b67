"""The activations. Each is computed in float32 and rounded once."""

from typing import Any, overload

from torch import Tensor

from fusenorm._families.activation import ACTIVATIONS
from fusenorm._fp8 import Fp8, Quantized
from fusenorm._native.activation import GELU, GELU_TANH, SILU
from fusenorm._registry import Op


@overload
def silu_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    limit: float | None = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def silu_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: Fp8,
    out: Quantized | None = ...,
    limit: float | None = ...,
    backend: str | None = ...,
) -> Quantized: ...
def silu_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    limit: float | None = None,
    quant: Fp8 | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Any:
    """Return `silu(gate) * up`.

    Args:
        x: The gate if `up` is given. Otherwise `[..., 2d]`: the gate, then up.
        up: x's shape and dtype.
        limit: Clamp the gate from above, before the activation, and up from both sides.
        quant: Return a `Quantized`. For inference, unless it has `keep_unquantized`.
        out: Write the result here and return it. For inference.
        backend: A back end's name. It is an error if that one cannot take the call.
    """
    call = (x, up, None, SILU, True, limit, quant, out)
    return SILU_AND_MUL._dispatch(call, backend)


@overload
def gelu_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    limit: float | None = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def gelu_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: Fp8,
    out: Quantized | None = ...,
    limit: float | None = ...,
    backend: str | None = ...,
) -> Quantized: ...
def gelu_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    limit: float | None = None,
    quant: Fp8 | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Any:
    """Return `gelu(gate) * up`, in the erf form. The arguments are those of `silu_and_mul`."""
    call = (x, up, None, GELU, True, limit, quant, out)
    return GELU_AND_MUL._dispatch(call, backend)


@overload
def gelu_tanh_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    limit: float | None = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def gelu_tanh_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: Fp8,
    out: Quantized | None = ...,
    limit: float | None = ...,
    backend: str | None = ...,
) -> Quantized: ...
def gelu_tanh_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    limit: float | None = None,
    quant: Fp8 | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Any:
    """Return `gelu(gate) * up`, in the tanh form. The arguments are those of `silu_and_mul`."""
    call = (x, up, None, GELU_TANH, True, limit, quant, out)
    return GELU_TANH_AND_MUL._dispatch(call, backend)


@overload
def bias_gelu(
    x: Tensor,
    bias: Tensor | None = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def bias_gelu(
    x: Tensor,
    bias: Tensor | None = ...,
    *,
    quant: Fp8,
    out: Quantized | None = ...,
    backend: str | None = ...,
) -> Quantized: ...
def bias_gelu(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    quant: Fp8 | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Any:
    """Return `gelu(x + bias)`, in the tanh form. The options are those of `silu_and_mul`."""
    call = (x, None, bias, GELU_TANH, False, None, quant, out)
    return BIAS_GELU._dispatch(call, backend)


SILU_AND_MUL = Op(silu_and_mul, ACTIVATIONS, kind=SILU)
GELU_AND_MUL = Op(gelu_and_mul, ACTIVATIONS, kind=GELU)
GELU_TANH_AND_MUL = Op(gelu_tanh_and_mul, ACTIVATIONS, kind=GELU_TANH)
BIAS_GELU = Op(bias_gelu, ACTIVATIONS, kind=GELU_TANH, gated=False)
