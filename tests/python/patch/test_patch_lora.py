"""PEFT's LoRA in the products, and its own code for everything else."""

import contextlib
import copy

import peft
import pytest
import torch
from peft.tuners.lora import Linear as LoraLinear

import fusenorm
from small_models import QWEN3, Casts, adapted, build, counts, errors, pair_of, results, tokens
from support import assert_near


@contextlib.contextmanager
def peft_s_calls():
    """Without a hook, which would make each layer run PEFT's code."""
    calls, original = [], LoraLinear._check_forward_args
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            LoraLinear, "_check_forward_args", lambda *a, **k: calls.append(original(*a, **k))
        )
        yield calls


def seeded_results(model, ids):
    torch.manual_seed(1)
    return results(model, ids)


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": ["q_proj", "v_proj", "down_proj"], "bias": "all"},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 5}},
        {"lora_dropout": 0.25},
    ],
    ids=["all", "some", "patterns", "dropout"],
)
def test_plain_lora_is_fused(device, patched_first, settings):
    stock, ids = build("qwen3", device, attention_bias=True), tokens(device)
    patched = copy.deepcopy(stock)
    if patched_first:
        fusenorm.patch(patched)
    stock, patched = (adapted(model, **settings).train() for model in (stock, patched))
    if not patched_first:
        report = fusenorm.patch(patched)
        assert "LoRA" in report.patched["base_model.model.model.layers.0.self_attn.q_proj"]
        assert not report.skipped
    assert counts(patched, ids) == QWEN3 | {"lora": 4 if "target_modules" in settings else 8}
    expected = seeded_results(stock, ids)
    with peft_s_calls() as calls:
        assert_near(seeded_results(patched, ids), expected, 1e-4)
        with torch.no_grad():
            logits = patched.eval()(ids).logits
    assert not calls
    assert_near({"y": logits}, {"y": stock.eval()(ids).logits}, 1e-4)
    assert_near({"y": patched.merge_and_unload()(ids).logits}, {"y": logits}, 1e-4)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_a_bfloat16_model_cast_no_activation(device, autocast):
    stock, patched = pair_of(adapted(build("qwen3", device).bfloat16()))
    ids, around = tokens(device, 33), torch.autocast(device, torch.bfloat16, autocast)
    exact = results(copy.deepcopy(stock).double(), ids)
    for ours, theirs in zip(
        *(errors(m, ids, exact, around) for m in (patched, stock)), strict=True
    ):
        assert ours <= 1.5 * theirs
    assert {p.grad.dtype for p in patched.parameters() if p.requires_grad} == {torch.float32}
    with Casts() as casts, around:
        patched.get_base_model().model(ids, use_cache=False)
    assert not [shape for shape in casts.shapes if shape[:2] == (2, 33)]


def test_second_derivatives(device):
    def curvature(model):
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        loss = model(tokens(device)).logits.sin().sum()
        first = torch.autograd.grad(loss, [*trained.values()], create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), [*trained.values()])
        return dict(zip(trained, second, strict=True))

    stock, patched = pair_of(adapted(build("qwen3", device, attn_implementation="eager")))
    assert_near(curvature(patched), curvature(stock), 1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_checkpointing(device, reentrant):
    stock, patched = pair_of(adapted(build("qwen3", device)).train())
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patched.enable_input_require_grads()
    assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 1e-4)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_what_a_checkpoint_keeps_of_narrow_adapters_changes_no_bit(device, dropout):
    base = build("qwen3", device, hidden_size=256, attn_implementation="eager").bfloat16()
    model, ids = adapted(base, r=2, lora_dropout=dropout).train(), tokens(device)
    # Without the adds in the norms, which cross two layers only where there is no checkpoint.
    fusenorm.patch(model, skip=["residual"])
    model.enable_input_require_grads()
    expected = seeded_results(model, ids)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert counts(model, ids, use_cache=False)["lora"] == 8
    torch.testing.assert_close(seeded_results(model, ids), expected, rtol=0, atol=0)


def test_two_active_adapters_mixed_batches_and_disabled_ones(device):
    stock, ids = adapted(build("qwen3", device)), tokens(device)
    stock.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    stock, patched = pair_of(stock.to(device).eval())

    def outcomes(model):
        found = {"mixed": model(ids, adapter_names=["other", "__base__"]).logits}
        with model.disable_adapter():
            found["disabled"] = model(ids).logits
        model.base_model.set_adapter(["default", "other"])
        found |= results(model, ids)
        model.merge_adapter()
        return found | {"merged": model(ids).logits}

    assert_near(outcomes(patched), outcomes(stock), 1e-4)


class Quantised(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.linear(x, (self.weight * 8).round() / 8)


@pytest.mark.parametrize("kind", ["DoRA", "bias", "quantised", "IA3"])
def test_other_kinds_run_peft_s_code_and_the_report_says_so(device, kind):
    base = build("qwen3", device, attention_bias=kind == "bias")
    if kind == "quantised":
        base.model.layers[0].self_attn.q_proj.__class__ = Quantised
    settings = {
        "use_dora": kind == "DoRA",
        "lora_bias": kind == "bias",
        "target_modules": ["q_proj"],
    }
    ia3 = peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[], init_ia3_weights=False)
    stock, patched = pair_of(
        peft.get_peft_model(base, ia3) if kind == "IA3" else adapted(base, **settings)
    )
    name = "base_model.model.model.layers.0.self_attn.q_proj"
    assert "PEFT's own code" in fusenorm.patch(patched).skipped[name]
    # Only the first block's base layer is quantised.
    assert counts(patched, tokens(device)) == QWEN3 | ({"lora": 1} if kind == "quantised" else {})
    assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 1e-4)
