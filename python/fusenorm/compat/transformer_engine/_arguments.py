"""From Transformer Engine's keyword arguments to those of `fusenorm.nn`."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch

from fusenorm._base import checks
from fusenorm.nn._base import chosen_dtype

# Features that we lack, each with the value that turns it off.
_OFF: dict[str, object] = {
    "apply_residual_connection_post_layernorm": False,
    "calibrating": False,
    "drop_path_rate": 0.0,
    "fp8_group": None,
    "fp8_recipe": None,
    "fuse_wgrad_accumulation": False,
    "get_rng_state_tracker": None,
    "interleaved": False,
    "layer_type": "encoder",
    "output_layernorm": False,
    "parallel_attention_mlp": False,
    "parallel_mode": None,
    "rotary_pos_interleaved": False,
    "sequence_parallel": False,
    "set_parallel_mode": False,
    "tp_group": None,
    "tp_size": 1,
}
# These change no result: they label a layer, warm up compiled code, or leave multiprocessors free.
_HINTS = ("layer_number", "name", "seq_length", "micro_batch_size", "sm_margin")


def supported(options: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The options among `known`. Any other must ask for nothing."""
    for name, value in options.items():
        if name in known or name in _HINTS:
            continue
        if name not in _OFF:
            raise TypeError(f"{name}: fusenorm does not support this argument")
        if value != _OFF[name]:
            expected = f"{_OFF[name]!r}, since fusenorm does not support it"
            raise checks.wrong_value(name, expected, repr(value))
    return {name: value for name, value in options.items() if name in known}


def translated(module: type, options: dict[str, Any]) -> dict[str, Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return {"device": device, **supported(options, inspect.signature(module).parameters)}


def norm_arguments(
    module: type, shape: int | Sequence[int] | None, options: dict[str, Any]
) -> dict[str, Any]:
    alias = options.pop("hidden_size", None)
    if (shape is None) == (alias is None):
        raise TypeError("normalized_shape: expected either it or its alias hidden_size")
    options["dtype"] = chosen_dtype(options.get("dtype"), options.pop("params_dtype", None))
    return translated(module, {**options, "normalized_shape": alias if shape is None else shape})
