"""A patch survives what Accelerate does to a model, before or after it."""

import accelerate
import pytest
import torch
import transformers

import fusenorm
from small_models import QWEN3, build, counts, pair_of, tokens
from support import assert_near


@pytest.fixture
def accelerator(device):
    """Its state is the process's, and any trainer leaves some."""
    reset = accelerate.state.AcceleratorState._reset_state
    reset(reset_partial_state=True)
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu")
    reset(reset_partial_state=True)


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
