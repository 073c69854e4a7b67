"""Activations, gated or not."""
