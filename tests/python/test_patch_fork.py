"""In a compiled layer, the first norm's backward kernel adds the residual's gradient."""

import contextlib
import copy

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import fusenorm
from small_models import build, results, tokens
from support import assert_near


def compiled_pair(architecture, device):
    """A stock model, a patched copy with compiled layers, and the graphs that it comes to run."""
    torch.compiler.reset()
    stock, graphs = build(architecture, device), []
    patched = copy.deepcopy(stock)
    fusenorm.patch(patched)

    def keep(graph, _):
        graphs.append(graph.graph)
        return make_boxed_func(graph)

    for layer in patched.model.layers:
        layer.compile(fullgraph=True, dynamic=True, backend=aot_autograd(fw_compiler=keep))
    return stock, patched, graphs


def adding_kernels(graph):
    nodes = graph.find_nodes(op="call_function", target=torch.ops.fusenorm.norm_backward.default)
    return sum(node.args[1] is not None for node in nodes)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
@pytest.mark.parametrize("frozen", [False, True])
def test_both_norms_add_a_gradient(device, architecture, frozen):
    stock, patched, graphs = compiled_pair(architecture, device)
    for layer in (*stock.model.layers, *patched.model.layers):
        layer.input_layernorm.requires_grad_(not frozen)
    assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 1e-4)
    assert adding_kernels(graphs[-1]) == 2


def test_under_checkpointing_and_autocast(device):
    stock, patched, graphs = compiled_pair("llama", device)
    patched.train().gradient_checkpointing_enable({"use_reentrant": False})
    with torch.autocast(device, torch.bfloat16):
        assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 5e-2)
    assert adding_kernels(graphs[-1]) == 1  # the other add has two dtypes, and is not fused


@pytest.mark.parametrize("reason", ["hook", "priority"])
def test_a_norm_that_must_be_called_is(device, reason):
    stock, patched, graphs = compiled_pair("llama", device)
    steering = contextlib.nullcontext()
    if reason == "hook":
        for layer in (*stock.model.layers, *patched.model.layers):
            layer.input_layernorm.register_forward_hook(lambda _, args, y: 2 * y)
    else:
        steering = fusenorm.ops.rms_norm.priority(["native"])
    with steering:
        assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 1e-4)
    assert adding_kernels(graphs[-1]) == 1
