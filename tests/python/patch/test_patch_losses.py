"""`patch` fuses a model's loss, and with `keep_logits=False` its head too."""

import contextlib
import copy
import io

import peft
import pytest
import torch
import transformers
from torch.nn import functional
from transformers.loss import loss_utils

import fusenorm
import small_models
from fusenorm._ops.loss import linear_loss
from support import LOSSES, assert_near, randomised

pytestmark = pytest.mark.filterwarnings("error:Part of a")
EITHER = pytest.mark.parametrize("keeps", [True, False])
HEADS = {
    "qwen3": {},
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 1.5},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 3.0},
    "gptj": {},  # with a bias
    "mamba2": {},  # with casts around it
    "qwen3_moe": {"output_router_logits": True},
}


def fused(keeps):
    return ["cross_entropy" if keeps else "linear_cross_entropy"]


def pair_of(stock, keeps):
    patched = copy.deepcopy(stock)
    return stock, patched, fusenorm.patch(patched, keep_logits=keeps)


def step(model, device, length=9, **arguments):
    """The loss and the gradients; the logits; and the losses that ran."""
    ids = small_models.tokens(device, length)
    model.zero_grad()
    with fusenorm.trace() as calls:
        output = model(ids, **{"labels": ids.masked_fill(ids % 5 == 0, -100)} | arguments)
    loss, logits = output[:2] if isinstance(output, tuple) else (output.loss, output.logits)
    (0.25 * loss).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss, **gradients}, logits, [call.op for call in calls if call.op in LOSSES]


def assert_alike(stock, patched, device, ran, keeps, **arguments):
    expected, got = (step(model, device, **arguments) for model in (stock, patched))
    assert_near(got[0], expected[0], 1e-4)
    assert got[2] == ran
    torch.testing.assert_close(got[1], expected[1] if keeps else None, rtol=1e-4, atol=1e-4)


@EITHER
@pytest.mark.parametrize("architecture", HEADS)
def test_a_head_with_its_scale_or_cap(device, architecture, keeps):
    model = small_models.build(architecture, device, **HEADS[architecture])
    stock, patched, report = pair_of(model, keeps)
    assert report.patched[""] == fused(keeps)[0]
    assert "" not in report.skipped
    assert_alike(stock, patched, device, fused(keeps), keeps)
    ids = small_models.tokens(device)
    torch.testing.assert_close(patched(ids).logits, stock(ids).logits, rtol=1e-4, atol=1e-4)


@EITHER
def test_what_a_trainer_passes(device, keeps):
    stock, patched, _ = pair_of(small_models.build("qwen3", device), keeps)
    ids = small_models.tokens(device)
    for arguments in (
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40), "shift_labels": ids.flip(1)},
        {"labels": ids % 3, "ignore_index": 0},
        {"logits_to_keep": 4, "labels": ids[:, -4:]},
    ):
        assert_alike(stock, patched, device, fused(keeps), keeps, **arguments)
    with pytest.raises(ValueError, match="batch_size"):  # PyTorch's own error
        stock(ids, labels=ids[:, 1:])
    with pytest.warns(match="runs unfused"), pytest.raises(ValueError, match="batch_size"):
        patched(ids, labels=ids[:, 1:])


