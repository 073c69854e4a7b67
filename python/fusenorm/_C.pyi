# The binding, src/python. Integers stand for the enumerations in include/fusenorm.
from typing import Any, TypeAlias

from torch import Tensor

# data, scales, their buffer's bytes, group, power_of_two, layout, fixed_scale, min_amax
Fp8Tensor: TypeAlias = tuple[Tensor, Tensor, int, int, bool, int, bool, float]

class TooManyStrides(ValueError): ...

def norm_forward(
    kind: int,
    x: Tensor,
    x2: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    x_scale: float | None,
    weight_offset: float,
    out_scale: float,
    round_before_weight: bool,
    round_sum: bool,
    y: Tensor | None,
    fp8: Fp8Tensor | None,
    out_dtype: int | None,
    new_residual: Tensor | None,
    statistics: Tensor | None,
    /,
) -> None: ...

# Takes a NormCall. Returns its result, NotImplemented if it needs autograd, or None for the
# ordinary way.
def norm_shortcut(*fields: object) -> Any: ...

# Takes `norm_forward`'s arguments up to `round_sum`. Returns y, new residual and statistics.
def norm_training_shortcut(*inputs: object) -> tuple[Tensor, Tensor | None, Tensor]: ...

# Takes and returns what the operator `norm_backward` does; or returns None for the ordinary way.
def norm_backward_shortcut(*values: object) -> tuple[Tensor | None, ...] | None: ...

# None if a call must go through an operator, else whether it needs autograd.
def plain_and_differentiated(*tensors: Tensor | None) -> bool | None: ...
def norm_backward(
    kind: int,
    x: Tensor,
    x2: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: None,
    eps: float,
    x_scale: float | None,
    weight_offset: float,
    out_scale: float,
    round_before_weight: bool,
    round_sum: bool,
    dy: Tensor,
    dnew_residual: Tensor | None,
    statistics: Tensor,
    dx: Tensor | None,
    dresidual: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    dx_scale: float,
    workspace: Tensor | None,
    /,
) -> None: ...

# Both start with RopeInputs' fields. Then come those of RopeOutputs; or of RopeGradients, and a
# workspace.
def rope_forward(*fields: Tensor | float | None) -> None: ...
def rope_backward(*fields: Tensor | float | None) -> None: ...
def gated_norm_forward(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    gate_first: bool,
    group: int,
    round_before_weight: bool,
    y: Tensor | None,
    fp8: Fp8Tensor | None,
    out_dtype: None,
    statistics: Tensor | None,
    /,
) -> None: ...
def gated_norm_backward(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    gate_first: bool,
    group: int,
    round_before_weight: bool,
    dy: Tensor,
    statistics: Tensor,
    dx: Tensor | None,
    dgate: Tensor | None,
    dweight: Tensor | None,
    workspace: Tensor | None,
    /,
) -> None: ...
def activation_forward(
    kind: int,
    gated: bool,
    x: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    limit: float | None,
    y: Tensor | None,
    fp8: Fp8Tensor | None,
    out_dtype: None,
    /,
) -> None: ...
def activation_backward(
    kind: int,
    gated: bool,
    x: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    limit: float | None,
    dy: Tensor,
    dx: Tensor | None,
    dup: Tensor | None,
    dbias: Tensor | None,
    workspace: Tensor | None,
    /,
) -> None: ...
def quantize(x: Tensor, fp8: Fp8Tensor | None, /) -> None: ...
def dequantize(fp8: Fp8Tensor | None, out: Tensor | None, /) -> None: ...
def quantize_tiles(
    x: Tensor,
    data: Tensor | None,
    transposed: Tensor | None,
    scales: Tensor | None,
    per_column: bool,
    min_amax: float,
    /,
) -> None: ...
def workspace_floats(dy: Tensor, sums: int, /) -> int: ...

# Four arguments a tensor: its name, itself, whether it is written, and whether it holds rows.
def check_overlaps(*tensors: str | Tensor | bool) -> None: ...
def backend_variable() -> str: ...
def version() -> str: ...
def cuda_architectures() -> str: ...
def cuda_can_run(device_index: int, /) -> bool: ...
def cpu_instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> bool: ...
