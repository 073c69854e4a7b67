"""The mixers of hybrid models, against their recurrences in float64."""

import itertools

import pytest
import torch

import exact
import fusenorm
from support import MIXERS, assert_same_bits, outputs_and_gradients, seeds_for

RECURRENCES = MIXERS[1:]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
ALLOWED = {F32: 1e-5, F16: 1e-2, BF16: 1e-2}


def call_of(name, device, dtype, lengths, heads=(1, 2), widths=(64, 64), taps=4, state=True):
    """`lengths` is a list for packed sequences, or the batch's shape."""
    packed = isinstance(lengths, list)
    tokens, count = ((1, sum(lengths)), len(lengths)) if packed else (lengths, lengths[0])
    if name == "causal_conv1d":
        call = {"x": torch.randn(*tokens, widths[0]), "weight": torch.randn(widths[0], taps)}
        call |= {"bias": torch.randn(widths[0]), "state": torch.randn(count, taps - 1, widths[0])}
        options, wide = {"activation": "silu"}, ()
    else:
        call = {key: torch.randn(*tokens, heads[0], widths[0]) for key in "qk"}
        call["v"] = torch.randn(*tokens, heads[1], widths[1])
        call["g"] = -0.1 * torch.rand(*tokens, heads[1])
        options, wide = {"scale": 0.3}, ("g", "state")
        if name == "gated_delta_rule":
            call["beta"], options = torch.rand(*tokens, heads[1]), {"normalize_qk": True}
        call["state"] = torch.randn(count, heads[1], *widths)
    call = {
        key: tensor.to(device, F32 if key in wide else dtype).requires_grad_()
        for key, tensor in call.items()
        if state or key != "state"
    }
    if packed:
        borders = [0, *itertools.accumulate(lengths)]
        call["cu_seqlens"] = torch.tensor(borders, dtype=torch.int32, device=device)
    return call | options


def errors_of(name, target, call, part=slice(None)):
    """By name, in the norm of each result and gradient. `part` picks the results that count."""
    ours, theirs = getattr(fusenorm, name), getattr(exact, name)
    got = outputs_and_gradients(lambda **c: ours(**c, backend=target.backend)[part], call)
    expected = outputs_and_gradients(lambda **c: theirs(**c)[part], exact.widened(call))
    names = [
        *["y", "final state"][part],
        *(k for k in call if getattr(call[k], "requires_grad", 0)),
    ]
    norms = {key: max(t.norm().item(), 1e-30) for key, t in zip(names, expected, strict=True)}
    if "g" in norms:
        norms["g"] = max(norms["g"], norms["v"])
    assert [t.shape for t in got] == [t.shape for t in expected]
    pairs = zip(names, got, expected, strict=True)
    return {key: (a.cpu().double() - b).norm().item() / norms[key] for key, a, b in pairs}


def assert_is_the_recurrence(name, target, call, part=slice(None)):
    allowed = ALLOWED[next(iter(call.values())).dtype]
    errors = errors_of(name, target, call, part)
    assert not {key: error for key, error in errors.items() if not error <= allowed}


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize(("dtype", "widths"), [(F32, (12, 7)), (BF16, (64, 64))])
def test_no_state_crosses_the_border_of_a_packed_sequence(target, name, dtype, widths):
    call = call_of(name, target.device, dtype, [1, 2, 63, 0, 65], (1, 1), widths)
    assert_is_the_recurrence(name, target, call)


@pytest.mark.parametrize("name", RECURRENCES)
@pytest.mark.parametrize(
    ("dtype", "tokens", "heads", "widths"),
    [
        (BF16, (1, 130), (1, 2), (128, 128)),
        (F16, (2, 20), (2, 2), (128, 64)),
        (F16, (1, 70), (1, 3), (64, 64)),
        (BF16, (2, 1), (2, 4), (128, 128)),
        (F32, (2, 1), (1, 2), (37, 44)),
        (F16, (1, 1), (1, 1), (64, 8)),
        (F32, (2, 3), (2, 4), (256, 70)),
        (BF16, (1, 4), (1, 1), (5, 256)),
    ],
)
def test_widths_and_grouped_heads(gpu, name, dtype, tokens, heads, widths):
    call = call_of(name, gpu.device, dtype, tokens, heads, widths, state=tokens[0] > 1)
    assert_is_the_recurrence(name, gpu, call)


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_state_of_several_slices_without_normalising(target, name):
    call = call_of(name, target.device, F32, (2, 3), (2, 4), (130, 70))
    call["k"].data /= 12
    call |= {"normalize_qk": False, "scale": 2.0} if "beta" in call else {}
    assert_is_the_recurrence(name, target, call)


