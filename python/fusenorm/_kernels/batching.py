"""The vmap rule of every operator."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusenorm._kernels.results import Role

if TYPE_CHECKING:
    from fusenorm._kernels.kernel import Kernel


def rule(kernel: "Kernel[Any]") -> Callable[..., Any]:
    def batched(info: Any, dims: Sequence[int | None], *values: Any) -> Any:
        size = info.batch_size
        values = tuple(v if d is None else v.movedim(d, 0) for v, d in zip(values, dims, strict=True))
        roles = dict(enumerate(kernel.roles(kernel.unpack(values))))
        stacked = [
            value.expand(size, *value.shape)
            if dim is None and value is not None and roles.get(index) is Role.ROWS
            else value
            for index, (value, dim) in enumerate(zip(values, dims, strict=True))
        ]
        results = kernel.results(kernel.unpack(stacked))
        if all(
            roles.get(index) is Role.ROWS for index, dim in enumerate(dims) if dim is not None
        ) and all(result is None or result.role is Role.ROWS for result in results):
            # The batch is just more rows.
            outputs = kernel.operator(*stacked)
        else:
            calls = [
                kernel.operator(*(v if d is None else v[i] for v, d in zip(values, dims, strict=True)))
                for i in range(size)
            ]
            outputs = _stack(calls)
        if isinstance(outputs, Tensor):
            return outputs, 0
        return outputs, tuple(0 if t.dim() > 1 or t.dtype != torch.bool else None for t in outputs)

    return batched


def _stack(calls: list[Any]) -> Any:
    if isinstance(calls[0], Tensor):
        return torch.stack(calls)
    return tuple(torch.stack(outputs) for outputs in zip(*calls, strict=True))
