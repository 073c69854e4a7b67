"""A job that runs through a trainer."""

import dataclasses
import importlib
import pkgutil
import tempfile
from typing import Any, cast

import torch
import transformers
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

import fusenorm
from fusenorm._bench.jobs import loops, models
from fusenorm._bench.jobs.clock import Clock, Result
from fusenorm._bench.jobs.table import CONTENDERS, OURS, PLAIN, Job

_SEED = 42
_COLUMNS = {
    "DPOTrainer": ("prompt", "chosen", "rejected"),
    "RewardTrainer": ("chosen", "rejected"),
    "SentenceTransformerTrainer": ("anchor", "positive"),
}


class _Passes(transformers.TrainerCallback):
    def __init__(self, clock: Clock, steps: int) -> None:
        self._clock, self._steps = clock, steps

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if state.global_step % self._steps == 0:
            control.should_training_stop = self._clock.end_pass()


def classes_of(name: str) -> tuple[type[Trainer], type[TrainingArguments]]:
    trainer = pkgutil.resolve_name(name)
    if name == PLAIN:
        return trainer, TrainingArguments
    suffix = "Config" if name.startswith("trl") else "TrainingArguments"
    return trainer, pkgutil.resolve_name(name.removesuffix("Trainer") + suffix)


def _reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [sum(token % 2 for token in tokens) / len(tokens) for tokens in completion_ids]


def _data(job: Job, arguments: TrainingArguments, rows: int) -> dict[str, Any]:
    """The trainer's arguments that give it at least so many rows."""
    if job.trainer == PLAIN:
        scores, samples = "Classification" in job.task, models.samples(job, rows)
        data = [{"input_ids": ids, "labels": ids[0] % 2 if scores else ids} for ids in samples]
        if scores or job.lengths[0] == job.lengths[2]:
            return {"train_dataset": data}
        # An encoder-decoder stays padded. Unrounded, only a benchmark's shapes would come again.
        multiple = 32 if "Seq2Seq" in job.task else None
        collator = transformers.DataCollatorForSeq2Seq(
            models.tokenizer_of(job), pad_to_multiple_of=multiple
        )
        return {"train_dataset": data, "data_collator": collator}
    from datasets import Dataset

    if completions := getattr(arguments, "num_generations", None):
        prompts = models.texts(job, rows // completions)
        return {"train_dataset": Dataset.from_dict({"prompt": prompts}), "reward_funcs": _reward}
    if columns := _COLUMNS.get(str(job.trainer).partition(":")[2]):
        texts = [f"{text} " for text in models.texts(job, rows * len(columns))]
        table = {name: texts[place :: len(columns)] for place, name in enumerate(columns)}
        return {"train_dataset": Dataset.from_dict(table)}
    samples = models.samples(job, 8 * rows if job.options.get("packing") else rows)
    return {"train_dataset": Dataset.from_dict({"input_ids": samples})}


def _with_unsloth(job: Job, device: torch.device, folder: str) -> torch.nn.Module:
    """Unsloth loads only from files."""
    loader = importlib.import_module("unsloth").FastLanguageModel
    models.build(dataclasses.replace(job, nf4=False), device).save_pretrained(folder)
    models.tokenizer_of(job).save_pretrained(folder)
    base, _ = loader.from_pretrained(folder, dtype=job.dtype, load_in_4bit=job.nf4)
    # It takes no "all-linear", which is its default.
    adapters = {name: v for name, v in (job.lora or {}).items() if name != "target_modules"}
    model: torch.nn.Module = loader.get_peft_model(base, random_state=_SEED, **adapters)
    return model


def trainer_of(job: Job, contender: str, device: torch.device, folder: str) -> Trainer:
    trainer_class, arguments_class = classes_of(str(job.trainer))
    arguments = arguments_class(
        folder,
        per_device_train_batch_size=job.rows,
        max_steps=1000,  # the clock ends it sooner
        train_sampling_strategy="sequential",
        logging_steps=job.steps,
        logging_first_step=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=_SEED,
        use_cpu=device.type == "cpu",
        use_liger_kernel=contender == "liger",
        **{"bf16": True, **job.options},
    )
    rows = job.rows * job.steps * arguments.gradient_accumulation_steps
    parts = _data(job, arguments, rows)
    if contender == "unsloth":
        parts["model"] = _with_unsloth(job, device, folder)
    elif not job.task:
        losses = importlib.import_module("sentence_transformers.sentence_transformer.losses")
        parts["model"] = loops.sentence_model(job, device)
        parts["loss"] = losses.MultipleNegativesRankingLoss(parts["model"])
    else:
        parts["model"] = models.build(job, device)
        if "DPO" in str(job.trainer):
            parts["ref_model"] = models.build(job, device)
        if job.lora:
            parts["peft_config"] = importlib.import_module("peft").LoraConfig(**job.lora)
    trainer = trainer_class(args=arguments, processing_class=models.tokenizer_of(job), **parts)
    if job.options.get("packing"):  # which puts the longest first, so take rows from all over
        packed: Any = trainer.train_dataset
        trainer.train_dataset = packed.select([i * len(packed) // rows for i in range(rows)])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _checks(job: Job, logs: list[dict[str, float]]) -> dict[str, float]:
    """From the first two passes at most, which every contender makes."""
    logs = [log for log in logs if "loss" in log]
    first = [log for log in logs if log["step"] <= job.compared * job.steps]
    # Rounding changes GRPO's samples, and its loss is near 0 whatever they are.
    if "reward" in logs[0]:
        return {f"entropy at step {log['step']}": log["entropy"] for log in first}
    losses = {f"loss at step {log['step']}": log["loss"] for log in first}
    return {**losses, "gradient norm at step 1": logs[0]["grad_norm"]}


def run(job: Job, contender: str, device: torch.device) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(job, contender, device, folder)
        clock = Clock(device, job.steps, CONTENDERS[contender].warm_ups)
        trainer.add_callback(_Passes(clock, job.steps))
        models.prepare(job, contender, trainer, cast(torch.nn.Module, trainer.model))
        trainer.train()
    result = clock.result()
    result.checks = _checks(job, trainer.state.log_history)
    result.report = str(fusenorm.report(trainer)) if contender == OURS else ""
    return result
