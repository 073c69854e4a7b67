"""SGLang's own layers, with our hooks. `make test-sglang` runs this.

Without a GPU a layer would not choose `forward_cuda`, so these call it by name.
"""

import os
import subprocess
import sys
import types

import pytest
import torch
from sglang.srt import plugins
from sglang.srt.batch_invariant_ops import batch_invariant_ops
from sglang.srt.layers import activation, layernorm

import fusenorm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS = {
    "RMSNorm": lambda: layernorm.RMSNorm(256),
    "RMSNorm, rounded early": lambda: layernorm.RMSNorm(256, cast_x_before_out_mul=True),
    "GemmaRMSNorm": lambda: layernorm.GemmaRMSNorm(256),
    "SiluAndMul": lambda: activation.SiluAndMul(),
    "GeluAndMul": lambda: activation.GeluAndMul(),
}


@pytest.fixture(autouse=True)
def _engine(monkeypatch):
    monkeypatch.setenv("FUSENORM_LAYERS", "1")
    plugins.load_plugins()
    with torch.device(DEVICE), torch.inference_mode():
        yield


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_our_kernels_give_the_layer_s_results(name, dtype):
    layer, rows = LAYERS[name]().to(dtype), torch.randn(2, 9, 256, dtype=dtype)
    for parameter in layer.parameters():
        parameter.normal_()
    for count in (1, 2) if "Norm" in name else (1,):
        with fusenorm.trace() as traced:
            got = layer.forward_cuda(*rows[:count])
        assert [call.backend for call in traced] == [DEVICE]
        allowed = max(4 * torch.finfo(dtype).eps, 1e-5)
        expected = layer.forward_native(*rows[:count])
        torch.testing.assert_close(got, expected, rtol=allowed, atol=allowed)


def test_what_we_lack_is_left_to_sglang():
    layer, x = layernorm.RMSNorm(256, var_hidden_size=64), torch.randn(9, 256)
    with fusenorm.trace() as traced:
        torch.testing.assert_close(layer.forward_cuda(x), layer.forward_native(x))
    assert not traced


def test_deterministic_inference_runs_sglang_s_own_kernel(monkeypatch):
    layer, x = layernorm.RMSNorm(256), torch.randn(9, 256)
    monkeypatch.setattr(batch_invariant_ops, "_batch_invariant_MODE", True)
    monkeypatch.setattr(layernorm, "rms_norm_batch_invariant", lambda x, *_: -x)
    settings = types.SimpleNamespace(deterministic=types.SimpleNamespace(rl_on_policy_target=None))
    monkeypatch.setattr(layernorm, "get_exec", lambda: settings)
    assert torch.equal(layer.forward_cuda(x), -x)


def test_a_layer_whose_code_changed_keeps_it(monkeypatch):
    monkeypatch.setattr(layernorm.GemmaRMSNorm, "forward_native", lambda _, x, *rest: -x)
    monkeypatch.setattr(layernorm.GemmaRMSNorm, "_forward_impl", lambda _, x, *rest: -x)
    with pytest.warns(RuntimeWarning, match="GemmaRMSNorm in SGLang") as caught:
        layers = [layernorm.GemmaRMSNorm(64, eps) for eps in (0.1, 0.2)]
    assert len(caught) == 1
    x = torch.randn(3, 64)
    assert torch.equal(layers[0].forward_cuda(x), -x)


@pytest.mark.parametrize("wanted", ["", "1"])
def test_it_is_off_unless_asked_for_and_says_once_that_it_is_on(wanted):
    code = (
        "from sglang.srt import plugins; plugins.load_plugins(); "
        "hooked = plugins.HookRegistry._patched; "
        "print('hooked', sum('Norm.' in path or 'AndMul.' in path for path in hooked))"
    )
    environment = os.environ | {"FUSENORM_LAYERS": wanted}
    run = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert f"hooked {8 * bool(wanted)}" in run.stdout
    assert run.stderr.count("runs SGLang's norms") == bool(wanted)
