"""A real trainer with a random mix of the features, against the stock trainer in float32."""

import os
import random
from dataclasses import dataclass, replace

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

import fusenorm
from replaying import uneven
from row_scaled import follow_the_recipe
from small_models import LINEAR, adapted, build
from training import settings

FIRST = int(os.environ.get("FUSENORM_TEST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FUSENORM_TEST_MIXES", "4")))
STEPS, SAVED_AT = 8, 4
# With narrower heads, a GPU keeps the padding. With the usual eps, the gated norm of a result near
# zero magnifies any rounding, so that two stock runs part within three steps.
HYBRID = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "rms_norm_eps": 1e-2}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": {},
    "qwen3_moe": {},
    "qwen3_5_text": LINEAR | HYBRID | {"layer_types": ["linear_attention", "full_attention"]},
}


@dataclass(frozen=True)
class Mix:
    family: str
    dtype: torch.dtype
    autocast: bool
    padding: bool
    graphs: bool
    lora: bool
    four_bit: bool
    fp8: bool
    master_weights: bool
    checkpointing: bool | None  # or else whether it is reentrant
    accumulation: int
    resumes: bool
    generates: bool


def mix_of(seed, device):
    draw = random.Random(seed)

    def chance(share):
        return draw.random() < share

    dtype, lora = draw.choice([torch.float32, torch.bfloat16]), chance(0.5)
    family, four_bit = draw.choice(list(FAMILIES)), chance(0.5) and lora
    return Mix(
        family,
        dtype,
        autocast=chance(0.5) or device == "cuda",  # where float32 attention would stay padded
        padding=chance(0.8),
        graphs=chance(0.8),
        lora=lora,
        four_bit=four_bit,
        fp8=chance(0.4) and not four_bit,
        master_weights=chance(0.5),
        checkpointing=draw.choice([None, False, True]),
        accumulation=draw.choice([1, 3]),
        resumes=chance(0.5),
        generates=chance(0.5),
    )


