"""The vmap rule of every operator."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fusenorm._kernels.results import PER_ROW, Role

if TYPE_CHECKING:
    from fusenorm._kernels.kernel import Kernel


def rule(kernel: "Kernel[Any]", info: Any, dims: Sequence[int | None], *values: Any) -> Any:
    size = info.batch_size
    batched = {index for index, dim in enumerate(dims) if dim is not None}
    values = tuple(v if d is None else v.movedim(d, 0) for v, d in zip(values, dims, strict=True))
    roles = enumerate(kernel.roles(kernel.unpack(values)))
    rows = {index for index, role in roles if role in PER_ROW and values[index] is not None}
    stacked = [v.expand(size, *v.shape) if i in rows - batched else v for i, v in enumerate(values)]
    results = kernel.results(kernel.unpack(stacked))

    if batched <= rows and all(result is None or result.role is Role.ROWS for result in results):
        outputs = kernel.operate(*stacked)  # the batch is just more rows
    else:
        entries = ([v[n] if i in batched else v for i, v in enumerate(values)] for n in range(size))
        calls = [kernel.operate(*entry) for entry in entries]
        outputs = tuple(
            torch.stack(parts) if result else parts[0]
            for result, *parts in zip(results, *calls, strict=True)
        )
    if len(outputs) == 1:
        return outputs[0], 0
    return outputs, tuple(0 if result else None for result in results)
