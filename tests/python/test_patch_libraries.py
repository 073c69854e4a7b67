"""A patch survives what Accelerate and diffusers do to a model, before or after it."""

import copy

import accelerate
import pytest
import torch
import transformers

import fusenorm
from small_models import QWEN3, build, counts, pair_of, tokens
from support import assert_near, randomised


@pytest.fixture
def accelerator(device):
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_accelerate_prepares_and_unwraps_a_patched_root(device, accelerator):
    (stock, patched), ids = pair_of(build("qwen3", device).model), tokens(device)
    stock, patched = accelerator.prepare(stock, patched)
    assert counts(patched, ids) == QWEN3
    assert not fusenorm.patch(patched).skipped
    assert_near({"y": patched(ids)[0]}, {"y": stock(ids)[0]}, 3e-2)
    assert counts(accelerator.unwrap_model(patched, keep_fp32_wrapper=False), ids) == QWEN3
    fusenorm.unpatch(patched)
    assert not counts(patched, ids)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("gated", "name"), [("gated-gelu", "gelu_tanh_and_mul"), ("gated-silu", "silu_and_mul")]
)
def test_t5_s_mlp_under_autocast_and_in_training(device, training, gated, name):
    sizes = {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_heads": 4, "num_layers": 2}
    config = transformers.T5Config(vocab_size=97, feed_forward_proj=gated, **sizes)
    stock, patched = pair_of(transformers.T5EncoderModel(config).to(device).train(training))
    with torch.autocast(device, torch.bfloat16):
        assert counts(patched, tokens(device))[name] == 2
        got, expected = (torch.manual_seed(0) and m(tokens(device))[0] for m in (patched, stock))
    assert got.dtype == expected.dtype
    if device == "cpu" or not training:  # a GPU's dropout mask depends on the dtype
        assert_near({"y": got}, {"y": expected}, 3e-2)


@pytest.fixture
def diffusers():
    return pytest.importorskip("diffusers", reason="only the newest releases include it")


@pytest.fixture
def flux(diffusers, device):
    """A small model, and its arguments."""
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    shapes = {
        "hidden_states": (2, 6, 4),
        "encoder_hidden_states": (2, 3, 32),
        "pooled_projections": (2, 32),
        "timestep": (2,),
        "img_ids": (6, 3),
        "txt_ids": (3, 3),
    }
    return randomised(model).to(device), {
        k: torch.rand(v, device=device) for k, v in shapes.items()
    }


def test_flux_s_norms_are_fused_under_autocast(flux, device):
    (stock, patched), arguments = pair_of(flux[0]), flux[1]
    expected = counts(patched, **arguments)
    assert expected["rms_norm"] == 6
    with torch.autocast(device, torch.bfloat16):
        assert counts(patched, **arguments) == expected
        assert_near({"y": patched(**arguments)[0]}, {"y": stock(**arguments)[0]}, 3e-2)


@pytest.mark.parametrize("patched_first", [False, True])
def test_group_offloading_at_leaf_level(diffusers, flux, device, patched_first):
    (stock, reference), arguments = pair_of(flux[0]), flux[1]
    model = copy.deepcopy(reference if patched_first else stock)
    diffusers.hooks.apply_group_offloading(model, torch.device(device), offload_type="leaf_level")
    if not patched_first:
        assert fusenorm.patch(model) == fusenorm.patch(reference)
    with torch.no_grad():
        for _ in range(2):
            got = counts(model, **arguments)
            assert sum(got.values()) == sum(counts(reference, **arguments).values())
        assert_near({"y": model(**arguments)[0]}, {"y": stock(**arguments)[0]}, 1e-4)
        fusenorm.unpatch(model)
        assert not counts(model, **arguments)
        assert_near({"y": model(**arguments)[0]}, {"y": stock(**arguments)[0]}, 1e-6)


def test_a_pipeline_s_models_are_all_patched(diffusers, flux, device):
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
    assert "its processor" in report.skipped["transformer.transformer_blocks.0.attn"]
    assert counts(pipeline.transformer, **flux[1])
    assert counts(pipeline.text_encoder_2, tokens(device))
    fusenorm.unpatch(pipeline)
    assert not counts(pipeline.transformer, **flux[1])
