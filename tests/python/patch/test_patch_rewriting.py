"""A rewritten `forward` is the model's own: its source, its decorators, and later changes to it."""

import ast
import copy
import functools
import importlib.util
import inspect
import linecache
import pickle
import traceback

import pytest
import torch
from torch import nn
from torch.nn.functional import silu
from transformers.models.llama import modeling_llama as llama

import fusenorm
from small_models import build, counts, pair_of, results, tokens
from support import assert_near

BLOCK = """
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.__scale = nn.Linear(8, 8), nn.LayerNorm(8), 2.0

    def forward(self, x, *, shift=1.0):
        assert x.dim() > 1, "rows are needed"
        return self.norm(x + self.linear(x)) * self.__scale + shift * bool(Block)
"""


def block_from(file):
    file.write_text(BLOCK)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(home := importlib.util.module_from_spec(spec))
    return home.Block()


def test_private_names_defaults_and_line_numbers_are_the_original_s(tmp_path):
    (stock, patched), x = pair_of(block_from(tmp_path / "block.py")), torch.randn(3, 8)
    assert counts(patched, x) == {"add_layer_norm": 1}
    torch.testing.assert_close(patched(x), stock(x))
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    with pytest.raises(AssertionError, match="rows are needed") as caught:
        patched(x[0])
    assert traceback.extract_tb(caught.tb)[-1].line.startswith("assert x.dim()")


def test_source_that_is_not_the_loaded_code_is_refused(tmp_path):
    block, x = block_from(tmp_path / "edited.py"), torch.randn(3, 8)
    expected = block(x)
    (tmp_path / "edited.py").write_text(BLOCK.replace("* self.__scale", "/ self.__scale"))
    assert "is not the code that runs" in fusenorm.patch(block).skipped[""]
    assert counts(block, x) == {"layer_norm": 1}
    torch.testing.assert_close(block(x), expected)


def test_without_source_the_norms_are_still_fused():
    exec(BLOCK, scope := {"__name__": "typed"})
    report = fusenorm.patch(block := scope["Block"]())
    assert "has no source" in report.skipped[""]
    assert counts(block, torch.randn(3, 8)) == {"layer_norm": 1}


def test_a_notebook_s_cell_is_source(monkeypatch):
    cell = "import torch\n" + BLOCK.replace("bool(Block)", "torch.ones(1)")
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    scope = {"__name__": "notebook"}
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), "<cell>", "exec"), scope)
    fusenorm.patch(block := scope["Block"]())
    assert counts(block, torch.randn(3, 8)) == {"add_layer_norm": 1}


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


class Decorated(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.RMSNorm(8)

    @doubled
    @torch.no_grad()
    def forward(self, x):
        return self.norm(self.middle(x) + x)

    def middle(self, x):
        return silu(self.a(x)) * self.b(x)


class Inspects(Decorated):
    def forward(self, x):
        total = x + self.a(x)
        return self.norm(total) + len(locals())


def test_decorators_and_methods_are_kept_and_a_replaced_method_takes_effect():
    (stock, patched), x = pair_of(Decorated()), torch.randn(3, 8)
    assert counts(patched, x) == {"silu_and_mul": 1, "add_rms_norm": 1}
    assert not patched(x).requires_grad
    torch.testing.assert_close(patched(x), stock(x))
    stock.middle = patched.middle = torch.sin
    torch.testing.assert_close(patched(x), stock(x))


class Comprehends(Decorated):
    def forward(self, x):
        self.log.append(len(x))
        first, second = [y.sin() for y in (self.a(x), self.b(x))]
        return self.norm(first + second)


def test_probing_leaves_no_trace_in_the_module_or_the_random_state(device):
    module, x = Comprehends().to(device), torch.randn(3, 8, device=device)
    module.log, expected = [], torch.manual_seed(5) and torch.rand(3, device=device)
    torch.manual_seed(5)
    assert fusenorm.patch(module).patched[""] == "residual add in norm"
    assert torch.equal(torch.rand(3, device=device), expected)
    assert (counts(module, x), module.log) == ({"add_rms_norm": 1}, [3])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_subclass_made_afterwards_as_fsdp2_makes_one(device, compiled):
    torch.compiler.reset()
    stock, patched = pair_of(build("phi3", device).train())
    graphs, checkpointed = [], []
    for layer in patched.model.layers:
        layer.__class__ = type("Sharded", (type(layer),), {})
        if compiled:
            layer.compile(
                fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
            )
    if compiled:
        assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 1e-4)
        assert "fusenorm.norm" in graphs[0]
        return
    patched.gradient_checkpointing_enable()
    for layer in patched.model.layers:
        layer._gradient_checkpointing_func = lambda f, *args: checkpointed.append(f) or f(*args)
    assert counts(patched, tokens(device))["add_rms_norm"] == len(checkpointed) == 2


def test_a_forward_that_reads_its_own_variables_is_left():
    assert "len(locals())" in fusenorm.patch(Inspects()).skipped[""]


