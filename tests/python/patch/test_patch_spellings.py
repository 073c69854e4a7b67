"""Ways in which popular code spells what `patch` fuses."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import fusenorm
import small_models
from comparing import WIDTH, assert_alike, sample, step

pytestmark = pytest.mark.filterwarnings("error:Part of a")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def unit(x):
    return F.rms_norm(x, (x.size(-1),))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.linear = nn.Parameter(torch.ones(WIDTH)), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        y = self.linear(unit(x * 1e-3)) + F.rms_norm(x, [WIDTH], self.weight, eps=0.5)
        return F.layer_norm(y, (WIDTH,), bias=self.weight), F.rms_norm(y, y.shape[1:])


@DTYPES
def test_norms_that_are_called_as_functions(device, dtype):
    def patch(model):
        assert fusenorm.patch(model).patched[""] == "rms_norm in unit; rms_norm; layer_norm"

    ran = assert_alike(
        Functional, lambda model: step(model, sample(device, dtype)), device, dtype, patch=patch
    )
    assert ran == {"rms_norm": 2, "layer_norm": 1}


def test_a_helper_that_is_replaced_later_is_called(device, monkeypatch):
    fusenorm.patch(model := Functional().to(device))
    monkeypatch.setitem(globals(), "unit", torch.sin)
    assert small_models.counts(model, sample(device))["rms_norm"] == 1


SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES["intermediate_size"] = 48
ENCODERS = {
    "bert": (lambda: transformers.BertModel(transformers.BertConfig(**SIZES)), "gelu of dense"),
    "vit": (
        lambda: transformers.ViTModel(transformers.ViTConfig(image_size=32, **SIZES)),
        "gelu of",
    ),
    "clip": (
        lambda: transformers.CLIPTextModel(transformers.CLIPTextConfig(**SIZES)),
        "silu of fc1, alpha=1.702",
    ),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_s_gelu(device, name):
    make, told = ENCODERS[name]
    given = sample(device, shape=(2, 3, 32, 32)) if name == "vit" else small_models.tokens(device)

    def patch(model):
        assert told in str(fusenorm.patch(model))

    def use(model):
        y = model.eval()(given).last_hidden_state
        y.sin().sum().backward()
        for key, parameter in model.named_parameters():
            if key.endswith(("k_proj.bias", "key.bias")):  # whose gradient is 0 but for rounding
                parameter.grad = None
        return y

    ran = assert_alike(make, use, device, patch=patch)
    assert ran["silu_and_mul" if name == "clip" else "activation"] == 2


@DTYPES
def test_the_adds_inside_t5_s_blocks(device, dtype):
    config = transformers.T5Config(
        vocab_size=97,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
        dropout_rate=0.0,
    )
    ids = small_models.tokens(device)

    def use(model):
        loss = model(ids, labels=ids).loss
        loss.backward()
        return loss.float()

    ran = assert_alike(lambda: transformers.T5ForConditionalGeneration(config), use, device, dtype)
    # In float16 the model clamps each sum, and the norm that was computed ahead is dropped.
    assert ran["add_rms_norm"] == (4 if dtype == torch.float16 else 6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn, self.mlp = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class InADictionary(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = nn.ModuleList(Block() for _ in range(3))
        self.transformer = nn.ModuleDict({"h": blocks, "ln_f": nn.LayerNorm(WIDTH)})

    def forward(self, x):
        for block in self.transformer.h:
            x = block(x)
        return self.transformer.ln_f(x)


class Enumerated(InADictionary):
    def forward(self, x, scales=None):
        for index, block in enumerate(self.transformer.h):
            if scales is not None:  # noqa: SIM108
                x = block(x * scales[index])
            else:
                x = block(x)
        return self.transformer.ln_f(x)


@pytest.mark.parametrize("kind", [InADictionary, Enumerated])
def test_the_adds_between_blocks_that_lie_in_a_dictionary(device, kind):
    ran = assert_alike(kind, lambda model: step(model, sample(device)), device)
    assert ran == {"add_layer_norm": 5, "layer_norm": 2}


def apply_rotary(q, k, table):
    q_, k_ = (torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)) for x in (q, k))
    table = table[: q.shape[1]].view(1, q.shape[1], 1, -1)
    return tuple(torch.view_as_real(x * table).flatten(3).type_as(q) for x in (q_, k_))


class Rotates(nn.Module):
    def __init__(self, learns):
        super().__init__()
        self.q, self.k = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.angles = nn.Parameter(torch.randn(64, 4), learns)

    def forward(self, x):
        table = torch.polar(torch.ones_like(self.angles), self.angles)
        q, k = self.q(x).unflatten(-1, (2, 8)), self.k(x).unflatten(-1, (2, 8))
        return apply_rotary(q, k, table)


@pytest.mark.parametrize("learns", [False, True])
def test_complex_rope_that_takes_the_start_of_a_long_table(device, learns):
    ran = assert_alike(lambda: Rotates(learns), lambda model: step(model, sample(device)), device)
    assert ran == {"rope": 1}


class AddsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        h = self.first(x)
        h += self.second(h)
        return h


def test_the_input_of_a_lora_layer_that_casts_it_may_be_overwritten(device):
    stock, patched = small_models.pair_of(small_models.adapted(AddsInPlace().to(device).bfloat16()))
    for model in (stock, patched):
        step(model, sample(device, torch.bfloat16))
    got, expected = ([p.grad for p in m.parameters() if p.requires_grad] for m in (patched, stock))
    torch.testing.assert_close(got, expected, rtol=0.05, atol=0.05)
