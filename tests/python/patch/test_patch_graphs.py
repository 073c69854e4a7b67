"""Layers that are replayed from graphs: on the GPU, or else on the recording back end."""

import contextlib
import copy
import functools
import gc
import pickle
import random
import threading
import types
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import sdpa_attention
from transformers.models.llama import modeling_llama

import fusenorm
import own_models
from fusenorm._bench.jobs import models
from fusenorm._bench.jobs.table import JOBS
from fusenorm._graphs import pools
from padded import batch, encoder, precision
from small_models import adapted, build
from support import assert_near, assert_same_bits, randomised

pytestmark = pytest.mark.usefixtures("graphs")
NO_DROPOUT = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0)


def near(got, expected, device):
    assert_near(got, expected, 2e-2 if device == "cuda" else 1e-4)


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: gradient for name, gradient in found.items() if "key.bias" not in name}


def loss_of(model, given):
    with precision(given["input_ids"].device.type):
        return 64 * model(**given).loss


def step(model, given):
    """The loss with the gradients, and how many layers were replayed."""
    model.zero_grad()
    with fusenorm.trace() as calls:
        loss = loss_of(model, given)
    loss.backward()
    return gradients(model) | {"loss": loss.detach()}, [call.op for call in calls].count("replay")


def warmed(stock, given, replays=2, **options):
    """A patched copy that has just been captured."""
    fusenorm.patch(patched := copy.deepcopy(stock), **{"keep_logits": False} | options)
    assert [step(patched, given)[1] for _ in range(3)] == [0, 0, replays], fusenorm.report(patched)
    patched.zero_grad()
    return patched


def checkpointed(model, reentrant=False):
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.config.use_cache = False
    return model


def reasons(model):
    return str(fusenorm.report(model)).partition("from a graph")[2]


def uneven(device, lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, 97, mask.shape, generator=generator) * mask
    found = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: tensor.to(device) for name, tensor in found.items()}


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


def test_a_weight_that_is_written_before_backward_is_an_error(device):
    model = warmed(build("qwen3", device), batch(device))
    loss = loss_of(model, batch(device))
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def _mlp(model):
    return model.get_base_model().model.layers[1].mlp


def _replace(model):
    layer = _mlp(model).up_proj.base_layer
    layer.weight = nn.Parameter(layer.weight.detach().flip(0), False)


def _move(model):
    weight = _mlp(model).up_proj.base_layer.weight
    weight.data = weight.data.flip(0)


def _switch(model):
    torch.manual_seed(0)
    model.add_adapter("other", model.peft_config["default"])
    model.set_adapter("other")


def _scale_attention(model):
    model.get_base_model().model.layers[1].self_attn.scaling = 3.0


