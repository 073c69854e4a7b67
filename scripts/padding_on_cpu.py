"""Time TRL's SFT of a pretrained GPT-2 on paragraphs of Python's manual, stock and patched.

It runs on the CPU, and shows how the time and the memory follow the padding that is dropped.
"""

import statistics
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

import datasets
import torch
import transformers
import trl

import fusenorm

MODEL, ROWS, STEPS = "openai-community/gpt2", 8, 6
WAYS = {"stock": None, 'patch, skip=["padding"]': ["padding"], "patch": []}


def measure(skip: list[str] | None, folder: str) -> tuple[float, ...]:
    """The real tokens' share; and a step's loss, seconds, and MiB kept for backward."""
    texts = [p for text in topics.values() for p in text.split("\n\n") if len(p) > 80]
    settings = trl.SFTConfig(
        folder, use_cpu=True, bf16=False, gradient_checkpointing=False, max_length=256
    )
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    rows = datasets.Dataset.from_dict({"text": texts[:: len(texts) // (ROWS * STEPS)]})
    trainer = trl.SFTTrainer(model, settings, train_dataset=rows)
    if skip is not None:
        fusenorm.patch(trainer, skip=skip)
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    kept: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    found = []
    for start in (0, *range(0, ROWS * STEPS, ROWS)):  # the first one warms up
        batch = trainer.data_collator([trainer.train_dataset[start + i] for i in range(ROWS)])
        kept.clear()
        begin = time.perf_counter()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = trainer.compute_loss(model.eval(), batch)
        loss.backward()
        size = sum(size for place, size in kept.items() if place not in weights) / 2**20
        share = batch["attention_mask"].float().mean().item()
        found.append((share, loss.item(), time.perf_counter() - begin, size))
    return tuple(map(statistics.mean, zip(*found[1:], strict=True)))


if __name__ == "__main__":
    for name, skip in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            share, loss, seconds, size = measure(skip, folder)
        print(f"{name}: {share:.0%} real, loss {loss:.4f}, {seconds:.2f} s, {size:.0f} MiB kept")
