"""What users' models do, as small records that `generated_models.py` mixes.

A part is a class that `patch` would fuse. In its source, a line `@h` is a place for a habit that
acts on the variable h, and `@init` takes what the habits need in `__init__`. Every class is given
the `index` of its layer, so that two modules of one class can differ.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

PREAMBLE = """
import enum, functools, random, types
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

W, HEAD = 16, 8
LOG, SETTINGS, SCALE = [], {"scale": 1.0}, 1.0

class Kind(enum.Enum):
    PLAIN = 0
    DOUBLED = 1

class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient

class Cache:
    def __init__(self):
        self.items = []

def counter():
    count = 0
    def tick():
        nonlocal count
        count += 1
        return count
    return tick

def halve_first(x):
    x[..., 0].mul_(0.5)

def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)
"""


@dataclass(frozen=True)
class Habit:
    """Lines that act on the tensor `{h}`.

    Attributes:
        shown_by: The settings of a `Run` in which it makes a difference.
        after: An expression over `self` that shows state which no attribute shows.
    """

    name: str
    lines: str
    init: str = ""
    shown_by: dict = field(default_factory=dict)
    after: str = ""


LARGE, BFLOAT16 = {"scale": 1e6}, {"dtype": torch.bfloat16}


def _doubled_if(name, condition, init="", **shown_by):
    return Habit(name, f"{{h}} = {{h}} * 2 + 1 if {condition} else {{h}}", init, shown_by)


# Settings by which two modules of one class differ, or which change later.
SETTINGS = [
    _doubled_if("dict", 'self.cfg["doubles"]', 'self.cfg = {"doubles": index == 1}'),
    _doubled_if("list", "self.flags[0]", "self.flags = [index == 1]"),
    _doubled_if("set", '"double" in self.tags', 'self.tags = {"double"} if index == 1 else set()'),
    _doubled_if("enum", "self.kind is Kind.DOUBLED", "self.kind = Kind(index % 2)"),
    _doubled_if(
        "nested settings",
        "self.options.inner.doubles",
        "self.options = types.SimpleNamespace(inner=types.SimpleNamespace(doubles=index == 1))",
    ),
    Habit("NumPy number", "{h} = {h} + float(self.shift)", "self.shift = np.float32(index)"),
    Habit("NumPy array", "{h} = {h} + float(self.table[0])", "self.table = np.full(2, index)"),
    Habit("tensor attribute", "{h} = {h} + self.offset", "self.offset = torch.tensor(1.0 * index)"),
    Habit("closure", "{h} = self.moved({h})", "self.moved = lambda x: x + index"),
    Habit("default argument", "{h} = self.bound({h})", "self.bound = lambda x, n=index: x + n"),
    Habit(
        "child in a container",
        "{h} = self.steps({h})",
        "self.steps = nn.Sequential(nn.Tanh() if index == 1 else nn.Identity())",
    ),
    _doubled_if("global", "SCALE != 1.0", change="a global is assigned"),
    _doubled_if("global dict", 'SETTINGS["scale"] != 1.0', change="a global dict is written"),
    _doubled_if(
        "setting", 'self.knobs["on"]', 'self.knobs = {"on": False}', change="a dict is set"
    ),
]
# The same values, with another gradient.
GRADIENTS = [
    Habit("reversed gradient", "{h} = Reverse.apply({h})"),
    Habit("detach", "{h} = {h}.detach()"),
    Habit("half the gradient", "{h} = 0.5 * {h} + 0.5 * {h}.detach()"),
    Habit("data", "{h} = {h}.data"),
    Habit("no_grad", "with torch.no_grad():\n    {h} = {h} * 1"),
    Habit("gradient hook", "if {h}.requires_grad:\n    {h}.register_hook(torch.neg)"),
    Habit("retain_grad", "if {h}.requires_grad:\n    {h}.retain_grad()\nself.kept = {h}"),
]
# Code that acts only on some inputs, or in some modes.
CONDITIONS = [
    Habit("clamp", "{h} = {h}.clamp(-65504, 65504)", shown_by=LARGE),
    Habit("hardtanh", "{h} = F.hardtanh({h}, -6e4, 6e4)", shown_by=LARGE),
    Habit("where", "{h} = torch.where({h}.abs() > 1e5, 0, {h})", shown_by=LARGE),
    Habit("nan_to_num", "{h} = torch.nan_to_num({h})", shown_by={"nan": True}),
    Habit("branch on values", "if {h}.abs().max() > 2e5:\n    {h} = {h} / 1e5 + 1", shown_by=LARGE),
    Habit("raises", "if {h}.isnan().any():\n    raise FloatingPointError", shown_by={"nan": True}),
    Habit("assert", "assert {h}.shape[0] < 7", shown_by={"batch": 7}),
    _doubled_if("branch on the dtype", "{h}.dtype == torch.bfloat16", **BFLOAT16),
    _doubled_if("branch on the size", "{h}.numel() > 3000", batch=7, tokens=37),
    _doubled_if("branch on one sequence", "len({h}) == 7", batch=7),
    _doubled_if("branch on the device", '{h}.device.type != "cpu"'),
    _doubled_if("branch on the grad mode", "torch.is_grad_enabled()"),
    _doubled_if("branch on no_grad", "not torch.is_grad_enabled()", mode="no_grad"),
    _doubled_if("branch on requires_grad", "{h}.requires_grad"),
    _doubled_if("branch on inference", "torch.is_inference_mode_enabled()", mode="inference_mode"),
    _doubled_if("branch on autocast", "torch.is_autocast_enabled({h}.device.type)", autocast=True),
    _doubled_if("branch on training", "self.training"),
    _doubled_if("branch on eval", "not self.training", mode="eval"),
    Habit("constant slice", "{h} = torch.cat([{h}[:6], 2 * {h}[6:] + 1])", shown_by={"batch": 7}),
    Habit(
        "clamp in one dtype",
        "if {h}.dtype == torch.bfloat16:\n    {h} = {h}.clamp(-1e3, 1e3)",
        shown_by=LARGE | BFLOAT16,
    ),
]
SIDE_EFFECTS = [
    Habit("penalty", "self.penalty = {h}.float().abs().mean()"),
    Habit("call counter", "self.calls += 1", "self.calls = 0"),
    _doubled_if("later calls", "self.tick() > 1", "self.tick = counter()"),
    Habit("closure counter", "self.count()", "self.count = counter()", after="self.count()"),
    Habit("own list", "self.seen.append({h}.shape[0])", "self.seen = []"),
    Habit("nested list", 'self.notes["n"].append({h}.dim())', 'self.notes = {"n": []}'),
    Habit("cache object", "self.cache.items.append({h}.detach().clone())", "self.cache = Cache()"),
    Habit("global list", "LOG.append({h}.shape[0])"),
    Habit("class attribute", "type(self).last = {h}.shape[0]", after='getattr(self, "last", 0)'),
    Habit(
        "running statistic",
        "self.peak.copy_(torch.maximum(self.peak, {h}.detach().abs().max()))",
        'self.register_buffer("peak", torch.zeros(()))',
    ),
    Habit("random draw", "torch.rand(())"),
    Habit("Python's random", "{h} = {h} if random.random() < 2 else -{h}"),
    Habit("dropout", "{h} = self.drop({h})", "self.drop = nn.Dropout(0.0)", {"change": "dropout"}),
]
WRITES = [
    Habit("row write", "{h}[1] += torch.arange({h}.shape[-1], device={h}.device)"),
    Habit("index write", "{h}[1, ..., :3] += 1"),
    Habit("write through a view", "{h}.narrow(-1, 0, 2).mul_(3)"),
    Habit("write by a helper", "halve_first({h})", shown_by={"mode": "inference_mode"}),
    Habit("write through data", "{h}.data[..., 0] = 1", shown_by={"mode": "no_grad"}),
]
HABITS = SETTINGS + GRADIENTS + CONDITIONS + SIDE_EFFECTS + WRITES


@dataclass(frozen=True)
class Part:
    """`fused` is an operation that it runs once patched, if it has no habit."""

    name: str
    role: str
    fused: str | None
    source: str


def _part(name, role, fused, init, forward, before="", arguments="x"):
    def indented(text):
        return "".join(f"        {line}\n" for line in text.strip().splitlines())

    source = f"""{before}
