"""Hybrid models without padding, from their layers' graphs, and decoding from one graph."""

import copy
import inspect
import sys

import pytest
import torch
import transformers

import fusenorm
from generating import TOKENS, assert_same_steps, assert_steps_near, prompts, reasons
from hybrids import MODELS, hybrid
from padded import batch, precision
from replaying import checkpointed, near, step, uneven, warmed
from small_models import adapted, pair_of
from training import settings

BOTH = ["qwen3_5_text", "granitemoehybrid"]


def compare(stock, given, device):
    """The tokens that each convolution has got, and the report."""
    fusenorm.patch(patched := copy.deepcopy(stock), keep_logits=False, graphs=False)
    with fusenorm.trace() as calls:
        got = step(patched, given)[0]
    near(got, step(stock, given)[0], device)
    sizes = {call.shapes[0][:2] for call in calls if call.op == "causal_conv1d"}
    return sizes, str(fusenorm.report(patched))


@pytest.mark.parametrize("architecture", MODELS)
def test_training_without_padding(device, architecture):
    stock = hybrid(architecture, device, use_cache=False).train()
    sizes, report = compare(stock, uneven(device, [1, 2, 63, 65]), device)
    assert sizes == {(1, 131)}, report


@pytest.mark.parametrize(
    ("architecture", "options", "kind", "reason"),
    [
        ("qwen3_5_text", {}, "left", ""),
        ("falcon_h1", {}, "left", ""),  # which masks again after its convolution's bias
        ("lfm2", {}, "left", "a bias carries"),
        ("mamba2", {"use_bias": True}, "left", "a bias carries"),
        ("qwen3_5_text", {}, "middle", "in the middle"),
        ("qwen3_5_text", {}, "numbered", "other values"),
    ],
)
def test_padding_stays_where_it_changes_the_result(device, architecture, options, kind, reason):
    given = batch(device, kind.replace("numbered", "right"))
    given["attention_mask"] *= 1 + (kind == "numbered")
    stock = adapted(
        hybrid(architecture, device, use_cache=False, **options), target_modules=r".*in_proj.*"
    )
    sizes, report = compare(stock, given, device)
    assert sizes == {(3, 12) if reason else (1, given["attention_mask"].sum().item())}, report
    assert reason in report


def packed(device, rows):
    positions = torch.cat([torch.arange(n) for n in (1, 2, 63, 65)]).repeat(rows, 1).to(device)
    return uneven(device, [131] * rows) | {"position_ids": positions, "attention_mask": None}


@pytest.mark.parametrize("architecture", BOTH)
def test_borders_that_a_collator_passes_mean_what_they_mean_in_stock(device, architecture):
    stock, given = hybrid(architecture, device, use_cache=False).train(), packed(device, 1)
    given["cu_seq_lens_q"] = torch.tensor([0, 1, 3, 66, 131], dtype=torch.int32, device=device)
    given["seq_idx"] = (given["position_ids"] == 0).cumsum(1).int() - 1
    try:
        stock(**given)
    except ValueError:  # in the later releases
        with pytest.raises(ValueError, match="keep packed sequences apart"):
            pair_of(stock)[1](**given)
    else:
        assert compare(stock, given, device)[0] == {(1, 131)}


@pytest.mark.parametrize("architecture", BOTH)
@pytest.mark.parametrize("kind", ["uneven", "packed", "full", "a cache"])
@pytest.mark.usefixtures("graphs")
def test_layers_replay_from_graphs(device, architecture, kind):
    stock = hybrid(architecture, device, use_cache=kind == "a cache").train()
    given = later = packed(device, 2) if kind == "packed" else uneven(device, [9, 9], 1)
    if kind == "uneven":
        stock, given, later = (
            checkpointed(stock),
            uneven(device, [9, 4, 1]),
            uneven(device, [2, 30, 7]),
        )
    patched = warmed(stock, given)
    later = later | {"input_ids": later["input_ids"].roll(1, 0)}
    with fusenorm.trace() as calls:
        got, replays = step(patched, later)
    assert replays == 2
    assert MODELS[architecture][1] <= {call.op for call in calls}
    near(got, step(stock, later)[0], device)


