"""Code that a fusion takes the place of does nothing else, in any module and for any input.

`test_patch_generated.py` tries each such habit in each kind of code. These are the plainest cases.
"""

import enum
import functools
import types

import numpy as np
import peft
import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn import functional

import fusenorm
from comparing import WIDTH, Each, assert_alike, built, sample, step
from own_models import RMSNorm
from small_models import build, counts, tokens


class Mlp(nn.Module):
    def __init__(self, act=functional.gelu, **settings):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.act = act
        vars(self).update(settings)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Norm(RMSNorm):
    """An RMSNorm that gives its input, and the mean of its squares, to two functions."""

    def __init__(self, first=None, second=None):
        super().__init__(WIDTH)
        self.first, self.second = first or unchanged, second or unchanged

    def forward(self, x):
        wide = self.first(x).float()
        wide = wide * torch.rsqrt(self.second(wide.pow(2).mean(-1, keepdim=True)) + self.eps)
        return self.weight * wide.to(x.dtype)


class Then(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.fc1, self.then, self.fc2 = nn.Linear(WIDTH, WIDTH), then, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.fc2(self.then(functional.gelu(self.fc1(x))))


def unchanged(x):
    return x


def steps(*inputs):
    return lambda model: [step(model, x) for x in inputs]


# One module's verdict is not used for another.

ACTIVATIONS = {"gelu": functional.gelu, "silu": functional.silu}


class Kind(enum.Enum):
    GELU = "gelu"
    SILU = "silu"


class Chosen(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg


class ByKey(Chosen):
    def forward(self, x):
        return functional.gelu(x) if self.cfg["act"] == "gelu" else functional.silu(x)


class ByTable(Chosen):
    def forward(self, x):
        return ACTIVATIONS[self.cfg["mlp"][0]](x)


class ByEnum(Chosen):
    def forward(self, x):
        return functional.gelu(x) if self.cfg is Kind.GELU else functional.silu(x)


class ByNestedSetting(Chosen):
    def forward(self, x):
        return functional.gelu(x) if self.cfg.mlp.act == "gelu" else functional.silu(x)


class ByNumber(Chosen):
    def forward(self, x):
        return functional.gelu(x) if self.cfg > 0.5 else functional.silu(x)


class ByGetattr(Chosen):
    def forward(self, x):
        return getattr(functional, self.cfg.get("act"))(x)


class Inline(Mlp):
    def forward(self, x):
        gate = self.gate(x)
        hidden = functional.gelu(gate) if self.cfg["act"] == "gelu" else functional.silu(gate)
        return self.down(hidden * self.up(x))


class ByMethod(Mlp):
    def activate(self, x):
        return ACTIVATIONS[self.cfg["act"]](x)

    def forward(self, x):
        return self.down(self.activate(self.gate(x)) * self.up(x))


def nested(name):
    return types.SimpleNamespace(mlp=types.SimpleNamespace(act=name))


def child(name):
    return nn.GELU() if name == "gelu" else nn.SiLU()


CHOICES = {
    "dict": lambda name: Mlp(ByKey({"act": name})),
    "dict of lists": lambda name: Mlp(ByTable({"mlp": [name]})),
    "enum": lambda name: Mlp(ByEnum(Kind(name))),
    "nested settings": lambda name: Mlp(ByNestedSetting(nested(name))),
    "NumPy number": lambda name: Mlp(ByNumber(np.float32(name == "gelu"))),
    "NumPy array": lambda name: Mlp(ByNumber(np.array([name == "gelu"], float))),
    "getattr": lambda name: Mlp(ByGetattr({"act": name})),
    "inline": lambda name: Inline(cfg={"act": name}),
    "method": lambda name: ByMethod(cfg={"act": name}),
    "grandchild": lambda name: Mlp(nn.Sequential(child(name))),
    "closure": lambda name: Mlp(lambda x: ACTIVATIONS[name](x)),
    "partial": lambda name: Mlp(functools.partial(lambda n, x: ACTIVATIONS[n](x), name)),
}


@pytest.mark.parametrize("make", CHOICES.values(), ids=CHOICES)
def test_two_modules_of_one_class_keep_their_own_activations(device, make):
    use = steps(sample(device))
    assert_alike(lambda: Each(make("gelu"), make("silu"), make("gelu")), use, device)
    assert_alike(lambda: make("silu"), use, device)  # nor does a verdict pass to another model


@pytest.mark.parametrize("act", [ACTIVATIONS.get, child])
def test_modules_of_one_class_are_each_fused_with_their_own_activation(device, act):
    def both():
        return Each(Mlp(act("gelu")), Mlp(act("silu")))

    ran = assert_alike(both, steps(sample(device)), device)
    assert ran == {"gelu_and_mul": 1, "silu_and_mul": 1}


class ConfiguredNorm(RMSNorm):
    def __init__(self, cfg):
        super().__init__(WIDTH)
        self.cfg = cfg

    def forward(self, x):
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.cfg["eps"])
        return y * (self.weight + self.cfg["offset"])


@pytest.mark.parametrize("other", [{"eps": 0.5}, {"offset": 1.0}], ids=["eps", "offset"])
def test_norms_keep_their_own_settings_and_follow_a_change(device, other):
    usual = {"eps": 1e-6, "offset": 0.0}

    def use(model):
        before = step(model, sample(device))
        model[0].cfg.update(other)
        return before, step(model, sample(device))

    assert_alike(
        lambda: Each(ConfiguredNorm(dict(usual)), ConfiguredNorm(usual | other)), use, device
    )


def test_norms_with_numpy_s_eps_keep_their_own(device):
    def norms():
        return Each(*(RMSNorm(WIDTH, np.float32(eps)) for eps in (2**-20, 0.5)))

    assert_alike(norms, steps(sample(device)), device)


# Equal values do not show equal gradients.


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Clipped(Reverse):
    """It differs only for gradients that are larger than a probe's."""

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e5, 1e5)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def hooked(x):
    x = x.clone()
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


