"""Fine-tune a pretrained model on Python's manual, stock and patched, and compare the loss curves.

The yardstick is the gap between two stock runs that differ only in gradient accumulation. This
fails if a patched run strays twice as far.
"""

import argparse
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import fusenorm


def curve(options: argparse.Namespace, accumulation: int, keep_logits: bool | None) -> Tensor:
    """Each step's loss. `keep_logits` is None for the stock model."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer("\n".join(topics.values()), verbose=False).input_ids
    rows = torch.tensor(ids).unfold(0, options.tokens, options.tokens)
    dtype = torch.bfloat16 if options.precision == "bfloat16" else torch.float32
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=4 // accumulation,
            gradient_accumulation_steps=accumulation,
            bf16=options.precision == "autocast",
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        data: Any = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, settings, train_dataset=data)
        trainer.remove_callback(transformers.ProgressCallback)
        if keep_logits is not None:
            fusenorm.patch(trainer, keep_logits=keep_logits)
        with fusenorm.trace() as calls:
            trainer.train()
    if keep_logits is not None and not any("cross_entropy" in call.op for call in calls):
        raise SystemExit("The loss was not fused.")
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor(losses, dtype=torch.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--precision", choices=["autocast", "bfloat16", "float32"], default="autocast"
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=32, help="in each of a step's 4 sequences")
    options = parser.parse_args()
    stock = curve(options, 1, None)
    print(f"The stock loss goes from {stock[:10].mean():.3f} to {stock[-10:].mean():.3f}.")
    runs = {"stock, accumulating": (2, None), "patch": (1, True), "keep_logits=False": (1, False)}
    gaps = {name: (curve(options, *run) - stock).abs() for name, run in runs.items()}
    for name, gap in gaps.items():
        print(f"{name}: mean gap {gap.mean():.2e}, largest {gap.max():.2e}")
    yardstick, *others = (float(gap.mean()) for gap in gaps.values())
    if max(others) > 2 * yardstick:
        raise SystemExit("A patched run strays more than twice as far.")


if __name__ == "__main__":
    main()
