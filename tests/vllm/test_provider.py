"""The provider against the real vllm package. `make test-vllm` runs this."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from vllm import ir, plugins

import fusenorm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAMES = ["rms_norm", "fused_add_rms_norm"]


@pytest.fixture(scope="module", autouse=True)
def _load_twice():
    plugins.load_general_plugins()
    plugins.load_plugins_by_group("vllm.general_plugins")["fusenorm"]()


def arguments(name, dtype, weight_dtype):
    torch.manual_seed(0)
    rows = [torch.randn(17, 512, dtype=dtype, device=DEVICE) for _ in range(1 + ("add" in name))]
    weight = weight_dtype and torch.randn(512, dtype=weight_dtype, device=DEVICE)
    return (*rows, weight, 1e-5)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("weight", ["same", torch.float32, None])
def test_vllm_dispatches_to_us_and_gets_its_own_results(name, dtype, weight):
    op, args = getattr(ir.ops, name), arguments(name, dtype, dtype if weight == "same" else weight)
    with op.set_priority(["fusenorm", "native"]), fusenorm.trace() as calls:
        got = op(*args)
    assert [call.backend for call in calls] == [DEVICE]
    expected = op.impls["native"].impl_fn(*args)
    torch.testing.assert_close(got, expected, rtol=4 * torch.finfo(dtype).eps, atol=1e-6)
    if dtype != torch.float32:
        # With the same rounding points, only a value on a rounding boundary can differ.
        y, native = (t[0] if isinstance(t, tuple) else t for t in (got, expected))
        assert (y != native).float().mean() < 0.01


@pytest.mark.parametrize("name", NAMES)
def test_what_we_cannot_match_is_left_to_vllm(name):
    provider = getattr(ir.ops, name).impls["fusenorm"]
    assert not provider.supports_args(*arguments(name, torch.float16, torch.float16), 64)
    assert not provider.supports_args(*arguments(name, torch.float32, torch.float16))
    assert not provider.supports_args(*arguments(name, torch.float64, None))


@pytest.mark.parametrize("name", NAMES)
def test_the_provider_can_be_traced(name):
    provider = getattr(ir.ops, name).impls["fusenorm"]
    args = arguments(name, torch.bfloat16, torch.bfloat16)
    with FakeTensorMode():
        assert provider.supports_args(*arguments(name, torch.bfloat16, torch.bfloat16))
    make_fx = torch.fx.experimental.proxy_tensor.make_fx
    graph = make_fx(lambda *t: provider.impl_fn(*t, 1e-5), tracing_mode="symbolic")(*args[:-1])
    assert "torch.ops.fusenorm.norm" in graph.code
    torch.testing.assert_close(graph(*args[:-1]), provider.impl_fn(*args), rtol=0, atol=0)
