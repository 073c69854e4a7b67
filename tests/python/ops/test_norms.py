import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import contract
import exact
import fusenorm
from support import (
    DTYPES,
    NORMS,
    assert_rounded,
    assert_same_bits,
    norm_calls,
    outputs_and_gradients,
    sample_call,
    seeds_for,
    tensors,
)


def by_the_contract(name, call):
    return [tensor for tensor in contract.norm(name, **call) if tensor is not None]


@given(data=st.data())
def test_forward_has_the_bits_of_the_contract(kernels, data):
    name, call = data.draw(norm_calls(kernels.device))
    function, expected = getattr(fusenorm, name), by_the_contract(name, call)
    assert_same_bits(function(**call), expected)
    assert_same_bits(function(**call, backend=kernels.device), expected)
    call["x"].requires_grad_()
    assert_same_bits(function(**call), expected)


@given(data=st.data())
def test_out_and_in_place_forms_give_the_same_bits(target, data):
    name, call = data.draw(norm_calls(target.device, writable=True))
    function = getattr(fusenorm, name)
    expected = function(**call, backend=target.backend)
    outs = {}
    for out, source in (("out", "x"), ("residual_out", "residual")):
        if source in call:
            like = call[source]
            dtype = call.get("out_dtype", like.dtype) if out == "out" else like.dtype
            fresh = tensors(like.shape, dtype, target.device, writable=True)
            outs[out] = data.draw(st.one_of(fresh, st.just(like)) if dtype == like.dtype else fresh)
    versions = [tensor._version for tensor in outs.values()]
    got = function(**call, **outs, backend=target.backend)
    assert_same_bits(got, expected)
    returned = got if isinstance(got, tuple) else [got]
    for result, out, version in zip(returned, outs.values(), versions, strict=True):
        assert result is out
        assert out._version > version


@given(data=st.data())
def test_results_and_gradients_match_float64(target, data):
    name, call = data.draw(norm_calls(target.device))
    call["eps"] = 0.1 if call["x"].shape[-1] < 8 else call["eps"]  # or r may be huge
    inputs = [key for key, value in call.items() if isinstance(value, torch.Tensor)]
    for key in data.draw(st.sets(st.sampled_from(inputs), min_size=1)):
        call[key].requires_grad_()
    got = outputs_and_gradients(getattr(fusenorm, name), {**call, "backend": target.backend})
    expected = outputs_and_gradients(
        lambda **wide: exact.norm(name, call, **wide), exact.widened(call)
    )

    leaves = [call[key] for key in inputs if call[key].requires_grad]
    assert [g.dtype for g in got[-len(leaves) :]] == [leaf.dtype for leaf in leaves]
    for index, (value, wanted) in enumerate(zip(got, expected, strict=True)):
        slack = 1e-5 * max(1, wanted.abs().max().item())
        if index == 0 and call.get("round_before_weight"):
            slack += torch.finfo(call["x"].dtype).eps * (wanted.abs().max().item() + 8)
        assert_rounded(value, wanted.detach(), slack)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("width", [128, 769, 4096])
def test_a_row_depends_on_nothing_but_itself(kernels, name, width):
    call = sample_call(name, kernels.device, torch.bfloat16, (37,), width)
    function = getattr(fusenorm, name)

    def run(rows):
        part = {key: t[rows].requires_grad_() if t.dim() == 2 else t for key, t in call.items()}
        outputs = function(**part)
        y = outputs[0] if isinstance(outputs, tuple) else outputs
        return y, torch.autograd.grad(y, part["x"], dy[rows])[0]

    dy = torch.randn_like(call["x"])
    call["x"][4] = torch.nan
    assert_same_bits(run(slice(5, 6)), [tensor[5:6] for tensor in run(slice(None))])