class {role}(nn.Module):
    def __init__(self, index):
        super().__init__()
{indented(init)}        @init

    def forward(self, {arguments}):
{indented(forward)}"""
    return Part(name, role, fused, source)


_WEIGHT = "self.weight, self.eps = nn.Parameter(torch.ones(W)), 1e-6"
_LINEARS = "self.a, self.b, self.out = (nn.Linear(W, W) for _ in range(3))"
_ACTIVATION = _part("", "Activation", None, "", "@x\nreturn F.silu(x)").source
_STEP = _part("", "Step", None, "", "@x\nreturn x").source
_GATED_NORM = _part(
    "",
    "GatedNorm",
    None,
    _WEIGHT,
    """
@gate
h = x.float() * F.silu(gate.float())
h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps)
return self.weight * h.to(x.dtype)
""",
    arguments="x, gate",
).source
_ROPE = """
def apply_rope(q, k, cos, sin):
    @q
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin
"""
_MODULATE = """
def modulate(x, shift, scale):
    @x
    return x * (1 + scale) + shift
"""
_CHILDREN = """
self.first, self.mixer = Norm(index), Mixer(index)
self.second, self.mlp = Norm(1 - index), Mlp(index)
"""
_LAYERS = (
    "self.layers = nn.ModuleList([Block(index), Block(1 - index)])\nself.norm = nn.LayerNorm(W)"
)

# A fusion takes the place of the code in which these have their habits.
FORMULAS = [
    _part(
        "RMSNorm",
        "Norm",
        "rms_norm",
        _WEIGHT,
        """
