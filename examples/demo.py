"""Patch a pretrained language model, and compare its loss and speed: demo.py [NAME_OR_FOLDER]."""

import collections
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module

import fusenorm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURE: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


def load(name: str, text: str) -> tuple[Any, list[int]]:
    """The model, and the text as its tokens."""
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        if name != MODEL:
            raise SystemExit(f"Could not load {name}: {error}") from None
        print(f"Could not download {MODEL}: {str(error).splitlines()[0]}")
        print("Using its architecture with random weights, and the text's bytes as tokens.")
        config = transformers.LlamaConfig(**ARCHITECTURE)
        return transformers.LlamaForCausalLM(config), list(text.encode())
    print(f"Loaded {name}.")
    return model, tokenizer.encode(text)


def training_step(model: Any, tokens: Tensor) -> tuple[float, Tensor]:
    """The loss, and the gradients of the norms' weights."""
    model.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    gradients = [p.grad for name, p in model.named_parameters() if "norm" in name]
    return loss.item(), torch.cat(gradients).float()


def milliseconds(step: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def timings(model: Any, tokens: Tensor) -> dict[str, float]:
    """Of forward and backward passes: through the norms alone, and through all the layers."""
    norms: list[Module] = [m for name, m in model.named_modules() if name.endswith("norm")]
    batch = tokens.expand(32, -1) if tokens.is_cuda else tokens
    x = model.get_input_embeddings()(batch).detach().requires_grad_()
    chain, size = torch.nn.Sequential(*norms), f"{len(batch)} x {tokens.numel()} tokens"
    return {
        f"The {len(norms)} norms on {size}": milliseconds(lambda: chain(x).backward(x.detach())),
        f"All layers on {size}": milliseconds(
            lambda: model.base_model(inputs_embeds=x)[0].backward(x.detach())
        ),
    }


def main() -> None:
    torch.manual_seed(0)
    gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
    model, ids = load(
        sys.argv[1] if sys.argv[1:] else MODEL,
        (Path(__file__).parents[1] / "README.md").read_text(),
    )
    model.to(device, dtype)
    tokens = torch.tensor([ids[:512]], device=device)

    before, old_gradients = training_step(model, tokens)
    stock_times = timings(model, tokens)
    print(fusenorm.patch(model))
    with fusenorm.trace() as calls:
        after, new_gradients = training_step(model, tokens)
    drift = float((new_gradients - old_gradients).norm() / old_gradients.norm())
    print(
        f"Ran {tokens.numel()} tokens of the README forward and backward, in {dtype} on {device}."
    )
    print(f"Loss of the stock model: {before:.5f}")
    print(f"Loss after patch:        {after:.5f}")
    print(f"The norm weights' gradients differ by {drift:.1e} of their size.")
    routes = collections.Counter(f"{call.backend} by {call._route}" for call in calls)
    print("Back end and route:", ", ".join(f"{way}, {n} calls" for way, n in routes.items()))
    for name, fused in timings(model, tokens).items():
        stock = stock_times[name]
        print(
            f"{name}, forward and backward: {stock:.1f} ms before, {fused:.1f} ms after, "
            f"{stock / fused:.1f} times as fast."
        )
    if abs(after - before) > (5e-3 if gpu else 1e-5) * before:
        raise SystemExit("The losses disagree.")


if __name__ == "__main__":
    main()
