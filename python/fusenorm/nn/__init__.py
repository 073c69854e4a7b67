"""Modules on the fused kernels."""

from fusenorm.nn._norms import L2Norm, LayerNorm, RMSNorm

__all__ = ["L2Norm", "LayerNorm", "RMSNorm"]

# Pickled models name these classes, so they name the public place, which will not move.
for _module in (L2Norm, LayerNorm, RMSNorm):
    _module.__module__ = __name__
