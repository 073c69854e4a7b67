"""Patched models as trainers use them: loaded from disk, switched between modes, checkpointed."""

import collections
import math
import pickle

import peft
import pytest
import torch
import transformers

import fusenorm
import small_models
from training import LAYERS, STEPS, TEXTS, settings


@pytest.fixture
def loaded(tmp_path):
    small_models.build("qwen3", "cpu").save_pretrained(tmp_path)
    return transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def operations(model):
    with fusenorm.trace() as calls:
        model(small_models.tokens("cpu"))
    return [call.op for call in calls]


def test_train_and_eval_leave_a_loaded_model_fused(loaded):
    fusenorm.patch(loaded, graphs=False)
    expected = operations(loaded)
    assert set(expected) == small_models.ARCHITECTURES["qwen3"][1]
    for model in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert operations(model.train()) == operations(model.eval()) == expected


def test_our_norms_take_the_place_of_hub_kernels_and_other_modules_keep_theirs(loaded):
    kernels = pytest.importorskip("kernels", reason="only the newest transformers runs with it")
    served = []

    class Layer(torch.nn.Module):
        def forward(self, hidden_states):
            served.append(self)
            return type(self).forward(self, hidden_states)

    class Repository:
        def load(self):
            return Layer

    def hub_serves(mode):
        served.clear()
        with kernels.use_kernel_mapping({"RMSNorm": {"cpu": Repository()}}, inherit_mapping=False):
            kernels.kernelize(loaded, mode=mode, device="cpu")
        return operations(loaded), len(served)

    assert hub_serves(kernels.Mode.INFERENCE) == ([], 9)
    fusenorm.patch(loaded.model.layers)
    expected = operations(loaded)
    assert expected.count("add_rms_norm") == expected.count("qk_norm_rope") == 2
    assert hub_serves(kernels.Mode.TRAINING) == (expected, 1)
    assert served == [loaded.model.norm]
    fusenorm.unpatch(loaded)
    assert hub_serves(kernels.Mode.INFERENCE) == ([], 9)


def test_an_offloaded_model_stays_fused_through_train_and_eval(loaded, tmp_path):
    places = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "cpu"}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    model = type(loaded).from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "disk"
    )
    assert not fusenorm.patch(model).skipped
    expected, ids = operations(model), small_models.tokens("cpu")
    assert expected.count("silu_and_mul") == 2
    assert operations(model.train()) == operations(model.eval()) == expected
    torch.testing.assert_close(model(ids).logits, loaded(ids).logits, rtol=1e-4, atol=1e-4)


def saved_bytes(model):
    sizes, ids = [], small_models.tokens("cpu")
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        model(ids, labels=ids)
    return sum(sizes)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_stays_on(loaded, reentrant):
    ids = small_models.tokens("cpu")
    loaded.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    stock, expected = saved_bytes(loaded), small_models.results(loaded, ids)
    fusenorm.patch(loaded)
    assert saved_bytes(loaded) <= stock
    assert set(operations(loaded)) == set(small_models.QWEN3)
    torch.testing.assert_close(small_models.results(loaded, ids), expected, rtol=1e-4, atol=1e-5)


def train_both(make):
    """The losses of a stock trainer and of a patched one, and what the latter ran."""
    losses = []
    for patches in (False, True):
        transformers.set_seed(0)
        trainer = make()
        assert not (patches and fusenorm.patch(trainer, graphs=False).skipped)
        with fusenorm.trace() as calls:
            trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert len(losses[0]) == STEPS
    return losses, collections.Counter(call.op for call in calls)


def expected_calls(checkpoints, device):
    # On a GPU, backward runs on a thread that the trace does not see.
    runs = STEPS * LAYERS * (1 + (checkpoints and device == "cpu"))
    return {"rope": runs, "silu_and_mul": runs, "add_rms_norm": runs * (2 - checkpoints)}


@pytest.mark.parametrize("checkpoints", [False, True])
def test_trainer_has_the_stock_losses(pretrained, tokenizer, tmp_path, device, checkpoints):
    rows = [tokenizer(text).input_ids[:24] for text in TEXTS]

    def make():
        return transformers.Trainer(
            transformers.AutoModelForCausalLM.from_pretrained(pretrained),
            transformers.TrainingArguments(
                gradient_checkpointing=checkpoints, **settings(tmp_path, device)
            ),
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        )

    (stock, patched), ran = train_both(make)
    assert patched == pytest.approx(stock, rel=1e-4)
    assert ran["linear_cross_entropy"] == STEPS
    assert ran.items() >= expected_calls(checkpoints, device).items()


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_sft_trainer_has_the_stock_losses(trl, pretrained, tmp_path, device, lora, checkpoints):
    import datasets

    def make():
        changed = {} if checkpoints else {"gradient_checkpointing": False}
        return trl.SFTTrainer(
            pretrained,
            trl.SFTConfig(max_length=24, **changed, **settings(tmp_path, device)),
            train_dataset=datasets.Dataset.from_dict({"text": TEXTS}),
            peft_config=peft.LoraConfig(target_modules="all-linear") if lora else None,
        )

    (stock, patched), ran = train_both(make)
    assert patched == pytest.approx(stock, rel=1e-2)  # its default is autocast to bfloat16
    assert ran["linear_log_probs"] == STEPS
    assert ran.items() >= expected_calls(checkpoints, device).items()


def test_dpo_s_reference_model_is_patched_too(trl, pretrained, tmp_path, device):
    import datasets

    columns = {"prompt": ["Python"] * 2, "chosen": [" raises"] * 2, "rejected": [" sings"] * 2}
    load = transformers.AutoModelForCausalLM.from_pretrained
    trainer = trl.DPOTrainer(
        load(pretrained),
        load(pretrained),
        trl.DPOConfig(**settings(tmp_path, device) | {"max_steps": 1}),
        train_dataset=datasets.Dataset.from_dict(columns),
    )
    assert {name.split(".")[0] for name in fusenorm.patch(trainer).patched} == {
        "model",
        "ref_model",
    }
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-6)
    fusenorm.unpatch(trainer)
    assert not operations(trainer.ref_model.cpu())


def test_a_trainer_counts_its_operations_and_restores_training_mode_as_before(tmp_path):
    class Evaluates(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            modes.append(model.model.layers[1].mlp.training)
            model.model.layers[1].mlp.train(state.global_step != 2)

    found = []
    for patch in (lambda _: None, fusenorm.patch):
        rows, modes = [dict.fromkeys(["input_ids", "labels"], [5] * n) for n in (3, 9, 4, 6)], []
        settings = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=1,
            num_train_epochs=1,
            save_strategy="no",
            use_cpu=True,
        )
        model = small_models.build("qwen3", "cpu")
        trainer = transformers.Trainer(model, settings, train_dataset=rows, callbacks=[Evaluates])
        patch(trainer)
        trainer.train()
        found.append((trainer.state.total_flos, modes, "train" in vars(model)))
    assert found[1] == found[0] == (found[0][0], [True] * 4, False)
    assert found[0][0] > 0
