"""A folder for each operation: its functions, checks, results, formula and backward pass.

A formula is the operation in plain PyTorch: the contract's rounding points, with PyTorch's order of
sums.
"""
