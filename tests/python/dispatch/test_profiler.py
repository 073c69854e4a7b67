"""A profile names the calls that ran on our kernels, however they got there."""

import collections

import pytest
import torch

import fusenorm


def profiled(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    names = [event.name for event in profile.events() if event.name.startswith("fusenorm::")]
    return collections.Counter(name.removeprefix("fusenorm::") for name in names)


def test_eager_calls_have_their_functions_names_and_keep_their_route(device):
    x, weight = torch.randn(2, 8, 64, device=device)
    weight = torch.nn.Parameter(weight)
    optimizer = fusenorm.optim.AdamW([weight])
    weight.grad = torch.zeros_like(weight)
    optimizer.step()  # the first one also makes the state

    def step():
        fusenorm.rms_norm(x, weight[0]).sum().backward()
        fusenorm.silu_and_mul(x)
        optimizer.step()

    expected = {"rms_norm": 1, "norm_backward": 1, "silu_and_mul": 1, "adamw_step": 1}
    assert profiled(step) == profiled(step) == expected  # when it is planned, and when replayed
    with fusenorm.trace() as calls:
        assert profiled(step) == expected
    assert calls[0]._route == "plan"
    labels = torch.arange(8, device=device)
    assert profiled(lambda: fusenorm.linear_cross_entropy(x, weight, labels)) == {
        "linear_cross_entropy": 1,
        "loss_and_gradient": 1,
    }


def test_plain_pytorch_gets_no_name_of_ours(device):
    x = torch.randn(8, 64, device=device)
    assert not profiled(lambda: fusenorm.rms_norm(x, backend="native"))


def test_a_compiled_call_has_its_kernel_s_name(device):
    x = torch.randn(8, 64, device=device)
    compiled = torch.compile(lambda x: fusenorm.rms_norm(x), backend="aot_eager", fullgraph=True)
    compiled(x)
    assert profiled(lambda: compiled(x)) == {"norm": 1}


def test_a_replayed_graph_shows_kernels_with_our_namespace():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    x, graph = torch.randn(8, 64, device="cuda"), torch.cuda.CUDAGraph()
    fusenorm.rms_norm(x)
    with torch.cuda.graph(graph):
        fusenorm.rms_norm(x)
    with torch.profiler.profile() as profile:
        graph.replay()
        torch.cuda.synchronize()
    assert any("fusenorm::cuda" in event.name for event in profile.events())
