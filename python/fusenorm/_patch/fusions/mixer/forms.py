"""transformers' functions for hybrid layers, written with our operations.

Each has the parameters of the function that it stands for. For a call that it cannot take, it
changes nothing and returns the reason. `cuts` is our own `cu_seqlens`: transformers' plain
functions ignore theirs, and so do we.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._ops.mixers.conv import MOST_TAPS, causal_conv1d
from fusenorm._ops.mixers.recurrence import MOST_WIDTH, gated_delta_rule, gated_scan
from fusenorm._ops.mixers.scaling import scaled

ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}
_TUNED_WIDTH = 128  # the widest keys that the tensor cores take
_MOST_WALKED = 128  # tokens. On a GPU, PyTorch's chunks overtake a walk by tokens.
UNKNOWN = "a mixer has an option, a dtype or a size that the kernels lack"
UNTUNED = "on a GPU, a long recurrence needs 16 bits and heads of 64 or 128"


def masked(hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
    if attention_mask is None:
        return hidden_states
    return (hidden_states * attention_mask[:, :, None]).to(hidden_states.dtype)


def takes_conv(x: Tensor, weight: Tensor, activation: str | None) -> bool:
    floats = x.dtype in FLOAT_DTYPES and weight.dtype in FLOAT_DTYPES
    return floats and activation in ACTIVATIONS and weight.shape[-1] <= MOST_TAPS


def convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    *,
    cuts: Tensor | None = None,
    **_: object,
) -> Tensor | str:
    if dilation != 1 or not takes_conv(hidden_states, weight, activation):
        return UNKNOWN
    x, activation = hidden_states.mT, ACTIVATIONS[activation]
    return causal_conv1d(x, weight, bias, activation=activation, cu_seqlens=cuts)[0].mT


def convolve_with_state(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: object,
) -> Tensor | str:
    kept = conv_state.shape[-1]  # transformers keeps one more input than it needs
    if kept < weight.shape[-1] - 1 or not takes_conv(hidden_states, weight, activation):
        return UNKNOWN
    line = torch.cat([conv_state.mT, hidden_states.mT], 1)
    y = causal_conv1d(line, weight, bias, activation=ACTIVATIONS[activation])[0]
    conv_state.copy_(line[:, -kept:].mT)
    return y[:, kept:].mT.to(hidden_states.dtype)


def is_tuned(key_width: int, value_width: int) -> bool:
    """Whether the tensor cores take such heads."""
    return key_width in (64, _TUNED_WIDTH) and value_width % 64 == 0


def scanned_width(width: int) -> int:
    """The rows of a state never meet, so a wide one is scanned in two halves."""
    return _TUNED_WIDTH if width == 2 * _TUNED_WIDTH else width


def _refusal(q: Tensor, k: Tensor, v: Tensor, cuts: Tensor | None) -> str | None:
    widths = q.shape[3], v.shape[3]
    if not (q.dtype == k.dtype == v.dtype and q.dtype in FLOAT_DTYPES) or max(widths) > MOST_WIDTH:
        return UNKNOWN
    is_slow = q.is_cuda and (q.dtype == torch.float32 or not is_tuned(*widths))
    return UNTUNED if is_slow and cuts is None and q.shape[1] > _MOST_WALKED else None


def delta_rule_by_token(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cuts: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, Tensor | None] | str:
    if reason := _refusal(query, key, value, cuts):
        return reason
    state = None if initial_state is None else initial_state.to(value.device, torch.float32)
    normalizes = bool(use_qk_l2norm_in_kernel)
    y, state = gated_delta_rule(
        query, key, value, g, beta, normalize_qk=normalizes, state=state, cu_seqlens=cuts
    )
    return y, state if output_final_state else None


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cuts: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, Tensor | None] | str:
    options = initial_state, output_final_state, use_qk_l2norm_in_kernel
    return delta_rule_by_token(query, key, value, g, beta, *options, cuts=cuts)


def _steps(dt: Tensor, bias: Tensor | None, by_softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return softplus(dt) if by_softplus else dt


def _scanned(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor | None,
    cuts: Tensor | None,
) -> tuple[Tensor, Tensor] | str:
    """In Mamba2's terms."""
    parts = b.shape[3] // scanned_width(b.shape[3])
    queries, keys = (c.chunk(2, -1), b.chunk(2, -1)) if parts == 2 else ((c,), (b,))
    if reason := _refusal(queries[0], keys[0], x, cuts):
        return reason
    v, g = scaled(x, dt), a.float() * dt
    if state is not None:
        state = state.to(x.device, torch.float32).mT
    if parts == 1:
        y, state = gated_scan(c, b, v, g, state=state, cu_seqlens=cuts)
        return y, state.mT
    states = (None, None) if state is None else state.chunk(2, -2)
    left, right = (
        gated_scan(queries[i], keys[i], v, g, state=states[i], cu_seqlens=cuts) for i in range(2)
    )
    return left[0] + right[0], torch.cat([left[1].mT, right[1].mT], -1)


def scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    *,
    cuts: Tensor | None = None,
    **_: object,
) -> Any:
    dt = _steps(dt, dt_bias, dt_softplus).clamp(dt_limit[0], dt_limit[1])
    found = _scanned(hidden_states, dt, A, B, C, initial_states, cuts)
    if isinstance(found, str):
        return found
    # In x's dtype, as from mamba-ssm's kernel, whose place this function takes in transformers.
    y = found[0] if D is None else scaled(hidden_states, D.float().expand(dt.shape), found[0])
    return (y, found[1].contiguous()) if return_final_states else y


def is_one_a_head(tensor: Tensor | None, dims: int) -> bool:
    """Whether it was expanded along its last dimensions."""
    if tensor is None:
        return True
    return all(tensor.stride(d) == 0 or tensor.shape[d] == 1 for d in range(-dims, 0))


def scan_one_token(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: object,
) -> Tensor | str:
    by_head = is_one_a_head(dt, 1) and is_one_a_head(A, 2) and is_one_a_head(dt_bias, 1)
    if not by_head or (dt.dim(), A.dim(), state.dim()) != (3, 3, 4):
        return UNKNOWN
    dt = _steps(dt[:, None, :, 0], None if dt_bias is None else dt_bias[..., 0], dt_softplus)
    found = _scanned(hidden_states[:, None], dt, A[:, 0, 0], B[:, None], C[:, None], state, None)
    if isinstance(found, str):
        return found
    state.copy_(found[1])
    y = found[0][:, 0]
    y = y if D is None else y.addcmul(D, hidden_states)
    return (y if z is None else y * silu(z)).to(hidden_states.dtype)
