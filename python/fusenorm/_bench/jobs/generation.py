"""A job that runs through `generate`. The prompt's time is shared among the new tokens."""

import functools

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

import fusenorm
from fusenorm._bench import timing
from fusenorm._bench.jobs import models
from fusenorm._bench.jobs.clock import Clock, Result
from fusenorm._bench.jobs.table import CONTENDERS, OURS, Job


@torch.no_grad()
def likely_share(job: Job, tokens: Tensor, prompt_mask: Tensor, top_k: int) -> float:
    """The share of the new tokens that the stock model could have chosen after those before them.

    Tokens cannot simply be compared, since one rounding in a near tie changes all that follow.
    """
    new, stock = tokens[:, prompt_mask.shape[1] :], models.build(job, tokens.device).eval()
    if stock.config.is_encoder_decoder:
        prompts = tokens[:, : prompt_mask.shape[1]]
        logits = stock(prompts, prompt_mask, labels=new.contiguous()).logits
    else:
        mask = torch.cat([prompt_mask, torch.ones_like(new)], 1)[:, :-1]
        given = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        logits = stock(tokens[:, :-1], **given, logits_to_keep=new.shape[1]).logits
    least = logits.topk(top_k).values[..., -1] - 0.25 * logits.std(-1)
    return float((logits.gather(-1, new[..., None])[..., 0] >= least).float().mean())


def reading_ms(model: PreTrainedModel, cached: float) -> float:
    """A step's floor: the weights and so many tokens of the cache, at the speed of a copy."""
    config, table = model.config, model.get_input_embeddings().get_parameter("weight")
    weights = sum(weight.nbytes for weight in model.parameters())
    weights -= 0 if config.tie_word_embeddings else table.nbytes  # of which it reads a few rows
    token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    seconds = min(timing.seconds_a_call(table.detach().clone, 10, table.device) for _ in range(2))
    return float(1e3 * seconds * (weights + cached * token * table.itemsize) / (2 * table.nbytes))


def run(job: Job, contender: str, device: torch.device) -> Result:
    model = models.build(job, device).eval()
    prompts = [torch.tensor(sample) for sample in models.samples(job, job.rows)]
    ids = torch.nn.utils.rnn.pad_sequence(prompts, True, models.PAD, "left").to(device)
    mask = (ids != models.PAD).long()
    config = GenerationConfig(
        min_new_tokens=job.steps,
        max_new_tokens=job.steps,
        pad_token_id=models.PAD,
        eos_token_id=models.EOS,
        # With that cache, `generate` compiles the decoding step on a GPU.
        cache_implementation="static" if contender == "compile" else None,
        **job.options,
    )
    clock = Clock(device, job.steps, CONTENDERS[contender].warm_ups)
    if contender != "compile":
        models.prepare(job, contender, model, model)
    while True:
        tokens = model.generate(ids, config, attention_mask=mask)
        if clock.end_pass():
            break
    result = clock.result()
    if contender == OURS and "qwen3" in str(job.config["model_type"]):
        first = functools.partial(model.generate, ids, attention_mask=mask, max_new_tokens=1)
        result.figures["prompt, ms"] = 1e3 * timing.seconds_a_call(first, 2, device)
        result.figures["reading, ms"] = reading_ms(
            model, int(mask.sum()) + job.rows * job.steps / 2
        )
    top_k = config.top_k if config.do_sample else 50 if job.options else 1
    tokens = torch.cat([ids, tokens[:, -job.steps :]], 1)  # a decoder's result lacks the prompt
    result.checks = {"share of likely tokens": likely_share(job, tokens, mask, top_k)}
    result.report = str(fusenorm.report(model)) if contender == OURS else ""
    return result
