"""Gives each contender a process of its own, since several of them change transformers globally."""

import contextlib
import importlib
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor

import torch

from fusenorm._bench.jobs.clock import Result
from fusenorm._bench.jobs.table import CONTENDERS, Job

_QUIET_AND_OFFLINE = (
    "HF_HUB_OFFLINE",
    "HF_HUB_DISABLE_PROGRESS_BARS",
    "HF_DATASETS_DISABLE_PROGRESS_BARS",
    "UNSLOTH_DISABLE_STATISTICS",
)


def _load(job: Job, contender: str) -> None:
    """The imports, which take longer than most jobs do."""
    os.environ.update(dict.fromkeys(_QUIET_AND_OFFLINE, "1"))
    # A trainer would use every GPU that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    importlib.import_module(CONTENDERS[contender].module)
    from fusenorm._bench.jobs import models

    models.class_of(job)
    if ":" in str(job.trainer):
        from fusenorm._bench.jobs import training

        training.classes_of(str(job.trainer))


def _measure(job: Job, contender: str, device: torch.device) -> Result:
    name = "generation" if job.trainer is None else "training" if ":" in job.trainer else "loops"
    runner = importlib.import_module(f"{__package__}.{name}")
    result: Result = runner.run(job, contender, device)
    return result


def run(entries: Sequence[tuple[Job, str]], device: torch.device) -> Iterator[Result | Exception]:
    """One after another. While one uses a GPU, the processes of the next ones do their imports."""
    ahead = min(3, (os.cpu_count() or 1) // 4) if device.type == "cuda" else 0
    started: list[tuple[ProcessPoolExecutor, Future[None]]] = []
    with contextlib.ExitStack() as stack:
        for index, entry in enumerate(entries):
            for coming in entries[len(started) : index + ahead + 1]:
                process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                started.append((stack.enter_context(process), process.submit(_load, *coming)))
            process, loading = started[index]
            with process:  # so it has left the GPU before the next one starts
                try:
                    loading.result()
                    yield process.submit(_measure, *entry, device).result()
                except Exception as error:  # a contender's failure is a result
                    yield error
