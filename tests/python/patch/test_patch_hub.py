"""A model is never slower for `patch`: a hub kernel that covers a whole layer stays."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional

import fusenorm
from comparing import WIDTH, sample
from own_models import RMSNorm
from small_models import build, counts, tokens

kernels = pytest.importorskip("kernels", reason="only the newest transformers runs with it")


@kernels.use_kernel_forward_from_hub("WholeMixer")
class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.out((functional.silu(self.gate(x)) * self.up(x)).cumsum(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mixer, self.second = RMSNorm(WIDTH), Mixer(), RMSNorm(WIDTH)

    def forward(self, x):
        return self.second(x + self.mixer(self.first(x)))


def serve(model, kind, served, mode=kernels.Mode.INFERENCE):
    """As transformers does on loading, and again on each `train()` and `eval()`."""

    class Layer(nn.Module):
        def forward(self, *args, **kwargs):
            served.append(self)
            return type(self).forward(self, *args, **kwargs)

    Layer.forward.__signature__ = inspect.signature(kind.forward)

    class Repository:
        def load(self):
            return Layer

    with kernels.use_kernel_mapping({"WholeMixer": {"cpu": Repository()}}, inherit_mapping=False):
        kernels.kernelize(model, mode=mode, device="cpu")


def test_a_small_rewrite_does_not_evict_the_kernel_of_a_whole_layer():
    model, x, served = Block(), sample("cpu"), []
    expected = model(x)
    serve(model, Mixer, served)
    report = fusenorm.patch(model)
    assert counts(model, x) == {"rms_norm": 1, "add_rms_norm": 1}
    assert served == [model.mixer]
    assert "hub" in report.skipped["mixer"].lower()
    serve(model, Mixer, served, kernels.Mode.TRAINING)
    torch.testing.assert_close(model(x), expected)
    fusenorm.unpatch(model)
    assert not counts(model, x)
    assert served == [model.mixer] * 3


def test_without_a_kernel_the_same_layer_is_fused():
    fusenorm.patch(model := Block())
    assert counts(model, sample("cpu"))["silu_and_mul"] == 1


def test_a_hybrid_model_s_mixer_keeps_its_kernel():
    model, served = build("qwen3_next", "cpu"), []
    mixer = model.model.layers[0].linear_attn
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(mixer), "kernel_layer_name", "WholeMixer", raising=False)
        patch.setattr(type(mixer), "kernel_condition", lambda *_: True, raising=False)
        serve(model, type(mixer), served)
        fusenorm.patch(model)
        assert counts(model, tokens("cpu"))["qk_norm_rope"] == 1
    assert served == [mixer]
