"""The shortcut, the direct route and the operator agree, in results and in errors."""

import contextlib
import inspect

import pytest
import torch

import fusenorm
from fusenorm._kernels.kernel import Kernel
from support import DIFFERENTIABLE, Recorder, assert_same_bits, outputs_and_gradients, sample_call

CHANGES = {
    "none": lambda _: None,
    "list": lambda _: [1.0],
    "half": lambda t: t.half(),
    "double": lambda t: t.double(),
    "scalar": lambda t: t.sum(),
    "narrower": lambda t: t[..., :-2],
    "odd width": lambda t: t[..., :-1],
    "shorter": lambda t: t[:1],
    "one more dimension": lambda t: t[None],
    "nine dimensions": lambda t: t[(None,) * (9 - t.dim())],
    "leading dimensions swapped": lambda t: t.transpose(0, min(1, t.dim() - 1)),
    "strided columns": lambda t: torch.stack([t, t], -1)[..., 0],
}
SETTINGS = [True, 1, 2, 0.0, -1.0, 0.5, torch.nan, torch.inf, "1", None]


def variations(name, device, gradients):
    call = sample_call(name, device, rows=(2, 3), gradients=gradients)
    yield call
    for key, tensor in call.items():
        for change in CHANGES.values():
            changed = change(tensor.detach())
            if isinstance(changed, torch.Tensor):
                changed.requires_grad_(tensor.requires_grad)
            yield {**call, key: changed}
        if len(call) > 1:
            yield {**call, key: tensor.to("meta")}
    for key in set(inspect.signature(getattr(fusenorm, name)).parameters) - {*call, "backend"}:
        yield from ({**call, key: setting} for setting in SETTINGS)


def outcome(name, call, context=contextlib.nullcontext, **options):
    try:
        with context():
            return outputs_and_gradients(getattr(fusenorm, name), {**call, **options})
    except (TypeError, ValueError) as error:
        return repr(error)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("gradients", [False, True])
def test_routes_agree_on_sound_and_unsound_calls(device, name, gradients):
    for call in variations(name, device, gradients):
        expected = outcome(name, call, Recorder)
        with fusenorm.trace():  # this turns the shortcut off
            direct = outcome(name, call)
        for got in (outcome(name, call), direct):
            if isinstance(expected, str) or isinstance(got, str):
                assert got == expected
            else:
                assert_same_bits(got, expected)


@pytest.mark.parametrize("only", [False, True])
def test_rope_s_tables_get_no_gradient(device, only):
    call = sample_call("qk_norm_rope", device, gradients=not only)
    call["cos"].requires_grad_()
    q, _ = fusenorm.qk_norm_rope(**call)
    assert q.requires_grad != only
    assert only or torch.autograd.grad(q.sum(), call["cos"], allow_unused=True) == (None,)


@pytest.mark.parametrize("name", ["add_rms_norm", "silu_and_mul", "qk_norm_rope"])
def test_a_compiled_call_enters_python_once_and_takes_the_shortcut(device, name, monkeypatch):
    torch.compiler.reset()
    call = sample_call(name, device, gradients=True)
    compiled = torch.compile(getattr(fusenorm, name), fullgraph=True, backend="aot_eager")
    expected = compiled(**call)
    monkeypatch.delattr(torch._ops.OpOverload, "redispatch")
    monkeypatch.delattr(Kernel, "_run")
    assert_same_bits(compiled(**call), expected)