CHANGES = {
    "a weight is replaced": _replace,
    "a weight is moved": _move,
    "a weight is written": lambda m: _mlp(m).up_proj.base_layer.weight.data.mul_(2),
    "a weight is frozen": lambda m: _mlp(m).up_proj.lora_B.requires_grad_(False),
    "a weight is thawed": lambda m: _mlp(m).requires_grad_(),
    "the adapter is switched": _switch,
    "the adapter is disabled": lambda m: _mlp(m).up_proj.enable_adapters(False),
    "the adapter is merged": lambda m: _mlp(m).up_proj.merge(),
    "the adapter is scaled": lambda m: _mlp(m).up_proj.scaling.update(default=5.0),
    "a dropout rate": lambda m: setattr(_mlp(m).up_proj.lora_dropout["default"], "p", 1.0),
    "a number": _scale_attention,
    "a child": lambda m: setattr(_mlp(m), "act_fn", nn.Tanh()),
    "a hook": lambda m: _mlp(m).register_forward_hook(lambda _, __, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:Part of a")
def test_a_change_after_the_capture_takes_effect(device, change):
    stock, given = adapted(build("qwen3", device), lora_dropout=1e-9).train(), batch(device)
    patched, before = warmed(stock, given), step(stock, given)[0]
    for model in (stock, patched):
        CHANGES[change](model)
    expected = step(stock, given)[0]
    with pytest.raises(AssertionError):
        near(before, expected, "cpu")
    for _ in range(2):
        near(step(patched, given)[0], expected, device)


@pytest.mark.filterwarnings("ignore:Part of a")
def test_a_library_s_function_that_is_replaced_after_the_capture(device, monkeypatch):
    stock, given = build("llama", device), batch(device)
    patched = warmed(stock, given)
    monkeypatch.setattr(
        modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (k.repeat(1, 2, 1, 1), k)
    )
    near(step(patched, given)[0], step(stock, given)[0], device)


def test_going_back_and_forth_between_states_captures_nothing_anew(device, graphs, monkeypatch):
    def both(model):
        with model.disable_adapter(), torch.no_grad():
            reference = loss_of(model, given)
        return step(model.train(), given)[0] | {
            "reference": reference,
            "eval": loss_of(model.eval(), given),
        }

    stock, given = adapted(checkpointed(build("qwen3", device))), batch(device)
    patched = warmed(stock.train(), given)
    for _ in range(3):
        both(patched)
    monkeypatch.delattr(graphs, "capture")
    with fusenorm.trace() as calls:
        near(both(patched), both(stock), device)
    assert [call.op for call in calls].count("replay") == 6


class Counts(modeling_llama.LlamaMLP):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class Then(modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.habit(self, super().forward(x))


class Stashes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.slope


LOG, SETTINGS = [], {"scale": 2.0}
HABITS = {
    "a log": (lambda _, x: LOG.append(1) or x * len(LOG), "calls list.append"),
    "Python's random": (lambda _, x: x * random.random(), "Python's `random`"),
    "the host's generator": (lambda _, x: x * torch.rand(()).item(), ""),
    "an item": (lambda _, x: x / x.abs().max().item(), "reads a value"),
    "a list": (lambda _, x: x / x.abs().max().tolist(), "reads a value"),
    "a branch": (lambda _, x: x if x.sum() > 0 else -x, "reads a value"),
    "a selection": (lambda _, x: x * x[x > 0].mean(), "reads a value"),
    "a running mean": (lambda m, x: x * m.total.add_(0.5).clone(), "its own state"),
    "a stashed tensor": (lambda _, x: Stashes.apply(x), "assigns `slope`"),
}


@pytest.mark.parametrize("habit", [*HABITS, "a counter"])
def test_a_layer_with_effects_is_never_replayed(device, habit):
    def steps(patch):
        torch.manual_seed(0), random.seed(0), LOG.clear()
        model = build("llama", device)
        mlp = model.model.layers[1].mlp
        mlp.__class__, mlp.habit = (Then, function) if function else (Counts, None)
        mlp.register_buffer("total", torch.ones((), device=device))
        patch(model)
        return [step(model, batch(device)) for _ in range(5)], model

    function, reason = HABITS.get(habit, (None, "assigns `calls`"))
    (got, model), (expected, _) = steps(fusenorm.patch), steps(lambda _: None)
    assert [replays for _, replays in got] == [0, 0, 1, 1, 1]
    assert reason in reasons(model)
    for (values, _), (wanted, _) in zip(got, expected, strict=True):
        near(values, wanted, device)


def test_a_layer_that_leaves_something_in_its_arguments_runs_eagerly(device, monkeypatch):
    def attend(module, q, k, v, *args, shared, **kwargs):
        k = k + shared.setdefault("first keys", k)
        return sdpa_attention.sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    # As a library's code, which is not inspected.
    attend = types.FunctionType(attend.__code__, globals() | {"__name__": "transformers.any"})
    monkeypatch.setitem(modeling_llama.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)
    fusenorm.patch(patched := copy.deepcopy(stock := build("llama", device)))
    for _ in range(4):
        got, expected = (step(m, batch(device) | {"shared": {}})[0] for m in (patched, stock))
        near(got, expected, device)
    assert "writes to a container" in reasons(patched)


def test_the_user_s_pure_code_is_replayed_and_follows_its_globals(device, monkeypatch):
    stock, given, closed = build("llama", device), batch(device), [1.0]
    mlp = stock.model.layers[1].mlp
    mlp.__class__, mlp.habit = Then, lambda _, x: x.tanh() * SETTINGS["scale"] + closed[0]
    patched = warmed(stock, given, keep_logits=True)
    for change in (
        lambda: monkeypatch.setitem(SETTINGS, "scale", -3.0),
        lambda: closed.insert(0, 4.0),
    ):
        change()
        got, replays = step(patched, given)
        assert replays == 2
        near(got, step(stock, given)[0], device)


def test_a_failed_capture_leaves_everything_as_it_was(device, graphs, monkeypatch):
    def fails(pool, work):
        def and_then():
            work()
            torch.ones(1, device=device).item()  # which ends a capture on a GPU
            raise RuntimeError("no")

        return capture(pool, and_then if "forward" in work.__code__.co_names else work)

    def steps(**options):
        fusenorm.patch(model := copy.deepcopy(stock), **options)
        torch.manual_seed(0)
        found = [step(model, batch(device)) for _ in range(4)]
        return found, torch.rand(3, device=device), reasons(model)

    stock, capture = build("gpt2", device, resid_pdrop=0.2).train(), graphs.capture
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "capture", fails)
        got, expected = steps(), steps(graphs=False)
    assert "their capture failed" in got[2]
    torch.testing.assert_close(got[:2], expected[:2], rtol=1e-3, atol=1e-3)
    warmed(stock, batch(device))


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


def _hooked(model):
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: None)
    model.model.layers[1].register_full_backward_hook(lambda *_: None)


def _selective(model):
    options = {"use_reentrant": False, "context_fn": torch.utils.checkpoint.noop_context_fn}
    model.train().gradient_checkpointing_enable(options)


def _recording(model):
    model.config.output_hidden_states = True


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [(_hooked, "have hooks"), (_selective, "selective"), (_recording, "records")],
)
def test_what_a_graph_would_hide_runs_eagerly_and_says_why(device, prepare, reason):
    prepare(stock := build("qwen3", device))
    assert reason in reasons(warmed(stock, batch(device), replays=0, keep_logits=True))