h = x.to(torch.float32)
@h
h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps)
return self.weight * h.to(x.dtype)
""",
    ),
    _part(
        "LayerNorm",
        "Norm",
        "layer_norm",
        _WEIGHT + "\nself.bias = nn.Parameter(torch.zeros(W))",
        """
h = F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
@h
return h
""",
    ),
    _part(
        "activation module",
        "Mlp",
        "silu_and_mul",
        _LINEARS + "\nself.act = Activation(index)",
        "return self.out(self.act(self.a(x)) * self.b(x))",
        _ACTIVATION,
    ),
    _part(
        "module after the activation",
        "Mlp",
        None,
        "self.a, self.out, self.step = nn.Linear(W, W), nn.Linear(W, W), Step(index)",
        "return self.out(self.step(F.gelu(self.a(x))))",
        _STEP,
    ),
    _part(
        "inline activation",
        "Mlp",
        "gelu_and_mul",
        _LINEARS,
        "gate = self.a(x)\n@gate\nreturn self.out(F.gelu(gate) * self.b(x))",
    ),
    _part(
        "gated norm",
        "Mixer",
        "gated_rms_norm",
        _LINEARS + "\nself.norm = GatedNorm(index)",
        "return self.out(self.norm(self.a(x), self.b(x)))",
        _GATED_NORM,
    ),
    _part(
        "attention",
        "Mixer",
        "rope",
        _LINEARS,
        """
shape = (*x.shape[:-1], -1, HEAD)
q = self.a(x).view(shape).transpose(1, 2)
k = self.b(x).view(shape).transpose(1, 2)
angles = torch.arange(x.shape[1], device=x.device)[None, :, None].expand(len(x), -1, HEAD) * 0.3
q, k = apply_rope(q, k, angles.cos().to(q.dtype), angles.sin().to(q.dtype))
return self.out((q + k.cumsum(2) / x.shape[1]).transpose(1, 2).flatten(2))
""",
        _ROPE,
    ),
    _part(
        "modulation",
        "Mixer",
        "layer_norm",
        _LINEARS + "\nself.norm = nn.LayerNorm(W, elementwise_affine=False)",
        """
shift, scale = self.a(x[:, :1]), self.b(x[:, :1])
return self.out(modulate(self.norm(x), shift, scale))
""",
        _MODULATE,
    ),
]
# In these a fusion moves work past the habit.
FLOWS = [
    _part(
        "shared input",
        "Mixer",
        None,
        _LINEARS,
        "h = x * 1\nfirst = self.a(h)\n@h\nreturn self.out(first + self.b(h))",
    ),
    _part(
        "recurrence",
        "Mixer",
        None,
        _LINEARS,
        """