SAME_VALUES = {
    "reversed": Reverse.apply,
    "detached": torch.Tensor.detach,
    "halved": lambda x: 0.5 * x + 0.5 * x.detach(),
    "hooked": hooked,
}
PLACES = {
    "after an activation": lambda f: Then(Calls(f)),
    "in an activation": lambda f: Mlp(lambda x: functional.silu(f(x))),
    "a norm's input": lambda f: Norm(f),
    "a norm's statistic": lambda f: Norm(None, f),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("function", SAME_VALUES.values(), ids=SAME_VALUES)
def test_code_that_changes_only_the_gradient_still_does(device, place, function):
    assert_alike(lambda: place(function), steps(sample(device)), device)


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_an_autograd_function_that_clips_large_gradients_still_does(device, place):
    def use(model):
        (1e9 * model(x := sample(device).requires_grad_())).sum().backward()
        return x

    assert_alike(lambda: place(Clipped.apply), use, device)


@pytest.mark.parametrize(
    ("make", "operation"),
    [
        (lambda: Then(Calls(unchanged)), "activation"),
        (lambda: Mlp(lambda x: functional.silu(unchanged(x))), "silu_and_mul"),
        (Norm, "rms_norm"),
    ],
    ids=["after an activation", "in an activation", "in a norm"],
)
def test_with_a_step_that_does_nothing_the_same_code_is_fused(device, make, operation):
    assert assert_alike(make, steps(sample(device)), device) == {operation: 1}


class DetachesItsWeight(Norm):
    def forward(self, x):
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        return y * self.weight.detach()


def test_a_norm_that_detaches_its_weight_leaves_it_without_a_gradient(device):
    assert_alike(DetachesItsWeight, steps(sample(device)), device)


# Code that acts only on inputs that a probe does not have.


def extreme(device, dtype):
    x = sample(device, dtype)
    x[0, 0, 0], x[0, 1, 0], x[1, 0, 0] = torch.inf, -torch.inf, torch.nan
    return x


GUARDS = {
    "clamp": lambda x: x.clamp(-65504, 65504),
    "nan_to_num": lambda x: torch.nan_to_num(x, 0.0, 1e3, -1e3),
    "where": lambda x: torch.where(x.isfinite(), x, 0),
    "masked_fill": lambda x: x.masked_fill(x.isinf(), 1),
    "minimum": lambda x: torch.minimum(x, x.new_tensor(6e4)),
    "if not finite": lambda x: x if x.isfinite().all() else x.nan_to_num(0, 1, -1),
    "in float16 only": lambda x: x.clamp(-6e4, 6e4) if x.dtype == torch.float16 else x,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
def test_a_norm_s_guard_against_overflow_still_guards(device, guard, dtype):
    use = torch.no_grad()(steps(sample(device, dtype), extreme(device, dtype)))
    assert_alike(lambda: Each(Norm(), Norm(guard)), use, device, dtype)


BRANCHES = {
    "many rows": lambda x: x + 1 if x.shape[1] > 512 else x,
    "one token": lambda x: x + 1 if x.shape[1] == 1 else x,
    "many elements": lambda x: x + 1 if x.numel() >= 2**14 else x,
    "strides": lambda x: x if x.is_contiguous() else x + 1,
    "device": lambda x: x + 1 if x.is_cuda else x,
    "cut to a longest length": lambda x: torch.cat([x[:, :512], 0 * x[:, 512:] + 1], 1),
    "grad mode": lambda x: x + 1 if torch.is_grad_enabled() else x,
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("branch", BRANCHES.values(), ids=BRANCHES)
def test_a_branch_that_no_probe_takes_is_still_taken(device, place, branch):
    inputs = [sample(device, shape=(2, length, WIDTH)) for length in (5, 1, 600)]
    assert_alike(lambda: place(branch), steps(*inputs, inputs[0].transpose(0, 1)), device)


class Truncates(Mlp):
    def forward(self, x):
        return self.down(functional.silu(self.gate(x)[:, :64]) * self.up(x)[:, :64])


@pytest.mark.parametrize(
    "make",
    [Truncates, lambda: Then(Calls(lambda x: x[:, :64])), lambda: Norm(lambda x: x[:, :64])],
    ids=["inline", "after an activation", "in a norm"],
)
def test_a_slice_that_is_longer_than_a_probe_still_cuts(device, make):
    assert_alike(make, steps(sample(device, shape=(2, 70, WIDTH))), device)


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_branch_on_the_device_is_taken_for_a_model_that_moves(place):
    def fail_on_meta(x):
        if x.device.type == "meta":
            raise NotImplementedError
        return x

    fusenorm.patch(model := place(fail_on_meta))
    with pytest.raises(NotImplementedError):
        model.to("meta")(sample("meta"))


# State and side effects.


class Penalised(nn.Module):
    def forward(self, x):
        y = functional.gelu(x)
        self.penalty = y.abs().mean()
        return y


def test_an_activation_that_stores_a_penalty_still_does(device):
    def use(model):
        (model(sample(device)).mean() + model.act.penalty).backward()

    assert_alike(lambda: Mlp(Penalised()), use, device)


def test_fake_quantisation_still_observes_and_rounds(device):
    def use(model):
        observed = step(model, sample(device))
        model.then.enable_fake_quant()
        return observed, step(model, sample(device, scale=3))

    def make():
        model = Then(FakeQuantize(quant_min=0, quant_max=15))
        model.then.disable_fake_quant()
        return model

    assert_alike(make, use, device)
    assert_alike(lambda: Then(FakeQuantize()), steps(sample(device)), device)


SHAPES = []


def logged(x):
    SHAPES.append(tuple(x.shape))
    return x


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("where", ["global", "closure"])
def test_a_log_holds_each_call_and_no_probe(device, place, where):
    log = SHAPES if where == "global" else []

    def make():
        log.clear()
        return place(logged if where == "global" else lambda x: log.append(tuple(x.shape)) or x)

    assert_alike(make, lambda model: (step(model, sample(device)), log), device)


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_print_is_made_by_each_call_and_by_no_probe(device, place, capsys):
    fusenorm.patch(model := place(lambda x: print("called") or x).to(device))
    model(sample(device))
    assert capsys.readouterr().out == "called\n"


# A `forward` that was borrowed from another module.

LENDERS = {
    "norm": (lambda: RMSNorm(WIDTH), "rms_norm"),
    "torch's norm": (lambda: nn.LayerNorm(WIDTH), "layer_norm"),
    "mlp": (Mlp, "gelu_and_mul"),
}


@pytest.mark.parametrize(("make", "operation"), LENDERS.values(), ids=LENDERS)
@pytest.mark.parametrize("then", ["patch", "patch twice", "unpatch"])
def test_a_forward_that_was_borrowed_before_patch_stays(device, make, operation, then):
    def both():
        model = Each(make(), make())
        model[1].forward = model[0].forward
        return model

    def patch(model):
        fusenorm.patch(model)
        if then != "patch":
            (fusenorm.unpatch if then == "unpatch" else fusenorm.patch)(model)

    ran = assert_alike(both, steps(sample(device)), device, patch=patch)
    assert bool(ran[operation]) == (then != "unpatch")


@pytest.mark.parametrize(("make", "operation"), LENDERS.values(), ids=LENDERS)
@pytest.mark.parametrize("then", [None, fusenorm.patch, fusenorm.unpatch])
def test_a_forward_that_is_borrowed_after_patch_stays(device, make, operation, then):
    patched = []

    def use(model):
        model[1].forward = model[0].forward
        if then and model in patched:
            then(model)
        return step(model, sample(device))

    def patch(model):
        patched.append(model)
        fusenorm.patch(model)

    ran = assert_alike(lambda: Each(make(), make()), use, device, patch=patch)
    assert bool(ran[operation]) == (then is not fusenorm.unpatch)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.mlp = RMSNorm(WIDTH), RMSNorm(WIDTH), Mlp(nn.SiLU())

    def forward(self, x):
        return self.second(x + self.mlp(self.first(x)))


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(("borrower", "lender"), [("second", "first"), ("mlp.up", "mlp.gate")])
def test_a_fusion_does_not_bypass_a_child_s_borrowed_forward(device, before, borrower, lender):
    def borrow(model):
        model.get_submodule(borrower).forward = model.get_submodule(lender).forward
        return model

    def use(model):
        return step(model if before else borrow(model), sample(device))

    assert assert_alike(lambda: borrow(Parent()) if before else Parent(), use, device)["rms_norm"]


@pytest.mark.parametrize("inside", [False, True], ids=["before", "inside"])
def test_peft_lends_a_forward_inside_disable_adapter(device, inside):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, ids = peft.get_peft_model(build("llama", device), config).eval(), tokens(device)
    with model.disable_adapter():
        plain = model(ids).logits
    prompted = model(ids).logits
    if not inside:
        fusenorm.patch(model)
    with model.disable_adapter():
        fusenorm.patch(model)
        torch.testing.assert_close(model(ids).logits, plain, rtol=1e-4, atol=1e-4)
        assert counts(model, ids)["silu_and_mul"] == 2
        fusenorm.unpatch(model)
        torch.testing.assert_close(model(ids).logits, plain)
    torch.testing.assert_close(model(ids).logits, prompted)
    assert not counts(model, ids)


def test_unpatch_leaves_the_very_method_that_was_borrowed():
    model = built(lambda: Each(Mlp(), Mlp()), "cpu")
    model[1].forward = method = model[0].forward
    fusenorm.patch(model)
    fusenorm.unpatch(model)
    assert vars(model[1]).get("forward") is method
    assert "forward" not in vars(model[0])
