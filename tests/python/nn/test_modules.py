import copy
import pickle

import numpy as np
import pytest
import torch

import fusenorm
from fusenorm.nn import L2Norm, LayerNorm, RMSNorm
from support import assert_same_bits, randomised

PAIRS = [(RMSNorm, torch.nn.RMSNorm), (LayerNorm, torch.nn.LayerNorm)]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
@pytest.mark.parametrize("shape", [24, (4, 6)])
@pytest.mark.parametrize("affine", [True, False])
def test_loads_and_matches_torch_nn(device, ours, theirs, shape, affine):
    modules = [
        kind(shape, 1e-3, elementwise_affine=affine, device=device) for kind in (ours, theirs)
    ]
    for parameter in modules[1].parameters():
        torch.nn.init.normal_(parameter)
    modules[0].load_state_dict(modules[1].state_dict())
    x, residual = torch.randn(2, 3, *modules[0].normalized_shape, device=device).requires_grad_()

    def results(module, y):
        return y, torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])

    torch.testing.assert_close(*(results(module, module(x)) for module in modules))
    y, total = modules[0](x, residual)
    torch.testing.assert_close(
        results(modules[0], y), results(modules[1], modules[1](x + residual))
    )
    assert torch.equal(total, x + residual)


def test_options_reach_the_kernels(device):
    module = RMSNorm(64, zero_centered_gamma=True, round_before_weight=True, device=device)
    assert module.weight.eq(0).all()
    torch.nn.init.normal_(module.weight)
    x = torch.randn(5, 64, device=device, dtype=torch.bfloat16)
    expected = fusenorm.rms_norm(x, module.weight, weight_offset=1.0, round_before_weight=True)
    assert_same_bits(module(x), expected)
    assert_same_bits(L2Norm(0.5)(x), fusenorm.l2_norm(x, 0.5))
    assert list(LayerNorm(4, bias=False).state_dict()) == ["weight"]


def test_meta_construction_and_the_default_device():
    with torch.device("meta"):
        module = LayerNorm(8, dtype=torch.float16)
    assert module.weight.is_meta
    module.to_empty(device="cpu").reset_parameters()
    assert (module.weight.tolist(), module.bias.tolist()) == ([1] * 8, [0] * 8)
    assert module.weight.dtype == torch.float16


@pytest.mark.parametrize("module", [RMSNorm((2, 8)), LayerNorm(8), L2Norm()])
def test_copies_pickles_and_compiles(module):
    torch.compiler.reset()
    x = torch.randn(3, 2, 8)
    assert b"_norms" not in pickle.dumps(module)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
        assert_same_bits(other(x), module(x))


def test_repr():
    expected = "RMSNorm((8,), eps=1e-06, elementwise_affine=True, zero_centered_gamma=True)"
    assert repr(RMSNorm(8, zero_centered_gamma=True)) == expected
    assert repr(L2Norm()) == "L2Norm(eps=1e-06)"


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"x: expected a shape that ends in \[8\], got \[2, 7\]"):
        RMSNorm(8, elementwise_affine=False)(torch.ones(2, 7))
    with pytest.raises(TypeError, match="normalized_shape: expected an int or ints, got float"):
        RMSNorm(8.0)
    with pytest.raises(ValueError, match="eps: "):
        LayerNorm(8, -1.0)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("RMSNorm", (8, None)),
        ("RMSNorm", ([2, 8], np.float32(0.5), False)),
        ("RMSNorm", (np.array([8]), 0, 1, "cpu", torch.bfloat16)),
        ("LayerNorm", (np.int64(8), 0.5, True, False)),
        ("LayerNorm", (torch.Size([8]), 1e-3, True, True, "cpu", torch.float16)),
    ],
)
def test_a_call_that_builds_torch_nn_s_norm_builds_the_same_one(name, args):
    theirs, ours = randomised(getattr(torch.nn, name)(*args)), getattr(fusenorm.nn, name)(*args)
    ours.load_state_dict(theirs.state_dict())
    assert [p.dtype for p in ours.parameters()] == [p.dtype for p in theirs.parameters()]
    dtype = args[-1] if isinstance(args[-1], torch.dtype) else torch.float32
    x = (torch.randn(3, 2, 8) * 1e-3).to(dtype)  # small enough for eps to matter
    torch.testing.assert_close(ours(x), theirs(x))
