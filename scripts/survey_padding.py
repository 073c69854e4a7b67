"""Build each of transformers' models with a task head small, and train it on padded batches.

Usage: survey_padding.py [--graphs] [MODEL_TYPE ...]. It compares a patched trainer's loss and
gradients with the stock ones, and fails if they differ, or if a model runs padded and its report is
silent. With --graphs it surveys replays instead, on the tests' recording back end.
"""

import argparse
import collections
import importlib
import inspect
import logging
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from survey_models import MOST_PARAMETERS, candidates, difference
from torch import Tensor
from tqdm import tqdm
from transformers.models.auto import modeling_auto

import fusenorm

TASKS = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "TokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "SequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
PAD = 1
# It rounds its keys to FP4, so a last bit's difference before that moves its gradients by 0.3%.
NOT_COMPARABLE = {"kolibri1_1"}
Batch = dict[str, Tensor]


def batches(task: str) -> Iterator[Batch]:
    """Padded on the right, on the left and in the middle; and packed."""
    ids = torch.randint(3, 100, (3, 12), generator=torch.Generator().manual_seed(0))
    right = torch.arange(12) < torch.tensor([[12], [7], [3]])
    for real in (right, right.flip(1), right.roll(2, 1) | (torch.arange(12) == 0)):
        labels = ids if "LM" in task else ids % 2
        labels = labels.masked_fill(~(real & real.roll(1, 1)), -100)
        labels = ids[:, 0] % 2 if task == "SequenceClassification" else labels
        yield {"input_ids": ids.where(real, PAD), "attention_mask": real.long(), "labels": labels}
    if task == "CausalLM":
        positions = (torch.arange(12) % 5).expand(3, -1)
        yield {"input_ids": ids, "position_ids": positions, "labels": ids}


def results(trainer: Any, batch: Batch) -> dict[str, Tensor]:
    trainer.model.zero_grad()
    torch.manual_seed(0)
    loss = trainer.compute_loss(trainer.model, dict(batch))
    loss.backward()
    parameters = trainer.model.named_parameters()
    return {"loss": loss.detach(), **{n: p.grad for n, p in parameters if p.grad is not None}}


def small_models(task: str, kind: str) -> Iterator[Any]:
    """With each of the settings that can be built."""
    auto = getattr(transformers, f"AutoModelFor{task}")
    for config_class, settings in candidates(kind):
        try:
            settings |= {"pad_token_id": PAD}
            settings |= {"is_decoder": task == "CausalLM"} if "is_decoder" in settings else {}
            with torch.device("meta"):
                if auto.from_config(config_class(**settings)).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = auto.from_config(config_class(**settings)).float().eval()
        except Exception:  # these sizes do not suit it
            continue
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        yield model


def stock(task: str, kind: str, arguments: Any) -> tuple[Any, list[dict[str, Tensor]]] | None:
    """A trainer and its results, from the first settings with which they are finite."""
    for model in small_models(task, kind):
        try:
            trainer = transformers.Trainer(model, arguments)
            expected = [results(trainer, batch) for batch in batches(task)]
        except Exception:  # these sizes do not suit it
            continue
        if all(t.isfinite().all() for found in expected for t in found.values()):
            return trainer, expected
    return None


def outcome(task: str, trainer: Any, expected: list[dict[str, Tensor]]) -> str:
    fusenorm.patch(trainer)
    with fusenorm.trace() as calls:
        for index, (batch, wanted) in enumerate(zip(batches(task), expected, strict=True)):
            if fault := difference(results(trainer, batch), wanted):
                return f"WRONG in batch {index}: {fault}"
    convolved = [call.shapes[0] for call in calls if call.op == "causal_conv1d"]
    if any(call.op == "varlen_attention" for call in calls) or any(s[0] == 1 for s in convolved):
        return "without padding"
    report = fusenorm.report(trainer)
    lines = str(report).partition("without padding")[2].splitlines()
    reason = lines[1].partition(": ")[2] if lines[1:] else report.skipped.get("padding")
    if reason is None and "attention_mask" in inspect.signature(trainer.model.forward).parameters:
        return "WRONG: padded, and silent"
    return "padded: " + re.sub(r"\b[A-Z]\w+[a-z]\w*|, at .*", "...", reason or "it takes no mask")


def replayed(task: str, trainer: Any, expected: list[dict[str, Tensor]]) -> str:
    fusenorm.patch(trainer)
    pairs = list(zip(batches(task), expected, strict=True))
    with fusenorm.trace() as calls:
        for index in (0, 0, 0, 1, 2, *[len(pairs) - 1] * 2):
            if fault := difference(results(trainer, pairs[index][0]), pairs[index][1]):
                return f"WRONG in batch {index}: {fault}"
    if any(call.op == "replay" for call in calls):
        return "replayed"
    lines = str(fusenorm.report(trainer)).partition("from a graph")[2].splitlines()[1:]
    reasons = [line.partition(": ")[2] for line in lines if "often enough" not in line]
    return f"eager: {reasons[0] if reasons else 'it has no loop over a list of layers'}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--graphs", action="store_true")
    options = parser.parse_args()
    named, judge = options.kinds, replayed if options.graphs else outcome
    if options.graphs:
        sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
        importlib.import_module("recording").enter(pytest.MonkeyPatch(), "cpu")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    wrong = False
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, use_cpu=True)
        for task, mapping in TASKS.items():
            found = collections.defaultdict(list)
            for kind in tqdm([k for k in mapping if k in named or not named], disable=None):
                try:
                    built = None if kind in NOT_COMPARABLE else stock(task, kind, arguments)
                except Exception:  # it has no default config
                    continue
                try:
                    found[judge(task, *built) if built else "not built"].append(kind)
                except Exception as error:  # one model's fault is a result
                    found[f"WRONG: {error!r}"].append(kind)
            for text, kinds in sorted(found.items()):
                print(f"{task}, {text}: {len(kinds)} ({', '.join(kinds)})", flush=True)
            wrong |= any(text.startswith("WRONG") for text in found)
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
