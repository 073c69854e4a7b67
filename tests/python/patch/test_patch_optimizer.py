"""A patched trainer's AdamW, against the stock trainer's."""

import pytest
import torch
import transformers

import fusenorm
from small_models import adapted, build
from support import assert_near, assert_same_bits
from training import settings

STEPS = 4
OPTIONS = {"max_steps": STEPS, "learning_rate": 3e-3, "weight_decay": 0.1, "adam_beta2": 0.95}
OPTIONS |= {"adam_epsilon": 1e-5, "warmup_steps": 1, "max_grad_norm": 0.5, "disable_tqdm": True}


@pytest.fixture
def trainer_of(tmp_path, device):
    def make(prepare=lambda model: model, kind=transformers.Trainer, parts=None, **options):
        torch.manual_seed(0)
        model, ids = prepare(build("llama", device)), torch.randint(3, 97, (16, 8))
        arguments = transformers.TrainingArguments(**settings(tmp_path, device) | OPTIONS | options)
        data = [{"input_ids": row, "labels": row} for row in ids]
        return kind(model, arguments, train_dataset=data, **parts or {})

    return make


def trained(trainer, checkpoint=None):
    """The logs and the weights; and how often our optimiser ran."""
    with fusenorm.trace() as calls:
        trainer.train(checkpoint)
    logs = trainer.state.log_history[:STEPS]
    names = "loss", "grad_norm", "learning_rate"
    found = {name: torch.tensor([log[name] for log in logs]) for name in names}
    return found | trainer.model.state_dict(), [call.op for call in calls].count("adamw")


def patched(trainer, **options):
    fusenorm.patch(trainer, **options)
    return trainer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optim": "adamw_torch", "gradient_accumulation_steps": 2},
        {"max_grad_norm": 0.0},
        {"prepare": adapted},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_run_is_the_stock_trainers(options, trainer_of, monkeypatch):
    expected, _ = trained(trainer_of(**options))
    trainer = patched(trainer_of(**options))
    assert "The optimiser is adamw, which also clips." in str(fusenorm.report(trainer))
    if options.get("max_grad_norm") != 0:
        monkeypatch.delattr(type(trainer.accelerator), "clip_grad_norm_")
    got, steps = trained(trainer)
    assert steps == STEPS
    assert_near(got, expected, 1e-4)


@pytest.mark.parametrize("first", ["stock", "patched"])
def test_either_resumes_the_others_checkpoint(first, trainer_of, tmp_path):
    whole, rest = (trainer_of(save_strategy="steps", save_steps=2) for _ in range(2))
    patched(whole if first == "patched" else rest)
    expected, _ = trained(whole)
    got, steps = trained(rest, str(tmp_path / "checkpoint-2"))
    assert steps == 2 * (first == "stock")
    assert rest.optimizer.param_groups[0]["fused"]
    assert_near(got, expected, 1e-4)


def test_master_weights_keep_small_updates_and_resume_with_their_bits(trainer_of, tmp_path):
    def travelled(prepare, **options):
        trainer = patched(trainer_of(prepare, **slow), graphs=False, **options)
        start = torch.cat([p.detach().flatten().float() for p in trainer.model.parameters()])
        weights, _ = trained(trainer)
        now = torch.cat([p.detach().flatten().bfloat16() for p in trainer.model.parameters()])
        return now - start, weights

    # Without graphs, since a replay that is not checkpointed may differ by a rounding.
    slow = {"learning_rate": 2e-4, "save_strategy": "steps", "save_steps": 2}
    exact, _ = travelled(lambda model: model.bfloat16().float())
    plain, _ = travelled(torch.nn.Module.bfloat16)
    mastered, expected = travelled(torch.nn.Module.bfloat16, master_weights=True)
    assert (mastered - exact).norm() < 0.25 * (plain - exact).norm()
    for asks in (True, False):  # a checkpoint's master weights are never dropped
        rest = patched(
            trainer_of(torch.nn.Module.bfloat16, **slow), master_weights=asks, graphs=False
        )
        assert_same_bits(trained(rest, str(tmp_path / "checkpoint-2"))[0], expected)
        assert "adamw with master weights" in str(fusenorm.report(rest))
    fusenorm.patch(rest)
    assert {state["exp_avg"].dtype for state in rest.optimizer.state.values()} == {torch.bfloat16}


