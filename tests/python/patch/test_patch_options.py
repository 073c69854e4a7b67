"""`skip=`, `fusenorm.report` and `report.source`."""

import ast
import collections
import copy
import inspect
import pickle
import re
import sys
import textwrap

import pytest
import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn

import fusenorm
import own_models
from comparing import WIDTH, assert_alike, built, sample, step
from small_models import QWEN3, adapted, build, counts, results, tokens
from support import assert_near

NORMS = {"rms_norm", "add_rms_norm", "qk_norm_rope", "layer_norm", "add_layer_norm"}


def entered(function, call):
    """The modules on which `call()` runs that very function."""
    modules = []

    def note(frame, event, _):
        if event == "call" and frame.f_code is function.__code__:
            modules.append(frame.f_locals["self"])

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return modules


def patched_like_stock(stock, device, **options):
    model = copy.deepcopy(stock)
    fusenorm.patch(model, **options)
    assert_near(results(model, tokens(device)), results(stock, tokens(device)), 1e-4)
    return model


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ((), QWEN3),
        (["norm"], {"rope": 2, "silu_and_mul": 2}),
        (["residual"], {"rms_norm": 5, "qk_norm_rope": 2, "silu_and_mul": 2}),
        (["rope"], {"rms_norm": 5, "add_rms_norm": 4, "silu_and_mul": 2}),
        (["activation"], {"rms_norm": 1, "add_rms_norm": 4, "qk_norm_rope": 2}),
        (["linear"], QWEN3),
        (["gated_norm", "modulation", "lora", "embedding", "experts"], QWEN3),
        (("norm", "rope", "activation"), {}),
    ],
    ids=str,
)
def test_a_skipped_fusion_does_not_run_and_the_others_do(device, skip, expected):
    model, ids = patched_like_stock(build("qwen3", device), device, skip=skip), tokens(device)
    assert counts(model, ids) == expected
    assert counts(model, ids, labels=ids) == expected | {"cross_entropy": 1}


@pytest.mark.parametrize(
    ("architecture", "fusion", "operation"),
    [
        ("mamba2", "gated_norm", "gated_rms_norm"),
        ("qwen3_moe", "experts", "moe_experts"),
        ("olmo2", "residual", "norm_then_add"),
        ("gpt2", "activation", "bias_gelu"),
        ("qwen3", "loss", "cross_entropy"),
    ],
)
def test_the_other_fusions_can_be_skipped(device, architecture, fusion, operation):
    model, ids = patched_like_stock(build(architecture, device), device), tokens(device)
    assert operation in counts(model, ids, labels=ids)
    fusenorm.patch(model, skip=[fusion])
    ran = counts(model, ids, labels=ids)
    assert operation not in ran
    assert ran.keys() & NORMS


def test_a_skipped_loss_keeps_its_logits(device):
    model, ids = build("qwen3", device), tokens(device)
    fusenorm.patch(model, keep_logits=False, skip=["loss"])
    assert counts(model, ids, labels=ids) == QWEN3
    assert model(ids, labels=ids).logits.shape == (2, 9, 97)


@pytest.mark.parametrize(
    ("fusion", "kind"), [("linear", nn.Linear), ("lora", LoraLinear), ("embedding", nn.Embedding)]
)
def test_fusions_without_a_kernel_can_be_skipped(device, fusion, kind):
    stock, ids = build("qwen3", device, tie_word_embeddings=True), tokens(device)
    stock = adapted(stock) if fusion == "lora" else stock

    def calls(model):
        return len(entered(kind.forward, lambda: model(ids, labels=ids)))

    assert calls(patched_like_stock(stock, device)) < calls(stock)
    assert calls(patched_like_stock(stock, device, skip=[fusion])) == calls(stock)


