"""A job's random weights, tokenizer and samples. They are the same in every process."""

import gc
from typing import cast

import numpy as np
import tokenizers
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.integrations.liger import apply_liger_kernel

import fusenorm
from fusenorm._bench.jobs.table import OURS, Job

PAD, EOS = 0, 1
# With this one, the few batches of a job have about the mean length and padding of many.
_SEED = 52


def config_of(job: Job) -> PreTrainedConfig:
    sizes = {**job.config, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
    rotary = {"max_position_embeddings": 32768} if "num_key_value_heads" in job.config else {}
    config: PreTrainedConfig = transformers.AutoConfig.for_model(
        str(sizes.pop("model_type")), **rotary, **sizes
    )
    return config


def class_of(job: Job) -> type[PreTrainedModel]:
    """The family's causal language model, if it has one."""
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config_of(job)), PreTrainedModel)
    return cast(type[PreTrainedModel], kind)


def build(job: Job, device: torch.device) -> PreTrainedModel:
    torch.manual_seed(0)
    with device:
        model: PreTrainedModel = getattr(transformers, f"AutoModel{job.task}").from_config(
            config_of(job), dtype=job.dtype
        )
    if job.nf4:
        model = class_of(job).from_pretrained(
            None,
            config=model.config,
            state_dict=model.state_dict(),
            dtype=job.dtype,
            device_map={"": device},
            quantization_config=transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=job.dtype
            ),
        )
        gc.collect()  # or the 16-bit weights could count towards the peak
    return model


def tokenizer_of(job: Job) -> PreTrainedTokenizerFast:
    """Each token's text is its number."""
    words = {str(token): token for token in range(config_of(job).vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, str(PAD)))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    pad, eos = (tokenizers.AddedToken(str(token), single_word=True) for token in (PAD, EOS))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=pad, eos_token=eos)


def samples(job: Job, count: int) -> list[list[int]]:
    """Tokens follow Zipf's law. The loss therefore falls, and a wrong update shows in it."""
    least, median, most = job.lengths
    random, vocabulary = np.random.default_rng(_SEED), config_of(job).vocab_size
    lengths = random.lognormal(np.log(median), 0.7, count).clip(least, most).astype(int)
    return [(random.zipf(1.2, n) % (vocabulary - 2) + 2).tolist() for n in lengths]


def texts(job: Job, count: int) -> list[str]:
    return [" ".join(map(str, sample)) for sample in samples(job, count)]


def prepare(job: Job, contender: str, holder: object, model: torch.nn.Module) -> None:
    """The contender's one line. `holder` is the model's trainer, or the model itself."""
    if contender == OURS:
        fusenorm.patch(holder, **job.patch)
    elif contender == "compile":
        for module in model.modules():
            if isinstance(module, transformers.GradientCheckpointingLayer):
                module.compile()
    elif contender == "liger" and holder is model:  # a trainer has an option for it
        apply_liger_kernel(model, {})
