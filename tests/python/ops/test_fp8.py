import io
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import contract
import fusenorm
from fusenorm import Fp8, Quantized
from support import (
    NORMS,
    activation_calls,
    assert_quantized,
    assert_same_bits,
    bits,
    dtypes,
    fp8_specs,
    norm_calls,
    outputs_and_gradients,
    sample_call,
    shapes,
    tensors,
)

SPECS = [
    Fp8(),
    Fp8(None, format="e5m2"),
    Fp8(64, layout="column", keep_unquantized=True),
    Fp8(layout="column_aligned"),
    Fp8(32, layout="packed_ue8m0", power_of_two=True),
    Fp8(32, layout="mx", power_of_two=True),
]


def junk_like(quantized):
    """The same shapes and strides, over memory full of 0xA5."""

    def junk(tensor):
        memory = torch.full((tensor.untyped_storage().nbytes(),), 0xA5, dtype=torch.uint8)
        return memory.to(tensor.device).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    fixed, kept = quantized.spec.scale is not None, quantized.unquantized
    scale = quantized.scale if fixed else junk(quantized.scale)
    plain = None if kept is None else torch.full_like(kept, 7).contiguous()
    return Quantized(junk(quantized.data), scale, quantized.spec, plain)


def check_fresh_and_on_junk(function, y, spec):
    fresh = function(quant=spec)
    assert_quantized(fresh, y, spec)
    out = junk_like(fresh)
    assert function(quant=spec, out=out) is out
    assert_quantized(out, y, spec)


@given(data=st.data())
def test_quantize_has_the_bytes_of_the_contract(target, data):
    x = data.draw(tensors(data.draw(shapes()), data.draw(dtypes), target.device))
    spec = data.draw(fp8_specs(target.device))
    check_fresh_and_on_junk(lambda **o: fusenorm.quantize(x, **o, backend=target.backend), x, spec)


@given(data=st.data())
def test_fusing_the_cast_changes_no_bit(target, data):
    calls = norm_calls(target.device, tuple(NORMS[:4])) | activation_calls(target.device)
    name, call = data.draw(calls)

    def run(**options):
        result = getattr(fusenorm, name)(**call, **options, backend=target.backend)
        return result[0] if isinstance(result, tuple) else result

    check_fresh_and_on_junk(run, run(), data.draw(fp8_specs(target.device)))


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(("rows", "width"), [(5, 600), (130, 160), (3, 70000)])
def test_padding_and_special_groups(target, spec, rows, width):
    if target.name == "cuda" and target.device == "cpu" and spec.layout == "mx":
        width = min(width, 9000)  # the emulator is slow over 128 padding rows
    x = torch.randn(rows, width, device=target.device)
    x[0], x[1, 40], x[2, 3], x[2, -1] = 0, torch.nan, -torch.inf, 3e38
    check_fresh_and_on_junk(lambda **o: fusenorm.quantize(x, **o, backend=target.backend), x, spec)


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value(target, format, dtype):
    x = torch.arange(2**16).to(torch.int16).view(dtype).view(64, -1).to(target.device)
    fixed = Fp8(format=format, scale=torch.ones((), device=target.device))
    for spec in (fixed, Fp8(32, format=format, min_amax=1e-30)):
        assert_quantized(fusenorm.quantize(x, spec, backend=target.backend), x, spec)


def test_a_scale_one_step_above_a_power_of_two(target):
    x = torch.tensor([[448.0], [448.00003]], device=target.device)
    quantized = fusenorm.quantize(x, Fp8(power_of_two=True), backend=target.backend)
    assert quantized.scale.tolist() == [[1], [2]]


def test_min_amax_decides_whether_tiny_gradients_survive(device):
    x = torch.full((1, 128), 1e-10, device=device)
    assert fusenorm.dequantize(fusenorm.quantize(x)).eq(0).all()
    kept = fusenorm.dequantize(fusenorm.quantize(x, Fp8(min_amax=1e-30)))
    torch.testing.assert_close(kept, x, atol=0, rtol=1e-6)


