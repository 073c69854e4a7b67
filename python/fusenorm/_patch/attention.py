"""Attention shaped like that of Hugging Face's Llama: its QK norm and RoPE become one call."""

import contextlib
import dataclasses
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._ops.rope import qk_norm_rope, rope
from fusenorm._patch import forward, probe
from fusenorm._patch.norm import NormPatch
from fusenorm._patch.projections import project

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_NORMS = ("q_norm", "k_norm")
_ARGUMENTS = {"hidden_states", "position_embeddings", "attention_mask"}  # and the cache
_PROBE = "fusenorm_probe"
# The settings that a model may hand its attention function, each with a value that gives it away.
_MARKED = {"scaling": 0.375, "sliding_window": 5, "attn_logit_softcapping": 13.0}
_MARKED_IN_CONFIG = {"sliding_window": 7}


@dataclasses.dataclass(frozen=True)
class AttentionMatch:
    home: str  # the Python module with the model's attention functions
    normalises: bool
    # For each keyword of the attention function: its attribute, and whether that is the config's.
    options: tuple[tuple[str, str, bool], ...]
    cache: str = "past_key_values"  # the parameter's name
    cache_gets_keywords: bool = False  # those of the call, as `kwargs=`
    dtypes: frozenset[torch.dtype] = frozenset(FLOAT_DTYPES)

    def __str__(self) -> str:
        return ("qk_norm_rope" if self.normalises else "RoPE of q and k") + probe.dtype_note(
            set(self.dtypes)
        )


