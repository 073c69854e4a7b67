"""Fine-tune a pretrained model on paragraphs of Python's manual, eagerly and from CUDA graphs.

Both run under autocast. The yardstick is the eager run's gap to the stock model in float32. This
fails if the replayed run strays twice as far from the eager one, or was mostly not replayed.
"""

import argparse
import functools
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import fusenorm


def curve(name: str, steps: int, graphs: bool | None, bf16: bool = True) -> Tensor:
    """Each step's loss. `graphs` is None for the stock model."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [p for text in topics.values() for p in text.split("\n\n") if len(p) > 80]
    rows: Any = [tokenizer(text, truncation=True, max_length=256) for text in texts]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"bf16": bf16, "logging_steps": 1, "save_strategy": "no"}
        settings = transformers.TrainingArguments(folder, max_steps=steps, **options)
        # cuDNN makes a plan for each shape of the stock model's attention.
        collator = transformers.DataCollatorForLanguageModeling(
            tokenizer, mlm=False, pad_to_multiple_of=64
        )
        trainer = transformers.Trainer(model, settings, collator, rows)
        trainer.remove_callback(transformers.ProgressCallback)
        if graphs is not None:
            fusenorm.patch(trainer, graphs=graphs)
        with fusenorm.trace() as calls:
            trainer.train()
    share = [call.op for call in calls].count("replay") / (steps * model.config.num_hidden_layers)
    if graphs:
        print(f"{share:.0%} of the layers' calls were replayed.")
        if share < 0.5:
            raise SystemExit(str(fusenorm.report(trainer)))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor(losses, dtype=torch.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    run = functools.partial(curve, options.model, options.steps)
    curves = {"stock, float32": run(None, bf16=False), "stock": run(None)}
    curves |= {"eager": run(False), "replayed": run(True)}
    for name, losses in curves.items():
        ends = f"from {losses[:10].mean():.3f} to {losses[-10:].mean():.3f}"
        print(
            f"{name}: {ends}, on average {(losses - curves['eager']).abs().mean():.4f} from eager"
        )
    yardstick, _, _, gap = ((losses - curves["eager"]).abs().mean() for losses in curves.values())
    if not gap <= 2 * yardstick:
        raise SystemExit("The replayed run strays.")


if __name__ == "__main__":
    main()
