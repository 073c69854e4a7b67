"""Routing, permuting, combining, and the whole block of experts."""

import functools
import io
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import exact
import fusenorm
from fusenorm import Fp8, Routing
from fusenorm._ops.products import grouped as moe_products
from support import (
    DTYPES,
    assert_near,
    assert_quantized,
    assert_rounded,
    assert_same_bits,
    dtypes,
    fp8_specs,
    outputs_and_gradients,
    sample_call,
    tensors,
    widths,
)

EXPERTS = 4
ROUTINGS = {
    "an idle expert": [[0, 3], [3, 1], [1, 0]],
    "one expert takes all": [[2], [2], [2]],
    "ids out of range": [[-1, 1], [EXPERTS, 0], [-1, 2**40], [3, -(2**40)]],
    "no id in range": [[EXPERTS, -1], [EXPERTS, EXPERTS]],
    "one expert twice": [[1, 1, 2], [0, 3, 0]],
}
GPT_OSS = {"limit": 1.5, "alpha": 1.702, "up_offset": 1.0, "interleaved": True}


@st.composite
def routings(draw, device):
    experts = draw(st.sampled_from([1, 3, 40]))
    shape = *draw(st.lists(st.integers(1, 5), max_size=2)), draw(st.sampled_from([1, 2, 3, 9]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    spare = draw(st.sampled_from([0, 1]))
    ids = torch.randint(-spare, experts + spare, shape, generator=generator)
    return fusenorm.moe_route(ids.to(device), experts)


def block(ids, device, dtype=torch.float32, biases=True, transposed=False, width=24):
    ids = torch.as_tensor(ids, device=device)
    shapes = {"x": (len(ids), width), "weights": ids.shape}
    shapes |= {"gate_up": (EXPERTS, 32, width), "down": (EXPERTS, width, 16)}
    shapes |= {"gate_up_bias": (EXPERTS, 32), "down_bias": (EXPERTS, width)} if biases else {}
    call = {name: torch.randn(shape, device=device, dtype=dtype) for name, shape in shapes.items()}
    for name in ("gate_up", "down"):
        call[name] = (call[name].mT.contiguous().mT if transposed else call[name]) / 4
    return {name: tensor.requires_grad_() for name, tensor in call.items()} | {"expert_ids": ids}


def assert_block_is_right(call, allowed, gate=None, **options):
    got = outputs_and_gradients(fusenorm.moe_experts, call | options)
    expected = outputs_and_gradients(exact.moe_experts, exact.widened(call) | {"gate": gate})
    assert_near(dict(enumerate(got)), dict(enumerate(expected)), allowed)
    return got


@pytest.fixture
def dirty_memory():
    """PyTorch then fills each new tensor with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize(
    ("tokens", "k", "experts"), [(1, 8, 128), (77, 3, 5), (1100, 4, 3), (9, 1, 1)]
)
def test_rows_go_by_expert_then_token_then_choice(target, dtype, tokens, k, experts):
    ids = torch.randint(-1, experts + 1, (tokens, k), dtype=dtype)
    routing = fusenorm.moe_route(ids.to(target.device), experts, backend=target.backend)
    chosen = sorted((e, t, j) for (t, j), e in np.ndenumerate(ids.numpy()) if 0 <= e < experts)
    rows = torch.full((tokens, k), -1, dtype=torch.int32)
    for row, (_, token, choice) in enumerate(chosen):
        rows[token, choice] = row
    ends = [sum(entry[0] <= expert for entry in chosen) for expert in range(experts)]
    assert isinstance(routing, Routing)
    assert_same_bits(routing, (rows, torch.tensor(ends, dtype=torch.int32)))


@settings(max_examples=60)
@given(data=st.data())
def test_combine_has_the_bits_of_the_contract(target, data):
    routing, width = data.draw(routings(target.device)), data.draw(widths)
    y = data.draw(tensors((routing.rows.numel(), width), data.draw(dtypes), target.device))
    weights = data.draw(st.none() | tensors(routing.rows.shape, data.draw(dtypes), target.device))
    rows, values = routing.rows.cpu().numpy(), y.float().cpu().numpy()
    factors = np.ones(rows.shape, "f") if weights is None else weights.float().cpu().numpy()
    total = np.zeros((*rows.shape[:-1], width), "f")
    for slot, row in np.ndenumerate(rows):
        if row >= 0:
            total[slot[:-1]] += factors[slot] * values[row]
    got = fusenorm.moe_combine(y, routing, weights, backend=target.backend)
    assert_same_bits(got, torch.from_numpy(total).to(y.dtype))


@settings(max_examples=60)
@given(data=st.data())
def test_permute_and_both_gradients_match_float64(target, data):
    routing, width, dtype = map(data.draw, (routings(target.device), widths, dtypes))

    def draw(*shape):
        return data.draw(tensors(shape, dtype, target.device)).requires_grad_()

    calls = {
        "moe_permute": {"x": draw(*routing.rows.shape[:-1], width)},
        "moe_combine": {
            "y": draw(routing.rows.numel(), width),
            "weights": draw(*routing.rows.shape),
        },
    }
    for name, call in calls.items():
        call["routing"] = routing
        got = outputs_and_gradients(getattr(fusenorm, name), call | {"backend": target.backend})
        expected = outputs_and_gradients(getattr(exact, name), exact.widened(call))
        for value, wanted in zip(got, expected, strict=True):
            assert_rounded(value, wanted.detach(), 4e-6 * width**0.5)


@settings(max_examples=60)
@given(data=st.data())
def test_a_quantised_permute_has_the_bits_of_a_cast(target, data):
    routing, spec = data.draw(routings(target.device)), data.draw(fp8_specs(target.device))
    shape = *routing.rows.shape[:-1], data.draw(st.sampled_from([7, 128, 200, 1024]))
    x = data.draw(tensors(shape, data.draw(dtypes), target.device))
    got = fusenorm.moe_permute(x, routing, quant=spec, backend=target.backend)
    assert_quantized(got, fusenorm.moe_permute(x, routing), spec)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [7, 128, 1024, 300_032])
@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_unused_rows_are_zero_in_fp8(kernels, dtype, width, format):
    routing = fusenorm.moe_route(torch.tensor([[-1, 0], [1, -1]], device=kernels.device), 1)
    x = torch.ones(2, width, device=kernels.device, dtype=dtype)
    scale = torch.ones(1, device=kernels.device)
    for options in ({"group": None}, {"scale": scale}, *[{"group": 32}] * (width % 32 == 0)):
        got = fusenorm.moe_permute(x, routing, quant=fusenorm.Fp8(format=format, **options))
        used = got.data.view(torch.uint8).any(1)
        assert used.tolist() == [True, False, False, False]


def test_nan_in_what_is_skipped_reaches_nothing(target):
    ids = torch.tensor(ROUTINGS["ids out of range"], device=target.device)
    routing = fusenorm.moe_route(ids, EXPERTS)
    y, weights = (torch.randn(8, n, device=target.device) for n in (40, 1))
    call = {"y": y.requires_grad_(), "weights": weights.view(4, 2).requires_grad_()}
    call |= {"routing": routing, "backend": target.backend}
    expected = outputs_and_gradients(fusenorm.moe_combine, call)
    call["y"].data[3:] = call["weights"].data[routing.rows < 0] = torch.nan
    assert_same_bits(outputs_and_gradients(fusenorm.moe_combine, call), expected)
    assert not expected[1][3:].any()

    x = torch.randn(4, 40, device=target.device, requires_grad=True)
    permuted = fusenorm.moe_permute(x, routing, backend=target.backend)
    assert torch.autograd.grad(permuted, x, y.detach())[0].isfinite().all()


def test_a_routing_that_points_past_the_rows_is_skipped_there(target):
    rows = torch.tensor([[0, 2**31 - 1], [4, -7]], dtype=torch.int32, device=target.device)
    routing = Routing(rows, rows.new_tensor([1]))
    y = torch.randn(4, 40, device=target.device)
    permuted = fusenorm.moe_permute(y[:2], routing, backend=target.backend)
    assert torch.equal(permuted, torch.cat([y[:1], 0 * y[1:]]))
    assert torch.equal(fusenorm.moe_combine(y, routing, backend=target.backend), permuted[:2])


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("kind", ROUTINGS)
@pytest.mark.parametrize("biases", [False, True])
def test_the_block_with_hard_routings(target, kind, biases):
    call = block(ROUTINGS[kind], target.device, biases=biases)
    _, _, _, *parameters = assert_block_is_right(call, 1e-5, backend=target.backend)
    for expert in set(range(EXPERTS)) - set(call["expert_ids"].flatten().tolist()):
        assert not any(gradient[expert].any() for gradient in parameters)


@pytest.mark.parametrize(("tokens", "width"), [(0, 24), (3, 0)])
def test_the_block_on_nothing(target, tokens, width):
    call = block(torch.zeros(tokens, 2, dtype=torch.int64), target.device, width=width)
    y, *gradients = outputs_and_gradients(fusenorm.moe_experts, call | {"backend": target.backend})
    assert y.shape == (tokens, width)
    assert_same_bits(gradients, [torch.zeros_like(t) for t in list(call.values())[:-1]])
    routing = fusenorm.moe_route(call["expert_ids"], EXPERTS, backend=target.backend)
    assert routing.offsets.tolist() == [2 * tokens] * EXPERTS


@pytest.mark.parametrize(("dtype", "allowed"), list(zip(DTYPES, [1e-5, 2e-3, 2e-2], strict=True)))
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tokens", [1, 50])
def test_gpt_oss_s_block_repeats_its_bits(kernels, dtype, allowed, transposed, tokens):
    call = block(torch.randint(EXPERTS, (tokens, 3)), kernels.device, dtype, transposed=transposed)
    options = GPT_OSS | {"limit": 70.0}  # rounding moves a value across a clamp that it reaches
    ours = functools.partial(fusenorm.silu_and_mul, **options)
    gate = functools.partial(exact.activation, "silu_and_mul", **options)
    got = assert_block_is_right(call, allowed, gate, activation=ours)
    assert_same_bits(outputs_and_gradients(fusenorm.moe_experts, call | {"activation": ours}), got)
    assert got[3].stride() == call["gate_up"].stride()


@pytest.mark.usefixtures("dirty_memory")
def test_an_activation_with_a_parameter_sees_no_unwritten_row(target):
    call = block(ROUTINGS["ids out of range"], target.device, biases=False)
    call["slope"] = torch.randn(16, device=target.device, requires_grad=True)

    def ours(slope, **call):
        return fusenorm.moe_experts(
            **call, activation=lambda r: r[:, ::2] * slope, backend=target.backend
        )

    def reference(slope, **call):
        return exact.moe_experts(**call, gate=lambda rows: rows[:, ::2] * slope)

    got, expected = (
        outputs_and_gradients(ours, call),
        outputs_and_gradients(reference, exact.widened(call)),
    )
    assert_near(dict(enumerate(got)), dict(enumerate(expected)), 1e-5)


def test_the_block_follows_autocast(device):
    call = block(torch.randint(EXPERTS, (30, 2)), device)
    with torch.autocast(device, torch.bfloat16):
        y, *gradients = assert_block_is_right(call, 2e-2)
    assert y.dtype == torch.bfloat16
    assert {gradient.dtype for gradient in gradients} == {torch.float32}


def test_the_block_runs_our_kernels_and_keeps_no_permuted_tokens(device):
    def kept(call):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.shape), id):
            fusenorm.moe_experts(**call)
        return [size for size in sizes if size[0] == 60]

    call = block(torch.randint(EXPERTS, (30, 2)), device, biases=False)
    with fusenorm.trace() as calls:
        trained = kept(call)
    steps = ["moe_experts", "moe_route", "moe_permute", "silu_and_mul", "moe_combine"]
    assert [(c.op, c.backend) for c in calls] == [(step, device) for step in steps]
    assert trained == [(60, 32)]  # the first product
    call["down_bias"] = torch.zeros(EXPERTS, 24, device=device)
    assert len(kept(call)) == 3
    assert len(kept(call | {name: call[name].detach() for name in ("gate_up", "down")})) == 2


def test_the_tokens_may_be_overwritten_before_backward(device):
    call = block(torch.randint(EXPERTS, (30, 2)), device)
    expected = torch.autograd.grad(fusenorm.moe_experts(**call).sum(), call["gate_up"])
    x = call["x"].clone()
    x += fusenorm.moe_experts(**call | {"x": x})
    assert_same_bits(torch.autograd.grad(x.sum(), call["gate_up"]), expected)


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize(("dtype", "allowed"), list(zip(DTYPES, [1e-5, 2e-3, 2e-2], strict=True)))
@pytest.mark.parametrize("name", ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_gradients_that_keep_less_are_right(kernels, dtype, allowed, name, transposed):
    ids = torch.randint(-1, EXPERTS, (50, 3))
    call = block(ids, kernels.device, dtype, biases=False, transposed=transposed)
    call["weights"].data[::3, 0] = 0  # which still has a gradient
    # Rounding moves a value across a clamp that it reaches.
    limit = 1.0 if dtype == torch.float32 else None
    ours = functools.partial(getattr(fusenorm, name), limit=limit, up_offset=0.0)
    gate = functools.partial(exact.activation, name, limit=limit)
    assert "GatedCombine" in fusenorm.moe_experts(**call, activation=ours).grad_fn.name()
    got = assert_block_is_right(call, allowed, gate, activation=ours)
    assert_same_bits(outputs_and_gradients(fusenorm.moe_experts, call | {"activation": ours}), got)
    assert got[4].stride() == call["down"].stride()
    with torch.no_grad():
        assert_same_bits(fusenorm.moe_experts(**call, activation=ours), got[0])


def test_inference_frees_the_first_product_before_the_second(device, monkeypatch):
    linear, results, alive = moe_products.linear, [], []

    def watched(*arguments):
        alive.append([result() is not None for result in results])
        rows = linear(*arguments)
        results.append(weakref.ref(rows))
        return rows

    monkeypatch.setattr(moe_products, "linear", watched)
    with torch.no_grad():
        fusenorm.moe_experts(**block(ROUTINGS["an idle expert"], device, biases=False))
    assert alive == [[], [False]]


@pytest.mark.parametrize("trained", ["x", "weights", "gate_up", "down"])
def test_one_gradient_of_the_block_alone(device, trained):
    call = block(ROUTINGS["ids out of range"], device, biases=False)
    assert_block_is_right({n: t if n == trained else t.detach() for n, t in call.items()}, 1e-5)


def test_a_back_end_for_a_part_of_the_block_brings_its_own_backward_pass(device):
    call = block(ROUTINGS["an idle expert"], device, biases=False)
    for part in (fusenorm.ops.silu_and_mul, fusenorm.ops.moe_combine):
        with part.priority(["native"]):
            assert "GatedCombine" not in fusenorm.moe_experts(**call).grad_fn.name()


@pytest.mark.parametrize("tokens", [1, 40])
def test_the_block_compiles_with_its_options(device, tokens):
    torch.compiler.reset()
    call = block(torch.randint(-1, EXPERTS, (tokens, 2)), device, torch.bfloat16, transposed=True)
    call["activation"] = functools.partial(fusenorm.silu_and_mul, **GPT_OSS)
    got = outputs_and_gradients(torch.compile(fusenorm.moe_experts, fullgraph=True), call)
    assert_same_bits(got, outputs_and_gradients(fusenorm.moe_experts, call))


def test_a_routing_can_be_saved(device):
    routing, file = sample_call("moe_permute", device)["routing"], io.BytesIO()
    torch.save(routing, file)
    assert b"fusenorm._" not in file.getvalue()
    assert_same_bits(torch.load(io.BytesIO(file.getvalue()), weights_only=True).rows, routing.rows)


@pytest.mark.parametrize(
    ("name", "key", "change", "error", "message"),
    [
        ("moe_route", "expert_ids", torch.Tensor.float, TypeError, "expert_ids: expected dtype"),
        ("moe_route", "expert_ids", lambda t: t[:, :0], ValueError, "expert_ids: .*k above 0"),
        ("moe_route", "num_experts", lambda _: 0, ValueError, "num_experts: expected 1 to"),
        ("moe_route", "num_experts", float, TypeError, "num_experts: expected an int"),
        ("moe_permute", "routing", tuple, TypeError, "routing: expected a Routing, got tuple"),
        ("moe_permute", "x", lambda t: t[1:], ValueError, r"routing.rows: expected shape \[5, k\]"),
        (
            "moe_permute",
            "routing",
            lambda r: r._replace(rows=r.rows.long()),
            TypeError,
            "routing.rows",
        ),
        (
            "moe_permute",
            "routing",
            lambda r: Routing(r.rows, r.rows),
            ValueError,
            "routing.offsets",
        ),
        ("moe_permute", "quant", lambda _: Fp8(), ValueError, "quant: .*x requires one"),
        ("moe_combine", "y", lambda t: t[1:], ValueError, r"y: expected shape \[12, width\]"),
        ("moe_combine", "weights", lambda t: t[:, :1], ValueError, "weights: expected shape"),
        ("moe_combine", "weights", lambda t: t.to("meta"), ValueError, "weights: .*on meta"),
        ("moe_experts", "expert_ids", lambda t: t[1:], ValueError, "expert_ids: expected shape"),
        ("moe_experts", "gate_up", lambda t: t.mT, ValueError, "gate_up: expected shape"),
        ("moe_experts", "gate_up", torch.Tensor.half, TypeError, "gate_up: expected dtype"),
        ("moe_experts", "down", lambda t: t[1:], ValueError, "down: expected shape"),
        ("moe_experts", "down", lambda t: t[..., 1:], ValueError, "down: expected as many inputs"),
        ("moe_experts", "down_bias", lambda _: torch.ones(64), ValueError, "down_bias: expected"),
        (
            "moe_experts",
            "activation",
            lambda _: "silu",
            TypeError,
            "activation: expected a function",
        ),
    ],
)
@pytest.mark.parametrize("backend", [None, "native"])
def test_bad_calls_are_named(device, backend, name, key, change, error, message):
    call, function = sample_call(name, device, gradients=True), getattr(fusenorm, name)
    function(**call)  # so that a plan exists
    with pytest.raises(error, match=message):
        function(**call | {key: change(call.get(key))}, backend=backend)


@pytest.mark.parametrize("payload", [0x7FFFFFFF, -1, 0x7F800001])
def test_a_weight_that_is_a_nan_of_any_payload_gives_nans(kernels, payload):
    routing = fusenorm.moe_route(torch.zeros(1, 1, dtype=torch.int64, device=kernels.device), 1)
    weights = torch.tensor([[payload]], dtype=torch.int32, device=kernels.device)
    y = torch.ones(1, 64, dtype=torch.bfloat16, device=kernels.device)
    assert fusenorm.moe_combine(y, routing, weights.view(torch.float32)).isnan().all()