def test_a_callback_sees_clipped_gradients(trainer_of):
    class Looks(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())

    norms, trainer = [], patched(trainer_of(parts={"callbacks": [Looks]}))
    got, steps = trained(trainer)
    assert norms == pytest.approx([0.5] * STEPS, 1e-4)
    assert steps == STEPS
    assert "a callback or a hook could see" in fusenorm.report(trainer).skipped["optimizer"]
    assert_near(got, trained(trainer_of())[0], 1e-4)


def test_a_layer_that_is_unfrozen_later_counts_in_the_norm(trainer_of):
    class Unfreezes(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model.requires_grad_()

    def freeze(model):
        model.model.layers[0].requires_grad_(False)
        return model

    stock, ours = (trainer_of(freeze, parts={"callbacks": [Unfreezes]}) for _ in range(2))
    assert_near(trained(patched(ours))[0], trained(stock)[0], 1e-4)


class _Chooses(transformers.Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.AdamW(self.model.parameters(), amsgrad=True)
        return self.optimizer


def _handed(trainer_of):
    trainer = trainer_of()
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
    return trainer


def _sparse(model):
    model.unused = torch.nn.Embedding(2, 2, sparse=True)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (_handed, "built before"),
        (lambda make: make(kind=_Chooses), "your own code"),
        (
            lambda make: make(parts={"optimizer_cls_and_kwargs": (torch.optim.AdamW, {})}),
            "own code",
        ),
        (lambda make: make(optim="sgd"), "'sgd'"),
        (lambda make: make(_sparse), "sparse"),
        (lambda make: make(torch.nn.Module.double), "no plain tensors"),
    ],
)
def test_other_optimisers_stay_and_refuse_master_weights(make, reason, trainer_of):
    with pytest.raises(ValueError, match=f"master_weights: .*{reason}"):
        fusenorm.patch(trainer := make(trainer_of), master_weights=True)
    assert "_fusenorm" not in vars(trainer.model)
    assert reason in fusenorm.patch(trainer).skipped["optimizer"]
    trainer.create_optimizer()
    assert type(trainer.optimizer).__module__.startswith("torch.")


def test_skip_unpatch_and_wrong_arguments(trainer_of):
    assert trained(patched(trainer_of(), skip=["adamw"]))[1] == 0
    fusenorm.unpatch(trainer := patched(trainer_of()))
    assert trained(trainer)[1] == 0
    with pytest.raises(ValueError, match=r"master_weights: .* it is no trainer"):
        fusenorm.patch(trainer.model, master_weights=True)
    with pytest.raises(ValueError, match=r"master_weights: .* 'adamw'"):
        fusenorm.patch(trainer_of(), master_weights=True, skip=["adamw"])
    with pytest.raises(TypeError, match="master_weights"):
        fusenorm.patch(trainer, master_weights=1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="a trainer scales its loss on a GPU only")
@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_float16_skips_the_steps_that_stock_skips(optim, trainer_of):
    def run(trainer):
        trainer.accelerator.scaler._init_scale = 2.0**60  # the first step overflows
        trainer.accelerator.scaler.set_backoff_factor(2.0**-52)
        found, _ = trained(trainer)
        assert not found["grad_norm"][0].isfinite()
        return found | {"grad_norm": found["grad_norm"][1:]}

    expected = run(trainer_of(fp16=True, optim=optim))
    assert_near(run(patched(trainer_of(fp16=True, optim=optim))), expected, 1e-2)


def test_batches_of_the_libraries_collators_are_copied_without_waiting(trainer_of, device):
    trainer = patched(trainer_of())
    assert trainer.get_train_dataloader()._non_blocking == (device == "cuda")
    trainer.data_collator = lambda rows: rows
    assert not trainer.get_train_dataloader()._non_blocking