def test_the_setting_can_change_and_travels_with_copies(device):
    stock, patched, _ = pair_of(small_models.build("qwen3", device), False)
    torch.save(patched, file := io.BytesIO())
    for model in (
        copy.deepcopy(patched),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert_alike(stock, model, device, fused(False), False)
    fusenorm.patch(patched)
    assert_alike(stock, patched, device, fused(True), True)
    fusenorm.patch(patched, keep_logits=False)
    fusenorm.unpatch(patched)
    assert_alike(stock, patched, device, [], True)
    assert vars(patched).keys() == vars(stock).keys()
    with pytest.raises(TypeError, match="keep_logits: expected a bool"):
        fusenorm.patch(patched, keep_logits="no")
    assert "keep_logits" in fusenorm.patch(patched.model, keep_logits=False).skipped


def test_kept_logits_carry_a_gradient_of_their_own(device):
    stock, patched, _ = pair_of(small_models.build("gemma2", device, **HEADS["gemma2"]), True)
    ids, gradients = small_models.tokens(device), []
    for model in (stock, patched):
        output = model(ids, labels=ids)
        total = output.loss + output.logits.square().mean()
        gradients.append(torch.autograd.grad(total, model.lm_head.weight))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


class Largest(small_models.TorchDispatchMode):
    """Of the tensors that have a number for each class."""

    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (97,):
            self.rows = max(self.rows, result.numel() // 97)
        return result


@pytest.mark.parametrize("head", ["frozen", "adapted", "saved"])
@pytest.mark.parametrize("first", [False, True])
def test_heads_under_peft_never_make_the_whole_logits(device, head, first, monkeypatch):
    monkeypatch.setattr(linear_loss, "_CHUNKS", {"other": (128, 0)})
    options = {
        "frozen": {},
        "adapted": {"target_modules": ["lm_head", "v_proj"]},
        "saved": {"modules_to_save": ["lm_head"]},
    }[head]
    base = small_models.build("qwen3", device)
    stock, patched = copy.deepcopy(base), base
    if first:
        fusenorm.patch(patched, keep_logits=False)
    stock, patched = (small_models.adapted(model, **options) for model in (stock, patched))
    if not first:
        told = fusenorm.patch(patched, keep_logits=False).patched["base_model.model"]
        assert ("one chunk of tokens at a time" in told) == (head != "frozen")
    assert isinstance(patched, peft.PeftModel)
    ran = fused(False) if head == "frozen" else fused(True) * 2  # of the labelled rows
    assert_alike(stock, patched, device, ran, False, length=150)
    with Largest() as largest:
        step(patched, device, 150)
    assert largest.rows <= 128


@EITHER
def test_a_hook_on_the_head_sees_and_changes_the_whole_logits(device, keeps):
    stock, patched, _ = pair_of(small_models.build("gemma2", device, **HEADS["gemma2"]), keeps)
    seen = []
    for model in (stock, patched):
        model.lm_head.register_forward_hook(lambda _, __, y: seen.append(y.shape) or y.flip(-1))
    with pytest.warns(match="whole logits") if not keeps else torch.enable_grad():
        assert_alike(stock, patched, device, fused(True), keeps)
    assert seen == [(2, 9, 97)] * 2
    assert ("has hooks" in fusenorm.patch(patched, keep_logits=keeps).skipped.get("", "")) != keeps


@EITHER
@pytest.mark.filterwarnings("ignore:Part of a")
def test_an_offloaded_head(tmp_path, keeps):
    stock, ids = small_models.build("qwen3", "cpu"), small_models.tokens("cpu")
    stock.save_pretrained(tmp_path)
    places = {"model": "cpu", "lm_head": "disk"}
    model = type(stock).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "d")
    assert ("offloaded" in fusenorm.patch(model, keep_logits=keeps).skipped.get("", "")) != keeps
    told = contextlib.nullcontext() if keeps else pytest.warns(RuntimeWarning, match="whole logits")
    with fusenorm.trace() as calls, told:
        output = model(ids, labels=ids)
    assert calls[-1].op == "cross_entropy"
    assert (output.logits is None) != keeps
    torch.testing.assert_close(output.loss, stock(ids, labels=ids).loss)


@EITHER
def test_under_autocast_and_in_evaluation(device, keeps):
    stock, patched, _ = pair_of(small_models.build("qwen3", device), keeps)
    with torch.autocast(device, torch.bfloat16):
        expected, got = (step(model, device) for model in (stock, patched))
    assert got[2] == fused(keeps)
    assert_near(got[0], expected[0], 0.05)
    assert got[0]["lm_head.weight"].dtype == torch.float32
    ids = small_models.tokens(device)
    with torch.inference_mode():
        torch.testing.assert_close(patched(ids, labels=ids).loss, stock(ids, labels=ids).loss)
    assert torch.equal(*(model.generate(ids, max_new_tokens=3) for model in (stock, patched)))


@EITHER
@pytest.mark.parametrize("architecture", ["gemma2", "cohere"])
def test_compiled_without_a_break(device, architecture, keeps):
    torch.compiler.reset()
    model = small_models.build(architecture, device, **HEADS[architecture])
    stock, patched, _ = pair_of(model, keeps)
    graphs = []
    patched.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert_alike(stock, patched, device, [], keeps, use_cache=False)
    assert ("fusenorm.loss" if keeps else "fusenorm.linear_loss") in graphs[0].code


@EITHER
@pytest.mark.parametrize("changed", ["function", "helper"])
def test_another_loss_takes_effect(device, keeps, changed, monkeypatch):
    stock, patched, _ = pair_of(small_models.build("qwen3", device), keeps)
    if changed == "helper":

        def smoothed(source, target, *_, label_smoothing=0.3, **__):
            return functional.cross_entropy(source, target, label_smoothing=label_smoothing)

        monkeypatch.setattr(loss_utils, "fixed_cross_entropy", smoothed)
    else:
        stock.loss_function = patched.loss_function = lambda logits, **_: logits.square().mean()
    with pytest.warns(match="Call fusenorm.patch again"):
        assert_alike(stock, patched, device, [], keeps)
    assert "loss_function" in fusenorm.patch(patched, keep_logits=keeps).skipped[""]
    assert_alike(stock, patched, device, [], True)


class Small(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(97, 16), torch.nn.Linear(16, 97)

    def forward(self, ids, labels=None):
        logits = 2 * torch.tanh(self.head(self.embed(ids)) / 3)
        if labels is None:
            return None, logits
        return functional.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1)), logits


