"""The mixers' gates and decoding steps, against their formulas in float64."""

import pytest
import torch
from torch.nn.functional import normalize, silu, softplus

from fusenorm._ops.mixers.scaling import scale_heads
from fusenorm._ops.mixers.steps import conv_step, recurrence_step
from support import assert_near, assert_same_bits


def randoms(device, dtype, *shapes):
    """With gaps between their rows."""
    generator = torch.Generator().manual_seed(0)
    wide = [torch.randn(*shape[:-1], shape[-1] + 1, generator=generator) for shape in shapes]
    return [x.to(device, dtype)[..., 1:] for x in wide]


def address_of(state):
    return torch.tensor([state.data_ptr()], device=state.device)


@pytest.mark.parametrize(
    ("taps", "dtype"), [(1, torch.float32), (4, torch.bfloat16), (8, torch.float16)]
)
def test_the_convolution(kernels, taps, dtype):
    device = kernels.device
    x, weight, bias, state = randoms(device, dtype, (3, 131), (131, taps), (131,), (3, 131, taps))
    state = state.contiguous()
    line = torch.cat([state[..., 1:], x[..., None]], -1)
    conv_step(x, weight, bias, 0 * address_of(state), state_dtype=dtype, silu=True)
    y = conv_step(x, weight, bias, address_of(state), state_dtype=dtype, silu=True)
    assert_same_bits(state, line)
    expected = silu((line.double() * weight).sum(-1) + bias)
    assert_near({"y": y}, {"y": expected}, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("is_delta", [False, True])
@pytest.mark.parametrize(
    ("keys", "values", "dtype"), [(128, 64, torch.bfloat16), (131, 37, torch.float32)]
)
def test_the_recurrences(kernels, is_delta, keys, values, dtype):
    device = kernels.device
    shapes = (2, 2, keys), (2, 2, keys), (2, 4, values), (2, 4), (2, 4), (4,), (4,), (4,)
    q, k, v, g, beta, log_rates, bias, skip = given = randoms(device, dtype, *shapes)
    (old,) = randoms(device, torch.float32, (2, 4, keys, values))
    state = (old if is_delta else old.mT).contiguous()
    options = (
        {"beta": beta, "beta_is_logit": True, "normalize_qk": True} if is_delta else {"skip": skip}
    )
    for address in (0 * address_of(state), address_of(state)):
        y = recurrence_step(q, k, v, g, address, log_rates=log_rates, bias=bias, **options)

    q, k, v, g, beta, log_rates, bias, skip = (x.double() for x in given)
    q, k, dt = q.repeat_interleave(2, 1), k.repeat_interleave(2, 1), softplus(g + bias)
    new, written = old * (-log_rates.exp() * dt).exp()[..., None, None], v * dt[..., None]
    if is_delta:
        q, k, skip = normalize(q, dim=-1) / keys**0.5, normalize(k, dim=-1), 0 * skip
        written = beta.sigmoid()[..., None] * (v - (k[..., None] * new).sum(-2))
    new = new + k[..., None] * written[..., None, :]
    expected = (q[..., None] * new).sum(-2) + skip[:, None] * v
    assert_near({"y": y}, {"y": expected}, max(torch.finfo(dtype).eps, 1e-5))
    assert_near({"state": state if is_delta else state.mT}, {"state": new}, 1e-5)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(72, torch.bfloat16), (64, torch.float16), (8, torch.float32), (5, torch.bfloat16)],
)
def test_a_factor_for_each_head(kernels, width, dtype):
    shape, found = (2, 7, 3, width), []
    *tensors, dy = [
        x.contiguous() for x in randoms(kernels.device, dtype, shape, shape[:3], (3,), shape)
    ]
    plain = lambda x, factors, addend=0: x * factors[..., None] + addend  # noqa: E731
    for function, kind in ((scale_heads, dtype), (plain, torch.float64)):
        x, steps, skip = leaves = [t.detach().to(kind).requires_grad_() for t in tensors]
        y = function(x, skip.float().expand(shape[:3]), function(x, steps))
        found.append(dict(enumerate([y, *torch.autograd.grad(y, leaves, dy.to(kind))])))
    assert_near(*found, 2 * torch.finfo(dtype).eps)


def test_sizes_that_do_not_fit_are_refused(device):
    q, v, g = randoms(device, torch.float32, (1, 2, 8), (1, 3, 8), (1, 3))
    with pytest.raises(ValueError, match="a multiple of 2 heads"):
        recurrence_step(q, q, v, g, 0 * address_of(q))
    with pytest.raises(ValueError, match="g: "):
        recurrence_step(q, q, q, g, 0 * address_of(q))
