"""The losses that take a linear layer: their chunks, their memory and their upstream gradients."""

import collections
import contextlib

import pytest
import torch
from torch.nn import functional
from torch.utils import _pytree as pytree

import exact
import fusenorm
from fusenorm._base import streams
from fusenorm._bench.timing import peak_bytes
from fusenorm._ops.loss import linear_loss
from support import assert_near, assert_same_bits, outputs_and_gradients, trainable

BOTH = ["linear_cross_entropy", "linear_log_probs"]
OPTIONS = {"logit_scale": 1.5, "softcap": 4.0, "temperature": 0.7, "ignore_index": 3}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(linear_loss, "_CHUNKS", {"other": (128, 0)})


def make(device, tokens=(3, 100), dtype=torch.float32, classes=50, width=16):
    call = {
        "x": torch.randn(*tokens, width),
        "weight": torch.randn(classes, width) / width**0.5,
        "bias": torch.randn(classes),
    }
    call = {key: tensor.to(device, dtype).requires_grad_() for key, tensor in call.items()}
    return call | {"labels": torch.randint(classes, tokens, device=device)}


def unfused(x, weight, labels, bias=None, **options):
    logits = functional.linear(x, weight, bias).float()
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def assert_matches_float64(function, name, call):
    got = outputs_and_gradients(function, call)
    expected = outputs_and_gradients(getattr(exact, name), exact.widened(call))
    for value, wanted in zip(got, expected, strict=True):
        assert_near({0: value}, {0: wanted}, 2e-6)


def products(function):
    with torch.autograd.profiler.profile() as profile:
        function()
    names = collections.Counter(event.name for event in profile.function_events)
    return names["aten::mm"] + names["aten::addmm"]


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, options) for name in BOTH for options in ({}, OPTIONS)]
    + [
        (BOTH[0], {"reduction": reduction, "label_smoothing": 0.1, "z_loss": 0.01})
        for reduction in ("none", "sum", "mean")
    ],
)
def test_chunks_add_up_to_float64(target, name, options):
    call = make(target.device)
    call["labels"].view(-1)[120:260] = options.get("ignore_index", -100)  # all of one chunk
    function = getattr(fusenorm.ops, name).backends[target.backend or target.device].run
    assert_matches_float64(function, name, call | options)


