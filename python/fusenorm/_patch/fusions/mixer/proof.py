"""Shows that one of transformers' functions computes what our form of it does.

These functions branch on their sizes, so no probe can watch them and cover every call. Instead we
take transformers' own code only, with the parameters that we know. Its results, its writes and its
gradients must then be ours, on inputs that span several of its chunks, with each option on and off.
The borders of a packed batch are among the options: it must ignore them, as we do.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.fusions.mixer import forms, steps
from fusenorm._patch.probing import samples, twins
from fusenorm._patch.probing.watch import tensors_in

Arguments = dict[str, Any]
_Random = Callable[..., Tensor]
_BATCH, _TOKENS, _CHUNK, _HEADS, _KEYS, _VALUES = 2, 11, 4, 4, 8, 6


def _conv(random: _Random, usual: bool, tokens: int = _TOKENS) -> Arguments:
    options = {"bias": random(_KEYS), "activation": "silu"} if usual else {}
    return {
        "hidden_states": 8 * random(_BATCH, _KEYS, tokens),
        "weight": random(_KEYS, 4),
    } | options


def _conv_with_state(random: _Random, usual: bool) -> Arguments:
    return _conv(random, usual, 1 if usual else 2) | {"conv_state": random(_BATCH, _KEYS, 4)}


def _delta_rule(random: _Random, usual: bool) -> Arguments:
    heads = _BATCH, _TOKENS, _HEADS
    size = 1e-3 if usual else 0.3  # where the norm's eps shows
    found = {name: size * random(*heads, _KEYS) for name in ("query", "key")}
    found |= {"value": 30 * random(*heads, _VALUES), "beta": random(*heads).sigmoid()}
    found |= {"g": -random(*heads).square()}
    options = {"initial_state": random(_BATCH, _HEADS, _KEYS, _VALUES), "chunk_size": _CHUNK}
    options |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return found | options if usual else found


def _scan(random: _Random, usual: bool) -> Arguments:
    found: Arguments = {name: random(_BATCH, _TOKENS, 2, _KEYS) for name in "BC"}
    found |= {"hidden_states": 30 * random(_BATCH, _TOKENS, _HEADS, _VALUES), "chunk_size": _CHUNK}
    found |= {"dt": random(_BATCH, _TOKENS, _HEADS), "A": -random(_HEADS).exp()}
    options: Arguments = {"D": random(_HEADS), "dt_bias": random(_HEADS), "dt_softplus": True}
    options |= {"initial_states": random(_BATCH, _HEADS, _VALUES, _KEYS), "dt_limit": (0.2, 1.5)}
    return found | options | {"return_final_states": True} if usual else found


def _scan_one_token(random: _Random, usual: bool) -> Arguments:
    found: Arguments = {name: random(_BATCH, 2, _KEYS) for name in "BC"}
    found["state"] = random(_BATCH, _HEADS, _VALUES, _KEYS)
    found["hidden_states"] = 30 * random(_BATCH, _HEADS, _VALUES)
    found["dt"] = random(_BATCH, _HEADS, 1).expand(-1, -1, _VALUES)
    found["A"] = random(_HEADS, 1, 1).sigmoid().neg().expand(-1, _VALUES, _KEYS)
    options = {name: random(_HEADS, 1).expand(-1, _VALUES) for name in ("D", "dt_bias")}
    options["z"] = random(_BATCH, _HEADS, _VALUES)
    return found | options | {"dt_softplus": True} if usual else found


def _masked(random: _Random, usual: bool) -> Arguments:
    mask = torch.arange(_TOKENS) >= torch.arange(_BATCH)[:, None] + 2
    return {
        "hidden_states": random(_BATCH, _TOKENS, _KEYS),
        "attention_mask": mask if usual else None,
    }


class Form(NamedTuple):
    """Of one of transformers' functions.

    Attributes:
        writes: A state that it updates in place, and so no gradient passes.
        step: What runs instead in a replayed decoding step.
        tokens: If it takes `cuts`: its arguments that have tokens, with the dimension of those. The
            last is what enters the state, and a recurrence's first has the width of the keys.
    """

    operation: str
    function: Callable[..., Any]
    arguments: Callable[[_Random, bool], Arguments]
    writes: str | None = None
    step: Callable[..., Any] | None = None
    tokens: Mapping[str, int] = {}


MASKING = "apply_mask_to_padding_states"
FORMS = {
    "causal_conv1d_fn": Form("causal_conv1d", forms.convolve, _conv, tokens={"hidden_states": 2}),
    "causal_conv1d_update": Form(
        "causal_conv1d", forms.convolve_with_state, _conv_with_state, "conv_state", steps.convolve
    ),
    "torch_chunk_gated_delta_rule": Form(
        "gated_delta_rule",
        forms.delta_rule,
        _delta_rule,
        tokens=dict.fromkeys(("query", "key", "g", "beta", "value"), 1),
    ),
    "torch_recurrent_gated_delta_rule": Form(
        "gated_delta_rule", forms.delta_rule_by_token, _delta_rule, step=steps.delta_rule
    ),
    "mamba2_chunk_scan": Form(
        "gated_scan", forms.scan, _scan, tokens=dict.fromkeys(("B", "C", "dt", "hidden_states"), 1)
    ),
    "mamba2_selective_state_update": Form(
        "gated_scan", forms.scan_one_token, _scan_one_token, "state", steps.scan
    ),
    MASKING: Form("", forms.masked, _masked),
}


def _borders(function: Callable[..., Any]) -> Arguments:
    if all(p.kind != p.VAR_KEYWORD for p in inspect.signature(function).parameters.values()):
        return {}
    numbers = (torch.arange(_TOKENS) >= _CHUNK).int().expand(_BATCH, -1)
    return {"cu_seqlens": torch.tensor([0, _CHUNK, _TOKENS]).int(), "seq_idx": numbers}


def _parameters(function: Callable[..., Any]) -> list[tuple[str, object]]:
    listed = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in listed if p.kind != p.VAR_KEYWORD]


def _outcome(function: Callable[..., Any], form: Form, usual: bool) -> list[object]:
    leaves: list[Tensor] = []

    def random(*shape: int) -> Tensor:
        leaves.append(samples.random(str(len(leaves)), shape).requires_grad_(not form.writes))
        return leaves[-1]

    known = dict(_parameters(function))
    with torch.enable_grad():
        given = {n: value for n, value in form.arguments(random, usual).items() if n in known}
        results = twins.attempt(function, **given, **_borders(function) if usual else {})
        if form.writes:
            return [results, given[form.writes]]
        total = sum((y * samples.random("dy", y.shape)).sum() for y in tensors_in([results]))
        gradients = twins.attempt(torch.autograd.grad, total, leaves, allow_unused=True)
    return [results, *[d if d is None else d.flatten() for d in gradients]]


@functools.lru_cache(maxsize=64)
def prove(name: str, function: FunctionType, *helpers: object) -> None:
    """Raises Mismatch. The verdict holds for as long as the function calls these helpers."""
    form, theirs = FORMS[name], _parameters(function)
    if theirs != _parameters(form.function)[: len(theirs)]:
        raise Mismatch("it has parameters that we do not know")
    for usual in (True, False):
        got, expected = (_outcome(f, form, usual) for f in (form.function, function))
        if not samples.agree(got, expected, within=1e-3):
            raise Mismatch("it computes something that we do not know")
