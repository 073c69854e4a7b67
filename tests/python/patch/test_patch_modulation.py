"""The rule for modulation and gated adds, on the ways that model code spells them."""

import copy
import sys

import pytest
import torch
from torch import nn

import fusenorm
from small_models import counts, pair_of
from support import assert_near, module_results, randomised

WIDTH = 32


def modulate(x, shift, scale):
    return x * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.LayerNorm(WIDTH, elementwise_affine=False) for _ in range(2))
        self.table, self.mix = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def parts(self, x):
        return self.table(x.mean(1)).chunk(4, -1)


class ByHelper(Block):
    def forward(self, x):
        shift, scale, gate, other = self.parts(x)
        x = x + gate.unsqueeze(1) * self.mix(modulate(self.first(x), shift, scale))
        return modulate(self.second(x), other, scale)


class InStatements(Block):
    def forward(self, x):
        shift, scale, gate, other = (part[:, None] for part in self.parts(x))
        scale = scale + 1.0
        y = self.first(x)
        y = shift + scale * y
        y = self.mix(y) * gate
        x = y + x
        return self.second(x) * scale + other


class InFloat32(Block):
    def forward(self, x):
        shift, scale, gate, other = (part[:, None].float() for part in self.parts(x))
        y = (self.first(x.float()) * (1 + scale) + shift).type_as(x)
        x = (x.float() + self.mix(y).float() * gate).to(x.dtype)
        return (self.second(x.float()) * (1 + scale) + other).to(dtype=x.dtype)


class ReadsEverything(Block):
    def forward(self, x):
        shift, scale, gate, _ = (part[:, None] for part in self.parts(x))
        n, factor = self.first(x), 1 + scale
        scaled = n * factor
        branch = gate * self.mix(scaled + shift)
        total = x + branch
        y = self.second(total) * factor
        return y + torch.stack([n, scaled, branch, total]).sin().sum(0) + factor.cos()


class ChangesTheResidual(Block):
    def forward(self, x):
        shift, scale, gate, _ = (part[:, None] for part in self.parts(x))
        residual = 2 * x
        total = residual + gate * self.mix(x)
        self.wipe(residual)
        return self.second(total) * (1 + scale) + shift

    def wipe(self, tensor):
        tensor.zero_()


class ChangesTheSum(Block):
    def forward(self, x):
        shift, scale, gate, _ = (part[:, None] for part in self.parts(x))
        total = x + gate * self.mix(x)
        total += 1
        y = self.second(total) * (1 + scale)
        y += shift
        return y


class InAClosure(Block):
    def forward(self, x):
        shift, scale, gate, _ = (part[:, None] for part in self.parts(x))
        n = self.first(x)
        terms = [n * part for part in (gate, shift)]
        return n * (1 + scale) + sum(terms)


class OneScaleARow(Block):
    def forward(self, x):
        return self.first(x) * (1 + self.parts(x)[0][:, None, :1])


def pair(kind, device, dtype=torch.float32):
    return pair_of(randomised(kind()).to(device, dtype))


def sample(device, dtype=torch.float32):
    return torch.randn(3, 3, WIDTH, device=device, dtype=dtype)


@pytest.mark.parametrize("kind", [ByHelper, InStatements, InFloat32])
@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_two_kernels_do_it_all(device, kind, dtype, allowed):
    (stock, patched), x = pair(kind, device, dtype), sample(device, dtype)
    with fusenorm.trace() as calls:
        assert patched(x).dtype == dtype
    assert [(c.op, c.dtypes[0], len(c.shapes)) for c in calls] == [
        ("layer_norm", dtype, 3),
        ("add_layer_norm", dtype, 5),
    ]
    assert_near(module_results(patched, x), module_results(stock, x), allowed)


@pytest.mark.parametrize("kind", [ByHelper, InFloat32])
def test_autocast_keeps_the_dtypes(device, kind):
    (stock, patched), x = pair(kind, device), sample(device)
    with torch.autocast(device, torch.bfloat16):
        got, expected = module_results(patched, x), module_results(stock, x)
        assert counts(patched, x) == {"layer_norm": 1, "add_layer_norm": 1}
    assert got["y"].dtype == expected["y"].dtype
    assert_near(got, expected, 3e-2)


@pytest.mark.parametrize("kind", [ReadsEverything, ChangesTheResidual, ChangesTheSum, InAClosure])
def test_other_readers_and_writers_see_what_they_saw(device, kind):
    (stock, patched), x = pair(kind, device), sample(device)
    assert kind is ChangesTheSum or "modulation" in fusenorm.patch(patched).patched[""]
    with torch.no_grad():
        assert_near({"y": patched(x)}, {"y": stock(x)}, 1e-5)
    assert_near({"y": patched(x)}, {"y": stock(x)}, 1e-5)


def test_a_hooked_norm_is_called(device):
    (stock, patched), x = pair(InStatements, device), sample(device)
    for model in (stock, patched):
        model.second.register_forward_hook(lambda _, args, y: y + args[0])
    assert counts(patched, x) == {"layer_norm": 2, "gated_add": 1}
    assert_near(module_results(patched, x), module_results(stock, x), 1e-5)


def test_a_changed_helper_runs_as_written(device, monkeypatch):
    (stock, patched), x = pair(ByHelper, device), sample(device)
    monkeypatch.setattr(sys.modules[__name__], "modulate", lambda x, shift, scale: x.sin())
    with pytest.warns(RuntimeWarning, match="ByHelper runs unfused: its code or settings"):
        assert_near({"y": patched(x)}, {"y": stock(x)}, 1e-5)


def test_a_shape_that_the_kernel_lacks_is_told(device):
    (stock, patched), x = pair(OneScaleARow, device), sample(device)
    with pytest.warns(RuntimeWarning, match="its modulation has shapes"):
        assert_near({"y": patched(x)}, {"y": stock(x)}, 1e-5)


@pytest.mark.parametrize("kind", [ByHelper, InStatements, InFloat32])
def test_it_compiles_whole_and_can_be_copied(device, kind):
    torch.compiler.reset()
    (stock, patched), x = pair(kind, device), sample(device)
    patched = copy.deepcopy(patched)
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_near(module_results(patched, x), module_results(stock, x), 1e-5)
