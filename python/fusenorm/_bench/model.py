"""`fusenorm bench --model`: training steps of Qwen3 models with random weights."""

import functools
import importlib.util
import time
from typing import Any

import torch
from torch import Tensor

import fusenorm
from fusenorm._bench import diffusion_models, model_ways, steps
from fusenorm._bench.steps import Results, Training

_SIZES = {"cuda": (28, 2048, 151936, 4, 2048), "cpu": (2, 256, 4000, 1, 128)}


def _build(device: torch.device, layers: int, width: int, vocabulary: int, experts: bool) -> Any:
    """Qwen3-1.7B, or with experts Qwen3-30B-A3B, at a width of 2048. No vocabulary, no head."""
    import transformers

    sizes = {"num_hidden_layers": layers, "hidden_size": width, "vocab_size": vocabulary or 1}
    if experts:
        sizes |= {"num_attention_heads": width // 64, "num_key_value_heads": -(-width // 512)}
        sizes |= {"num_experts": width // 16, "moe_intermediate_size": 3 * width // 8}
    else:
        sizes |= {"num_attention_heads": width // 128, "num_key_value_heads": width // 256}
        sizes |= {"intermediate_size": 3 * width, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model("qwen3" + "_moe" * experts, head_dim=128, **sizes)
    with device:
        if vocabulary:
            return transformers.AutoModelForCausalLM.from_config(config)
        model = transformers.AutoModel.from_config(config)
    model.embed_tokens = None
    return model


def _with_lora(model: Any) -> Any:
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).get_base_model()


def _time_work(stock: Any, peers: list[str], x: Tensor, autocast: torch.dtype | None) -> Results:
    context: Any = torch.autocast(x.device.type, autocast) if autocast else lambda forward: forward
    ways = model_ways.ways(peers, model_ways.has_head(stock))
    models = {name: steps.sharing_weights(stock) for name in ways}
    dy = torch.randn_like(x) if x.requires_grad else x.new_ones((), dtype=torch.float32)
    training = {
        name: Training(model, context(ways[name](model)), x, dy) for name, model in models.items()
    }
    # A rounding may send a token to another expert.
    steps.check(training, 0.3 if hasattr(stock.config, "num_experts") else 0.1)
    step_times = steps.milliseconds(training, x.device, 2)
    eager = {
        name: functools.partial(step.forward, x.detach()[:1, :1].clone())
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
    model = _build(torch.device("meta"), 80, 8192, 151936, experts=False)
    start = time.perf_counter()
    fusenorm.patch(model)
    return time.perf_counter() - start


def run(
    device: torch.device, dtype: torch.dtype, peers: list[str], with_head: bool
) -> tuple[str, Results]:
    if not importlib.util.find_spec("transformers"):
        raise ValueError("--model needs transformers: pip install transformers")
    seconds = _seconds_to_patch()
    layers, width, vocabulary, batch, tokens = _SIZES[device.type]
    narrow = torch.bfloat16 if dtype == torch.float32 else dtype
    works = [("", dtype, None), ("autocast", torch.float32, narrow)]
    works += [("LoRA", dtype, narrow)] if importlib.util.find_spec("peft") else []
    works += [("experts", dtype, None)] if with_head else []
    results: Results = {}
    for work, weights, autocast in works:
        torch.compiler.reset()
        depth = min(layers, 4) if work == "experts" else layers
        stock = _build(device, depth, width, vocabulary * with_head, work == "experts").to(weights)
        if with_head:
            x = torch.randint(vocabulary, (batch, tokens), device=device)
        else:
            x = torch.randn(batch, tokens, width, device=device, dtype=weights, requires_grad=True)
        timed = _time_work(_with_lora(stock) if work == "LoRA" else stock, peers, x, autocast)
        results |= {f"{work}: {name}" if work else name: row for name, row in timed.items()}
    if with_head and importlib.util.find_spec("diffusers"):
        results |= diffusion_models.run(device, dtype, peers)[1]
    head = f", with a loss over {vocabulary} classes" if with_head else ""
    return (
        f"{layers} Qwen3 layers {width} wide{head}, on {batch} x {tokens} tokens. "
        f"Patching 80 layers 8192 wide takes {seconds:.1f} s"
    ), results
