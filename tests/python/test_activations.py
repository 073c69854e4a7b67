import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import exact
import fusenorm
from support import activation_calls, assert_rounded, assert_same_bits, outputs_and_gradients

NAMES = list(exact.FUNCTIONS)


def both(target, name, call):
    got = outputs_and_gradients(getattr(fusenorm, name), {**call, "backend": target.backend})
    expected = outputs_and_gradients(lambda **c: exact.activation(name, **c), exact.widened(call))
    return list(zip(got, (tensor.detach() for tensor in expected), strict=True))


@given(data=st.data())
def test_results_and_gradients_match_float64(target, data):
    name, call = data.draw(activation_calls(target.device))
    inputs = [key for key, value in call.items() if isinstance(value, torch.Tensor)]
    for key in data.draw(st.sets(st.sampled_from(inputs))):
        call[key].requires_grad_()
    for got, expected in both(target, name, call):
        assert_rounded(got, expected, 2e-6 * max(4, expected.abs().max().item()))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("computed_in", [None, torch.float32])
def test_every_16_bit_value(target, name, dtype, computed_in):
    x = torch.arange(2**16).to(torch.int16).view(dtype).view(64, -1).to(target.device, computed_in)
    call = {"x": x.requires_grad_()}
    if name != "bias_gelu":
        call["up"] = torch.full_like(x, -0.25, requires_grad=True)
    finite, size = x.isfinite().cpu(), x.detach().cpu().double().abs().clamp(min=1)
    (y, exact_y), (dx, exact_dx), *rest = both(target, name, call)
    assert y[x.isnan()].isnan().all()
    # The bound of docs/numerics.md, with |up| = 0.25. A slope is of order 1 at any x.
    assert_rounded(y.cpu()[finite], exact_y[finite], 2e-6 * size[finite] * 0.25)
    assert_rounded(dx.cpu()[finite], exact_dx[finite], 4e-6)
    for dup, exact_dup in rest:
        fits = finite & (exact_dup.abs() < torch.finfo(dup.dtype).max)
        assert_rounded(dup.cpu()[fits], exact_dup[fits], 4e-6 * size[fits])
        assert not dup.cpu()[finite].isnan().any()


def test_the_two_gelus_differ(target):
    x = torch.tensor([-2.7, 1.0], device=target.device)
    erf = fusenorm.gelu_and_mul(x, backend=target.backend).item()
    tanh = fusenorm.gelu_tanh_and_mul(x, backend=target.backend).item()
    biased = fusenorm.bias_gelu(x, backend=target.backend)[0].item()
    assert erf == pytest.approx(-0.00936083, rel=1e-5)
    assert [tanh, biased] == pytest.approx([-0.00888760] * 2, rel=1e-5)


def test_a_clamp_passes_the_gradient_at_its_boundary(target):
    gate = torch.tensor([2.0, 2.5, -9.0, 1.0], device=target.device, requires_grad=True)
    up = torch.tensor([-2.0, 2.0, 1.0, -2.5], device=target.device, requires_grad=True)
    fusenorm.silu_and_mul(gate, up, limit=2.0, backend=target.backend).sum().backward()
    assert (gate.grad != 0).tolist() == [True, False, True, True]
    assert (up.grad != 0).tolist() == [True, True, True, False]


def test_a_sum_that_overflows_gives_no_nan(target):
    x = torch.tensor([-3e38, 3e38], device=target.device, requires_grad=True)
    y = fusenorm.bias_gelu(x, x.detach(), backend=target.backend)
    assert y.tolist() == [0, torch.inf]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0, 1]


@pytest.mark.parametrize("half", [0, 1])
def test_in_place_over_either_half(target, half):
    x = torch.randn(5, 2 * 3420, device=target.device, dtype=torch.bfloat16)
    expected = fusenorm.silu_and_mul(x, backend=target.backend)
    out = x.chunk(2, -1)[half]
    assert fusenorm.silu_and_mul(x, out=out, backend=target.backend) is out
    assert_same_bits(out, expected)
