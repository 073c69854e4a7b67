"""`out=` writes the results and nothing else."""

import contextlib

import pytest
import torch

import fusenorm
from fusenorm import Fp8, Quantized
from support import Recorder, assert_same_bits

WAYS = ["plan", "operator", "native", "compiled"]


def calling(function, way):
    def call(*args, **kwargs):
        with Recorder() if way == "operator" else contextlib.nullcontext():
            return function(*args, **kwargs, backend="native" if way == "native" else None)

    if way != "compiled":
        return call
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["quantize", "rms_norm", "bias_gelu"])
def test_an_earlier_result_s_fixed_scale_is_not_overwritten(device, name, way):
    function, x = getattr(fusenorm, name), torch.randn(3, 64, device=device)
    scales = [torch.tensor([value], device=device) for value in (0.5, 0.25, 0.125)]
    out = function(x, quant=Fp8(scale=scales[0]))
    for scale in scales[1:]:
        assert calling(function, way)(x, quant=Fp8(scale=scale), out=out) is out
        assert out.scale is out.spec.scale is scale
        assert_same_bits(out, calling(function, way)(x, quant=Fp8(scale=scale)))
    assert [scale.item() for scale in scales] == [0.5, 0.25, 0.125]


@pytest.mark.parametrize("way", WAYS)
def test_a_buffer_made_for_the_fixed_scale_receives_it(device, way):
    x, spec = torch.randn(3, 64, device=device), Fp8(scale=torch.tensor([0.5], device=device))
    buffer = torch.zeros(1, device=device)
    out = Quantized(torch.empty_like(x, dtype=torch.float8_e4m3fn), buffer, spec)
    assert calling(fusenorm.quantize, way)(x, spec, out=out).scale is buffer
    assert buffer.item() == 0.5


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["quantize", "rms_norm", "bias_gelu"])
def test_the_input_that_an_earlier_result_holds_is_not_overwritten(device, name, way):
    function, spec = getattr(fusenorm, name), Fp8(32, keep_unquantized=True)
    inputs = torch.randn(3, 5, 64, device=device)
    before = inputs.clone()
    out = fusenorm.quantize(inputs[0], spec)
    for x in inputs[1:]:
        assert calling(function, way)(x, quant=spec, out=out) is out
        assert_same_bits(out, calling(function, way)(x, quant=spec))
    assert_same_bits(inputs, before)


@pytest.mark.parametrize("way", WAYS)
def test_a_buffer_made_for_the_unquantized_input_receives_it(device, way):
    x, spec = torch.randn(3, 64, device=device), Fp8(32, keep_unquantized=True)
    out = fusenorm.rms_norm(x, quant=spec)
    buffer = out.unquantized
    assert calling(fusenorm.quantize, way)(x, spec, out=out).unquantized is buffer
    assert_same_bits(out, fusenorm.quantize(x, spec))


@pytest.mark.parametrize("name", ["rms_norm", "bias_gelu"])
def test_a_negated_view_as_out_holds_the_result(device, name):
    function, x = getattr(fusenorm, name), torch.randn(3, 64, device=device)
    out = torch.zeros(3, 64, dtype=torch.complex64, device=device).conj().imag
    assert out.is_neg()
    assert function(x, out=out) is out
    assert_same_bits(out.resolve_neg(), function(x))