@given(data=st.data())
def test_dequantize_multiplies_and_rounds_once(target, data):
    x = data.draw(tensors(data.draw(shapes()), torch.float32, target.device))
    spec, dtype = data.draw(fp8_specs(target.device)), data.draw(dtypes)
    codes, scales = contract.quantize(x, spec)
    values = np.where(codes > 127, -1, 1) * contract.fp8_values(spec.format)[codes & 127]
    if scales is not None:
        scales = scales.repeat(spec.group or x.shape[-1], 1)[:, : x.shape[-1]].reshape(x.shape)
    product = values.astype(np.float32) * (contract.array(spec.scale) if scales is None else scales)
    quantized = fusenorm.quantize(x, spec)
    if data.draw(st.booleans()):
        quantized = pytree.tree_map(torch.Tensor.contiguous, quantized)
    got = fusenorm.ops.dequantize.backends[target.backend or target.device].run(quantized, dtype)
    assert_same_bits(got, contract.as_tensor(product, dtype))


def test_layouts_have_their_shapes_and_strides(target):
    x = torch.randn(2, 3, 640, device=target.device)
    scales = [fusenorm.quantize(x, spec, backend=target.backend).scale for spec in SPECS]
    assert [(s.dtype, s.shape, s.stride()) for s in scales] == [
        (torch.float32, (2, 3, 5), (15, 5, 1)),
        (torch.float32, (2, 3, 1), (3, 1, 1)),
        (torch.float32, (6, 10), (1, 6)),
        (torch.float32, (6, 5), (1, 8)),
        (torch.int32, (6, 5), (1, 8)),
        (torch.float8_e8m0fnu, (128 * 20,), (1,)),
    ]


@pytest.mark.parametrize("name", ["add_rms_norm", "layer_norm", "silu_and_mul", "bias_gelu"])
def test_gradients_flow_through_the_unquantized_result(target, name):
    call = sample_call(name, target.device, torch.bfloat16, gradients=True)
    call["backend"], function = target.backend, getattr(fusenorm, name)
    expected = outputs_and_gradients(function, call)
    data, scale, *got = outputs_and_gradients(function, {**call, "quant": SPECS[2]})
    assert not data.requires_grad
    assert not scale.requires_grad
    assert_same_bits(got, expected)


@pytest.mark.parametrize("spec", [*SPECS, Fp8(scale=torch.tensor([0.5]))])
def test_quantized_is_a_pytree_that_torch_load_reads(spec):
    x = torch.randn(5, 200)
    leaves, structure = pytree.tree_flatten(fusenorm.quantize(x, spec))
    structure = pytree.treespec_loads(pytree.treespec_dumps(structure))
    file = io.BytesIO()
    torch.save(pytree.tree_unflatten(leaves, structure), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded.spec == spec
    assert_quantized(loaded, x, loaded.spec)


def test_data_stored_in_format_1_still_opens():
    stored = torch.load(Path(__file__).parents[1] / "stored/fp8-format-1.pt", weights_only=True)
    assert len(stored["quantized"]) == 7
    for quantized, values in zip(stored["quantized"], stored["dequantized"], strict=True):
        assert_quantized(quantized, stored["x"], quantized.spec)
        assert torch.equal(bits(fusenorm.dequantize(quantized)), bits(values))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layout": "packed_ue8m0"}, ValueError, "power_of_two: .*stores only exponents"),
        ({"layout": "mx", "power_of_two": True}, ValueError, "group: expected 32.*got 128"),
        ({"layout": "diagonal"}, ValueError, "layout: expected one of .*'mx'.*got 'diagonal'"),
        ({"group": 48}, ValueError, "group: .*got 48"),
        ({"group": 128.0}, TypeError, "group: .*got float"),
        ({"format": "e3m4"}, ValueError, "format: .*got 'e3m4'"),
        ({"min_amax": 0.0}, ValueError, "min_amax: .*at least 1e-30"),
        ({"power_of_two": 1}, TypeError, "power_of_two: expected a bool"),
        ({"scale": 0.5}, TypeError, "scale: expected a tensor, got float"),
        ({"scale": torch.ones(2)}, ValueError, r"scale: expected shape \[1\], got \[2\]"),
        ({"scale": torch.ones(1).half()}, TypeError, "scale: expected dtype torch.float32"),
        ({"scale": torch.ones(1), "group": None}, ValueError, "group: .*fixed scale"),
    ],
)
def test_a_spec_that_makes_no_sense_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        Fp8(**options)
