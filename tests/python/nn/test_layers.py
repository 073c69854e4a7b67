"""The layers of `fusenorm.nn`, outside FP8."""

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import fusenorm
import plain_layers as plain
from fusenorm import nn
from fusenorm.compat import transformer_engine as te
from support import assert_near, assert_same_bits, module_results, randomised

STILL = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
LLAMA = {
    "bias": False,
    "normalization": "RMSNorm",
    "activation": "swiglu",
    "attn_input_format": "bshd",
}
MAKERS = {
    "Linear": lambda **more: nn.Linear(128, 256, **more),
    "LayerNormLinear": lambda **more: nn.LayerNormLinear(
        128, 256, parameters_split=["a", "b"], **more
    ),
    "LayerNormMLP": lambda **more: nn.LayerNormMLP(128, 128, activation="swiglu", **more),
    "TransformerLayer": lambda **more: nn.TransformerLayer(
        128, 128, 2, 1, qk_norm_type="RMSNorm", **STILL, **more
    ),
}


def assert_matches(module, reference, x, *arguments):
    """The output and every gradient, against float64."""
    got = module_results(randomised(module), x, *arguments)
    weights = {
        key: p.detach().cpu().double().requires_grad_() for key, p in module.named_parameters()
    }
    assert_near(
        got,
        module_results(lambda x: reference(x, weights), x.cpu().double(), parameters=weights),
        2e-5,
    )


@pytest.mark.parametrize("bias", [False, True])
def test_linear(device, bias):
    assert_matches(
        nn.Linear(24, 40, bias=bias, device=device),
        plain.linear,
        torch.randn(3, 5, 24, device=device),
    )


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("zero_centered_gamma", [False, True])
def test_layer_norm_linear(device, normalization, zero_centered_gamma):
    options = {
        "normalization": normalization,
        "zero_centered_gamma": zero_centered_gamma,
        "eps": 0.1,
    }
    module = nn.LayerNormLinear(24, 40, device=device, **options)
    assert_matches(
        module, lambda *a: plain.layer_norm_linear(*a, **options), torch.randn(7, 24, device=device)
    )


@pytest.mark.parametrize("activation", [*plain.ACTIVATIONS, *plain.GATED])
def test_layer_norm_mlp(kernels, activation):
    module = nn.LayerNormMLP(24, 56, activation=activation, device=kernels.device)
    x = torch.randn(2, 7, 24, device=kernels.device)
    assert_matches(module, lambda *a: plain.layer_norm_mlp(*a, activation=activation), x)


@pytest.mark.parametrize(
    "options",
    [
        {},
        LLAMA,
        {"fuse_qkv_params": True, "zero_centered_gamma": True},
        {"kv_channels": 24, "window_size": (2, 0)},
        {"self_attn_mask_type": "no_mask"},
        {"self_attn_mask_type": "no_mask", "window_size": (1, 2)},
        {"self_attn_mask_type": "padding"},
        {"self_attn_mask_type": "padding_causal", "attn_input_format": "bshd"},
        {"self_attn_mask_type": "arbitrary"},
        {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True},
        {"qk_norm_type": "LayerNorm"},
        {"qk_norm_type": "L2Normalization"},
    ],
    ids=str,
)
@pytest.mark.parametrize("rotary", [0, 8, 16])
def test_transformer_layer(device, options, rotary):
    layer = nn.TransformerLayer(64, 96, 4, 2, device=device, **STILL, **options)
    kind = options.get("self_attn_mask_type", "")
    mask = (
        torch.rand(3, 1, 7 if kind == "arbitrary" else 1, 7) < 0.4
        if "padding" in kind or kind == "arbitrary"
        else None
    )
    if mask is not None:
        mask[..., 0] = False
    angles = te.RotaryPositionEmbedding(rotary)(9).cpu() if rotary else None
    x = torch.randn(
        (3, 7, 64) if options.get("attn_input_format") == "bshd" else (7, 3, 64), device=device
    )
    given = [None if tensor is None else tensor.to(device) for tensor in (mask, angles)]
    assert_matches(
        layer, lambda *a: plain.transformer_layer(*a, 4, 2, mask, angles, **options), x, *given
    )


def test_q_and_k_may_have_their_own_angles(device):
    layer = nn.TransformerLayer(64, 96, 4, 2, device=device, **STILL)
    x, angles = torch.randn(7, 3, 64, device=device), te.RotaryPositionEmbedding(16)(7)
    expected = module_results(layer, x, None, angles)
    assert_near(module_results(layer, x, None, (angles, angles.clone())), expected, 1e-6)
    assert not torch.allclose(layer(x, None, (angles, 0 * angles)), expected["y"])


