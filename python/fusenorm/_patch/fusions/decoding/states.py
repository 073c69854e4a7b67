"""The states of a hybrid model's mixers in its cache. They stay where they are, as in stock."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._graphs import Refusal
from fusenorm._torch import internals

_COUNTER = "cumulative_length_linear"  # a tensor on the device, in the releases that have one


class States(NamedTuple):
    """All that a graph fixes of one layer's."""

    kinds: tuple[tuple[torch.Size, torch.dtype] | None, ...]  # the convolution's, the recurrence's
    is_counted: bool


def are_in(layer: Any) -> bool:
    return "conv_states" in layer.__dict__ and any(layer.has_previous_state.values())


def tensors(layer: Any) -> tuple[Tensor | None, Tensor | None]:
    return layer.conv_states[0], layer.recurrent_states[0]


def kind_of(layer: Any, device: torch.device) -> States | None:
    """Raises Refusal for states that the kernels do not take."""
    if not are_in(layer):
        return None
    if layer.record_past or layer.number_of_states != 1:
        raise Refusal("their cache keeps past states for an assistant, or several for a layer")
    for state in (state for state in tensors(layer) if state is not None):
        plain = internals.is_plain(state) and state.dtype in FLOAT_DTYPES
        if not (plain and state.device == device and state.is_contiguous()):
            raise Refusal("their states are on another device, or are no plain dense tensors")
    kinds = [None if state is None else (state.shape, state.dtype) for state in tensors(layer)]
    return States(tuple(kinds), hasattr(layer, _COUNTER))


def addresses(layer: Any) -> list[int]:
    found = tensors(layer) if are_in(layer) else (None, None)
    return [0 if state is None else state.data_ptr() for state in found]


def count_a_token(layers: list[Any]) -> None:
    if counters := [layer.__dict__[_COUNTER] for layer in layers if _COUNTER in layer.__dict__]:
        internals.add_each(counters, [1] * len(counters))  # type: ignore[list-item]
