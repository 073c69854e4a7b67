"""`fp8_autocast`, and the casts in tiles under it."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import contract
import fusenorm
import plain_layers as plain
from fusenorm import Fp8, nn
from fusenorm._dispatch.op import OPS
from fusenorm._ops.cast import functions as cast
from fusenorm._ops.products import fp8 as _fp8_gemm
from support import assert_near, assert_same_bits, bits, dtypes, module_results, randomised, tensors

pytestmark = pytest.mark.filterwarnings("ignore:fp8_autocast")


def by_the_contract(x, down, across, min_amax):
    """The bytes and the scales, with a scale for each block of that many rows and columns."""
    rows, width = x.shape
    padded = torch.nn.functional.pad(
        x.detach().cpu().float(), (0, -width % across, 0, -rows % down)
    )
    blocks = padded.unflatten(0, (-1, down)).unflatten(2, (-1, across)).transpose(1, 2)
    data, scales = contract.quantize(blocks.flatten(2), Fp8(None, min_amax=min_amax))
    data = data.reshape(blocks.shape).swapaxes(1, 2).reshape(padded.shape)
    return data[:, :width], scales.reshape(blocks.shape[:2])


def as_fp8_holds_it(x, down, across, min_amax=1e-4):
    data, scales = by_the_contract(x, down, across, min_amax)
    values = contract.fp8_values("e4m3")[data % 128] * np.where(data >= 128, -1, 1)
    scales = scales.repeat(down, 0).repeat(across, 1)
    return torch.from_numpy(values * scales[:, : x.shape[1]])[: len(x)]


class DeepSeekProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return as_fp8_holds_it(x, 1, 128) @ as_fp8_holds_it(weight, 128, 128).T

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dx = as_fp8_holds_it(dy, 1, 128, 1e-30) @ as_fp8_holds_it(weight, 128, 128)
        return dx, as_fp8_holds_it(dy, 128, 1, 1e-30).T @ as_fp8_holds_it(x, 128, 1)


@settings(max_examples=40)
@given(data=st.data(), per_column=st.booleans(), transposed=st.booleans())
def test_tile_casts_have_the_bytes_of_the_contract(target, data, per_column, transposed):
    shape = [data.draw(st.sampled_from([1, 77, 128, 136, 300])) for _ in range(2)]
    x = data.draw(tensors(shape, data.draw(dtypes), target.device, writable=True))
    x[-1, 0] = data.draw(st.sampled_from([1.0, torch.inf, torch.nan]))
    with OPS["quantize_tiles"].priority([target.backend or target.device]):
        got, scales = cast.quantize_tiles(x, per_column, transposed, 1e-30)
    expected, expected_scales = by_the_contract(x, 128, 1 if per_column else 128, 1e-30)
    np.testing.assert_array_equal(
        bits(got).numpy(), expected.T if transposed else expected[: len(x)]
    )
    assert_same_bits(scales, torch.from_numpy(expected_scales))


@pytest.mark.parametrize("tokens", [1, 37, 256])
@pytest.mark.parametrize(
    ("kind", "sizes", "reference"),
    [
        (nn.Linear, (512, 1024), plain.linear),
        (nn.Linear, (384, 128), plain.linear),
        (nn.Linear, (48, 144), plain.linear),
        (nn.LayerNormMLP, (144, 80), plain.layer_norm_mlp),
        (nn.LayerNormLinear, (256, 512), plain.layer_norm_linear),
        (nn.LayerNormMLP, (128, 512), plain.layer_norm_mlp),
    ],
)
def test_all_three_products_follow_the_recipe(device, tokens, kind, sizes, reference):
    module, x = (
        randomised(kind(*sizes, device=device)),
        torch.randn(tokens, sizes[0], device=device),
    )
    weights = {
        key: p.detach().cpu().double().requires_grad_() for key, p in module.named_parameters()
    }
    expected = module_results(
        lambda x: reference(x, weights, multiply=DeepSeekProduct.apply),
        x.cpu().double(),
        parameters=weights,
    )
    with fusenorm.fp8_autocast():
        got = module_results(module, x)
        with torch.no_grad():
            assert_same_bits(module(x), got["y"])
    # Unquantised products are 3e-2 away. Hopper's accumulate in about 14 bits, and in the MLP a
    # second cast turns that into whole steps for a few values.
    assert_near(got, expected, 1e-2 if kind is nn.LayerNormMLP else 2e-3)


def test_tiny_gradients_survive(device):
    module, x = nn.Linear(128, 128, device=device), torch.randn(32, 128, device=device)
    (expected,) = torch.autograd.grad(1e-12 * module(x).square().sum(), module.weight)
    with fusenorm.fp8_autocast():
        y = module(x)
    assert_near(
        {"dweight": torch.autograd.grad(1e-12 * y.square().sum(), module.weight)[0]},
        {"dweight": expected},
        0.06,
    )


def test_norms_and_activations_hand_fp8_straight_to_the_product(device):
    module = nn.LayerNormMLP(128, 256, activation="swiglu", device=device, dtype=torch.bfloat16)
    with fusenorm.fp8_autocast(), fusenorm.trace() as calls:
        module(torch.randn(16, 128, device=device).bfloat16())
    assert [call.op for call in calls if call.op != "dequantize"] == [
        "layer_norm",
        "quantize_tiles",
        "activation",
        "quantize_tiles",
    ]
    assert {call.backend for call in calls} == {device}


def test_a_checkpointed_layer_in_bfloat16(device):
    layer = nn.TransformerLayer(
        128, 256, 2, hidden_dropout=0.0, attention_dropout=0.0, device=device
    )
    x = torch.randn(11, 3, 128, device=device)
    expected = module_results(randomised(layer), x)
    with torch.autocast(device, torch.bfloat16), fusenorm.fp8_autocast():
        got = module_results(
            lambda x: checkpoint(layer, x, use_reentrant=False),
            x,
            parameters=dict(layer.named_parameters()),
        )
        with fusenorm.fp8_autocast(enabled=False):
            assert_near({"y": layer(x)}, {"y": expected["y"]}, 1e-2)
    assert_near(got, expected, 0.15)


def test_without_the_hardware_it_says_so_once():
    _fp8_gemm._look_for_fp8_gemm.cache_clear()
    with warnings.catch_warnings(record=True) as caught, fusenorm.fp8_autocast():
        warnings.simplefilter("always")
        nn.LayerNormMLP(128, 128)(torch.ones(2, 128)).sum().backward()
    assert ["multiplies them in float32" in str(warning.message) for warning in caught] == [True]


def test_feature_counts_must_be_multiples_of_16():
    with fusenorm.fp8_autocast(), pytest.raises(ValueError, match=r"multiples of 16.*\[128, 24\]"):
        nn.Linear(24, 128)(torch.ones(2, 24))


def test_the_example_trains_and_plots(tmp_path):
    example = Path(__file__).parents[3] / "examples/train_fp8.py"
    command = [sys.executable, example, "--steps", "12", "--plot", tmp_path / "losses.png"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    plain_loss, fp8_loss = map(
        float, re.search(r"bfloat16 (\S+), FP8 (\S+)", result.stdout).groups()
    )
    assert plain_loss < np.log(256)
    assert fp8_loss == pytest.approx(plain_loss, rel=0.02)
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