@pytest.mark.parametrize("name", RECURRENCES)
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("decay", ["none", "-30", "-1000 once", "-inf once"])
def test_extreme_decays(gpu, name, dtype, decay):
    call = call_of(name, gpu.device, dtype, (1, 70), (1, 1), (8, 8) if dtype == F32 else (64, 64))
    if "once" in decay:
        call["g"].data[0, 9] = float(decay.split()[0])
    else:
        call["g"].data.fill_(0 if decay == "none" else -30)
    assert_is_the_recurrence(name, gpu, call)


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_strong_decay_leaves_g_s_small_gradient_its_own_digits(kernels, name):
    call = call_of(name, kernels.device, F32, (1, 20), (1, 1), (8, 8))
    call["g"].data -= 10
    got, expected = (
        torch.autograd.grad(function(**given)[0].sum(), given["g"])[0].cpu().double()
        for function, given in (
            (getattr(fusenorm, name), call),
            (getattr(exact, name), exact.widened(call)),
        )
    )
    assert (got - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize(
    ("dtype", "decay"), [(F32, 0), (F32, 1), (F16, 0.1), (BF16, 0), (BF16, 0.1), (BF16, 1)]
)
def test_the_same_key_overwritten_again_and_again(gpu, dtype, decay):
    widths = (8, 8) if dtype == F32 else (64, 64)
    call = call_of("gated_delta_rule", gpu.device, dtype, (1, 128), (1, 1), widths, state=False)
    call["k"].data[:] = call["k"].data[:, :1].clone()
    call["beta"].data.fill_(1)
    call["g"].data *= decay
    assert_is_the_recurrence("gated_delta_rule", gpu, call)


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_state_beyond_the_range_of_float16(gpu, name):
    call = call_of(name, gpu.device, F16, [3, 2], (2, 4))
    call["state"].data[1, 3, 0, 0] = 1e5
    call["q"].data[..., 0] /= 100
    call["k"].data[..., 0] /= 100
    call["g"].data -= 3  # so that all the gradients fit
    assert_is_the_recurrence(name, gpu, call)


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("part", [slice(0, 1), slice(1, 2)])
def test_only_one_result_has_a_gradient(kernels, name, part):
    call = call_of(name, kernels.device, BF16, (1, 2), (1, 1))
    for key in {"q", "weight", "bias"} & call.keys() if part.start else ():
        call[key].requires_grad_(False)  # the final state does not depend on it
    assert_is_the_recurrence(name, kernels, call, part)


@pytest.mark.parametrize(
    ("dtype", "channels", "taps"), [(F16, 136, 4), (BF16, 8, 3), (F32, 4, 1), (F32, 35, 8)]
)
def test_convolutions_of_every_kind(target, dtype, channels, taps):
    call = call_of("causal_conv1d", target.device, dtype, (2, 133), widths=(channels,), taps=taps)
    call["activation"] = "silu" if taps > 3 else None
    if taps < 4:
        del call["bias"], call["state"]
    assert_is_the_recurrence("causal_conv1d", target, call)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_the_convolution_as_training_calls_it(kernels, dtype):
    """Runs of 32 tokens have a walk of their own if three more tokens follow them."""
    call = call_of("causal_conv1d", kernels.device, dtype, [34, 35, 140], widths=(8,), state=False)
    assert_is_the_recurrence("causal_conv1d", kernels, call, slice(0, 1))


@pytest.mark.parametrize("name", MIXERS)
@torch.no_grad()
def test_a_sequence_may_be_cut_into_calls_and_rolled_back(target, name):
    call = call_of(name, target.device, BF16, (1, 70), (1, 1))
    function = getattr(fusenorm.ops, name).backends[target.backend or target.device].run
    whole, parts, state = function(**call), [], call["state"]
    for start, end in itertools.pairwise([0, 1, 2, 67, 70]):
        cut = {k: call[k][:, start:end] for k in call.keys() & {"x", "q", "k", "v", "g", "beta"}}
        given, before = state, state.clone()
        y, state = function(**call | cut | {"state": given})
        assert_same_bits(given, before)
        parts.append(y)
    got = torch.cat(parts, 1), state
    if name == "causal_conv1d" and not target.backend:
        assert_same_bits(got, whole)
    for a, b in zip(got, whole, strict=True):
        assert (a.float() - b.float()).norm() <= 1e-2 * b.float().norm()


@pytest.mark.parametrize("name", MIXERS)
def test_a_neighbour_full_of_nans_and_a_layout_change_no_bit(kernels, name):
    call = call_of(name, kernels.device, BF16, [5, 30], (1, 1))
    function = getattr(fusenorm, name)
    expected = outputs_and_gradients(function, call)
    for key in call.keys() & {"x", "q", "k", "v", "g", "beta"}:
        misaligned = call[key].new_empty(call[key].numel() + 1)[1:].view(call[key].shape)
        misaligned.copy_(call[key].detach())[:, 5:] = torch.nan
        call[key] = misaligned.requires_grad_()

    def first(results):
        return [t[0, :5] if len(t) == 1 else t[0] for t in results if len(t) <= 2]

    assert_same_bits(first(outputs_and_gradients(function, call)), first(expected))


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_head_gives_the_same_bits_however_busy_the_gpu_is(gpu, name):
    """Few heads are shared among more blocks and warps. The emulator has one multiprocessor."""
    heads, tokens, width = (150, 300, 128) if gpu.device == "cuda" else (2, 70, 64)
    call = call_of(name, gpu.device, BF16, (1, tokens), (heads, heads), (width, width))
    inputs = {key: t for key, t in call.items() if isinstance(t, torch.Tensor)}

    def last_head(count):
        cut = {k: t[:, -count:] if k == "state" else t[:, :, -count:] for k, t in inputs.items()}
        y, state = getattr(fusenorm, name)(**call | cut)
        results = y[:, :, -1], state[:, -1]
        *others, dstate = torch.autograd.grad(results, [*inputs.values()], seeds_for(results))
        return *results, dstate[:, -1], *(t[:, :, -1] for t in others)

    assert_same_bits(last_head(1), last_head(heads))


def test_an_infinity_leaves_the_convolution_with_its_last_tap(target):
    x = torch.ones(1, 6, 8, device=target.device)
    x[0, 1] = torch.inf
    y, _ = fusenorm.causal_conv1d(x, x.new_ones(8, 2), backend=target.backend)
    assert y[0, :, 0].tolist() == [1, torch.inf, torch.inf, 2, 2, 2]


def borders(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "key", "value", "error"),
    [
        ("causal_conv1d", "x", torch.ones(3, 8), ValueError),
        ("causal_conv1d", "weight", torch.ones(8, 9), ValueError),
        ("causal_conv1d", "weight", torch.ones(7, 4), ValueError),
        ("causal_conv1d", "activation", "gelu", ValueError),
        ("causal_conv1d", "state", torch.ones(2, 4, 8), ValueError),
        ("causal_conv1d", "state", torch.ones(2, 3, 8, dtype=BF16), TypeError),
        ("causal_conv1d", "cu_seqlens", borders(0, 1, 3, dtype=torch.int64), TypeError),
        ("causal_conv1d", "cu_seqlens", borders(0), ValueError),
        ("causal_conv1d", "cu_seqlens", borders(0, 1, 2), ValueError),
        ("gated_scan", "cu_seqlens", borders(0, 4, 3), ValueError),
        ("gated_scan", "q", torch.ones(1, 3, 2, 257), ValueError),
        ("gated_scan", "k", torch.ones(1, 3, 2, 8, dtype=BF16), TypeError),
        ("gated_scan", "v", torch.ones(1, 3, 3, 8), ValueError),
        ("gated_scan", "g", torch.ones(1, 3, 2), ValueError),
        ("gated_scan", "scale", None, TypeError),
        ("gated_delta_rule", "beta", None, TypeError),
        ("gated_delta_rule", "normalize_qk", 1, TypeError),
        ("gated_delta_rule", "state", torch.ones(2, 4, 8, 8, dtype=BF16), TypeError),
        ("gated_delta_rule", "state", torch.ones(1, 4, 8, 8), ValueError),
    ],
)
def test_a_bad_argument_is_named(name, key, value, error):
    call = call_of(name, "cpu", F32, [1, 2], (2, 4), (8, 8))
    getattr(fusenorm, name)(**call)  # so that a plan exists
    with pytest.raises(error, match=f"^{key}: expected"):
        getattr(fusenorm, name)(**call | {key: value})
