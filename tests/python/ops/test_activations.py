import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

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


@pytest.mark.parametrize("name", NAMES[:3])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_round_activation_rounds_as_two_calls_do(target, name, dtype):
    function = functools.partial(getattr(fusenorm, name), backend=target.backend)
    gate, up = torch.randn(2, 9, 200, device=target.device, dtype=dtype)
    expected = function(gate, torch.ones_like(up), round_activation=True) * up
    assert_same_bits(function(gate, up, round_activation=True), expected)
    assert not torch.equal(function(gate, up), expected)
    call = {"x": gate.requires_grad_(), "up": up.requires_grad_()}
    got, wanted = (
        outputs_and_gradients(function, call | {"round_activation": r}) for r in (True, False)
    )
    torch.testing.assert_close(got[1:], wanted[1:], rtol=2**-7, atol=1e-4)


def test_gpt_oss_s_form_is_finite_far_out(target):
    x = torch.tensor([-3e38, 2.0, 3e38, -3e38, 1.0, 0.5], device=target.device, requires_grad=True)
    options = {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0, "interleaved": True}
    y = fusenorm.silu_and_mul(x, **options, backend=target.backend)
    assert y.tolist() == pytest.approx([0, -41.99972, 1.268694], rel=1e-5)
    assert torch.autograd.grad(y.sum(), x)[0][:4].tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("layout", [None, "row", "column", "column_aligned", "packed_ue8m0"])
@pytest.mark.parametrize(("group", "width"), [(128, 384), (None, 200), (32, 70)])
def test_counts_leave_the_other_rows_alone(target, layout, group, width):
    quant = layout and fusenorm.Fp8(group, layout=layout, power_of_two=layout == "packed_ue8m0")
    function = functools.partial(fusenorm.silu_and_mul, quant=quant, backend=target.backend)
    x = torch.randn(5, 6, 2 * width, device=target.device, dtype=torch.bfloat16)
    counts = torch.tensor([2, 0, 6, 9, -1], device=target.device, dtype=torch.int32)
    out = function(torch.ones_like(x), counts=torch.full_like(counts, 6))
    before = pytree.tree_map(torch.clone, out)
    for expert, count in enumerate(counts.tolist()):
        x[expert, max(count, 0) :] = torch.nan
    assert function(x, counts=counts, out=out) is out

    for expert, count in enumerate(counts.clamp(0, 6).tolist()):
        expected = function(x[expert])
        for got, new, old in zip(*map(pytree.tree_leaves, (out, expected, before)), strict=True):
            assert_same_bits(got[expert, :count], new[:count])
            assert_same_bits(got[expert, count:], old[expert, count:])
    if layout == "column":
        assert out.scale.stride() == (6 * out.scale.shape[2], 1, 6)
    if layout:
        assert_same_bits(fusenorm.dequantize(out)[2], fusenorm.dequantize(function(x[2])))


@pytest.mark.parametrize("quant", [None, fusenorm.Fp8(), fusenorm.Fp8(None)])
@pytest.mark.parametrize("width", [128, 1536, 70_016])
def test_counts_of_very_uneven_experts(kernels, quant, width):
    rows = 3 if width > 10_000 else 70
    x = torch.randn(37, rows, 2 * width, device=kernels.device, dtype=torch.bfloat16)
    counts = torch.zeros(37, device=kernels.device, dtype=torch.int32)
    counts[[1, 2, 33, 36]] = counts.new_tensor([1, rows, 2, rows - 1])
    got = pytree.tree_leaves(fusenorm.silu_and_mul(x, counts=counts, quant=quant))
    for expert in counts.nonzero().flatten().tolist():
        count = counts[expert].item()
        expected = fusenorm.silu_and_mul(x[expert, :count], quant=quant)
        assert_same_bits([tensor[expert, :count] for tensor in got], expected)


def test_counts_compile(device):
    def function(x, counts):
        return fusenorm.silu_and_mul(x, counts=counts, quant=fusenorm.Fp8(32, layout="column"))

    x, counts = torch.randn(3, 5, 128, device=device), torch.full((3,), 5, device=device).int()
    assert_same_bits(torch.compile(function, fullgraph=True)(x, counts), function(x, counts))
