"""`cross_entropy` and `log_probs` against float64, and the labels and logits that are hard."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import exact
import fusenorm
from conftest import instruction_set
from support import DTYPES, assert_same_bits, dtypes, outputs_and_gradients, tensors

BOTH = ["cross_entropy", "log_probs"]
SHARED = {
    "logit_scale": st.sampled_from([0.0625, -1.5]),
    "softcap": st.sampled_from([0.5, 30.0]),
    "temperature": st.sampled_from([0.7, 2.0]),
    "ignore_index": st.just(0),
}
OWN = {
    "reduction": st.sampled_from(["none", "sum"]),
    "label_smoothing": st.sampled_from([0.1, 1.0]),
    "z_loss": st.just(0.01),
}


def runner(name, target):
    return getattr(fusenorm.ops, name).backends[target.backend or target.device].run


def make(target, tokens, classes, dtype=torch.float32, spread=3.0):
    logits = (spread * torch.randn(tokens, classes)).to(target.device, dtype)
    return {"logits": logits, "labels": torch.randint(classes, (tokens,)).to(target.device)}


def assert_within_the_contract(got, call, **options):
    """Of `log_probs`. A result is also rounded to float32, which is the limit far from L."""
    expected = exact.log_probs(**exact.widened(call), **options)
    allowed = 2e-6 * expected[2].abs().clamp(min=1)
    for value, wanted, factor in zip(got[:3], expected[:3], (1, 5, 1), strict=True):
        value, finite = value.detach().cpu().double(), wanted.isfinite()
        assert ((value - wanted).abs() <= factor * allowed + 2**-23 * wanted.abs())[finite].all()
        assert torch.equal(value[~finite], wanted[~finite])


def assert_matches_float64(name, target, call, **options):
    call = call | {"logits": call["logits"].detach().requires_grad_()} | options
    *results, gradient = outputs_and_gradients(runner(name, target), call)
    *wanted, slope = outputs_and_gradients(getattr(exact, name), exact.widened(call))
    for got, expected in zip(results[:3], wanted[:3], strict=True):
        assert got.dtype == torch.float32
        torch.testing.assert_close(
            got.cpu().double(), expected, rtol=2e-6, atol=1e-5, equal_nan=True
        )
    info, largest = torch.finfo(gradient.dtype), slope.abs().amax(-1, keepdim=True)
    allowed = info.eps / 2 * slope.abs().clamp(min=info.tiny) + 4e-6 * largest.clamp(min=1)
    assert ((gradient.cpu().double() - slope).abs() <= allowed).all()
    return results


@settings(max_examples=60)
@given(data=st.data(), name=st.sampled_from(BOTH), dtype=dtypes)
def test_any_call_matches_float64(target, data, name, dtype):
    classes = data.draw(st.one_of(st.integers(1, 70), st.sampled_from([1024, 2056, 5003, 17000])))
    tokens = data.draw(st.lists(st.integers(1, 3), max_size=4 if classes < 100 else 1))
    options = data.draw(
        st.fixed_dictionaries({}, optional=SHARED | (OWN if "cross" in name else {}))
    )
    logits = data.draw(tensors((*tokens, classes), dtype, target.device))
    labels = torch.randint(classes, (*tokens, 2), generator=torch.Generator().manual_seed(classes))
    labels = labels.masked_fill(labels % 4 == 1, options.get("ignore_index", -100))
    labels = labels.to(target.device, data.draw(st.sampled_from([torch.int64, torch.int32])))[
        ..., 0
    ]
    assert_matches_float64(name, target, {"logits": logits, "labels": labels}, **options)


ROWS = {
    "normal": lambda n: 4 * torch.randn(n),
    "even, with L near 0": lambda n: torch.full((n,), -torch.tensor(n).log().item()),
    "rising slowly": lambda n: torch.linspace(-13, -12, n),
    "rising": lambda n: torch.linspace(-100, -8, n),
    "falling": lambda n: torch.linspace(-8, -100, n),
    "far from 0": lambda n: 1e4 + torch.randn(n),
    "small": lambda n: torch.randn(n) / 100,
}


@pytest.mark.parametrize("classes", [3, 50257, 2**18])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7}, {"softcap": 50.0}])
def test_the_error_is_within_the_contract(target, classes, options):
    logits = torch.stack([row(classes) for row in ROWS.values()]).to(target.device)
    call = {"logits": logits, "labels": torch.randint(classes, (len(ROWS),)).to(target.device)}
    assert_within_the_contract(runner("log_probs", target)(**call, **options), call, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", [100, 20000])
def test_the_gradient_is_as_accurate_as_pytorch_s(kernels, dtype, classes):
    call = make(kernels, 32, classes, dtype)
    call["labels"][::2] = call["logits"][::2].argmax(-1)
    call["logits"].requires_grad_()

    def unfused(logits, labels):
        return functional.cross_entropy(logits.float(), labels)

    slope = outputs_and_gradients(exact.cross_entropy, exact.widened(call))[1]
    ours, theirs = (
        (outputs_and_gradients(f, call)[1].cpu() - slope).norm()
        for f in (fusenorm.cross_entropy, unfused)
    )
    assert ours <= 1.25 * theirs


@pytest.mark.parametrize("classes", [8200, 50257])
def test_a_token_s_bits_depend_on_its_row_alone(kernels, classes):
    call = make(kernels, 5, classes, torch.bfloat16)
    logits, labels = call.values()
    expected = fusenorm.log_probs(**call, temperature=0.7)
    shifted = torch.cat([logits.new_zeros(1), logits.flatten()])[1:].view_as(logits)
    for same in (shifted, logits.float(), logits.detach().requires_grad_()):
        assert_same_bits(fusenorm.log_probs(same, labels.int(), temperature=0.7), expected)
    alone = fusenorm.log_probs(logits[3].clone(), labels[3], temperature=0.7)
    assert_same_bits(alone, [result[3] for result in expected])
    assert_same_bits(fusenorm.log_probs(logits, labels * 0, temperature=0.7)[1:], expected[1:])
    losses = fusenorm.cross_entropy(**call, temperature=0.7, reduction="none")
    assert_same_bits(losses, -expected.log_prob)


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_every_instruction_set_gives_the_same_bits(name, isa):
    call = {"logits": torch.randn(4, 5003, requires_grad=True), "labels": torch.arange(4)}
    results = []
    for each in ("baseline", isa):
        with instruction_set(each):
            results.append(outputs_and_gradients(getattr(fusenorm, name), call | {"softcap": 2.0}))
    assert_same_bits(*results)


@pytest.mark.parametrize("classes", [5, 300, 20000])
def test_argmax_is_the_first_of_equals(target, classes):
    logits = torch.randint(-3, 1, (12, classes)).float()
    logits[4:8, : classes // 2] -= 5
    logits[8:][torch.rand(4, classes) < 3 / classes] = 2.0
    logits[0] = 0.0
    call = {"logits": logits.to(target.device), "labels": logits.argmax(-1).to(target.device)}
    results = assert_matches_float64("log_probs", target, call)
    assert torch.equal(results[3].cpu(), logits.argmax(-1))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_label_ignored(target, reduction):
    logits = torch.full((3, 40), torch.nan, device=target.device, requires_grad=True)
    labels = torch.full((3,), -100, device=target.device)
    loss = runner("cross_entropy", target)(logits, labels, reduction=reduction, z_loss=0.1)
    assert loss.isnan().all() if reduction == "mean" else not loss.any()
    assert not torch.autograd.grad(loss.sum(), logits)[0].any()


@pytest.mark.parametrize("name", BOTH)
def test_ignore_index_may_be_a_class(target, name):
    call = make(target, 6, 40)
    call["labels"][:3] = 0
    assert_matches_float64(name, target, call, ignore_index=0)


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("stray", [40, -1, 2**32 + 1, -(2**63)])
def test_a_label_out_of_range(target, name, stray):
    call = make(target, 3, 40) | ({"reduction": "none"} if name == "cross_entropy" else {})
    call["logits"].requires_grad_()
    function = runner(name, target)
    expected = outputs_and_gradients(function, call)
    call["labels"] = call["labels"].index_fill(0, torch.tensor(1).to(target.device), stray)
    if target.device == "cpu" and target.name != "cuda":
        with pytest.raises(ValueError, match=f"labels: expected 0 to 39 or -100, got {stray}"):
            function(**call)
        return
    for got, wanted in zip(outputs_and_gradients(function, call), expected, strict=True):
        assert_same_bits(got[::2], wanted[::2])
        assert got.dtype == torch.int64 or got[1].isnan().all()


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}, {"softcap": 5.0}])
def test_masked_classes(target, name, mask, options):
    call = make(target, 4, 20000, torch.bfloat16)
    logits, call["labels"][:] = call["logits"], 19001
    logits[0, :19000] = logits[1, ::2] = logits[2, 19002:] = mask
    logits[3, :19001] = logits[3, 19002:] = mask
    results = assert_matches_float64(name, target, call, **options)
    assert all(result.isfinite().all() for result in results)


def test_a_masked_label_and_a_row_that_is_all_masked(target):
    logits = torch.tensor([[0.0, -torch.inf], [-torch.inf, -torch.inf]], device=target.device)
    labels = torch.ones(2, dtype=torch.int64, device=target.device)
    got = runner("log_probs", target)(logits.requires_grad_(), labels)
    assert [result.tolist() for result in got] == [
        [-torch.inf] * 2,
        [0, 0],
        [0, -torch.inf],
        [0, 0],
    ]
    assert torch.autograd.grad(got.log_prob[0], logits)[0].tolist() == [[-1, 1], [0, 0]]


@pytest.mark.parametrize("classes", [7, 20000])
@pytest.mark.parametrize("lead", [30.0, 60.0])
def test_a_confident_token_keeps_its_small_loss_and_gradient(target, classes, lead):
    logits, labels = torch.randn(3, classes), torch.tensor([0, classes // 2, classes - 1])
    logits[range(3), labels] = lead
    others = (logits.double() - lead).exp().scatter(1, labels[:, None], 0).sum(-1)
    logits = logits.to(target.device).requires_grad_()
    loss = runner("cross_entropy", target)(logits, labels.to(target.device), reduction="none")
    gradient = torch.autograd.grad(loss.sum(), logits)[0][range(3), labels]
    for got in (loss, -gradient):
        torch.testing.assert_close(got.cpu().double(), others / (1 + others), rtol=2e-5, atol=0)


@pytest.mark.parametrize("place", [0, 1500, 2999])
@pytest.mark.parametrize("others", [0.0, -torch.inf])
def test_one_nan_reaches_all_of_its_token_s_results(target, place, others):
    logits = torch.full((2, 3000), others, device=target.device)
    logits[0, place], logits[1] = torch.nan, 0.0
    got = runner("log_probs", target)(logits, torch.tensor([5, 5], device=target.device))
    assert [result.isnan().tolist() for result in got[:3]] == [[True, False]] * 3
    assert got.argmax[0] == place


def test_over_2_to_the_31_logits(device):
    row = torch.randn(2**18, device=device).bfloat16()
    labels = torch.arange(2**13 + 2, device=device)
    labels[:-2] = -100
    losses = fusenorm.cross_entropy(row.expand(len(labels), -1), labels, reduction="none")
    expected = -row.double().log_softmax(-1)[labels[-2:]]
    torch.testing.assert_close(losses[-2:].double(), expected, rtol=1e-6, atol=0)
    if device == "cuda":  # 8 GiB
        logits = row.repeat(len(labels), 1).requires_grad_()
        (gradient,) = torch.autograd.grad(fusenorm.cross_entropy(logits, labels), logits)
        tail = logits[-2:].detach().requires_grad_()
        loss = fusenorm.cross_entropy(tail, labels[-2:])
        assert_same_bits(gradient[-2:], torch.autograd.grad(loss, tail)[0])


def test_float16_under_a_loss_scale(target):
    call = make(target, 64, 5000, torch.float16, spread=1.0)
    logits = call["logits"].requires_grad_()
    before = logits.detach().clone()
    (gradient,) = torch.autograd.grad(65536 * runner("cross_entropy", target)(**call), logits)
    wide = exact.widened(call)
    (slope,) = torch.autograd.grad(65536 * exact.cross_entropy(**wide), wide["logits"])
    torch.testing.assert_close(gradient.cpu().double(), slope, rtol=2**-10, atol=0)
    assert torch.equal(logits, before)


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("reduction", "average", ValueError),
        ("reduction", 1, TypeError),
        ("label_smoothing", 1.5, ValueError),
        ("label_smoothing", -0.5, ValueError),
        ("z_loss", -1.0, ValueError),
        ("temperature", 0.0, ValueError),
        ("softcap", 0.0, ValueError),
        ("logit_scale", torch.inf, ValueError),
        ("ignore_index", 1.0, TypeError),
        ("ignore_index", 2**63, ValueError),
        ("process_group", "world", TypeError),
    ],
)
def test_a_bad_option_is_named(device, option, value, error):
    logits, labels = torch.randn(3, 8, device=device), torch.arange(3, device=device)
    fusenorm.cross_entropy(logits, labels, label_smoothing=0.5)  # whose plan 1.5 then meets
    with pytest.raises(error, match=f"^{option}: expected"):
        fusenorm.cross_entropy(logits, labels, **{option: value})
