"""Train a patched model for 1,000 steps on batches that never repeat, generating now and then.

This fails unless the memory of the GPU and of the process levels off.
"""

import dataclasses
import resource
import tempfile
from typing import Any

import torch
import transformers

import fusenorm
from fusenorm._bench import report
from fusenorm._bench.jobs import table, training

STEPS, EVERY, ALLOWED = 1000, 100, 1.03
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Watching(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.rows: list[list[float]] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if state.global_step % EVERY:
            return
        model, ids = others["model"], torch.arange(2, 34, device=DEVICE).view(2, -1)
        model.eval().generate(ids, min_new_tokens=16, max_new_tokens=16, use_cache=True)
        model.train()
        process = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        sizes = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), process
        self.rows.append([size / 2**20 for size in sizes])


def main() -> None:
    job = table.JOBS["small"] if DEVICE.type == "cuda" else table.JOBS["small"].tiny()
    with tempfile.TemporaryDirectory() as folder:
        trainer = training.trainer_of(dataclasses.replace(job, steps=STEPS), "", DEVICE, folder)
        trainer.add_callback(watching := Watching())
        fusenorm.patch(trainer)
        trainer.train()
    rows = watching.rows
    lines = [[str(EVERY * n), *(f"{size:.0f}" for size in row)] for n, row in enumerate(rows, 1)]
    print(fusenorm.report(trainer))
    print(report.markdown([["step", "MiB allocated", "reserved", "of the process"], *lines]))
    if any(last > ALLOWED * middle for middle, last in zip(rows[4], rows[-1], strict=True)):
        raise SystemExit("The memory grows in the second half.")


if __name__ == "__main__":
    main()
