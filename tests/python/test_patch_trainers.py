"""Patched models as trainers use them: loaded from disk, switched between modes, checkpointed."""

import pickle

import pytest
import torch
import transformers

import fusenorm
import small_models


@pytest.fixture
def loaded(tmp_path):
    small_models.build("qwen3", "cpu").save_pretrained(tmp_path)
    return transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def operations(model):
    with fusenorm.trace() as calls:
        model(small_models.tokens("cpu"))
    return [call.op for call in calls]


def test_train_and_eval_leave_a_loaded_model_fused(loaded):
    fusenorm.patch(loaded)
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
    assert {"rms_norm", "qk_norm_rope", "silu_and_mul"} <= set(operations(loaded))
    torch.testing.assert_close(small_models.results(loaded, ids), expected, rtol=1e-4, atol=1e-5)


def test_trl_trains_a_patched_model_with_lora(loaded, tmp_path):
    trl = pytest.importorskip("trl", reason="only the newest releases include it")
    import datasets
    import peft
    import tokenizers

    words = tokenizers.models.WordLevel({str(token): token for token in range(97)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    )
    fusenorm.patch(loaded)
    trainer = trl.SFTTrainer(
        loaded,
        trl.SFTConfig(
            tmp_path, max_steps=2, use_cpu=True, bf16=False, report_to=[], save_strategy="no"
        ),
        train_dataset=datasets.Dataset.from_dict(
            {"input_ids": small_models.tokens("cpu").tolist()}
        ),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules=["q_proj", "up_proj"]),
    )
    with fusenorm.trace() as calls:
        assert 0 < trainer.train().training_loss < 10
    assert {"rms_norm", "qk_norm_rope", "silu_and_mul"} <= {call.op for call in calls}
