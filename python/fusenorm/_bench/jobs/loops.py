"""Jobs without a trainer: a user's own loop, and sentence-transformers' inference."""

import functools
import importlib
import tempfile
from collections.abc import Callable
from typing import Any

import torch

import fusenorm
from fusenorm._bench.jobs import models
from fusenorm._bench.jobs.clock import Clock, Result
from fusenorm._bench.jobs.table import CONTENDERS, OURS, Job

# What is patched, and a function that makes one pass and returns what must agree with stock's.
Loop = tuple[torch.nn.Module, Callable[[], float]]


def own_loop(job: Job, device: torch.device) -> Loop:
    model, rows = models.build(job, device).train(), models.samples(job, job.rows * job.steps)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    batches = [pad([*map(torch.tensor, rows[step :: job.steps])]) for step in range(job.steps)]

    def one_pass() -> float:
        for ids in (batch.to(device) for batch in batches):
            mask = ids != models.PAD
            loss = model(ids, mask.long(), labels=ids.masked_fill(~mask, -100)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return float(loss.detach())

    return model, one_pass


def sentence_model(job: Job, device: torch.device, kind: str = "SentenceTransformer") -> Any:
    """It loads only from files."""
    with tempfile.TemporaryDirectory() as folder:
        models.build(job, device).save_pretrained(folder)
        models.tokenizer_of(job).save_pretrained(folder)
        load = getattr(importlib.import_module("sentence_transformers"), kind)
        return load(folder, device=str(device), model_kwargs={"dtype": job.dtype})


def encode(job: Job, device: torch.device) -> Loop:
    model, texts = sentence_model(job, device), models.texts(job, job.rows * job.steps)
    return model, lambda: float(abs(model.encode(texts, batch_size=job.rows)).mean())


def rerank(job: Job, device: torch.device) -> Loop:
    model = sentence_model(job, device, "CrossEncoder")
    pairs = [("2 3 5 7", text) for text in models.texts(job, job.rows * job.steps)]
    return model, lambda: float(model.predict(pairs, batch_size=job.rows).mean())


LOOPS = {loop.__name__: loop for loop in (own_loop, encode, rerank)}


def run(job: Job, contender: str, device: torch.device) -> Result:
    model, one_pass = LOOPS[str(job.trainer)](job, device)
    clock = Clock(device, job.steps, CONTENDERS[contender].warm_ups)
    models.prepare(job, contender, model, model)
    first = one_pass()
    while not clock.end_pass():
        one_pass()
    result = clock.result()
    result.checks = {"result of the first pass": first}
    result.report = str(fusenorm.report(model)) if contender == OURS else ""
    return result
