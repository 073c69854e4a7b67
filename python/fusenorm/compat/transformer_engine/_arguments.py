"""From Transformer Engine's keyword arguments to those of `fusenorm.nn`."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fusenorm._base import checks
from fusenorm.nn._base import chosen_dtype

# Features that we lack, each with the value that turns it off.
_OFF: dict[str, object] = {
    "activation_params": None,
    "alibi_slopes": None,
    "amax_reduction_group": None,
    "apply_residual_connection_post_layernorm": False,
    "attention_type": "self",
    "bottom_right_diagonal": None,
    "calibrating": False,
    "core_attention_bias": None,
    "core_attention_bias_type": "no_bias",
    "cu_seqlens_kv": None,
    "cu_seqlens_q": None,
    "distribute_saved_activations": False,
    "drop_path_rate": 0.0,
    "encoder_output": None,
    "fp8_group": None,
    "fp8_recipe": None,
    "fuse_wgrad_accumulation": False,
    "get_rng_state_tracker": None,
    "inference_params": None,
    "interleaved": False,
    "layer_type": "encoder",
    "output_layernorm": False,
    "parallel_attention_mlp": False,
    "parallel_mode": None,
    "return_layernorm_output": False,
    "rotary_pos_interleaved": False,
    "sequence_parallel": False,
    "set_parallel_mode": False,
    "softcap": 0.0,
    "softmax_type": "vanilla",
    "tp_group": None,
    "tp_size": 1,
}
# These change no result: they label a layer, or tune its caches, memory and multiprocessors.
_HINTS = (
    "layer_number",
    "name",
    "seq_length",
    "micro_batch_size",
    "sm_margin",
    "is_first_microbatch",
    "checkpoint_core_attention",
    "fast_zero_fill",
)


def supported(options: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The options among `known`. Any other must ask for nothing."""
    for name, value in options.items():
        if name in known or name in _HINTS:
            continue
        if name not in _OFF:
            raise TypeError(f"{name}: fusenorm does not support this argument")
        if isinstance(value, Tensor) or value != _OFF[name]:
            expected = f"{_OFF[name]!r}, since fusenorm does not support it"
            raise checks.wrong_value(name, expected, repr(value))
    return {name: value for name, value in options.items() if name in known}


def used_mask(mask: Tensor | None, mask_type: str, x: Tensor) -> Tensor | None:
    """Only the mask types that need a mask look at one, which may be `[queries, keys]`.

    The first two dimensions of x are the batch and the sequence, in either order.
    """
    if "padding" not in mask_type and mask_type != "arbitrary":
        return None
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return mask
    if "padding" in mask_type and len(mask) > 1 and x.shape[:2] == (len(mask), len(mask)):
        expected = (
            "4 dimensions, since the batch size equals the length: mask[:, None, None] for "
            "[batch, keys], or mask[None, None] for [queries, keys]"
        )
        raise checks.wrong_value("attention_mask", expected, list(mask.shape))
    return mask[None, None]


def translated(module: type | Collection[str], options: dict[str, Any]) -> dict[str, Any]:
    """The options that the module takes, or that are named, with the default device."""
    known = inspect.signature(module).parameters if isinstance(module, type) else module
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return {"device": device, **supported(options, known)}


def norm_arguments(
    module: type, shape: int | Sequence[int] | None, options: dict[str, Any]
) -> dict[str, Any]:
    alias = options.pop("hidden_size", None)
    if (shape is None) == (alias is None):
        raise TypeError("normalized_shape: expected either it or its alias hidden_size")
    options["dtype"] = chosen_dtype(options.get("dtype"), options.pop("params_dtype", None))
    return translated(module, {**options, "normalized_shape": alias if shape is None else shape})
