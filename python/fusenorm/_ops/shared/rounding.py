"""Roundings that a compiler cannot skip and that autograd passes straight through."""

import torch
from torch import Tensor

from fusenorm._torch import internals


def widened(tensor: Tensor) -> Tensor:
    """Its values in float32, without a gradient."""
    tensor = tensor.detach()
    if (
        tensor.dtype != torch.float32
        and torch.compiler.is_compiling()
        and not internals.is_exporting_onnx()
    ):
        # Inductor drops a cast to 16 bits that is followed by one back, but not across integers.
        tensor = tensor.view(torch.int16).int().short().view(tensor.dtype)
    return tensor.float()


def with_value(tensor: Tensor, value: Tensor) -> Tensor:
    """`value`, with the gradients of `tensor`. The two are so close that this is exact."""
    return tensor - (tensor - value).detach() if _is_differentiated(tensor) else value


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Unlike a plain cast, this does not round the gradient too."""
    return tensor if dtype == torch.float32 else with_value(tensor, widened(tensor.to(dtype)))


def _is_differentiated(tensor: Tensor) -> bool:
    # Neither a tangent nor a gradient behind vmap shows in requires_grad.
    return tensor.requires_grad or internals.in_forward_mode() or internals.is_transformed()
