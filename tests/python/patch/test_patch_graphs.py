"""Layers that are replayed from graphs: on the GPU, or else on the recording back end."""

import contextlib
import copy
import functools
import random
from unittest import mock

import pytest
import torch
import transformers

import fusenorm
import own_models
from fusenorm._bench.jobs import models
from fusenorm._bench.jobs.table import JOBS
from fusenorm._graphs import replay
from padded import batch, encoder, precision
from replaying import checkpointed, gradients, loss_of, near, step, uneven, warmed
from small_models import adapted, build
from support import assert_near, assert_same_bits, randomised

pytestmark = pytest.mark.usefixtures("graphs")
NO_DROPOUT = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0)


@pytest.mark.parametrize("way", ["plain", "checkpoints", "reentrant", "lora", "padded"])
@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text", "gpt2"])
def test_replayed_steps_on_other_batches_are_the_stock_ones(device, architecture, way):
    stock = build(architecture, device, **NO_DROPOUT)
    stock = stock if way in ("plain", "padded") else checkpointed(stock, way == "reentrant")
    stock = adapted(stock, r=1) if way == "lora" else stock  # small enough for a checkpoint to keep
    patched = warmed(stock, batch(device), keep_logits=way == "padded")
    for kind in ("single tokens", "an empty row", "right"):
        got, replays = step(patched, batch(device, kind))
        assert replays == 2
        near(got, step(stock, batch(device, kind))[0], device)


def test_the_trace_has_the_calls_that_a_graph_holds(device):
    patched = warmed(checkpointed(build("qwen3", device)), batch(device))
    with fusenorm.trace() as calls:
        loss_of(patched, batch(device))
    layer = [
        "replay",
        "rms_norm",
        "qk_norm_rope",
        "varlen_attention",
        "add_rms_norm",
        "silu_and_mul",
    ]
    assert [call.op for call in calls] == [*layer * 2, "rms_norm", "linear_cross_entropy"]
    assert "4 calls ran from a graph, and 4 did not" in str(fusenorm.report(patched))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_a_replay_has_the_eager_call_s_bits_and_dropout_masks(device, graphs, lora, reentrant):
    stock = checkpointed(build("gpt2", device, attn_pdrop=0.2, resid_pdrop=0.2), reentrant)
    stock = adapted(stock, lora_dropout=0.2).train() if lora else stock
    patched = warmed(stock, batch(device))
    fusenorm.patch(eager := copy.deepcopy(stock), keep_logits=False)
    found = []
    for model in (eager, patched):
        torch.manual_seed(5)
        steps = [step(model, batch(device)) for _ in range(2)]
        assert [replays for _, replays in steps] == [2 * (model is patched)] * 2
        found.append([*(values for values, _ in steps), torch.rand(3, device=device)])
    assert found[1][0]["loss"] != found[1][1]["loss"]
    assert_same_bits(*found)


@pytest.mark.parametrize("nested", [False, True])
def test_adapters_on_a_4_bit_base(device, nested, tmp_path):
    def loaded():
        options = {"bnb_4bit_use_double_quant": nested, "bnb_4bit_compute_dtype": torch.bfloat16}
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
        base = transformers.Qwen3ForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, device_map={"": device}
        )
        return adapted(checkpointed(base), r=2, lora_dropout=0.1).train()

    build("qwen3", "cpu").save_pretrained(tmp_path)
    found = []
    for steps in (1, 3):
        torch.manual_seed(0)
        fusenorm.patch(model := loaded(), keep_logits=False)
        for _ in range(steps):
            torch.manual_seed(1)
            values, replays = step(model, batch(device))
        assert replays == steps - 1, fusenorm.report(model)
        found.append(values)
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_one_graph_serves_longer_and_more_sequences_and_more_labels(device):
    stock, first = checkpointed(build("qwen3", device)), uneven(device, [40, 40, 39, 1])
    first["labels"][:, 3:] = -100
    patched = warmed(stock, first)
    for lengths in ([125, 1, 1, 1], [32, 32, 32, 31], [3, 0, 0, 2]):
        got, replays = step(patched, uneven(device, lengths))
        assert replays == 2
        near(got, step(stock, uneven(device, lengths))[0], device)


