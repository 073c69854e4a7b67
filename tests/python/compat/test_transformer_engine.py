"""Where Transformer Engine's modules differ from those of `fusenorm.nn`."""

import pickle

import fusenorm.compat.transformer_engine.pytorch as te
import pytest
import torch
import transformers
from fusenorm.compat.transformer_engine.pytorch.attention import RotaryPositionEmbedding

import fusenorm
from fusenorm import nn
from fusenorm.compat.transformer_engine.common import recipe
from support import assert_near, assert_same_bits, module_results, randomised

pytestmark = pytest.mark.filterwarnings("ignore:fp8_autocast")
STILL = {"hidden_dropout": 0.0, "attention_dropout": 0.0}


def test_a_llama_with_its_layers_replaced_takes_a_padded_batch(device):
    """Hugging Face's mask, where True means visible, is handed on unread."""

    class Replacement(te.TransformerLayer):
        def forward(self, hidden_states, *_, attention_mask, **__):
            return super().forward(hidden_states, attention_mask, rotary_pos_emb=angles)

    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=64, intermediate_size=96, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2, rms_norm_eps=1e-5,
    )  # fmt: skip
    model = randomised(transformers.LlamaForCausalLM(config)).to(device)
    tokens, angles = torch.randint(50, (2, 9), device=device), RotaryPositionEmbedding(16)(9)
    real = torch.arange(9, device=device) < torch.tensor([[9], [5]], device=device)
    expected = model(tokens, real).logits[real]

    theirs = model.model.layers[0]
    llama = {"bias": False, "normalization": "RMSNorm", "activation": "swiglu"}
    model.model.layers[0] = ours = Replacement(
        64, 96, 4, 2, attn_input_format="bshd", **llama, **STILL
    )
    attention, mlp = theirs.self_attn, theirs.mlp
    weights = [theirs.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj]
    weights = [m.weight for m in (*weights, attention.o_proj, theirs.post_attention_layernorm)]
    weights += [torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), mlp.down_proj.weight]
    ours.load_state_dict(dict(zip(ours.state_dict(), weights, strict=True)))
    with fusenorm.trace() as traced:
        torch.testing.assert_close(model(tokens, real).logits[real], expected, rtol=1e-4, atol=1e-4)
    assert {call.backend for call in traced} == {device}


def test_the_third_positional_argument_is_the_mask_type(device):
    layer = te.TransformerLayer(32, 48, 2, **STILL)
    x, angles = torch.randn(7, 3, 32, device=device), RotaryPositionEmbedding(16)(7)
    mask = torch.rand(7, 7, device=device).tril(-1) > 0.5
    plain = nn.TransformerLayer.forward
    for given in (angles, (angles, 2 * angles)):
        assert_same_bits(layer(x, rotary_pos_emb=given), plain(layer, x, None, given))
        with pytest.raises(TypeError, match="keyword rotary_pos_emb="):
            layer(x, None, given)
    expected = plain(layer, x, mask[None, None], angles, self_attn_mask_type="arbitrary")
    assert_same_bits(layer(x, mask, "arbitrary", rotary_pos_emb=angles), expected)
    assert_same_bits(layer(x, mask, None, (2, 0)), plain(layer, x, window_size=(2, 0)))
    assert not torch.equal(plain(layer, x, mask[None, None]), layer(x, mask))
    with pytest.raises(ValueError, match="encoder_output: expected None"):
        layer(x, encoder_output=x)


@pytest.mark.parametrize("kind", [te.LayerNorm, te.RMSNorm])
def test_norms_return_autocast_s_dtype(device, kind):
    norm, x = kind(16), torch.randn(3, 16, device=device)
    expected, (added, stream) = norm(x).bfloat16(), norm(x, x)
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(norm(x), expected)
        assert_same_bits(norm(x, x), (added.bfloat16(), stream))


