"""INT8, NVFP4 and MXFP4."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import contract
import fusenorm
import promises
from fusenorm import Int8, MxFp4, NvFp4, Quantized
from support import OPS, assert_same_bits, bits, dtypes, sample_call, takes, tensors

RULES = ["ceil", "floor", "even"]
KINDS = ["int8", "int8 32", "nvfp4", "nvfp4 mx", "ceil", "floor mx", "even"]


def spec_of(kind, device, global_scale=300.0, **options):
    name, *rest = kind.split()
    if name == "int8":
        return Int8(*map(int, rest), **options)
    options |= {"layout": "mx"} if rest else {}
    if name == "nvfp4":
        return NvFp4(torch.tensor([global_scale], device=device), **options)
    return MxFp4(rule=name, **options)


def assert_by_the_contract(got, y):
    spec = got.spec
    if isinstance(spec, Int8):
        expected = contract.quantize_int8(y, spec.group)
        return assert_same_bits((got.data, got.scale), [*map(torch.from_numpy, expected)])
    overall = spec.global_scale.item() if isinstance(spec, NvFp4) else None
    data, scales = contract.quantize_fp4(y, getattr(spec, "rule", None), overall)
    assert got.data.dtype == torch.float4_e2m1fn_x2
    assert got.scale.dtype == (torch.float8_e4m3fn if overall else torch.float8_e8m0fnu)
    np.testing.assert_array_equal(bits(got.data).numpy(), data)
    if spec.layout == "mx":
        scales = contract.lay_out(2.0 ** (scales - 127.0), "mx")
    else:
        scales = scales.reshape(*y.shape[:-1], -1)
    return np.testing.assert_array_equal(bits(got.scale).numpy(), scales)


def values_of(codes):
    pairs = bits(codes).numpy()
    nibbles = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)
    return np.where(nibbles < 8, 1, -1) * contract.E2M1[nibbles & 7]


@given(data=st.data())
def test_the_bytes_are_the_contract_s(target, data):
    spec = spec_of(data.draw(st.sampled_from(KINDS)), target.device)
    width = data.draw(st.sampled_from([32, 96, 160, 4096] + [7, 200] * isinstance(spec, Int8)))
    shape = (*data.draw(st.lists(st.integers(1, 5), max_size=2)), width)
    x = data.draw(tensors(shape, data.draw(dtypes), target.device))
    x = x * data.draw(st.sampled_from([1, 1e-3, 50, 1e-38]))
    got = fusenorm.quantize(x, spec, backend=target.backend)
    assert_by_the_contract(got, x)
    back = fusenorm.ops.dequantize.backends[target.backend or target.device].run(got)
    assert_same_bits(back, fusenorm.ops.dequantize.backends["native"].run(got))


@pytest.mark.parametrize("kind", KINDS)
def test_dequantize_comes_near(device, kind):
    x = torch.randn(130, 256, device=device)
    error = (fusenorm.dequantize(fusenorm.quantize(x, spec_of(kind, device))) - x).norm() / x.norm()
    assert error < (0.01 if "int8" in kind else 0.13)


@pytest.mark.parametrize("name", [name for name in OPS if takes(name, "quant")])
@pytest.mark.parametrize("kind", ["int8", "nvfp4 mx", "even"])
def test_fusing_the_cast_changes_no_bit(target, name, kind):
    call = sample_call(name, target.device, torch.bfloat16, (5,), 96) | {"backend": target.backend}
    spec = spec_of(kind, target.device, keep_unquantized=True)
    result = getattr(fusenorm, name)(**call, quant=spec)
    result = result[0] if isinstance(result, tuple) else result
    assert_by_the_contract(result, result.unquantized)


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_the_usual_norm_of_a_large_batch(kernels, name, dtype, kind):
    """On a GPU, each format has a kernel of its own for this."""
    rows = 1000 if kernels.device == "cuda" else 9
    call = sample_call(name, kernels.device, dtype, (rows,), 3968)
    call["x"][1], call["x"][2, 70] = 0, torch.inf
    plain, got = (
        getattr(fusenorm, name)(**call, quant=quant)
        for quant in (None, spec_of(kind, kernels.device))
    )
    assert_by_the_contract(*((got, plain) if name == "rms_norm" else (got[0], plain[0])))


@pytest.mark.parametrize("kind", ["nvfp4", *RULES])
def test_ties_go_to_the_even_code(target, kind):
    x = torch.zeros(32, device=target.device)
    x[:9] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25])
    got = fusenorm.quantize(x, spec_of(kind, target.device, 1.0), backend=target.backend)
    assert values_of(got.data)[:9].tolist() == [6, 0, 1, 1, 2, 2, 4, 4, 0]
    assert bits(got.data)[4].item() == 8  # a zero keeps its sign


@pytest.mark.parametrize("kind", ["int8 32", "nvfp4", *RULES])
def test_zeros_underflow_and_blocks_that_are_not_finite(target, kind):
    x = torch.ones(4, 64, device=target.device)
    x[0], x[1], x[2, 3], x[3, 40] = 0, 1e-41, torch.inf, torch.nan
    got = fusenorm.quantize(x, spec_of(kind, target.device), backend=target.backend)
    assert_by_the_contract(got, x)
    assert not bits(got.data)[0].any()
    assert not bits(got.scale)[0].any()
    spoiled = fusenorm.dequantize(got).isnan().sum(-1).tolist()
    assert spoiled == [0, 0, got.spec.group, got.spec.group]


@pytest.mark.parametrize("kind", KINDS)
def test_out_on_dirty_memory(target, kind):
    x, spec = torch.randn(5, 96, device=target.device), spec_of(kind, target.device)
    out = fusenorm.quantize(x, spec_of(kind, target.device, 2.0))
    for tensor in (out.data, out.scale):
        tensor.view(torch.uint8).fill_(0xEE)
    assert fusenorm.rms_norm(x, quant=spec, out=out, backend=target.backend) is out
    assert_by_the_contract(out, fusenorm.rms_norm(x, backend=target.backend))
    assert getattr(out.spec, "global_scale", None) is getattr(spec, "global_scale", None)


@pytest.mark.parametrize("kind", ["int8", "nvfp4", "ceil"])
def test_counts(target, kind):
    x, spec = torch.randn(3, 4, 128, device=target.device), spec_of(kind, target.device)
    counts = torch.tensor([1, 0, 4], device=target.device, dtype=torch.int32)
    out = fusenorm.silu_and_mul(0 * x, quant=spec)
    fusenorm.silu_and_mul(x, counts=counts, quant=spec, out=out, backend=target.backend)
    expected = fusenorm.dequantize(fusenorm.silu_and_mul(x, quant=spec, backend=target.backend))
    used = torch.arange(4, device=target.device) < counts[:, None]
    assert torch.equal(fusenorm.dequantize(out), expected * used[..., None])


def test_bad_arguments(device):
    x = torch.randn(4, 64, device=device)
    wide = fusenorm.quantize(x.repeat(1, 2), MxFp4())
    with pytest.raises(ValueError, match=r"out.data: expected shape \[4, 32\], got \[4, 64\]"):
        fusenorm.quantize(x, MxFp4(), out=wide)
    with pytest.raises(ValueError, match=r"quant: .*multiple of 32, FP4's block, got 48"):
        fusenorm.rms_norm(x[:, :48], quant=MxFp4())
    with pytest.raises(ValueError, match=r"out\.spec: expected"):
        fusenorm.quantize(x.repeat(1, 2), MxFp4(rule="even"), out=wide)
    with pytest.raises(ValueError, match=r"quant\.global_scale: expected a tensor on"):
        fusenorm.quantize(x, NvFp4(torch.ones(1, device="meta")))
    with pytest.raises(TypeError, match=r"q\.scale: expected dtype"):
        fusenorm.dequantize(Quantized(wide.data, wide.scale.float(), wide.spec))
    for make, name in (
        (lambda: NvFp4(1.0), "global_scale"),
        (lambda: MxFp4(rule="round"), "rule"),
        (lambda: MxFp4(layout="column"), "layout"),
        (lambda: Int8(16), "group"),
    ):
        with pytest.raises((TypeError, ValueError), match=f"{name}: expected"):
            make()


@pytest.mark.parametrize("kind", ["int8", "nvfp4 mx", "even"])
def test_compiled_saved_and_flattened(device, kind):
    torch.compiler.reset()
    x, spec = torch.randn(5, 96, device=device), spec_of(kind, device)

    def function(x):
        quantized = fusenorm.rms_norm(x, quant=spec)
        return quantized, fusenorm.dequantize(quantized)

    expected = function(x)
    assert_same_bits(torch.compile(function, fullgraph=True)(x), expected)
    torch.save(expected[0], file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_same_bits(fusenorm.dequantize(pytree.tree_map(lambda t: t, loaded)), expected[1])


def test_stored_files_load():
    stored = torch.load(promises.STORED / "formats-1.pt", weights_only=True)
    assert {type(entry["q"].spec) for entry in stored} == {Int8, NvFp4, MxFp4}
    for entry in stored:
        assert_same_bits(fusenorm.dequantize(entry["q"]), entry["values"])
        assert_same_bits(fusenorm.quantize(entry["x"], entry["q"].spec), entry["q"])


@pytest.mark.parametrize("rule", RULES)
def test_mxfp4_against_torchao(rule):
    formats = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    mode = getattr(formats.ScaleCalculationMode, {"ceil": "RCEIL"}.get(rule, rule.upper()))
    x = (torch.randn(64, 256) * torch.logspace(-6, 6, 64)[:, None]).bfloat16()
    scale, data = formats.to_mx(x, torch.float4_e2m1fn_x2, 32, mode)
    got = fusenorm.quantize(x, MxFp4(rule=rule))
    assert torch.equal(bits(got.scale), bits(scale))
    assert torch.equal(bits(got.data), bits(data))


def test_nvfp4_against_torchao():
    """It divides in another order, so a few ties fall the other way."""
    formats = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = torch.randn(64, 256)
    overall = 2688 / x.abs().max()
    scale, data = formats.nvfp4_quantize(x, 16, 1 / overall)
    got = fusenorm.quantize(x, NvFp4(overall))
    assert (bits(got.scale) != bits(scale)).float().mean() < 2e-3
    assert (bits(got.data) != bits(data)).float().mean() < 2e-3


def test_torchao_floors_nvfp4_s_scales_and_we_do_not():
    formats = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = 6 * torch.tensor([[0, 2**-8, 2**-6, 1]]).repeat_interleave(16, 1)
    scale, _ = formats.nvfp4_quantize(x, 16, torch.ones(()))
    assert scale.float().tolist() == [[2**-6, 2**-6, 2**-6, 1]]
    assert torch.equal(fusenorm.dequantize(fusenorm.quantize(x, NvFp4(torch.ones(1)))), x)