def test_a_trainer_on_a_loaded_model(device, tmp_path):
    hybrid("qwen3_5_text", "cpu").save_pretrained(tmp_path)
    rows, losses = uneven("cpu", [9, 3, 20, 5, 12, 7]), []
    samples = [{name: tensor[n] for name, tensor in rows.items()} for n in range(6)]
    for patches in (False, True):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        options = settings(tmp_path, device) | {"learning_rate": 1e-2, "bf16": device == "cuda"}
        arguments = transformers.TrainingArguments(**options, use_cache=True)
        trainer = transformers.Trainer(model, arguments, train_dataset=samples)
        report = fusenorm.patch(trainer) if patches else None
        with fusenorm.trace() as calls:
            trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history[:3]])
    assert losses[1] == pytest.approx(losses[0], rel=2e-2 if device == "cuda" else 1e-4)
    assert {call.shapes[0][0] for call in calls if call.op == "gated_delta_rule"} == {1}, report


@pytest.mark.parametrize("architecture", MODELS)
@pytest.mark.usefixtures("graphs")
def test_decoding_steps_are_replayed(device, architecture):
    dense = {"mlp_only_layers": [0, 1]} if architecture == "qwen3_next" else {}
    stock, patched = pair_of(hybrid(architecture, device, **dense))
    with precision(device):
        counts = assert_same_steps(
            stock, patched, prompts(device), 2e-2 if device == "cuda" else 1e-4
        )
    assert counts["replay"] == TOKENS - 3, fusenorm.report(patched)
    mixers = 1 + (architecture in ("mamba2", "falcon_h1"))
    assert counts["conv_step"] == mixers * (TOKENS - 1)
    assert counts["recurrence_step"] == counts["conv_step"] * (architecture != "lfm2")


@pytest.mark.usefixtures("graphs")
def test_beams_and_prompts_from_graphs(device):
    stock, patched = pair_of(hybrid("qwen3_5_text", device))
    options = {"num_beams": 2, "output_logits": True, "return_dict_in_generate": True}
    options |= prompts(device) | {"min_new_tokens": 5, "max_new_tokens": 5}
    with fusenorm.trace() as calls:
        got = patched.generate(**options)
    assert_steps_near(got.logits, stock.generate(**options).logits)
    assert "replay" in {call.op for call in calls}
    for seed in range(3):
        with precision(device):
            given, allowed = prompts(device, seed=seed), 2e-2 if device == "cuda" else 1e-4
            counts = assert_same_steps(stock, patched, given, allowed)
    assert counts["layer"] == 2


@pytest.mark.parametrize("architecture", BOTH)
@pytest.mark.usefixtures("graphs")
@torch.no_grad()
def test_a_cache_of_ones_own_advances_once_a_step(device, architecture, monkeypatch):
    """Whatever happens between two steps."""
    ids, found = uneven(device, [20, 20])["input_ids"], []
    for model in pair_of(hybrid(architecture, device)):
        cache, logits = transformers.DynamicCache(config=model.config), []

        def feed(*places, model=model, logits=logits, cache=cache):
            name = (
                "cache"
                if "cache" in inspect.signature(model.forward).parameters
                else "past_key_values"
            )
            for place in places:
                logits.append(model(ids[:, place].view(2, -1), **{name: cache}).logits)

        with fusenorm.trace() as calls, monkeypatch.context() as changes:
            feed(slice(0, 2), 2, 3, 4, 5)
            kept = copy.deepcopy(cache)
            feed(slice(6, 9), 9)
            feed(6, 7, cache=kept)
            cache.reorder_cache(torch.tensor([1, 1], device=device))
            feed(10)
            model.lm_head.weight.data = 2 * model.lm_head.weight.data
            feed(11, 12)
            home = sys.modules[type(model).__module__]
            update = home.causal_conv1d_update
            changes.setattr(home, "causal_conv1d_update", lambda *a, f=update, **k: -f(*a, **k))
            feed(13, 14)
        layer = cache.layers[0]
        found.append([*logits, layer.conv_states[0], layer.recurrent_states[0]])
        assert cache.get_seq_length() == 15
    assert_steps_near(found[1], found[0])
    assert [call.op for call in calls].count("replay") == 8
    assert "changed after" in reasons(model)