@pytest.mark.parametrize("tokens", [0, 1, 128, 129, 1000, 1025])
@pytest.mark.parametrize(("long", "size"), [(False, 128), (True, 256)])
def test_the_chunks_cover_the_tokens(tokens, long, size):
    parts = linear_loss.chunks(tokens, 50, torch.device("cpu"), long)
    assert [index for part in parts for index in range(tokens)[part]] == list(range(tokens))
    assert len(parts) == max(1, -(-tokens // size))


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradients_products_side_by_side_give_the_same_bits(device, monkeypatch, name, dtype):
    function, call = getattr(fusenorm, name), make(device, dtype=dtype)
    aside, launches = streams.aside, []

    def late(device, launch):
        launches.append(launch)
        if device.type != "cuda":
            return contextlib.nullcontext(launch())
        # Whoever fails to wait then reads unwritten memory.
        return aside(device, lambda: (torch.cuda._sleep(2_000_000), launch()))

    with monkeypatch.context() as patch:
        patch.setattr(streams, "_LEAST", {device: 0})
        patch.setattr(streams, "aside", late)
        got = outputs_and_gradients(function, call)
    assert len(launches) == 3
    assert_same_bits(got, outputs_and_gradients(function, call))


def test_the_logits_are_those_of_linear(device):
    x, weight, bias, labels = make(device, (100,), torch.bfloat16).values()
    expected = fusenorm.log_probs(functional.linear(x, weight, bias), labels)
    assert_same_bits(fusenorm.linear_log_probs(x, weight, labels, bias), expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_many_chunks_are_as_accurate_as_one_product(device, dtype, reduction):
    call = make(device, (8192,), dtype) | {"reduction": reduction}
    slopes = outputs_and_gradients(exact.linear_cross_entropy, exact.widened(call))[1:]
    ours, theirs = (
        outputs_and_gradients(f, call)[1:] for f in (fusenorm.linear_cross_entropy, unfused)
    )
    for got, other, slope in zip(ours, theirs, slopes, strict=True):
        assert got.dtype == dtype
        assert (got.cpu() - slope).norm() <= 1.25 * (other.cpu() - slope).norm()


@pytest.mark.parametrize("name", BOTH)
def test_autocast_narrows_the_product_and_no_gradient(device, name):
    call, function = make(device), getattr(fusenorm, name)
    with torch.autocast(device, torch.bfloat16):
        got = outputs_and_gradients(function, call)
    narrow = {k: t.detach().bfloat16().requires_grad_() for k, t in call.items() if k != "labels"}
    expected = outputs_and_gradients(function, call | narrow)
    assert_same_bits(got[:-3], expected[:-3])
    assert {gradient.dtype for gradient in got[-3:]} == {torch.float32}
    assert_near(dict(enumerate(got[-3:])), dict(enumerate(expected[-3:])), 2**-8)
    assert (got[-2] != got[-2].bfloat16()).float().mean() > 0.9
    with pytest.raises(TypeError, match=r"weight: expected dtype torch\.bfloat16"):
        function(**call | {"x": narrow["x"]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_backward_pass_scales_the_gradient_once(device, dtype):
    call = make(device, dtype=dtype)
    loss, inputs = fusenorm.linear_cross_entropy(**call), trainable(call)
    whole = torch.autograd.grad(loss, inputs, retain_graph=True)
    for keeps in (True, True, False):
        quarter = torch.autograd.grad(loss * 0.25, inputs, retain_graph=keeps)
        assert_same_bits([4 * gradient for gradient in quarter], whole)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(loss, inputs)


def test_an_upstream_factor_is_not_rounded_to_the_gradient_s_dtype(device):
    call, factor = make(device, dtype=torch.bfloat16), 1 + 2**-8
    whole, scaled = (
        torch.autograd.grad(fusenorm.linear_cross_entropy(**call) * each, call["x"])[0]
        for each in (1.0, factor)
    )
    assert_same_bits(scaled, (whole.float() * factor).bfloat16())


def test_float16_under_a_grad_scaler(device):
    call = make(device, (512,), classes=4000)
    gradients = []
    for function in (fusenorm.linear_cross_entropy, unfused):
        with torch.autocast(device, torch.float16):
            loss = torch.amp.GradScaler(device, init_scale=65536.0).scale(function(**call))
        gradients.append(torch.autograd.grad(loss, trainable(call)))
    wide = exact.widened(call)
    slopes = torch.autograd.grad(65536 * exact.linear_cross_entropy(**wide), trainable(wide))
    for got, other, slope in zip(*gradients, slopes, strict=True):
        assert (got.cpu() - slope).norm() <= 1.25 * (other.cpu() - slope).norm()


@pytest.mark.parametrize("classes", [72, 32000, 151936])
@pytest.mark.parametrize(
    ("label", "others", "every"),
    [
        (None, None, None),
        (40.0, None, None),
        (40.0, 40.0, None),
        (None, -torch.inf, None),
        (-torch.inf, None, None),
        (None, None, -torch.inf),
        (torch.inf, None, None),
        (None, torch.inf, None),
        (None, torch.nan, None),
        (None, None, 1e30),
    ],
)
def test_one_pass_over_hard_logits_agrees_with_two(kernels, classes, label, others, every):
    logits = 3 * torch.randn(classes) if every is None else torch.full([classes], every)
    for place, value in ((classes - 3, label), (slice(5, -8, 7), others)):
        logits[place] = logits[place] if value is None else value
    logits = logits.to(kernels.device, torch.bfloat16).requires_grad_()
    labels = torch.tensor([classes - 3, -100], device=kernels.device)
    x, weight = logits.new_zeros(2, 8), logits.new_zeros(classes, 8)
    options = {"temperature": 0.7, "z_loss": 0.0 if label or every else 0.01}
    one = fusenorm.linear_cross_entropy(x, weight, labels, logits, **options)
    two = fusenorm.cross_entropy(logits.expand(2, -1), labels, **options)
    # A confident token's loss is about exp(-50), and a last place of that exponent is 4e-6.
    torch.testing.assert_close(one, two, rtol=1e-5, atol=0, equal_nan=True)
    gradients = [torch.autograd.grad(loss, logits)[0] for loss in (one, two)]
    torch.testing.assert_close(*gradients, rtol=2**-7, atol=1e-37, equal_nan=True)


def test_every_label_ignored(device):
    call = make(device)
    call["labels"].fill_(-100)
    loss, *gradients = outputs_and_gradients(fusenorm.linear_cross_entropy, call)
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    ("name", "frozen", "expected"),
    [
        (BOTH[0], (), 3),
        (BOTH[0], ("weight",), 2),
        (BOTH[0], ("x", "weight"), 1),
        (BOTH[1], (), 4),
        (BOTH[1], ("weight",), 3),
    ],
)
def test_only_the_needed_products_run(device, name, frozen, expected):
    call, function = make(device, (256,)), getattr(fusenorm, name)
    call |= {key: call[key].detach() for key in frozen}
    assert products(lambda: outputs_and_gradients(function, call)) == 2 * expected
    assert products(torch.no_grad()(lambda: function(**call))) == 2


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("classes", [100, 4000])
def test_ten_times_the_tokens_add_only_x_s_gradient_and_a_few_numbers(device, name, classes):
    def peak(tokens):
        call = make(device, (tokens,), classes=classes, width=256)

        def step():
            pytree.tree_leaves(getattr(fusenorm, name)(**call))[0].sum().backward()

        return peak_bytes(step, torch.device(device))

    few, many = peak(256), peak(2560)
    assert few > 256 * 256 * 4
    assert many - few <= (2560 - 256) * (256 * 4 + 64)


def kept_bytes(function, call):
    """For backward, beyond the arguments themselves."""
    own = {tensor.untyped_storage().data_ptr() for tensor in call.values()}
    storages = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: storages.append(t.untyped_storage()) or t, lambda t: t
    ):
        function(**call)
    return sum({s.data_ptr(): s.nbytes() for s in storages if s.data_ptr() not in own}.values())


@pytest.mark.parametrize("tokens", [16, 64, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "autocast"])
def test_few_tokens_keep_no_more_than_the_plain_loss_for_as_many_products(device, tokens, dtype):
    def plain(x, weight, labels, bias):
        logits = functional.linear(x, weight, bias)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    casts = dtype == "autocast"
    call = make(device, (2, tokens // 2), torch.float32 if casts else dtype, 1000, 64)
    ours, plain = map(
        torch.autocast(device, torch.bfloat16, casts), (fusenorm.linear_cross_entropy, plain)
    )
    # Ours may hold x's gradient and the bias's too, and a few numbers for each token.
    assert kept_bytes(ours, call) <= kept_bytes(plain, call) + 4 * (tokens * 68 + 1000)
    uncounted = (
        dtype != torch.float32 and device == "cpu"
    )  # its product into float32 is an `addmm_`
    assert products(lambda: outputs_and_gradients(ours, call)) == 3 - uncounted
    if dtype == torch.float32:
        assert_matches_float64(ours, "linear_cross_entropy", call | OPTIONS)
    loss, leaves = ours(**call), [call["x"], call["weight"], call["bias"]]
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert_same_bits(torch.autograd.grad(loss, leaves), first)


def test_native_keeps_no_logits_either():
    call, sizes = make("cpu", (1024,), classes=500), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        fusenorm.linear_cross_entropy(**call, backend="native")
    assert sum(sizes) < 1024 * 500 / 4


def test_an_exported_program_computes_no_gradient_ahead(device):
    class Head(torch.nn.Linear):
        def forward(self, x, labels):
            return fusenorm.linear_cross_entropy(x, self.weight, labels, self.bias)

    x, *_, labels = make(device, (256,)).values()
    exported = torch.export.export(Head(16, 50, device=device), (x, labels)).module()
    assert products(lambda: exported(x, labels)) == 2


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("tokens", [(3, 100), (12,)], ids=["in chunks", "kept"])
def test_an_odd_vocabulary_is_padded_for_the_products(device, name, tokens, monkeypatch):
    monkeypatch.setattr(linear_loss, "_PADS_FROM", {device: 1})
    call = make(device, tokens, classes=51) | OPTIONS
    call |= {"label_smoothing": 0.1} if name == BOTH[0] else {}
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        outputs_and_gradients(getattr(fusenorm, name), call)
    matmuls = [e for e in profile.function_events if e.name in ("aten::mm", "aten::addmm")]
    sizes = {size for event in matmuls for shape in event.input_shapes for size in shape}
    assert sizes & {51, 52} == {52}
    assert_matches_float64(getattr(fusenorm, name), name, call)