def test_packed_batches_and_lone_rows_share_their_graphs(device):
    def packed(*lengths):
        given = uneven(device, [sum(lengths)])
        del given["attention_mask"]
        return given | {
            "position_ids": torch.cat([torch.arange(n) for n in lengths])[None].to(device)
        }

    stock = checkpointed(build("qwen3", device))
    for first, *others in (
        [packed(5, 6, 7), packed(*[5] * 20), packed(100, 20, 8)],
        [uneven(device, [n]) for n in (20, 127, 3)],
    ):
        patched = warmed(stock, first)
        for given in others:
            got, replays = step(patched, given)
            assert replays == 2
            near(got, step(stock, given)[0], device)


def test_many_lengths_make_few_graphs(device, graphs, monkeypatch):
    captures, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *a: captures.append(0) or capture(*a))
    fusenorm.patch(
        model := checkpointed(build("qwen3", device, num_hidden_layers=1)), keep_logits=False
    )
    draw = random.Random(0)
    batches = [uneven(device, [draw.randint(50, 190), draw.randint(2, 49)]) for _ in range(30)]
    assert sum(step(model, given)[1] for given in batches) >= 26
    assert len(captures) <= 2 * 2 + 1


def _accumulate(model, a, b):
    losses = []
    for given in (a, b, a):
        losses.append(loss_of(model, given))
        losses[-1].backward()
    return losses


def _zero_in_place(model, a, b):
    loss_of(model, a).backward()
    first = [p.grad for p in model.parameters()]
    model.zero_grad()
    loss_of(model, b).backward()
    model.zero_grad(set_to_none=False)
    loss_of(model, b).backward()
    return first


def _two_forward_passes(model, a, b):
    (loss_of(model, a) + 2 * loss_of(model, b)).backward()
    return []


def _evaluate_in_between(model, a, b):
    loss = loss_of(model, a)
    with torch.no_grad():
        others = [loss_of(model, b) for _ in range(3)]
    loss_of(model, b)  # which gets no backward pass
    loss.backward()
    return others


def _backward_twice(model, a, _):
    loss = loss_of(model, a)
    loss.backward(retain_graph=True)
    (3 * loss).backward()
    return []


def _ask_for_some(model, a, _):
    seen, wanted = [], list(model.model.layers[0].parameters())[:2]
    wanted[0].register_hook(lambda gradient: seen.append(gradient.clone()) or 2 * gradient)
    return [*torch.autograd.grad(loss_of(model, a), wanted), *seen]


def _train(model, a, b):
    optimiser = torch.optim.SGD(model.parameters(), 1e-4)
    with precision(a["input_ids"].device.type):
        losses = []
        for given in (a, b, a):
            optimiser.zero_grad()
            losses.append(model(**given).loss)
            (64 * losses[-1]).backward()
            optimiser.step()
            torch.clear_autocast_cache()
    return losses


def _move_before_backward(model, a, _):
    loss = loss_of(model, a)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    filler = [torch.full_like(parameter, torch.nan) for parameter in model.parameters()]
    loss.backward()
    return filler[:0]


LOOPS = [_accumulate, _zero_in_place, _two_forward_passes, _evaluate_in_between, _backward_twice]
LOOPS += [_ask_for_some, _train, _move_before_backward]


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__.strip("_"))
def test_any_training_loop(device, loop, checkpoints):
    stock = checkpointed(build("qwen3", device)) if checkpoints else build("qwen3", device)
    a, b = batch(device), batch(device, "single tokens")
    patched = warmed(stock, a)
    with fusenorm.trace() as calls:
        got = dict(enumerate(loop(patched, a, b))) | gradients(patched)
    assert calls[0].op == "replay"
    near(got, dict(enumerate(loop(stock, a, b))) | gradients(stock), device)


