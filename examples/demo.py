"""Swap fusenorm's norms into a pretrained language model, and compare its loss and speed."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module
from transformers.models.llama.modeling_llama import LlamaRMSNorm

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


def load(text: str) -> tuple[Any, list[int]]:
    """The model, and the text as its tokens."""
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError as error:
        print(f"Could not download {MODEL}: {str(error).splitlines()[0]}")
        print("Using its architecture with random weights, and the text's bytes as tokens.")
        config = transformers.LlamaConfig(**ARCHITECTURE)
        return transformers.LlamaForCausalLM(config), list(text.encode())
    print(f"Loaded {MODEL}.")
    return model, tokenizer.encode(text)


def swap_norms(model: Module) -> dict[Module, Module]:
    """Replace each norm with ours, on the same weight. Returns each old norm's replacement."""
    swapped: dict[Module, Module] = {}
    for name, old in list(model.named_modules()):
        if isinstance(old, LlamaRMSNorm):
            new = fusenorm.nn.RMSNorm(
                old.weight.shape, old.variance_epsilon, round_before_weight=True
            )
            new.weight = old.weight
            model.set_submodule(name, new)
            swapped[old] = new
    return swapped


def training_step(model: Any, tokens: Tensor) -> tuple[float, Tensor]:
    """The loss, and the gradients of the norms' weights."""
    model.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    gradients = [p.grad for name, p in model.named_parameters() if "norm" in name]
    return loss.item(), torch.cat(gradients).float()


def milliseconds(norms: list[Module], x: Tensor) -> float:
    """For a forward and backward pass through all of these norms."""
    times = []
    for _ in range(7):
        start = time.perf_counter()
        y = x
        for norm in norms:
            y = norm(y)
        y.backward(x.detach())
        if x.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main() -> None:
    torch.manual_seed(0)
    gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
    model, ids = load((Path(__file__).parents[1] / "README.md").read_text())
    model.to(device, dtype)
    tokens = torch.tensor([ids[:512]], device=device)

    before, old_gradients = training_step(model, tokens)
    swapped = swap_norms(model)
    with fusenorm.trace() as calls:
        after, new_gradients = training_step(model, tokens)
    drift = float((new_gradients - old_gradients).norm() / old_gradients.norm())
    print(
        f"Ran {tokens.numel()} tokens of the README forward and backward, in {dtype} on {device}."
    )
    print(f"Loss with the stock norms: {before:.5f}")
    print(f"Loss with fusenorm:        {after:.5f}")
    print(f"The norm weights' gradients differ by {drift:.1e} of their size.")
    print(f"Back end: {', '.join({call.backend for call in calls})}, for {len(calls)} norm calls")

    batch = 32 if gpu else 1
    shape = batch, tokens.numel(), model.config.hidden_size
    x = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
    stock, fused = milliseconds(list(swapped), x), milliseconds(list(swapped.values()), x)
    print(
        f"The {len(swapped)} norms on {batch} x {tokens.numel()} tokens, forward and backward: "
        f"{stock:.1f} ms before, {fused:.1f} ms after, {stock / fused:.1f} times as fast."
    )
    if abs(after - before) > (5e-3 if gpu else 1e-5) * before:
        raise SystemExit("The losses disagree.")


if __name__ == "__main__":
    main()