@pytest.mark.parametrize("mask_type", ["causal", "no_mask", "padding"])
@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
def test_dot_product_attention(device, mask_type, layout):
    q, (k, v) = torch.randn(3, 7, 4, 8, device=device), torch.randn(2, 3, 7, 2, 8, device=device)
    mask = (torch.arange(7, device=device) > 4).expand(3, 1, 1, 7)
    hidden = {"causal": mask.new_ones(7, 7).triu(1), "no_mask": mask & False, "padding": mask}
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, 2)) * 0.3
    shares = scores.masked_fill(hidden[mask_type], -torch.inf).softmax(-1)
    expected = torch.einsum("bhqk,bkhd->bqhd", shares, v.repeat_interleave(2, 2)).flatten(2)
    module = te.DotProductAttention(4, 8, 2, 0.0, layout, mask_type, softmax_scale=0.3)
    s = layout.index("s")
    got = module(*[t.movedim(1, s) for t in (q, k, v)], mask).movedim(s, 1)
    torch.testing.assert_close(got, expected)
    with pytest.raises(ValueError, match="key_layer: expected shape"):
        module(q, k[:, :5], v[:, :5])


def test_multihead_attention_is_a_layer_s_first_half(device):
    half = randomised(te.TransformerLayer(32, 48, 4, 2, **STILL)).self_attention
    x, angles = torch.randn(7, 3, 32, device=device), RotaryPositionEmbedding(8)(7)
    expected = half(x, None, angles, "causal", None)
    normed, bare = [
        te.MultiheadAttention(32, 4, None, 0.0, num_gqa_groups=2, input_layernorm=flag)
        for flag in (True, False)
    ]
    normed.load_state_dict(state := half.state_dict())
    assert_same_bits(pickle.loads(pickle.dumps(normed))(x, rotary_pos_emb=angles), expected)
    affine = [state.pop(f"layernorm_qkv.layer_norm_{name}") for name in ("weight", "bias")]
    bare.load_state_dict({key.removeprefix("layernorm_"): value for key, value in state.items()})
    assert_same_bits(bare(fusenorm.layer_norm(x, *affine), rotary_pos_emb=angles), expected)


def test_block_scaling_under_a_checkpoint(device):
    layer = te.TransformerLayer(64, 80, 2, **STILL)
    x, angles = torch.randn(8, 2, 64, device=device), RotaryPositionEmbedding(32)(8)
    named = dict(layer.named_parameters())

    def checkpointed(x):
        with te.autocast(recipe=recipe.Float8BlockScaling(fp8_format=recipe.Format.E4M3)):
            return te.checkpoint(layer, x, rotary_pos_emb=angles, use_reentrant=True, tp_group=None)

    with fusenorm.fp8_autocast():
        expected = module_results(lambda x: layer(x, rotary_pos_emb=angles), x, parameters=named)
    assert not torch.equal(expected["y"], layer(x, rotary_pos_emb=angles))
    got = module_results(checkpointed, x, parameters=named)
    assert_near(got, expected, 1e-6)


def test_other_recipes_are_refused_by_name():
    delayed = recipe.DelayedScaling(fp8_format=recipe.Format.HYBRID, amax_history_len=16)
    with te.autocast(False, recipe=delayed):
        pass
    with pytest.raises(ValueError, match=r"recipe: expected .* got DelayedScaling"):
        te.autocast(recipe=delayed)
    with pytest.raises(ValueError, match=r"fp8_recipe\.fp8_format: expected E4M3"):
        te.fp8_autocast(fp8_recipe=recipe.Float8BlockScaling(fp8_format=recipe.Format.HYBRID))


def test_fp8_is_not_available_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert te.is_fp8_available() is False
    assert "Hopper" in te.is_fp8_available(return_reason=True)[1]


@pytest.mark.parametrize("mask_type", ["padding", "padding_causal"])
@pytest.mark.parametrize("kind", ["layer", "multihead", "dot product"])
def test_a_padding_mask_that_could_be_by_batch_or_by_query_is_refused(device, kind, mask_type):
    layer = te.TransformerLayer(16, 16, 2, self_attn_mask_type=mask_type, **STILL)
    multihead = te.MultiheadAttention(16, 2, None, 0.0, attn_mask_type=mask_type)
    product = te.DotProductAttention(2, 8, attn_mask_type=mask_type)
    module = {
        "layer": layer,
        "multihead": multihead,
        "dot product": lambda x, mask: product(*[x.unflatten(2, (2, 8))] * 3, mask),
    }[kind]
    x, mask = torch.randn(4, 4, 16, device=device), torch.ones(4, 4, device=device).triu(1).bool()
    with pytest.raises(ValueError, match=r"attention_mask: .*mask\[:, None, None\] for \[batch"):
        module(x, mask)
    assert_same_bits(module(x[:, :3], mask), module(x[:, :3], mask[None, None]))
    assert_same_bits(module(x, mask[1:2]), module(x, mask[1:2, None, None]))