@pytest.mark.parametrize("architecture", ["mamba2", "qwen3_next"])
def test_a_cache_of_states_runs_eagerly(device, architecture):
    assert "use a cache" in reasons(warmed(build(architecture, device), batch(device), replays=0))


def test_a_layer_that_skip_names_runs_as_written(device):
    patched = warmed(build("qwen3", device), batch(device), replays=1, skip=["*.layers.0.mlp"])
    assert "`skip` names" in reasons(patched)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_whose_input_takes_no_gradient(device):
    stock = checkpointed(build("qwen3", device), reentrant=True)
    stock.disable_input_require_grads()
    stock.model.embed_tokens.requires_grad_(False)
    patched = warmed(stock, batch(device), replays=0)
    assert step(patched, batch(device))[0].keys() == step(stock, batch(device))[0].keys()


def test_a_model_without_a_loop_over_layers_says_so(device):
    model = transformers.XLMModel(
        transformers.XLMConfig(vocab_size=97, emb_dim=32, n_layers=1, n_heads=2)
    ).to(device)
    assert "no `for` loop" in fusenorm.patch(model).skipped["graphs"]
    assert "graphs" not in fusenorm.patch(model, graphs=False).skipped


def test_experts_are_replayed_where_the_host_need_not_count_their_rows(device):
    stock = checkpointed(build("qwen3_moe", device, experts_implementation="grouped_mm"))
    fusenorm.patch(patched := copy.deepcopy(stock).bfloat16(), keep_logits=False)
    eager = copy.deepcopy(patched)
    with mock.patch(f"{__name__}.precision", return_value=contextlib.nullcontext()):
        got, replays = [
            step(patched, batch(device, kind)) for kind in ("right",) * 3 + ("single tokens",)
        ][-1]
        assert_same_bits(got, step(eager, batch(device, "single tokens"))[0])
    assert replays == 2 * (device == "cuda"), fusenorm.report(patched)