class AttentionPatch(forward.Patch[AttentionMatch]):
    def fused(self, arguments: dict[str, Any]) -> Any:
        module, match = self.module, self.match
        x, tables = arguments.get("hidden_states"), arguments.get("position_embeddings")
        if not (
            isinstance(x, Tensor) and isinstance(tables, (tuple, list)) and self._covers(x, tables)
        ):
            return None
        q, k, v = [
            heads.unflatten(-1, (-1, module.head_dim))
            for heads in project(x, (module.q_proj, module.k_proj, module.v_proj))
        ]
        q, k, v = [tensor.transpose(1, 2) for tensor in (*self._rotated(q, k, *tables), v)]
        options = {name: value for name, value in arguments.items() if name not in _ARGUMENTS}
        cache = options.pop(match.cache, None)
        if cache is not None:
            keywords = {"kwargs": options} if match.cache_gets_keywords else {}
            k, v = cache.update(k, v, module.layer_idx, **keywords)

        options = dict(options)  # the cache may have kept them
        options["dropout"] = module.attention_dropout if module.training else 0.0
        for keyword, name, in_config in match.options:
            options[keyword] = getattr(module.config if in_config else module, name, None)
        home = sys.modules[match.home]
        attend = home.ALL_ATTENTION_FUNCTIONS.get_interface(
            module.config._attn_implementation, home.eager_attention_forward
        )
        context, weights = attend(module, q, k, v, arguments.get("attention_mask"), **options)
        return module.o_proj(context.flatten(2).contiguous()), weights

    def _covers(self, x: Tensor, tables: Any) -> bool:
        if (
            x.dim() != 3
            or len(tables) != 2
            or x.dtype not in self.match.dtypes
            or forward.projected_dtype(x) != x.dtype
        ):
            return False
        for table in tables:
            if (
                table.dtype != x.dtype
                or table.dim() != 3
                or table.shape[-1] != self.module.head_dim
                or table.requires_grad
            ):
                return False
        return True

    def _rotated(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if not self.match.normalises:
            return rope(q, k, cos, sin)
        module = self.module
        patches = [forward.bypassable(getattr(module, name), NormPatch) for name in _NORMS]
        for_q, for_k = [None if patch is None else patch.covering(q.dtype, q) for patch in patches]
        if for_q is not None and for_k is not None and for_q[0] == for_k[0]:
            (centred, eps, offset, early), dtype = for_q[0]
            if not centred and dtype == q.dtype:
                return qk_norm_rope(
                    q,
                    k,
                    for_q[1],
                    for_k[1],
                    cos,
                    sin,
                    eps,
                    weight_offset=offset,
                    round_before_weight=early,
                )
        return rope(module.q_norm(q), module.k_norm(k), cos, sin)


def is_candidate(module: Module) -> bool:
    has_projections = all(probe.is_projection(getattr(module, name, None)) for name in _PROJECTIONS)
    return has_projections and "position_embeddings" in forward.parameter_names(module)


def match(module: Any) -> AttentionMatch:
    home = inspect.unwrap(type(module).forward).__module__
    others = {name: child for name, child in module.named_children() if name not in _PROJECTIONS}
    known = all(
        hasattr(sys.modules.get(home), name)
        for name in ("ALL_ATTENTION_FUNCTIONS", "eager_attention_forward")
    )
    cache = _cache_name(module)
    if (
        not known
        or set(forward.parameter_names(module)) != {*_ARGUMENTS, cache}
        or not hasattr(module, "config")
    ):
        raise probe.Mismatch("it does not take the arguments of Llama's attention")
    normalises = all(name in others for name in _NORMS)
    if probe.own_tensors(module) or set(others) - set(_NORMS if normalises else ()):
        raise probe.Mismatch("it has parts that Llama's attention lacks")
    for name in _NORMS if normalises else ():
        patch = forward.installed(others[name])
        if not isinstance(patch, NormPatch) or patch.match.shape not in (None, (module.head_dim,)):
            raise probe.Mismatch(f"its {name} is not a patched norm of one head")

    log: probe.Log = {}
    with _recorded_attention(home, log):
        to_attention, to_cache = _keywords(module, log)
        found = AttentionMatch(
            home, normalises, _options(to_attention), cache, "kwargs" in to_cache
        )
        for training, cached in itertools.product((False, True), repeat=2):
            if where := _difference(module, found, log, torch.float32, training, cached):
                raise probe.Mismatch(f"it differs from Llama's attention in {where}")
        covered = [
            d for d in FLOAT_DTYPES[1:] if not _difference(module, found, log, d, False, True)
        ]
    return dataclasses.replace(found, dtypes=frozenset([torch.float32, *covered]))


def _cache_name(module: Module) -> str:
    names = forward.parameter_names(module)
    return next((name for name in forward.CACHE_NAMES if name in names), "cache")


@contextlib.contextmanager
def _recorded_attention(home: str, log: probe.Log) -> Iterator[None]:
    def answer(module: Module, q: Tensor, *_: Any, **__: Any) -> tuple[Tensor, str]:
        return probe.rows("context", (q.shape[1], q.shape[3]), q.dtype), "weights"

    functions = sys.modules[home].ALL_ATTENTION_FUNCTIONS
    functions[_PROBE] = probe.StandIn("the attention call", log, answer)
    try:
        yield
    finally:
        del functions[_PROBE]


class _Config:
    """A model's config with some values changed."""

    def __init__(self, real: Any) -> None:
        self._real, self._attn_implementation = real, _PROBE

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _set_up(
    module: Any, log: probe.Log, dtype: torch.dtype, training: bool, cached: bool
) -> tuple[Any, dict[str, Any]]:
    stand_ins = {
        name: probe.projection(name, getattr(module, name), log, dtype) for name in _PROJECTIONS
    }
    copy = probe.twin(module, dtype, training, stand_ins)
    copy.config, copy.attention_dropout = _Config(module.config), 0.125
    size = getattr(module, "head_dim", 2)
    update = probe.StandIn("the cache", log, lambda k, v, *_, **__: (k.flip(2), v.flip(2)))
    return copy, {
        "hidden_states": probe.rows("x", (module.q_proj.in_features,), dtype),
        "position_embeddings": tuple(
            probe.random(name, (*probe.TOKENS, size)).sin().to(dtype) for name in ("cos", "sin")
        ),
        "attention_mask": probe.random("mask", (3, 1, 4, 4)),
        _cache_name(module): SimpleNamespace(update=update) if cached else None,
        "position_ids": torch.arange(12).view(probe.TOKENS) << 20,  # some scale q far out
    }


def _keywords(module: Module, log: probe.Log) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the original, with marked settings, passes to its attention function and its cache."""
    copy, arguments = _set_up(module, log, torch.float32, False, True)
    vars(copy).update(_MARKED)
    vars(copy.config).update(_MARKED_IN_CONFIG)
    seen = probe.logged(log, probe.run_original, copy, **arguments)
    uncalled: list[Any] = [((), {})]
    return seen.get("the attention call", uncalled)[0][1], seen.get("the cache", uncalled)[0][1]


def _options(passed: dict[str, Any]) -> tuple[tuple[str, str, bool], ...]:
    sources = {value: (name, False) for name, value in _MARKED.items()}
    sources |= {value: (name, True) for name, value in _MARKED_IN_CONFIG.items()}
    return tuple(
        (keyword, *sources[value])
        for keyword, value in passed.items()
        if isinstance(value, (int, float)) and value in sources
    )


def _difference(
    module: Module,
    found: AttentionMatch,
    log: probe.Log,
    dtype: torch.dtype,
    training: bool,
    cached: bool,
) -> str | None:
    copy, arguments = _set_up(module, log, dtype, training, cached)
    expected = probe.logged(log, probe.run_original, copy, **arguments)
    return probe.first_difference(
        probe.logged(log, AttentionPatch(copy, found).fused, arguments), expected
    )
