"""The operations in plain PyTorch: the contract's rounding points, with PyTorch's order of sums."""
