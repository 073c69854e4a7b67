"""A folder for each operation: its functions, checks, results, formula and backward pass.

A formula is the operation in plain PyTorch: the contract's rounding points, with PyTorch's order of
sums.
"""

from fusenorm._ops.products import sums as sums  # exported programs may need it before `patch` does
