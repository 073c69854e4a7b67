import numpy as np
import pytest
import torch

import contract
import fusenorm
from fusenorm import Fp8, Quantized
from fusenorm.compat import flashinfer, tilelang
from fusenorm.compat import transformer_engine as te
from support import assert_quantized, assert_same_bits, sample_call


@pytest.fixture
def inputs(device):
    x, residual, weight = sample_call("add_rms_norm", device, torch.bfloat16, (5,), 256).values()
    return x, residual, torch.nn.Parameter(weight)


@pytest.mark.parametrize(("prefix", "offset"), [("", 0.0), ("gemma_", 1.0)])
def test_flashinfer_norms(inputs, prefix, offset):
    x, residual, weight = inputs
    options = {"weight": weight, "weight_offset": offset}
    out = torch.empty_like(x)
    assert getattr(flashinfer, f"{prefix}rmsnorm")(x, weight, 0.1, out, True) is out
    assert_same_bits(out, contract.norm("rms", x, 0.1, **options)[0])
    expected = contract.norm("rms", x, 1e-6, residual, **options, round_sum=False)
    assert getattr(flashinfer, f"{prefix}fused_add_rmsnorm")(x, residual, weight) is None
    assert_same_bits((x, residual), expected)


@pytest.mark.parametrize(
    ("dtype", "format"), [(torch.float8_e4m3fn, "e4m3"), (torch.float8_e5m2, "e5m2")]
)
def test_flashinfer_fp8(inputs, dtype, format):
    x, residual, weight = inputs
    out, original = torch.empty_like(x, dtype=dtype), x.clone()
    spec = Fp8(format=format, scale=torch.tensor([0.02], device=x.device))
    written = Quantized(out, spec.scale, spec)
    assert flashinfer.rmsnorm_quant(out, x, weight, 0.02) is None
    assert_quantized(written, contract.norm("rms", x, 1e-6, weight=weight)[0], spec)
    y, total = contract.norm("rms", x, 1e-6, residual, weight, round_sum=False)
    assert flashinfer.fused_add_rmsnorm_quant(out, x, residual, weight, spec.scale) is None
    assert_quantized(written, y, spec)
    assert_same_bits((x, residual), (original, total))


def test_flashinfer_submodules_and_backend(inputs):
    from fusenorm.compat.flashinfer.activation import silu_and_mul
    from fusenorm.compat.flashinfer.norm import rmsnorm

    x, _, weight = inputs
    assert silu_and_mul is flashinfer.activation.silu_and_mul is flashinfer.silu_and_mul
    assert_same_bits(
        rmsnorm(x, weight, backend="auto"), contract.norm("rms", x, 1e-6, weight=weight)[0]
    )
    with pytest.raises(ValueError, match="backend: expected"):
        rmsnorm(x, weight, backend="cute-dsl")


def test_flashinfer_layernorm_quant_with_a_bfloat16_scale(inputs):
    x, _, weight = inputs
    gemma, beta, scale = weight.float(), -weight.float(), x.new_tensor([0.02])
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    assert flashinfer.layernorm_quant(out, x, gemma, beta, scale) is None
    y = flashinfer.layernorm(x, gemma, beta)
    assert_same_bits(out, fusenorm.quantize(y, Fp8(scale=scale.float())).data)


