"""The logits stay an ordinary tensor, and a trainer gets them exactly where it reads them."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers

import fusenorm
from small_models import adapted, build, counts, tokens
from support import assert_near

EITHER = pytest.mark.parametrize("keeps", [True, False])
HEADS = {"qwen3": {}, "gemma2": {"final_logit_softcapping": 1.5}, "cohere": {}, "mamba2": {}}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def both(stock, use, **options):
    fusenorm.patch(patched := copy.deepcopy(stock), **options)
    return [{"result": use(model), **gradients(model)} for model in (patched, stock)]


@pytest.mark.parametrize("architecture", HEADS)
def test_a_hook_on_the_logits_sees_and_changes_their_gradient(device, architecture):
    def use(model):
        output, seen = model(tokens(device), labels=tokens(device)), []
        output.logits.register_hook(lambda g: seen.append(g.clone()) or g.flip(1))
        output.loss.backward()
        return seen[0]

    assert_near(*both(build(architecture, device, **HEADS[architecture]), use), 1e-4)


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize("through", [lambda t: t.data, torch.Tensor.detach, lambda t: t.data[:, 3]])
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt2"])
def test_logits_may_be_changed_before_backward(device, architecture, through, held):
    def use(model):
        output = model(tokens(device), labels=tokens(device))
        through(output.logits).div_(0.25)
        loss, result = output.loss, output.logits.detach() if held else output.loss.detach()
        del output
        loss.backward()
        return result

    assert_near(*both(build(architecture, device, **HEADS.get(architecture, {})), use), 1e-4)


@pytest.mark.parametrize("dora", [False, True])
def test_two_adapters_on_the_head_share_one_backward_pass(device, dora):
    options = {"target_modules": ["lm_head"], "use_dora": dora}
    stock, ids = adapted(build("qwen3", device), **options), tokens(device)
    stock.add_adapter("other", peft.LoraConfig(init_lora_weights=False, **options))

    def use(model):
        first = model(ids, labels=ids).loss
        model.set_adapter("other")
        total = first + model(ids, labels=ids).loss
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora" in name)
        with model.disable_adapter():
            pass
        model.base_model.model.lm_head.scaling["other"] = 0.0
        total.backward()
        return total

    assert_near(*both(stock, use, keep_logits=False), 1e-4)


@EITHER
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.filterwarnings("ignore:Part of a")
@pytest.mark.parametrize(
    "options",
    [
        {"trainable_token_indices": [3, 4]},
        {"trainable_token_indices": [3, 4], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_a_tied_head_that_is_no_linear_layer(device, keeps, first, options):
    base, ids, found = build("qwen3", device, tie_word_embeddings=True), tokens(device), []
    for patches in (True, False):
        model = copy.deepcopy(base)
        if patches and first:
            fusenorm.patch(model, keep_logits=keeps)
        model = adapted(model, **options)
        if patches and not first:
            fusenorm.patch(model, keep_logits=keeps)
        (loss := model(ids, labels=ids).loss).backward()
        found.append({"loss": loss, **gradients(model)})
    assert_near(*found, 1e-4)


@pytest.fixture
def make(tmp_path, device):
    def trainer(kind=transformers.Trainer, model=None, more=None, **options):
        rows = [{"input_ids": row, "labels": row} for row in tokens("cpu").tolist()]
        options |= {"use_cpu": device == "cpu", "save_strategy": "no", "max_steps": 1}
        return kind(
            model or build("qwen3", device),
            transformers.TrainingArguments(tmp_path, disable_tqdm=True, **options),
            train_dataset=rows,
            eval_dataset=rows,
            **more or {},
        )

    yield trainer
    accelerate.state.AcceleratorState._reset_state(True)


@EITHER
def test_compute_metrics_gets_the_logits_and_training_holds_none(make, keeps):
    more = {"compute_metrics": lambda found: {"mean": float(abs(found.predictions).mean())}}
    stock, trainer = make(more=more), make(more=more)
    trainer.model.load_state_dict(stock.model.state_dict())
    fusenorm.patch(trainer, keep_logits=keeps)
    assert trainer.evaluate()["eval_mean"] == pytest.approx(stock.evaluate()["eval_mean"], rel=1e-4)
    assert trainer.predict(trainer.eval_dataset).predictions.shape == (2, 9, 97)
    assert counts(trainer.train)["linear_cross_entropy"] == 1
    ids = tokens(trainer.args.device)
    assert (trainer.model(ids, labels=ids).logits is not None) == keeps
    fusenorm.unpatch(trainer)
    assert not vars(trainer).keys() & {"compute_loss", "prediction_step"}


class ReadsLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        return loss + outputs.logits.square().mean()


class Wraps(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        output = self.model(input_ids, labels=labels)
        return {"loss": output.loss + output.logits.square().mean()}


class Extends(transformers.Qwen3ForCausalLM):
    def forward(self, input_ids, labels):
        output = super().forward(input_ids, labels=labels)
        return {"loss": output.loss + output.logits.square().mean()}


@pytest.mark.parametrize("reader", ["trainer", "wrapper", "subclass", "hook"])
def test_a_training_step_keeps_logits_that_anyone_reads(make, device, reader):
    model = build("qwen3", device)
    if reader == "hook":
        model.register_forward_hook(lambda _, __, output: output.logits.sum() is None or None)
    model = {"wrapper": Wraps, "subclass": lambda m: Extends(m.config)}.get(reader, lambda m: m)(
        model
    )
    trainer = make(ReadsLogits if reader == "trainer" else transformers.Trainer, model)
    fusenorm.patch(trainer)
    assert counts(trainer.train)["cross_entropy"] == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"label_smoothing_factor": 0.1}, "label smoothing"), ({"kind": ReadsLogits}, "ReadsLogits")],
)
def test_the_report_says_when_a_trainer_has_its_own_loss(make, options, reason):
    report = fusenorm.patch(make(**options))
    assert reason in report.skipped["model"]
    assert "cross_entropy" not in str(report.patched)


@EITHER
def test_the_report_names_no_loss_that_a_loop_never_runs(device, keeps):
    model, ids = build("qwen3", device), tokens(device)
    assert "only in a call that passes labels" in str(fusenorm.patch(model, keep_logits=keeps))
    with torch.no_grad():
        model(ids)
    assert not fusenorm.report(model).skipped
    torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), ids.flatten()).backward()
    report = fusenorm.report(model)
    assert "cross_entropy" not in str(report.patched)
    assert "no call has passed labels" in report.skipped[""]
    model(ids, labels=ids)
    report = fusenorm.report(model)
    assert report.patched[""] == ("cross_entropy" if keeps else "linear_cross_entropy")
    assert not report.skipped


@EITHER
def test_patch_after_a_first_evaluation_under_mixed_precision(make, keeps):
    trainer = make(bf16=True)
    stock, ids = trainer.evaluate()["eval_loss"], tokens(trainer.args.device)
    assert not fusenorm.patch(trainer, keep_logits=keeps).skipped
    assert trainer.evaluate()["eval_loss"] == pytest.approx(stock, rel=1e-2)
    operation = "cross_entropy" if keeps else "linear_cross_entropy"
    assert counts(trainer.model, ids, labels=ids)[operation] == 1
    assert counts(trainer.train)["linear_cross_entropy"] == 1
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    assert counts(model, ids, labels=ids)[operation] == 1


def test_unpatch_inside_accelerate_s_wrapper(make):
    trainer = make(bf16=True)
    trainer.evaluate()
    fusenorm.patch(trainer)
    fusenorm.unpatch(trainer)
    assert not counts(trainer.train)


def test_a_teacher_in_a_dictionary_is_patched(make, device):
    trainer = make()
    trainer.teachers = {"large": build("qwen3", device)}
    assert "teachers.large.model.norm" in fusenorm.patch(trainer).patched


def test_another_library_s_trainer_gets_the_remedy():
    with pytest.raises(TypeError, match=r"got lightning\.Trainer\. .* pass the module"):
        fusenorm.patch(type("Trainer", (), {"__module__": "lightning.pytorch"})())
