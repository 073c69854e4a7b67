"""Scales for a tensor of zeros, and logits that are infinite or NaN."""

import pytest
import torch
from torch.nn import functional

import fusenorm
from fusenorm import Fp8, NvFp4


@pytest.mark.parametrize("name", ["quantize", "rms_norm", "silu_and_mul"])
@pytest.mark.parametrize("format", ["nvfp4", "nvfp4 mx", "fp8"])
def test_zeros_with_the_scale_that_their_amax_gives(target, name, format):
    x = torch.zeros(3, 128, device=target.device, dtype=torch.bfloat16)
    amax = x.float().abs().amax()
    layout = "mx" if "mx" in format else "row"
    spec = Fp8(scale=amax / 448) if format == "fp8" else NvFp4(2688 / amax, layout=layout)
    got = getattr(fusenorm, name)(x, quant=spec, backend=target.backend)
    assert not got.data.view(torch.uint8).any()
    assert not got.scale.reshape(-1).view(torch.uint8).any()
    with fusenorm.ops.dequantize.priority([target.backend or target.device]):
        assert not fusenorm.dequantize(got).any()


def test_nvfp4_of_values_so_small_that_the_global_scale_overflows(target):
    x = torch.tensor([6e-36, 0.0], device=target.device).repeat_interleave(16)
    got = fusenorm.quantize(x, NvFp4(2688 / x.amax()), backend=target.backend)
    with fusenorm.ops.dequantize.priority([target.backend or target.device]):
        torch.testing.assert_close(fusenorm.dequantize(got), x, rtol=2**-4, atol=0)


def spoiled(kind, classes, device, dtype=torch.float32):
    """The middle row is the spoiled one, and every label is 3."""
    logits = torch.randn(3, classes, device=device, dtype=dtype)
    columns = {"inf": [5], "inf at the label": [3], "inf twice": [1, -1], "all -inf": slice(None)}
    logits[1, columns[kind]] = -torch.inf if kind == "all -inf" else torch.inf
    return logits.requires_grad_(), torch.full((3,), 3, device=device)


KINDS = ["inf", "inf at the label", "inf twice", "all -inf"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("classes", [7, 3000])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_row_without_a_softmax_has_pytorch_s_loss_and_gradient(target, kind, classes, smoothing):
    logits, labels = spoiled(kind, classes, target.device)
    options = {"reduction": "none", "label_smoothing": smoothing}
    losses = (
        fusenorm.cross_entropy(logits, labels, **options, backend=target.backend),
        functional.cross_entropy(logits, labels, **options),
    )
    got, expected = ((loss, *torch.autograd.grad(1e-20 * loss.sum(), logits)) for loss in losses)
    assert expected[1][1].isnan().all()
    torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_log_probs_of_a_row_without_a_softmax(target, kind):
    logits, labels = spoiled(kind, 3000, target.device)
    got = fusenorm.log_probs(logits, labels, backend=target.backend)
    torch.testing.assert_close(got.logsumexp, logits.logsumexp(-1))
    assert torch.equal(got.argmax, logits.argmax(-1))
    assert got.log_prob[1].isneginf() if kind == "all -inf" else got.log_prob[1].isnan()
    for result in got[:3]:
        (gradient,) = torch.autograd.grad(result.sum(), logits, retain_graph=True)
        assert gradient[1].isnan().all()
        assert gradient[::2].isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_head_whose_logits_overflow_has_no_finite_gradient(target, kind, dtype):
    logits, labels = spoiled(kind, 64, target.device, dtype)
    x, weight = (
        torch.randn(rows, 8, device=target.device, dtype=dtype, requires_grad=True)
        for rows in (3, 64)
    )
    loss = fusenorm.linear_cross_entropy(x, weight, labels, logits[1], backend=target.backend)
    assert loss.isnan()
    assert all(gradient.isnan().all() for gradient in torch.autograd.grad(loss, [x, weight]))


@pytest.mark.parametrize("kind", KINDS)
def test_an_ignored_row_without_a_softmax_spoils_nothing(target, kind):
    logits, labels = spoiled(kind, 64, target.device)
    labels[1] = -100
    loss = fusenorm.cross_entropy(logits, labels, backend=target.backend)
    torch.testing.assert_close(loss, functional.cross_entropy(logits[::2], labels[::2]))
    assert not torch.autograd.grad(loss, logits)[0][1].any()


@pytest.mark.parametrize("classes", [9, 3000, 40_000])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_argmax_is_the_first_nan(target, classes, softcap):
    logits = torch.randn(5, classes, device=target.device)
    logits[0, 0] = logits[1, -1] = logits[2, classes // 3 :: 2] = logits[3] = torch.nan
    logits[4, 1], logits[4, [classes // 2, -2]] = torch.inf, torch.nan
    labels = torch.zeros(5, dtype=torch.int64, device=target.device)
    got = fusenorm.log_probs(logits, labels, softcap=softcap, backend=target.backend)
    assert torch.equal(got.argmax, logits.argmax(-1))
    assert got.logsumexp.isnan().all()
