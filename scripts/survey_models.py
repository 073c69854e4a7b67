"""Build every causal language model of transformers small, and compare it stock and patched.

Usage: survey_models.py [MODEL_TYPE ...]. Named types also print their reports. It fails if a model
is wrong, if a report claims a fusion that did not run, or if too few models are fused.
"""

import argparse
import copy
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from tqdm import tqdm
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fusenorm

LEAST_WITH_ROPE, LEAST_WITH_ADD, LEAST_WITH_EXPERTS = 0.85, 0.80, 0.90
MOST_PARAMETERS = 30_000_000
LAYERS = (
    r"(num_hidden_|n_|num_|decoder_|encoder_|num_decoder_|num_encoder_)layers?|depth|num_blocks"
)
# For each setting that a config has, the first pattern that matches gives its value.
SIZES = {
    r".*vocab_size.*": 160,
    r"indexer_kv_heads|index_num_heads|n_shared_experts": 1,
    r"(pad|bos|eos|decoder_start)_token_id": 1,
    r"hidden_size|d_model|n_embd|embed_dim|emb_dim|word_embed_proj_dim|embedding_size": 64,
    r"lru_width|attention_hidden_size|mamba_d_ssm": 128,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size)|d_ff|d_inner|n_inner|dff": 96,
    r".*(key_value_heads|kv_heads|kv_n_heads|query_groups)": 2,
    r"mamba_(n|num)_heads": 8,
    r".*(attention_heads|n_heads?|num_heads|num_key_heads|num_value_heads)": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r".*(head_dim|d_head|kv_channels)": 16,
    r".*lora_rank|.*d_state|.*state_size|.*chunk_size|hidden_size_per_layer_input": 16,
    r"num_experts_per_tok.*|moe_topk|moe_k|top_k_experts|moe_top_k": 2,
    r".*(routed|local|num)_experts": 4,
    r".*n_groups?|topk_group|first_k_dense_replace": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"is_decoder": True,
}
# What the report says, and what the trace must then show.
CLAIMS = {
    "RoPE of": r"\brope",
    "qk_norm_rope": "qk_norm_rope",
    "residual add": "add",
    "moe_experts": "moe_combine",
    "silu_and_mul": "silu_and_mul",
    r"gelu\w*_and_mul": r"gelu\w*_and_mul",
}


class Outcome(NamedTuple):
    has_rope: bool
    operations: set[str]
    fault: str
    has_experts: bool = False