def own(device):
    return randomised(own_models.LanguageModel()).to(device)


def test_a_second_derivative_and_batched_gradients(device):
    def derivatives(model):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            for _ in range(3):
                with fusenorm.trace() as calls:
                    y = model(ids)["logits"]
            weights = list(model.parameters())
            seeds = torch.stack([y.detach().cos(), y.detach().sin()])
            batched = torch.autograd.grad(y, weights, seeds, True, is_grads_batched=True)
            first = torch.autograd.grad(y.sin().sum(), weights, create_graph=True)
            second = torch.autograd.grad(sum(g.square().sum() for g in first), weights)
        return dict(enumerate([*batched, *second])), {call.op for call in calls}

    stock, ids = own(device), batch(device)["input_ids"]
    fusenorm.patch(patched := copy.deepcopy(stock))
    got, ran = derivatives(patched)
    assert "replay" in ran
    assert_near(got, derivatives(stock)[0], 1e-3)


def test_the_cache_of_a_training_call_is_filled_and_takes_gradients(device):
    def use(model):
        with precision(device):
            output = model(**given)
        keys = output.past_key_values.layers[1].keys
        (64 * output.loss + keys.float().sin().sum()).backward()
        return gradients(model) | {"keys": keys}

    stock, given = build("qwen3", device), batch(device, "none")
    patched = warmed(stock, given)
    with fusenorm.trace() as calls:
        near(use(patched), use(stock), device)
    assert calls[0].op == "replay"


def seq2seq(architecture, device):
    sizes = {"vocab_size": 97, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1}
    if architecture == "t5":
        sizes |= {"num_layers": 2, "num_heads": 2, "d_kv": 16, "d_ff": 48, "dropout_rate": 0.0}
    else:
        each = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
        sizes |= {f"{side}_{n}": v for side in ("encoder", "decoder") for n, v in each.items()}
        sizes |= {"dropout": 0.0, "num_mel_bins": 8, "max_source_positions": 6}
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    kind = "SpeechSeq2Seq" if architecture == "whisper" else "Seq2SeqLM"
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config).to(device).train()


@pytest.mark.parametrize("way", ["t5", "t5 with checkpoints", "bart", "whisper"])
def test_an_encoder_decoder_s_gradients_and_cache(device, way, monkeypatch):
    def run(model, seed):
        given = uneven(device, [9, 4], seed) | {"labels": uneven(device, [5, 3], seed)["labels"]}
        if way == "whisper":
            sound = torch.arange(192.0, device=device).add(seed).sin().view(2, 8, 12)
            given = {"input_features": sound, "labels": given["labels"]}
        model.zero_grad()
        with precision(device), fusenorm.trace() as calls:
            output = model(**given, use_cache="checkpoints" not in way)
        (64 * output.loss).backward()
        found = {n: g for n, g in gradients(model).items() if "k_proj.bias" not in n}
        if (cache := output.past_key_values) is not None:
            assert cache.is_updated == {0: True, 1: True}
            found["own"] = cache.self_attention_cache.layers[1].keys
            found["cross"] = cache.cross_attention_cache.layers[1].values
        return found | {"logits": output.logits}, [call.op for call in calls].count("replay")

    stock = seq2seq(way.split()[0], device)
    stock = checkpointed(stock) if "checkpoints" in way else stock
    fusenorm.patch(patched := copy.deepcopy(stock))
    monkeypatch.delattr(replay.Graph, "eagerly")  # each backward pass is a graph's too
    got, replays = [run(patched, seed) for seed in range(4)][-1]
    assert replays == 4, fusenorm.report(patched)
    near(got, run(stock, 3)[0], device)


