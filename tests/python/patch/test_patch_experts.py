"""`patch` on transformers' mixtures of experts."""

import copy
import json
import warnings

import pytest
import torch
import transformers

import fusenorm
from small_models import (
    LATENT,
    ROUTED,
    adapted,
    build,
    counts,
    errors,
    pair_of,
    results,
    tokens,
)
from support import assert_near, assert_same_bits

FOUR = {
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "experts_implementation": "grouped_mm",
}
SHARED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
MIXTURES = {
    "mixtral": FOUR | {"num_local_experts": 4},
    "qwen3_moe": FOUR | {"num_experts": 4},
    "gpt_oss": FOUR | {"num_local_experts": 4, "num_experts": 4},
    "deepseek_v3": FOUR | SHARED | LATENT,
}


def mixture(architecture, device, **settings):
    return build(architecture, device, **MIXTURES[architecture] | settings)


def experts_of(model):
    return model.model.layers[0].mlp.experts


def assert_fused_and_right(stock, patched, ids, operations=ROUTED):
    ran = counts(patched, ids)
    assert all(ran.get(name, 0) >= 2 for name in operations), ran
    assert_near(results(patched, ids), results(stock, ids), 1e-4)


@pytest.mark.parametrize("architecture", MIXTURES)
def test_a_loaded_model_trains_with_its_router_loss(device, architecture, tmp_path):
    mixture(architecture, "cpu").save_pretrained(tmp_path)
    stock, patched = pair_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device))
    report, ids = fusenorm.patch(patched), tokens(device, 33)
    assert report.patched["model.layers.1.mlp.experts"] == "moe_experts, with silu_and_mul"
    assert not [name for name in report.skipped if "mlp" in name]
    assert_fused_and_right(stock.train(), patched.train(), ids)

    def trained(model):
        model.zero_grad()
        output = model(ids, labels=ids, output_router_logits=True)
        output.loss.backward()
        assert (getattr(output, "aux_loss", None) is None) == (
            not hasattr(model, "router_aux_loss_coef")
        )
        return {"loss": output.loss, **{name: p.grad for name, p in model.named_parameters()}}

    first = trained(patched)
    assert_near(first, trained(stock), 1e-4)
    assert_same_bits(trained(patched), first)


@pytest.mark.parametrize("architecture", MIXTURES)
def test_generation_is_kept(device, architecture):
    stock, patched = pair_of(mixture(architecture, device))
    ids, options = tokens(device), {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert counts(patched.generate, ids, **options)["moe_experts"] == 8
    assert torch.equal(patched.generate(ids, **options), stock.generate(ids, **options))


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_autocast_is_as_accurate(device, architecture):
    everyone = {"num_experts_per_tok": 4, "experts_implementation": "eager"}  # no rounding reroutes
    stock, patched = pair_of(mixture(architecture, device, **everyone))
    ids, cast = tokens(device, 33), torch.autocast(device, torch.bfloat16)
    exact = results(copy.deepcopy(stock).double(), ids)
    assert counts(cast(patched), ids)["moe_combine"] == 2
    for ours, theirs in zip(
        errors(patched, ids, exact, cast), errors(stock, ids, exact, cast), strict=True
    ):
        assert ours <= 1.5 * theirs


def test_an_unknown_gate_runs_between_our_kernels(device):
    stock, patched = pair_of(mixture("mixtral", device, hidden_act="mish"))
    assert fusenorm.patch(patched).patched["model.layers.0.mlp.experts"].endswith("own activation")
    assert "silu_and_mul" not in counts(patched, tokens(device))
    assert_fused_and_right(stock, patched, tokens(device), ROUTED - {"silu_and_mul"})


def test_a_gate_that_changes_or_is_hooked_runs_as_written(device):
    stock, patched = pair_of(mixture("gpt_oss", device))
    experts_of(stock).limit = experts_of(patched).limit = 0.5
    with pytest.warns(RuntimeWarning, match="GptOssExperts runs unfused"):
        assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 1e-4)

    stock, patched = pair_of(mixture("mixtral", device))
    for model in (stock, patched):
        experts_of(model).act_fn.register_forward_hook(lambda _, x, y: 2 * y)
    assert_fused_and_right(stock, patched, tokens(device), ROUTED - {"silu_and_mul"})


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_adapters_on_the_experts(device, architecture, patched_first):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    stock = mixture(architecture, device)
    other = copy.deepcopy(stock)
    if patched_first:
        fusenorm.patch(other)
    stock, other = adapted(stock, **targets), adapted(other, **targets)
    if not patched_first:
        fusenorm.patch(other)
    assert_fused_and_right(stock, other, tokens(device))


def test_no_configuration_and_no_other_model_shows_the_patch(device, tmp_path):
    model = mixture("qwen3_moe", device)
    sibling = type(model)(model.config).to(device)
    before = json.dumps(vars(model.config), default=str)
    fusenorm.patch(model)
    assert not counts(sibling, tokens(device))
    assert json.dumps(vars(model.config), default=str) == before
    model.save_pretrained(tmp_path)
    assert "fusenorm" not in (tmp_path / "config.json").read_text()
    fusenorm.unpatch(model)
    assert not counts(model, tokens(device))


def test_another_implementation_is_kept_and_named(device, monkeypatch):
    interface = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
    monkeypatch.setitem(interface._global_mapping, "mine", lambda module, x, ids, weights: x)
    stock, patched = pair_of(mixture("mixtral", device))
    for model in (stock, patched):
        model.set_experts_implementation("mine")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 1e-4)
    assert any("MixtralExperts runs unfused" in str(warning.message) for warning in caught)
    assert "'mine'" in fusenorm.patch(patched).skipped["model.layers.0.mlp.experts"]


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_a_patched_mixture_compiles_whole(device, architecture):
    torch.compiler.reset()
    stock, patched = pair_of(mixture(architecture, device))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compiled(model):
        return torch.compile(model, backend=backend, fullgraph=True)

    ids = tokens(device)
    assert_near(results(patched, ids, compiled), results(stock, ids), 1e-4)
    combine = "moe_combine" if architecture == "gpt_oss" else "moe_gated_combine"
    assert f"fusenorm.{combine}" in "".join(graphs)


def test_checkpointing(device):
    stock, patched = pair_of(mixture("qwen3_moe", device).train())
    patched.gradient_checkpointing_enable()
    assert_fused_and_right(stock, patched, tokens(device))