@pytest.mark.parametrize("rows", [1, 4, 5])
def test_flashinfer_block_quant(inputs, rows):
    x, residual, weight = inputs[0][:rows], inputs[1][:rows], inputs[2]
    out, normed = torch.empty_like(x, dtype=torch.float8_e4m3fn), torch.empty_like(x)
    scales = torch.empty(2, -(-rows // 4) * 4, device=x.device)
    expected = contract.norm("rms", x, 1e-6, residual, weight=weight, round_sum=False)
    flashinfer.fused_add_rmsnorm_fp8_block_quant(out, scales, normed, x, residual, weight)
    assert_same_bits((normed, residual), expected)
    spec = Fp8(128, layout="column_aligned")
    assert_quantized(Quantized(out, scales.t()[:rows], spec), normed, spec)


@pytest.mark.parametrize("swizzled", [False, True])
def test_flashinfer_mxfp8(device, swizzled):
    x = torch.randn(3, 96, device=device, dtype=torch.bfloat16)
    x[1, 32:64] = 0
    data, exponents = flashinfer.mxfp8_quantize(x, swizzled, 64)
    padded = torch.nn.functional.pad(x, (0, 32))
    codes, scales = contract.quantize(padded, Fp8(32, power_of_two=True))
    scales[1, 1] = scales[:, 3] = 2.0**-127
    expected = contract.lay_out(scales, "mx") if swizzled else np.log2(scales).ravel() + 127
    assert exponents.dtype == torch.uint8
    assert exponents.tolist() == expected.tolist()
    assert data.view(torch.uint8).tolist() == codes.tolist()


def test_flashinfer_layernorm_and_activations(inputs):
    x, _, weight = inputs
    gemma, beta = weight.float(), weight.float().flip(0)
    expected = contract.norm("layer", x, 1e-6, weight=gemma, bias=beta)[0]
    assert_same_bits(flashinfer.layernorm(x, gemma, beta), expected)
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
        out = torch.empty(5, 128, device=x.device)
        assert getattr(flashinfer, name)(x.float(), out) is out
        assert_same_bits(out, getattr(fusenorm, name)(x.float()))


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("down_cast", [False, True])
def test_tilelang_nests_its_results(inputs, rms, down_cast):
    x, residual, weight = inputs
    bias = weight.flip(0)
    ((data, scale), plain), total = tilelang.layer_norm_fn(
        *((x, 2.5), weight, bias, residual),
        is_rms_norm=rms,
        fmt="e4m3",
        num_per_channels=128,
        use_tma_aligned_col_major_sf=True,
        return_bf16=True,
        down_cast_before_norm=down_cast,
    )
    name = "rms" if rms else "layer"
    expected = contract.norm(
        name, x, 1e-6, residual, weight, bias, x_scale=2.5, round_sum=down_cast
    )
    assert_same_bits((plain, total), expected)
    spec = Fp8(layout="column_aligned")
    assert_quantized(Quantized(data, scale, spec), plain, spec)


def test_tilelang_out_sets_the_dtype(inputs):
    x, x2, weight = inputs
    out = torch.empty_like(x, dtype=torch.float32)
    assert tilelang.layer_norm_fn((x, x2), weight, out=out, out_scale=1.5) is out
    options = {"weight": weight, "x2": x2, "out_scale": 1.5, "out_dtype": torch.float32}
    assert_same_bits(out, contract.norm("layer", x, 1e-6, **options)[0])


@pytest.mark.parametrize("packed", [False, True])
def test_tilelang_scales_keep_the_batch_dimension(device, packed):
    x = torch.randn(2, 5, 640, device=device)
    data, scale = tilelang.per_token_cast(x, "e4m3", 128, None, True, packed, packed)
    spec = Fp8(layout="packed_ue8m0" if packed else "column_aligned", power_of_two=packed)
    for batch in range(2):
        assert scale[batch].stride() == (1, 8)
        assert_quantized(Quantized(data[batch], scale[batch], spec), x[batch], spec)
    assert tilelang.per_token_cast(x, "e4m3", 640)[1].shape == (2, 5, 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fmt", "e2m1"),
        ("num_per_channels", 48),
        ("x_block_size", (1, 32)),
        ("use_packed_ue8m0", True),
    ],
)
def test_tilelang_names_what_it_does_not_support(name, value):
    with pytest.raises(ValueError, match=f"^{name}: "):
        tilelang.per_token_cast(
            torch.ones(2, 96), **{"fmt": "e4m3", "num_per_channels": 32, name: value}
        )


def test_rotary_angles_stay_float32_and_follow_their_settings(device):
    def build():
        return te.RotaryPositionEmbedding(64, rotary_base=5e5)

    rounded = {"inv_freq": build().inv_freq.bfloat16()}
    loaded, cast_in_place = build(), build()
    loaded.load_state_dict(rounded)
    cast_in_place.inv_freq.data = rounded["inv_freq"]
    emptied = build().to("meta").to_empty(device=device)
    for module in (build().bfloat16(), build().half().float(), emptied, loaded, cast_in_place):
        assert_same_bits(module(4096), build()(4096))


def test_rotary_frequencies_of_the_user_s_own_are_kept():
    module = te.RotaryPositionEmbedding(4)
    module.load_state_dict({"inv_freq": torch.tensor([0.5, 0.25]).bfloat16()})
    assert module.bfloat16()(2)[1].flatten().tolist() == [0.5, 0.25] * 2
