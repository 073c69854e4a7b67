"""One `Op` for each operation, to inspect, steer and extend its back ends."""

from fusenorm._activations import BIAS_GELU as bias_gelu
from fusenorm._activations import GELU_AND_MUL as gelu_and_mul
from fusenorm._activations import GELU_TANH_AND_MUL as gelu_tanh_and_mul
from fusenorm._activations import SILU_AND_MUL as silu_and_mul
from fusenorm._backends import Backend
from fusenorm._casts import DEQUANTIZE as dequantize
from fusenorm._casts import QUANTIZE as quantize
from fusenorm._model_ops import GATED_RMS_NORM as gated_rms_norm
from fusenorm._model_ops import QK_NORM_ROPE as qk_norm_rope
from fusenorm._norms import ADD_LAYER_NORM as add_layer_norm
from fusenorm._norms import ADD_RMS_NORM as add_rms_norm
from fusenorm._norms import L2_NORM as l2_norm
from fusenorm._norms import LAYER_NORM as layer_norm
from fusenorm._norms import RMS_NORM as rms_norm
from fusenorm._registry import Op

__all__ = [
    "Backend",
    "Op",
    "add_layer_norm",
    "add_rms_norm",
    "bias_gelu",
    "dequantize",
    "gated_rms_norm",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "l2_norm",
    "layer_norm",
    "qk_norm_rope",
    "quantize",
    "rms_norm",
    "silu_and_mul",
]
