"""Tensors that are usually constant get their gradient, or are refused if they need one."""

import pytest
import torch

import exact
import fusenorm
from support import assert_near, outputs_and_gradients, sample_call

NAMES = ["rope", "qk_norm_rope"]


def learned(name, device, table=(3, 64), dtype=torch.float32, others=True):
    call = sample_call(name, device, dtype, rows=(2, 3), gradients=others)
    tables = {key: torch.randn(table, device=device, requires_grad=True) for key in ("cos", "sin")}
    return call | tables


def assert_like_float64(name, function, call, allowed=1e-5):
    expected = outputs_and_gradients(getattr(exact, name), exact.widened(call))
    for _ in range(2):  # the second call replays what the first recorded
        got = outputs_and_gradients(function, call)
        assert_near(dict(enumerate(got)), dict(enumerate(expected)), allowed)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("table", [(2, 3, 64), (1, 3, 16), (64,)])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("others", [False, True])
def test_learned_tables_get_their_gradients(target, name, table, interleaved, others):
    def function(**call):
        return getattr(fusenorm, name)(**call, backend=target.backend)

    call = learned(name, target.device, table, others=others) | {"interleaved": interleaved}
    with fusenorm.trace() as calls:
        assert_like_float64(name, function, call)
    assert {c.backend for c in calls} == {target.backend or target.device}


@pytest.mark.parametrize("name", NAMES)
def test_float32_tables_of_bfloat16_heads(device, name):
    call = learned(name, device, dtype=torch.bfloat16)
    assert_like_float64(name, getattr(fusenorm, name), call, 1e-2)


@pytest.mark.parametrize("name", NAMES)
def test_learned_tables_when_compiled(device, name):
    torch.compiler.reset()
    compiled = torch.compile(getattr(fusenorm, name), fullgraph=True, backend="aot_eager")
    assert_like_float64(name, compiled, learned(name, device))


@pytest.mark.parametrize("name", NAMES)
def test_the_derivatives_of_learned_angles_through_one_side(device, name):
    def derivatives(function, call):
        angles = call.pop("angles")

        def loss(angles):
            return function(**call | {"cos": angles.cos(), "sin": angles.sin()})[1].pow(3).sum()

        first = torch.autograd.grad(loss(angles), [angles, call["k"]], create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), [angles, call["k"]])
        tangent = torch.func.jvp(loss, (angles.detach(),), (angles.detach(),))[1]
        return dict(enumerate([*first, *second, tangent, torch.func.grad(loss)(angles)]))

    call = learned(name, device) | {"angles": torch.randn(3, 64, device=device, requires_grad=True)}
    expected = derivatives(getattr(exact, name), exact.widened(call))
    assert_near(derivatives(getattr(fusenorm, name), call), expected, 1e-4)


def test_a_learned_scale_is_refused(target):
    x, scale = torch.randn(4, 32, device=target.device), torch.ones(1, device=target.device)
    specs = fusenorm.NvFp4(scale), fusenorm.Fp8(scale=scale, keep_unquantized=True)
    results = [fusenorm.quantize(x, spec) for spec in specs]
    scale.requires_grad_()
    for spec, result in zip(specs, results, strict=True):
        with pytest.raises(ValueError, match="scale requires one"):
            fusenorm.quantize(x, spec, backend=target.backend)
        with pytest.raises(ValueError, match="scale requires one"):
            fusenorm.dequantize(result)
