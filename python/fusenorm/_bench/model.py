"""`fusenorm bench --model`: Qwen3-1.7B's layers with random weights, stock and made faster."""

import copy
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import fusenorm
from fusenorm._bench import steps
from fusenorm._bench.steps import Results, Training

Forward = Callable[[Tensor], Tensor]


def _stock(model: Any) -> Forward:
    return lambda x: model(inputs_embeds=x, use_cache=False).last_hidden_state


def _replace_norms(model: Any, function: Callable[[Tensor, Tensor, float], Tensor]) -> None:
    for norm in model.modules():
        if type(norm) is type(model.norm):
            norm.forward = lambda x, norm=norm: function(x, norm.weight, norm.variance_epsilon)


def _aten(model: Any) -> Forward:
    _replace_norms(model, lambda x, w, eps: torch.nn.functional.rms_norm(x, w.shape, w, eps))
    return _stock(model)


def _liger(model: Any) -> Forward:
    from liger_kernel import ops

    def swiglu(mlp: Any, x: Tensor) -> Any:
        return mlp.down_proj(ops.LigerSiLUMulFunction.apply(mlp.gate_proj(x), mlp.up_proj(x)))

    _replace_norms(
        model,
        lambda x, w, eps: ops.LigerRMSNormFunction.apply(
            x, w, eps, 0.0, "llama", w is not model.norm.weight
        ),
    )
    for layer in model.layers:
        layer.mlp.forward = functools.partial(swiglu, layer.mlp)
    rotation = f"{type(model).__module__}.apply_rotary_pos_emb"
    return mock.patch(rotation, ops.LigerRopeFunction.apply)(_stock(model))


def _compiled(model: Any) -> Forward:
    for layer in model.layers:
        layer.compile(fullgraph=True, dynamic=False)
    return _stock(model)


def _patched(model: Any, then: Callable[[Any], Forward] = _stock) -> Forward:
    if skipped := fusenorm.patch(model).skipped:
        raise ValueError(f"patch left modules of Qwen3 as they were: {skipped}")
    return then(model)


def _build(device: torch.device, dtype: torch.dtype) -> Any:
    try:
        import transformers
    except ImportError:
        raise ValueError("--model needs transformers: pip install transformers") from None
    gpu = device.type == "cuda"
    sizes: dict[str, Any] = {
        "hidden_size": 2048 if gpu else 256,
        "intermediate_size": 6144 if gpu else 768,
        "num_hidden_layers": 28 if gpu else 2,
        "num_attention_heads": 16 if gpu else 2,
        "num_key_value_heads": 8 if gpu else 1,
    }
    with device:
        model: Any = transformers.Qwen3Model(
            transformers.Qwen3Config(vocab_size=1, head_dim=128, **sizes)
        )
    model.embed_tokens = None
    return model.to(dtype)


def run(device: torch.device, dtype: torch.dtype, peers: list[str]) -> tuple[str, Results]:
    ways: dict[str, Callable[[Any], Forward]] = {"stock": _stock}
    ways |= {
        name: way
        for name, way in (("aten", _aten), ("liger", _liger), ("compile", _compiled))
        if name in peers
    }
    ways["fusenorm.patch"] = _patched
    if "compile" in peers:
        ways["fusenorm.patch + compile"] = functools.partial(_patched, then=_compiled)

    stock = _build(device, dtype)
    batch, tokens = (4, 2048) if device.type == "cuda" else (1, 128)
    x, dy = (
        torch.randn(batch, tokens, stock.config.hidden_size, device=device, dtype=dtype)
        for _ in range(2)
    )
    token = x[:1, :1].clone()
    models = {name: copy.deepcopy(stock) for name in ways}
    training = {
        name: Training(model, ways[name](model), x.requires_grad_(), dy)
        for name, model in models.items()
    }
    steps.check(training, 0.1)
    step_times = steps.milliseconds(training, device, 2)
    eager = {
        name: functools.partial(step.forward, token)
        for name, step in training.items()
        if "compile" not in name
    }
    with torch.no_grad():
        token_times = steps.milliseconds(eager, device, 5)
    title = f"{len(stock.layers)} Qwen3 layers {x.shape[-1]} wide, on {batch} x {tokens} tokens"
    return title, {
        name: {
            "step, ms": step_times[name],
            "peak, GiB": step.peak_gib(),
            "one token, ms": token_times.get(name),
        }
        for name, step in training.items()
    }