def test_generation_and_saved_tensor_hooks_run_eagerly(device):
    model, given = warmed(build("qwen3", device), batch(device)), batch(device)
    with torch.autograd.graph.save_on_cpu():
        assert step(model, given)[1] == 0
    with fusenorm.trace() as calls:
        model.generate(given["input_ids"], max_new_tokens=5, min_new_tokens=5)
    assert "replay" not in {call.op for call in calls}
    assert "saved through hooks" in reasons(model)
    assert "use a cache" in reasons(model)


def test_a_size_that_the_gpu_limits_or_that_might_not_fit_is_not_captured(
    device, graphs, monkeypatch
):
    stock = build("qwen3", device)
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "seconds", lambda *_: 1.0)
        assert "the GPU limits" in reasons(warmed(stock, batch(device), replays=0))
    patched = warmed(stock, batch(device))
    pool = weakref.ref(pools.living(patched.device))
    monkeypatch.setattr(graphs, "has_room", lambda *_: False)
    assert step(patched, batch(device))[1] == 2
    step(patched, uneven(device, [200, 3]))  # the largest batch so far gets the pool's memory
    gc.collect()
    assert pool() is None
    assert step(patched, batch(device))[1] == 0
    assert "memory is free" in reasons(patched)


def test_several_threads_share_the_graphs_and_capture_no_more(device):
    def evaluate(given):
        with torch.no_grad():
            return [loss_of(patched, given) for _ in range(3)]

    fusenorm.patch(patched := build("qwen3", device, use_cache=False), keep_logits=False)
    small, large, found = batch(device), uneven(device, [100, 90, 3]), {}
    expected = evaluate(small)
    thread = threading.Thread(
        target=lambda: found.update(enumerate(evaluate(small) + evaluate(large)))
    )
    thread.start(), thread.join()
    near({i: found[i] for i in range(3)}, dict(enumerate(expected)), device)
    assert "several threads" in reasons(patched)
    assert "8 calls ran from a graph" in str(fusenorm.report(patched))


@pytest.mark.parametrize("end", ["unpatch", "delete", "replace the weights"])
def test_graphs_keep_nothing_alive(device, end):
    model = warmed(adapted(checkpointed(build("qwen3", device))), batch(device))
    pool = weakref.ref(pools.living(model.device))
    # The recording back end has no addresses without owners.
    weights = [weakref.ref(p.untyped_storage() if p.is_cuda else p) for p in model.parameters()]
    if end == "unpatch":
        fusenorm.unpatch(model)
    elif end == "delete":
        del model
    else:
        model.load_state_dict({n: t.clone() for n, t in model.state_dict().items()}, assign=True)
    gc.collect()
    assert (pool() is None) == (end != "replace the weights")
    assert any(weight() is not None for weight in weights) == (end == "unpatch")


def test_the_option_is_checked_and_survives_copying(device):
    stock = build("qwen3", device)
    patched = warmed(stock, batch(device), replays=0, graphs=False)
    assert not reasons(patched)
    restored = pickle.loads(pickle.dumps(patched))
    assert not any(step(restored, batch(device))[1] for _ in range(3))
    with pytest.raises(TypeError, match="graphs: expected a bool"):
        fusenorm.patch(stock, graphs=1)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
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
        make = functools.partial(getattr(library, kind), copy.deepcopy(stock), args)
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
            [log["loss"], log["grad_norm"]] for log in trainer.state.log_history if "loss" in log
        ]
        return torch.tensor(logs), [call.op for call in calls].count("replay")

    stock = build("qwen3", device, eos_token_id=1, bos_token_id=None)
    got, replays = losses(fusenorm.patch)
    assert replays == 2 * (16 - 2)
    torch.testing.assert_close(
        got, losses(lambda _: None)[0], rtol=3e-2 if device == "cuda" else 1e-3, atol=0
    )
