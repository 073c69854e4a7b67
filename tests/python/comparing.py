"""Does the same thing to a stock model and to a patched one, and compares all that a user can see.

Each model is built afresh from one seed. A copy would share its closures with the original.
"""

import collections
import enum
import random
import types
import warnings

import numpy as np
import torch
from torch import nn

import fusenorm
from support import randomised, seeds_for

WIDTH = 16
# The error of a tensor as a share of its norm, by the narrowest dtype that is computed in.
ALLOWED = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
ABSENT = "nothing"
PLAIN = (bool, int, float, str, type(None), enum.Enum, torch.dtype, np.generic)


def flattened(value, path, above=()):
    """By path: copies of the tensors, the gradients and the plain values that a value holds."""
    if isinstance(value, torch.Tensor):
        found = {path: value.detach().cpu().clone(), f"{path}.requires_grad": value.requires_grad}
        if value.is_leaf or value.retains_grad:
            found |= flattened(value.grad, f"{path}.grad")
        return found
    if isinstance(value, PLAIN):
        return {path: value.name if isinstance(value, enum.Enum) else value}
    if id(value) in above or (callable(value) and not isinstance(value, nn.Module)):
        return {}
    if isinstance(value, np.ndarray):
        return {path: value.tolist()}
    if isinstance(value, dict):
        parts = value
    elif isinstance(value, (list, tuple, collections.deque)):
        parts = dict(enumerate(value))
    elif isinstance(value, nn.Module):
        parts = {name: part for name, part in vars(value).items() if not name.startswith("_")}
        parts |= value._parameters | value._buffers | value._modules
    elif isinstance(value, types.ModuleType) or not hasattr(value, "__dict__"):
        return {}
    else:
        parts = vars(value)
    found = {}
    for name, part in parts.items():
        found |= flattened(part, f"{path}.{name}", (*above, id(value)))
    return found


def sample(device, dtype=torch.float32, shape=(2, 5, WIDTH), scale=1.0):
    generator = torch.Generator().manual_seed(2)
    return (scale * torch.randn(shape, generator=generator)).to(device, dtype)


def loss_of(*outputs):
    live = [y for y in outputs if isinstance(y, torch.Tensor) and y.requires_grad]
    return sum((y.float() * seed).sum() for y, seed in zip(live, seeds_for(live), strict=True))


def step(model, x, *arguments, **keywords):
    """A forward and a backward pass. The model may change its input, so it gets a copy."""
    leaf = x.detach().requires_grad_()
    given = leaf.clone()
    y = model(given, *arguments, **keywords)
    loss = loss_of(*torch.utils._pytree.tree_leaves(y))
    if isinstance(loss, torch.Tensor):
        loss.backward()
    return {"x": leaf, "x afterwards": given, "y": y}


def built(build, device, dtype=torch.float32):
    torch.manual_seed(0)
    return randomised(build()).to(device, dtype)


@torch.no_grad()
def _nudge(model, rounding):
    generator = torch.Generator().manual_seed(3)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator).to(parameter.device)
        parameter.copy_(parameter * (1 + torch.finfo(rounding).eps * noise))


def _outcome(model, use):
    torch.manual_seed(1)
    random.seed(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = flattened(use(model), "result") | flattened(model, "model")
    return found | {"the next draws": (torch.rand(()).item(), random.random())}


def _distance(a, b):
    return (a.double() - b.double()).nan_to_num(0, 0, 0).norm().item()


def _difference(got, expected, nudged, allowed):
    if not (isinstance(expected, torch.Tensor) and isinstance(got, torch.Tensor)):
        same = type(got) is type(expected) and got == expected
        return None if same else f"{_brief(got)} in place of {_brief(expected)}"
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{_brief(got)} in place of {_brief(expected)}"
    if not expected.is_floating_point():
        return None if torch.equal(got, expected) else "other integers"
    if not torch.equal(got.isfinite(), expected.isfinite()):
        return "infinities or NaN in other places"
    error, size = _distance(got, expected), _distance(expected, 0 * expected)
    comparable = isinstance(nudged, torch.Tensor) and nudged.shape == expected.shape
    noise = _distance(nudged, expected) if comparable else 0
    return None if error <= allowed * size + 4 * noise else f"an error of {error:.3g} in {size:.3g}"


def _differences(got, expected, nudged, allowed):
    found = {
        path: _difference(
            got.get(path, ABSENT), expected.get(path, ABSENT), nudged.get(path), allowed
        )
        for path in expected | got
    }
    return [f"{path}: {text}" for path, text in found.items() if text]


def _brief(value):
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)


def assert_alike(build, use, device, dtype=torch.float32, rounding=None, patch=fusenorm.patch):
    """Compare what `use(model)` returns, and the model's state and gradients afterwards.

    `rounding` is autocast's dtype, if that is used. A sum that nearly cancels has a large relative
    error in any order, so a third model, whose weights are off by one rounding, shows how far
    rounding moves each tensor. Returns how often the patched model ran each operation.
    """
    rounding = rounding or dtype
    expected = _outcome(built(build, device, dtype), use)
    patch(model := built(build, device, dtype))
    with fusenorm.trace() as calls:
        got = _outcome(model, use)
    if differences := _differences(got, expected, {}, ALLOWED[rounding]):
        _nudge(model := built(build, device, dtype), rounding)
        differences = _differences(got, expected, _outcome(model, use), ALLOWED[rounding])
    assert not differences, "\n".join(["The patched model differs.", *differences[:8]])
    return collections.Counter(call.op for call in calls)


class Each(nn.ModuleList):
    """Gives the same input to each of its modules."""

    def __init__(self, *modules):
        super().__init__(modules)

    def forward(self, x):
        return [module(x.clone()) for module in self]
