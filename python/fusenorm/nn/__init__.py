"""Modules on the fused kernels."""

from fusenorm.nn._linear import LayerNormLinear, LayerNormMLP, Linear
from fusenorm.nn._norms import L2Norm, LayerNorm, RMSNorm
from fusenorm.nn._transformer import TransformerLayer

__all__ = [
    "L2Norm",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "RMSNorm",
    "TransformerLayer",
]

# Pickled models name these classes, so they name the public place, which will not move.
for _name in __all__:
    globals()[_name].__module__ = __name__
