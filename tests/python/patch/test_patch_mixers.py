"""Hybrid models, patched against stock."""

import copy
import functools
import itertools
import sys

import pytest
import torch

import fusenorm
from hybrids import DELTA, MODELS, SCAN, hybrid
from small_models import counts, pair_of, results, tokens
from support import assert_near


def mixers_of(function, *args, **kwargs):
    return counts(function, *args, **kwargs).keys() & (DELTA | SCAN)


@pytest.mark.parametrize("architecture", MODELS)
def test_logits_gradients_and_generation_are_stock_s(device, architecture):
    stock, patched = pair_of(hybrid(architecture, device))
    fusenorm.patch(patched, graphs=False)  # test_patch_hybrids.py has the replayed steps
    ids = tokens(device, 19)
    assert mixers_of(patched, ids) == MODELS[architecture][1]
    assert_near(results(patched.train(), ids), results(stock.train(), ids), 1e-4)

    mask = torch.ones_like(ids)
    mask[0, :5] = 0  # left padding, which a convolution's bias would fill
    options = {"attention_mask": mask, "max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = stock.eval().generate(ids, **options)
    with fusenorm.trace() as calls:
        got = patched.eval().generate(ids, **options)
    prompt = counts(patched, ids)
    for name in MODELS[architecture][1]:
        assert sum(call.op == name for call in calls) == 3 * prompt[name]
    assert torch.equal(got.sequences, expected.sequences)
    assert_near(dict(enumerate(got.logits)), dict(enumerate(expected.logits)), 1e-4)


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "mamba2"])
@torch.no_grad()
def test_a_cache_in_pieces_and_rolled_back(device, architecture):
    stock, patched = pair_of(hybrid(architecture, device))
    ids, pieces, caches = tokens(device, 70), [], [{}]
    for start, end in itertools.pairwise([0, 2, 67, 70]):
        output = patched(ids[:, start:end], use_cache=True, **copy.deepcopy(caches[-1]))
        pieces.append(output.logits)
        caches.append({key: output[key] for key in output if key != "logits"})
    assert_near({0: torch.cat(pieces, 1)}, {0: stock(ids).logits}, 1e-4)
    assert torch.equal(patched(ids[:, 67:], use_cache=True, **caches[2]).logits, pieces[2])


def test_skip_leaves_the_mixers(device):
    model = hybrid("qwen3_5_text", device)
    fusenorm.patch(model, skip=["mixer"])
    assert not mixers_of(model, tokens(device))


def test_a_compiled_layer_has_one_graph(device):
    stock, patched = pair_of(hybrid("qwen3_5_text", device))
    x = torch.randn(2, 5, 64, device=device)
    compiled = torch.compile(patched.model.layers[0].linear_attn, backend="eager", fullgraph=True)
    assert_near({0: compiled(x)}, {0: stock.model.layers[0].linear_attn(x)}, 1e-4)


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


@pytest.mark.parametrize("name", ["l2norm", "causal_conv1d_fn"])
@pytest.mark.parametrize("before", [False, True])
def test_a_function_that_the_user_replaced_still_runs(device, monkeypatch, name, before):
    stock = hybrid("qwen3_5_text", device)
    home, patched = sys.modules[type(stock).__module__], copy.deepcopy(stock)
    if not before:
        fusenorm.patch(patched)
    monkeypatch.setattr(home, name, doubled(getattr(home, name)))
    if before:
        assert "not transformers' own" in str(fusenorm.patch(patched))
    assert len(mixers_of(patched, tokens(device))) == 1
    assert_near(results(patched, tokens(device)), results(stock, tokens(device)), 1e-4)


def test_a_release_that_computes_something_else_is_left(device, monkeypatch):
    model = hybrid("qwen3_5_text", device)
    home = sys.modules[type(model).__module__]
    monkeypatch.setattr(home, "l2norm", home.l2norm)  # so that the original comes back
    exec("def l2norm(x, dim, eps): return x / (x.norm(dim=dim, keepdim=True) + eps)", vars(home))
    assert "computes something that we do not know" in str(fusenorm.patch(model))
    assert mixers_of(model, tokens(device)) == {"causal_conv1d"}


def test_an_installed_kernel_is_left_and_named(device, monkeypatch, tmp_path):
    from transformers.integrations import use_kernel_func_from_hub_with_fallback

    model = hybrid("lfm2", device)
    (tmp_path / "quick_conv.py").write_text("def conv(x, w, b, activation=None): return x")
    monkeypatch.syspath_prepend(tmp_path)
    home = sys.modules[type(model).__module__]
    decorate = use_kernel_func_from_hub_with_fallback("conv", "quick_conv")
    monkeypatch.setattr(home, "causal_conv1d_fn", decorate(lambda x, w, b, activation=None: -x))
    assert "the installed kernel of `quick_conv` runs" in str(fusenorm.patch(model))
    assert not mixers_of(model, tokens(device))
