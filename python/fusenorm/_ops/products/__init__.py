"""Matmuls in 16 bits or FP8, plain or grouped."""
