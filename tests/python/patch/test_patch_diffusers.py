"""`patch` on the transformers of diffusers."""

import copy

import peft
import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusenorm
from small_models import counts, pair_of, tokens
from support import assert_near, assert_same_bits, randomised, seeds_for

diffusers = pytest.importorskip("diffusers", reason="only the newest releases include it")

HEADS = {"in_channels": 4, "num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
JOINT = HEADS | {"joint_attention_dim": 32}
TEXT = {"encoder_hidden_states": (2, 3, 32), "timestep": (2,)}
POOLED = TEXT | {"pooled_projections": (2, 32)}
# Each has its class, its settings, its arguments or their shapes, and its kernels in inference.
MODELS = {
    "flux": (
        "FluxTransformer2DModel",
        JOINT | {"num_single_layers": 1, "pooled_projection_dim": 32, "axes_dims_rope": (4, 4, 8)},
        POOLED | {"hidden_states": (2, 6, 4), "img_ids": (6, 3), "txt_ids": (3, 3)},
        {"layer_norm": 6, "add_layer_norm": 4, "gated_add": 5, "bias_gelu": 1}
        | {"rope_into": 8, "qk_norm_rope": 2},
    ),
    "sd3": (
        "SD3Transformer2DModel",
        JOINT | {"pooled_projection_dim": 32, "caption_projection_dim": 32, "out_channels": 4},
        POOLED | {"hidden_states": (2, 4, 4, 6)},
        {"layer_norm": 5, "add_layer_norm": 3, "gated_add": 3},
    ),
    "qwen": (
        "QwenImageTransformer2DModel",
        JOINT | {"axes_dims_rope": (4, 4, 8), "out_channels": 1},
        TEXT | {"hidden_states": (2, 6, 4), "img_shapes": [(1, 2, 3)] * 2},
        {"layer_norm": 5, "add_layer_norm": 4, "gated_add": 4, "rope_into": 8, "rms_norm": 1},
    ),
    "wan": (
        "WanTransformer3DModel",
        HEADS | {"out_channels": 4, "text_dim": 32, "ffn_dim": 48},
        TEXT | {"hidden_states": (2, 4, 2, 4, 4)},
        {"layer_norm": 3, "add_layer_norm": 4, "gated_add": 2, "rope": 4, "rms_norm": 8},
    ),
}


@pytest.fixture(autouse=True)
def _without_cudnn_s_attention():
    """With it, PyTorch 2.11 gives the stock FLUX wrong gradients."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def build(name, device, dtype=torch.float32):
    """A small model, and its arguments."""
    kind, settings, shapes, _ = MODELS[name]
    model = randomised(getattr(diffusers, kind)(**settings)).to(device, dtype)
    return model, {
        key: torch.rand(shape).to(device, dtype) if isinstance(shape, tuple) else shape
        for key, shape in shapes.items()
    }


@pytest.fixture
def flux(device):
    return build("flux", device)


def results(model, arguments):
    model.zero_grad()
    with torch.no_grad():
        inferred = model(**arguments)[0]
    y = model(**arguments)[0]
    y.backward(*seeds_for([y]))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"inference": inferred, "y": y.detach(), **gradients}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_everything_between_the_products_is_fused(device, name, dtype, tmp_path):
    model, arguments = build(name, device, dtype)
    model.save_pretrained(tmp_path)
    stock, patched = pair_of(type(model).from_pretrained(tmp_path, torch_dtype=dtype).to(device))
    assert not fusenorm.patch(patched).skipped
    with torch.no_grad():
        ran = counts(patched, **arguments)
    assert {op: ran.get(op) for op in MODELS[name][3]} == MODELS[name][3]
    got = results(patched, arguments)
    assert_same_bits(got["inference"], got["y"])
    assert_near(got, results(stock, arguments), 1e-4 if dtype == torch.float32 else 0.1)


def test_attention_gets_gradients_of_one_layout_and_is_right_with_cudnn(device, monkeypatch):
    def attention(*args, **kwargs):
        y = attend(*args, **kwargs)
        if y.requires_grad:
            y.register_hook(lambda dy: layouts.add(dy.stride()))
        return y

    stock, arguments = build("flux", device, torch.bfloat16)
    stock, patched = pair_of(stock)
    expected, layouts = results(stock, arguments), set()
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
        assert_near(results(patched, arguments), expected, 0.1)
    assert len(layouts) == 1
    layouts.clear()
    results(stock, arguments)
    assert len(layouts) == 2


@pytest.mark.parametrize("name", MODELS)
def test_autocast_checkpointing_and_lora(device, name):
    stock, arguments = build(name, device)
    stock.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    stock, patched = pair_of(stock)
    patched.enable_gradient_checkpointing()
    assert_near(results(patched, arguments), results(stock, arguments), 1e-4)
    with torch.autocast(device, torch.bfloat16):
        assert counts(patched, **arguments)["add_layer_norm"] == MODELS[name][3]["add_layer_norm"]
        got, expected = results(patched, arguments), results(stock, arguments)
    assert got["y"].dtype == expected["y"].dtype
    assert_near(got, expected, 0.1)


@pytest.mark.parametrize("name", MODELS)
def test_each_block_compiles_whole(device, name):
    torch.compiler.reset()
    stock, arguments = build(name, device)
    stock, patched = pair_of(stock)
    for block in (patched.blocks if name == "wan" else patched.transformer_blocks)[:1]:
        block.compile(fullgraph=True, backend="aot_eager")
    assert_near(results(patched, arguments), results(stock, arguments), 1e-4)


class Doubling:
    def __call__(self, attn, x, text=None, attention_mask=None, image_rotary_emb=None):
        inner = diffusers.models.transformers.transformer_flux.FluxAttnProcessor()
        return inner(attn, 2 * x, text, attention_mask, image_rotary_emb)


def test_a_processor_that_is_set_afterwards(flux):
    (stock, patched), arguments = pair_of(flux[0]), flux[1]
    own = type(next(iter(stock.attn_processors.values())))
    for processor, fused in ((Doubling(), False), (type("Another", (own,), {})(), True)):
        for model in (stock, patched):
            model.set_attn_processor(processor)
        assert ("qk_norm_rope" in counts(patched, **arguments)) == fused
        assert_near(results(patched, arguments), results(stock, arguments), 1e-4)


def test_a_rope_that_its_processor_imports_may_change(device, monkeypatch):
    from diffusers.models import attention_processor, embeddings

    sizes = {"heads": 2, "dim_head": 16, "qk_norm": "rms_norm"}
    processor = attention_processor.CogVideoXAttnProcessor2_0()
    attention = attention_processor.Attention(32, **sizes, processor=processor)
    stock, patched = pair_of(randomised(attention).to(device))
    x, text = torch.randn(2, 2, 5, 32, device=device)
    arguments = {"image_rotary_emb": tuple(torch.randn(2, 5, 16, device=device))}
    with torch.no_grad():
        assert counts(patched, x, text, **arguments)["rope"] == 2
        torch.testing.assert_close(patched(x, text, **arguments), stock(x, text, **arguments))
        monkeypatch.setattr(embeddings, "apply_rotary_emb", lambda x, _: -x.sin())
        with pytest.warns(RuntimeWarning, match="Attention runs unfused"):
            torch.testing.assert_close(patched(x, text, **arguments), stock(x, text, **arguments))


def test_fused_projections(flux):
    (stock, patched), arguments = pair_of(flux[0]), flux[1]
    for model in (stock, patched):
        model.fuse_qkv_projections()
    assert counts(patched, **arguments)["qk_norm_rope"] == 10
    assert_near(results(patched, arguments), results(stock, arguments), 1e-4)


def test_the_first_block_s_cache(flux):
    (stock, patched), arguments = pair_of(flux[0]), flux[1]
    outputs = []
    for model in (stock, patched):
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.5))
        with torch.no_grad(), model.cache_context("cond"):
            ran = [counts(model, **arguments).get("add_layer_norm") for _ in range(2)]
            outputs.append({"y": model(**arguments)[0]})
    assert ran == [4, 2]
    assert_near(*outputs, 1e-4)


@pytest.mark.parametrize("patched_first", [False, True])
def test_group_offloading_at_leaf_level(flux, device, patched_first):
    (stock, reference), arguments = pair_of(flux[0]), flux[1]
    model = copy.deepcopy(reference if patched_first else stock)
    diffusers.hooks.apply_group_offloading(model, torch.device(device), offload_type="leaf_level")
    if not patched_first:
        assert fusenorm.patch(model) == fusenorm.patch(reference)
    with torch.no_grad():
        for _ in range(2):
            got = counts(model, **arguments)
            assert got.keys() >= {"layer_norm", "gated_add", "rope_into"}
        assert_near({"y": model(**arguments)[0]}, {"y": stock(**arguments)[0]}, 1e-4)
        fusenorm.unpatch(model)
        assert not counts(model, **arguments)
        assert_near({"y": model(**arguments)[0]}, {"y": stock(**arguments)[0]}, 1e-6)


def test_a_pipeline_s_models_are_all_patched(flux, device):
    config = transformers.T5Config(
        d_model=32, d_ff=48, d_kv=8, num_heads=4, num_layers=1, vocab_size=97
    )
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "tokenizer_2"])
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        text_encoder_2=transformers.T5EncoderModel(config).to(device),
        transformer=flux[0],
        **absent,
    )
    report = fusenorm.patch(pipeline)
    assert {name.split(".")[0] for name in report.patched} == {"text_encoder_2", "transformer"}
    assert report.patched["transformer.transformer_blocks.0.attn"] == "qk_norm_rope"
    assert counts(pipeline.transformer, **flux[1])
    assert counts(pipeline.text_encoder_2, tokens(device))
    fusenorm.unpatch(pipeline)
    assert not counts(pipeline.transformer, **flux[1])
