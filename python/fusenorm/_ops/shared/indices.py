"""What the routing of experts and their matmuls share."""

from typing import Annotated

import torch
from torch import Tensor

Indices = Annotated[Tensor, "constant", "contiguous"]


def running_counts(values: Tensor, end: int) -> Tensor:
    """For each number below `end`, how many values are at most it. They lie in 0 to `end`."""
    counts = values.new_zeros(end + 1).scatter_add(0, values.long(), torch.ones_like(values))
    return counts.cumsum(0)[:end]
