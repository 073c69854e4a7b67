"""To FP8 and back. Neither has a backward pass."""

import torch
from torch import Tensor

from fusenorm._families.cast import Dequantize, DequantizeCall, Quantize, QuantizeCall
from fusenorm._fp8 import Fp8, Quantized
from fusenorm._registry import Op


def quantize(
    x: Tensor,
    quant: Fp8 = Fp8(),  # noqa: B008 (it is frozen)
    *,
    out: Quantized | None = None,
    backend: str | None = None,
) -> Quantized:
    """Cast x to FP8 in groups along its last dimension.

    Args:
        x: float32, float16 or bfloat16. If it needs a gradient, `quant` must keep it unquantized.
        quant: How to quantise.
        out: Write the result here and return it.
        backend: A back end's name. It is an error if that one cannot take the call.
    """
    return QUANTIZE._dispatch(QuantizeCall(x, quant, out), backend)  # type: ignore[no-any-return]


def dequantize(q: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return each FP8 value times its scale, computed in float32 and rounded to `dtype`."""
    return DEQUANTIZE._dispatch(DequantizeCall(q, dtype), None)  # type: ignore[no-any-return]


QUANTIZE = Op(quantize, Quantize())
DEQUANTIZE = Op(dequantize, Dequantize())
