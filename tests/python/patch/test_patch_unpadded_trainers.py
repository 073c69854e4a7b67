"""Trainers and sentence-transformers drop the padding that they never read."""

import copy

import pytest
import torch
import transformers

import fusenorm
from padded import batch, encoder, precision
from small_models import build, counts
from support import assert_near
from training import TEXTS, settings

pytestmark = pytest.mark.filterwarnings("error:Part of a")
UNEVEN = [text[:length] for text, length in zip(TEXTS, (90, 20, 60, 35, 15, 70), strict=True)]


def compare(model, given, tmp_path, device):
    """Returns whether a patched trainer's step dropped the padding, and its report."""
    found = []
    for patches in (False, True):
        arguments = transformers.TrainingArguments(**settings(tmp_path, device))
        trainer = transformers.Trainer(copy.deepcopy(model), arguments)
        report = fusenorm.patch(trainer) if patches else None
        with fusenorm.trace() as calls, precision(device):
            loss = trainer.compute_loss(trainer.model, dict(given))
        (64 * loss).backward()
        parameters = [(n, p) for n, p in trainer.model.named_parameters() if p.grad is not None]
        biases = ("key.bias", "k_lin.bias")  # whose gradient is zero but for rounding
        found.append({"loss": loss} | {n: p.grad for n, p in parameters if not n.endswith(biases)})
    assert_near(*found[::-1], 3e-2 if device == "cuda" else 1e-4)
    return any(call.op == "varlen_attention" for call in calls), str(report)


@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert", "modernbert"])
@pytest.mark.parametrize("task", ["MaskedLM", "TokenClassification", "SequenceClassification"])
def test_an_encoder_s_tasks(device, tmp_path, architecture, task):
    model = encoder(architecture, device, getattr(transformers, f"AutoModelFor{task}"))
    given = batch(device)
    labels = given["labels"] if task == "MaskedLM" else given["labels"].clamp(max=1)
    given["labels"] = given["input_ids"][:, 0] % 2 if task == "SequenceClassification" else labels
    assert compare(model, given, tmp_path, device)[0]


@pytest.mark.parametrize(
    ("architecture", "kind", "pad", "drops"),
    [
        ("bert", "left", 0, False),
        ("bert", "an empty row", 0, False),
        ("qwen3", "left", 0, True),
        ("qwen3", "right", 0, True),
        ("qwen3", "right", 5, False),
    ],
)
def test_a_pooling_head_reads_what_it_read(device, tmp_path, architecture, kind, pad, drops):
    model = encoder(architecture, device, transformers.AutoModelForSequenceClassification)
    given = batch(device, kind) | {"labels": torch.tensor([0, 1, 1], device=device)}
    given["input_ids"].masked_fill_(given["attention_mask"] == 0, pad)
    dropped, report = compare(model, given, tmp_path, device)
    assert dropped == drops
    assert ("a pooling head needs" in report) != drops


def test_a_router_s_balancing_loss(device, tmp_path):
    model = build("qwen3_moe", device, output_router_logits=True, router_aux_loss_coef=1.0)
    assert compare(model, batch(device), tmp_path, device)[0]


def trained(trainer):
    transformers.set_seed(0)
    ran = counts(trainer.train)
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    figures = {
        (i, k): v for i, step in enumerate(steps) for k, v in step.items() if "time" not in k
    }
    return figures, ran


@pytest.mark.parametrize("kind", ["SFT", "packed", "completions", "DPO", "Reward", "GRPO"])
def test_trl_s_trainers_log_the_stock_figures(trl, pretrained, tmp_path, device, kind):
    import datasets

    pairs = {"prompt": UNEVEN, "chosen": UNEVEN[::-1], "rejected": [t[9:] for t in UNEVEN]}
    columns, name, options, more = pairs, kind, {}, {}
    if kind == "GRPO":
        options = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
        options |= {"per_device_train_batch_size": 4}
        more = {"reward_funcs": lambda completions, **_: [float(len(c)) for c in completions]}
    elif kind == "completions":
        columns, name = {"prompt": UNEVEN, "completion": UNEVEN[::-1]}, "SFT"
    elif kind in ("SFT", "packed"):
        columns, name, options = (
            {"text": UNEVEN},
            "SFT",
            {"packing": kind == "packed", "max_length": 32},
        )
    found = []
    for patches in (False, True):
        transformers.set_seed(0)
        given = settings(tmp_path, device) | {"max_steps": 2, "bf16": device == "cuda"} | options
        trainer = getattr(trl, f"{name}Trainer")(
            pretrained,
            args=getattr(trl, f"{name}Config")(**given, learning_rate=1e-6),
            train_dataset=datasets.Dataset.from_dict(columns),
            **more,
        )
        report = fusenorm.patch(trainer) if patches else None
        found.append(trained(trainer))
    (expected, _), (got, ran) = found
    assert ran["varlen_attention"] >= 6, report
    assert got == pytest.approx(expected, rel=1e-3, abs=1e-3) or device == "cuda"
    assert got[0, "loss"] == pytest.approx(expected[0, "loss"], abs=0.1)


@pytest.fixture
def library():
    return pytest.importorskip("sentence_transformers", reason="only the newest releases have it")


def loaded(kind, name, device):
    try:
        model = kind(name, device=device)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return model.half() if device == "cuda" else model


def test_encoding_sentences(library, device):
    model = loaded(library.SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2", device)
    kinds = ["sentence_embedding", "token_embeddings", None]
    options = {"convert_to_numpy": False}
    expected = [model.encode(UNEVEN, output_value=kind, **options) for kind in kinds]
    fusenorm.patch(model)
    for kind, wanted in zip(kinds, expected, strict=True):
        with fusenorm.trace() as calls:
            got = model.encode(UNEVEN, output_value=kind, **options)
        assert sum(call.op == "varlen_attention" for call in calls) == (6 if kind else 0)
        got, wanted = ([y if kind else y["token_embeddings"] for y in ys] for ys in (got, wanted))
        torch.testing.assert_close(got, wanted, rtol=0, atol=5e-2 if device == "cuda" else 1e-4)


def test_reranking(library, device):
    model = loaded(library.CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2", device)
    pairs = [("How is an exception caught?", text) for text in UNEVEN]
    expected = model.predict(pairs)
    fusenorm.patch(model)
    assert counts(model.predict, pairs)["varlen_attention"] == 6
    assert model.predict(pairs) == pytest.approx(expected, abs=5e-2 if device == "cuda" else 1e-4)


def test_training_sentence_embeddings(library, device, tmp_path):
    import datasets

    found = []
    for patches in (False, True):
        model = loaded(library.SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2", "cpu")
        for module in model.modules():
            module.p = 0.0  # since dropout draws other masks without the padding
        given = settings(tmp_path, device) | {"per_device_train_batch_size": 3}
        trainer = library.SentenceTransformerTrainer(
            model,
            library.SentenceTransformerTrainingArguments(**given, fp16=device == "cuda"),
            datasets.Dataset.from_dict({"anchor": UNEVEN, "positive": UNEVEN[::-1]}),
            loss=library.sentence_transformer.losses.MultipleNegativesRankingLoss(model),
        )
        report = fusenorm.patch(trainer) if patches else None
        found.append(trained(trainer))
    (expected, _), (got, ran) = found
    assert ran["varlen_attention"] >= 18, report
    assert got[2, "loss"] == pytest.approx(
        expected[2, "loss"], rel=5e-2 if device == "cuda" else 1e-3
    )
