"""Fine-tune with TRL's SFTTrainer, stock and patched: trl_sft.py [NAME_OR_FOLDER]. Needs `trl`."""

import sys
import tempfile
from pydoc_data.topics import topics

import datasets
import torch
import transformers
import trl

import fusenorm
from fusenorm._bench.timing import peak_bytes

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU = torch.cuda.is_available()


def fine_tune(patches: bool, folder: str) -> dict[str, float]:
    settings = trl.SFTConfig(
        folder,
        max_steps=4,
        max_length=512 if GPU else 128,
        per_device_train_batch_size=16 if GPU else 2,
        use_cpu=not GPU,
        bf16=GPU,
        logging_steps=1,
        save_strategy="no",
    )
    manual = datasets.Dataset.from_dict({"text": list(topics.values())})
    trainer = trl.SFTTrainer(MODEL, settings, train_dataset=manual)
    trainer.remove_callback(transformers.ProgressCallback)
    if patches:
        print(fusenorm.patch(trainer))  # the one line, after the trainer is built

    seconds = trainer.train().metrics["train_runtime"]
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    batch = next(iter(trainer.get_train_dataloader()))
    peak = peak_bytes(lambda: trainer.training_step(trainer.model, batch), trainer.args.device)
    losses = {f"loss of step {entry['step']}": entry["loss"] for entry in logs}
    return {**losses, "training, s": seconds, "a step's peak memory, GiB": peak / 2**30}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        stock, patched = fine_tune(False, folder), fine_tune(True, folder)
    print(f"\n{'':26}{'stock':>10}{'patch':>10}")
    for row, value in stock.items():
        print(f"{row:26}{value:10.4f}{patched[row]:10.4f}")
