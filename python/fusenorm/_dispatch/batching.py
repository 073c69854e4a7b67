"""The vmap rule of every operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusenorm._dispatch.record import PER_ROW, Call, Role


def rule(record: type[Call], info: Any, dims: Sequence[int | None], *values: Any) -> object:
    size = info.batch_size
    fields = dict(zip(record.names, values, strict=False))
    named = zip(record.names, dims, strict=False)
    batched = {name: fields[name].movedim(dim, 0) for name, dim in named if dim is not None}
    first = record(**fields | {name: _first_entry(tensor) for name, tensor in batched.items()})
    roles, results = first.roles(), first.results()

    def outputs_of(call: Call) -> Sequence[Tensor]:
        returned = record.operator(*[getattr(call, name) for name in record.names])
        return [returned] if isinstance(returned, Tensor) else returned

    if all(roles[n] in PER_ROW for n in batched) and all(
        r.role is Role.ROWS for r in results.values()
    ):
        # The batch is just more rows.
        for name, tensor in first.tensors().items():
            if roles[name] is Role.ROWS and name not in batched:
                batched[name] = tensor.expand(size, *tensor.shape)
            elif roles[name] is Role.SAMPLES and name not in batched:
                batched[name] = tensor[None]
            elif roles[name] is Role.TOKENS and name in batched:
                missing = first.first().dim() - 1 - tensor.dim()
                batched[name] = batched[name][(slice(None), *[None] * missing)]
        outputs = outputs_of(first.replaced(**batched))
    else:
        rest = [first.replaced(**{n: t[i] for n, t in batched.items()}) for i in range(1, size)]
        calls = zip(record.outputs, *map(outputs_of, [first, *rest]), strict=True)
        outputs = [torch.stack(parts)[:size] if n in results else parts[0] for n, *parts in calls]
    if len(outputs) == 1:
        return outputs[0], 0
    return tuple(outputs), tuple(0 if name in results else None for name in record.outputs)


def _first_entry(batch: Tensor) -> Tensor:
    """Or for an empty batch zeros, which give the results their shapes and their history."""
    if len(batch):
        return batch[0]
    return batch.sum(0) if batch.requires_grad else batch.new_zeros(batch.shape[1:])