def test_a_layer_whose_slot_in_the_cache_is_taken_runs_eagerly(device):
    stock, given = build("qwen3", device), batch(device, "none")
    stock.model.layers[1].self_attn.layer_idx = 0
    patched = warmed(stock, given, replays=1)
    near(step(patched, given)[0], step(stock, given)[0], device)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_single_queries_are_embedded_from_graphs(device, architecture, mode):
    stock, found = encoder(architecture, device), []
    fusenorm.patch(patched := copy.deepcopy(stock), keep_padding=False)
    queries = [uneven(device, [length], length) for length in (9, 30, 9, 9, 30, 9)]
    for model in (stock, patched):
        with mode(), precision(device), fusenorm.trace() as calls:
            found.append(
                {i: model(q["input_ids"], q["attention_mask"])[0] for i, q in enumerate(queries)}
            )
    assert [call.op for call in calls].count("replay") >= 6
    near(found[1], found[0], device)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_denoiser(device, checkpoints):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"in_channels": 8, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    stock = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=2, **sizes).to(device)
    stock.enable_gradient_checkpointing() if checkpoints else None
    fusenorm.patch(patched := copy.deepcopy(stock))
    for _ in range(4):
        shapes = (2, 6, 8), (2, 3, 8), (2, 8), (2,), (6, 3), (3, 3)
        given, found = [torch.rand(shape, device=device) for shape in shapes], []
        for model in (stock, patched):
            model.zero_grad()
            with fusenorm.trace() as calls:
                y = model(*given).sample
            y.sin().sum().backward()
            found.append(
                {
                    name: g
                    for name, g in gradients(model).items()
                    if "k.bias" not in name and "k_proj.bias" not in name
                }
                | {"y": y}
            )
    assert [call.op for call in calls].count("replay") == 4, fusenorm.report(patched)
    assert_near(found[1], found[0], 1e-3)


def test_experts_are_replayed_where_the_host_need_not_count_their_rows(device):
    stock = checkpointed(build("qwen3_moe", device, experts_implementation="grouped_mm"))
    fusenorm.patch(patched := copy.deepcopy(stock).bfloat16(), keep_logits=False)
    eager = copy.deepcopy(patched)
    with mock.patch("replaying.precision", return_value=contextlib.nullcontext()):
        got, replays = [
            step(patched, batch(device, kind)) for kind in ("right",) * 3 + ("single tokens",)
        ][-1]
        assert_same_bits(got, step(eager, batch(device, "single tokens"))[0])
    assert replays == 2 * (device == "cuda"), fusenorm.report(patched)


class DenseExperts(torch.nn.Module):
    """Like the GPU's grouped products, they read nothing on the host."""

    def __init__(self, experts):
        super().__init__()
        self.up, self.down = experts.gate_up_proj, experts.down_proj

    def forward(self, x, chosen, weights):
        shares = weights.new_zeros(len(x), len(self.up)).scatter(1, chosen, weights)
        gate, up = (x @ self.up.mT).chunk(2, -1)
        return ((gate * up) @ self.down.mT * shares.T[..., None]).sum(0)


def routed(device, **options):
    """On a GPU all experts are chosen, so that no rounding decides between two."""
    options |= {"experts_implementation": "grouped_mm", "router_aux_loss_coef": 2.0}
    options |= {"num_experts": 4, "num_experts_per_tok": 2 if device == "cpu" else 4}
    model = build("qwen3_moe", device, **options)
    for layer in model.model.layers if device == "cpu" else ():
        layer.mlp.experts = DenseExperts(layer.mlp.experts)
    return model.train() if device == "cpu" else model.train().bfloat16()


def _balanced(output):
    shown = output.hidden_states[1], *output.router_logits
    (output.loss + sum(x.float().sin().mean() for x in shown)).backward()
    return [output.aux_loss, *output.router_logits, *output.hidden_states]


def _logits_unused(output):
    output.logits.float().sin().mean().backward()
    return []


def _balance_alone(output):
    output.router_logits[1].float().sin().mean().backward()
    return []


