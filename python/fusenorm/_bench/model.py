"""`fusenorm bench --model`: Qwen3-1.7B's layers with random weights, stock and made faster."""

import copy
import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import fusenorm
from fusenorm._bench import steps
from fusenorm._bench.steps import Results, Training

Forward = Callable[[Tensor], Tensor]
_Ways = dict[str, Callable[[Any], Forward]]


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


def _build(device: torch.device, layers: int, width: int) -> Any:
    import transformers

    sizes: dict[str, Any] = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 128,
        "num_key_value_heads": width // 256,
    }
    with device:
        model: Any = transformers.Qwen3Model(
            transformers.Qwen3Config(vocab_size=1, head_dim=128, **sizes)
        )
    model.embed_tokens = None
    return model


def _with_lora(model: Any) -> Any:
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).get_base_model()


def _sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _time_work(stock: Any, ways: _Ways, x: Tensor, autocast: torch.dtype | None) -> Results:
    context: Any = torch.autocast(x.device.type, autocast) if autocast else lambda forward: forward
    models = {name: _sharing_weights(stock) for name in ways}
    dy, token = torch.randn_like(x), x[:1, :1].clone()
    training = {
        name: Training(model, context(ways[name](model)), x.requires_grad_(), dy)
        for name, model in models.items()
    }
    steps.check(training, 0.1)
    step_times = steps.milliseconds(training, x.device, 2)
    eager = {
        name: functools.partial(step.forward, token)
        for name, step in training.items()
        if "compile" not in name and autocast is None
    }
    with torch.no_grad():
        token_times = steps.milliseconds(eager, x.device, 5) if eager else {}
    return {
        name: {
            "step, ms": step_times[name],
            "kept, GiB": step.kept_gib(),
            "peak, GiB": step.peak_gib(),
            "one token, ms": token_times.get(name),
        }
        for name, step in training.items()
    }


def _seconds_to_patch() -> float:
    """The first call of a process, when no verdict is known yet."""
    model = _build(torch.device("meta"), 80, 8192)
    start = time.perf_counter()
    fusenorm.patch(model)
    return time.perf_counter() - start


def run(device: torch.device, dtype: torch.dtype, peers: list[str]) -> tuple[str, Results]:
    if not importlib.util.find_spec("transformers"):
        raise ValueError("--model needs transformers: pip install transformers")
    ways: _Ways = {"stock": _stock}
    ways |= {
        name: way
        for name, way in (("aten", _aten), ("liger", _liger), ("compile", _compiled))
        if name in peers
    }
    ways["fusenorm.patch"] = _patched
    if "compile" in peers:
        ways["fusenorm.patch + compile"] = functools.partial(_patched, then=_compiled)

    seconds = _seconds_to_patch()
    layers, width, batch, tokens = (
        (28, 2048, 4, 2048) if device.type == "cuda" else (2, 256, 1, 128)
    )
    narrow = torch.bfloat16 if dtype == torch.float32 else dtype
    results: Results = {}
    works = [("", dtype, None), ("autocast", torch.float32, narrow)]
    works += [("LoRA", dtype, narrow)] if importlib.util.find_spec("peft") else []
    for work, weights, autocast in works:
        torch.compiler.reset()
        stock = _build(device, layers, width).to(weights)
        x = torch.randn(batch, tokens, width, device=device, dtype=weights)
        timed = _time_work(_with_lora(stock) if work == "LoRA" else stock, ways, x, autocast)
        results |= {f"{work}: {name}" if work else name: row for name, row in timed.items()}
    return (
        f"{layers} Qwen3 layers {width} wide, on {batch} x {tokens} tokens. "
        f"Patching 80 layers 8192 wide takes {seconds:.1f} s"
    ), results
