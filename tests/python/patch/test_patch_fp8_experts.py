"""Experts under `patch(model, fp8=True)`, against the recipe in plain PyTorch."""

import copy

import pytest
import torch
import transformers

import fusenorm
from fusenorm._ops.products import grouped_fp8
from replaying import checkpointed
from row_scaled import by_columns, by_rows, product
from small_models import build, counts, results, tokens
from support import assert_near

EXPERTS, WIDTH, INNER = 4, 64, 32


def rounded(y):
    return (y.bfloat16() if grouped_fp8._has_one_kernel(y.device) else y).float()


class Product(torch.autograd.Function):
    """Of one expert, whose matrix is `[outputs, inputs]`, or else `transposed`."""

    @staticmethod
    def forward(ctx, x, weights, expert, transposed):
        rows = slice(expert * weights.shape[1], (expert + 1) * weights.shape[1])
        codes, scale = by_columns(weights.flatten(0, 1))
        casts = by_rows(weights[expert]), (codes[:, rows], scale)
        ctx.given = x, weights, expert, transposed, casts[not transposed]
        return rounded(product(by_rows(x), casts[transposed]))

    @staticmethod
    def backward(ctx, dy):
        x, weights, expert, transposed, cast = ctx.given
        dweights = torch.zeros_like(weights)
        dweights[expert] = x.T @ dy if transposed else dy.T @ x
        return rounded(product(by_rows(dy), cast)), dweights, None, None


def by_recipe(module, x, ids, weights):
    def linear(rows, name, expert):
        y = Product.apply(rows, getattr(module, name), expert, module.is_transposed)
        return y + getattr(module, f"{name}_bias")[expert] if module.has_bias else y

    out = torch.zeros_like(x)
    for expert in range(EXPERTS):
        chosen, place = torch.where(ids == expert)
        rows = module._apply_gate(linear(x[chosen], "gate_up_proj", expert))
        rows = linear(rows, "down_proj", expert) * weights[chosen, place, None]
        out = out.index_add(0, chosen, rows)
    return out


def experts(family, device, inner=INNER):
    sizes = {"hidden_size": WIDTH, "intermediate_size": inner, "num_local_experts": EXPERTS}
    kind = getattr(getattr(transformers.models, family), f"modeling_{family}")
    name = {"mixtral": "MixtralExperts", "gpt_oss": "GptOssExperts"}[family]
    module = getattr(kind, name)(transformers.AutoConfig.for_model(family, **sizes))
    for parameter in module.parameters():
        parameter.data.normal_(std=0.1)
    return module.to(device)


def passes(function, module, x, ids, weights, dy):
    inputs = {"x": x.requires_grad_(), "weights": weights.requires_grad_()}
    inputs |= dict(module.named_parameters())
    y = function(module, x, ids, weights)
    gradients = torch.autograd.grad(y, list(inputs.values()), dy)
    return {"y": y.detach(), **dict(zip(inputs, gradients, strict=True))}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(("count", "loops"), [(1, False), (17, False), (50, True)])
def test_experts_follow_the_recipe(device, family, count, loops, monkeypatch):
    """The last expert is idle, some choices name none, and some tokens are zeros."""
    if loops:  # as on a card without the grouped product
        monkeypatch.setattr(grouped_fp8, "_has_one_kernel", lambda _: False)
    stock = experts(family, device)
    x, dy = torch.randn(2, count, WIDTH, device=device)
    weights, ids = torch.rand(count, EXPERTS - 1, device=device).topk(2)
    weights = 2 ** weights.log2().round()  # which commute with every rounding
    x[3::5], ids[2::7, 1] = 0, EXPERTS
    report = fusenorm.patch(patched := copy.deepcopy(stock), fp8=True)
    assert "fp8_linear" in report.patched[""]
    with fusenorm.trace() as calls:
        got = passes(type(stock).__call__, patched, x, ids, weights, dy)
    assert [call.op for call in calls].count("fp8_linear") == 2
    expected = passes(by_recipe, stock, x, ids, weights, dy)
    if family == "mixtral":  # whose routing weights get their gradient from the backward product
        error = got.pop("weights") - (wanted := expected.pop("weights"))
        assert error.square().mean() < 0.1**2 * max(wanted.square().mean(), 1)
    # 16 bits would be 6e-2 off. A GPU's narrow sums move some of the next cast's codes.
    assert_near(got, expected, 2.5e-2 if device == "cuda" else 1e-5)
    assert not got["down_proj"][-1].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_recomputing_experts_changes_no_result(device, dtype):
    stock, ids = build("qwen3_moe", device).to(dtype).train(), tokens(device, 24)
    models = copy.deepcopy(stock), checkpointed(copy.deepcopy(stock))
    for model in models:
        fusenorm.patch(model, fp8=True, skip=["residual"])
    with torch.autocast(device, torch.bfloat16):
        assert counts(models[0], ids)["fp8_linear"] == 2 * (4 + 2)
        assert_near(results(models[1], ids), results(models[0], ids), 1e-5)


def test_experts_of_another_size_are_in_the_report():
    report = fusenorm.patch(experts("mixtral", "cpu", 24), fp8=True)
    assert "[64, 24] are not multiples of 16" in report.skipped[""]