class Modulates(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.table, self.linear = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        shift, scale, gate = self.table(x[:, :1]).chunk(3, -1)
        return x + gate * self.linear(self.norm(x) * (1 + scale) + shift)


@pytest.mark.parametrize("skip", [[], ["modulation"]], ids=str)
def test_modulation_can_be_skipped(device, skip):
    def patch(model):
        assert ("modulat" in str(fusenorm.patch(model, skip=skip).patched)) != bool(skip)

    ran = assert_alike(Modulates, lambda model: step(model, sample(device)), device, patch=patch)
    assert ran == {"layer_norm": 1} | ({} if skip else {"gated_add": 1})


@pytest.mark.parametrize(
    ("pattern", "lost"),
    [
        ("model.layers.0.mlp", {"silu_and_mul": 1}),
        ("*.mlp", {"silu_and_mul": 2}),
        ("model.layers.[1-9].mlp", {"silu_and_mul": 1}),
        ("model.norm", {"add_rms_norm": 1}),
        ("*.post_attention_layernorm", {"add_rms_norm": 2}),
        ("*.self_attn", {"qk_norm_rope": 2}),
        ("*", QWEN3),
    ],
)
def test_a_pattern_skips_modules_with_all_that_they_hold(device, pattern, lost):
    model = patched_like_stock(build("qwen3", device), device, skip=[pattern])
    expected = collections.Counter(QWEN3) - collections.Counter(lost)
    assert counts(model, tokens(device)) == expected


@pytest.mark.parametrize(
    "name",
    [
        "blocks.1.first",
        "blocks.0.second",
        "blocks.0.attention.k",
        "blocks.0.mlp.down",
        "blocks.1",
        "embedding",
        "lm_head",
    ],
)
def test_no_fusion_of_a_parent_bypasses_a_skipped_module(device, name):
    model, ids = built(own_models.LanguageModel, device), tokens(device)
    expected, module = model(ids, ids)["loss"], model.get_submodule(name)
    report = fusenorm.patch(model, keep_logits=False, skip=[name])
    assert name not in report.patched
    assert module in entered(type(module).forward, lambda: model(ids, ids))
    assert counts(model, ids, ids)["rope"]
    torch.testing.assert_close(model(ids, ids)["loss"], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_skip_survives_copying_and_changes_with_the_next_patch(device, copied):
    model, ids = build("qwen3", device), tokens(device)
    fusenorm.patch(model)
    fusenorm.patch(model, skip=["residual", "*.0.mlp"])
    other = copied(model)
    expected = {"rms_norm": 5, "qk_norm_rope": 2, "silu_and_mul": 1}
    assert counts(other, ids) == counts(model, ids) == expected
    assert fusenorm.report(other).patched == fusenorm.report(model).patched
    fusenorm.patch(other)
    assert (counts(other, ids), counts(model, ids)) == (QWEN3, expected)


def test_one_model_s_skip_is_not_another_s(device):
    first, second, third = (build("qwen3", device) for _ in range(3))
    for model, skip in ((first, []), (second, ["activation"]), (third, [])):
        fusenorm.patch(model, skip=skip)
    ran = [counts(model, tokens(device)).get("silu_and_mul") for model in (first, second, third)]
    assert ran == [2, None, 2]


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize(
    ("skip", "error", "message"),
    [
        (["norms"], ValueError, "skip.*norms"),
        (["norm", "model.layers.7.*"], ValueError, r"skip.*model\.layers\.7"),
        ([3], TypeError, "skip.*int"),
        (3, TypeError, "skip.*int"),
    ],
)
def test_a_bad_skip_changes_nothing(patched, skip, error, message):
    model = build("qwen3", "cpu")
    if patched:
        fusenorm.patch(model)
    with pytest.raises(error, match=message):
        fusenorm.patch(model, skip=skip)
    assert counts(model, tokens("cpu")) == (QWEN3 if patched else {})


def fused_calls(model):
    found = re.search(r"(\d+) calls? ran fused", str(fusenorm.report(model)))
    return int(found[1]) if found else 0


def test_report_gives_what_patch_returned():
    model = build("qwen3", "cpu")
    for options in ({}, {"skip": ["rope"]}, {"keep_logits": False}):
        report = fusenorm.patch(model, **options)
        again = fusenorm.report(model)
        assert (again.patched, again.skipped) == (report.patched, report.skipped)
        assert str(again) == str(report)
        assert "model.layers.0.mlp" in again.patched
        assert not fused_calls(model)


def test_report_needs_a_patched_model():
    model = own_models.RMSNorm(WIDTH)
    with pytest.raises(ValueError, match="patch"):
        fusenorm.report(model)
    fusenorm.patch(model)
    fusenorm.unpatch(model)
    with pytest.raises(ValueError, match="patch"):
        fusenorm.report(model)
    with pytest.raises(TypeError, match="str"):
        fusenorm.report("Qwen/Qwen3-1.7B")


def test_a_report_counts_the_calls_of_its_own_model(device):
    first, second = (own_models.RMSNorm(WIDTH).to(device) for _ in range(2))
    fusenorm.patch(first), fusenorm.patch(second)
    for _ in range(12):
        first(sample(device))
    third = copy.deepcopy(first)
    second(sample(device)), third(sample(device))
    assert (fused_calls(first), fused_calls(second)) == (12, 1)


def test_each_step_adds_as_many_calls(device):
    fusenorm.patch(model := build("qwen3", device))
    model(tokens(device))
    once = fused_calls(model)
    with fusenorm.trace():
        model(tokens(device))
    assert fused_calls(model) == 2 * once > 0


def in_float64(model, x):
    return model.double(), x.double()


def with_a_hook(model, x):
    model.act.register_forward_hook(lambda *_: None)
    return model, x


def with_another_activation(model, x):
    model.act = nn.Tanh()
    return model, x


class Mlp(own_models.Mlp):
    def __init__(self):
        super().__init__(WIDTH, 8)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("change", "reason"),
    [(in_float64, "float64|dtype"), (with_a_hook, "hook"), (with_another_activation, "changed")],
)
def test_a_report_says_why_calls_ran_unfused(device, change, reason):
    def lines():
        return set(str(fusenorm.report(model)).splitlines())

    fusenorm.patch(model := Mlp().to(device))
    model(sample(device))
    before, (model, x) = lines(), change(model, sample(device))
    for _ in range(7):
        assert not counts(model, x)
    assert [line for line in lines() - before if re.search(reason, line)]
    assert [line for line in lines() - before if re.search(r"\b7\b", line)]


class Clamps(own_models.RMSNorm):
    def forward(self, x):
        return super().forward(x.clamp(-9, 9))


@pytest.mark.parametrize(
    ("case", "ending"),
    [
        ("norm", "`fusenorm.rms_norm` or `layer_norm` in its forward"),
        ("skip", "Leave it out of `skip` to fuse it"),
        ("activation", "`fusenorm.silu_and_mul` or its kin in its forward"),
        ("no source", "define its class in a file"),
        ("no loss", "`fusenorm.linear_cross_entropy` on the hidden states"),
    ],
)
def test_a_skipped_line_ends_with_a_remedy(case, ending):
    part = Clamps(WIDTH) if case == "norm" else Mlp()
    if case == "activation":
        part.act = nn.Sequential(nn.SiLU(), nn.Hardtanh(-9, 9))
    if case == "no source":
        part.__class__ = type("Typed", (Mlp,), {"forward": eval("lambda self, x: self.up(x)")})
    options = {"skip": {"skip": ["0"]}, "no loss": {"keep_logits": False}}.get(case, {})
    report = fusenorm.patch(nn.Sequential(part), **options)
    (line,) = report.skipped.values()
    assert line.endswith(ending)
    assert line in str(report)


def test_source_is_the_rewritten_code():
    model = build("qwen3", "cpu")
    report = fusenorm.patch(model)
    for name in ("model", "model.layers.0", "model.layers.1.self_attn", "model.layers.1.mlp"):
        original = inspect.getsource(type(model.get_submodule(name)).forward)
        text = report.source(name)
        assert "def forward(" in text
        assert ast.dump(ast.parse(text)) != ast.dump(ast.parse(textwrap.dedent(original)))
        assert fusenorm.report(model).source(name) == text
    assert "attention_interface" in report.source("model.layers.1.self_attn")


def test_source_of_a_module_that_does_not_exist():
    report = fusenorm.patch(build("qwen3", "cpu"))
    with pytest.raises(ValueError, match=r"model\.layers\.7"):
        report.source("model.layers.7")