def test_a_hugging_face_llama_layer_s_weights_give_its_output(device):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = transformers.LlamaConfig(**sizes, rms_norm_eps=1e-5, attn_implementation="sdpa")
    theirs = randomised(modeling_llama.LlamaDecoderLayer(config, 0)).to(device)
    attention, mlp = theirs.self_attn, theirs.mlp
    ours = te.TransformerLayer(64, 96, 4, 2, **LLAMA, **STILL)
    ours.load_state_dict(
        {
            "self_attention.layernorm_qkv.layer_norm_weight": theirs.input_layernorm.weight,
            "self_attention.layernorm_qkv.query_weight": attention.q_proj.weight,
            "self_attention.layernorm_qkv.key_weight": attention.k_proj.weight,
            "self_attention.layernorm_qkv.value_weight": attention.v_proj.weight,
            "self_attention.proj.weight": attention.o_proj.weight,
            "layernorm_mlp.layer_norm_weight": theirs.post_attention_layernorm.weight,
            "layernorm_mlp.fc1_weight": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
            "layernorm_mlp.fc2_weight": mlp.down_proj.weight,
        }
    )
    x = torch.randn(2, 11, 64, device=device)
    tables = modeling_llama.LlamaRotaryEmbedding(config).to(device)(
        x, torch.arange(11, device=device)[None]
    )
    got = ours(x, rotary_pos_emb=te.RotaryPositionEmbedding(16)(32))
    torch.testing.assert_close(got, theirs(x, position_embeddings=tables))


def test_dropout_acts_in_training_only(device):
    x = torch.randn(5, 2, 32, device=device)
    for name in STILL:
        layer = randomised(nn.TransformerLayer(32, 32, 2, device=device, **STILL | {name: 0.5}))
        assert not torch.equal(layer(x), layer(x))
        assert torch.equal(layer.eval()(x), layer(x))
    assert torch.equal(nn.TransformerLayer(32, 32, 2, hidden_dropout=1.0, device=device)(x), x)


def test_extra_results_come_in_transformer_engine_s_order(device):
    x = torch.randn(5, 128, device=device)
    for name in ("LayerNormLinear", "LayerNormMLP"):
        whole = randomised(MAKERS[name](device=device))
        apart = MAKERS[name](device=device, return_bias=True, return_layernorm_output=True)
        apart.load_state_dict(whole.state_dict())
        y, bias, normalised = apart(x, is_first_microbatch=True)
        torch.testing.assert_close(y + bias, whole(x))
        assert_same_bits(
            normalised, fusenorm.layer_norm(x, whole.layer_norm_weight, whole.layer_norm_bias)
        )


def test_backward_keeps_only_the_inputs_of_the_norm_and_the_activation(device):
    module, x = (
        nn.LayerNormMLP(32, 100, activation="swiglu", device=device),
        torch.randn(7, 32, device=device),
    )
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t
    ):
        module(x)
    assert sorted(t.shape[1] for t in kept.values() if len(t) == 7) == [2, 32, 200]


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.filterwarnings("ignore:fp8_autocast")
def test_compiled_whole(device, name, fp8):
    torch.compiler.reset()
    module = randomised(MAKERS[name](device=device))
    compiled, x = torch.compile(module, fullgraph=True), torch.randn(9, 2, 128, device=device)
    extras = [None, te.RotaryPositionEmbedding(64)(9)] if name == "TransformerLayer" else []
    with fusenorm.fp8_autocast(fp8):
        with fusenorm.trace() as eager_calls:
            got = module_results(compiled, x, *extras, parameters=dict(module.named_parameters()))
        # A last-place difference before a cast can move a value by a whole FP8 step.
        assert_near(got, module_results(module, x, *extras), 2e-2 if fp8 else 1e-5)
    assert not eager_calls
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_norms_adds_and_activations_are_our_kernels(device):
    layer = MAKERS["TransformerLayer"](device=device)
    with fusenorm.trace() as calls:
        layer(torch.randn(5, 2, 128, device=device))
    assert [call.op for call in calls][-3:] == ["add_layer_norm", "activation", "add"]
    assert {call.backend for call in calls} == {device}


