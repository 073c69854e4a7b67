"""The residual add in the next norm: within a layer, and across layers where nobody could tell."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusenorm
from small_models import QWEN3, SIZES, build, counts, pair_of, results, tokens
from support import assert_near, module_results, randomised

WHISPER = {
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 96 for side in ("encoder", "decoder")},
    **{"d_model": 64, "num_mel_bins": 8, "max_source_positions": 6, "vocab_size": 97},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
}


@pytest.mark.parametrize(
    ("kind", "settings", "inputs", "adds"),
    [
        ("bert", SIZES, {"input_ids": None}, 5),
        ("vit", SIZES | {"image_size": 8, "patch_size": 4}, {"pixel_values": (2, 3, 8, 8)}, 4),
        ("whisper", WHISPER, {"input_features": (2, 8, 12), "decoder_input_ids": None}, 10),
    ],
)
def test_encoders_with_the_norm_before_or_after(device, kind, settings, inputs, adds):
    config = transformers.AutoConfig.for_model(kind, **settings)
    stock, patched = pair_of(
        randomised(transformers.AutoModel.from_config(config)).to(device).eval()
    )
    inputs = {k: torch.randn(v, device=device) if v else tokens(device) for k, v in inputs.items()}

    def run(model):
        y = model(**inputs).last_hidden_state
        y.sin().sum().backward()
        return {"y": y} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}

    assert counts(patched, **inputs)["add_layer_norm"] == adds
    assert_near(run(patched), run(stock), 1e-4)


@pytest.fixture
def pair(device):
    return pair_of(build("qwen3", device))


def test_every_add_is_fused_in_each_mode(pair, device):
    model, ids = pair[1], tokens(device)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        assert counts(mode()(model), ids) == QWEN3


def test_recorded_hidden_states_get_their_whole_gradient(pair, device):
    def gradients(model):
        output = model(tokens(device), output_hidden_states=True)
        return dict(enumerate(torch.autograd.grad(output.logits.sin().sum(), output.hidden_states)))

    assert_near(gradients(pair[1]), gradients(pair[0]), 1e-4)
    assert counts(pair[1], tokens(device)) == QWEN3  # though the recording hooks stay


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("before", [False, True])
def test_a_hook_may_change_the_tensor_between_layers_in_place(pair, device, mode, before):
    for model in pair:
        if before:
            model.model.layers[1].register_forward_pre_hook(
                lambda _, args: args[0].add_(1).shape[:0] or None
            )
        else:
            model.model.layers[0].register_forward_hook(lambda _, args, y: y.add_(1))
    assert_near(*({"y": mode()(model)(tokens(device)).logits} for model in pair[::-1]), 1e-4)
    assert_near(*(results(model, tokens(device)) for model in pair[::-1]), 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("which", [(0,), (1,), (0, 1)])
def test_a_checkpointed_layer_keeps_its_own_add(pair, device, reentrant, which):
    stock, patched = pair
    patched.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    for index, layer in enumerate(patched.model.layers):
        layer.gradient_checkpointing = index in which
    assert counts(patched, tokens(device))["add_rms_norm"] == 2 + (which == (0,))
    assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 1e-4)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.wrap = nn.LayerNorm(8), nn.Linear(8, 8), None

    def __call__(self, x):
        return self.wrap(super().__call__, x) if self.wrap else super().__call__(x)

    def forward(self, x):
        return x + self.linear(self.norm(x))


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.norm = nn.ModuleList(Layer() for _ in range(3)), nn.LayerNorm(8)

    def forward(self, x, between=None):
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if between and index == 1:
                between(x)
        return self.norm(x)


def test_the_loop_s_own_code_may_change_or_keep_a_layer_s_result(device):
    (stock, patched), x = pair_of(randomised(Tower()).to(device)), torch.randn(5, 8, device=device)
    assert counts(patched, x) == {"layer_norm": 1, "add_layer_norm": 3}
    assert_near(*(module_results(m, x, torch.Tensor.sin_) for m in (patched, stock)), 1e-5)

    def gradient(model):
        kept = []
        return torch.autograd.grad(model(x, kept.append).sin().sum(), kept)

    torch.testing.assert_close(gradient(patched), gradient(stock))


@pytest.mark.parametrize("index", [0, 1, 2])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_that_checkpoints_itself_unannounced(device, index, reentrant):
    (stock, patched), x = pair_of(randomised(Tower()).to(device)), torch.randn(5, 8, device=device)
    patched.layers[index].wrap = lambda call, x: checkpoint(call, x, use_reentrant=reentrant)

    def run(model):
        model(x.detach().requires_grad_()).sin().sum().backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_near(run(patched), run(stock), 1e-5)


class Within(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.first, self.second = nn.Linear(8, 8), nn.LayerNorm(8), nn.RMSNorm(8)


class Chooses(Within):
    def forward(self, x, other=None):
        total = x + self.linear(x)
        if other is None:
            return self.first(total) + self.second(x)
        return self.second(total) + self.first(other)


class Escapes(Within):
    def forward(self, x, other=None):
        total = x + self.linear(x)
        double(total)
        return self.first(total) + self.second(x)


class InPlace(Within):
    def forward(self, x, other=None):
        total = x + self.linear(x)
        total[:, 0] = 1
        return self.first(total) + self.second(x)


class Broadcasts(Within):
    def forward(self, x, other=None):
        return self.first(x + self.linear(x[:1])) + self.second(x)


def double(x):
    x.mul_(torch.arange(8, device=x.device))


@pytest.mark.parametrize(
    ("kind", "given", "fused"),
    [
        (Chooses, False, "add_layer_norm"),
        (Chooses, True, "add_rms_norm"),
        (Escapes, False, None),
        (InPlace, False, None),
        (Broadcasts, False, "add_layer_norm"),
    ],
)
def test_only_the_norm_that_reads_the_very_sum_takes_it_on(device, kind, given, fused):
    (stock, patched), x = pair_of(randomised(kind()).to(device)), torch.randn(5, 8, device=device)
    other = x.flip(0) if given else None
    assert [name for name in counts(patched, x, other) if name.startswith("add_")] == [
        fused
    ] * bool(fused)
    assert_near(module_results(patched, x, other), module_results(stock, x, other), 1e-5)
    if kind in (Escapes, InPlace):
        assert "`x + self.linear(x)`" in fusenorm.patch(patched).skipped[""]


@pytest.mark.parametrize("architecture", ["qwen3", "olmo2"])
def test_second_derivatives(device, architecture):
    def curvature(model):
        parameters = dict(model.named_parameters())
        loss = model(tokens(device)).logits.sin().sum()
        first = torch.autograd.grad(loss, [*parameters.values()], create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), [*parameters.values()])
        return dict(zip(parameters, second, strict=True))

    stock, patched = pair_of(build(architecture, device, attn_implementation="eager"))
    assert_near(curvature(patched), curvature(stock), 1e-3)
