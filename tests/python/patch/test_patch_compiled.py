"""A patched model whose layers are compiled."""

import collections

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from small_models import adapted, build, pair_of, results, tokens
from support import assert_near


def compiled_pair(architecture, device, prepare=lambda model: model):
    """A stock model, a patched copy with compiled layers, and each graph's operator counts."""
    torch.compiler.reset()
    (stock, patched), graphs = pair_of(prepare(build(architecture, device))), []

    def keep(graph, _):
        graphs.append(collections.Counter(str(node.target) for node in graph.graph.nodes))
        return make_boxed_func(graph)

    for layer in patched.get_decoder().layers:
        layer.compile(fullgraph=True, dynamic=True, backend=aot_autograd(fw_compiler=keep))
    return stock, patched, graphs


@pytest.mark.parametrize(("architecture", "norms"), [("llama", 2), ("gemma3_text", 4)])
def test_both_passes_run_on_the_kernels(device, architecture, norms):
    stock, patched, graphs = compiled_pair(architecture, device)
    assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 1e-4)
    for name, count in {"norm": norms, "rope": 1, "activation": 1}.items():
        assert graphs[0][f"fusenorm.{name}.default"] == count
        assert graphs[-1][f"fusenorm.{name}_backward.default"] == count


def test_under_checkpointing_and_autocast(device):
    # The `kernels` package keeps a checkpointed Llama from compiling whole, patched or not.
    stock, patched, graphs = compiled_pair("phi3", device)
    patched.train().gradient_checkpointing_enable({"use_reentrant": False})
    with torch.autocast(device, torch.bfloat16):
        assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 5e-2)
    assert graphs[-1]["fusenorm.norm_backward.default"] == 2


def test_lora_is_folded_into_the_products(device):
    stock, patched, graphs = compiled_pair("qwen2", device, adapted)
    assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 1e-4)
    assert graphs[0]["fusenorm.sum_of_products.default"] == 7


def test_a_whole_model_compiles_and_exports(device):
    torch.compiler.reset()
    (stock, patched), ids = pair_of(build("qwen3", device)), tokens(device)
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert_near(results(patched, ids, lambda _: compiled), results(stock, ids), 1e-4)
    program = torch.export.export(patched, (ids,), {"use_cache": False})
    assert program.graph_module.code.count("fusenorm.rope.") == 2
    assert_near(
        {"y": program.module()(ids, use_cache=False).logits}, {"y": stock(ids).logits}, 1e-4
    )


def test_a_hook_on_a_fused_norm_is_called(device):
    stock, patched, _ = compiled_pair("llama", device)
    for layer in (*stock.model.layers, *patched.model.layers):
        layer.post_attention_layernorm.register_forward_hook(lambda _, args, y: 2 * y)
    assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 1e-4)
