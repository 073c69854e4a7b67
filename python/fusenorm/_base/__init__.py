"""Checks, formats, and what we use of PyTorch's internals."""