@pytest.mark.parametrize("width", [136, 4096, 16392])
def test_sums_over_rows_ignore_threads_and_alignment(kernels, width):
    rows = (2_400_000 // width if kernels.device == "cuda" else 40,)
    call = sample_call("layer_norm", kernels.device, rows=rows, width=width, gradients=True)
    expected = outputs_and_gradients(fusenorm.layer_norm, call)
    shifted = torch.empty(call["x"].numel() + 1, device=kernels.device)[1:].view_as(call["x"])
    call["x"] = shifted.copy_(call["x"].detach()).requires_grad_()
    before = torch.get_num_threads()
    torch.set_num_threads(before + 1 if before == 1 else 1)
    try:
        assert_same_bits(outputs_and_gradients(fusenorm.layer_norm, call), expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("rows", "width"), [(9000, 64), (600, 2056), (140, 8200)])
def test_teams_that_walk_several_rows(kernels, rows, width):
    call = sample_call("layer_norm", kernels.device, rows=(rows,), width=width, gradients=True)
    call["eps"] = 1e-5
    got = outputs_and_gradients(fusenorm.layer_norm, call)
    expected = outputs_and_gradients(
        lambda **c: exact.norm("layer", call, **c), exact.widened(call)
    )
    for value, wanted in zip(got, expected, strict=True):
        assert_rounded(value, wanted.detach(), 2e-6 * wanted.abs().max().item())


@pytest.mark.parametrize("dtype", DTYPES)
def test_fusing_the_add_changes_no_bit(kernels, dtype):
    x, residual, weight = sample_call("add_rms_norm", kernels.device, dtype, width=1000).values()
    total = x + residual
    assert_same_bits(
        fusenorm.add_rms_norm(x, residual, weight), (fusenorm.rms_norm(total, weight), total)
    )


@pytest.mark.parametrize(
    "values",
    [
        torch.tensor([[40000.0, 40001, 40002, 40003]]),
        1000 + torch.arange(769.0).sin()[None],
        torch.full((1, 520), 60000.0, dtype=torch.float16),
        torch.full((1, 24), -0.0),
        torch.tensor([[1e-40, -3e-42, 1e-45]]),
        torch.tensor([[1.0, torch.inf, 2], [torch.nan, 0, 0], [1, 2, 3]]),
        torch.arange(2.0**20).cos()[None].bfloat16(),
        torch.arange(2**16).to(torch.int16).view(torch.float16).view(-1, 8),
        torch.arange(2**16).to(torch.int16).view(torch.bfloat16).view(-1, 8),
    ],
)
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_hard_values(kernels, name, values):
    call = {"x": values.to(kernels.device), "eps": 1e-5}
    assert_same_bits(getattr(fusenorm, name)(**call), by_the_contract(name, call))


def test_layer_norm_centres_before_it_squares(target):
    x = torch.tensor([40000.0, 40001, 40002, 40003], device=target.device)
    y = fusenorm.layer_norm(x, eps=0.0, backend=target.backend)
    assert y.tolist() == pytest.approx([step / 1.25**0.5 for step in (-1.5, -0.5, 0.5, 1.5)])


def test_flush_to_zero_on_the_host_changes_nothing():
    call = {"x": torch.tensor([[1e-40, 1.0]]), "eps": 1e-6}
    expected = by_the_contract("rms_norm", call)
    torch.set_flush_denormal(True)
    try:
        got = fusenorm.rms_norm(**call)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(got, expected)


def test_variance_size_goes_to_native(device):
    x = torch.randn(3, 16, device=device)
    with fusenorm.trace() as calls:
        y = fusenorm.rms_norm(x, None, 1e-6, 4)
    torch.testing.assert_close(y, x / (x[:, :4].square().mean(-1, keepdim=True) + 1e-6).sqrt())
    assert calls[0].backend == "native"


def test_views_with_special_bits_and_ranks(kernels):
    x = torch.randn(4, 8, device=kernels.device)
    assert_same_bits(fusenorm.rms_norm(x._neg_view()), fusenorm.rms_norm(-x))
    deep = torch.randn((2,) * 9 + (8,), device=kernels.device).transpose(0, 4)
    assert_same_bits(
        fusenorm.rms_norm(deep), fusenorm.rms_norm(deep.reshape(-1, 8)).view(deep.shape)
    )
    lonely = x.as_strided((4, 1, 8), (8, 2**40, 1))
    assert_same_bits(fusenorm.rms_norm(lonely), fusenorm.rms_norm(x)[:, None])


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("x_scale", [None, 2.0])
def test_only_one_output_used(target, used, x_scale):
    call = sample_call("add_rms_norm", target.device, gradients=True)
    wide = exact.widened(call)
    options = {"eps": 1e-6, "x_scale": x_scale}
    fusenorm.add_rms_norm(**call, **options, backend=target.backend)[used].sum().backward()
    exact.norm("add_rms_norm", call, **wide, **options)[used].sum().backward()
    for name, tensor in call.items():
        if wide[name].grad is None:
            assert tensor.grad is None
        else:
            assert_rounded(tensor.grad, wide[name].grad, 1e-5)


def test_backward_writes_to_no_gradient_or_saved_tensor(kernels):
    call = sample_call("add_rms_norm", kernels.device, gradients=True)
    with torch.no_grad():
        call["weight"][3] = 0
    outputs = fusenorm.add_rms_norm(**call)
    shared = seeds_for(outputs)[0]
    watched = [shared, *outputs, *call.values()]
    copies = [tensor.detach().clone() for tensor in watched]
    first, second = (
        torch.autograd.grad(outputs, list(call.values()), [shared, shared], retain_graph=True)
        for _ in range(2)
    )
    assert_same_bits(first, second)
    assert_same_bits(watched, copies)
    assert first[2][3] != 0
    torch.autograd.backward(outputs, [shared, shared])
    assert call["x"].grad.data_ptr() != call["residual"].grad.data_ptr()


def test_overwriting_a_saved_tensor_is_noticed(kernels):
    x, weight = sample_call("rms_norm", kernels.device).values()
    y = fusenorm.rms_norm(x, weight.requires_grad_())
    fusenorm.rms_norm(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