class Shifting(Small):
    def forward(self, ids, labels):
        logits = self.head(self.embed(ids)).float()
        criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.1, reduction="none")
        shifted = logits[..., :-1, :].contiguous()
        losses = criterion(shifted.view(-1, 97), labels[..., 1:].reshape(-1))
        return (losses * torch.arange(16, device=ids.device)).mean(), logits


class Reading(Small):
    def forward(self, ids, labels):
        logits = self.head(self.embed(ids))
        loss = functional.cross_entropy(logits.view(-1, 97), labels.view(-1))
        return loss + logits.logsumexp(-1).mean(), logits


class Overwriting(Small):
    def forward(self, ids, labels):
        logits = self.head(self.embed(ids))
        logits[..., :3] = -1e4
        return functional.cross_entropy(logits.view(-1, 97), labels.view(-1)), logits


class Truncating(Small):
    def forward(self, ids, labels):
        logits = self.head(self.embed(ids))[..., :50]
        return functional.cross_entropy(
            logits.reshape(-1, 50), labels.view(-1).clamp(max=49)
        ), logits


class Weighing(Small):
    def forward(self, ids, labels):
        logits, weight = self.head(self.embed(ids)), self.head.bias.detach().exp()
        return functional.cross_entropy(logits.view(-1, 97), labels.view(-1), weight), logits


@EITHER
@pytest.mark.parametrize("kind", [Small, Shifting])
def test_pytorch_s_own_cross_entropy(device, kind, keeps):
    stock, patched, report = pair_of(randomised(kind()).to(device), keeps)
    assert not report.skipped
    assert_alike(stock, patched, device, fused(keeps), keeps)
    losses = [step(model.bfloat16(), device)[0]["loss"] for model in (stock, patched)]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize(("kind", "line"), [(Reading, "logsumexp"), (Overwriting, "= -1")])
def test_code_that_needs_the_logits_keeps_them_and_the_report_names_it(device, kind, line):
    stock, patched, report = pair_of(randomised(kind()).to(device), False)
    assert "despite keep_logits=False" in report.skipped[""]
    assert line in report.skipped[""]
    assert_alike(stock, patched, device, fused(True), True)


@pytest.mark.parametrize(("kind", "ran"), [(Truncating, fused(True)), (Weighing, [])])
def test_what_shows_only_in_a_call_is_right_and_warns(device, kind, ran):
    stock, patched, _ = pair_of(randomised(kind()).to(device), False)
    with pytest.warns(match="runs unfused"):
        assert_alike(stock, patched, device, ran, kind is Truncating)


@EITHER
@pytest.mark.parametrize("kind", ["t5", "bart", "whisper"])
def test_models_with_a_decoder(device, kind, keeps):
    sizes = {"d_model": 16, "vocab_size": 97, "pad_token_id": 0, "decoder_start_token_id": 1}
    sizes |= {"num_layers": 1, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 4}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    auto = (
        transformers.AutoModelForSpeechSeq2Seq
        if kind == "whisper"
        else transformers.AutoModelForSeq2SeqLM
    )
    stock, patched, report = pair_of(auto.from_config(config).to(device).eval(), keeps)
    ids = small_models.tokens(device)
    x = torch.randn(2, 80, 8, device=device) if kind == "whisper" else ids
    holds = keeps or kind == "bart"  # which adds a bias of its own to the logits
    assert ("" in report.skipped) == (holds != keeps)
    with fusenorm.trace() as calls:
        output = patched(x, labels=ids)
    assert ([calls[-1].op], output.logits is None) == (fused(holds), not holds)
    torch.testing.assert_close(output.loss, stock(x, labels=ids).loss)


def test_a_loss_that_is_not_found_is_in_the_report():
    sizes = {"num_decoder_layers": 1, "num_decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    config = transformers.ProphetNetConfig(vocab_size=97, hidden_size=16, **sizes)
    assert "its loss" in fusenorm.patch(transformers.ProphetNetForCausalLM(config)).skipped[""]