@pytest.mark.parametrize("name", MAKERS)
def test_autocast_meta_and_no_tokens(device, name):
    module = MAKERS[name](device="meta")
    assert module(torch.empty(3, 2, 128, device="meta")).shape[:2] == (3, 2)
    module.to_empty(device=device).reset_parameters()
    weight = next(p for p in module.parameters() if p.dim() == 2)
    assert weight.std().item() == pytest.approx(0.023, rel=0.05)
    x = torch.randn(6, 2, 128, device=device)
    with torch.autocast(device, torch.bfloat16):
        got = module_results(randomised(module), x)
    assert got["y"].dtype == torch.bfloat16
    assert_near(got, module_results(module, x), 3e-2)
    if name != "TransformerLayer":
        assert not any(tensor.any() for tensor in module_results(module, x[:0]).values())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.Linear(0, 4), ValueError, "in_features: expected at least 1"),
        (
            lambda: nn.Linear(4, 5, parameters_split=["a", "b"]),
            ValueError,
            "parameters_split: .*add up to 5",
        ),
        (
            lambda: nn.Linear(4, 4)(torch.ones(3)),
            ValueError,
            r"input: expected a shape that ends in 4",
        ),
        (lambda: nn.Linear(4, 4)(torch.ones(4).half()), TypeError, "input: expected the weights'"),
        (
            lambda: nn.LayerNormMLP(4, 4, activation="qgelu"),
            ValueError,
            "activation: .*got 'qgelu'",
        ),
        (
            lambda: nn.TransformerLayer(8, 8, 3),
            ValueError,
            "num_attention_heads: expected a divisor of 8",
        ),
        (
            lambda: nn.TransformerLayer(8, 8, 4, 3),
            ValueError,
            "num_gqa_groups: expected a divisor of 4",
        ),
        (
            lambda: nn.TransformerLayer(8, 8, 2, self_attn_mask_type="padding")(
                torch.ones(2, 1, 8)
            ),
            ValueError,
            "attention_mask: expected one",
        ),
        (
            lambda: nn.TransformerLayer(8, 8, 2)(torch.ones(5, 1, 8), None, torch.ones(4, 1, 1, 4)),
            ValueError,
            "rotary_pos_emb: .*at least 5",
        ),
        (lambda: te.Linear(4, 4, True), ValueError, "sequence_parallel: expected False"),
        (
            lambda: te.LayerNormMLP(4, 4, ub_overlap_ag=True),
            TypeError,
            "ub_overlap_ag: .*not support",
        ),
        (
            lambda: te.TransformerLayer(8, 8, 2, layer_type="decoder"),
            ValueError,
            "layer_type: expected 'encoder'",
        ),
        (lambda: te.fp8_autocast(fp8_recipe=object()), ValueError, "fp8_recipe: expected None"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_transformer_engine_s_defaults_and_checkpoints(device):
    assert te.RMSNorm(hidden_size=8).eps == 1e-5
    assert te.LayerNorm(8, params_dtype=torch.float16).weight.device.type == device
    layer = te.TransformerLayer(8, 8, 2, bias=False, tp_size=1, layer_number=3)
    saved = dict(randomised(te.TransformerLayer(8, 8, 2, bias=False)).state_dict())
    extras = {
        f"{name}._extra_state": torch.ones(3)
        for name in ("self_attention.proj", "self_attention.core_attention", "layernorm_mlp")
    }
    layer.load_state_dict(saved | extras | {"layernorm_mlp.fc1_bias": torch.empty(0)})
    assert_same_bits(dict(layer.state_dict()), saved)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*fc1_bias"):
        layer.load_state_dict(saved | {"layernorm_mlp.fc1_bias": torch.ones(8)})


@pytest.mark.parametrize("split", [{"a": 8, "a_": 8}, ["layer_norm", "b"]])
def test_split_names_that_collide_are_refused(split):
    with pytest.raises(ValueError, match="parameters_split: expected names that"):
        nn.LayerNormLinear(4, 16, parameters_split=split)


@pytest.mark.parametrize(
    "method",
    [
        lambda w: torch.full(w.shape, 3.0),
        lambda w: w.fill_(1) * 3,
        lambda w: w.t().fill_(3),
        lambda w: w.fill_(3).sum(),
    ],
)
def test_an_init_method_may_fill_or_return(method):
    assert nn.Linear(4, 2, init_method=method).weight.tolist() == [[3] * 4] * 2


def test_an_init_method_s_result_must_have_the_weight_s_shape():
    with pytest.raises(
        ValueError, match=r"init_method's result: expected shape \[2, 4\], got \[4\]"
    ):
        nn.Linear(4, 2, init_method=lambda _: torch.ones(4))