h, total = x, 0
for turn in range(3):
    new = self.a(h)
    if turn != 1:
        h = new
    total = total + self.b(h)
    @total
return self.out(total)
""",
    ),
    _part(
        "early return",
        "Mixer",
        None,
        "self.a, self.b, self.out = nn.Linear(W, W), nn.Linear(W + 1, W), nn.Linear(W, W)",
        """
q = self.a(x)
if x.shape[-1] != self.b.in_features:
    @q
    return self.out(q)
k = self.b(x)
return self.out(q + k)
""",
    ),
    _part(
        "float32 router",
        "Mixer",
        "layer_norm",
        _LINEARS + "\nself.norm = nn.LayerNorm(W)",
        """
h = self.norm(x)
value = self.a(h)
with torch.autocast(x.device.type, enabled=False):
    scores = self.b(h.to(self.b.weight.dtype))
@scores
return self.out(value * scores.softmax(-1).to(value.dtype))
""",
    ),
    _part(
        "norms before",
        "Block",
        "add_rms_norm",
        _CHILDREN,
        """
total = x + self.mixer(self.first(x))
@total
return total + self.mlp(self.second(total))
""",
    ),
    _part(
        "sum used after its norm",
        "Block",
        "add_rms_norm",
        _CHILDREN,
        """
total = x + self.mixer(self.first(x))
h = self.second(total)
@total
return total + self.mlp(h)
""",
    ),
    _part(
        "norms after",
        "Block",
        "add_rms_norm",
        _CHILDREN,
        """
h = self.first(x + self.mixer(x))
@h
return self.second(h + self.mlp(h))
""",
    ),
    _part(
        "loop over layers",
        "Model",
        "add_layer_norm",
        _LAYERS,
        "for layer in self.layers:\n    x = layer(x)\n    @x\nreturn self.norm(x)",
    ),
    _part(
        "loop that steers one layer",
        "Model",
        "add_rms_norm",
        _LAYERS,
        """
for index, layer in enumerate(self.layers):
    x = layer(x)
    if index == 0:
        @x
        pass
return self.norm(x)
""",
    ),
]
PARTS = FORMULAS + FLOWS


@dataclass(frozen=True)
class Change:
    """What a user does between two steps. `apply` gets the model and its Python module."""

    name: str
    apply: Callable


def _on_each(name, kind, action):
    def apply(model, _):
        for module in [module for module in model.modules() if isinstance(module, kind)]:
            action(module)

    return Change(name, apply)


def _set_knobs(module):
    getattr(module, "knobs", {})["on"] = True


def _set_eps(module):
    if hasattr(module, "eps"):
        module.eps = 0.5


def _replace_weight(module):
    module.weight = nn.Parameter(module.weight.detach().flip(0))


def _roll_the_input(module):
    module.register_forward_pre_hook(lambda _, args: args[0].roll(1, -1))


def _borrow(model, _):
    lender, borrower = model.layers
    for name, child in borrower.named_children():
        child.forward = getattr(lender, name).forward


CHANGES = [
    Change("nothing", lambda *_: None),
    Change("a global is assigned", lambda _, module: setattr(module, "SCALE", 2.0)),
    Change("a global dict is written", lambda _, module: module.SETTINGS.update(scale=2.0)),
    Change("forwards are borrowed", _borrow),
    _on_each("a dict is set", nn.Module, _set_knobs),
    _on_each("eps", nn.Module, _set_eps),
    _on_each("dropout", nn.Dropout, lambda module: setattr(module, "p", 0.5)),
    _on_each("weights are replaced", nn.Linear, _replace_weight),
    _on_each("weights are written", nn.Linear, lambda module: module.weight.data.mul_(0.5)),
    _on_each("weights are frozen", nn.Linear, lambda module: module.requires_grad_(False)),
    _on_each("hooks", nn.Linear, lambda m: m.register_forward_hook(lambda _, args, y: 0.5 * y)),
    _on_each("pre-hooks", nn.LayerNorm, _roll_the_input),
]
