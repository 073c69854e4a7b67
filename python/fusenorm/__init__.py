"""Fused normalisation, gated-activation and FP8 kernels that give the same bits everywhere."""

import typing

from fusenorm import _C, nn, ops
from fusenorm._activations import bias_gelu, gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from fusenorm._casts import dequantize, quantize
from fusenorm._fp8 import Fp8, Quantized
from fusenorm._model_ops import gated_rms_norm, qk_norm_rope
from fusenorm._norms import add_layer_norm, add_rms_norm, l2_norm, layer_norm, rms_norm
from fusenorm._steering import trace
from fusenorm.nn._fp8_gemm import fp8_autocast

if typing.TYPE_CHECKING:
    from fusenorm._patch import patch, unpatch
else:

    def __getattr__(name: str) -> object:
        """`patch` loads on first use, since it would add half to the import time."""
        if name not in ("patch", "unpatch"):
            raise AttributeError(f"module 'fusenorm' has no attribute {name!r}")
        from fusenorm import _patch

        return getattr(_patch, name)


__version__: str = _C.version()

__all__ = [
    "Fp8",
    "Quantized",
    "add_layer_norm",
    "add_rms_norm",
    "bias_gelu",
    "dequantize",
    "fp8_autocast",
    "gated_rms_norm",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "l2_norm",
    "layer_norm",
    "nn",
    "ops",
    "patch",
    "qk_norm_rope",
    "quantize",
    "rms_norm",
    "silu_and_mul",
    "trace",
    "unpatch",
]
