"""What ends a replay or prevents one: changes, effects, hooks, threads and too little memory."""

import copy
import gc
import pickle
import random
import threading
import types
import weakref

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import sdpa_attention
from transformers.models.llama import modeling_llama

import fusenorm
from fusenorm._graphs import pools
from fusenorm._patch.fusions.graphs import layers
from padded import batch
from replaying import checkpointed, loss_of, near, reasons, step, uneven, warmed
from small_models import adapted, build

pytestmark = pytest.mark.usefixtures("graphs")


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


def _hooked(model):
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: None)
    model.model.layers[1].register_full_backward_hook(lambda *_: None)


def _selective(model):
    options = {"use_reentrant": False, "context_fn": torch.utils.checkpoint.noop_context_fn}
    model.train().gradient_checkpointing_enable(options)


def _recording(model):
    model.set_attn_implementation("eager")
    model.config.output_attentions = True


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [(_hooked, "have hooks"), (_selective, "selective"), (_recording, "records")],
)
def test_what_a_graph_would_hide_runs_eagerly_and_says_why(device, prepare, reason):
    prepare(stock := build("qwen3", device))
    assert reason in reasons(warmed(stock, batch(device), replays=0, keep_logits=True))


def test_a_layer_with_a_hook_pays_for_no_snapshot(device, monkeypatch):
    monkeypatch.delattr(layers.Layer, "state")
    stock = build("qwen3", device)
    stock.model.layers[0].register_forward_hook(lambda *_: None)
    stock.model.layers[1].register_forward_pre_hook(lambda *_: None)
    assert "6 x model: they have hooks" in reasons(warmed(stock, batch(device), replays=0))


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
        assert "the GPU limits" in reasons(busy := warmed(stock, batch(device), replays=0))
        assert pools.living(busy.device) is None
        patch.delattr(layers.State, "captured")  # a larger size needs no trial
        assert [step(busy, uneven(device, [200, 3]))[1] for _ in range(3)] == [0, 0, 0]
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


@pytest.mark.usefixtures("graphs")
def test_switching_checkpoints_off_and_on_costs_no_graph(device, monkeypatch):
    given = uneven(device, (9, 4, 7))
    patched = warmed(checkpointed(build("qwen3", device)), given)
    patched.gradient_checkpointing_disable()
    monkeypatch.delattr(layers.State, "captured")
    assert step(checkpointed(patched), given)[1] == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the workspaces are cuBLAS's")
def test_pools_that_come_and_go_leave_no_workspaces_behind(device):
    stock, sizes = checkpointed(build("llama", device)), []
    for _ in range(6):
        fusenorm.unpatch(warmed(stock, batch(device)))
        gc.collect()
        assert pools.living(torch.device(device, 0)) is None
        sizes.append(torch.cuda.memory_allocated())
    assert sizes[-1] - sizes[1] <= 2**25 + 2**21  # at most one more thread's
