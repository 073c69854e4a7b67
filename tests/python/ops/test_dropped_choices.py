"""A routing whose choices were dropped after `moe_route`, as a limit on capacity does."""

import pytest
import torch

import fusenorm
from fusenorm import Fp8, Int8, MxFp4, Routing
from support import assert_same_bits, outputs_and_gradients

pytestmark = pytest.mark.usefixtures("unwritten_is_seen")


@pytest.fixture
def unwritten_is_seen():
    """PyTorch then fills each new tensor with NaN, or with its largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def over_capacity(tokens, device):
    """Each expert loses its last rows. A few other choices go too, and some ids name no expert."""
    ids = torch.randint(-1, 3, (tokens, 3), device=device)
    rows, offsets = fusenorm.moe_route(ids, 3)
    late = rows >= offsets[ids] - 2
    return Routing(rows.masked_fill(late | (rows % 1000 == 1), -1), offsets)


def permuted(x, routing):
    y = x.new_zeros(routing.rows.numel(), x.shape[1])
    token, choice = (routing.rows >= 0).nonzero(as_tuple=True)
    y[routing.rows[token, choice].long()] = x[token]
    return y


@pytest.mark.parametrize(("tokens", "width"), [(7, 5), (50, 64), (7, 4200), (2000, 8)])
def test_the_rows_of_dropped_choices_are_zeros(target, tokens, width):
    routing = over_capacity(tokens, target.device)
    x = torch.randn(tokens, width, device=target.device, dtype=torch.bfloat16)
    got = fusenorm.moe_permute(x, routing, backend=target.backend)
    assert_same_bits(got, permuted(x, routing))


@pytest.mark.parametrize("width", [64, 1024, 40_000])
@pytest.mark.parametrize(
    "spec",
    [
        Fp8(None, keep_unquantized=True),
        Fp8(32, layout="mx", power_of_two=True),
        Int8(),
        MxFp4(),
    ],
)
def test_they_are_quantised_as_zeros(kernels, spec, width):
    routing = over_capacity(4, kernels.device)
    x = torch.randn(4, width, device=kernels.device)
    expected = fusenorm.quantize(permuted(x, routing), spec)
    assert_same_bits(fusenorm.moe_permute(x, routing, quant=spec), expected)


@pytest.mark.parametrize("learns_weights", [False, True])
@pytest.mark.parametrize(("tokens", "width"), [(50, 24), (4, 40_000)])
def test_their_gradient_in_a_combine_is_zero(kernels, learns_weights, tokens, width):
    routing = over_capacity(tokens, kernels.device)
    y = torch.randn(3 * tokens, width, device=kernels.device, requires_grad=True)
    weights = torch.randn(tokens, 3, device=kernels.device, requires_grad=learns_weights)
    call = {"y": y, "routing": routing, "weights": weights}
    got = outputs_and_gradients(fusenorm.moe_combine, call)[1]
    expected = outputs_and_gradients(fusenorm.moe_combine, call | {"backend": "native"})[1]
    assert torch.equal(got, expected)
