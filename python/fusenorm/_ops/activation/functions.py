"""The activations."""

from collections.abc import Callable
from typing import Any, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from fusenorm._base.formats import Cast, Quantized
from fusenorm._dispatch.op import operation
from fusenorm._ops.activation.kernels import GELU as GELU
from fusenorm._ops.activation.kernels import GELU_TANH as GELU_TANH
from fusenorm._ops.activation.kernels import RELU as RELU
from fusenorm._ops.activation.kernels import RELU_SQUARED as RELU_SQUARED
from fusenorm._ops.activation.kernels import SILU as SILU
from fusenorm._ops.activation.kernels import Activation, ActivationGradientsAndResult


class _Options(TypedDict, total=False):
    limit: float | None
    up_offset: float
    interleaved: bool
    round_activation: bool
    counts: Tensor | None
    backend: str | None


class _SiluOptions(_Options, total=False):
    alpha: float


@overload
def silu_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    **options: Unpack[_SiluOptions],
) -> Tensor: ...
@overload
def silu_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: Cast,
    out: Quantized | None = ...,
    **options: Unpack[_SiluOptions],
) -> Quantized: ...
@operation(Activation, kind=SILU)
def silu_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    interleaved: bool = False,
    round_activation: bool = False,
    counts: Tensor | None = None,
    quant: Cast | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Tensor | Quantized:
    """Return `silu(gate) * up`.

    Args:
        x: The gate if `up` is given. Otherwise `[..., 2d]`: the gate, then up.
        up: x's shape and dtype.
        limit: Clamp the gate from above, before the activation, and up from both sides.
        alpha: Take `gate * sigmoid(alpha * gate)` for the activation.
        up_offset: Add this to up, after the clamp.
        interleaved: A packed x has the gate in its even columns, and up in the odd ones.
        round_activation: Round the activation to x's dtype before the product.
        counts: int32 `[E]`, for an x of `[E, T, width]`. Only each expert's first so many rows are
            read or written, and it has column-major scales of its own. For inference.
        quant: Return a `Quantized`. For inference, unless it has `keep_unquantized`.
        out: Write the result here and return it. For inference.
        backend: A back end's name. It is an error if that one cannot take the call.
    """


@overload
def gelu_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def gelu_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: Cast,
    out: Quantized | None = ...,
    **options: Unpack[_Options],
) -> Quantized: ...
@operation(Activation, kind=GELU)
def gelu_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    round_activation: bool = False,
    counts: Tensor | None = None,
    quant: Cast | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Tensor | Quantized:
    """Return `gelu(gate) * up`, in the erf form. See `silu_and_mul` for the arguments."""


@overload
def gelu_tanh_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: None = None,
    out: Tensor | None = ...,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def gelu_tanh_and_mul(
    x: Tensor,
    up: Tensor | None = ...,
    *,
    quant: Cast,
    out: Quantized | None = ...,
    **options: Unpack[_Options],
) -> Quantized: ...
@operation(Activation, kind=GELU_TANH)
def gelu_tanh_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    round_activation: bool = False,
    counts: Tensor | None = None,
    quant: Cast | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Tensor | Quantized:
    """Return `gelu(gate) * up`, in the tanh form. See `silu_and_mul` for the arguments."""


GATED: dict[int, Callable[..., Any]] = {
    SILU: silu_and_mul,
    GELU: gelu_and_mul,
    GELU_TANH: gelu_tanh_and_mul,
}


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
    quant: Cast,
    out: Quantized | None = ...,
    backend: str | None = ...,
) -> Quantized: ...
@operation(Activation, kind=GELU_TANH, gated=False)
def bias_gelu(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    quant: Cast | None = None,
    out: Tensor | Quantized | None = None,
    backend: str | None = None,
) -> Tensor | Quantized:
    """Return `gelu(x + bias)`, in the tanh form. The options are those of `silu_and_mul`."""


@operation(Activation)
def activation(
    x: Tensor,
    kind: int,
    gated: bool,
    up: Tensor | None = None,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    quant: Cast | None = None,
) -> Any:
    """Any of the kernels' activations, gated or not."""


@operation(ActivationGradientsAndResult, gated=True, want_dx=True)
def gated_backward(
    dy: Tensor, x: Tensor, up: Tensor | None, kind: int, limit: float | None, want_dup: bool
) -> tuple[Tensor, ...]:
    """The gradients of x and, if wanted, of up; then the activation's result."""
