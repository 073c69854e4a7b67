"""Build each of transformers' models that generate text small, and compare what it generates.

Usage: survey_generate.py [MODEL_TYPE ...]. Decoding steps are replayed on the tests' recording back
end. It fails if a step's logits differ from the stock model's, or if steps run as written and the
report is silent.
"""

import collections
import contextlib
import importlib
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from survey_models import difference
from survey_padding import NOT_COMPARABLE, PAD, small_models
from torch import Tensor
from tqdm import tqdm
from transformers.models.auto import modeling_auto

import fusenorm

TASKS = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "ImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,  # on text alone
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
TOKENS = 7
# Each prompt's length, and the options.
CALLS: list[tuple[list[int], dict[str, Any]]] = [
    ([9, 3, 6], {}),
    ([4, 12, 2], {"do_sample": True, "top_k": 20, "top_p": 0.9}),
    ([5], {"return_dict_in_generate": True}),
    ([5, 7], {"num_beams": 2}),
]


def logits(model: Any) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}

    def record(input_ids: Tensor, scores: Tensor) -> Tensor:
        """The tokens are dictated, since a rounding could otherwise change all that follow."""
        found[f"step {len(found)}"] = scores.nan_to_num(torch.nan, neginf=0)
        generator = torch.Generator().manual_seed(len(found))
        dictated = torch.full_like(scores, -100)
        dictated[:, 3:60] = -10 * torch.rand(len(scores), 57, generator=generator)
        return dictated

    for lengths, options in CALLS:
        torch.manual_seed(0)
        real = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
        given = {"attention_mask": real.long(), "logits_processor": [record]}
        if model.config.is_encoder_decoder:
            given |= {"decoder_start_token_id": 0}
        ids = torch.randint(3, 60, real.shape).where(real, PAD)
        model.generate(ids, min_new_tokens=TOKENS, max_new_tokens=TOKENS, **given, **options)
    return found


def stock(task: str, kind: str) -> tuple[Any, dict[str, Tensor]] | None:
    with contextlib.suppress(Exception):  # it has no default config
        for model in small_models(task, kind):
            with contextlib.suppress(Exception):  # these sizes do not suit it
                expected = logits(model)
                if all(step.isfinite().all() for step in expected.values()):
                    return model, expected
    return None


def outcome(task: str, kind: str) -> str:
    if (built := stock(task, kind)) is None:
        return "not built"
    model, expected = built
    fusenorm.patch(model)
    with fusenorm.trace() as calls:
        if fault := difference(logits(model), expected):
            return f"WRONG: {fault}"
    if any(call.op in ("decode_attention", "conv_step") for call in calls):
        return "replayed"
    lines = str(fusenorm.report(model)).splitlines()
    reasons = [line.partition("decoding steps: ")[2] for line in lines]
    return next((f"as written: {reason}" for reason in reasons if reason), "WRONG: silent")


def main(named: list[str]) -> int:
    sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
    importlib.import_module("recording").enter(pytest.MonkeyPatch(), "cpu")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    found = collections.defaultdict(list)
    models = [(task, kind) for task, kinds in TASKS.items() for kind in kinds]
    chosen = [(t, k) for t, k in models if k not in NOT_COMPARABLE and (k in named or not named)]
    for task, kind in tqdm(chosen, disable=None):
        try:
            found[task, outcome(task, kind)].append(kind)
        except Exception as error:  # one model's fault is a result
            found[task, f"WRONG: {error!r}"].append(kind)
    for (task, text), kinds in sorted(found.items()):
        print(f"{task}, {text}: {len(kinds)} ({', '.join(kinds)})")
    return int(any(text.startswith("WRONG") for _, text in found))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