def _gradients_of_the_logits(output):
    first, second = output.router_logits
    asked = torch.autograd.grad(output.loss, first, retain_graph=True)
    first.float().sin().mean().backward(retain_graph=True)
    first.register_hook(lambda gradient: 3 * gradient)
    second.retain_grad()
    output.loss.backward()
    return [*asked, second.grad]


@pytest.mark.parametrize("checkpoints", [False, True])
def test_router_logits_and_hidden_states_are_recorded_from_graphs(device, checkpoints, monkeypatch):
    def run(model, use):
        model.zero_grad()
        with fusenorm.trace() as calls:
            output = model(**batch(device), output_router_logits=True, output_hidden_states=True)
        return dict(enumerate(use(output))) | gradients(model), [c.op for c in calls].count(
            "replay"
        )

    stock = checkpointed(routed(device)) if checkpoints else routed(device)
    fusenorm.patch(patched := copy.deepcopy(stock))
    assert [run(patched, _balanced)[1] for _ in range(3)] == [0, 0, 2], fusenorm.report(patched)
    for use in (_balance_alone, _gradients_of_the_logits, _balanced, _logits_unused):
        if use is _balanced:  # from here on, each backward pass is a graph's
            monkeypatch.delattr(replay.Graph, "recomputed")
        got, replays = run(patched, use)
        assert replays == 2
        assert_near(got, run(stock, use)[0], 1e-4 if device == "cpu" else 8e-2)


def test_router_logits_under_a_reentrant_checkpoint_are_recorded_eagerly(device):
    fusenorm.patch(model := checkpointed(routed(device), reentrant=True))
    for _ in range(3):
        assert not model(**batch(device), output_router_logits=True).router_logits[0].requires_grad
    assert "records their results" in str(fusenorm.report(model))


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer", "SFTTrainer with experts"])
def test_a_trainer_s_losses_follow_the_stock_ones(device, kind, tmp_path):
    library = transformers if kind == "Trainer" else pytest.importorskip("trl")
    settings = transformers.TrainingArguments if kind == "Trainer" else library.SFTConfig
    draw = random.Random(0)
    rows = [[draw.randint(3, 96) for _ in range(draw.randint(5, 60))] for _ in range(32)]
    rows = [{"input_ids": row} for row in rows]

    def collate(rows):
        return uneven("cpu", [len(row["input_ids"]) for row in rows])

    def losses(patch):
        options = {"bf16": device == "cuda", "use_cpu": device == "cpu", "logging_steps": 1}
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        args = settings(
            tmp_path, num_train_epochs=1, learning_rate=1e-3, save_strategy="no", **options
        )
        make = functools.partial(getattr(library, kind.split()[0]), copy.deepcopy(stock), args)
        if kind == "Trainer":
            trainer = make(collate, rows)
        else:
            data = pytest.importorskip("datasets").Dataset.from_list(rows)
            tokenizer = models.tokenizer_of(JOBS["sft"].tiny())
            trainer = make(train_dataset=data, processing_class=tokenizer)
        patch(trainer)
        with fusenorm.trace() as calls:
            trainer.train()
        logs = [
            [log[name] for name in ("loss", "grad_norm", *["aux_loss"] * ("experts" in kind))]
            for log in trainer.state.log_history
            if "loss" in log
        ]
        return torch.tensor(logs), [call.op for call in calls].count("replay")

    tokens = {"eos_token_id": 1, "bos_token_id": None}
    stock = routed(device, **tokens) if "experts" in kind else build("qwen3", device, **tokens)
    got, replays = losses(fusenorm.patch)
    assert replays == 2 * (16 - 2)
    # On a GPU the experts' weights are bfloat16, which the fused kernels round otherwise.
    is_narrow = device == "cuda" and "experts" in kind
    expected, _ = losses(lambda trainer: is_narrow and fusenorm.patch(trainer, graphs=False))
    torch.testing.assert_close(got, expected, rtol=3e-2 if device == "cuda" else 1e-3, atol=0)