def halve_attention(model, monkeypatch):
    original = llama.LlamaAttention.forward

    def forward(self, *args, **kwargs):
        y, weights = original(self, *args, **kwargs)
        return y / 2, weights

    monkeypatch.setattr(llama.LlamaAttention, "forward", forward)


def swap_class(model, _):
    class Shifted(llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x) + 1

    model.model.layers[1].input_layernorm.__class__ = Shifted


def add_bias(model, _):
    model.model.layers[0].self_attn.k_proj.bias = nn.Parameter(torch.ones(32, device=model.device))


CHANGES = {
    "attention's forward": halve_attention,
    "the RoPE function": lambda _, m: m.setattr(
        llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)
    ),
    "its helper": lambda _, m: m.setattr(llama, "rotate_half", lambda x: x.flip(-1)),
    "the activation's class": lambda model, m: m.setattr(
        type(model.model.layers[0].mlp.act_fn), "forward", lambda self, x: x.tanh()
    ),
    "one activation's forward": lambda model, _: setattr(
        model.model.layers[0].mlp.act_fn, "forward", torch.tanh
    ),
    "the activation": lambda model, _: setattr(model.model.layers[0].mlp, "act_fn", nn.GELU()),
    "the norm's forward": lambda _, m: m.setattr(
        llama.LlamaRMSNorm, "forward", lambda s, x: x * s.weight / 2
    ),
    "Linear's forward": lambda _, m: m.setattr(
        nn.Linear, "forward", lambda s, x: x @ s.weight.t() / 2
    ),
    "a child's class": swap_class,
    "a bias": add_bias,
    "eps": lambda model, _: setattr(model.model.layers[1].input_layernorm, "variance_epsilon", 0.5),
}


@pytest.mark.filterwarnings("ignore:Part of a .* runs unfused")
@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(device, monkeypatch, change, patched_first):
    stock, ids = build("llama", device), tokens(device)
    patched, before = copy.deepcopy(stock), stock(ids).logits
    if patched_first:
        fusenorm.patch(patched)
    for model in (stock, patched):
        CHANGES[change](model, monkeypatch)
    if not patched_first:
        fusenorm.patch(patched)
    assert not torch.allclose(stock(ids).logits, before, atol=1e-2)
    assert_near(results(patched, ids), results(stock, ids), 1e-4)


def test_a_change_that_stops_a_fusion_is_told_and_patching_again_mends_it(device, monkeypatch):
    model, ids = build("llama", device), tokens(device)
    fusenorm.patch(model)
    original = llama.rotate_half
    monkeypatch.setattr(llama, "rotate_half", lambda x: -original(x))
    with pytest.warns(RuntimeWarning, match="LlamaAttention runs unfused.*fusenorm.patch again"):
        assert "rope" not in counts(model, ids)
    expected = results(model, ids)
    fusenorm.patch(model)
    assert counts(model, ids)["rope"] == 2
    assert_near(results(model, ids), expected, 1e-4)


def replica(module):
    """As `torch.nn.parallel.replicate` makes one, which needs two GPUs."""
    made = module._replicate_for_data_parallel()
    made._modules.update({name: replica(child) for name, child in module._modules.items()})
    for name, parameter in module._parameters.items():
        setattr(made, name, None if parameter is None else parameter * 2)
    return made


def shallow(module):
    made = copy.copy(module)
    made._modules = {name: shallow(child) for name, child in module._modules.items()}
    made._parameters = {n: p if p is None else p * 2 for n, p in module._parameters.items()}
    return made


@pytest.mark.parametrize("duplicate", [replica, shallow])
def test_a_replica_runs_its_own_weights(device, duplicate):
    (stock, patched), ids = pair_of(build("qwen3", device).model), tokens(device)
    assert counts(duplicate(patched), ids) == counts(patched, ids)
    torch.testing.assert_close(
        *(duplicate(m)(ids)[0] for m in (patched, stock)), atol=1e-4, rtol=1e-4
    )


def test_one_layer_is_pickled_without_the_others():
    stock, patched = (model.model.layers[0] for model in pair_of(build("qwen3", "cpu")))
    assert len(pickle.dumps(patched)) < 1.05 * len(pickle.dumps(stock))


@pytest.mark.parametrize("architecture", ["granite", "mamba2"])
@pytest.mark.parametrize("sizes_are_known", [False, True])
def test_parameters_that_are_empty_while_patching(architecture, sizes_are_known):
    stock, ids = build(architecture, "cpu"), tokens("cpu")
    patched = copy.deepcopy(stock)
    values = {parameter: parameter.data for parameter in patched.parameters()}
    for parameter in values:
        if sizes_are_known:  # as DeepSpeed's ZeRO-3 notes them
            parameter.ds_shape = parameter.shape
        parameter.data = torch.empty(0)
    report = fusenorm.patch(patched)
    for parameter, data in values.items():
        parameter.data = data
    assert (
        any("parameters are empty" in text for text in report.skipped.values()) != sizes_are_known
    )
    assert ("add_rms_norm" in counts(patched, ids)) == sizes_are_known
    assert_near(results(patched, ids), results(stock, ids), 1e-4)