def shrunk(config: Any, layers: int, changes: dict[str, Any]) -> dict[str, Any]:
    """The arguments that make a config like this one small."""
    settings: dict[str, Any] = {}
    fields = config.to_dict()
    depth = next((v for k, v in fields.items() if re.fullmatch(LAYERS, k)), None)
    for name, value in fields.items():
        size = next((s for pattern, s in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(vars(config).get(name), transformers.PreTrainedConfig):
            inner = getattr(config, name)
            settings[name] = shrunk(inner, layers, changes) | {"model_type": inner.model_type}
        elif name == "per_layer_config":
            settings[name] = None
        elif name in changes:
            settings |= {name: changes[name]} if changes[name] is not None else {}
        elif re.fullmatch(LAYERS, name):
            settings[name] = layers
        elif size is not None and (isinstance(value, int) or "expert" in name):
            settings[name] = size
        elif isinstance(value, list) and len(value) == depth and changes.get("lists", True):
            kinds = list(dict.fromkeys(value))  # each kind of layer once
            settings[name] = (kinds * layers)[:layers]
    return settings


def candidates(kind: str) -> Iterator[Any]:
    default = transformers.AutoConfig.for_model(kind)
    latent = {"num_key_value_heads": 4, "head_dim": None, "qk_head_dim": None}
    for layers, changes in (
        (2, {}),
        (2, latent),
        (4, {"lists": False}),
        (4, latent | {"lists": False}),
        (2, {"num_heads": 8, "mamba_d_head": None}),
        (2, {"head_dim": 128, "rotary_dim": 64}),
    ):
        yield type(default), shrunk(default, layers, changes)


def build(kind: str, tokens: Tensor) -> Any:
    """A stock model and its results, from the first settings with which it runs."""
    try:
        for config_class, settings in candidates(kind):
            if built := attempt(config_class, settings, tokens):
                return built
    except Exception:  # it has no default config
        return None
    return None


def attempt(config_class: Any, settings: dict[str, Any], tokens: Tensor) -> Any:
    try:
        config = config_class(**settings)
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
        if empty.num_parameters() > MOST_PARAMETERS:
            return None
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
        for parameter in model.parameters():  # norms start as ones, and biases as zeros
            parameter.data += 0.1 * torch.randn_like(parameter)
        expected = results(model, tokens)
    except Exception:  # these sizes do not suit it
        return None
    return (model, expected) if all(t.isfinite().all() for t in expected.values()) else None


def results(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    model.zero_grad()
    torch.manual_seed(0)
    logits = model(input_ids=tokens, use_cache=False).logits
    torch.nn.functional.cross_entropy(
        logits.flatten(0, -2)[: tokens.numel()], tokens.flatten()
    ).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach(), **gradients}


def trained(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    """Its own loss, and the gradients."""
    model.zero_grad()
    torch.manual_seed(0)
    labels = tokens.masked_fill(tokens % 5 == 0, -100)
    loss = model(input_ids=tokens, labels=labels, use_cache=False).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **gradients}


def difference(got: dict[str, Tensor], expected: dict[str, Tensor]) -> str:
    if got.keys() != expected.keys():
        return "other parameters have gradients"
    # A gradient that is zero but for rounding is measured against the others.
    floor = 1e-3 * max(float(value.norm()) for value in list(expected.values())[1:])
    errors = {
        k: float((got[k] - v).norm()) / max(float(v.norm()), floor) for k, v in expected.items()
    }
    worst = max(errors, key=lambda key: float("inf") if errors[key] != errors[key] else errors[key])
    return "" if errors[worst] < 1e-3 else f"{worst} is {errors[worst]:.1e} off"


def compare_losses(model: Any, tokens: Tensor) -> tuple[set[str], str]:
    """The losses that ran with and without the logits, and a fault."""
    try:
        expected = trained(model, tokens)
    except Exception:  # it takes no labels like these
        return set(), ""
    operations = set()
    for keeps, operation in ((True, "cross_entropy"), (False, "linear_cross_entropy")):
        report = fusenorm.patch(model, keep_logits=keeps)
        with fusenorm.trace() as calls, warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("default", "Part of a .* runs unfused")
            fault = difference(trained(model, tokens), expected)
        operations |= {call.op for call in calls if "cross_entropy" in call.op}
        told = caught or re.search("loss|logits|one chunk", str(report))
        if fault or not (operation in operations or told):
            return operations, f"{operation}: {fault or 'unfused without a word'}"
    fusenorm.unpatch(model)
    return operations, ""


def survey_calls(model: Any, tokens: Tensor) -> tuple[bool, set[str]]:
    """Whether the stock model runs a function that is named for RoPE, and which modules it runs."""
    called, selves = set(), set()

    def note(frame: Any, *_: object) -> None:
        called.add(frame.f_code.co_name)
        if frame.f_code.co_name == "forward":
            selves.add(id(frame.f_locals.get("self")))

    sys.setprofile(note)
    try:
        results(model, tokens)
    finally:
        sys.setprofile(None)
    rope = any(re.search(r"apply.*(rotary|rope)|rotate_(half|every)", name) for name in called)
    return rope, {name for name, module in model.named_modules() if id(module) in selves}


def has_experts(model: Any) -> bool:
    names = [f"{name} {type(module).__name__}" for name, module in model.named_modules()]
    return any("experts" in name.lower() for name in names)


def compare(model: Any, expected: dict[str, Tensor], tokens: Tensor, verbose: bool) -> Outcome:
    has_rope, used = survey_calls(model, tokens)
    losses, fault = compare_losses(model, tokens)
    report = fusenorm.patch(model)
    with fusenorm.trace() as calls, warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("default", "Part of a .* runs unfused")
        got = results(model, tokens)
    for warning in caught:
        tqdm.write(str(warning.message))
    operations = {call.op for call in calls} | losses
    if verbose:
        print(report)
    if fault := fault or difference(got, expected):
        return Outcome(has_rope, operations, fault)
    fused_rope = any("rope" in operation for operation in operations)
    if has_rope and not fused_rope and not any("RoPE" in text for text in report.skipped.values()):
        return Outcome(has_rope, operations, "the report is silent on its RoPE")
    claims = " ".join(text for name, text in report.patched.items() if name in used)
    for claim, operation in () if caught else CLAIMS.items():  # a warning corrects the report
        if re.search(claim, claims) and not re.search(operation, " ".join(operations)):
            return Outcome(has_rope, operations, f"the report claims {claim}")
    return Outcome(has_rope, operations, "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    named = parser.parse_args().kinds
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    tokens = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(0))
    kinds, outcomes = named or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), {}
    for kind in tqdm(kinds, disable=None, leave=False):
        if built := build(kind, tokens):
            try:
                outcomes[kind] = compare(built[0], built[1], tokens, bool(named))
            except Exception as error:  # one model's fault is a result, and no reason to stop
                outcomes[kind] = Outcome(False, set(), repr(error))
            outcomes[kind] = outcomes[kind]._replace(has_experts=has_experts(built[0]))

    with_rope = {kind for kind, outcome in outcomes.items() if outcome.has_rope}
    ropes = {k for k in with_rope if any("rope" in name for name in outcomes[k].operations)}
    adds = {k for k, outcome in outcomes.items() if any("add" in n for n in outcome.operations)}
    mixtures = {kind for kind, outcome in outcomes.items() if outcome.has_experts}
    routed = {kind for kind in mixtures if "moe_combine" in outcomes[kind].operations}
    faults = [f"{kind} ({outcome.fault})" for kind, outcome in outcomes.items() if outcome.fault]
    print(f"transformers {transformers.__version__}")
    for title, part, whole in (
        ("Built small", set(outcomes), set(kinds)),
        ("RoPE fused", ropes, with_rope),
        ("A residual add fused", adds, set(outcomes)),
        ("Experts fused", routed, mixtures),
        *[
            (f"{name} ran", {k for k, o in outcomes.items() if name in o.operations}, set(outcomes))
            for name in ("cross_entropy", "linear_cross_entropy")
        ],
    ):
        others = ", ".join(sorted(whole - part)) or "none"
        print(f"{title}: {len(part)} of {len(whole)}. Not: {others}.")
    print(f"Wrong: {', '.join(faults) or 'none'}.")
    enough = len(ropes) >= LEAST_WITH_ROPE * len(with_rope)
    enough = enough and len(adds) >= LEAST_WITH_ADD * len(outcomes)
    enough = enough and len(routed) >= LEAST_WITH_EXPERTS * len(mixtures)
    return int(bool(faults) or not (named or enough))


if __name__ == "__main__":
    sys.exit(main())
