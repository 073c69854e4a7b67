"""`scale`, `shift` and `gate` on the norms, and `gated_add`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import contract
import exact
import fusenorm
from support import (
    NORMS,
    assert_near,
    assert_quantized,
    assert_rounded,
    assert_same_bits,
    copies,
    dtypes,
    fp8_specs,
    norm_calls,
    outputs_and_gradients,
    python_run,
    tensors,
)


@st.composite
def modulated_calls(draw, device):
    name, call = draw(norm_calls(device, NORMS[:4]))
    *leading, width = call["x"].shape
    own = st.tuples(*[st.sampled_from([1, size]) for size in leading], st.just(width))
    keys = ["scale", "shift", *["gate"] * ("residual" in call)]
    for key in sorted(draw(st.sets(st.sampled_from(keys), min_size=1))):
        shape = draw(st.one_of(own, own, own, st.just((width,))))
        call[key] = draw(tensors(shape, draw(st.just(call["x"].dtype) | dtypes), device))
    return name, call


def block(device, dtype=torch.bfloat16, tokens=70, width=64, modulation=None):
    """As a diffusion transformer calls it: the three are slices of one tensor."""
    x, residual = torch.randn(2, 3, tokens, width, device=device, dtype=dtype)
    packed = torch.randn(3, 6, width, device=device, dtype=modulation or dtype)
    named = zip(("shift", "scale", "gate"), packed.chunk(6, 1), strict=False)
    return {k: t.requires_grad_() for k, t in {"x": x, "residual": residual, **dict(named)}.items()}


def assert_matches_float64(name, call, **options):
    got = outputs_and_gradients(getattr(fusenorm, name), call | options)
    expected = outputs_and_gradients(lambda **c: exact.norm(name, call, **c), exact.widened(call))
    leaves = [t for t in call.values() if getattr(t, "requires_grad", False)]
    assert [g.dtype for g in got[-len(leaves) :]] == [leaf.dtype for leaf in leaves]
    for value, wanted in zip(got, expected, strict=True):
        assert_rounded(value, wanted.detach(), 2e-5 * max(1, wanted.abs().max().item()))


@given(data=st.data())
def test_forward_has_the_bits_of_the_contract(kernels, data):
    name, call = data.draw(modulated_calls(kernels.device))
    y, total = contract.norm(name, **call)
    assert_same_bits(getattr(fusenorm, name)(**call), y if total is None else (y, total))
    spec = data.draw(fp8_specs(kernels.device))
    quantized = getattr(fusenorm, name)(**call, quant=spec)
    assert_quantized(quantized if total is None else quantized[0], y, spec)
    if "gate" in call and not {"x2", "x_scale"} & call.keys():
        assert_same_bits(fusenorm.gated_add(call["x"], call["residual"], call["gate"]), total)


@given(data=st.data())
def test_results_and_gradients_match_float64(target, data):
    name, call = data.draw(modulated_calls(target.device))
    call |= {"eps": 0.1, "round_before_weight": False}
    inputs = [key for key, value in call.items() if isinstance(value, torch.Tensor)]
    for key in data.draw(st.just(inputs) | st.sets(st.sampled_from(inputs), min_size=1)):
        call[key].requires_grad_()
    assert_matches_float64(name, call, backend=target.backend)


@pytest.mark.parametrize("modulation", [None, torch.float32])
def test_slices_of_one_tensor_need_no_copy_and_replay_a_plan(kernels, modulation):
    first, call = (block(kernels.device, tokens=n, modulation=modulation) for n in (9, 70))
    outputs_and_gradients(fusenorm.add_layer_norm, first)
    for watching in (copies, python_run):  # apart, since a profiler adds its events' functions
        with watching() as seen:
            outputs = fusenorm.add_layer_norm(**call)
            gradients = torch.autograd.grad(outputs, list(call.values()), outputs)
        assert seen == ([] if watching is copies else ["add_layer_norm", "_forward", "_backward"])
    assert_same_bits(
        gradients,
        torch.autograd.grad(fusenorm.add_layer_norm(**call), list(call.values()), outputs),
    )
    assert_matches_float64("add_layer_norm", call | {"eps": 1e-5})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [64, 1152, 3072])
@pytest.mark.parametrize("absent", [(), ("gate",), ("shift",), ("gate", "residual")])
def test_the_usual_blocks_gradients(kernels, dtype, width, absent):
    call = {k: t for k, t in block(kernels.device, dtype, 21, width).items() if k not in absent}
    name = "add_layer_norm" if "residual" in call else "layer_norm"
    assert_matches_float64(name, call | {"eps": 0.1})


def test_a_scale_for_each_sample_with_a_shift_for_each_token(target):
    call = block(target.device, torch.float32) | {"eps": 1e-5}
    call["shift"] = torch.randn_like(call["x"], requires_grad=True)
    assert_matches_float64("add_rms_norm", call, backend=target.backend)


@pytest.mark.parametrize("key", ["scale", "shift", "gate"])
@pytest.mark.parametrize("shape", [(3, 64), (2, 1, 64), (3, 1, 1), (1, 3, 3, 64)])
def test_an_ambiguous_or_wrong_shape_is_refused(target, key, shape):
    call = block(target.device, tokens=3) | {key: torch.ones(shape, device=target.device)}
    with pytest.raises(ValueError, match=rf"{key}: expected shape \[64\], or \[3, 3, 64\] with"):
        fusenorm.add_rms_norm(**call, backend=target.backend)


def test_the_sums_do_not_depend_on_the_threads():
    call, threads = block("cpu", tokens=300, width=512), torch.get_num_threads()
    expected = outputs_and_gradients(fusenorm.add_layer_norm, call)
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        assert_same_bits(outputs_and_gradients(fusenorm.add_layer_norm, call), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_alone_has_gradients(target, used):
    call = block(target.device, torch.float32)

    def gradients(function, call):
        y = function(**call)[used]
        return torch.autograd.grad(y, list(call.values()), y.detach().sin(), materialize_grads=True)

    got = gradients(lambda **c: fusenorm.add_layer_norm(**c, backend=target.backend), call)
    expected = gradients(
        lambda **c: exact.norm("layer_norm", call, eps=1e-5, **c), exact.widened(call)
    )
    assert_near(dict(enumerate(got)), dict(enumerate(expected)), 1e-5)


def test_samples_without_tokens_get_zeros(target):
    call = block(target.device, tokens=0)
    gradients = outputs_and_gradients(fusenorm.add_rms_norm, call | {"backend": target.backend})[2:]
    assert_same_bits(gradients, [torch.zeros_like(tensor) for tensor in call.values()])


def test_in_place_but_not_over_the_modulation(target):
    call = {key: tensor.detach() for key, tensor in block(target.device).items()}
    call["backend"] = target.backend
    expected = fusenorm.add_layer_norm(**call)
    with pytest.raises(ValueError, match="out: expected memory apart from scale"):
        fusenorm.add_layer_norm(**call | {"scale": call["x"][:, :1]}, out=call["x"])
    got = fusenorm.add_layer_norm(**call, out=call["x"], residual_out=call["residual"])
    assert_same_bits(got, expected)


def test_compiled_once_with_eager_s_bits(device):
    torch.compiler.reset()
    compiled = torch.compile(fusenorm.add_layer_norm, fullgraph=True, dynamic=True)
    for stance, tokens in (("default", 5), ("fail_on_recompile", 70)):
        call = block(device, tokens=tokens)
        with torch.compiler.set_stance(stance):
            got = outputs_and_gradients(compiled, call)
        assert_same_bits(got, outputs_and_gradients(fusenorm.add_layer_norm, call))


def test_vmap_and_second_derivatives(device):
    call = block(device, torch.float32, tokens=4, width=16)
    xs = torch.randn(2, *call["x"].shape, device=device)

    def first(x):
        return fusenorm.add_layer_norm(**call | {"x": x})[0]

    assert_same_bits(torch.vmap(first)(xs), torch.stack([first(x) for x in xs]))

    def curvature(function, call):
        loss = sum(y.sin().sum() for y in function(**call))
        gradients = torch.autograd.grad(loss, list(call.values()), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), list(call.values()))

    got = curvature(fusenorm.add_layer_norm, call)
    expected = curvature(
        lambda **c: exact.norm("layer_norm", call, eps=1e-5, **c), exact.widened(call)
    )
    assert_near(dict(enumerate(got)), dict(enumerate(expected)), 1e-4)
