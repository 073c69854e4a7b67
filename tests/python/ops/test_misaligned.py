"""Tensors at an address that is no multiple of their element's size, as in a mapped file."""

import pytest
import torch
from torch.utils import _pytree as pytree

import fusenorm
from fusenorm import Fp8, NvFp4
from support import (
    OPS,
    Recorder,
    assert_as_repeatable,
    assert_same_bits,
    outputs_and_gradients,
    sample_call,
)


def misaligned(tensor):
    memory = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=torch.uint8, offset=1)
    moved = tensor.new_empty(0).set_(memory.untyped_storage(), 0, tensor.shape, tensor.stride())
    moved.copy_(tensor.detach())
    assert moved.data_ptr() % 2
    return moved.requires_grad_(tensor.requires_grad)


def moved(value):
    return pytree.tree_map_only(torch.Tensor, misaligned, value)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_argument_of_every_operation(name, dtype):
    function, call = getattr(fusenorm, name), sample_call(name, "cpu", dtype, gradients=True)
    expected = outputs_and_gradients(function, call)  # whose plan must not serve the others
    with fusenorm.trace() as calls:
        for key, value in call.items():
            got = outputs_and_gradients(function, call | {key: moved(value)})
            assert_as_repeatable(name, got, expected)
    assert {c.backend for c in calls} == {"cpu"}
    with Recorder():  # which makes the call go through its operator
        assert_as_repeatable(name, outputs_and_gradients(function, moved(call)), expected)


def test_a_misaligned_weight_keeps_the_fast_route():
    x, weight = torch.randn(3, 64), misaligned(torch.randn(64))
    with fusenorm.trace() as calls:
        fusenorm.rms_norm(x, weight)
    assert calls[0]._route == "plan"
    weight.mul_(2)  # no copy outlives its call
    assert_same_bits(fusenorm.rms_norm(x, weight), fusenorm.rms_norm(x, weight.clone()))


def test_modulation_and_an_incoming_gradient():
    x, scale, shift, dy = (torch.randn(n, 64, requires_grad=True) for n in (3, 1, 1, 3))
    results = []
    for place in (torch.clone, misaligned):
        y = fusenorm.layer_norm(x, scale=place(scale), shift=place(shift))
        results.append((y, *torch.autograd.grad(y, x, place(dy))))
    assert_same_bits(*results)


def test_outputs_and_calls_in_place():
    x, residual, weight = torch.randn(3, 64), torch.randn(3, 64), torch.randn(64)
    expected = fusenorm.add_rms_norm(x, residual, weight)
    x, residual, weight = moved((x, residual, weight))
    fusenorm.add_rms_norm(x, residual, weight, out=x, residual_out=residual)
    assert_same_bits((x, residual), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda place: Fp8(32, layout="column"),
        lambda place: Fp8(scale=place(torch.tensor([0.1]))),
        lambda place: NvFp4(place(torch.tensor([300.0]))),
    ],
)
def test_scales(make):
    x = torch.randn(4, 64)
    expected = fusenorm.quantize(x, make(torch.clone))
    got = fusenorm.quantize(x, make(misaligned))
    assert_same_bits(got, expected)
    out = fusenorm.Quantized(got.data, misaligned(got.scale), got.spec)
    assert_same_bits(fusenorm.dequantize(out), fusenorm.dequantize(expected))
    assert_same_bits(
        fusenorm.quantize(2 * x, got.spec, out=out), fusenorm.quantize(2 * x, expected.spec)
    )
