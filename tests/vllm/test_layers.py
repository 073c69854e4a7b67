"""vLLM's own layers, with ours in their place. `make test-vllm` runs this."""

import os
import subprocess
import sys

import pytest
import torch
from vllm import config, envs, plugins
from vllm.model_executor.layers import activation, layernorm

import fusenorm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS = {
    "RMSNorm": lambda: layernorm.RMSNorm(256),
    "RMSNorm without a weight": lambda: layernorm.RMSNorm(256, has_weight=False),
    "GemmaRMSNorm": lambda: layernorm.GemmaRMSNorm(256),
    "SiluAndMul": activation.SiluAndMul,
    "GeluAndMul": activation.GeluAndMul,
    "GeluAndMul, tanh": lambda: activation.GeluAndMul("tanh"),
    "SiluAndMulWithClamp": lambda: activation.SiluAndMulWithClamp(1.5, 1.702, 1.0),
    "SwigluOAIAndMul": activation.SwigluOAIAndMul,
}


@pytest.fixture(autouse=True)
def _engine():
    plugins.load_general_plugins()
    settings = config.VllmConfig(device_config=config.DeviceConfig(DEVICE))
    with config.set_current_vllm_config(settings), torch.device(DEVICE), torch.inference_mode():
        yield


def calls_of(name, dtype):
    layer = LAYERS[name]().to(dtype)
    for parameter in layer.parameters():
        parameter.normal_()
    rows = torch.randn(2, 9, 256, dtype=dtype)
    return layer, [rows[:count] for count in ((1, 2) if "Norm" in name else (1,))]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("invariant", ["0", "1"])
def test_our_kernels_give_the_layer_s_results(name, dtype, invariant, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    layer, calls = calls_of(name, dtype)
    for inputs in calls:
        with fusenorm.trace() as traced:
            got = layer(*inputs)
        assert [call.backend for call in traced] == [DEVICE]
        allowed = max(4 * torch.finfo(dtype).eps, 1e-5)
        expected = layer.forward_native(*inputs.clone())
        torch.testing.assert_close(got, expected, rtol=allowed, atol=allowed)
        alone = layer(*inputs[:, :1])
        first = torch.utils._pytree.tree_map(lambda y: y[:1], got)
        torch.testing.assert_close(alone, first, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["RMSNorm", "SiluAndMul"])
def test_it_compiles_whole(name):
    layer, calls = calls_of(name, torch.bfloat16)
    graphs = []
    compiled = torch.compile(layer, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    torch.testing.assert_close(compiled(*calls[-1]), layer(*calls[-1]), rtol=0, atol=0)
    assert "torch.ops.fusenorm" in graphs[0].code


def test_a_layer_has_vllm_s_own_class_and_a_subclass_keeps_vllm_s_code():
    class Doubled(layernorm.RMSNorm):
        def forward_native(self, x, residual=None):
            return 2 * super().forward_native(x)

    plain, x = layernorm.RMSNorm(256), torch.randn(3, 256)
    assert type(plain) is layernorm.RMSNorm
    doubled = Doubled(256)
    with fusenorm.trace() as traced:
        torch.testing.assert_close(doubled(x), 2 * plain(x))
    assert len(traced) == 1


def test_the_setting_and_the_version_are_in_the_compile_cache_s_key(monkeypatch):
    keys = [envs.compile_factors(), envs.compile_factors()]
    monkeypatch.setattr(fusenorm, "__version__", "another")
    keys.append(envs.compile_factors())
    monkeypatch.delenv("FUSENORM_LAYERS")
    keys.append(envs.compile_factors())
    assert keys[0] == keys[1] != keys[2] != keys[3]


def test_a_layer_whose_code_changed_keeps_it(monkeypatch):
    monkeypatch.setattr(activation.SwigluOAIAndMul, "forward_native", lambda _, x: -x[..., ::2])
    with pytest.warns(RuntimeWarning, match="SwigluOAIAndMul in vLLM") as caught:
        layers = [activation.SwigluOAIAndMul(limit=limit) for limit in (3.0, 4.0)]
    assert len(caught) == 1
    x = torch.randn(3, 64)
    assert torch.equal(layers[0](x), -x[..., ::2])


@pytest.mark.parametrize("wanted", ["", "1"])
def test_it_is_off_unless_asked_for_and_says_once_that_it_is_on(wanted):
    code = (
        "from vllm import plugins; from vllm.model_executor import custom_op; "
        "from vllm.model_executor.layers import activation, layernorm; "
        "[plugins.load_plugins_by_group('vllm.general_plugins')['fusenorm']() for _ in range(2)]; "
        "print('replaced', sum('_fusenorm' in vars(k) for k in custom_op.op_registry.values()))"
    )
    environment = os.environ | {"FUSENORM_LAYERS": wanted}
    run = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert f"replaced {6 * bool(wanted)}" in run.stdout
    assert run.stderr.count("runs vLLM's norms") == bool(wanted)
