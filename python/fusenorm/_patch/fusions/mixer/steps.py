"""transformers' functions for one token, in a decoding step whose states are found by address.

They have the parameters of those in forms.py. A call that they cannot take raises Refusal.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._graphs import Refusal
from fusenorm._ops.mixers.recurrence import MOST_WIDTH
from fusenorm._ops.mixers.steps import conv_step, recurrence_step
from fusenorm._patch.fusions.mixer import forms
from fusenorm._patch.fusions.mixer.gates import OTHER_USE, Decay, Described, Rates, Sigmoid


class State(Described):
    """Stands for a state in the cache. Its kernel updates the real one in place.

    Attributes:
        is_advanced: Whether that kernel has run.
        is_apart: Whether, as written, the new state would not be in the cache yet.
    """

    def __init__(self, address: Tensor, shape: torch.Size, dtype: torch.dtype) -> None:
        self._address, self.shape, self.dtype = address, shape, dtype
        self.is_advanced = self.is_apart = False

    def clone(self) -> "State":
        self.is_apart = True
        return self

    def advance(self, *shape: int) -> Tensor:
        """The address, for a kernel that expects that shape."""
        if self.is_advanced or shape != self.shape:
            raise Refusal(OTHER_USE)
        self.is_advanced = True
        return self._address


def convolve(
    hidden_states: Tensor,
    conv_state: State,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: object,
) -> Tensor:
    if hidden_states.shape[2] != 1 or not forms.takes_conv(hidden_states, weight, activation):
        raise Refusal(forms.UNKNOWN)
    x, is_silu = hidden_states[..., 0], forms.ACTIVATIONS[activation] is not None
    address = conv_state.advance(*x.shape, weight.shape[1])
    return conv_step(x, weight, bias, address, state_dtype=conv_state.dtype, silu=is_silu)[
        ..., None
    ]


def _require(fits: bool, state: State, k: Tensor, v: Tensor) -> None:
    floats = state.dtype == torch.float32 and {k.dtype, v.dtype} <= {*FLOAT_DTYPES}
    if not (fits and floats and max(k.shape[-1], v.shape[-1]) <= MOST_WIDTH):
        raise Refusal(forms.UNKNOWN)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor | Decay,
    beta: Tensor | Sigmoid,
    initial_state: State,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, State]:
    state, gates = initial_state, dict[str, Any]()
    _require(
        output_final_state and query.shape[1] == 1 and query.dtype == value.dtype, state, key, value
    )
    if isinstance(g, Decay):
        gates, g = {"log_rates": g.log_rates, "bias": g.bias}, g.steps
    if isinstance(beta, Sigmoid):
        beta, gates["beta_is_logit"] = beta.logits, True
    q, k, v, g, beta = (tensor[:, 0] for tensor in (query, key, value, g, beta))
    address, state.is_apart = state.advance(*v.shape[:2], k.shape[2], v.shape[2]), True
    normalizes = bool(use_qk_l2norm_in_kernel)
    y = recurrence_step(q, k, v, g, address, beta=beta, normalize_qk=normalizes, **gates)
    return y[:, None], state


def scan(
    state: State,
    hidden_states: Tensor,
    dt: Tensor,
    A: Rates,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: object,
) -> Tensor:
    _require(dt_softplus and isinstance(A, Rates), state, B, hidden_states)
    by_head = forms.is_one_a_head(A.logs, 2) and all(
        forms.is_one_a_head(t, 1) for t in (dt, D, dt_bias)
    )
    ranks = [tensor.dim() for tensor in (D, dt_bias) if tensor is not None]
    if not by_head or (dt.dim(), A.logs.dim()) != (3, 3) or any(rank != 2 for rank in ranks):
        raise Refusal(forms.UNKNOWN)
    skip, bias = (None if tensor is None else tensor[:, 0] for tensor in (D, dt_bias))
    address = state.advance(*hidden_states.shape, B.shape[2])
    y = recurrence_step(
        C, B, hidden_states, dt[..., 0], address, log_rates=A.logs[:, 0, 0], bias=bias, skip=skip
    )
    return y if z is None else (y * silu(z)).to(y.dtype)