def model_of(mix, device):
    """Its weights are the same numbers in every dtype."""
    torch.manual_seed(0)
    # bitsandbytes warns of a width that its blocks do not divide, and such code is not replayed.
    source = build(mix.family, "cpu", intermediate_size=128, **FAMILIES[mix.family])
    source = source.bfloat16().to(mix.dtype)
    options = {"load_in_4bit": True, "bnb_4bit_compute_dtype": mix.dtype}
    model = type(source).from_pretrained(
        None,
        config=source.config,
        state_dict=source.state_dict(),
        dtype=mix.dtype,
        device_map={"": device},
        quantization_config=transformers.BitsAndBytesConfig(**options) if mix.four_bit else None,
    )
    # In evaluation on some CPUs, bitsandbytes repacks its weights in a way that it cannot train on.
    for layer in model.modules() if mix.four_bit else ():
        layer.support_avx512bf16_for_cpu = False
    if not mix.lora:
        return model
    model = adapted(model, target_modules=["q_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM")
    generator = torch.Generator().manual_seed(0)
    for weight in trained_by(model):
        weight.data.copy_((0.1 * torch.randn(weight.shape, generator=generator)).bfloat16())
    return model


def trained_by(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


class Generating(transformers.TrainerCallback):
    """Notes the logits of some decoding steps; of the same tokens in one call; and of that call
    in a stock model with the same weights."""

    def __init__(self, stock):
        self.stock, self.logits = stock.eval(), []

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step % 3:
            return
        ids, steps = uneven(args.device, [5, 5], state.global_step)["input_ids"], []
        options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "use_cache": True}
        noting = [lambda _, scores: steps.append(scores) or scores]
        ids = model.eval().generate(input_ids=ids, logits_processor=noting, **options)[:, :-1]
        for own, trained in zip(trained_by(self.stock), trained_by(model), strict=True):
            own.copy_(trained)
        whole = [m(input_ids=ids, use_cache=False).logits[:, 4:] for m in (model, self.stock)]
        self.logits.append([y[..., 3:].float() for y in (torch.stack(steps, 1), *whole)])
        model.train()


class Stopping(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


def trainer_of(mix, device, folder, callbacks=()):
    AcceleratorState._reset_state(reset_partial_state=True)
    lengths = [random.Random(n).randint(2, 12) if n % 4 and mix.padding else 12 for n in range(16)]
    options = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "learning_rate": 2e-2,
        "adam_epsilon": 1e-2,  # so that a gradient which is only rounding moves nothing
        "train_sampling_strategy": "sequential",
        "bf16": mix.autocast,
        "gradient_accumulation_steps": mix.accumulation,
        "gradient_checkpointing": mix.checkpointing is not None,
        "gradient_checkpointing_kwargs": {"use_reentrant": bool(mix.checkpointing)},
        "save_strategy": "steps" if mix.resumes else "no",
        "save_steps": SAVED_AT,
        "disable_tqdm": True,
    }
    return transformers.Trainer(
        model_of(mix, device),
        transformers.TrainingArguments(**settings(folder, device) | options),
        lambda rows: uneven("cpu", [lengths[row] for row in rows], rows[0]),
        list(range(len(lengths))),
        callbacks=list(callbacks),
    )


def update(trainer, checkpoint=None):
    """What the training has added to the weights."""
    before = torch.cat([weight.detach().double().flatten() for weight in trained_by(trainer.model)])
    trainer.train(checkpoint)
    return torch.cat([weight.detach().flatten() for weight in trained_by(trainer.model)]) - before


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("seed", SEEDS)
def test_any_mix_of_features_trains_as_accurately_as_stock(seed, device, tmp_path, request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    print(mix := mix_of(seed, device))
    generating = Generating(model_of(mix, device))
    whole = replace(mix, resumes=False)
    exact = update(
        trainer_of(replace(whole, dtype=torch.float32, autocast=False), device, tmp_path)
    )

    def patched(*callbacks):
        trainer = trainer_of(mix, device, tmp_path, [*callbacks, *[generating] * mix.generates])
        fusenorm.patch(trainer, graphs=mix.graphs, fp8=mix.fp8, master_weights=mix.master_weights)
        return trainer

    with fusenorm.trace() as calls:
        if mix.resumes:
            patched(Stopping()).train()
        trainer = patched()
        ours = update(trainer, str(tmp_path / f"checkpoint-{SAVED_AT}") if mix.resumes else None)

    peer = trainer_of(whole, device, tmp_path)
    for name, text in fusenorm.report(trainer.model).patched.items():
        if "fp8_linear" in text and isinstance(
            layer := peer.model.get_submodule(name), torch.nn.Linear
        ):
            follow_the_recipe(layer)
    stock = update(peer)

    ran = [call.op for call in calls]
    assert ran.count("adamw") == STEPS
    wanted = {"lora": mix.lora, "dequantize_4bit": mix.four_bit, "fp8_linear": mix.fp8}
    # Only a GPU's grouped products in bfloat16 leave the experts' rows uncounted by the host.
    if mix.family != "qwen3_moe" or device == "cuda":
        wanted["replay"] = mix.graphs
        wanted["decode_attention"] = mix.graphs and mix.generates
    wanted |= {"varlen_attention": True} if mix.padding else {}
    assert {name: name in ran for name in wanted} == wanted, fusenorm.report(trainer)

    rounding = 0.02 if mix.autocast or mix.dtype != torch.float32 else 1e-3
    assert (ours - exact).norm() <= (2 if mix.fp8 else 1.5) * (
        stock - exact
    ).norm() + rounding * exact.norm()
    assert len(generating.logits) == 2 * mix.generates
    for steps, at_once, expected in generating.logits:
        allowed = 1.5 * (at_once - expected).norm() + rounding * expected.norm()
        assert (steps - expected).norm() <= allowed
