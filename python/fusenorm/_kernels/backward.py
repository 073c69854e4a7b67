"""What the backward kernels share: their workspace, and their own derivatives."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusenorm import _C
from fusenorm._kernels.kernel import Arguments, Kernel
from fusenorm._kernels.results import Tensors


def workspace(dy: Tensor, *sums: Tensor | None) -> Tensor | None:
    count = len([total for total in sums if total is not None])
    return dy.new_empty((_C.workspace_floats(dy, count),), dtype=torch.float32) if count else None


def dtype_if(wanted: bool, tensor: Tensor | None) -> torch.dtype | None:
    return tensor.dtype if wanted and tensor is not None else None


def pulled_back(
    forward: Callable[..., Tensor], inputs: Sequence[Tensor | None], dy: Tensor
) -> Tensors:
    """The float32 gradients of `forward(*inputs)`, which can themselves be differentiated."""
    present = {index: tensor.float() for index, tensor in enumerate(inputs) if tensor is not None}
    places = range(len(inputs))
    (found,) = torch.func.vjp(lambda given: forward(*map(given.get, places)), present)[1](
        dy.float()
    )
    return tuple(map(found.get, places))


class BackwardKernel(Kernel[Arguments]):
    """Second derivatives are rare, and come from differentiating the formula in PyTorch."""

    @abc.abstractmethod
    def formula(self, arguments: Arguments) -> Tensors:
        """Every output in float32, wanted or not, by differentiable operations."""

    def save(self, ctx: Any, values: Sequence[Any], outputs: Tensors) -> None:
        count = len(self.roles(self.unpack(values)))
        ctx.save_for_backward(*values[:count])
        ctx.options = tuple(values[count:])

    def backward(self, ctx: Any, gradients: Tensors) -> Tensors:
        tensors = ctx.saved_tensors
        varied = {i: t for i, t in enumerate(tensors) if ctx.needs_input_grad[i]}
        seeds = {i: g.float() for i, g in enumerate(gradients) if g is not None}
        if not seeds:
            return ()

        def seeded_outputs(inputs: dict[int, Tensor]) -> dict[int, Tensor | None]:
            values = [inputs.get(index, tensor) for index, tensor in enumerate(tensors)]
            outputs = self.formula(self.unpack([*values, *ctx.options]))
            return {index: outputs[index] for index in seeds}

        (found,) = torch.func.vjp(seeded_outputs, varied)[1](seeds)
        return tuple(found.get(index) for index in range(len(tensors)))
