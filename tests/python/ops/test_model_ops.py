"""`qk_norm_rope`, `rope` and `gated_rms_norm`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import contract
import exact
import fusenorm
from support import (
    DTYPES,
    assert_quantized,
    assert_rounded,
    assert_same_bits,
    copies,
    dtypes,
    fp8_specs,
    outputs_and_gradients,
    sample_call,
    tensors,
    widths,
)


@st.composite
def rope_calls(draw, device):
    width = draw(st.one_of(st.sampled_from([64, 80, 128, 256]), widths))
    leading = draw(st.lists(st.integers(1, 3), max_size=4 if width < 500 else 1))
    rotary = draw(st.sampled_from([width, width, width // 2, width // 4])) // 2 * 2
    dtype = draw(dtypes)
    usually_dtype = st.sampled_from([dtype] * 4 + DTYPES)
    broadcast = [draw(st.sampled_from([size, 1])) for size in leading][draw(st.integers(0, 1)) :]
    call = {
        name: draw(tensors((*leading, draw(st.integers(1, 3)), width), dtype, device))
        for name in "qk"
    }
    for name in ("q_weight", "k_weight"):
        heads = call[name[0]].shape[-2:-1] if draw(st.booleans()) else ()
        call[name] = (
            draw(tensors((*heads, width), draw(usually_dtype), device))
            if draw(st.integers(0, 3))
            else None
        )
    call |= {
        name: draw(tensors((*broadcast, rotary), draw(usually_dtype), device))
        for name in ("cos", "sin")
    }
    optional = {
        "interleaved": st.just(True),
        "weight_offset": st.just(1.0),
        "round_before_weight": st.just(True),
    }
    return (
        call
        | {"eps": 0.1 if width < 8 else 1e-5}
        | draw(st.fixed_dictionaries({}, optional=optional))
    )


@st.composite
def gated_calls(draw, device):
    group, slices = (
        draw(st.one_of(st.sampled_from([64, 128, 256]), widths)),
        draw(st.integers(1, 3)),
    )
    shape = (*draw(st.lists(st.integers(1, 4), max_size=4 if group < 500 else 1)), group * slices)
    dtype = draw(dtypes)
    usually_dtype = st.sampled_from([dtype] * 4 + DTYPES)
    call = {
        "x": draw(tensors(shape, dtype, device)),
        "gate": draw(tensors(shape, draw(usually_dtype), device)),
    }
    optional = {
        "weight": usually_dtype.flatmap(lambda dtype: tensors(shape[-1:], dtype, device)),
        "gate_first": st.just(True),
        "round_before_weight": st.just(True),
    }
    call |= {"eps": 0.1 if group < 8 else 1e-5, "group": group if slices > 1 else None}
    return call | draw(st.fixed_dictionaries({}, optional=optional))


@settings(max_examples=100)
@given(data=st.data())
def test_rope_has_the_bits_of_the_contract(kernels, data):
    call = data.draw(rope_calls(kernels.device))
    expected = contract.qk_norm_rope(**call)
    assert_same_bits(fusenorm.qk_norm_rope(**call), expected)
    call["q"].requires_grad_()
    assert_same_bits(fusenorm.qk_norm_rope(**call), expected)


@settings(max_examples=60)
@given(data=st.data(), name=st.sampled_from(["qk_norm_rope", "gated_rms_norm"]))
def test_results_and_gradients_match_float64(target, name, data):
    call = data.draw((rope_calls if name == "qk_norm_rope" else gated_calls)(target.device))
    inputs = [
        key for key, t in call.items() if isinstance(t, torch.Tensor) and key not in ("cos", "sin")
    ]
    for key in data.draw(st.sets(st.sampled_from(inputs), min_size=1)):
        call[key].requires_grad_()

    def joined(module):
        function = getattr(module, name)
        return (lambda **c: torch.cat(function(**c), -2)) if name == "qk_norm_rope" else function

    got = outputs_and_gradients(joined(fusenorm), {**call, "backend": target.backend})
    expected = outputs_and_gradients(joined(exact), exact.widened(call))
    step = torch.finfo(got[0].dtype).eps
    for index, (value, wanted) in enumerate(zip(got, expected, strict=True)):
        # The norm inside is rounded, once or twice. Only native's gate gradient sees that too.
        rounded = index == 0 or (target.backend == "native" and name == "gated_rms_norm")
        assert_rounded(
            value, wanted.detach(), (1e-5 + 2 * step * rounded) * max(1, wanted.abs().max().item())
        )


@pytest.mark.parametrize(
    ("tokens", "heads", "width"), [(700, 24, 64), (40, 5, 100), (0, 3, 8), (3, 0, 8)]
)
def test_weights_for_each_head_act_as_separate_calls(kernels, tokens, heads, width):
    call = sample_call("qk_norm_rope", kernels.device, rows=(tokens,), width=width, gradients=True)
    call["q"] = torch.randn(tokens, heads, width, device=kernels.device, requires_grad=True)
    call["q_weight"] = torch.randn(heads, width, device=kernels.device, requires_grad=True)

    def by_head(q, q_weight, **rest):
        parts = [
            fusenorm.qk_norm_rope(q[:, h : h + 1], q_weight=w, **rest)[0]
            for h, w in enumerate(q_weight)
        ]
        none, k = fusenorm.qk_norm_rope(q[:, :0], q_weight=q_weight.sum(0), **rest)
        return torch.cat([none, *parts], 1), k

    got, expected = (outputs_and_gradients(f, call) for f in (fusenorm.qk_norm_rope, by_head))
    assert_same_bits(got[:2], expected[:2])
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_a_weight_for_each_head_must_have_that_side_s_heads(device):
    call = sample_call("qk_norm_rope", device) | {"k_weight": torch.ones(4, 64, device=device)}
    with pytest.raises(ValueError, match=r"k_weight: expected shape \[2, 64\], got \[4, 64\]"):
        fusenorm.qk_norm_rope(**call)


@pytest.mark.parametrize("name", ["qk_norm_rope", "rope"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_usual_heads(kernels, name, dtype, width, interleaved):
    """On a GPU they have kernels of their own, which a misaligned q does not reach."""
    call = sample_call(name, kernels.device, dtype, (3, 70), width, gradients=True)
    call |= {"cos": call["cos"][:1], "sin": call["sin"][:1], "interleaved": interleaved}
    got = outputs_and_gradients(getattr(fusenorm, name), call)
    shifted = torch.cat([call["q"].new_zeros(1), call["q"].flatten()])[1:].view(call["q"].shape)
    assert_same_bits(got, outputs_and_gradients(getattr(fusenorm, name), call | {"q": shifted}))


@pytest.mark.parametrize("width", [64, 96, 100, 520])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotation_alone(kernels, width, used, interleaved):
    call = sample_call("rope", kernels.device, width=width, gradients=True)
    wide = exact.widened(call)
    got = fusenorm.rope(**call, interleaved=interleaved)
    expected = [exact.embed(wide[key], wide["cos"], wide["sin"], interleaved) for key in "qk"]
    for outputs in (got, expected):
        sum(outputs[index].square().sum() for index in used).backward()
    for index, key in enumerate("qk"):
        assert_rounded(got[index], expected[index].detach(), 1e-6)
        assert (call[key].grad is not None) == (index in used)
        if index in used:
            assert_rounded(call[key].grad, wide[key].grad, 2e-5)


def test_q_and_k_are_read_where_they_lie(kernels):
    packed = torch.randn(2, 5, 8, 128, device=kernels.device).bfloat16()
    q, k, _ = packed.split([4, 2, 2], 2)
    tables = torch.randn(2, 1, 5, 128, device=kernels.device)
    with copies() as made:
        got = fusenorm.qk_norm_rope(q, k, None, None, *tables, backend=kernels.device)
    assert made == []
    assert_same_bits(got, contract.qk_norm_rope(q, k, None, None, *tables, 1e-6))


@pytest.mark.parametrize("heads", [(0, 2), (3, 0), (1, 40)])
def test_any_head_counts(kernels, heads):
    call = sample_call("qk_norm_rope", kernels.device, gradients=True)
    for key, count in zip("qk", heads, strict=True):
        call[key] = torch.randn(6, count, 64, device=kernels.device, requires_grad=True)
    got = outputs_and_gradients(fusenorm.qk_norm_rope, call)
    expected = outputs_and_gradients(exact.qk_norm_rope, exact.widened(call))
    for value, wanted in zip(got, expected, strict=True):
        assert_rounded(value, wanted.detach(), 1e-4)


@settings(max_examples=60)
@given(data=st.data())
def test_the_norm_under_the_gate_has_the_bits_of_the_contract(kernels, data):
    call = data.draw(gated_calls(kernels.device)) | {"gate_first": False}
    x = call["x"] = call["x"].clamp(-2, 2)
    call["gate"] = torch.full_like(x, 64)  # silu(64) is exactly 64
    width = call["group"] or x.shape[-1]
    weights = call["weight"].split(width) if "weight" in call else [None] * 3
    early = call.get("round_before_weight")
    parts = [
        contract.norm("rms_norm", part, call["eps"], weight=weight, round_before_weight=early)[0]
        for part, weight in zip(x.split(width, -1), weights, strict=False)
    ]
    assert_same_bits(fusenorm.gated_rms_norm(**call), torch.cat(parts, -1) * 64)


@settings(max_examples=60)
@given(data=st.data())
def test_fusing_the_cast_into_the_gated_norm_changes_no_bit(target, data):
    call = data.draw(gated_calls(target.device).filter(lambda call: call["x"].shape[-1] < 5000))
    spec = data.draw(fp8_specs(target.device))
    y = fusenorm.gated_rms_norm(**call, backend=target.backend)
    assert_quantized(fusenorm.gated_rms_norm(**call, quant=spec, backend=target.backend), y, spec)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("qk_norm_rope", {"q": torch.ones(64)}, ValueError, r"q: expected shape \[..., heads"),
        (
            "qk_norm_rope",
            {"k": torch.ones(5, 2, 64)},
            ValueError,
            r"k: expected q's shape \[6, 4, 64\]",
        ),
        (
            "qk_norm_rope",
            {"k": torch.ones(6, 2, 64).half()},
            TypeError,
            "k: expected dtype torch.float32",
        ),
        (
            "qk_norm_rope",
            {"k_weight": torch.ones(8)},
            ValueError,
            r"k_weight: expected shape \[64\]",
        ),
        ("qk_norm_rope", {"cos": torch.ones(5, 64)}, ValueError, r"cos: .*broadcasts to \[6\]"),
        ("qk_norm_rope", {"cos": torch.ones(6, 1, 64)}, ValueError, r"cos: .*broadcasts to \[6\]"),
        (
            "qk_norm_rope",
            {"cos": torch.ones(6, 66)},
            ValueError,
            "cos: expected an even width of at most 64",
        ),
        ("qk_norm_rope", {"sin": torch.ones(6, 32)}, ValueError, "sin: expected the width of cos"),
        ("qk_norm_rope", {"sin": None}, TypeError, "sin: expected a tensor"),
        (
            "gated_rms_norm",
            {"gate": torch.ones(6, 32)},
            ValueError,
            r"gate: expected shape \[6, 64\]",
        ),
        ("gated_rms_norm", {"gate": None}, TypeError, "gate: expected a tensor"),
        ("gated_rms_norm", {"group": 48}, ValueError, "group: expected a divisor of 64, got 48"),
        ("gated_rms_norm", {"group": 0}, ValueError, "group: expected at least 1"),
        ("gated_rms_norm", {"group": True}, TypeError, "group: expected an int"),
    ],
)
def test_bad_arguments(device, name, change, error, message):
    change = {
        key: value.to(device) if isinstance(value, torch.Tensor) else value
        for key, value in change.items()
    }
    with pytest.raises(error, match=message):
        getattr(fusenorm, name)(**sample_call(name, device) | change)
