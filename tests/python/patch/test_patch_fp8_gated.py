"""A gated activation's backward pass finds the FP8 scales of its two gradients."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

import fusenorm
from fusenorm._linear import narrow
from support import assert_same_bits


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(32, 48), nn.Linear(32, 48)
        self.down_proj = nn.Linear(48, 32)

    def forward(self, x):
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(nn.functional.silu(gate) * up), gate


def through_data(gradient):
    gradient.data.mul_(8)


# What a user does with the result and the gate, and how many layers then get their scales.
HABITS = {
    "nothing": (lambda y, gate: None, 2),
    "a second use": (lambda y, gate: y.add_(100 * gate.sum()), 1),
    "a tensor's hook": (lambda y, gate: gate.register_hook(through_data), 1),
    "a node's first hook": (
        lambda y, gate: gate.grad_fn.register_prehook(lambda dys: through_data(dys[0])),
        1,
    ),
    "a node's last hook": (
        lambda y, gate: y.grad_fn.register_hook(lambda dxs, _: through_data(dxs[0])),
        0,
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_the_scales_serve_only_a_gradient_that_nothing_has_changed(device, habit, monkeypatch):
    act, takers = HABITS[habit]
    fusenorm.patch(model := Mlp().to(device, torch.bfloat16), fp8=True)
    x, dy = torch.randn(2, 3, 7, 32, device=device, dtype=torch.bfloat16)
    monkeypatch.setattr(narrow, "by_both", spy := mock.Mock(wraps=narrow.by_both))

    def gradients(around):
        with around:
            y, gate = model(x.requires_grad_())
        act(y, gate)
        spy.reset_mock()
        found = torch.autograd.grad(y, [x, *model.parameters()], dy)
        return found, sum(call.args[1] is not None for call in spy.call_args_list)

    # With these hooks, the activation and each cast have their own kernels.
    expected, none = gradients(torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t))
    got, count = gradients(contextlib.nullcontext())
    assert (none, count) == (0, takers)
    assert_same_bits(got, expected)
