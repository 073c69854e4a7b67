"""What `patch` makes of single modules, whatever they are called."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import gelu, silu

import fusenorm
from support import assert_near, module_results, randomised


class Computes(nn.Module):
    def __init__(self, function, eps=1e-6):
        super().__init__()
        self.function, self.eps, self.weight = function, eps, nn.Parameter(torch.ones(64))

    def forward(self, x):
        return self.function(x, self.weight, self.eps)


class Gated(nn.Module):
    def __init__(self, function, packed=False):
        super().__init__()
        self.function, self.limit, self.dropout = function, 7.0, nn.Dropout(0.0)
        self.a, self.b, self.c = (
            nn.Linear(16, 48 if packed else 24),
            nn.Linear(24, 16),
            None if packed else nn.Linear(16, 24),
        )

    def forward(self, x):
        first, second = self.a(x).chunk(2, -1) if self.c is None else (self.a(x), self.c(x))
        return self.b(self.dropout(self.function(first, second)))


def unit(x, eps):
    return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)


def llama(x, w, eps):
    return w * unit(x, eps).to(x.dtype)


def fused_calls(module, *inputs):
    with fusenorm.trace() as calls:
        module(*inputs)
    return [call.op for call in calls]


@pytest.mark.parametrize(
    ("module", "shape", "text"),
    [
        (Computes(llama), [64], "rms_norm, eps=1e-06, round_before_weight"),
        (
            Computes(lambda x, w, eps: (w * unit(x, eps)).to(x.dtype), 1e-12),
            [64],
            "rms_norm, eps=1e-12",
        ),
        (
            Computes(lambda x, w, _: (unit(x, 1e-5) * (1 + w.float())).to(x.dtype)),
            [64],
            "rms_norm, eps=1e-05, weight_offset=1",
        ),
        (
            Computes(lambda x, w, eps: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * w),
            [64],
            "rms_norm, eps=1e-06, in float32 only",
        ),
        (nn.RMSNorm(64, 1e-3), [64], "rms_norm, eps=0.001"),
        (nn.RMSNorm(64), [64], "rms_norm, eps=1.19209e-07"),
        (nn.LayerNorm((4, 8)), [4, 8], "layer_norm, eps=1e-05"),
        (nn.LayerNorm(64, elementwise_affine=False), [64], "layer_norm, eps=1e-05"),
        (Gated(lambda a, b: silu(a) * b), [16], "silu_and_mul of a and c"),
        (Gated(lambda a, b: a * gelu(b)), [16], "gelu_and_mul of c and a"),
        (Gated(lambda a, b: a * gelu(b, approximate="tanh"), True), [16], "gelu_tanh_and_mul of a"),
        (
            Gated(lambda a, b: silu(a.clamp(max=7)) * b.clamp(-7, 7), True),
            [16],
            "silu_and_mul of a, limit=7",
        ),
    ],
)
def test_recognised(device, module, shape, text):
    stock = randomised(module).to(device)
    patched, x = copy.deepcopy(stock), 8 * torch.randn(3, 5, *shape, device=device)
    assert fusenorm.patch(patched).patched == {"": text}
    assert fused_calls(patched, x) == [text.split()[0].rstrip(",")]
    assert_near(module_results(patched, x), module_results(stock, x), 1e-5)


@pytest.mark.parametrize(
    "module",
    [
        Computes(lambda x, w, eps: w * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + eps)),
        Computes(
            lambda x, w, eps: w * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).clamp(min=eps))
        ),
        Computes(lambda x, w, eps: llama(x.clamp(-256, 256), w, eps)),
        Computes(lambda x, w, eps: llama(x, w, eps) + eps),
        Computes(lambda x, w, eps: llama(x, w.abs(), eps)),
        Computes(lambda x, w, eps: x.copy_(llama(x, w, eps))),
        Computes(lambda x, w, eps: 1 / 0),
        Gated(lambda a, b: a * torch.sigmoid(1.702 * a) * b),
        Gated(lambda a, b: silu(a.clamp(max=500)) * b),
        Gated(lambda a, b: silu(a) * (b + 1e-3)),
    ],
)
def test_near_misses_are_left(module):
    report = fusenorm.patch(module)
    assert (report.patched, list(report.skipped)) == ({}, [""])


def test_each_dtype_is_matched_by_itself(device):
    stock = randomised(Computes(llama)).to(device)
    patched, x = copy.deepcopy(stock), torch.randn(4, 64, device=device)
    fusenorm.patch(patched)
    assert fused_calls(patched, x.bfloat16()) == ["rms_norm"]
    assert patched(x.bfloat16()).dtype == torch.float32
    assert not fused_calls(patched, x.double())
    assert torch.equal(patched(x.double()), stock(x.double()))

    narrow = Computes(lambda x, w, eps: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * w)
    fusenorm.patch(narrow.to(device))
    assert not fused_calls(narrow.bfloat16(), x.bfloat16())


def test_what_the_probe_did_not_see_goes_to_the_original(device):
    norm, x = (
        Computes(lambda x, w, eps: llama(x, w, eps) * (2 if x.dim() == 4 else 1)).to(device),
        torch.ones(64, device=device),
    )
    fusenorm.patch(norm)
    assert fused_calls(norm, x)
    assert not fused_calls(norm, x.view(1, 1, 1, 64))
    norm.eps = 3.0
    with pytest.warns(RuntimeWarning, match="Computes runs unfused.*patch again"):
        torch.testing.assert_close(norm(x), x / 2)
    fusenorm.patch(norm)
    assert fused_calls(norm, x)
    torch.testing.assert_close(norm(x), x / 2)


def test_dropout_after_the_activation_runs_as_it_did(device):
    stock, x = Gated(lambda a, b: silu(a) * b).to(device), torch.randn(9, 16, device=device)
    stock.dropout.p = 0.5
    patched = copy.deepcopy(stock)
    fusenorm.patch(patched)
    assert fused_calls(patched, x) == ["silu_and_mul"]
    seeded = [torch.manual_seed(1) and module_results(module, x) for module in (patched, stock)]
    assert_near(*seeded, 1e-5)


class Spelt(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(16, 24), nn.Linear(24, 16), nn.Linear(16, 24)
        self.packed, self.size, self.limit = nn.Linear(16, 48), 24, 2.0


class Inline(Spelt):
    def forward(self, x):
        gate = self.a(x)
        return self.b(gate * torch.sigmoid(gate) * self.c(x))


class Sliced(Spelt):
    def forward(self, x):
        both = self.packed(x)
        return self.b(both[..., : self.size] * gelu(both[..., self.size :]))


class Clamped(Spelt):
    def forward(self, x):
        gate = self.a(x).clamp(max=self.limit)
        up = torch.clamp(self.c(x), -self.limit, self.limit)
        hidden = silu(gate)
        hidden = hidden * up
        return self.b(hidden)


class Widened(Spelt):
    def forward(self, x):
        gate, up = self.a(x), self.c(x)
        return self.b((silu(gate.float()) * up.float()).to(gate.dtype))


class Reused(Spelt):
    def forward(self, x):
        gate = self.a(x).clamp(max=self.limit)
        return self.b(silu(gate) * self.c(x) + gate)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (Inline, "silu_and_mul of a and c"),
        (Sliced, "gelu_and_mul of packed"),
        (Clamped, "silu_and_mul of a and c, limit=2"),
        (Widened, "silu_and_mul of a and c"),
        (Reused, "silu_and_mul of a and c"),
    ],
)
def test_an_activation_is_found_however_it_is_spelt(device, kind, text):
    stock, x = randomised(kind()).to(device), 4 * torch.randn(3, 5, 16, device=device)
    for name in ("a", "c") if kind is Sliced else ("packed",):
        delattr(stock, name)
    patched = copy.deepcopy(stock)
    assert fusenorm.patch(patched).patched == {"": text}
    assert_near(module_results(patched, x), module_results(stock, x), 1e-5)
    assert fused_calls(patched.bfloat16(), x.bfloat16()) == [text.split()[0]]


class ChangesThePart(Spelt):
    def forward(self, x):
        gate = self.a(x)
        hidden = silu(gate * 1)
        gate.mul_(3)
        return self.b(hidden * self.c(x))


class ActsInPlace(Spelt):
    def forward(self, x):
        gate = self.a(x)
        return self.b(self.act(gate) * self.c(x) + gate)


@pytest.mark.parametrize("kind", [ChangesThePart, ActsInPlace])
def test_what_happens_in_place_still_happens(device, kind):
    module, x = kind().to(device), torch.randn(5, 16, device=device)
    module.act = nn.SiLU(inplace=True)
    expected = module(x)
    assert "differs" not in str(fusenorm.patch(module))  # the rule itself must see it
    torch.testing.assert_close(module(x), expected)


def test_a_jagged_input_runs_as_written(device):
    stock = Widened().to(device)
    rows = [torch.randn(length, 16, device=device) for length in (2, 5)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged)
    expected = stock(x).values()
    fusenorm.patch(stock)
    assert torch.equal(stock(x).values(), expected)


class Overwrites(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        h = x * 1
        h += self.inner(h)
        return h


class Passes(Overwrites):
    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("depth", ["caller", "parent", "grandparent"])
def test_a_norm_s_input_may_be_overwritten_where_the_original_allows_it(device, depth):
    norm = Computes(llama)
    stock = randomised(Overwrites(Passes(norm) if depth == "grandparent" else norm))
    patched = copy.deepcopy(stock.to(device, torch.bfloat16))
    fusenorm.patch(patched.inner if depth == "caller" else patched)
    x = torch.randn(5, 64, device=device, dtype=torch.bfloat16)
    assert fused_calls(patched, x) == ["rms_norm"]
    assert_near(module_results(patched, x), module_results(stock, x), 2e-2)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
@pytest.mark.parametrize("build", [lambda: Computes(llama), lambda: nn.LayerNorm(64)])
def test_the_result_lies_in_memory_as_the_original_s(device, build, order):
    stock = randomised(build()).to(device)
    patched = copy.deepcopy(stock)
    fusenorm.patch(patched)
    x = torch.randn(2, 3, 64, 64, device=device).permute(order)
    assert fused_calls(patched, x)
    assert patched(x).stride() == stock(x).stride()
    assert_near(module_results(patched, x), module_results(stock, x), 1e-5)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_aten_s_norms_keep_their_autocast_dtype(device, kind):
    for weights, dtype in [
        (torch.float32, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16),
    ]:
        stock, x = (
            kind(64, device=device, dtype=weights),
            torch.randn(4, 64, device=device, dtype=dtype),
        )
        patched = copy.deepcopy(stock)
        fusenorm.patch(patched)
        with torch.autocast(device, torch.bfloat16):
            torch.testing.assert_close(patched(x), stock(x))
            assert fused_calls(patched, x)


def test_another_library_s_forward_is_respected():
    norm = nn.LayerNorm(8)
    norm.forward = torch.neg
    assert "other code has replaced its forward" in fusenorm.patch(norm).skipped[""]
    fusenorm.unpatch(norm)
    assert norm.forward is torch.neg
    with pytest.raises(TypeError, match=r"model: expected a torch\.nn\.Module, .* got str"):
        fusenorm.patch("Qwen/Qwen3-1.7B")
